//! An absent write grant that ends in a slash is created before the command starts, and persists
//! after the run.

use std::sync::Once;
use std::time::{Duration, UNIX_EPOCH};
use std::{assert_matches, fs};

use pinfold::{Error, Refusal, Step};

use crate::support::{
    CommandOutput, JOURNAL_FLAG, Scratch, build_pinfold_command, filter_events, for_each_arm,
    get_best_arm, get_waiver_flags, scale_for_vm, take_journal,
};

fn count_entries(scratch: &Scratch) -> usize {
    fs::read_dir(&scratch.workspace).unwrap().count()
}

#[test]
fn a_slash_grant_is_created_as_a_directory_that_persists() {
    for_each_arm(&[], |arm| {
        for (grant, name) in [("out/", "out"), ("out/**", "out"), ("a/b.d/", "a/b.d")] {
            let scratch = Scratch::new();
            let script = format!("test -d {name} && mkdir -p {name}");
            let output = arm.run_shell(&scratch, &["--write", grant], &script);
            assert_eq!(output.stderr, "");
            output.expect_success();
            let mtime = fs::metadata(scratch.workspace.join(name)).unwrap().modified().unwrap();
            assert!(mtime > UNIX_EPOCH + Duration::from_secs(1));
        }
    });
}

#[test]
fn nested_slash_grants_are_each_created_and_journaled() {
    for_each_arm(&[], |arm| {
        let scratch = Scratch::new();
        let flags = ["--write=.", "--write=out/deep/", "--write=out/", JOURNAL_FLAG];
        arm.run_shell(&scratch, &flags, "test -d out/deep").expect_success();
        assert_eq!(filter_events(&take_journal(&scratch), "fs.created").len(), 2);
    });
}

#[test]
fn nothing_is_created_unless_a_command_is_spawned() {
    let scratch = Scratch::new();
    CommandOutput::capture(
        build_pinfold_command(&scratch).args(["check", "--write=out/"]).args(get_waiver_flags()),
    )
    .expect_success();
    CommandOutput::capture(build_pinfold_command(&scratch).args([
        "why",
        "write",
        "out/f",
        "--write=out/",
    ]))
    .expect_success();
    let missing = CommandOutput::capture(
        get_best_arm().build_command(&scratch, &["--write=out/"]).arg("no-such-program"),
    );
    assert_eq!(missing.code, Some(127));
    let sandbox = get_best_arm().create_sandbox(scratch.policy().write("out/"));
    let _plan_and_guard = (sandbox.check().unwrap(), sandbox.guard().unwrap());
    assert_eq!(count_entries(&scratch), 0);
}

#[test]
fn a_symlink_created_before_the_directory_is_refused() {
    for_each_arm(&[], |arm| {
        for grant in ["out/", "out/deep/"] {
            let scratch = Scratch::new();
            let (symlink, once) = (scratch.path("ws/out"), Once::new());
            let sandbox = arm.create_sandbox(scratch.policy().write(grant)).on_step(move |step| {
                if step == Step::Planned {
                    once.call_once(|| std::os::unix::fs::symlink("../outside", &symlink).unwrap());
                }
            });
            let result = sandbox.command("true").status();
            assert_matches!(result, Err(Error::Refused(Refusal::Replaced { .. })));
            assert!(!scratch.path("outside/deep").exists());
        }
    });
}

#[test]
fn concurrent_runs_share_one_absent_grant() {
    for_each_arm(&[], |arm| {
        for _ in 0..scale_for_vm(15) {
            let scratch = Scratch::new();
            let sandbox = arm.create_sandbox(scratch.policy().write("out/deep/"));
            let file = scratch.path("ws/out/deep/f");
            std::thread::scope(|scope| {
                for program in ["true", "true", "touch"] {
                    let mut command = sandbox.command(program);
                    command.arg(&file);
                    scope.spawn(move || assert!(command.status().unwrap().success()));
                }
            });
            assert!(file.exists());
        }
    });
}
