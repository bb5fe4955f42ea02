//! Killing any of pinfold's processes at any time leaves no process and no temporary file.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use pinfold::{Journal, Stdio, Step};
use rustix::process::{Signal, getpid, kill_process};

use crate::support::{
    SPAWN_DAEMONS_SCRIPT, SandboxFixture, Scratch, assert_no_surviving_processes,
    build_session_rerun, for_each_sandbox, get_available_arms, get_subprocess_role,
    list_descendant_chain, read_journal, read_line, run_isolated, scale_for_vm,
};

const STEPS: [Step; 5] = [Step::Admitted, Step::Planned, Step::Pinned, Step::Launched, Step::Ready];

/// Returns a script that never exits, and that copies the secret to `ws/leak` if it runs
/// unconfined.
fn build_leak_script() -> String {
    format!("cat ../outside/secret >>leak 2>/dev/null; {SPAWN_DAEMONS_SCRIPT}; exec sleep 300")
}

/// Asserts that nothing ran unconfined, that no process or temporary file remains, and that the
/// journal verifies.
#[track_caller]
pub fn assert_clean(scratch: &Scratch) {
    assert_no_surviving_processes();
    assert_eq!(fs::read_to_string(scratch.path("ws/leak")).unwrap_or_default(), "");
    let leftover_files: Vec<_> = fs::read_dir(env::temp_dir()).unwrap().collect();
    assert!(leftover_files.is_empty(), "{leftover_files:?}");
    // SIGKILL can tear a line, which `verify` accepts.
    if let Ok(journal) = fs::read(scratch.path("journal")) {
        pinfold::journal::verify(&journal[..], None).unwrap();
    }
}

fn add_journal(fixture: SandboxFixture) -> SandboxFixture {
    let journal = Journal::open(fixture.scratch.path("journal")).unwrap();
    fixture.map_sandbox(|sandbox| sandbox.journal(journal))
}

/// Returns `count` evenly spaced delays, from zero to 1.2 times the duration of `start`.
fn generate_delays(count: usize, start: impl FnOnce()) -> impl Iterator<Item = Duration> {
    let start_time = Instant::now();
    start();
    let span = start_time.elapsed().mul_f64(1.2);
    (0..count as u32).map(move |index| span * index / count as u32)
}

#[test]
fn killing_pinfold_run_during_startup_leaves_nothing() {
    run_isolated(|| {
        for_each_sandbox(|fixture| {
            let mut run =
                fixture.arm.build_command(&fixture.scratch, &["--write=.", "--journal=../journal"]);
            run.args(["sh", "-c", &build_leak_script()]).env("TMPDIR", env::temp_dir());
            run.stdout(std::process::Stdio::piped());
            let mut kill_after = |delay| {
                let mut child = run.spawn().unwrap();
                match delay {
                    Some(delay) => thread::sleep(delay),
                    None => assert_eq!(read_line(child.stdout.as_mut().unwrap()), "up"),
                }
                child.kill().and_then(|()| child.wait()).unwrap();
                assert_no_surviving_processes();
            };
            let delays: Vec<_> = generate_delays(scale_for_vm(200), || kill_after(None)).collect();
            delays.into_iter().map(Some).for_each(kill_after);
            assert_clean(&fixture.scratch);
        });
    });
}

/// Acts as the engine in the subprocess of the next test: sends itself SIGKILL at `STEPS[step]`.
fn kill_self_at_step(arm_index: usize, step: usize) {
    let root: PathBuf = env::current_dir().unwrap();
    let sandbox =
        get_available_arms()[arm_index].create_sandbox(pinfold::Policy::new().write("ws"));
    let sandbox = sandbox.journal(Journal::open("journal").unwrap()).on_step(move |current_step| {
        if current_step == STEPS[step] {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
    });
    sandbox.command("touch").arg("ran").current_dir(root.join("ws")).status().unwrap();
}

#[test]
fn an_engine_killed_at_any_step_starts_nothing_and_leaves_nothing() {
    if let Some((arm_index, step)) =
        get_subprocess_role().as_deref().and_then(|role| role.split_once(' '))
    {
        return kill_self_at_step(arm_index.parse().unwrap(), step.parse().unwrap());
    }
    run_isolated(|| {
        for (arm_index, step) in (0..get_available_arms().len())
            .flat_map(|arm_index| (0..STEPS.len()).map(move |step_index| (arm_index, step_index)))
        {
            println!("on the {} arm, at {:?}", get_available_arms()[arm_index].kind, STEPS[step]);
            let scratch = Scratch::new();
            let mut engine = build_session_rerun(&[], &format!("{arm_index} {step}"));
            let status = engine.current_dir(&scratch.root).status().unwrap();
            assert_eq!(std::os::unix::process::ExitStatusExt::signal(&status), Some(libc::SIGKILL));
            assert_clean(&scratch);
            assert!(!scratch.path("ws/ran").exists());
        }
    });
}

/// Returns the number of processes between the engine and its command: bwrap or the supervisor, and
/// the stage.
fn measure_depth(fixture: &SandboxFixture) -> usize {
    let _child = fixture.command("sleep").arg("300").spawn().unwrap();
    list_descendant_chain().len() - 1
}

fn kill_at_depth(depth: usize) -> bool {
    list_descendant_chain().get(depth).is_some_and(|&pid| kill_process(pid, Signal::KILL).is_ok())
}

#[test]
fn killing_the_supervisor_and_the_stage_together_ends_the_command() {
    run_isolated(|| {
        for_each_sandbox(|fixture| {
            let mut child = fixture.command("sleep").arg("300").spawn().unwrap();
            let mut ancestors = list_descendant_chain();
            ancestors.pop();
            // Stop both first, so that neither can react to the other's exit.
            for signal in [Signal::STOP, Signal::KILL] {
                ancestors.iter().rev().for_each(|&pid| _ = kill_process(pid, signal));
            }
            child.wait().unwrap_err();
            assert_clean(&fixture.scratch);
        });
    });
}

/// Dispatches a jail that the test kills, and asserts that the result and the journal report it.
fn assert_kill_is_reported(
    fixture: &SandboxFixture,
    after_spawn: impl FnOnce(&mut pinfold::Child),
) {
    let mut command = fixture.shell_command(&build_leak_script());
    let result = command.stdout(Stdio::piped()).spawn().and_then(|mut child| {
        after_spawn(&mut child);
        child.wait()
    });
    match result {
        Ok(status) => assert_eq!(status.signal(), Some(libc::SIGKILL)),
        Err(error) => assert!(error.to_string().contains("jail"), "{error}"),
    }
    assert_clean(&fixture.scratch);
    let last = read_journal(fixture.scratch.path("journal")).pop().unwrap();
    assert!(last["event"] == "exit" || last["event"] == "run.refused", "{last}");
}

#[test]
fn killing_bwrap_the_supervisor_or_the_stage_at_any_step_ends_the_jail() {
    run_isolated(|| {
        for_each_sandbox(|fixture| {
            for target_depth in 0..measure_depth(&fixture) {
                for step in [Some(Step::Launched), Some(Step::Ready), None] {
                    println!("process {target_depth}, at {step:?}");
                    let killed = Arc::new(AtomicBool::new(false));
                    let killed_flag = killed.clone();
                    let fixture =
                        add_journal(SandboxFixture::new(&fixture.arm)).map_sandbox(|sandbox| {
                            sandbox.on_step(move |current_step| {
                                killed_flag.fetch_or(
                                    Some(current_step) == step && kill_at_depth(target_depth),
                                    Ordering::SeqCst,
                                );
                            })
                        });
                    assert_kill_is_reported(&fixture, |child| {
                        if !killed.load(Ordering::SeqCst) {
                            assert_eq!(read_line(child.stdout.as_mut().unwrap()), "up");
                            assert!(kill_at_depth(target_depth));
                        }
                    });
                }
            }
        });
    });
}

#[test]
fn killing_bwrap_the_supervisor_or_the_stage_at_any_time_ends_the_jail() {
    run_isolated(|| {
        for_each_sandbox(|fixture| {
            for target_depth in 0..measure_depth(&fixture) {
                for delay in generate_delays(scale_for_vm(40), || _ = measure_depth(&fixture)) {
                    let fixture = add_journal(SandboxFixture::new(&fixture.arm));
                    // Otherwise the first child would be the helper that lists its libraries.
                    fixture.sandbox.check().unwrap();
                    println!("process {target_depth}, after {delay:?}");
                    let done = Arc::new(AtomicBool::new(false));
                    let stop = done.clone();
                    let killer = thread::spawn(move || {
                        thread::sleep(delay);
                        while !stop.load(Ordering::SeqCst) && !kill_at_depth(target_depth) {
                            thread::sleep(Duration::from_micros(50));
                        }
                    });
                    assert_kill_is_reported(&fixture, |_| {});
                    done.store(true, Ordering::SeqCst);
                    killer.join().unwrap();
                }
            }
        });
    });
}
