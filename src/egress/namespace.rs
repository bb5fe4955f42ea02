//! Configures the jail's network namespace from outside, through sockets that the stage creates.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;

use ipnet::IpNet;
use rustix::io::Errno;
use socket2::Socket;

use super::names::SYNTHETIC_NETWORK;
use super::netlink::RouteSocket;
use super::system::ResolverConfig;
use crate::error::{Context, Result};
use crate::plan::network::RelayPlan;
use crate::protocol::Channel;
use crate::protocol::network::{RelayRequest, SocketKind};

const DNS_PORT: u16 = 53;
/// The kernel caps this at `net.core.somaxconn`.
const BACKLOG: i32 = 4096;
/// Enough for the queries of about 1,000 simultaneous lookups, if `net.core.rmem_max` allows.
const RESOLVER_BUFFER_BYTES: usize = 2 << 20;
/// Without an IPv6 address besides `::1`, `AI_ADDRCONFIG` rejects IPv6 literals. RFC 5180 reserves it.
const IPV6_ADDRESS: Ipv6Addr = Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 1);

pub(super) struct NamespaceConfig {
    listeners: Vec<SocketAddr>,
    /// The stub resolver's addresses: each nameserver in the jail's `/etc/resolv.conf`.
    resolvers: Vec<SocketAddr>,
    routes: BTreeSet<IpNet>,
    needs_ipv6_address: bool,
}

#[derive(Default)]
pub(super) struct NamespaceSockets {
    pub listeners: Vec<TcpListener>,
    pub resolvers: Vec<OwnedFd>,
}

impl NamespaceConfig {
    pub(super) fn new(plan: &RelayPlan, config: &ResolverConfig) -> NamespaceConfig {
        // Resolvers use the loopback if they cannot read `/etc/resolv.conf`.
        let nameservers = config.nameservers.iter().copied().chain([Ipv4Addr::LOCALHOST.into()]);
        let nameservers: BTreeSet<IpAddr> = nameservers.collect();
        let static_addresses = config.static_hosts.iter().map(|(address, _)| *address);
        let addresses =
            nameservers.iter().copied().chain(static_addresses.filter(|_| !plan.is_brokered));
        let routes = addresses.filter(|address| !address.is_loopback()).map(IpNet::from);
        NamespaceConfig {
            listeners: plan.listeners.clone(),
            routes: routes.chain(plan.routes.iter().copied()).collect(),
            resolvers: nameservers
                .into_iter()
                .map(|address| SocketAddr::new(address, DNS_PORT))
                .collect(),
            needs_ipv6_address: plan.has_ipv6_destinations,
        }
    }

    /// The sockets that [`apply`](Self::apply) expects, in order.
    pub(super) fn list_socket_kinds(&self) -> Vec<SocketKind> {
        use SocketKind::*;
        let listeners =
            self.listeners.iter().map(|address| if address.is_ipv4() { Tcp4 } else { Tcp6 });
        let resolvers =
            self.resolvers.iter().map(|address| if address.is_ipv4() { Udp4 } else { Udp6 });
        [RouteNetlink].into_iter().chain(listeners).chain(resolvers).collect()
    }

    /// Receives the sockets from the stage, adds the routes, and binds the sockets.
    pub(super) fn apply(&self, stage: &Channel) -> Result<NamespaceSockets> {
        let action = "receive sockets from the stage";
        let sockets = receive_sockets(stage, 1 + self.listeners.len() + self.resolvers.len());
        let mut sockets = sockets.context(action)?.into_iter();
        let netlink = RouteSocket(sockets.next().flatten().ok_or(Errno::BADMSG).context(action)?);

        let ipv6_address = self.needs_ipv6_address.then(|| IpNet::from(IpAddr::V6(IPV6_ADDRESS)));
        for address in [IpNet::V4(SYNTHETIC_NETWORK)].into_iter().chain(ipv6_address) {
            skip_without_ipv6(address.addr(), netlink.add_address(address))
                .context("add an address to the jail's network namespace")?;
        }
        for &range in &self.routes {
            skip_without_ipv6(range.addr(), netlink.add_local_route(range))
                .context("add a route to the jail's network namespace")?;
        }
        let mut bound = NamespaceSockets::default();
        for (&address, socket) in self.listeners.iter().zip(&mut sockets) {
            let Some(socket) = socket else { continue };
            let listener = skip_without_ipv6(address.ip(), listen_on(socket, address));
            bound.listeners.extend(listener.context("listen in the jail's network namespace")?);
        }
        for (&address, socket) in self.resolvers.iter().zip(sockets) {
            let Some(socket) = socket else { continue };
            let resolver = skip_without_ipv6(address.ip(), bind_resolver(socket, address));
            bound.resolvers.extend(resolver.context("bind the jail's DNS resolver")?);
        }
        Ok(bound)
    }
}

/// Receives `count` sockets. An element is `None` if the stage could not create that socket.
pub(super) fn receive_sockets(stage: &Channel, count: usize) -> io::Result<Vec<Option<Socket>>> {
    let mut sockets = Vec::with_capacity(count);
    while sockets.len() < count {
        let Some((RelayRequest::Sockets(created), fds)) = stage.receive()? else {
            return Err(Errno::BADMSG.into());
        };
        let mut fds = fds.into_iter().map(Socket::from);
        sockets
            .extend(created.into_iter().map(|is_created| is_created.then(|| fds.next()).flatten()));
    }
    Ok(sockets)
}

pub(super) fn listen_on(socket: Socket, address: SocketAddr) -> io::Result<TcpListener> {
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG).map(|()| socket.into())
}

fn bind_resolver(socket: Socket, address: SocketAddr) -> io::Result<OwnedFd> {
    if address.is_ipv6() {
        // In IPv6 a local route does not make an address bindable.
        socket.set_freebind_v6(true)?;
    }
    socket.set_recv_buffer_size(RESOLVER_BUFFER_BYTES)?;
    socket.bind(&address.into()).map(|()| socket.into())
}

/// Whether `error` is how an IPv6 operation fails where IPv6 is disabled or not built.
pub(super) fn is_ipv6_unavailable(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL | Errno::OPNOTSUPP)
    )
}

fn skip_without_ipv6<T>(address: IpAddr, result: io::Result<T>) -> io::Result<Option<T>> {
    // With `disable_ipv6` set, rtnetlink fails with `EACCES`.
    let is_skipped = |error: &io::Error| {
        is_ipv6_unavailable(error) || error.raw_os_error() == Some(libc::EACCES)
    };
    match result {
        Err(error) if address.is_ipv6() && is_skipped(&error) => Ok(None),
        result => result.map(Some),
    }
}
