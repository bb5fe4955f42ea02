//! Checked opens, shared by the guard and the broker.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{CWD, Mode, OFlags, ftruncate, openat};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::mutation::save_with;
use super::{AccessChecker, CheckError, Mutation, MutationRecorder, Operation};
use crate::access::Rights;
use crate::path::{
    Lookup, ResolvedPath, Stat, is_normalized, open_no_symlinks_with_mode, proc_fd_path,
};
use crate::policy::git::GitLayout;

/// An open file whose truncation is deferred until its inode has been checked and the access
/// journaled.
pub(crate) struct OpenedFile {
    file: OwnedFd,
    truncate: bool,
    /// Set if a checkpoint must save the file, under this path, before it can be written.
    pending_save: Option<(Arc<dyn MutationRecorder>, PathBuf)>,
    pub operation: Operation,
    pub stat: Stat,
}

impl OpenedFile {
    pub(crate) fn finish(self) -> Result<OwnedFd, CheckError> {
        if let Some((recorder, path)) = &self.pending_save {
            save_with(&**recorder, Mutation::Write(path, self.file.as_fd()))?;
        }
        if self.truncate && self.stat.file_type.is_file() {
            ftruncate(&self.file, 0)?;
        }
        Ok(self.file)
    }
}

impl AsFd for OpenedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Whether `flags` has `O_TRUNC` without write access, which Linux accepts.
pub(crate) fn is_read_only_truncate(flags: OFlags) -> bool {
    let mode = flags & OFlags::ACCMODE;
    flags.contains(OFlags::TRUNC) && mode != OFlags::WRONLY && mode != OFlags::RDWR
}

fn operation_for_flags(flags: OFlags) -> Operation {
    if flags.intersects(OFlags::ACCMODE | OFlags::TRUNC) {
        Operation::Write
    } else {
        Operation::Read
    }
}

impl AccessChecker {
    /// The fast path for a `name` that contains no symlink: checks `real_path`, and opens with
    /// `RESOLVE_NO_SYMLINKS`. On `None`, the caller must fall back to [`AccessChecker::open`].
    pub(crate) fn open_without_symlinks(
        &self,
        dir: impl AsFd,
        name: &Path,
        real_path: &Path,
        flags: OFlags,
        mode: Mode,
    ) -> Option<Result<OpenedFile, CheckError>> {
        let truncate = flags.contains(OFlags::TRUNC);
        let creates = flags.contains(OFlags::CREATE);
        // Opening a device can have side effects, so its type must be checked first.
        if !is_normalized(real_path)
            || (real_path.starts_with("/dev") && !real_path.starts_with("/dev/shm"))
            || flags.contains(OFlags::TMPFILE)
            || is_read_only_truncate(flags)
            // Only the slow path seals a git directory.
            || (creates && self.git.is_some() && GitLayout::has_reserved_name(real_path))
        {
            return None;
        }
        let may_be_absent = creates && !flags.contains(OFlags::EXCL);
        let mut flags = flags;
        if may_be_absent || (!creates && operation_for_flags(flags) == Operation::Write) {
            match Stat::at(&dir, name) {
                // On overlayfs an open for writing copies the file, which would separate it from a
                // denied hard link before its inode is checked.
                Ok(stat) if stat.has_hard_links() => return None,
                _ if !may_be_absent => {}
                // The kernel would not report whether it created the file.
                Err(Errno::NOENT) => flags |= OFlags::EXCL,
                // Another user's file needs `O_CREAT`, so that `fs.protected_regular` applies.
                Ok(stat) if stat.file_type.is_file() && stat.uid == geteuid().as_raw() => {
                    flags -= OFlags::CREATE;
                }
                _ => return None,
            }
        }
        let creates = flags.contains(OFlags::CREATE);
        let operation = if creates { Operation::Write } else { operation_for_flags(flags) };
        self.check_path(operation, real_path, &[], None).ok()?;
        self.bounds
            .iter()
            .try_for_each(|bounds| bounds.check(Rights::READ, real_path, None))
            .ok()?;
        if creates && let Err(error) = self.save(Mutation::Create(real_path)) {
            return Some(Err(error));
        }
        match open_no_symlinks_with_mode(dir, name, (flags - OFlags::TRUNC) | OFlags::NOCTTY, mode)
        {
            Ok(file) => {
                Some(self.check_opened(file, operation, real_path, truncate && !creates, creates))
            }
            // The file was removed after the `stat`.
            Err(Errno::NOENT) if may_be_absent => None,
            Err(errno @ (Errno::NOENT | Errno::INTR)) => Some(Err(errno.into())),
            Err(_) => None,
        }
    }

    /// Opens or creates the file at `resolved`. Returns `None` if the directory entry has changed
    /// since it was resolved, and the caller must resolve it again.
    pub(crate) fn open(
        &self,
        resolved: &ResolvedPath,
        flags: OFlags,
        mode: Mode,
    ) -> Result<Option<OpenedFile>, CheckError> {
        let creates = flags.contains(OFlags::CREATE);
        let operation = if creates && resolved.stat().is_none() {
            Operation::Write
        } else {
            operation_for_flags(flags)
        };
        self.check(operation, resolved)?;
        self.git.iter().try_for_each(|git| git.check_open(operation, resolved))?;
        if let (Some(bounds), Some(stat)) = (&self.bounds, resolved.stat())
            && flags & OFlags::ACCMODE != OFlags::WRONLY
            && !operation.is_dev_null_access(&resolved.real_path)
        {
            bounds.check(Rights::READ, &resolved.real_path, Some(stat))?;
        }

        if creates {
            self.save_before_create(resolved)?;
        }
        // In these cases the open itself truncates, and not `OpenedFile::finish`.
        if is_read_only_truncate(flags)
            || (resolved.via_magic_link && flags.contains(OFlags::TRUNC))
        {
            self.save_before_truncate(resolved)?;
        }
        let is_new = resolved.stat().is_none() || flags.contains(OFlags::TMPFILE);

        let flags = flags | OFlags::NOCTTY | OFlags::CLOEXEC;
        let open_entry = |flags| {
            open_no_symlinks_with_mode(&resolved.dir, resolved.entry_name()?.as_ref(), flags, mode)
        };
        let (file, truncate) = match &resolved.lookup {
            Lookup::Stopped(Errno::NOTDIR) | Lookup::Absent | Lookup::Object(..)
                if creates && resolved.has_trailing_slash =>
            {
                return Err(Errno::ISDIR.into());
            }
            Lookup::Stopped(errno) => return Err((*errno).into()),
            Lookup::Absent if !creates => return Err(Errno::NOENT.into()),
            Lookup::Absent => match open_entry(flags | OFlags::EXCL) {
                Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => return Ok(None),
                file => (file?, false),
            },
            Lookup::Object(..) if creates && flags.contains(OFlags::EXCL) => {
                return Err(Errno::EXIST.into());
            }
            Lookup::Object(_, stat) if creates && stat.file_type.is_dir() => {
                return Err(Errno::ISDIR.into());
            }
            Lookup::Object(dir, _) if flags.contains(OFlags::TMPFILE) => {
                (openat(dir, ".", flags, mode)?, false)
            }
            Lookup::Object(fd, stat) => {
                // `O_CREAT` is kept for another user's file, so that `fs.protected_regular`
                // applies.
                let is_owner = stat.uid == geteuid().as_raw();
                let flags = if is_owner { flags - OFlags::CREATE } else { flags };
                let truncate = flags.contains(OFlags::TRUNC);
                if resolved.via_magic_link || is_read_only_truncate(flags) {
                    let flags = flags - OFlags::NOFOLLOW;
                    (openat(CWD, proc_fd_path(fd), flags, mode)?, false)
                } else {
                    match open_entry(flags - OFlags::TRUNC) {
                        Err(Errno::LOOP) if !stat.file_type.is_symlink() => return Ok(None),
                        Err(Errno::NOENT) if creates => return Ok(None),
                        file => (file?, truncate),
                    }
                }
            }
        };
        self.check_opened(file, operation, &resolved.real_path, truncate, is_new).map(Some)
    }

    fn check_opened(
        &self,
        file: OwnedFd,
        operation: Operation,
        real_path: &Path,
        truncate: bool,
        is_new: bool,
    ) -> Result<OpenedFile, CheckError> {
        let stat = Stat::of(&file)?;
        self.check_inode(operation, real_path, &stat)?;
        if operation == Operation::Write && stat.file_type.is_file() && !is_new {
            self.git.iter().try_for_each(|git| git.check_opened(&file, real_path))?;
        }
        // Writing to a FIFO changes its mtime.
        let needs_save = operation == Operation::Write
            && (stat.file_type.is_file() || stat.file_type.is_fifo())
            && !is_new;
        let recorder = self.checkpoint.as_ref().filter(|_| needs_save);
        let pending_save = recorder.map(|recorder| (recorder.clone(), real_path.to_owned()));
        Ok(OpenedFile { file, truncate, pending_save, operation, stat })
    }
}
