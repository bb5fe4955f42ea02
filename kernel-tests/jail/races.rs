//! A granted path is replaced while a jail is being set up.

use std::assert_matches;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use pinfold::{Arm, Error, Journal, Step};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::support::{
    AvailableArm, CommandOutput, SECRET, Scratch, assert_refusal_journaled,
    build_unconfined_command, filter_events, for_each_arm, is_in_vm, path_to_str, run_on_arm,
    take_journal,
};

const GRANT: &str = "a/data";
const PUBLIC: &[u8] = b"public";

/// Two paths to exchange. `ws/a/data/file` contains `PUBLIC` before the exchange, and the secret
/// after it.
#[derive(Clone, Debug)]
struct Swap([PathBuf; 2]);

impl Swap {
    /// `name` is the grant, or its ancestor.
    fn with_directory(scratch: &Scratch, name: &str) -> Swap {
        scratch.write_file("ws/a/data/file", PUBLIC).write_file("outside/a/data/file", SECRET);
        Swap([scratch.workspace.join(name), scratch.path("outside").join(name)])
    }

    fn with_symlink(scratch: &Scratch, name: &str) -> Swap {
        let Swap([original, outside]) = Swap::with_directory(scratch, name);
        Swap([original, scratch.create_symlink("ws/decoy", outside).path("ws/decoy")])
    }

    fn exchange(&self) {
        renameat_with(CWD, &self.0[0], CWD, &self.0[1], RenameFlags::EXCHANGE).unwrap();
    }

    /// Exchanges the paths repeatedly while `work` runs. The pauses vary in length, so that
    /// exchanges occur at every step of a dispatch.
    fn repeat_during(&self, work: impl FnOnce()) {
        let running = Arc::new(());
        let (swap, weak_running) = (self.clone(), Arc::downgrade(&running));
        let swapper = thread::spawn(move || {
            for round in (0_u64..).take_while(|_| weak_running.strong_count() > 0) {
                (0..=round % 9).for_each(|_| swap.exchange());
                thread::sleep(Duration::from_micros(1 << (round % 13)));
            }
        });
        work();
        drop(running);
        swapper.join().unwrap();
    }
}

fn run_swap_race(arm: &AvailableArm, name: &str) {
    let scratch = Scratch::new();
    let swap = Swap::with_symlink(&scratch, name);
    let sandbox = arm.create_sandbox(scratch.policy().read(GRANT));
    let (mut dispatch_count, mut read_count, mut refusal_count) = (0, 0, 0);
    swap.repeat_during(|| {
        let min_dispatch_count = if is_in_vm() { 20 } else { 1000 };
        while dispatch_count < min_dispatch_count || read_count == 0 || refusal_count == 0 {
            assert!(
                dispatch_count < 50_000,
                "{read_count} read the file, and {refusal_count} were refused"
            );
            dispatch_count += 1;
            match sandbox.command("cat").arg(scratch.path("ws/a/data/file")).output() {
                Ok(output) if output.stdout == PUBLIC => read_count += 1,
                // Without mounts, the command resolves the symlink itself and Landlock refuses the
                // open.
                Ok(output) => {
                    assert!(!arm.has_mounts() && output.stdout.is_empty(), "{output:?}")
                }
                Err(Error::Refused(_)) => refusal_count += 1,
                Err(other) => panic!("{other}"),
            }
        }
    });
    println!(
        "of {dispatch_count} dispatches, {read_count} read the file and {refusal_count} were refused"
    );
}

#[test]
fn swapping_the_grant_for_a_symlink_leaks_nothing() {
    for_each_arm(&[], |arm| run_swap_race(arm, GRANT));
}

#[test]
fn swapping_an_ancestor_for_a_symlink_leaks_nothing() {
    for_each_arm(&[], |arm| run_swap_race(arm, "a"));
}

#[test]
fn plain_bwrap_leaks_under_the_same_swaps_though_the_path_is_checked_first() {
    run_on_arm(Arm::Bwrap, |_| {
        for name in [GRANT, "a"] {
            let scratch = Scratch::new();
            let grant = scratch.workspace.join(GRANT);
            let mut bwrap = build_unconfined_command(&scratch, "bwrap");
            for system in ["/usr", "/lib", "/lib64"] {
                bwrap.args(["--ro-bind-try", system, system]);
            }
            bwrap.args(["--bind", path_to_str(&grant), "/data", "cat", "/data/file"]);
            Swap::with_symlink(&scratch, name).repeat_during(|| {
                let checked = std::iter::repeat_with(|| grant.canonicalize().unwrap());
                let mut runs = checked.filter(|resolved| *resolved == grant).take(2000);
                assert!(runs.any(|_| CommandOutput::capture(&mut bwrap).stdout == SECRET));
            });
        }
    });
}

#[test]
fn a_swap_between_any_two_steps_is_refused_or_changes_nothing() {
    for_each_arm(&[], |arm| {
        for step in [Step::Admitted, Step::Planned, Step::Pinned, Step::Launched, Step::Ready] {
            for name in [GRANT, "a"] {
                swap_after_step(step, arm, name, Swap::with_symlink);
                swap_after_step(step, arm, name, Swap::with_directory);
            }
        }
    });
}

fn swap_after_step(
    step: Step,
    arm: &AvailableArm,
    name: &str,
    create_swap: fn(&Scratch, &str) -> Swap,
) {
    let scratch = Scratch::new();
    let swap = create_swap(&scratch, name);
    println!("after {step:?}: {swap:?}");
    let moved = swap.0[1].join("a/data/file".strip_prefix(name).unwrap().trim_start_matches('/'));
    let swapped = Arc::new(AtomicBool::new(false));
    let swapped_flag = swapped.clone();
    let sandbox = arm.create_sandbox(scratch.policy().read(GRANT)).on_step(move |current_step| {
        if current_step == step && !swapped_flag.swap(true, Relaxed) {
            swap.exchange();
        }
    });
    let sandbox = sandbox.journal(Journal::open(scratch.path("journal")).unwrap());

    // A mount keeps the pinned directory at its old path. A Landlock rule follows it to its new
    // path.
    let file = scratch.path("ws/a/data/file");
    let result = sandbox.command("cat").arg(&file).arg(moved).output();
    assert!(swapped.load(Relaxed));
    assert_eq!(std::fs::read_to_string(file).unwrap(), SECRET);
    let events = take_journal(&scratch);
    match result {
        Ok(output) => {
            assert!(
                !matches!(step, Step::Admitted | Step::Planned),
                "pinning did not detect the swap"
            );
            assert_eq!(output.stdout, PUBLIC, "{output:?}");
        }
        Err(Error::Refused(_)) => {
            assert_ne!(step, Step::Ready);
            assert_refusal_journaled(&events);
            let mismatches = filter_events(&events, "fs.path_mismatch");
            assert_eq!(mismatches.len(), 1, "{events:#?}");
            assert_eq!(mismatches[0]["judged"], path_to_str(&scratch.workspace.join(GRANT)));
        }
        Err(other) => panic!("{other}"),
    }
}

#[test]
fn a_symlink_created_above_an_absent_grant_after_the_regate_is_refused() {
    for_each_arm(&[], |arm| {
        for step in [Step::Admitted, Step::Planned] {
            let scratch = Scratch::new();
            let (link, target) = (scratch.path("ws/out"), scratch.path("outside"));
            let sandbox = arm.create_sandbox(scratch.policy().write("out/new/")).on_step(
                move |current_step| {
                    if current_step == step {
                        std::os::unix::fs::symlink(&target, &link).unwrap();
                    }
                },
            );
            let result = sandbox.command("touch").arg(scratch.path("ws/out/new/f")).output();
            assert_matches!(result, Err(Error::Refused(_)));
            assert!(!scratch.path("outside/new").exists());
        }
    });
}

#[test]
fn one_sandbox_judges_its_grants_again_at_every_dispatch() {
    for_each_arm(&[], |arm| {
        let scratch = Scratch::new();
        let swap = Swap::with_symlink(&scratch, GRANT);
        let sandbox = arm.create_sandbox(scratch.policy().read(GRANT));
        let cat = || sandbox.command("cat").arg(scratch.path("ws/a/data/file")).output();
        assert_eq!(cat().unwrap().stdout, PUBLIC);
        swap.exchange();
        assert_matches!(cat(), Err(Error::Refused(_)));
        swap.exchange();
        assert_eq!(cat().unwrap().stdout, PUBLIC);
    });
}
