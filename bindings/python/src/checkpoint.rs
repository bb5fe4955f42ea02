//! Checkpoint stores, recordings, diffs and rollbacks.

use pinfold::{Syntax, checkpoint};
use pinfold_bindings::checkpoint::{StoreOptions, describe_failure, roll_back};
use pyo3::prelude::*;
use serde_json::json;

use crate::call::{DetachOnDrop, call_detached};
use crate::value::{Json, OsText};

#[pyclass(frozen, module = "pinfold._native")]
pub struct Store(pub checkpoint::Store);

#[pymethods]
impl Store {
    #[new]
    fn new(py: Python<'_>, options: Json) -> PyResult<Store> {
        call_detached(py, || Ok(Store(options.parse::<StoreOptions>()?.build()?)))
    }

    fn get_directory(&self) -> &std::path::Path {
        self.0.directory()
    }

    fn begin(&self, py: Python<'_>, directory: OsText, description: OsText) -> PyResult<Recording> {
        call_detached(py, || Ok(Recording(self.0.begin(directory, description.0)?.into())))
    }

    fn list_checkpoints(&self, py: Python<'_>) -> PyResult<Vec<Checkpoint>> {
        call_detached(py, || Ok(self.0.list()?.into_iter().map(Checkpoint).collect()))
    }

    fn get(&self, py: Python<'_>, id: &str) -> PyResult<Checkpoint> {
        call_detached(py, || Ok(Checkpoint(self.0.get(id)?)))
    }

    fn find_latest(&self, py: Python<'_>, directory: OsText) -> PyResult<Option<Checkpoint>> {
        call_detached(py, || Ok(self.0.latest(directory)?.map(Checkpoint)))
    }

    fn prune(&self, py: Python<'_>) -> PyResult<usize> {
        call_detached(py, || Ok(self.0.prune()?))
    }
}

#[pyclass(frozen, module = "pinfold._native")]
pub struct Recording(pub DetachOnDrop<checkpoint::Recording>);

#[pymethods]
impl Recording {
    fn get_id(&self) -> &str {
        self.0.id()
    }

    fn get_failure(&self) -> Json {
        Json(describe_failure(&self.0))
    }

    fn finish(&self, py: Python<'_>) -> PyResult<Checkpoint> {
        call_detached(py, || Ok(Checkpoint(self.0.finish()?)))
    }
}

#[pyclass(frozen, module = "pinfold._native")]
pub struct Checkpoint(checkpoint::Checkpoint);

#[pymethods]
impl Checkpoint {
    fn describe(&self) -> Json {
        Json(json!(self.0))
    }

    fn diff(&self, py: Python<'_>) -> PyResult<Diff> {
        call_detached(py, || Ok(Diff(self.0.diff()?)))
    }

    fn roll_back(&self, py: Python<'_>, options: Json) -> PyResult<Json> {
        call_detached(py, || Ok(Json(roll_back(&self.0, options.0, Syntax::Python)?)))
    }

    fn remove(&self, py: Python<'_>) -> PyResult<()> {
        call_detached(py, || Ok(self.0.clone().remove()?))
    }
}

#[pyclass(frozen, module = "pinfold._native")]
pub struct Diff(checkpoint::Diff);

#[pymethods]
impl Diff {
    fn list_changes(&self, py: Python<'_>) -> PyResult<Json> {
        call_detached(py, || Ok(Json(json!(self.0.changes()))))
    }

    fn read_before(&self, py: Python<'_>, index: usize) -> PyResult<Option<Vec<u8>>> {
        call_detached(py, || Ok(self.0.read_before(&self.0.changes()[index])?))
    }

    fn read_after(&self, py: Python<'_>, index: usize) -> PyResult<Option<Vec<u8>>> {
        call_detached(py, || Ok(self.0.read_after(&self.0.changes()[index])?))
    }
}
