//! The rules for user and group ids in a jail with a user namespace.
//!
//! The namespace maps one id of each kind, and the kernel reports any other as `EINVAL`. Programs
//! such as fakeroot tolerate only the `EPERM` that an unprivileged process would get.

use libc::c_long;
use rustix::io::Errno;

use super::bpf::{Action, FilterBuilder, arg};

/// A system call, with the indexes of its user id arguments and of its group id arguments.
const ID_ARGUMENTS: &[(c_long, &[u32], &[u32])] = &[
    (libc::SYS_setuid, &[0], &[]),
    (libc::SYS_setreuid, &[0, 1], &[]),
    (libc::SYS_setresuid, &[0, 1, 2], &[]),
    (libc::SYS_setgid, &[], &[0]),
    (libc::SYS_setregid, &[], &[0, 1]),
    (libc::SYS_setresgid, &[], &[0, 1, 2]),
    (libc::SYS_fchown, &[1], &[2]),
    (libc::SYS_fchownat, &[2], &[3]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chown, &[1], &[2]),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lchown, &[1], &[2]),
];

/// Whether `gid`, as an argument of a system call, is a group that the user namespace does not map.
pub(crate) fn is_unmapped_group(gid: u32) -> bool {
    gid != u32::MAX && gid != rustix::process::getgid().as_raw()
}

/// The ids of the calling process must be the mapped ones. With `defers_restrictions`, the broker
/// refuses the group of a `chown` instead, in order to report it.
pub(super) fn refuse_unmapped_ids(rules: &mut FilterBuilder, defers_restrictions: bool) {
    let (uid, gid) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
    for &(number, uid_indexes, gid_indexes) in ID_ARGUMENTS {
        let is_chown = !uid_indexes.is_empty() && !gid_indexes.is_empty();
        let gid_indexes = if defers_restrictions && is_chown { &[] } else { gid_indexes };
        for (mapped_id, indexes) in [(uid, uid_indexes), (gid, gid_indexes)] {
            for &index in indexes {
                // -1 leaves an id unchanged.
                let is_unmapped = [arg(index).is_not(mapped_id as i32), arg(index).is_not(-1)];
                rules.add(number, &is_unmapped, Action::Fail(Errno::PERM));
            }
        }
    }
}
