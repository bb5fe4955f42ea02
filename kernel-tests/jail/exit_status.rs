//! The exit status of a run, and the errors for a program that cannot start.

use std::assert_matches;
use std::os::unix::process::ExitStatusExt;

use pinfold::Error;

use crate::support::{
    CommandOutput, JOURNAL_FLAG, Scratch, assert_single_diagnostic, for_each_arm, get_probe_path,
    install_script, path_to_str, take_journal,
};

#[test]
fn a_run_prints_nothing_and_exits_with_the_commands_code() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        for code in [0, 1, 125, 127, 255] {
            let output = arm.run_shell(&scratch, &["--read=."], &format!("exit {code}"));
            assert_eq!((output.code, &*output.stdout, &*output.stderr), (Some(code), "", ""));
        }
    });
}

#[test]
fn exit_143_is_distinguished_from_death_by_sigterm() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let sandbox = arm.create_sandbox(scratch.policy());
        for (script, expected) in [
            ("exit 143", (Some(143), None)),
            ("kill -TERM $$", (None, Some(15))),
            ("kill -KILL $$", (None, Some(9))),
        ] {
            let mut run = arm.build_command(&scratch, &[JOURNAL_FLAG, "--read=."]);
            let status = run.args(["sh", "-c", script]).status().unwrap();
            assert_eq!((status.code(), status.signal()), expected);

            let exit = take_journal(&scratch).pop().unwrap();
            let get_field = |name: &str| exit[name].as_i64().map(|number| number as i32);
            assert_eq!((get_field("code"), get_field("signal")), expected);

            let status = sandbox.command("sh").args(["-c", script]).status().unwrap();
            assert_eq!((status.code(), status.signal()), expected);
        }
    });
}

#[test]
fn a_timeout_exits_124() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let output =
            arm.run_shell(&scratch, &[JOURNAL_FLAG, "--read=.", "--timeout=50ms"], "sleep 600");
        assert_eq!(output.code, Some(124), "{output:#?}");
        assert_eq!(take_journal(&scratch).pop().unwrap()["timed_out"], true);
        arm.run_shell(&scratch, &["--read=.", "--timeout=10m"], "true").expect_success();
    });
}

#[test]
fn a_non_executable_program_exits_126_and_a_missing_one_127() {
    let scratch = Scratch::new();
    scratch.write_file("ws/plain", "").create_dir("ws/directory");
    install_script(&scratch, "ws/orphan", "#!/no/such/interpreter\n");
    install_script(&scratch, "home/bin/tool", "#!/bin/sh\necho ran\n");
    let path = format!("{}/bin:/usr/bin", path_to_str(&scratch.home));
    for_each_arm(&[], |arm| {
        let run = |flags: &[&str], program| {
            CommandOutput::capture(
                arm.build_command(&scratch, flags).arg(program).env("PATH", &path),
            )
        };
        for (program, code, fragments) in [
            ("no-such-program", 127, &["no-such-program", "not found"][..]),
            ("./missing", 127, &["missing"]),
            ("./plain", 126, &["plain"]),
            ("./directory", 126, &["directory"]),
            ("./orphan", 126, &["orphan", "interpreter"]),
            ("tool", 126, &["--read", "home/bin"]),
        ] {
            let output = run(&["--read=."], program);
            assert_eq!(output.code, Some(code), "{program}: {output:#?}");
            assert_single_diagnostic(&output.stderr, fragments);
        }
        assert_eq!(run(&["--read=.", "--read=~/bin"], "tool").expect_success(), "ran\n");
    });
}

#[test]
fn each_start_failure_has_its_own_error_variant() {
    let scratch = Scratch::new();
    scratch.write_file("ws/plain", "").create_symlink("ws/escaping", "../outside");
    for_each_arm(&[], |arm| {
        let get_error = |grant, program: &str| {
            arm.create_sandbox(scratch.policy().read(grant)).command(program).status().unwrap_err()
        };
        assert_matches!(get_error("escaping", "true"), Error::Refused(_));
        assert_matches!(get_error(".", "no-such-program"), Error::NotFound { .. });
        assert_matches!(
            get_error(".", path_to_str(&scratch.path("ws/plain"))),
            Error::CannotRun { .. }
        );
    });
}

#[test]
fn a_script_without_a_shebang_exits_126_with_the_line_to_add() {
    let scratch = Scratch::new();
    install_script(&scratch, "ws/no-shebang", "echo ran\n");
    for_each_arm(&[], |arm| {
        let output =
            CommandOutput::capture(arm.build_command(&scratch, &["--read=."]).arg("./no-shebang"));
        assert_eq!(output.code, Some(126), "{output:#?}");
        assert_single_diagnostic(&output.stderr, &["#!/bin/sh"]);
    });
}

#[test]
fn a_command_that_calls_ptrace_traceme_still_receives_signals() {
    for_each_arm(&[], |arm| {
        let (scratch, probe) = (Scratch::new(), get_probe_path());
        let mut run =
            arm.build_command(&scratch, &["--timeout", "60s", "--read", probe.to_str().unwrap()]);
        assert_eq!(
            CommandOutput::capture(run.arg(&probe).arg("traced")).expect_success(),
            "handled 1\n"
        );
    });
}
