//! `--status-fd` and `--status-file`.

use std::path::PathBuf;

use clap::{Args, CommandFactory};
use pinfold::{PolicyError, Result, RunStatus, StatusWriter, Syntax};

use crate::args::Action;

#[derive(Args)]
#[group(skip)]
#[command(next_help_heading = "Status")]
pub struct StatusFlags {
    /// Write the run's result as JSON to the inherited descriptor N
    #[arg(long, value_name = "N", conflicts_with = "status_file")]
    #[arg(value_parser = clap::value_parser!(i32).range(3..))]
    status_fd: Option<i32>,
    /// Write the run's result as JSON to FILE, which the command cannot change
    #[arg(long, value_name = "FILE")]
    status_file: Option<PathBuf>,
}

impl StatusFlags {
    pub fn open_writer(&self) -> Result<Option<StatusWriter>> {
        let fd_writer = self.status_fd.map(StatusWriter::from_inherited_fd);
        fd_writer.or_else(|| self.status_file.as_ref().map(StatusWriter::create)).transpose()
    }
}

/// Reports a usage error to the status channel, if its flag precedes the invalid argument.
pub fn report_usage_status(message: &str) -> Result<()> {
    let matches = Action::command().ignore_errors(true).try_get_matches();
    let Some(run) = matches.as_ref().ok().and_then(|matches| matches.subcommand_matches("run"))
    else {
        return Ok(());
    };
    let flags = StatusFlags {
        status_fd: run.get_one("status_fd").copied(),
        status_file: run.get_one("status_file").cloned(),
    };
    let status = RunStatus::new(Err(&PolicyError::new(message).into()), Syntax::CommandLine);
    flags.open_writer()?.map_or(Ok(()), |writer| writer.write(&status))
}
