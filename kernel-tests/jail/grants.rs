//! Grants that the TOML fixtures cannot express: sockets, devices, exec lists and their layers.

use std::net::TcpListener;
use std::os::unix::net::UnixListener;

use pinfold::{Guarantee, Policy};

use crate::support::{
    CommandOutput, SECRET, Scratch, assert_enforced, assert_single_diagnostic,
    build_jailed_probe_with_args, for_each_arm, get_successful_attempts,
};

fn bind_listeners(scratch: &Scratch) -> [UnixListener; 4] {
    ["ws/granted", "ws/other", "outside/granted", "outside/other"]
        .map(|name| UnixListener::bind(scratch.path(name)).unwrap())
}

#[test]
fn a_connect_grant_allows_only_its_socket() {
    let scratch = Scratch::new();
    let _listeners = bind_listeners(&scratch);
    for_each_arm(&[Guarantee::Landlock, Guarantee::Sockets], |arm| {
        let allowed = ["connect granted", "connect ../outside/granted"];
        let refused = ["connect other", "connect ../outside/other", "read ../outside/secret"];
        for workspace_flag in ["--read=.", "--write=."] {
            let jail = build_jailed_probe_with_args(
                arm,
                &scratch,
                &[workspace_flag, "--connect=granted", "--connect=../outside/granted"],
            );
            assert_enforced(&scratch, jail, &allowed, &refused);
        }
    });
}

#[test]
fn a_connect_grant_allows_only_its_socket_under_abi_4() {
    let scratch = Scratch::new();
    let _listeners = bind_listeners(&scratch);
    for_each_arm(&[Guarantee::Landlock, Guarantee::Sockets], |arm| {
        let mut jail =
            build_jailed_probe_with_args(arm, &scratch, &["--write=.", "--connect=granted"]);
        jail.env("PINFOLD_TEST_ABI_CAP", "4");
        assert_enforced(&scratch, jail, &["connect granted", "serve own"], &["connect other"]);
    });
}

#[test]
fn a_connect_grant_that_is_a_symlink_is_refused() {
    let scratch = Scratch::new();
    let _listeners = bind_listeners(&scratch);
    scratch.create_symlink("ws/escaping", "../outside/other");
    for_each_arm(&[], |arm| {
        let output = arm.run_shell(&scratch, &["--read=..", "--connect=escaping"], "echo ran");
        assert_single_diagnostic(&output.expect_refusal(), &["fs.path_mismatch", "--connect"]);
    });
}

#[test]
fn a_device_needs_a_device_grant_and_no_other_implies_it() {
    let scratch = Scratch::new();
    let attempts =
        ["read /dev/urandom", "write /dev/urandom", "ioctl /dev/urandom", "read /dev/zero"];
    let system_flags = ["--no-system", "--read=/usr", "--read=/lib", "--read=/lib64", "--read=."];
    for_each_arm(&[], |arm| {
        let build_probe = |grant| {
            build_jailed_probe_with_args(arm, &scratch, &[&system_flags[..], &[grant]].concat())
        };
        assert_enforced(
            &scratch,
            build_probe("--device=/dev/urandom"),
            &attempts[..3],
            &attempts[3..],
        );
        assert_enforced(
            &scratch,
            build_probe("--read=/"),
            &["list /", "read /etc/passwd"],
            &attempts,
        );
    });
}

#[test]
fn an_outer_layer_restricts_sockets_the_network_and_variables() {
    let scratch = Scratch::new();
    let (_listeners, tcp) = (bind_listeners(&scratch), TcpListener::bind("127.0.0.1:0").unwrap());
    let attempts =
        ["connect granted", "connect other", &format!("tcp {}", tcp.local_addr().unwrap())];
    scratch.write_file("outer.toml", "read = ['/']\nconnect = ['granted']\nenv = ['KEPT']");
    let inner = [
        "--read=.",
        "--connect=granted",
        "--connect=other",
        "--net=on",
        "--env=KEPT=1",
        "--env=LOST=2",
    ];
    let layered = [&inner[..], &["--within=../outer.toml"]].concat();
    for_each_arm(&[Guarantee::Landlock, Guarantee::Sockets], |arm| {
        assert_eq!(
            get_successful_attempts(build_jailed_probe_with_args(arm, &scratch, &inner), &attempts),
            attempts
        );
        assert_eq!(
            get_successful_attempts(
                build_jailed_probe_with_args(arm, &scratch, &layered),
                &attempts
            ),
            attempts[..1]
        );
        assert_eq!(arm.run_shell(&scratch, &layered, "echo $KEPT$LOST").expect_success(), "1\n");
    });
}

#[test]
fn a_jail_supports_more_layers_than_landlock_can_stack() {
    let scratch = Scratch::new();
    scratch.write_file("ws/a", "public").write_file("ws/b", SECRET);
    let inner = scratch.policy().read(".").within(Policy::unrestricted());
    let policy = (0..61).fold(inner, |policy, _| policy.within(Policy::new().read(".")));
    let policy = policy.within(Policy::new().read("a"));
    for_each_arm(&[], |arm| {
        let mut cat = arm.create_sandbox(policy.clone()).command("cat");
        let output = cat.args(["a", "b"]).current_dir(&scratch.workspace).output().unwrap();
        assert_eq!((output.status.code(), &*output.stdout), (Some(1), &b"public"[..]));
    });
}

#[test]
fn a_pattern_is_expanded_again_at_each_dispatch() {
    for_each_arm(&[], |arm| {
        let scratch = Scratch::new();
        let sandbox = arm.create_sandbox(scratch.policy().read("*.txt"));
        for name in ["first.txt", "second.txt"] {
            scratch.write_file(scratch.workspace.join(name), name);
            let output = sandbox.command("cat").arg(scratch.workspace.join(name)).output().unwrap();
            assert_eq!(output.stdout, name.as_bytes());
        }
    });
}

#[test]
fn a_program_outside_the_exec_list_exits_126_with_the_grant_to_add() {
    let scratch = Scratch::new();
    for_each_arm(&[Guarantee::Landlock], |arm| {
        let run = |program| {
            CommandOutput::capture(
                arm.build_command(&scratch, &["--read=.", "--exec=/usr/bin/true"]).arg(program),
            )
        };
        run("true").expect_success();
        let output = run("echo");
        assert_eq!(output.code, Some(126), "{output:#?}");
        assert_single_diagnostic(&output.stderr, &["--exec /usr/bin/echo"]);
    });
}

#[test]
fn an_exec_list_covers_the_temporary_directory_too() {
    let scratch = Scratch::new();
    let script = "cd ${TMPDIR:-/tmp} && cp /usr/bin/echo . && echo copied && ./echo ran";
    let flags = ["--read=.", "--exec=/usr/bin/dash", "--exec=/usr/bin/bash", "--exec=/usr/bin/cp"];
    for_each_arm(&[Guarantee::Landlock], |arm| {
        assert_eq!(arm.run_shell(&scratch, &flags[..1], script).expect_success(), "copied\nran\n");
        assert_eq!(arm.run_shell(&scratch, &flags, script).stdout, "copied\n");
    });
}
