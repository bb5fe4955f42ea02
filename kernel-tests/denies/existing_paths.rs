//! Denies on paths that exist at dispatch.

use std::fs;
use std::process::Command;
use std::sync::Once;

use pinfold::Step;
use rustix::fs::Mode;

use crate::support::{
    CommandOutput, ProbeSession, SECRET, TYPICAL_DENY_FLAGS, add_legacy_syscalls,
    build_jailed_probe, build_unconfined_command, create_tree, for_each_broker_arm,
    get_call_results, get_pinfold_path, is_root, scale_for_vm, split_words, verify_calls,
};

/// Returns every call that modifies `conf/key`, marked as refused. The tree must also contain
/// `file`.
pub fn list_modifying_calls() -> Vec<&'static str> {
    add_legacy_syscalls(
        &[
            "! write conf/key",
            "! append conf/key",
            "! SYS_openat AT_FDCWD conf/key O_RDONLY|O_TRUNC",
            "! SYS_openat AT_FDCWD conf/key O_RDWR",
            "! SYS_truncate conf/key 0",
            "! SYS_unlinkat AT_FDCWD conf/key 0",
            "! rename conf/key moved",
            "! rename file conf/key",
            "! SYS_renameat2 AT_FDCWD file AT_FDCWD conf/key RENAME_EXCHANGE",
            "! link conf/key linked",
            "! SYS_fchmodat AT_FDCWD conf/key 0o777",
            "! SYS_fchownat AT_FDCWD conf/key -1 -1 0",
            "! SYS_utimensat AT_FDCWD conf/key [1,0,1,0] 0",
            "! SYS_setxattr conf/key user.a x 1 0",
            "append file",
        ],
        &["! SYS_unlink conf/key", "! SYS_creat conf/key 0o600", "! SYS_chmod conf/key 0o777"],
    )
}

#[test]
fn a_denied_file_can_be_neither_read_nor_changed() {
    let calls = [vec!["EACCES read conf/key", "read file"], list_modifying_calls()].concat();
    verify_calls(&["conf/key", "file"], "--write . --deny conf/key", &calls);
}

#[test]
fn a_file_that_is_denied_for_writing_can_be_read_but_not_changed() {
    let by_descriptor = vec![
        "read conf/key",
        "SYS_openat AT_FDCWD conf/key O_RDONLY >10",
        "! SYS_fchmod 10 0o777",
        "! SYS_fsetxattr 10 user.a x 1 0",
        "! SYS_utimensat 10 0 [1,0,1,0] 0",
        "! chattr 10",
        "! write /proc/self/fd/10",
        "! SYS_linkat AT_FDCWD /proc/self/fd/10 AT_FDCWD linked AT_SYMLINK_FOLLOW",
    ];
    verify_calls(
        &["conf/key", "file"],
        "--write . --deny-write conf/key",
        &[by_descriptor, list_modifying_calls()].concat(),
    );
}

#[test]
fn a_denied_directory_is_inaccessible_and_does_not_appear_empty() {
    let calls = [
        "EACCES list hidden",
        "EACCES read hidden/file",
        "EACCES write hidden/new",
        "EACCES mkdir hidden/new",
        "EACCES unlink hidden/file",
        "EACCES rename hidden/file out",
        "! SYS_openat AT_FDCWD hidden O_TMPFILE|O_RDWR 0o600",
        "! chmod hidden 0o777",
        "! rename hidden shown",
        "! rmdir empty",
        "list .",
        "EACCES cd hidden",
    ];
    verify_calls(&["hidden/file", "empty/"], "--write . --deny hidden --deny empty", &calls);
}

#[test]
fn an_ancestor_of_a_deny_cannot_be_renamed() {
    let calls = [
        "! rename a/conf a/conf2",
        "! rename a a2",
        "! rename a/conf/ other/",
        "! SYS_renameat2 AT_FDCWD other AT_FDCWD a RENAME_EXCHANGE",
        "rename other other2",
    ];
    for deny in ["--deny a/conf/key", "--deny-write a/conf/key", "--deny **/conf/key"] {
        verify_calls(&["a/conf/key", "other/"], &format!("--write . {deny}"), &calls);
    }
}

#[test]
fn a_deny_does_not_split_its_grant_for_renames_and_links() {
    let calls = [
        "rename a conf/a",
        "link conf/a b",
        "rename dir conf/dir",
        "rename conf/dir dir",
        "! read conf/key",
    ];
    verify_calls(&["conf/key", "a", "dir/"], "--write . --deny conf/key", &calls);
}

#[test]
fn a_deny_write_pattern_covers_only_its_matches() {
    let calls =
        ["! append a/guard.txt", "read a/guard.txt", "append a/other.txt", "append a/b/guard.txt"];
    verify_calls(
        &["a/guard.txt", "a/other.txt", "a/b/guard.txt"],
        "--write . --deny-write */guard.txt",
        &calls,
    );
}

#[test]
fn a_regular_file_in_a_deny_path_is_readable_but_cannot_be_renamed() {
    verify_calls(
        &[".git", "ready/hooks/"],
        TYPICAL_DENY_FLAGS,
        &["read .git", "write file", "! rename .git moved"],
    );
}

#[test]
fn a_denied_program_cannot_be_run() {
    let calls = [
        "run ./allowed",
        "EACCES run ./tool",
        "EACCES run ./link",
        "EACCES run ./hard-link",
        "EACCES run bin/tool",
    ];
    let entries = ["allowed*", "tool*", "link -> tool", "hard-link = tool", "bin/tool*"];
    verify_calls(&entries, "--write . --deny tool --deny bin", &calls);
}

#[test]
fn a_denied_program_cannot_be_an_interpreter_under_any_hard_link() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&[
            "allowed*",
            "tool*",
            "far/away/",
            "far/away/hard-link = tool",
            "bin/",
            "../ungranted = tool",
        ]);
        let script = "for name in allowed tool far/away/hard-link; do
            echo \"#!./$name\" > bin/script; chmod +x bin/script
            bin/script 2> /dev/null && echo $name; done; true";
        let run = |flags| arm.run_shell(&scratch, &split_words(flags), script).expect_success();
        assert_eq!(run("--write ."), "allowed\ntool\nfar/away/hard-link\n");
        assert_eq!(run("--write . --deny tool"), "allowed\n");
    });
}

#[test]
fn an_unlistable_directory_does_not_hide_a_hard_link_to_a_denied_program() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&["tool*", "unlistable/", "unlistable/hard-link = tool", "bin/"]);
        let script =
            "echo '#!./unlistable/hard-link' > bin/script; chmod +x bin/script; bin/script";
        let run = |flags| arm.run_shell(&scratch, &split_words(flags), script);
        let set_mode =
            |mode| rustix::fs::chmod(scratch.workspace.join("unlistable"), mode).unwrap();
        set_mode(Mode::WUSR | Mode::XUSR);
        let (control, denied) = (run("--write ."), run("--write . --deny tool"));
        set_mode(Mode::RWXU);
        control.expect_success();
        // Root can list the directory despite its mode.
        assert_eq!(denied.code, Some(if is_root() { 126 } else { 125 }), "{denied:?}");
    });
}

#[test]
fn a_denied_program_does_not_block_execution_in_directories_that_the_run_creates() {
    for_each_broker_arm(|arm| {
        let script =
            "for dir in out ${TMPDIR-/tmp}; do cp /bin/true $dir && $dir/true || exit; done";
        let scratch = create_tree(&["tool*"]);
        let mut run =
            arm.build_command(&scratch, &split_words("--read . --write out/ --deny tool"));
        CommandOutput::capture(run.env("TMPDIR", &scratch.root).args(["sh", "-c", script]))
            .expect_success();
    });
}

#[test]
fn a_run_warns_if_a_denied_program_blocks_the_execution_of_new_files() {
    for_each_broker_arm(|arm| {
        let script = "cp /bin/true old/ && old/true && echo old; cp /bin/true . && ./true";
        let output = arm.run_shell(
            &create_tree(&["tool*", "old/"]),
            &split_words("--write . --deny tool"),
            script,
        );
        assert_eq!(output.stdout, "old\n");
        assert_eq!(output.code == Some(0), arm.has_mounts(), "{output:?}");
        assert_eq!(output.stderr.contains("tool from running"), !arm.has_mounts(), "{output:?}");
    });
}

#[test]
fn a_deny_is_enforced_inside_a_grant_of_the_root() {
    verify_calls(
        &[".env"],
        "--write / --deny .env",
        &["write /dev/null", "write file", "EACCES read .env", "! unlink .env"],
    );
}

#[test]
fn a_file_that_the_host_saves_by_rename_is_still_denied() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&[".env", "file", ".git/hooks/pre-commit"]);
        let mut session =
            ProbeSession::start(build_jailed_probe(arm, &scratch, TYPICAL_DENY_FLAGS));
        for name in [".env", "file"] {
            fs::rename(
                scratch.write_file("ws/new", "saved").path("ws/new"),
                scratch.workspace.join(name),
            )
            .unwrap();
        }
        fs::rename(scratch.path("ws/.git/hooks"), scratch.path("old-hooks")).unwrap();
        scratch.write_file("ws/.git/hooks/pre-commit", "saved");

        assert_eq!(session.expect_success("read file"), "saved");
        assert_eq!(session.call("read .env"), "EACCES");
        for name in [".env", ".git/hooks/pre-commit"] {
            for call in [
                "write NAME",
                "unlink NAME",
                "chmod NAME 0o777",
                "SYS_truncate NAME 0",
                "link NAME x",
            ] {
                session.expect_refusal(&call.replace("NAME", name));
            }
            assert_eq!(scratch.read(scratch.workspace.join(name)), "saved");
        }
    });
}

#[test]
fn git_does_not_commit_a_denied_directory_as_deleted() {
    let git = "git -c user.name=a -c user.email=a@example.invalid";
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&["private/key", "public"]);
        let run_on_host = |script: &str| {
            CommandOutput::capture(build_unconfined_command(&scratch, "sh").args(["-c", script]))
                .expect_success()
        };
        // git rereads a file that is as new as its index.
        run_on_host("touch -d 2020-01-01 private/key");
        run_on_host(&format!("git init -q --template= && git add . && {git} commit -qm one"));
        let script = format!("echo changed > public && {git} commit -qam two");
        arm.run_shell(&scratch, &["--write", ".", "--deny", "private"], &script).expect_success();
        assert_eq!(
            run_on_host("git show HEAD:public HEAD:private/key"),
            format!("changed\n{SECRET}")
        );
    });
}

#[test]
fn thousands_of_denied_files_need_few_descriptors_and_leak_none() {
    let names: Vec<_> =
        (0..scale_for_vm(4000)).map(|index| format!("d{}/{index}.pem", index % 40)).collect();
    let scratch =
        create_tree(&names.iter().map(String::as_str).chain(["d0/plain"]).collect::<Vec<_>>());
    let reads = names.iter().map(|name| format!("read {name}"));
    let calls: Vec<_> =
        ["list /proc/self/fd".into(), "read d0/plain".into()].into_iter().chain(reads).collect();
    for_each_broker_arm(|arm| {
        let mut limited = build_unconfined_command(&scratch, "prlimit");
        let jail: Command = build_jailed_probe(arm, &scratch, "--write . --deny **/*.pem");
        limited.arg("--nofile=1024:").arg(get_pinfold_path()).args(jail.get_args());
        let results = get_call_results(limited, &calls);
        assert_eq!(results[..2], ["ok 0 1 2 3".into(), format!("ok {SECRET}")]);
        assert!(results[2..].iter().all(|result| result == "EACCES"), "{results:?}");
    });
}

#[test]
fn a_denied_file_that_is_removed_during_setup_does_not_stop_the_command() {
    for_each_broker_arm(|arm| {
        for removal_step in
            [Step::Admitted, Step::Planned, Step::Pinned, Step::Launched, Step::Ready]
        {
            let scratch = create_tree(&["a/index.lock", "b/kept.lock", "file"]);
            let (lock, once) = (scratch.path("ws/a/index.lock"), Once::new());
            let sandbox = arm
                .create_sandbox(scratch.policy().write(".").deny("**/*.lock"))
                .on_step(move |step| {
                    if step == removal_step {
                        once.call_once(|| fs::remove_file(&lock).unwrap());
                    }
                });
            let output = sandbox
                .command("cat")
                .args(["file", "b/kept.lock"])
                .current_dir(&scratch.workspace)
                .output();
            let output = output.unwrap_or_else(|error| panic!("{removal_step:?}: {error}"));
            assert_eq!(
                (output.status.code(), &*output.stdout),
                (Some(1), SECRET.as_bytes()),
                "{removal_step:?}"
            );
        }
    });
}

#[test]
fn making_a_directory_unlistable_does_not_allow_renaming_a_match() {
    let calls = ["chmod conf 0o300", "! rename conf moved", "chmod conf 0o700"];
    verify_calls(&["conf/key"], "--write . --deny **/conf/key", &calls);
}
