//! Published ports: listeners on the host's loopback whose connections go to a server in the jail.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};

use rustix::io::Errno;
use socket2::Socket;

use super::dial::{connect_to_first, create_host_socket};
use super::lifecycle::ConnectionPermit;
use super::namespace::{is_ipv6_unavailable, listen_on, receive_sockets};
use super::transfer::{reset_on_close, transfer_data};
use super::{RelayState, lock};
use crate::error::{Context, Result};
use crate::journal::Event;
use crate::policy::network::{Host, LOCALHOST_ADDRESSES, PublishedPort};
use crate::protocol::network::{JailLoopback, SocketKind};

/// Binds both loopback addresses, because a browser may resolve `localhost` to either.
pub(super) fn bind_published_ports(
    ports: &[PublishedPort],
) -> Result<Vec<(TcpListener, PublishedPort)>> {
    let mut listeners = Vec::new();
    for &port in ports {
        for address in LOCALHOST_ADDRESSES.map(|address| SocketAddr::new(address, port.host_port)) {
            match create_host_socket(address).and_then(|socket| listen_on(socket, address)) {
                Err(error) if address.is_ipv6() && is_ipv6_unavailable(&error) => {}
                result => {
                    listeners.push((result.context(&format!("publish a port on {address}"))?, port))
                }
            }
        }
    }
    Ok(listeners)
}

/// Whether a server of the host listens on `address`. It does not connect.
pub(super) fn has_host_listener(address: SocketAddr) -> bool {
    let bind =
        |socket: Socket| socket.set_reuse_address(true).and_then(|()| socket.bind(&address.into()));
    // Binding a privileged port fails with `EACCES` whether or not it is in use.
    let is_in_use = |error: io::Error| {
        matches!(Errno::from_io_error(&error), Some(Errno::ADDRINUSE | Errno::ACCESS))
    };
    create_host_socket(address).and_then(bind).is_err_and(is_in_use)
}

/// Forwards `client`, which connected to `host_address`, to the jail's server.
pub(super) fn serve_connection(
    state: &RelayState,
    client: TcpStream,
    host_address: IpAddr,
    PublishedPort { host_port, jail_port }: PublishedPort,
    mut permit: ConnectionPermit,
) {
    let Ok(jail_stream) = connect_to_jail(state, jail_port) else { return reset_on_close(&client) };
    let host = Host::Address(host_address);
    let event = Event::NetAccept { host: host.to_string(), port: host_port, jail_port };
    if !permit.mark_established() || !state.recorder.record_start(&host, host_port, event) {
        return [jail_stream, client].iter().for_each(reset_on_close);
    }
    state.recorder.record_close(
        &host,
        host_port,
        &transfer_data(&jail_stream, &client, None, &state.lifecycle),
    );
}

/// Tries both families, because a server may resolve `localhost` to either.
fn connect_to_jail(state: &RelayState, port: u16) -> io::Result<TcpStream> {
    let aborted = &state.lifecycle.aborted;
    let connected = match state.loopback {
        JailLoopback::Namespace => {
            let addresses = LOCALHOST_ADDRESSES.map(|address| SocketAddr::new(address, port));
            connect_to_first(&addresses, |address| create_jail_socket(state, address), aborted)
        }
        // A server of the host on the wildcard address would accept the connection to an alias.
        // Only such a server conflicts with the unused address that follows the aliases.
        JailLoopback::Aliases([_, last])
            if has_host_listener((Ipv4Addr::from_bits(last.to_bits() + 1), port).into()) =>
        {
            Err(Errno::CONNREFUSED.into())
        }
        JailLoopback::Aliases(aliases) => connect_to_first(
            &aliases.map(|alias| (alias, port).into()),
            create_host_socket,
            aborted,
        ),
        JailLoopback::None => Err(Errno::CONNREFUSED.into()),
    };
    connected.map(|(stream, _)| stream)
}

fn create_jail_socket(state: &RelayState, address: SocketAddr) -> io::Result<Socket> {
    let channel = lock(&state.socket_channel);
    let channel = channel.as_ref().ok_or(Errno::NOTCONN)?;
    channel.send(&if address.is_ipv4() { SocketKind::Tcp4 } else { SocketKind::Tcp6 }, &[])?;
    Ok(receive_sockets(channel, 1)?.pop().flatten().ok_or(Errno::AFNOSUPPORT)?)
}
