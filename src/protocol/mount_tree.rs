//! The mounts of a jail. They precede the job, so that a stage can create them in advance.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::lossless;
use crate::path::Identity;
use crate::plan::{Mount, MountKind, Plan};

/// The first message to a stage that has a mount namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MountTree {
    pub pins: Vec<Pin>,
    pub mounts: Vec<Mount>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pin {
    #[serde(with = "lossless")]
    pub path: PathBuf,
    pub identity: Option<Identity>,
    pub is_dir: bool,
    pub optional: bool,
}

impl MountTree {
    /// `identities` has the inode of each of the plan's pins.
    pub(crate) fn new(
        plan: &Plan,
        identities: impl Iterator<Item = Option<Identity>>,
    ) -> MountTree {
        let pins = plan.pins.iter().zip(identities).map(|(spec, identity)| Pin {
            path: spec.path.clone(),
            identity,
            is_dir: spec.is_dir,
            optional: spec.optional,
        });
        MountTree { pins: pins.collect(), mounts: plan.mounts.clone() }
    }

    pub(crate) fn identities(&self) -> impl Iterator<Item = Option<Identity>> {
        self.pins.iter().map(|pin| pin.identity)
    }

    /// Returns the tree for a stage that may be idle while the host renames or replaces files. No
    /// mount of it is optional, so verification detects each such change. Returns `None` if some
    /// mount cannot be verified.
    pub(crate) fn to_fully_verified(&self) -> Option<MountTree> {
        if self.mounts.iter().any(Mount::is_hidden) || self.identities().any(|id| id.is_none()) {
            return None;
        }
        let mut tree = self.clone();
        tree.pins.iter_mut().for_each(|pin| pin.optional = false);
        for mount in &mut tree.mounts {
            if let MountKind::Mask { optional, .. } = &mut mount.kind {
                *optional = false;
            }
        }
        Some(tree)
    }
}
