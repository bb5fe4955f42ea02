//! A spare that is confined, and has its command's process, before its dispatch.

use std::fs::File;
use std::time::Duration;

use pinfold::checkpoint::{RollbackOptions, Store};
use pinfold::{Arm, Command, Error, Guarantee, Limit, Sandbox, Stdio};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{
    AvailableArm, SECRET, Scratch, assert_contains_all, assert_no_surviving_processes,
    expect_stdout, for_each_arm_matching, install_script, install_shell_script, list_children,
    list_own_children, read_status_field, run_isolated, wait_for_premounted_spare, wait_until,
};

fn run_on_native(test: impl Fn(&AvailableArm, &Scratch)) {
    let is_supported = |arm: &AvailableArm| {
        let required = [Guarantee::Landlock, Guarantee::Denies];
        arm.kind == Arm::Native && !required.iter().any(|required| arm.missing.contains(required))
    };
    run_isolated(|| {
        for_each_arm_matching("the native arm lacks Landlock or the broker", is_supported, |arm| {
            test(arm, &Scratch::new());
            assert_no_surviving_processes();
        });
    });
}

/// Returns the pids of the spare, and of its command's process once that is paused.
fn wait_for_confined_spare(sandbox: &Sandbox, scratch: &Scratch) -> (Pid, Pid) {
    let stage = wait_for_premounted_spare(sandbox, scratch);
    let is_sleeping = |pid: Pid| read_status_field(pid, "State").starts_with('S');
    wait_until("the spare has a paused child", || {
        list_children(stage).into_iter().any(is_sleeping) && is_sleeping(stage)
    });
    (stage, list_children(stage)[0])
}

fn build_script_command(sandbox: &Sandbox, script: &str) -> Command {
    let mut command = sandbox.command("sh");
    command.args(["-c", script]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    command
}

/// Returns the stage's pid and the command's stdout.
fn run_command(command: &mut Command) -> (Pid, String) {
    let child = command.spawn().unwrap();
    (Pid::from_raw(child.id() as i32).unwrap(), expect_stdout(child.wait_with_output()))
}

#[test]
fn the_command_has_the_state_and_the_access_that_a_new_stage_gives() {
    let script = r#"
        grep -E '^(Umask|Cap|NoNewPrivs|Seccomp|Sig[PBI]|ShdPnd)' /proc/self/status
        ls /proc/self/fd; pwd; ulimit -t; echo "$NAME"; sed -n '3,$s/:.*//p' /proc/net/dev
        for path in ../.env ../../outside/secret /proc/1/environ ../public; do
            cat $path && echo || echo "refused $path"
        done
        printf renamed >/proc/self/comm && cat /proc/$$/comm
        echo data >file && stat -c %a file && rm file
        umask 077; echo data >file && stat -c %a file && rm file
        echo reopened >/dev/stdout; echo private >/tmp/file && cat /tmp/file"#;
    run_on_native(|arm, scratch| {
        scratch.write_file("ws/.env", SECRET).write_file("ws/public", "public");
        scratch.create_dir("ws/sub");
        let policy = scratch.policy().write(".");
        for (policy, dotenv_line) in [
            (policy.clone(), SECRET),
            (policy.clone().deny(".env"), "refused ../.env"),
            (policy.allow_host("localhost:1"), SECRET),
        ] {
            let sandbox = arm.create_sandbox(policy).spares(1);
            let (spare, _) = wait_for_confined_spare(&sandbox, scratch);
            let previous_umask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o027));
            let run_script = |sandbox: &Sandbox| {
                let mut command = build_script_command(sandbox, script);
                run_command(
                    command.current_dir("sub").env("NAME", "x").limit(Limit::CpuSeconds(77)),
                )
            };
            let actual = run_script(&sandbox);
            let (_, expected) = run_script(&sandbox.spares(0));
            rustix::process::umask(previous_umask);
            let refusal = "refused ../../outside/secret\nrefused /proc/1/environ\npublic\n";
            assert_contains_all(
                &expected,
                &[dotenv_line, refusal, "/ws/sub\n77\nx\n", "640\n600\n"],
            );
            assert_eq!(actual, (spare, expected));
        }
    });
}

#[test]
fn other_rights_on_the_same_mounts_get_a_new_stage() {
    run_on_native(|arm, scratch| {
        scratch.create_dir("ws/tools");
        install_shell_script(scratch, "ws/tools/hello", "echo executed");
        let policy = scratch.policy().exec("/usr").read(".");
        let exec_sandbox = arm.create_sandbox(policy.clone().exec("tools")).spares(1);
        let read_only_sandbox = exec_sandbox.with_grants(policy.read("tools").freeze().unwrap());
        let run_script = |sandbox| {
            run_command(&mut build_script_command(sandbox, "tools/hello || echo refused"))
        };
        let (spare, _) = wait_for_confined_spare(&exec_sandbox, scratch);
        assert_eq!(run_script(&exec_sandbox), (spare, "executed\n".into()));
        wait_for_confined_spare(&exec_sandbox, scratch);
        assert_eq!(run_script(&read_only_sandbox).1, "refused\n");
        wait_for_confined_spare(&read_only_sandbox, scratch);
        assert_eq!(run_script(&exec_sandbox).1, "executed\n");
    });
}

#[test]
fn a_command_can_reopen_a_file_that_the_spare_has_no_rule_for() {
    run_on_native(|arm, scratch| {
        let sandbox = arm.create_sandbox(scratch.policy().read(".")).spares(1);
        wait_for_confined_spare(&sandbox, scratch);
        let log = File::create(scratch.path("log")).unwrap();
        let mut command = build_script_command(&sandbox, "echo reopened >/dev/stdout");
        assert!(command.stdout(log).status().unwrap().success());
        assert_eq!(scratch.read("log"), "reopened\n");
    });
}

#[test]
fn a_signal_to_the_paused_process_does_not_reach_the_command() {
    run_on_native(|arm, scratch| {
        let sandbox = arm.create_sandbox(scratch.policy().read(".")).spares(1);
        let (spare, paused) = wait_for_confined_spare(&sandbox, scratch);
        for signal in [Signal::INT, Signal::TERM, Signal::TSTP] {
            kill_process(paused, signal).unwrap();
        }
        let mut command = build_script_command(&sandbox, "echo ran");
        assert_eq!(run_command(&mut command), (spare, "ran\n".into()));

        let (spare, paused) = wait_for_confined_spare(&sandbox, scratch);
        kill_process(paused, Signal::KILL).unwrap();
        wait_until("the paused process has exited", || {
            matches!(read_status_field(paused, "State").chars().next(), Some('Z') | None)
        });
        let (stage, stdout) = run_command(&mut command);
        assert_eq!(stdout, "ran\n");
        assert_ne!(stage, spare);
    });
}

#[test]
fn a_failed_exec_and_a_timeout_are_reported() {
    run_on_native(|arm, scratch| {
        install_script(scratch, "ws/invalid_executable", "\0not a program");
        let sandbox = arm.create_sandbox(scratch.policy().read(".")).spares(1);
        wait_for_confined_spare(&sandbox, scratch);
        let result = sandbox.command("./invalid_executable").output();
        assert!(matches!(result, Err(Error::CannotRun { .. })), "{result:?}");

        let (spare, _) = wait_for_confined_spare(&sandbox, scratch);
        let mut command = build_script_command(&sandbox, "sleep 600");
        let mut child = command.timeout(Duration::from_millis(50)).spawn().unwrap();
        assert_eq!(child.id() as i32, spare.as_raw_pid());
        assert!(child.wait().unwrap().timed_out());
    });
}

#[test]
fn a_process_limit_counts_only_the_command_and_its_descendants() {
    run_on_native(|arm, scratch| {
        let sandbox = arm.create_sandbox(scratch.policy().read(".")).spares(1);
        let script = "for n in 2 3 4 5 6; do sleep 300 & printf $n; done";
        let mut command = build_script_command(&sandbox, script);
        assert_eq!(run_command(&mut command).1, "23456");
        wait_for_confined_spare(&sandbox, scratch);
        command.limit(Limit::Processes(4));
        // Where the limit changes the plan, only a later dispatch gets a confined spare.
        wait_until("a confined spare has run the command", || {
            let has_child = |&stage: &Pid| !list_children(stage).is_empty();
            let confined = Vec::from_iter(list_own_children().into_iter().filter(has_child));
            let child = command.spawn().unwrap();
            let stage = Pid::from_raw(child.id() as i32).unwrap();
            assert_eq!(child.wait_with_output().unwrap().stdout, b"234");
            wait_until("the next spare is sleeping", || {
                let stages = list_own_children();
                stages.len() == 1
                    && stages[0] != stage
                    && read_status_field(stages[0], "State").starts_with('S')
            });
            confined.contains(&stage)
        });
    });
}

#[test]
fn a_checkpoint_records_the_command() {
    run_on_native(|arm, scratch| {
        scratch.write_file("ws/file", "before");
        let recording = Store::new(scratch.path("store")).begin(&scratch.workspace, "").unwrap();
        let policy = scratch.policy().write(".");
        let sandbox = arm.create_sandbox(policy).spares(1).checkpoint(&recording);
        let (spare, _) = wait_for_confined_spare(&sandbox, scratch);
        assert_eq!(run_command(&mut build_script_command(&sandbox, "echo after >file")).0, spare);
        assert_eq!(scratch.read("ws/file"), "after\n");
        let _ = recording.finish().unwrap().rollback(&RollbackOptions::new()).unwrap();
        assert_eq!(scratch.read("ws/file"), "before");
    });
}
