//! Each policy size limit, tested at the limit and just above it, in a real run with limited memory
//! and CPU time.

use std::time::Instant;

use pinfold::Arm;

use crate::support::{
    AvailableArm, CommandOutput, SECRET, Scratch, build_pinfold_command, for_each_arm,
    get_available_arms, get_waiver_flags, is_in_vm, wrap_command,
};

const POLICY_FLAG: &str = "--policy=../policy.toml";
/// Succeeds if `d0` is granted and the secret is not.
const SCRIPT: &str = "ls d0 && ! cat ../outside/secret 2>&- && echo ran";

/// Runs `script` in a jail, with 512 MiB of address space and 120 s of CPU time per process.
fn run_with_rlimits(
    arm: &AvailableArm,
    scratch: &Scratch,
    flags: &[&str],
    script: &str,
) -> CommandOutput {
    let mut run = arm.build_command(scratch, flags);
    run.args(["sh", "-c", script]);
    CommandOutput::capture(&mut wrap_command(
        scratch,
        &["prlimit", "--as=536870912", "--cpu=120"],
        &run,
    ))
}

#[track_caller]
fn assert_refusal_names_limit(output: CommandOutput, limit: &str) {
    let message = output.expect_refusal();
    assert!(message.contains(limit) && message.lines().count() < 4, "{message}");
}

/// Writes a policy file that grants `count` directories: `d0`, `d1` and so on.
fn write_policy(scratch: &Scratch, count: usize) {
    let names: Vec<_> = (0..count).map(|index| format!("d{index}")).collect();
    scratch.write_file("policy.toml", format!("read = {names:?}"));
}

#[test]
fn a_hundred_thousand_grants_run_and_one_more_is_refused() {
    let scratch = Scratch::new();
    write_policy(scratch.create_dir("ws/d0").create_dir("ws/d99999"), 100_000);
    // The per-grant work precedes arm selection, so one arm is enough.
    for arm in get_available_arms().iter().take(1) {
        assert_refusal_names_limit(
            run_with_rlimits(arm, &scratch, &[POLICY_FLAG, "--deny=x"], SCRIPT),
            "limit of 100000",
        );
        // In an emulated VM, the re-gate of this many grants takes almost a minute.
        if !is_in_vm() {
            let script = format!("ls d99999 && {SCRIPT}");
            assert_eq!(
                run_with_rlimits(arm, &scratch, &[POLICY_FLAG], &script).expect_success(),
                "ran\n"
            );
        }
    }
}

#[test]
fn a_policy_file_of_16_mib_runs_and_one_byte_more_is_refused() {
    let (scratch, last) = (Scratch::new(), "\nread = ['d0']");
    let at_limit = "#".repeat((16 << 20) - last.len()) + last;
    for arm in get_available_arms().iter().take(1) {
        scratch.create_dir("ws/d0").write_file("policy.toml", &at_limit);
        assert_eq!(
            run_with_rlimits(arm, &scratch, &[POLICY_FLAG], SCRIPT).expect_success(),
            "ran\n"
        );
        scratch.write_file("policy.toml", format!("{at_limit}\n"));
        assert_refusal_names_limit(
            run_with_rlimits(arm, &scratch, &[POLICY_FLAG], SCRIPT),
            "limit of 16 MiB",
        );
    }
}

#[test]
fn the_last_of_64_layers_is_enforced_in_a_jail_and_one_more_is_refused() {
    let scratch = Scratch::new();
    write_policy(scratch.create_dir("ws/d0").write_file("wide.toml", "read = ['..']"), 1);
    for_each_arm(&[], |arm| {
        let run = |wide_layer_count: usize, last| {
            let flags =
                [vec!["--read=.."], vec!["--within=../wide.toml"; wide_layer_count], vec![last]];
            run_with_rlimits(arm, &scratch, &flags.concat(), SCRIPT)
        };
        assert_eq!(run(62, "--within=../policy.toml").expect_success(), "ran\n");
        assert_eq!(run(62, "--within=../wide.toml").stdout, SECRET);
        assert_refusal_names_limit(run(63, "--within=../policy.toml"), "limit of 64");
    });
}

#[test]
#[ignore = "takes minutes"]
fn each_arm_runs_its_maximum_number_of_existing_grants_and_refuses_more() {
    let scratch = Scratch::new();
    (0..100_000).for_each(|index| _ = scratch.create_dir(format!("ws/d{index}")));
    for_each_arm(&[], |arm| {
        let run = |count| {
            write_policy(&scratch, count);
            let (start, script) = (Instant::now(), format!("ls d{} && {SCRIPT}", count - 1));
            let output = run_with_rlimits(arm, &scratch, &[POLICY_FLAG], &script);
            println!("{count} grants: {:.1?} {}", start.elapsed(), output.stderr);
            output
        };
        let (accepted_count, over_limit) = match arm.kind {
            Arm::Bwrap => (2_900, Some((3_000, "arguments"))),
            Arm::Native => (99_000, Some((100_000, "mount-max"))),
            Arm::Landlock => (100_000, None),
            other => panic!("no grant limit is known for the {other} arm"),
        };
        assert_eq!(run(accepted_count).expect_success(), "ran\n");
        over_limit
            .into_iter()
            .for_each(|(count, limit)| assert_refusal_names_limit(run(count), limit));
    });
    write_policy(&scratch, 100_000);
    let mut auto = build_pinfold_command(&scratch);
    auto.args(["run", POLICY_FLAG]).args(get_waiver_flags()).args(["--", "ls", "d99999"]);
    CommandOutput::capture(&mut auto).expect_success();
}
