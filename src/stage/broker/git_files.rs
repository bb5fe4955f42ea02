//! Writes to the files whose contents the git profile checks. The command gets a memfd, and never
//! the real file. The broker copies the contents when the command renames or closes it.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{
    FlockOperation, MemfdFlags, Mode, OFlags, RenameFlags, fchmod, flock, memfd_create, open,
};
use rustix::io::Errno;

use super::caller::Caller;
use super::{Broker, lock};
use crate::access::Access;
use crate::checker::CheckError;
use crate::error::{Denial, Rule};
use crate::escape::printable;
use crate::path::{FinalComponent, ResolvedPath, Resolver, Stat, canonical_fd_path, proc_fd_path};
use crate::policy::git::{GitLayout, GitRole, generate_quarantine_name, read_checked_file};
use crate::protocol::StageEvent;
use crate::seccomp::Syscall;

/// The limit for each kind of staged file. Each holds two of the broker's descriptors.
const MAX_STAGED_FILES: usize = 128;

#[derive(Default)]
pub(super) struct StagedFiles {
    locks: Mutex<Vec<StagedLock>>,
    writes: Mutex<Vec<StagedWrite>>,
    has_discarded_write: AtomicBool,
}

/// The contents that a command has written for a lock file.
struct StagedLock {
    /// The real lock file. It holds the target's current contents, so that it is harmless even if
    /// the host's git mistakes it for its own and renames it.
    placeholder: File,
    contents: File,
}

/// A checked file that the command has opened under its own name.
struct StagedWrite {
    directory: OwnedFd,
    name: PathBuf,
    contents: File,
}

/// Returns a memfd with `initial` contents, and another description of it for the command. That one
/// holds a `flock`, which the kernel releases when its last descriptor is closed.
fn create_memfd(initial: &[u8], flags: OFlags, mode: Mode) -> Result<(File, OwnedFd), Errno> {
    let mut contents = File::from(memfd_create("pinfold-git", MemfdFlags::CLOEXEC)?);
    contents.write_all(initial).map_err(|_| Errno::NOSPC)?;
    let flags = flags & (OFlags::ACCMODE | OFlags::APPEND) | OFlags::CLOEXEC;
    let file = open(proc_fd_path(&contents), flags, Mode::empty())?;
    flock(&file, FlockOperation::NonBlockingLockShared)?;
    fchmod(&file, mode | Mode::RUSR)?;
    Ok((contents, file))
}

fn resolve_in(directory: &OwnedFd, name: &Path) -> Result<ResolvedPath, Errno> {
    let handle = rustix::io::fcntl_dupfd_cloexec(directory, 0)?;
    Resolver::from_directory(handle, canonical_fd_path(directory)?)
        .resolve(name, FinalComponent::Entry)
}

/// Whether `syscall` can create a directory entry.
pub(super) fn may_create_entry(syscall: Syscall) -> bool {
    match syscall {
        Syscall::Open { flags, .. } => flags as i32 & libc::O_CREAT != 0,
        Syscall::Mkdir { .. }
        | Syscall::Mknod { .. }
        | Syscall::Symlink { .. }
        | Syscall::Link { .. }
        | Syscall::Rename { .. }
        | Syscall::Bind { .. } => true,
        _ => false,
    }
}

impl Broker {
    /// Returns the descriptor for the command, if `resolved` is a checked file that it may write.
    pub(super) fn open_staged(
        &self,
        caller: &Caller,
        resolved: &ResolvedPath,
        flags: OFlags,
        mode: Option<Mode>,
    ) -> Result<Option<OwnedFd>, CheckError> {
        let checker = &self.deny_checker;
        let Some(mode) = mode.filter(|_| !flags.contains(OFlags::DIRECTORY)) else {
            return Ok(None);
        };
        if checker.git.is_none() || !GitLayout::has_reserved_name(&resolved.real_path) {
            return Ok(None);
        }
        let Some(role) = checker.find_checked_role(resolved)? else { return Ok(None) };
        if resolved.stat().is_some() && flags.contains(OFlags::EXCL) {
            return Err(Errno::EXIST.into());
        }
        if !checker.is_stageable(resolved)? {
            return Ok(None);
        }
        self.require_grant(Access::Write, resolved)?;
        let mode = match resolved.stat() {
            Some(stat) => Mode::from_raw_mode(stat.mode.into()),
            None => mode - Mode::from_raw_mode(caller.read_umask()?),
        };
        if role == GitRole::Lock {
            return self.stage_lock(resolved, flags, mode).map(Some);
        }
        let mut writes = lock(&self.staged_files.writes);
        if writes.len() >= MAX_STAGED_FILES {
            return Err(Errno::NFILE.into());
        }
        let current = checker.read_replaceable(resolved)?;
        let initial = if flags.contains(OFlags::TRUNC) { &[][..] } else { &current };
        let (contents, file) = create_memfd(initial, flags, mode)?;
        let directory = rustix::io::fcntl_dupfd_cloexec(&resolved.dir, 0)?;
        writes.push(StagedWrite { directory, name: resolved.name.clone().into(), contents });
        Ok(Some(file))
    }

    fn stage_lock(
        &self,
        resolved: &ResolvedPath,
        flags: OFlags,
        mode: Mode,
    ) -> Result<OwnedFd, CheckError> {
        let mut locks = lock(&self.staged_files.locks);
        locks.retain(|staged| Stat::of(&staged.placeholder).is_ok_and(|stat| stat.nlink > 0));
        if locks.len() >= MAX_STAGED_FILES {
            return Err(Errno::NFILE.into());
        }
        let target = resolve_in(&resolved.dir, &Path::new(&resolved.name).with_extension(""))?;
        let current = self.deny_checker.read_replaceable(&target)?;
        // The placeholder must not expose the target's contents to other users.
        let mode = target.stat().map_or(mode, |stat| Mode::from_raw_mode(stat.mode.into()));
        let (contents, file) = create_memfd(&[], flags, mode)?;
        let placeholder = self.deny_checker.create_lock_file(&target, &current, mode)?;
        locks.push(StagedLock { placeholder, contents });
        Ok(file)
    }

    /// Performs the rename if `from` is a regular file and `to` is a checked file, and returns
    /// whether it did.
    pub(super) fn rename_staged(
        &self,
        from: &ResolvedPath,
        to: &ResolvedPath,
        flags: RenameFlags,
    ) -> Result<bool, CheckError> {
        if !RenameFlags::NOREPLACE.contains(flags)
            || !self.deny_checker.is_checked_rename(from, to)?
        {
            return Ok(false);
        }
        if flags == RenameFlags::NOREPLACE && to.stat().is_some() {
            return Err(Errno::EXIST.into());
        }
        // Landlock would stop the removal of `from` only after the copy.
        if !from.real_path.starts_with(to.real_path.parent().unwrap_or(&to.real_path)) {
            self.require_grant(Access::Write, from).map_err(|_| Errno::XDEV)?;
        }
        let (stat, mut locks) = (from.object()?.1, lock(&self.staged_files.locks));
        let index = locks.iter().position(|staged| {
            Stat::of(&staged.placeholder).is_ok_and(|placeholder| placeholder.id == stat.id)
        });
        self.deny_checker.rename_checked(from, index.map(|index| &locks[index].contents), to)?;
        index.map(|index| locks.swap_remove(index));
        Ok(true)
    }

    /// Stores each staged write whose descriptors are all closed. `close` is not trapped, so this
    /// runs before every trapped system call, and when the jail is empty.
    pub(in crate::stage) fn store_closed_files(&self) {
        if self.deny_checker.git.is_none() || lock(&self.staged_files.writes).is_empty() {
            return;
        }
        let Ok(_project_lock) = self.deny_checker.lock_project() else { return };
        let mut writes = lock(&self.staged_files.writes);
        let is_closed = |staged: &mut StagedWrite| {
            flock(&staged.contents, FlockOperation::NonBlockingLockExclusive).is_ok()
        };
        for staged in writes.extract_if(.., is_closed) {
            // A file in a removed directory is lost outside a jail too.
            if !Stat::of(&staged.directory).is_ok_and(|stat| stat.nlink == 0)
                && let Err(error) = self.store_write(&staged)
            {
                self.discard_write(&staged, error);
            }
        }
    }

    fn store_write(&self, staged: &StagedWrite) -> Result<(), CheckError> {
        let target = resolve_in(&staged.directory, &staged.name)?;
        let (contents, mode) = staged.read_contents()?;
        self.deny_checker.write_checked(&target, &contents, mode)
    }

    /// No system call can return `error`, so it is reported as a denial, and it fails the run.
    fn discard_write(&self, staged: &StagedWrite, error: CheckError) {
        let mut reason = match error {
            CheckError::Os(errno) => format!("it cannot be stored: {errno}"),
            CheckError::Other(error) => match error.denial().map(|denial| &denial.rule) {
                Some(Rule::Git { reason }) => reason.clone(),
                _ => error.to_string(),
            },
        };
        if let Ok(name) = self.quarantine_write(staged) {
            reason += &format!("; its contents are in `{}`", printable(&name));
        }
        let path = staged.read_path();
        if !self.staged_files.has_discarded_write.swap(true, SeqCst) {
            self.events.push(StageEvent::WriteDiscarded(path.clone()));
        }
        self.events.push_denial(&Denial {
            access: Access::Write,
            path,
            rule: Rule::Git { reason },
        });
    }

    /// Stores the contents under a name that git ignores, because `mv` removes the original after a
    /// copy. Returns that name.
    fn quarantine_write(&self, staged: &StagedWrite) -> Result<String, CheckError> {
        let (contents, mode) = staged.read_contents()?;
        let name = generate_quarantine_name(&staged.name.to_string_lossy())?;
        let target = resolve_in(&staged.directory, name.as_ref())?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let opened = self.deny_checker.open(&target, flags, mode)?.ok_or(Errno::EXIST)?;
        File::from(opened.finish()?).write_all(&contents).map_err(|_| Errno::IO)?;
        Ok(name)
    }
}

impl StagedWrite {
    fn read_path(&self) -> PathBuf {
        canonical_fd_path(&self.directory).unwrap_or_default().join(&self.name)
    }

    fn read_contents(&self) -> Result<(Vec<u8>, Mode), CheckError> {
        let contents = read_checked_file(&self.contents).map_err(|reason| {
            CheckError::denied(Access::Write, &self.read_path(), Rule::Git { reason })
        })?;
        Ok((contents, Mode::from_raw_mode(Stat::of(&self.contents)?.mode.into())))
    }
}
