//! Counts the relay's connections, and stops them when the jail ends.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use super::lock;

/// Maximum number of concurrent connections. Each has a thread and two sockets.
pub(super) const MAX_CONNECTION_COUNT: usize = 4096;
/// How long a connection may take to become established after the jail has ended.
const CONNECT_GRACE_PERIOD: Duration = Duration::from_secs(3);

/// An eventfd that stays readable once it is set.
pub(super) struct Latch(OwnedFd);

impl Latch {
    fn new() -> io::Result<Latch> {
        Ok(Latch(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub(super) fn set(&self) {
        // This fails only if the counter is at its maximum, and so is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl AsFd for Latch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(super) struct Lifecycle {
    /// Set when the jail has ended. Connections then forward only what it has already sent.
    pub jail_ended: Latch,
    /// Set, after `jail_ended`, to reset every connection at once.
    pub aborted: Latch,
    counts: Mutex<Counts>,
    counts_changed: Condvar,
}

#[derive(Default)]
struct Counts {
    connecting: usize,
    established: usize,
    is_closed: bool,
}

impl Lifecycle {
    pub(super) fn new() -> io::Result<Lifecycle> {
        let (jail_ended, aborted) = (Latch::new()?, Latch::new()?);
        Ok(Lifecycle {
            jail_ended,
            aborted,
            counts: Mutex::default(),
            counts_changed: Condvar::new(),
        })
    }

    /// Returns a permit and the new number of connections, or `None` at the limit.
    pub(super) fn acquire_permit(self: &Arc<Self>) -> Option<(ConnectionPermit, usize)> {
        let mut counts = lock(&self.counts);
        let total = counts.connecting + counts.established + 1;
        (total <= MAX_CONNECTION_COUNT).then(|| {
            counts.connecting += 1;
            (ConnectionPermit { lifecycle: self.clone(), is_established: false }, total)
        })
    }

    pub(super) fn abort(&self) {
        lock(&self.counts).is_closed = true;
        self.counts_changed.notify_all();
        self.jail_ended.set();
        self.aborted.set();
    }

    /// Waits until every established connection has closed. A thread that is still connecting is
    /// detached, because `getaddrinfo(3)` cannot be interrupted; it can no longer carry data.
    pub(super) fn wait_for_connections(&self) {
        let is_connecting = |counts: &mut Counts| counts.connecting > 0 && !counts.is_closed;
        let result = self.counts_changed.wait_timeout_while(
            lock(&self.counts),
            CONNECT_GRACE_PERIOD,
            is_connecting,
        );
        let (mut counts, _) = result.unwrap_or_else(PoisonError::into_inner);
        counts.is_closed = true;
        drop(self.counts_changed.wait_while(counts, |counts| counts.established > 0));
        self.aborted.set();
    }
}

/// Counts one connection until it is dropped.
pub(super) struct ConnectionPermit {
    lifecycle: Arc<Lifecycle>,
    is_established: bool,
}

impl ConnectionPermit {
    /// Returns `false` if the relay has stopped waiting for this connection.
    #[must_use]
    pub(super) fn mark_established(&mut self) -> bool {
        let mut counts = lock(&self.lifecycle.counts);
        if !counts.is_closed {
            counts.connecting -= 1;
            counts.established += 1;
            self.is_established = true;
            self.lifecycle.counts_changed.notify_all();
        }
        self.is_established
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut counts = lock(&self.lifecycle.counts);
        *if self.is_established { &mut counts.established } else { &mut counts.connecting } -= 1;
        self.lifecycle.counts_changed.notify_all();
    }
}
