//! Formats clap's usage errors like pinfold's other messages.

use std::ffi::OsString;
use std::path::Path;

use clap::Subcommand;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use pinfold::printable;

use crate::args::Action;
use crate::output::{print_diagnostic, print_stdout};
use crate::status::report_usage_status;
use crate::{EXIT_FAILED, Outcome};

pub fn report_usage_error(mut error: clap::Error) -> Outcome {
    if !error.use_stderr() {
        return print_stdout(error.to_string()).map(|()| 0);
    }
    escape_context(&mut error);
    let text = error.to_string();
    let message = match error.kind() {
        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            format!("a subcommand is needed\n\n{}", text.trim_end())
        }
        _ => {
            let lines = text.trim_start_matches("error: ").lines().map(str::trim);
            lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join("\n  ")
        }
    };
    let subcommand = std::env::args_os().nth(1).unwrap_or_default();
    match subcommand.to_str().is_some_and(Action::has_subcommand) {
        true => print_diagnostic(&message),
        false => print_diagnostic(format!(
            "{message}\n  To run a command: pinfold run --read . -- COMMAND"
        )),
    }
    report_usage_status(&message).map(|()| EXIT_FAILED)
}

/// Escapes control characters in the arguments that clap repeats in `error`.
fn escape_context(error: &mut clap::Error) {
    let escape = |text: &str| printable(text).to_string();
    let quoted = error.context().filter_map(|(kind, value)| match value {
        ContextValue::String(text) => Some((kind, ContextValue::String(escape(text)))),
        _ => None,
    });
    for (kind, value) in quoted.collect::<Vec<_>>() {
        error.insert(kind, value);
    }
    // These tips repeat the argument unescaped, and suggest running a mistyped flag as the command.
    error.remove(ContextKind::Suggested);
}

/// Returns an error message if `command` appears to begin with a flag's second path. With
/// `--deny keys/*`, the glob's second match would be executed with the later flags as arguments.
pub fn detect_stray_path(command: &[OsString]) -> Option<String> {
    let separator_count = command.iter().filter(|argument| *argument == "--").count();
    let lacks_leading_separator =
        std::env::args_os().filter(|argument| argument == "--").count() == separator_count;
    (separator_count > 0
        && lacks_leading_separator
        && Path::new(&command[0]).symlink_metadata().is_ok())
    .then(|| {
        format!(
            "{} precedes `--`, but is not the value of a flag\n  \
             Give each path its own flag, as in --read A --read B, and quote a pattern.\n  \
             If it is the command, put `--` before it.",
            printable(&command[0])
        )
    })
}
