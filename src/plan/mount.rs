//! One step in building a jail's mount tree.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::lossless;
use crate::path::path_bytes;

/// The masked directory that contains the extra bind mounts for rename barriers.
pub(super) const HIDDEN_MOUNTS_DIR: &str = "/dev/.held";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Mount {
    #[serde(with = "lossless")]
    pub target: PathBuf,
    pub kind: MountKind,
    /// Whether `target` is within a bind mount of the host, where no mount point may be created.
    pub on_host: bool,
    /// Whether `target` is a directory of a skeleton tmpfs that is an ancestor of a grant. Some
    /// programs open each ancestor of their working directory.
    pub is_listable: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum MountKind {
    /// An empty file or directory with mode 000.
    Mask {
        is_dir: bool,
        optional: bool,
    },
    Bind {
        pin: usize,
        mode: BindMode,
    },
    /// A copy of a pinned file, in the skeleton tmpfs.
    Copy {
        pin: usize,
    },
    Proc {
        /// Only Landlock restricts writes, so that the stage can perform some for the command.
        is_writable: bool,
    },
    /// A [`MountKind::SkeletonTmpfs`] that can be listed.
    Dev,
    Devpts,
    /// A private, writable tmpfs.
    WritableTmpfs,
    /// A tmpfs that contains only mount points and their ancestors. It is remounted read-only.
    SkeletonTmpfs,
    Symlink(#[serde(with = "lossless")] PathBuf),
    /// A directory of the enclosing tmpfs.
    Dir,
    /// A mount whose only purpose is to make `rename` of its mount point fail with `EBUSY`.
    RenameBarrier,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum BindMode {
    /// Read-only, over a part of a writable mount.
    Protected,
    Device,
    Writable,
    ReadOnly,
}

impl MountKind {
    /// Whether it is remounted read-only after all mounts beneath it exist.
    #[cfg_attr(not(any(feature = "bwrap", feature = "native")), expect(dead_code))]
    pub(crate) fn is_remounted_read_only(&self) -> bool {
        matches!(
            self,
            MountKind::SkeletonTmpfs | MountKind::Dev | MountKind::Proc { is_writable: false }
        )
    }

    /// Of two mounts with the same target, the one with the lower value is kept.
    pub(super) fn precedence(&self) -> (u8, Option<BindMode>) {
        match self {
            MountKind::Mask { .. } => (0, None),
            MountKind::Proc { .. } | MountKind::Dev | MountKind::Devpts => (1, None),
            MountKind::Bind { mode, .. } => (2, Some(*mode)),
            MountKind::Copy { .. } | MountKind::WritableTmpfs | MountKind::SkeletonTmpfs => {
                (3, None)
            }
            MountKind::Symlink(_) => (4, None),
            MountKind::Dir | MountKind::RenameBarrier => (5, None),
        }
    }
}

impl Mount {
    #[cfg_attr(not(feature = "bwrap"), expect(dead_code))]
    pub(crate) fn is_root(&self) -> bool {
        path_bytes(&self.target) == b"/"
    }

    /// The mode of a [`MountKind::Dir`] or a [`MountKind::SkeletonTmpfs`].
    #[cfg_attr(not(any(feature = "bwrap", feature = "native")), expect(dead_code))]
    pub(crate) fn get_directory_mode(&self) -> u32 {
        if self.is_listable { 0o555 } else { 0o111 }
    }

    /// Whether a later mount hides this one, so that the stage cannot check it.
    pub(crate) fn is_hidden(&self) -> bool {
        is_beneath(&self.target, HIDDEN_MOUNTS_DIR.as_ref())
    }
}

pub(super) fn is_beneath(path: &Path, dir: &Path) -> bool {
    let rest = path_bytes(path).strip_prefix(path_bytes(dir));
    path_bytes(dir) == b"/" || rest.is_some_and(|rest| rest.starts_with(b"/"))
}
