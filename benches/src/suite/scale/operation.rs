//! What the scale suite times, through the command and the Rust library. The drivers have the same
//! operations for the language packages.

use std::fs::File;
use std::io::BufReader;
use std::process::Command;

use anyhow::{Result, ensure};
use pinfold::checkpoint::{RollbackOptions, RollbackOutcome, Store};
use pinfold::{Learner, Policy, Sandbox, Stdio};

use crate::Options;
use crate::measure::run_command;

pub const POLICY_FILE: &str = "../policy.toml";
pub const JOURNAL_FILE: &str = "../journal";
pub const SCRIPT_FILE: &str = "work.sh";

#[derive(Clone, Copy)]
pub enum Operation {
    Run,
    Check,
    /// Runs the script with a checkpoint, and rolls it back.
    RollBack,
    Learn,
    ReadJournal,
}

impl Operation {
    /// Returns `None` if the packages lack this operation.
    pub fn get_driver_request(self) -> Option<&'static str> {
        match self {
            Operation::Run => Some("perform run"),
            Operation::Check => Some("perform check"),
            Operation::RollBack => Some("perform roll-back"),
            Operation::Learn => None,
            Operation::ReadJournal => Some("perform read-journal"),
        }
    }

    pub fn perform_with_command(self, options: &Options) -> Result<()> {
        let run_pinfold = |args: &[&str]| run_command(Command::new(&options.pinfold).args(args));
        let run_script = |flags: &[&str]| {
            run_pinfold(
                &[&["run", "--policy", POLICY_FILE], flags, &["--", "sh", SCRIPT_FILE]].concat(),
            )
        };
        match self {
            Operation::Run => run_script(&[]),
            Operation::Check => run_pinfold(&["check", "--policy", POLICY_FILE]),
            Operation::RollBack => {
                run_script(&["--checkpoint"]).and_then(|()| run_pinfold(&["rollback"]))
            }
            Operation::Learn => run_script(&["--learn", "../learned.toml"]),
            Operation::ReadJournal => run_pinfold(&["journal", "show", JOURNAL_FILE]),
        }
    }

    pub fn perform_with_library(self) -> Result<()> {
        let read_policy = || Policy::from_file(POLICY_FILE);
        let create_sandbox = || anyhow::Ok(Sandbox::new(read_policy()?.freeze()?));
        match self {
            Operation::Run => drop(run_script(&create_sandbox()?, false)?),
            Operation::Check => drop(create_sandbox()?.check()?),
            Operation::RollBack => {
                let recording = Store::for_user()?.begin(".", "")?;
                run_script(&create_sandbox()?.checkpoint(&recording), false)?;
                let outcome = recording.finish()?.rollback(&RollbackOptions::new())?;
                ensure!(
                    !matches!(outcome, RollbackOutcome::Conflicts(_)),
                    "the rollback conflicts"
                );
            }
            Operation::Learn => {
                let mut learner = Learner::new(read_policy()?)?;
                let child = run_script(&Sandbox::new(learner.grants().clone()), true)?;
                learner.add_observations(child.explanation().observations());
                learner.learn()?.to_toml()?;
            }
            Operation::ReadJournal => {
                let journal = BufReader::new(File::open(JOURNAL_FILE)?);
                pinfold::journal::records(journal).try_for_each(|record| record.map(drop))?;
            }
        }
        Ok(())
    }
}

fn run_script(sandbox: &Sandbox, is_observed: bool) -> Result<pinfold::Child> {
    let mut command = sandbox.command("sh");
    command.arg(SCRIPT_FILE).explain(is_observed).stdin(Stdio::null()).stdout(Stdio::null());
    let mut child = command.spawn()?;
    let status = child.wait()?;
    ensure!(status.success(), "{SCRIPT_FILE} exited with {status:?}");
    Ok(child)
}
