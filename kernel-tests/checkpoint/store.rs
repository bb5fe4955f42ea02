//! The store: when its checkpoints expire, and who can read them.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use pinfold::checkpoint::{RollbackOptions, RollbackOutcome};

use super::fixture::{for_each_fixture, with_one_fixture};
use crate::support::SECRET;

#[test]
fn retention_starts_when_the_recording_ends() {
    with_one_fixture(|fixture| {
        let retention = Duration::from_hours(1);
        let store = fixture.store().retention(retention);
        let recording = store.begin(&fixture.scratch.workspace, "task").unwrap();
        let time_before_finish = SystemTime::now();
        let expiry_time = recording.finish().unwrap().expiry_time();
        assert!(expiry_time >= time_before_finish + retention);
        assert!(expiry_time <= SystemTime::now() + retention);
    });
}

#[test]
fn an_expired_checkpoint_is_removed_before_a_change_is_refused() {
    with_one_fixture(|fixture| {
        let contents = "x".repeat(60_000);
        fixture.scratch.write_file("ws/first", &contents).write_file("ws/second", &contents);
        let store = fixture.store().retention(Duration::ZERO);
        let recording = store.begin(&fixture.scratch.workspace, "expired").unwrap();
        let sandbox = fixture.arm.create_sandbox(fixture.scratch.policy().write("."));
        sandbox.checkpoint(&recording).guard().unwrap().write("first", "").unwrap();
        drop(recording);
        assert!(store.list().unwrap()[0].size() >= 60_000);
        fixture.record_script(&["--checkpoint-max-size=100K"], "rm second").expect_success();
    });
}

#[test]
fn a_rollback_saves_what_it_replaces_even_past_the_size_limit() {
    with_one_fixture(|fixture| {
        fixture.record_script(&[], "seq 20000 >output").expect_success();
        let (output, store) = (fixture.scratch.read("ws/output"), fixture.store().max_size(10_000));
        let roll_back = |id: &str| match store.get(id).unwrap().rollback(&RollbackOptions::new()) {
            Ok(RollbackOutcome::Restored(report)) => report,
            outcome => panic!("{outcome:?}"),
        };
        let report = roll_back(&fixture.get_latest_id());
        assert!(!report.is_output_discarded && !fixture.scratch.path("ws/output").exists());
        roll_back(&report.saved_checkpoint.unwrap());
        assert_eq!(fixture.scratch.read("ws/output"), output);
    });
}

#[test]
fn a_store_that_is_first_used_during_the_run_cannot_be_read() {
    let with_deny = ["--read=.", "--deny=secret"];
    for extra_flags in [&[][..], &["--write=~"], &with_deny, &["--write=.", "--deny=secret"]] {
        for_each_fixture(|fixture| {
            fixture.scratch.write_file("ws/secret", SECRET).write_file("home/control", "control");
            let home = fixture.scratch.home.display();
            let read_flag = format!("--read={home}");
            let mut reader = fixture
                .arm
                .build_command(&fixture.scratch, &[&[&*read_flag], extra_flags].concat())
                .env("XDG_STATE_HOME", &fixture.state_home)
                .args(["sh", "-c", "echo started; read path; cat \"$0/control\" \"$path\""])
                .arg(&fixture.scratch.home)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            let mut lines = BufReader::new(reader.stdout.take().unwrap()).lines();
            assert_eq!(lines.next().unwrap().unwrap(), "started");

            fixture.record_script(&[], "echo new >secret").expect_success();
            let data = fixture.store().directory().join(fixture.get_latest_id()).join("data");
            assert_eq!(std::fs::read_to_string(&data).unwrap(), SECRET);
            writeln!(reader.stdin.take().unwrap(), "{}", data.display()).unwrap();
            assert_eq!(lines.map(Result::unwrap).collect::<Vec<_>>(), ["control"]);
            assert!(!reader.wait().unwrap().success());
        });
    }
}
