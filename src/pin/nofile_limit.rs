//! Raises the engine's soft `RLIMIT_NOFILE` when pins or connections could exhaust it.

use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::fork::OnceLock;

static RESERVED_FD_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Counts the descriptors of one dispatch, so that the limit is raised for concurrent dispatches too.
pub(crate) struct FdReservation(usize);

impl FdReservation {
    /// Reserves the descriptors of an ordinary dispatch, before it opens any.
    ///
    /// A thread that waits for the descriptor table to grow keeps the limit that it read before. So
    /// the limit must rise while the table is still far below it.
    pub(crate) fn for_dispatch() -> FdReservation {
        FdReservation::new(192)
    }

    /// Reserves the channel, the pidfd and the two rulesets of an idle stage.
    pub(crate) fn for_spare() -> FdReservation {
        FdReservation::new(4)
    }

    pub(super) fn new(fd_count: usize) -> FdReservation {
        raise_nofile_limit(RESERVED_FD_COUNT.fetch_add(fd_count, Ordering::Relaxed) + fd_count);
        FdReservation(fd_count)
    }
}

impl Drop for FdReservation {
    fn drop(&mut self) {
        RESERVED_FD_COUNT.fetch_sub(self.0, Ordering::Relaxed);
    }
}

static ORIGINAL_NOFILE_LIMIT: OnceLock<u64> = OnceLock::new();

/// Raises the soft `RLIMIT_NOFILE` to the hard limit if `fd_count` exceeds half of it.
pub(crate) fn raise_nofile_limit(fd_count: usize) {
    let limit = getrlimit(Resource::Nofile);
    if let Some(soft_limit) = limit.current.filter(|&soft_limit| fd_count as u64 > soft_limit / 2) {
        ORIGINAL_NOFILE_LIMIT.get_or_init(|| soft_limit);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    }
}

/// Returns the soft `RLIMIT_NOFILE` to restore for commands, if the engine's has been raised.
pub(crate) fn original_nofile_limit() -> Option<u64> {
    ORIGINAL_NOFILE_LIMIT.get().copied()
}
