//! The jail's side of a filtered network, and the emulated loopback. It has no network rules: the
//! engine's relay makes every decision.

mod address;
mod aliases;
mod held;
mod interceptor;
mod redirect;
mod sockets;

pub(super) use self::address::parse_socket_address;
pub(super) use self::address::{SocketNames, encode_socket_address};
pub(super) use self::held::HeldSockets;
pub(super) use self::interceptor::{DNS_PORT, Interceptor};
use crate::protocol::Channel;
use crate::protocol::network::{JailLoopback, NetworkJob};

/// Sends `job.sockets` to the relay, and returns the broker's interceptor for IP sockets.
pub(super) fn connect_to_relay(job: &NetworkJob, relay: Channel) -> std::io::Result<Interceptor> {
    sockets::send_sockets(&relay, &job.sockets)?;
    if job.serves_socket_requests {
        sockets::start_socket_server(&relay)?;
    }
    Ok(Interceptor::new(Some(relay), job.loopback))
}

/// Returns the interceptor of a jail that has the network off, and only an emulated loopback.
pub(super) fn create_loopback() -> crate::error::Result<Interceptor> {
    Ok(Interceptor::new(None, JailLoopback::generate_aliases()?))
}
