//! The socket system calls of a jail whose loopback uses [`HeldSockets`].

use std::os::fd::OwnedFd;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, Result};

use super::caller::Caller;
use super::sockets::RawSocketAddress;
use super::{Broker, Reply, lock};
use crate::path::Stat;
use crate::seccomp::Syscall;
#[cfg(doc)]
use crate::stage::network::HeldSockets;
use crate::stage::network::Interceptor;

impl Broker {
    /// Returns `None` if the regular handler applies.
    pub(super) fn handle_held_socket(
        &self,
        caller: &Caller,
        syscall: Syscall,
    ) -> Option<Result<Reply>> {
        let interceptor = self.interceptor.as_ref().filter(|_| self.seccomp.holds_sockets())?;
        let fd = match syscall {
            Syscall::Socket { family, flags } => {
                return Some(self.create_held_socket(caller, family, flags));
            }
            Syscall::Bind { socket, .. }
            | Syscall::Connect { socket, .. }
            | Syscall::Listen { socket, .. } => socket,
            _ => return None,
        };
        Some(match (self.take_held_socket(caller, fd), syscall) {
            (Some(socket), _) => self.use_held_socket(caller, interceptor, socket, syscall),
            (None, Syscall::Listen { .. }) => Ok(Reply::Continue),
            // Landlock may have no TCP rules here, and no unix socket needs the system call.
            (None, _) if self.seccomp.no_unix_sockets => Err(Errno::ACCESS),
            // If the kernel finds a TCP socket, Landlock refuses it.
            (None, _) => Ok(Reply::Continue),
        })
    }

    fn create_held_socket(&self, caller: &Caller, family: i32, flags: i32) -> Result<Reply> {
        let socket_type = flags & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
        if socket_type != libc::SOCK_STREAM || caller.has_own_ruleset() {
            return Err(Errno::ACCESS);
        }
        let file = lock(&self.held_sockets).create(family, flags & libc::SOCK_NONBLOCK != 0)?;
        Ok(Reply::File { file, cloexec: flags & libc::SOCK_CLOEXEC != 0 })
    }

    fn take_held_socket(&self, caller: &Caller, fd: i32) -> Option<OwnedFd> {
        let stat = caller.open_fd_path(fd, OFlags::empty()).and_then(Stat::of).ok()?;
        let is_eligible = !caller.has_own_ruleset() && caller.check_still_waiting().is_ok();
        is_eligible.then(|| lock(&self.held_sockets).take(stat.id))?
    }

    fn use_held_socket(
        &self,
        caller: &Caller,
        interceptor: &Interceptor,
        socket: OwnedFd,
        syscall: Syscall,
    ) -> Result<Reply> {
        let perform = || match syscall {
            Syscall::Bind { address, length, .. } => {
                let address = RawSocketAddress::read(caller, address, length)?;
                interceptor.bind(&socket, address.as_bytes()).unwrap_or(Err(Errno::INVAL))
            }
            Syscall::Connect { address, length, .. } => {
                let address = RawSocketAddress::read(caller, address, length)?;
                interceptor.unseal(&socket)?;
                let connect = || {
                    interceptor.connect(&socket, address.as_bytes()).unwrap_or(Err(Errno::INVAL))
                };
                // The handshake has ended. Its result is returned now, because the command could not
                // get it from a second `connect`.
                connect().or_else(
                    |errno| if errno == Errno::INPROGRESS { connect() } else { Err(errno) },
                )
            }
            Syscall::Listen { backlog, .. } => {
                interceptor.unseal(&socket).and_then(|()| interceptor.listen(&socket, backlog))
            }
            _ => Err(Errno::INVAL),
        };
        let mut result = perform();
        if result == Err(Errno::ADDRINUSE) {
            // The port may belong to a socket that the command has bound and closed.
            lock(&self.held_sockets).release_closed();
            result = perform();
        }
        let is_released = match syscall {
            // A held socket stays in the command's epoll sets after its close.
            Syscall::Connect { .. } if result.is_err() => {
                fcntl_getfl(&socket)?.contains(OFlags::NONBLOCK) && result != Err(Errno::INTR)
            }
            Syscall::Bind { .. } => false,
            _ => result.is_ok(),
        };
        let mut held_sockets = lock(&self.held_sockets);
        if is_released { held_sockets.release(socket) } else { held_sockets.insert(socket) }?;
        result.map(|()| Reply::Done)
    }
}
