//! Denies on paths that do not exist at dispatch.

use crate::support::{
    ProbeSession, add_legacy_syscalls, build_jailed_probe, create_tree, for_each_broker_arm,
    snapshot_tree, verify_calls,
};

/// Returns every call that creates `name`, marked as refused. The tree must contain `file`, `dir/`
/// and a symlink `link` to `name`.
fn list_creating_calls(name: &str) -> Vec<String> {
    let calls = add_legacy_syscalls(
        &[
            "SYS_openat AT_FDCWD . O_TMPFILE|O_RDWR 0o600 >10",
            "SYS_openat AT_FDCWD . O_PATH >11",
            "EACCES write NAME",
            "EACCES write link",
            "EACCES write dir/../NAME",
            "EACCES write /proc/self/cwd/NAME",
            "EACCES write /proc/self/fd/11/NAME",
            "EACCES SYS_openat 11 NAME O_RDONLY|O_CREAT 0o600",
            "EACCES SYS_openat AT_FDCWD NAME O_WRONLY|O_CREAT|O_EXCL 0o600",
            "! SYS_openat2 AT_FDCWD NAME [O_WRONLY|O_CREAT,0o600,0] 24",
            "EACCES SYS_mkdirat AT_FDCWD NAME 0o700",
            "EACCES SYS_mkdirat 11 NAME/ 0o700",
            "EACCES SYS_mknodat AT_FDCWD NAME S_IFREG|0o600",
            "EACCES SYS_mknodat AT_FDCWD NAME S_IFIFO|0o600",
            "EACCES SYS_mknodat AT_FDCWD NAME S_IFSOCK|0o600",
            "EACCES SYS_symlinkat file AT_FDCWD NAME",
            "EACCES SYS_linkat AT_FDCWD file AT_FDCWD NAME 0",
            "EACCES SYS_linkat AT_FDCWD /proc/self/fd/10 AT_FDCWD NAME AT_SYMLINK_FOLLOW",
            "EACCES SYS_renameat2 AT_FDCWD file 11 NAME 0",
            "EACCES SYS_renameat2 AT_FDCWD dir AT_FDCWD NAME RENAME_NOREPLACE",
            "EACCES bind NAME",
            "write neighbour",
        ],
        &[
            "EACCES SYS_open NAME O_WRONLY|O_CREAT 0o600",
            "EACCES SYS_creat NAME 0o600",
            "EACCES SYS_mkdir NAME 0o700",
            "EACCES SYS_mknod NAME S_IFIFO|0o600",
            "EACCES SYS_symlink file NAME",
            "EACCES SYS_link file NAME",
            "EACCES SYS_rename file NAME",
            "EACCES SYS_renameat AT_FDCWD file AT_FDCWD NAME",
        ],
    );
    calls
        .iter()
        .map(|call| {
            call.replace(" NAME", &format!(" {name}")).replace("/NAME", &format!("/{name}"))
        })
        .collect()
}

#[test]
fn no_system_call_creates_a_denied_path() {
    verify_calls(
        &["file", "dir/", "link -> .env"],
        "--write . --deny .env",
        &list_creating_calls(".env"),
    );
}

#[test]
fn no_system_call_creates_a_deny_write_path() {
    verify_calls(
        &["file", "dir/", "link -> .bashrc"],
        "--write . --deny-write .bashrc",
        &list_creating_calls(".bashrc"),
    );
}

#[test]
fn no_system_call_creates_a_path_that_a_deny_pattern_matches() {
    verify_calls(
        &["file", "dir/", "link -> a.pem"],
        "--write . --deny **/*.pem",
        &list_creating_calls("a.pem"),
    );
}

#[test]
fn nothing_can_be_renamed_or_linked_to_an_ancestor_of_a_deny() {
    let calls = [
        "! rename ready .git",
        "! symlink ready .git",
        "! rename link .git",
        "! link link .git",
        "mkdir .git",
        "write .git/config",
        "! mkdir .git/hooks",
        "! rename ready/hooks .git/hooks",
        "! SYS_renameat2 AT_FDCWD ready AT_FDCWD .git RENAME_EXCHANGE",
        "! SYS_renameat2 AT_FDCWD .git AT_FDCWD link RENAME_EXCHANGE",
        "rename ready elsewhere",
    ];
    verify_calls(
        &["ready/hooks/pre-commit", "link -> ready"],
        "--write . --deny-write .git/hooks",
        &calls,
    );
}

#[test]
fn a_directory_cannot_be_moved_to_where_its_contents_match_a_deny_pattern() {
    let calls = [
        "! rename deep/ready ready",
        "! symlink deep/ready ready",
        "! SYS_renameat2 AT_FDCWD empty AT_FDCWD deep/ready RENAME_EXCHANGE",
        "rename deep/harmless harmless",
        "! write harmless/guard.txt",
    ];
    let entries = ["deep/ready/guard.txt", "deep/harmless/other", "empty/"];
    verify_calls(&entries, "--write . --deny-write */guard.txt", &calls);
}

#[test]
fn io_uring_does_not_bypass_the_broker() {
    verify_calls(&[], "--write . --deny .env", &["~ SYS_io_uring_setup 1 [0]", "write file"]);
}

#[test]
fn a_deny_creates_nothing_on_the_host_during_or_after_a_killed_run() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&["file"]);
        let before = snapshot_tree(&scratch.root);
        let get_mtime = || scratch.workspace.metadata().unwrap().modified().unwrap();
        let initial_mtime = get_mtime();
        let flags = "--write . --deny-write .bashrc --deny a/b/c --deny dir/";
        let mut session = ProbeSession::start(build_jailed_probe(arm, &scratch, flags));
        assert_eq!(session.expect_success("list ."), "file");
        assert_eq!(session.call("stat .bashrc"), "ENOENT");
        session.expect_refusal("write .bashrc");
        assert_eq!(snapshot_tree(&scratch.root), before);
        session.child.kill().unwrap();
        session.wait_for_eof();
        assert_eq!((snapshot_tree(&scratch.root), get_mtime()), (before, initial_mtime));
    });
}

#[test]
fn a_deny_outside_every_grant_has_no_effect() {
    verify_calls(&[], "--write . --deny ~/.aws", &["write file"]);
}

#[test]
fn a_denied_path_that_the_host_creates_during_the_run_is_denied() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&[]);
        let mut session = ProbeSession::start(build_jailed_probe(
            arm,
            &scratch,
            "--read . --deny .env --deny **/*.pem",
        ));
        scratch
            .write_file("ws/.env", "new")
            .write_file("ws/a/b.pem", "new")
            .write_file("ws/a/b.txt", "new");
        assert_eq!(session.call("read .env"), "EACCES");
        assert_eq!(session.call("read a/b.pem"), "EACCES");
        assert_eq!(session.expect_success("read a/b.txt"), "new");
    });
}
