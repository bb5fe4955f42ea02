//! A write grant's directory is journaled as created even if the first launch fails.

use pinfold::Arm;

use crate::support::{
    CommandOutput, JOURNAL_FLAG, Scratch, assert_refusal_journaled, build_pinfold_command,
    filter_events, for_each_arm, get_available_arms, get_waiver_flags, install_script, path_to_str,
    run_on_arm, take_journal,
};

/// A bwrap that passes the probe, and fails the jail that mounts `ws/out`.
const FAILING_BWRAP: &str = r#"#!/bin/sh
case " $* " in *" --bind-fd "*/ws/out" "*) echo broken >&2; exit 1 ;; esac
exec /usr/bin/bwrap "$@"
"#;

#[test]
fn a_run_refused_after_the_pin_journals_the_created_directory() {
    for_each_arm(&[], |arm| {
        let scratch = Scratch::new();
        // The second directory cannot be created, because its parent's path is a regular file.
        let parent = scratch.path("ws/z");
        let journal = pinfold::Journal::open(scratch.path("journal")).unwrap();
        let policy = scratch.policy().write("out/").write("z/deep/");
        let sandbox = arm.create_sandbox(policy).journal(journal).on_step(move |step| {
            if step == pinfold::Step::Planned {
                std::fs::write(&parent, "").unwrap();
            }
        });
        sandbox.command("true").status().unwrap_err();
        assert!(scratch.path("ws/out").is_dir());
        let events = take_journal(&scratch);
        assert_refusal_journaled(&events);
        let created = filter_events(&events, "fs.created");
        assert_eq!(created.len(), 1, "{events:#?}");
        assert_eq!(created[0]["judged"], path_to_str(&scratch.path("ws/out")));
    });
}

#[test]
fn a_fallback_from_bwrap_journals_the_created_directory_once() {
    if !get_available_arms().iter().any(|arm| arm.kind == Arm::Native) {
        return;
    }
    run_on_arm(Arm::Bwrap, |_| {
        let scratch = Scratch::new();
        let bwrap = install_script(&scratch, "failing", FAILING_BWRAP);
        let mut command = build_pinfold_command(&scratch);
        command.args(["run", JOURNAL_FLAG, "--write=out/", "--bwrap", path_to_str(&bwrap)]);
        CommandOutput::capture(command.args(get_waiver_flags()).args(["--", "true"]))
            .expect_success();
        let events = take_journal(&scratch);
        assert_eq!(filter_events(&events, "run.begin")[0]["arm"], "native");
        assert_eq!(filter_events(&events, "fs.created").len(), 1, "{events:#?}");
    });
}
