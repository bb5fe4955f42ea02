//! Denies that Landlock enforces through rules on their siblings, so that no open is trapped.

use std::fs;
use std::process::Command;

use pinfold::Arm;

use crate::support::{
    AvailableArm, CallSequence, CommandOutput, JOURNAL_FLAG, ProbeSession, SECRET, Scratch,
    assert_contains, build_jailed_probe, build_pinfold_command, build_unconfined_command,
    cap_landlock_abi, check_tool_installed, chmod, create_tree, for_each_broker_arm,
    for_each_broker_arm_with_landlock, get_call_results, is_root, report_skip, run_on_arm,
    split_words, take_journal, wrap_in_namespace,
};

/// The grant is the scratch directory, because the number of entries in its ancestors varies.
const FLAGS: &str = "--read .. --write . --deny ~/.ssh --deny ~/.netrc --deny ~/.config/gh/token";
const ENTRIES: [&str; 12] = [
    "../home/.ssh/key",
    "../home/.ssh/sub/tool*",
    "../home/.SSH/key",
    "../home/.netrc",
    "../home/.netrc~",
    "../home/.config/other",
    "../home/docs/notes",
    "../home/tool*",
    "../home/to-keys -> .ssh",
    "../home/to-docs -> docs",
    "key-link -> ../home/.ssh/key",
    "file",
];

/// Runs `command`, which has [`JOURNAL_FLAG`], and returns whether its jail had split grants. Asserts
/// that it otherwise had the broker check each open.
#[track_caller]
fn run_and_check_split(scratch: &Scratch, command: &mut Command) -> bool {
    CommandOutput::capture(command).expect_success();
    let events = take_journal(scratch);
    let has_feature = |name: &str| events[0]["broker"].as_array().unwrap().contains(&name.into());
    assert_ne!(has_feature("deny-metadata"), has_feature("deny"), "{}", events[0]);
    has_feature("deny-metadata")
}

#[track_caller]
fn is_split(arm: &AvailableArm, scratch: &Scratch, flags: &str) -> bool {
    let flags = [split_words(flags), vec![JOURNAL_FLAG]].concat();
    run_and_check_split(scratch, arm.build_command(scratch, &flags).arg("true"))
}

#[test]
fn a_split_grant_denies_the_denied_paths_and_nothing_else() {
    let calls = [
        "EACCES read ../home/.ssh/key",
        "EACCES read ../home/.SSH/key",
        "EACCES read ../home/.netrc",
        "EACCES read ../home/.netrc~",
        "EACCES read ../home/to-keys/key",
        "EACCES read key-link",
        "EACCES list ../home/.ssh",
        "EACCES list ../home/to-keys/sub",
        "EACCES cd ../home/.ssh",
        "EACCES run ../home/.ssh/sub/tool",
        "! link ../home/.netrc hard-link",
        "! rename ../home/.ssh moved",
        "! rename ../home ../moved",
        "! chmod ../home/.netrc 0o777",
        "! SYS_truncate ../home/.netrc 0",
        "! SYS_openat AT_FDCWD ../home/.netrc O_RDONLY|O_TRUNC",
        "! write ../home/docs/notes",
        "stat ../home/.netrc",
        "list ..",
        "list ../home",
        "list ../home/.config",
        "list ../home/docs",
        "? list ../home/absent",
        "SYS_openat AT_FDCWD ../home O_RDONLY >10",
        "read ../home/.config/other",
        "read ../home/to-docs/notes",
        "read ../outside/secret",
        "run ../home/tool",
        "mkdir new",
        "rename file new/file",
    ];
    let sequence = CallSequence::new(&ENTRIES, &calls);
    for_each_broker_arm_with_landlock(|arm| {
        assert_eq!(is_split(arm, &create_tree(&ENTRIES), FLAGS), arm.has_mounts());
        for abi in [99, 2] {
            sequence
                .verify(|scratch| cap_landlock_abi(build_jailed_probe(arm, scratch, FLAGS), abi));
        }
    });
}

#[test]
fn a_split_grant_denies_paths_that_the_host_creates_or_replaces() {
    for_each_broker_arm_with_landlock(|arm| {
        if !arm.has_mounts() {
            return;
        }
        let scratch = create_tree(&ENTRIES);
        let mut session = ProbeSession::start(build_jailed_probe(arm, &scratch, FLAGS));
        fs::rename(scratch.path("home/.ssh"), scratch.path("home/old")).unwrap();
        let denied = ["home/.ssh/key", "home/.config/gh/token", "home/.netrc.swp"];
        for path in denied.into_iter().chain(["home/new", "home/added", "home/docs/added"]) {
            scratch.write_file(path, SECRET);
        }
        fs::rename(scratch.path("home/new"), scratch.path("home/.netrc")).unwrap();
        for path in denied.into_iter().chain(["home/.netrc", "home/old/key", "home/added"]) {
            assert_eq!(session.call(&format!("read ../{path}")), "EACCES", "{path}");
        }
        assert_eq!(session.expect_success("read ../home/docs/added"), SECRET);
        let next_run = build_jailed_probe(arm, &scratch, FLAGS);
        assert_eq!(get_call_results(next_run, &["read ../home/added"]), [format!("ok {SECRET}")]);
    });
}

#[test]
fn an_absent_deny_with_a_slash_cannot_be_listed_once_it_exists() {
    for_each_broker_arm(|arm| {
        let (scratch, flags) = (create_tree(&[]), "--read .. --deny ~/.aws/");
        assert!(!is_split(arm, &scratch, flags));
        let mut session = ProbeSession::start(build_jailed_probe(arm, &scratch, flags));
        scratch.write_file("home/.aws/key", SECRET);
        assert_eq!(session.expect_success("list ../home"), ".aws");
        assert_eq!(session.call("list ../home/.aws"), "EACCES");
        assert_eq!(session.call("cd ../home/.aws"), "EACCES");
    });
}

#[test]
fn a_directory_that_the_host_creates_hides_its_user_attributes() {
    for_each_broker_arm_with_landlock(|arm| {
        let (scratch, flags) = (create_tree(&["../home/docs/"]), "--read .. --deny ~/.aws");
        assert!(is_split(arm, &scratch, flags));
        let mut session = ProbeSession::start(build_jailed_probe(arm, &scratch, flags));
        scratch.create_dir("home/.aws");
        let mut read_attribute = |name| {
            session.expect_success(&format!("SYS_openat AT_FDCWD ../home/{name} O_RDONLY >10"));
            session.call("SYS_fgetxattr 10 user.a 0 0")
        };
        assert_eq!(read_attribute(".aws"), "EACCES");
        assert!(["ENODATA", "EOPNOTSUPP"].contains(&&*read_attribute("docs")));
    });
}

#[test]
fn a_split_grant_hides_user_attributes() {
    if !check_tool_installed("/usr/bin/python3", "python3") {
        return;
    }
    let scratch = create_tree(&ENTRIES);
    for path in ["home/.netrc", "home/docs/notes"] {
        let flags = rustix::fs::XattrFlags::empty();
        if rustix::fs::setxattr(scratch.path(path), "user.a", b"dummy", flags).is_err() {
            return report_skip("the filesystem has no user attributes");
        }
    }
    let script = "import os
for path in ['../home/docs/notes', '../home/.netrc']:
    try: print(os.getxattr(path, 'user.a').decode())
    except PermissionError: print('EACCES')";
    let read_attributes =
        |mut python: Command| CommandOutput::capture(python.args(["-c", script])).expect_success();
    assert_eq!(read_attributes(build_unconfined_command(&scratch, "python3")), "dummy\ndummy\n");
    for_each_broker_arm(|arm| {
        let mut jail = arm.build_command(&scratch, &split_words(FLAGS));
        jail.arg("python3");
        assert_eq!(read_attributes(jail), "dummy\nEACCES\n");
    });
}

#[test]
fn the_broker_checks_opens_if_rules_cannot_enforce_a_deny() {
    for_each_broker_arm_with_landlock(|arm| {
        let scratch = create_tree(&ENTRIES);
        for flags in [
            "--deny file",
            "--deny ~/*.pem",
            "--deny ~/to-docs",
            "--redact ~/docs/notes",
            "--except ~/.ssh/key",
            "--write ~/.config",
            "--write ../absent",
            "--read ~/.netrc~",
            "--cwd ../home",
            "--explain",
        ] {
            assert!(!is_split(arm, &scratch, &format!("{FLAGS} {flags}")), "{flags}");
        }
        let flags = [split_words(FLAGS), vec![JOURNAL_FLAG]].concat();
        for path in ["home/.netrc", "home"] {
            let mut jail = arm.build_command(&scratch, &flags);
            jail.arg("true").stdin(fs::File::open(scratch.path(path)).unwrap());
            assert!(!run_and_check_split(&scratch, &mut jail), "{path}");
        }
        for entry in ["hard-link = ../home/.ssh/key", "../HOME/other"] {
            assert!(!is_split(arm, &create_tree(&[&ENTRIES[..], &[entry]].concat()), FLAGS));
        }
        chmod(scratch.path("home/.config"), 0o311);
        assert_eq!(is_split(arm, &scratch, FLAGS), is_root() && arm.has_mounts());
        chmod(scratch.path("home/.config"), 0o755);
    });
}

#[test]
fn the_broker_checks_opens_past_the_limit_on_entries() {
    let (scratch, flags) = (create_tree(&[]), "--read ../outside --deny ../outside/secret");
    for index in 1..1000 {
        scratch.write_file(format!("outside/{index}"), "");
    }
    for_each_broker_arm_with_landlock(|arm| assert!(is_split(arm, &scratch, flags)));
    scratch.write_file("outside/1000", "");
    for_each_broker_arm_with_landlock(|arm| assert!(!is_split(arm, &scratch, flags)));
}

#[test]
fn a_second_mount_exposes_no_denied_path() {
    run_on_arm(Arm::Native, |_| {
        for_each_broker_arm(|arm| {
            for (source, path) in [("home", ".ssh/key"), ("home/.ssh/sub", "tool")] {
                let scratch = create_tree(&ENTRIES);
                let script = format!("cat ../home/docs/notes && ! cat ../home/docs/mount/{path}");
                let mut jail = arm.build_command(&scratch, &split_words(FLAGS));
                jail.args(["sh", "-c", &script]);
                let mount = format!(
                    "mkdir ../home/docs/mount; mount --bind ../{source} ../home/docs/mount
                     cat ../home/docs/mount/{path} >/dev/null"
                );
                let output =
                    CommandOutput::capture(&mut wrap_in_namespace(&scratch, &mount, &jail));
                assert_contains(&output.stderr, "Permission denied");
                assert_eq!(output.expect_success(), SECRET);
            }
        });
    });
}

#[test]
fn a_split_grant_on_the_root_exposes_no_device() {
    let calls = ["EACCES read ../home/.netrc", "list /", "read /etc/passwd", "write /dev/null"];
    let sequence = CallSequence::new(&ENTRIES, &calls);
    for_each_broker_arm(|arm| {
        let flags = "--read / --write . --deny ~/.netrc";
        sequence.verify(|scratch| build_jailed_probe(arm, scratch, flags));
        let scratch = create_tree(&[]);
        let probe = build_jailed_probe(arm, &scratch, &format!("{flags} --no-system"));
        assert_ne!(get_call_results(probe, &["SYS_openat AT_FDCWD /dev/zero O_RDONLY"]), ["ok"]);
    });
}

#[test]
fn check_lists_the_split_directories() {
    for_each_broker_arm_with_landlock(|arm| {
        let scratch = create_tree(&ENTRIES);
        let mut check = build_pinfold_command(&scratch);
        check.args(["check", "--arm", arm.kind.name(), "--read=..", "--deny=~/.netrc"]);
        check.args(arm.missing.iter().map(|name| format!("--allow-missing={name}")));
        let expected = format!("split directories\n  {}\n", scratch.root.display());
        assert_contains(CommandOutput::capture(&mut check).expect_success(), &expected);
    });
}
