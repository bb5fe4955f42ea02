//! The functions behind `Sandbox`, except those that start a command.

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use napi::bindgen_prelude::{AsyncTask, External};
use napi_derive::napi;
use pinfold::checkpoint::Recording;
use pinfold::{Access, ConnectionVerdict, Grants, Guard, Policy, Result, Sandbox};
use pinfold_bindings::{
    SandboxOptions, Text, describe_connection, describe_diagnosis, describe_report,
    describe_verdict, parse,
};

use crate::SYNTAX;
use crate::handle::Handle;
use crate::policy::clone_policy;
use crate::reply::{Failure, Output, PoolTask, Reply, parse_json, run_in_pool, run_now};

pub(crate) struct SandboxState {
    pub sandbox: Sandbox,
    grants: Grants,
    guard: Mutex<Option<Guard>>,
}

impl SandboxState {
    fn create_output(sandbox: Sandbox, grants: Grants) -> Output {
        Output::from_descriptor_owner(SandboxState { sandbox, grants, guard: Mutex::default() })
    }

    /// Returns the sandbox's only guard. A guard holds descriptors and inotify watches, so one for
    /// each call of `sandbox.guard()` would accumulate until a garbage collection.
    pub fn get_guard(&self) -> Result<Guard> {
        let mut slot = self.guard.lock().unwrap_or_else(PoisonError::into_inner);
        match &*slot {
            Some(guard) => Ok(guard.clone()),
            None => Ok(slot.insert(self.sandbox.guard()?).clone()),
        }
    }
}

fn build_sandbox(policy: Policy, options: &str, native_directory: &str) -> Result<Output, Failure> {
    let options: SandboxOptions = parse(parse_json(options)?, SYNTAX)?;
    let grants = policy.freeze()?;
    let directory = Path::new(native_directory);
    let sandbox = options.build(grants.clone(), &directory.join("pinfold-stage"))?;
    let sandbox = sandbox.wrapper(directory.join("pinfold"));
    Ok(SandboxState::create_output(sandbox, grants))
}

#[napi]
pub fn create_sandbox_sync(
    policy: &External<Handle>,
    options: String,
    native_directory: String,
) -> Reply {
    run_now(|| build_sandbox(clone_policy(policy)?, &options, &native_directory))
}

#[napi]
pub fn create_sandbox(
    policy: &External<Handle>,
    options: String,
    native_directory: String,
) -> AsyncTask<PoolTask> {
    let policy = clone_policy(policy);
    run_in_pool(move || build_sandbox(policy?, &options, &native_directory))
}

pub(crate) fn run_with_sandbox<T: Into<Output>>(
    sandbox: &Handle,
    work: impl FnOnce(&SandboxState) -> Result<T> + Send + 'static,
) -> AsyncTask<PoolTask> {
    let state = sandbox.get::<SandboxState>();
    run_in_pool(move || Ok(work(&*state?)?))
}

#[napi]
pub fn replace_policy(
    sandbox: &External<Handle>,
    policy: &External<Handle>,
) -> AsyncTask<PoolTask> {
    let policy = clone_policy(policy);
    run_with_sandbox(sandbox, |state| {
        let grants = policy?.freeze()?;
        let sandbox = state.sandbox.with_grants(grants.clone());
        Ok(SandboxState::create_output(sandbox, grants))
    })
}

#[napi]
pub fn attach_recording(sandbox: &External<Handle>, recording: &External<Handle>) -> Reply {
    run_now(|| {
        let state = sandbox.get::<SandboxState>()?;
        let sandbox = state.sandbox.clone().checkpoint(&*recording.get::<Recording>()?);
        Ok(SandboxState::create_output(sandbox, state.grants.clone()))
    })
}

#[napi]
pub fn check_policy(sandbox: &External<Handle>) -> AsyncTask<PoolTask> {
    run_with_sandbox(sandbox, |state| Ok(describe_report(&state.sandbox.check()?, SYNTAX)))
}

#[napi]
pub fn check_access(
    sandbox: &External<Handle>,
    access: String,
    path: String,
) -> AsyncTask<PoolTask> {
    run_with_sandbox(sandbox, move |state| {
        let (access, path) = (access.parse::<Access>()?, parse_json::<Text>(&path)?);
        Ok(describe_verdict(&state.sandbox.check_access(access, path)?, SYNTAX))
    })
}

#[napi]
pub fn check_connection(sandbox: &External<Handle>, destination: String) -> AsyncTask<PoolTask> {
    run_with_sandbox(sandbox, move |state| {
        Ok(describe_connection(&ConnectionVerdict::new(&state.grants, &destination)?))
    })
}

#[napi]
pub fn diagnose_host(sandbox: &External<Handle>) -> AsyncTask<PoolTask> {
    run_with_sandbox(sandbox, |state| Ok(describe_diagnosis(&state.sandbox.doctor(), SYNTAX)))
}
