//! The relay's main thread. It accepts connections, answers the stage and serves DNS queries, and
//! never waits for the network: each connection and each lookup has a thread of its own.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{SocketFlags, accept_with};

use super::lifecycle::ConnectionPermit;
use super::outbound::{self, check_destination};
use super::transfer::reset_on_close;
use super::{RelayState, lock, publish, resolver, spawn_thread};
use crate::fork::CloseOnFork;
use crate::policy::network::{PublishedPort, canonicalize_address};
use crate::protocol::Channel;
use crate::protocol::network::RelayRequest;

/// Maximum number of open resolver sockets in a jail that has no network namespace.
const MAX_RESOLVER_CLIENTS: usize = 4096;
/// The pause after a failure that persists until a descriptor or memory is released.
const RETRY_DELAY: Duration = Duration::from_millis(10);
/// Maximum number of polls after the jail has ended: one for each connection of a full backlog.
const MAX_FINAL_POLLS: usize = 4097;

pub(super) enum Source {
    /// A listener in the jail's namespace. A connection's local address is its destination.
    JailListener(TcpListener),
    PublishedListener(CloseOnFork<TcpListener>, PublishedPort),
    Resolver(Arc<OwnedFd>),
    Stage(Channel),
}

impl AsFd for Source {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Source::JailListener(listener) => listener.as_fd(),
            Source::PublishedListener(listener, _) => listener.as_fd(),
            Source::Resolver(socket) => socket.as_fd(),
            Source::Stage(channel) => channel.as_fd(),
        }
    }
}

/// Serves `sources` until the jail ends.
pub(super) fn run_server(state: &Arc<RelayState>, mut sources: Vec<Source>) {
    while !serve_ready_sources(state, &mut sources, None).has_jail_ended {}
    // A command may connect, send and exit before its connection is accepted.
    sources.retain(|source| matches!(source, Source::JailListener(_) | Source::Stage(_)));
    for _ in 0..MAX_FINAL_POLLS {
        if serve_ready_sources(state, &mut sources, Some(&Timespec::default())).ready_count == 0 {
            break;
        }
    }
}

struct PollResult {
    ready_count: usize,
    has_jail_ended: bool,
}

fn serve_ready_sources(
    state: &Arc<RelayState>,
    sources: &mut Vec<Source>,
    timeout: Option<&Timespec>,
) -> PollResult {
    let fds = sources.iter().map(AsFd::as_fd).chain([state.lifecycle.jail_ended.as_fd()]);
    let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    if retry_on_intr(|| poll(&mut fds, timeout)).is_err() {
        std::thread::sleep(RETRY_DELAY);
    }
    let has_jail_ended = fds.pop().is_some_and(|fd| !fd.revents().is_empty());
    let ready: Vec<_> = (0..fds.len()).filter(|&index| !fds[index].revents().is_empty()).collect();
    // In descending order, so that `swap_remove` moves only a source that was already served or is
    // not ready.
    for &index in ready.iter().rev() {
        let mut new_client = None;
        let is_open = match &sources[index] {
            Source::JailListener(listener) => {
                accept_connection(listener, |jail_stream, destination| {
                    start_outbound(state, jail_stream, destination)
                })
            }
            Source::PublishedListener(listener, port) => {
                accept_connection(listener, |client, address| {
                    start_inbound(state, client, address, *port)
                })
            }
            Source::Resolver(socket) => resolver::serve_query(state, socket),
            Source::Stage(channel) => serve_stage_request(state, channel, &mut new_client),
        };
        if !is_open {
            sources.swap_remove(index);
        }
        if let Some(socket) = new_client.filter(|_| sources.len() < MAX_RESOLVER_CLIENTS) {
            crate::pin::raise_nofile_limit(sources.len());
            sources.push(Source::Resolver(Arc::new(socket)));
        }
    }
    PollResult { ready_count: ready.len(), has_jail_ended }
}

/// Passes one connection and its canonical local address to `start`. Returns `true`, because a
/// listener never closes.
fn accept_connection(listener: &TcpListener, start: impl FnOnce(TcpStream, SocketAddr)) -> bool {
    let accept = || -> io::Result<_> {
        let stream =
            TcpStream::from(accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?);
        let address = stream.local_addr()?;
        Ok((stream, SocketAddr::new(canonicalize_address(address.ip()), address.port())))
    };
    match accept() {
        Ok((stream, address)) => start(stream, address),
        Err(error)
            if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) => {}
        Err(_) => std::thread::sleep(RETRY_DELAY),
    }
    true
}

/// Returns whether the channel is still open.
fn serve_stage_request(
    state: &Arc<RelayState>,
    channel: &Channel,
    new_client: &mut Option<OwnedFd>,
) -> bool {
    let (request, mut fds) = match channel.receive() {
        Ok(Some(message)) => message,
        // The kernel has closed the descriptor that it could not deliver.
        Err(error) if error.raw_os_error() == Some(libc::EMFILE) => return true,
        Ok(None) | Err(_) => return false,
    };
    match (request, fds.pop()) {
        (RelayRequest::Check(destination), _) => {
            let verdict = check_destination(state, destination);
            let is_allowed = verdict.is_ok();
            // A server of the jail may accept a loopback connection. Otherwise the stage sends
            // `LoopbackRefused`.
            if let Some(refusal) = verdict.err().filter(|_| !destination.ip().is_loopback()) {
                state.recorder.record_refusal(refusal);
            }
            let _ = channel.send(&is_allowed, &[]);
        }
        (RelayRequest::LoopbackRefused(destination), _) => {
            if let Err(refusal) = check_destination(state, destination)
                && !state.rules.published.iter().any(|port| port.host_port == destination.port())
                && publish::has_host_listener(destination)
            {
                state.recorder.record_refusal(refusal);
            }
        }
        (RelayRequest::Connection(destination), Some(fd)) => {
            start_outbound(state, fd.into(), destination)
        }
        (RelayRequest::ResolverClient, Some(fd)) => *new_client = Some(fd),
        (RelayRequest::SocketChannel, Some(fd)) => *lock(&state.socket_channel) = Some(fd.into()),
        _ => return false,
    }
    true
}

fn start_outbound(state: &Arc<RelayState>, jail_stream: TcpStream, destination: SocketAddr) {
    match check_destination(state, destination) {
        Ok(allowed) => {
            let refusal =
                allowed.refuse("the relay has reached its limit of connections or threads");
            let serve = move |state: &_, jail_stream, permit| {
                outbound::serve_connection(state, jail_stream, allowed, permit)
            };
            if !start_connection(state, jail_stream, serve) {
                state.recorder.record_refusal(refusal);
            }
        }
        Err(refusal) => {
            state.recorder.record_refusal(refusal);
            reset_on_close(&jail_stream);
        }
    }
}

fn start_inbound(
    state: &Arc<RelayState>,
    client: TcpStream,
    address: SocketAddr,
    port: PublishedPort,
) {
    start_connection(state, client, move |state, client, permit| {
        publish::serve_connection(state, client, address.ip(), port, permit);
    });
}

/// Runs `serve` on a new thread. If that is not possible, it resets `stream` and returns `false`.
fn start_connection(
    state: &Arc<RelayState>,
    stream: TcpStream,
    serve: impl FnOnce(&RelayState, TcpStream, ConnectionPermit) + Send + 'static,
) -> bool {
    // A failed spawn drops the stream, so the reset is requested first and cancelled by the thread.
    reset_on_close(&stream);
    let Some((permit, connection_count)) = state.lifecycle.acquire_permit() else { return false };
    crate::pin::raise_nofile_limit(3 * connection_count);
    let state = state.clone();
    let thread = spawn_thread(move || {
        let _ = socket2::SockRef::from(&stream).set_linger(None);
        serve(&state, stream, permit);
    });
    thread.is_ok()
}
