//! Checkpoint options and results. `Checkpoint` and `Change` implement `Serialize` themselves.

use pinfold::checkpoint::{
    Checkpoint, Conflict, ConflictReason, Recording, RollbackOptions, RollbackOutcome,
    RollbackReport, Store,
};
use pinfold::{Result, Syntax};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::input::{Seconds, parse};
use crate::text::{Text, encode_text};

/// The options of a checkpoint store. See [`parse`].
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StoreOptions {
    directory: Option<Text>,
    max_size: Option<u64>,
    retention: Option<Seconds>,
}

impl StoreOptions {
    /// Returns the store in `directory`, or else the one that the `pinfold` command uses.
    pub fn build(&self) -> Result<Store> {
        let store = match &self.directory {
            Some(directory) => Store::new(&directory.0),
            None => Store::for_user()?,
        };
        Ok(store
            .max_size(self.max_size.unwrap_or(Store::DEFAULT_MAX_SIZE))
            .retention(self.retention.map_or(Store::DEFAULT_RETENTION, |time| time.0)))
    }
}

/// Describes the changes that `recording` refused because it could not save them, or returns null.
pub fn describe_failure(recording: &Recording) -> Value {
    recording.failure().map_or(Value::Null, |failure| {
        let (path, message) = (encode_text(&failure.path), failure.cause.to_string());
        json!({ "count": failure.count, "path": path, "message": message })
    })
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RollbackRequest {
    force: bool,
    paths: Option<Vec<Text>>,
}

/// Rolls `checkpoint` back with `options` (`force`, `paths`). In the result, `restored` is false
/// if nothing was changed because of `conflicts`.
pub fn roll_back(checkpoint: &Checkpoint, options: Value, syntax: Syntax) -> Result<Value> {
    let RollbackRequest { force, paths } = parse(options, syntax)?;
    // `RollbackOptions` with no path restores every path.
    if paths.as_ref().is_some_and(Vec::is_empty) {
        return Err(crate::invalid_input("`paths` is empty; omit it to restore every path"));
    }
    let options = (paths.into_iter().flatten())
        .fold(RollbackOptions::new().force(force), |options, path| options.path(path.0));
    let (is_restored, report) = match checkpoint.rollback(&options)? {
        RollbackOutcome::Restored(report) => (true, report),
        RollbackOutcome::Conflicts(conflicts) => {
            let mut report = RollbackReport::default();
            report.conflicts = conflicts;
            (false, report)
        }
    };
    Ok(json!({
        "restored": is_restored,
        "path_count": report.path_count,
        "saved_checkpoint": report.saved_checkpoint,
        "output_discarded": report.is_output_discarded,
        "conflicts": report.conflicts.iter().map(describe_conflict).collect::<Value>(),
        "attribute_errors": report.attribute_errors.iter().map(|error| error.message()).collect::<Value>(),
    }))
}

fn describe_conflict(conflict: &Conflict) -> Value {
    let reason = match conflict.reason {
        ConflictReason::Overlap(_) => "overlap",
        ConflictReason::Unavailable => "unavailable",
        _ => "changed",
    };
    json!({ "path": encode_text(&conflict.path), "reason": reason, "message": conflict.to_string() })
}
