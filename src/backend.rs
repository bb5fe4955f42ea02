//! A common interface to the sandboxes of all platforms, so that they share the re-gate.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use crate::error::Result;
use crate::journal::{Journal, RunRecorder};
use crate::policy::Grants;
use crate::regate::Admitted;
use crate::status::Output;

/// A platform-independent description of a command.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Task {
    /// A path, or a name to look up on `PATH`.
    pub program: OsString,
    /// The arguments, excluding the program.
    pub args: Vec<OsString>,
    /// The working directory. The default is the policy's `${cwd}`.
    pub cwd: Option<PathBuf>,
    /// Environment variables to set, in addition to those that the policy passes.
    pub env: Vec<(OsString, OsString)>,
    /// The maximum run time.
    pub timeout: Option<Duration>,
}

impl Task {
    /// Creates a task that runs `program` with no arguments.
    pub fn new(program: impl Into<OsString>) -> Task {
        Task { program: program.into(), ..Task::default() }
    }
}

/// A sandbox implementation for one platform.
pub trait Backend: Send + Sync {
    /// Returns the backend's display name.
    fn name(&self) -> &str;

    /// Returns the journal in which [`dispatch`] records the re-gate's refusals.
    fn journal(&self) -> Option<&Journal> {
        None
    }

    /// Runs `task` to completion, with access to only the `admitted` grants.
    ///
    /// # Errors
    ///
    /// Fails if the grants cannot be enforced, or the command cannot be started or waited for.
    fn run(&self, admitted: Admitted, task: &Task) -> Result<Output>;
}

/// Runs the re-gate on `grants`, and then `task` on `backend`.
///
/// # Errors
///
/// Those of [`Grants::admit`] and [`Backend::run`].
pub fn dispatch(backend: &dyn Backend, grants: &Grants, task: &Task) -> Result<Output> {
    match grants.admit() {
        Ok(admitted) => backend.run(admitted, task),
        Err(error) => {
            Err(RunRecorder::new(backend.journal().cloned())?.record_refusal(Some(grants), error))
        }
    }
}
