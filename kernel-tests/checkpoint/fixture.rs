//! A project and a store, driven through the `pinfold` command.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use pinfold::checkpoint::Store;
use serde_json::Value;

use super::snapshot::{Snapshot, assert_identical, take_snapshot, unlock_directories};
use crate::support::Scratch;
use crate::support::{
    AvailableArm, CommandOutput, build_pinfold_command, build_unconfined_command,
    for_each_broker_arm, get_probe_path,
};

pub struct CheckpointFixture {
    pub scratch: Scratch,
    pub arm: AvailableArm,
    pub state_home: PathBuf,
    _other_filesystem: Option<Scratch>,
}

pub fn for_each_fixture(mut test: impl FnMut(CheckpointFixture)) {
    for_each_broker_arm(|arm| test(CheckpointFixture::new(arm)));
}

/// For behaviour that does not depend on the arm.
pub fn with_one_fixture(test: impl FnOnce(CheckpointFixture)) {
    let mut test = Some(test);
    for_each_broker_arm(|arm| {
        test.take().into_iter().for_each(|test| test(CheckpointFixture::new(arm)))
    });
}

impl CheckpointFixture {
    pub fn new(arm: &AvailableArm) -> CheckpointFixture {
        CheckpointFixture::with_scratch(arm, Scratch::new())
    }

    pub fn with_scratch(arm: &AvailableArm, scratch: Scratch) -> CheckpointFixture {
        let state_home = scratch.home.join(".local/state");
        CheckpointFixture { scratch, arm: arm.clone(), state_home, _other_filesystem: None }
    }

    /// For odd seeds the store is on another filesystem, where nothing can be saved by hard link.
    pub fn for_seed(arm: &AvailableArm, seed: usize) -> CheckpointFixture {
        let mut fixture = CheckpointFixture::new(arm);
        if seed % 2 == 1 {
            let other = Scratch::new_in("/dev/shm");
            (fixture.state_home, fixture._other_filesystem) = (other.path("state"), Some(other));
        }
        fixture
    }

    pub fn store(&self) -> Store {
        Store::new(self.state_home.join("pinfold/checkpoints"))
    }

    pub fn snapshot(&self) -> Snapshot {
        take_snapshot(&self.scratch.workspace)
    }

    /// `pinfold run --checkpoint --write .` with `flags`, up to and including `--`.
    pub fn build_run(&self, flags: &[&str]) -> Command {
        let mut command = self
            .arm
            .build_command(&self.scratch, &[&["--checkpoint", "--write=."], flags].concat());
        command.env("XDG_STATE_HOME", &self.state_home);
        command
    }

    pub fn record_script(&self, flags: &[&str], script: &str) -> CommandOutput {
        CommandOutput::capture(self.build_run(flags).args(["sh", "-ec", script]))
    }

    pub fn run_on_host(&self, script: &str) -> String {
        CommandOutput::capture(build_unconfined_command(&self.scratch, "sh").args(["-ec", script]))
            .expect_success()
    }

    pub fn populate(&self, seed: usize) {
        CommandOutput::capture(build_unconfined_command(&self.scratch, get_probe_path()).args([
            "populate",
            &seed.to_string(),
            "80",
        ]))
        .expect_success();
    }

    pub fn build_workload(&self, seed: usize, operation_count: usize) -> Command {
        let mut command = self.build_run(&[&format!("--read={}", get_probe_path().display())]);
        command.arg(get_probe_path()).args([
            "workload",
            &seed.to_string(),
            &operation_count.to_string(),
        ]);
        command
    }

    pub fn build_pinfold(&self, args: &[&str]) -> Command {
        let mut command = build_pinfold_command(&self.scratch);
        command.args(args).env("XDG_STATE_HOME", &self.state_home);
        command
    }

    pub fn run_pinfold(&self, args: &[&str]) -> CommandOutput {
        CommandOutput::capture(&mut self.build_pinfold(args))
    }

    pub fn get_latest_id(&self) -> String {
        self.store().list().unwrap()[0].id().into()
    }

    /// `diff --json`, in the form of `compare_snapshots`.
    pub fn read_json_diff(&self) -> BTreeMap<PathBuf, (String, bool)> {
        let diff: Value =
            serde_json::from_str(&self.run_pinfold(&["diff", "--json"]).expect_success()).unwrap();
        let convert = |change: &Value| {
            let path = Path::new(change["path"].as_str().unwrap())
                .strip_prefix(&self.scratch.workspace)
                .unwrap();
            (
                path.into(),
                (change["op"].as_str().unwrap().into(), change["content_changed"] == true),
            )
        };
        diff["changes"].as_array().unwrap().iter().map(convert).collect()
    }

    #[track_caller]
    pub fn assert_rollback_restores(&self, expected: &Snapshot, context: &str) {
        let rollback = self.run_pinfold(&["rollback"]);
        assert_eq!(rollback.code, Some(0), "{context}: {rollback:#?}");
        assert_identical(expected, &self.snapshot(), context);
    }
}

impl Drop for CheckpointFixture {
    fn drop(&mut self) {
        unlock_directories(&self.scratch.root);
    }
}
