//! Connects to the first of several addresses that accepts, with staggered attempts (RFC 8305).

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use socket2::{Domain, Socket, Type};

use super::lifecycle::Latch;

/// The delay between the start of one attempt and the start of the next.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// Creates a nonblocking TCP socket in the engine's network namespace.
pub(super) fn create_host_socket(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

/// Returns the connection and its address. The kernel's SYN retry count bounds the wait.
pub(super) fn connect_to_first(
    addresses: &[SocketAddr],
    create_socket: impl Fn(SocketAddr) -> io::Result<Socket>,
    aborted: &Latch,
) -> io::Result<(TcpStream, SocketAddr)> {
    let start_attempt = |address: SocketAddr| {
        let socket = create_socket(address)?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok((socket, address)),
        }
    };
    let (mut remaining, mut attempts) = (addresses.iter(), Vec::new());
    let mut last_error = io::Error::from(Errno::HOSTUNREACH);
    loop {
        match remaining.next().copied().map(start_attempt) {
            Some(Ok(attempt)) => attempts.push(attempt),
            Some(Err(error)) => {
                last_error = error;
                continue;
            }
            None if attempts.is_empty() => return Err(last_error),
            None => {}
        }
        let sockets = attempts.iter().map(|(socket, _)| PollFd::new(socket, PollFlags::OUT));
        let mut fds: Vec<_> = sockets.chain([PollFd::new(aborted, PollFlags::IN)]).collect();
        let timeout = Timespec::try_from(ATTEMPT_DELAY).ok().filter(|_| remaining.len() > 0);
        retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
        let Some(index) = fds.iter().position(|fd| !fd.revents().is_empty()) else { continue };
        if index == attempts.len() {
            return Err(Errno::CANCELED.into());
        }
        let has_error = fds[index].revents().contains(PollFlags::ERR);
        let (socket, address) = attempts.swap_remove(index);
        // A server may accept, reply and reset before this thread runs. The reply is still readable.
        if !has_error || has_received_data(&socket) {
            return Ok((socket.into(), address));
        }
        last_error = socket.take_error()?.unwrap_or(last_error);
    }
}

fn has_received_data(socket: &Socket) -> bool {
    rustix::io::ioctl_fionread(socket).is_ok_and(|byte_count| byte_count > 0)
}
