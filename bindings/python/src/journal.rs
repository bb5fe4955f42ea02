//! Reading and verifying a journal file.

use std::sync::Mutex;

use pinfold::Syntax;
use pinfold::journal::VerifyError;
use pinfold_bindings::journal::{describe_verify_error, read_records, verify};
use pyo3::prelude::*;
use serde_json::Value;

use crate::call::{Failure, call_detached, lock};
use crate::value::{Json, OsText};

fn to_failure(error: VerifyError, path: &OsText) -> Failure {
    Failure(describe_verify_error(error, path.as_ref(), Syntax::Python))
}

#[pyclass(frozen, module = "pinfold._native")]
pub struct JournalReader {
    path: OsText,
    records: Mutex<Box<dyn Iterator<Item = Result<Value, VerifyError>> + Send>>,
}

#[pymethods]
impl JournalReader {
    #[new]
    fn new(py: Python<'_>, path: OsText) -> PyResult<JournalReader> {
        call_detached(py, || {
            let records = read_records(path.as_ref()).map_err(|error| to_failure(error, &path))?;
            Ok(JournalReader { path, records: Mutex::new(Box::new(records)) })
        })
    }

    fn read_record(&self, py: Python<'_>) -> PyResult<Option<Json>> {
        call_detached(py, || {
            let record = lock(&self.records).next().transpose();
            Ok(record.map_err(|error| to_failure(error, &self.path))?.map(Json))
        })
    }
}

#[pyfunction]
pub fn verify_journal(py: Python<'_>, path: OsText, head: Option<&str>) -> PyResult<Json> {
    call_detached(py, || {
        verify(path.as_ref(), head).map(Json).map_err(|error| to_failure(error, &path))
    })
}
