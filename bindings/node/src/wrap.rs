//! The functions behind `Sandbox.wrap` and `parseRunStatus`.

use std::ffi::OsString;
use std::os::fd::RawFd;

use napi::bindgen_prelude::{AsyncTask, External};
use napi_derive::napi;
use pinfold::checkpoint::Store;
use pinfold::{Result, RunStatus, Wrapped};
use pinfold_bindings::{Text, invalid_input, parse};
use serde::Deserialize;
use serde_json::json;

use crate::SYNTAX;
use crate::handle::Handle;
use crate::jail::CommandRequest;
use crate::reply::{PoolTask, Reply, catch_panic, parse_json, run_in_pool, run_now};
use crate::sandbox::SandboxState;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct WrapOptions {
    status_fd: Option<RawFd>,
    status_file: Option<Text>,
    pass_fds: Vec<RawFd>,
    inherit_cwd: bool,
}

impl WrapOptions {
    fn apply(self, wrapped: Wrapped) -> Result<Wrapped> {
        let wrapped = match (self.status_fd, self.status_file) {
            (None, None) => wrapped,
            (Some(number), None) => wrapped.status_fd(number),
            (None, Some(path)) => wrapped.status_file(path.0),
            _ => return Err(invalid_input("`statusFd` and `statusFile` cannot both be set")),
        };
        let wrapped = self.pass_fds.into_iter().fold(wrapped, Wrapped::pass_fd);
        Ok(if self.inherit_cwd { wrapped.inherit_cwd() } else { wrapped })
    }
}

/// Returns the argv, and the variables to add to its environment.
#[napi]
pub fn wrap_command(
    sandbox: &External<Handle>,
    request: String,
    options: String,
    store: Option<&External<Handle>>,
) -> AsyncTask<PoolTask> {
    let store = store.map(|store| store.get::<Store>()).transpose();
    let command = catch_panic(|| {
        let sandbox = &sandbox.get::<SandboxState>()?.sandbox;
        Ok(parse_json::<CommandRequest>(&request)?.build_command(sandbox)?.0)
    });
    run_in_pool(move || {
        let options: WrapOptions = parse(parse_json(&options)?, SYNTAX)?;
        let mut wrapped = options.apply(command?.wrap()?.syntax(SYNTAX))?;
        if let Some(store) = store? {
            wrapped = wrapped.checkpoint(&store);
        }
        let argv = wrapped.argv()?.iter().map(require_utf8).collect::<Result<Vec<_>>>()?;
        let env = wrapped
            .env()
            .iter()
            .map(|(name, value)| Ok([require_utf8(name)?, require_utf8(value)?]));
        Ok(json!({ "argv": argv, "env": env.collect::<Result<Vec<_>>>()? }))
    })
}

fn require_utf8(text: &OsString) -> Result<String> {
    let message =
        "a wrapped command's arguments must be UTF-8, because `child_process` takes strings";
    text.clone().into_string().map_err(|_| invalid_input(message))
}

#[napi]
pub fn parse_run_status(json: &[u8]) -> Reply {
    run_now(|| Ok(json!(RunStatus::parse(json)?)))
}
