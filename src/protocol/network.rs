//! The messages between the stage and the engine's network relay.

use std::net::{Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};

/// The network part of a job. It is sent with the stage's end of the relay channel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NetworkJob {
    /// The sockets that the stage creates in the jail's network namespace, for the relay.
    pub sockets: Vec<SocketKind>,
    /// Whether the stage keeps creating sockets on request, to forward published ports.
    pub serves_socket_requests: bool,
    pub loopback: JailLoopback,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum SocketKind {
    Tcp4,
    Tcp6,
    Udp4,
    Udp6,
    RouteNetlink,
}

/// Where the jail's own servers listen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum JailLoopback {
    /// On the loopback of the jail's network namespace.
    Namespace,
    /// On two addresses of the host's `127.0.0.0/8` that substitute for `127.0.0.1` and `::1`.
    Aliases([Ipv4Addr; 2]),
    /// Nowhere: the network is off, and the jail has no namespace and no emulation.
    None,
}

impl JailLoopback {
    /// Returns two adjacent random addresses outside `127.0.0.0/16`, where the host's own servers are,
    /// and outside `127.255.0.0/16`, where the stage reserves ports.
    pub(crate) fn generate_aliases() -> Result<JailLoopback> {
        let mut bytes = [0u8; 3];
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
            .context("get random bytes")?;
        let [second, third, fourth] = bytes;
        let build_alias =
            |offset| Ipv4Addr::new(127, 1 + second % 254, third, (fourth & !3) + offset);
        Ok(JailLoopback::Aliases([1, 2].map(build_alias)))
    }
}

/// From the stage to the relay.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum RelayRequest {
    /// Answers requested sockets, in order, with a descriptor for each `true`. A `false` means that
    /// the kernel has no IPv6.
    Sockets(Vec<bool>),
    /// Carries the channel on which the relay sends a [`SocketKind`] and receives `Sockets`.
    SocketChannel,
    /// Asks whether the command may connect to this address. The reply is a `bool`.
    Check(SocketAddr),
    /// Carries the peer of a socket that the command connected to this address.
    Connection(SocketAddr),
    /// No server of the jail accepted a connection to this loopback address.
    LoopbackRefused(SocketAddr),
    /// Carries the peer of a socket that the command received in place of a UDP socket.
    ResolverClient,
}
