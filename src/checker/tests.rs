//! The access check, on a temporary directory in which `work` is writable and `input` is readable.

use std::fs;
use std::os::unix::fs::symlink;

use super::*;
use crate::path::{FinalComponent, MountTable, resolve_path};
use crate::policy::Policy;

struct Fixture {
    _temp_dir: tempfile::TempDir,
    root: PathBuf,
    checker: AccessChecker,
}

impl Fixture {
    fn new(policy: Policy) -> Fixture {
        let temp_dir = tempfile::tempdir().unwrap();
        let root = temp_dir.path().canonicalize().unwrap();
        for path in ["input/file", "work/file", "work/config/secret", "outside/file"] {
            fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            fs::write(root.join(path), "dummy").unwrap();
        }
        let policy = policy.cwd(&root).system(false).read("input").write("work");
        let grants = policy.freeze().unwrap();
        let mounts = MountTableSource::Fixed(Arc::new(MountTable::default()));
        let checker = AccessChecker {
            layers: grants.admit().unwrap().layers,
            denies: Some(DenySet::new(grants.denies().to_vec(), mounts, None)),
            ..AccessChecker::default()
        };
        Fixture { _temp_dir: temp_dir, root, checker }
    }

    fn resolve(&self, relative_path: &str) -> ResolvedPath {
        resolve_path(&self.root.join(relative_path), FinalComponent::Follow).unwrap()
    }

    fn check(&self, operation: Operation, relative_path: &str) -> Result<(), Rule> {
        self.checker.check(operation, &self.resolve(relative_path)).map_err(extract_rule)
    }

    fn check_rename(&self, from: &str, to: &str) -> Result<(), Rule> {
        self.checker.check_rename(&self.resolve(from), &self.resolve(to)).map_err(extract_rule)
    }
}

fn extract_rule(error: CheckError) -> Rule {
    let CheckError::Other(error) = error else { panic!("expected a denial, got {error:?}") };
    error.denial().unwrap().rule.clone()
}

const NOT_GRANTED: Result<(), Rule> = Err(Rule::NotGranted { layer: 0 });

#[test]
fn operation_needs_a_grant_of_its_access() {
    let fixture = Fixture::new(Policy::new());
    for operation in [Operation::Read, Operation::Stat, Operation::Exec] {
        assert_eq!(fixture.check(operation, "input/file"), Ok(()));
        assert_eq!(fixture.check(operation, "outside/file"), NOT_GRANTED);
    }
    for operation in [Operation::Write, Operation::SetAttr, Operation::ModifyEntry] {
        assert_eq!(fixture.check(operation, "work/file"), Ok(()));
        assert_eq!(fixture.check(operation, "input/file"), NOT_GRANTED);
    }
    assert_eq!(fixture.check(Operation::Write, "workspace"), NOT_GRANTED);
    assert_eq!(fixture.check(Operation::Write, "/dev/null"), Ok(()));
}

#[test]
fn symlink_is_checked_at_its_target() {
    let fixture = Fixture::new(Policy::new());
    symlink("../input/file", fixture.root.join("work/symlink")).unwrap();
    assert_eq!(fixture.check(Operation::Read, "work/symlink"), Ok(()));
    assert_eq!(fixture.check(Operation::Write, "work/symlink"), NOT_GRANTED);
}

#[test]
fn deny_covers_case_variants_editor_copies_and_hard_links() {
    let fixture = Fixture::new(Policy::new().deny("work/config/secret"));
    fs::hard_link(fixture.root.join("work/config/secret"), fixture.root.join("work/link")).unwrap();
    for path in ["work/config/secret", "work/config/SECRET", "work/config/.secret.swp", "work/link"]
    {
        assert!(matches!(fixture.check(Operation::Read, path), Err(Rule::Deny { .. })), "{path}");
    }
    assert_eq!(fixture.check(Operation::Read, "work/config/secrets"), Ok(()));
}

#[test]
fn deny_write_leaves_reads_allowed() {
    let fixture = Fixture::new(Policy::new().deny_write("work/config"));
    assert_eq!(fixture.check(Operation::Read, "work/config/secret"), Ok(()));
    assert!(matches!(
        fixture.check(Operation::Write, "work/config/secret"),
        Err(Rule::Deny { .. })
    ));
}

#[test]
fn ancestor_of_a_denied_file_cannot_be_renamed() {
    for deny in ["work/config/secret", "work/**/secret"] {
        let fixture = Fixture::new(Policy::new().deny(deny));
        let result = fixture.check_rename("work/config", "work/renamed");
        assert!(matches!(result, Err(Rule::AboveDeny { .. })), "{deny}");
        assert_eq!(fixture.check_rename("work/file", "work/renamed"), Ok(()));
    }
}

#[test]
fn sandbox_binary_is_read_only() {
    let mut fixture = Fixture::new(Policy::new());
    fixture.checker.binaries = vec![fixture.resolve("work/file").stat().unwrap().id];
    assert_eq!(fixture.check(Operation::Read, "work/file"), Ok(()));
    assert_eq!(fixture.check(Operation::Write, "work/file"), Err(Rule::PinnedBinary));
}
