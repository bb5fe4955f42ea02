//! `check`, `why connect`, `--explain`, and errors in the rules.

use super::fixture::run_in_test_network;
use super::mocks::MockServer;
use crate::support::{CommandOutput, Scratch, build_pinfold_command, get_available_arms};

#[test]
fn explain_lists_each_refused_host_and_its_flags_allow_them() {
    run_in_test_network(|network| {
        for address in ["11.0.0.1:443", "11.0.0.2:22", "11.0.0.9:443", "127.0.0.1:5432"] {
            MockServer::respond_with(address, "mock");
        }
        let operations = [
            "request api.test:443",
            "request other.test:22",
            "request 11.0.0.9:443",
            "request 127.0.0.1:5432",
            "request 127.0.0.1:5433",
        ];
        let expected = ["11.0.0.9:443", "api.test:443", "localhost:5432", "other.test:22"];
        let expected = expected.map(|rule| format!("--allow-host {rule}"));
        network.run_on_each_arm(|jail| {
            let explain = |flags: &str| {
                let output = CommandOutput::capture(
                    &mut jail.build_probe(&format!("--explain {flags}"), &operations),
                );
                let flags = output.stderr.lines().filter_map(|line| line.split_once("to grant: "));
                (
                    Vec::from_iter(flags.map(|(_, flag)| flag.to_owned())),
                    output.stdout.matches("mock").count(),
                )
            };
            if jail.has_broker() {
                assert_eq!(explain(""), (expected.to_vec(), 0));
                assert_eq!(explain(&expected[..2].join(" ")), (expected[2..].to_vec(), 2));
                assert_eq!(explain(&expected.join(" ")), (vec![], 4));
                // No rule overrides an explicit `off`.
                assert_eq!(explain("--net off"), (vec![], 0));
            }
        });
    });
}

#[test]
fn explain_does_not_send_a_refused_name_to_the_resolver() {
    run_in_test_network(|network| {
        network.run_on_each_arm(|jail| {
            if jail.has_broker() {
                let flags = "--explain --allow-host * --deny-host secret.test";
                let output = CommandOutput::capture(
                    &mut jail.build_probe(flags, &["request secret.test:443", "resolve api.test"]),
                );
                assert!(output.stderr.contains("deny-host secret.test"), "{output:?}");
                assert!(
                    network.resolver.has_seen("api.test") && !network.resolver.has_seen("secret")
                );
            }
        });
    });
}

#[test]
fn why_connect_gives_the_verdict_of_a_run() {
    run_in_test_network(|network| {
        network.resolver.set_addresses("local.test", &["127.0.0.1"]);
        let rules = "--allow-host *.test --allow-host [::1]:5432 --deny-host other.test";
        for (flags, destination, expected_code, expected_rule) in [
            (rules, "api.test:443", 0, "allow-host *.test"),
            (rules, "localhost:5432", 0, "allow-host [::1]:5432"),
            (rules, "api.test:22", 1, "no allow-host covers it"),
            (rules, "other.test:443", 1, "deny-host other.test"),
            (rules, "local.test:443", 1, "it resolves to 127.0.0.1, a loopback address"),
            ("--net on", "api.test:22", 0, "net on"),
            ("--net off", "api.test:443", 1, "the policy sets net to off"),
        ] {
            let output = CommandOutput::capture(
                build_pinfold_command(&network.scratch)
                    .args(["why", "connect", destination])
                    .args(flags.split(' ')),
            );
            assert!(
                output.code == Some(expected_code) && output.stdout.contains(expected_rule),
                "{output:?}"
            );
        }
    });
}

#[test]
fn check_prints_the_rules_of_a_policy_file_in_canonical_form() {
    let scratch = Scratch::new();
    let policy = "allow-host = ['API.test.', '*.b.test:22']\ndeny-host = 'ads.b.test'\npublish = [5173, '8080:3000']";
    scratch.write_file("policy.toml", policy);
    let check = || {
        let mut command = build_pinfold_command(&scratch);
        command.args(["check", "--policy", "../policy.toml"]);
        let arm = &get_available_arms()[0];
        command.args(arm.missing.iter().map(|missing| format!("--allow-missing={missing}")));
        command
    };
    let expected = [
        "allow-host *.b.test:22",
        "allow-host api.test",
        "deny-host ads.b.test",
        "publish 5173",
        "publish 8080:3000",
    ];
    let text = CommandOutput::capture(&mut check()).expect_success();
    assert!(expected.iter().all(|rule| text.contains(&format!("  {rule}\n"))), "{text}");
    let report: serde_json::Value =
        serde_json::from_str(&CommandOutput::capture(check().arg("--json")).expect_success())
            .unwrap();
    assert_eq!(
        (&report["net"], &report["network_rules"]),
        (&"filtered".into(), &expected.to_vec().into())
    );
}

#[test]
fn an_invalid_rule_is_an_error_that_names_its_line_and_no_password() {
    let scratch = Scratch::new();
    for (policy, expected) in [
        (
            "\nallow-host = ['https://user:dummy@api.test/v1']",
            "line 2: allow-host: expected a host, not a URL; write api.test",
        ),
        ("\npublish = [65536]", "line 2: publish `65536`: expected PORT"),
        ("net = 'on'\ndeny-host = 'api.test'", "the same layer"),
    ] {
        scratch.write_file("policy.toml", policy);
        let message = CommandOutput::capture(build_pinfold_command(&scratch).args([
            "run",
            "--policy",
            "../policy.toml",
            "--",
            "true",
        ]))
        .expect_refusal();
        assert!(message.contains(expected) && !message.contains("dummy"), "{message}");
    }
}
