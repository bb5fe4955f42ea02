//! Reporting of failures during jail setup. `fs.path_mismatch` requires an observed difference.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use pinfold::Arm;

use crate::support::{
    CommandOutput, JOURNAL_FLAG, Scratch, assert_refusal_journaled, assert_single_diagnostic,
    build_pinfold_command, filter_events, for_each_arm, get_waiver_flags, install_script, is_root,
    path_to_str, run_on_arm, take_journal,
};

/// Creates a bwrap that runs `body` first if it is asked to mount `ws/data`.
fn create_bwrap(scratch: &Scratch, body: &str) -> PathBuf {
    scratch.write_file("ws/data/file", "public");
    let contents =
        format!("#!/bin/sh\ncase $* in */ws/data*) {body} ;; esac\nexec /usr/bin/bwrap \"$@\"\n");
    install_script(scratch, "bwrap", &contents)
}

#[test]
fn a_bwrap_message_is_never_journaled_as_a_mismatch_and_auto_selects_the_next_arm() {
    run_on_arm(Arm::Bwrap, |arm| {
        for message in [
            "Can not make symlink at /x",
            "Race condition binding dirfd",
            "Can not find source path /proc/self/fd/5: No such file or directory",
        ] {
            let scratch = Scratch::new();
            let bwrap = create_bwrap(&scratch, &format!("echo 'bwrap: {message}' >&2; exit 1"));
            let flags = [JOURNAL_FLAG, "--read=data", "--bwrap", path_to_str(&bwrap)];
            assert_single_diagnostic(
                &arm.run_shell(&scratch, &flags, "echo ran").expect_refusal(),
                &[message],
            );
            let events = take_journal(&scratch);
            assert_refusal_journaled(&events);
            assert!(filter_events(&events, "fs.path_mismatch").is_empty(), "{events:#?}");

            run_on_arm(Arm::Native, |_| {
                let mut auto = build_pinfold_command(&scratch);
                auto.arg("run").args(flags).args(get_waiver_flags()).args([
                    "--",
                    "cat",
                    "data/file",
                ]);
                assert_eq!(CommandOutput::capture(&mut auto).expect_success(), "public");
                let events = take_journal(&scratch);
                assert_eq!(filter_events(&events, "run.begin").len(), 1);
                assert_eq!(events[0]["arm"], "native");
            });
        }
    });
}

#[test]
fn a_grant_that_is_replaced_while_bwrap_fails_silently_is_a_mismatch() {
    run_on_arm(Arm::Bwrap, |arm| {
        let scratch = Scratch::new();
        let bwrap = create_bwrap(&scratch, "mv data old && ln -s ../outside data; exit 1");
        let flags = [JOURNAL_FLAG, "--read=data", "--bwrap", path_to_str(&bwrap)];
        arm.run_shell(&scratch, &flags, "echo ran").expect_refusal();
        let events = take_journal(&scratch);
        assert_eq!(
            filter_events(&events, "fs.path_mismatch")[0]["resolved"],
            path_to_str(&scratch.path("outside"))
        );
    });
}

#[test]
fn bwrap_is_started_again_if_a_grant_was_renamed_and_restored() {
    run_on_arm(Arm::Bwrap, |arm| {
        let scratch = Scratch::new();
        let script = "mkdir once && mv data old && mv old data && echo cannot mount >&2 && exit 1";
        let bwrap = create_bwrap(&scratch, script);
        let flags = [JOURNAL_FLAG, "--read=data", "--bwrap", path_to_str(&bwrap)];
        assert_eq!(arm.run_shell(&scratch, &flags, "cat data/file").expect_success(), "public");
        assert!(scratch.path("ws/once").exists());
        assert!(filter_events(&take_journal(&scratch), "fs.path_mismatch").is_empty());
    });
}

#[test]
fn auto_runs_beneath_a_directory_that_cannot_be_listed() {
    run_on_arm(Arm::Bwrap, |_| {
        let scratch = Scratch::new();
        if is_root() {
            // The jail's capabilities do not apply to a directory whose owner is unmapped.
            std::os::unix::fs::chown(&scratch.root, Some(1), Some(1)).unwrap();
        }
        fs::set_permissions(&scratch.root, Permissions::from_mode(0o111)).unwrap();
        let mut auto = build_pinfold_command(&scratch);
        auto.args(["run", "--read=/", "--write=."]).args(get_waiver_flags());
        // With this flag, `auto` tries bwrap first.
        auto.arg("--bwrap=/usr/bin/bwrap");
        let output =
            CommandOutput::capture(auto.args(["--", "sh", "-c", "echo ran >file && cat file"]));
        fs::set_permissions(&scratch.root, Permissions::from_mode(0o700)).unwrap();
        assert_eq!(output.expect_success(), "ran\n");
    });
}

#[test]
fn a_grant_of_the_terminal_multiplexer_opens_a_terminal() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let flags = [JOURNAL_FLAG, "--read=.", "--device=/dev/ptmx"];
        assert_eq!(
            arm.run_shell(&scratch, &flags, "exec 3<>/dev/ptmx && echo opened").expect_success(),
            "opened\n"
        );
        assert!(filter_events(&take_journal(&scratch), "fs.path_mismatch").is_empty());
    });
}
