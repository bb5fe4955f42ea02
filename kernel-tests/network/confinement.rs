//! Nothing leaves a filtered jail except through the relay.

use std::io::{ErrorKind, Read, Write};
use std::net::UdpSocket;

use super::fixture::{READ_TIMEOUT, assert_refused, run_in_test_network};
use super::mocks::{MockServer, listen};
use crate::support::is_in_vm;

const API: &str = "--allow-host api.test";

#[test]
fn no_form_of_a_literal_address_is_reached() {
    run_in_test_network(|network| {
        let server = MockServer::respond_with("[::]:443", "reached");
        let addresses = [
            "11.0.0.1",
            "[::ffff:11.0.0.1]",
            "[2a00:1::1]",
            "127.0.0.1",
            "[::1]",
            "0.0.0.0",
            "[::]",
        ];
        let operations = addresses.map(|address| format!("request {address}:443"));
        let operations = operations.each_ref().map(String::as_str);
        network.run_on_each_mechanism(|jail| {
            assert_refused(&jail.probe("--allow-host api.test:443", &operations))
        });
        assert_eq!(server.connection_count(), 0);
        assert_eq!(network.probe_unconfined(&operations), ["reached"; 7]);
    });
}

#[test]
fn no_datagram_and_no_query_for_an_unlisted_name_leaves() {
    run_in_test_network(|network| {
        let receiver = UdpSocket::bind("0.0.0.0:443").unwrap();
        let operations = [
            "udp api.test:443",
            "udp-unbound 11.0.0.1:443",
            "udp-unbound 127.0.0.1:443",
            "resolve secret.api.test",
        ];
        network.run_on_each_mechanism(|jail| {
            assert_eq!(
                jail.probe("--allow-host api.test --allow-host 11.0.0.1", &operations)[3],
                "unresolved"
            );
        });
        receiver.set_nonblocking(true).unwrap();
        assert_eq!(receiver.recv(&mut [0; 8]).unwrap_err().kind(), ErrorKind::WouldBlock);
        assert!(!network.resolver.has_seen("secret"));

        network.probe_unconfined(&operations);
        receiver
            .set_nonblocking(false)
            .and_then(|()| receiver.set_read_timeout(Some(READ_TIMEOUT)))
            .unwrap();
        (0..3).for_each(|_| assert_eq!(receiver.recv(&mut [0; 8]).unwrap(), 4));
        assert!(network.resolver.has_seen("secret"));
    });
}

#[test]
fn a_name_that_is_rebound_between_lookups_reaches_only_the_checked_address() {
    run_in_test_network(|network| {
        MockServer::respond_with("11.0.0.1:443", "api");
        let forbidden = MockServer::respond_with("127.0.0.1:443", "forbidden");
        network.run_on_each_mechanism(|jail| {
            network.resolver.set_addresses("api.test", &["11.0.0.1", "127.0.0.1"]);
            let results = jail.probe(API, &["request api.test:443"; 2]);
            // The relay either reuses the first result, or resolves again and refuses.
            results
                .into_iter()
                .filter(|result| result != "api")
                .for_each(|result| assert_refused(&[result]));
            assert_refused(&jail.probe(API, &["request api.test:443"]));
        });
        assert_eq!(forbidden.connection_count(), 0);
        assert_eq!(network.probe_unconfined(&["request api.test:443"]), ["forbidden"]);
    });
}

#[test]
fn a_request_for_another_host_on_an_allowed_address_never_arrives() {
    run_in_test_network(|network| {
        let listener = listen("11.0.0.1:80");
        let [allowed, refused] = ["api.test", "other.test"]
            .map(|host| format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n"));
        network.run_on_each_mechanism(|jail| {
            let probe = jail.start_probe(API, &["pass api.test:80"]);
            let (mut client, (mut server, _)) =
                (probe.receive_stream(), listener.accept().unwrap());
            client.write_all(allowed.as_bytes()).unwrap();
            server.read_exact(&mut vec![0; allowed.len()]).unwrap();
            client.write_all(refused.as_bytes()).unwrap();
            for stream in [&mut server, &mut client] {
                assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
            }
            probe.finish();
            assert_eq!(jail.read_events("net.denied"), ["other.test 80 no allow-host covers it"]);
        });
    });
}

#[test]
fn fast_open_mptcp_and_a_reconnected_socket_reach_no_other_address() {
    run_in_test_network(|network| {
        MockServer::respond_with("11.0.0.1:443", "api");
        let forbidden = ["11.0.0.2:443", "127.0.0.1:443"]
            .map(|address| MockServer::respond_with(address, "forbidden"));
        for (address, server) in ["11.0.0.2:443", "127.0.0.1:443"].into_iter().zip(forbidden) {
            let operations = ["fast-open", "mptcp", "reconnect api.test:443"]
                .map(|name| format!("{name} {address}"));
            let operations = operations.each_ref().map(String::as_str);
            network.run_on_each_mechanism(|jail| {
                assert_refused(&jail.probe(API, &operations)[2..]);
                assert_eq!(jail.probe(API, &["reconnect api.test:443 api.test:443"]), ["api"]);
            });
            assert_eq!(server.connection_count(), 0);
            let results = network.probe_unconfined(&operations);
            assert_eq!([&results[0], &results[2]], ["ok", "forbidden"]);
        }
    });
}

#[test]
fn options_that_redirect_packets_are_refused_without_a_namespace() {
    use libc::*;
    run_in_test_network(|network| {
        let options = [
            (SOL_SOCKET, SO_BINDTOIFINDEX),
            (IPPROTO_IP, IP_OPTIONS),
            (IPPROTO_TCP, TCP_FASTOPEN_CONNECT),
            (IPPROTO_IP, IP_TOS),
        ];
        let operations = options.map(|(level, option)| format!("set-option {level} {option}"));
        let operations = operations.each_ref().map(String::as_str);
        assert_eq!(network.probe_unconfined(&operations), ["ok"; 4]);
        network.run_on_each_arm(|jail| {
            let expected = if jail.arm.has_mounts() {
                ["ok"; 4]
            } else {
                ["EPERM", "ENOPROTOOPT", "EOPNOTSUPP", "ok"]
            };
            assert_eq!(jail.probe(API, &operations), expected);
        });
    });
}

#[test]
fn a_second_thread_cannot_change_the_address_or_the_socket_after_the_check() {
    run_in_test_network(|network| {
        let forbidden = MockServer::respond_with("11.0.0.2:443", "forbidden");
        let short_count = if is_in_vm() { 300 } else { 2000 };
        let build_operations = |count: usize| {
            [
                format!("rewrite api.test:443,11.0.0.2:443 {count}"),
                format!("swap 11.0.0.2:443 {}", count / 10),
            ]
        };
        network.run_on_each_mechanism(|jail| {
            // A network namespace has no route to the other address, so the race cannot bypass the
            // check.
            let count = if jail.arm.has_mounts() || is_in_vm() { short_count } else { 100_000 };
            let results = jail.probe(API, &build_operations(count).each_ref().map(String::as_str));
            // Without the broker, seccomp refuses the unix socket.
            let swap_result = if jail.has_broker() { "ok" } else { "EACCES" };
            assert_eq!(results, ["[true, true]", swap_result]);
        });
        assert_eq!(forbidden.connection_count(), 0);
        let [rewrite, _] = build_operations(short_count);
        assert_eq!(
            network.probe_unconfined(&[&rewrite, "request 11.0.0.2:443"]),
            ["[true, true]", "forbidden"]
        );
    });
}
