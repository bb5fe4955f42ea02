//! `--explain` lists every refusal and no success, and its flags cure what it lists.

use crate::support::{
    AvailableArm, CommandOutput, Scratch, assert_contains, check_tool_installed, chmod,
    for_each_broker_arm, split_words,
};

fn create_home() -> Scratch {
    let scratch = Scratch::new();
    scratch.write_file("home/other/file", "text").write_file("home/.oldrc", "text");
    scratch.write_file("ws/file", "text").create_symlink("links/file", "../ws/file");
    scratch
}

fn run_explained(
    arm: &AvailableArm,
    scratch: &Scratch,
    flags: &str,
    script: &str,
) -> CommandOutput {
    arm.run_shell(scratch, &split_words(&format!("--explain {flags}")), script)
}

/// Returns the suggested flags. Panics unless the script either failed and has suggestions, or
/// succeeded and has no explanation.
#[track_caller]
fn get_suggestions(output: &CommandOutput) -> String {
    let lines = output.stderr.lines().filter_map(|line| line.split_once("to grant: "));
    let flags = Vec::from_iter(lines.filter_map(|(_, text)| text.split("  (").next()));
    assert_eq!(output.code == Some(0), flags.is_empty(), "{output:#?}");
    assert_eq!(flags.is_empty(), output.stderr.contains("no access was denied"), "{output:#?}");
    flags.join(" ")
}

/// Checks that `script` is refused with the suggestion `expected`, which then cures it.
#[track_caller]
fn check_cure(arm: &AvailableArm, flags: &str, script: &str, expected: &str) {
    let scratch = create_home();
    let suggestions = get_suggestions(&run_explained(arm, &scratch, flags, script));
    assert_eq!(suggestions.replace(scratch.root.to_str().unwrap(), ""), expected, "{script}");
    let cured = run_explained(arm, &scratch, &format!("{flags} {suggestions}"), script);
    assert_eq!(get_suggestions(&cured), "", "{script}");
}

#[test]
fn a_refusal_in_the_home_directory_is_listed_and_cured() {
    for_each_broker_arm(|arm| {
        for (script, expected) in [
            ("ls ~/other", "--read /home/other"),
            ("cat ~/.oldrc", "--read /home/.oldrc"),
            ("echo x > ~/.newrc", "--write /home/.newrc"),
            ("echo x >> ~/.oldrc", "--write /home/.oldrc"),
            ("mkdir ~/.tool", "--write /home/.tool"),
            ("set -C; echo x > ~/.newrc", "--write /home/.newrc"),
        ] {
            check_cure(arm, "--write .", script, expected);
        }
    });
}

#[test]
fn a_change_to_a_directory_entry_suggests_its_directory() {
    for_each_broker_arm(|arm| {
        for script in ["unlink ~/other/file", "ln -s a ~/other/link", "mktemp ~/other/XXXXXXXXXX"] {
            check_cure(arm, "--write . --read ~/other", script, "--write /home/other");
        }
    });
}

#[test]
fn a_success_is_not_listed() {
    for_each_broker_arm(|arm| {
        let mut scripts = vec![
            "cat /proc/self/status /dev/null </dev/stdin >/dev/stdout",
            "f=$(mktemp); echo x >$f; cat $f; rm $f",
            "ln -s ../outside/secret link; ls -l; rm link",
            "! cat ~/absent ~/other/absent /absent",
            "mkdir -p $PWD/a/b; stat $PWD/..",
            "exec 3<>/dev/ptmx",
        ];
        scripts.extend(match arm.has_mounts() {
            true => ["ls /tmp /dev /dev/shm", "echo x >/tmp/x; cat /tmp/x"],
            false => ["stat ../outside/secret", "cd ../outside"],
        });
        for script in scripts {
            let output = run_explained(arm, &create_home(), "--write .", script);
            assert_eq!(get_suggestions(&output), "", "{script}");
        }
    });
}

#[test]
fn a_file_in_the_hosts_temporary_directory_is_listed_and_cured() {
    for_each_broker_arm(|arm| {
        let host_file = tempfile::NamedTempFile::new_in("/tmp").unwrap();
        let path = host_file.path().to_str().unwrap();
        check_cure(arm, "--write .", &format!("cat {path}"), &format!("--read {path}"));
        let script = format!("echo x >{path}");
        match arm.has_mounts() {
            true => {
                assert_eq!(get_suggestions(&run_explained(arm, &create_home(), "", &script)), "")
            }
            false => check_cure(arm, "--write .", &script, &format!("--write {path}")),
        }
        if !arm.has_mounts() {
            check_cure(arm, "--write .", "ls /tmp", "--read /tmp");
            let flags = "--write . --no-emulation";
            check_cure(arm, flags, "exec 3<>/dev/ptmx", "--device /dev/pts");
        }
    });
}

#[test]
fn a_missing_symlink_or_interpreter_is_listed_and_cured() {
    for_each_broker_arm(|arm| {
        if arm.has_mounts() {
            check_cure(arm, "--write .", "cat ../links/file", "--read /links/file");
        }
        let scratch = create_home();
        scratch.write_file("tools/interpreter", "#!/bin/sh\n");
        scratch.write_file("ws/script", "#!../tools/interpreter\n");
        ["tools/interpreter", "ws/script"].iter().for_each(|path| chmod(scratch.path(path), 0o755));
        let suggestion = get_suggestions(&run_explained(arm, &scratch, "--read .", "./script"));
        assert!(suggestion.ends_with("/tools/interpreter"), "{suggestion}");
        let flags = format!("--read . {suggestion}");
        assert_eq!(get_suggestions(&run_explained(arm, &scratch, &flags, "./script")), "");
    });
}

#[test]
fn no_flag_is_suggested_that_would_not_cure_or_would_expose_the_home() {
    for_each_broker_arm(|arm| {
        let scratch = create_home();
        scratch.write_file("outer.toml", "write = '.'").write_file("home/unreadable", "");
        chmod(scratch.path("home/unreadable"), 0);
        for (flags, script, expected) in [
            ("--within ../outer.toml", "cat ../outside/secret", "enclosing layer 1"),
            ("--deny ../outside", "cat ../outside/secret", "by rule:  deny "),
            ("", "unlink ~/.oldrc", "only a write grant on all of"),
            ("", "cat ~/unreadable", "no access was denied"),
        ] {
            let stderr = run_explained(arm, &scratch, &format!("--write . {flags}"), script).stderr;
            assert_contains(&stderr, expected);
            assert!(!stderr.contains("to grant"), "{stderr}");
        }
    });
}

#[test]
fn a_restriction_of_the_jail_is_listed_and_still_enforced() {
    for_each_broker_arm(|arm| {
        let scratch = create_home();
        let explain = |script| run_explained(arm, &scratch, "--write . --max-processes 99", script);
        assert_contains(
            explain("unshare -U true").expect_failure(),
            "cannot create user namespaces",
        );

        // The header of an i386 executable.
        let mut header = *b"\x7fELF\x01\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x03\0";
        if cfg!(target_arch = "aarch64") {
            header[18] = libc::EM_ARM as u8;
        }
        chmod(scratch.write_file("ws/old", header).path("ws/old"), 0o755);
        assert_contains(explain("./old").stderr, "cannot run a 32-bit program");

        if check_tool_installed("/usr/bin/ipcmk", "util-linux") {
            let output = explain("ipcmk -Q");
            assert_eq!(
                get_suggestions(&output),
                if arm.has_mounts() { "" } else { "--arm native" }
            );
        }
    });
}
