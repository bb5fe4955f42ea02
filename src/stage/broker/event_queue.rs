//! Events queued for the engine. A command can cause any number of them, so they are deduplicated,
//! and each kind has a size limit.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use foldhash::HashSet;
use rustix::event::{EventfdFlags, eventfd};

use super::lock;
use crate::error::Denial;
use crate::path::path_bytes;
use crate::protocol::{ObservedAccess, StageEvent};

/// The maximum total size of the denials in one run.
const MAX_DENIAL_BYTES: usize = 8 << 20;
/// The maximum total size of the observed accesses in one run.
const MAX_ACCESS_BYTES: usize = 128 << 20;
/// The size charged for an event in addition to its strings.
const EVENT_OVERHEAD_BYTES: usize = 64;

/// The queue's eventfd becomes readable when an event is pushed.
pub(in crate::stage) struct EventQueue {
    eventfd: OwnedFd,
    state: Mutex<QueueState>,
}

#[derive(Default)]
struct QueueState {
    pending: VecDeque<StageEvent>,
    /// The hashes of all pushed events. The hash key is random, so the command cannot force a
    /// collision.
    seen_hashes: HashSet<u64>,
    hasher: std::hash::RandomState,
    denial_bytes: usize,
    access_bytes: usize,
}

impl EventQueue {
    pub(super) fn new() -> rustix::io::Result<EventQueue> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(EventQueue { eventfd, state: Mutex::default() })
    }

    pub(super) fn push_denial(&self, denial: &Denial) {
        let size = path_bytes(&denial.path).len() + denial.rule.to_string().len();
        self.push_deduplicated(
            StageEvent::Denied(denial.access, denial.path.clone(), denial.rule.clone()),
            size,
        );
    }

    pub(super) fn push_access(&self, access: ObservedAccess) {
        let size = access.count_path_bytes();
        self.push_deduplicated(StageEvent::Observed(access), size);
    }

    /// Fails with `ENOSPC` if the queue is too long to accept another output event.
    pub(super) fn check_capacity(&self) -> rustix::io::Result<()> {
        let state = lock(&self.state);
        let max_bytes = 2 * MAX_DENIAL_BYTES + state.access_bytes;
        let has_capacity = state.pending.len() < max_bytes / EVENT_OVERHEAD_BYTES;
        if has_capacity { Ok(()) } else { Err(rustix::io::Errno::NOSPC) }
    }

    /// Queues `event` without deduplication or size limit.
    pub(super) fn push(&self, event: StageEvent) {
        lock(&self.state).pending.push_back(event);
        let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
    }

    fn push_deduplicated(&self, event: StageEvent, size: usize) {
        let state = &mut *lock(&self.state);
        let (used_bytes, max_bytes, marker) = match event {
            StageEvent::Denied(..) => {
                (&mut state.denial_bytes, MAX_DENIAL_BYTES, StageEvent::DenialsTruncated)
            }
            _ => (
                &mut state.access_bytes,
                MAX_ACCESS_BYTES,
                StageEvent::Observed(ObservedAccess::Truncated),
            ),
        };
        if *used_bytes >= max_bytes || !state.seen_hashes.insert(state.hasher.hash_one(&event)) {
            return;
        }
        *used_bytes += size + EVENT_OVERHEAD_BYTES;
        state.pending.push_back(event);
        state.pending.extend((*used_bytes >= max_bytes).then_some(marker));
        let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
    }

    /// Resets the eventfd, and returns whether the queue is non-empty.
    pub(in crate::stage) fn has_pending(&self) -> bool {
        let _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
        !lock(&self.state).pending.is_empty()
    }

    pub(in crate::stage) fn pop(&self) -> Option<StageEvent> {
        lock(&self.state).pending.pop_front()
    }
}

impl AsFd for EventQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Access, Rule};

    #[test]
    fn denials_are_deduplicated_and_truncated_with_a_marker() {
        let queue = EventQueue::new().unwrap();
        for index in (0..10_000).flat_map(|index| [index, index]) {
            let path = format!("/{index:04000}").into();
            queue.push_denial(&Denial { access: Access::Read, path, rule: Rule::PinnedBinary });
        }
        queue.push_access(ObservedAccess::Network);
        let events: Vec<_> = std::iter::from_fn(|| queue.pop()).collect();
        assert!(events.len() <= MAX_DENIAL_BYTES / 4000 && events[0] != events[1]);
        assert!(matches!(events[..], [.., StageEvent::DenialsTruncated, StageEvent::Observed(_)]));
    }
}
