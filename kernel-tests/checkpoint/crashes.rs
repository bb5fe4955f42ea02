//! `SIGKILL` of each process, at points spread over its work.

use std::fs;
use std::io::Read;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use pinfold::checkpoint::State;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::fixture::{CheckpointFixture, with_one_fixture};
use super::property::take_seeds;
use super::snapshot::{assert_identical, compare_snapshots};
use crate::support::for_each_broker_arm;
use crate::support::{CommandOutput, TEST_TIMEOUT, list_children};

/// The engine and its descendants, down to the command.
fn list_process_chain(engine: &Child) -> Vec<Pid> {
    let find_child = |&parent: &Pid| list_children(parent).first().copied();
    std::iter::successors(Some(Pid::from_child(engine)), find_child).collect()
}

fn measure_log(fixture: &CheckpointFixture) -> u64 {
    let checkpoints = fs::read_dir(fixture.store().directory()).into_iter().flatten().flatten();
    checkpoints
        .filter_map(|entry| fs::metadata(entry.path().join("log")).ok())
        .map(|log| log.len())
        .sum()
}

/// Polls without sleeping long, so that the kill lands soon after `condition` becomes true.
fn poll_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TEST_TIMEOUT, "the condition never became true");
        std::thread::sleep(Duration::from_micros(100));
    }
}

#[test]
fn a_run_rolls_back_after_its_command_stage_or_engine_is_killed() {
    let mut next_seed = 300_000;
    for_each_broker_arm(|arm| {
        for seed in take_seeds(&mut next_seed, 6).chain(take_seeds(&mut next_seed, 6)) {
            let fixture = CheckpointFixture::for_seed(arm, seed);
            fixture.populate(seed);
            let before = fixture.snapshot();
            let mut run = fixture.build_workload(seed + 1, 200_000);
            let mut engine = run.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
            poll_until(|| measure_log(&fixture) > 500);
            let chain = list_process_chain(&engine);
            let victim = [chain[0], chain[chain.len() - 2], chain[chain.len() - 1]][seed % 3];
            let pidfd = pidfd_open(victim, PidfdFlags::empty()).unwrap();
            std::thread::sleep(Duration::from_micros(
                fastrand::Rng::with_seed(seed as u64).u64(..20_000),
            ));
            pidfd_send_signal(pidfd, Signal::KILL).unwrap();
            // The pipe ends when the command has.
            engine.stdout.take().unwrap().read_to_end(&mut Vec::new()).unwrap();
            assert!(!engine.wait().unwrap().success());
            let context = format!("seed {seed}, victim {victim} of {chain:?}");
            if fixture.store().list().unwrap().is_empty() {
                // A run that fails before it changes anything keeps no checkpoint.
                assert_eq!(before, fixture.snapshot(), "{context}");
                continue;
            }
            poll_until(|| fixture.store().list().unwrap()[0].state() == State::Recorded);

            assert_eq!(
                fixture.read_json_diff(),
                compare_snapshots(&before, &fixture.snapshot()),
                "{context}"
            );
            fixture.assert_rollback_restores(&before, &context);
        }
    });
}

#[test]
fn a_killed_rollback_can_be_repeated() {
    with_one_fixture(|template| {
        let mut interruption_count = 0;
        for seed in take_seeds(&mut 400_000, 16) {
            let fixture = CheckpointFixture::for_seed(&template.arm, seed);
            fixture.populate(seed);
            let before = fixture.snapshot();
            CommandOutput::capture(&mut fixture.build_workload(seed + 1, 150)).expect_success();
            let (id, mut rng) = (fixture.get_latest_id(), fastrand::Rng::with_seed(seed as u64));
            for _ in 0..3 {
                // The rollback's own log grows with each step.
                let threshold = measure_log(&fixture) + rng.u64(200..4000);
                let mut rollback = fixture
                    .build_pinfold(&["rollback", &id])
                    .stdout(Stdio::null())
                    .spawn()
                    .unwrap();
                poll_until(|| {
                    measure_log(&fixture) > threshold || rollback.try_wait().unwrap().is_some()
                });
                rollback.kill().and_then(|()| rollback.wait()).unwrap();
                interruption_count +=
                    usize::from(fixture.store().get(&id).unwrap().state() == State::RollingBack);
            }
            let rollback = fixture.run_pinfold(&["rollback", &id]);
            assert_eq!(rollback.code, Some(0), "seed {seed}: {rollback:#?}");
            assert_identical(&before, &fixture.snapshot(), &format!("seed {seed}"));
        }
        assert!(interruption_count > 0);
    });
}

#[test]
fn a_temporary_mode_that_a_killed_process_left_is_reset() {
    with_one_fixture(|fixture| {
        fixture.run_on_host("echo text >file; chmod 200 file");
        let before = fixture.snapshot();
        fixture.record_script(&[], "rm file").expect_success();
        let store = fixture.store().directory().display().to_string();
        let script = format!("find '{store}' -type f -perm 200 -print -exec chmod 600 {{}} +");
        assert_eq!(fixture.run_on_host(&script).lines().count(), 1);
        fixture.assert_rollback_restores(&before, "after the chmod");
    });
}

#[test]
fn an_edit_made_long_after_the_engine_was_killed_is_a_conflict() {
    with_one_fixture(|fixture| {
        fixture.scratch.write_file("ws/file", "original");
        let mut engine = fixture
            .build_run(&[])
            .args(["sh", "-c", "echo run >file; exec sleep 60"])
            .spawn()
            .unwrap();
        poll_until(|| fixture.scratch.read("ws/file") == "run\n");
        engine.kill().and_then(|()| engine.wait()).unwrap();
        // Longer than the heartbeat's timeout.
        std::thread::sleep(Duration::from_millis(2100));
        fixture.scratch.write_file("ws/file", "host");
        assert!(
            fixture
                .run_pinfold(&["rollback"])
                .expect_failure()
                .contains("file: changed by another process")
        );
        fixture.run_pinfold(&["rollback", "--force"]).expect_success();
        assert_eq!(fixture.scratch.read("ws/file"), "original");
    });
}

#[test]
fn a_damaged_copy_is_never_restored_and_a_damaged_log_is_an_error() {
    with_one_fixture(|fixture| {
        fixture.scratch.write_file("ws/file", "original");
        fixture.record_script(&[], "echo run >file").expect_success();
        let directory = fixture.store().directory().join(fixture.get_latest_id());
        fs::write(directory.join("data"), "\0".repeat(8)).unwrap();
        let message = fixture.run_pinfold(&["rollback"]).expect_failure();
        assert!(message.contains("file: its original contents are not available"), "{message}");

        let log = fs::read(directory.join("log")).unwrap();
        fs::write(directory.join("log"), &log[..log.len() - 1]).unwrap();
        assert!(
            fixture
                .run_pinfold(&["rollback"])
                .expect_refusal()
                .contains("the checkpoint is corrupt")
        );
        assert_eq!(fixture.scratch.read("ws/file"), "run\n");

        fs::write(directory.join("log"), [&log[..], b"torn tail"].concat()).unwrap();
        fs::write(directory.join("data"), "original").unwrap();
        fixture.run_pinfold(&["rollback"]).expect_success();
        assert_eq!(fixture.scratch.read("ws/file"), "original");
    });
}
