//! The pinned inode is the one that is judged, mounted and journaled, and each enforcement layer
//! works without the other.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use pinfold::{Arm, Guarantee};

use crate::support::{
    JOURNAL_FLAG, SECRET, Scratch, assert_contains_all, build_jailed_probe_with_args,
    build_unconfined_probe, filter_events, for_each_arm, for_each_mount_arm, path_to_str,
    run_attempts, run_on_arm, take_journal,
};

#[test]
fn the_journal_the_jail_and_the_host_agree_on_the_inode() {
    let scratch = Scratch::new();
    scratch.create_dir("ws/src").create_dir("ws/out").write_file("ws/notes", "");
    for_each_arm(&[], |arm| {
        let flags = [JOURNAL_FLAG, "--read=src", "--write=out", "--read=notes"];
        let jail_stat =
            arm.run_shell(&scratch, &flags, "stat -c '%d %i' src out notes /usr").expect_success();
        let events = take_journal(&scratch);
        let paths = ["src", "out", "notes", "/usr"].map(|name| scratch.workspace.join(name));
        assert_eq!(jail_stat.lines().count(), paths.len());
        for (path, jail_stat) in paths.iter().zip(jail_stat.lines()) {
            let pins = filter_events(&events, "fs.pinned");
            let pin = pins.iter().find(|pin| pin["judged"] == path_to_str(path)).unwrap();
            let journaled = ["dev", "ino"].map(|field| pin[field].as_str().unwrap()).join(" ");
            let host_metadata = fs::metadata(path).unwrap();
            assert_eq!(
                [jail_stat, &journaled],
                [&format!("{} {}", host_metadata.dev(), host_metadata.ino()); 2]
            );
        }
    });
}

#[test]
fn the_pins_are_journaled_before_the_command_starts() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        arm.run_shell(&scratch, &[JOURNAL_FLAG, "--read=."], "exit 3").expect_failure();
        let events = take_journal(&scratch);
        let mut order: Vec<_> =
            events.iter().map(|event| event["event"].as_str().unwrap()).collect();
        order.dedup();
        assert_eq!(order, ["run.begin", "fs.pinned", "exec", "exit"]);
        assert_eq!(events[0]["arm"], arm.kind.name());
        assert_eq!(events[0]["anchors"]["cwd"], path_to_str(&scratch.workspace));
        assert_eq!(events.last().unwrap()["code"], 3);
        assert!(events.iter().all(|event| event["judged"] != "/dev/null"));
    });
}

#[test]
fn mounts_enforce_grants_without_landlock() {
    let scratch = Scratch::new();
    scratch.write_file("ws/src/main", "").create_dir("ws/out");
    let attempts = ["create out/new", "read ../outside/secret", "write src/main", "create new"];
    assert_eq!(run_attempts(build_unconfined_probe(&scratch), &attempts), ["ok"; 4]);
    for_each_mount_arm(|arm| {
        let flags = [JOURNAL_FLAG, "--allow-missing=landlock", "--read=src", "--write=out"];
        let results = run_attempts(build_jailed_probe_with_args(arm, &scratch, &flags), &attempts);
        assert_eq!(results, ["ok", "ENOENT", "EROFS", "EROFS"]);
        let begin = &take_journal(&scratch)[0];
        assert!(begin["waived"].as_array().unwrap().contains(&"landlock".into()), "{begin}");
    });
}

/// An inherited directory descriptor refers to the host's mount, so the jail's mounts do not
/// restrict paths that are resolved from it.
#[test]
fn landlock_refuses_an_access_that_bypasses_the_mounts() {
    let scratch = Scratch::new();
    scratch.create_dir("ws/passed");
    for_each_arm(&[Guarantee::Landlock], |arm| {
        let read_through_descriptor = |sandbox: pinfold::Sandbox| {
            let mut cat = sandbox.command("cat");
            cat.fd(5, File::open(scratch.path("ws/passed")).unwrap().into());
            cat.arg("/proc/self/fd/5/../../outside/secret").output().unwrap()
        };
        let sandbox = || arm.create_sandbox(scratch.policy().read("."));
        let confined = read_through_descriptor(sandbox());
        assert_eq!((confined.status.code(), &*confined.stdout), (Some(1), &b""[..]));
        assert_contains_all(&String::from_utf8_lossy(&confined.stderr), &["Permission denied"]);
        if arm.has_mounts() {
            assert_eq!(
                read_through_descriptor(sandbox().allow_missing(Guarantee::Landlock)).stdout,
                SECRET.as_bytes()
            );
        }
    });
}

#[test]
fn landlock_enforces_grants_without_mounts() {
    let scratch = Scratch::new();
    run_on_arm(Arm::Landlock, |arm| {
        let attempts = ["list .", "stat ../outside/secret", "read ../outside/secret", "create new"];
        let results =
            run_attempts(build_jailed_probe_with_args(arm, &scratch, &["--read=."]), &attempts);
        assert_eq!(results, ["ok", "ok", "EACCES", "EACCES"]);
    });
}
