//! The functions behind `readJournal` and `verifyJournal`.

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use napi::bindgen_prelude::{AsyncTask, External};
use napi_derive::napi;
use pinfold::journal::VerifyError;
use pinfold_bindings::{Text, journal};
use serde_json::Value;

use crate::SYNTAX;
use crate::handle::Handle;
use crate::reply::{Failure, Output, PoolTask, parse_json, run_in_pool};

const RECORDS_PER_BATCH: usize = 512;

type Records = Box<dyn Iterator<Item = Result<Value, VerifyError>> + Send>;

struct JournalReader {
    path: Text,
    records: Mutex<std::iter::Peekable<Records>>,
}

fn to_failure(error: VerifyError, path: impl AsRef<Path>) -> Failure {
    Failure(journal::describe_verify_error(error, path.as_ref(), SYNTAX))
}

#[napi]
pub fn open_journal(path: String) -> AsyncTask<PoolTask> {
    run_in_pool(move || {
        let path: Text = parse_json(&path)?;
        let records =
            journal::read_records(path.as_ref()).map_err(|error| to_failure(error, &path))?;
        let records = Mutex::new((Box::new(records) as Records).peekable());
        Ok(Output::from_object(JournalReader { path, records }))
    })
}

/// Returns the next records, or none at the end. The records before an error are returned first.
#[napi]
pub fn read_records(reader: &External<Handle>) -> AsyncTask<PoolTask> {
    let reader = reader.get::<JournalReader>();
    run_in_pool(move || {
        let reader = reader?;
        let mut records = reader.records.lock().unwrap_or_else(PoisonError::into_inner);
        let first = records.next().transpose().map_err(|error| to_failure(error, &reader.path))?;
        let others = std::iter::from_fn(|| records.next_if(Result::is_ok)?.ok());
        Ok(first.into_iter().chain(others).take(RECORDS_PER_BATCH).collect::<Value>())
    })
}

#[napi]
pub fn verify_journal(path: String, head: Option<String>) -> AsyncTask<PoolTask> {
    run_in_pool(move || {
        let path: Text = parse_json(&path)?;
        journal::verify(path.as_ref(), head.as_deref()).map_err(|error| to_failure(error, &path))
    })
}
