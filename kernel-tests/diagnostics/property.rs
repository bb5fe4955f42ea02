//! Random policies and system calls, on which `why`, `--explain` and `--learn` must agree with a
//! jail.

use std::io::{Read, Write};
use std::path::PathBuf;

use pinfold::{Access, Explanation, Guard, Learner, Policy, Remedy, Sandbox, Stdio};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{
    AvailableArm, Scratch, build_unconfined_probe, check_property, chmod, for_each_broker_arm,
    get_call_results, get_probe_path, scale_for_vm,
};

const DIRECTORIES: [&str; 6] = [".", "a", "a/b", "../data", "../data/c", "../home/d"];
const FILES: [&str; 8] =
    ["f", "a/f", "a/g", "a/b/f", "../data/f", "../data/c/f", "../home/d/f", "../home/rc"];
/// Symlinks to a file in another directory, directly and through its parent.
const ALIASES: [&str; 2] = ["a/link", "../data/link/f"];
const NEW_PATHS: [&str; 5] = ["new", "a/new", "a/b/new", "../data/new", "../home/d/new"];
const PROGRAM: &str = "../data/c/tool";

type Grant = (Access, PathBuf);

#[derive(Clone, Debug)]
struct Rules {
    grants: Vec<(Access, &'static str)>,
    deny: Option<(bool, &'static str)>,
}

fn generate_rules() -> impl Strategy<Value = Rules> {
    let path = || select([&DIRECTORIES[..], &FILES[..]].concat());
    let grants = prop::collection::vec((select(vec![Access::Read, Access::Write]), path()), 0..6);
    let deny_path = select([&DIRECTORIES[1..], &FILES[..]].concat());
    let deny = prop::option::weighted(0.25, (any::<bool>(), deny_path));
    (grants, deny).prop_map(|(grants, deny)| Rules { grants, deny })
}

fn generate_call() -> impl Strategy<Value = String> {
    let file = || select([&FILES[..], &ALIASES[..]].concat());
    let new_path = || select(NEW_PATHS.to_vec());
    prop_oneof![
        4 => (select(vec!["read", "append", "stat"]), file()).prop_map(|(verb, path)| format!("{verb} {path}")),
        2 => (select(vec!["write", "mkdir", "symlink f"]), new_path()).prop_map(|(verb, path)| format!("{verb} {path}")),
        1 => select(DIRECTORIES.to_vec()).prop_map(|path| format!("list {path}")),
        1 => select(FILES.to_vec()).prop_map(|path| format!("unlink {path}")),
        1 => file().prop_map(|path| format!("chmod {path} 384")),
        1 => (select(FILES.to_vec()), new_path()).prop_map(|(from, to)| format!("rename {from} {to}")),
        1 => Just(format!("run {PROGRAM}")),
    ]
}

struct Fixture {
    scratch: Scratch,
    sandbox: Sandbox,
}

impl Fixture {
    fn new(arm: &AvailableArm) -> Fixture {
        Fixture { scratch: Scratch::new(), sandbox: arm.create_sandbox(Policy::new()) }
    }

    fn reset_tree(&self) {
        let scratch = &self.scratch;
        for directory in ["ws", "data", "home"] {
            let _ = std::fs::remove_dir_all(scratch.path(directory));
        }
        scratch.create_dir("ws");
        FILES.iter().for_each(|path| _ = scratch.write_file(format!("ws/{path}"), path));
        scratch
            .create_symlink("ws/a/link", "../../data/f")
            .create_symlink("data/link", "../ws/a/b");
        scratch.write_file(format!("ws/{PROGRAM}"), "#!/bin/sh\n");
        chmod(scratch.workspace.join(PROGRAM), 0o755);
    }

    fn build_policy(&self, rules: &Rules, added: &[Grant]) -> Policy {
        let policy = self.scratch.policy().read(get_probe_path());
        let policy =
            rules.grants.iter().fold(policy, |policy, (access, path)| policy.grant(*access, path));
        let policy =
            added.iter().fold(policy, |policy, (access, path)| policy.grant(*access, path));
        match rules.deny {
            Some((true, path)) => policy.deny(format!("./{path}")),
            Some((false, path)) => policy.deny_write(format!("./{path}")),
            None => policy,
        }
    }

    /// Performs `calls` in a new tree, and returns the result of each.
    fn run_calls(
        &self,
        policy: &Policy,
        calls: &[String],
        explain: bool,
    ) -> (Vec<String>, Explanation) {
        self.reset_tree();
        let sandbox = self.sandbox.with_grants(policy.clone().freeze().unwrap());
        let mut command = sandbox.command(get_probe_path());
        command.arg("calls").explain(explain).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        writeln!(child.stdin.take().unwrap(), "{}", calls.join("\n")).unwrap();
        let mut output = String::new();
        child.stdout.take().unwrap().read_to_string(&mut output).unwrap();
        assert!(child.wait().unwrap().success());
        (output.lines().map(String::from).collect(), child.explanation())
    }

    fn is_allowed(&self, rules: &Rules, added: &[Grant], call: &str) -> bool {
        self.run_calls(&self.build_policy(rules, added), &[call.into()], false).0[0]
            .starts_with("ok")
    }
}

/// Returns the sets of grants that are narrower than `grants` by one step.
fn list_narrower_grants(fixture: &Fixture, grants: &[Grant], call: &str) -> Vec<Vec<Grant>> {
    fixture.reset_tree();
    let operands = call.split(' ').skip(1).filter_map(|operand| {
        let path = fixture.scratch.workspace.join(operand);
        let in_parent = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
        path.canonicalize().ok().or_else(in_parent)
    });
    let operands = Vec::from_iter(operands);
    let mut candidates = Vec::new();
    for (index, (access, path)) in grants.iter().enumerate() {
        let replace_with = |replacement: Vec<Grant>| {
            [&grants[..index], &replacement, &grants[index + 1..]].concat()
        };
        candidates.extend((grants.len() > 1).then(|| replace_with(vec![])));
        if *access == Access::Write && !path.is_symlink() {
            candidates.push(replace_with(vec![(Access::Read, path.clone())]));
        }
        let children = operands.iter().filter_map(|operand| {
            Some((*access, path.join(operand.strip_prefix(path).ok()?.iter().next()?)))
        });
        let children = Vec::from_iter(children);
        candidates.extend((!children.is_empty()).then(|| replace_with(children)));
    }
    candidates
}

#[test]
fn why_and_explain_agree_with_the_run_and_each_suggestion_is_a_minimal_cure() {
    for_each_broker_arm(|arm| {
        let fixture = Fixture::new(arm);
        let strategy = (generate_rules(), generate_call());
        check_property(scale_for_vm(60).max(8), strategy, |(rules, call)| {
            fixture.reset_tree();
            let control = get_call_results(build_unconfined_probe(&fixture.scratch), &[&call]);
            assert!(control[0].starts_with("ok"), "{control:?}");
            let policy = fixture.build_policy(&rules, &[]);
            let (results, explanation) =
                fixture.run_calls(&policy, std::slice::from_ref(&call), true);
            let is_allowed = results[0].starts_with("ok");
            assert_eq!(is_allowed, explanation.is_empty(), "{results:?}\n{explanation}");

            let (verb, path) = call.split_once(' ').unwrap();
            let access = match verb {
                "read" | "list" => Some(Access::Read),
                "append" | "write" | "mkdir" => Some(Access::Write),
                "run" => Some(Access::Exec),
                _ => None,
            };
            if let Some(access) = access {
                fixture.reset_tree();
                let sandbox = fixture.sandbox.with_grants(policy.freeze().unwrap());
                let verdict = sandbox.check_access(access, path).unwrap();
                assert_eq!(verdict.is_allowed, is_allowed, "{verdict:?}");
            }

            if !is_allowed && explanation.rules().next().is_none() {
                let grants = explanation.remedies().map(|(remedy, _)| match remedy {
                    Remedy::Grant(access, path) => (*access, path.clone()),
                    other => panic!("unexpected remedy {other:?}"),
                });
                let grants = Vec::from_iter(grants);
                assert!(fixture.is_allowed(&rules, &grants, &call), "{explanation}");
                for narrower in list_narrower_grants(&fixture, &grants, &call) {
                    let is_admitted =
                        fixture.build_policy(&rules, &narrower).freeze().unwrap().admit().is_ok();
                    let is_sufficient = is_admitted && fixture.is_allowed(&rules, &narrower, &call);
                    assert!(!is_sufficient, "{narrower:?} is narrower than\n{explanation}");
                    fixture.reset_tree();
                }
            }
        });
    });
}

#[test]
fn a_learned_policy_replays_its_run_and_is_never_wider() {
    for_each_broker_arm(|arm| {
        let fixture = Fixture::new(arm);
        let strategy = (generate_rules(), prop::collection::vec(generate_call(), 1..20));
        check_property(scale_for_vm(30).max(5), strategy, |(rules, calls)| {
            fixture.reset_tree();
            let given = fixture.build_policy(&rules, &[]);
            let mut learner = Learner::new(given.clone()).unwrap();
            let (results, explanation) = fixture.run_calls(&given, &calls, true);
            learner.add_observations(explanation.observations());
            let text = learner.learn().unwrap().to_toml().unwrap();
            let learned = fixture.scratch.policy().merge(Policy::from_toml(&text).unwrap());
            let (replayed, _) = fixture.run_calls(&learned, &calls, false);

            fixture.reset_tree();
            let [given, learned] =
                [given, learned].map(|policy| Guard::new(&policy.freeze().unwrap()).unwrap());
            for ((call, result), replayed) in calls.iter().zip(&results).zip(&replayed) {
                // A directory above a grant can be listed, and then shows only the granted entries.
                let is_ungranted = |path| given.check(Access::Read, path).is_err();
                if !call.strip_prefix("list ").is_some_and(is_ungranted) {
                    let keep_success =
                        |result: &str| result.starts_with("ok").then(|| result.to_owned());
                    assert_eq!(keep_success(replayed), keep_success(result), "{call}\n{text}");
                }
            }
            for path in
                [&DIRECTORIES[..], &FILES, &ALIASES, &NEW_PATHS, &["..", "../home"]].concat()
            {
                for &access in Access::ALL {
                    let is_wider =
                        learned.check(access, path).is_ok() && given.check(access, path).is_err();
                    assert!(!is_wider, "{access} {path}\n{text}");
                }
            }
        });
    });
}
