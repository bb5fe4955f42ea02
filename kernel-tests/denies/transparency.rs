//! Allowed system calls behave the same under the broker as unconfined.

use std::fs::File;
use std::io::Read;

use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::support::{
    CommandOutput, ProbeSession, SECRET, TYPICAL_DENY_FLAGS, add_legacy_syscalls,
    build_jailed_probe, build_unconfined_probe, create_tree, for_each_broker_arm, is_in_vm,
    scale_for_vm, split_words, verify_calls,
};

/// Asserts that the probe, run with the arguments `probe_args`, prints `expected` both unconfined
/// and under the broker.
#[track_caller]
fn assert_probe_output(probe_args: &str, expected: &str) {
    assert_eq!(
        CommandOutput::capture(
            build_unconfined_probe(&create_tree(&[])).args(split_words(probe_args))
        )
        .expect_success(),
        expected
    );
    for_each_broker_arm(|arm| {
        assert_eq!(
            CommandOutput::capture(
                build_jailed_probe(arm, &create_tree(&[]), TYPICAL_DENY_FLAGS)
                    .args(split_words(probe_args))
            )
            .expect_success(),
            expected
        );
    });
}

#[test]
fn the_callers_umask_applies() {
    let calls = ["0", "0o027", "0o277"].map(|mask| {
        [
            format!("SYS_umask {mask}"),
            format!("SYS_openat AT_FDCWD file{mask} O_WRONLY|O_CREAT 0o666"),
            "SYS_openat AT_FDCWD . O_WRONLY|O_TMPFILE 0o666".into(),
            format!("mkdir dir{mask}"),
            format!("SYS_mknodat AT_FDCWD fifo{mask} S_IFIFO|0o666"),
            format!("bind socket{mask}"),
        ]
    });
    verify_calls(&[], TYPICAL_DENY_FLAGS, calls.as_flattened());
}

#[test]
fn relative_paths_follow_the_callers_working_directory_when_it_is_renamed() {
    let calls = [
        "SYS_openat AT_FDCWD b O_RDONLY >10",
        "cd a",
        "write one",
        "rename ../a ../b/moved",
        "write two",
        "write ../three",
        "SYS_mkdirat 10 gone 0o700",
        "cd ../gone",
        "rmdir ../gone",
        "? write four",
        "? list .",
        "write ../five",
        "SYS_fchdir 10",
        "list .",
        "EACCES write ../.env",
    ];
    verify_calls(&["a/", "b/"], TYPICAL_DENY_FLAGS, &calls);
}

#[test]
fn a_working_directory_under_an_unsearchable_ancestor_stays_usable() {
    let calls = [
        "SYS_openat AT_FDCWD a O_RDONLY >10",
        "cd a/b/c",
        "SYS_fchmod 10 0",
        "write file",
        "read file",
        "list ..",
    ];
    verify_calls(&["a/b/c/"], TYPICAL_DENY_FLAGS, &calls);
}

#[test]
fn a_directory_deeper_than_path_max_stays_usable() {
    let name = "d".repeat(200);
    let descend_calls =
        std::iter::repeat_n([format!("mkdir {name}"), format!("cd {name}")], 25).flatten();
    let ascend_calls = std::iter::repeat_n(["cd ..".into(), format!("rmdir {name}")], 25).flatten();
    let calls: Vec<_> = descend_calls
        .chain(["write file", "read file", "unlink file"].map(String::from))
        .chain(ascend_calls)
        .collect();
    verify_calls(&[], TYPICAL_DENY_FLAGS, &calls);
}

#[test]
fn a_tree_deeper_than_path_max_is_created_and_removed() {
    let (depth, name_length) = if is_in_vm() { (60, 100) } else { (1200, 9) };
    let name = "d".repeat(name_length);
    let script = format!(
        "python3 -c 'import os
for _ in range({depth}):
    os.mkdir(\"{name}\"); os.chdir(\"{name}\"); open(\"file\", \"w\")'
        rm -r {name} && ls"
    );
    for_each_broker_arm(|arm| {
        let flags = "--write . --deny .env --timeout 200s";
        assert_eq!(
            arm.run_shell(&create_tree(&["kept"]), &split_words(flags), &script).expect_success(),
            "kept\n"
        );
    });
}

#[test]
fn a_deep_directory_that_the_host_moves_under_a_deny_is_denied() {
    for_each_broker_arm(|arm| {
        let (scratch, name) = (create_tree(&["top/"]), "d".repeat(200));
        let mut session =
            ProbeSession::start(build_jailed_probe(arm, &scratch, "--write . --deny hidden"));
        session.expect_success("cd top");
        for _ in 0..25 {
            session.expect_success(&format!("mkdir {name}"));
            session.expect_success(&format!("cd {name}"));
        }
        session.expect_success("write file");
        std::fs::rename(scratch.path("ws/top"), scratch.path("ws/hidden")).unwrap();
        assert_eq!(session.call("read file"), "EACCES");
        std::fs::rename(scratch.path("ws/hidden"), scratch.path("ws/other")).unwrap();
        assert_eq!(session.expect_success("read file"), "written");
    });
}

/// `O_EMPTYPATH` is bit 26. A kernel that lacks it ignores the bit, and fails with `ENOENT`.
#[test]
fn newer_open_flags_give_the_results_of_the_kernel() {
    let setup = ["SYS_openat AT_FDCWD file O_PATH >10", "SYS_openat AT_FDCWD . O_PATH >11"];
    let mut calls = Vec::from(setup.map(String::from));
    for flag in (23..32).map(|index| 1u64 << index) {
        for arguments in [
            "10  O_RDONLY",
            "10  O_RDWR|O_TRUNC",
            "10  O_WRONLY|O_CREAT|O_EXCL",
            "11  O_RDONLY",
            "99  O_RDONLY",
            "AT_FDCWD  O_RDONLY",
            "11 file O_RDONLY",
        ] {
            calls.push(format!("? SYS_openat {arguments}|{flag} 0o600"));
        }
    }
    verify_calls(&["file"], TYPICAL_DENY_FLAGS, &calls);

    for_each_broker_arm(|arm| {
        let scratch = create_tree(&[".env"]);
        let mut session =
            ProbeSession::start(build_jailed_probe(arm, &scratch, TYPICAL_DENY_FLAGS));
        session.expect_success("SYS_openat AT_FDCWD .env O_PATH >10");
        let result = session.call("SYS_openat 10  O_RDONLY|0x4000000");
        assert!(matches!(&*result, "EACCES" | "ENOENT"), "{result}");
    });
}

#[test]
fn open_flags_keep_their_semantics() {
    let calls = [
        "SYS_openat AT_FDCWD new O_WRONLY|O_CREAT|O_EXCL 0o400",
        "? SYS_openat AT_FDCWD new O_WRONLY|O_CREAT|O_EXCL 0o600",
        "? SYS_openat AT_FDCWD dangling O_WRONLY|O_CREAT|O_EXCL 0o600",
        "? SYS_openat AT_FDCWD dangling O_WRONLY|O_CREAT|O_NOFOLLOW 0o600",
        "SYS_openat AT_FDCWD dangling O_WRONLY|O_CREAT 0o600",
        "SYS_openat AT_FDCWD dangling O_PATH|O_NOFOLLOW",
        "SYS_openat AT_FDCWD file O_RDONLY",
        "SYS_openat AT_FDCWD file O_RDONLY|O_CLOEXEC",
        "SYS_openat AT_FDCWD file O_WRONLY|O_APPEND|O_SYNC|O_NOATIME",
        "SYS_openat AT_FDCWD file O_RDWR|O_TRUNC",
        "SYS_openat AT_FDCWD . O_RDWR|O_TMPFILE 0o640 >10",
        "SYS_write 10 text 4",
        "SYS_linkat AT_FDCWD /proc/self/fd/10 AT_FDCWD kept AT_SYMLINK_FOLLOW",
        "SYS_openat AT_FDCWD . O_RDWR|O_TMPFILE|O_EXCL 0o640 >10",
        "? SYS_linkat AT_FDCWD /proc/self/fd/10 AT_FDCWD lost AT_SYMLINK_FOLLOW",
    ];
    verify_calls(&["file", "dangling -> target"], TYPICAL_DENY_FLAGS, &calls);
}

#[test]
fn legacy_system_calls_work() {
    let legacy_calls = [
        "SYS_creat a 0o640",
        "SYS_open a O_RDWR|O_APPEND",
        "SYS_mkdir d 0o750",
        "SYS_mknod p S_IFIFO|0o600",
        "SYS_symlink a s",
        "SYS_link s t",
        "SYS_rename t d/t",
        "SYS_renameat AT_FDCWD d/t AT_FDCWD u",
        "SYS_chmod s 0o604",
        "SYS_chown s -1 -1",
        "SYS_lchown s -1 -1",
        "SYS_utime a [1,2]",
        "SYS_utimes p [3,4,5,6]",
        "SYS_futimesat AT_FDCWD file [7,8,9,10]",
        "? SYS_utimes p [3,4,5,1000000]",
        "SYS_unlink u",
        "SYS_rmdir d",
    ];
    verify_calls(
        &["file"],
        TYPICAL_DENY_FLAGS,
        &add_legacy_syscalls(&["read file"], &legacy_calls),
    );
}

#[test]
fn the_callers_nofile_limit_applies() {
    let calls = [
        "SYS_prlimit64 0 RLIMIT_NOFILE [3,3] 0",
        "? read file",
        "? SYS_openat AT_FDCWD file O_RDONLY",
        "? SYS_openat AT_FDCWD file O_WRONLY|O_TRUNC",
        "? SYS_openat AT_FDCWD new O_WRONLY|O_CREAT|O_EXCL 0o600",
    ];
    verify_calls(&["file"], TYPICAL_DENY_FLAGS, &calls);
}

#[test]
fn the_callers_file_size_limit_applies_to_truncate() {
    let calls = [
        "block-signal SIGXFSZ",
        "SYS_prlimit64 0 RLIMIT_FSIZE [999,999] 0",
        "SYS_truncate file 999",
        "? SYS_truncate file 1000",
        "take-signal SIGXFSZ",
    ];
    verify_calls(&["file"], TYPICAL_DENY_FLAGS, &calls);
}

#[test]
fn a_socket_can_be_bound_through_a_descriptor() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&["dir/"]);
        let mut session =
            ProbeSession::start(build_jailed_probe(arm, &scratch, "--write . --deny dir/no"));
        session.expect_success("SYS_openat AT_FDCWD dir O_PATH >10");
        session.expect_refusal("bind /proc/self/fd/10/no");
        session.expect_success("bind /proc/self/fd/10/yes");
        session.expect_success("connect dir/yes");
    });
}

#[test]
fn proc_self_is_the_caller() {
    let calls = [
        "read /proc/self/comm",
        "read /proc/thread-self/comm",
        "SYS_openat AT_FDCWD /proc O_PATH >10",
        "symlink /proc/self me",
        "read me/comm",
        "read /proc/self/fd/10/self/comm",
        "SYS_openat AT_FDCWD file O_RDONLY >11",
        "unlink file",
        "read /dev/fd/11",
        "SYS_openat AT_FDCWD /proc/self/exe O_RDONLY",
        "SYS_openat AT_FDCWD /proc/self/maps O_RDONLY",
        "SYS_openat AT_FDCWD /proc/self/environ O_RDONLY",
        "SYS_openat AT_FDCWD /proc/mounts O_RDONLY",
        "list /proc/self/fd",
    ];
    verify_calls(&["file"], TYPICAL_DENY_FLAGS, &calls);
}

#[test]
fn pr_set_dumpable_cannot_hide_the_callers_memory_from_the_broker() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&["file"]);
        let mut session =
            ProbeSession::start(build_jailed_probe(arm, &scratch, TYPICAL_DENY_FLAGS));
        assert_eq!(session.call("SYS_prctl PR_SET_DUMPABLE 0"), "EPERM");
        session.expect_refusal("write .env");
        assert_eq!(session.expect_success("read file"), SECRET);

        // Without a deny the broker may still handle some system calls, and must be able to read
        // their arguments from the caller's memory.
        let mut session = ProbeSession::start(build_jailed_probe(arm, &scratch, "--write ."));
        session.call("SYS_prctl PR_SET_DUMPABLE 0");
        session.expect_success("chmod file 0o600");
    });
}

#[test]
fn the_standard_streams_reopen_as_the_callers() {
    let script = "echo a > /dev/stdout; (echo b > /dev/stdout) > file; cat /dev/stdin < file
        echo c | cat /dev/stdin; (echo d > /dev/stderr) 2>&1 | cat; cat <(echo e); cat /dev/stdin <<< f";
    for_each_broker_arm(|arm| {
        let output = CommandOutput::capture(
            arm.build_command(&create_tree(&[]), &split_words(TYPICAL_DENY_FLAGS))
                .args(["bash", "-ec", script]),
        );
        assert_eq!(output.expect_success(), "a\nb\nc\nd\ne\nf\n");
    });
}

#[test]
fn dev_tty_is_the_callers_terminal() {
    for_each_broker_arm(|arm| {
        let (scratch, pty) = (create_tree(&[]), nix::pty::openpty(None, None).unwrap());
        let sandbox = arm.create_sandbox(scratch.policy().write(".").deny(".env"));
        let script = "echo mine > /dev/tty; setsid -w sh -c 'echo none > /dev/tty' 2> /dev/null || echo fails";
        let status = sandbox
            .command("sh")
            .args(["-c", script])
            .current_dir(&scratch.workspace)
            .terminal(pty.slave)
            .status();
        assert!(status.unwrap().success());
        let mut terminal_output = [0; 13];
        File::from(pty.master).read_exact(&mut terminal_output).unwrap();
        assert_eq!(String::from_utf8_lossy(&terminal_output), "mine\r\nfails\r\n");
    });
}

#[test]
fn dev_tty_is_a_terminal_that_the_command_created() {
    let script = "import os, pty
pid, leader = pty.fork()
if pid == 0:
    os.write(os.open('/dev/tty', os.O_WRONLY), b'inner')
    os._exit(0)
print(os.read(leader, 999).decode())";
    for_each_broker_arm(|arm| {
        if arm.has_mounts() {
            assert_eq!(
                CommandOutput::capture(
                    arm.build_command(&create_tree(&[]), &split_words(TYPICAL_DENY_FLAGS))
                        .args(["python3", "-c", script])
                )
                .expect_success(),
                "inner\n"
            );
        }
    });
}

#[test]
fn the_two_ends_of_a_fifo_wait_for_each_other() {
    assert_probe_output("fifo-open-order", "reader first\nwriter first\n");
}

#[test]
fn a_signal_interrupts_the_open_of_a_fifo() {
    assert_probe_output("fifo-interrupted", "interrupted\n");
}

#[test]
fn the_open_of_a_fifo_restarts_after_a_signal() {
    assert_probe_output("fifo-restarted", "restarted\n");
}

#[test]
fn a_process_stops_while_one_of_its_threads_opens_a_fifo() {
    assert_probe_output("fifo-stopped", "resumed\n");
}

#[test]
fn a_directory_descriptor_is_followed_while_the_host_swaps_its_name() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&["a/", "b/"]);
        scratch.write_file("ws/a/name", "mine").write_file("ws/b/name", "other");
        let mut session =
            ProbeSession::start(build_jailed_probe(arm, &scratch, TYPICAL_DENY_FLAGS));
        session.expect_success("cd a");
        let (a, b) = (scratch.workspace.join("a"), scratch.workspace.join("b"));
        let reads = std::thread::scope(|scope| {
            let reads = scope.spawn(|| {
                Vec::from_iter((0..scale_for_vm(3000)).map(|_| session.call("read name")))
            });
            while !reads.is_finished() {
                renameat_with(CWD, &a, CWD, &b, RenameFlags::EXCHANGE).unwrap();
            }
            reads.join().unwrap()
        });
        assert_eq!(reads.iter().find(|read| *read != "ok mine"), None);
    });
}

#[test]
fn a_killed_caller_leaves_no_reader_on_a_fifo() {
    assert_probe_output("fifo-reader-killed", "no reader\n");
}

#[test]
fn blocked_system_calls_do_not_stall_others() {
    assert_probe_output("many-blocked", "not stalled\n");
}

#[test]
fn each_system_call_is_performed_once_under_a_flood_of_signals() {
    for handler in ["restart", "interrupt"] {
        assert_probe_output(
            &format!("signal-flood {handler} {}", scale_for_vm(300)),
            "each once\n",
        );
    }
}

#[test]
fn each_of_many_threads_has_its_own_directory_and_umask() {
    assert_probe_output(&format!("many-threads {}", scale_for_vm(20)), "isolated\n");
}

#[test]
fn a_script_can_be_run_as_soon_as_it_is_written() {
    assert_probe_output(&format!("write-and-run {}", scale_for_vm(300)), "ran\n");
}
