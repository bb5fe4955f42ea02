//! Verifies each mount against its pin before the command starts.

use rustix::fs::{StatVfsMountFlags, fstatvfs, statvfs};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_remount};

use crate::error::Context;
use crate::path::ParentDirCache;
use crate::plan::{BindMode, Mount, MountKind};
use crate::protocol::{MountTree, StageFailure};

/// The `statvfs` flag, whose value differs from that of `MS_RELATIME`.
const ST_RELATIME: u64 = 0x1000;

pub(crate) fn verify_mounts(tree: &MountTree) -> Result<(), StageFailure> {
    let (mut parent_cache, mut visible_mounts) =
        (ParentDirCache::default(), tree.mounts.iter().filter(|mount| !mount.is_hidden()));
    visible_mounts.try_for_each(|mount| verify_mount(tree, mount, &mut parent_cache))
}

fn verify_mount(
    tree: &MountTree,
    Mount { target, kind, on_host, .. }: &Mount,
    parent_cache: &mut ParentDirCache,
) -> Result<(), StageFailure> {
    if matches!(kind, MountKind::Dir | MountKind::Symlink(_) | MountKind::Copy { .. }) {
        return Ok(());
    }
    // If the target is a mount root, the mount was not redirected by a symlink.
    let result = match on_host {
        true => parent_cache.open(target).and_then(|(fd, stat)| Ok((stat, fstatvfs(fd)?.f_flag))),
        // Nothing can change the jail's own directories yet, so both lookups find the same mount.
        false => parent_cache.stat(target).and_then(|stat| Ok((stat, statvfs(target)?.f_flag))),
    };
    let mounted = match result {
        Ok((stat, flags)) if stat.is_mount_root => Some((stat, flags)),
        Ok(_) | Err(Errno::LOOP | Errno::NOENT | Errno::NOTDIR) => None,
        Err(errno) => return Err(errno).path_context("check", target).map_err(Into::into),
    };
    let read_only = mounted.is_some_and(|(_, flags)| flags.contains(StatVfsMountFlags::RDONLY));
    let is_valid = match *kind {
        MountKind::Bind { pin: index, mode } => {
            let pin = &tree.pins[index];
            let Some((stat, flags)) = mounted.filter(|(stat, _)| Some(stat.id) == pin.identity)
            else {
                return if pin.optional { Ok(()) } else { Err(StageFailure::Replaced(index)) };
            };
            // bwrap cannot make a device's mount read-only without also setting `nodev`. On a
            // writable mount the owner could change the host's device node, and root owns them all.
            if mode == BindMode::Device
                && !read_only
                && stat.uid == 0
                && rustix::process::geteuid().is_root()
            {
                remount(target, flags, MountFlags::RDONLY)
                    .path_context("protect the device", target)?;
            }
            read_only || matches!(mode, BindMode::Writable | BindMode::Device)
        }
        MountKind::Mask { optional, .. } => {
            optional || (read_only && mounted.is_some_and(|(stat, _)| stat.mode == 0))
        }
        MountKind::SkeletonTmpfs | MountKind::Dev | MountKind::Proc { is_writable: false } => {
            read_only
        }
        _ => mounted.is_some(),
    };
    if is_valid {
        Ok(())
    } else {
        Err(Errno::STALE).path_context("verify the mount at", target).map_err(Into::into)
    }
}

/// Adds `added_flags` to the mount at `target`. Its `current_flags` are locked, so the remount must
/// repeat them.
pub(crate) fn remount(
    target: &std::path::Path,
    current_flags: StatVfsMountFlags,
    added_flags: MountFlags,
) -> rustix::io::Result<()> {
    let preserved_flags = MountFlags::RDONLY
        | MountFlags::NODEV
        | MountFlags::NOSUID
        | MountFlags::NOEXEC
        | MountFlags::NOATIME
        | MountFlags::NODIRATIME;
    let mut flags = MountFlags::from_bits_retain(current_flags.bits() as u32) & preserved_flags;
    if current_flags.bits() & ST_RELATIME == 0 && !flags.contains(MountFlags::NOATIME) {
        flags |= MountFlags::STRICTATIME;
    }
    mount_remount(target, flags | MountFlags::BIND | added_flags, "")
}
