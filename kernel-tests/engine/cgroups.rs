//! Which cgroups pinfold uses, and that it removes its own. These tests run only in a VM.

use std::fs;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::{
    AvailableArm, CommandOutput, JOURNAL_FLAG, Scratch, TestCgroup, assert_contains,
    build_pinfold_command, build_unconfined_command, for_each_arm, get_best_arm, is_root,
    list_children, read_line, run_doctor, take_journal, wait_until,
};

const LIMIT_FLAGS: [&str; 4] = ["--read=.", "--max-memory=64M", "--max-processes=4", JOURNAL_FLAG];

fn for_each_delegation(mut test: impl FnMut(&AvailableArm, &Scratch, &TestCgroup)) {
    for_each_arm(&[], |arm| {
        TestCgroup::create_delegated().iter().for_each(|cgroup| test(arm, &Scratch::new(), cgroup));
    });
}

fn build_limited_shell(arm: &AvailableArm, scratch: &Scratch, script: &str) -> Command {
    let mut run = arm.build_command(scratch, &LIMIT_FLAGS);
    run.args(["sh", "-c", script]);
    run
}

/// Runs `true` in the descendant `name` of `cgroup`, and returns the mechanism of its memory limit.
fn find_mechanism(cgroup: &TestCgroup, name: &str, flags: &[&str]) -> Value {
    let scratch = Scratch::new();
    let flags = [flags, &["--read=.", "--max-memory=64M", JOURNAL_FLAG]].concat();
    let mut run = get_best_arm().build_command(&scratch, &flags);
    CommandOutput::capture(&mut cgroup.wrap_command(&scratch, name, run.arg("true")))
        .expect_success();
    take_journal(&scratch)[0]["limits"]["memory"]["mechanism"].take()
}

#[track_caller]
fn assert_unusable(cgroup: &TestCgroup, name: &str, expected_cause: &str) {
    let (scratch, initial_children) = (Scratch::new(), cgroup.list_children());
    let mut doctor = cgroup.wrap_command(&scratch, name, &build_pinfold_command(&scratch));
    let cause = run_doctor(&mut doctor)["memory_limit"]["cgroup_unusable"]["cause"].to_string();
    assert_contains(&cause, expected_cause);
    assert_eq!(find_mechanism(cgroup, name, &[]), "measurement");
    assert!(
        cgroup
            .list_children()
            .iter()
            .all(|child| child == name || initial_children.contains(child))
    );
}

/// Returns once the jail's shell is running.
fn start_jail(arm: &AvailableArm, scratch: &Scratch, cgroup: &TestCgroup) -> Child {
    let run = build_limited_shell(arm, scratch, "sleep 300 & echo up; wait");
    let mut child =
        cgroup.wrap_command(scratch, "main", &run).stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(read_line(child.stdout.as_mut().unwrap()), "up");
    child
}

/// Returns the engine's descendants that are not in the jail's cgroup, children first.
fn list_stage_processes(engine: &Child, cgroup: &TestCgroup) -> Vec<Pid> {
    let members = fs::read_to_string(cgroup.path.join("main/cgroup.procs")).unwrap();
    let is_member = |pid: &Pid| members.lines().any(|line| line == pid.to_string());
    let find_child = |&parent: &Pid| list_children(parent).into_iter().find(is_member);
    std::iter::successors(find_child(&Pid::from_child(engine)), find_child).collect()
}

#[test]
fn the_process_limit_is_exact_and_needs_no_broker() {
    for_each_delegation(|arm, scratch, cgroup| {
        let run =
            build_limited_shell(arm, scratch, "for n in 2 3 4 5 6; do sleep 300 & printf $n; done");
        let output = CommandOutput::capture(&mut cgroup.wrap_command(scratch, "main", &run));
        assert_eq!(output.stdout, "234", "{output:?}");
        let begin = &take_journal(scratch)[0];
        assert_eq!(begin["limits"]["processes"]["mechanism"], "cgroup");
        assert!(!begin["broker"].to_string().contains("processes"), "{begin}");
        assert_eq!(cgroup.list_children(), ["main"]);
    });
}

#[test]
fn the_stage_removes_the_cgroup_of_a_killed_engine() {
    for_each_delegation(|arm, scratch, cgroup| {
        let mut engine = start_jail(arm, scratch, cgroup);
        assert_eq!(cgroup.list_children().len(), 2);
        engine.kill().and_then(|()| engine.wait()).unwrap();
        wait_until("the cgroup is removed", || cgroup.list_children() == ["main"]);
    });
}

#[test]
fn the_engine_removes_the_cgroup_of_a_killed_stage() {
    for_each_delegation(|arm, scratch, cgroup| {
        let mut engine = start_jail(arm, scratch, cgroup);
        let stage_processes = list_stage_processes(&engine, cgroup);
        // Stopped first, so that neither can clean up after the other.
        for signal in [Signal::STOP, Signal::KILL] {
            stage_processes.iter().rev().for_each(|&pid| _ = kill_process(pid, signal));
        }
        assert_eq!(engine.wait().unwrap().code(), Some(125));
        assert_eq!(cgroup.list_children(), ["main"]);
    });
}

#[test]
fn a_run_removes_only_the_abandoned_cgroups_of_pinfold() {
    let Some(cgroup) = TestCgroup::create_delegated() else { return };
    for name in ["other", "pinfold-run-abandoned", "pinfold-run-starting"] {
        fs::create_dir(cgroup.path.join(name)).unwrap();
    }
    let lock = fs::File::open(cgroup.path.join("pinfold-run-starting")).unwrap();
    lock.lock().unwrap();
    assert_eq!(find_mechanism(&cgroup, "main", &[]), "cgroup");
    assert_eq!(cgroup.list_children(), ["main", "other", "pinfold-run-starting"]);
}

#[test]
fn an_engine_that_is_alone_in_a_delegated_cgroup_moves_into_a_child() {
    let Some(cgroup) = TestCgroup::create_delegated() else { return };
    let scratch = Scratch::new();
    let mut sleep = build_unconfined_command(&scratch, "sh");
    sleep.args(["-c", "echo up; exec sleep 300"]);
    let mut other =
        cgroup.wrap_command(&scratch, "", &sleep).stdout(Stdio::piped()).spawn().unwrap();
    read_line(other.stdout.as_mut().unwrap());
    assert_unusable(&cgroup, "", "contains other processes");
    other.kill().and_then(|()| other.wait()).unwrap();
    assert_eq!(find_mechanism(&cgroup, "", &[]), "cgroup");
    assert_eq!(cgroup.list_children(), ["pinfold-engine"]);
}

#[test]
fn a_writable_cgroup_is_used_only_if_it_is_delegated() {
    let Some(cgroup) = TestCgroup::create() else { return };
    assert_unusable(&cgroup, "main", "not in a delegated subtree");
    // The parent of `cgroup` belongs to the user, and its parent to root.
    assert_eq!(find_mechanism(&cgroup, "", &[]), if is_root() { "measurement" } else { "cgroup" });
}

#[test]
fn a_command_is_not_moved_out_from_under_a_limit() {
    let Some(cgroup) = TestCgroup::create_delegated() else { return };
    assert_eq!(find_mechanism(&cgroup, "main", &[]), "cgroup");
    fs::write(cgroup.path.join("main/pids.max"), "100").unwrap();
    assert_unusable(&cgroup, "main", "main/pids.max");
}

#[test]
fn a_command_that_may_write_to_cgroups_is_measured_instead() {
    let Some(cgroup) = TestCgroup::create_delegated() else { return };
    assert_eq!(find_mechanism(&cgroup, "main", &["--read=/sys"]), "cgroup");
    for path in ["/sys".as_ref(), cgroup.path.as_path()] {
        let flag = format!("--write={}", path.display());
        assert_eq!(find_mechanism(&cgroup, "main", &[&flag]), "measurement");
    }
}

#[test]
fn a_kill_at_the_limit_of_an_ancestor_is_not_attributed_to_the_jail() {
    let Some(cgroup) = TestCgroup::create_delegated() else { return };
    fs::write(cgroup.path.join("memory.max"), "48M").unwrap();
    let scratch = Scratch::new();
    let flags = "--read . --max-memory 1G --journal ../journal";
    let mut probe = crate::support::build_jailed_probe(get_best_arm(), &scratch, flags);
    probe.args(["memory", "heap", "80", "0"]);
    CommandOutput::capture(&mut cgroup.wrap_command(&scratch, "main", &probe));
    let events = take_journal(&scratch);
    assert_eq!(events.last().unwrap()["signal"], libc::SIGKILL);
    assert!(events.iter().all(|event| event["event"] != "run.killed"), "{events:?}");
}
