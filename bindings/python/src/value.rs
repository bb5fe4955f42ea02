//! Conversions between Python objects and the JSON values of `pinfold_bindings`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use pinfold::Syntax;
use pinfold_bindings::{Text, encode_text, parse};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyMapping, PyString};
use pyo3::{IntoPyObjectExt, intern};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::call::Failure;

/// Deeper than any valid option. It stops a list that contains itself.
const MAX_DEPTH: usize = 8;

/// A `str`, `bytes` or `os.PathLike` argument.
pub struct OsText(pub OsString);

impl<'py> FromPyObject<'_, 'py> for OsText {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<OsText> {
        let py = object.py();
        if object.is_instance_of::<PyString>() {
            object.extract().map(OsText)
        } else if let Ok(bytes) = object.cast::<PyBytes>() {
            Ok(OsText(OsStr::from_bytes(bytes.as_bytes()).into()))
        } else if let Some(method) = object.getattr_opt(intern!(py, "__fspath__"))? {
            let path = method.call0()?;
            match path.cast::<PyBytes>() {
                Ok(bytes) => Ok(OsText(OsStr::from_bytes(bytes.as_bytes()).into())),
                Err(_) => path.extract().map(OsText),
            }
        } else {
            let name = object.get_type().name()?;
            Err(PyTypeError::new_err(format!("expected str, bytes or os.PathLike, not {name}")))
        }
    }
}

impl AsRef<Path> for OsText {
    fn as_ref(&self) -> &Path {
        self.0.as_ref()
    }
}

/// A JSON value, as an argument or a result.
pub struct Json(pub Value);

impl Json {
    /// Deserializes a dict of options.
    pub fn parse<T: DeserializeOwned>(self) -> Result<T, Failure> {
        Ok(parse(self.0, Syntax::Python)?)
    }
}

impl<'py> FromPyObject<'_, 'py> for Json {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Json> {
        from_python(&object, 0).map(Json)
    }
}

impl<'py> IntoPyObject<'py> for Json {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &self.0)
    }
}

fn from_python(object: &Bound<'_, PyAny>, depth: usize) -> PyResult<Value> {
    if depth > MAX_DEPTH {
        return Err(PyValueError::new_err(format!("an option is nested over {MAX_DEPTH} deep")));
    }
    Ok(if object.is_none() {
        Value::Null
    } else if let Ok(flag) = object.cast::<PyBool>() {
        flag.is_true().into()
    } else if object.is_instance_of::<PyInt>() {
        object
            .extract::<u64>()
            .map(Value::from)
            .or_else(|_| object.extract::<i64>().map(Value::from))?
    } else if let Ok(number) = object.cast::<PyFloat>() {
        // JSON would turn these into null, which means that the option is absent.
        let not_finite = || PyValueError::new_err(format!("{number} is not a finite number"));
        serde_json::Number::from_f64(number.value()).ok_or_else(not_finite)?.into()
    } else if !object.is_instance_of::<PyString>()
        && let Ok(mapping) = object.cast::<PyMapping>()
    {
        let entries = mapping.items()?.into_iter();
        let convert = |entry: Bound<'_, PyAny>| {
            let (key, value): (String, Bound<'_, PyAny>) = entry.extract()?;
            Ok((key, from_python(&value, depth + 1)?))
        };
        Value::Object(entries.map(convert).collect::<PyResult<_>>()?)
    } else if !object.is_instance_of::<PyString>()
        && !object.is_instance_of::<PyBytes>()
        && !object.hasattr(intern!(object.py(), "__fspath__"))?
        && let Ok(items) = object.try_iter()
    {
        items.map(|item| from_python(&item?, depth + 1)).collect::<PyResult<_>>()?
    } else {
        encode_text(object.extract::<OsText>()?.0)
    })
}

/// Converts `value`. An OS string that is not UTF-8 is decoded as `os.fsdecode` does.
pub fn to_python<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::Null => Ok(py.None().into_bound(py)),
        Value::Bool(flag) => flag.into_bound_py_any(py),
        Value::Number(number) => match number.as_i128() {
            Some(integer) => integer.into_bound_py_any(py),
            None => number.as_f64().into_bound_py_any(py),
        },
        Value::String(text) => text.into_bound_py_any(py),
        Value::Array(items) => {
            let items = items.iter().map(|item| to_python(py, item));
            Ok(PyList::new(py, items.collect::<PyResult<Vec<_>>>()?)?.into_any())
        }
        Value::Object(entries) => {
            if entries.len() == 1
                && let Ok(Text(text)) = Text::deserialize(value)
            {
                return text.into_bound_py_any(py);
            }
            let dict = PyDict::new(py);
            for (key, value) in entries {
                dict.set_item(key, to_python(py, value)?)?;
            }
            Ok(dict.into_any())
        }
    }
}
