//! `Command` and `Child` behave like their counterparts in `std::process`.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Write, pipe};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;

use pinfold::{Stdio, Task};

use crate::support::{
    Pty, TEST_TIMEOUT, build_unconfined_command, expect_stdout, for_each_sandbox, is_readable,
    read_line,
};

#[test]
fn output_and_status_are_those_of_std() {
    let scripts = [
        "echo out; echo err >&2; exit 3",
        "cat; echo input is empty",
        "exit 143",
        "kill -TERM $$",
        "kill -KILL $$",
        "yes | head -1",
        "umask",
        "head -c 300000 /dev/zero >&2; head -c 300000 /dev/zero; head -c 300000 /dev/zero >&2",
    ];
    for_each_sandbox(|fixture| {
        for script in scripts {
            let actual = fixture.shell_command(script).timeout(TEST_TIMEOUT).output().unwrap();
            let expected = build_unconfined_command(&fixture.scratch, "sh")
                .args(["-c", script])
                .output()
                .unwrap();
            assert_eq!(actual.status.code(), expected.status.code(), "{script}");
            assert_eq!(actual.status.signal(), expected.status.signal(), "{script}");
            assert_eq!(actual.status.success(), expected.status.success(), "{script}");
            assert!(
                actual.stdout == expected.stdout && actual.stderr == expected.stderr,
                "{script}"
            );
        }
    });
}

#[test]
fn arguments_arrive_byte_for_byte() {
    let args = [&b""[..], b"a b", b"--", b"\xff\n", &[b'x'; 100_000]];
    for_each_sandbox(|fixture| {
        let mut printf = fixture.command("printf");
        let output = printf.arg("%s/").args(args.map(OsStr::from_bytes)).output().unwrap();
        assert!(output.stdout == [&args.join(&b'/')[..], b"/"].concat());
    });
}

#[test]
fn piped_streams_work_and_wait_closes_stdin() {
    for_each_sandbox(|fixture| {
        let mut cat = fixture.command("cat");
        cat.stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .timeout(TEST_TIMEOUT);
        let mut child = cat.spawn().unwrap();
        assert!(child.stderr.is_none());
        for word in ["one", "two"] {
            writeln!(child.stdin.as_mut().unwrap(), "{word}").unwrap();
            assert_eq!(read_line(child.stdout.as_mut().unwrap()), word);
        }
        assert!(child.wait().unwrap().success());
    });
}

#[test]
fn a_pipe_reaches_eof_when_the_running_command_closes_it() {
    for_each_sandbox(|fixture| {
        let mut command = fixture.shell_command("echo last; exec sleep 300 <&- >&-");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let stdout = child.stdout.as_mut().unwrap();
        assert_eq!([read_line(stdout), read_line(stdout)], ["last", ""]);
        assert!(child.stdin.as_mut().unwrap().write_all(&[0; 1 << 20]).is_err());
        assert!(child.try_wait().unwrap().is_none());
    });
}

#[test]
fn one_jail_can_be_piped_into_another_that_writes_to_a_file() {
    for_each_sandbox(|fixture| {
        let mut first = fixture.shell_command("echo quiet").stdout(Stdio::piped()).spawn().unwrap();
        let file = File::create(fixture.scratch.path("outside/log")).unwrap();
        let mut second = fixture.shell_command("tr a-z A-Z");
        second.stdin(first.stdout.take().unwrap()).stdout(file).timeout(TEST_TIMEOUT);
        assert!(second.status().unwrap().success() && first.wait().unwrap().success());
        assert_eq!(fixture.scratch.read("outside/log"), "QUIET\n");
    });
}

#[test]
fn a_builder_can_be_spawned_again() {
    for_each_sandbox(|fixture| {
        let mut command = fixture.shell_command("echo x");
        command.stdout(File::create(fixture.scratch.path("outside/log")).unwrap());
        assert!(command.status().unwrap().success() && command.status().unwrap().success());
        assert_eq!(fixture.scratch.read("outside/log"), "x\nx\n");
    });
}

#[test]
fn try_wait_does_not_block_and_the_status_is_kept() {
    for_each_sandbox(|fixture| {
        let mut child =
            fixture.shell_command("read line; exit 7").stdin(Stdio::piped()).spawn().unwrap();
        assert!(child.try_wait().unwrap().is_none());
        child.stdin = None;
        while child.try_wait().unwrap().is_none() {
            assert!(is_readable(&child, TEST_TIMEOUT));
        }
        child.kill().unwrap();
        assert_eq!(child.try_wait().unwrap().unwrap().code(), Some(7));
        assert_eq!(child.wait().unwrap().code(), Some(7));
    });
}

#[test]
fn a_signal_reaches_the_command_and_kill_ends_it() {
    for_each_sandbox(|fixture| {
        let mut command =
            fixture.shell_command("trap 'echo caught' TERM; sleep 300 & echo up; wait; wait");
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut stdout = child.stdout.take().unwrap();
        assert_eq!(read_line(&mut stdout), "up");
        child.signal(libc::SIGTERM).unwrap();
        assert_eq!(read_line(&mut stdout), "caught");
        child.kill().unwrap();
        let status = child.wait().unwrap();
        assert_eq!((status.signal(), status.timed_out()), (Some(libc::SIGKILL), false));
    });
}

#[test]
fn only_the_passed_descriptors_are_inherited_at_their_numbers() {
    for_each_sandbox(|fixture| {
        let mut command = fixture.command("bash");
        command.args(["-c", "for n in 3 4 5 6 7 200; do cat <&$n; done; ls -v /proc/self/fd"]);
        for number in [200, 7, 6, 5, 4, 3] {
            let (reader, mut writer) = pipe().unwrap();
            write!(writer, "{number},").unwrap();
            command.fd(number, OwnedFd::from(reader));
        }
        // 8 is the directory that `ls` is reading.
        let stdout = expect_stdout(command.timeout(TEST_TIMEOUT).output()).replace('\n', " ");
        assert_eq!(stdout, "3,4,5,6,7,200,0 1 2 3 4 5 6 7 8 200 ");
    });
}

#[test]
fn a_pty_becomes_the_controlling_terminal() {
    for_each_sandbox(|fixture| {
        let (mut pty, follower) = Pty::open();
        let script = "stty size; read word </dev/tty; echo \"got $word\" >/dev/stderr; exec cat";
        // A test suite that a script starts in the background inherits an ignored SIGINT.
        let mut command = fixture.command("env");
        command.args(["--default-signal", "sh", "-c", script]);
        let mut child = command.terminal(follower).spawn().unwrap();
        pty.expect("24 80").send_keys("this\n").expect("got this").send_keys("\x03");
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGINT));
    });
}

#[test]
fn the_environment_is_the_policys_with_the_builders_changes() {
    for_each_sandbox(|fixture| {
        let grants =
            fixture.scratch.policy().write(".").env("A=policy").env("B=policy").env("C=policy");
        let fixture = fixture.map_sandbox(|sandbox| sandbox.with_grants(grants.freeze().unwrap()));
        let mut command = fixture.shell_command("echo $A ${B-unset} $C ${D-unset} ${E-unset}");
        assert_eq!(expect_stdout(command.output()), "policy policy policy unset unset\n");
        command.env("A", "own").env_remove("B").envs([("D", "d"), ("E", "e")]).env_remove("E");
        assert_eq!(expect_stdout(command.output()), "own unset policy d unset\n");
        let mut env = fixture.command("/usr/bin/env");
        assert_eq!(expect_stdout(env.env("A", "a").env_clear().env("B", "b").output()), "B=b\n");
    });
}

#[test]
fn a_relative_program_is_found_from_the_working_directory() {
    for_each_sandbox(|fixture| {
        expect_stdout(
            fixture
                .shell_command("mkdir sub; printf '#!/bin/sh\\npwd' >sub/here; chmod +x sub/here")
                .output(),
        );
        let sub = fixture.scratch.path("ws/sub");
        let stdout = expect_stdout(fixture.command("./here").current_dir(&sub).output());
        assert_eq!(stdout.trim_end(), sub.to_str().unwrap());
    });
}

#[test]
fn a_backend_runs_a_task_with_the_grants_of_its_dispatch() {
    for_each_sandbox(|fixture| {
        let backend: Box<dyn pinfold::Backend> = Box::new(fixture.sandbox.backend());
        let grants = fixture.scratch.policy().read("../outside").freeze().unwrap();
        let mut task = Task::new("sh");
        task.args = vec!["-c".into(), "cat secret; touch ../ws/file || echo ' closed'".into()];
        task.cwd = Some(fixture.scratch.path("outside"));
        assert_eq!(
            expect_stdout(pinfold::dispatch(&*backend, &grants, &task)),
            "dummy-secret closed\n"
        );
    });
}
