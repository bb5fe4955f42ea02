//! The command's TCP sockets on a host that refuses `pidfd_getfd`, as Docker does.
//!
//! The broker cannot duplicate a descriptor there. It creates each socket itself, and holds a
//! duplicate until the socket listens or connects. Holding it longer would delay its close.
//!
//! A `listen` on any other descriptor must continue, and the kernel may then find an unbound TCP
//! socket and bind it to the wildcard address. So each socket is *sealed*, which makes it drop what
//! other processes send, until it is bound to an alias for good.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};

use super::address::SocketNames;
use crate::path::{Identity, Stat};
use crate::procfs::list_descendants;
use crate::sys::socket::set_option;

/// Maximum number of sockets that are open, and neither listening nor connected.
const MAX_HELD_SOCKETS: usize = 512;
const MAX_RELEASED_NAMES: usize = 4096;
/// A sealed socket drops packets with a lower TTL. The kernel's default TTL is 64.
const SEALED_MIN_TTL: i32 = 255;

#[derive(Default)]
pub(in crate::stage) struct HeldSockets {
    held: Vec<(Identity, OwnedFd)>,
    /// The addresses of the most recently released or queried sockets, newest first.
    released: VecDeque<(Identity, SocketNames)>,
}

impl HeldSockets {
    /// Returns the command's descriptor for a new, sealed socket.
    pub(in crate::stage) fn create(
        &mut self,
        family: i32,
        is_nonblocking: bool,
    ) -> Result<OwnedFd> {
        if self.held.len() >= MAX_HELD_SOCKETS {
            self.release_closed();
        }
        if self.held.len() >= MAX_HELD_SOCKETS {
            return Err(Errno::NOBUFS);
        }
        let mut flags = SocketFlags::CLOEXEC;
        flags.set(SocketFlags::NONBLOCK, is_nonblocking);
        let socket =
            socket_with(AddressFamily::from_raw(family as _), SocketType::STREAM, flags, None)?;
        set_option(&socket, libc::SOL_SOCKET, libc::SO_BINDTODEVICE, b"lo")?;
        self.insert(rustix::io::fcntl_dupfd_cloexec(&socket, 0)?).map(|()| socket)
    }

    /// Seals `socket`, and holds it.
    pub(in crate::stage) fn insert(&mut self, socket: OwnedFd) -> Result<()> {
        set_min_ttl(&socket, SEALED_MIN_TTL)?;
        self.held.push((Stat::of(&socket)?.id, socket));
        Ok(())
    }

    /// Removes a socket, so that no other thread can bind it while it is unsealed.
    pub(in crate::stage) fn take(&mut self, id: Identity) -> Option<OwnedFd> {
        let index = self.held.iter().position(|(held_id, _)| *held_id == id)?;
        Some(self.held.swap_remove(index).1)
    }

    /// Closes a socket from [`take`](Self::take), and records its addresses.
    pub(in crate::stage) fn release(&mut self, socket: OwnedFd) -> Result<()> {
        self.released.push_front((Stat::of(&socket)?.id, SocketNames::read(&socket)));
        self.released.truncate(MAX_RELEASED_NAMES);
        Ok(())
    }

    pub(in crate::stage) fn find_names(&mut self, id: Identity) -> Option<SocketNames> {
        if let Some((_, socket)) = self.held.iter().find(|(held_id, _)| *held_id == id) {
            return Some(SocketNames::read(socket));
        }
        let index = self.released.iter().position(|(released_id, _)| *released_id == id)?;
        let (_, names) = self.released.remove(index)?;
        self.released.push_front((id, names));
        Some(names)
    }

    /// Closes the sockets that no process of the jail has open. The kernel does not report a close.
    pub(in crate::stage) fn release_closed(&mut self) {
        use std::os::unix::fs::MetadataExt;
        let processes = list_descendants().into_iter();
        let entries =
            processes.flat_map(|process| std::fs::read_dir(format!("/proc/{}/fd", process.pid)));
        let open_ids: foldhash::HashSet<_> = (entries.flatten().flatten())
            .flat_map(|entry| entry.path().metadata())
            .map(|metadata| Identity { dev: metadata.dev(), ino: metadata.ino() })
            .collect();
        self.held.retain(|(id, _)| open_ids.contains(id));
    }
}

/// `socket` must be bound to an alias.
pub(super) fn unseal(socket: &OwnedFd) -> Result<()> {
    set_min_ttl(socket, 0)
}

fn set_min_ttl(socket: &OwnedFd, ttl: i32) -> Result<()> {
    if sockopt::socket_domain(socket)? == AddressFamily::INET6 {
        set_option(socket, libc::IPPROTO_IPV6, libc::IPV6_MINHOPCOUNT, &ttl.to_ne_bytes())?;
    }
    set_option(socket, libc::IPPROTO_IP, libc::IP_MINTTL, &ttl.to_ne_bytes())
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, SocketAddr, TcpStream};
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_sealed_listener_accepts_no_connection() {
        let socket = HeldSockets::default().create(libc::AF_INET, false).unwrap();
        rustix::net::listen(&socket, 1).unwrap();
        let address = SocketAddr::try_from(rustix::net::getsockname(&socket).unwrap()).unwrap();
        let address = (Ipv4Addr::LOCALHOST, address.port()).into();
        let error = TcpStream::connect_timeout(&address, Duration::from_millis(100)).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::TimedOut);
        unseal(&socket).unwrap();
        TcpStream::connect(address).unwrap();
    }
}
