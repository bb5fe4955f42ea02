//! The remedies in the manual, for programs and hosts that conflict with a jail.

use std::process::Command;

use serde_json::Value;

use crate::support::{
    CommandOutput, Scratch, assert_contains, build_unconfined_command, build_unconfined_probe,
    check_tool_installed, for_each_arm, for_each_broker_arm, for_each_mount_arm, get_pinfold_path,
    is_root, run_doctor,
};

#[test]
fn fakeroot_extracts_an_archive_with_other_owners() {
    if !check_tool_installed("/usr/bin/fakeroot-tcp", "fakeroot") {
        return;
    }
    for_each_arm(&[], |arm| {
        let scratch = Scratch::new();
        let create = "echo >file; tar cf files.tar --owner=12 --group=34 --remove-files file";
        CommandOutput::capture(build_unconfined_command(&scratch, "sh").args(["-c", create]))
            .expect_success();
        // The default variant uses System V IPC.
        let variant = if arm.has_mounts() { "fakeroot-sysv" } else { "fakeroot-tcp" };
        let script = format!("{variant} sh -ec 'tar xf files.tar; stat -c %u:%g file'");
        assert_eq!(arm.run_shell(&scratch, &["--write=."], &script).expect_success(), "12:34\n");
    });
}

#[test]
fn chromium_renders_a_page_with_the_flag_that_explain_names() {
    if !check_tool_installed("/usr/bin/chromium", "chromium") {
        return;
    }
    let script = "chromium --headless --disable-gpu --user-data-dir=profile --dump-dom \
                  'data:text/html,<p>rendered'";
    for_each_broker_arm(|arm| {
        let scratch = Scratch::new();
        let explanation =
            arm.run_shell(&scratch, &["--write=.", "--explain"], script).expect_failure();
        assert_contains(explanation, "as with Chromium's --no-sandbox");
        let output = arm.run_shell(&scratch, &["--write=."], &format!("{script} --no-sandbox"));
        assert_contains(output.expect_success(), "<p>rendered</p>");
    });
}

/// Only root can give a process a supplementary group, so this runs only in a VM.
#[test]
fn explain_names_the_arm_that_can_change_a_file_to_a_supplementary_group() {
    if !is_root() {
        return;
    }
    for_each_broker_arm(|arm| {
        let scratch = Scratch::new();
        let change_group = |flags: &[&str]| {
            let mut run = arm.build_command(&scratch, flags);
            let script = "rm -f file; touch file; chgrp 100 file; chgrp 101 file; stat -c %g file";
            run.args(["sh", "-c", script]);
            let wrapper = ["setpriv", "--groups=100"];
            CommandOutput::capture(&mut crate::support::wrap_command(&scratch, &wrapper, &run))
        };
        let expected_group = if arm.has_mounts() { "0\n" } else { "100\n" };
        assert_eq!(change_group(&["--write=."]).expect_success(), expected_group);
        let output = change_group(&["--write=.", "--explain"]);
        assert_contains(&output.stderr, "Operation not permitted");
        assert!(!output.stderr.contains("Invalid argument"), "{output:#?}");
        assert_eq!(output.stderr.contains("--arm landlock"), arm.has_mounts(), "{output:#?}");
        assert_eq!(output.expect_success(), expected_group);
    });
}

/// Runs pinfold under a container's seccomp profile that also allows the system calls in `names`.
fn build_container_command(scratch: &Scratch, names: &str) -> Command {
    let mut command = build_unconfined_probe(scratch);
    command.args(["container-allowing", names]).arg(get_pinfold_path());
    command
}

#[test]
fn the_system_calls_that_doctor_names_give_a_container_mounts() {
    for_each_mount_arm(|arm| {
        let scratch = Scratch::new();
        let read_hint = |names| {
            let diagnosis = run_doctor(&mut build_container_command(&scratch, names));
            let mut arms = diagnosis["arms"].as_array().unwrap().iter();
            let entry: &Value = arms.find(|entry| entry["arm"] == arm.kind.name()).unwrap();
            entry["unusable"].to_string()
        };
        let hint = read_hint("");
        let names =
            hint.split_once("in that profile, allow ").unwrap().1.split(';').next().unwrap();
        // User namespaces alone are not enough.
        assert_contains(read_hint("clone, unshare"), names);
        let mut run = build_container_command(&scratch, names);
        run.args(arm.build_command(&scratch, &["--write=.", "--deny=.env"]).get_args());
        run.args(["sh", "-c", "echo $PPID; test ! -e ../outside/secret"]);
        assert_eq!(CommandOutput::capture(&mut run).expect_success(), "1\n");
    });
}
