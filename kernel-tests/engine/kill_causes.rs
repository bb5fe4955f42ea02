//! A run that a limit or seccomp ended reports the cause, and no other run does.

use pinfold::{KillCause, Limit, Stdio};

use crate::support::{
    AvailableArm, CommandOutput, JOURNAL_FLAG, Scratch, TEST_TIMEOUT, assert_contains,
    filter_events, for_each_sandbox, get_best_arm, read_line, take_journal,
};

/// Returns the stderr of `pinfold run`, and the causes in its journal.
fn run_and_list_causes(
    arm: &AvailableArm,
    scratch: &Scratch,
    flag: &str,
    script: &str,
) -> (String, Vec<String>) {
    let script = format!("ulimit -c 0; {script}");
    let CommandOutput { stderr, .. } =
        arm.run_shell(scratch, &["--write=.", JOURNAL_FLAG, flag], &script);
    let events = take_journal(scratch);
    let kills = filter_events(&events, "run.killed").into_iter();
    (stderr, kills.map(|event| event["cause"].as_str().unwrap().into()).collect())
}

#[test]
fn the_message_and_the_journal_name_the_limit() {
    let scratch = Scratch::new();
    for (flag, script, expected_message, expected_cause) in [
        ("--timeout=50ms", "sleep 300", "timed out after 50ms", "timeout"),
        ("--max-file-size=4K", "exec yes >file", "(--max-file-size 4K)", "file_size"),
        // The hard limit kills a process that ignores `SIGXCPU`.
        ("--max-cpu=1ms", "trap '' XCPU; while :; do :; done", "(--max-cpu 1s)", "cpu_time"),
    ] {
        let (stderr, causes) = run_and_list_causes(get_best_arm(), &scratch, flag, script);
        assert_contains(&stderr, expected_message);
        assert_eq!(causes, [expected_cause]);
    }
}

#[test]
fn the_same_signal_from_another_source_has_no_cause() {
    for_each_sandbox(|fixture| {
        let build_command = |script: &str| {
            let mut command = fixture.shell_command(&format!("ulimit -c 0; {script}"));
            command.limit(Limit::Memory(1 << 30)).limit(Limit::CpuSeconds(60));
            command.limit(Limit::FileSize(1 << 20)).timeout(TEST_TIMEOUT);
            command
        };
        for (script, expected_signal) in [
            ("kill -KILL $$", libc::SIGKILL),
            ("kill -XCPU $$", libc::SIGXCPU),
            ("kill -SYS $$", libc::SIGSYS),
            ("ulimit -f 1; exec yes >file", libc::SIGXFSZ),
        ] {
            let status = build_command(script).status().unwrap();
            assert_eq!((status.signal(), status.kill_cause()), (Some(expected_signal), None));
        }
        let mut child =
            build_command("echo; exec sleep 300").stdout(Stdio::piped()).spawn().unwrap();
        read_line(child.stdout.as_mut().unwrap());
        child.signal(libc::SIGXFSZ).unwrap();
        let status = child.wait().unwrap();
        assert_eq!((status.signal(), status.kill_cause()), (Some(libc::SIGXFSZ), None));
        let status = build_command("exec yes >file").status().unwrap();
        assert_eq!(status.kill_cause(), Some(KillCause::FileSize));
    });
}

/// A static i386 executable that calls `exit(0)`.
#[cfg(target_arch = "x86_64")]
fn build_i386_executable() -> Vec<u8> {
    const BASE: u32 = 0x0804_8000;
    let code = [0xb8, 1, 0, 0, 0, 0x31, 0xdb, 0xcd, 0x80]; // mov eax, 1; xor ebx, ebx; int 0x80
    let pack = |low: u32, high: u32| low | high << 16;
    let identification = [u32::from_le_bytes(*b"\x7fELF"), 0x0001_0101, 0, 0];
    let header = [pack(2, 3), 1, BASE + 84, 52, 0, 0, pack(52, 32), 1, 0];
    let load_segment = [1, 0, BASE, BASE, 93, 93, 5, 4096];
    let words = [&identification[..], &header, &load_segment].concat();
    words.into_iter().flat_map(u32::to_le_bytes).chain(code).collect()
}

#[cfg(target_arch = "x86_64")]
#[test]
fn seccomp_is_the_cause_for_a_32_bit_program() {
    use std::os::unix::fs::PermissionsExt;

    use crate::support::{build_unconfined_command, for_each_arm, has_landlock, report_skip};

    let scratch = Scratch::new();
    scratch.write_file("ws/data", build_i386_executable());
    std::fs::set_permissions(scratch.path("ws/data"), PermissionsExt::from_mode(0o755)).unwrap();
    // A copy, because a concurrent fork of this process can still have `data` open for writing.
    let mut control = build_unconfined_command(&scratch, "sh");
    if CommandOutput::capture(control.args(["-c", "cp data i386; ./i386"])).code != Some(0) {
        return report_skip("this kernel cannot run 32-bit programs");
    }
    for_each_arm(&[], |arm| {
        let (stderr, causes) = run_and_list_causes(arm, &scratch, "--timeout=60s", "exec ./i386");
        // Only a kernel that is too old for Landlock may not record the kill.
        if has_landlock() || !causes.is_empty() {
            assert_contains(&stderr, "32-bit");
            assert_eq!(causes, ["seccomp"]);
        }
    });
}
