//! The command line of `--checkpoint`, `diff`, `rollback` and `checkpoints`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ColorChoice, Subcommand};

use crate::flags::{parse_duration, parse_size};

pub const DIFF_EXAMPLES: &str = "\
Examples:
  pinfold diff
  pinfold diff --stat
  pinfold diff 3f9a -- src > changes.patch";

pub const ROLLBACK_EXAMPLES: &str = "\
Examples:
  pinfold rollback
  pinfold rollback -- Cargo.lock src/main.rs
  pinfold rollback 3f9a --force

Exit status:
  0    the paths were restored
  1    there are conflicts and nothing was changed, or something could not be restored
  125  pinfold failed";

#[derive(Args)]
#[group(skip)]
#[command(next_help_heading = "Checkpoint")]
pub struct CheckpointFlags {
    /// Record what is needed to show and undo this run's changes
    #[arg(long)]
    pub checkpoint: bool,
    /// Fail a change once all checkpoints together would exceed this size; 10G by default
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "checkpoint")]
    pub checkpoint_max_size: Option<u64>,
    /// Keep this run's checkpoint for this long after the run ends; 7d by default
    #[arg(long, value_name = "TIME", value_parser = parse_duration, requires = "checkpoint")]
    pub checkpoint_retention: Option<Duration>,
}

#[derive(Args)]
pub struct DiffArgs {
    /// A checkpoint's id, or a prefix of it; by default the last run in this directory
    pub run: Option<String>,
    /// Print only each path and how it changed
    #[arg(long, group = "format")]
    pub name_status: bool,
    /// Print the number of changed lines in each file
    #[arg(long, group = "format")]
    pub stat: bool,
    /// Print JSON
    #[arg(long, group = "format")]
    pub json: bool,
    /// When to use colour
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    pub color: ColorChoice,
    /// Show only these paths and their descendants
    #[arg(last = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
}

#[derive(Args)]
pub struct RollbackArgs {
    /// A checkpoint's id, or a prefix of it; by default the last run in this directory
    pub run: Option<String>,
    /// Also restore paths that another process has changed, after saving them
    #[arg(long)]
    pub force: bool,
    /// Restore only these paths and their descendants
    #[arg(last = true, value_name = "PATH")]
    pub paths: Vec<PathBuf>,
}

#[derive(Subcommand)]
pub enum CheckpointsAction {
    /// List the checkpoints, newest first
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove the expired checkpoints, or the named ones
    Prune {
        /// A checkpoint's id, or a prefix of it
        #[arg(value_name = "RUN")]
        runs: Vec<String>,
        /// Remove every checkpoint that is not in use
        #[arg(long, conflicts_with = "runs")]
        all: bool,
    },
}
