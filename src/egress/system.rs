//! The host's resolver and its configuration files, which the jail reads too.

use std::io;
use std::net::IpAddr;

use dns_lookup::LookupErrorKind;

use crate::policy::network::{AddressClass, HostName, NetworkRules, canonicalize_address};

/// `MAXNS` in `<resolv.h>`.
const MAX_NAMESERVERS: usize = 3;
/// Maximum number of addresses that are kept for one name.
const MAX_ADDRESSES: usize = 16;

#[derive(Debug)]
pub(super) enum LookupError {
    NotFound,
    Failed(io::Error),
}

impl From<LookupError> for io::Error {
    fn from(error: LookupError) -> io::Error {
        match error {
            LookupError::NotFound => {
                io::Error::new(io::ErrorKind::NotFound, "the name has no address")
            }
            LookupError::Failed(error) => error,
        }
    }
}

/// Resolves `name` with `getaddrinfo(3)`, and classifies each canonical address.
pub(super) fn resolve_name(name: &str) -> Result<Vec<(IpAddr, AddressClass)>, LookupError> {
    let addresses = dns_lookup::lookup_host(name).map_err(|error| match error.kind() {
        LookupErrorKind::NoName | LookupErrorKind::NoData => LookupError::NotFound,
        _ => LookupError::Failed(error.into()),
    })?;
    let interface_addresses = list_interface_addresses().map_err(LookupError::Failed)?;
    let classify = |address| (address, AddressClass::new(address, &interface_addresses));
    Ok(addresses.take(MAX_ADDRESSES).map(canonicalize_address).map(classify).collect())
}

fn list_interface_addresses() -> io::Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
        let address = interface.address?;
        let ipv4 = address.as_sockaddr_in().map(|address| address.ip().into());
        ipv4.or_else(|| address.as_sockaddr_in6().map(|address| address.ip().into()))
    });
    Ok(addresses.collect())
}

/// The parts of `/etc/resolv.conf` and `/etc/hosts` that determine what a command's resolver does.
#[derive(Debug, Default)]
pub(super) struct ResolverConfig {
    pub nameservers: Vec<IpAddr>,
    pub search_domains: Vec<HostName>,
    /// The allowed names in `/etc/hosts`. A command connects to their real addresses, since it
    /// never asks the stub resolver for them.
    pub static_hosts: Vec<(IpAddr, HostName)>,
}

impl ResolverConfig {
    pub(super) fn read(rules: &NetworkRules) -> ResolverConfig {
        let read_file =
            |path| String::from_utf8_lossy_owned(std::fs::read(path).unwrap_or_default());
        ResolverConfig::parse(&read_file("/etc/resolv.conf"), &read_file("/etc/hosts"), rules)
    }

    pub(super) fn parse(resolv_conf: &str, hosts: &str, rules: &NetworkRules) -> ResolverConfig {
        let mut config = ResolverConfig::default();
        for (keyword, mut values) in split_lines(resolv_conf) {
            match keyword {
                "nameserver" if config.nameservers.len() < MAX_NAMESERVERS => {
                    config.nameservers.extend(values.next().and_then(parse_address));
                }
                "search" | "domain" => {
                    config.search_domains = values.flat_map(HostName::parse).collect()
                }
                _ => {}
            }
        }
        for (address, names) in split_lines(hosts) {
            let Some(address) = parse_address(address).filter(|address| !address.is_loopback())
            else {
                continue;
            };
            let allowed =
                names.flat_map(HostName::parse).filter(|name| rules.check_lookup(name).is_ok());
            config.static_hosts.extend(allowed.map(|name| (address, name)));
        }
        config
    }

    /// Resolves `name`, which `rules` allow. `getaddrinfo(3)` appends the search domains, so if that
    /// could produce a denied name, `name` is resolved as an absolute name.
    pub(super) fn resolve_allowed_name(
        &self,
        rules: &NetworkRules,
        name: &HostName,
    ) -> Result<Vec<(IpAddr, AddressClass)>, LookupError> {
        let expand = |domain| HostName::parse(&format!("{name}.{domain}"));
        let mut expansions = self.search_domains.iter().flat_map(expand);
        // An entry of `/etc/hosts` does not match a name with a trailing dot.
        let is_absolute = expansions.any(|expanded| rules.denies_expansion(name, expanded))
            && !self.static_hosts.iter().any(|(_, known)| known == name);
        resolve_name(&format!("{name}{}", if is_absolute { "." } else { "" }))
    }
}

fn parse_address(text: &str) -> Option<IpAddr> {
    text.parse().ok().map(canonicalize_address)
}

/// Yields the first word of each line, and its other words up to a comment.
fn split_lines(text: &str) -> impl Iterator<Item = (&str, impl Iterator<Item = &str>)> {
    text.lines().filter_map(|line| {
        let mut words = line.split(['#', ';']).next()?.split_ascii_whitespace();
        Some((words.next()?, words))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::network::tests::build_rules;

    #[test]
    fn only_usable_nameservers_and_allowed_static_hosts_are_kept() {
        let resolv_conf =
            "# a\nnameserver 192.0.2.1 ; b\nnameserver fe80::1%eth0\nsearch a.test b.test.\n";
        let hosts =
            "127.0.0.1 db.test\n0.0.0.0 db.test\n192.0.2.5\tother.test DB.test # api.test\n";
        let config = ResolverConfig::parse(resolv_conf, hosts, &build_rules(&["db.test api.test"]));
        let name = |text| HostName::parse(text).unwrap();
        assert_eq!(config.nameservers, [IpAddr::from([192, 0, 2, 1])]);
        assert_eq!(config.search_domains, [name("a.test"), name("b.test")]);
        assert_eq!(config.static_hosts, [(IpAddr::from([192, 0, 2, 5]), name("db.test"))]);
    }
}
