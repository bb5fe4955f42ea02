//! The upstream HTTP proxy that the engine's `HTTPS_PROXY` and `NO_PROXY` select.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;

use crate::policy::network::{Host, HostPattern, HostRule, RuleSet, split_host_port};

const MAX_RESPONSE_BYTES: usize = 16 << 10;
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);

/// An HTTP proxy. It does not implement `Debug`, because it contains credentials.
pub(super) struct UpstreamProxy {
    pub host: Host,
    pub port: u16,
    /// A complete `Proxy-Authorization` line, or empty.
    authorization: String,
    /// The destinations that are connected to directly.
    exclusions: RuleSet,
}

impl UpstreamProxy {
    /// Reads the variables as curl does: the lowercase name takes precedence.
    pub(super) fn from_environment() -> Result<Option<UpstreamProxy>, &'static str> {
        let read_variable = |names: [&str; 2]| {
            let value =
                names.into_iter().filter_map(std::env::var_os).find(|value| !value.is_empty());
            value.unwrap_or_default().to_string_lossy().into_owned()
        };
        let url = read_variable(["https_proxy", "HTTPS_PROXY"]);
        UpstreamProxy::parse(&url, &read_variable(["no_proxy", "NO_PROXY"]))
    }

    /// An error never repeats `url`, which may contain a password.
    pub(super) fn parse(url: &str, no_proxy: &str) -> Result<Option<UpstreamProxy>, &'static str> {
        let entries = no_proxy.split([',', ' ', '\t']);
        if url.is_empty() || entries.clone().any(|entry| entry == "*") {
            return Ok(None);
        }
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
        if !scheme.eq_ignore_ascii_case("http") {
            return Err("only an http:// proxy is supported");
        }
        let (credentials, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (host, port) = split_host_port(rest.split('/').next().unwrap_or(rest))?;
        let mut credentials: Vec<u8> = percent_decode_str(credentials).collect();
        let mut authorization = String::new();
        if !credentials.is_empty() {
            credentials.extend((!credentials.contains(&b':')).then_some(b':'));
            authorization =
                format!("Proxy-Authorization: Basic {}\r\n", BASE64_STANDARD.encode(credentials));
        }
        let exclusions = entries.flat_map(parse_exclusion).collect();
        Ok(Some(UpstreamProxy {
            host: Host::parse(host)?,
            port: port.unwrap_or(80),
            authorization,
            exclusions,
        }))
    }

    /// Whether connections to `host` go through the proxy. Those to the loopback never do.
    pub(super) fn applies_to(&self, host: &Host, port: u16) -> bool {
        let is_loopback = match host {
            Host::Name(name) => name.is_localhost(),
            Host::Address(address) => address.is_loopback(),
        };
        let mut exclusions = self.exclusions.find_matching(host);
        !is_loopback && !exclusions.any(|rule| rule.port.is_none_or(|excluded| excluded == port))
    }

    /// Sends `CONNECT` on `stream`, a connection to the proxy, and reads the response head.
    pub(super) fn open_tunnel(
        &self,
        mut stream: &TcpStream,
        host: &Host,
        port: u16,
    ) -> io::Result<()> {
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(RESPONSE_TIMEOUT))?;
        let (target, authorization) = (host.format_with_port(port), &self.authorization);
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{authorization}\r\n");
        stream.write_all(request.as_bytes())?;

        // One byte at a time: what follows the head belongs to a server that sends first.
        let (mut head, mut byte) = (Vec::new(), [0]);
        while !head.ends_with(b"\n\r\n")
            && !head.ends_with(b"\n\n")
            && head.len() < MAX_RESPONSE_BYTES
        {
            stream.read_exact(&mut byte)?;
            head.extend(byte);
        }
        let mut headers = [httparse::EMPTY_HEADER; 128];
        let mut response = httparse::Response::new(&mut headers);
        match (response.parse(&head), response.code) {
            (Ok(httparse::Status::Complete(_)), Some(200..300)) => stream.set_nonblocking(true),
            (Ok(httparse::Status::Complete(_)), Some(status)) => {
                Err(io::Error::other(format!("the proxy answered CONNECT with status {status}")))
            }
            _ => Err(io::Error::other("the proxy's response to CONNECT is malformed")),
        }
    }
}

/// A name in `NO_PROXY` includes its subdomains, with or without a leading dot. Other programs
/// ignore an entry that they cannot parse, and so does this.
fn parse_exclusion(entry: &str) -> Vec<HostRule> {
    let entry = entry.trim_start_matches("*.").trim_start_matches('.');
    let Ok(rule) = HostRule::parse(entry) else { return Vec::new() };
    match &rule.pattern {
        HostPattern::Name(name) => {
            vec![HostRule { pattern: HostPattern::Subdomains(name.clone()), port: rule.port }, rule]
        }
        _ => vec![rule],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_decoded_and_cannot_add_a_header() {
        let proxy = UpstreamProxy::parse("http://a%40b:%0d%0a@[::1]:3128/", "").unwrap().unwrap();
        assert_eq!(proxy.host.format_with_port(proxy.port), "[::1]:3128");
        assert_eq!(proxy.authorization, "Proxy-Authorization: Basic YUBiOg0K\r\n");
    }

    #[test]
    fn an_unsupported_proxy_is_an_error_and_not_a_direct_connection() {
        for url in ["socks5://proxy.test:1080", "https://proxy.test", "http://", "proxy.test:port"]
        {
            assert!(UpstreamProxy::parse(url, "").is_err(), "{url}");
        }
        assert!(UpstreamProxy::parse("socks5://proxy.test", "a.test, *").unwrap().is_none());
    }

    #[test]
    fn no_proxy_excludes_domains_ports_and_ranges() {
        let no_proxy = "a.test, .b.test,c.test:22,10.0.0.0/8,::2,<local>";
        let proxy = UpstreamProxy::parse("proxy.test:3128", no_proxy).unwrap().unwrap();
        let is_proxied = |host, port| proxy.applies_to(&Host::parse(host).unwrap(), port);
        for host in
            ["a.test", "x.a.test", "b.test", "x.b.test", "10.1.1.1", "::2", "localhost", "::1"]
        {
            assert!(!is_proxied(host, 443), "{host}");
        }
        assert!(!is_proxied("c.test", 22));
        assert!(["c.test", "xa.test", "192.0.2.1"].into_iter().all(|host| is_proxied(host, 443)));
    }
}
