//! The hosts of a learned policy.

use super::fixture::run_in_test_network;
use super::mocks::MockServer;
use crate::support::{CommandOutput, assert_contains};

#[test]
fn only_the_hosts_that_were_used_are_learned() {
    run_in_test_network(|network| {
        for address in ["11.0.0.1:443", "11.0.0.2:22", "127.0.0.1:5432"] {
            MockServer::respond_with(address, "mock");
        }
        let operations =
            ["request api.test:443", "request other.test:22", "request 127.0.0.1:5432"];
        let path = network.scratch.path("learned.toml");
        network.run_on_each_arm(|jail| {
            if !jail.has_broker() {
                return;
            }
            let count_responses = |flags: &str| {
                let flags = flags.replace("FILE", path.to_str().unwrap());
                let output = CommandOutput::capture(&mut jail.build_probe(&flags, &operations));
                output.expect_success().matches("mock").count()
            };
            let read_learned =
                || network.scratch.read("learned.toml").parse::<toml::Table>().unwrap();
            let flags = "--allow-host * --allow-host *:22 --allow-host localhost:5432 \
                         --allow-host localhost:5433 --deny-host ads.test --learn FILE";
            assert_eq!(count_responses(flags), 3);
            let expected = vec!["api.test:443", "localhost:5432", "other.test:22"];
            assert_eq!(read_learned()["allow-host"], expected.into());
            assert_eq!(read_learned()["deny-host"], vec!["ads.test"].into());
            assert_eq!(count_responses("--policy FILE"), 3);

            assert_eq!(count_responses("--net on --learn FILE"), 3);
            assert_eq!(read_learned()["net"], "on".into());
        });
    });
}

#[test]
fn a_datagram_is_explained_and_keeps_the_network_on() {
    run_in_test_network(|network| {
        let path = network.scratch.path("learned.toml");
        network.run_on_each_arm(|jail| {
            let run = |flags: &str| {
                CommandOutput::capture(&mut jail.build_probe(flags, &["udp-unbound 11.0.0.1:123"]))
            };
            if jail.has_broker() {
                assert_contains(run("--explain").stderr, "to grant: --net on");
                let stderr = run("--explain --allow-host api.test").stderr;
                assert!(
                    stderr.contains("11.0.0.1:123") && !stderr.contains("to grant"),
                    "{stderr}"
                );
                let output = run(&format!("--explain --net on --learn {}", path.display()));
                assert_contains(output.stderr, "no access was denied");
                assert_contains(network.scratch.read("learned.toml"), r#"net = "on""#);
            }
        });
    });
}
