//! The library API and process control: `Command`, `Child`, terminals, signals and stress tests.

mod binary_policies;
mod builder;
mod cgroups;
mod command_line;
mod concurrency;
#[cfg(target_env = "gnu")]
mod confined_spares;
mod descriptor_batches;
mod durability;
mod errors;
mod inherited_resources;
mod kill_causes;
mod limits;
mod memory;
mod observations;
mod path_search;
mod policy_limits;
mod resource_exhaustion;
mod sigkill;
mod signals;
mod stage_pool;
mod status_channel;
mod terminals;
mod termination;
#[cfg(feature = "tokio")]
mod tokio;
mod wrap;
