//! Reading and verifying a journal file.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use pinfold::journal::{self, VerifyError};
use pinfold::{Error, FailedAction, Syntax, printable};
use serde_json::{Value, json};

use crate::text::encode_text;
use crate::views::describe_error;

/// Opens the journal at `path`, and iterates over its records without verifying them.
pub fn read_records(
    path: &Path,
) -> Result<impl Iterator<Item = Result<Value, VerifyError>> + Send + use<>, VerifyError> {
    let records = journal::records(BufReader::new(File::open(path)?));
    Ok(records.map(|record| record.map(|record| json!(record))))
}

/// Verifies the hash chain of the journal at `path`, and that a line has the hash `head`.
pub fn verify(path: &Path, head: Option<&str>) -> Result<Value, VerifyError> {
    let verified = journal::verify(BufReader::new(File::open(path)?), head)?;
    Ok(json!({ "events": verified.events, "head": verified.head, "torn_tail": verified.torn_tail }))
}

/// Like [`describe_error`]. The kind is `journal`, or `os` if `path` cannot be read.
pub fn describe_verify_error(error: VerifyError, path: &Path, syntax: Syntax) -> Value {
    let message = format!("{}: {error}", printable(path));
    let line = match error {
        VerifyError::Io(cause) => {
            let action = FailedAction::new("read the journal", path);
            return describe_error(&Error::Os { action, cause }, syntax);
        }
        VerifyError::Broken { line, .. } => Some(line),
        _ => None,
    };
    json!({
        "kind": "journal",
        "message": message,
        "hints": [],
        "text": message,
        "path": encode_text(path),
        "line": line,
    })
}
