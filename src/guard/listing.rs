//! Listing a directory through the guard.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use rustix::fs::{Dir, FileType, Mode, OFlags};

use super::Guard;
use crate::error::{Context, Result};
use crate::path::{Stat, path_from_bytes};

/// The entries of a directory, without `.` and `..`. Denied names are listed, as they are in a
/// jail.
#[derive(Debug)]
pub struct ReadDir {
    dir: Dir,
    path: PathBuf,
}

/// One entry of a [`ReadDir`]. Its file type is that of the entry: a symlink is not followed.
#[derive(Clone, Debug)]
pub struct DirEntry {
    path: PathBuf,
    name: OsString,
    file_type: FileType,
}

impl Guard {
    /// Lists a directory.
    ///
    /// # Errors
    ///
    /// Fails if `path` is not readable under the policy, or is not a directory that can be opened.
    pub fn read_dir(&self, path: impl AsRef<Path>) -> Result<ReadDir> {
        let path = path.as_ref();
        self.run_operation("list", path, || {
            let dir = self.open_checked("list", path, OFlags::DIRECTORY, Mode::empty())?;
            Ok(ReadDir { dir: Dir::new(dir)?, path: path.to_owned() })
        })
    }
}

impl ReadDir {
    fn read_next_entry(&mut self) -> rustix::io::Result<Option<DirEntry>> {
        while let Some(entry) = self.dir.read().transpose()? {
            let name = path_from_bytes(entry.file_name().to_bytes()).as_os_str();
            let file_type = match entry.file_type() {
                _ if name == "." || name == ".." => continue,
                FileType::Unknown => Stat::at(self.dir.fd()?, name)?.file_type,
                file_type => file_type,
            };
            return Ok(Some(DirEntry { path: self.path.join(name), name: name.into(), file_type }));
        }
        Ok(None)
    }
}

impl Iterator for ReadDir {
    type Item = Result<DirEntry>;

    fn next(&mut self) -> Option<Result<DirEntry>> {
        self.read_next_entry().path_context("list", &self.path).transpose()
    }
}

impl DirEntry {
    /// The listed directory's path joined with the entry's name. Pass it to the guard to access the
    /// entry.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The entry's file name.
    pub fn file_name(&self) -> &OsStr {
        &self.name
    }

    /// Whether it is a directory.
    pub fn is_dir(&self) -> bool {
        self.file_type.is_dir()
    }

    /// Whether it is a regular file.
    pub fn is_file(&self) -> bool {
        self.file_type.is_file()
    }

    /// Whether it is a symbolic link.
    pub fn is_symlink(&self) -> bool {
        self.file_type.is_symlink()
    }
}
