//! Ending a jail in any way terminates all of its processes, and nothing else ends a jail.

use std::io::Write;
use std::thread;
use std::time::Duration;

use pinfold::{Child, Journal, Stdio};

use crate::support::{
    SPAWN_DAEMONS_SCRIPT, TEST_TIMEOUT, expect_stdout, for_each_sandbox, is_readable,
    list_open_fds, list_own_children, read_journal, read_line, run_isolated,
};

#[test]
fn every_way_of_ending_a_jail_leaves_no_process_and_no_zombie() {
    let terminators: [fn(Child); 4] = [
        |mut child| assert_eq!(child.wait().unwrap().code(), Some(0)),
        |mut child| {
            child.kill().unwrap();
            child.wait().unwrap();
        },
        |mut child| {
            child.signal(libc::SIGTERM).unwrap();
            child.wait().unwrap();
        },
        drop,
    ];
    run_isolated(|| {
        for_each_sandbox(|fixture| {
            let journal = fixture.scratch.path("journal");
            let fixture =
                fixture.map_sandbox(|sandbox| sandbox.journal(Journal::open(&journal).unwrap()));
            expect_stdout(fixture.shell_command("true").output());
            let initial_fds = list_open_fds();
            for terminate in terminators {
                let mut command =
                    fixture.shell_command(&format!("{SPAWN_DAEMONS_SCRIPT}; exec cat"));
                let mut child =
                    command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
                let mut stdout = child.stdout.take().unwrap();
                assert_eq!(read_line(&mut stdout), "up");
                terminate(child);
                assert!(
                    is_readable(&stdout, Duration::ZERO),
                    "a process still has the pipe's write end open"
                );
                assert_eq!(list_own_children(), []);
                assert_eq!(read_journal(&journal).last().unwrap()["event"], "exit");
            }
            assert_eq!(list_open_fds(), initial_fds);
        });
    });
}

#[test]
fn a_daemon_does_not_keep_captured_output_open() {
    for_each_sandbox(|fixture| {
        let mut run = fixture.arm.build_command(&fixture.scratch, &["--read=."]);
        run.args(["sh", "-c", SPAWN_DAEMONS_SCRIPT]).stdout(std::process::Stdio::piped());
        let mut child = run.spawn().unwrap();
        let stdout = child.stdout.as_mut().unwrap();
        assert_eq!([read_line(stdout), read_line(stdout)], ["up", ""]);
        assert!(child.wait().unwrap().success());
    });
}

#[test]
fn descendants_that_keep_forking_are_terminated() {
    for_each_sandbox(|fixture| {
        // Each process spawns its successor and exits, until the scratch directory is removed.
        let fork_chain_script = r#"touch go; next='[ -e go ] && { sh -c "$0" "$0" & }'
            sh -c "$next" "$next"; sh -c "$next" "$next"; echo up; cat"#;
        let mut child = fixture
            .shell_command(fork_chain_script)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut stdout = child.stdout.take().unwrap();
        assert_eq!(read_line(&mut stdout), "up");
        child.wait().unwrap();
        assert!(
            is_readable(&stdout, Duration::ZERO),
            "a process still has the pipe's write end open"
        );
    });
}

#[test]
fn orphans_are_reaped_while_the_command_runs() {
    for_each_sandbox(|fixture| {
        let script = "id=$(true & echo $!); while [ -e /proc/$id ]; do :; done; ls -d /proc/$$";
        assert!(
            expect_stdout(fixture.shell_command(script).timeout(TEST_TIMEOUT).output())
                .contains("/proc")
        );
    });
}

#[test]
fn a_jail_outlives_the_thread_and_the_sandbox_that_started_it() {
    for_each_sandbox(|fixture| {
        let mut cat = fixture.command("cat");
        let spawn = move || cat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut child = thread::spawn(spawn).join().unwrap();
        expect_stdout(fixture.shell_command("true").output());
        drop(fixture.sandbox);
        writeln!(child.stdin.as_mut().unwrap(), "alive").unwrap();
        assert_eq!(expect_stdout(child.wait_with_output()), "alive\n");
    });
}
