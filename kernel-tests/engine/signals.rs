//! `pinfold run` forwards signals to its command, and exits with the command's status.

use std::fs::File;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};

use pinfold::Guarantee;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::support::{
    CommandOutput, SandboxFixture, Scratch, for_each_arm, for_each_sandbox, list_children,
    read_line, read_status_field, wait_until, wrap_command,
};

/// Spawns `script` in a new process group, and waits for it to print `up`.
fn spawn_script(fixture: &SandboxFixture, script: &str) -> Child {
    let run = fixture.arm.build_command(&fixture.scratch, &["--read=."]);
    let mut run = wrap_command(&fixture.scratch, &["env", "--default-signal"], &run);
    run.args(["sh", "-c", script]).process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = run.spawn().unwrap();
    assert_eq!(read_line(child.stdout.as_mut().unwrap()), "up");
    child
}

#[test]
fn exit_143_is_distinguished_from_death_by_a_signal() {
    for_each_sandbox(|fixture| {
        let run_to_exit = |script| {
            spawn_script(&fixture, &format!("ulimit -c 0; echo up; {script}")).wait().unwrap()
        };
        assert_eq!(run_to_exit("exit 143".into()).code(), Some(143));
        for signal in [libc::SIGTERM, libc::SIGKILL, libc::SIGPIPE, libc::SIGSEGV, 40] {
            let status = run_to_exit(format!("kill -{signal} $$"));
            assert_eq!((status.signal(), status.core_dumped()), (Some(signal), false));
        }
    });
}

#[test]
fn a_signal_to_pinfold_or_to_its_group_reaches_the_command() {
    let signals = [Signal::TERM, Signal::HUP, Signal::INT, Signal::USR2, Signal::ALARM];
    for_each_sandbox(|fixture| {
        for send in [kill_process, kill_process_group] {
            for signal in signals {
                let trap = format!("trap 'exit 7' {}; sleep 300 & echo up; wait", signal.as_raw());
                let mut child = spawn_script(&fixture, &trap);
                send(Pid::from_child(&child), signal).unwrap();
                assert_eq!(read_line(child.stdout.as_mut().unwrap()), "", "{signal:?}");
                assert_eq!(child.wait().unwrap().code(), Some(7), "{signal:?}");
            }
        }
    });
}

#[test]
fn pinfold_stops_and_resumes_with_its_command() {
    for_each_sandbox(|fixture| {
        let mut child = spawn_script(&fixture, "echo up; read line; exit 7");
        let (pid, stdin) = (Pid::from_child(&child), child.stdin.take());
        kill_process(pid, Signal::TSTP).unwrap();
        wait_until("pinfold has stopped", || read_status_field(pid, "State").starts_with('T'));
        drop(stdin);
        kill_process(pid, Signal::CONT).unwrap();
        assert_eq!(read_line(child.stdout.as_mut().unwrap()), "");
        assert_eq!(child.wait().unwrap().code(), Some(7));
    });
}

#[test]
fn a_signal_that_the_caller_ignores_is_ignored_inside() {
    for_each_sandbox(|fixture| {
        let mut run = fixture.arm.build_command(&fixture.scratch, &["--read=."]);
        run.args(["sh", "-c", "kill -HUP $$; echo alive"]);
        let run_with_disposition = |env_flag| {
            CommandOutput::capture(&mut wrap_command(&fixture.scratch, &["env", env_flag], &run))
        };
        assert_eq!(run_with_disposition("--default-signal=HUP").code, None);
        assert_eq!(run_with_disposition("--ignore-signal=HUP,CHLD").expect_success(), "alive\n");
    });
}

#[test]
fn kill_0_reaches_the_commands_own_processes_and_not_its_caller() {
    let caller = ["setsid", "sh", "-c", "trap 'echo caller' TERM; \"$@\"; echo $?", "sh"];
    let script = ["sh", "-c", "sleep 300 & trap '' TERM; kill 0; wait $!"];
    for_each_arm(&[Guarantee::Signals], |arm| {
        let scratch = Scratch::new();
        let control = wrap_command(&scratch, &caller, Command::new("env").args(script)).output();
        assert_eq!(control.unwrap().stdout, b"caller\n143\n");
        for cap in [None, Some(("PINFOLD_TEST_ABI_CAP", "4"))] {
            let run = arm.build_command(&scratch, &["--read=.", "--timeout=60s"]);
            let mut run = wrap_command(&scratch, &caller, &run);
            assert_eq!(
                CommandOutput::capture(run.args(script).envs(cap)).expect_success(),
                "143\n"
            );
        }
    });
}

#[test]
fn a_signal_to_every_process_named_pinfold_reaches_the_command() {
    for_each_sandbox(|fixture| {
        let mut child = spawn_script(&fixture, "trap 'exit 7' TERM; sleep 300 & echo up; wait");
        let first_child = |&parent: &Pid| list_children(parent).first().copied();
        let descendants = std::iter::successors(Some(Pid::from_child(&child)), first_child);
        let pinfold_pids: Vec<_> =
            descendants.filter(|&pid| read_status_field(pid, "Name").contains("pinfold")).collect();
        pinfold_pids.into_iter().rev().for_each(|pid| kill_process(pid, Signal::TERM).unwrap());
        assert_eq!(read_line(child.stdout.as_mut().unwrap()), "");
        assert_eq!(child.wait().unwrap().code(), Some(7));
    });
}

#[test]
fn a_signal_to_the_group_during_setup_is_not_lost() {
    for_each_sandbox(|fixture| {
        // pinfold journals the pins once the jail is ready, so holding the journal's lock blocks it
        // there.
        let journal = File::create(fixture.scratch.path("journal")).unwrap();
        journal.lock().unwrap();
        let run =
            fixture.arm.build_command(&fixture.scratch, &["--write=out/", "--journal=../journal"]);
        let mut run = wrap_command(&fixture.scratch, &["env", "--default-signal"], &run);
        run.args(["sleep", "300"]).process_group(0).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = run.spawn().unwrap();
        let pid = Pid::from_child(&child);
        let has_started =
            || fixture.scratch.path("ws/out").exists() && !list_children(pid).is_empty();
        wait_until("the jail is being built", has_started);
        kill_process_group(pid, Signal::INT).unwrap();
        journal.unlock().unwrap();
        assert_eq!(read_line(child.stdout.as_mut().unwrap()), "");
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGINT));
    });
}

#[test]
fn a_command_that_stops_itself_with_no_terminal_still_times_out() {
    for_each_sandbox(|fixture| {
        let mut run = fixture.arm.build_command(&fixture.scratch, &["--read=.", "--timeout=200ms"]);
        run.args(["sh", "-c", "kill -STOP $$"]);
        let mut run = wrap_command(&fixture.scratch, &["timeout", "-sKILL", "60"], &run);
        assert_eq!(CommandOutput::capture(&mut run).stderr, "pinfold: timed out after 200ms\n");
    });
}

#[test]
fn the_end_of_a_jail_does_not_hang_up_a_stopped_process_in_the_callers_group() {
    let script = r#"sleep 60 & until grep -q sleep /proc/$!/comm; do :; done; kill -STOP $!
        until grep -q stopped /proc/$!/status; do :; done
        "$@"; sleep 0.1; grep -c stopped /proc/$!/status; kill -KILL $!"#;
    for_each_sandbox(|fixture| {
        let mut run = fixture.arm.build_command(&fixture.scratch, &["--read=."]);
        let wrapper = ["setsid", "--wait", "sh", "-c", script, "sh"];
        let mut session = wrap_command(&fixture.scratch, &wrapper, run.arg("true"));
        assert_eq!(CommandOutput::capture(&mut session).expect_success(), "1\n");
    });
}
