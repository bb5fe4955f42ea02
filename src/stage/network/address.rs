//! IP socket addresses: parsing a caller's `sockaddr`, and converting an address to a socket's
//! family.

use std::net::{IpAddr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;

use rustix::io::Result;
use rustix::net::{AddressFamily, sockopt};

/// Parses a `sockaddr_in` or a `sockaddr_in6`. Any other or truncated address is `None`.
pub(in crate::stage) fn parse_socket_address(bytes: &[u8]) -> Option<SocketAddr> {
    let (family, rest) = bytes.split_first_chunk()?;
    let (port, rest) = rest.split_first_chunk()?;
    let address = match i32::from(u16::from_ne_bytes(*family)) {
        // `sin_zero` follows the address.
        libc::AF_INET => IpAddr::from(*rest.get(..12)?.first_chunk::<4>()?),
        // `sin6_flowinfo` precedes the address, and `sin6_scope_id` is optional.
        libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(address, u16::from_be_bytes(*port)))
}

/// The inverse of [`parse_socket_address`], with no flow label or scope.
pub(in crate::stage) fn encode_socket_address(address: SocketAddr) -> Vec<u8> {
    let (family, rest) = match address.ip() {
        IpAddr::V4(ip) => (libc::AF_INET, [&ip.octets()[..], &[0; 8]].concat()),
        IpAddr::V6(ip) => (libc::AF_INET6, [&[0; 4][..], &ip.octets(), &[0; 4]].concat()),
    };
    [&(family as u16).to_ne_bytes()[..], &address.port().to_be_bytes(), &rest].concat()
}

/// The addresses of a socket, where it has them and they are IP addresses.
#[derive(Clone, Copy)]
pub(in crate::stage) struct SocketNames {
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
}

impl SocketNames {
    pub(in crate::stage) fn read(socket: &OwnedFd) -> SocketNames {
        SocketNames {
            local: rustix::net::getsockname(socket).ok().and_then(|name| name.try_into().ok()),
            peer: rustix::net::getpeername(socket)
                .ok()
                .flatten()
                .and_then(|name| name.try_into().ok()),
        }
    }
}

/// Returns `address` in the form that `socket` accepts. An IPv6 socket is made dual-stack for it.
pub(super) fn adapt_to_socket(socket: &OwnedFd, address: SocketAddrV4) -> Result<SocketAddr> {
    if sockopt::socket_domain(socket)? == AddressFamily::INET {
        return Ok(address.into());
    }
    // This fails on a bound socket. If the socket is IPv6-only, its `connect` reports the error.
    let _ = sockopt::set_ipv6_v6only(socket, false);
    Ok((address.ip().to_ipv6_mapped(), address.port()).into())
}

/// Returns the local address of an IP socket, with an IPv4-mapped address as IPv4.
pub(super) fn get_local_address(socket: &OwnedFd) -> Result<SocketAddr> {
    let address = SocketAddr::try_from(rustix::net::getsockname(socket)?)?;
    Ok((address.ip().to_canonical(), address.port()).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_parsed_only_at_the_length_that_the_kernel_accepts() {
        let build = |family: i32, rest: &[u8]| {
            [&(family as u16).to_ne_bytes()[..], &443u16.to_be_bytes(), rest].concat()
        };
        let ipv4 = build(libc::AF_INET, &[192, 0, 2, 7, 0, 0, 0, 0, 0, 0, 0, 0]);
        let ipv6 = build(libc::AF_INET6, &[&[9; 4][..], &1u128.to_be_bytes()].concat());
        assert_eq!(parse_socket_address(&ipv4), "192.0.2.7:443".parse().ok());
        assert_eq!(parse_socket_address(&ipv6), "[::1]:443".parse().ok());
        assert_eq!(parse_socket_address(&ipv4[..15]), None);
        assert_eq!(parse_socket_address(&ipv6[..23]), None);
        assert_eq!(parse_socket_address(&build(libc::AF_UNIX, &[1; 40])), None);
    }
}
