//! The results of the re-gate, through the API that a custom backend uses.

use std::fs;
use std::path::PathBuf;

use pinfold::{Access, Error, Guard, Journal, Policy, Refusal, Result};
use rustix::io::Errno;

use crate::support::{
    Scratch, assert_contains, assert_errno, assert_not_granted, get_identity, list_directory,
    read_journal,
};

/// Returns each allowance of `policy` as `access path`, followed by `?` if the path is absent.
fn describe_allowances(scratch: &Scratch, policy: Policy) -> Result<Vec<String>> {
    let allowances = policy.system(false).freeze()?.admit()?.allowances()?;
    let lines = allowances.iter().map(|allowance| {
        assert_eq!(
            allowance.identity(),
            allowance.path().exists().then(|| get_identity(allowance.path()))
        );
        let path = allowance.path().strip_prefix(&scratch.root).unwrap().display();
        format!(
            "{} {path}{}",
            allowance.access(),
            if allowance.identity().is_some() { "" } else { "?" }
        )
    });
    Ok(lines.collect())
}

/// Asserts that `policy` is refused with `Refusal::Escapes`, and returns its judged and resolved
/// paths.
#[track_caller]
fn expect_escape(policy: Policy) -> (PathBuf, PathBuf) {
    match policy.freeze().unwrap().admit() {
        Err(Error::Refused(Refusal::Escapes { judged, resolved, .. })) => (judged, resolved),
        other => panic!("{:?}", other.map(drop)),
    }
}

#[test]
fn a_grant_that_resolves_to_itself_is_admitted_with_its_inode() {
    let scratch = Scratch::new();
    scratch.write_file("ws/a/f", "").create_dir("ws/b").create_dir("ws/c");
    let policy = scratch.policy().read("./a//f").write("a/../b/**").read("missing/../c/");
    assert_eq!(
        describe_allowances(&scratch, policy).unwrap(),
        ["read ws/a/f", "write ws/b", "read ws/c"]
    );
}

#[test]
fn a_symlink_created_after_the_freeze_is_refused_with_the_path_to_grant() {
    let scratch = Scratch::new();
    scratch.create_dir("ws/data");
    let grants = scratch.policy().write(".").read("data").freeze().unwrap();
    grants.admit().unwrap();
    fs::remove_dir(scratch.path("ws/data")).unwrap();
    scratch.create_symlink("ws/data", scratch.path("outside"));

    let error =
        Guard::with_journal(&grants, Journal::open(scratch.path("journal")).unwrap()).unwrap_err();
    assert_contains(&error, &format!("{} is a symlink to", scratch.path("ws/data").display()));
    assert_contains(&error, &format!("Policy::read(\"{}\")", scratch.path("outside").display()));
    let events = read_journal(scratch.path("journal"));
    let names: Vec<_> = events.iter().map(|event| &event["event"]).collect();
    assert_eq!(names, ["run.begin", "fs.path_mismatch", "run.refused"]);
    assert_eq!(events[1]["judged"], scratch.path("ws/data").to_str().unwrap());
    assert_eq!(events[1]["resolved"], scratch.path("outside").to_str().unwrap());
}

#[test]
fn a_symlink_to_an_ungranted_path_is_refused_in_any_component() {
    let scratch = Scratch::new();
    scratch
        .create_symlink("ws/a", "../outside")
        .create_symlink("ws/dangling", "../outside/new")
        .create_dir("outside/sub");
    scratch.create_symlink("ws/sub", "../outside/sub");
    let cases = [
        ("a/secret", "ws/a/secret", "outside/secret"),
        ("a/absent/tail", "ws/a/absent/tail", "outside/absent/tail"),
        ("a/*.txt", "ws/a", "outside"),
        ("dangling/", "ws/dangling", "outside/new"),
        ("sub/../secret", "ws/secret", "outside/secret"),
        ("missing/../a", "ws/a", "outside"),
    ];
    for (grant, judged, resolved) in cases {
        for access in [Access::Read, Access::Write] {
            let policy = scratch.policy().write(".").grant(access, grant);
            assert_eq!(expect_escape(policy), (scratch.path(judged), scratch.path(resolved)));
        }
    }
    assert_eq!(list_directory(scratch.path("outside")), ["secret", "sub"]);
}

#[test]
fn a_symlink_into_another_grant_is_an_alias_that_adds_no_access() {
    let scratch = Scratch::new();
    scratch.create_dir("ws/real/sub").create_symlink("ws/alias", "real/sub");
    let policy = scratch.policy().read("alias").write("real");
    assert_eq!(describe_allowances(&scratch, policy.clone()).unwrap(), ["write ws/real"]);
    Guard::with_journal(&policy.freeze().unwrap(), Journal::open(scratch.path("journal")).unwrap())
        .unwrap();
    let alias = &read_journal(scratch.path("journal"))[1];
    assert_eq!(alias["event"], "fs.alias");
    assert_eq!(alias["resolved"], scratch.path("ws/real/sub").to_str().unwrap());
    scratch.policy().read("/bin").freeze().unwrap().admit().unwrap();
}

#[test]
fn an_alias_needs_a_direct_grant_with_the_same_access_in_the_same_layer() {
    let scratch = Scratch::new();
    scratch.create_dir("ws/real").create_symlink("ws/a", "real").create_symlink("ws/b", "a");
    for policy in [
        scratch.policy().write("a").read("real"),
        scratch.policy().read("a").read("b"),
        scratch.policy().read("a").within(scratch.policy().read("real")),
    ] {
        assert_eq!(expect_escape(policy).1, scratch.path("ws/real"));
    }
}

#[test]
fn an_absent_grant_is_admitted_and_not_created() {
    let scratch = Scratch::new();
    scratch.create_dir("ws/out").write_file("ws/file", "");
    let policy =
        scratch.policy().read("gone").read("file/x").write("out").write("out/new").write("a/b/");
    assert_eq!(
        describe_allowances(&scratch, policy.clone()).unwrap(),
        ["write ws/out", "write ws/a/b?"]
    );
    Guard::with_journal(&policy.freeze().unwrap(), Journal::open(scratch.path("journal")).unwrap())
        .unwrap();
    assert_eq!(
        read_journal(scratch.path("journal"))
            .iter()
            .filter(|event| event["event"] == "fs.absent")
            .count(),
        4
    );
    assert_eq!(
        (list_directory(&scratch.workspace).len(), list_directory(scratch.path("ws/out")).len()),
        (2, 0)
    );
}

#[test]
fn an_unresolvable_grant_or_one_of_the_wrong_file_type_is_an_error() {
    let scratch = Scratch::new();
    scratch.create_symlink("ws/loop", "loop").write_file("ws/file", "");
    assert_errno(describe_allowances(&scratch, scratch.policy().read("loop")), Errno::LOOP);
    assert_errno(describe_allowances(&scratch, scratch.policy().read("file/")), Errno::NOTDIR);
    assert_errno(describe_allowances(&scratch, scratch.policy().write("file/x")), Errno::NOTDIR);
    assert_contains(
        describe_allowances(&scratch, scratch.policy().connect("file")).unwrap_err(),
        "is not a unix socket",
    );
    assert_contains(
        describe_allowances(&scratch, scratch.policy().device("file")).unwrap_err(),
        "is not a device",
    );
    assert_contains(
        describe_allowances(&scratch, scratch.policy().read("/dev/zero")).unwrap_err(),
        "Policy::device(\"/dev/zero\")",
    );
}

#[test]
fn a_read_pattern_allows_only_its_matches_and_follows_no_symlink() {
    let scratch = Scratch::new();
    scratch
        .write_file("ws/a.rs", "")
        .write_file("ws/sub/b.rs", "")
        .write_file("ws/c.txt", "")
        .write_file("outside/d.rs", "");
    scratch
        .create_symlink("ws/link.rs", "../outside/secret")
        .create_symlink("ws/dir", "../outside");
    assert_eq!(
        describe_allowances(&scratch, scratch.policy().read("**/*.rs")).unwrap(),
        ["read ws/a.rs", "read ws/sub/b.rs"]
    );
    assert_eq!(
        describe_allowances(&scratch, scratch.policy().read("*/*.rs")).unwrap(),
        ["read ws/sub/b.rs"]
    );
}

#[test]
fn a_write_pattern_is_refused_to_a_command_with_the_directory_to_grant() {
    let scratch = Scratch::new();
    let error = describe_allowances(&scratch, scratch.policy().write("logs/*.log")).unwrap_err();
    assert_contains(error, &format!("Policy::write(\"{}\")", scratch.path("ws/logs").display()));
}

#[test]
fn an_exec_list_removes_execution_from_other_grants() {
    let scratch = Scratch::new();
    scratch.create_dir("ws/bin");
    let get_executable_flags = |policy: Policy| -> Vec<bool> {
        let grants = policy.system(false).freeze().unwrap();
        grants
            .admit()
            .unwrap()
            .allowances()
            .unwrap()
            .iter()
            .map(|allowance| allowance.is_executable())
            .collect()
    };
    assert_eq!(get_executable_flags(scratch.policy().write(".")), [true]);
    assert_eq!(get_executable_flags(scratch.policy().write(".").exec("bin")), [false, true]);
}

#[test]
fn an_anchor_may_contain_a_symlink_and_is_resolved_only_once() {
    let scratch = Scratch::new();
    scratch
        .write_file("home/notes/n", "mine")
        .write_file("outside/notes/n", "")
        .create_symlink("linked", "home");
    let grants = scratch.policy().home(scratch.path("linked")).read("~/notes").freeze().unwrap();
    assert_eq!(
        Guard::new(&grants).unwrap().read_to_string(scratch.path("linked/notes/n")).unwrap(),
        "mine"
    );
    fs::remove_file(scratch.path("linked")).unwrap();
    scratch.create_symlink("linked", "outside");
    let guard = Guard::new(&grants).unwrap();
    assert_eq!(guard.read_to_string("~/notes/n").unwrap(), "mine");
    assert_not_granted(guard.open(scratch.path("linked/notes/n")));
}
