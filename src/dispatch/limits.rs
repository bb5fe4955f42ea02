//! Selects the mechanism that enforces each of a command's resource limits.

use std::collections::BTreeMap;

use super::DispatchInputs;
use crate::access::Rights;
use crate::cgroup::{Cgroup, Delegation};
use crate::journal::EnforcedLimit;
use crate::path::MountWatch;
use crate::plan::{BrokerFeatures, Plan};
use crate::protocol::Limits;

/// Returns `None` if `limits` need no cgroup, or if the stage must enforce them without one.
pub(super) fn create_cgroup(
    inputs: &DispatchInputs,
    limits: &Limits,
    run_id: &str,
) -> Option<Cgroup> {
    limits.memory.or(limits.processes)?;
    let mounts = inputs.host.mounts(MountWatch::current).ok()?;
    // With a write grant on a cgroup, the command could raise its limits or leave its cgroup.
    let is_writable = mounts.list_mounts_of_type("cgroup2").any(|(_, mount_point)| {
        inputs.effective_grants.list.iter().any(|grant| {
            grant.rights.contains(Rights::WRITE)
                && (grant.path.starts_with(mount_point) || mount_point.starts_with(&grant.path))
        })
    });
    let delegation = Delegation::find(&mounts).ok().filter(|_| !is_writable)?;
    Cgroup::create(&delegation, run_id, limits)
        .inspect_err(|error| tracing::warn!("cannot create a cgroup for the jail: {error}"))
        .ok()
}

/// The name of the mechanism that enforces the memory limit.
pub(crate) fn get_memory_mechanism(has_cgroup: bool) -> &'static str {
    if has_cgroup { "cgroup" } else { "measurement" }
}

/// Returns the `limits` field of the journal's `run.begin`.
pub(super) fn describe_limits(
    limits: &Limits,
    plan: &Plan,
    has_cgroup: bool,
) -> BTreeMap<&'static str, EnforcedLimit> {
    let process_mechanism = match plan.seccomp.features.contains(BrokerFeatures::PROCESSES) {
        true => "broker",
        false if has_cgroup => "cgroup",
        false => "rlimit",
    };
    let rows = [
        ("memory", limits.memory, get_memory_mechanism(has_cgroup)),
        ("processes", limits.processes, process_mechanism),
        ("address_space", limits.address_space, "rlimit"),
        ("cpu_seconds", limits.cpu_seconds, "rlimit"),
        ("file_size", limits.file_size, "rlimit"),
    ];
    let to_entry = |(name, value, mechanism): (_, Option<u64>, _)| {
        Some((name, EnforcedLimit { value: value?, mechanism }))
    };
    rows.into_iter().filter_map(to_entry).collect()
}
