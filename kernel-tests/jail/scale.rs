//! Policies with many grants, and the resource limits that they reach.

use pinfold::Arm;

use crate::support::{
    CommandOutput, JOURNAL_FLAG, Scratch, assert_single_diagnostic, build_pinfold_command,
    filter_events, for_each_arm, for_each_arm_matching, get_waiver_flags, is_in_vm, run_on_arm,
    take_journal, wrap_in_shell,
};

const POLICY_FLAG: &str = "--policy=../many.toml";

/// Creates `count` directories, a policy file that grants them, and one directory that it does not.
fn create_granted_directories(count: usize) -> Scratch {
    let scratch = Scratch::new();
    let names: Vec<_> = (0..count).map(|index| format!("d{index}")).collect();
    for name in &names {
        std::fs::create_dir(scratch.workspace.join(name)).unwrap();
    }
    scratch.create_dir("ws/other").write_file("many.toml", format!("read = {names:?}"));
    scratch
}

/// Returns a script that prints the soft `RLIMIT_NOFILE` if exactly the granted directories are
/// readable.
fn build_listing_script(count: usize) -> String {
    format!("ls $(seq -f d%g 0 {}) >/dev/null && ! ls other && ulimit -Sn", count - 1)
}

#[test]
fn ten_thousand_grants_fit_a_soft_limit_of_1024_that_the_command_still_sees() {
    let count = if is_in_vm() { 1100 } else { 10_000 };
    let scratch = create_granted_directories(count);
    for_each_arm_matching(
        "only the bwrap arm is available",
        |arm| arm.kind != Arm::Bwrap,
        |arm| {
            let mut run = arm.build_command(&scratch, &[JOURNAL_FLAG, POLICY_FLAG]);
            run.args(["sh", "-c", &build_listing_script(count)]);
            assert_eq!(
                CommandOutput::capture(&mut wrap_in_shell(&scratch, "ulimit -Sn 1024", &run))
                    .expect_success(),
                "1024\n"
            );
            assert!(filter_events(&take_journal(&scratch), "fs.pinned").len() > count);
        },
    );
}

#[test]
fn bwrap_supports_more_grants_than_the_soft_nofile_limit() {
    let scratch = create_granted_directories(80);
    run_on_arm(Arm::Bwrap, |arm| {
        let mut run = arm.build_command(&scratch, &[POLICY_FLAG]);
        run.args(["sh", "-c", &build_listing_script(80)]);
        assert_eq!(
            CommandOutput::capture(&mut wrap_in_shell(&scratch, "ulimit -Sn 64", &run))
                .expect_success(),
            "64\n"
        );
    });
}

#[test]
fn auto_selects_the_native_arm_for_many_mounts() {
    let count = if is_in_vm() { 200 } else { 2000 };
    let scratch = create_granted_directories(count);
    run_on_arm(Arm::Native, |_| {
        let mut run = build_pinfold_command(&scratch);
        run.args(["run", JOURNAL_FLAG, POLICY_FLAG]).args(get_waiver_flags());
        CommandOutput::capture(run.args(["--", "sh", "-c", &build_listing_script(count)]))
            .expect_success();
        assert_eq!(take_journal(&scratch)[0]["arm"], "native");
    });
}

#[test]
fn exceeding_the_bwrap_argument_limit_is_a_refusal_that_names_it() {
    let scratch = create_granted_directories(3100);
    run_on_arm(Arm::Bwrap, |arm| {
        let message = arm.run_shell(&scratch, &[POLICY_FLAG], "echo ran").expect_refusal();
        assert_single_diagnostic(&message, &["arguments", "native"]);
    });
}

#[test]
fn exceeding_the_hard_nofile_limit_drops_no_grant() {
    let scratch = create_granted_directories(200);
    for_each_arm(&[], |arm| {
        let mut run = arm.build_command(&scratch, &[POLICY_FLAG]);
        run.args(["sh", "-c", &build_listing_script(200)]);
        match CommandOutput::capture(&mut wrap_in_shell(&scratch, "ulimit -n 128", &run)) {
            output if output.code == Some(0) => assert_eq!(output.stdout, "128\n"),
            output => assert_single_diagnostic(&output.expect_refusal(), &["open files", "128"]),
        }
    });
}
