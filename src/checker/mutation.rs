//! Filesystem changes, as the broker and the guard report them to a checkpoint.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::{fmt, io};

use rustix::io::Errno;

use super::{AccessChecker, CheckError};
use crate::error::{Error, FailedAction};
use crate::path::{Lookup, ResolvedPath};

/// Saves the previous state of each mutation.
pub(crate) trait MutationRecorder: fmt::Debug + Send + Sync {
    /// If this fails, the caller must not attempt `mutation`.
    fn record(&self, mutation: Mutation) -> io::Result<()>;
}

/// A change that the access check has allowed and that is about to be attempted. Paths are real
/// paths. A descriptor identifies the inode even if a concurrent rename has outdated its path.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "landlock"), expect(dead_code))]
pub(crate) enum Mutation<'a> {
    /// Adds a directory entry for a new inode.
    Create(&'a Path),
    /// Truncates a file, or opens it for writing.
    Write(&'a Path, BorrowedFd<'a>),
    /// Changes the mode, owner, timestamps or xattrs.
    SetAttributes(&'a Path, BorrowedFd<'a>),
    /// `FS_IOC_SETFLAGS`.
    SetFlags(&'a Path, BorrowedFd<'a>),
    /// `unlink` or `rmdir`.
    Remove(&'a Path),
    Rename {
        from: &'a Path,
        to: &'a Path,
        is_exchange: bool,
    },
    Link {
        from: &'a Path,
        inode: BorrowedFd<'a>,
        to: &'a Path,
    },
}

impl<'a> Mutation<'a> {
    /// The path to name in a message.
    pub(crate) fn path(&self) -> &'a Path {
        match *self {
            Mutation::Create(path)
            | Mutation::Write(path, _)
            | Mutation::SetAttributes(path, _)
            | Mutation::SetFlags(path, _)
            | Mutation::Remove(path)
            | Mutation::Rename { from: path, .. }
            | Mutation::Link { to: path, .. } => path,
        }
    }
}

/// Each method saves what a system call is about to change, if there is a checkpoint. A system call
/// that is certain to fail is not recorded, so that the kernel reports its own error. A
/// method for a new directory entry also seals the git directory that the entry completes.
impl AccessChecker {
    pub(crate) fn save(&self, mutation: Mutation) -> Result<(), CheckError> {
        self.checkpoint.as_deref().map_or(Ok(()), |recorder| save_with(recorder, mutation))
    }

    pub(crate) fn save_before_create(&self, entry: &ResolvedPath) -> Result<(), CheckError> {
        self.seal_git_directory(entry)?;
        match entry.lookup {
            Lookup::Absent => self.save(Mutation::Create(&entry.real_path)),
            _ => Ok(()),
        }
    }

    pub(crate) fn save_before_remove(&self, entry: &ResolvedPath) -> Result<(), CheckError> {
        match entry.stat() {
            Some(_) if is_renamable(entry) => self.save(Mutation::Remove(&entry.real_path)),
            _ => Ok(()),
        }
    }

    pub(crate) fn save_before_rename(
        &self,
        from: &ResolvedPath,
        to: &ResolvedPath,
        is_exchange: bool,
    ) -> Result<(), CheckError> {
        self.seal_git_directory(to)?;
        match from.stat() {
            Some(_) if is_renamable(from) && is_renamable(to) => self.save(Mutation::Rename {
                from: &from.real_path,
                to: &to.real_path,
                is_exchange,
            }),
            _ => Ok(()),
        }
    }

    pub(crate) fn save_before_link(
        &self,
        from: &ResolvedPath,
        to: &ResolvedPath,
    ) -> Result<(), CheckError> {
        self.seal_git_directory(to)?;
        match (from.object(), &to.lookup) {
            (Ok((fd, _)), Lookup::Absent) => self.save(Mutation::Link {
                from: &from.real_path,
                inode: fd.as_fd(),
                to: &to.real_path,
            }),
            _ => Ok(()),
        }
    }

    pub(crate) fn save_before_truncate(&self, target: &ResolvedPath) -> Result<(), CheckError> {
        match target.object() {
            Ok((fd, stat)) if stat.file_type.is_file() => {
                self.save(Mutation::Write(&target.real_path, fd.as_fd()))
            }
            _ => Ok(()),
        }
    }
}

fn is_renamable(entry: &ResolvedPath) -> bool {
    entry.entry_name().is_ok_and(|name| name != "." && name != "..")
}

/// A broker's recorder fails only with an errno, which is returned to the command unchanged.
pub(super) fn save_with(
    recorder: &dyn MutationRecorder,
    mutation: Mutation,
) -> Result<(), CheckError> {
    recorder.record(mutation).map_err(|error| match Errno::from_io_error(&error) {
        Some(errno) => errno.into(),
        None => Error::os(FailedAction::new("save the previous state of", mutation.path()), error)
            .into(),
    })
}
