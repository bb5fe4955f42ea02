//! Job control: relays signals to the command, and stops pinfold when the command stops.
//!
//! The command shares pinfold's process group, so a terminal's signals and a pipeline work as they
//! would with no jail. But across a pid namespace that group has no ID, and a shell needs one. So
//! if no other process of the pipeline uses the terminal, the command gets a new process group.

use std::os::fd::BorrowedFd;

use libc::{SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU};
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{getpgrp, getpid, test_kill_process_group};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{isatty, tcgetpgrp, tcsetpgrp};

use super::{Child, Command};
use crate::error::{Context, Result};
use crate::status::ExitStatus;
use crate::sys::process::raise;

struct JobControl {
    child: Child,
    signals: SignalFd,
    /// Whether the command was started in a new process group, which becomes the terminal's
    /// foreground group.
    transfers_terminal: bool,
    /// Whether a stop signal was received, with no `SIGCONT` since.
    stop_requested: bool,
    was_in_foreground: bool,
}

/// Spawns `command`, and relays signals until it exits.
pub(super) fn supervise_child(command: &mut Command) -> Result<(ExitStatus, Child)> {
    let was_in_foreground = is_in_foreground();
    let transfers_terminal = was_in_foreground
        && getpgrp() == getpid()
        && is_foreground_terminal(stdin())
        && isatty(stdout());
    if transfers_terminal {
        command.foreground();
    }
    let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
    let signals = SignalFd::with_flags(&SigSet::all(), flags).context("watch for signals")?;
    let child =
        command.block_signals().spawn().inspect_err(|_| reclaim_terminal(was_in_foreground))?;
    let mut job_control =
        JobControl { child, signals, transfers_terminal, stop_requested: false, was_in_foreground };
    let status = job_control.wait();
    reclaim_terminal(job_control.was_in_foreground);
    Ok((status?, job_control.child))
}

impl JobControl {
    fn wait(&mut self) -> Result<ExitStatus> {
        loop {
            let mut poll_fds = [
                PollFd::new(&self.child, PollFlags::IN),
                PollFd::new(&self.signals, PollFlags::IN),
            ];
            retry_on_intr(|| poll(&mut poll_fds, None)).context("wait for the command")?;
            if let Some(status) = self.child.try_wait()? {
                return Ok(status);
            }
            if self.relay_signals() {
                self.resume(false);
            }
            if let Some(signal) = self.child.take_stop() {
                self.propagate_stop(signal);
            }
        }
    }

    /// Relays pending signals, and returns whether `SIGCONT` was among them.
    fn relay_signals(&mut self) -> bool {
        let mut continued = false;
        while let Ok(Some(info)) = self.signals.read_signal() {
            match info.ssi_signo as i32 {
                SIGCHLD => {}
                // SIGPIPE or SIGXFSZ, caused by pinfold's own write.
                _ if info.ssi_pid == std::process::id() => {}
                SIGCONT => continued = true,
                signal => {
                    self.stop_requested |= matches!(signal, SIGTSTP | SIGTTIN | SIGTTOU);
                    // It fails only once the jail has ended, which the next wait reports.
                    let _ = self.child.relay(signal);
                }
            }
        }
        continued
    }

    fn propagate_stop(&mut self, signal: i32) {
        // A shell sends no signal when it brings a running job to the foreground.
        if matches!(signal, SIGTTIN | SIGTTOU) && !self.stop_requested && is_in_foreground() {
            return self.resume(true);
        }
        // With no job control, no process would send SIGCONT, and the exit would go unreported.
        if self.stop_requested || find_controlling_terminal().is_some() {
            raise(signal);
            self.stop_requested = false;
            self.relay_signals();
            if !self.stop_requested {
                self.resume(false);
            }
        }
    }

    fn resume(&mut self, needs_terminal: bool) {
        let in_foreground = is_in_foreground();
        // Unless pinfold is in the foreground, the terminal belongs to the shell or still to the
        // command.
        self.was_in_foreground |= in_foreground;
        self.stop_requested = false;
        let _ = self.child.resume(in_foreground && (self.transfers_terminal || needs_terminal));
    }
}

/// The controlling terminal, if a standard stream refers to it.
fn find_controlling_terminal() -> Option<BorrowedFd<'static>> {
    [stdin(), stdout(), stderr()].into_iter().find(|&fd| tcgetpgrp(fd).is_ok())
}

fn is_foreground_terminal(terminal: BorrowedFd) -> bool {
    tcgetpgrp(terminal) == Ok(getpgrp())
}

fn is_in_foreground() -> bool {
    find_controlling_terminal().is_some_and(is_foreground_terminal)
}

/// Makes pinfold's group the foreground group if the current one, the jail's, has no processes.
fn reclaim_terminal(was_in_foreground: bool) {
    if was_in_foreground
        && let Some(terminal) = find_controlling_terminal()
        && tcgetpgrp(terminal).and_then(test_kill_process_group) == Err(Errno::SRCH)
    {
        // SIGTTOU is blocked, so this works from the background.
        let _ = tcsetpgrp(terminal, getpgrp());
    }
}
