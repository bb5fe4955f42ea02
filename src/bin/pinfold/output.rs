//! Writing to the standard streams, either of which may be closed or full.

use std::fmt::Display;
use std::io::{self, Write};

use pinfold::{Error, FailedAction, Result};

/// Prints `message` to stderr in one write, so that the command's output cannot interleave.
pub fn print_diagnostic(message: impl Display) {
    let _ = io::stderr().write_all(format!("pinfold: {message}\n").as_bytes());
}

pub fn print_stdout(text: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    check_stdout_write(stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()))
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    let json = serde_json::to_string_pretty(value)
        .map_err(|error| os_error("write JSON", error.into()))?;
    print_stdout(format!("{}\n", pinfold::printable_json(&json)))
}

/// Checks a write to stdout. On `EPIPE`, terminates with `SIGPIPE`, as other Unix filters do.
pub fn check_stdout_write(result: io::Result<()>) -> Result<()> {
    if result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        pinfold::raise(libc::SIGPIPE);
    }
    result.map_err(|cause| os_error("write to the standard output", cause))
}

pub fn os_error(action: impl Into<FailedAction>, cause: io::Error) -> Error {
    Error::Os { action: action.into(), cause }
}
