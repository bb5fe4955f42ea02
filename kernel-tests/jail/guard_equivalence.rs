//! Property test: on random policies, the guard and a real jail allow the same accesses.

use std::cell::Cell;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use pinfold::{Access, Error, Guarantee, Policy};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::{
    AvailableArm, Scratch, for_each_arm, get_probe_path, path_to_str, scale_for_vm,
};

const DIRECTORIES: [&str; 5] = [".", "a", "a/b", "a/b/c", "ab"];
const FILES: [&str; 7] = ["f.c", "a/f.c", "a/g", "a/b/f.c", "a/b/c/g", "ab/f.c", "ab/g"];
const SYMLINKS: [(&str, &str); 2] = [("a/over", "ws/ab"), ("ab/out", "outside")];
const PATTERNS: [&str; 5] = ["*", "a/*.c", "**/g", "a*/f.c", "*/b/**"];

#[derive(Clone, Copy, Debug)]
enum Rule {
    Grant(Access),
    Deny,
    DenyWrite,
}

type Layer = Vec<(Rule, &'static str)>;

fn layer_strategy(with_denies: bool) -> impl Strategy<Value = Layer> {
    let literal_path = || prop_oneof![8 => select(&DIRECTORIES), 3 => select(&FILES), 1 => select(SYMLINKS.map(|link| link.0).to_vec())];
    let literal_or_pattern = || prop_oneof![3 => literal_path(), 1 => select(&PATTERNS)];
    let deny = (
        select(&[Rule::Deny, Rule::DenyWrite]),
        literal_or_pattern().prop_filter("all", |path| *path != "."),
    );
    let rule = prop_oneof![
        4 => (Just(Rule::Grant(Access::Read)), literal_or_pattern()),
        4 => (Just(Rule::Grant(Access::Write)), literal_path()),
        1 => (Just(Rule::Grant(Access::Exec)), literal_or_pattern()),
    ];
    (vec(rule, 1..5), vec(deny, 0..=usize::from(with_denies)))
        .prop_map(|(grants, denies)| [grants, denies].concat())
}

fn build_policy(layer: &Layer) -> Policy {
    let has_exec_list = layer.iter().any(|(rule, _)| matches!(rule, Rule::Grant(Access::Exec)));
    let base_policy = Policy::new()
        .grant(if has_exec_list { Access::Exec } else { Access::Read }, get_probe_path());
    layer.iter().fold(base_policy, |policy, &(rule, path)| match rule {
        Rule::Grant(access) => policy.grant(access, path),
        // With the variable, a random deny is never reported as written for another directory.
        Rule::Deny => policy.deny(format!("${{cwd}}/{path}")),
        Rule::DenyWrite => policy.deny_write(format!("${{cwd}}/{path}")),
    })
}

/// Returns each probe operation, with the equivalent `Access` and the path.
fn list_accesses() -> Vec<(&'static str, Access, String)> {
    let file_accesses = FILES.iter().chain(&["../outside/secret"]).flat_map(|file| {
        let operations = [("read", Access::Read), ("write", Access::Write), ("run", Access::Exec)];
        operations.map(|(operation, access)| (operation, access, file.to_string()))
    });
    let directory_accesses = DIRECTORIES.iter().flat_map(|directory| {
        [
            ("list", Access::Read, directory.to_string()),
            ("create", Access::Write, format!("{directory}/new")),
        ]
    });
    file_accesses.chain(directory_accesses).collect()
}

/// Compares the guard and the jail for `layers`, and returns the number of allowed accesses.
fn compare_guard_and_jail(
    arm: &AvailableArm,
    scratch: &Scratch,
    layers: &[Layer],
) -> Result<usize, TestCaseError> {
    let stack = layers.iter().map(build_policy).reduce(Policy::within).unwrap();
    let sandbox = arm.create_sandbox(scratch.policy().merge(stack));
    let accesses = list_accesses();
    let attempts = accesses.iter().map(|(operation, _, path)| {
        format!("{operation} {}", path_to_str(&scratch.workspace.join(path)))
    });
    let run_result =
        sandbox.command(get_probe_path()).current_dir("/").arg("attempts").args(attempts).output();
    let (guard, output) = match (sandbox.guard(), run_result) {
        (Ok(guard), Ok(output)) => (guard, output),
        (Err(Error::Refused(_)), Err(Error::Refused(_))) => return Ok(0),
        (guard, run_result) => {
            return Err(TestCaseError::fail(format!("{:?}, but {run_result:?}", guard.err())));
        }
    };
    let stdout = String::from_utf8(output.stdout).unwrap();
    let planned_grants = sandbox.check().unwrap().grants;
    let is_above_grant = |directory: &std::path::Path| {
        planned_grants
            .iter()
            .any(|grant| grant.path != directory && grant.path.starts_with(directory))
    };
    prop_assert_eq!(stdout.lines().count(), accesses.len());
    for ((operation, access, path), outcome) in accesses.iter().zip(stdout.lines()) {
        let guard_result = guard.check(*access, path);
        // A jail with mounts has its own directory in place of an ungranted ancestor of a grant.
        let is_ungranted = |error: &Error| {
            error.denial().is_some_and(|denial| {
                matches!(denial.rule, pinfold::Rule::NotGranted { .. })
                    && is_above_grant(&denial.path)
            })
        };
        if *operation == "list"
            && arm.has_mounts()
            && guard_result.as_ref().is_err_and(is_ungranted)
        {
            continue;
        }
        prop_assert_eq!(
            guard_result.is_ok(),
            outcome == "ok",
            "{} {}: {}, but {:?}",
            operation,
            path,
            outcome,
            guard_result
        );
    }
    Ok(stdout.matches("ok").count())
}

fn check_equivalence(required: &[Guarantee], with_denies: bool) {
    let scratch = Scratch::new();
    for file in FILES.map(|file| scratch.workspace.join(file)) {
        scratch.write_file(&file, "no program");
        fs::set_permissions(file, Permissions::from_mode(0o755)).unwrap();
    }
    for (link, target) in SYMLINKS {
        scratch.create_symlink(scratch.workspace.join(link), scratch.path(target));
    }
    for_each_arm(required, |arm| {
        let (cases, rng_seed) = (scale_for_vm(60).max(8) as u32, RngSeed::Fixed(1));
        let config = Config { cases, rng_seed, failure_persistence: None, ..Config::default() };
        let allowed_count = Cell::new(0);
        let result =
            TestRunner::new(config).run(&vec(layer_strategy(with_denies), 1..=3), |layers| {
                compare_guard_and_jail(arm, &scratch, &layers)
                    .map(|count| allowed_count.set(allowed_count.get() + count))
            });
        result.unwrap_or_else(|failure| panic!("{failure}"));
        assert!(allowed_count.get() > 0);
    });
}

#[test]
fn the_guard_and_a_jail_agree_on_random_grants_and_layers() {
    check_equivalence(&[Guarantee::Landlock], false);
}

#[test]
fn the_guard_and_a_jail_agree_when_there_are_denies_too() {
    check_equivalence(&[Guarantee::Landlock, Guarantee::Denies], true);
}
