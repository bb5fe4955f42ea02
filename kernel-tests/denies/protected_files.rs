//! The command cannot modify the journal, the policy files or the pinned executables.

use std::process::Command;

use pinfold::Arm;

use crate::support::{
    CommandOutput, ProbeSession, Scratch, build_jailed_probe, build_unconfined_command,
    create_tree, for_each_broker_arm, get_pinfold_path, read_journal,
};

/// Asserts that no call modifies `protected/NAME`. As a control, the same calls modify
/// `other/file`.
fn assert_unmodifiable(session: &mut ProbeSession, name: &str) {
    let calls = [
        "chmod DIR/NAME 0o777",
        "SYS_truncate DIR/NAME 1",
        "append DIR/NAME",
        "link DIR/NAME linked",
        "rename replacement DIR/NAME",
        "unlink DIR/NAME",
        "rename DIR moved",
    ];
    for call in calls {
        let result = session.call(&call.replace("DIR", "protected").replace("NAME", name));
        assert!(result.starts_with('E'), "{call}: {result}");
        session.expect_success(&call.replace("DIR", "other").replace("NAME", "file"));
    }
}

fn create_workspace() -> Scratch {
    create_tree(&["protected/", "other/file", "replacement"])
}

#[test]
fn the_journal_can_be_neither_read_nor_changed() {
    for_each_broker_arm(|arm| {
        let scratch = create_workspace();
        let mut session = ProbeSession::start(build_jailed_probe(
            arm,
            &scratch,
            "--write . --journal protected/journal",
        ));
        assert_eq!(session.call("read protected/journal"), "EACCES");
        assert_unmodifiable(&mut session, "journal");
        drop(session);
        assert_eq!(
            read_journal(scratch.path("ws/protected/journal")).last().unwrap()["event"],
            "exit"
        );
    });
}

#[test]
fn a_policy_file_can_be_read_but_not_changed() {
    for_each_broker_arm(|arm| {
        for flags in ["--policy protected/policy", "--write . --within protected/policy"] {
            let scratch = create_workspace();
            scratch.write_file("ws/protected/policy", "write = ['/']");
            let mut session = ProbeSession::start(build_jailed_probe(arm, &scratch, flags));
            session.expect_success("read protected/policy");
            assert_unmodifiable(&mut session, "policy");
        }
    });
}

#[test]
fn the_running_executable_cannot_be_changed() {
    let installed = Scratch::new();
    CommandOutput::capture(Command::new("cp").arg(get_pinfold_path()).arg(&installed.root))
        .expect_success();
    for_each_broker_arm(|arm| {
        let scratch = create_workspace();
        std::fs::hard_link(installed.path("pinfold"), scratch.path("ws/protected/pinfold"))
            .unwrap();
        let mut command = build_unconfined_command(&scratch, scratch.path("ws/protected/pinfold"));
        command.args(build_jailed_probe(arm, &scratch, "--write .").get_args());
        assert_unmodifiable(&mut ProbeSession::start(command), "pinfold");
    });
}

#[test]
fn the_bwrap_in_use_cannot_be_changed() {
    for_each_broker_arm(|arm| {
        if arm.kind == Arm::Bwrap {
            let scratch = create_workspace();
            CommandOutput::capture(
                build_unconfined_command(&scratch, "sh")
                    .args(["-c", "cp $(command -v bwrap) protected"]),
            )
            .expect_success();
            let flags =
                format!("--write . --bwrap {}/protected/bwrap", scratch.workspace.display());
            assert_unmodifiable(
                &mut ProbeSession::start(build_jailed_probe(arm, &scratch, &flags)),
                "bwrap",
            );
        }
    });
}
