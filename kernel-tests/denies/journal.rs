//! The broker's events in the journal, and the conditions under which the broker runs.

use serde_json::{Value, json};

use crate::support::{
    AvailableArm, TYPICAL_DENY_FLAGS, build_jailed_probe, cap_landlock_abi, create_tree,
    for_each_broker_arm, get_call_results, get_landlock_abi, read_journal,
};

#[test]
fn each_refusal_is_recorded_with_its_rule() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&[".env", "file", "link -> .env", ".git/"]);
        let calls =
            ["read file", "read link", "read absent", "mkdir .git/hooks", "rename .git moved"];
        get_call_results(
            build_jailed_probe(
                arm,
                &scratch,
                &format!("{TYPICAL_DENY_FLAGS} --journal ../journal"),
            ),
            &calls,
        );

        let events = read_journal(scratch.path("journal"));
        let workspace = scratch.workspace.to_str().unwrap();
        let format_event =
            |event: &Value| format!("{} {}: {}", event["access"], event["judged"], event["rule"]);
        let denied = events.iter().filter(|event| event["event"] == "fs.denied");
        let denied: Vec<_> = denied
            .map(|event| format_event(event).replace(workspace, "ws").replace('"', ""))
            .collect();
        let expected = [
            "read ws/.env: deny ws/.env",
            "write ws/.git/hooks: deny-write ws/.git/hooks",
            "write ws/.git: the path is an ancestor of deny-write ws/.git/hooks",
        ];
        assert_eq!(denied, expected);
        assert_eq!(events.last().unwrap()["event"], "exit");
    });
}

/// Returns the `broker` and `landlock_abi` fields of the `run.begin` event.
fn get_broker_features(arm: &AvailableArm, flags: &str, abi: u32) -> (Value, u64) {
    let scratch = create_tree(&[]);
    let jail = build_jailed_probe(arm, &scratch, &format!("{flags} --journal ../journal"));
    assert_eq!(get_call_results(cap_landlock_abi(jail, abi), &["write file"]), ["ok"]);
    let begin = &read_journal(scratch.path("journal"))[0];
    (begin["broker"].clone(), begin["landlock_abi"].as_u64().unwrap())
}

#[test]
fn the_broker_enables_only_the_features_that_the_kernel_cannot_enforce() {
    for_each_broker_arm(|arm| {
        for cap in [99, 6, 4] {
            for (flags, has_denies) in [
                (TYPICAL_DENY_FLAGS, true),
                ("--write .", false),
                ("--write . --deny ~/.aws", false),
            ] {
                let (actual, abi) = get_broker_features(arm, flags, cap);
                let features = [
                    ("deny", has_denies),
                    ("deny-write", has_denies),
                    ("metadata", !arm.has_mounts()),
                    ("sockets", abi < 9),
                    ("signals", abi < 6),
                    ("private-files", !arm.has_mounts()),
                    ("loopback", !arm.has_mounts()),
                    ("process-settings", arm.has_mounts() && !has_denies && abi >= 9),
                ];
                let expected: Vec<_> = features
                    .into_iter()
                    .filter_map(|(name, needed)| needed.then_some(name))
                    .collect();
                assert_eq!(actual, json!(expected), "{flags} at ABI {abi}");
            }
        }
    });
}

#[test]
fn without_the_broker_the_command_can_install_a_seccomp_listener() {
    for_each_broker_arm(|arm| {
        let waived =
            "--write . --allow-missing metadata --allow-missing sockets --allow-missing signals";
        let listen = |flags| {
            get_call_results(
                build_jailed_probe(arm, &create_tree(&[]), flags),
                &["install-listener"],
            )
        };
        assert_eq!(listen(waived), ["ok"]);
        assert_eq!(listen(TYPICAL_DENY_FLAGS), ["EBUSY"]);
        if arm.has_mounts() && get_landlock_abi() >= 9 {
            assert_eq!(listen("--write . --no-emulation"), ["ok"]);
        }
    });
}
