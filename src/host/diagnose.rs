//! Diagnoses why an arm failed. This runs only after a failure.

use std::fs;

use super::probe::{are_mounts_refused, are_namespaces_refused, is_bwrap_too_old};
use super::{Arm, Host, read_sysctl};
use crate::error::{Error, HostError};
use crate::hint::{Hint, Remedy};
use crate::path::MountTable;
use crate::procfs::ProcessStatus;

/// Docker's default profile blocks each of these, or its namespace flags.
const SECCOMP_HINT: &str = "in that profile, allow clone, unshare, setns, mount, umount2, pivot_root, \
    fsopen, fsconfig, fsmount, open_tree, move_mount, mount_setattr";
/// Docker's AppArmor profile denies mounts, and a procfs cannot be mounted while parts are masked.
const DOCKER_HINT: &str = "start the container with --security-opt systempaths=unconfined \
    --security-opt apparmor=unconfined";

/// Host settings that can prevent an arm from working.
#[derive(Debug, Default)]
struct HostRestrictions {
    wsl1: bool,
    no_namespaces: bool,
    no_unprivileged_clone: bool,
    apparmor: bool,
    masked_proc: bool,
    seccomp_refuses_setup: bool,
    old_bwrap: bool,
    no_mount_setattr: bool,
}

pub(super) fn is_wsl1() -> bool {
    // The kernel release of WSL 2 has "microsoft" in lowercase.
    rustix::system::uname().release().to_string_lossy().ends_with("-Microsoft")
}

pub(super) fn wsl1_error() -> HostError {
    HostError::new(
        "WSL 1 has no Linux kernel",
        "convert the distribution: wsl --set-version NAME 2",
    )
}

/// Returns the cause of the `error` with which `arm` failed, and its remedies.
pub(crate) fn diagnose_failure(host: &Host, arm: Arm, error: &Error) -> HostError {
    let mounts = MountTable::parse(fs::read("/proc/self/mountinfo").unwrap_or_default());
    let status = ProcessStatus::read_current_thread();
    let is_root = rustix::process::geteuid().is_root();
    let namespaces_refused = arm.has_namespaces() && are_namespaces_refused();
    let is_mount_refused = !namespaces_refused && error.raw_os_error() == Some(libc::EPERM);
    let restrictions = HostRestrictions {
        wsl1: is_wsl1(),
        no_namespaces: read_sysctl("user/max_user_namespaces") == Some(0),
        no_unprivileged_clone: !is_root
            && read_sysctl("kernel/unprivileged_userns_clone") == Some(0),
        apparmor: read_sysctl("kernel/apparmor_restrict_unprivileged_userns") == Some(1),
        masked_proc: is_mount_refused
            && mounts.mount_points().any(|mount_point| {
                mount_point.parent().is_some_and(|parent| parent.starts_with("/proc"))
                    && !mount_point.ends_with("binfmt_misc")
            }),
        seccomp_refuses_setup: (namespaces_refused
            || (arm.has_namespaces() && is_mount_refused && are_mounts_refused()))
            && status.is_ok_and(|status| status.get_field("Seccomp") == Some("2")),
        old_bwrap: arm == Arm::Bwrap && is_bwrap_too_old(host),
        no_mount_setattr: error.raw_os_error() == Some(libc::ENOSYS),
    };
    restrictions.to_host_error(arm, &error.to_string())
}

impl HostRestrictions {
    fn to_host_error(&self, arm: Arm, error_message: &str) -> HostError {
        let namespace_error = |cause: &str, hint: Hint| {
            HostError::new(cause, hint)
                .with_hint(Arm::Landlock.to_hint("or run without namespaces"))
        };
        match () {
            _ if self.wsl1 => wsl1_error(),
            _ if !arm.has_namespaces() => {
                HostError::new(error_message, "check the container's seccomp profile")
            }
            _ if self.old_bwrap => HostError::new(
                "this bwrap lacks --bind-fd or --perms",
                "install bubblewrap 0.10 or later",
            )
            .with_hint(Arm::Native.to_hint("or run without bwrap")),
            _ if self.no_namespaces => namespace_error(
                "the sysctl user.max_user_namespaces is 0, which disables user namespaces",
                "raise the sysctl".into(),
            ),
            _ if self.no_unprivileged_clone => namespace_error(
                "only root can create user namespaces",
                "set the sysctl kernel.unprivileged_userns_clone to 1".into(),
            ),
            _ if self.seccomp_refuses_setup => HostError::new(
                "a seccomp profile, such as a container's, refuses user namespaces or mounts",
                SECCOMP_HINT,
            )
            .with_hint(format!("with Docker, also {DOCKER_HINT}"))
            .with_hint(Arm::Landlock.to_hint("or run without namespaces")),
            _ if self.masked_proc => namespace_error(
                "parts of /proc are masked, so a new procfs cannot be mounted",
                DOCKER_HINT.into(),
            ),
            _ if self.apparmor => namespace_error(
                "AppArmor denies user namespaces to programs that have no profile",
                Hint::new("install one", Remedy::InstallAppArmorProfile),
            ),
            _ if self.no_mount_setattr && arm == Arm::Native => {
                HostError::new("this kernel has no mount_setattr", "use Linux 5.12 or later")
                    .with_hint(Arm::Bwrap.to_hint("or let bwrap create the mounts"))
            }
            _ => HostError::new(
                error_message,
                Hint::new("to list the arms that work here", Remedy::RunDoctor),
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_restriction_produces_its_own_hint() {
        let unrestricted = HostRestrictions::default;
        for (restrictions, error_message, expected_hint) in [
            (HostRestrictions { wsl1: true, ..unrestricted() }, "", "--set-version"),
            (
                HostRestrictions { apparmor: true, ..unrestricted() },
                "uid map: Permission denied",
                "apparmor_parser",
            ),
            (
                HostRestrictions { no_unprivileged_clone: true, ..unrestricted() },
                "",
                "unprivileged_userns_clone",
            ),
            (HostRestrictions { masked_proc: true, ..unrestricted() }, "namespace", "systempaths"),
            (
                HostRestrictions { seccomp_refuses_setup: true, ..unrestricted() },
                "proc",
                "pivot_root",
            ),
            (unrestricted(), "Unknown option /proc/namespace", "pinfold doctor"),
        ] {
            let error = restrictions.to_host_error(Arm::Native, error_message);
            assert!(
                error.render(crate::Syntax::CommandLine).contains(expected_hint),
                "{restrictions:?}: {error}"
            );
        }
    }
}
