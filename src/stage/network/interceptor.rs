//! The broker's handling of IP sockets. It performs each system call on the command's own socket
//! with its own copy of the address, so the command cannot change the address after the check.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result, ioctl_fionbio};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::address::parse_socket_address;
use super::aliases::LoopbackAliases;
use super::redirect::Redirector;
use crate::policy::network::canonicalize_address;
use crate::protocol::Channel;
use crate::protocol::network::{JailLoopback, RelayRequest};

pub(in crate::stage) const DNS_PORT: u16 = 53;

pub(in crate::stage) struct Interceptor {
    /// With `None`, every destination outside the jail is refused.
    relay: Option<Mutex<Channel>>,
    /// Created by the first connection.
    redirector: Mutex<Option<Redirector>>,
    loopback: Loopback,
}

enum Loopback {
    Namespace,
    Aliases(LoopbackAliases),
    None,
}

impl Interceptor {
    pub(in crate::stage) fn new(relay: Option<Channel>, loopback: JailLoopback) -> Interceptor {
        let loopback = match loopback {
            JailLoopback::Namespace => Loopback::Namespace,
            JailLoopback::Aliases(aliases) => Loopback::Aliases(LoopbackAliases::new(aliases)),
            JailLoopback::None => Loopback::None,
        };
        Interceptor { relay: relay.map(Mutex::new), redirector: Mutex::default(), loopback }
    }

    /// Performs `connect(2)`, or returns `None` if the network rules do not apply to it.
    pub(in crate::stage) fn connect(&self, socket: &OwnedFd, address: &[u8]) -> Option<Result<()>> {
        let has_namespace = matches!(self.loopback, Loopback::Namespace);
        let is_tcp = is_ip_socket(socket) && sockopt::socket_type(socket) == Ok(SocketType::STREAM);
        match parse_socket_address(address) {
            Some(destination) if is_tcp => Some(self.connect_tcp(socket, destination)),
            _ if has_namespace || (self.relay.is_none() && !is_ip_socket(socket)) => None,
            // A socket from `create_resolver_socket` is connected already.
            Some(destination) if destination.port() == DNS_PORT && !is_ip_socket(socket) => {
                Some(Ok(()))
            }
            Some(_) => Some(Err(Errno::NETUNREACH)),
            None if !is_ip_socket(socket) => None,
            None if address.starts_with(&(libc::AF_UNSPEC as u16).to_ne_bytes()) => {
                Some(net::connect_unspec(socket))
            }
            None => Some(Err(Errno::INVAL)),
        }
    }

    fn connect_tcp(&self, socket: &OwnedFd, requested: SocketAddr) -> Result<()> {
        let destination = SocketAddr::new(canonicalize_address(requested.ip()), requested.port());
        let is_loopback = destination.ip().is_loopback();
        let result = match &self.loopback {
            // In a namespace the relay has listeners on the allowed loopback ports.
            Loopback::Namespace if is_loopback => net::connect(socket, &requested),
            _ if self.check_destination(destination)? => return self.redirect(socket, destination),
            _ if !is_loopback => return Err(Errno::NETUNREACH),
            Loopback::Aliases(aliases) => aliases.connect(socket, destination),
            Loopback::Namespace | Loopback::None => Err(Errno::CONNREFUSED),
        };
        if result == Err(Errno::CONNREFUSED)
            || result == Err(Errno::INPROGRESS) && has_error(socket)
        {
            let request = RelayRequest::LoopbackRefused(destination);
            let _ = self.lock_relay().map(|relay| relay.send(&request, &[]));
        }
        result
    }

    fn lock_relay(&self) -> Option<MutexGuard<'_, Channel>> {
        self.relay.as_ref().map(lock)
    }

    fn check_destination(&self, destination: SocketAddr) -> Result<bool> {
        let Some(relay) = self.lock_relay() else { return Ok(false) };
        let reply =
            relay.send(&RelayRequest::Check(destination), &[]).and_then(|()| relay.receive());
        reply.ok().flatten().map(|(is_allowed, _)| is_allowed).ok_or(Errno::NETDOWN)
    }

    fn redirect(&self, socket: &OwnedFd, destination: SocketAddr) -> Result<()> {
        let mut redirector = lock(&self.redirector);
        let redirector = match &mut *redirector {
            Some(redirector) => redirector,
            empty => empty.insert(Redirector::new()?),
        };
        redirector
            .connect(socket, |peer| self.send_socket(RelayRequest::Connection(destination), peer))
    }

    fn send_socket(&self, request: RelayRequest, socket: OwnedFd) -> Result<()> {
        let relay = self.lock_relay().ok_or(Errno::ACCESS)?;
        relay.send(&request, &[socket.as_fd()]).map_err(|_| Errno::NOBUFS)
    }

    /// Performs `bind(2)`, or returns `None` if the network rules do not apply to it.
    pub(in crate::stage) fn bind(&self, socket: &OwnedFd, address: &[u8]) -> Option<Result<()>> {
        match (&self.loopback, parse_socket_address(address), is_ip_socket(socket)) {
            (Loopback::Namespace, ..) | (_, None, false) => None,
            (Loopback::Aliases(aliases), Some(address), true) => {
                Some(aliases.bind(socket, address))
            }
            (_, None, true) => Some(Err(Errno::INVAL)),
            (_, Some(_), _) => Some(Err(Errno::ACCESS)),
        }
    }

    /// Performs `listen(2)` for every family. If the kernel continued the system call, it would
    /// look the descriptor up again and could find an unbound TCP socket there.
    pub(in crate::stage) fn listen(&self, socket: &OwnedFd, backlog: i32) -> Result<()> {
        match &self.loopback {
            Loopback::Aliases(aliases) if is_ip_socket(socket) => aliases.listen(socket, backlog),
            Loopback::None if is_ip_socket(socket) => Err(Errno::ACCESS),
            _ => net::listen(socket, backlog),
        }
    }

    /// Returns the loopback address for which `address` substitutes, if it is an alias.
    pub(in crate::stage) fn unalias(&self, address: SocketAddr) -> Option<SocketAddr> {
        let Loopback::Aliases(aliases) = &self.loopback else { return None };
        aliases.unalias(address)
    }

    /// Lets a socket from [`HeldSockets`](super::HeldSockets) receive packets, on an alias only.
    pub(in crate::stage) fn unseal(&self, socket: &OwnedFd) -> Result<()> {
        let Loopback::Aliases(aliases) = &self.loopback else { return Err(Errno::ACCESS) };
        aliases.bind_address(socket).and_then(|()| super::held::unseal(socket))
    }

    /// Creates the replacement for a UDP socket: a `SOCK_SEQPACKET` socket whose peer is the stub
    /// resolver. The kernel ignores the destination address of a send on it.
    pub(in crate::stage) fn create_resolver_socket(&self, is_nonblocking: bool) -> Result<OwnedFd> {
        let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
        let (client, server) = net::socketpair(family, SocketType::SEQPACKET, flags, None)?;
        ioctl_fionbio(&client, is_nonblocking)?;
        self.send_socket(RelayRequest::ResolverClient, server).map(|()| client)
    }
}

fn is_ip_socket(socket: &OwnedFd) -> bool {
    matches!(sockopt::socket_domain(socket), Ok(AddressFamily::INET | AddressFamily::INET6))
}

/// Unlike reading `SO_ERROR`, this leaves the error for the command.
fn has_error(socket: &OwnedFd) -> bool {
    let mut fds = [PollFd::new(socket, PollFlags::empty())];
    poll(&mut fds, Some(&Timespec::default())).is_ok() && fds[0].revents().contains(PollFlags::ERR)
}

/// A panic ends the stage, so a poisoned lock is never observed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
