//! One `allow-host` or `deny-host` value, and a set of them.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

use super::host::{Host, HostName, LOCALHOST_ADDRESSES, parse_port, split_host_port};
use crate::escape::printable;
use crate::lossless;

/// The ports of an `allow-host` that names none.
pub(crate) const DEFAULT_PORTS: [u16; 2] = [80, 443];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum HostPattern {
    /// `*`: every name except `localhost`.
    AnyName,
    /// `*.NAME`: subdomains at any depth, and not `NAME` itself.
    Subdomains(HostName),
    Name(HostName),
    /// `localhost` and its subdomains, `127.0.0.1` and `::1`.
    Localhost,
    /// An address is a range with a full-length prefix.
    Range(#[serde(with = "lossless::nested")] IpNet),
}

impl lossless::nested::Lossless for IpNet {
    type Encoded = (IpAddr, u8);

    fn encode(&self) -> (IpAddr, u8) {
        (self.addr(), self.prefix_len())
    }

    fn decode((address, prefix_length): (IpAddr, u8)) -> IpNet {
        IpNet::new(address, prefix_length).unwrap_or(address.into())
    }
}

impl HostPattern {
    fn parse(text: &str) -> Result<HostPattern, String> {
        if text == "*" {
            return Ok(HostPattern::AnyName);
        }
        if text.contains('/') {
            return parse_range(text).map(HostPattern::Range);
        }
        let domain = text.strip_prefix("*.");
        if domain.unwrap_or(text).contains('*') {
            return Err("`*` must be the whole host or its first label, as in *.example.com".into());
        }
        match (Host::parse(domain.unwrap_or(text))?, domain.is_some()) {
            (Host::Name(name), false) if name.as_str() == "localhost" => Ok(HostPattern::Localhost),
            (Host::Name(name), _) if name.is_localhost() => {
                Err("write `localhost`, which includes its subdomains".into())
            }
            (Host::Name(name), false) => Ok(HostPattern::Name(name)),
            (Host::Name(name), true) => Ok(HostPattern::Subdomains(name)),
            (Host::Address(address), false) => Ok(HostPattern::Range(address.into())),
            (Host::Address(_), true) => Err("write a range of addresses as 192.0.2.0/24".into()),
        }
    }

    /// Every pattern that matches `host`, most specific first. A set is searched for each of these,
    /// so a check does not slow down with the number of rules.
    fn list_matching(host: &Host) -> Vec<HostPattern> {
        match host {
            Host::Name(name) if name.is_localhost() => vec![HostPattern::Localhost],
            Host::Name(name) => std::iter::once(HostPattern::Name(name.clone()))
                .chain(name.parent_domains().map(HostPattern::Subdomains))
                .chain([HostPattern::AnyName])
                .collect(),
            Host::Address(address) => {
                let localhost = LOCALHOST_ADDRESSES.contains(address);
                let ranges = std::iter::successors(Some(IpNet::from(*address)), IpNet::supernet);
                let localhost = localhost.then_some(HostPattern::Localhost);
                localhost.into_iter().chain(ranges.map(HostPattern::Range)).collect()
            }
        }
    }
}

fn parse_range(text: &str) -> Result<IpNet, String> {
    // `IpNet`'s own parser reads `010` as decimal, where other tools read it as octal.
    let range = text.split_once('/').and_then(|(address, prefix_length)| {
        IpNet::new(address.parse().ok()?, prefix_length.parse().ok()?).ok()
    });
    let range = range.ok_or("expected a host with no path, or a range such as 192.0.2.0/24")?;
    if range != range.trunc() {
        let network = range.trunc();
        return Err(format!("the address has bits set after the prefix; the range is {network}"));
    }
    Ok(match (range, range.addr().to_canonical()) {
        (IpNet::V6(_), IpAddr::V4(mapped)) => {
            Ipv4Net::new_assert(mapped, range.prefix_len() - 96).into()
        }
        _ => range,
    })
}

/// With no port, an `allow-host` applies to [`DEFAULT_PORTS`] and a `deny-host` to every port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct HostRule {
    pub pattern: HostPattern,
    pub port: Option<u16>,
}

impl HostRule {
    pub(crate) fn parse(text: &str) -> Result<HostRule, String> {
        if let Some((scheme, rest)) = text.split_once("://") {
            let example = convert_url(scheme, rest);
            let example = example.map_or("example.com:443".into(), |rule| rule.to_string());
            return Err(format!("expected a host, not a URL; write {}", printable(&example)));
        }
        if let Some(message) = find_common_mistake(text) {
            return Err(message.into());
        }
        let (host, port) = split_host_port(text)?;
        Ok(HostRule { pattern: HostPattern::parse(host)?, port })
    }

    /// The ports that this rule allows as an `allow-host`.
    pub(crate) fn allowed_ports(&self) -> &[u16] {
        if self.port.is_some() { self.port.as_slice() } else { &DEFAULT_PORTS }
    }
}

/// Returns the error message if `text` has a form that other tools accept for a host.
fn find_common_mistake(text: &str) -> Option<&'static str> {
    let is_port = parse_port(text.strip_prefix(':').unwrap_or(text)).is_ok();
    [
        (text.contains('@'), "expected a host with no user; for ssh, write example.com:22"),
        (text.trim().contains([',', ' ']), "expected one host; give each host its own value"),
        (text.starts_with('.'), "write subdomains as *.example.com"),
        (is_port, "expected a host before the port, as in localhost:5432"),
    ]
    .into_iter()
    .find_map(|(applies, message)| applies.then_some(message))
}

/// Returns the rule that corresponds to the URL `scheme://rest`.
fn convert_url(scheme: &str, rest: &str) -> Option<HostRule> {
    let authority = rest.split(['/', '?', '#']).next()?.rsplit('@').next()?;
    let (host, port) = split_host_port(authority).ok()?;
    let default_port = match scheme {
        "ssh" | "git+ssh" => Some(22),
        "git" => Some(9418),
        "mysql" => Some(3306),
        "postgres" | "postgresql" => Some(5432),
        "redis" => Some(6379),
        _ => None,
    };
    Some(HostRule { pattern: HostPattern::parse(host).ok()?, port: port.or(default_port) })
}

/// The canonical form, which parses to the same rule.
impl fmt::Display for HostRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = match &self.pattern {
            HostPattern::AnyName => "*".into(),
            HostPattern::Subdomains(domain) => format!("*.{domain}"),
            HostPattern::Name(name) => name.to_string(),
            HostPattern::Localhost => "localhost".into(),
            HostPattern::Range(range) if range.prefix_len() == range.max_prefix_len() => {
                range.addr().to_string()
            }
            HostPattern::Range(range) => range.to_string(),
        };
        match self.port {
            Some(port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Some(port) => write!(f, "{host}:{port}"),
            None => f.write_str(&host),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RuleSet(pub(super) BTreeSet<HostRule>);

impl RuleSet {
    /// The rules whose pattern matches `host`, most specific first.
    pub(crate) fn find_matching(&self, host: &Host) -> impl Iterator<Item = &HostRule> {
        let patterns =
            if self.0.is_empty() { Vec::new() } else { HostPattern::list_matching(host) };
        patterns.into_iter().flat_map(|pattern| self.find_by_pattern(pattern))
    }

    pub(super) fn find_by_pattern(&self, pattern: HostPattern) -> impl Iterator<Item = &HostRule> {
        let first = HostRule { pattern: pattern.clone(), port: None };
        self.0.range(first..=HostRule { pattern, port: Some(u16::MAX) })
    }
}

impl FromIterator<HostRule> for RuleSet {
    fn from_iter<I: IntoIterator<Item = HostRule>>(rules: I) -> RuleSet {
        RuleSet(rules.into_iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_has_a_canonical_text_that_parses_to_the_same_rule() {
        for (text, expected) in [
            ("Example.TEST.", "example.test"),
            ("*.Bücher.test:8443", "*.xn--bcher-kva.test:8443"),
            ("*", "*"),
            ("*:22", "*:22"),
            ("LOCALHOST:5432", "localhost:5432"),
            ("192.0.2.7/32:443", "192.0.2.7:443"),
            ("192.0.2.0/24:443", "192.0.2.0/24:443"),
            ("[2001:DB8:0::1]:443", "[2001:db8::1]:443"),
            ("[2001:db8::/32]:443", "[2001:db8::/32]:443"),
            ("2001:db8::/32", "2001:db8::/32"),
            ("[::ffff:192.0.2.0/120]:1", "192.0.2.0/24:1"),
            ("0.0.0.0/0", "0.0.0.0/0"),
        ] {
            let rule = HostRule::parse(text).unwrap();
            assert_eq!(rule.to_string(), expected);
            assert_eq!(HostRule::parse(expected), Ok(rule));
        }
    }

    #[test]
    fn each_error_shows_the_correct_form() {
        for (text, expected) in [
            ("https://api.example.test/v1?key=1", "write api.example.test"),
            ("postgres://user:password@localhost/db", "write localhost:5432"),
            ("http://[::1]:3000/", "write [::1]:3000"),
            ("example.test/path", "no path"),
            ("api.*.test", "*.example.com"),
            ("*example.test", "*.example.com"),
            ("192.0.2.7/24", "192.0.2.0/24"),
            ("010.0.0.0/8", "192.0.2.0/24"),
            ("example.test:80-90", "1 to 65535"),
            ("app.localhost:3000", "`localhost`"),
            ("127.1", "four decimal numbers"),
            ("", "host name"),
            ("git@example.test:team/project.git", "example.com:22"),
            ("a.test,b.test", "one host"),
            (".example.test", "*.example.com"),
            ("5432", "localhost:5432"),
            (":5432", "localhost:5432"),
        ] {
            let error = HostRule::parse(text).unwrap_err();
            assert!(error.contains(expected), "{text:?}: {error}");
        }
    }
}
