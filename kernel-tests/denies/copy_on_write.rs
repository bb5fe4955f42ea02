//! Under a toolchain profile, a change to a file that is hard-linked from outside the write grants
//! changes only the project's copy.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use pinfold::{Guard, OpenOptions, Policy, Profile};

use crate::support::{
    ProbeSession, SECRET, Scratch, build_jailed_probe, build_unconfined_probe, create_tree,
    for_each_broker_arm, get_call_results, read_journal, snapshot_tree,
};

const FLAGS: &str = "--write . --profile python";
const CACHED: &str = "home/store/module";

/// `ws/lib/module`, as a hard link to the host's cache if `is_linked`.
fn create_project(is_linked: bool) -> Scratch {
    let module = if is_linked { "lib/module = ../home/store/module" } else { "lib/module" };
    let scratch = create_tree(&["../home/store/module", "lib/", module, "symlink -> lib/module"]);
    let path = scratch.path("ws/lib/module");
    fs::set_permissions(&path, PermissionsExt::from_mode(0o751)).unwrap();
    // Not every filesystem has user attributes.
    let _ = rustix::fs::setxattr(&path, "user.a", b"value", rustix::fs::XattrFlags::empty());
    scratch
}

fn get_cache_state(scratch: &Scratch) -> impl PartialEq + std::fmt::Debug + use<> {
    let metadata = fs::metadata(scratch.path(CACHED)).unwrap();
    (scratch.read(CACHED), metadata.mode(), metadata.modified().unwrap())
}

#[test]
fn each_kind_of_change_reaches_only_the_projects_copy() {
    let open_read_only = "SYS_openat AT_FDCWD lib/module O_RDONLY >10";
    let changes: [&[&str]; 9] = [
        &["append lib/module"],
        &["write symlink"],
        &["SYS_openat AT_FDCWD lib/module O_RDWR|O_TRUNC"],
        &["SYS_truncate lib/module 3"],
        &["chmod lib/module 0o600"],
        &["SYS_utimensat AT_FDCWD lib/module [5,0,5,0] 0", "chmod lib/module 0o700"],
        &[open_read_only, "SYS_fchmod 10 0o600", "SYS_utimensat 10 0 [5,0,5,0] 0"],
        &[open_read_only, "append /proc/self/fd/10", "append /proc/self/fd/10"],
        &["rename lib moved", "append moved/module"],
    ];
    for calls in changes {
        let (unlinked, linked) = (create_project(false), create_project(true));
        let expected_results = get_call_results(build_unconfined_probe(&unlinked), calls);
        let before = get_cache_state(&linked);
        get_call_results(build_unconfined_probe(&linked), calls);
        assert_ne!(get_cache_state(&linked), before, "unconfined, {calls:?} changes the cache");
        let expected_tree = snapshot_tree(&unlinked.workspace);
        for_each_broker_arm(|arm| {
            let scratch = create_project(true);
            let before = get_cache_state(&scratch);
            assert_eq!(
                get_call_results(build_jailed_probe(arm, &scratch, FLAGS), calls),
                expected_results
            );
            assert_eq!(get_cache_state(&scratch), before, "{calls:?}");
            assert_eq!(snapshot_tree(&scratch.workspace), expected_tree, "{calls:?}");
        });
    }
}

#[test]
fn the_guard_writes_only_to_the_projects_copy() {
    let create_guard = |policy: Policy| Guard::new(&policy.write(".").freeze().unwrap()).unwrap();
    for path in ["lib/module", "symlink"] {
        let scratch = create_project(true);
        let before = get_cache_state(&scratch);
        let guard = create_guard(scratch.policy().profile(Profile::Python));
        let mut file = guard.open_with(path, OpenOptions::new().append(true)).unwrap();
        file.write_all(b" appended").unwrap();
        assert_eq!(scratch.read("ws/lib/module"), format!("{SECRET} appended"));
        assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o751);
        assert_eq!(get_cache_state(&scratch), before);

        guard.hard_link("lib/module", "internal").unwrap();
        guard.write(path, "new").unwrap();
        assert_eq!(scratch.read("ws/internal"), "new");

        let scratch = create_project(true);
        create_guard(scratch.policy()).write(path, "new").unwrap();
        assert_eq!(scratch.read(CACHED), "new", "without a profile, the link is kept");
    }
}

#[test]
fn hard_links_within_the_write_grants_are_not_copied() {
    for_each_broker_arm(|arm| {
        let scratch = create_project(true);
        scratch.write_file("ws/old", "").create_dir("second");
        fs::hard_link(scratch.path("ws/old"), scratch.path("second/hard-link")).unwrap();
        let flags = "--write . --write ../second --profile node";
        let mut session = ProbeSession::start(build_jailed_probe(arm, &scratch, flags));
        for call in
            ["append old", "write new", "link new hard-link", "append hard-link", "read lib/module"]
        {
            session.expect_success(call);
        }
        assert_eq!(scratch.read("second/hard-link"), "appended");
        assert_eq!(scratch.read("ws/new"), "writtenappended");
        assert_eq!(fs::metadata(scratch.path(CACHED)).unwrap().nlink(), 2);
    });
}

#[test]
fn a_descriptor_of_an_unlinked_shared_file_cannot_change_the_cache() {
    for_each_broker_arm(|arm| {
        let scratch = create_project(true);
        let before = get_cache_state(&scratch);
        let mut session = ProbeSession::start(build_jailed_probe(arm, &scratch, FLAGS));
        session.expect_success("SYS_openat AT_FDCWD lib/module O_RDONLY >10");
        session.expect_success("unlink lib/module");
        assert_eq!(session.expect_success("read /proc/self/fd/10"), SECRET);
        session.expect_refusal("SYS_fchmod 10 0o600");
        session.expect_refusal("append /proc/self/fd/10");
        assert_eq!(get_cache_state(&scratch), before);
    });
}

#[test]
fn a_shared_file_in_an_unreadable_directory_is_copied() {
    for_each_broker_arm(|arm| {
        let scratch = create_project(true);
        fs::set_permissions(scratch.path("ws/lib"), PermissionsExt::from_mode(0o000)).unwrap();
        get_call_results(
            build_jailed_probe(arm, &scratch, FLAGS),
            &["chmod lib 0o755", "append lib/module"],
        );
        assert_eq!(scratch.read("ws/lib/module"), format!("{SECRET}appended"));
        assert_eq!(scratch.read(CACHED), SECRET);
    });
}

#[test]
fn concurrent_appends_to_a_shared_file_all_reach_one_copy() {
    for_each_broker_arm(|arm| {
        let scratch = create_project(true);
        let script = "for n in 1 2 3 4 5 6 7 8; do printf x >> lib/module & done; wait";
        arm.run_shell(&scratch, &["--write=.", "--profile=go"], script).expect_success();
        assert_eq!(scratch.read("ws/lib/module"), format!("{SECRET}xxxxxxxx"));
        assert_eq!(scratch.read(CACHED), SECRET);
    });
}

#[test]
fn the_broker_copies_only_under_a_toolchain_profile_with_a_shared_file() {
    for_each_broker_arm(|arm| {
        for (is_linked, profile, expected) in [
            (true, "--profile=rust", true),
            (false, "--profile=rust", false),
            (true, "--read=.", false),
        ] {
            let scratch = create_project(is_linked);
            arm.run_shell(&scratch, &["--write=.", profile, "--journal=../journal"], "true")
                .expect_success();
            let broker_features = read_journal(scratch.path("journal"))[0]["broker"].to_string();
            assert_eq!(broker_features.contains("copy-on-write"), expected, "{broker_features}");
        }
    });
}
