//! A command can write the harmless `/proc` files of its own processes, and no others.

use crate::support::{
    CommandOutput, Scratch, assert_enforced, build_jailed_probe, build_unconfined_probe,
    for_each_broker_arm_with_landlock, get_probe_path, is_root,
};

const POLICIES: [&str; 3] = ["--write .", "--write . --deny .env", "--write . --deny-write .git"];

#[test]
fn a_thread_can_be_named_by_another_and_a_child_adjusted_by_its_parent() {
    let scratch = Scratch::new();
    let build_script = |write_command| {
        format!(
            "{} attempts name-thread; sleep 300 >&- 2>&- & file=/proc/$!/oom_score_adj
            echo 900 {write_command}$file; cat $file; kill $!",
            get_probe_path().display()
        )
    };
    let control =
        CommandOutput::capture(build_unconfined_probe(&scratch).args(["attempts", "name-thread"]));
    assert_eq!(control.expect_success(), "ok\n");
    for_each_broker_arm_with_landlock(|arm| {
        for policy in POLICIES {
            let flags = format!("{policy} --read {}", get_probe_path().display());
            let traps_creation = !arm.has_mounts() || policy.contains("--deny");
            let script = build_script(if traps_creation {
                ">"
            } else {
                "| dd status=none conv=nocreat of="
            });
            let output = arm.run_shell(&scratch, &flags.split(' ').collect::<Vec<_>>(), &script);
            assert_eq!(output.expect_success(), "ok\n900\n", "{policy}");
        }
    });
}

/// Each attempt only opens a file, or sets its mode to the current one.
#[test]
fn no_other_file_in_proc_is_writable() {
    let scratch = Scratch::new();
    let allowed = ["write /proc/self/oom_score_adj", "write /proc/thread-self/comm"];
    let host_file = format!("write /proc/{}/oom_score_adj", std::process::id());
    for_each_broker_arm_with_landlock(|arm| {
        // `$PPID` is the stage, which is pid 1 with mounts.
        let script =
            "echo 900 >/proc/$PPID/oom_score_adj || true >/proc/$PPID/comm || echo refused";
        let output = arm.run_shell(&scratch, &["--write=.", "--deny=.env"], script);
        assert_eq!(output.expect_success(), "refused\n");
        let mut refused = vec!["write /proc/self/mem", "write /proc/self/timerslack_ns"];
        refused.extend((!arm.has_mounts()).then_some(&*host_file));
        refused.extend(
            std::fs::exists("/proc/self/autogroup")
                .unwrap()
                .then_some("write /proc/self/autogroup"),
        );
        if is_root() {
            refused.extend(["write /proc/sys/kernel/hostname", "chmod /proc/meminfo"]);
        }
        if arm.has_mounts() {
            let probe = build_jailed_probe(arm, &scratch, "--write / --deny .env");
            assert_enforced(&scratch, probe, &[], &refused);
        }
        let probe = build_jailed_probe(arm, &scratch, "--write . --deny-write /proc");
        assert_enforced(&scratch, probe, &[], &allowed);
        for policy in POLICIES {
            assert_enforced(
                &scratch,
                build_jailed_probe(arm, &scratch, policy),
                &allowed,
                &refused,
            );
        }
    });
}
