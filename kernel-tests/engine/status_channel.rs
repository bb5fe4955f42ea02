//! `pinfold run --status-fd` and `--status-file`.

use pinfold::{ErrorKind, Outcome, RunStatus};
use serde_json::{Value, json};

use crate::support::*;

fn read_status(scratch: &Scratch, path: &str) -> RunStatus {
    RunStatus::parse(scratch.read(path).as_bytes()).unwrap()
}

#[test]
fn the_status_is_one_json_object_with_every_key() {
    let scratch = Scratch::new();
    scratch.create_symlink("ws/data", "../outside");
    for_each_arm(&[], |arm| {
        let run = |grant| {
            let output = arm.run_shell(&scratch, &["--status-file=../status", grant], "exit 125");
            assert_eq!(output.code, Some(125));
            serde_json::from_str::<Value>(&scratch.read("status")).unwrap()
        };
        let refused = run("--read=data");
        assert_eq!((&refused["outcome"], &refused["code"]), (&json!("refused"), &Value::Null));
        assert_eq!(refused["error"]["kind"], "refused");
        assert_contains(&refused["error"]["message"], "outside");
        assert_contains(&refused["error"]["hints"][0], "--read ");
        let expected = json!({
            "outcome": "exited", "code": 125, "signal": null, "kill_cause": null, "error": null,
            "warnings": [], "checkpoint": null,
        });
        assert_eq!(run("--read=."), expected);
    });
}

#[test]
fn errors_before_the_dispatch_are_reported() {
    let scratch = Scratch::new();
    for (flag, expected) in [
        ("--timeout=soon", (Outcome::Refused, ErrorKind::Policy)),
        ("--no-such-flag", (Outcome::Refused, ErrorKind::Policy)),
        ("--read=${typo}", (Outcome::Refused, ErrorKind::Policy)),
        ("--policy=absent.toml", (Outcome::Failed, ErrorKind::Os)),
    ] {
        scratch.write_file("status", "stale");
        get_best_arm()
            .run_shell(&scratch, &["--status-file=../status", flag], "true")
            .expect_refusal();
        let status = read_status(&scratch, "status");
        assert_eq!((status.outcome, status.error.unwrap().kind), expected, "{flag}");
    }
}

#[test]
fn a_command_cannot_forge_a_status_inside_a_write_grant() {
    let attempts = [
        "echo forged >>out/status",
        "echo forged >new && mv new out/status",
        "ln out/status link",
        "chmod 0 out/status",
        "rm out/status",
        "mv out moved",
    ];
    let script =
        attempts.map(|attempt| format!("({attempt}) && echo changed; ")).concat() + "exit 3";
    for_each_broker_arm(|arm| {
        for flag in [Some("--status-file=out/status"), Some("--status-fd=3"), None] {
            let scratch = Scratch::new();
            scratch.create_dir("ws/out");
            let flags = Vec::from_iter(flag.into_iter().chain(["--write=."]));
            let mut command = arm.build_command(&scratch, &flags);
            let mut command =
                wrap_in_shell(&scratch, "exec 3>out/status", command.args(["sh", "-c", &script]));
            let change_count = CommandOutput::capture(&mut command).stdout.lines().count();
            assert_eq!(change_count, if flag.is_some() { 0 } else { attempts.len() }, "{flag:?}");
            if flag.is_some() {
                assert_eq!(read_status(&scratch, "ws/out/status").code, Some(3));
            }
        }
    });
}

#[test]
fn a_command_cannot_reach_the_status_descriptor() {
    let scratch = Scratch::new();
    let script = "echo forged >&3; for pid in self 1 $PPID $CALLER; do echo forged >/proc/$pid/fd/3; done; exit 3";
    for_each_arm(&[], |arm| {
        let mut command =
            arm.build_command(&scratch, &["--status-fd=3", "--read=.", "--env=CALLER"]);
        command.args(["sh", "-c", script]);
        let mut command =
            wrap_in_shell(&scratch, "exec 3>&1 >/dev/null; export CALLER=$$", &command);
        let stdout = CommandOutput::capture(&mut command).stdout;
        assert_eq!(RunStatus::parse(stdout.as_bytes()).unwrap().code, Some(3));
    });
}

#[test]
fn a_channel_that_the_command_could_write_is_refused_and_left_unchanged() {
    let scratch = Scratch::new();
    scratch.write_file("ws/linked", "kept").create_symlink("ws/symlink", "../outside/secret");
    std::fs::hard_link(scratch.path("ws/linked"), scratch.path("ws/alias")).unwrap();
    for (setup, flag, expected) in [
        ("exec 3>&1", "--status-fd=3", "same file"),
        ("exec 3<&-", "--status-fd=3", "was not passed"),
        ("exec 3<../outside/secret", "--status-fd=3", "not open for writing"),
        ("", "--status-fd=1", "--status-fd"),
        ("exec >>log", "--status-file=log", "same file"),
        ("", "--status-file=linked", "hard link"),
        ("", "--status-file=symlink", "symlink"),
        ("", "--status-file=/dev/null", "not a regular file"),
    ] {
        let mut command = get_best_arm().build_command(&scratch, &["--write=.", flag]);
        let mut command = wrap_in_shell(&scratch, setup, command.args(["touch", "ran"]));
        assert_contains(CommandOutput::capture(&mut command).expect_refusal(), expected);
        assert!(!scratch.path("ws/ran").exists());
    }
    assert_eq!([scratch.read("ws/linked"), scratch.read("outside/secret")], ["kept", SECRET]);
}

#[test]
fn arg0_and_a_policy_in_a_descriptor_are_accepted() {
    let scratch = Scratch::new();
    scratch.write_file("ws/file", "granted");
    for_each_arm(&[], |arm| {
        let mut command = arm.build_command(&scratch, &["--arg0", "name", "--policy=/dev/fd/3"]);
        command.args(["sh", "-c", "echo $0; cat file"]);
        let setup = "exec 3<<END\nread = ['.']\nEND";
        let output = CommandOutput::capture(&mut wrap_in_shell(&scratch, setup, &command));
        assert_eq!(output.expect_success(), "name\ngranted");
    });
}
