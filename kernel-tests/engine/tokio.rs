//! The Tokio versions of `Command` and `Child`.

use std::assert_matches;
use std::pin::pin;
use std::sync::{Mutex, mpsc};
use std::task::Poll;
use std::time::Duration;

use pinfold::journal::{Event, Sink};
use pinfold::tokio::{Child, Command};
use pinfold::{Error, Guarantee, Journal, Stdio};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{sleep, timeout};

use crate::support::{
    SPAWN_DAEMONS_SCRIPT, SandboxFixture, TEST_TIMEOUT, expect_stdout, for_each_sandbox,
    list_children, list_open_fds, list_own_children, read_journal, read_status_field, run_isolated,
    scale_for_vm,
};

/// Creates a single-threaded runtime, so that any blocking call makes the test time out.
fn create_runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn for_each_sandbox_async(test: impl AsyncFn(SandboxFixture)) {
    for_each_sandbox(|fixture| {
        create_runtime().block_on(async { timeout(TEST_TIMEOUT, test(fixture)).await }).unwrap()
    });
}

fn build_shell_command(fixture: &SandboxFixture, script: &str) -> Command {
    fixture.shell_command(script).into()
}

/// Spawns `script`, and waits for it to print `up`.
async fn spawn_script(fixture: &SandboxFixture, script: &str) -> Child {
    let mut command = build_shell_command(fixture, script);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().await.unwrap();
    let mut text = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut text).await.unwrap();
    assert_eq!(text, "up\n");
    child
}

/// The async form of `support::wait_until`. The caller applies the timeout.
async fn wait_until_async(condition: impl Fn() -> bool) {
    while !condition() {
        sleep(Duration::from_millis(1)).await;
    }
}

#[test]
fn output_status_and_errors_are_those_of_the_blocking_builder() {
    let script = "head -c 300000 /dev/zero >&2; head -c 300000 /dev/zero; cat; exit $CODE";
    for_each_sandbox_async(async |fixture| {
        let mut command = Command::new(&fixture.sandbox, "sh");
        let output = command.args(["-c", script]).env("CODE", "3").output().await.unwrap();
        assert_eq!(output.status.code(), Some(3));
        assert_eq!((output.stdout.len(), output.stderr.len()), (300_000, 300_000));
        let expired = build_shell_command(&fixture, "sleep 300")
            .timeout(Duration::from_millis(1))
            .status()
            .await;
        assert!(expired.unwrap().timed_out());
        let missing = Command::new(&fixture.sandbox, "no-such-program").status().await;
        assert_matches!(missing, Err(Error::NotFound { .. }));
    });
}

#[test]
fn status_closes_piped_output_as_tokio_does() {
    for_each_sandbox_async(async |fixture| {
        let script = "head -c 1000000 /dev/zero || head -c 1000000 /dev/zero >&2 || exit 7";
        let mut unconfined = tokio::process::Command::new("sh");
        unconfined.args(["-c", script]);
        unconfined.stdout(std::process::Stdio::piped()).stderr(std::process::Stdio::piped());
        assert_eq!(unconfined.status().await.unwrap().code(), Some(7));
        let status = build_shell_command(&fixture, script)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .status()
            .await;
        assert_eq!(status.unwrap().code(), Some(7));
    });
}

#[test]
fn kill_ends_a_stopped_jail() {
    for_each_sandbox_async(async |fixture| {
        let mut child = spawn_script(&fixture, "echo up; exec sleep 300").await;
        let pid = Pid::from_raw(child.id().unwrap() as i32).unwrap();
        for pid in std::iter::successors(Some(pid), |&pid| list_children(pid).pop()) {
            kill_process(pid, Signal::STOP).unwrap();
            wait_until_async(|| read_status_field(pid, "State").starts_with('T')).await;
        }
        child.kill().await.unwrap();
        assert_eq!(child.wait().await.unwrap().signal(), Some(libc::SIGKILL));
    });
}

#[test]
fn more_jails_than_blocking_threads_run_concurrently() {
    for_each_sandbox(|fixture| {
        let runtime = Builder::new_current_thread().enable_all().max_blocking_threads(1).build();
        runtime.unwrap().block_on(async {
            let mut jails = Vec::new();
            for _ in 0..4 {
                let mut child = spawn_script(&fixture, "echo up; cat").await;
                let stdin = child.stdin.take().unwrap();
                jails.push((stdin, tokio::spawn(child.wait_with_output())));
            }
            for (mut stdin, output) in jails.into_iter().rev() {
                stdin.write_all(b"word").await.unwrap();
                drop(stdin);
                assert_eq!(
                    expect_stdout(timeout(TEST_TIMEOUT, output).await.unwrap().unwrap()),
                    "word"
                );
            }
        });
    });
}

#[test]
fn a_cancelled_wait_leaves_the_command_running_and_loses_nothing() {
    for_each_sandbox_async(async |fixture| {
        let mut child =
            spawn_script(&fixture, "trap 'exit 7' TERM; sleep 300 & echo up; wait").await;
        assert!(timeout(Duration::from_millis(5), child.wait()).await.is_err());
        assert!(child.try_wait().unwrap().is_none() && child.id().is_some());
        child.signal(libc::SIGTERM).await.unwrap();
        while timeout(Duration::ZERO, child.wait()).await.is_err() {}
        child.kill().await.unwrap();
        assert_eq!((child.try_wait().unwrap().unwrap().code(), child.id()), (Some(7), None));
    });
}

#[test]
fn killing_or_dropping_a_child_ends_every_descendant() {
    for_each_sandbox_async(async |fixture| {
        for use_kill in [true, false] {
            let mut child =
                spawn_script(&fixture, &format!("{SPAWN_DAEMONS_SCRIPT}; exec sleep 300")).await;
            let mut stdout = child.stdout.take().unwrap();
            if use_kill {
                child.kill().await.unwrap();
                assert_eq!(child.wait().await.unwrap().signal(), Some(libc::SIGKILL));
            } else {
                drop(child);
            }
            assert_eq!(stdout.read(&mut [0]).await.unwrap(), 0);
        }
    });
}

#[test]
fn cancelling_at_any_time_or_dropping_the_runtime_leaks_nothing() {
    run_isolated(|| {
        // Tokio creates a socket pair with its first runtime, and never closes it.
        drop(create_runtime());
        let initial_fds = list_open_fds();
        for_each_sandbox(|fixture| {
            let path = fixture.scratch.path("journal");
            let fixture =
                fixture.map_sandbox(|sandbox| sandbox.journal(Journal::open(&path).unwrap()));
            let runtime = create_runtime();
            let running = runtime.block_on(async {
                for delay in
                    (0..scale_for_vm(20) as u64).map(|index| Duration::from_millis(index * 2))
                {
                    assert!(
                        timeout(delay, build_shell_command(&fixture, "sleep 300").output())
                            .await
                            .is_err()
                    );
                }
                timeout(TEST_TIMEOUT, wait_until_async(|| list_own_children().is_empty()))
                    .await
                    .unwrap();
                spawn_script(&fixture, "echo up; exec sleep 300").await
            });
            drop(runtime);
            assert_eq!(list_own_children(), []);
            let events = read_journal(&path);
            let count = |event| events.iter().filter(|record| record["event"] == event).count();
            assert_eq!(count("exec"), count("exit"));
            drop(running);
        });
        assert_eq!(list_open_fds(), initial_fds);
    });
}

/// A sink that simulates a stalled disk: `record` signals `entered`, and blocks until `resume`
/// receives.
struct StalledSink {
    entered: mpsc::Sender<()>,
    resume: Mutex<mpsc::Receiver<()>>,
}

impl Sink for StalledSink {
    fn record(&self, _: &str, _: &[Event]) -> std::io::Result<()> {
        self.entered.send(()).unwrap();
        self.resume.lock().unwrap().recv_timeout(TEST_TIMEOUT * 2).map_err(std::io::Error::other)
    }
}

#[test]
fn a_stalled_journal_blocks_neither_the_runtime_nor_a_drop() {
    for_each_sandbox_async(async |fixture| {
        let ((entered, entered_receiver), (resume_sender, resume)) =
            (mpsc::channel(), mpsc::channel());
        let journal = Journal::to(StalledSink { entered, resume: resume.into() });
        let fixture = fixture.map_sandbox(|sandbox| sandbox.journal(journal));
        let release = async || {
            wait_until_async(|| entered_receiver.try_recv().is_ok()).await;
            resume_sender.send(()).unwrap();
        };
        let (child, ()) = tokio::join!(spawn_script(&fixture, "echo up; cat"), release());
        drop(child);
        release().await;

        let (mut child, ()) = tokio::join!(spawn_script(&fixture, "echo up"), release());
        let mut wait = pin!(child.wait());
        wait_until_async(|| entered_receiver.try_recv().is_ok()).await;
        assert!(std::future::poll_fn(|cx| Poll::Ready(wait.as_mut().poll(cx))).await.is_pending());
        resume_sender.send(()).unwrap();
        assert!(wait.await.unwrap().success());
    });
}

#[test]
fn an_explanation_is_available_after_the_wait() {
    for_each_sandbox_async(async |fixture| {
        if !fixture.arm.missing.contains(&Guarantee::Denies) {
            let mut command = build_shell_command(&fixture, "cat ../outside/secret");
            let mut child = command.stderr(Stdio::null()).explain(true).spawn().await.unwrap();
            assert!(!child.wait().await.unwrap().success());
            assert!(child.explanation().unwrap().to_string().contains("outside/secret"));
        }
    });
}
