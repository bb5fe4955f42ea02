//! An unfrozen policy.

use pinfold::Syntax;
use pinfold_bindings::build_policy;
use pyo3::prelude::*;

use crate::call::call_detached;
use crate::value::{Json, OsText};

#[pyclass(frozen, module = "pinfold._native")]
pub struct Policy(pub pinfold::Policy);

#[pymethods]
impl Policy {
    #[new]
    fn new(py: Python<'_>, keys: Json) -> PyResult<Policy> {
        call_detached(py, || Ok(Policy(build_policy(keys.0, Syntax::Python)?)))
    }

    #[staticmethod]
    fn from_file(py: Python<'_>, path: OsText) -> PyResult<Policy> {
        call_detached(py, || Ok(Policy(pinfold::Policy::from_file(path)?)))
    }

    #[staticmethod]
    fn from_toml(py: Python<'_>, text: &str) -> PyResult<Policy> {
        call_detached(py, || Ok(Policy(pinfold::Policy::from_toml(text)?)))
    }

    #[staticmethod]
    fn from_bytes(py: Python<'_>, data: &[u8]) -> PyResult<Policy> {
        call_detached(py, || Ok(Policy(pinfold::Policy::from_bytes(data)?)))
    }

    fn to_toml(&self, py: Python<'_>) -> PyResult<String> {
        call_detached(py, || Ok(self.0.to_toml()?))
    }

    fn to_bytes(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        call_detached(py, || Ok(self.0.to_bytes()))
    }

    fn merge(&self, other: &Policy) -> Policy {
        Policy(self.0.clone().merge(other.0.clone()))
    }

    fn within(&self, outer: &Policy) -> Policy {
        Policy(self.0.clone().within(outer.0.clone()))
    }
}
