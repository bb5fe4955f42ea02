//! Gives each worker of a burst its own CPU. Otherwise synchronous wake-ups move all workers and
//! callers to one CPU. Errors are ignored, since only speed depends on an affinity.

use std::sync::Mutex;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::stage::broker::lock;

pub(super) struct CpuAllocator {
    allowed: CpuSet,
    unassigned: Mutex<CpuSet>,
}

/// Restricts the current thread to one CPU until it is dropped.
pub(super) struct CpuAssignment<'a> {
    allocator: &'a CpuAllocator,
    cpu: usize,
}

impl CpuAllocator {
    pub(super) fn new() -> CpuAllocator {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        CpuAllocator { allowed, unassigned: Mutex::new(allowed) }
    }

    pub(super) fn cpu_count(&self) -> usize {
        self.allowed.count() as usize
    }

    /// Assigns the current CPU, or the next one that is unassigned.
    pub(super) fn assign_cpu(&self) -> Option<CpuAssignment<'_>> {
        // rustix's version assumes that `getcpu` succeeds. seccomp may refuse it, and rustix cannot
        // locate the vDSO in a non-dumpable process before Linux 6.4.
        let current = nix::sched::sched_getcpu().unwrap_or(0);
        let mut unassigned = lock(&self.unassigned);
        let mut cpus = (0..CpuSet::MAX_CPU).map(|offset| (current + offset) % CpuSet::MAX_CPU);
        let cpu = cpus.find(|&cpu| unassigned.is_set(cpu))?;
        unassigned.unset(cpu);
        drop(unassigned);
        let mut affinity = CpuSet::new();
        affinity.set(cpu);
        let _ = sched_setaffinity(None, &affinity);
        Some(CpuAssignment { allocator: self, cpu })
    }

    /// Undoes an assignment of the current thread, or of the thread that spawned it.
    pub(super) fn restore_affinity(&self) {
        let _ = sched_setaffinity(None, &self.allowed);
    }
}

impl Drop for CpuAssignment<'_> {
    fn drop(&mut self) {
        self.allocator.restore_affinity();
        lock(&self.allocator.unassigned).set(self.cpu);
    }
}
