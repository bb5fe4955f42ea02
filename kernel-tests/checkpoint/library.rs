//! Checkpoints through the library: commands and guards that share one recording.

use pinfold::checkpoint::{RollbackOptions, RollbackOutcome, State};

use super::fixture::{for_each_fixture, with_one_fixture};
use super::snapshot::{assert_identical, compare_snapshots};

#[test]
fn commands_and_a_guard_share_one_checkpoint() {
    for_each_fixture(|fixture| {
        fixture.run_on_host("mkdir -p tree/inner moved; echo original | tee written replaced shared linked tree/inner/file moved/file");
        let before = fixture.snapshot();
        let recording = fixture.store().begin(&fixture.scratch.workspace, "task").unwrap();
        let sandbox =
            fixture.arm.create_sandbox(fixture.scratch.policy().write(".")).checkpoint(&recording);
        let run_script = |script: &str| {
            let mut command = sandbox.command("sh");
            command
                .args(["-ec", script])
                .current_dir(&fixture.scratch.workspace)
                .output()
                .unwrap()
                .status
                .success()
        };
        let guard = sandbox.guard().unwrap();
        assert!(run_script("echo first >>shared"));
        guard.write("written", "guard").unwrap();
        guard.write("shared", "guard").unwrap();
        guard.write_atomic("replaced", "guard").unwrap();
        guard.create_dir_all("new/inner").unwrap();
        guard.write("new/inner/file", "guard").unwrap();
        guard.symlink("written", "symlink").unwrap();
        guard.hard_link("linked", "new/link").unwrap();
        guard.rename("moved", "new/moved").unwrap();
        guard.remove_dir_all("tree").unwrap();
        assert!(run_script("echo second | tee new/link new/moved/file"));

        let live = fixture.store().get(recording.id()).unwrap();
        let expected_paths: Vec<_> =
            compare_snapshots(&before, &fixture.snapshot()).into_keys().collect();
        assert_eq!(
            (live.state(), live.diff().unwrap().changes().len()),
            (State::Recording, expected_paths.len())
        );
        let checkpoint = recording.finish().unwrap();
        let diff = checkpoint.diff().unwrap();
        let shared = diff.changes().iter().find(|change| change.path.ends_with("shared")).unwrap();
        assert_eq!(diff.read_before(shared).unwrap().unwrap(), b"original\n");
        assert_eq!(diff.read_after(shared).unwrap().unwrap(), b"guard");

        let outcome = checkpoint.rollback(&RollbackOptions::new()).unwrap();
        assert!(matches!(outcome, RollbackOutcome::Restored(_)), "{outcome:?}");
        assert_identical(&before, &fixture.snapshot(), "");
    });
}

#[test]
fn nothing_changes_through_a_finished_recording_and_the_guard_cannot_reach_the_store() {
    with_one_fixture(|fixture| {
        fixture.scratch.write_file("ws/file", "original");
        let recording = fixture.store().begin(&fixture.scratch.workspace, "task").unwrap();
        let sandbox = fixture
            .arm
            .create_sandbox(fixture.scratch.policy().write(".").write("~"))
            .checkpoint(&recording);
        let guard = sandbox.guard().unwrap();
        guard.write("~/control", "").unwrap();
        let log = fixture.store().directory().join(recording.id()).join("log");
        assert!(guard.read(log).unwrap_err().denial().is_some());

        recording.finish().unwrap();
        assert!(
            guard
                .write("file", "late")
                .unwrap_err()
                .to_string()
                .contains("the checkpoint is finished")
        );
        assert!(
            sandbox
                .command("true")
                .status()
                .unwrap_err()
                .to_string()
                .contains("the checkpoint is finished")
        );
        assert_eq!(fixture.scratch.read("ws/file"), "original");
    });
}
