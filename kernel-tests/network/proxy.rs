//! The engine's `HTTPS_PROXY` and `NO_PROXY`.

use std::io::{self, BufRead, BufReader, Write};

use super::fixture::{assert_refused, collect_lines, run_in_test_network};
use super::mocks::MockServer;
use crate::support::CommandOutput;

/// The proxy sends the tunnel's first bytes together with its response, and then echoes.
fn start_proxy() -> MockServer {
    MockServer::start("127.0.0.1:3128", |mut stream| {
        let mut reader = BufReader::new(stream.try_clone()?);
        let head: Vec<_> = (&mut reader)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        if !head.contains(&"Proxy-Authorization: Basic dXNlcjpkdW1teQ==".into()) {
            return stream.write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n");
        }
        stream.write_all(format!("HTTP/1.1 200 OK\r\n\r\n{}; ", head[0]).as_bytes())?;
        io::copy(&mut reader, &mut stream).map(drop)
    })
}

#[test]
fn an_allowed_connection_goes_through_the_proxy_unless_it_is_excluded() {
    run_in_test_network(|network| {
        start_proxy();
        MockServer::respond_with("11.0.0.1:443", "direct");
        let operations =
            ["request remote.test:443 data", "request api.test:443", "request other.test:443"];
        network.run_on_each_mechanism(|jail| {
            let mut command =
                jail.build_probe("--allow-host remote.test --allow-host api.test", &operations);
            command
                .env("HTTPS_PROXY", "http://user:dummy@localhost:3128")
                .env("NO_PROXY", "api.test");
            assert_eq!(
                collect_lines(&mut command),
                ["CONNECT remote.test:443 HTTP/1.1; data", "direct", "unresolved"]
            );
            assert_eq!(
                jail.read_events("net.connect"),
                ["remote.test 443 null localhost:3128", "api.test 443 11.0.0.1"]
            );
            assert!(!jail.scratch.read("journal").contains("dummy"));
        });
        assert!(!network.resolver.has_seen("remote.test"));
    });
}

#[test]
fn a_proxy_that_fails_is_never_bypassed() {
    run_in_test_network(|network| {
        let proxy = start_proxy();
        let server = MockServer::respond_with("11.0.0.1:443", "direct");
        network.run_on_each_arm(|jail| {
            let build_probe =
                || jail.build_probe("--allow-host api.test", &["request api.test:443"]);
            assert_refused(&collect_lines(build_probe().env("https_proxy", "127.0.0.1:3128")));
            assert_eq!(jail.read_events("net.connect"), [""; 0]);
            let message = CommandOutput::capture(
                build_probe().env("HTTPS_PROXY", "socks5://user:dummy@127.0.0.1:3128"),
            )
            .expect_refusal();
            assert!(message.contains("HTTPS_PROXY") && !message.contains("dummy"), "{message}");
        });
        assert!(proxy.connection_count() > 0 && server.connection_count() == 0);
    });
}
