//! The stage: the process inside a jail that verifies its mounts, applies Landlock and seccomp, and
//! remains as its init.

mod broker;
mod confined_worker;
mod confinement;
mod entry;
mod init;
mod limits;
mod mounter;
mod mounts;
#[cfg(feature = "native")]
mod namespaces;
mod network;
mod outputs;
mod proc_writer;
mod ptys;
mod setup;
mod supervisor;

#[cfg(fuzzing)]
pub(crate) use broker::parse_memory;
pub use entry::init;
#[cfg(feature = "stage")]
pub use entry::run_stage_executable;
