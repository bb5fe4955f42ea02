//! Which denied objects get a mount, and which are left to the broker.

use super::BrokerFeatures;
use super::denies::{DenyPlan, Mask};
use crate::host::Arm;

/// Whether the deny of `mask` holds without a mount, except perhaps for `execve`.
pub(super) fn is_enforced_without_mount(mask: &Mask, features: BrokerFeatures) -> bool {
    match mask.writes_only {
        true => features.contains(BrokerFeatures::DENY_WRITE),
        false => features.contains(BrokerFeatures::DENY) || is_enforced_by_split(mask, features),
    }
}

pub(super) fn is_enforced_by_split(mask: &Mask, features: BrokerFeatures) -> bool {
    mask.is_split_off && features.contains(BrokerFeatures::DENY_METADATA)
}

/// Whether a jail on `arm` mounts something over the object of `mask`.
pub(super) fn is_mounted(mask: &Mask, arm: Arm, features: BrokerFeatures) -> bool {
    if !arm.has_namespaces() {
        return false;
    }
    // The broker cannot enforce a deny on `execve`.
    if !is_enforced_without_mount(mask, features) || mask.contains_executable {
        return true;
    }
    if mask.is_partial {
        return false;
    }
    // A mask has its own mode, size and times, which git and `cp -a` would mistake for the denied
    // file's. An untracked directory is masked nevertheless, so that directory opens need not be
    // trapped.
    if !mask.writes_only && (mask.stat.file_type.is_file() || mask.is_tracked_directory) {
        return false;
    }
    // bwrap creates a mount point on the host if its path has been removed, as a lock file's is.
    !(arm == Arm::Bwrap && mask.by_pattern)
}

/// Whether the broker must check `chdir` and the listing of directories. A trapped system call can
/// fail with `EINTR`, and shells retry neither, so they are trapped only for a denied directory
/// that no mask covers.
pub(super) fn traps_directories(deny_plan: &DenyPlan, arm: Arm, features: BrokerFeatures) -> bool {
    let is_unmasked_directory = |mask: &Mask| {
        !mask.writes_only && mask.stat.file_type.is_dir() && !is_mounted(mask, arm, features)
    };
    features.intersects(BrokerFeatures::DENY | BrokerFeatures::DENY_METADATA)
        && (deny_plan.has_unmaskable_directory || deny_plan.masks.iter().any(is_unmasked_directory))
}
