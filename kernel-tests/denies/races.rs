//! TOCTOU races: a second thread changes the target of a system call while the broker checks it.

use std::process::Command;

use crate::support::{
    CommandOutput, Scratch, build_jailed_probe, build_unconfined_probe, create_tree,
    for_each_broker_arm, get_available_arms, is_in_vm, snapshot_tree,
};

/// Runs the probe's `race`. Returns how often it accessed the denied path, and whether that path
/// changed.
fn run_race(
    race: &str,
    attempt_count: usize,
    probe: impl Fn(&Scratch) -> Command,
) -> (usize, bool) {
    let scratch = create_tree(&["no/f"]);
    let before = snapshot_tree(&scratch.write_file("ws/ok/f", "ok").path("ws/no"));
    let counts =
        CommandOutput::capture(probe(&scratch).args(["race", race, &attempt_count.to_string()]))
            .expect_success();
    let (_, denied_count) = counts.trim().split_once(' ').unwrap();
    (denied_count.parse().unwrap(), snapshot_tree(&scratch.path("ws/no")) != before)
}

/// Asserts that each of `races` reaches the denied path unconfined, and never in a jail.
/// `attempt_count` is divided among the races and the arms.
fn assert_races_are_blocked(races: &[&str], attempt_count: usize) {
    let attempt_count = match is_in_vm() {
        // A guest has one processor, so each attempt waits for the other thread's time slice.
        true => 25,
        false => attempt_count.div_ceil(races.len() * get_available_arms().len().max(1)),
    };
    for race in races {
        assert_ne!(
            run_race(race, 0, build_unconfined_probe).0,
            0,
            "{race} never reaches the denied path, even unconfined"
        );
        for_each_broker_arm(|arm| {
            let jail = |scratch: &Scratch| {
                build_jailed_probe(arm, scratch, "--write . --deny no/f --deny no/n")
            };
            assert_eq!(run_race(race, attempt_count, jail), (0, false), "{race}");
        });
    }
}

#[test]
fn rewriting_the_path_argument_never_bypasses_a_deny() {
    assert_races_are_blocked(&["open-rewritten", "mkdir-rewritten", "chmod-rewritten"], 100_000);
}

#[test]
fn swapping_symlinks_never_bypasses_a_deny() {
    assert_races_are_blocked(
        &["open-last-link", "open-file-or-link", "open-ancestor-link", "mkdir-ancestor-link"],
        100_000,
    );
}

#[test]
fn swapping_the_base_directory_never_bypasses_a_deny() {
    assert_races_are_blocked(&["open-descriptor", "open-directory", "bind-descriptor"], 12_000);
}
