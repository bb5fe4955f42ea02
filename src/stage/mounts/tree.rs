//! Attaches the jail's mounts at their targets.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::mpsc::sync_channel;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, chmodat, symlinkat};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount};
use rustix::process::{fchdir, pivot_root};

use super::sources::{MountSources, PreparedMounts, READ_ONLY, attach_mount, create_node};
use crate::error::Context;
use crate::path::{open_no_symlinks, path_bytes, path_from_bytes};
use crate::plan::{Mount, MountKind};
use crate::protocol::{MountTree, StageFailure};
use crate::sys::set_mount_attributes;

/// Minimum mount count at which a second thread saves more time than its spawn costs.
const MIN_MOUNTS_FOR_THREAD: usize = 96;
/// At most three batches are open at once. Above 64 descriptors the kernel expands the descriptor
/// table, which stalls a multithreaded process for milliseconds.
const BATCH_SIZE: usize = 12;

/// Builds the jail's mount tree and makes it the root directory.
pub(crate) fn enter_mount_tree(
    tree: &MountTree,
    prepared: PreparedMounts,
) -> Result<(), StageFailure> {
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    mount_change("/", private).context("set mount propagation to private")?;
    let mut sources = MountSources::new(tree, prepared)?;
    let (root_mount, rest) =
        tree.mounts.split_first().ok_or(Errno::INVAL).context("find the jail's root")?;
    let root =
        sources.create_source(root_mount)?.ok_or(Errno::NOENT).context("find the jail's root")?;
    attach_mount(&root, CWD, "/".as_ref()).context("mount the jail's root")?;

    let mut mounts_with_sources =
        rest.iter().map(|mount| sources.create_source(mount).map(|source| (mount, source)));
    let attach = |entry: Result<_, StageFailure>| {
        entry.and_then(|(mount, source)| apply_mount(tree, &root, mount, source))
    };
    if rest.len() < MIN_MOUNTS_FOR_THREAD {
        mounts_with_sources.try_for_each(attach)?;
    } else {
        std::thread::scope(|scope| {
            let (sender, batches) = sync_channel(1);
            let batch = move || {
                Some(Vec::from_iter(mounts_with_sources.by_ref().take(BATCH_SIZE)))
                    .filter(|entries| !entries.is_empty())
            };
            let produce_batches =
                move || std::iter::from_fn(batch).try_for_each(|batch| sender.send(batch));
            std::thread::Builder::new()
                .spawn_scoped(scope, produce_batches)
                .context("start a thread in the stage")?;
            batches.into_iter().flatten().try_for_each(attach)
        })?;
    }
    for mount in tree.mounts.iter().filter(|mount| mount.kind.is_remounted_read_only()) {
        let target = &mount.target;
        if mount.is_listable {
            let mode = Mode::from_raw_mode(mount.get_directory_mode());
            chmodat(&root, strip_root(target), mode, AtFlags::empty())
                .path_context("set the mode of", target)?;
        }
        let mount = open_no_symlinks(&root, strip_root(target), OFlags::PATH);
        mount
            .and_then(|mount| set_mount_attributes(mount, READ_ONLY, false))
            .path_context("set the read-only flag on", target)?;
    }

    let pivot_result = fchdir(&root).and_then(|()| pivot_root(".", "."));
    pivot_result
        .and_then(|()| unmount(".", UnmountFlags::DETACH))
        .context("enter the jail's root")
        .map_err(Into::into)
}

fn apply_mount(
    tree: &MountTree,
    root: &OwnedFd,
    mount: &Mount,
    source: Option<OwnedFd>,
) -> Result<(), StageFailure> {
    let (target, relative_path) = (&mount.target, strip_root(&mount.target));
    let (pin, is_dir, optional) = match mount.kind {
        MountKind::Symlink(ref link_target) => {
            return symlinkat(link_target, root, relative_path)
                .path_context("create the symlink", target)
                .map_err(Into::into);
        }
        MountKind::Dir => {
            return create_node(root, relative_path, true, mount.get_directory_mode())
                .path_context("create the directory", target)
                .map_err(Into::into);
        }
        MountKind::Bind { pin, .. } => (Some(pin), tree.pins[pin].is_dir, tree.pins[pin].optional),
        MountKind::Mask { is_dir, optional } => (None, is_dir, optional),
        _ => (None, true, false),
    };
    let Some(source) = source else { return Ok(()) };
    let result = match mount.on_host {
        true => open_no_symlinks(root, relative_path, OFlags::PATH)
            .and_then(|mount_point| attach_mount(&source, mount_point, "".as_ref())),
        false => create_node(root, relative_path, is_dir, 0)
            .and_then(|()| attach_mount(&source, root, relative_path)),
    };
    match (result, pin) {
        (Err(Errno::NOENT | Errno::LOOP | Errno::NOTDIR | Errno::INVAL), _) if optional => Ok(()),
        (Err(Errno::NOENT | Errno::LOOP | Errno::NOTDIR), Some(pin)) => {
            Err(StageFailure::Replaced(pin))
        }
        (other, _) => other.path_context("mount", target).map_err(Into::into),
    }
}

fn strip_root(path: &Path) -> &Path {
    path_from_bytes(path_bytes(path).get(1..).filter(|rest| !rest.is_empty()).unwrap_or(b"."))
}
