//! Every guarantee that `doctor` reports is enforced, and every missing one causes a refusal.

use std::io::{Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};

use pinfold::Guarantee;
use serde::Deserialize;
use serde_json::Value;

use crate::support::{
    AvailableArm, CommandOutput, JOURNAL_FLAG, Scratch, assert_contains_all, assert_enforced,
    assert_refusal_journaled, assert_single_diagnostic, build_jailed_probe_with_args,
    build_pinfold_command, build_unconfined_command, build_unconfined_probe, get_available_arms,
    get_landlock_abi, get_successful_attempts, is_in_vm, path_to_str, run_attempts, run_doctor,
    run_on_arm, take_journal,
};

const ABI_CAP_VARIABLE: &str = "PINFOLD_TEST_ABI_CAP";

#[test]
fn doctor_reports_the_abi_and_the_arms_of_the_host() {
    let report = run_doctor(&mut build_pinfold_command(&Scratch::new()));
    // SAFETY: with a null pointer and this flag, the call only returns the ABI.
    #[allow(unsafe_code)]
    let abi =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, 1_usize) };
    assert_eq!(report["landlock_abi"], if abi >= 2 { abi } else { 0 });
    if is_in_vm() {
        assert_eq!(std::env::var("PINFOLD_TEST_ABI").unwrap(), report["landlock_abi"].to_string());
        let namespaces = std::env::var("PINFOLD_TEST_USERNS").unwrap() == "1";
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let expected = [
            ("bwrap", namespaces),
            ("native", namespaces && !release.starts_with("5.10.")),
            ("landlock", abi >= 2),
        ];
        let arms = report["arms"].as_array().unwrap().iter();
        let arms = arms.map(|arm_report| {
            (arm_report["arm"].as_str().unwrap(), arm_report["unusable"].is_null())
        });
        assert_eq!(arms.collect::<Vec<_>>(), expected, "{report:#}");
    }
}

#[test]
fn from_abi_2_every_available_arm_provides_every_guarantee() {
    for arm in get_available_arms() {
        assert_eq!(arm.missing.is_empty(), get_landlock_abi() >= 2, "{arm:?}");
    }
}

#[test]
fn the_doctor_report_is_accurate() {
    verify_doctor_report(None);
}

#[test]
fn the_doctor_report_is_accurate_under_abi_1() {
    verify_doctor_report(Some(1));
}

#[test]
fn the_doctor_report_is_accurate_under_abi_3() {
    verify_doctor_report(Some(3));
}

#[test]
fn the_doctor_report_is_accurate_under_abi_4() {
    verify_doctor_report(Some(4));
}

#[test]
fn the_doctor_report_is_accurate_under_abi_5() {
    verify_doctor_report(Some(5));
}

fn verify_doctor_report(cap: Option<u64>) {
    let scratch = Scratch::new();
    let report = run_doctor(
        build_pinfold_command(&scratch).envs(cap.map(|cap| (ABI_CAP_VARIABLE, cap.to_string()))),
    );
    let abi = get_landlock_abi().min(cap.unwrap_or(u64::MAX));
    assert_eq!(report["landlock_abi"], if abi >= 2 { abi } else { 0 });
    if cap.is_some() && abi == get_landlock_abi() {
        return; // The cap has no effect, so the uncapped test covers this case.
    }
    for arm_report in report["arms"].as_array().unwrap() {
        println!("on the {} arm", arm_report["arm"]);
        let rows = arm_report["guarantees"].as_array().unwrap();
        let filter_guarantees = |provided: bool| -> Vec<Guarantee> {
            let rows = rows.iter().filter(|row| row["given"] == provided);
            rows.map(|row| Guarantee::deserialize(&row["guarantee"]).unwrap()).collect()
        };
        let arm = AvailableArm {
            kind: Deserialize::deserialize(&arm_report["arm"]).unwrap(),
            missing: filter_guarantees(false),
        };
        let checker = GuaranteeChecker { arm, cap, scratch: Scratch::new() };
        if !arm_report["unusable"].is_null() {
            checker.assert_refused(&checker.arm.missing, &arm_report["unusable"]);
            continue;
        }
        assert_eq!(rows.len(), Guarantee::ALL.len());
        assert_eq!(filter_guarantees(true).contains(&Guarantee::Landlock), abi >= 2);
        // Only a policy with network rules needs `egress`.
        for row in rows.iter().filter(|row| row["given"] == false && row["guarantee"] != "egress") {
            let mut others = checker.arm.missing.clone();
            others.retain(|other| row["guarantee"] != other.name());
            let message = checker.assert_refused(&others, &row["missing"]);
            assert_contains_all(&message, &[row["guarantee"].as_str().unwrap()]);
        }
        checker.assert_journal_matches(abi, &filter_guarantees(true));
        filter_guarantees(true).into_iter().for_each(|provided| checker.verify_guarantee(provided));
    }
}

struct GuaranteeChecker {
    arm: AvailableArm,
    cap: Option<u64>,
    scratch: Scratch,
}

/// A policy that requires every guarantee.
const ALL_GUARANTEES_FLAGS: [&str; 3] = [JOURNAL_FLAG, "--write=.", "--deny=private"];

impl GuaranteeChecker {
    fn apply_abi_cap(&self, mut command: Command) -> Command {
        command.envs(self.cap.map(|cap| (ABI_CAP_VARIABLE, cap.to_string())));
        command
    }

    fn build_probe(&self, flags: &[&str]) -> Command {
        self.apply_abi_cap(build_jailed_probe_with_args(&self.arm, &self.scratch, flags))
    }

    fn assert_refused(&self, waived: &[Guarantee], host_error: &Value) -> String {
        let arm = AvailableArm { kind: self.arm.kind, missing: waived.into() };
        let mut run = self.apply_abi_cap(arm.build_command(&self.scratch, &ALL_GUARANTEES_FLAGS));
        let message = CommandOutput::capture(run.args(["echo", "ran"])).expect_refusal();
        // `cure` joins the hints that the message prints on separate lines.
        let hints = host_error["cure"].as_str().unwrap().split("; ");
        let parts: Vec<_> = hints.chain(host_error["cause"].as_str()).collect();
        assert_single_diagnostic(&message, &parts);
        assert_refusal_journaled(&take_journal(&self.scratch));
        message
    }

    fn assert_journal_matches(&self, abi: u64, provided: &[Guarantee]) {
        assert_eq!(run_attempts(self.build_probe(&ALL_GUARANTEES_FLAGS), &["create new"]), ["ok"]);
        let begin = &take_journal(&self.scratch)[0];
        let parse_guarantees = |field| Vec::<Guarantee>::deserialize(&begin[field]).unwrap();
        for (field, expected) in [("guarantees", provided), ("waived", &self.arm.missing)] {
            let expected =
                expected.iter().copied().filter(|&guarantee| guarantee != Guarantee::Egress);
            assert_eq!(parse_guarantees(field), Vec::from_iter(expected));
        }
        assert_eq!(begin["landlock_abi"], if abi >= 2 { abi } else { 0 });
    }

    fn verify_guarantee(&self, guarantee: Guarantee) {
        println!("verifying {guarantee}");
        match guarantee.name() {
            "landlock" => self.verify_landlock(),
            "metadata" => self.verify_metadata(),
            "denies" => self.verify_denies(),
            "sockets" => self.verify_sockets(),
            "signals" => self.verify_signals(),
            "network" => self.verify_network(),
            "egress" => self.verify_egress(),
            other => panic!("no check exists for the guarantee {other}"),
        }
    }

    /// Paths that are resolved from stdin bypass the jail's mounts, so only Landlock can refuse
    /// them.
    fn verify_landlock(&self) {
        self.scratch.write_file("ws/a/f", "").create_dir("ws/b");
        let attempts = ["rename a/f b/f", "read /dev/stdin/../outside/secret"];
        let run_with_workspace_stdin = |mut probe: Command| {
            probe.stdin(std::fs::File::open(&self.scratch.workspace).unwrap());
            get_successful_attempts(probe, &attempts)
        };
        assert_eq!(run_with_workspace_stdin(self.build_probe(&["--write=."])), attempts[..1]);
        assert_eq!(run_with_workspace_stdin(build_unconfined_probe(&self.scratch)), attempts);
    }

    fn verify_metadata(&self) {
        let changes = "truncate read-truncating chmod fchmod fchmodat2 chown fchown utimens \
                       futimens setxattr fsetxattr setflags";
        let prepare_attempts = |file| -> Vec<_> {
            self.scratch.write_file(self.scratch.workspace.join(file), "whole");
            changes.split(' ').map(|change| format!("{change} {file}")).collect()
        };
        // Which of these work depends on the kernel and the filesystem.
        let supported = get_successful_attempts(
            build_unconfined_probe(&self.scratch),
            &prepare_attempts("out/f"),
        );
        assert!(supported.len() >= 8, "{supported:?}");
        let attempts = [
            prepare_attempts("out/f"),
            prepare_attempts("src/f"),
            prepare_attempts("../outside/f"),
            prepare_attempts("out/link"),
        ]
        .concat();
        std::fs::remove_file(self.scratch.path("ws/out/link")).unwrap();
        self.scratch.create_symlink("ws/out/link", "../src/f");

        let succeeded =
            get_successful_attempts(self.build_probe(&["--read=src", "--write=out"]), &attempts);
        assert!(succeeded.iter().all(|change| change.ends_with(" out/f")), "{succeeded:?}");
        // Programs do not depend on these two, so an arm may refuse them even in a write grant.
        let is_needed = |change: &&String| {
            !["setflags", "read-truncating"].iter().any(|prefix| change.starts_with(prefix))
        };
        assert!(
            supported.iter().filter(is_needed).all(|change| succeeded.contains(change)),
            "{succeeded:?}"
        );
        assert_eq!([self.scratch.read("ws/src/f"), self.scratch.read("outside/f")], ["whole"; 2]);
    }

    fn verify_denies(&self) {
        let jail = self.build_probe(&["--write=.", "--deny=private"]);
        assert_enforced(&self.scratch, jail, &["create other"], &["create private"]);
    }

    fn verify_sockets(&self) {
        let name = path_to_str(&self.scratch.root);
        let _listeners = (
            UnixListener::bind(self.scratch.path("ws/stream")).unwrap(),
            UnixListener::bind(self.scratch.path("outside/stream")).unwrap(),
            UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap(),
            UnixDatagram::bind(self.scratch.path("ws/datagram")).unwrap(),
        );
        let refused = [
            "connect stream",
            "connect ../outside/stream",
            &format!("connect-abstract {name}"),
            "send datagram",
            "send-from-pair datagram",
        ];
        for net in ["--net=off", "--net=on"] {
            assert_enforced(
                &self.scratch,
                self.build_probe(&["--write=.", net]),
                &["stat stream"],
                &refused,
            );
        }
    }

    fn verify_signals(&self) {
        let methods = ["kill", "killpg", "tkill", "tgkill", "sigqueue", "pidfd", "owner"];
        let mut outside_process = self.spawn_outside_process();
        run_attempts(
            self.build_probe(&["--read=."]),
            &methods.map(|method| format!("signal {method} {}", outside_process.id())),
        );
        drop(outside_process.stdin.take());
        assert_eq!(outside_process.wait().unwrap().code(), Some(0));

        // The control does not depend on the arm or the ABI cap, so it runs once.
        static CONTROL: std::sync::Once = std::sync::Once::new();
        CONTROL.call_once(|| {
            for method in methods {
                let mut outside_process = self.spawn_outside_process();
                run_attempts(
                    build_unconfined_probe(&self.scratch),
                    &[format!("signal {method} {}", outside_process.id())],
                );
                assert_eq!(outside_process.wait().unwrap().signal(), Some(libc::SIGIO), "{method}");
            }
        });
        let mut signal_own_child =
            self.apply_abi_cap(self.arm.build_command(&self.scratch, &["--read=."]));
        signal_own_child.args(["sh", "-c", "sleep 600 & kill $!; wait $!; echo $?"]);
        assert_eq!(CommandOutput::capture(&mut signal_own_child).expect_success(), "143\n");
    }

    /// Spawns a process outside the jail, in a new process group. It exits with 0 at EOF on stdin.
    fn spawn_outside_process(&self) -> Child {
        let mut cat = build_unconfined_command(&self.scratch, "cat");
        let mut cat =
            cat.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        cat.stdin.as_mut().unwrap().write_all(b"x").unwrap();
        cat.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        cat
    }

    fn verify_egress(&self) {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let addresses = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
        let jail = self.build_probe(&["--read=.", &format!("--allow-host={}", addresses[0])]);
        let [allowed, refused] = addresses.map(|address| format!("tcp {address}"));
        assert_enforced(&self.scratch, jail, &[&allowed], &[&refused]);
    }

    fn verify_network(&self) {
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
        let (stream, datagram) = (tcp.local_addr().unwrap(), udp.local_addr().unwrap());
        let attempts =
            [format!("tcp {stream}"), format!("udp {datagram}"), format!("mptcp {stream}")];
        run_attempts(self.build_probe(&["--read=."]), &attempts);
        tcp.set_nonblocking(true).unwrap();
        udp.set_nonblocking(true).unwrap();
        assert!(tcp.accept().is_err() && udp.recv(&mut [0]).is_err());
        assert_eq!(
            run_attempts(self.build_probe(&["--read=.", "--net=on"]), &attempts[..2]),
            ["ok"; 2]
        );
    }
}

#[test]
fn the_landlock_arm_cannot_waive_landlock() {
    let scratch = Scratch::new();
    run_on_arm(pinfold::Arm::Landlock, |arm| {
        scratch.write_file("ws/private", "").write_file("ws/public", "");
        let waivers = ["--allow-missing=landlock", "--allow-missing=denies"];
        let flags = [&[JOURNAL_FLAG, "--write=.", "--deny=private"][..], &waivers].concat();
        let refused = ["read private", "read ../outside/secret"];
        assert_enforced(
            &scratch,
            build_jailed_probe_with_args(arm, &scratch, &flags),
            &["read public"],
            &refused,
        );
        assert_eq!(take_journal(&scratch)[0]["waived"], serde_json::json!([]));
    });
}
