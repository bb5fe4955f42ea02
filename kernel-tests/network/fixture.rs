//! An isolated network that simulates the host's, and jails within it.

use std::io::{BufRead, BufReader, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use pinfold::Guarantee;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde_json::Value;

use super::mocks::MockResolver;
use crate::support::{
    AvailableArm, CommandOutput, Scratch, build_unconfined_command, for_each_arm, get_probe_path,
    is_root, is_subprocess, read_journal, report_skip, rerun_with_command,
};

/// Makes a blocked read fail the test.
pub const READ_TIMEOUT: Duration = Duration::from_secs(120);

/// The mock servers' addresses count as public, and exist only in the test's namespace. Routes make
/// them local without assigning them to an interface; `11.0.1.1` is an address of the host itself.
const SETUP_SCRIPT: &str = "test -z \"$(ip -o link show up)\"
    ip link set lo up
    ip address add 11.0.1.1/32 dev lo
    ip route add local 11.0.0.0/24 dev lo
    ip -6 address add 2a00:1::1/128 dev lo";

pub struct TestNetwork {
    /// `api.test` is `11.0.0.1`, and `other.test` is `11.0.0.2`.
    pub resolver: MockResolver,
    pub scratch: Scratch,
}

/// Runs `test` in a new process, with network and mount namespaces of its own.
#[track_caller]
pub fn run_in_test_network(test: impl FnOnce(&TestNetwork)) {
    if is_subprocess() {
        return test(&TestNetwork::new());
    }
    let build_unshare = || {
        let mut command = Command::new("unshare");
        command.args(["--net", "--mount"]);
        command.args(["--map-current-user", "--keep-caps"].iter().filter(|_| !is_root()));
        for name in ["https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY"] {
            command.env_remove(name);
        }
        command
    };
    if !build_unshare().arg("true").output().unwrap().status.success() {
        return report_skip("this host cannot create a network namespace");
    }
    let mut command = build_unshare();
    command.arg(std::env::current_exe().unwrap());
    rerun_with_command(command, |command| command).assert_passes();
}

impl TestNetwork {
    fn new() -> TestNetwork {
        let network = TestNetwork { resolver: MockResolver::default(), scratch: Scratch::new() };
        CommandOutput::capture(
            build_unconfined_command(&network.scratch, "sh").args(["-ec", SETUP_SCRIPT]),
        )
        .expect_success();
        // The test keeps its capabilities in the namespace. pinfold runs with none.
        rustix::thread::clear_ambient_capability_set().unwrap();
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        let raised_limit = rustix::process::Rlimit { current: limit.maximum, ..limit };
        rustix::process::setrlimit(rustix::process::Resource::Nofile, raised_limit).unwrap();

        // No lookup may reach a daemon of the real host.
        network.replace_file("/etc/nsswitch.conf", "hosts: files dns\n");
        network.replace_file(
            "/etc/hosts",
            "127.0.0.1 localhost\n::1 localhost\n11.0.0.3 static.test\n",
        );
        network.replace_file("/etc/resolv.conf", "nameserver 11.0.0.53\nsearch corp.test\n");
        if Path::new("/run/nscd").exists() {
            rustix::mount::mount_bind(network.scratch.create_dir("nscd").path("nscd"), "/run/nscd")
                .unwrap();
        }
        network.resolver.serve_on("11.0.0.53:53");
        network.resolver.serve_on("127.0.0.1:53");
        network.resolver.set_addresses("api.test", &["11.0.0.1"]);
        network.resolver.set_addresses("other.test", &["11.0.0.2"]);
        network
    }

    /// Mounts a file with `contents` over `path`, if that exists.
    pub fn replace_file(&self, path: &str, contents: &str) {
        let name = format!("replaced{path}");
        if Path::new(path).exists() {
            rustix::mount::mount_bind(self.scratch.write_file(&name, contents).path(&name), path)
                .unwrap();
        }
    }

    /// Runs `test` on each arm.
    pub fn run_on_each_arm(&self, mut test: impl FnMut(&TestJail)) {
        for_each_arm(&[Guarantee::Egress], |arm| {
            test(&TestJail { scratch: &self.scratch, arm, flags: &[] })
        });
    }

    /// Runs `test` on each arm, and again with a rule that makes the broker redirect connections on
    /// the arms that would otherwise use listeners.
    pub fn run_on_each_mechanism(&self, mut test: impl FnMut(&TestJail)) {
        self.run_on_each_arm(|jail| {
            test(jail);
            if jail.arm.has_mounts() && jail.has_broker() {
                println!("with the broker");
                test(&TestJail { flags: &["--allow-host", "unused.test:8443"], ..*jail });
            }
        });
    }

    /// Runs the probe's `operations` with no jail, and returns one line for each.
    pub fn probe_unconfined(&self, operations: &[&str]) -> Vec<String> {
        collect_lines(
            build_unconfined_command(&self.scratch, get_probe_path())
                .arg("network")
                .args(operations),
        )
    }
}

#[track_caller]
pub fn collect_lines(command: &mut Command) -> Vec<String> {
    CommandOutput::capture(command).expect_success().lines().map(Into::into).collect()
}

#[derive(Clone, Copy)]
pub struct TestJail<'a> {
    pub scratch: &'a Scratch,
    pub arm: &'a AvailableArm,
    flags: &'a [&'a str],
}

impl TestJail<'_> {
    pub fn has_broker(&self) -> bool {
        !self.arm.missing.contains(&Guarantee::Denies)
    }

    /// `pinfold run` with the space-separated `flags` and a new journal, up to and including `--`.
    pub fn build_command(&self, flags: &str) -> Command {
        let (journal, probe) = (self.scratch.path("journal"), get_probe_path());
        let _ = std::fs::remove_file(&journal);
        let fixture_flags = [
            "--journal",
            journal.to_str().unwrap(),
            "--read",
            probe.to_str().unwrap(),
            "--write",
            ".",
        ];
        let flags: Vec<_> = fixture_flags
            .into_iter()
            .chain(flags.split_whitespace())
            .chain(self.flags.iter().copied())
            .collect();
        self.arm.build_command(self.scratch, &flags)
    }

    pub fn build_probe(&self, flags: &str, operations: &[&str]) -> Command {
        let mut command = self.build_command(flags);
        command.arg(get_probe_path()).arg("network").args(operations);
        command
    }

    /// Runs the probe's `operations`, and returns one line for each.
    #[track_caller]
    pub fn probe(&self, flags: &str, operations: &[&str]) -> Vec<String> {
        collect_lines(&mut self.build_probe(flags, operations))
    }

    /// Starts the probe, which runs `operations` and then waits.
    pub fn start_probe(&self, flags: &str, operations: &[&str]) -> RunningProbe {
        let (socket, probe_end) = UnixStream::pair().unwrap();
        socket.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
        let mut command = self.build_probe(flags, operations);
        let mut child = command
            .arg("wait")
            .stdin(OwnedFd::from(probe_end))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        RunningProbe { stdout: BufReader::new(child.stdout.take().unwrap()), child, socket }
    }

    /// The journal's `net.*` events of one kind, each as its values joined by spaces.
    pub fn read_events(&self, kind: &str) -> Vec<String> {
        let fields = [
            "host",
            "port",
            "address",
            "proxy",
            "jail_port",
            "bytes_sent",
            "bytes_received",
            "rule",
        ];
        let format_value = |value: &Value| value.as_str().map_or(value.to_string(), Into::into);
        let events = read_journal(self.scratch.path("journal"));
        assert_eq!(events.last().unwrap()["event"], "exit");
        let matching = events.iter().filter(|event| event["event"] == kind);
        matching
            .map(|event| {
                Vec::from_iter(fields.iter().filter_map(|field| event.get(field)).map(format_value))
                    .join(" ")
            })
            .collect()
    }
}

pub struct RunningProbe {
    child: Child,
    stdout: BufReader<ChildStdout>,
    socket: UnixStream,
}

impl RunningProbe {
    pub fn read_line(&mut self) -> String {
        (&mut self.stdout).lines().next().unwrap().unwrap()
    }

    /// Receives a connection that the probe's `pass` operation opened in the jail.
    pub fn receive_stream(&self) -> TcpStream {
        let mut control_buffer = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut control_buffer);
        recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
        .unwrap();
        let Some(RecvAncillaryMessage::ScmRights(mut fds)) = control.drain().next() else {
            panic!("the probe passed no socket");
        };
        let stream = TcpStream::from(fds.next().unwrap());
        stream.set_read_timeout(Some(READ_TIMEOUT)).unwrap();
        stream
    }

    pub fn finish(mut self) {
        drop(self.socket);
        assert!(self.child.wait().unwrap().success());
    }
}

/// Asserts that each of the probe's `results` is the failure of a refused connection.
#[track_caller]
pub fn assert_refused(results: &[String]) {
    let errors =
        ["unresolved", "ENETUNREACH", "ECONNREFUSED", "ECONNRESET", "EPIPE", "EADDRNOTAVAIL"];
    assert!(
        !results.is_empty() && results.iter().all(|result| errors.contains(&&**result)),
        "{results:?}"
    );
}
