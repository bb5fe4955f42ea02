//! The host's features, and the guarantees that they provide.

mod diagnose;
mod guarantee;
mod kernel;
mod libraries;
mod preference;
mod probe;
mod program;
mod state;

pub(crate) use diagnose::diagnose_failure;
pub use guarantee::{Arm, Guarantee};
pub(crate) use guarantee::{GuaranteeTable, Mechanism};
pub(crate) use kernel::KernelFeatures;
pub(crate) use libraries::{LIST_LIBRARIES_ROLE, print_loaded_libraries};
pub(crate) use preference::{FASTEST_ARMS_FIRST, prefers_bwrap};
pub(crate) use program::{PinnedProgram, STAGE_FLAG};
pub(crate) use state::{Host, HostOverrides, IS_STAGE_CAPABLE};

/// Reads an integer sysctl, such as `kernel/yama/ptrace_scope`.
fn read_sysctl(name: &str) -> Option<u64> {
    std::fs::read_to_string(format!("/proc/sys/{name}")).ok()?.trim().parse().ok()
}
