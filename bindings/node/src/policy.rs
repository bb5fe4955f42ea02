//! The functions behind `Policy`.

use napi::bindgen_prelude::{AsyncTask, External};
use napi_derive::napi;
use pinfold::Policy;
use pinfold_bindings::{Text, build_policy};
use serde_json::json;

use crate::SYNTAX;
use crate::handle::Handle;
use crate::reply::{Output, PoolTask, Reply, parse_json, run_in_pool, run_now};

pub(crate) fn clone_policy(policy: &Handle) -> pinfold::Result<Policy> {
    Ok(Policy::clone(&*policy.get()?))
}

#[napi]
pub fn create_policy(options: String) -> Reply {
    run_now(|| Ok(Output::from_object(build_policy(parse_json(&options)?, SYNTAX)?)))
}

#[napi]
pub fn parse_policy(toml: String) -> Reply {
    run_now(|| Ok(Output::from_object(Policy::from_toml(&toml)?)))
}

#[napi]
pub fn read_policy(path: String) -> AsyncTask<PoolTask> {
    run_in_pool(move || Ok(Output::from_object(Policy::from_file(parse_json::<Text>(&path)?)?)))
}

#[napi]
pub fn format_policy(policy: &External<Handle>) -> Reply {
    run_now(|| Ok(json!(policy.get::<Policy>()?.to_toml()?)))
}

#[napi]
pub fn merge_policies(policy: &External<Handle>, other: &External<Handle>) -> Reply {
    run_now(|| Ok(Output::from_object(clone_policy(policy)?.merge(clone_policy(other)?))))
}

#[napi]
pub fn nest_policies(inner: &External<Handle>, outer: &External<Handle>) -> Reply {
    run_now(|| Ok(Output::from_object(clone_policy(inner)?.within(clone_policy(outer)?))))
}
