//! The `pinfold` command. It uses the library's public API alone.

mod args;
mod checkpoint;
mod doctor;
mod flags;
mod inspect;
mod journal;
mod learn;
mod limits;
mod manual;
mod output;
mod run;
mod status;
mod usage;

use std::process::ExitCode;

use clap::Parser;

use self::args::Action;

/// The status for a negative result: a denied access, a warning or an invalid journal.
const EXIT_NEGATIVE: u8 = 1;
/// The status for a failure of pinfold itself, as in `env` and `timeout`.
const EXIT_FAILED: u8 = 125;

/// The exit status, or the error with which the subcommand failed.
type Outcome = pinfold::Result<u8>;

fn main() -> ExitCode {
    pinfold::init();
    pinfold::init_wrapper();
    let outcome = Action::try_parse().map_or_else(usage::report_usage_error, run_subcommand);
    ExitCode::from(outcome.unwrap_or_else(|error| {
        output::print_diagnostic(error.render(pinfold::Syntax::CommandLine));
        EXIT_FAILED
    }))
}

fn run_subcommand(action: Action) -> Outcome {
    match action {
        Action::Run(args) => run::run_command(*args),
        Action::Check(args) => inspect::run_check(args),
        Action::Why(args) => inspect::run_why(args),
        Action::Doctor(args) => doctor::run_doctor(args),
        Action::Diff(args) => checkpoint::show_diff(args),
        Action::Rollback(args) => checkpoint::roll_back(args),
        Action::Checkpoints(action) => checkpoint::manage_checkpoints(action),
        Action::Journal(action) => journal::run_journal(action),
        Action::Completions { shell } => manual::print_completions(shell),
        Action::Man => manual::print_man_page(),
    }
}
