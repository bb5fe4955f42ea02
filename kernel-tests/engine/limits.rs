//! Timeouts and resource limits.

use std::time::Duration;

use pinfold::{Error, Guarantee, Journal, KillCause, Limit, Stdio};

use crate::support::{
    CommandOutput, SPAWN_DAEMONS_SCRIPT, TEST_TIMEOUT, decode_lossy, expect_stdout,
    for_each_sandbox, read_journal, read_line,
};

#[test]
fn a_timeout_ends_the_jail_without_a_call_to_wait() {
    for_each_sandbox(|fixture| {
        let journal = fixture.scratch.path("journal");
        let fixture =
            fixture.map_sandbox(|sandbox| sandbox.journal(Journal::open(&journal).unwrap()));
        let mut command = fixture.shell_command(&format!("{SPAWN_DAEMONS_SCRIPT}; kill -STOP $$"));
        command.stdout(Stdio::piped()).timeout(Duration::from_millis(200));
        let mut child = command.spawn().unwrap();
        while !read_line(child.stdout.as_mut().unwrap()).is_empty() {}
        let status = child.wait().unwrap();
        assert!(status.timed_out() && !status.success(), "{status}");
        assert_eq!(read_journal(&journal).last().unwrap()["timed_out"], true);
    });
}

#[test]
fn a_command_that_ends_in_time_has_not_timed_out() {
    for_each_sandbox(|fixture| {
        for timeout in [TEST_TIMEOUT, Duration::MAX] {
            let status = fixture.shell_command("exit 124").timeout(timeout).status().unwrap();
            assert_eq!((status.code(), status.timed_out()), (Some(124), false));
        }
    });
}

#[test]
fn pinfold_run_exits_124_on_a_timeout() {
    for_each_sandbox(|fixture| {
        let mut run = fixture.arm.build_command(&fixture.scratch, &["--read=.", "--timeout=50ms"]);
        assert_eq!(CommandOutput::capture(run.args(["sleep", "300"])).code, Some(124));
    });
}

#[test]
fn the_address_space_limit_is_enforced_and_cannot_be_raised() {
    for_each_sandbox(|fixture| {
        let build_allocation_script =
            |size| format!("ulimit -v unlimited; dd if=/dev/null of=/dev/null bs={size}");
        let run_with_limit = |size| {
            fixture
                .shell_command(&build_allocation_script(size))
                .limit(Limit::AddressSpace(64 << 20))
                .output()
        };
        expect_stdout(fixture.shell_command(&build_allocation_script("128M")).output());
        expect_stdout(run_with_limit("16M"));
        assert!(decode_lossy(&run_with_limit("128M").unwrap().stderr).contains("memory exhausted"));
    });
}

#[test]
fn a_busy_loop_receives_sigxcpu_at_the_cpu_limit() {
    let mut busy_children = Vec::new();
    for_each_sandbox(|fixture| {
        let mut command = fixture.shell_command("ulimit -c 0; while :; do :; done");
        busy_children
            .push((command.limit(Limit::CpuSeconds(1)).timeout(TEST_TIMEOUT).spawn(), fixture));
    });
    for (child, _fixture) in busy_children {
        let status = child.unwrap().wait().unwrap();
        assert_eq!(status.signal(), Some(libc::SIGXCPU));
        assert_eq!(status.kill_cause(), Some(KillCause::CpuTime));
    }
}

#[test]
fn a_file_stops_growing_at_the_size_limit() {
    for_each_sandbox(|fixture| {
        let mut command = fixture.shell_command("ulimit -c 0; exec head -c 5000 /dev/zero >file");
        assert!(command.limit(Limit::FileSize(5000)).status().unwrap().success());
        let status = command.limit(Limit::FileSize(4999)).status().unwrap();
        assert_eq!(status.signal(), Some(libc::SIGXFSZ));
        assert_eq!(fixture.scratch.read("ws/file").len(), 4999);
    });
}

#[test]
fn the_process_limit_counts_only_the_commands_processes() {
    for_each_sandbox(|fixture| {
        let mut command =
            fixture.shell_command("for n in 2 3 4 5 6; do sleep 300 & printf $n; done");
        assert_eq!(expect_stdout(command.output()), "23456");
        match command.limit(Limit::Processes(4)).output() {
            // If the kernel cannot count the processes of one jail, the limit requires the broker.
            Err(Error::Host(_)) if fixture.arm.missing.contains(&Guarantee::Denies) => {}
            output => assert_eq!(decode_lossy(&output.unwrap().stdout), "234"),
        }
    });
}
