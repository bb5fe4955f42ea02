//! A command's exit status and captured output.

use std::os::unix::process::ExitStatusExt;
use std::{fmt, io};

use crate::journal::Event;
use crate::named::named;

/// The limit or enforcement layer that killed a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KillCause {
    /// The timeout expired.
    Timeout,
    /// The jail exceeded its memory limit.
    Memory,
    /// The command's own process reached the CPU time limit.
    CpuTime,
    /// The command's own process wrote past the file size limit.
    FileSize,
    /// A seccomp filter killed the command's own process. The jail's filter does so for a system
    /// call of another architecture, such as any in a 32-bit program.
    Seccomp,
}

named!(KillCause, "kill cause", {
    Timeout => "timeout",
    Memory => "memory",
    CpuTime => "cpu_time",
    FileSize => "file_size",
    Seccomp => "seccomp",
});

/// A command's exit status. Termination by a signal is never reported as an exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExitStatus {
    status: std::process::ExitStatus,
    kill_cause: Option<KillCause>,
    pub(crate) journal_error: Option<io::ErrorKind>,
}

impl ExitStatus {
    /// Creates the status of a command that another [`Backend`](crate::Backend) ran.
    pub fn new(status: std::process::ExitStatus, timed_out: bool) -> ExitStatus {
        ExitStatus::with_kill_cause(status, timed_out.then_some(KillCause::Timeout))
    }

    pub(crate) fn with_kill_cause(
        status: std::process::ExitStatus,
        kill_cause: Option<KillCause>,
    ) -> ExitStatus {
        ExitStatus { status, kill_cause, journal_error: None }
    }

    /// Returns the exit code, or `None` if a signal terminated the command.
    pub fn code(&self) -> Option<i32> {
        self.status.code()
    }

    /// Returns the signal that terminated the command, if any.
    pub fn signal(&self) -> Option<i32> {
        self.status.signal()
    }

    /// Whether the command exited with code 0 before its timeout.
    pub fn success(&self) -> bool {
        self.status.success() && self.kill_cause.is_none()
    }

    /// Whether the command was killed because its timeout expired.
    pub fn timed_out(&self) -> bool {
        self.kill_cause == Some(KillCause::Timeout)
    }

    /// Returns the limit or filter that is known to have killed the command. If one killed only a
    /// descendant, the command's status is its own response to that, and this is `None`.
    pub fn kill_cause(&self) -> Option<KillCause> {
        self.kill_cause
    }

    /// Returns the error, if any, that prevented events from being journaled after the command
    /// started. The full message is sent as
    /// [`Notice::JournalIncomplete`](crate::Notice::JournalIncomplete).
    pub fn journal_error(&self) -> Option<io::ErrorKind> {
        self.journal_error
    }
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.kill_cause {
            None => return self.status.fmt(f),
            Some(KillCause::Timeout) => "timed out",
            Some(KillCause::Memory) => "killed at the memory limit",
            Some(KillCause::CpuTime) => "killed at the CPU time limit",
            Some(KillCause::FileSize) => "killed at the file size limit",
            Some(KillCause::Seccomp) => "killed by a seccomp filter",
        })
    }
}

impl From<ExitStatus> for Event {
    fn from(status: ExitStatus) -> Event {
        let (code, signal, timed_out) = (status.code(), status.signal(), status.timed_out());
        Event::Exit { code, signal, timed_out, error: None }
    }
}

/// The status and captured output of a command that has exited.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    /// The exit status.
    pub status: ExitStatus,
    /// The captured standard output.
    pub stdout: Vec<u8>,
    /// The captured standard error.
    pub stderr: Vec<u8>,
}
