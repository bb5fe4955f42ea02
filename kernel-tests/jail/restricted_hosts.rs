//! Hosts that lack a kernel feature or bwrap: either another arm provides the guarantees, or one
//! message explains why none can.

use std::process::Command;

use pinfold::{Arm, Guarantee};

use crate::support::{
    AvailableArm, CommandOutput, JOURNAL_FLAG, Scratch, assert_refusal_journaled,
    assert_single_diagnostic, build_pinfold_command, filter_events, for_each_arm_matching,
    for_each_mount_arm, get_available_arms, get_probe_path, get_waiver_flags, is_in_vm,
    path_to_str, run_doctor, run_on_arm, take_journal, wrap_command, wrap_in_namespace,
};

/// Wraps a command so that it runs on a simulated restricted host.
type HostWrapper<'a> = &'a dyn Fn(&Command) -> Command;

fn wrap_without_feature(scratch: &Scratch, feature: &str, command: &Command) -> Command {
    wrap_command(scratch, &[path_to_str(&get_probe_path()), "host-without", feature], command)
}

fn run_on_restricted_host(
    scratch: &Scratch,
    host: HostWrapper,
    flags: &[&str],
) -> (CommandOutput, Vec<serde_json::Value>) {
    let mut run = host(
        build_pinfold_command(scratch).args(["run", JOURNAL_FLAG, "--write=out/"]).args(flags),
    );
    run.args(["--", "sh", "-c", "echo ran; cat ../outside/secret 2>/dev/null || echo refused"]);
    (CommandOutput::capture(&mut run), take_journal(scratch))
}

fn assert_refused(scratch: &Scratch, host: HostWrapper, flags: &[&str], fragments: &[&str]) {
    // An earlier run that was admitted leaves its directory.
    let _ = std::fs::remove_dir(scratch.path("ws/out"));
    let (output, events) = run_on_restricted_host(scratch, host, flags);
    let message = output.expect_refusal();
    assert_single_diagnostic(&message, fragments);
    assert!(message.lines().count() > 1, "no hint in: {message}");
    assert_refusal_journaled(&events);
    assert!(filter_events(&events, "fs.created").is_empty() && !scratch.path("ws/out").exists());
}

fn assert_falls_back_to_landlock(scratch: &Scratch, host: HostWrapper, cause: &str) {
    let (output, events) = run_on_restricted_host(scratch, host, &[]);
    assert_single_diagnostic(&output.stderr, &["landlock arm", cause]);
    assert_eq!(output.expect_success(), "ran\nrefused\n");
    assert_eq!(events[0]["arm"], "landlock");
    assert_eq!(events[0]["waived"], serde_json::json!([]));
    assert_eq!(run_doctor(&mut host(&build_pinfold_command(scratch)))["auto"], "landlock");
    let strict_check = CommandOutput::capture(&mut host(
        build_pinfold_command(scratch).args(["check", "--strict"]),
    ));
    assert!(strict_check.stderr.contains("landlock arm"), "{strict_check:#?}");
    strict_check.expect_success();
    for arm_flag in ["--arm=bwrap", "--arm=native"] {
        assert_refused(scratch, host, &[arm_flag], &[cause]);
    }
}

#[test]
fn auto_selects_the_first_arm_that_provides_every_guarantee() {
    let scratch = Scratch::new();
    let host: HostWrapper = &|command| wrap_command(&scratch, &["env"], command);
    let complete_arms = get_available_arms().iter().filter(|arm| arm.missing.is_empty());
    match complete_arms.min_by_key(|arm| arm.kind != pinfold::Arm::Native) {
        Some(first) if first.has_mounts() => {
            let (output, events) = run_on_restricted_host(&scratch, host, &[]);
            assert_eq!(
                (&*output.stderr.clone(), &*output.expect_success()),
                ("", "ran\nrefused\n")
            );
            assert_eq!(events[0]["arm"], first.kind.name());
            assert_eq!(run_doctor(&mut build_pinfold_command(&scratch))["auto"], first.kind.name());
        }
        Some(_) => {
            let cause = if is_in_vm() { "max_user_namespaces" } else { "" };
            assert_falls_back_to_landlock(&scratch, host, cause);
        }
        None => assert_refused(&scratch, host, &[], &["Landlock", "--allow-missing landlock"]),
    }
}

#[test]
fn without_landlock_nothing_runs_until_it_is_waived() {
    let scratch = Scratch::new();
    for (feature, remedy) in [("landlock", "5.19"), ("landlock-enabled", "lsm=")] {
        let host: HostWrapper = &|command| wrap_without_feature(&scratch, feature, command);
        assert_refused(&scratch, host, &["--arm=landlock"], &["Landlock", remedy]);
        assert!(run_doctor(&mut host(&build_pinfold_command(&scratch)))["auto"].is_null());
        for_each_mount_arm(|arm| {
            let arm_flag = format!("--arm={}", arm.kind);
            assert_refused(
                &scratch,
                host,
                &[&arm_flag],
                &["Landlock", remedy, "--allow-missing landlock"],
            );

            let waivers: Vec<_> =
                get_waiver_flags().chain([arm_flag, "--allow-missing=landlock".into()]).collect();
            let (output, events) = run_on_restricted_host(
                &scratch,
                host,
                &waivers.iter().map(|flag| &**flag).collect::<Vec<_>>(),
            );
            assert_eq!(output.expect_success(), "ran\nrefused\n");
            assert_eq!(
                (&events[0]["waived"][0], &events[0]["landlock_abi"]),
                (&"landlock".into(), &0.into())
            );
        });
    }
}

#[test]
fn auto_falls_back_to_landlock_if_seccomp_refuses_namespaces() {
    let scratch = Scratch::new();
    run_on_arm(Arm::Landlock, |_| {
        let host: HostWrapper = &|command| wrap_without_feature(&scratch, "namespaces", command);
        assert_falls_back_to_landlock(&scratch, host, "namespace");
    });
}

#[test]
fn without_the_broker_only_an_absent_grant_with_a_slash_is_created() {
    let scratch = Scratch::new();
    let host: HostWrapper = &|command| wrap_without_feature(&scratch, "broker", command);
    run_if_host_is_unrestricted(|| {
        assert_refused(&scratch, host, &["--write=log"], &["ws/log", "broker", "slash"]);
        assert!(!scratch.path("ws/log").exists());
        assert_eq!(
            run_on_restricted_host(&scratch, host, &["--write=log/"]).0.expect_success(),
            "ran\nrefused\n"
        );
    });
}

fn run_if_host_is_unrestricted(test: impl Fn()) {
    let is_unrestricted =
        |arm: &AvailableArm| arm.kind == Arm::Native && !arm.missing.contains(&Guarantee::Landlock);
    for_each_arm_matching("requires Landlock and user namespaces", is_unrestricted, |_| test());
}

#[test]
fn auto_falls_back_to_landlock_if_max_user_namespaces_is_zero() {
    let scratch = Scratch::new();
    // The limit belongs to the new user namespace, and ends with it.
    let limit = "echo 0 >/proc/sys/user/max_user_namespaces";
    let host: HostWrapper = &|command| wrap_in_namespace(&scratch, limit, command);
    run_if_host_is_unrestricted(|| {
        assert_falls_back_to_landlock(&scratch, host, "max_user_namespaces")
    });
}

#[test]
fn auto_falls_back_to_landlock_if_proc_is_masked() {
    let scratch = Scratch::new();
    let mask = "mount --bind /dev/null /proc/version";
    let host: HostWrapper = &|command| wrap_in_namespace(&scratch, mask, command);
    run_if_host_is_unrestricted(|| assert_falls_back_to_landlock(&scratch, host, "/proc"));
}

#[test]
fn auto_selects_the_native_arm_if_bwrap_is_not_installed() {
    let scratch = Scratch::new();
    let hide = "mount --bind /dev/null /usr/bin/bwrap";
    let host: HostWrapper = &|command| wrap_in_namespace(&scratch, hide, command);
    run_if_host_is_unrestricted(|| {
        let (output, events) = run_on_restricted_host(&scratch, host, &[]);
        assert_eq!((&*output.stderr.clone(), &*output.expect_success()), ("", "ran\nrefused\n"));
        assert_eq!(events[0]["arm"], "native");
        assert_refused(&scratch, host, &["--arm=bwrap"], &["bubblewrap"]);
    });
}

#[test]
fn with_neither_landlock_nor_namespaces_no_waiver_runs_the_command() {
    let scratch = Scratch::new();
    let host: HostWrapper = &|command| {
        wrap_without_feature(
            &scratch,
            "landlock",
            &wrap_without_feature(&scratch, "namespaces", command),
        )
    };
    let all_waivers: Vec<_> =
        Guarantee::ALL.iter().flat_map(|guarantee| ["--allow-missing", guarantee.name()]).collect();
    assert_refused(&scratch, host, &[], &["Landlock", "namespace"]);
    assert_refused(&scratch, host, &all_waivers, &["namespace"]);
}
