//! The JSON forms of a checkpoint and of its changes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, SystemTime};

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::{Change, Checkpoint, FileKind, FileState};
use crate::lossless::Text;

/// Writes the object that `pinfold checkpoints list --json` prints for a checkpoint.
impl Serialize for Checkpoint {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        describe_checkpoint(self).serialize(serializer)
    }
}

/// Writes the object that `pinfold diff --json` prints for a change.
impl Serialize for Change {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        describe_change(self).serialize(serializer)
    }
}

fn encode_text(text: impl AsRef<OsStr>) -> Value {
    json!(Text(text.as_ref()))
}

fn format_time(time: SystemTime) -> String {
    // humantime formats the years 1970 to 9999.
    let last_time = SystemTime::UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_seconds(time.clamp(SystemTime::UNIX_EPOCH, last_time)).to_string()
}

fn describe_checkpoint(checkpoint: &Checkpoint) -> Value {
    json!({
        "id": checkpoint.id(),
        "state": checkpoint.state().name(),
        "directory": encode_text(checkpoint.directory()),
        "command": encode_text(checkpoint.description()),
        "rollback_of": checkpoint.rollback_of(),
        "started": format_time(checkpoint.start_time()),
        "expires": format_time(checkpoint.expiry_time()),
        "size": checkpoint.size(),
    })
}

fn describe_change(change: &Change) -> Value {
    json!({
        "path": encode_text(&change.path),
        "op": change.kind.name(),
        "content_changed": change.is_content_changed,
        "renamed_from": change.renamed_from.as_ref().map(encode_text),
        "before": change.before.as_ref().map(describe_state),
        "after": change.after.as_ref().map(describe_state),
    })
}

fn describe_state(state: &FileState) -> Value {
    let nanoseconds = match state.mtime.duration_since(SystemTime::UNIX_EPOCH) {
        Ok(after) => after.as_nanos() as i128,
        Err(before) => -(before.duration().as_nanos() as i128),
    };
    let xattrs = state.xattrs.iter().map(|(name, value)| {
        json!({ "name": encode_text(name), "value": encode_text(OsStr::from_bytes(value)) })
    });
    json!({
        "type": state.kind.name(),
        "mode": format!("{:04o}", state.mode),
        "uid": state.uid,
        "gid": state.gid,
        "size": (state.kind == FileKind::File).then_some(state.size),
        "mtime": nanoseconds.div_euclid(1_000_000_000) as i64,
        "mtime_nsec": nanoseconds.rem_euclid(1_000_000_000) as u32,
        "target": state.symlink_target.as_ref().map(encode_text),
        "xattrs": xattrs.collect::<Vec<_>>(),
    })
}
