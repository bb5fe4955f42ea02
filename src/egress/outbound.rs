//! A connection from the jail: check the host, resolve it, check each address, connect to a checked
//! address, record the connection, and forward it.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

use super::RelayState;
use super::dial::{connect_to_first, create_host_socket};
use super::lifecycle::ConnectionPermit;
use super::preface::{CheckHost, PrefaceError};
use super::proxy::UpstreamProxy;
use super::recorder::{Refusal, RefusalCause};
use super::system::resolve_name;
use super::transfer::{reset_on_close, transfer_data};
use crate::journal::Event;
use crate::policy::network::{
    AddressClass, DEFAULT_PORTS, Host, LOCALHOST_ADDRESSES, NetworkRules, RefusalReason,
};

/// The command's own keepalive probes end at the relay, so the relay sends its own.
const KEEPALIVE_IDLE_TIME: Duration = Duration::from_secs(60);

/// A destination that the rules allow. Only [`check_destination`] constructs it.
#[derive(Clone)]
pub(super) struct AllowedDestination {
    host: Host,
    port: u16,
}

impl AllowedDestination {
    pub(super) fn refuse(&self, description: &'static str) -> Refusal {
        Refusal {
            host: self.host.clone(),
            port: Some(self.port),
            cause: RefusalCause::Relay(description),
        }
    }
}

/// Checks the canonical address that a command connected to.
pub(super) fn check_destination(
    state: &RelayState,
    destination: SocketAddr,
) -> Result<AllowedDestination, Refusal> {
    let (address, port) = (destination.ip(), destination.port());
    let check = |host: Host| match state.rules.check_host(&host, port) {
        Ok(_) => Ok(AllowedDestination { host, port }),
        Err(reason) => Err(Refusal::new(host, Some(port), reason)),
    };
    if let Some(name) = state.names.find_name(address) {
        return check(Host::Name(name));
    }
    let static_hosts = state.resolver_config.static_hosts.iter();
    let mut names = static_hosts.filter(|(known, _)| *known == address).map(|(_, name)| name);
    names
        .find_map(|name| check(Host::Name(name.clone())).ok())
        .map_or_else(|| check(Host::Address(address)), Ok)
}

/// Returns the addresses in `resolved` that the rules allow, or the reason for refusing the first.
pub(super) fn check_addresses(
    rules: &NetworkRules,
    resolved: &[(IpAddr, AddressClass)],
    port: u16,
) -> Result<Vec<IpAddr>, RefusalReason> {
    let (mut allowed, mut first_reason) = (Vec::new(), None);
    for &(address, class) in resolved {
        match rules.check_resolved_address(address, class, port) {
            Ok(()) => allowed.push(address),
            Err(reason) => drop(first_reason.get_or_insert(reason)),
        }
    }
    first_reason.filter(|_| allowed.is_empty()).map_or(Ok(allowed), Err)
}

enum ConnectError {
    Refused(RefusalReason),
    Io(io::Error),
}

impl<E: Into<io::Error>> From<E> for ConnectError {
    fn from(error: E) -> ConnectError {
        ConnectError::Io(error.into())
    }
}

/// Forwards `jail_stream` to `destination` until the connection ends.
pub(super) fn serve_connection(
    state: &RelayState,
    jail_stream: TcpStream,
    destination: AllowedDestination,
    mut permit: ConnectionPermit,
) {
    let (host, port) = (&destination.host, destination.port);
    state.recorder.record_allowed(host, Some(port));
    let proxy = state.proxy.as_ref().filter(|proxy| proxy.applies_to(host, port));
    let connected = match proxy {
        Some(proxy) => connect_through_proxy(state, proxy, &destination),
        None => connect_directly(state, &destination),
    };
    let (peer, address) = match connected {
        Ok(connected) => connected,
        Err(error) => {
            match error {
                ConnectError::Refused(reason) => {
                    state.recorder.record_refusal(Refusal::new(host.clone(), Some(port), reason));
                }
                ConnectError::Io(error) => {
                    tracing::debug!("cannot connect to {}: {error}", host.format_with_port(port));
                }
            }
            return reset_on_close(&jail_stream);
        }
    };
    // A name that resolves to a special address needs the rule for that address too.
    if let (Host::Name(_), Some(address)) = (host, address.map(Host::Address))
        && state.rules.check_host(&address, port).is_ok()
    {
        state.recorder.record_allowed(&address, Some(port));
    }
    let proxy = proxy.map(|proxy| proxy.host.format_with_port(proxy.port));
    let event = Event::NetConnect { host: host.to_string(), port, address, proxy };
    if !permit.mark_established() || !state.recorder.record_start(host, port, event) {
        return [jail_stream, peer].iter().for_each(reset_on_close);
    }
    let _ =
        SockRef::from(&peer).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_IDLE_TIME));

    let check_host = |server_name: &Host| match server_name {
        Host::Name(name)
            if name.is_localhost() && address.is_some_and(|address| address.is_loopback()) =>
        {
            Ok(())
        }
        // A client that resolves the name itself may send the synthetic address.
        Host::Address(sent_address)
            if state.names.find_name(*sent_address).map(Host::Name).as_ref() == Some(host) =>
        {
            Ok(())
        }
        _ => {
            let verdict = state.rules.check_host(server_name, port);
            verdict.map(|_| state.recorder.record_allowed(server_name, Some(port)))
        }
    };
    let check_host = DEFAULT_PORTS.contains(&port).then_some(&check_host as CheckHost);
    let summary = transfer_data(&jail_stream, &peer, check_host, &state.lifecycle);
    if let Some(error) = &summary.preface_error {
        state.recorder.record_refusal(match error.clone() {
            PrefaceError::Refused(server_name, reason) => {
                Refusal::new(server_name, Some(port), reason)
            }
            PrefaceError::Unreadable(description) => destination.refuse(description),
        });
    }
    state.recorder.record_close(host, port, &summary);
}

type ConnectResult = Result<(TcpStream, Option<IpAddr>), ConnectError>;

fn connect_directly(
    state: &RelayState,
    AllowedDestination { host, port }: &AllowedDestination,
) -> ConnectResult {
    let addresses = match host {
        Host::Name(name) => check_addresses(&state.rules, &state.resolve_name(name)?, *port)
            .map_err(ConnectError::Refused)?,
        // The command's `connect` has succeeded, so it will not try the other family itself.
        Host::Address(address) if LOCALHOST_ADDRESSES.contains(address) => {
            let is_allowed =
                |other: &IpAddr| state.rules.check_host(&Host::Address(*other), *port).is_ok();
            let others = LOCALHOST_ADDRESSES.into_iter().filter(|other| other != address);
            std::iter::once(*address).chain(others.filter(is_allowed)).collect()
        }
        Host::Address(address) => vec![*address],
    };
    let (peer, address) = connect_to_port(state, addresses, *port)?;
    Ok((peer, Some(address.ip())))
}

/// The proxy resolves a name, so its address is unknown and unchecked.
fn connect_through_proxy(
    state: &RelayState,
    proxy: &UpstreamProxy,
    AllowedDestination { host, port }: &AllowedDestination,
) -> ConnectResult {
    let proxy_addresses = match &proxy.host {
        Host::Name(name) => {
            resolve_name(name.as_str())?.into_iter().map(|(address, _)| address).collect()
        }
        Host::Address(address) => vec![*address],
    };
    let (peer, _) = connect_to_port(state, proxy_addresses, proxy.port)?;
    proxy.open_tunnel(&peer, host, *port)?;
    Ok((peer, if let Host::Address(address) = host { Some(*address) } else { None }))
}

fn connect_to_port(
    state: &RelayState,
    addresses: Vec<IpAddr>,
    port: u16,
) -> io::Result<(TcpStream, SocketAddr)> {
    let addresses =
        Vec::from_iter(addresses.into_iter().map(|address| SocketAddr::new(address, port)));
    connect_to_first(&addresses, create_host_socket, &state.lifecycle.aborted)
}
