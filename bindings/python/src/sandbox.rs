//! A sandbox, and its diagnostics.

use std::path::PathBuf;

use pinfold::Syntax;
use pinfold_bindings::{SandboxOptions, describe_diagnosis, describe_report, describe_verdict};
use pyo3::prelude::*;

use crate::call::{DetachOnDrop, call_detached};
use crate::checkpoint::Recording;
use crate::guard::Guard;
use crate::policy::Policy;
use crate::value::{Json, OsText};

#[pyclass(frozen, module = "pinfold._native")]
pub struct Sandbox(pub DetachOnDrop<pinfold::Sandbox>);

#[pymethods]
impl Sandbox {
    /// `directory` contains the bundled executables.
    #[new]
    fn new(
        py: Python<'_>,
        policy: &Policy,
        options: Json,
        directory: PathBuf,
    ) -> PyResult<Sandbox> {
        call_detached(py, || {
            let options: SandboxOptions = options.parse()?;
            let sandbox =
                options.build(policy.0.clone().freeze()?, &directory.join("pinfold-stage"))?;
            Ok(Sandbox(sandbox.wrapper(directory.join("pinfold")).into()))
        })
    }

    fn with_policy(&self, py: Python<'_>, policy: &Policy) -> PyResult<Sandbox> {
        call_detached(py, || Ok(Sandbox(self.0.with_grants(policy.0.clone().freeze()?).into())))
    }

    fn with_checkpoint(&self, recording: &Recording) -> Sandbox {
        Sandbox(self.0.clone().checkpoint(&recording.0).into())
    }

    fn guard(&self, py: Python<'_>) -> PyResult<Guard> {
        call_detached(py, || Ok(Guard(self.0.guard()?.into())))
    }

    fn check(&self, py: Python<'_>) -> PyResult<Json> {
        call_detached(py, || Ok(Json(describe_report(&self.0.check()?, Syntax::Python))))
    }

    fn check_access(&self, py: Python<'_>, access: &str, path: OsText) -> PyResult<Json> {
        call_detached(py, || {
            let verdict = self.0.check_access(access.parse()?, path)?;
            Ok(Json(describe_verdict(&verdict, Syntax::Python)))
        })
    }

    fn doctor(&self, py: Python<'_>) -> PyResult<Json> {
        call_detached(py, || Ok(Json(describe_diagnosis(&self.0.doctor(), Syntax::Python))))
    }
}
