//! Runs a workflow file in the current directory, each task with its own grants.

mod backend;
mod schedule;
mod step;
mod workflow;
#[cfg(feature = "linux")]
mod wrap;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use pinfold::Journal;

use crate::workflow::Workflow;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> ExitCode {
    // Each jail runs this executable as its stage. In that process, this call does not return.
    #[cfg(feature = "linux")]
    pinfold::init();
    // The `wrap` backend also runs it as the wrapper of each command.
    #[cfg(feature = "linux")]
    pinfold::init_wrapper();

    let args: Vec<PathBuf> = std::env::args_os().skip(1).map(Into::into).collect();
    let outcome = match &args[..] {
        [file] => run_workflow(file, "journal.jsonl".as_ref()),
        [file, journal] => run_workflow(file, journal),
        _ => Err("usage: workflow FILE [JOURNAL]".into()),
    };
    match outcome {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("workflow: {error}");
            ExitCode::from(2)
        }
    }
}

/// Returns whether every task succeeded.
fn run_workflow(file: &Path, journal: &Path) -> Result<bool> {
    let workflow = Workflow::load(file).map_err(|error| format!("{}: {error}", file.display()))?;
    let journal = Journal::open(journal)?;
    let runner = backend::create_runner(journal.clone())?;
    Ok(schedule::run_tasks(&workflow, |task| task.step.execute(&task.grants, &*runner, &journal)))
}
