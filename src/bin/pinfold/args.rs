//! The command line. The help, the manual page and the completions are generated from it.
//!
//! clap shows doc comments to the user, and one on a struct would replace its subcommand's.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueHint};
use pinfold::Access;

use crate::checkpoint::args::{
    CheckpointFlags, CheckpointsAction, DIFF_EXAMPLES, DiffArgs, ROLLBACK_EXAMPLES, RollbackArgs,
};
use crate::flags::{HostFlags, PolicyFlags, choice_parser, parse_duration, parse_size};
use crate::status::StatusFlags;

const EXAMPLES: &str = "\
Examples:
  pinfold run --read src --write out/ -- cc -o out/hello src/hello.c
  pinfold run --write . --deny .env --profile rust -- cargo test
  pinfold why write .env --write . --deny .env
  pinfold doctor";

const RUN_EXAMPLES: &str = "\
Examples:
  pinfold run --read src --write out/ -- cc -o out/hello src/hello.c
  pinfold run --write . --deny .env --deny-write .git/hooks -- bash
  pinfold run --write . --profile node --net on -- npm install
  pinfold run --policy job.toml --journal run.jsonl --timeout 10m -- make
  pinfold run --read . --explain -- ./configure
  pinfold run --write . --allow-host '*' --learn job.toml -- make

Exit status:
  The command's exit status or terminating signal, except:
  124  the command timed out
  125  pinfold refused or failed
  126  the command cannot be executed
  127  the command was not found";

const CHECK_EXAMPLES: &str = "\
Examples:
  pinfold check --policy job.toml --strict
  pinfold check --write . --profile git";

const WHY_EXAMPLES: &str = "\
Examples:
  pinfold why read ~/.ssh/config --policy job.toml
  pinfold why write .ENV --write . --deny .env";

const SHOW_EXAMPLES: &str = "\
Examples:
  pinfold journal show run.jsonl --run last
  pinfold journal show run.jsonl --event fs.denied,net

Exit status:
  1  the journal is invalid, or no event matches --run and --event";

const DOCTOR_EXAMPLES: &str = "\
Examples:
  pinfold doctor
  pinfold doctor --apparmor | sudo tee /etc/apparmor.d/pinfold
  sudo apparmor_parser -r /etc/apparmor.d/pinfold";

const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  pinfold completions bash > ~/.local/share/bash-completion/completions/pinfold
  pinfold completions fish > ~/.config/fish/completions/pinfold.fish";

/// Run a command with access to only the files that you allow
#[derive(Parser)]
#[command(name = "pinfold", bin_name = "pinfold", version, after_help = EXAMPLES, defer = true)]
pub enum Action {
    /// Run a command in a sandbox
    #[command(after_help = RUN_EXAMPLES)]
    Run(Box<Run>),
    /// Check a policy and print what it allows, without running anything
    #[command(after_help = CHECK_EXAMPLES)]
    Check(Check),
    /// Show which rule decides an access to a path; exit 0 if allowed, 1 if denied
    #[command(after_help = WHY_EXAMPLES)]
    Why(Why),
    /// Show which sandbox features work on this host, and how to enable the rest
    #[command(after_help = DOCTOR_EXAMPLES)]
    Doctor(Doctor),
    /// Show what a run with --checkpoint changed
    #[command(after_help = DIFF_EXAMPLES)]
    Diff(DiffArgs),
    /// Undo a run with --checkpoint
    #[command(after_help = ROLLBACK_EXAMPLES)]
    Rollback(RollbackArgs),
    /// List or remove checkpoints
    #[command(subcommand)]
    Checkpoints(CheckpointsAction),
    /// Verify or print an audit log written by --journal
    #[command(subcommand)]
    Journal(JournalAction),
    /// Print a shell completion script
    #[command(after_help = COMPLETIONS_EXAMPLES)]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    #[command(after_help = "Examples:\n  pinfold man | man -l -")]
    Man,
}

#[derive(Args)]
#[group(skip)]
pub struct Run {
    /// The program, which is looked up on PATH, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
    /// Run the command in DIR; relative paths in other flags are not affected
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub cwd: Option<PathBuf>,
    /// Pass NAME to the program as its zeroth argument
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    pub arg0: Option<OsString>,
    /// Append an audit log of allowed paths, denials and commands to FILE
    #[arg(long, value_name = "FILE")]
    pub journal: Option<PathBuf>,
    /// Start the command without waiting for the journal to reach the disk
    #[arg(long, requires = "journal")]
    pub no_journal_sync: bool,
    /// After the run, list denied accesses and the flags that would allow them
    #[arg(long)]
    pub explain: bool,
    /// After the run, write to FILE the narrowest policy that covers what the command used
    #[arg(long, value_name = "FILE")]
    pub learn: Option<PathBuf>,
    #[command(flatten)]
    pub policy: PolicyFlags,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub checkpoint: CheckpointFlags,
    #[command(flatten)]
    pub status: StatusFlags,
    #[command(flatten)]
    pub host: HostFlags,
}

#[derive(Args)]
#[group(skip)]
#[command(next_help_heading = "Limits")]
pub struct Limits {
    /// Kill the command and all its descendants after TIME, such as 30s or 1h30m
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    /// Kill the command if it, its descendants and its temporary files use more memory than SIZE, such as 512M or 4G
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_memory: Option<u64>,
    /// Limit the address space of each process, including unused mappings
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_address_space: Option<u64>,
    /// Limit the CPU time of each process, rounded up to seconds
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub max_cpu: Option<Duration>,
    /// Limit the number of concurrent processes and threads
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub max_processes: Option<u64>,
    /// Limit the size of each file that the command writes
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_file_size: Option<u64>,
}

#[derive(Args)]
pub struct Check {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Exit 1 if there is a warning
    #[arg(long)]
    pub strict: bool,
    #[command(flatten)]
    pub policy: PolicyFlags,
    #[command(flatten)]
    pub host: HostFlags,
}

#[derive(Args)]
pub struct Why {
    /// The type of access to check
    #[arg(value_parser = choice_parser(Access::ALL, Access::name))]
    pub access: Access,
    /// The path, which need not exist; for connect, also HOST[:PORT]
    pub path: PathBuf,
    #[command(flatten)]
    pub policy: PolicyFlags,
    #[command(flatten)]
    pub host: HostFlags,
}

#[derive(Args)]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Print an AppArmor profile that lets this executable use user namespaces
    #[arg(long, conflicts_with_all = ["json", "bwrap"])]
    pub apparmor: bool,
    /// Test this bubblewrap executable instead of the installed one
    #[arg(long, value_name = "PATH")]
    pub bwrap: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum JournalAction {
    /// Verify the hash chain and print the last hash (the head); exit 1 if invalid
    Verify {
        /// The journal file
        file: PathBuf,
        /// Also require a line with this hash, as printed by an earlier verify
        #[arg(long, value_name = "HASH")]
        head: Option<String>,
    },
    /// Print each event on a line, without checking the chain
    #[command(after_help = SHOW_EXAMPLES)]
    Show(ShowArgs),
}

#[derive(Args)]
pub struct ShowArgs {
    /// The journal file
    pub file: PathBuf,
    /// Print only the run whose id begins with ID, or with `last` the last run that began
    #[arg(long, value_name = "ID")]
    pub run: Option<String>,
    /// Print only these events, such as fs.denied; a prefix such as net selects its group
    #[arg(long, value_name = "EVENT", value_delimiter = ',')]
    pub event: Vec<String>,
    /// Print each pin of the baseline, instead of one line for all of them
    #[arg(long)]
    pub all: bool,
}
