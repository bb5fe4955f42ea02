//! The standard streams and the argument parsing of the `pinfold` executable.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;

use crate::support::{
    CommandOutput, Scratch, build_pinfold_command, for_each_sandbox, get_pinfold_path,
};

fn create_broken_pipe() -> std::io::PipeWriter {
    std::io::pipe().unwrap().1
}

#[test]
fn a_failed_write_to_stdout_does_not_panic() {
    let scratch = Scratch::new();
    CommandOutput::capture(build_pinfold_command(&scratch).args([
        "run",
        "--journal=log",
        "--",
        "no-such-program",
    ]));
    let why = ["why", "read", "/usr"];
    for args in
        [&["--help"][..], &["man"], &["completions", "zsh"], &["journal", "show", "log"], &why]
    {
        assert_ne!(
            CommandOutput::capture(build_pinfold_command(&scratch).args(args)).expect_success(),
            ""
        );
        let full_device_output = CommandOutput::capture(
            build_pinfold_command(&scratch).args(args).stdout(File::create("/dev/full").unwrap()),
        );
        assert!(
            full_device_output.expect_refusal().starts_with("pinfold: cannot write"),
            "{args:?}"
        );
        // A child of another test can briefly inherit the read end, so retry.
        let write_to_broken_pipe = || {
            build_pinfold_command(&scratch)
                .args(args)
                .stdout(create_broken_pipe())
                .output()
                .unwrap()
        };
        let failure = std::iter::repeat_with(write_to_broken_pipe)
            .take(20)
            .find(|output| !output.status.success());
        let failure = failure.unwrap();
        assert_eq!((failure.status.signal(), failure.stderr), (Some(libc::SIGPIPE), vec![]));
    }
}

#[test]
fn a_warning_to_a_broken_pipe_does_not_end_the_command() {
    for_each_sandbox(|fixture| {
        let mut run = fixture.arm.build_command(&fixture.scratch, &["--read=absent"]);
        run.args(["sh", "-c", "sleep 0.1; exit 7"]).stderr(create_broken_pipe());
        assert_eq!(run.status().unwrap().code(), Some(7));
    });
}

#[test]
fn invalid_flags_or_an_invalid_policy_create_no_journal() {
    let scratch = Scratch::new();
    scratch.write_file("policy.toml", "raed = []");
    let run = |flag| {
        CommandOutput::capture(build_pinfold_command(&scratch).args([
            "run",
            "--journal=log",
            flag,
            "--",
            "true",
        ]))
    };
    for flag in ["--policy=../policy.toml", "--read=${nowhere}", "--timeout=0", "--raed=."] {
        run(flag).expect_refusal();
        assert!(!scratch.path("ws/log").exists(), "{flag}");
    }
    run("--read=.");
    assert!(scratch.path("ws/log").exists());
}

#[test]
fn an_invalid_argument_is_escaped_in_the_error() {
    let (scratch, argument) = (Scratch::new(), "x\x1b[2J\u{202e}\npinfold: forged");
    let (flag, flag_with_value) = (format!("--{argument}"), format!("--explain={argument}"));
    let numeric_flag = format!("--max-processes={argument}");
    for args in [
        &[argument][..],
        &["run", &flag],
        &["run", &flag_with_value],
        &["run", &numeric_flag],
        &["man", argument],
    ] {
        let message =
            CommandOutput::capture(build_pinfold_command(&scratch).args(args)).expect_refusal();
        assert!(
            message.contains(r"\x0apinfold: forged") && message.contains("--help"),
            "{message}"
        );
        assert!(!message.contains(['\x1b', '\u{202e}']), "{message:?}");
    }
}

#[test]
fn flags_after_the_program_belong_to_it_without_a_separator() {
    for_each_sandbox(|fixture| {
        let run = fixture.arm.build_command(&fixture.scratch, &["--read=."]);
        let mut without_separator = build_pinfold_command(&fixture.scratch);
        without_separator.args(run.get_args().filter(|argument| *argument != "--"));
        assert_eq!(
            CommandOutput::capture(without_separator.args(["echo", "--write=/", "--", "-h"]))
                .expect_success(),
            "--write=/ -- -h\n"
        );
    });
}

#[test]
fn the_limit_flags_set_the_resource_limits() {
    for_each_sandbox(|fixture| {
        let flags =
            ["--read=.", "--max-address-space=1G", "--max-cpu=1500ms", "--max-file-size=1M"];
        let output =
            fixture.arm.run_shell(&fixture.scratch, &flags, "ulimit -v; ulimit -t; ulimit -f");
        assert_eq!(output.expect_success(), "1048576\n2\n2048\n");
    });
}

#[test]
fn the_apparmor_profile_is_for_this_executable() {
    let profile = CommandOutput::capture(
        build_pinfold_command(&Scratch::new()).args(["doctor", "--apparmor"]),
    )
    .expect_success();
    let name = get_pinfold_path().file_name().unwrap().to_str().unwrap().to_owned();
    assert!(profile.contains(&format!("/{name}\" flags=(unconfined) {{\n  userns,")), "{profile}");
}
