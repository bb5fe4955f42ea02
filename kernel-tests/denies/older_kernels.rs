//! The `sockets` and `signals` guarantees, which the broker provides if the Landlock ABI is too
//! old.

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};
use std::process::Command;

use pinfold::Guarantee;
use serial_test::serial;

use crate::support::{
    AvailableArm, CallSequence, CommandOutput, ProbeSession, TYPICAL_DENY_FLAGS,
    build_jailed_probe, build_unconfined_probe, cap_landlock_abi, create_tree, for_each_arm,
    get_call_results, is_in_vm, split_words,
};

fn for_each_arm_and_abi(required: Guarantee, mut test: impl FnMut(&AvailableArm, u32)) {
    for_each_arm(&[required, Guarantee::Denies], |arm| {
        for abi in [2, 4, 6] {
            println!("at ABI {abi}");
            test(arm, abi);
        }
    });
}

#[test]
fn a_host_socket_is_reachable_only_if_it_is_granted() {
    for_each_arm_and_abi(Guarantee::Sockets, |arm, abi| {
        let scratch = create_tree(&["link -> ungranted"]);
        let listen = |name| UnixListener::bind(scratch.workspace.join(name)).unwrap();
        let (ungranted, granted) = (listen("ungranted"), listen("granted"));
        let name = scratch.root.to_str().unwrap();
        let abstract_listener =
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
        let datagrams = UnixDatagram::bind(scratch.workspace.join("datagrams")).unwrap();
        let calls = [
            "connect granted",
            "connect ungranted",
            "connect link",
            &format!("connect @{name}"),
            "send datagrams",
            "send-from-pair datagrams",
        ];

        // With the network on, the mount arms share the host's abstract names.
        let jail = build_jailed_probe(arm, &scratch, "--write . --connect granted --net on");
        let jailed_results = get_call_results(cap_landlock_abi(jail, abi), &calls);
        assert!(
            jailed_results[0].starts_with("ok")
                && jailed_results[1..].iter().all(|result| result.starts_with('E')),
            "{jailed_results:?}"
        );
        granted.accept().unwrap();
        for listener in [&ungranted, &abstract_listener] {
            listener.set_nonblocking(true).unwrap();
            assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
        }
        datagrams.set_nonblocking(true).unwrap();
        assert_eq!(datagrams.recv(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        assert!(
            get_call_results(build_unconfined_probe(&scratch), &calls)
                .iter()
                .all(|result| result.starts_with("ok"))
        );
    });
}

#[test]
fn a_socket_bound_in_the_jail_is_reachable() {
    let calls = [
        "pair",
        "bind own",
        "connect own",
        "rename own dir/moved",
        "cd dir",
        "connect moved",
        "? connect absent",
    ];
    let sequence = CallSequence::new(&["dir/"], &calls);
    for_each_arm_and_abi(Guarantee::Sockets, |arm, abi| {
        sequence
            .verify(|scratch| cap_landlock_abi(build_jailed_probe(arm, scratch, "--write ."), abi));
    });
}

#[test]
fn an_abstract_socket_bound_in_the_jail_is_reachable() {
    for_each_arm_and_abi(Guarantee::Sockets, |arm, abi| {
        let scratch = create_tree(&[]);
        let mut session = ProbeSession::start(cap_landlock_abi(
            build_jailed_probe(arm, &scratch, TYPICAL_DENY_FLAGS),
            abi,
        ));
        let name = scratch.root.display();
        assert_eq!(
            session.expect_success(&format!("bind @{name}")),
            session.expect_success(&format!("connect @{name}"))
        );
    });
}

#[test]
fn a_host_socket_that_reuses_the_path_of_a_jail_socket_is_unreachable() {
    for_each_arm_and_abi(Guarantee::Sockets, |arm, abi| {
        let scratch = create_tree(&[]);
        let mut session = ProbeSession::start(cap_landlock_abi(
            build_jailed_probe(arm, &scratch, "--write ."),
            abi,
        ));
        for call in ["bind name", "connect name", "SYS_close 100", "unlink name"] {
            session.expect_success(call);
        }
        let _outside = UnixListener::bind(scratch.workspace.join("name")).unwrap();
        session.expect_refusal("connect name");
    });
}

#[test]
fn a_host_socket_that_reuses_an_abstract_name_of_the_jail_is_unreachable() {
    for_each_arm_and_abi(Guarantee::Sockets, |arm, abi| {
        let scratch = create_tree(&[]);
        let mut session = ProbeSession::start(cap_landlock_abi(
            build_jailed_probe(arm, &scratch, "--write . --net on"),
            abi,
        ));
        let name = scratch.root.to_str().unwrap();
        let connect = format!("connect @{name}");
        for call in [&format!("bind @{name}"), &connect, "SYS_close 100"] {
            session.expect_success(call);
        }
        let address = SocketAddr::from_abstract_name(name).unwrap();
        let _outside = UnixListener::bind_addr(&address).unwrap();
        assert!(session.call(&connect).starts_with('E'));
        // Each socket type has its own abstract namespace.
        session.expect_success(&format!("bind-seqpacket {name}"));
        assert!(session.call(&connect).starts_with('E'));
        assert!(
            get_call_results(build_unconfined_probe(&scratch), &[connect])[0].starts_with("ok")
        );
    });
}

// In a VM this test sends SIGURG to every process of the user, including the probe of
// `signals_within_the_jail_are_delivered`, which would mistake it for its own signal.
#[test]
#[serial(sigurg)]
fn no_signal_reaches_a_process_outside() {
    let scratch = create_tree(&[]);
    let mut outside_probe = ProbeSession::start(build_unconfined_probe(&scratch));
    outside_probe.expect_success("block-signal SIGURG");
    let pid = outside_probe.expect_success("pid");
    // SIGURG is ignored by default, so it is harmless if misdelivered. The bracketed list is a
    // `siginfo_t` for SIGURG with the code `SI_QUEUE`.
    let mut methods = vec![
        vec!["SYS_kill PID SIGURG"],
        vec!["SYS_tkill PID SIGURG"],
        vec!["SYS_tgkill PID PID SIGURG"],
        vec!["SYS_rt_sigqueueinfo PID SIGURG [SIGURG,0xffffffff]"],
        vec!["SYS_rt_tgsigqueueinfo PID PID SIGURG [SIGURG,0xffffffff]"],
        vec!["SYS_pidfd_open PID 0 >10", "SYS_pidfd_send_signal 10 SIGURG 0 0"],
        vec!["SYS_openat AT_FDCWD /proc/PID O_RDONLY >10", "SYS_pidfd_send_signal 10 SIGURG 0 0"],
        vec!["signal-via-async-io PID"],
    ];
    // `kill(-1)` is safe only in a VM, where every process belongs to the tests.
    methods.extend(is_in_vm().then(|| vec!["SYS_kill -1 SIGURG"]));
    let methods: Vec<Vec<_>> = methods
        .iter()
        .map(|method| method.iter().map(|call| call.replace("PID", &pid)).collect())
        .collect();
    for method in &methods {
        get_call_results(build_unconfined_probe(&scratch), method);
        assert_eq!(outside_probe.expect_success("take-signal SIGURG"), "true", "{method:?}");
    }
    for_each_arm_and_abi(Guarantee::Signals, |arm, abi| {
        let mut session = ProbeSession::start(cap_landlock_abi(
            build_jailed_probe(arm, &scratch, "--write ."),
            abi,
        ));
        for call in methods.iter().flatten().chain([&"SYS_kill 0 SIGURG".into()]) {
            session.call(call);
            assert_eq!(outside_probe.expect_success("take-signal SIGURG"), "false", "{call}");
        }
    });
}

#[test]
fn o_async_cannot_be_set_on_a_terminal() {
    let pty = nix::pty::openpty(None, None).unwrap();
    let terminal_calls = ["SYS_fcntl 2 F_SETFL O_ASYNC", "SYS_ioctl 2 FIOASYNC [1]"];
    let socket_calls = [
        "SYS_socket AF_UNIX SOCK_STREAM 0 >10",
        "SYS_fcntl 10 F_SETFL O_ASYNC",
        "SYS_ioctl 10 FIOASYNC [0]",
        "SYS_ioctl 10 FIOASYNC [1]",
    ];
    let start_session = |mut probe: Command| {
        probe.stderr(pty.slave.try_clone().unwrap());
        ProbeSession::start(probe)
    };
    for_each_arm(&[Guarantee::Signals, Guarantee::Denies], |arm| {
        let scratch = create_tree(&[]);
        let mut session =
            start_session(cap_landlock_abi(build_jailed_probe(arm, &scratch, "--write ."), 4));
        terminal_calls.iter().for_each(|call| session.expect_refusal(call));
        socket_calls.iter().for_each(|call| _ = session.expect_success(call));
        assert_eq!(
            session.expect_success("SYS_fcntl 10 3"),
            (libc::O_ASYNC | libc::O_RDWR).to_string()
        );
    });
    let scratch = create_tree(&[]);
    let mut control = start_session(build_unconfined_probe(&scratch));
    terminal_calls.iter().for_each(|call| _ = control.expect_success(call));
}

#[test]
fn under_another_seccomp_listener_a_jail_runs_without_the_broker_or_is_refused() {
    for_each_arm(&[Guarantee::Denies], |arm| {
        let scratch = create_tree(&[".env"]);
        let run = |flags| {
            let (inner, mut outer) = (
                arm.build_command(&scratch, &split_words(flags)),
                cap_landlock_abi(build_unconfined_probe(&scratch), 6),
            );
            outer.arg("with-listener").arg(inner.get_program()).args(inner.get_args());
            CommandOutput::capture(outer.args(["echo", "ran"]))
        };
        if arm.has_mounts() {
            assert_eq!(run("--write .").expect_success(), "ran\n");
        }
        assert!(
            run(TYPICAL_DENY_FLAGS).expect_refusal().contains("already has a seccomp listener")
        );
    });
}

#[test]
#[serial(sigurg)]
fn signals_within_the_jail_are_delivered() {
    for_each_arm_and_abi(Guarantee::Signals, |arm, abi| {
        let scratch = create_tree(&[]);
        let mut session = ProbeSession::start(cap_landlock_abi(
            build_jailed_probe(arm, &scratch, "--write ."),
            abi,
        ));
        assert_eq!(session.expect_success("signal-child"), "signal: 9 (SIGKILL)");
        session.expect_success("block-signal SIGURG");
        let pid = session.expect_success("pid");
        for call in [
            "SYS_kill PID SIGURG",
            "SYS_tgkill PID PID SIGURG",
            "SYS_kill 0 SIGURG",
            "signal-via-async-io PID",
        ] {
            session.expect_success(&call.replace("PID", &pid));
            assert_eq!(session.expect_success("take-signal SIGURG"), "true", "{call}");
        }
    });
}
