//! Creates sockets in the jail's network namespace for the relay, which cannot enter it.
//!
//! The stage only calls `socket(2)`. The engine owns the jail's user namespace, so it has the
//! capabilities to bind these sockets to privileged ports and to add routes through them.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::protocol::network::{RelayRequest, SocketKind};
use crate::protocol::{Channel, MAX_FDS};

const STACK_SIZE: usize = 128 << 10;

/// Creates a socket of each of `kinds`, and sends them on `channel`.
pub(super) fn send_sockets(channel: &Channel, kinds: &[SocketKind]) -> io::Result<()> {
    for batch in kinds.chunks(MAX_FDS) {
        let sockets = batch.iter().map(|&kind| create_socket(kind));
        let sockets = sockets.collect::<Result<Vec<_>, _>>()?;
        let fds: Vec<_> = sockets.iter().flatten().map(AsFd::as_fd).collect();
        channel
            .send(&RelayRequest::Sockets(sockets.iter().map(Option::is_some).collect()), &fds)?;
    }
    Ok(())
}

/// Starts a thread that creates a socket for each request of the relay.
pub(super) fn start_socket_server(relay: &Channel) -> io::Result<()> {
    let (channel, relay_end) = Channel::pair()?;
    relay.send(&RelayRequest::SocketChannel, &[relay_end.as_fd()])?;
    let serve_requests = move || {
        while let Ok(Some((kind, _))) = channel.receive::<SocketKind>() {
            // The relay waits for a reply, so a failure must be answered too.
            if send_sockets(&channel, &[kind]).is_err() {
                let _ = channel.send(&RelayRequest::Sockets(vec![false]), &[]);
            }
        }
    };
    std::thread::Builder::new().stack_size(STACK_SIZE).spawn(serve_requests).map(drop)
}

/// Returns `None` if the kernel has no IPv6.
fn create_socket(kind: SocketKind) -> Result<Option<OwnedFd>, Errno> {
    let (family, socket_type) = match kind {
        SocketKind::Tcp4 => (AddressFamily::INET, SocketType::STREAM),
        SocketKind::Tcp6 => (AddressFamily::INET6, SocketType::STREAM),
        SocketKind::Udp4 => (AddressFamily::INET, SocketType::DGRAM),
        SocketKind::Udp6 => (AddressFamily::INET6, SocketType::DGRAM),
        SocketKind::RouteNetlink => (AddressFamily::NETLINK, SocketType::RAW),
    };
    match socket_with(family, socket_type, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None) {
        Err(Errno::AFNOSUPPORT) if family == AddressFamily::INET6 => Ok(None),
        result => result.map(Some),
    }
}
