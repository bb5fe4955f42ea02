//! The stage's part in enforcing resource limits, and in reporting which one killed the command.

mod cgroup;
mod kill_cause;
mod memory;
mod monitor;
mod rlimits;
mod temp_files;

pub(super) use cgroup::JailCgroup;
pub(super) use kill_cause::identify_kernel_kill;
pub(super) use monitor::LimitMonitor;
pub(super) use rlimits::compute_rlimits;
#[cfg(feature = "native")]
pub(super) use rlimits::get_rlimit_process_count;
