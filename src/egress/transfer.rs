//! Forwards both directions of one connection, including half-closes and resets.

use std::io::{self, ErrorKind};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use socket2::SockRef;

use super::buffer::Buffer;
use super::lifecycle::Lifecycle;
use super::preface::{CheckHost, Inspector, PrefaceError};

/// After the jail has ended, a connection whose peer accepts no data for this long is reset.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
/// A pipe that is unused for this long is released.
const PIPE_IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// Indexes of the two sockets. A direction has the index of its source.
const JAIL: usize = 0;
const PEER: usize = 1;

pub(super) struct TransferSummary {
    /// The bytes that were forwarded from the jail.
    pub bytes_sent: u64,
    /// The bytes that were forwarded to the jail.
    pub bytes_received: u64,
    pub preface_error: Option<PrefaceError>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Forwarding,
    /// The source has ended. A reset would discard what the sink has not yet transmitted, so the
    /// end is forwarded only after that.
    Flushing,
    Finished,
}

#[derive(Default)]
struct Direction {
    phase: Phase,
    buffer: Buffer,
    byte_count: u64,
}

struct Transfer<'a> {
    sockets: [&'a TcpStream; 2],
    directions: [Direction; 2],
    /// The first error of each socket. Data that it received earlier can still be read.
    errors: [Option<ErrorKind>; 2],
    /// Inspects the direction from the jail.
    inspector: Option<(Inspector, CheckHost<'a>)>,
    /// Set once the jail has ended: the time at which the connection is reset if no data was
    /// forwarded.
    drain_deadline: Option<Instant>,
}

/// Forwards data between two nonblocking sockets until the connection ends. With `check_host`, the
/// server names that the jail sends must pass it.
pub(super) fn transfer_data(
    jail: &TcpStream,
    peer: &TcpStream,
    check_host: Option<CheckHost>,
    lifecycle: &Lifecycle,
) -> TransferSummary {
    let mut transfer = Transfer {
        sockets: [jail, peer],
        directions: Default::default(),
        errors: [None; 2],
        inspector: check_host.map(|check_host| (Inspector::default(), check_host)),
        drain_deadline: None,
    };
    for socket in transfer.sockets {
        // Each sender has applied Nagle's algorithm already, if it has that enabled.
        let _ = socket.set_nodelay(true);
    }
    let result = transfer.run(lifecycle);
    if result != Ok(true) {
        transfer.sockets.into_iter().for_each(reset_on_close);
    }
    let [bytes_sent, bytes_received] = transfer.directions.map(|direction| direction.byte_count);
    TransferSummary { bytes_sent, bytes_received, preface_error: result.err() }
}

/// Makes closing `socket` send a reset, so that its peer sees an error and not an end of file.
pub(super) fn reset_on_close(socket: &TcpStream) {
    let _ = SockRef::from(socket).set_linger(Some(Duration::ZERO));
}

impl Transfer<'_> {
    /// Returns whether the connection closed gracefully. If not, it must be reset.
    fn run(&mut self, lifecycle: &Lifecycle) -> Result<bool, PrefaceError> {
        loop {
            let is_finished = |source: usize| self.directions[source].phase == Phase::Finished;
            if [JAIL, PEER].into_iter().any(|side| self.errors[side].is_some() && is_finished(side))
            {
                return Ok(false);
            }
            // The kernel transmits the rest after a close, as it does for a process that has exited.
            let is_drained = self.drain_deadline.is_some()
                && self.directions[JAIL].phase != Phase::Forwarding
                && !self.was_reset(JAIL);
            if is_drained || is_finished(JAIL) && is_finished(PEER) {
                return Ok(true);
            }
            let Some(ready) = self.wait_for_events(lifecycle) else { return Ok(false) };
            for source in [JAIL, PEER].into_iter().filter(|&source| ready[source]) {
                self.advance(source)?;
            }
        }
    }

    /// Whether the socket was reset without an earlier FIN, after which the error is `EPIPE`.
    fn was_reset(&self, side: usize) -> bool {
        self.errors[side].is_some_and(|kind| kind != ErrorKind::BrokenPipe)
    }

    /// Returns which directions can advance, or `None` if the connection must be aborted.
    fn wait_for_events(&mut self, lifecycle: &Lifecycle) -> Option<[bool; 2]> {
        let latch =
            if self.drain_deadline.is_some() { &lifecycle.aborted } else { &lifecycle.jail_ended };
        let [from_jail, from_peer] = [JAIL, PEER].map(|source| match &self.directions[source] {
            // poll(2) always reports a closed socket, so a finished direction waits on the latch.
            Direction { phase: Phase::Finished, .. } => (latch.as_fd(), PollFlags::empty()),
            Direction { phase: Phase::Forwarding, buffer, .. } if buffer.is_empty() => {
                (self.sockets[source].as_fd(), PollFlags::IN)
            }
            _ => (self.sockets[1 - source].as_fd(), PollFlags::OUT),
        });
        let mut fds = [from_jail, from_peer, (latch.as_fd(), PollFlags::IN)]
            .map(|(fd, events)| PollFd::from_borrowed_fd(fd, events));
        let has_idle_pipe =
            self.directions.iter().any(|direction| direction.buffer.has_idle_pipe());
        let timeout = match self.drain_deadline {
            Some(deadline) => Some(deadline.checked_duration_since(Instant::now())?),
            None => has_idle_pipe.then_some(PIPE_IDLE_TIMEOUT),
        };
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        if retry_on_intr(|| poll(&mut fds, timeout.as_ref())).ok()? == 0 {
            let buffers = self.directions.iter_mut().map(|direction| &mut direction.buffer);
            buffers.filter(|buffer| buffer.has_idle_pipe()).for_each(Buffer::discard);
        }
        let [from_jail, from_peer, is_latch_set] = fds.map(|fd| !fd.revents().is_empty());
        if is_latch_set && self.drain_deadline.replace(Instant::now() + DRAIN_TIMEOUT).is_some() {
            return None;
        }
        Some([from_jail, from_peer])
    }

    fn advance(&mut self, source: usize) -> Result<(), PrefaceError> {
        if self.directions[source].phase == Phase::Flushing {
            if !self.was_reset(source) {
                let _ = self.sockets[1 - source].shutdown(Shutdown::Write);
            }
            self.directions[source].phase = Phase::Finished;
            return Ok(());
        }
        if self.directions[source].buffer.is_empty() {
            self.receive(source)?;
        }
        if !self.directions[source].buffer.is_empty() {
            self.send(source);
        }
        Ok(())
    }

    fn receive(&mut self, source: usize) -> Result<(), PrefaceError> {
        let direction = &mut self.directions[source];
        let inspector = self
            .inspector
            .as_mut()
            .filter(|(inspector, _)| source == JAIL && !inspector.is_finished());
        match (direction.buffer.fill(self.sockets[source], inspector.is_none()), inspector) {
            (Ok((1.., data)), Some((inspector, check_host))) => {
                return inspector.inspect(data, *check_host);
            }
            (Ok((1.., _)), None) => return Ok(()),
            (Ok((0, _)), inspector) => {
                inspector.map_or(Ok(()), |(inspector, _)| inspector.inspect_end())?
            }
            (Err(error), _) if is_transient(&error) => return Ok(()),
            (Err(error), _) => drop(self.errors[source].get_or_insert(error.kind())),
        }
        direction.phase = Phase::Flushing;
        // With this threshold, the sink is writable only once it has transmitted everything.
        let _ = SockRef::from(self.sockets[1 - source]).set_tcp_notsent_lowat(1);
        Ok(())
    }

    fn send(&mut self, source: usize) {
        let (direction, sink) = (&mut self.directions[source], 1 - source);
        // Reading continues after the sink has failed: the source may not read until it has written.
        if self.errors[sink].is_some() {
            return direction.buffer.discard();
        }
        match direction.buffer.send(self.sockets[sink]) {
            Ok(count) => {
                direction.byte_count += count as u64;
                if let Some(deadline) = self.drain_deadline.as_mut().filter(|_| source == JAIL) {
                    *deadline = Instant::now() + DRAIN_TIMEOUT;
                }
            }
            Err(error) if is_transient(&error) => {}
            Err(error) => {
                self.errors[sink] = Some(error.kind());
                direction.buffer.discard();
            }
        }
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
