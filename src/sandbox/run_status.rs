//! The result of a run, as the JSON object of the status channel.

use std::io;

use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, ErrorKind, Result};
use crate::escape::printable_json;
use crate::hint::Syntax;
use crate::named::named;
use crate::status::{ExitStatus, KillCause};

// These four exit codes match those of `env` and `timeout`.
const EXIT_TIMED_OUT: u8 = 124;
pub(super) const EXIT_FAILED: u8 = 125;
const EXIT_CANNOT_RUN: u8 = 126;
const EXIT_NOT_FOUND: u8 = 127;

/// Less than a pipe's default capacity, so that an engine can wait for the exit before it reads.
const MAX_JSON_BYTES: usize = 48 << 10;
const MAX_WARNING_COUNT: usize = 64;

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// The command exited.
    Exited,
    /// A signal terminated the command.
    Signaled,
    /// The command was killed because its timeout expired.
    TimedOut,
    /// The command was not started, because the policy is invalid, a grant failed the re-gate, or
    /// the host cannot enforce the policy.
    Refused,
    /// The program was not found or cannot be executed, or a system call of pinfold's failed. In
    /// the last case the command may have run.
    Failed,
}

named!(Outcome, "outcome", {
    Exited => "exited", Signaled => "signaled", TimedOut => "timed_out", Refused => "refused",
    Failed => "failed",
});

/// What a [wrapped command](crate::Wrapped) or `pinfold run` writes to its status channel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunStatus {
    /// How the run ended.
    pub outcome: Outcome,
    /// The command's exit code. It is never one of pinfold's own.
    pub code: Option<i32>,
    /// The signal that terminated the command.
    pub signal: Option<i32>,
    /// The limit or filter that killed the command.
    pub kill_cause: Option<KillCause>,
    /// Set if the outcome is [`Outcome::Refused`] or [`Outcome::Failed`].
    pub error: Option<RunError>,
    /// The run's first warnings, with their hints.
    pub warnings: Vec<String>,
    /// The id of the run's checkpoint.
    pub checkpoint: Option<String>,
}

/// The [`Error`] in a [`RunStatus`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunError {
    /// See [`Error::error_kind`].
    pub kind: ErrorKind,
    /// See [`Error::message`].
    pub message: String,
    /// The rendered [`Error::hints`].
    pub hints: Vec<String>,
}

impl RunStatus {
    /// Describes the result of a dispatch, with an error's hints in `syntax`.
    pub fn new(result: Result<&ExitStatus, &Error>, syntax: Syntax) -> RunStatus {
        use ErrorKind::*;
        let outcome = match result.map_err(Error::error_kind) {
            Ok(status) if status.timed_out() => Outcome::TimedOut,
            Ok(status) if status.signal().is_some() => Outcome::Signaled,
            Ok(_) => Outcome::Exited,
            Err(Policy | Refused | Denied | Host) => Outcome::Refused,
            Err(NotFound | CannotRun | Os) => Outcome::Failed,
        };
        let error = result.err().map(|error| RunError {
            kind: error.error_kind(),
            message: error.message(),
            hints: error.hints().iter().map(|hint| hint.render(syntax)).collect(),
        });
        RunStatus {
            outcome,
            code: result.ok().and_then(ExitStatus::code),
            signal: result.ok().and_then(ExitStatus::signal),
            kill_cause: result.ok().and_then(ExitStatus::kill_cause),
            error,
            warnings: Vec::new(),
            checkpoint: None,
        }
    }

    /// Parses the contents of a status channel.
    ///
    /// # Errors
    ///
    /// [`Error::Os`] unless `json` is exactly one status. Its [kind](Error::kind) is
    /// `UnexpectedEof` if `json` is empty or incomplete, as when pinfold was killed.
    pub fn parse(json: &[u8]) -> Result<RunStatus> {
        let result = if json.is_empty() {
            let reason = "it is empty, so pinfold was killed or did not start";
            Err(io::Error::new(io::ErrorKind::UnexpectedEof, reason))
        } else {
            serde_json::from_slice(json).map_err(io::Error::from)
        };
        result.context("parse the run's status")
    }

    /// Whether the command exited with code 0.
    pub fn success(&self) -> bool {
        self.code == Some(0) && self.outcome == Outcome::Exited && self.kill_cause.is_none()
    }

    /// Raises the signal that terminated the command, or else returns the exit code of
    /// `pinfold run`: the command's, or one from 124 to 127.
    pub fn propagate(&self) -> u8 {
        match (self.outcome, self.signal, self.error.as_ref().map(|error| error.kind)) {
            (Outcome::TimedOut, ..) => EXIT_TIMED_OUT,
            (_, Some(signal), _) => {
                // RLIMIT_CORE of 0 would not prevent a core dump that `core_pattern` pipes to a
                // program.
                let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
                crate::sys::process::raise(signal);
                // PID 1 of a container ignores the signals that it sends to itself.
                (signal as u8).saturating_add(128)
            }
            (.., Some(ErrorKind::NotFound)) => EXIT_NOT_FOUND,
            (.., Some(ErrorKind::CannotRun)) => EXIT_CANNOT_RUN,
            _ => self.code.map_or(EXIT_FAILED, |code| code as u8),
        }
    }

    /// Returns one line of at most [`MAX_JSON_BYTES`]. To fit, it drops warnings, then hints, and
    /// then the end of the message.
    pub(super) fn to_json_line(&self) -> io::Result<String> {
        let mut status = self.clone();
        status.warnings.truncate(MAX_WARNING_COUNT);
        loop {
            let line = format!("{}\n", printable_json(&serde_json::to_string(&status)?));
            match &mut status {
                _ if line.len() <= MAX_JSON_BYTES => return Ok(line),
                RunStatus { warnings, .. } if !warnings.is_empty() => {
                    warnings.truncate(warnings.len() / 2);
                }
                RunStatus { error: Some(RunError { hints, .. }), .. } if !hints.is_empty() => {
                    hints.truncate(hints.len() / 2);
                }
                RunStatus { error: Some(RunError { message, .. }), .. } if !message.is_empty() => {
                    message.truncate(message.floor_char_boundary(message.len() / 2));
                }
                _ => return Ok(line),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::PolicyError;

    #[test]
    fn a_long_status_is_shortened_to_fit_a_pipe() {
        let error = PolicyError::new("é".repeat(100_000)).with_hint("h".repeat(100_000)).into();
        let mut status = RunStatus::new(Err(&error), Syntax::Rust);
        status.warnings = vec!["w".repeat(5000); 1000];
        let line = status.to_json_line().unwrap();
        assert!(line.len() <= MAX_JSON_BYTES);
        let parsed = RunStatus::parse(line.as_bytes()).unwrap();
        assert_eq!(parsed.outcome, Outcome::Refused);
        assert!(parsed.error.unwrap().message.starts_with("ééé"));
    }

    #[test]
    fn only_one_complete_status_parses() {
        let exit_status = ExitStatus::new(Default::default(), false);
        let line = RunStatus::new(Ok(&exit_status), Syntax::Rust).to_json_line().unwrap();
        assert!(RunStatus::parse(line.as_bytes()).unwrap().success());
        for (json, kind) in [
            ("", io::ErrorKind::UnexpectedEof),
            (&line[..20], io::ErrorKind::UnexpectedEof),
            (&line.repeat(2), io::ErrorKind::InvalidData),
            ("{}", io::ErrorKind::InvalidData),
        ] {
            assert_eq!(RunStatus::parse(json.as_bytes()).unwrap_err().kind(), kind, "{json}");
        }
    }
}
