//! The memory limit of a whole jail. In a VM, each test also runs with a cgroup.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use pinfold::{KillCause, Limit};
use serde_json::json;

use crate::support::{
    AvailableArm, CommandOutput, JOURNAL_FLAG, Scratch, TEST_TIMEOUT, TestCgroup,
    build_jailed_probe, build_pinfold_command, build_unconfined_command, check_tool_installed,
    decode_lossy, expect_stdout, for_each_arm, for_each_sandbox, get_probe_path, is_in_vm,
    run_doctor, take_journal, wrap_command,
};

const KINDS: [&str; 13] = [
    "heap",
    "non-dumpable",
    "processes",
    "forked",
    "vforked",
    "exited-leader",
    "shared",
    "memfd",
    "mapped-memfd",
    "closed-memfd",
    "file",
    "mapped-file",
    "unlinked-file",
];

struct MemoryFixture<'a> {
    arm: &'a AvailableArm,
    scratch: Scratch,
    cgroup: Option<TestCgroup>,
}

impl MemoryFixture<'_> {
    /// The `landlock` arm's per-run directory is memory only if it is on a tmpfs.
    fn prepare_command(&self, command: Command) -> Command {
        let mut command = match &self.cgroup {
            Some(cgroup) => cgroup.wrap_command(&self.scratch, "main", &command),
            None => command,
        };
        command.env("TMPDIR", "/dev/shm");
        command
    }

    fn build_probe(&self, flags: &str, arguments: [&str; 3]) -> Command {
        let flags = format!("--read . --max-memory 48M {flags}");
        let mut probe = build_jailed_probe(self.arm, &self.scratch, &flags);
        probe.arg("memory").args(arguments);
        self.prepare_command(probe)
    }

    fn list_kinds(&self) -> impl Iterator<Item = &'static str> {
        KINDS.into_iter().chain(self.arm.has_mounts().then_some("system-v"))
    }
}

fn for_each_mechanism(mut test: impl FnMut(&MemoryFixture)) {
    for_each_arm(&[], |arm| {
        for cgroup in std::iter::once(None).chain(TestCgroup::create_delegated().map(Some)) {
            println!("with a cgroup: {}", cgroup.is_some());
            test(&MemoryFixture { arm, scratch: Scratch::new(), cgroup });
        }
    });
}

#[track_caller]
fn assert_killed(command: &mut Command, limit: &str) {
    let output = command.output().unwrap();
    let expected = format!("killed: the jail exceeded its memory limit (--max-memory {limit})\n");
    assert!(decode_lossy(&output.stderr).ends_with(&expected), "{command:?}: {output:?}");
    assert!(output.status.signal() == Some(libc::SIGKILL) || output.status.code() == Some(137));
}

#[test]
fn each_kind_of_memory_is_counted() {
    for_each_mechanism(|fixture| {
        for kind in fixture.list_kinds().chain(["unreadable-directory"]) {
            assert_killed(&mut fixture.build_probe("", [kind, "80", "60000"]), "48M");
        }
    });
}

/// 32 MiB would exceed the limit if it were counted twice.
#[test]
fn no_kind_of_memory_is_counted_twice() {
    for_each_mechanism(|fixture| {
        for kind in fixture.list_kinds() {
            let output = CommandOutput::capture(&mut fixture.build_probe("", [kind, "32", "250"]));
            assert_eq!(output.code, Some(0), "{kind}: {output:?}");
        }
    });
}

#[test]
fn a_kill_at_the_limit_is_journaled_with_the_mechanism_that_doctor_reports() {
    for_each_mechanism(|fixture| {
        let doctor = build_pinfold_command(&fixture.scratch);
        let diagnosis = run_doctor(&mut fixture.prepare_command(doctor))["memory_limit"].take();
        if is_in_vm() {
            let expected = if fixture.cgroup.is_some() { "cgroup" } else { "measurement" };
            assert_eq!(diagnosis["mechanism"], expected, "{diagnosis}");
        }
        for kind in ["heap", "file"] {
            assert_killed(&mut fixture.build_probe(JOURNAL_FLAG, [kind, "80", "60000"]), "48M");
            let events = take_journal(&fixture.scratch);
            let expected = json!({"value": 48 << 20, "mechanism": diagnosis["mechanism"]});
            assert_eq!(events[0]["limits"], json!({"memory": expected}));
            let [.., killed, exit] = &events[..] else { panic!("{events:?}") };
            assert_eq!([&killed["event"], &killed["cause"]], ["run.killed", "memory"]);
            assert_eq!(exit["signal"], libc::SIGKILL);
        }
    });
}

#[test]
fn the_library_reports_the_limit_and_ignores_an_inherited_memfd() {
    let memfd = rustix::fs::memfd_create("input", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::fallocate(&memfd, rustix::fs::FallocateFlags::empty(), 0, 64 << 20).unwrap();
    for_each_arm(&[], |arm| {
        let scratch = Scratch::new();
        let sandbox = arm.create_sandbox(scratch.policy().read(".").read(get_probe_path()));
        let run_probe = |mebibytes, milliseconds| {
            let mut command = sandbox.command(get_probe_path());
            command.args(["memory", "heap", mebibytes, milliseconds]).timeout(TEST_TIMEOUT);
            command.fd(3, memfd.try_clone().unwrap()).limit(Limit::Memory(48 << 20)).status()
        };
        assert!(run_probe("1", "250").unwrap().success());
        assert_eq!(run_probe("80", "120000").unwrap().kill_cause(), Some(KillCause::Memory));
    });
}

#[test]
fn files_in_dev_shm_and_empty_files_are_counted() {
    let scripts =
        ["head -c 40M /dev/zero >/dev/shm/file", "cd ${TMPDIR:-/tmp}; seq 20000 | xargs mkdir"];
    for_each_mechanism(|fixture| {
        // With a deny, the broker creates the inodes, and it is outside the cgroup.
        let can_deny = !fixture.arm.missing.contains(&pinfold::Guarantee::Denies);
        let flags = ["--write=.", "--max-memory=8M", "--deny=.env"];
        for script in &scripts[usize::from(!fixture.arm.has_mounts())..] {
            let flags = &flags[..2 + usize::from(can_deny)];
            let mut run = fixture.arm.build_command(&fixture.scratch, flags);
            run.args(["sh", "-c", &format!("{script}; sleep 60")]);
            assert_killed(&mut fixture.prepare_command(run), "8M");
        }
    });
}

#[test]
fn a_shared_address_space_is_counted_once_where_kcmp_is_blocked() {
    crate::support::run_on_arm(pinfold::Arm::Landlock, |_| {
        let scratch = Scratch::new();
        let mut run = build_pinfold_command(&scratch);
        run.args(["run", "--read=.", "--max-memory=48M", "--read"]).arg(get_probe_path());
        run.arg("--").arg(get_probe_path()).arg("memory");
        let probe_path = get_probe_path();
        let wrap = || wrap_command(&scratch, &[probe_path.to_str().unwrap(), "container"], &run);
        CommandOutput::capture(wrap().args(["vforked", "32", "250"])).expect_success();
        assert_killed(wrap().args(["processes", "80", "60000"]), "48M");
    });
}

#[test]
fn the_memory_limit_does_not_use_up_the_process_limit() {
    for_each_sandbox(|fixture| {
        if !fixture.arm.missing.contains(&pinfold::Guarantee::Denies) {
            let mut command = fixture.shell_command("for n in 2 3 4; do sleep 9 & printf $n; done");
            command.limit(Limit::Memory(1 << 30));
            assert_eq!(expect_stdout(command.limit(Limit::Processes(4)).output()), "234");
            let output = command.limit(Limit::Processes(3)).output().unwrap();
            assert_eq!(decode_lossy(&output.stdout), "23");
        }
    });
}

/// Each runtime reserves more address space than the limit, and uses much less memory.
#[test]
fn go_node_and_java_run_under_512m_and_a_gigabyte_does_not() {
    let packages = [("go", "golang-go"), ("node", "npm"), ("javac", "default-jdk-headless")];
    if !packages
        .iter()
        .all(|(name, package)| check_tool_installed(&format!("/usr/bin/{name}"), package))
    {
        return;
    }
    let scratch = Scratch::new();
    let java_source =
        "class Hello { public static void main(String[] a) { System.out.println(\"hello\"); } }";
    scratch.write_file("ws/Hello.java", java_source);
    let mut compiler = build_unconfined_command(&scratch, "javac");
    CommandOutput::capture(compiler.arg("Hello.java")).expect_success();
    for_each_arm(&[], |arm| {
        let flags = ["--read=.", "--max-memory=512M"];
        // gofmt is a Go program that needs no compilation.
        let script = "echo hello | gofmt; node -e 'console.log(`hello`)'; java Hello";
        assert_eq!(arm.run_shell(&scratch, &flags, script).expect_success(), "hello\n".repeat(3));
        let mut node = arm.build_command(&scratch, &flags);
        node.args(["node", "-e", "b = Buffer.alloc(1e9, 1); setTimeout(() => b, 60000)"]);
        assert_killed(&mut node, "512M");
    });
}
