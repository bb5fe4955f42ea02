//! Classifies errors caused by resource limits, whose `strerror` text is misleading.

use crate::error::Error;
use crate::host::Arm;

/// Whether `error` is transient, and therefore no evidence that the arm is unusable.
pub(crate) fn is_resource_exhaustion(error: &Error) -> bool {
    let transient_errnos =
        [libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::EAGAIN, libc::ETOOMANYREFS];
    error.raw_os_error().is_some_and(|errno| transient_errnos.contains(&errno))
}

/// If `error` means that the jail's setup exceeded a limit, adds the name of that limit.
pub(crate) fn add_limit_context(arm: Arm, mut error: Error) -> Error {
    let Error::Os { action, cause } = &mut error else { return error };
    let limit = match cause.raw_os_error() {
        Some(libc::EAGAIN) => "the limit on processes (`ulimit -u`, or the cgroup's pids.max)",
        Some(libc::ENOSPC) if arm.has_namespaces() => {
            "the sysctls user.max_*_namespaces and fs.mount-max"
        }
        _ => return error,
    };
    action.limit = Some(limit.into());
    error
}
