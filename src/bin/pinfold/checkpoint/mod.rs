//! `pinfold run --checkpoint`, `pinfold diff`, `pinfold rollback` and `pinfold checkpoints`.

mod applicability;
pub mod args;
mod diff;
mod list;
mod patch;
mod progress;
mod rollback;

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use pinfold::checkpoint::{Checkpoint, Recording, Store};
use pinfold::{Result, printable};

use self::args::CheckpointFlags;
pub use self::diff::show_diff;
pub use self::list::manage_checkpoints;
use self::progress::ProgressLine;
pub use self::rollback::roll_back;
use crate::output::{os_error, print_diagnostic};

fn open_store() -> Result<(Store, ProgressLine)> {
    let progress_line = ProgressLine::default();
    Ok((progress_line.attach(Store::for_user()?), progress_line))
}

/// The checkpoint named `id`, or else the last run in this directory.
fn find_checkpoint(store: &Store, id: Option<&str>) -> Result<Checkpoint> {
    if let Some(id) = id {
        return store.get(id);
    }
    store.latest(".")?.ok_or_else(|| {
        let remedy = "no run here is recorded and not yet rolled back\n  \
                      Record one with `pinfold run --checkpoint`, or see `pinfold checkpoints list`.";
        os_error("find a checkpoint for this directory", io::Error::other(remedy))
    })
}

/// `path` relative to the checkpoint's directory, or absolute if it is outside that directory.
fn shorten_path<'a>(path: &'a Path, checkpoint: &Checkpoint) -> &'a Path {
    match path.strip_prefix(checkpoint.directory()) {
        Ok(relative) if relative.as_os_str().is_empty() => ".".as_ref(),
        relative => relative.unwrap_or(path),
    }
}

fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The recording of a `pinfold run`.
pub struct RunCheckpoint {
    pub recording: Recording,
    progress_line: ProgressLine,
}

impl RunCheckpoint {
    /// Returns `None` without `--checkpoint`.
    pub fn begin(flags: &CheckpointFlags, argv: &[OsString]) -> Result<Option<RunCheckpoint>> {
        if !flags.checkpoint {
            return Ok(None);
        }
        let (store, progress_line) = open_store()?;
        let recording = store
            .max_size(flags.checkpoint_max_size.unwrap_or(Store::DEFAULT_MAX_SIZE))
            .retention(flags.checkpoint_retention.unwrap_or(Store::DEFAULT_RETENTION))
            .begin(".", argv.join(OsStr::new(" ")))?;
        progress_line.clear();
        Ok(Some(RunCheckpoint { recording, progress_line }))
    }

    /// Finishes the recording, and returns the id of its checkpoint, unless that was removed.
    pub fn finish(self, has_failed: bool) -> Result<Option<String>> {
        let checkpoint = self.recording.finish_run(has_failed);
        self.progress_line.clear();
        if let Some(failure) = self.recording.failure() {
            let remedy = match failure.cause.kind() {
                io::ErrorKind::QuotaExceeded | io::ErrorKind::StorageFull => {
                    "\n  Free space with `pinfold checkpoints prune --all`, or raise \
                     --checkpoint-max-size."
                }
                _ => "",
            };
            print_diagnostic(format_args!(
                "refused {} that the checkpoint could not record, first to {}: {}{remedy}",
                format_count(failure.count as usize, "change"),
                printable(&failure.path),
                failure.cause
            ));
        }
        Ok(checkpoint?.map(|checkpoint| checkpoint.id().into()))
    }
}
