//! An inherited directory descriptor refers to the host's mount, which has no masks.

use std::fs::File;

use crate::support::{CommandOutput, create_tree, for_each_broker_arm};

#[test]
fn denies_apply_through_an_inherited_directory() {
    // The flags without the deny, the flag that adds it, and a command that it must stop.
    let cases = [
        ("--write=.", "--deny=private", "ls /proc/self/fd/0/private"),
        ("--write=.", "--journal=log", "cat /proc/self/fd/0/log"),
        ("--read=.", "--journal=log", "cat /proc/self/fd/0/log"),
    ];
    for_each_broker_arm(|arm| {
        for (grant_flag, deny_flag, script) in cases {
            let scratch = create_tree(&["private/key"]);
            let run_script = |flags: &[&str]| {
                let stdin = File::open(&scratch.workspace).unwrap();
                let mut command = arm.build_command(&scratch, flags);
                CommandOutput::capture(command.args(["sh", "-c", script]).stdin(stdin))
            };
            let output = run_script(&[grant_flag, deny_flag]);
            assert!(output.stdout.is_empty(), "{script}: {output:?}");
            assert!(output.stderr.contains("Permission denied"), "{script}: {output:?}");
            assert_ne!(run_script(&[grant_flag]).expect_success(), "");
        }
    });
}
