//! The functions behind `CheckpointStore`, `Recording` and `Checkpoint`.

use napi::bindgen_prelude::{AsyncTask, External};
use napi_derive::napi;
use pinfold::checkpoint::{Diff, Recording, Store};
use pinfold_bindings::checkpoint::{StoreOptions, describe_failure, roll_back};
use pinfold_bindings::{Text, parse};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::SYNTAX;
use crate::handle::Handle;
use crate::reply::{Output, PoolTask, Reply, parse_json, run_in_pool, run_now};

/// A `String` is a checkpoint's id.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Operation {
    Begin(Text, Text),
    List,
    Get(String),
    Latest(Text),
    Prune,
    Diff(String),
    Rollback(String, Value),
    Remove(String),
}

#[napi]
pub fn create_store(options: String) -> Reply {
    run_now(|| {
        Ok(Output::from_object(parse::<StoreOptions>(parse_json(&options)?, SYNTAX)?.build()?))
    })
}

#[napi]
pub fn call_store(store: &External<Handle>, operation: String) -> AsyncTask<PoolTask> {
    let store = store.get::<Store>();
    run_in_pool(move || {
        let store = store?;
        Ok(match parse_json(&operation)? {
            Operation::Begin(directory, description) => {
                let recording = store.begin(directory, description)?;
                Output::from(json!(recording.id())).with_object(recording)
            }
            Operation::List => json!(store.list()?).into(),
            Operation::Get(id) => json!(store.get(&id)?).into(),
            Operation::Latest(directory) => json!(store.latest(directory)?).into(),
            Operation::Prune => json!(store.prune()?).into(),
            Operation::Diff(id) => {
                let diff = store.get(&id)?.diff()?;
                Output::from(json!(diff.changes())).with_object(diff)
            }
            Operation::Rollback(id, options) => {
                roll_back(&store.get(&id)?, options, SYNTAX)?.into()
            }
            Operation::Remove(id) => store.get(&id)?.remove()?.into(),
        })
    })
}

#[napi]
pub fn get_save_failure(recording: &External<Handle>) -> Reply {
    run_now(|| Ok(describe_failure(&*recording.get::<Recording>()?)))
}

#[napi]
pub fn finish_recording(recording: &External<Handle>) -> AsyncTask<PoolTask> {
    let recording = recording.get::<Recording>();
    run_in_pool(move || Ok(json!(recording?.finish()?)))
}

/// Returns the contents of a changed file before or after the run, if they are available.
#[napi]
pub fn read_change(diff: &External<Handle>, index: u32, is_before: bool) -> AsyncTask<PoolTask> {
    let diff = diff.get::<Diff>();
    run_in_pool(move || {
        let diff = diff?;
        let change = &diff.changes()[index as usize];
        let contents = if is_before { diff.read_before(change) } else { diff.read_after(change) }?;
        Ok(contents.map(Output::from).unwrap_or_default())
    })
}
