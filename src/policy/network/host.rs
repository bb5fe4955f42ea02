//! Host names and addresses in canonical form, and the `HOST:PORT` syntax.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use idna::uts46::{AsciiDenyList, DnsLength, Hyphens, Uts46};
use serde::{Deserialize, Serialize};

/// The addresses that `localhost` resolves to.
pub(crate) const LOCALHOST_ADDRESSES: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// Maximum length before IDNA, which can shorten a name to the 253 bytes that DNS allows.
const MAX_INPUT_BYTES: usize = 1024;

/// A DNS name after IDNA: lowercase ASCII with no trailing dot. No resolver parses it as an address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct HostName(Arc<str>);

impl HostName {
    pub(crate) fn parse(text: &str) -> Result<HostName, &'static str> {
        const INVALID: &str = "not a valid host name";
        if text.len() > MAX_INPUT_BYTES {
            return Err(INVALID);
        }
        let (deny_list, length) = (AsciiDenyList::URL, DnsLength::VerifyAllowRootDot);
        let ascii = Uts46::new().to_ascii(text.as_bytes(), deny_list, Hyphens::Allow, length);
        let ascii = ascii.map_err(|_| INVALID)?;
        let name = ascii.strip_suffix('.').unwrap_or(&ascii);
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
            return Err(INVALID);
        }
        // getaddrinfo(3) parses `127.1`, `0x7f.1` and `2130706433` as IPv4 addresses.
        let last_label = name.rsplit('.').next().unwrap_or(name);
        let is_numeric = match last_label.strip_prefix("0x") {
            Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
            None => last_label.bytes().all(|byte| byte.is_ascii_digit()),
        };
        if is_numeric {
            return Err("not a valid address; write IPv4 as four decimal numbers, as in 192.0.2.7");
        }
        Ok(HostName(name.into()))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether this is `localhost` or a subdomain of it, which RFC 6761 reserves for the loopback.
    pub(crate) fn is_localhost(&self) -> bool {
        self.0.rsplit('.').next() == Some("localhost")
    }

    /// The domains that contain this name, longest first.
    pub(super) fn parent_domains(&self) -> impl Iterator<Item = HostName> {
        self.0.match_indices('.').map(|(index, _)| HostName(self.0[index + 1..].into()))
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The host of a connection.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Host {
    Name(HostName),
    /// A result of [`canonicalize_address`].
    Address(IpAddr),
}

impl Host {
    /// Parses a name, or an address without brackets.
    pub(crate) fn parse(text: &str) -> Result<Host, &'static str> {
        match text.parse() {
            Ok(address) => Ok(Host::Address(canonicalize_address(address))),
            Err(_) => HostName::parse(text).map(Host::Name),
        }
    }

    /// Formats `HOST:PORT`, with brackets around an IPv6 address.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(crate) fn format_with_port(&self, port: u16) -> String {
        match self {
            Host::Address(IpAddr::V6(address)) => format!("[{address}]:{port}"),
            host => format!("{host}:{port}"),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Host::Name(name) => name.fmt(f),
            Host::Address(address) => address.fmt(f),
        }
    }
}

/// Returns the address that `connect(2)` reaches: an IPv4-mapped address is its IPv4 address, and
/// the unspecified address is the loopback.
pub(crate) fn canonicalize_address(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        address => address,
    }
}

/// Splits `HOST`, `HOST:PORT`, `[IPV6]`, `[IPV6]:PORT` or a bare IPv6 address. The host is returned
/// without brackets.
pub(crate) fn split_host_port(text: &str) -> Result<(&str, Option<u16>), &'static str> {
    let (host, port) = match text.strip_prefix('[') {
        Some(rest) => match rest.split_once(']').filter(|(host, _)| host.contains(':')) {
            Some((host, "")) => (host, None),
            Some((host, rest)) if rest.starts_with(':') => (host, Some(&rest[1..])),
            _ => return Err("brackets enclose an IPv6 address or range, as in [2001:db8::1]:443"),
        },
        None => match text.split_once(':') {
            Some((host, port)) if !port.contains(':') => (host, Some(port)),
            _ => (text, None),
        },
    };
    Ok((host, port.map(parse_port).transpose()?))
}

pub(super) fn parse_port(text: &str) -> Result<u16, &'static str> {
    let port = text.parse().ok().filter(|&port| port != 0 && !text.starts_with('+'));
    port.ok_or("a port is one number from 1 to 65535")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_compared_after_idna_case_and_trailing_dot_normalization() {
        for (text, expected) in [
            ("API.Example.TEST.", "api.example.test"),
            ("bücher.test", "xn--bcher-kva.test"),
            ("BU\u{308}CHER\u{3002}test", "xn--bcher-kva.test"),
            ("_service.r3---edge.test", "_service.r3---edge.test"),
            ("1.test", "1.test"),
        ] {
            assert_eq!(HostName::parse(text).unwrap().as_str(), expected);
        }
    }

    #[test]
    fn numeric_and_malformed_names_are_rejected() {
        let long_label = "a".repeat(64);
        let numeric = ["127.1", "0x7f.1", "2130706433", "0X7F000001", "１２７.1", "1.2.3.4."];
        let malformed = ["", ".", "a..test", "a.test..", "a b", "a\r\nb", "a\0", "a,b", "*.test"];
        for text in numeric.into_iter().chain(malformed).chain([&*long_label]) {
            assert!(HostName::parse(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn mapped_and_unspecified_addresses_are_canonicalized() {
        for (text, expected) in [
            ("::ffff:192.0.2.7", "192.0.2.7"),
            ("0.0.0.0", "127.0.0.1"),
            ("::ffff:0.0.0.0", "127.0.0.1"),
            ("::", "::1"),
        ] {
            assert_eq!(Host::parse(text).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn a_port_follows_an_ipv6_address_only_after_brackets() {
        assert_eq!(split_host_port("[::1]:22"), Ok(("::1", Some(22))));
        assert_eq!(split_host_port("2001:db8::1:22"), Ok(("2001:db8::1:22", None)));
        for text in ["[::1", "[::1]22", "[a.test]:22", "a.test:", "a.test:0", "a:65536", "a:+1"] {
            assert!(split_host_port(text).is_err(), "{text:?}");
        }
    }
}
