//! Creates the directory of an absent write grant that ends in a slash.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use foldhash::HashSet;
use rustix::fs::{CWD, Mode, OFlags, mkdirat};
use rustix::io::{Errno, Result};

use crate::path::open_no_symlinks;

/// The directories that one dispatch has created, on every arm that it has tried.
#[derive(Debug, Default)]
pub(crate) struct CreatedDirectories(HashSet<PathBuf>);

impl CreatedDirectories {
    /// Opens the directory at the real `path`, creating it and its ancestors as `mkdir -p` does. A
    /// symlink in any component is `ELOOP`.
    pub(super) fn create_all(&mut self, path: &Path) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY;
        match (open_no_symlinks(CWD, path, flags), path.parent().zip(path.file_name())) {
            (Err(Errno::NOENT), Some((parent_path, name))) => {
                let parent = self.create_all(parent_path)?;
                match mkdirat(&parent, name, Mode::from_raw_mode(0o777)) {
                    Ok(()) => {
                        self.0.insert(path.to_owned());
                    }
                    Err(Errno::EXIST) => {}
                    Err(errno) => return Err(errno),
                }
                open_no_symlinks(&parent, name.as_ref(), flags)
            }
            (result, _) => result,
        }
    }

    pub(crate) fn contains(&self, path: &Path) -> bool {
        self.0.contains(path)
    }
}
