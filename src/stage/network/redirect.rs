//! Connects a command's own socket to a peer socket that the stage accepts.
//!
//! Replacing the command's descriptor instead would lose its epoll registration.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{
    self, AddressFamily, SocketFlags, SocketType, acceptfrom_with, connect_unspec, socket_with,
};

use super::address::{adapt_to_socket, get_local_address};

/// Maximum wait for a loopback handshake. It covers two retransmissions of a dropped SYN.
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(4);
const BACKLOG: i32 = 128;

/// A listener on the loopback. Without a network namespace any local process can connect to it, so
/// a connection is used only if its source address is that of the command's socket.
pub(super) struct Redirector {
    listener: OwnedFd,
    address: SocketAddrV4,
}

impl Redirector {
    pub(super) fn new() -> Result<Redirector> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let listener = socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
        net::bind(&listener, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0))?;
        net::listen(&listener, BACKLOG)?;
        let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, get_local_address(&listener)?.port());
        Ok(Redirector { listener, address })
    }

    /// Connects `socket` and passes its new peer to `deliver_peer`. Returns the result for the
    /// command's `connect`, such as `EINPROGRESS`.
    pub(super) fn connect(
        &mut self,
        socket: &OwnedFd,
        deliver_peer: impl FnOnce(OwnedFd) -> Result<()>,
    ) -> Result<()> {
        // Connections of other processes could fill the backlog.
        std::iter::from_fn(|| self.accept().ok()).take(BACKLOG as usize + 1).for_each(drop);

        // Programs call `connect` again to get the result of a nonblocking connect.
        let is_connected = net::getpeername(socket).is_ok();
        let result = net::connect(socket, &adapt_to_socket(socket, self.address)?);
        if is_connected || !matches!(result, Ok(()) | Err(Errno::INPROGRESS | Errno::INTR)) {
            return result;
        }
        match self.accept_peer(socket).and_then(deliver_peer) {
            Ok(()) if result == Err(Errno::INTR) => Ok(()),
            Ok(()) => result,
            Err(errno) => connect_unspec(socket).and(Err(errno)),
        }
    }

    fn accept(&self) -> Result<(OwnedFd, Option<SocketAddr>)> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (peer, source) = acceptfrom_with(&self.listener, flags)?;
        Ok((peer, source.and_then(|source| source.try_into().ok())))
    }

    fn accept_peer(&self, socket: &OwnedFd) -> Result<OwnedFd> {
        let expected_source = get_local_address(socket)?;
        let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
        loop {
            match self.accept() {
                Ok((peer, source)) if source == Some(expected_source) => return Ok(peer),
                Ok(_) | Err(Errno::AGAIN | Errno::CONNABORTED) => {}
                Err(errno) => return Err(errno),
            }
            wait_until_ready(&self.listener, PollFlags::IN, deadline)?;
        }
    }
}

/// Waits for `events` on `socket` and returns those that occurred, or `ETIMEDOUT` after `deadline`.
pub(super) fn wait_until_ready(
    socket: &OwnedFd,
    events: PollFlags,
    deadline: Instant,
) -> Result<PollFlags> {
    let mut fds = [PollFd::new(socket, events)];
    let ready_count = retry_on_intr(|| {
        let remaining = deadline.checked_duration_since(Instant::now()).ok_or(Errno::TIMEDOUT)?;
        poll(&mut fds, Timespec::try_from(remaining).ok().as_ref())
    })?;
    if ready_count == 0 { Err(Errno::TIMEDOUT) } else { Ok(fds[0].revents()) }
}
