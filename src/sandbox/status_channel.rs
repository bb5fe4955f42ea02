//! The two ends of the status channel, which the command cannot write to.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, MemfdFlags, Mode, OFlags, fcntl_getfl, fcntl_setfl, memfd_create};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdin, stdout};

use super::RunStatus;
use crate::error::{Context, Result};
use crate::path::{Stat, open_no_symlinks_with_mode, read_fd_path, resolve_directory};
use crate::policy::Deny;
use crate::sys::spawn::duplicate_inherited_fd;

/// The destination of one [`RunStatus`]. Pass it to
/// [`Sandbox::protect_status`](crate::Sandbox::protect_status) before a command starts.
#[derive(Debug)]
pub struct StatusWriter {
    file: File,
    stat: Stat,
    /// `None` for a pipe, a socket or a file with no directory entry.
    real_path: Option<PathBuf>,
    /// The absolute path with which it was created, with its symlinks unresolved.
    given_path: Option<PathBuf>,
}

impl StatusWriter {
    /// Creates the file `path` with mode 0600, or truncates it.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if `path` cannot be opened, is not a regular file, has
    /// another hard link, or is one of this process's standard streams.
    pub fn create(path: impl AsRef<Path>) -> Result<StatusWriter> {
        let path = path.as_ref();
        let writer = StatusWriter::create_without_symlinks(&resolve_status_path(path)?)?;
        let given_path = std::path::absolute(path).path_context("resolve", path)?;
        Ok(StatusWriter { given_path: Some(given_path), ..writer })
    }

    pub(super) fn create_without_symlinks(real_path: &Path) -> Result<StatusWriter> {
        let create = || {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NONBLOCK | OFlags::NOCTTY;
            let mode = Mode::RUSR | Mode::WUSR;
            let file = match open_no_symlinks_with_mode(CWD, real_path, flags, mode) {
                Err(Errno::LOOP) => return Err(io::Error::other("its path contains a symlink")),
                result => File::from(result?),
            };
            if !Stat::of(&file)?.file_type.is_file() {
                return Err(io::Error::other("it is not a regular file"));
            }
            let writer = StatusWriter::from_file(file)?;
            writer.file.set_len(0)?;
            Ok(writer)
        };
        create().path_context("create the status file", real_path)
    }

    /// Writes to a duplicate of the descriptor `number`, which this process inherited.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) unless it is a pipe, a socket or a regular file with no
    /// other hard link, is open for writing, and is not one of this process's standard streams.
    pub fn from_inherited_fd(number: RawFd) -> Result<StatusWriter> {
        let open = || StatusWriter::from_file(duplicate_inherited_fd(number)?.into());
        open().context(&format!("use descriptor {number} for the status"))
    }

    fn from_file(file: File) -> io::Result<StatusWriter> {
        let stat = Stat::of(&file)?;
        if !matches!(stat.file_type, FileType::RegularFile | FileType::Fifo | FileType::Socket) {
            return Err(io::Error::other("it is not a pipe, a socket or a regular file"));
        }
        if !fcntl_getfl(&file)?.intersects(OFlags::WRONLY | OFlags::RDWR) {
            return Err(io::Error::other("it is not open for writing"));
        }
        if stat.has_hard_links() {
            return Err(io::Error::other("it has another hard link, which a command could write"));
        }
        let real_path = Some(read_fd_path(&file)?).filter(|path| path.has_root() && stat.nlink > 0);
        let writer = StatusWriter { file, stat, real_path, given_path: None };
        [stdin(), stdout(), stderr()].into_iter().try_for_each(|fd| writer.check_unshared(fd))?;
        Ok(writer)
    }

    /// Fails if `command_fd`, which the command inherits, refers to this channel.
    pub(super) fn check_unshared(&self, command_fd: BorrowedFd) -> io::Result<()> {
        match Stat::of(command_fd).is_ok_and(|stat| stat.id == self.stat.id) {
            true => Err(io::Error::other("the command inherits a descriptor of the same file")),
            false => Ok(()),
        }
    }

    /// Adds the denies that `denies` lacks. A FIFO is also denied for reading, which would consume
    /// the status.
    pub(super) fn add_denies(&self, denies: &mut Vec<Deny>) {
        for path in self.real_path.iter().chain(&self.given_path) {
            let deny = create_status_deny(path, self.stat.file_type.is_file());
            if !denies.iter().any(|other| other.label == deny.label && other.prefix == *path) {
                denies.push(deny);
            }
        }
    }

    /// Writes `status` as one line of JSON, of at most 48 KiB.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if the write fails.
    pub fn write(mut self, status: &RunStatus) -> Result<()> {
        let result = status.to_json_line().and_then(|line| self.file.write_all(line.as_bytes()));
        result.context("write the run's status")
    }
}

/// A deny also protects the symlinks that `path` resolves through, which the engine will follow
/// when it reads the status.
pub(super) fn create_status_deny(path: &Path, writes_only: bool) -> Deny {
    Deny::for_sandbox_file("the status file", writes_only, path)
}

/// Resolves the symlinks in the parent directory of `path`.
pub(super) fn resolve_status_path(path: &Path) -> Result<PathBuf> {
    let resolve = || -> io::Result<PathBuf> {
        let path = std::path::absolute(path)?;
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::ISDIR)?;
        Ok(resolve_directory(parent)?.real_path.join(name))
    };
    resolve().path_context("create the status file", path)
}

/// Receives the status of a command from
/// [`Wrapped::into_command_with_status`](crate::Wrapped::into_command_with_status).
#[derive(Debug)]
pub struct StatusReader(pub(super) File);

impl StatusReader {
    /// The channel is a memfd, because a `std::process::Command` would keep a pipe's write end open.
    pub(super) fn new() -> io::Result<StatusReader> {
        let memfd = memfd_create("pinfold-status", MemfdFlags::CLOEXEC)?;
        fcntl_setfl(&memfd, OFlags::APPEND)?;
        Ok(StatusReader(memfd.into()))
    }

    /// Consumes the status of the process that has exited, without blocking. The command can then
    /// be spawned again.
    ///
    /// # Errors
    ///
    /// Those of [`RunStatus::parse`].
    pub fn read(&mut self) -> Result<RunStatus> {
        let json = read_whole_file(&self.0).and_then(|json| self.0.set_len(0).map(|()| json));
        RunStatus::parse(&json.context("read the run's status")?)
    }
}

/// Does not use the file offset, which other processes share.
pub(super) fn read_whole_file(file: &File) -> io::Result<Vec<u8>> {
    let mut contents = vec![0; rustix::fs::fstat(file.as_fd())?.st_size as usize];
    file.read_exact_at(&mut contents, 0)?;
    Ok(contents)
}
