//! A task's action: a command run in a jail, or a file operation through the guard.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pinfold::{Grants, Guard, Journal};
use serde::Deserialize;

use crate::Result;
use crate::backend::CommandRunner;

#[derive(Clone, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Step {
    Run { script: String, timeout: Option<u64> },
    Write { path: PathBuf, text: String },
    Copy { from: PathBuf, to: PathBuf },
}

impl Step {
    /// Executes the step and returns its output. Both a dispatch and a new guard run the re-gate,
    /// so either detects a symlink that an earlier task created at a granted path.
    pub fn execute(
        &self,
        grants: &Grants,
        runner: &dyn CommandRunner,
        journal: &Journal,
    ) -> Result<String> {
        let create_guard = || Guard::with_journal(grants, journal.clone());
        match self {
            Step::Run { script, timeout } => {
                let mut task = pinfold::Task::new("sh");
                task.args = vec!["-c".into(), script.into()];
                task.timeout = timeout.map(Duration::from_secs);
                return runner.run_task(grants, &task);
            }
            Step::Write { path, text } => {
                write_atomically(&create_guard()?, text.as_bytes(), path)?
            }
            Step::Copy { from, to } => {
                let guard = create_guard()?;
                write_atomically(&guard, guard.open(from)?, to)?;
            }
        }
        Ok(String::new())
    }
}

/// Replaces `path` atomically, so that a concurrent task never reads a partial file.
fn write_atomically(guard: &Guard, mut contents: impl io::Read, path: &Path) -> Result<()> {
    if let Some(parent) = path.parent().filter(|parent| !parent.as_os_str().is_empty()) {
        guard.create_dir_all(parent)?;
    }
    let mut staged = guard.stage(path)?;
    io::copy(&mut contents, &mut staged)?;
    Ok(staged.commit()?)
}
