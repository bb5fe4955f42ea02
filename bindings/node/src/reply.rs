//! Returns results, errors and panics to JavaScript, which throws the last two.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use napi::bindgen_prelude::{AsyncTask, Buffer, BufferSlice, External};
use napi::{Env, Task};
use napi_derive::napi;
use pinfold::{Error, FailedAction};
use pinfold_bindings::{describe_error, invalid_input};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::SYNTAX;
use crate::handle::{Handle, SharedObject};

/// The description of an error or a panic. See [`describe_error`].
pub struct Failure(pub Value);

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure(describe_error(&error, SYNTAX))
    }
}

pub(crate) fn os_error(
    operation: &str,
    path: Option<&Path>,
    cause: impl Into<std::io::Error>,
) -> Error {
    let action = path.map_or_else(|| operation.into(), |path| FailedAction::new(operation, path));
    Error::Os { action, cause: cause.into() }
}

/// A successful result, before its conversion on the JavaScript thread.
#[derive(Default)]
pub struct Output {
    json: Option<String>,
    text: Option<String>,
    bytes: Option<Vec<u8>>,
    object: Option<SharedObject>,
    owns_descriptors: bool,
}

impl Output {
    pub(crate) fn with_object(self, object: impl Any + Send + Sync) -> Output {
        Output { object: Some(Arc::new(object)), ..self }
    }

    pub(crate) fn from_object(object: impl Any + Send + Sync) -> Output {
        Output::default().with_object(object)
    }

    pub(crate) fn from_descriptor_owner(object: impl Any + Send + Sync) -> Output {
        Output { owns_descriptors: true, ..Output::from_object(object) }
    }
}

impl From<()> for Output {
    fn from((): ()) -> Output {
        Output::default()
    }
}

impl From<Value> for Output {
    fn from(value: Value) -> Output {
        Output { json: Some(value.to_string()), ..Output::default() }
    }
}

impl From<String> for Output {
    fn from(text: String) -> Output {
        Output { text: Some(text), ..Output::default() }
    }
}

impl From<Vec<u8>> for Output {
    fn from(bytes: Vec<u8>) -> Output {
        Output { bytes: Some(bytes), ..Output::default() }
    }
}

/// What every function of the addon returns.
#[napi(object, object_from_js = false)]
#[derive(Default)]
pub struct Reply {
    pub json: Option<String>,
    pub text: Option<String>,
    pub bytes: Option<Buffer>,
    pub handle: Option<External<Handle>>,
    pub failure: Option<String>,
}

impl From<Result<Output, Failure>> for Reply {
    fn from(result: Result<Output, Failure>) -> Reply {
        match result {
            Ok(Output { json, text, bytes, object, owns_descriptors }) => Reply {
                json,
                text,
                bytes: bytes.map(Buffer::from),
                handle: object.map(|object| Handle::create_external(object, owns_descriptors)),
                failure: None,
            },
            Err(Failure(view)) => Reply { failure: Some(view.to_string()), ..Reply::default() },
        }
    }
}

pub(crate) fn catch_panic<T>(work: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let reason = (payload.downcast_ref::<String>().map(String::as_str))
            .or(payload.downcast_ref::<&str>().copied());
        let text = format!("pinfold panicked: {}", reason.unwrap_or("no message"));
        Err(Failure(json!({ "kind": "internal", "text": text, "hints": [] })))
    })
}

/// Runs `work` on the JavaScript thread.
pub(crate) fn run_now<T: Into<Output>>(work: impl FnOnce() -> Result<T, Failure>) -> Reply {
    catch_panic(work).map(Into::into).into()
}

/// Runs `work` on libuv's thread pool, and returns a promise of its [`Reply`].
pub(crate) fn run_in_pool<T: Into<Output>>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> AsyncTask<PoolTask> {
    AsyncTask::new(PoolTask(Some(Box::new(|| work().map(Into::into)))))
}

/// Up to this size, bytes are copied to JavaScript. An external Buffer is freed only by a garbage
/// collection, so each call would fault in new pages. A larger copy would block the event loop.
const MAX_COPIED_SIZE: usize = 4 << 20;

type Work = Box<dyn FnOnce() -> Result<Output, Failure> + Send>;

pub struct PoolTask(Option<Work>);

impl Task for PoolTask {
    type Output = Result<Output, Failure>;
    type JsValue = Reply;

    fn compute(&mut self) -> napi::Result<Self::Output> {
        Ok(catch_panic(|| self.0.take().expect("libuv runs a task once")()))
    }

    fn resolve(&mut self, env: Env, mut result: Self::Output) -> napi::Result<Reply> {
        let is_small = |bytes: &mut Vec<u8>| bytes.len() <= MAX_COPIED_SIZE;
        let bytes = result.as_mut().ok().and_then(|output| output.bytes.take_if(is_small));
        let copy = bytes.map(|bytes| BufferSlice::copy_from(&env, bytes)?.into_buffer(&env));
        let reply = Reply::from(result);
        Ok(Reply { bytes: copy.transpose()?.or(reply.bytes), ..reply })
    }
}

/// Parses an argument that `encodeJson` in `lib/json.ts` produced.
pub(crate) fn parse_json<T: DeserializeOwned>(json: &str) -> pinfold::Result<T> {
    serde_json::from_str(json).map_err(|error| invalid_input(format!("invalid argument: {error}")))
}

/// Lets the tests check that a panic becomes an exception.
#[cfg(debug_assertions)]
#[napi]
pub fn panic_in_pool() -> AsyncTask<PoolTask> {
    run_in_pool::<()>(|| panic!("requested by a test"))
}
