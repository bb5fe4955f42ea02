//! Running a test on the arms that this host supports.

use std::process::Command;
use std::sync::LazyLock;

use pinfold::{Arm, Guarantee, Policy, Sandbox};
use serde_json::Value;

use super::{
    CommandOutput, Scratch, build_pinfold_command, get_pinfold_path, is_in_vm, is_root, report_skip,
};

/// An arm that works on this host, and the guarantees that must be waived to use it.
#[derive(Clone, Debug)]
pub struct AvailableArm {
    pub kind: Arm,
    pub missing: Vec<Guarantee>,
}

impl AvailableArm {
    pub fn has_mounts(&self) -> bool {
        self.kind != Arm::Landlock
    }

    pub fn create_sandbox(&self, policy: Policy) -> Sandbox {
        let sandbox =
            Sandbox::new(policy.freeze().unwrap()).helper(get_pinfold_path()).arm(self.kind);
        self.missing.iter().fold(sandbox, |sandbox, &missing| sandbox.allow_missing(missing))
    }

    /// Builds `pinfold run` for this arm with `flags`, up to and including `--`.
    pub fn build_command(&self, scratch: &Scratch, flags: &[&str]) -> Command {
        let mut command = build_pinfold_command(scratch);
        command.args(["run", "--arm", self.kind.name()]).args(flags);
        command.args(self.missing.iter().map(|missing| format!("--allow-missing={missing}")));
        command.arg("--");
        command
    }

    pub fn run_shell(&self, scratch: &Scratch, flags: &[&str], script: &str) -> CommandOutput {
        CommandOutput::capture(self.build_command(scratch, flags).args(["sh", "-c", script]))
    }
}

/// Returns the arms that work on this host.
pub fn get_available_arms() -> &'static [AvailableArm] {
    static ARMS: LazyLock<Vec<AvailableArm>> = LazyLock::new(|| {
        let sandbox = Sandbox::new(Policy::new().freeze().unwrap()).helper(get_pinfold_path());
        let available = sandbox.doctor().arms.into_iter().filter(|arm| arm.unusable.is_none());
        available.map(|arm| AvailableArm { kind: arm.arm, missing: arm.missing() }).collect()
    });
    &ARMS
}

/// Returns the arm with the fewest missing guarantees, for tests that do not depend on the arm.
pub fn get_best_arm() -> &'static AvailableArm {
    get_available_arms().iter().min_by_key(|arm| arm.missing.len()).expect("no arm is available")
}

/// Runs `test` on each available arm that provides every guarantee in `required`.
pub fn for_each_arm(required: &[Guarantee], mut test: impl FnMut(&AvailableArm)) {
    let is_eligible =
        |arm: &&AvailableArm| !required.iter().any(|guarantee| arm.missing.contains(guarantee));
    if !get_available_arms().iter().any(|arm| is_eligible(&arm)) {
        report_skip(&format!("no available arm provides {required:?}"));
    }
    for arm in get_available_arms().iter().filter(is_eligible) {
        println!("on the {} arm", arm.kind);
        test(arm);
    }
}

/// Runs `test` on each available arm that satisfies `predicate`. Reports `skip_reason` if none
/// does.
pub fn for_each_arm_matching(
    skip_reason: &str,
    predicate: impl Fn(&AvailableArm) -> bool,
    mut test: impl FnMut(&AvailableArm),
) {
    if !get_available_arms().iter().any(&predicate) {
        return report_skip(skip_reason);
    }
    for_each_arm(&[], |arm| {
        if predicate(arm) {
            test(arm);
        }
    });
}

pub fn for_each_mount_arm(test: impl FnMut(&AvailableArm)) {
    for_each_arm_matching(
        "no arm with a mount namespace is available",
        AvailableArm::has_mounts,
        test,
    );
}

pub fn for_each_broker_arm(test: impl FnMut(&AvailableArm)) {
    for_each_arm(&[Guarantee::Denies], test);
}

pub fn for_each_broker_arm_with_landlock(test: impl FnMut(&AvailableArm)) {
    for_each_arm(&[Guarantee::Landlock, Guarantee::Denies], test);
}

/// Like [`for_each_broker_arm`], for tests that are slow under emulation. A guest runs only one arm,
/// which depends on the test, the kernel and the user, so that the guests together run every arm.
pub fn for_sampled_broker_arms(mut test: impl FnMut(&AvailableArm)) {
    let mut arms = Vec::new();
    for_each_broker_arm(|arm| arms.push(arm.clone()));
    if is_in_vm() && !arms.is_empty() {
        let name_length = std::thread::current().name().map_or(0, str::len);
        let index = name_length + get_landlock_abi() as usize + usize::from(is_root());
        arms = vec![arms.swap_remove(index % arms.len())];
    }
    for arm in &arms {
        println!("testing the {} arm", arm.kind);
        test(arm);
    }
}

pub fn run_on_arm(kind: Arm, test: impl FnMut(&AvailableArm)) {
    for_each_arm_matching(&format!("the {kind} arm is unavailable"), |arm| arm.kind == kind, test);
}

pub fn has_landlock() -> bool {
    !get_best_arm().missing.contains(&Guarantee::Landlock)
}

/// Returns the `--allow-missing` flags that `--arm auto` needs on this host.
pub fn get_waiver_flags() -> impl Iterator<Item = String> {
    get_best_arm().missing.iter().map(|missing| format!("--allow-missing={missing}"))
}

pub fn run_doctor(pinfold: &mut Command) -> Value {
    let output = CommandOutput::capture(pinfold.args(["doctor", "--json"]));
    serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:#?}"))
}

pub fn get_landlock_abi() -> u64 {
    static ABI: std::sync::LazyLock<u64> = std::sync::LazyLock::new(|| {
        run_doctor(&mut build_pinfold_command(&Scratch::new()))["landlock_abi"].as_u64().unwrap()
    });
    *ABI
}

pub fn cap_landlock_abi(mut command: Command, abi: u32) -> Command {
    command.env("PINFOLD_TEST_ABI_CAP", abi.to_string());
    command
}
