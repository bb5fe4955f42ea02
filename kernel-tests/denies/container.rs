//! Under a container's default seccomp profile, `--arm auto` provides every guarantee.

use std::os::unix::net::UnixListener;
use std::process::Command;

use serde_json::json;

use crate::support::{
    CallSequence, Scratch, TYPICAL_DENY_FLAGS, build_unconfined_probe, cap_landlock_abi,
    create_tree, get_call_results, get_pinfold_path, get_probe_path, read_journal, report_skip,
    split_words,
};

fn build_container_probe(scratch: &Scratch, flags: &str) -> Command {
    let mut command = build_unconfined_probe(scratch);
    command
        .arg("container")
        .arg(get_pinfold_path())
        .args(["run", "--timeout", "120s"])
        .args(split_words(flags));
    command.arg("--read").arg(get_probe_path()).arg("--").arg(get_probe_path());
    command
}

/// Runs `test` with this kernel's Landlock ABI, and with ABI 4, that of Ubuntu 24.04.
fn for_each_abi(test: impl FnMut(u32)) {
    match std::env::var("PINFOLD_TEST_ABI").as_deref() {
        Ok("0") => report_skip("this kernel has no Landlock"),
        _ => [99, 4].into_iter().for_each(test),
    }
}

#[test]
fn the_test_filter_refuses_what_a_container_refuses() {
    let scratch = create_tree(&[]);
    let mut probe = build_unconfined_probe(&scratch);
    probe.arg("container").arg(get_probe_path());
    let calls =
        ["SYS_unshare CLONE_NEWUSER", "SYS_clone3 0 0", "SYS_pidfd_getfd 0 0 0", "run /bin/true"];
    assert_eq!(get_call_results(probe, &calls), ["EPERM", "ENOSYS", "EPERM", "ok exit status: 0"]);
}

#[test]
fn auto_waives_nothing_and_enforces_denies_and_metadata() {
    let calls = [
        "EACCES read .env",
        "! mkdir .git/hooks",
        "! bind .git/hooks",
        "! chmod ../home/file 0o777",
        "! SYS_truncate ../home/file 0",
        "SYS_openat AT_FDCWD ../home/file O_RDONLY >10",
        "! SYS_fchmod 10 0o777",
        "! chattr 10",
        "SYS_openat AT_FDCWD new O_WRONLY|O_CREAT 0o666 >10",
        "SYS_fchmod 10 0o600",
        "SYS_fsetxattr 10 user.a x 1 0",
        "SYS_utimensat 10 0 [1,2,3,4] 0",
        "chattr 10",
        "rename new .git/new",
        "read /proc/self/comm",
        "run /bin/true",
        "signal-child",
        "pair",
    ];
    let sequence = CallSequence::new(&[".env", ".git/", "../home/file"], &calls);
    for_each_abi(|abi| {
        let journal_scratch = Scratch::new();
        let flags = format!(
            "{TYPICAL_DENY_FLAGS} --read ~ --journal {}",
            journal_scratch.path("journal").display()
        );
        sequence.verify(|scratch| cap_landlock_abi(build_container_probe(scratch, &flags), abi));
        let begin = &read_journal(journal_scratch.path("journal"))[0];
        assert_eq!((&begin["arm"], &begin["waived"]), (&json!("landlock"), &json!([])));
    });
}

#[test]
fn sockets_and_processes_outside_the_jail_are_unreachable() {
    let scratch = create_tree(&[]);
    let _server = UnixListener::bind(scratch.workspace.join("socket")).unwrap();
    let calls = ["connect socket".into(), format!("SYS_kill {} 0", std::process::id())];
    assert!(
        get_call_results(build_unconfined_probe(&scratch), &calls)
            .iter()
            .all(|result| result.starts_with("ok"))
    );
    for_each_abi(|abi| {
        let jailed_results = get_call_results(
            cap_landlock_abi(build_container_probe(&scratch, "--write ."), abi),
            &calls,
        );
        assert!(jailed_results.iter().all(|result| result.starts_with('E')), "{jailed_results:?}");
    });
}
