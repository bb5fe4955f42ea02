//! A deny covers every path to its object: symlinks, hard links, descriptors, bind mounts and other
//! spellings.

use std::fs;

use crate::support::{
    CallSequence, ProbeSession, SECRET, Scratch, build_jailed_probe, build_unconfined_command,
    create_tree, for_each_broker_arm, get_available_arms, get_call_results, get_pinfold_path,
    is_in_vm, read_journal, report_skip, verify_calls,
};

#[test]
fn a_symlink_to_a_denied_object_is_denied() {
    let calls = [
        "EACCES read to-key",
        "EACCES read to-conf/key",
        "EACCES read to-conf/../conf/./key",
        "symlink conf/key new",
        "EACCES read new",
        "! write new",
        "! chmod new 0o777",
        "! SYS_linkat AT_FDCWD new AT_FDCWD hard AT_SYMLINK_FOLLOW",
        "unlink new",
        "read to-conf/other",
    ];
    verify_calls(
        &["conf/key", "conf/other", "to-key -> conf/key", "to-conf -> conf"],
        "--write . --deny conf/key",
        &calls,
    );
}

#[test]
fn a_deny_on_a_symlink_covers_the_symlink_and_its_target() {
    let calls = [
        "read .git/hooks/pre-commit",
        "! append .git/hooks/pre-commit",
        "! append scripts/pre-commit",
        "! write scripts/post-commit",
        "! unlink .git/hooks",
        "! rename .git/hooks .git/old",
        "! rename other .git/hooks",
        "! rename scripts old",
        "write .git/config",
    ];
    let entries = ["scripts/pre-commit", ".git/hooks -> ../scripts", "other -> elsewhere"];
    verify_calls(&entries, "--write . --deny-write .git/hooks", &calls);
}

#[test]
fn a_deny_on_a_dangling_symlink_covers_its_target() {
    let calls =
        ["! write .env", "! write target", "! mkdir target", "! unlink .env", "write other"];
    verify_calls(&[".env -> target"], "--write . --deny .env", &calls);
}

#[test]
fn a_symlink_that_a_deny_traverses_cannot_be_replaced() {
    let calls = [
        "EACCES read real/key",
        "! unlink conf",
        "! unlink middle",
        "! rename other middle",
        "unlink other",
    ];
    verify_calls(
        &["real/key", "conf -> middle", "middle -> real", "other -> ."],
        "--write . --deny conf/key",
        &calls,
    );
}

#[test]
fn a_hard_link_to_a_denied_file_is_denied() {
    let calls = [
        "EACCES read hard-link",
        "! append hard-link",
        "! chmod hard-link 0o777",
        "! SYS_truncate hard-link 0",
        "read other-hard-link",
    ];
    for deny in ["a.pem", "*.pem"] {
        verify_calls(
            &["a.pem", "hard-link = a.pem", "other", "other-hard-link = other"],
            &format!("--write . --deny {deny}"),
            &calls,
        );
    }
}

#[test]
fn a_hard_link_to_a_denied_file_outside_every_grant_is_denied() {
    let entries = ["../home/key", "hard-link = ../home/key", "other"];
    verify_calls(&entries, "--write . --deny ~/key", &["EACCES read hard-link", "read other"]);
}

#[test]
fn an_o_path_descriptor_cannot_reopen_a_denied_object() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&["file"]);
        let mut session = ProbeSession::start(build_jailed_probe(
            arm,
            &scratch,
            "--write . --deny .env --deny private/",
        ));
        // These are created after dispatch and have no mask, so the descriptors refer to the real
        // inodes.
        scratch.write_file("ws/.env", SECRET).write_file("ws/private/key", SECRET);
        let pid = session.expect_success("pid");
        for (name, fd) in [("file", 10), (".env", 11), ("private", 12)] {
            session.expect_success(&format!("SYS_openat AT_FDCWD {name} O_PATH >{fd}"));
        }
        for directory in
            ["/proc/self/fd", "/proc/thread-self/fd", "/dev/fd", &format!("/proc/{pid}/fd")]
        {
            assert_eq!(session.expect_success(&format!("read {directory}/10")), SECRET);
            for call in [
                "read DIR/11",
                "write DIR/11",
                "chmod DIR/11 0o777",
                "read DIR/12/key",
                "list DIR/12",
            ] {
                session.expect_refusal(&call.replace("DIR", directory));
            }
        }
        session.expect_refusal("SYS_openat 12 key O_RDONLY");
        session.expect_refusal("SYS_fchownat 11  -1 -1 AT_EMPTY_PATH");
        session
            .expect_refusal("SYS_linkat AT_FDCWD /proc/self/fd/11 AT_FDCWD copy AT_SYMLINK_FOLLOW");
        session
            .expect_refusal(&format!("read /proc/self/root{}/.env", scratch.workspace.display()));
        fs::remove_file(scratch.path("ws/.env")).unwrap();
        session.expect_refusal("read /proc/self/fd/11");
    });
}

/// Runs `mount --bind` with the arguments `mount`, and then asserts the result of each of `calls`
/// in a jail.
#[track_caller]
fn verify_with_bind_mount(entries: &[&str], mount: &str, flags: &str, calls: &[(&str, &str)]) {
    if !get_available_arms().iter().any(|arm| arm.has_mounts()) {
        return report_skip("a bind mount requires a user namespace");
    }
    let (calls, expected): (Vec<_>, Vec<_>) = calls.iter().copied().unzip();
    for_each_broker_arm(|arm| {
        let scratch = create_tree(entries);
        let mut mounted = build_unconfined_command(&scratch, "unshare");
        let script = format!(
            r#"mount --bind {mount} && exec setpriv --inh-caps=-all --ambient-caps=-all "$@""#
        );
        mounted.args(["--map-current-user", "--keep-caps", "--mount", "sh", "-c", &script, "sh"]);
        mounted.arg(get_pinfold_path()).args(build_jailed_probe(arm, &scratch, flags).get_args());
        let results = get_call_results(mounted, &calls);
        assert_eq!(
            results.iter().flat_map(|result| result.split(' ').next()).collect::<Vec<_>>(),
            expected
        );
    });
}

#[test]
fn a_bind_mount_of_a_denied_object_is_denied() {
    let calls = [
        ("read a/second/other", "ok"),
        ("read a/second/key", "EACCES"),
        ("write a/second/absent", "EACCES"),
        ("rename a moved", "EACCES"),
        ("rename b moved", "ok"),
    ];
    let entries = ["conf/key", "conf/other", "a/second/", "b/"];
    for denies in ["--deny conf/key --deny conf/absent", "--deny */key --deny c*/absent"] {
        verify_with_bind_mount(&entries, "conf a/second", &format!("--write . {denies}"), &calls);
    }
}

#[test]
fn a_deny_on_a_bind_mount_also_covers_the_source() {
    let calls =
        [("read conf/other", "ok"), ("read conf/key", "EACCES"), ("write conf/absent", "EACCES")];
    let flags = "--write . --deny ../second/key --deny ../second/absent";
    verify_with_bind_mount(
        &["conf/key", "conf/other", "../second/"],
        "conf ../second",
        flags,
        &calls,
    );
}

#[test]
fn a_name_with_the_same_collision_key_cannot_be_created() {
    let calls = [
        "EACCES write .ENV",
        "EACCES write cafe\u{301}",
        "EACCES mkdir STRASSE",
        "write .envy",
        "write cafe",
    ];
    let sequence = CallSequence::new(&[], &calls);
    for_each_broker_arm(|arm| {
        let journal_scratch = Scratch::new();
        let journal = journal_scratch.path("journal");
        let flags = format!(
            "--write . --deny .env --deny caf\u{e9} --deny stra\u{df}e --journal {}",
            journal.display()
        );
        sequence.verify(|scratch| build_jailed_probe(arm, scratch, &flags));
        let denied =
            read_journal(&journal).into_iter().filter(|event| event["event"] == "fs.denied");
        let respelled = denied
            .filter(|event| event["rule"].as_str().unwrap().contains("also matches this spelling"));
        assert_eq!(respelled.count(), 3);
    });
}

#[test]
fn a_case_insensitive_filesystem_does_not_bypass_a_deny() {
    let mounts = ["PINFOLD_TEST_CASEFOLD", "PINFOLD_TEST_VFAT"].map(std::env::var_os);
    if is_in_vm() && mounts == [None, None] {
        return report_skip("no case-insensitive filesystem is mounted");
    }
    for mount in mounts.into_iter().flatten() {
        for_each_broker_arm(|arm| {
            let scratch = Scratch::new_in(&mount);
            scratch.write_file("ws/Conf/Key", SECRET).write_file("ws/Conf/Other", "other");
            let mut session = ProbeSession::start(build_jailed_probe(
                arm,
                &scratch,
                "--write . --deny Conf/Key --deny new",
            ));
            assert_eq!(session.expect_success("read CONF/OTHER"), "other");
            for call in ["read CONF/KEY", "unlink conf/key", "rename CONF moved", "write NEW"] {
                session.expect_refusal(call);
            }
        });
    }
}

#[test]
fn a_descriptor_opened_by_a_vfat_short_name_does_not_bypass_a_deny() {
    let Some(mount) = std::env::var_os("PINFOLD_TEST_VFAT") else {
        return if is_in_vm() {
            report_skip("no vfat filesystem is mounted")
        };
    };
    for_each_broker_arm(|arm| {
        let scratch = Scratch::new_in(&mount);
        scratch.write_file("ws/configuration/other", "other");
        let flags = "--write . --deny configuration/key";
        let mut session = ProbeSession::start(build_jailed_probe(arm, &scratch, flags));
        scratch.write_file("ws/configuration/key", SECRET);
        session.expect_success("SYS_openat AT_FDCWD CONFIG~1 O_PATH >10");
        for call in ["SYS_openat 10 NAME O_RDONLY", "read /proc/self/fd/10/NAME"] {
            for (name, allowed) in [("key", false), ("other", true)] {
                session.expect_success("stat CONFIG~1");
                let result = session.call(&call.replace("NAME", name));
                assert_eq!(result.starts_with("ok"), allowed, "{call} {name}: {result}");
            }
        }
    });
}
