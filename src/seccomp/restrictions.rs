//! The system calls that a jail refuses whatever its policy, and that `--explain` reports.
//!
//! An `ERRNO` verdict of any filter overrides a notification. So under `--explain` the filters omit
//! these refusals, and the broker makes them instead.

use std::fmt;

use libc::c_long;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::bpf::{ArgCondition, arg};

/// A feature of the kernel that a jail withholds from its command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Restriction {
    /// Creating a user namespace, which would grant capabilities.
    UserNamespaces,
    /// Injecting input into a terminal, which would run commands outside the jail.
    TerminalInjection,
    /// The kernel's keyrings, which belong to no namespace.
    Keyrings,
    /// The kernel's log.
    KernelLog,
    /// `perf_event_open`.
    PerfEvents,
    /// `AF_VSOCK`, which belongs to no namespace.
    Vsock,
    /// System V IPC and POSIX message queues, on the `landlock` arm.
    SharedIpc,
    /// Assigning a file to a supplementary group, on the `bwrap` and `native` arms.
    SupplementaryGroups,
}

impl fmt::Display for Restriction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Restriction::UserNamespaces => {
                "a jail cannot create user namespaces; turn off the program's own sandbox, as with \
                 Chromium's --no-sandbox"
            }
            Restriction::TerminalInjection => "a jail cannot inject input into a terminal",
            Restriction::Keyrings => "a jail cannot use the kernel's keyrings",
            Restriction::KernelLog => "a jail cannot read the kernel's log",
            Restriction::PerfEvents => "a jail cannot use perf events",
            Restriction::Vsock => "a jail cannot use vsock",
            Restriction::SharedIpc => {
                "the landlock arm has no System V IPC or POSIX message queues; for fakeroot, use \
                 fakeroot-tcp"
            }
            Restriction::SupplementaryGroups => {
                "a jail with mounts cannot assign a file to a supplementary group"
            }
        })
    }
}

/// A system call that fails with `errno` if all `conditions` match.
pub(super) struct RestrictionRule {
    pub restriction: Restriction,
    pub number: c_long,
    pub conditions: &'static [ArgCondition],
    pub errno: Errno,
}

type RuleGroup = (Restriction, &'static [c_long], &'static [ArgCondition], Errno);

#[rustfmt::skip]
const EVERY_JAIL: &[RuleGroup] = {
    use libc::*;
    &[
        (Restriction::TerminalInjection, &[SYS_ioctl], &[arg(1).is(TIOCSTI as i32)], Errno::PERM),
        (Restriction::TerminalInjection, &[SYS_ioctl], &[arg(1).is(TIOCLINUX as i32)], Errno::PERM),
        (Restriction::UserNamespaces, &[SYS_clone, SYS_unshare], &[arg(0).has_any(CLONE_NEWUSER)], Errno::PERM),
        (Restriction::Keyrings, &[SYS_keyctl, SYS_add_key, SYS_request_key], &[], Errno::PERM),
        (Restriction::KernelLog, &[SYS_syslog], &[], Errno::PERM),
        (Restriction::PerfEvents, &[SYS_perf_event_open], &[], Errno::PERM),
        (Restriction::Vsock, &[SYS_socket], &[arg(0).is(AF_VSOCK)], Errno::ACCESS),
    ]
};

#[rustfmt::skip]
const WITHOUT_NAMESPACES: &[RuleGroup] = {
    use libc::*;
    &[
        (Restriction::SharedIpc, &[SYS_shmget, SYS_shmat, SYS_shmctl], &[], Errno::NOSYS),
        (Restriction::SharedIpc, &[SYS_msgget, SYS_msgsnd, SYS_msgrcv, SYS_msgctl], &[], Errno::NOSYS),
        (Restriction::SharedIpc, &[SYS_semget, SYS_semop, SYS_semtimedop, SYS_semctl], &[], Errno::NOSYS),
        (Restriction::SharedIpc, &[SYS_mq_open, SYS_mq_unlink], &[], Errno::NOSYS),
    ]
};

fn expand_groups(groups: &'static [RuleGroup]) -> impl Iterator<Item = RestrictionRule> {
    groups.iter().flat_map(|&(restriction, numbers, conditions, errno)| {
        numbers.iter().map(move |&number| RestrictionRule {
            restriction,
            number,
            conditions,
            errno,
        })
    })
}

/// The rules of every jail.
pub(super) fn list_base_restrictions() -> impl Iterator<Item = RestrictionRule> {
    expand_groups(EVERY_JAIL)
}

/// The rules that depend on the arm.
pub(super) fn list_arm_restrictions(has_namespaces: bool) -> impl Iterator<Item = RestrictionRule> {
    expand_groups(if has_namespaces { &[] } else { WITHOUT_NAMESPACES })
}
