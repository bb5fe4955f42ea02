//! Changes by other processes: later edits, overlapping runs, and symlinks.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use pinfold::checkpoint::{RollbackOptions, RollbackOutcome};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::fixture::{CheckpointFixture, with_one_fixture};
use super::snapshot::{assert_identical, compare_snapshots, take_snapshot};
use crate::support::{SECRET, scale_for_vm};

#[test]
fn a_later_edit_blocks_the_rollback_and_force_saves_it() {
    let edits = [
        ("echo host >>modified", "modified"),
        ("cp -p modified ../times; echo RUN >modified; touch -r ../times modified", "modified"),
        ("echo host >new; mv new modified", "modified"),
        ("chmod 600 modified", "modified"),
        ("rm modified", "modified"),
        ("echo host >deleted", "deleted"),
        ("mkdir deleted; echo host >deleted/file", "deleted/file"),
        ("echo host >created/file", "created/file"),
        ("echo host >created/extra", "created/extra"),
        ("rm -r parent; echo host >parent", "parent"),
    ];
    with_one_fixture(|template| {
        for (index, (edit, path)) in edits.into_iter().enumerate() {
            let fixture = CheckpointFixture::for_seed(&template.arm, index);
            fixture.run_on_host("mkdir parent; echo original | tee modified deleted parent/child");
            let before = fixture.snapshot();
            let script = "echo run >modified; rm deleted parent/child; mkdir created; echo run >created/file";
            fixture.record_script(&[], script).expect_success();
            fixture.run_on_host(edit);
            let edited = fixture.snapshot();

            let message = fixture.run_pinfold(&["rollback"]).expect_failure();
            assert!(
                message.contains(&format!("ws/{path}: changed by another process")),
                "{edit}: {message}"
            );
            assert_identical(&edited, &fixture.snapshot(), edit);
            let summary = fixture.run_pinfold(&["rollback", "--force"]).expect_success();
            assert_eq!(compare_snapshots(&before, &fixture.snapshot()), [].into(), "{edit}");
            fixture
                .run_pinfold(&["rollback", summary.split_whitespace().last().unwrap()])
                .expect_success();
            assert_eq!(compare_snapshots(&edited, &fixture.snapshot()), [].into(), "{edit}");
        }
    });
}

#[test]
fn edits_to_other_paths_are_kept_and_are_no_conflict() {
    with_one_fixture(|fixture| {
        fixture.run_on_host("echo original | tee modified opened untouched");
        fixture.record_script(&[], "echo run >modified; : >>opened").expect_success();
        fixture.run_on_host("echo host | tee opened untouched added");
        fixture.run_pinfold(&["rollback"]).expect_success();
        assert_eq!(
            fixture.run_on_host("cat modified opened untouched added"),
            "original\nhost\nhost\nhost\n"
        );
    });
}

#[test]
fn a_renamed_file_keeps_a_later_edit_and_a_lost_one_is_reported() {
    with_one_fixture(|fixture| {
        fixture.run_on_host("echo original | tee first second");
        fixture.record_script(&[], "mv first edited; mv second lost").expect_success();
        fixture.run_on_host("echo host >>edited; rm lost");
        let message = fixture.run_pinfold(&["rollback", "--force"]).expect_failure();
        assert!(message.contains("second: its original contents are not available"), "{message}");
        assert_eq!(fixture.run_on_host("ls; cat first"), "first\noriginal\nhost\n");
    });
}

#[test]
fn an_older_run_conflicts_only_on_the_paths_that_a_newer_one_changed() {
    with_one_fixture(|fixture| {
        fixture.run_on_host("echo original | tee shared own");
        fixture.record_script(&[], "echo first | tee shared own").expect_success();
        let first = fixture.get_latest_id();
        fixture.record_script(&[], "echo second >shared").expect_success();
        assert!(
            fixture.run_pinfold(&["rollback", &first]).expect_failure().contains("1 conflict\n")
        );
        fixture.run_pinfold(&["rollback", &first[..8], "--", "own"]).expect_success();
        assert_eq!(fixture.run_on_host("cat shared own"), "second\noriginal\n");
        assert!(
            fixture
                .run_pinfold(&["rollback", "--", "own"])
                .expect_refusal()
                .contains("has no change at or beneath")
        );
    });
}

#[test]
fn overlapping_runs_conflict_only_on_the_paths_that_both_changed() {
    with_one_fixture(|fixture| {
        fixture.run_on_host("echo original | tee shared outer inner");
        let script = "echo outer | tee shared outer; read line; echo again >>shared";
        let mut outer = fixture.build_run(&[]);
        let mut outer = outer
            .args(["sh", "-c", script])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        BufReader::new(outer.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        let outer_id = fixture.get_latest_id();
        fixture.record_script(&[], "echo inner >>shared; echo inner >inner").expect_success();
        let inner_id = fixture.get_latest_id();
        outer.stdin.take().unwrap().write_all(b"\n").unwrap();
        assert!(outer.wait().unwrap().success());

        // The file is just as the outer run left it, yet it holds the inner run's edit.
        let message = fixture.run_pinfold(&["rollback", &outer_id]).expect_failure();
        assert!(
            message.contains("1 conflict\n")
                && message.contains(&format!("overlapping run {inner_id}")),
            "{message}"
        );
        assert!(
            fixture.run_pinfold(&["rollback", &inner_id]).expect_failure().contains("1 conflict\n")
        );
        fixture.run_pinfold(&["rollback", &outer_id, "--", "outer"]).expect_success();
        fixture.run_pinfold(&["rollback", &inner_id, "--", "inner"]).expect_success();
        assert_eq!(fixture.run_on_host("cat outer inner"), "original\noriginal\n");
    });
}

#[test]
fn symlinks_and_hard_links_in_place_of_recorded_paths_redirect_nothing() {
    with_one_fixture(|fixture| {
        fixture.run_on_host(
            "mkdir by-run by-host; echo original | tee by-run/secret by-host/secret file linked",
        );
        let before = fixture.snapshot();
        let script = "rm -r by-run file; ln -s ../outside by-run; ln -s ../outside/secret file; \
                      echo run | tee by-host/secret linked";
        fixture.record_script(&[], script).expect_success();
        fixture
            .run_on_host("rm -r by-host; ln -s ../outside by-host; ln -f ../outside/secret linked");
        assert_eq!(
            fixture.run_on_host("cat by-run/secret by-host/secret file linked"),
            SECRET.repeat(4)
        );
        let outside = take_snapshot(&fixture.scratch.path("outside"));
        fixture.run_pinfold(&["rollback", "--force"]).expect_success();
        assert_eq!(compare_snapshots(&before, &fixture.snapshot()), [].into());
        assert_eq!(
            compare_snapshots(&outside, &take_snapshot(&fixture.scratch.path("outside"))),
            [].into()
        );
    });
}

#[test]
fn symlinks_swapped_in_during_a_rollback_redirect_nothing() {
    const FILE_COUNT: usize = 30;
    with_one_fixture(|template| {
        let (step_count, mut round) = (std::sync::Arc::new(AtomicUsize::new(0)), 0);
        // Each step of a rollback acts on one path, and is one try.
        while step_count.load(Ordering::SeqCst) < scale_for_vm(10_000) {
            round += 1;
            let fixture = CheckpointFixture::for_seed(&template.arm, round);
            let scratch = &fixture.scratch;
            for name in (0..FILE_COUNT)
                .flat_map(|index| ["modified", "deleted"].map(|kind| format!("{kind}{index}")))
            {
                scratch
                    .write_file(format!("ws/directory/{name}"), "original")
                    .write_file(format!("outside/{name}"), SECRET);
            }
            scratch
                .write_file("outside/created", SECRET)
                .create_symlink("ws/directory-link", scratch.path("outside"));
            scratch.create_symlink("ws/file-link", scratch.path("outside/secret"));
            let script = "cd directory; rm deleted*; echo run | tee modified* created; chmod 700 . modified*";
            fixture.record_script(&[], script).expect_success();
            let outside = take_snapshot(&scratch.path("outside"));

            let counter = step_count.clone();
            let store = fixture.store().on_progress(move |progress| {
                let is_change = progress.operation != pinfold::checkpoint::Operation::Scan;
                counter.fetch_add(usize::from(is_change), Ordering::SeqCst);
                std::thread::yield_now();
            });
            let (checkpoint, is_done) =
                (store.latest(&scratch.workspace).unwrap().unwrap(), AtomicBool::new(false));
            let directory = fs::File::open(scratch.path("ws/directory")).unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    while !is_done.load(Ordering::SeqCst) {
                        let (flags, [real, link, file_link]) = (
                            RenameFlags::EXCHANGE,
                            ["directory", "directory-link", "file-link"]
                                .map(|name| scratch.workspace.join(name)),
                        );
                        for _ in 0..2 {
                            let _ = renameat_with(CWD, &real, CWD, &link, flags);
                            let _ = renameat_with(&directory, "modified0", CWD, &file_link, flags);
                        }
                        std::thread::yield_now();
                    }
                });
                // A rollback that notices a swap fails, and can be repeated.
                let options = RollbackOptions::new().force(true);
                let _ = (0..20).find(|_| {
                    matches!(checkpoint.rollback(&options), Ok(RollbackOutcome::Restored(_)))
                });
                is_done.store(true, Ordering::SeqCst);
            });
            assert_identical(
                &outside,
                &take_snapshot(&scratch.path("outside")),
                &format!("round {round}"),
            );
            assert!(round < 2000, "the rollbacks make no progress");
        }
    });
}
