//! The guard's operations on the contents and metadata of files.

use std::fs::{File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, readlinkat};
use rustix::io::Errno;

use super::Guard;
use crate::checker::{CheckError, Operation};
use crate::error::{Context, Result};
use crate::journal::Event;
use crate::path::{FinalComponent, resolve_path};

/// The number of attempts to open a path that is being replaced concurrently.
const MAX_OPEN_ATTEMPTS: usize = 64;

/// How [`Guard::open_with`] opens a file. It follows [`std::fs::OpenOptions`].
#[derive(Clone, Debug)]
pub struct OpenOptions {
    read: bool,
    write: bool,
    flags: OFlags,
    mode: u32,
}

impl Default for OpenOptions {
    fn default() -> OpenOptions {
        OpenOptions { read: false, write: false, flags: OFlags::empty(), mode: 0o666 }
    }
}

impl OpenOptions {
    /// Creates options with every flag unset.
    pub fn new() -> OpenOptions {
        OpenOptions::default()
    }

    fn set_flag(&mut self, flag: OFlags, is_set: bool) -> &mut OpenOptions {
        self.flags.set(flag, is_set);
        self
    }

    /// Opens for reading.
    pub fn read(&mut self, read: bool) -> &mut OpenOptions {
        self.read = read;
        self
    }

    /// Opens for writing.
    pub fn write(&mut self, write: bool) -> &mut OpenOptions {
        self.write = write;
        self
    }

    /// Opens for appending.
    pub fn append(&mut self, append: bool) -> &mut OpenOptions {
        self.set_flag(OFlags::APPEND, append)
    }

    /// Truncates the file to length 0.
    pub fn truncate(&mut self, truncate: bool) -> &mut OpenOptions {
        self.set_flag(OFlags::TRUNC, truncate)
    }

    /// Creates the file if it is absent.
    pub fn create(&mut self, create: bool) -> &mut OpenOptions {
        self.set_flag(OFlags::CREATE, create)
    }

    /// Creates the file, and fails if the path exists, even as a dangling symlink.
    pub fn create_new(&mut self, create_new: bool) -> &mut OpenOptions {
        self.set_flag(OFlags::EXCL, create_new)
    }

    /// Sets `O_NONBLOCK`, so that opening a FIFO does not block.
    pub fn nonblocking(&mut self, nonblocking: bool) -> &mut OpenOptions {
        self.set_flag(OFlags::NONBLOCK, nonblocking)
    }

    /// The mode of a new file, before the umask. The default is `0o666`.
    pub fn mode(&mut self, mode: u32) -> &mut OpenOptions {
        self.mode = mode;
        self
    }

    fn flags(&self) -> Result<OFlags, Errno> {
        let mut flags = self.flags;
        if flags.contains(OFlags::EXCL) {
            flags = (flags | OFlags::CREATE) - OFlags::TRUNC;
        }
        match (self.read, self.write || flags.contains(OFlags::APPEND)) {
            _ if flags.contains(OFlags::APPEND | OFlags::TRUNC) => Err(Errno::INVAL),
            (true, true) => Ok(flags | OFlags::RDWR),
            (false, true) => Ok(flags | OFlags::WRONLY),
            (true, false) if !flags.intersects(OFlags::CREATE | OFlags::TRUNC) => Ok(flags),
            _ => Err(Errno::INVAL),
        }
    }
}

impl Guard {
    /// Opens a file for reading.
    ///
    /// # Errors
    ///
    /// Fails if `path` is not readable under the policy, or cannot be opened.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<File> {
        self.open_with(path, OpenOptions::new().read(true))
    }

    /// Creates or truncates a file, and opens it for writing.
    ///
    /// # Errors
    ///
    /// Fails if `path` is not writable under the policy, or cannot be opened.
    pub fn create(&self, path: impl AsRef<Path>) -> Result<File> {
        self.open_with(path, OpenOptions::new().write(true).create(true).truncate(true))
    }

    /// Opens a file with `options`.
    ///
    /// # Errors
    ///
    /// Fails if `options` is an invalid combination, the policy refuses the access, or `path`
    /// cannot be opened.
    pub fn open_with(&self, path: impl AsRef<Path>, options: &OpenOptions) -> Result<File> {
        let (path, mode) = (path.as_ref(), Mode::from_raw_mode(options.mode));
        self.run_operation("open", path, || self.open_checked("open", path, options.flags()?, mode))
    }

    pub(super) fn open_checked(
        &self,
        operation_name: &'static str,
        path: &Path,
        flags: OFlags,
        mode: Mode,
    ) -> Result<File, CheckError> {
        let path = self.to_absolute(path)?;
        let creates = flags.contains(OFlags::CREATE);
        let _lock = creates.then(|| self.checker.lock_project()).transpose()?;
        for _ in 0..MAX_OPEN_ATTEMPTS {
            let resolved;
            let (opened, real_path) =
                match self.checker.open_without_symlinks(CWD, &path, &path, flags, mode) {
                    Some(opened) => (opened?, &path),
                    None => {
                        resolved = resolve_path(&path, FinalComponent::for_open(flags))?;
                        let result = self.checker.open(&resolved, flags, mode);
                        if result.is_err()
                            && let Some(redacted) =
                                self.checker.open_redacted(&resolved, flags, &self.checker)?
                        {
                            self.recorder.record(|| [Event::from(&redacted.denial)])?;
                            return Ok(redacted.file.into());
                        }
                        let Some(opened) = result? else { continue };
                        (opened, &resolved.real_path)
                    }
                };
            if opened.operation == Operation::Write && self.unshare_file(real_path, &opened.stat)? {
                continue;
            }
            self.record_access(operation_name, opened.operation, real_path, &opened.stat)?;
            return Ok(opened.finish()?.into());
        }
        Err(Errno::AGAIN.into())
    }

    /// Reads a whole file.
    ///
    /// # Errors
    ///
    /// Fails if `path` is not readable under the policy, or cannot be opened or read.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let mut contents = Vec::new();
        self.open(&path)?.read_to_end(&mut contents).path_context("read", path.as_ref())?;
        Ok(contents)
    }

    /// Reads a whole file of UTF-8 text.
    ///
    /// # Errors
    ///
    /// Fails if [`read`](Guard::read) would fail, or the contents are not valid UTF-8.
    pub fn read_to_string(&self, path: impl AsRef<Path>) -> Result<String> {
        io::read_to_string(self.open(&path)?).path_context("read", path.as_ref())
    }

    /// Writes a whole file in place. See also [`write_atomic`](Guard::write_atomic).
    ///
    /// # Errors
    ///
    /// Fails if `path` is not writable under the policy, or cannot be opened or written.
    pub fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
        if self.write_git_file(path.as_ref(), contents.as_ref())? {
            return Ok(());
        }
        self.create(&path)?.write_all(contents.as_ref()).path_context("write", path.as_ref())
    }

    /// Returns the metadata of `path`, following symlinks.
    ///
    /// # Errors
    ///
    /// Fails if `path` is not readable under the policy, or does not exist.
    pub fn metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        self.read_metadata(path.as_ref(), FinalComponent::Follow)
    }

    /// Returns the metadata of `path`, without following a final symlink.
    ///
    /// # Errors
    ///
    /// Fails if `path` is not readable under the policy, or does not exist.
    pub fn symlink_metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        self.read_metadata(path.as_ref(), FinalComponent::NoFollow)
    }

    fn read_metadata(&self, path: &Path, final_component: FinalComponent) -> Result<Metadata> {
        let object = self.locate_checked("inspect", Operation::Stat, path, final_component)?;
        File::from(object.fd).metadata().path_context("inspect", path)
    }

    /// Whether `path` resolves to an existing file.
    ///
    /// # Errors
    ///
    /// Fails if `path` cannot be resolved or is not readable under the policy, even when it is
    /// absent.
    pub fn exists(&self, path: impl AsRef<Path>) -> Result<bool> {
        match self.metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            other => other.map(|_| true),
        }
    }

    /// Returns the target of a symlink.
    ///
    /// # Errors
    ///
    /// Fails if `path` is not readable under the policy, or is not a symlink.
    pub fn read_link(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let link = self.locate_checked(
            "read_link",
            Operation::Stat,
            path.as_ref(),
            FinalComponent::NoFollow,
        )?;
        // With an empty path, `readlinkat` returns `ENOENT` for a file that is not a symlink.
        let target = readlinkat(link, "", Vec::new())
            .map_err(|errno| if errno == Errno::NOENT { Errno::INVAL } else { errno })
            .path_context("read link", path.as_ref())?;
        Ok(std::ffi::OsString::from_vec(target.into_bytes()).into())
    }
}
