//! A deny covers every spelling of a path: case, Unicode normalization and VFAT short names.
//!
//! Only the test VMs have case-insensitive filesystems, so the tests that need one run only there.

use pinfold::Access;

use crate::support::{
    SECRET, Scratch, assert_ancestor_of_deny, assert_contains, assert_denied, assert_not_granted,
    create_guard, get_identity, is_in_vm, list_directory, report_skip,
};

/// Creates a scratch directory on the VM filesystem that the environment variable `variable` names.
fn create_scratch_on(variable: &str) -> Option<Scratch> {
    let parent = std::env::var_os(variable);
    if parent.is_none() && is_in_vm() {
        report_skip(&format!("{variable} is not set in this VM"));
    }
    parent.map(Scratch::new_in)
}

const CASEFOLD_VARIABLE: &str = "PINFOLD_TEST_CASEFOLD";
const VFAT_VARIABLE: &str = "PINFOLD_TEST_VFAT";

const EQUIVALENT_NAMES: [(&str, &str); 6] = [
    (".env", ".ENV"),
    ("caf\u{e9}", "cafe\u{301}"),
    ("re\u{301}sume\u{301}", "R\u{c9}SUM\u{c9}"),
    ("straße", "strasse"),
    ("key", "\u{212a}ey"),
    ("αίμα", "α\u{345}\u{301}μα"),
];

#[test]
fn another_spelling_of_an_absent_denied_name_cannot_be_created() {
    let scratch = Scratch::new();
    for (denied, other) in EQUIVALENT_NAMES.into_iter().chain([(".git", ".g\u{200c}it")]) {
        let guard = create_guard(scratch.policy().write(".").deny(denied));
        assert_contains(guard.create(other).unwrap_err(), "also matches this spelling");
        assert_denied(guard.create_dir(other));
        assert!(!assert_denied(guard.create(denied)));
        guard.create(format!("{other}x")).unwrap();
    }
}

#[test]
fn a_grant_is_case_sensitive_on_a_case_sensitive_filesystem() {
    let scratch = Scratch::new();
    scratch.write_file("ws/data/f", "").write_file("ws/DATA/f", SECRET);
    let guard = create_guard(scratch.policy().read("data"));
    guard.open("data/f").unwrap();
    assert_not_granted(guard.open("DATA/f"));
}

#[test]
fn a_deny_covers_every_spelling_that_ext4_folds() {
    let Some(scratch) = create_scratch_on(CASEFOLD_VARIABLE) else { return };
    for (stored, other) in EQUIVALENT_NAMES {
        scratch.write_file(format!("ws/{stored}/f"), SECRET);
        assert_eq!(scratch.read(format!("ws/{other}/F")), SECRET);
        for (denied, requested) in [(stored, other), (other, stored)] {
            for deny in [format!("{denied}/f"), format!("{denied}*/f")] {
                let guard = create_guard(scratch.policy().system(false).write(".").deny(deny));
                assert!(assert_denied(guard.open(format!("../WS/{requested}/F"))));
                assert_ancestor_of_deny(guard.rename(requested, "moved"));
                guard.create(format!("{requested}/other")).unwrap();
            }
        }
    }
}

#[test]
fn a_grant_is_case_insensitive_on_a_case_insensitive_filesystem() {
    for scratch in [CASEFOLD_VARIABLE, VFAT_VARIABLE].into_iter().filter_map(create_scratch_on) {
        scratch.write_file("ws/Data/f", "granted").write_file("ws/Other/f", SECRET);
        let policy = scratch.policy().system(false).write("DATA");
        let allowances = policy.clone().freeze().unwrap().admit().unwrap().allowances().unwrap();
        assert_eq!(allowances[0].identity(), Some(get_identity(scratch.path("ws/Data"))));
        let guard = create_guard(policy);
        for name in ["DATA/f", "Data/f", "../WS/data/F"] {
            assert_eq!(guard.read_to_string(name).unwrap(), "granted");
        }
        guard.write_atomic("data/new", "").unwrap();
        assert_not_granted(guard.open("OTHER/f"));
    }
}

#[test]
fn a_deny_covers_vfat_short_names_and_trailing_dots() {
    let Some(scratch) = create_scratch_on(VFAT_VARIABLE) else { return };
    scratch
        .write_file("ws/confidential/password.text", SECRET)
        .write_file("ws/confidential/harmless.text", "");
    let names = [
        "CONFID~1/PASSWO~1.TEX",
        "confidential/passwo~1.tex",
        "confidential./password.text...",
        "CONFIDENTIAL/PASSWORD.TEXT",
    ];
    for deny in ["confidential/password.text", "conf*l/pass*.text", "CONFID~1/PASSWO~1.TEX"] {
        let guard = create_guard(scratch.policy().write(".").deny(deny));
        for name in names {
            assert_eq!(scratch.read(scratch.workspace.join(name)), SECRET);
            assert_denied(guard.open(name));
            assert_denied(guard.remove_file(name));
        }
        assert_ancestor_of_deny(guard.rename("CONFID~1", "moved"));
        let harmless = guard.locate(Access::Read, "CONFID~1/HARMLE~1.TEX").unwrap();
        assert_eq!(harmless.path(), scratch.path("ws/confidential/harmless.text"));
    }
}

#[test]
fn trailing_dots_do_not_create_an_absent_denied_name_on_vfat() {
    let Some(scratch) = create_scratch_on(VFAT_VARIABLE) else { return };
    for (denied, requested) in [("hooks", "hooks.."), ("hooks.", "hooks")] {
        let guard = create_guard(scratch.policy().write(".").deny(denied));
        assert_denied(guard.create(requested));
        assert_denied(guard.create_dir(requested));
        guard.create("other.").unwrap();
    }
    assert_eq!(list_directory(&scratch.workspace), ["other"]);
}
