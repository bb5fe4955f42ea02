//! The host replaces a baseline file while a jail is being set up.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::Command;
use std::sync::Once;

use pinfold::{Arm, Error, Journal, Output, Step};

use crate::support::{
    AvailableArm, CommandOutput, SECRET, Scratch, expect_stdout, filter_events, for_each_arm,
    run_in_mount_namespace, run_on_arm, take_journal, wait_for_premounted_spare,
};

const PATH: &str = "/etc/hosts";
const TEMPORARY_PATH: &str = "/etc/hosts.new";

/// Runs `test` in a mount namespace whose `/etc` is an empty tmpfs.
fn run_with_empty_etc(test: impl FnOnce()) {
    run_in_mount_namespace(|| {
        CommandOutput::capture(Command::new("mount").args(["-t", "tmpfs", "tmpfs", "/etc"]))
            .expect_success();
        test();
    });
}

/// Reads [`PATH`] in a jail. At `step`, the host renames [`TEMPORARY_PATH`] over it.
fn read_during_replacement(
    arm: &AvailableArm,
    scratch: &Scratch,
    step: Step,
) -> pinfold::Result<Output> {
    fs::write(PATH, "old").unwrap();
    let once = Once::new();
    let sandbox = arm.create_sandbox(scratch.policy().read(".")).on_step(move |reached| {
        if reached == step {
            once.call_once(|| fs::rename(TEMPORARY_PATH, PATH).unwrap());
        }
    });
    let sandbox = sandbox.journal(Journal::open(scratch.path("journal")).unwrap());
    sandbox.command("cat").arg(PATH).current_dir(&scratch.workspace).output()
}

#[test]
fn a_replaced_baseline_file_is_pinned_again() {
    run_with_empty_etc(|| {
        for_each_arm(&[], |arm| {
            // Without mounts, nothing resolves the path again after the pin.
            let steps = [Step::Admitted, Step::Planned].into_iter();
            for step in steps.chain(arm.has_mounts().then_some(Step::Pinned)) {
                let scratch = Scratch::new();
                fs::write(TEMPORARY_PATH, "new").unwrap();
                assert_eq!(expect_stdout(read_during_replacement(arm, &scratch, step)), "new");
                let events = take_journal(&scratch);
                assert!(filter_events(&events, "fs.path_mismatch").is_empty(), "{step:?}");
                let pins = filter_events(&events, "fs.pinned").into_iter();
                let inodes = pins.filter(|pin| pin["judged"] == PATH).map(|pin| pin["ino"].clone());
                let expected = fs::metadata(PATH).unwrap().ino().to_string();
                assert_eq!(Vec::from_iter(inodes), [expected], "{step:?}");
            }
        });
    });
}

#[test]
fn a_spare_does_not_keep_a_replaced_baseline_file() {
    run_with_empty_etc(|| {
        run_on_arm(Arm::Native, |arm| {
            let scratch = Scratch::new();
            fs::write(PATH, "old").unwrap();
            let sandbox = arm.create_sandbox(scratch.policy().read(".")).spares(1);
            let read_file = || expect_stdout(sandbox.command("cat").arg(PATH).output());
            wait_for_premounted_spare(&sandbox, &scratch);
            assert_eq!(read_file(), "old");

            wait_for_premounted_spare(&sandbox, &scratch);
            fs::write(TEMPORARY_PATH, "new").unwrap();
            fs::rename(TEMPORARY_PATH, PATH).unwrap();
            assert_eq!(read_file(), "new");
        });
    });
}

#[test]
fn a_baseline_file_that_is_replaced_with_a_symlink_is_refused() {
    run_with_empty_etc(|| {
        for_each_arm(&[], |arm| {
            let scratch = Scratch::new();
            symlink(scratch.write_file("home/key", SECRET).path("home/key"), TEMPORARY_PATH)
                .unwrap();
            let result = read_during_replacement(arm, &scratch, Step::Planned);
            assert!(matches!(result, Err(Error::Refused(_))), "{result:?}");
            fs::remove_file(PATH).unwrap();
        });
    });
}
