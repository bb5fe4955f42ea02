//! Paths that the guard handles before it consults the grants: `/dev/null`, DOS device names and
//! pinned executables.

use std::process::Command;
use std::{env, fs};

use pinfold::{Access, Guard, Journal, OpenOptions, Policy, Rule};

use crate::support::{
    ScopedMount, Scratch, assert_contains, assert_denied, assert_not_granted, create_guard,
    expect_denial_rule, is_subprocess, list_directory, read_journal, report_skip,
    rerun_with_command, run_in_mount_namespace,
};

#[test]
fn dev_null_needs_no_grant_and_is_not_journaled() {
    let scratch = Scratch::new();
    scratch.create_symlink("outside/sink", "/dev/null");
    let grants = scratch.policy().system(false).deny("/dev").freeze().unwrap();
    let guard =
        Guard::with_journal(&grants, Journal::open(scratch.path("journal")).unwrap()).unwrap();
    for path in ["/dev/null", "/dev/../dev/null", "../outside/sink"] {
        guard.write(path, "gone").unwrap();
        guard.write_atomic(path, "gone").unwrap();
        assert_eq!(guard.read(path).unwrap(), b"");
    }
    assert_eq!(read_journal(scratch.path("journal")).len(), 1);
    assert_denied(guard.open("/dev/zero"));
    assert_eq!(read_journal(scratch.path("journal")).len(), 2);
}

#[test]
fn dev_null_is_allowed_but_is_not_reported_as_granted() {
    let scratch = Scratch::new();
    let create_test_guard = |policy: Policy| create_guard(policy.system(false).write("."));
    for guard in [
        create_test_guard(scratch.policy()),
        create_test_guard(scratch.policy().write("/").deny("/dev")),
    ] {
        assert_contains(guard.check(Access::Write, "/dev/null").unwrap(), "always allowed");
        assert!(!guard.is_granted(Access::Write, "/dev/null").unwrap());
        assert!(guard.is_granted(Access::Write, "f").unwrap());
        expect_denial_rule(guard.check(Access::Exec, "/dev/null"));
    }
}

#[test]
fn only_the_null_device_is_exempt_and_not_another_file_at_its_path() {
    run_in_mount_namespace(|| {
        let scratch = Scratch::new();
        scratch.write_file("ws/f", "");
        let guard = create_guard(scratch.policy().write("."));
        let _dev = ScopedMount::tmpfs("/dev", c"");
        fs::write("/dev/null", "").unwrap();
        assert_not_granted(guard.remove_file("/dev/null"));
        assert_not_granted(guard.rename("/dev/null", "taken"));
        assert_not_granted(guard.rename("f", "/dev/null"));
        fs::remove_file("/dev/null").unwrap();
        assert_not_granted(guard.create_dir("/dev/null"));
    });
}

#[test]
fn dos_device_names_are_refused_only_under_portable_names() {
    let scratch = Scratch::new();
    scratch.write_file("ws/f", "").create_symlink("ws/link", "aux.c");
    let portable = create_guard(
        scratch.policy().write(".").within(Policy::unrestricted().portable_names(true)),
    );
    for path in ["NUL", "nul.txt", "CON", "COM1.log", "link", "../outside/PRN"] {
        assert_eq!(expect_denial_rule(portable.create(path)), Rule::DeviceName, "{path}");
        assert_eq!(expect_denial_rule(portable.check(Access::Read, path)), Rule::DeviceName);
    }
    assert_eq!(expect_denial_rule(portable.rename("f", "LPT1")), Rule::DeviceName);
    portable.create("console.log").unwrap();
    create_guard(scratch.policy().write(".")).create("aux.c").unwrap();
    assert_eq!(expect_denial_rule(portable.open("aux.c")), Rule::DeviceName);
}

#[test]
fn the_windows_null_device_is_allowed_only_under_portable_names() {
    let scratch = Scratch::new();
    let portable = create_guard(scratch.policy().portable_names(true).write(r"\\.\NUL"));
    for path in [r"\\.\NUL", r"\\.\nul"] {
        portable.write(path, "discarded").unwrap();
        assert_eq!(portable.read(path).unwrap(), b"");
        assert!(!portable.is_granted(Access::Write, path).unwrap());
    }
    for path in [r"C:\x\NUL", r"\\.\CON"] {
        assert_eq!(expect_denial_rule(portable.create(path)), Rule::DeviceName);
    }
    assert_not_granted(create_guard(scratch.policy()).create(r"\\.\NUL"));
    assert!(list_directory(&scratch.workspace).is_empty());
}

#[test]
fn the_running_executable_cannot_be_written_under_any_name_but_can_be_replaced() {
    let program = env::current_exe().unwrap();
    if !is_subprocess() {
        // A subprocess writes the copy. Another test's child could inherit a writable descriptor of
        // this process, which would cause `ETXTBSY`.
        let scratch = Scratch::new();
        assert!(
            Command::new("cp")
                .arg(program)
                .arg(scratch.path("ws/engine"))
                .status()
                .unwrap()
                .success()
        );
        return rerun_with_command(Command::new(scratch.path("ws/engine")), |command| command)
            .assert_passes();
    }
    let guard = create_guard(Policy::unrestricted().cwd(program.parent().unwrap()));
    guard.hard_link("engine", "linked").unwrap();
    guard.rename("engine", "renamed").unwrap();
    for path in ["linked", "renamed"] {
        assert_eq!(expect_denial_rule(guard.create(path)), Rule::PinnedBinary);
        assert_eq!(
            expect_denial_rule(guard.open_with(path, OpenOptions::new().append(true))),
            Rule::PinnedBinary
        );
        guard.open(path).unwrap();
    }
    guard.write("update", "new").unwrap();
    guard.rename("update", "renamed").unwrap();
    guard.write("renamed", "newer").unwrap();
}

#[test]
fn the_systems_bwrap_cannot_be_written_under_an_unrestricted_layer() {
    let guard = create_guard(Policy::unrestricted());
    guard.check(Access::Write, "/usr/bin/env").unwrap();
    if fs::exists("/usr/bin/bwrap").unwrap() {
        assert_eq!(
            expect_denial_rule(guard.check(Access::Write, "/usr/bin/bwrap")),
            Rule::PinnedBinary
        );
    } else {
        report_skip("this host has no /usr/bin/bwrap");
    }
}
