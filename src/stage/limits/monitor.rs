//! Compares the jail's memory with its limit, on a thread of its own.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};
use rustix::time::{ClockId, clock_gettime};

use super::JailCgroup;
use super::memory::MemoryMeter;
use crate::error::{Context, Result};
use crate::protocol::Job;

const MIN_INTERVAL: Duration = Duration::from_millis(10);
const MAX_INTERVAL: Duration = Duration::from_millis(100);
/// The next sample is due when a jail that allocates at this rate would reach its limit.
const ALLOCATION_BYTES_PER_MICROSECOND: u64 = 4096;
/// An interval lasts at least this many times the CPU time of the sample before it, up to
/// [`MAX_BACKOFF`].
const BACKOFF_FACTOR: u32 = 9;
const MAX_BACKOFF: Duration = Duration::from_millis(500);

pub(in crate::stage) struct LimitMonitor {
    state: Arc<MonitorState>,
    /// Whether dropping the monitor removes the cgroup. It is set once the jail is ready: after an
    /// earlier failure, another arm may use the cgroup.
    pub removes_cgroup: bool,
}

struct MonitorState {
    cgroup: Option<JailCgroup>,
    is_memory_exceeded: AtomicBool,
}

impl LimitMonitor {
    /// If `job` has a memory limit, starts a thread that runs until the jail exceeds it or the stage
    /// exits.
    pub(in crate::stage) fn start<'a>(
        job: &Job,
        cgroup: Option<JailCgroup>,
        child_fds: impl Iterator<Item = BorrowedFd<'a>>,
    ) -> Result<LimitMonitor> {
        let state = Arc::new(MonitorState { cgroup, is_memory_exceeded: AtomicBool::new(false) });
        if let Some(limit) = job.command.limits.memory {
            let meter = MemoryMeter::new(job, limit, child_fds)
                .context("prepare to measure the jail's memory")?;
            let state = state.clone();
            std::thread::Builder::new()
                .spawn(move || watch_memory(&state, meter))
                .context("start a thread in the stage")?;
        }
        Ok(LimitMonitor { state, removes_cgroup: false })
    }

    pub(in crate::stage) fn cgroup(&self) -> Option<&JailCgroup> {
        self.state.cgroup.as_ref()
    }

    pub(in crate::stage) fn is_memory_exceeded(&self) -> bool {
        self.state.is_memory_exceeded.load(SeqCst) || self.state.is_cgroup_out_of_memory()
    }
}

impl Drop for LimitMonitor {
    fn drop(&mut self) {
        self.cgroup().filter(|_| self.removes_cgroup).into_iter().for_each(JailCgroup::remove);
    }
}

impl MonitorState {
    fn is_cgroup_out_of_memory(&self) -> bool {
        self.cgroup.as_ref().is_some_and(JailCgroup::is_out_of_memory)
    }
}

fn watch_memory(state: &MonitorState, mut meter: MemoryMeter) {
    let read_cpu_time =
        || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let mut interval = MIN_INTERVAL;
    loop {
        std::thread::sleep(interval);
        let start_time = read_cpu_time();
        // The kernel does not kill a process that inherited an `oom_score_adj` of -1000.
        let headroom = meter.measure_headroom().filter(|_| !state.is_cgroup_out_of_memory());
        let Some(headroom) = headroom else { break };
        let backoff = (read_cpu_time() - start_time) * BACKOFF_FACTOR;
        interval = Duration::from_micros(headroom / ALLOCATION_BYTES_PER_MICROSECOND)
            .clamp(MIN_INTERVAL, MAX_INTERVAL)
            .max(backoff.min(MAX_BACKOFF));
    }
    state.is_memory_exceeded.store(true, SeqCst);
    // The init thread polls a signalfd for `SIGCHLD`, and then checks the flag.
    let _ = kill_process(getpid(), Signal::CHILD);
}
