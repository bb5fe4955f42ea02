//! Changes that the host makes to a deny's path after many checks, when the denies are no longer
//! resolved for each one.

use std::fs;
use std::os::unix::fs::symlink;

use pinfold::{Guard, Policy};

use crate::support::{
    ProbeSession, SECRET, ScopedMount, Scratch, assert_denied, build_jailed_probe, create_guard,
    for_each_broker_arm, run_in_mount_namespace,
};

const DENIES: [&str; 4] = ["absent", "conf/key", "new/deep/key", "link"];
/// With this many more denies, [`WARM_UP_CHECK_COUNT`] checks start to watch them all.
const FILLER_DENY_COUNT: usize = 300;
const WARM_UP_CHECK_COUNT: usize = 40;

fn list_denies() -> impl Iterator<Item = String> {
    let fillers = (0..FILLER_DENY_COUNT).map(|index| format!("filler{index}"));
    DENIES.map(String::from).into_iter().chain(fillers)
}

fn create_workspace() -> Scratch {
    let scratch = Scratch::new();
    for index in 0..7 {
        scratch.write_file(format!("ws/file{index}"), SECRET);
    }
    scratch.create_dir("ws/conf").create_symlink("ws/link", "hops/hop");
    scratch.create_symlink("ws/hops/hop", "nowhere");
    scratch.create_symlink("ws/replacement/key", "../file1");
    scratch
}

/// Makes each file the target of a deny in a different way. `can_read` must fail at once.
fn assert_changes_apply(scratch: &Scratch, mut can_read: impl FnMut(&str) -> bool) {
    let path = |name: &str| scratch.workspace.join(name);
    let retarget = |target: &str, name: &str| {
        symlink(target, path("temporary")).unwrap();
        fs::rename(path("temporary"), path(name)).unwrap();
    };
    let changes: [&dyn Fn(); _] = [
        &|| symlink("file0", path("absent")).unwrap(),
        &|| fs::rename(path("replacement"), path("conf")).unwrap(),
        &|| _ = scratch.create_symlink("ws/new/deep/key", "../../file2"),
        &|| retarget("../file3", "hops/hop"),
        &|| retarget("file4", "link"),
        &|| {
            fs::remove_file(path("absent")).unwrap();
            fs::hard_link(path("file5"), path("absent")).unwrap();
        },
    ];
    for (index, change) in changes.iter().enumerate() {
        let name = format!("file{index}");
        assert!((0..WARM_UP_CHECK_COUNT).all(|_| can_read(&name)), "{name} before the change");
        change();
        assert!(!can_read(&name), "{name} directly after the change");
        assert!((0..WARM_UP_CHECK_COUNT).all(|_| !can_read(&name)), "{name} later");
    }
    assert!(can_read("file0") && can_read("file3"), "a former target is readable again");
}

fn create_warm_guard(scratch: &Scratch) -> Guard {
    let guard = create_guard(list_denies().fold(scratch.policy().write("."), Policy::deny));
    (0..WARM_UP_CHECK_COUNT).for_each(|_| drop(guard.open("file6").unwrap()));
    guard
}

#[test]
fn the_broker_denies_a_new_target_at_once() {
    for_each_broker_arm(|arm| {
        let scratch = create_workspace();
        let flags: String = list_denies().map(|deny| format!(" --deny {deny}")).collect();
        let mut session =
            ProbeSession::start(build_jailed_probe(arm, &scratch, &format!("--write .{flags}")));
        assert_changes_apply(&scratch, |name| session.call(&format!("read {name}")) != "EACCES");
    });
}

#[test]
fn the_guard_denies_a_new_target_at_once() {
    let scratch = create_workspace();
    let guard = create_warm_guard(&scratch);
    assert_changes_apply(&scratch, |name| guard.open(name).is_ok());
}

#[test]
fn the_guard_denies_a_target_that_a_new_mount_names() {
    run_in_mount_namespace(|| {
        let scratch = create_workspace();
        let guard = create_warm_guard(&scratch);
        guard.open("file1").unwrap();
        let _mount = ScopedMount::bind(scratch.path("ws/replacement"), scratch.path("ws/conf"));
        assert_denied(guard.open("file1"));
    });
}

#[test]
fn a_forked_child_and_its_parent_both_see_a_change() {
    run_in_mount_namespace(|| {
        let scratch = create_workspace();
        let guard = create_warm_guard(&scratch);
        let cold_guard = create_guard(scratch.policy().write(".").deny("hops"));
        symlink("file0", scratch.path("ws/absent")).unwrap();
        let _mount = ScopedMount::bind(scratch.path("ws/hops"), scratch.path("ws/conf"));
        let is_denied = || guard.open("file0").is_err() && cold_guard.open("conf").is_err();
        let mut status = 0;
        // SAFETY: this test runs alone in its process, so no other thread holds a lock.
        #[allow(unsafe_code)]
        unsafe {
            match libc::fork() {
                0 => libc::_exit(if is_denied() { 0 } else { 1 }),
                child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
            }
        }
        assert_eq!(status, 0);
        assert!(is_denied());
    });
}
