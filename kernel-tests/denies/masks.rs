//! The protection that masks provide without the broker.

use pinfold::Arm;

use super::existing_paths::list_modifying_calls;
use crate::support::{
    CallSequence, build_jailed_probe, create_tree, for_each_arm, get_available_arms, report_skip,
    run_calls,
};

#[track_caller]
fn verify_masks(entries: &[&str], denies: &str, calls: &[&str]) {
    if !get_available_arms().iter().any(|arm| arm.has_mounts()) {
        return report_skip("no arm with a mount namespace is available");
    }
    let (sequence, flags) =
        (CallSequence::new(entries, calls), format!("--allow-missing denies --write . {denies}"));
    for arm in get_available_arms().iter().filter(|arm| arm.has_mounts()) {
        println!("on the {} arm", arm.kind);
        sequence.verify(|scratch| build_jailed_probe(arm, scratch, &flags));
    }
}

#[test]
fn a_masked_file_can_be_neither_read_nor_changed() {
    let calls = [vec!["EACCES read conf/key", "EACCES read link"], list_modifying_calls()].concat();
    verify_masks(&["conf/key", "file", "link -> conf/key"], "--deny conf/key", &calls);
}

#[test]
fn a_file_that_is_masked_for_writing_can_still_be_read() {
    verify_masks(
        &["conf/key", "file"],
        "--deny-write conf/key",
        &[vec!["read conf/key"], list_modifying_calls()].concat(),
    );
}

#[test]
fn a_masked_directory_is_inaccessible() {
    let calls = [
        "EACCES list hidden",
        "EACCES cd hidden",
        "! write hidden/new",
        "! chmod hidden 0o777",
        "list .",
    ];
    verify_masks(&["hidden/file"], "--deny hidden", &calls);
}

#[test]
fn ancestors_of_a_mask_cannot_be_renamed_but_renames_across_them_work() {
    let calls = [
        "! rename a/conf a/moved",
        "! rename a moved",
        "rename file a/conf/file",
        "link a/conf/file a/linked",
        "rename dir a/conf/dir",
    ];
    for deny in ["--deny a/conf/key", "--deny-write a/conf/key", "--deny */*/key"] {
        verify_masks(&["a/conf/key", "file", "dir/"], deny, &calls);
    }
}

#[test]
fn nested_masks_are_enforced() {
    let calls = [
        "read conf/other",
        "! append conf/other",
        "EACCES read conf/key",
        "EACCES read hidden/file",
    ];
    let denies = "--deny-write conf --deny conf/key --deny hidden --deny-write hidden/file";
    verify_masks(&["conf/key", "conf/other", "hidden/file"], denies, &calls);
}

#[test]
fn the_landlock_arm_has_no_masks_and_never_drops_a_deny() {
    for_each_arm(&[], |arm| {
        let scratch = create_tree(&[".env"]);
        let output = run_calls(
            build_jailed_probe(arm, &scratch, "--write . --deny .env --allow-missing denies"),
            &["read .env"],
        );
        match output.code {
            Some(125) if arm.kind == Arm::Landlock => {
                assert!(output.expect_refusal().contains("denies"))
            }
            _ => assert_eq!(output.expect_success(), "EACCES\n"),
        }
    });
}
