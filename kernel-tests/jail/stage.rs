//! What the command inherits from the stage, and which system calls the filter refuses.

use crate::support::{
    CommandOutput, JOURNAL_FLAG, SECRET, Scratch, assert_contains_all, assert_enforced,
    build_jailed_probe_with_args, build_unconfined_command, build_unconfined_probe, for_each_arm,
    get_pinfold_path, get_successful_attempts, install_program, is_root, path_to_str, run_attempts,
    wrap_in_namespace, wrap_in_shell,
};

#[test]
fn the_command_has_no_capabilities_and_can_gain_none() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let status =
            arm.run_shell(&scratch, &["--read=."], "cat /proc/self/status").expect_success();
        for set in ["CapInh", "CapPrm", "CapEff", "CapAmb"] {
            assert_contains_all(&status, &[&format!("{set}:\t0000000000000000\n")]);
        }
        let uid = format!("Uid:\t{}\t", rustix::process::geteuid().as_raw());
        assert_contains_all(&status, &["NoNewPrivs:\t1\n", "Seccomp:\t2\n", &uid]);
        assert_contains_all(&status, &["SigBlk:\t0000000000000000\n"]);
    });
}

#[test]
fn sigpipe_has_its_default_disposition() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let output = arm.run_shell(&scratch, &["--read=."], "{ yes; echo $? >&2; } | true");
        assert_eq!(output.stderr, "141\n");
    });
}

#[test]
fn namespaces_keyrings_io_uring_and_bpf_are_refused() {
    let scratch = Scratch::new();
    let syscalls =
        ["unshare", "clone", "clone3", "keyctl", "add_key", "request_key", "io_uring", "bpf"];
    let is_filter_error = |outcome: &String| outcome == "EPERM" || outcome == "ENOSYS";
    // The host itself may lack or refuse the system calls after the first three.
    assert!(
        !run_attempts(build_unconfined_probe(&scratch), &syscalls[..3]).iter().any(is_filter_error)
    );
    for_each_arm(&[], |arm| {
        let actual = run_attempts(
            build_jailed_probe_with_args(arm, &scratch, &["--write=.", "--net=on"]),
            &syscalls,
        );
        assert!(actual.iter().all(is_filter_error), "{syscalls:?} gave {actual:?}");
    });
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_foreign_system_call_abi_is_refused() {
    let scratch = Scratch::new();
    let run_i386_syscall = |mut probe: std::process::Command| {
        CommandOutput::capture(probe.args(["attempts", "stat .", "i386"]))
    };
    if run_i386_syscall(build_unconfined_probe(&scratch)).stdout != "ok\nok\n" {
        return crate::support::report_skip("this kernel has no 32-bit system call ABI");
    }
    for_each_arm(&[], |arm| {
        let output = run_i386_syscall(build_jailed_probe_with_args(arm, &scratch, &["--read=."]));
        assert!(["ok\n", "ok\nENOSYS\n", "ok\nEPERM\n"].contains(&&*output.stdout), "{output:#?}");
    });
}

/// Each attempt would change nothing outside the scratch tree if it succeeded.
#[test]
fn root_cannot_remount_chmod_or_write_to_proc_sys() {
    let scratch = Scratch::new();
    scratch.write_file("ws/f", "");
    let workspace = path_to_str(&scratch.workspace);
    let remounts = [format!("remount {workspace}"), format!("clear-read-only {workspace}")];
    let root_only_attempts =
        ["write /proc/sys/kernel/hostname", "chmod /dev/null", "chmod /dev/zero"];
    let modifications =
        [&["chmod f", "write f"][..], if is_root() { &root_only_attempts } else { &[] }].concat();
    for_each_arm(&[pinfold::Guarantee::Metadata], |arm| {
        let jail = || build_jailed_probe_with_args(arm, &scratch, &["--read=."]);
        assert_enforced(&scratch, jail(), &["read f"], &modifications);
        if arm.has_mounts() {
            let wrap_with_read_only_bind =
                |probe| wrap_in_namespace(&scratch, "mount --bind -o ro . .", &probe);
            assert!(
                !get_successful_attempts(
                    wrap_with_read_only_bind(build_unconfined_probe(&scratch)),
                    &remounts
                )
                .is_empty()
            );
            assert_eq!(
                get_successful_attempts(wrap_with_read_only_bind(jail()), &remounts),
                [""; 0]
            );
            assert_eq!(get_successful_attempts(jail(), &remounts), [""; 0]);
        }
    });
}

#[test]
fn the_callers_descriptors_are_not_inherited() {
    let scratch = Scratch::new();
    let list_inherited_fds = |mut probe: std::process::Command| {
        CommandOutput::capture(&mut wrap_in_shell(
            &scratch,
            "exec 3<../outside 9<../outside/secret",
            probe.arg("descriptors"),
        ))
        .expect_success()
    };
    assert_contains_all(&list_inherited_fds(build_unconfined_probe(&scratch)), &["2, 3", "9"]);
    for_each_arm(&[], |arm| {
        assert_eq!(
            list_inherited_fds(build_jailed_probe_with_args(
                arm,
                &scratch,
                &[JOURNAL_FLAG, "--read=."]
            )),
            "[0, 1, 2]\n"
        );
    });
}

#[test]
fn the_callers_secrets_cannot_be_read_from_ancestor_processes() {
    let scratch = Scratch::new();
    let setup_script = format!("exec 9<../outside/secret; export TOKEN={SECRET} CALLER=$$");
    for_each_arm(&[], |arm| {
        let init = if arm.has_mounts() { "1" } else { "$CALLER" };
        let script = format!(
            "echo started; for pid in self $PPID {init}; do cd /proc/$pid && cat environ cmdline fd/9; done; true"
        );
        let mut jail = arm.build_command(&scratch, &["--read=.", "--env=CALLER"]);
        let stdout = CommandOutput::capture(&mut wrap_in_shell(
            &scratch,
            &setup_script,
            jail.args(["sh", "-c", &script]),
        ))
        .expect_success();
        assert!(stdout.starts_with("started") && !stdout.contains(SECRET), "{stdout}");
    });
    let mut cat = std::process::Command::new("cat");
    cat.args(["/proc/self/environ", "/proc/self/fd/9"]);
    assert_eq!(
        CommandOutput::capture(&mut wrap_in_shell(&scratch, &setup_script, &cat))
            .expect_success()
            .matches(SECRET)
            .count(),
        2
    );
}

#[test]
fn the_environment_contains_only_standard_and_named_variables() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let flags = [JOURNAL_FLAG, "--write=~", "--env=PASSED", "--env=SET=a=b", "--env=UNSET"];
        let mut run = arm.build_command(&scratch, &flags);
        run.envs([("TOKEN", SECRET), ("PASSED", "passed-value"), ("LC_TIME", "C"), ("TZ", "UTC")]);
        let stdout =
            CommandOutput::capture(run.env("PATH", "/usr/bin").arg("env")).expect_success();
        let is_private_tmpdir = |line: &&str| !arm.has_mounts() && line.starts_with("TMPDIR=");
        let mut actual: Vec<_> = stdout.lines().filter(|line| !is_private_tmpdir(line)).collect();
        actual.sort_unstable();
        let home = format!("HOME={}", path_to_str(&scratch.home));
        let expected =
            [&home, "LC_TIME=C", "PASSED=passed-value", "PATH=/usr/bin", "SET=a=b", "TZ=UTC"];
        assert_eq!(actual, expected);
        assert!(!scratch.read("journal").contains("passed-value"));
    });
}

/// With `LD_SHOW_AUXV`, the dynamic loader prints `AT_EXECFN` for each program, so the count
/// reveals whether the variable reached bwrap or the stage.
#[test]
fn the_commands_variables_do_not_reach_bwrap_or_the_stage() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let mut run = arm.build_command(&scratch, &["--read=.", "--env=LD_SHOW_AUXV=1"]);
        let stdout = CommandOutput::capture(run.arg("/usr/bin/true")).expect_success();
        assert_eq!(stdout.matches("AT_EXECFN").count(), 1, "{stdout}");
    });
}

#[test]
fn the_command_cannot_modify_the_pinfold_executable() {
    let scratch = Scratch::new();
    let copy = install_program(&scratch, get_pinfold_path(), "home/pinfold");
    for_each_arm(&[], |arm| {
        let mut jail = build_unconfined_command(&scratch, &copy);
        let script = "echo started; chmod 700 /proc/$PPID/exe";
        jail.args(arm.build_command(&scratch, &["--read=."]).get_args()).args(["sh", "-c", script]);
        let before = copy.metadata().unwrap().permissions();
        let output = CommandOutput::capture(&mut jail);
        assert_eq!(output.stdout, "started\n");
        output.expect_failure();
        assert_eq!(copy.metadata().unwrap().permissions(), before);
    });
}
