//! Calls the crate without the GIL, and converts its errors and panics to exceptions.

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pinfold::Syntax;
use pinfold_bindings::describe_error;
use pyo3::prelude::*;
use serde_json::{Value, json};

use crate::value::to_python;

/// An error in the form of [`describe_error`].
#[derive(Clone, Debug)]
pub struct Failure(pub Value);

impl<E: Into<pinfold::Error>> From<E> for Failure {
    fn from(error: E) -> Failure {
        Failure(describe_error(&error.into(), Syntax::Python))
    }
}

impl Failure {
    pub fn new(kind: &str, message: String, errno: Option<i32>) -> Failure {
        Failure(json!({ "kind": kind, "message": message, "text": message, "errno": errno }))
    }

    pub fn from_io(action: &str, error: impl Into<std::io::Error>) -> Failure {
        let error = error.into();
        Failure::new("os", format!("cannot {action}: {error}"), error.raw_os_error())
    }
}

impl From<Failure> for PyErr {
    fn from(Failure(details): Failure) -> PyErr {
        Python::attach(|py| {
            call_error_function(py, "create_error", &details)
                .map_or_else(|error| error, PyErr::from_value)
        })
    }
}

/// Calls the function `name` of `pinfold._errors` with `argument`.
pub fn call_error_function<'py>(
    py: Python<'py>,
    name: &str,
    argument: &Value,
) -> PyResult<Bound<'py, PyAny>> {
    py.import("pinfold._errors")?.call_method1(name, (to_python(py, argument)?,))
}

/// Runs `work` without the GIL. A panic becomes an `InternalError`: PyO3's own `PanicException`
/// is not an `Exception`, so it would end a worker that handles only those.
pub fn call_detached<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, Failure> + Send,
) -> PyResult<T> {
    let result = py.detach(|| catch_unwind(AssertUnwindSafe(work))).unwrap_or_else(|payload| {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Failure::new("internal", format!("pinfold panicked: {message}"), None))
    });
    Ok(result?)
}

/// Lets the tests observe a panic.
#[cfg(debug_assertions)]
#[pyfunction]
pub fn trigger_panic(py: Python<'_>, message: &str) -> PyResult<()> {
    call_detached(py, || panic!("{message}"))
}

/// A value whose drop can block, and therefore runs without the GIL.
pub struct DetachOnDrop<T: Send>(Option<T>);

impl<T: Send> From<T> for DetachOnDrop<T> {
    fn from(value: T) -> DetachOnDrop<T> {
        DetachOnDrop(Some(value))
    }
}

impl<T: Send> Deref for DetachOnDrop<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("the value is present until the drop")
    }
}

impl<T: Send> Drop for DetachOnDrop<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        Python::try_attach(|py| py.detach(|| drop(value)));
    }
}

/// Ignores poisoning: a panic has already been raised as an exception.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
