//! The pool of spares: idle stages that are started before their dispatch.

use std::collections::BTreeSet;
use std::fs;

use pinfold::{Arm, Error, Sandbox, Stdio};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{
    SECRET, SandboxFixture, Scratch, assert_no_surviving_processes, expect_stdout,
    for_each_sandbox, list_own_children, read_status_field, run_isolated, run_isolated_with_mounts,
    run_on_arm, wait_for_premounted_spare, wait_until,
};

/// Runs `test` on a sandbox with a pool of two spares, after one dispatch.
fn for_each_pooled_sandbox(mut test: impl FnMut(SandboxFixture)) {
    for_each_sandbox(|fixture| {
        let fixture = fixture.map_sandbox(|sandbox| sandbox.spares(2));
        expect_stdout(fixture.shell_command("true").output());
        test(fixture);
    });
}

/// Waits until the pool is full, and returns the pids of the spares. The bwrap arm has none,
/// because bwrap needs its mounts as arguments.
fn wait_for_spares(fixture: &SandboxFixture) -> Vec<Pid> {
    let expected_count = if fixture.arm.kind == Arm::Bwrap { 0 } else { 2 };
    // A used stage is named `jail-init`, and remains a child until it is reaped.
    let is_unused = |&stage: &Pid| !["jail-init", ""].contains(&&*read_status_field(stage, "Name"));
    let is_pool_full = |pids: Vec<Pid>| pids.len() == expected_count && pids.iter().all(is_unused);
    wait_until("the pool is full", || is_pool_full(list_own_children()));
    list_own_children()
}

/// Runs `script`, asserts that it used a spare if the arm has any, and returns its stdout.
fn run_in_spare(fixture: &SandboxFixture, script: &str) -> String {
    let spares = wait_for_spares(fixture);
    let child = fixture.shell_command(script).stdout(Stdio::piped()).spawn().unwrap();
    assert!(spares.is_empty() || spares.contains(&Pid::from_raw(child.id() as i32).unwrap()));
    expect_stdout(child.wait_with_output())
}

#[test]
fn no_jail_is_used_twice() {
    for_each_pooled_sandbox(|fixture| {
        let mut pids = BTreeSet::new();
        for _ in 0..6 {
            let mut command =
                fixture.shell_command("cd ${TMPDIR:-/tmp} && [ ! -e mark ] && touch mark");
            let mut child = command.spawn().unwrap();
            assert!(pids.insert(child.id()) && child.wait().unwrap().success());
        }
    });
}

#[test]
fn a_spare_sees_the_mounts_as_they_are_at_dispatch() {
    run_isolated_with_mounts(|| {
        for_each_pooled_sandbox(|fixture| {
            let mount_point = fixture.scratch.write_file("ws/late/file", "beneath").path("ws/late");
            wait_for_spares(&fixture);
            mount("tmpfs", &mount_point, "tmpfs", MountFlags::empty(), None).unwrap();
            fixture.scratch.write_file("ws/late/file", "mounted");
            assert_eq!(expect_stdout(fixture.shell_command("cat late/file").output()), "mounted");
            assert_eq!(run_in_spare(&fixture, "cat late/file"), "mounted");
            wait_for_spares(&fixture);
            unmount(&mount_point, UnmountFlags::empty()).unwrap();
            assert_eq!(expect_stdout(fixture.shell_command("cat late/file").output()), "beneath");
            assert_eq!(run_in_spare(&fixture, "cat late/file"), "beneath");
        });
    });
}

#[test]
fn a_spare_uses_the_grants_and_the_umask_of_its_dispatch() {
    run_isolated(|| {
        for_each_pooled_sandbox(|fixture| {
            wait_for_spares(&fixture);
            let previous_umask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o057));
            let grants = fixture.scratch.policy().read(".").read("../outside").freeze().unwrap();
            let fixture = fixture.map_sandbox(|sandbox| sandbox.with_grants(grants));
            let script = "umask; touch file 2>/dev/null || cat ../outside/secret";
            assert_eq!(run_in_spare(&fixture, script), "0057\ndummy-secret");
            rustix::process::umask(previous_umask);
        });
    });
}

#[test]
fn a_dead_spare_is_skipped() {
    run_isolated(|| {
        for_each_pooled_sandbox(|fixture| {
            for spare in wait_for_spares(&fixture) {
                kill_process(spare, Signal::KILL).unwrap();
                wait_until("the spare is a zombie", || {
                    read_status_field(spare, "State").starts_with('Z')
                });
            }
            assert_eq!(expect_stdout(fixture.shell_command("echo ran").output()), "ran\n");
            drop(fixture);
            assert_no_surviving_processes();
        });
    });
}

#[test]
fn dropping_the_sandbox_ends_its_spares() {
    run_isolated(|| {
        for_each_pooled_sandbox(|fixture| {
            wait_for_spares(&fixture);
            drop(fixture);
            wait_until("no child is left", || list_own_children().is_empty());
        });
    });
}

/// Runs `script`, and returns the stage's pid and the stdout.
fn run_script(sandbox: &Sandbox, script: &str) -> (Pid, String) {
    let mut command = sandbox.command("sh");
    command.args(["-c", script]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let child = command.spawn().unwrap();
    (Pid::from_raw(child.id() as i32).unwrap(), expect_stdout(child.wait_with_output()))
}

#[test]
fn a_premounted_spare_runs_only_the_inodes_and_grants_of_its_dispatch() {
    run_isolated(|| {
        run_on_arm(Arm::Native, |arm| {
            let scratch = Scratch::new();
            scratch.write_file("home/data/file", "old");
            let script = "cat ../home/data/file ../outside/secret 2>/dev/null; true";
            let sandbox =
                arm.create_sandbox(scratch.policy().read(".").read("../home/data")).spares(1);
            let spare = wait_for_premounted_spare(&sandbox, &scratch);
            assert_eq!(run_script(&sandbox, script), (spare, "old".into()));

            wait_for_premounted_spare(&sandbox, &scratch);
            fs::rename(scratch.path("home/data"), scratch.path("home/moved")).unwrap();
            scratch.write_file("home/data/file", "new");
            assert_eq!(run_script(&sandbox, script).1, "new");

            wait_for_premounted_spare(&sandbox, &scratch);
            let grants = scratch.policy().read(".").read("../outside").freeze().unwrap();
            let script = format!("test -e ../home/data || {{ {script}; }}");
            assert_eq!(run_script(&sandbox.with_grants(grants), &script).1, SECRET);

            wait_for_premounted_spare(&sandbox, &scratch);
            fs::remove_dir_all(scratch.path("home/data")).unwrap();
            std::os::unix::fs::symlink("../outside", scratch.path("home/data")).unwrap();
            let result = sandbox.command("true").status();
            assert!(matches!(result, Err(Error::Refused(_))), "{result:?}");
        });
    });
}

/// A mask follows its mount point through a rename, and the plan stays the same.
#[test]
fn a_premounted_spare_whose_mask_has_moved_is_discarded() {
    run_isolated(|| {
        run_on_arm(Arm::Native, |arm| {
            let scratch = Scratch::new();
            scratch.write_file("ws/keys/file", "public");
            let sandbox = arm.create_sandbox(scratch.policy().write(".").deny("keys")).spares(1);
            let spare = wait_for_premounted_spare(&sandbox, &scratch);
            fs::rename(scratch.path("ws/keys"), scratch.path("ws/moved")).unwrap();
            scratch.write_file("ws/keys/file", SECRET);
            let (stage, stdout) = run_script(&sandbox, "cat keys/file 2>/dev/null; cat moved/file");
            assert_eq!(stdout, "public");
            assert_ne!(stage, spare);
        });
    });
}
