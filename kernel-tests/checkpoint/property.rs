//! Random file operations in a jail, checked against independent snapshots of the tree.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};

use pinfold::checkpoint::{RollbackOptions, RollbackOutcome};

use super::fixture::{CheckpointFixture, with_one_fixture};
use super::snapshot::{Snapshot, assert_identical, compare_snapshots};
use crate::support::CommandOutput;
use crate::support::for_each_broker_arm;
use crate::support::scale_for_vm;

/// `count` seeds, or as many as `PINFOLD_TEST_SEEDS` says. Each call returns new ones.
pub fn take_seeds(next_seed: &mut usize, count: usize) -> std::ops::Range<usize> {
    let configured = std::env::var("PINFOLD_TEST_SEEDS").map(|text| text.parse().unwrap());
    let start = *next_seed;
    *next_seed += configured.unwrap_or(scale_for_vm(count).max(2));
    start..*next_seed
}

/// Records a workload, and checks its diff. Returns the tree before and after it.
fn record_workload(fixture: &CheckpointFixture, seed: usize) -> [Snapshot; 2] {
    let before = fixture.snapshot();
    let run = CommandOutput::capture(&mut fixture.build_workload(seed, 60));
    assert_eq!(run.stderr, "", "seed {seed}");
    assert!(run.expect_success().trim().parse::<usize>().unwrap() > 0, "seed {seed}");
    let after = fixture.snapshot();
    assert_eq!(fixture.read_json_diff(), compare_snapshots(&before, &after), "seed {seed}");
    [before, after]
}

#[test]
fn diff_matches_the_trees_and_runs_roll_back_newest_first() {
    let mut next_seed = 0;
    for_each_broker_arm(|arm| {
        for seed in take_seeds(&mut next_seed, 12) {
            let fixture = CheckpointFixture::for_seed(arm, seed);
            fixture.populate(seed);
            let originals = [1, 2].map(|run| record_workload(&fixture, seed + run * 1_000_000));
            for [before, _] in originals.iter().rev() {
                fixture.assert_rollback_restores(before, &format!("seed {seed}"));
            }
        }
    });
}

#[test]
fn rolling_back_a_rollback_restores_the_runs_result() {
    with_one_fixture(|template| {
        for seed in take_seeds(&mut 100_000, 12) {
            let fixture = CheckpointFixture::for_seed(&template.arm, seed);
            fixture.populate(seed);
            let [before, mut after] = record_workload(&fixture, seed + 1);
            fixture.assert_rollback_restores(&before, &format!("seed {seed}"));
            fixture.run_pinfold(&["rollback", &fixture.get_latest_id()]).expect_success();
            let mut actual = fixture.snapshot();
            // Link counts include the store's hard links.
            after.values_mut().chain(actual.values_mut()).for_each(|node| node.hard_link.1 = 0);
            assert_identical(&after, &actual, &format!("seed {seed}"));
        }
    });
}

/// Abandons the rollback at up to three random steps, and then lets it complete.
fn roll_back_with_interruptions(
    fixture: &CheckpointFixture,
    id: &str,
    options: &RollbackOptions,
    rng: &mut fastrand::Rng,
) {
    let step_limit = 8 * fixture.store().get(id).unwrap().diff().unwrap().changes().len() + 1;
    for step_count in
        [rng.usize(..step_limit), rng.usize(..step_limit), rng.usize(..step_limit), usize::MAX]
    {
        let remaining = AtomicUsize::new(step_count);
        let store = fixture.store().on_progress(move |_| {
            if remaining.fetch_sub(1, Ordering::SeqCst) == 0 {
                resume_unwind(Box::new(()));
            }
        });
        let checkpoint = store.get(id).unwrap();
        if let Ok(outcome) = catch_unwind(AssertUnwindSafe(|| checkpoint.rollback(options))) {
            assert!(matches!(outcome, Ok(RollbackOutcome::Restored(_))), "{outcome:#?}");
            return;
        }
    }
}

#[test]
fn an_interrupted_rollback_of_one_path_and_then_of_the_rest_restores_the_tree() {
    with_one_fixture(|template| {
        for seed in take_seeds(&mut 200_000, 16) {
            println!("seed {seed}");
            let (fixture, rng) = (
                CheckpointFixture::for_seed(&template.arm, seed),
                &mut fastrand::Rng::with_seed(seed as u64),
            );
            fixture.populate(seed);
            let [before, after] = record_workload(&fixture, seed + 1);
            let (id, changes) = (fixture.get_latest_id(), compare_snapshots(&before, &after));
            if let Some(path) =
                rng.choice(changes.keys()).filter(|path| seed % 4 < 2 && path.iter().count() > 0)
            {
                let options = RollbackOptions::new().path(fixture.scratch.workspace.join(path));
                roll_back_with_interruptions(&fixture, &id, &options, rng);
                let remaining = compare_snapshots(&before, &fixture.snapshot());
                assert!(
                    !remaining.keys().any(|other| other.starts_with(path)),
                    "{path:?}: {remaining:?}"
                );
                roll_back_with_interruptions(&fixture, &id, &RollbackOptions::new(), rng);
                assert_eq!(compare_snapshots(&before, &fixture.snapshot()), [].into());
            } else {
                roll_back_with_interruptions(&fixture, &id, &RollbackOptions::new(), rng);
                assert_identical(&before, &fixture.snapshot(), "");
            }
        }
    });
}
