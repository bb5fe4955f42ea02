//! Determines whether the kernel killed the command for an rlimit or a seccomp filter.

use std::time::Duration;

use rustix::process::Resource;

use crate::procfs::ProcessStatus;
use crate::protocol::Limits;
use crate::status::KillCause;
use crate::sys::process::{read_limited_cpu_time, read_soft_limit};

/// `SECCOMP_MODE_DEAD`, which the kernel sets on a thread that a filter kills, from Linux 5.17.
const KILLED_BY_SECCOMP: &str = "3";

/// `pid` must be the unreaped process that `signal` killed. Any process can send these signals, so
/// each is compared with the state that the kernel keeps.
pub(in crate::stage) fn identify_kernel_kill(
    pid: i32,
    signal: i32,
    limits: &Limits,
) -> Option<KillCause> {
    match signal {
        libc::SIGXCPU | libc::SIGKILL => {
            // The hard limit is one second above the soft limit.
            let seconds = limits.cpu_seconds?.saturating_add((signal == libc::SIGKILL).into());
            let is_reached = read_limited_cpu_time(pid).ok()? >= Duration::from_secs(seconds);
            is_reached.then_some(KillCause::CpuTime)
        }
        libc::SIGXFSZ => {
            // The command may have set a lower limit of its own.
            let is_in_force = limits.file_size? == read_soft_limit(pid, Resource::Fsize).ok()?;
            is_in_force.then_some(KillCause::FileSize)
        }
        libc::SIGSYS => (ProcessStatus::read(pid).ok()?.get_field("Seccomp")? == KILLED_BY_SECCOMP)
            .then_some(KillCause::Seccomp),
        _ => None,
    }
}
