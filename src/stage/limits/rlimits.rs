//! The rlimits with which the command starts.

use rustix::process::{Resource, Rlimit, getrlimit};

use crate::plan::BrokerFeatures;
use crate::protocol::Job;

/// The command's process limit, unless the broker or a cgroup enforces it.
pub(in crate::stage) fn get_rlimit_process_count(job: &Job) -> Option<u64> {
    let is_brokered = job.confinement.seccomp.features.contains(BrokerFeatures::PROCESSES);
    job.command.limits.processes.filter(|_| !is_brokered && job.cgroup_name.is_none())
}

pub(in crate::stage) fn compute_rlimits(job: &Job) -> Vec<(Resource, Rlimit)> {
    let (limits, features) = (&job.command.limits, job.confinement.seccomp.features);
    let process_count = get_rlimit_process_count(job);
    // `RLIMIT_NPROC` also counts the stage, and its thread that measures memory.
    let stage_thread_count = 1 + u64::from(limits.memory.is_some());
    // The kernel writes a core dump without a system call, so the broker cannot check its path.
    let core_size =
        features.intersects(BrokerFeatures::DENY_WRITE | BrokerFeatures::CHECKPOINT).then_some(0);
    let rlimits = [
        (Resource::As, limits.address_space, 0),
        // The kernel sends SIGXCPU at the soft limit, and SIGKILL at the hard limit.
        (Resource::Cpu, limits.cpu_seconds, 1),
        (Resource::Fsize, limits.file_size, 0),
        (Resource::Core, core_size, 0),
        (Resource::Nproc, process_count.map(|count| count.saturating_add(stage_thread_count)), 0),
    ];
    let rlimits = rlimits.into_iter().filter_map(|(resource, limit, grace)| {
        let (limit, maximum) = (limit?, getrlimit(resource).maximum.unwrap_or(u64::MAX));
        let (soft, hard) = (limit.min(maximum), limit.saturating_add(grace).min(maximum));
        Some((resource, Rlimit { current: Some(soft), maximum: Some(hard) }))
    });
    let open_files = limits.open_files.map(|soft| {
        (Resource::Nofile, Rlimit { current: Some(soft), ..getrlimit(Resource::Nofile) })
    });
    rlimits.chain(open_files).collect()
}
