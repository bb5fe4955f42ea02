//! Commands that the engine spawns itself, from `Sandbox::wrap`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use pinfold::checkpoint::{RollbackOptions, Store};
use pinfold::{
    ErrorKind, Guarantee, Journal, KillCause, Limit, Outcome, Policy, RunStatus, Sandbox, Wrapped,
};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

fn create_sandbox(arm: &AvailableArm, policy: Policy) -> Sandbox {
    arm.create_sandbox(policy).wrapper(get_pinfold_path())
}

fn wrap_script(sandbox: &Sandbox, script: &str) -> Wrapped {
    sandbox.wrap("sh", ["-c", script]).unwrap()
}

fn run_wrapped(wrapped: Wrapped) -> (CommandOutput, RunStatus) {
    let (mut command, mut reader) = wrapped.into_command_with_status().unwrap();
    (CommandOutput::capture(&mut command), reader.read().unwrap())
}

/// Builds a command from `argv`, in a directory and an environment that are not the engine's.
fn build_from_argv(scratch: &Scratch, argv: &[OsString]) -> Command {
    let mut command = build_unconfined_command(scratch, &argv[0]);
    command.args(&argv[1..]).current_dir(scratch.path("outside")).env("HOME", "/nonexistent");
    command
}

/// Whether `text` is in an argument, as it is or in base64.
fn is_in_argv(argv: &[OsString], text: &str) -> bool {
    argv.iter().any(|argument| {
        let decoded = BASE64_STANDARD_NO_PAD.decode(argument.as_bytes()).unwrap_or_default();
        decode_lossy(&[argument.as_bytes(), &decoded].concat()).contains(text)
    })
}

#[test]
fn a_symlink_planted_after_wrap_is_refused_and_differs_from_exit_125() {
    for_each_arm(&[], |arm| {
        let scratch = Scratch::new();
        scratch.write_file("ws/data/secret", "public");
        let sandbox = create_sandbox(arm, scratch.policy().read("data"))
            .journal(Journal::open(scratch.path("journal")).unwrap());
        let wrapped = wrap_script(&sandbox, "cat data/secret; exit 125");
        let (mut command, mut reader) = wrapped.into_command_with_status().unwrap();

        let (output, status) = (CommandOutput::capture(&mut command), reader.read().unwrap());
        assert_eq!((output.code, &*output.stdout), (Some(125), "public"));
        assert_eq!((status.outcome, status.code, status.error), (Outcome::Exited, Some(125), None));

        std::fs::remove_dir_all(scratch.path("ws/data")).unwrap();
        scratch.create_symlink("ws/data", "../outside");
        assert_eq!(scratch.read("ws/data/secret"), SECRET);
        CommandOutput::capture(&mut command).expect_refusal();
        let status = reader.read().unwrap();
        let error = status.error.unwrap();
        assert_eq!((status.outcome, status.code), (Outcome::Refused, None));
        assert_eq!(error.kind, ErrorKind::Refused);
        assert_contains(&error.hints[0], "Policy::read(");
        let events = read_journal(scratch.path("journal"));
        let count_events = |name| filter_events(&events, name).len();
        assert_eq!(["exec", "fs.path_mismatch"].map(count_events), [1, 1]);
    });
}

/// A wrapper that froze the policy again would trust the new target of `${cwd}`.
#[test]
fn a_symlink_planted_at_the_base_directory_is_refused() {
    for_each_arm(&[], |arm| {
        let scratch = Scratch::new();
        scratch.write_file("ws/secret", "public");
        let wrapped = wrap_script(&create_sandbox(arm, scratch.policy().read(".")), "cat secret");
        assert_eq!(run_wrapped(wrapped.clone()).0.expect_success(), "public");
        std::fs::rename(&scratch.workspace, scratch.path("moved")).unwrap();
        scratch.create_symlink("ws", "outside");
        let (output, status) = run_wrapped(wrapped);
        assert_eq!((&*output.stdout, status.outcome), ("", Outcome::Refused));
    });
}

#[test]
fn an_argv_keeps_the_layers_the_anchors_the_arm_and_the_journal() {
    for_each_arm(&[Guarantee::Denies], |arm| {
        let scratch = Scratch::new();
        for name in ["ws/sub/a", "ws/sub/.env", "ws/sub/b.key", "ws/other", "home/note"] {
            scratch.write_file(name, format!("{name}\n"));
        }
        let outer = Policy::new().read("sub").read("~/note").deny("**/*.key");
        let policy = scratch.policy().read(".").read("~").deny("sub/.env").within(outer);
        let sandbox = create_sandbox(arm, policy)
            .allow_missing(Guarantee::Metadata)
            .journal(Journal::open(scratch.path("journal")).unwrap());
        let mut command = sandbox.command("sh");
        let script = "echo \"$0\"; cat a .env b.key ../other ~/note; true";
        command.arg0("-- name").args(["-c", script]).current_dir("sub");
        let expected = "-- name\nws/sub/a\nhome/note\n";
        assert_eq!(expect_stdout(command.output()), expected);

        let mut wrapped = build_from_argv(&scratch, &command.wrap().unwrap().argv().unwrap());
        assert_eq!(CommandOutput::capture(&mut wrapped).expect_success(), expected);
        let mut events = read_journal(scratch.path("journal"));
        for event in &mut events {
            let is_per_line = |key: &str| ["seq", "prev", "time", "run"].contains(&key);
            event.as_object_mut().unwrap().retain(|key, _| !is_per_line(key));
        }
        for name in ["run.begin", "exec"] {
            let [direct, wrapped] = filter_events(&events, name)[..] else { panic!("{events:#?}") };
            assert_eq!(direct, wrapped);
        }
        assert_eq!(filter_events(&events, "exec")[0]["argv"][0], "-- name");
    });
}

#[test]
fn values_of_variables_are_not_in_the_argv_and_do_not_affect_the_wrapper() {
    for_each_arm(&[], |arm| {
        let scratch = Scratch::new();
        let policy = scratch.policy().read(".").env("*").env(format!("TOKEN={SECRET}"));
        let mut command = create_sandbox(arm, policy).command("/usr/bin/env");
        let wrapped = command.env("LD_SHOW_AUXV", "dummy-value").wrap().unwrap();
        let argv = wrapped.argv().unwrap();
        assert!(is_in_argv(&argv, path_to_str(&scratch.workspace)));
        assert!(!is_in_argv(&argv, SECRET) && !is_in_argv(&argv, "dummy-value"));

        let mut spawned = build_from_argv(&scratch, &argv);
        assert_contains(CommandOutput::capture(&mut spawned).expect_refusal(), "PINFOLD_WRAP_");
        spawned.envs(wrapped.env().iter().cloned()).env("PASSED", "at-spawn");
        let stdout = CommandOutput::capture(&mut spawned).expect_success();
        assert_contains_all(&stdout, &[&format!("TOKEN={SECRET}\n"), "PASSED=at-spawn\n"]);
        assert!(!stdout.contains("PINFOLD_WRAP_"), "{stdout}");
        assert_eq!(stdout.matches("AT_EXECFN").count(), 1, "{stdout}");
    });
}

#[test]
fn the_status_reports_signals_limits_missing_programs_and_warnings() {
    for_each_arm(&[], |arm| {
        let scratch = Scratch::new();
        let sandbox = create_sandbox(arm, scratch.policy().write("."));
        let run = |command: &mut pinfold::Command| run_wrapped(command.wrap().unwrap());

        let (output, status) =
            run(sandbox.command("sleep").arg("300").timeout(Duration::from_millis(1)));
        assert_eq!((output.code, status.outcome), (Some(124), Outcome::TimedOut));

        let mut writer = sandbox.command("dd");
        writer.args(["if=/dev/zero", "of=file", "count=8"]).limit(Limit::FileSize(1024));
        let (output, status) = run(&mut writer);
        assert_eq!((output.code, status.outcome), (None, Outcome::Signaled));
        assert_eq!(status.signal, Some(libc::SIGXFSZ));
        assert_eq!(status.kill_cause, Some(KillCause::FileSize));

        let (output, status) = run(&mut sandbox.command("no-such-program"));
        assert_eq!((output.code, status.outcome), (Some(127), Outcome::Failed));
        assert_eq!(status.error.unwrap().kind, ErrorKind::NotFound);

        let (output, status) = run(&mut create_sandbox(arm, scratch.policy()).command("true"));
        assert!(status.success() && output.stderr.is_empty(), "{output:#?}");
        assert_contains(status.warnings.concat(), "working directory");
    });
}

#[test]
fn the_wrapper_relays_signals_and_its_death_ends_the_jail() {
    for_each_arm(&[], |arm| {
        let scratch = Scratch::new();
        let sandbox = create_sandbox(arm, scratch.policy().read("."));
        let wrapped = wrap_script(&sandbox, "echo up; exec sleep 300");
        let (mut command, mut reader) = wrapped.into_command_with_status().unwrap();
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        for (signal, expected) in [(Signal::TERM, Some(Outcome::Signaled)), (Signal::KILL, None)] {
            let mut child = command.spawn().unwrap();
            let mut stdout = child.stdout.take().unwrap();
            assert_eq!(read_line(&mut stdout), "up");
            kill_process(Pid::from_child(&child), signal).unwrap();
            assert_eq!(child.wait().unwrap().signal(), Some(signal.as_raw()));
            // The pipe reaches EOF only when `sleep` has exited.
            assert_eq!(read_line(&mut stdout), "");
            assert_eq!(reader.read().ok().map(|status| status.outcome), expected);
        }
    });
}

#[test]
fn the_engine_can_add_arguments_and_change_the_working_directory() {
    let scratch = Scratch::new();
    scratch.create_dir("ws/sub");
    let sandbox = create_sandbox(get_best_arm(), scratch.policy().read("."));
    let wrapped = wrap_script(&sandbox, "basename \"$(pwd)\"; echo \"$0\"");
    let mut command = wrapped.clone().into_command().unwrap();
    assert_eq!(CommandOutput::capture(command.arg("--")).expect_success(), "ws\n--\n");
    let output = CommandOutput::capture(command.current_dir(scratch.path("ws/sub")));
    assert_eq!(output.expect_success(), "sub\n--\n");
    let mut spawned = build_from_argv(&scratch, &wrapped.inherit_cwd().argv().unwrap());
    let output = CommandOutput::capture(spawned.current_dir(scratch.path("ws/sub")));
    assert_eq!(output.expect_success(), "sub\nsh\n");
}

#[test]
fn a_descriptor_is_passed_only_on_request_and_never_the_status_channel() {
    for_each_arm(&[], |arm| {
        let scratch = Scratch::new();
        let wrapped = wrap_script(&create_sandbox(arm, scratch.policy().read(".")), "cat <&4");
        let run = |wrapped: Wrapped, redirections: &str| {
            let command = build_from_argv(&scratch, &wrapped.status_fd(3).argv().unwrap());
            let script = format!("exec 3>../status {redirections}");
            CommandOutput::capture(&mut wrap_in_shell(&scratch, &script, &command))
        };
        let passing = || wrapped.clone().pass_fd(4);
        assert_eq!(run(passing(), "4<../outside/secret").expect_success(), SECRET);
        run(wrapped.clone(), "4<../outside/secret").expect_failure();
        assert_contains(run(passing(), "").expect_refusal(), "was not passed");
        assert_contains(run(passing(), "4>&3").expect_refusal(), "same file");
        let status = RunStatus::parse(scratch.read("status").as_bytes()).unwrap();
        assert_eq!(status.outcome, Outcome::Failed);
    });
}

#[test]
fn a_policy_past_the_size_of_one_argument_or_of_an_argv_still_runs() {
    let scratch = Scratch::new();
    let wrap_with_length = |path_count| {
        let paths = (0..path_count).map(|index| format!("{index}/{}", "a/".repeat(50)));
        let policy = paths.fold(scratch.policy().read("."), Policy::read).env("NAME=value");
        wrap_script(&create_sandbox(get_best_arm(), policy), "echo $NAME")
    };
    let wrapped = wrap_with_length(1200);
    assert!(
        wrapped.argv().unwrap().iter().map(|argument| argument.len()).sum::<usize>() > 128 << 10
    );
    assert_eq!(run_wrapped(wrapped).0.expect_success(), "value\n");

    let wrapped = wrap_with_length(7000);
    assert_contains(expect_policy_error(wrapped.argv()), "past the limit");
    assert_eq!(run_wrapped(wrapped).0.expect_success(), "value\n");
}

#[test]
fn a_policy_in_a_descriptor_needs_no_environment() {
    let scratch = Scratch::new();
    let sandbox = create_sandbox(get_best_arm(), scratch.policy().read(".").env("NAME=value"));
    let (argv, fd) = wrap_script(&sandbox, "echo $NAME").argv_with_fd(5).unwrap();
    assert!(!is_in_argv(&argv, path_to_str(&scratch.workspace)));
    let mut spawned = build_from_argv(&scratch, &argv);
    assert_contains(CommandOutput::capture(&mut spawned).expect_refusal(), "descriptor 5");
    let mut spawned = wrap_in_shell(&scratch, "exec 5<&0 </dev/null", &spawned);
    assert_eq!(CommandOutput::capture(spawned.stdin(fd)).expect_success(), "value\n");
}

#[test]
fn a_modified_argv_runs_nothing() {
    let scratch = Scratch::new();
    let sandbox = create_sandbox(get_best_arm(), scratch.policy().read("."));
    let wrapped = wrap_script(&sandbox, "echo ran").status_file(scratch.path("status"));
    let mut argv = wrapped.argv().unwrap();
    let run = |argv: &[OsString]| CommandOutput::capture(&mut build_from_argv(&scratch, argv));
    assert_eq!(run(&argv).expect_success(), "ran\n");
    for length in 2..=5 {
        assert_contains(run(&argv[..length]).expect_refusal(), "unmodified argv");
    }
    argv[3] = OsStr::from_bytes(&argv[3].as_bytes()[..400]).into();
    assert_contains(run(&argv).expect_refusal(), "truncated or corrupt");
    assert_eq!(
        RunStatus::parse(scratch.read("status").as_bytes()).unwrap().outcome,
        Outcome::Refused
    );
}

#[test]
fn a_setting_that_cannot_leave_the_engine_is_an_error() {
    let scratch = Scratch::new();
    let sandbox = create_sandbox(get_best_arm(), scratch.policy().write("."));
    let recording = Store::new(scratch.path("store")).begin(&scratch.workspace, "test").unwrap();
    let sink = Journal::to(RecordingSink::with_capacity(1));
    let unwrappable = get_best_arm().create_sandbox(scratch.policy());
    for (result, expected) in [
        (sandbox.clone().checkpoint(&recording).command("true").wrap(), "checkpoint"),
        (sandbox.clone().journal(sink).command("true").wrap(), "sink"),
        (sandbox.command("true").explain(true).wrap(), "explanation"),
        (sandbox.command("true").stdout(pinfold::Stdio::piped()).wrap(), "descriptor 1"),
        (sandbox.command("true").arg0("a\0").wrap(), "arg0 contains a NUL"),
        (unwrappable.command("true").wrap(), "Sandbox::wrapper"),
    ] {
        assert_contains(result.unwrap_err(), expected);
    }
}

#[test]
fn a_journal_that_was_replaced_after_wrap_is_not_written() {
    let scratch = Scratch::new();
    let journal = Journal::open(scratch.path("journal")).unwrap();
    let sandbox = create_sandbox(get_best_arm(), scratch.policy().read(".")).journal(journal);
    let wrapped = wrap_script(&sandbox, "echo ran");
    std::fs::rename(scratch.path("journal"), scratch.path("rotated")).unwrap();
    scratch.write_file("journal", "");
    assert_contains(run_wrapped(wrapped).0.expect_refusal(), "replaced");
    assert_eq!(run_wrapped(wrap_script(&sandbox, "echo ran")).0.expect_success(), "ran\n");
    assert_eq!(filter_events(&read_journal(scratch.path("rotated")), "exec").len(), 1);
    assert_eq!(scratch.read("journal"), "");
}

#[test]
fn a_wrapped_run_records_its_own_checkpoint() {
    for_each_broker_arm(|arm| {
        let scratch = Scratch::new();
        scratch.write_file("ws/file", "before");
        let store = Store::new(scratch.path("store"));
        let sandbox = create_sandbox(arm, scratch.policy().write("."));
        let (_, status) = run_wrapped(wrap_script(&sandbox, "echo after >file").checkpoint(&store));
        assert_eq!(scratch.read("ws/file"), "after\n");
        let _ = store
            .get(&status.checkpoint.unwrap())
            .unwrap()
            .rollback(&RollbackOptions::new())
            .unwrap();
        assert_eq!(scratch.read("ws/file"), "before");
    });
}

#[test]
fn no_command_or_guard_can_replace_the_wrapper() {
    let scratch = Scratch::new();
    let wrapper = install_program(&scratch, get_pinfold_path(), "ws/wrapper");
    for_each_broker_arm(|arm| {
        let sandbox = arm.create_sandbox(scratch.policy().write(".")).wrapper(&wrapper);
        let script = "touch new && mv new other && echo started; mv other wrapper";
        let direct = sandbox.command("sh").args(["-c", script]).output().unwrap();
        assert!(direct.stdout == b"started\n" && !direct.status.success(), "{direct:?}");
        let (output, status) = run_wrapped(wrap_script(&sandbox, script));
        assert!(output.stdout == "started\n" && !status.success(), "{output:?}");
        let guard = sandbox.guard().unwrap();
        guard.rename("other", "new").unwrap();
        assert!(guard.rename("new", "wrapper").unwrap_err().denial().is_some());
        assert!(guard.write_atomic("wrapper", "").unwrap_err().denial().is_some());
    });
}

#[test]
fn two_wrapped_commands_in_one_environment_keep_their_own_variables() {
    let scratch = Scratch::new();
    let sandbox = create_sandbox(get_best_arm(), scratch.policy().read(".").env("*"));
    let values = ["first", "second"];
    let commands = values.map(|value| sandbox.command("env").env("TOKEN", value).wrap().unwrap());
    for (wrapped, value) in commands.iter().zip(values) {
        let mut spawned = build_from_argv(&scratch, &wrapped.argv().unwrap());
        spawned.envs(commands.iter().flat_map(Wrapped::env).cloned());
        let stdout = CommandOutput::capture(&mut spawned).expect_success();
        assert_contains(&stdout, &format!("TOKEN={value}\n"));
        assert!(!stdout.contains("PINFOLD_WRAP_"), "{stdout}");
    }
}

#[test]
fn a_symlink_in_the_status_files_path_cannot_be_replaced() {
    let script = "rm latest && mkdir latest && echo forged >latest/status; exit 3";
    for_each_broker_arm(|arm| {
        for front_end in ["library", "command line", "unprotected"] {
            let scratch = Scratch::new();
            scratch.create_dir("ws/run").create_symlink("ws/latest", "run");
            let wrapped = wrap_script(&create_sandbox(arm, scratch.policy().write(".")), script);
            let run =
                |wrapped: Wrapped| CommandOutput::capture(&mut wrapped.into_command().unwrap());
            match front_end {
                "library" => run(wrapped.status_file(scratch.path("ws/latest/status"))),
                "unprotected" => run(wrapped),
                _ => arm.run_shell(&scratch, &["--status-file=latest/status", "--write=."], script),
            };
            let status = RunStatus::parse(scratch.read("ws/latest/status").as_bytes());
            let expected = (front_end != "unprotected").then_some(3);
            assert_eq!(status.ok().and_then(|status| status.code), expected, "{front_end}");
        }
    });
}
