//! Many concurrent jails, started from an engine with much memory and many threads.

use std::hint::black_box;
use std::io::{Write, pipe};
use std::os::fd::OwnedFd;
use std::sync::RwLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use pinfold::Stdio;
use rustix::process::Pid;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::{
    SandboxFixture, TEST_TIMEOUT, expect_stdout, for_each_sandbox, is_in_vm, list_descendant_chain,
    list_open_fds, list_own_children, read_line, read_status_field, run_isolated, scale_for_vm,
};

const CONCURRENCY: usize = 32;

/// Runs `work` while this process has `byte_count` more resident bytes, and enough idle threads to
/// total 64 with those of [`dispatch_jails`].
fn run_as_large_engine(byte_count: usize, work: impl FnOnce()) {
    let allocation = black_box(vec![1_u8; byte_count]);
    let idle_lock = RwLock::new(());
    thread::scope(|scope| {
        let _write_guard = idle_lock.write().unwrap();
        for _ in CONCURRENCY..64 {
            scope.spawn(|| drop(idle_lock.read()));
        }
        work();
    });
    drop(allocation);
}

/// Runs `jail_count` jails concurrently, and returns the elapsed time. Passes each one its own
/// pipe, and asserts that it inherits no other descriptor.
fn dispatch_jails(fixture: &SandboxFixture, jail_count: usize) -> Duration {
    let (start, next) = (Instant::now(), AtomicUsize::new(0));
    let work = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for index in indices.take_while(|&index| index < jail_count) {
            let (reader, mut writer) = pipe().unwrap();
            writeln!(writer, "{index}").unwrap();
            let mut command = fixture.shell_command("read n <&3; cd /proc/self/fd; echo $n *");
            command.fd(3, OwnedFd::from(reader)).timeout(TEST_TIMEOUT);
            // 4 is the directory that the shell is reading.
            assert_eq!(expect_stdout(command.output()), format!("{index} 0 1 2 3 4\n"));
        }
    };
    thread::scope(|scope| (0..CONCURRENCY).for_each(|_| drop(scope.spawn(work))));
    start.elapsed()
}

#[test]
fn a_large_engine_leaks_no_descriptor_or_child() {
    run_isolated(|| {
        // The usual soft limit, which concurrent dispatches on the bwrap arm exceed together.
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(1024), ..limit }).unwrap();
        let initial_fds = list_open_fds();
        run_as_large_engine(scale_for_vm(256 << 20), || {
            for_each_sandbox(|fixture| {
                dispatch_jails(&fixture, if is_in_vm() { CONCURRENCY } else { 3 * CONCURRENCY });
                assert_eq!(list_own_children(), []);
            });
        });
        assert_eq!(list_open_fds(), initial_fds);
    });
}

#[test]
#[ignore = "a measurement that takes minutes"]
fn ten_thousand_jails_from_a_small_engine_and_from_a_large_one() {
    run_isolated(|| {
        let initial_fds = list_open_fds();
        for_each_sandbox(|fixture| {
            let (mut small, mut large) = (Duration::ZERO, Duration::ZERO);
            // Alternating distributes unrelated load over both measurements.
            for _ in 0..10 {
                small += dispatch_jails(&fixture, 1000);
                run_as_large_engine(2 << 30, || large += dispatch_jails(&fixture, 1000));
            }
            println!("small: {small:.1?}, large: {large:.1?}");
        });
        assert_eq!((list_open_fds(), list_own_children()), (initial_fds, vec![]));
    });
}

#[test]
fn a_running_jail_inherits_no_pipe_of_the_engine_or_of_another_jail() {
    for_each_sandbox(|fixture| {
        let (mut reader, writer) = pipe().unwrap();
        let spawn = || fixture.command("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let (mut first, mut second) = (spawn().unwrap(), spawn().unwrap());
        drop((writer, first.stdin.take()));
        assert_eq!(read_line(&mut reader) + &read_line(first.stdout.as_mut().unwrap()), "");
        assert!(second.try_wait().unwrap().is_none());
    });
}

/// Returns the anonymous and shared resident memory of the command's ancestors, in kB.
fn measure_overhead_kilobytes() -> u64 {
    let read_kilobytes = |pid: Pid, field| -> u64 {
        read_status_field(pid, field).trim_end_matches(" kB").parse().unwrap()
    };
    let descendants = list_descendant_chain();
    let (command, ancestors) = descendants.split_last().unwrap();
    assert_eq!(read_status_field(*command, "Name"), "sh");
    ancestors
        .iter()
        .map(|&pid| read_kilobytes(pid, "RssAnon") + read_kilobytes(pid, "RssShmem"))
        .sum()
}

#[test]
fn the_helper_processes_use_under_five_megabytes() {
    const WAIT: &str = "echo up; read line";
    run_isolated(|| {
        let _allocation = black_box(vec![1_u8; 32 << 20]);
        for_each_sandbox(|fixture| {
            let mut child = fixture
                .shell_command(WAIT)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            assert_eq!(read_line(child.stdout.as_mut().unwrap()), "up");
            let library_kilobytes = measure_overhead_kilobytes();
            drop(child);

            let mut run =
                fixture.arm.build_command(&fixture.scratch, &["--write=.", "--deny=.env"]);
            run.stdin(std::process::Stdio::piped()).stdout(std::process::Stdio::piped());
            let mut child = run.args(["sh", "-c", WAIT]).spawn().unwrap();
            assert_eq!(read_line(child.stdout.as_mut().unwrap()), "up");
            let cli_kilobytes = measure_overhead_kilobytes();
            child.wait().unwrap();
            println!(
                "{library_kilobytes} kB under an engine, {cli_kilobytes} kB with the command and a broker"
            );
            assert!(library_kilobytes < 5000 && cli_kilobytes < 5000);
        });
    });
}
