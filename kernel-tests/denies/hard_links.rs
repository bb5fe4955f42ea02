//! A deny of a directory covers its files under every hard link.

use std::fs;

use crate::support::{
    SECRET, ScopedMount, Scratch, assert_denied, build_jailed_probe, build_unconfined_probe,
    create_guard, create_tree, for_each_broker_arm, get_call_results, read_journal,
    run_in_mount_namespace, verify_calls,
};

const TREE_ENTRIES: [&str; 5] =
    ["secrets/sub/key", "snap/", "snap/key = secrets/sub/key", "other", "snap/other = other"];

const MODIFYING_CALLS: [&str; 4] = [
    "! append snap/key",
    "! chmod snap/key 0o777",
    "! SYS_truncate snap/key 0",
    "append snap/other",
];

#[test]
fn a_hard_link_to_a_file_in_a_denied_directory_is_denied() {
    let calls = [&["EACCES read snap/key", "read snap/other"], &MODIFYING_CALLS[..]].concat();
    for deny in ["secrets", "secr*"] {
        verify_calls(&TREE_ENTRIES, &format!("--write . --deny {deny}"), &calls);
    }
}

#[test]
fn a_hard_link_to_a_file_in_a_deny_write_directory_is_read_only() {
    let calls = [&["read snap/key"], &MODIFYING_CALLS[..]].concat();
    verify_calls(&TREE_ENTRIES, "--write . --deny-write secrets", &calls);
}

#[test]
fn a_denied_directory_outside_every_grant_covers_its_hard_links() {
    let entries = ["../home/.ssh/key", "hard-link = ../home/.ssh/key", "other"];
    verify_calls(&entries, "--read . --deny ~/.ssh", &["EACCES read hard-link", "read other"]);
    verify_calls(
        &entries,
        "--write . --deny-write ~/.ssh",
        &["! append hard-link", "read hard-link"],
    );
}

#[test]
fn a_hard_link_to_a_program_in_a_denied_directory_cannot_run() {
    let entries = ["private/tool*", "hard-link = private/tool", "other*"];
    verify_calls(&entries, "--read . --deny private", &["! run ./hard-link", "run ./other"]);
}

#[test]
fn hard_links_within_a_denied_directory_do_not_start_the_broker() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&["../home/.ssh/key", "../home/.ssh/copy = ../home/.ssh/key"]);
        let broker_enforces_denies = |journal: &str| {
            let flags = ["--write=.", "--deny=~/.ssh", "--journal", journal];
            arm.run_shell(&scratch, &flags, "true").expect_success();
            let broker_features = &read_journal(scratch.workspace.join(journal))[0]["broker"];
            broker_features
                .as_array()
                .is_some_and(|broker_features| broker_features.contains(&"deny".into()))
        };
        assert!(!broker_enforces_denies("../before.jsonl"));
        fs::hard_link(scratch.path("home/.ssh/key"), scratch.path("ws/hard-link")).unwrap();
        assert!(broker_enforces_denies("../after.jsonl"));
    });
}

#[test]
fn the_guard_denies_hard_links_to_files_in_a_denied_directory() {
    for deny in ["secrets", "secr*"] {
        let scratch = create_tree(&TREE_ENTRIES);
        let guard = create_guard(scratch.policy().write(".").deny(deny));
        assert!(guard.read("snap/key").unwrap_err().denial().is_some());
        guard.read("snap/other").unwrap();
        fs::hard_link(scratch.path("ws/other"), scratch.path("ws/secrets/sub/new")).unwrap();
        assert!(guard.read("snap/other").unwrap_err().denial().is_some());

        let guard = create_guard(scratch.policy().write(".").deny_write(deny));
        assert!(guard.write("snap/key", "changed").unwrap_err().denial().is_some());
        assert_eq!(guard.read("snap/key").unwrap(), SECRET.as_bytes());
    }
}

#[test]
fn every_pattern_finds_its_links_in_a_tree_that_several_threads_search() {
    let mut entries = Vec::from_iter((0..1500).map(|index| format!("tree/{}/{index}", index % 30)));
    let mut calls = vec!["read tree/0/0".to_owned()];
    for (index, name) in ["a.pem", "a.key", "private/a"].iter().cycle().take(30).enumerate() {
        entries.push(format!("tree/{index}/{name}"));
        entries.push(format!("link{index} = tree/{index}/{name}"));
        calls.push(format!("read link{index}"));
    }
    let scratch = create_tree(&Vec::from_iter(entries.iter().map(String::as_str)));
    let count_reads = |probe| {
        get_call_results(probe, &calls).iter().filter(|result| result.starts_with("ok")).count()
    };
    assert_eq!(count_reads(build_unconfined_probe(&scratch)), calls.len());
    let flags = "--read . --deny **/*.pem --deny **/*.key --deny tree/*/private";
    for_each_broker_arm(|arm| assert_eq!(count_reads(build_jailed_probe(arm, &scratch, flags)), 1));
}

#[test]
fn on_overlayfs_an_open_for_writing_does_not_copy_a_denied_file() {
    run_in_mount_namespace(|| {
        let scratch = Scratch::new();
        scratch.write_file("ws/.env", SECRET).write_file("ws/other", "public");
        for (original, link) in [("ws/.env", "ws/alias"), ("ws/other", "ws/control")] {
            fs::hard_link(scratch.path(original), scratch.path(link)).unwrap();
        }
        let Some(_mount) = ScopedMount::overlay(&scratch.workspace, &scratch.path("layers")) else {
            return;
        };
        let guard = create_guard(scratch.policy().write(".").deny(".env"));
        for creates in [false, true] {
            let mut options = pinfold::OpenOptions::new();
            options.read(true).write(true).create(creates);
            assert_denied(guard.open_with("alias", &options));
            guard.open_with("control", &options).unwrap();
        }
        assert_denied(guard.open("alias"));
    });
}
