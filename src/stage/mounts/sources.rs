//! Creates each of the jail's mounts as a detached mount.

use std::mem::discriminant;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode as Permissions, OFlags, mkdirat, mknodat};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags as Flags, MoveMountFlags, OpenTreeFlags,
    fsconfig_create, fsconfig_set_string, fsmount, fsopen, move_mount, open_tree,
};

use crate::error::Context;
use crate::path::{ParentDirCache, Stat, open_no_symlinks, path_bytes};
use crate::plan::{BindMode, Mount, MountKind};
use crate::protocol::{MountTree, StageFailure};
use crate::sys::set_mount_attributes;

const NOSUID_NODEV: Flags = Flags::MOUNT_ATTR_NOSUID.union(Flags::MOUNT_ATTR_NODEV);
pub(crate) const READ_ONLY: Flags = Flags::MOUNT_ATTR_RDONLY;

/// The empty filesystems that nearly every jail needs, created before the tree is received.
pub(crate) struct PreparedMounts(Vec<(MountKind, OwnedFd)>);

impl PreparedMounts {
    /// A filesystem that cannot be created is retried when it is needed, and the error reported
    /// then.
    pub(crate) fn create() -> PreparedMounts {
        let common_kinds = [
            MountKind::SkeletonTmpfs,
            MountKind::Proc { is_writable: false },
            MountKind::Dev,
            MountKind::Devpts,
            MountKind::WritableTmpfs,
            MountKind::WritableTmpfs,
        ];
        PreparedMounts(
            common_kinds
                .into_iter()
                .filter_map(|kind| create_filesystem(&kind).ok().map(|mount| (kind, mount)))
                .collect(),
        )
    }

    fn take(&mut self, kind: &MountKind) -> rustix::io::Result<OwnedFd> {
        match self
            .0
            .iter()
            .position(|(prepared_kind, _)| discriminant(prepared_kind) == discriminant(kind))
        {
            Some(position) => Ok(self.0.swap_remove(position).1),
            None => create_filesystem(kind),
        }
    }
}

pub(crate) struct MountSources<'a> {
    tree: &'a MountTree,
    prepared: PreparedMounts,
    parent_cache: ParentDirCache,
    root_clones: Vec<OwnedFd>,
    /// A tmpfs with one file and one directory. Every mask is a bind mount of one of them.
    masks: Option<OwnedFd>,
}

impl<'a> MountSources<'a> {
    /// Clones the bind mounts of `/` in advance. The new root is mounted over the old one: absolute
    /// paths still resolve on the host, but a later recursive clone of `/` would include the new
    /// root.
    pub(crate) fn new(
        tree: &'a MountTree,
        prepared: PreparedMounts,
    ) -> Result<MountSources<'a>, StageFailure> {
        let mut sources = MountSources {
            tree,
            prepared,
            parent_cache: ParentDirCache::default(),
            root_clones: Vec::new(),
            masks: None,
        };
        for mount in tree.mounts.iter().rev() {
            if let MountKind::Bind { pin, mode } = mount.kind
                && path_bytes(&tree.pins[pin].path) == b"/"
            {
                let root_clone = sources.clone_pinned(pin, mode)?;
                sources.root_clones.extend(root_clone);
            }
        }
        Ok(sources)
    }

    /// Returns `None` for a symlink, a directory, or an optional mount whose source no longer
    /// exists.
    pub(crate) fn create_source(
        &mut self,
        Mount { target, kind, .. }: &Mount,
    ) -> Result<Option<OwnedFd>, StageFailure> {
        match *kind {
            MountKind::Symlink(_) | MountKind::Dir => Ok(None),
            // Only bwrap's plan has copies.
            MountKind::Copy { .. } => {
                Err(Errno::INVAL).path_context("copy", target).map_err(Into::into)
            }
            MountKind::Bind { pin, .. } if path_bytes(&self.tree.pins[pin].path) == b"/" => {
                Ok(self.root_clones.pop())
            }
            MountKind::Bind { pin, mode } => self.clone_pinned(pin, mode),
            MountKind::Mask { is_dir: false, .. } => {
                self.clone_mask("file").map(Some).path_context("mask", target).map_err(Into::into)
            }
            MountKind::Mask { .. } | MountKind::RenameBarrier => {
                self.clone_mask("dir").map(Some).path_context("mask", target).map_err(Into::into)
            }
            _ => {
                self.prepared.take(kind).map(Some).path_context("mount", target).map_err(Into::into)
            }
        }
    }

    /// A descriptor from the engine's mount namespace cannot be mounted in this one, so the pin's
    /// path is reopened without following symlinks, and must resolve to the pinned inode.
    fn clone_pinned(
        &mut self,
        index: usize,
        mode: BindMode,
    ) -> Result<Option<OwnedFd>, StageFailure> {
        let pin = &self.tree.pins[index];
        let result = match self.parent_cache.split_at_cached_parent(&pin.path) {
            Some((parent, name)) => clone_tree(parent, name),
            None => open_no_symlinks(CWD, &pin.path, OFlags::PATH)
                .and_then(|handle| clone_tree(handle, "")),
        };
        let clone = match result.and_then(|clone| Ok((Stat::of(&clone)?, clone))) {
            Ok((stat, clone)) if Some(stat.id) == pin.identity && !stat.file_type.is_symlink() => {
                clone
            }
            Ok(_) | Err(Errno::LOOP | Errno::NOENT | Errno::NOTDIR) => {
                return if pin.optional { Ok(None) } else { Err(StageFailure::Replaced(index)) };
            }
            Err(errno) => return Err(errno).path_context("mount", &pin.path).map_err(Into::into),
        };
        let flags = match mode {
            BindMode::Writable => NOSUID_NODEV,
            BindMode::ReadOnly | BindMode::Protected => NOSUID_NODEV | READ_ONLY,
            // A read-only mount allows writes to a device, but not `chmod`.
            BindMode::Device => Flags::MOUNT_ATTR_NOSUID | READ_ONLY,
        };
        set_mount_attributes(&clone, flags, true).path_context("mount", &pin.path)?;
        Ok(Some(clone))
    }

    fn clone_mask(&mut self, name: &str) -> rustix::io::Result<OwnedFd> {
        if let Some(masks) = &self.masks {
            return clone_tree(masks, name);
        }
        let masks = create_filesystem(&MountKind::SkeletonTmpfs)?;
        create_node(&masks, "file".as_ref(), false, 0)?;
        create_node(&masks, "dir".as_ref(), true, 0)?;
        set_mount_attributes(&masks, READ_ONLY, false)?;
        // Only an attached mount can be cloned. The old `/proc` is the source of no grant.
        attach_mount(&masks, CWD, "/proc".as_ref())?;
        clone_tree(self.masks.insert(masks), name)
    }
}

fn create_filesystem(kind: &MountKind) -> rustix::io::Result<OwnedFd> {
    let nosuid_noexec = Flags::MOUNT_ATTR_NOSUID | Flags::MOUNT_ATTR_NOEXEC;
    let (filesystem, options, flags): (_, &[_], _) = match kind {
        MountKind::Proc { .. } => ("proc", &[], NOSUID_NODEV | nosuid_noexec),
        MountKind::Devpts => ("devpts", &[("mode", "620"), ("ptmxmode", "666")], nosuid_noexec),
        MountKind::WritableTmpfs => ("tmpfs", &[("mode", "1777")], NOSUID_NODEV),
        MountKind::Dev => ("tmpfs", &[("mode", "755")], NOSUID_NODEV),
        _ => ("tmpfs", &[("mode", "111")], NOSUID_NODEV),
    };
    let context = fsopen(filesystem, FsOpenFlags::FSOPEN_CLOEXEC)?;
    options.iter().try_for_each(|&(key, value)| fsconfig_set_string(&context, key, value))?;
    fsconfig_create(&context)?;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)
}

/// Does not follow a symlink at `name`.
fn clone_tree(dir: impl AsFd, name: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW
        | OpenTreeFlags::AT_NO_AUTOMOUNT;
    open_tree(dir, name, flags | OpenTreeFlags::AT_RECURSIVE | OpenTreeFlags::AT_EMPTY_PATH)
}

pub(crate) fn create_node(
    dir: &OwnedFd,
    name: &Path,
    is_dir: bool,
    mode: u32,
) -> rustix::io::Result<()> {
    match Permissions::from_raw_mode(mode) {
        mode if is_dir => mkdirat(dir, name, mode),
        mode => mknodat(dir, name, FileType::RegularFile, mode, 0),
    }
}

pub(crate) fn attach_mount(
    source: &OwnedFd,
    dir: impl AsFd,
    name: &Path,
) -> rustix::io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    move_mount(source, "", dir, name, flags)
}
