//! The seccomp filters, and the system-call table that they are built from.

mod bpf;
mod emulation;
mod filter;
mod ids;
mod network;
mod restrictions;
mod syscalls;
#[cfg(test)]
mod tests;
mod traps;

pub(crate) use filter::{build_base_filter, build_command_filter};
pub(crate) use ids::is_unmapped_group;
pub use restrictions::Restriction;
pub(crate) use syscalls::{
    AsyncRequest, AttrChange, DENY_FEATURES, PathArg, Syscall, TimeUnit, WRITE_FLAGS,
};
pub(crate) use traps::{TrappedSyscall, classify_syscall, traps_umask};
#[cfg(fuzzing)]
pub(crate) use {bpf::evaluate, syscalls::all_syscalls};
