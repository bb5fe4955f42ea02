//! Opens a file on behalf of a caller.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use nix::unistd::{Pid, getsid};
use rustix::fs::{ABS, CWD, Mode, OFlags, makedev, minor, openat};
use rustix::io::Errno;

use super::caller::Caller;
use super::open_flags::OpenFlags;
use super::procfs::is_on_procfs;
use super::{Broker, Outcome, Reply};
use crate::access::Access;
use crate::checker::{CheckError, Operation, is_read_only_truncate};
use crate::path::{FinalComponent, ResolvedPath, Stat, path_bytes, path_from_bytes};
use crate::plan::BrokerFeatures;
use crate::procfs::ProcessStat;
use crate::seccomp::PathArg;

/// The number of attempts when a directory entry keeps changing between resolution and open.
const MAX_OPEN_ATTEMPTS: usize = 64;

impl Broker {
    pub(super) fn open(
        &self,
        caller: &Caller,
        path_arg: PathArg,
        flags: u32,
        mode: u32,
    ) -> Outcome {
        let OpenFlags { flags, allows_empty_path } = OpenFlags::parse(flags)?;
        let is_tmpfile = flags.intersects(OFlags::TMPFILE - OFlags::DIRECTORY);
        // Kernel versions differ on these flag combinations, and all validate the flags before the
        // path.
        if (is_tmpfile || flags.contains(OFlags::CREATE | OFlags::DIRECTORY))
            && openat(ABS, "", flags, Mode::empty()).is_err_and(|errno| errno == Errno::INVAL)
        {
            return Err(Errno::INVAL.into());
        }
        let at_flags = if allows_empty_path { libc::AT_EMPTY_PATH } else { 0 };
        let path = caller.read_path(PathArg { flags: at_flags, ..path_arg })?;
        let may_create = is_tmpfile || flags.contains(OFlags::CREATE);
        // The kernel allocates the descriptor first, so an open that fails with `EMFILE` has no
        // effect.
        if flags.intersects(OFlags::CREATE | OFlags::TRUNC) {
            caller.check_fd_available()?;
        }
        let mode = may_create.then(|| Mode::from_raw_mode(mode & 0o7777));
        let reply = |file| Reply::File { file, cloexec: flags.contains(OFlags::CLOEXEC) };
        if !path.is_empty()
            && let Some(file) =
                self.open_without_symlinks(caller, path_arg.dirfd, &path, flags, mode)?
        {
            return Ok(reply(file));
        }
        for _ in 0..MAX_OPEN_ATTEMPTS {
            if let Some(file) = self.open_resolved(caller, path_arg.dirfd, &path, flags, mode)? {
                return Ok(reply(file));
            }
        }
        Err(Errno::AGAIN.into())
    }

    /// The fast path, for a path without symlinks to a file that is not a device or in `/proc`.
    fn open_without_symlinks(
        &self,
        caller: &Caller,
        dirfd: i32,
        path: &Path,
        flags: OFlags,
        mode: Option<Mode>,
    ) -> Result<Option<OwnedFd>, CheckError> {
        let _guard = mode.map(|_| self.directory_lock.lock_with_umask(caller)).transpose()?;
        let trimmed_path =
            path_from_bytes(path_bytes(path).strip_prefix(b"./").unwrap_or(path_bytes(path)));
        let (start, real_path) = match path.has_root() {
            true => (None, path.to_owned()),
            false => {
                let start = caller.open_fd_path(dirfd, OFlags::DIRECTORY)?;
                match self.procfs.read_directory_path(&start) {
                    Some(real_path) if !trimmed_path.has_root() => {
                        (Some(start), real_path.join(trimmed_path))
                    }
                    _ => return Ok(None),
                }
            }
        };
        caller.check_still_waiting()?;
        let (start, mode) =
            (start.as_ref().map_or(CWD, AsFd::as_fd), mode.unwrap_or(Mode::empty()));
        match self
            .deny_checker
            .open_without_symlinks(start, trimmed_path, &real_path, flags, mode)
            .transpose()?
        {
            Some(opened) if self.writes_shared_file(flags, &opened.stat) => Ok(None),
            Some(opened) if !opened.stat.is_device() && !is_on_procfs(&opened, &opened.stat) => {
                Ok(Some(opened.finish()?))
            }
            _ => Ok(None),
        }
    }

    /// `mode` is set if the open can create a file. Returns `None` if the entry changed after
    /// resolution.
    fn open_resolved(
        &self,
        caller: &Caller,
        dirfd: i32,
        path: &Path,
        flags: OFlags,
        mode: Option<Mode>,
    ) -> Result<Option<OwnedFd>, CheckError> {
        let mut guard = mode.map(|_| self.directory_lock.lock_with_umask(caller)).transpose()?;
        let mut resolved = caller.resolve_at(dirfd, path, FinalComponent::for_open(flags))?;
        if let Some(file) = self.open_staged(caller, &resolved, flags, mode)? {
            return Ok(Some(file));
        }
        if resolved.stat().is_some_and(|stat| self.writes_shared_file(flags, stat)) {
            resolved =
                self.copy_on_write.unshare_file(caller, &self.deny_checker, resolved, false)?;
        }
        if self.has_feature(BrokerFeatures::DEVICES) && resolved.stat().is_some_and(Stat::is_device)
        {
            self.require_grant(Access::Device, &resolved)?;
        }
        if resolved.stat().is_some_and(|stat| stat.is_device() && stat.rdev == makedev(5, 0)) {
            self.deny_checker.check(Operation::Read, &resolved)?;
            resolved = find_controlling_terminal(caller)?.unwrap_or(resolved);
        }
        if let Ok((handle, stat)) = resolved.object() {
            // The stage may read `/proc` even if the command may not. A block device exposes the
            // contents of denied files.
            let required_access = match stat.file_type.is_block_device() {
                true => Some(Access::Device),
                false => {
                    (!self.may_read_proc && is_on_procfs(handle, stat)).then_some(Access::Read)
                }
            };
            required_access.map_or(Ok(()), |access| self.require_grant(access, &resolved))?;
            // Before ABI 3, Landlock checks `O_RDONLY` with `O_TRUNC` as a read, yet the kernel
            // truncates.
            if is_read_only_truncate(flags)
                && stat.file_type.is_file()
                && !flags.contains(OFlags::DIRECTORY)
            {
                self.require_metadata(&resolved, !self.seccomp.landlock_handles_truncate)?;
            }
            // Opening a FIFO or a device can block, so the directory lock is released first.
            if (stat.file_type.is_fifo() || stat.is_device()) && guard.take().is_some() {
                resolved.via_magic_link |= could_be_recreated(&resolved, stat);
            }
        }
        let opened = self.deny_checker.open(&resolved, flags, mode.unwrap_or(Mode::empty()));
        drop(guard);
        if opened.is_err()
            && let Some(redacted) =
                self.deny_checker.open_redacted(&resolved, flags, &self.grant_checker)?
            && !could_be_committed(caller, &resolved.real_path)
        {
            self.events.push_denial(&redacted.denial);
            return Ok(Some(redacted.file));
        }
        let opened = opened?;
        let is_resolved_inode =
            |stat: &Stat| resolved.stat().is_some_and(|resolved_stat| resolved_stat.id == stat.id);
        let opened =
            opened.filter(|opened| !opened.stat.is_device() || is_resolved_inode(&opened.stat));
        // A shared file may have been renamed to this path since it was resolved.
        let opened = opened.filter(|opened| !self.writes_shared_file(flags, &opened.stat));
        opened.map(|opened| opened.finish()).transpose()
    }

    /// Whether an open with `flags` could change a file that must be copied first.
    fn writes_shared_file(&self, flags: OFlags, stat: &Stat) -> bool {
        flags.intersects(OFlags::ACCMODE | OFlags::TRUNC)
            && !flags.contains(OFlags::CREATE | OFlags::EXCL)
            && !flags.contains(OFlags::DIRECTORY)
            && self.copy_on_write.is_shared(stat)
    }

    /// Fails with `EACCES` unless a grant allows `access`. As with Landlock, no denial is reported.
    pub(super) fn require_grant(
        &self,
        access: Access,
        resolved: &ResolvedPath,
    ) -> Result<(), Errno> {
        self.grant_checker
            .find_ungranted_layer(access, &resolved.real_path)
            .map_or(Ok(()), |_| Err(Errno::ACCESS))
    }
}

/// Whether the command could unlink the object so that `O_CREAT` creates a file instead. The flag
/// is kept only for another user's object, so that `fs.protected_fifos` applies.
fn could_be_recreated(resolved: &ResolvedPath, stat: &Stat) -> bool {
    let euid = rustix::process::geteuid().as_raw();
    let is_foreign_sticky =
        |parent: Stat| parent.uid != euid && parent.mode & Mode::SVTX.bits() as u16 != 0;
    stat.uid != euid && !Stat::of(&resolved.dir).is_ok_and(is_foreign_sticky)
}

/// Finds the caller's controlling terminal, if it differs from the broker's `/dev/tty`.
pub(super) fn find_controlling_terminal(caller: &Caller) -> Result<Option<ResolvedPath>, Errno> {
    let device = ProcessStat::read(caller.tid).ok_or(Errno::SRCH)?.tty_device.into();
    if device == 0 {
        return Err(Errno::NXIO);
    }
    if getsid(Some(Pid::from_raw(caller.tid))) == getsid(None) {
        return Ok(None);
    }
    // The jail's terminals have the same device numbers as the host's, so the caller's standard
    // streams are tried first.
    let streams = (0..3).map(|fd| format!("/proc/{}/fd/{fd}", caller.tid));
    let candidate_paths =
        streams.chain([format!("/dev/pts/{}", minor(device)), "/dev/console".into()]);
    let mut candidates = candidate_paths
        .flat_map(|name| caller.resolve_at(0, name.as_ref(), FinalComponent::Follow));
    let is_controlling_terminal = |resolved: &ResolvedPath| {
        resolved.stat().is_some_and(|stat| stat.is_device() && stat.rdev == device)
    };
    candidates.find(is_controlling_terminal).map(Some).ok_or(Errno::NXIO)
}

/// Whether `caller` is git, and `real_path` is in a work tree. git would commit a redacted file as
/// empty, and a checkout on the host would then erase it.
fn could_be_committed(caller: &Caller, real_path: &Path) -> bool {
    let is_git = |name: Vec<u8>| name == b"git\n" || name.starts_with(b"git-");
    caller.read_name().is_ok_and(is_git)
        && real_path.iter().all(|name| name != ".git")
        && real_path.ancestors().any(|directory| directory.join(".git").symlink_metadata().is_ok())
}
