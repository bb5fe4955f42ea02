//! The order in which `auto` tries the arms.

use super::{Arm, Host, read_sysctl};

/// `native` builds the same jail as bwrap in less than half the time, at every size.
pub(crate) const FASTEST_ARMS_FIRST: [Arm; 3] = [Arm::Native, Arm::Bwrap, Arm::Landlock];

/// Whether to try bwrap before `native`: the caller specified its path, or only a program with an
/// AppArmor profile, as bwrap may have, can use a user namespace.
pub(crate) fn prefers_bwrap(host: &Host) -> bool {
    let has_no_profile = || {
        std::fs::read("/proc/self/attr/apparmor/current")
            .is_ok_and(|label| label.starts_with(b"unconfined"))
    };
    host.overrides.bwrap.is_some()
        || (read_sysctl("kernel/apparmor_restrict_unprivileged_userns") == Some(1)
            && !rustix::process::geteuid().is_root()
            && has_no_profile())
}
