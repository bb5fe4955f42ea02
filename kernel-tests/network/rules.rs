//! What each form of rule reaches, and what the journal records of it.

use std::path::Path;

use super::fixture::{assert_refused, run_in_test_network};
use super::mocks::MockServer;
use crate::support::report_skip;

#[test]
fn an_allowed_name_is_reached_and_journaled_with_the_checked_address() {
    run_in_test_network(|network| {
        MockServer::respond_with("11.0.0.1:443", "api");
        network.run_on_each_mechanism(|jail| {
            let results = jail
                .probe("--allow-host API.test.", &["request api.test:443", "resolve other.test"]);
            assert_eq!(results, ["api", "unresolved"]);
            assert_eq!(jail.read_events("net.connect"), ["api.test 443 11.0.0.1"]);
            assert_eq!(jail.read_events("net.close"), ["api.test 443 5 3"]);
            assert_eq!(jail.read_events("net.denied")[0], "other.test no allow-host covers it");
        });
    });
}

#[test]
fn wildcards_ports_and_denies_select_names() {
    run_in_test_network(|network| {
        let servers =
            ["11.0.0.1:22", "11.0.0.1:443"].map(|address| MockServer::respond_with(address, "api"));
        for name in ["a.b.api.test", "ads.api.test", "xn--bcher-kva.test"] {
            network.resolver.set_addresses(name, &["11.0.0.1"]);
        }
        let flags =
            "--allow-host *.api.test:22 --allow-host bücher.test:22 --deny-host ads.api.test";
        network.run_on_each_mechanism(|jail| {
            assert_eq!(
                jail.probe(flags, &["request a.b.api.test:22", "request xn--bcher-kva.test:22"]),
                ["api"; 2]
            );
            assert_eq!(jail.probe(flags, &["resolve absent.api.test"]), ["unresolved"]);
            assert_refused(&jail.probe(
                flags,
                &["request ads.api.test:22", "request api.test:22", "request a.b.api.test:443"],
            ));
            assert_eq!(jail.read_events("net.denied")[0], "ads.api.test deny-host ads.api.test");
        });
        assert_eq!(servers[1].connection_count(), 0);
    });
}

#[test]
fn literal_addresses_ranges_and_static_hosts_are_reached() {
    run_in_test_network(|network| {
        for address in ["11.0.0.3:443", "11.0.0.9:443", "11.0.0.17:443", "[2a00:1::1]:443"] {
            MockServer::respond_with(address, "mock");
        }
        let flags = "--allow-host 11.0.0.8/29:443 --allow-host [2a00:1::1]:443";
        let allowed =
            ["request 11.0.0.9:443", "request [::ffff:11.0.0.9]:443", "request [2a00:1::1]:443"];
        network.run_on_each_mechanism(|jail| {
            assert_eq!(jail.probe(flags, &allowed), ["mock"; 3]);
            assert_refused(
                &jail.probe(flags, &["request 11.0.0.17:443", "request static.test:443"]),
            );
            assert_eq!(
                jail.probe("--allow-host static.test", &["request static.test:443"]),
                ["mock"]
            );
            assert_eq!(jail.read_events("net.connect"), ["static.test 443 11.0.0.3"]);
        });
    });
}

#[test]
fn a_localhost_rule_reaches_one_port_of_the_host_in_either_family() {
    run_in_test_network(|network| {
        MockServer::respond_with("127.0.0.1:5432", "database");
        let forbidden = MockServer::respond_with("0.0.0.0:5433", "forbidden");
        let allowed = ["request localhost:5432", "request 127.0.0.1:5432", "request [::1]:5432"];
        network.run_on_each_mechanism(|jail| {
            assert_eq!(jail.probe("--allow-host localhost:5432", &allowed), ["database"; 3]);
            assert_refused(&jail.probe(
                "--allow-host localhost:5432",
                &["request 127.0.0.1:5433", "request 0.0.0.0:5433"],
            ));
        });
        assert_eq!(forbidden.connection_count(), 0);
    });
}

#[test]
fn a_name_that_resolves_to_this_host_needs_a_rule_for_the_address() {
    run_in_test_network(|network| {
        for (resolved, address, class) in [
            ("127.0.0.1", "127.0.0.1", "a loopback address"),
            ("::ffff:127.0.0.2", "127.0.0.2", "a loopback address"),
            ("11.0.1.1", "11.0.1.1", "an address of this host"),
        ] {
            MockServer::respond_with(&format!("{address}:443"), "host");
            network.resolver.set_addresses("local.test", &[resolved]);
            network.run_on_each_arm(|jail| {
                assert_refused(&jail.probe("--allow-host *", &["request local.test:443"]));
                let expected = format!(
                    "local.test 443 it resolves to {address}, {class}, which no allow-host covers"
                );
                assert_eq!(jail.read_events("net.denied"), [expected]);
                let flags = format!("--allow-host * --allow-host {address}");
                assert_eq!(jail.probe(&flags, &["request local.test:443"]), ["host"]);
            });
        }
    });
}

#[test]
fn search_domains_and_an_ipv6_nameserver_do_not_affect_an_allowed_name() {
    run_in_test_network(|network| {
        MockServer::respond_with("11.0.0.1:443", "api");
        network.resolver.serve_on("[2a00:1::1]:53");
        network.resolver.set_addresses("short.corp.test", &["11.0.0.1"]);
        network.replace_file(
            "/etc/resolv.conf",
            "nameserver 2a00:1::1\nsearch corp.test\noptions ndots:5\n",
        );
        network.run_on_each_mechanism(|jail| {
            for flags in ["--allow-host api.test --allow-host short", "--allow-host *"] {
                assert_eq!(jail.probe(flags, &["request api.test:443"]), ["api"]);
                assert_eq!(jail.read_events("net.denied"), [""; 0]);
                if Path::new("/etc/resolv.conf").exists() {
                    assert_eq!(jail.probe(flags, &["request short:443"]), ["api"]);
                }
            }
        });
    });
}

#[test]
fn a_search_domain_does_not_expand_an_allowed_name_to_a_denied_one() {
    run_in_test_network(|network| {
        if !Path::new("/etc/resolv.conf").exists() {
            return report_skip("this host has no /etc/resolv.conf");
        }
        let forbidden = MockServer::respond_with("11.0.0.2:22", "forbidden");
        for address in ["11.0.0.1:22", "11.0.0.3:22"] {
            MockServer::respond_with(address, "mock");
        }
        network.resolver.set_addresses("short.corp.test", &["11.0.0.2"]);
        let operations = [
            "request short.corp.test:22",
            "request short:22",
            "request api.test:22",
            "request static.test:22",
        ];
        network.run_on_each_arm(|jail| {
            for rule in ["*.corp.test", "short.corp.test:22"] {
                let flags = format!("--allow-host *:22 --deny-host {rule}");
                let results = jail.probe(&flags, &operations);
                assert_refused(&results[..2]);
                assert_eq!(results[2..], ["mock"; 2]);
                assert_eq!(
                    jail.read_events("net.denied")[0],
                    format!("short.corp.test deny-host {rule}")
                );
            }
        });
        assert_eq!(forbidden.connection_count(), 0);
        assert_eq!(network.probe_unconfined(&operations[..2]), ["forbidden"; 2]);
    });
}
