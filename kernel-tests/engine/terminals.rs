//! Job control and terminal handling: from an interactive shell, a command behaves the same in a
//! jail as unconfined.
//!
//! Each scenario runs unconfined first. The shell variable `$jail` expands to `pinfold run … --`.

use std::process::Child;

use pinfold::Guarantee;
use rustix::process::{Signal, kill_process};

use crate::support::{
    AvailableArm, Pty, Scratch, build_unconfined_command, for_each_arm, wait_until,
};

const PROMPT: &str = "outer> ";
const CTRL_C: &str = "\x03";
const CTRL_Z: &str = "\x1a";

/// A Python program that prints each signal and input line that it receives, in order.
const REPORTER_SCRIPT: &str = r#"
import os, select, signal, sys
events, wakeup_fd = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(wakeup_fd)
for name in "INT", "QUIT", "USR1", "WINCH":
    signal.signal(signal.Signals["SIG" + name], lambda *_: None)
os.write(1, b"<up>")
while True:
    if events in select.select([events, 0], [], [])[0]:
        report = signal.Signals(os.read(events, 1)[0]).name
    elif (report := os.read(0, 99).decode().strip()) == "size":
        report = "%d by %d" % tuple(os.get_terminal_size())
    elif report == "quit":
        sys.exit(7)
    os.write(1, f"<{report}>".encode())
"#;

/// An interactive bash on a new pseudo-terminal.
struct Shell {
    pty: Pty,
    process: Child,
    scratch: Scratch,
    jail: Option<AvailableArm>,
}

impl Shell {
    fn start(jail: Option<(&AvailableArm, Option<&str>)>) -> Shell {
        let scratch = Scratch::new();
        scratch.write_file("ws/reporter.py", REPORTER_SCRIPT);
        let mut bash = build_unconfined_command(&scratch, "setsid");
        bash.args(["--ctty", "env", "--default-signal", "bash", "--norc", "--noediting", "-ib"]);
        bash.env("PS1", PROMPT).env("TERM", "vt100").env("HISTFILE", "");
        if let Some((arm, cap)) = jail {
            let run = arm.build_command(&scratch, &["--write=."]);
            let argv = [run.get_program()].into_iter().chain(run.get_args());
            bash.env("jail", argv.collect::<Vec<_>>().join(" ".as_ref()));
            bash.envs(cap.map(|cap| ("PINFOLD_TEST_ABI_CAP", cap)));
        }
        let (mut pty, follower) = Pty::open();
        let clone_follower = || follower.try_clone().unwrap();
        let process = bash
            .stdin(clone_follower())
            .stdout(clone_follower())
            .stderr(clone_follower())
            .spawn()
            .unwrap();
        pty.expect(PROMPT).send_keys("stty -echo\n").expect(PROMPT);
        Shell { pty, process, scratch, jail: jail.map(|(arm, _)| arm.clone()) }
    }

    fn send_line(&mut self, line: &str) -> &mut Pty {
        self.pty.send_keys(line).send_keys("\n")
    }

    /// Waits for the prompt, and returns the value of `$?`.
    #[track_caller]
    fn read_status(&mut self) -> String {
        self.pty.expect(PROMPT).send_keys("echo \"status $?.\"\n").expect("status ");
        let status = self.pty.read_until(".");
        self.pty.expect(PROMPT);
        status
    }

    /// Without Landlock's signal scoping or a broker, the command runs in its own process group.
    fn shares_process_group(&self) -> bool {
        self.jail.as_ref().is_none_or(|jail| !jail.missing.contains(&Guarantee::Denies))
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        // bash forwards SIGHUP to its jobs.
        let _ = kill_process(rustix::process::Pid::from_child(&self.process), Signal::HUP);
        // bash can miss a signal that arrives just before it reads, so also close its terminal.
        self.pty = Pty::open().0;
        let _ = self.process.wait();
    }
}

/// Runs `scenario` unconfined and on each arm. Below ABI 6 the broker confines signals instead of
/// Landlock, so each arm also runs with the ABI capped at 4.
fn for_each_interactive_shell(scenario: impl Fn(&mut Shell)) {
    scenario(&mut Shell::start(None));
    let abi = std::env::var("PINFOLD_TEST_ABI").map_or(u32::MAX, |abi| abi.parse().unwrap());
    for_each_arm(&[], |arm| {
        scenario(&mut Shell::start(Some((arm, None))));
        if abi >= 6 {
            println!("with ABI 4");
            scenario(&mut Shell::start(Some((arm, Some("4")))));
        }
    });
}

#[test]
fn a_program_that_catches_ctrl_c_receives_it_once_and_continues() {
    for_each_interactive_shell(|shell| {
        shell.send_line("sh -c 'echo $$ >id; exec $jail python3 -IS reporter.py'").expect("<up>");
        let pid = shell.scratch.read("ws/id").trim().parse().unwrap();
        for (key, report) in [(CTRL_C, "<SIGINT>"), ("\x1c", "<SIGQUIT>")].repeat(3) {
            assert_eq!(shell.pty.send_keys(key).read_until(report), "");
            // Signals are forwarded in order, so a duplicate would be printed before SIGUSR1.
            kill_process(rustix::process::Pid::from_raw(pid).unwrap(), Signal::USR1).unwrap();
            assert_eq!(shell.pty.read_until("<SIGUSR1>"), "");
        }
        shell.send_line("quit");
        assert_eq!(shell.read_status(), "7");
    });
}

#[test]
fn ctrl_c_terminates_a_command_and_its_enclosing_loop() {
    for_each_interactive_shell(|shell| {
        shell.send_line("for n in 1 2; do $jail sh -c 'echo up; exec cat'; done").expect("up");
        shell.pty.send_keys(CTRL_C);
        assert_eq!(shell.read_status(), "130");
    });
}

#[test]
fn a_resize_delivers_sigwinch_and_the_new_size() {
    for_each_interactive_shell(|shell| {
        let pty = shell.send_line("$jail python3 -IS reporter.py").expect("<up>");
        pty.resize(50, 132).expect("<SIGWINCH>");
        assert_eq!(pty.send_keys("size\n").read_until("<132 by 50>"), "");
    });
}

#[test]
fn ctrl_z_stops_a_command_and_fg_resumes_it() {
    for_each_interactive_shell(|shell| {
        shell.send_line("$jail sh -c 'while read word; do echo \"<$word>\"; done; exit 7'");
        for _ in 0..2 {
            shell.send_line("one").expect("<one>").send_keys(CTRL_Z).expect("Stopped");
            assert_eq!(shell.read_status(), "148");
            shell.send_line("fg").expect("exit 7");
        }
        shell.send_line("two").expect("<two>").send_keys("\x04");
        assert_eq!(shell.read_status(), "7");
    });
}

#[test]
fn a_program_that_ignores_ctrl_z_keeps_the_terminal() {
    for_each_interactive_shell(|shell| {
        let pty = shell.send_line("$jail sh -c 'trap \"\" TSTP; echo up; read a; exit $a'");
        pty.expect("up").send_keys(CTRL_Z).send_keys("7\n");
        assert_eq!(shell.read_status(), "7");
    });
}

#[test]
fn a_program_that_stops_itself_returns_control_to_the_shell() {
    // An editor restores the terminal and then signals its group; a shell's `suspend` uses SIGSTOP.
    for_each_interactive_shell(|shell| {
        for (stop, status) in [("-TSTP 0", "148"), ("-STOP $$", "147")] {
            shell
                .send_line(&format!("$jail sh -c 'kill {stop}; read a; exit $a'"))
                .expect("Stopped");
            assert_eq!(shell.read_status(), status);
            shell.send_line("fg").expect("exit $a").send_keys("7\n");
            assert_eq!(shell.read_status(), "7");
        }
    });
}

#[test]
fn a_background_job_stops_when_it_reads_the_terminal() {
    for_each_interactive_shell(|shell| {
        shell.send_line("$jail sh -c 'read a; exit $a' & wait; echo waited").expect("waited");
        shell.send_line("jobs -l").expect("Stopped (tty input)").expect(PROMPT);
        shell.send_line("fg").expect("exit $a").send_keys("7\n");
        assert_eq!(shell.read_status(), "7");
    });
}

#[test]
fn a_stopped_job_resumes_in_the_background_and_can_be_killed() {
    for_each_interactive_shell(|shell| {
        shell.send_line(
            "mkfifo go; $jail sh -c 'echo up; read a <go; echo \"<$a>\"; exec sleep 300'",
        );
        shell.pty.expect("up").send_keys(CTRL_Z).expect("Stopped").expect(PROMPT);
        shell.send_line("bg; echo on >go").expect("<on>");
        shell.send_line("kill %1").expect("Terminated");
    });
}

#[test]
fn an_interactive_shell_inside_controls_its_own_jobs() {
    for inner in ["bash --norc --noediting", "dash"] {
        for_each_interactive_shell(|shell| {
            let pty = shell.send_line(&format!("$jail env PS1='inner> ' {inner} -i"));
            assert_eq!(pty.read_until("inner> "), "");
            pty.send_keys("sh -c 'echo up; exec cat'\n")
                .expect("up")
                .send_keys(CTRL_Z)
                .expect("Stopped");
            pty.expect("inner> ")
                .send_keys("fg\n")
                .expect("cat")
                .send_keys("again\n")
                .expect("again");
            pty.send_keys(CTRL_C).expect("inner> ").send_keys("exit 7\n");
            assert!(!pty.read_until(PROMPT).contains("process group"));
            pty.send_keys("(exit $?)\n");
            assert_eq!(shell.read_status(), "7");
        });
    }
}

#[test]
fn a_script_can_read_the_terminal_after_a_jailed_interactive_shell_exits() {
    for_each_interactive_shell(|shell| {
        shell.send_line("sh -c '$jail bash --norc -ic \"/bin/true; :\"; echo up; read a; exit $a'");
        shell.pty.expect("up").send_keys("7\n");
        assert_eq!(shell.read_status(), "7");
    });
}

#[test]
fn a_pager_outside_the_jail_reads_the_terminal_while_the_command_runs() {
    for_each_interactive_shell(|shell| {
        shell.send_line("$jail yes | sh -c 'read a; echo \"<$a>\"; read a </dev/tty; exit $a'");
        shell.pty.expect("<y>").send_keys("7\n");
        assert_eq!(shell.read_status(), "7");
    });
}

#[test]
fn a_pager_inside_the_jail_reads_the_terminal() {
    for_each_interactive_shell(|shell| {
        if shell.shares_process_group() {
            shell.send_line("seq 99 | $jail more").expect("--More--").send_keys(" ").expect("40");
            shell.pty.expect("--More--").send_keys("q");
            assert_eq!(shell.read_status(), "0");
        }
    });
}

#[test]
fn tiocsti_cannot_inject_input_into_the_callers_terminal() {
    let script = "import fcntl, termios\ntry: fcntl.ioctl(0, termios.TIOCSTI, b' ')\n\
                  except OSError as error: exit(error.errno)";
    for_each_interactive_shell(|shell| {
        shell.scratch.write_file("ws/type.py", script);
        shell.send_line("$jail python3 -IS type.py && echo typed || (exit $((100 + $?)))");
        let (status, legacy_tiocsti) =
            (shell.read_status(), std::fs::read("/proc/sys/dev/tty/legacy_tiocsti"));
        match shell.jail {
            Some(_) => assert_eq!(status, (100 + libc::EPERM).to_string()),
            // The test VMs enable `legacy_tiocsti`.
            None => assert!(
                status == "0" || legacy_tiocsti.is_ok_and(|value| value == b"0\n"),
                "{status}"
            ),
        }
    });
}

#[test]
fn a_terminal_hangup_reaches_the_command() {
    for_each_interactive_shell(|shell| {
        shell.send_line(
            "$jail sh -c 'trap \"touch hung-up; kill \\$!; exit\" HUP; sleep 300 & echo up; wait'",
        );
        shell.pty.expect("up");
        shell.pty = Pty::open().0;
        wait_until("the trap has run", || shell.scratch.path("ws/hung-up").exists());
    });
}
