//! The files and directories that a dispatch pins.

use std::path::{Path, PathBuf};

use super::{PTS, PlanInputs};
use crate::access::{Access, Rights};
use crate::path::{DEV_NULL, Stat};

/// A file or directory to pin.
#[derive(Clone, Debug)]
pub(crate) struct PinSpec {
    pub path: PathBuf,
    /// The file that `path` must resolve to, or `None` if it is to be created.
    pub expected_stat: Option<Stat>,
    pub is_dir: bool,
    /// The rights of its Landlock rule.
    pub rights: Rights,
    /// The grant's access, or `None` for an auxiliary pin, which is not journaled.
    pub access: Option<Access>,
    /// Whether the pin is skipped if `path` no longer exists.
    pub optional: bool,
}

impl PinSpec {
    pub(super) fn auxiliary(path: &Path, stat: Stat, rights: Rights) -> PinSpec {
        let (path, is_dir) = (path.to_owned(), stat.file_type.is_dir());
        let (access, optional) = (None, false);
        PinSpec { path, expected_stat: Some(stat), is_dir, rights, access, optional }
    }
}

pub(super) fn plan_pins(inputs: &PlanInputs) -> Vec<PinSpec> {
    let granted =
        inputs.effective_grants.list.iter().filter(|grant| !grant.is_deferred()).map(|allowance| {
            PinSpec {
                path: allowance.path.clone(),
                expected_stat: allowance.stat,
                is_dir: allowance.is_dir,
                // Terminals need their ioctls.
                rights: allowance.rights
                    | if allowance.path == Path::new(PTS) && allowance.access == Access::Write {
                        Rights::DEVICE
                    } else {
                        Rights::empty()
                    },
                access: Some(allowance.access),
                optional: false,
            }
        });
    granted
        .chain([PinSpec::auxiliary(DEV_NULL.as_ref(), inputs.dev_null, Rights::DEVICE)])
        .collect()
}
