//! Entry points for the fuzzers, to the parsers of the network rules.

use super::dns::{Answer, Query};
use super::preface::{Inspector, MALFORMED_CLIENT_HELLO};
use super::proxy::UpstreamProxy;
use super::system::ResolverConfig;
use crate::policy::network::{Host, HostRule, NetworkRules, RefusalReason};

/// A stream's verdict does not depend on how it is segmented, and a response to a query fits in 512
/// bytes.
pub fn traffic(bytes: &[u8]) {
    let check_host = |host: &Host| match host.to_string().starts_with('a') {
        true => Ok(()),
        false => Err(RefusalReason::NotAllowed { layer: 0 }),
    };
    let [whole, segmented] = [usize::MAX, 1].map(|chunk_size| {
        let mut inspector = Inspector::default();
        bytes.chunks(chunk_size).try_for_each(|chunk| inspector.inspect(chunk, &check_host))?;
        inspector.inspect_end()
    });
    // Whether rustls examines a record after the ClientHello depends on when that arrives.
    assert!(
        whole == segmented || whole == Err(MALFORMED_CLIENT_HELLO),
        "{whole:?} and {segmented:?}"
    );

    if let Some(query) = Query::parse(bytes) {
        query.host_name();
        let response = query.build_response(Answer::Address([198, 18, 0, 2].into()));
        assert!(response.is_none_or(|response| response.len() <= 512));
    }
}

/// A rule's canonical text parses to the same rule, and no text puts a separator in a `CONNECT` line.
pub fn network_settings(text: &str) {
    if let Ok(rule) = HostRule::parse(text) {
        assert_eq!(HostRule::parse(&rule.to_string()), Ok(rule));
    }
    if let Ok(host) = Host::parse(text) {
        assert!(host.format_with_port(1).bytes().all(|byte| byte.is_ascii_graphic()));
    }
    let (url, no_proxy) = text.split_once('\n').unwrap_or((text, ""));
    let _ = UpstreamProxy::parse(url, no_proxy);
    ResolverConfig::parse(text, text, &NetworkRules::default());
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    #[rustfmt::skip]
    const TRAFFIC_TOKENS: &[&[u8]] = &[
        b"GET / HTTP/1.1\r\n", b"POST http://a/ HTTP/1.1\r\n", b"CONNECT b:1 HTTP/1.1\r\n", b"\r\n",
        b"\r\n", b"\n", b" ", b"Host: a\r\n", b"Host: b\r\n", b"Content-Length: 2\r\n", b"Upgrade: a\r\n",
        b"Transfer-Encoding: chunked\r\n", b"2", b"0", b"\x16\x03\x01\0\x04\x01\0\0", b"\0", b"\xc0\x0c",
        b"\0\0\x01\0\0\x01\0\0\0\0\0\0", b"\x01a", b"\0\0\x01\0\x01",
    ];
    #[rustfmt::skip]
    const SETTING_TOKENS: &[&str] = &[
        "*", ".", ":", "/", "[", "]", "@", "%", "\n", " ", "a", "\u{fc}", "xn--", "0", "1", "96", "0x", "::",
        "::ffff:", "0.0.0.0", "192.0.2.0", "localhost", "http://", "search ", "nameserver ",
    ];

    proptest! {
        #![proptest_config(Config {
            cases: 5000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn generated_traffic_satisfies_the_properties(tokens in prop::collection::vec(prop::sample::select(TRAFFIC_TOKENS), 0..12)) {
            super::traffic(&tokens.concat());
        }

        #[test]
        fn generated_settings_satisfy_the_properties(tokens in prop::collection::vec(prop::sample::select(SETTING_TOKENS), 0..6)) {
            super::network_settings(&tokens.concat());
        }
    }
}
