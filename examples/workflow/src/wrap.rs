//! A backend that turns a command into another command, which the engine then spawns itself.

use std::process::{Command, Stdio};

use pinfold::{Grants, Outcome, Sandbox, StatusReader, Task};

use crate::Result;
use crate::backend::{CommandRunner, check_output};

/// The seam of an engine that owns its child processes.
pub trait CommandSandbox: Sync {
    /// Returns a command that runs `task` under `grants`, and the channel that reports its result.
    fn confine_task(&self, grants: &Grants, task: &Task) -> Result<(Command, StatusReader)>;
}

impl CommandSandbox for Sandbox {
    fn confine_task(&self, grants: &Grants, task: &Task) -> Result<(Command, StatusReader)> {
        let mut command = self.with_grants(grants.clone()).command(&task.program);
        command.args(&task.args).envs(task.env.iter().cloned());
        if let Some(directory) = &task.cwd {
            command.current_dir(directory);
        }
        if let Some(timeout) = task.timeout {
            command.timeout(timeout);
        }
        Ok(command.wrap()?.into_command_with_status()?)
    }
}

pub struct SpawningRunner<S>(pub S);

impl<S: CommandSandbox> CommandRunner for SpawningRunner<S> {
    fn run_task(&self, grants: &Grants, task: &Task) -> Result<String> {
        let (mut command, mut status_reader) = self.0.confine_task(grants, task)?;
        // The re-gate runs in the child, so it sees every symlink that was created before the spawn.
        let output = command.stdin(Stdio::null()).output()?;
        // The exit code cannot distinguish a refusal from a command that exits with 125.
        let status = status_reader.read()?;
        let failure = match status.outcome {
            _ if status.success() => None,
            Outcome::Exited | Outcome::Signaled => Some(output.status.to_string()),
            Outcome::TimedOut => Some("timed out".into()),
            // The wrapper has written the error to its stderr.
            _ => return Err(String::from_utf8_lossy_owned(output.stderr).into()),
        };
        check_output(failure, [output.stdout, output.stderr])
    }
}
