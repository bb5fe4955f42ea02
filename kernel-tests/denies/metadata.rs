//! File metadata cannot be changed outside the write grants, although Landlock does not check most
//! such system calls.

use pinfold::Guarantee;

use crate::support::{
    CallSequence, Scratch, TYPICAL_DENY_FLAGS, add_legacy_syscalls, build_jailed_probe,
    build_unconfined_probe, cap_landlock_abi, create_tree, for_each_arm, get_call_results,
    snapshot_tree,
};

/// Returns every call that modifies `file` without opening it for writing, each prefixed with
/// `marker`. Descriptors 10 and 11 refer to `file`.
fn list_metadata_calls(marker: &str, file: &str) -> Vec<String> {
    let calls = add_legacy_syscalls(
        &[
            "SYS_fchmodat AT_FDCWD FILE 0o666",
            "SYS_fchmod 10 0o660",
            "SYS_fchmodat AT_FDCWD /proc/self/fd/11 0o606",
            "SYS_fchownat AT_FDCWD FILE -1 -1 0",
            "SYS_fchownat 11  -1 -1 AT_EMPTY_PATH",
            "SYS_fchown 10 -1 -1",
            "SYS_setxattr FILE user.a x 1 0",
            "SYS_lsetxattr FILE user.a y 1 0",
            "SYS_fsetxattr 10 user.a z 1 0",
            "SYS_truncate FILE 3",
            "SYS_openat AT_FDCWD FILE O_RDONLY|O_TRUNC",
            "SYS_openat AT_FDCWD /proc/self/fd/11 O_RDONLY|O_TRUNC",
            "chattr 10",
            "SYS_utimensat AT_FDCWD FILE 0 0",
            "SYS_utimensat 10 0 [1,2,3,4] 0",
        ],
        &[
            "SYS_chmod FILE 0o640",
            "SYS_chown FILE -1 -1",
            "SYS_lchown FILE -1 -1",
            "SYS_open FILE O_RDONLY|O_TRUNC",
            "SYS_utime FILE [1,2]",
            "SYS_utimes FILE [1,2,3,4]",
            "SYS_futimesat AT_FDCWD FILE [1,2,3,4]",
        ],
    );
    let opens = ["SYS_openat AT_FDCWD FILE O_RDONLY >10", "SYS_openat AT_FDCWD FILE O_PATH >11"]
        .map(String::from);
    let calls = opens.into_iter().chain(calls.iter().map(|call| format!("{marker}{call}")));
    calls.map(|call| call.replace("FILE", file)).collect()
}

#[track_caller]
fn verify_at_each_abi(flags: &str, calls: &[String]) {
    let sequence = CallSequence::new(&["file", "../home/file", "link -> ../home/file"], calls);
    for_each_arm(&[Guarantee::Metadata, Guarantee::Denies], |arm| {
        let build_probe = |scratch: &Scratch| {
            let mut probe = build_jailed_probe(arm, scratch, flags);
            // A checkpoint store in a grant would be created, and would add a deny.
            probe.env("XDG_STATE_HOME", scratch.path("state"));
            probe
        };
        sequence.verify(build_probe);
        sequence.verify(|scratch| cap_landlock_abi(build_probe(scratch), 2));
    });
}

#[test]
fn metadata_cannot_be_changed_under_a_read_grant() {
    let mut calls = list_metadata_calls("! ", "../home/file");
    calls.extend(
        [
            "! chmod link 0o777",
            "! chmod ../home 0o777",
            "! SYS_truncate link 0",
            "~ SYS_fchmodat2 AT_FDCWD link 0o777 0",
            "~ SYS_fchmodat2 11  0o777 AT_EMPTY_PATH",
            "~ SYS_setxattrat AT_FDCWD link 0 user.a [x,1] 16",
            "~ SYS_file_setattr AT_FDCWD link [0x80] 24 0",
            "~ SYS_openat2 AT_FDCWD link [O_RDONLY|O_TRUNC,0,0] 24",
            "SYS_fchownat AT_FDCWD link -1 -1 AT_SYMLINK_NOFOLLOW",
        ]
        .map(String::from),
    );
    verify_at_each_abi("--write . --read ~", &calls);
    verify_at_each_abi(&format!("{TYPICAL_DENY_FLAGS} --read ~"), &calls);
}

#[test]
fn metadata_can_be_changed_under_a_write_grant() {
    let mut calls = list_metadata_calls("", "file");
    calls.insert(9, "SYS_fremovexattr 10 user.a".into());
    verify_at_each_abi(TYPICAL_DENY_FLAGS, &calls);
    // POSIX leaves `O_RDONLY|O_TRUNC` undefined. It is refused if neither Landlock nor the broker
    // checks it.
    calls.retain(|call| !call.ends_with("O_RDONLY|O_TRUNC"));
    verify_at_each_abi("--write .", &calls);
}

#[test]
fn metadata_cannot_be_changed_without_a_grant() {
    for_each_arm(&[Guarantee::Metadata], |arm| {
        let scratch = create_tree(&["file", "link -> ../outside/secret"]);
        rustix::fs::setxattr(
            scratch.path("outside/secret"),
            "user.a",
            b"x",
            rustix::fs::XattrFlags::empty(),
        )
        .unwrap();
        let before = snapshot_tree(&scratch.path("outside"));
        let mut calls = list_metadata_calls("", "link");
        calls.extend(["SYS_removexattr link user.a", "chmod file 0o600"].map(String::from));
        for abi in [2, 99] {
            let results = get_call_results(
                cap_landlock_abi(build_jailed_probe(arm, &scratch, "--write ."), abi),
                &calls,
            );
            assert_eq!(results.last().unwrap(), "ok");
            assert_eq!(snapshot_tree(&scratch.path("outside")), before);
        }
    });
}

#[test]
fn an_ungranted_file_cannot_be_opened_with_access_mode_3() {
    let scratch = create_tree(&["link -> ../outside/secret"]);
    let calls = add_legacy_syscalls(
        &["SYS_openat AT_FDCWD link 3", "SYS_openat2 AT_FDCWD link [3,0,0] 24"],
        &["SYS_open link 3"],
    );
    assert!(
        get_call_results(build_unconfined_probe(&scratch), &calls)
            .iter()
            .all(|result| result.starts_with("ok"))
    );
    for_each_arm(&[], |arm| {
        let jailed_results =
            get_call_results(build_jailed_probe(arm, &scratch, "--write ."), &calls);
        assert!(jailed_results.iter().all(|result| result.starts_with('E')), "{jailed_results:?}");
    });
}
