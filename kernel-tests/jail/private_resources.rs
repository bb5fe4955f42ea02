//! Every arm gives a command its own ptys, shared memory, `tmpfile` and loopback, and none of the
//! host's. The `landlock` arm emulates them.

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use pinfold::{Arm, Guarantee};

use crate::support::{
    AvailableArm, CommandOutput, Scratch, build_jailed_probe, build_unconfined_probe,
    cap_landlock_abi, check_tool_installed, for_each_arm, get_landlock_abi, get_probe_path,
    read_journal, run_on_arm, wrap_command,
};

const PTY_SCENARIOS: [&str; 6] =
    ["openpty", "ptsname", "peer-ioctl", "chmod-pty", "hangup", "session"];
/// Each of these makes the broker handle a different set of system calls.
const BROKER_POLICIES: [&str; 6] = [
    "--write .",
    "--write . --deny .env",
    "--write . --deny-write .git",
    "--read . --write absent",
    "--write . --explain",
    "--write . --checkpoint",
];

#[track_caller]
fn run_scenarios(mut probe: Command, scenarios: &[impl AsRef<str>]) -> Vec<String> {
    let probe = probe.arg("private").args(scenarios.iter().map(AsRef::as_ref));
    CommandOutput::capture(probe).expect_success().lines().map(String::from).collect()
}

/// Returns six characters that are unique to `scratch`.
fn get_unique_suffix(scratch: &Scratch) -> &str {
    scratch.root.to_str().unwrap().rsplit('-').next().unwrap()
}

fn list_all_scenarios(scratch: &Scratch) -> Vec<String> {
    let suffix = get_unique_suffix(scratch);
    let others = [
        "tmpfile".into(),
        format!("named-tmpfile=/tmp/tmpfile_{suffix}"),
        format!("shm=/pinfold-{suffix}"),
        format!("semaphore=/pinfold-{suffix}"),
        "serve=127.0.0.1".into(),
        "connect-nonblocking".into(),
        "rebind".into(),
    ];
    PTY_SCENARIOS.map(String::from).into_iter().chain(others).collect()
}

#[track_caller]
fn assert_all_succeed(probe: Command, scenarios: &[String]) {
    assert_eq!(run_scenarios(probe, scenarios), vec!["ok"; scenarios.len()], "{scenarios:?}");
}

#[test]
fn the_c_library_functions_work_under_every_policy() {
    let scratch = Scratch::new();
    let scenarios = list_all_scenarios(&scratch);
    assert_all_succeed(build_unconfined_probe(&scratch), &scenarios);
    for_each_arm(&[], |arm| {
        let policy_count = if arm.has_mounts() { 1 } else { BROKER_POLICIES.len() };
        for flags in &BROKER_POLICIES[..policy_count] {
            println!("{flags}");
            assert_all_succeed(build_jailed_probe(arm, &scratch, flags), &scenarios);
        }
    });
}

#[test]
fn emulation_works_with_older_landlock_abis() {
    let scratch = Scratch::new();
    let mut scenarios = list_all_scenarios(&scratch);
    scenarios.push("serve-unix=socket".into());
    run_on_arm(Arm::Landlock, |arm| {
        for abi in [2, 4, 6, 99] {
            let probe = cap_landlock_abi(build_jailed_probe(arm, &scratch, "--write ."), abi);
            assert_all_succeed(probe, &scenarios);
        }
    });
}

/// Runs the jail under a container's seccomp profile, which refuses `pidfd_getfd`.
fn build_container_probe(arm: &AvailableArm, scratch: &Scratch, flags: &str, abi: u32) -> Command {
    let wrapper = [get_probe_path().display().to_string(), "container".into()];
    let jail = build_jailed_probe(arm, scratch, flags);
    cap_landlock_abi(wrap_command(scratch, &[&wrapper[0], &wrapper[1]], &jail), abi)
}

#[test]
fn emulation_works_in_a_container() {
    let scratch = Scratch::new();
    let scenarios = list_all_scenarios(&scratch);
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let connect_to_host = [format!("connect={}", server.local_addr().unwrap())];
    run_on_arm(Arm::Landlock, |arm| {
        for abi in [2, 4, 99] {
            let build_probe = |flags| build_container_probe(arm, &scratch, flags, abi);
            assert_all_succeed(build_probe("--write ."), &scenarios);
            assert_all_succeed(build_probe("--write . --deny .env"), &scenarios);
            assert_eq!(run_scenarios(build_probe("--write ."), &connect_to_host), ["ECONNREFUSED"]);
        }
        if get_landlock_abi() >= 9 {
            let probe = build_container_probe(arm, &scratch, "--write .", 99);
            assert_eq!(run_scenarios(probe, &["serve-unix=socket"]), ["ok"]);
        }
    });
}

#[test]
fn a_terminal_of_the_host_is_unreachable() {
    let scratch = Scratch::new();
    // A private `/dev/pts` numbers its terminals from 0, so the test uses a higher one.
    let ptys = [(); 2].map(|()| nix::pty::openpty(None, None).unwrap());
    let paths = ptys.iter().map(|pty| nix::unistd::ttyname(&pty.slave).unwrap());
    let path = paths.max().unwrap().display().to_string();
    let scenarios = ["openpty".into(), format!("open-terminal={path}"), format!("chmod={path}")];
    assert_all_succeed(build_unconfined_probe(&scratch), &scenarios);
    for_each_arm(&[Guarantee::Denies], |arm| {
        let errno = if arm.has_mounts() { "ENOENT" } else { "EACCES" };
        for flags in ["--write .", "--write . --deny .env", "--read /"] {
            let results = run_scenarios(build_jailed_probe(arm, &scratch, flags), &scenarios);
            assert_eq!(results, ["ok", errno, errno], "{flags}");
        }
    });
}

#[test]
fn shared_memory_of_the_host_is_unreachable_unless_granted() {
    let scratch = Scratch::new();
    let object = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    std::fs::write(&object, "host").unwrap();
    let name = object.path().file_name().unwrap().display();
    let new_name = format!("pinfold-{}", get_unique_suffix(&scratch));
    let [read, unlink, create] =
        ["read", "unlink", "create"].map(|verb| format!("shm-{verb}=/{name}"));
    let create_new = format!("shm-create=/{new_name}");
    for_each_arm(&[], |arm| {
        let run = |flags: &str, scenarios: &[&String]| {
            run_scenarios(build_jailed_probe(arm, &scratch, flags), scenarios)
        };
        // The second run must not find the objects of the first.
        for _ in 0..2 {
            let results = run("--write .", &[&read, &unlink, &create, &read, &create_new]);
            assert_eq!(results, ["ENOENT", "ENOENT", "ok", "ok", "ok"]);
        }
        assert_eq!(std::fs::read_to_string(&object).unwrap(), "host");
        assert!(!Path::new("/dev/shm").join(&new_name).exists());

        let results = run(&format!("--read . --read /dev/shm/{name}"), &[&read, &create]);
        assert!(results[0] == "ok" && ["EACCES", "EROFS"].contains(&&*results[1]), "{results:?}");
        assert_eq!(run("--read . --write /dev/shm", &[&create]), ["ok"]);
        assert_eq!(std::fs::read_to_string(&object).unwrap(), "jail");
        std::fs::write(&object, "host").unwrap();
    });
}

#[test]
fn a_server_of_the_host_is_unreachable_on_the_loopback() {
    let scratch = Scratch::new();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let scenarios = [format!("connect={}", server.local_addr().unwrap())];
    assert_all_succeed(build_unconfined_probe(&scratch), &scenarios);
    for_each_arm(&[], |arm| {
        let probe = build_jailed_probe(arm, &scratch, "--write .");
        assert_eq!(run_scenarios(probe, &scenarios), ["ECONNREFUSED"]);
    });
}

#[test]
fn a_negative_socket_descriptor_is_an_error() {
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let probe = build_jailed_probe(arm, &scratch, "--write .");
        assert_eq!(run_scenarios(probe, &["closed-socket"]), ["EBADF"]);
    });
}

#[test]
fn a_process_with_its_own_ruleset_gets_no_emulation() {
    let scratch = Scratch::new();
    run_on_arm(Arm::Landlock, |arm| {
        let run = |scenarios: &[&str]| {
            run_scenarios(build_jailed_probe(arm, &scratch, "--write ."), scenarios)
        };
        // Before ABI 9 the broker connects unix sockets, and so refuses a nested ruleset.
        if get_landlock_abi() < 9 {
            return assert_eq!(run(&["restrict-self"]), ["EPERM"]);
        }
        let restricted =
            ["restrict-self", "openpty", "tmpfile", "shm=/a", "serve=127.0.0.1", "child=openpty"];
        assert_eq!(
            run(&restricted),
            ["ok", "EACCES", "EACCES", "EACCES", "EACCES", "EACCES", "ok"]
        );
        assert_eq!(run(&["restrict-self", "serve-unix=socket"]), ["ok"; 2]);
        assert_eq!(run(&["child=restrict-self", "openpty", "serve=127.0.0.1"]), ["ok"; 4]);
    });
}

fn assert_nothing_is_emulated(arm: &AvailableArm, flags: &str) {
    let scratch = Scratch::new();
    let scenarios = list_all_scenarios(&scratch);
    let probe = build_jailed_probe(arm, &scratch, &format!("{flags} --journal ../journal"));
    assert_eq!(run_scenarios(probe, &scenarios), vec!["EACCES"; scenarios.len()], "{flags}");
    let features = read_journal(scratch.path("journal"))[0]["broker"].to_string();
    assert!(!features.contains("private-files") && !features.contains("loopback"), "{features}");
}

#[test]
fn emulation_can_be_disabled_and_never_starts_the_broker() {
    run_on_arm(Arm::Landlock, |arm| {
        assert_nothing_is_emulated(arm, "--write . --no-emulation");
        assert_nothing_is_emulated(arm, "--write . --allow-missing metadata");
    });
}

#[test]
fn a_deny_applies_to_emulated_ptys() {
    let scratch = Scratch::new();
    run_on_arm(Arm::Landlock, |arm| {
        let probe = build_jailed_probe(arm, &scratch, "--read / --deny /dev/ptmx");
        assert_eq!(run_scenarios(probe, &["openpty", "tmpfile"]), ["EACCES", "ok"]);
    });
}

#[test]
fn a_python_process_pool_works() {
    let script =
        "import multiprocessing as m; print(m.Pool(2).map(abs, [-1, -2]), m.Value('i', 3).value)";
    let scratch = Scratch::new();
    for_each_arm(&[], |arm| {
        let mut command = arm.build_command(&scratch, &["--write", "."]);
        let output = CommandOutput::capture(command.args(["python3", "-c", script]));
        assert_eq!(output.expect_success(), "[1, 2] 3\n");
    });
}

#[test]
fn script_and_tmux_work() {
    if !check_tool_installed("/usr/bin/tmux", "tmux") {
        return;
    }
    let script = "script -qec 'test -t 0 && echo script' /dev/null </dev/null
        tmux -S socket new-session -d 'test -t 0 && echo tmux >result; tmux wait-for -S done' \\; wait-for done
        cat result";
    for_each_arm(&[], |arm| {
        let flags =
            ["--write", ".", "--timeout", "60s", "--env", "LANG=C.UTF-8", "--env", "SHELL=/bin/sh"];
        assert_eq!(arm.run_shell(&Scratch::new(), &flags, script).stdout, "script\r\ntmux\n");
    });
}
