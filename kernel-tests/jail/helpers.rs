//! Stage executables that `Sandbox::helper` names.

use std::path::PathBuf;

use crate::support::{
    CommandOutput, SECRET, Scratch, assert_contains_all, build_unconfined_command, expect_stdout,
    for_each_arm, get_pinfold_path,
};

fn get_stage_path() -> PathBuf {
    get_pinfold_path().with_file_name("pinfold-stage")
}

/// With `LD_SHOW_AUXV`, the dynamic loader prints `AT_EXECFN`.
#[test]
fn pinfold_stage_starts_without_a_dynamic_loader() {
    let scratch = Scratch::new();
    let run = |program| {
        CommandOutput::capture(build_unconfined_command(&scratch, program).env("LD_SHOW_AUXV", "1"))
    };
    assert_contains_all(&run(get_pinfold_path()).stdout, &["AT_EXECFN"]);
    assert_contains_all(&run(get_stage_path()).expect_refusal(), &["pinfold-stage", "helper"]);
}

#[test]
fn pinfold_stage_enforces_a_policy() {
    let scratch = Scratch::new();
    scratch.write_file("ws/public", "public").write_file("ws/.env", SECRET);
    for_each_arm(&[pinfold::Guarantee::Denies], |arm| {
        let read_all = |policy| {
            let sandbox = arm.create_sandbox(policy).helper(get_stage_path());
            expect_stdout(sandbox.command("sh").args(["-c", "cat public .env; true"]).output())
        };
        assert_eq!(read_all(scratch.policy().write(".")), format!("public{SECRET}"));
        assert_eq!(read_all(scratch.policy().write(".").deny(".env")), "public");
    });
}

/// Without the baseline, bwrap must mount the stage's libraries. This test's own executable also
/// loads `libgcc_s`, which neither helper needs.
#[test]
fn a_jail_contains_only_the_libraries_of_its_helper() {
    let scratch = Scratch::new();
    assert_contains_all(&std::fs::read_to_string("/proc/self/maps").unwrap(), &["libgcc_s"]);
    for_each_arm(&[], |arm| {
        for (helper, is_dynamic) in [(get_stage_path(), false), (get_pinfold_path(), true)] {
            let policy = scratch.policy().system(false).read(".").read(get_stage_path());
            let sandbox = arm.create_sandbox(policy).helper(helper);
            let mounts = format!("{:?}", sandbox.check().unwrap().mounts);
            assert!(!mounts.contains("libgcc_s"), "{mounts}");
            assert_eq!(mounts.contains("libc.so"), is_dynamic && arm.kind == pinfold::Arm::Bwrap);
            // The jail has no loader for the command, so this also shows that it is static.
            let output = sandbox.command(get_stage_path()).output().unwrap();
            assert!(output.stderr.starts_with(b"pinfold-stage "), "{output:?}");
        }
    });
}
