//! A loopback for a jail that has no network namespace.
//!
//! Its servers are bound to two addresses of the host's `127.0.0.0/8`, the aliases, and its
//! connections to the loopback are redirected to the aliases.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, connect_unspec, sockopt};

use super::address::{adapt_to_socket, get_local_address};
use super::redirect::{HANDSHAKE_TIMEOUT, wait_until_ready};
use crate::sys::socket::set_option;

pub(super) struct LoopbackAliases {
    /// Substitutes for `127.0.0.1`, `0.0.0.0` and a dual-stack `::`.
    ipv4_alias: Ipv4Addr,
    /// Substitutes for `::1` and an IPv6-only `::`, so that a server can bind a port in both
    /// families.
    ipv6_alias: Ipv4Addr,
    /// The low 16 bits of the next address that [`reserve_port`](Self::reserve_port) binds.
    next_reservation: AtomicU16,
}

impl LoopbackAliases {
    pub(super) fn new([ipv4_alias, ipv6_alias]: [Ipv4Addr; 2]) -> LoopbackAliases {
        let next_reservation = AtomicU16::new(ipv4_alias.to_bits() as u16);
        LoopbackAliases { ipv4_alias, ipv6_alias, next_reservation }
    }

    fn find_alias(&self, address: IpAddr) -> Option<Ipv4Addr> {
        [self.ipv4_alias, self.ipv6_alias].into_iter().find(|&alias| address == alias)
    }

    /// Returns the loopback address for which `address` substitutes, in the same family.
    pub(super) fn unalias(&self, address: SocketAddr) -> Option<SocketAddr> {
        let alias = self.find_alias(address.ip().to_canonical())?;
        let loopback: IpAddr = match address {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) if alias == self.ipv6_alias => Ipv6Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv4Addr::LOCALHOST.to_ipv6_mapped().into(),
        };
        Some(SocketAddr::new(loopback, address.port()))
    }

    pub(super) fn bind(&self, socket: &OwnedFd, requested: SocketAddr) -> Result<()> {
        let address = requested.ip().to_canonical();
        let alias = match address {
            _ if !address.is_loopback() && !address.is_unspecified() => {
                return Err(Errno::ADDRNOTAVAIL);
            }
            IpAddr::V6(_) if address.is_loopback() || sockopt::ipv6_v6only(socket)? => {
                self.ipv6_alias
            }
            _ => self.find_alias(address).unwrap_or(self.ipv4_alias),
        };
        net::bind(socket, &adapt_to_socket(socket, SocketAddrV4::new(alias, requested.port()))?)
    }

    /// Binds `socket` to an alias unless it is, and leaves the port to `listen` or `connect`.
    pub(super) fn bind_address(&self, socket: &OwnedFd) -> Result<()> {
        if self.find_alias(get_local_address(socket)?.ip()).is_some() {
            return Ok(());
        }
        set_option(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, &1i32.to_ne_bytes())?;
        self.bind(socket, (Ipv4Addr::UNSPECIFIED, 0).into())
    }

    /// On an unbound socket, `listen(2)` would bind the wildcard address.
    pub(super) fn listen(&self, socket: &OwnedFd, backlog: i32) -> Result<()> {
        if self.find_alias(get_local_address(socket)?.ip()).is_none() {
            // A listener that the engine passed to the command.
            if sockopt::socket_acceptconn(socket)? {
                return Ok(());
            }
            self.bind(socket, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        net::listen(socket, backlog)
    }

    /// Connects to a server of the jail. `destination` is a canonical loopback address.
    pub(super) fn connect(&self, socket: &OwnedFd, destination: SocketAddr) -> Result<()> {
        let port = destination.port();
        let _reservation = self.reserve_port(port).map_err(|_| Errno::CONNREFUSED)?;
        let has_ipv6_server = || bind_probe(self.ipv6_alias, port, true).is_err();
        let alias = match self.find_alias(destination.ip()) {
            Some(alias) => alias,
            None if destination.is_ipv6() && has_ipv6_server() => self.ipv6_alias,
            None => self.ipv4_alias,
        };
        let result =
            net::connect(socket, &adapt_to_socket(socket, SocketAddrV4::new(alias, port))?);
        // A SYN that is retransmitted after the reservation ends could reach a server of the host.
        let deadline = Instant::now() + HANDSHAKE_TIMEOUT;
        match result {
            Err(Errno::INPROGRESS) => match wait_until_ready(socket, PollFlags::OUT, deadline) {
                Ok(_) => result,
                Err(errno) => connect_unspec(socket).and(Err(errno)),
            },
            Err(Errno::INTR) => connect_unspec(socket).and(result),
            _ => result,
        }
    }

    /// A server of the host that listens on the wildcard address also receives connections to the
    /// aliases. Binding `port` on an unrelated address fails if such a server exists, and prevents
    /// a new one from binding while the returned socket is open.
    fn reserve_port(&self, port: u16) -> Result<OwnedFd> {
        let bind_next = || {
            let [high, low] = self.next_reservation.fetch_add(1, Relaxed).to_be_bytes();
            bind_probe(Ipv4Addr::new(127, 255, high, low), port, false)
        };
        // Another jail may have bound the first address concurrently.
        bind_next().or_else(|_| bind_next())
    }
}

/// With `reuse_address`, connections in `TIME_WAIT` do not conflict, and listeners still do.
fn bind_probe(address: Ipv4Addr, port: u16, reuse_address: bool) -> Result<OwnedFd> {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, reuse_address)?;
    net::bind(&socket, &SocketAddrV4::new(address, port)).map(|()| socket)
}
