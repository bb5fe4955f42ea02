//! Changes a file's size, mode, owner, timestamps or attributes on behalf of a caller.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{
    self, AtFlags, CWD, Gid, IFlags, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, Uid, XattrFlags,
};
use rustix::io::{Errno, Result};
use rustix::process::Resource;

use super::caller::Caller;
use super::{Broker, Outcome, Reply};
use crate::access::Access;
use crate::checker::{CheckError, Mutation, Operation};
use crate::path::{ResolvedPath, Stat, path_bytes, proc_fd_path};
use crate::plan::BrokerFeatures;
use crate::seccomp::{AttrChange, PathArg, TimeUnit};
use crate::sys::process::{kill, read_soft_limit};
use crate::sys::to_errno;

const XATTR_NAME_MAX: usize = 255;
pub(super) const XATTR_SIZE_MAX: u64 = 65536;

/// An [`AttrChange`] whose pointer arguments have been copied from the caller's memory.
enum AttrUpdate {
    Mode(Mode),
    Owner(Option<Uid>, Option<Gid>),
    Times(Timestamps),
    SetXattr(Vec<u8>, Vec<u8>, XattrFlags),
    RemoveXattr(Vec<u8>),
    Flags(IFlags),
}

impl Broker {
    pub(super) fn truncate(&self, caller: &Caller, path_arg: PathArg, length: i64) -> Outcome {
        let size = u64::try_from(length).map_err(|_| Errno::INVAL)?;
        let limit = read_soft_limit(caller.tid, Resource::Fsize)?;
        let resolved = caller.resolve_object(path_arg)?;
        let resolved =
            self.prepare_change(caller, resolved, !self.seccomp.landlock_handles_truncate, false)?;
        let (handle, stat) = resolved.object()?;
        if size > limit && stat.file_type.is_file() && length > fs::fstat(handle)?.st_size {
            kill(caller.tid, libc::SIGXFSZ)?;
            return Err(Errno::FBIG.into());
        }
        self.deny_checker.save_before_truncate(&resolved)?;
        nix::unistd::truncate(&proc_fd_path(handle), length).map_err(to_errno)?;
        Ok(Reply::Done)
    }

    pub(super) fn set_attr(
        &self,
        caller: &Caller,
        path_arg: PathArg,
        change: AttrChange,
    ) -> Outcome {
        let change = AttrUpdate::read(caller, change)?;
        let resolved = caller.resolve_object(path_arg)?;
        let resolved = match change {
            AttrUpdate::Mode(mode) if self.deny_checker.is_mode_probe(&resolved, mode) => {
                self.require_metadata(&resolved, true).map(|()| resolved)?
            }
            _ => self.prepare_change(caller, resolved, true, change.needs_owner())?,
        };
        let (handle, stat) = resolved.object()?;
        self.deny_checker.save(match change {
            AttrUpdate::Flags(_) => Mutation::SetFlags(&resolved.real_path, handle.as_fd()),
            _ => Mutation::SetAttributes(&resolved.real_path, handle.as_fd()),
        })?;
        change.apply(handle, stat)?;
        Ok(Reply::Done)
    }

    /// Checks a change to `target`, and returns the object to apply it to.
    fn prepare_change(
        &self,
        caller: &Caller,
        mut target: ResolvedPath,
        bypasses_landlock: bool,
        needs_owner: bool,
    ) -> std::result::Result<ResolvedPath, CheckError> {
        self.check_attr_change(&target, bypasses_landlock)?;
        if target.stat().is_some_and(|stat| self.copy_on_write.is_shared(stat)) {
            target =
                self.copy_on_write.unshare_file(caller, &self.deny_checker, target, needs_owner)?;
            self.check_attr_change(&target, bypasses_landlock)?;
        }
        Ok(target)
    }

    fn check_attr_change(
        &self,
        resolved: &ResolvedPath,
        bypasses_landlock: bool,
    ) -> std::result::Result<(), CheckError> {
        if resolved.stat().map(|stat| self.is_private_pty(stat)).transpose()? == Some(true) {
            return self.check_pty_denies(Operation::SetAttr, resolved);
        }
        self.deny_checker.check(Operation::SetAttr, resolved)?;
        Ok(self.require_metadata(resolved, bypasses_landlock)?)
    }

    /// Requires a write grant for a change that `bypasses_landlock`, unless the object is on one of
    /// the jail's mounts, whose read-only flag enforces the grants.
    pub(super) fn require_metadata(
        &self,
        resolved: &ResolvedPath,
        bypasses_landlock: bool,
    ) -> Result<()> {
        // A pipe, a socket or a memfd has no path that a grant could cover.
        let is_memfd = resolved.object()?.1.nlink == 0
            && path_bytes(&resolved.real_path).starts_with(b"/memfd:");
        if bypasses_landlock
            && self.has_feature(BrokerFeatures::METADATA)
            && resolved.real_path.has_root()
            && !is_memfd
        {
            let is_on_jail_mount = self.seccomp.has_namespaces
                && self.jail_mounts.contains(&self.procfs, resolved.object()?.0)?;
            if !is_on_jail_mount {
                self.require_grant(Access::Write, resolved)?;
            }
        }
        Ok(())
    }
}

impl AttrUpdate {
    fn read(caller: &Caller, change: AttrChange) -> Result<AttrUpdate> {
        let parse_id = |id: u32| (id != u32::MAX).then_some(id);
        Ok(match change {
            AttrChange::Mode(mode) => AttrUpdate::Mode(Mode::from_raw_mode(mode)),
            AttrChange::Owner(uid, gid) => AttrUpdate::Owner(
                parse_id(uid).map(Uid::from_raw),
                parse_id(gid).map(Gid::from_raw),
            ),
            AttrChange::Times(address, unit) => {
                AttrUpdate::Times(read_timestamps(caller, address, unit)?)
            }
            AttrChange::SetXattr { name, value, size, flags } => {
                let flags = XattrFlags::from_bits_retain(flags);
                if !(XattrFlags::CREATE | XattrFlags::REPLACE).contains(flags) {
                    return Err(Errno::INVAL);
                }
                let name = read_xattr_name(caller, name)?;
                if size > XATTR_SIZE_MAX {
                    return Err(Errno::TOOBIG);
                }
                AttrUpdate::SetXattr(name, caller.read_memory(value, size as usize)?, flags)
            }
            AttrChange::RemoveXattr { name } => {
                AttrUpdate::RemoveXattr(read_xattr_name(caller, name)?)
            }
            AttrChange::Flags(address) => {
                let bytes = caller.read_memory(address, 4)?.try_into().map_err(|_| Errno::FAULT)?;
                AttrUpdate::Flags(IFlags::from_bits_retain(u32::from_ne_bytes(bytes)))
            }
        })
    }

    /// Whether write permission on a file is not enough for this change.
    fn needs_owner(&self) -> bool {
        match self {
            AttrUpdate::Times(times) => [times.last_access, times.last_modification]
                .iter()
                .any(|time| time.tv_nsec != UTIME_NOW),
            AttrUpdate::SetXattr(name, ..) | AttrUpdate::RemoveXattr(name) => {
                !name.starts_with(b"user.")
            }
            AttrUpdate::Mode(_) | AttrUpdate::Owner(..) | AttrUpdate::Flags(_) => true,
        }
    }

    fn apply(self, handle: &OwnedFd, stat: &Stat) -> Result<()> {
        // This path resolves to the object itself, even if that is a symlink.
        let path = proc_fd_path(handle);
        match self {
            AttrUpdate::Mode(_) if stat.file_type.is_symlink() => Err(Errno::OPNOTSUPP),
            AttrUpdate::Mode(mode) => fs::chmod(path, mode),
            AttrUpdate::Owner(uid, gid) => fs::chownat(handle, "", uid, gid, AtFlags::EMPTY_PATH),
            AttrUpdate::Times(times) => fs::utimensat(CWD, path, &times, AtFlags::empty()),
            AttrUpdate::SetXattr(name, value, flags) => fs::setxattr(path, name, &value, flags),
            AttrUpdate::RemoveXattr(name) => fs::removexattr(path, name),
            AttrUpdate::Flags(flags) if stat.file_type.is_file() || stat.file_type.is_dir() => {
                let open = |access| fs::open(&path, access | OFlags::CLOEXEC, Mode::empty());
                fs::ioctl_setflags(open(OFlags::RDONLY).or_else(|_| open(OFlags::WRONLY))?, flags)
            }
            AttrUpdate::Flags(_) => Err(Errno::NOTTY),
        }
    }
}

pub(super) fn read_xattr_name(caller: &Caller, address: u64) -> Result<Vec<u8>> {
    let name = caller.read_c_string(address, XATTR_NAME_MAX + 1)?;
    name.filter(|name| !name.is_empty()).ok_or(Errno::RANGE)
}

fn read_timestamps(caller: &Caller, address: u64, unit: TimeUnit) -> Result<Timestamps> {
    let read_words = |count: usize| -> Result<Vec<i64>> {
        let bytes = caller.read_memory(address, count * 8)?;
        Ok(bytes.as_chunks().0.iter().copied().map(i64::from_ne_bytes).collect())
    };
    let words = match unit {
        _ if address == 0 => vec![0, UTIME_NOW, 0, UTIME_NOW],
        TimeUnit::Seconds => read_words(2)?.into_iter().flat_map(|seconds| [seconds, 0]).collect(),
        TimeUnit::Nanoseconds => read_words(4)?,
        TimeUnit::Microseconds => match read_words(4)?[..] {
            [atime, atime_micros @ 0..1_000_000, mtime, mtime_micros @ 0..1_000_000] => {
                vec![atime, atime_micros * 1000, mtime, mtime_micros * 1000]
            }
            _ => return Err(Errno::INVAL),
        },
    };
    let time = |index: usize| Timespec { tv_sec: words[index], tv_nsec: words[index + 1] };
    Ok(Timestamps { last_access: time(0), last_modification: time(2) })
}
