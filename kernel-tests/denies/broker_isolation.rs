//! The broker cannot be used to gain access, and the jail does not outlive it.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{
    CommandOutput, ProbeSession, SECRET, TYPICAL_DENY_FLAGS, build_jailed_probe,
    build_unconfined_command, create_tree, for_each_broker_arm, for_each_broker_arm_with_landlock,
    list_children,
};

#[test]
fn the_broker_does_not_open_its_own_proc_entries_for_the_command() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&[]);
        let mut session =
            ProbeSession::start(build_jailed_probe(arm, &scratch, TYPICAL_DENY_FLAGS));
        let (probe_pid, broker) =
            (session.expect_success("pid"), session.expect_success("parent-pid"));
        let tasks = session.call(&format!("list /proc/{broker}/task"));
        let threads =
            tasks.split(' ').skip(1).flat_map(|tid| [tid.into(), format!("{broker}/task/{tid}")]);
        let broker_directories: Vec<_> =
            threads.chain([broker.clone(), format!("self/../{broker}")]).collect();
        for entry in ["mem", "environ", "maps", "auxv", "fd", "fd/0", "fdinfo/0", "exe", "cwd"] {
            let mut open = |directory: &str| {
                let direct = session
                    .call(&format!("SYS_openat AT_FDCWD /proc/{directory}/{entry} O_RDONLY"));
                session.call("SYS_close 10");
                session.call(&format!("SYS_openat AT_FDCWD /proc/{directory} O_PATH >10"));
                let relative = session.call(&format!("SYS_openat 10 {entry} O_RDONLY"));
                session.call("SYS_close 11");
                session.call(&format!("SYS_openat 10 {entry} O_PATH >11"));
                let reopened = session.call("SYS_openat AT_FDCWD /proc/self/fd/11 O_RDONLY");
                [direct, relative, reopened].map(|result| result.starts_with("ok"))
            };
            assert_eq!(open(&probe_pid), [true; 3], "{entry}");
            broker_directories.iter().for_each(|directory| {
                assert_eq!(open(directory), [false; 3], "{directory}/{entry}")
            });
        }
    });
}

/// Returns the parent of the probe among `pid` and its descendants.
fn find_probe_parent(pid: Pid) -> Option<Pid> {
    let is_probe = |child| fs::read_to_string(format!("/proc/{child}/comm")).unwrap() == "probe\n";
    list_children(pid)
        .into_iter()
        .find_map(|child| if is_probe(child) { Some(pid) } else { find_probe_parent(child) })
}

#[test]
fn the_jail_dies_with_the_broker() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&["file"]);
        let mut session =
            ProbeSession::start(build_jailed_probe(arm, &scratch, TYPICAL_DENY_FLAGS));
        assert_eq!(session.expect_success("read file"), SECRET);
        let broker = find_probe_parent(Pid::from_child(&session.child)).unwrap();
        assert_ne!(broker, Pid::from_child(&session.child));
        kill_process(broker, Signal::KILL).unwrap();
        session.wait_for_eof();
        assert!(!session.child.wait().unwrap().success());
    });
}

#[test]
fn a_landlock_ruleset_that_the_command_applies_is_enforced_or_refused() {
    for_each_broker_arm_with_landlock(|arm| {
        for flags in ["--write .", TYPICAL_DENY_FLAGS, "--write . --explain"] {
            let scratch = create_tree(&["file"]);
            let mut session = ProbeSession::start(build_jailed_probe(arm, &scratch, flags));
            assert_eq!(session.expect_success("read file"), SECRET);
            match &*session.call("restrict-reads") {
                "ok" => assert_eq!(session.call("read file"), "EACCES", "{flags}"),
                refusal => assert_eq!(refusal, "EPERM", "{flags}"),
            }
        }
    });
}

#[test]
fn the_broker_opens_nothing_that_no_grant_covers() {
    for_each_broker_arm(|arm| {
        let scratch = create_tree(&["file", "link -> ../outside/secret", "../home/notes"]);
        let mut session = ProbeSession::start(build_jailed_probe(
            arm,
            &scratch,
            &format!("{TYPICAL_DENY_FLAGS} --read ~/notes"),
        ));
        assert_eq!(session.expect_success("read ../home/notes"), SECRET);
        let outside = [
            "read link",
            "read ../outside/secret",
            "write ../outside/new",
            "link ../outside/secret x",
        ];
        let read_only = [
            "write ../home/notes",
            "SYS_truncate ../home/notes 0",
            "link ../home/notes x",
            "mkdir ../x",
        ];
        for call in outside.into_iter().chain(read_only) {
            assert!(session.call(call).starts_with('E'), "{call}");
        }
        assert_eq!(scratch.read("home/notes"), SECRET);
    });
}

#[test]
fn the_broker_opens_proc_only_if_it_is_granted() {
    for_each_broker_arm_with_landlock(|arm| {
        let scratch = create_tree(&[]);
        let no_baseline_flags = "--no-system --read /usr --read /lib --read /lib64";
        for (flags, allowed) in [(no_baseline_flags, false), ("", true)] {
            let mut session = ProbeSession::start(build_jailed_probe(
                arm,
                &scratch,
                &format!("{TYPICAL_DENY_FLAGS} {flags}"),
            ));
            for call in ["read /proc/version", "read /proc/self/comm", "list /proc"] {
                assert_eq!(session.call(call).starts_with("ok"), allowed, "{call}");
            }
        }
    });
}

#[test]
fn core_dumps_are_disabled_under_a_deny() {
    for_each_broker_arm(|arm| {
        let get_core_limit =
            |flags: &[&str]| arm.run_shell(&create_tree(&[]), flags, "ulimit -Hc").expect_success();
        assert_eq!(get_core_limit(&["--write", ".", "--deny-write", "core"]), "0\n");
        let host_limit = CommandOutput::capture(
            build_unconfined_command(&create_tree(&[]), "sh").args(["-c", "ulimit -Hc"]),
        )
        .expect_success();
        assert_eq!(get_core_limit(&["--write", "."]), host_limit);
    });
}
