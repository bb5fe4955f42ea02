//! The store's size limit, its retention, and a full disk.

use std::time::Duration;

use serde_json::Value;

use super::fixture::{CheckpointFixture, for_each_fixture, with_one_fixture};
use super::property::take_seeds;
use super::snapshot::{assert_identical, compare_snapshots};
use crate::support::for_each_broker_arm;
use crate::support::run_isolated_with_mounts;
use crate::support::{CommandOutput, ScopedMount, is_in_vm};

#[test]
fn a_change_past_the_size_limit_fails_with_a_message_and_changes_nothing() {
    for_each_fixture(|fixture| {
        fixture
            .scratch
            .write_file("ws/first", "1".repeat(60_000))
            .write_file("ws/second", "2".repeat(60_000));
        let (before, limit) = (fixture.snapshot(), ["--checkpoint-max-size=100K"]);
        fixture.record_script(&limit, "rm first").expect_success();
        let message =
            fixture.record_script(&limit, "echo run >second || rm second").expect_failure();
        assert!(
            message.contains("uota exceeded") && message.contains("refused 2 changes"),
            "{message}"
        );
        assert!(
            message.contains("ws/second") && message.contains("limit of 102400 bytes"),
            "{message}"
        );
        assert_eq!(fixture.scratch.read("ws/second").len(), 60_000);
        fixture.run_pinfold(&["rollback"]).expect_success();
        fixture.assert_rollback_restores(&before, "");
        fixture.record_script(&limit, "rm second").expect_success();
    });
}

#[test]
fn checkpoints_are_removed_when_they_expire_or_are_pruned() {
    with_one_fixture(|fixture| {
        let list_commands = || {
            let list: Vec<Value> = serde_json::from_str(
                &fixture.run_pinfold(&["checkpoints", "list", "--json"]).expect_success(),
            )
            .unwrap();
            list.iter()
                .map(|checkpoint| checkpoint["command"].as_str().unwrap().to_owned())
                .collect::<Vec<_>>()
        };
        fixture.record_script(&[], ": kept").expect_success();
        drop(
            fixture
                .store()
                .retention(Duration::ZERO)
                .begin(&fixture.scratch.workspace, "expired")
                .unwrap(),
        );
        assert_eq!(list_commands(), ["expired", "sh -ec : kept"]);
        fixture.record_script(&["--checkpoint-retention=1h"], ": \x1b[2J").expect_success();
        assert_eq!(list_commands(), ["sh -ec : \x1b[2J", "sh -ec : kept"]);
        let newest = fixture.store().list().unwrap().remove(0);
        let lifetime = newest.expiry_time().duration_since(newest.start_time()).unwrap();
        assert!((Duration::from_hours(1)..Duration::from_hours(2)).contains(&lifetime));
        assert!(
            fixture
                .run_pinfold(&["checkpoints", "list"])
                .expect_success()
                .contains(r"sh -ec : \x1b[2J")
        );

        assert_eq!(
            fixture.run_pinfold(&["checkpoints", "prune"]).expect_success(),
            "removed 0 checkpoints\n"
        );
        assert_eq!(
            fixture.run_pinfold(&["checkpoints", "prune", newest.id()]).expect_success(),
            "removed 1 checkpoint\n"
        );
        let _recording = fixture.store().begin(&fixture.scratch.workspace, "in use").unwrap();
        fixture.run_pinfold(&["checkpoints", "prune", "--all"]).expect_success();
        assert_eq!(list_commands(), ["in use"]);
    });
}

#[test]
fn a_run_that_fills_the_stores_disk_rolls_back_while_it_is_full() {
    run_isolated_with_mounts(|| {
        let (mut next_seed, mut refusals) = (500_000, Vec::new());
        for_each_broker_arm(|arm| {
            for seed in take_seeds(&mut next_seed, 4).step_by(if is_in_vm() { 2 } else { 1 }) {
                let fixture = CheckpointFixture::new(arm);
                fixture.populate(seed);
                let before = fixture.snapshot();
                let options =
                    std::ffi::CString::new(format!("size={}k", 12 + 8 * (seed % 4))).unwrap();
                std::fs::create_dir_all(&fixture.state_home).unwrap();
                let _mount = ScopedMount::tmpfs(&fixture.state_home, &options);

                let run = CommandOutput::capture(&mut fixture.build_workload(seed + 1, 600));
                refusals.push(run.stderr.contains("No space left on device"));
                run.expect_success();
                assert!(std::fs::write(fixture.state_home.join("filler"), [1; 64 << 10]).is_err());
                assert_eq!(
                    fixture.read_json_diff(),
                    compare_snapshots(&before, &fixture.snapshot()),
                    "seed {seed}"
                );
                let rollback = fixture.run_pinfold(&["rollback"]);
                assert!(
                    rollback.code == Some(0) && rollback.stderr.contains("discarded"),
                    "seed {seed}: {rollback:#?}"
                );
                assert_identical(&before, &fixture.snapshot(), &format!("seed {seed}"));
            }
        });
        assert!(refusals.is_empty() || refusals.contains(&true));
    });
}

#[test]
fn a_forced_rollback_changes_nothing_if_it_cannot_save_a_later_edit() {
    run_isolated_with_mounts(|| {
        with_one_fixture(|fixture| {
            std::fs::create_dir_all(&fixture.state_home).unwrap();
            let _mount = ScopedMount::tmpfs(&fixture.state_home, c"size=64k");
            fixture.record_script(&[], "touch edited other").expect_success();
            fixture.scratch.write_file("ws/edited", "host".repeat(100_000));
            let edited = fixture.snapshot();
            let message = fixture.run_pinfold(&["rollback", "--force"]).expect_refusal();
            assert!(message.contains("save the conflicting path"), "{message}");
            assert_identical(&edited, &fixture.snapshot(), "");
        });
    });
}
