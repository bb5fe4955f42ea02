//! Servers in a filtered jail, and published ports.

use std::net::TcpListener;

use super::fixture::{assert_refused, run_in_test_network};
use super::mocks::MockServer;
use crate::support::CommandOutput;

#[test]
fn a_server_in_the_jail_serves_the_jail_and_not_the_host() {
    run_in_test_network(|network| {
        let operations = [
            ["serve 0.0.0.0:3000", "request localhost:3000", "serve 0.0.0.0:3000"],
            ["serve [::]:3001", "request [::1]:3001", "request 127.0.0.1:3001"],
            ["serve [::1]:3002", "request localhost:3002", "serve 127.0.0.1:3002"],
        ];
        network.run_on_each_mechanism(|jail| {
            let mut probe = jail.start_probe("--allow-host api.test", operations.as_flattened());
            let results = operations.map(|group| group.map(|_| probe.read_line()));
            assert_eq!(
                results,
                [["ok", "jail", "EADDRINUSE"], ["ok", "jail", "jail"], ["ok", "jail", "ok"]]
            );
            assert_refused(&network.probe_unconfined(&[
                "request localhost:3000",
                "request 11.0.1.1:3000",
                "request [::1]:3001",
            ]));
            probe.finish();
            if !jail.arm.has_mounts() {
                assert_eq!(jail.probe("--allow-host api.test", &["serve-unbound"]), ["true"]);
            }
        });
    });
}

#[test]
fn a_server_in_the_jail_can_use_the_port_of_an_allowed_host() {
    run_in_test_network(|network| {
        MockServer::respond_with("11.0.0.1:8080", "api");
        let operations = [
            "request api.test:8080",
            "serve 0.0.0.0:8080",
            "request localhost:8080",
            "request api.test:8080",
        ];
        network.run_on_each_arm(|jail| {
            let results = jail.probe("--allow-host api.test:8080", &operations);
            let expected = if jail.has_broker() {
                ["api", "ok", "jail", "api"]
            } else {
                ["api", "EADDRINUSE", &results[2], "api"]
            };
            assert_eq!(results, expected);
        });
    });
}

#[test]
fn a_published_port_reaches_the_jail_from_the_loopback_until_the_run_ends() {
    run_in_test_network(|network| {
        network.run_on_each_mechanism(|jail| {
            let flags = "--publish 5173 --publish 8080:3000 --publish 9000";
            let mut probe = jail.start_probe(flags, &["serve [::1]:5173", "serve 0.0.0.0:3000"]);
            assert_eq!([probe.read_line(), probe.read_line()], ["ok"; 2]);
            assert_eq!(
                network.probe_unconfined(&["request 127.0.0.1:5173", "request [::1]:8080"]),
                ["jail"; 2]
            );
            assert_refused(
                &network.probe_unconfined(&["request 11.0.1.1:5173", "request 127.0.0.1:9000"]),
            );
            probe.finish();
            assert_eq!(jail.read_events("net.accept"), ["127.0.0.1 5173 5173", "::1 8080 3000"]);
            assert_eq!(jail.read_events("net.close").len(), 2);
            TcpListener::bind("127.0.0.1:5173").unwrap();
        });
    });
}

#[test]
fn a_published_port_that_is_in_use_is_an_error_before_the_command_starts() {
    run_in_test_network(|network| {
        for address in ["127.0.0.1:5173", "[::1]:5173"] {
            let _listener = TcpListener::bind(address).unwrap();
            network.run_on_each_arm(|jail| {
                let message = CommandOutput::capture(
                    jail.build_command("--publish 5173").args(["echo", "started"]),
                )
                .expect_refusal();
                assert!(message.contains(address) && message.contains("in use"), "{message}");
            });
        }
    });
}

#[test]
fn a_published_port_never_reaches_a_server_of_the_host() {
    run_in_test_network(|network| {
        let servers =
            ["0.0.0.0:3000", "[::]:3001"].map(|address| MockServer::respond_with(address, "host"));
        network.run_on_each_arm(|jail| {
            let flags = "--publish 8080:3000 --publish 8081:3001";
            let mut probe = jail.start_probe(flags, &["serve 0.0.0.0:3002"]);
            assert_eq!(probe.read_line(), "ok");
            assert_refused(
                &network.probe_unconfined(&["request 127.0.0.1:8080", "request 127.0.0.1:8081"]),
            );
            probe.finish();
            assert_eq!(jail.read_events("net.accept"), [""; 0]);
        });
        assert_eq!(servers.map(|server| server.connection_count()), [0; 2]);
        assert_eq!(network.probe_unconfined(&["request 127.0.0.1:3000"]), ["host"]);
    });
}

#[test]
fn a_socket_of_the_host_namespace_cannot_get_an_upper_layer_protocol() {
    run_in_test_network(|network| {
        let operation = format!("set-option {} {}", libc::IPPROTO_TCP, libc::TCP_ULP);
        // The kernel has no protocol with the name that the probe passes.
        assert_eq!(network.probe_unconfined(&[&operation]), ["ENOENT"]);
        network.run_on_each_arm(|jail| {
            let expected = if jail.arm.has_mounts() { "ENOENT" } else { "EPERM" };
            assert_eq!(jail.probe("--allow-host api.test", &[&operation]), [expected]);
        });
    });
}
