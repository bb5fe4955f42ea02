//! Every repository layout and ref storage format works, and is protected.

use super::newest::{assert_payload_is_blocked, has_git_version, with_newest_git};
use crate::support::ShellFixture;

const FIRST_COMMIT: &str = "echo one >file; git add file; git commit -q -m first";

/// Asserts that git fails with a warning that names `grant`, and works once that is added.
#[track_caller]
fn assert_needs_grant(fixture: &ShellFixture, flags: &[&str], access: &str, path: &str) {
    let path = fixture.scratch.path(path);
    let grant = [access, path.to_str().unwrap()];
    let warning = fixture.run_in_jail(flags, "git log").expect_failure();
    assert!(warning.contains(&format!("to grant it: {}\n", grant.join(" "))), "{warning}");
    fixture.assert_git_works(&[flags, &grant].concat());
}

#[test]
fn a_bare_repository_is_protected_as_the_working_directory() {
    for (write_payload, trigger) in [
        ("config config", "git --git-dir . probe"),
        ("script hooks/pre-receive", "git -C ../main push ../ws HEAD:$(date +%N)"),
    ] {
        with_newest_git("main", |fixture, flags| {
            fixture.run_on_host("git clone -q --bare ../main .");
            fixture
                .run_in_jail(
                    flags,
                    "export GIT_DIR=.; git branch new; git tag -a -m v1 v1; git gc -q",
                )
                .expect_success();
            assert_payload_is_blocked(fixture, flags, write_payload, trigger, 0);
        });
    }
}

#[test]
fn a_separate_git_directory_works_once_granted() {
    with_newest_git("ws", |fixture, flags| {
        fixture.run_on_host("git init -q --separate-git-dir ../store");
        assert_needs_grant(fixture, flags, "--write", "store");
        let flags = [flags, &["--write", "../store"]].concat();
        assert_payload_is_blocked(fixture, &flags, "config ../store/config", "git probe", 0);
    });
}

#[test]
fn a_git_directory_under_another_name_in_the_work_tree_works() {
    for redirect in ["echo gitdir: d/store >.git", "ln -s d/store .git"] {
        with_newest_git("ws", |fixture, flags| {
            fixture.run_on_host(&format!(
                "mkdir d; mv .git d/store; {redirect}; echo d >d/store/info/exclude"
            ));
            fixture.assert_git_works(flags);
            fixture.assert_protected(flags, &["ws/d/store/hooks/x", "ws/d/store/config"]);
            fixture
                .assert_only_host_succeeds(flags, &["git config a.b c".into(), "rm .git".into()]);
        });
    }
}

#[test]
fn a_shared_clone_names_the_grant_for_its_alternate() {
    with_newest_git("main", |fixture, flags| {
        fixture.run_on_host("git clone -q --shared ../main .");
        assert_needs_grant(fixture, flags, "--read", "main/.git/objects");
        fixture.assert_protected(flags, &["ws/.git/objects/info/alternates"]);
    });
}

#[test]
fn every_ref_storage_format_works_in_main_and_linked_worktrees() {
    let formats = [("files", 0), ("reftable", 45)];
    for (format, _) in formats.into_iter().filter(|&(_, version)| has_git_version(version)) {
        with_newest_git("outside", |fixture, flags| {
            fixture.run_on_host(&format!("GIT_DEFAULT_REF_FORMAT={format} git init -q -b main; {FIRST_COMMIT}; git worktree add -q ../linked"));
            for work_tree in ["ws", "linked"] {
                fixture.set_cwd(work_tree);
                fixture.assert_git_works(flags);
            }
            fixture.assert_protected(flags, &["ws/.git/config", "ws/.git/HEAD"]);
        });
        if !has_git_version(54) {
            continue;
        }
        with_newest_git("outside", |fixture, flags| {
            fixture.run_on_host(&format!("mkdir ../refs; GIT_REFERENCE_BACKEND={format}://$1/refs git init -q -b main; {FIRST_COMMIT}; git worktree add -q ../linked"));
            for work_tree in ["ws", "linked"] {
                fixture.set_cwd(work_tree);
                assert_needs_grant(fixture, flags, "--write", "refs");
            }
            fixture.assert_protected(&[flags, &["--write", "../refs"]].concat(), &["refs/HEAD"]);
        });
    }
}

#[test]
fn an_enclosing_repository_and_a_local_remote_are_protected() {
    with_newest_git("ws", |fixture, flags| {
        fixture.run_on_host("git config core.hooksPath inner/h; git init -q --bare ../remote.git; git clone -q . inner");
        fixture.set_cwd("ws/inner");
        fixture.run_on_host("git remote set-url origin ../../remote");
        let flags = [flags, &["--write", "../.."]].concat();
        fixture.run_in_jail(&flags, "git push -q origin HEAD").expect_success();
        let paths = ["ws/inner/h/pre-commit", "ws/.git/config", "remote.git/hooks/pre-receive"];
        fixture.assert_protected(&flags, &paths);
    });
}
