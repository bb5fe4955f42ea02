//! System calls that are left to the kernel, where no signal can fail them with `EINTR`.

use std::fs;

use crate::support::{
    AvailableArm, CommandOutput, ProbeSession, Scratch, build_jailed_probe, create_tree,
    for_each_broker_arm, read_journal, scale_for_vm, split_words,
};

#[test]
fn a_glob_finds_every_file_while_children_exit() {
    let round_count = scale_for_vm(30);
    let script = format!(
        "for round in $(seq {round_count}); do sleep 0.002 & set -- g/*/*.c; echo $#; done"
    );
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&[".env", "private/key"]);
        scratch.write_file("ws/policy.toml", "write = ['.']");
        for index in 0..300 {
            scratch.write_file(format!("ws/g/{index}/a.c"), "");
        }
        let policies = ["--deny .env", "--journal journal", "--policy policy.toml"];
        for policy in policies.into_iter().chain(arm.has_mounts().then_some("--deny private")) {
            let flags = format!("--write . {policy}");
            let output = arm.run_shell(&scratch, &split_words(&flags), &script).expect_success();
            assert_eq!(output, "300\n".repeat(round_count), "{policy}");
        }
    });
}

/// Counts the `EINTR` results of directory opens and `chdir`, and then of file opens, under a timer
/// of 5 kHz.
fn count_interruptions(arm: &AvailableArm, scratch: &Scratch, flags: &str) -> [usize; 2] {
    let mut probe = build_jailed_probe(arm, scratch, &format!("--write . {flags}"));
    let output = CommandOutput::capture(
        probe.args(["count-interruptions", &scale_for_vm(2000).to_string()]),
    )
    .expect_success();
    let counts: Vec<_> = output.split_whitespace().map(|count| count.parse().unwrap()).collect();
    counts.try_into().unwrap()
}

#[test]
fn directory_opens_and_chdir_are_never_interrupted_under_denies_of_files() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&["file", ".env", "a/key.pem", "private/key"]);
        let flags = "--deny .env --deny absent --deny **/*.pem --deny ~/.aws/ --journal journal";
        assert_eq!(count_interruptions(arm, &scratch, flags)[0], 0);
        if arm.has_mounts() {
            assert_eq!(count_interruptions(arm, &scratch, "--deny private/")[0], 0);
        }
    });
}

#[test]
fn a_journal_or_policy_file_in_a_grant_traps_no_read_that_a_mount_can_refuse() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&["file"]);
        scratch.write_file("ws/policy.toml", "write = ['.']");
        assert_eq!(count_interruptions(arm, &scratch, "--policy policy.toml"), [0, 0]);
        let counts = count_interruptions(arm, &scratch, "--journal journal");
        let broker_features = read_journal(scratch.path("ws/journal"))[0]["broker"].clone();
        assert_eq!(broker_features.as_array().unwrap().contains(&"deny".into()), !arm.has_mounts());
        assert!(counts == [0, 0] || !arm.has_mounts(), "{counts:?}");

        let mut session =
            ProbeSession::start(build_jailed_probe(arm, &scratch, "--read . --journal journal"));
        assert_eq!(session.call("read journal"), "EACCES");
        session.expect_success("read file");
    });
}

#[test]
fn a_directory_that_the_host_creates_is_listed_only_if_its_deny_has_no_slash() {
    for_each_broker_arm(|arm| {
        for (deny, expected) in [("new", "ok key"), ("new/", "EACCES"), ("**/new/", "EACCES")] {
            let scratch = create_tree(&[]);
            let flags = format!("--write . --deny {deny}");
            let mut session = ProbeSession::start(build_jailed_probe(arm, &scratch, &flags));
            scratch.write_file("ws/new/key", "dummy");
            assert_eq!(session.call("list new"), expected, "{deny}");
            for call in ["read new/key", "write new/key", "write new/other", "unlink new/key"] {
                assert_eq!(session.call(call), "EACCES", "{deny}: {call}");
            }
            session.expect_refusal("SYS_openat AT_FDCWD new O_TMPFILE|O_RDWR 0o600");
            assert_eq!(session.call("cd new") == "ok", deny == "new");
            assert_ne!(session.call("read key"), "ok dummy");
        }
    });
}

#[test]
fn a_denied_directory_that_a_pattern_scan_cannot_see_is_not_listed() {
    use std::os::unix::fs::PermissionsExt;
    for_each_broker_arm(|arm| {
        for mode in [0o700, 0o300, 0o600] {
            let scratch = create_tree(&["outer/private/key", "outer/public/file"]);
            fs::set_permissions(scratch.path("ws/outer"), PermissionsExt::from_mode(mode)).unwrap();
            let mut session = ProbeSession::start(build_jailed_probe(
                arm,
                &scratch,
                "--write . --deny **/private",
            ));
            session.expect_success("chmod outer 0o700");
            assert_eq!(session.expect_success("list outer/public"), "file");
            assert_eq!(session.call("list outer/private"), "EACCES", "mode {mode:o}");
        }
    });
}
