//! Creates, renames and removes directory entries on behalf of a caller.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard};

use rustix::fs::{
    AtFlags, FileType, Mode, RenameFlags, mkdirat, mknodat, renameat_with, symlinkat, unlinkat,
};
use rustix::io::{Errno, Result};

use super::caller::Caller;
use super::{Broker, Outcome, Reply, lock};
use crate::checker::{CheckError, Operation};
use crate::path::ResolvedPath;
use crate::seccomp::PathArg;

/// Serializes changes to directory entries, so that none occurs between another's access check and
/// its system call. Also protects the umask and working directory, which the stage's threads share.
pub(super) struct DirectoryLock {
    /// The stage's umask.
    lock: Mutex<u32>,
    /// The command's initial umask. It applies to every caller until `umasks_vary` is set.
    pub initial_umask: AtomicU32,
    umasks_vary: AtomicBool,
}

impl DirectoryLock {
    pub(super) fn new(traps_umask: bool) -> DirectoryLock {
        DirectoryLock {
            lock: Mutex::new(0),
            initial_umask: AtomicU32::default(),
            umasks_vary: AtomicBool::new(!traps_umask),
        }
    }

    pub(super) fn record_umask(&self, mask: u32) {
        self.umasks_vary.fetch_or(mask & 0o777 != self.initial_umask.load(SeqCst), SeqCst);
    }

    fn acquire(&self) -> MutexGuard<'_, u32> {
        lock(&self.lock)
    }

    /// Locks, and sets the stage's umask to the caller's. The kernel must apply the umask, since a
    /// default ACL overrides it.
    pub(super) fn lock_with_umask(&self, caller: &Caller) -> Result<MutexGuard<'_, u32>> {
        let mask = if self.umasks_vary.load(SeqCst) {
            caller.read_umask()?
        } else {
            self.initial_umask.load(SeqCst)
        };
        Ok(self.lock_with_mask(mask))
    }

    pub(super) fn lock_with_mask(&self, mask: u32) -> MutexGuard<'_, u32> {
        let mut guard = self.acquire();
        if std::mem::replace(&mut *guard, mask) != mask {
            rustix::process::umask(Mode::from_raw_mode(mask));
        }
        guard
    }
}

impl Broker {
    pub(super) fn mkdir(&self, caller: &Caller, path_arg: PathArg, mode: u32) -> Outcome {
        let _guard = self.directory_lock.lock_with_umask(caller)?;
        let resolved = caller.resolve_entry(path_arg)?;
        // `mkdir -p` continues past a write-protected directory only on `EEXIST`.
        if resolved.stat().is_some() {
            return Err(Errno::EXIST.into());
        }
        self.deny_checker.check(Operation::Write, &resolved)?;
        self.deny_checker.save_before_create(&resolved)?;
        mkdirat(&resolved.dir, resolved.entry_name()?, Mode::from_raw_mode(mode))?;
        Ok(Reply::Done)
    }

    pub(super) fn mknod(
        &self,
        caller: &Caller,
        path_arg: PathArg,
        mode: u32,
        device: u64,
    ) -> Outcome {
        let file_type = match FileType::from_raw_mode(mode) {
            _ if mode & libc::S_IFMT == 0 => FileType::RegularFile,
            FileType::Directory => return Err(Errno::PERM.into()),
            FileType::Symlink | FileType::Unknown => return Err(Errno::INVAL.into()),
            file_type => file_type,
        };
        let _guard = self.directory_lock.lock_with_umask(caller)?;
        let resolved = caller.resolve_entry(path_arg)?;
        self.deny_checker.check(Operation::Write, &resolved)?;
        self.deny_checker.save_before_create(&resolved)?;
        mknodat(
            &resolved.dir,
            resolved.entry_name()?,
            file_type,
            Mode::from_raw_mode(mode),
            (device as u32).into(),
        )?;
        Ok(Reply::Done)
    }

    pub(super) fn symlink(&self, caller: &Caller, target: u64, path_arg: PathArg) -> Outcome {
        let target = caller.read_path(PathArg { path: Some(target), ..path_arg })?;
        let _guard = self.directory_lock.acquire();
        let resolved = caller.resolve_entry(path_arg)?;
        self.deny_checker.check_symlink(&target, &resolved)?;
        self.deny_checker.save_before_create(&resolved)?;
        symlinkat(target, &resolved.dir, resolved.entry_name()?)?;
        Ok(Reply::Done)
    }

    pub(super) fn link(&self, caller: &Caller, from: PathArg, to: PathArg) -> Outcome {
        let _guard = self.directory_lock.acquire();
        let from = caller.resolve_object(from)?;
        self.report_source_error(&from, from.object().err())?;
        let to = caller.resolve_entry(to)?;
        self.deny_checker.check_link(&from, &to)?;
        self.deny_checker.save_before_link(&from, &to)?;
        from.hard_link_to(&to)?;
        Ok(Reply::Done)
    }

    pub(super) fn rename(
        &self,
        caller: &Caller,
        from: PathArg,
        to: PathArg,
        flags: u32,
    ) -> Outcome {
        let flags = RenameFlags::from_bits_retain(flags);
        let is_exchange = flags.contains(RenameFlags::EXCHANGE);
        if flags != RenameFlags::EXCHANGE
            && !(RenameFlags::NOREPLACE | RenameFlags::WHITEOUT).contains(flags)
        {
            return Err(Errno::INVAL.into());
        }
        let _guard = self.directory_lock.acquire();
        let from = caller.resolve_entry(from)?;
        self.report_source_error(&from, from.entry_name().err())?;
        let to = caller.resolve_entry(to)?;
        if self.rename_staged(&from, &to, flags)? {
            return Ok(Reply::Done);
        }
        self.deny_checker.check_rename(&from, &to)?;
        if is_exchange {
            self.deny_checker.check_rename(&to, &from)?;
        }
        self.deny_checker.save_before_rename(&from, &to, flags.contains(RenameFlags::EXCHANGE))?;
        renameat_with(&from.dir, from.entry_name()?, &to.dir, to.entry_name()?, flags)?;
        Ok(Reply::Done)
    }

    /// The kernel reports an error in the source path before it resolves the destination.
    fn report_source_error(
        &self,
        from: &ResolvedPath,
        error: Option<Errno>,
    ) -> std::result::Result<(), CheckError> {
        error.map_or(Ok(()), |errno| {
            self.deny_checker.check(Operation::ModifyEntry, from).and(Err(errno.into()))
        })
    }

    pub(super) fn unlink(&self, caller: &Caller, path_arg: PathArg, flags: u32) -> Outcome {
        let flags = AtFlags::from_bits_retain(flags);
        if !AtFlags::REMOVEDIR.contains(flags) {
            return Err(Errno::INVAL.into());
        }
        let _guard = self.directory_lock.acquire();
        let resolved = caller.resolve_entry(path_arg)?;
        self.deny_checker.check(Operation::ModifyEntry, &resolved)?;
        self.deny_checker.save_before_remove(&resolved)?;
        unlinkat(&resolved.dir, resolved.entry_name()?, flags)?;
        Ok(Reply::Done)
    }
}
