//! Distinguishing a run's own changes from those of other processes.

use std::path::PathBuf;
use std::{fmt, io};

use super::archive::Archive;
use super::format::{InodeState, Interval, Phase, Status, Timestamp};
use super::history::{Entry, History};
use super::lease::is_leased;
use super::store::Store;
use super::stored::get_checkpoint_id;
use crate::escape::printable;

/// A path that a rollback cannot restore without discarding another process's change.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conflict {
    /// The real path.
    pub path: PathBuf,
    /// Why it conflicts.
    pub reason: ConflictReason,
}

/// Why a path conflicts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConflictReason {
    /// Another process changed, created or removed it.
    Changed,
    /// The overlapping recording of the checkpoint with this id also changed it.
    Overlap(String),
    /// Its original contents are lost, so even a forced rollback skips it.
    Unavailable,
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", printable(&self.path))?;
        match &self.reason {
            ConflictReason::Changed => write!(f, "changed by another process"),
            ConflictReason::Overlap(id) => write!(f, "also changed by the overlapping run {id}"),
            ConflictReason::Unavailable => write!(f, "its original contents are not available"),
        }
    }
}

/// The recording and rollback intervals of a store's checkpoints, relative to one checkpoint.
pub(super) struct Timeline {
    recording: Interval,
    /// The earlier attempts at the rollback that is being resumed.
    interrupted_rollback: Option<Interval>,
    /// Later recordings and rollbacks, which update the ctime even of files that they restore.
    later_activity: Vec<Interval>,
    overlapping_checkpoints: Vec<PathBuf>,
}

impl Timeline {
    pub(super) fn load(
        store: &Store,
        archive: &Archive,
        own_status: &Status,
    ) -> io::Result<Timeline> {
        let mut timeline = Timeline {
            recording: own_status.recording,
            interrupted_rollback: own_status.rollback.filter(|_| own_status.is_rolling_back()),
            later_activity: Vec::new(),
            overlapping_checkpoints: Vec::new(),
        };
        for (path, status) in store.read_statuses()? {
            timeline.later_activity.extend(status.rollback);
            let is_later = status.recording.start >= own_status.recording.end;
            if is_later {
                timeline.later_activity.push(status.recording);
            }
            // A recording in progress can still write through the descriptors that it has open.
            let is_concurrent = status.recording.overlaps(&own_status.recording)
                || (is_later && status.phase == Phase::Recording && is_leased(&path));
            if is_concurrent && status.phase != Phase::RolledBack && path != archive.directory {
                timeline.overlapping_checkpoints.push(path);
            }
        }
        Ok(timeline)
    }

    pub(super) fn is_from_interrupted_rollback(&self, ctime: Timestamp) -> bool {
        self.interrupted_rollback.is_some_and(|rollback| rollback.contains_ctime(ctime))
    }

    /// Whether the run, or the rollback that is being resumed, can have set `ctime`.
    pub(super) fn is_own_ctime(&self, ctime: Timestamp) -> bool {
        ctime <= self.recording.end || self.is_from_interrupted_rollback(ctime)
    }

    /// Whether `current` matches neither the final nor the original state of `entry`.
    pub(super) fn is_changed_by_others(
        &self,
        history: &History,
        entry: &Entry,
        current: Option<&InodeState>,
    ) -> bool {
        let (before, after) = (history.original_state(entry), entry.after.as_deref());
        let Some(current) = current else {
            return before.is_some() && after.is_some() && self.interrupted_rollback.is_none();
        };
        if self.is_from_interrupted_rollback(current.ctime) {
            return false;
        }
        // A directory's timestamps change with its entries, which are checked separately.
        if current.is_directory() {
            let mut known_states = before.into_iter().chain(after.map(|after| &after.state));
            return !known_states.any(|state| state.has_same_attributes(current));
        }
        // Only the ctime reveals an edit that keeps the size and the mtime. Reading a file that
        // lacks the owner's read bit requires a temporary `chmod`, which updates the ctime.
        let is_ctime_explained = current.mode & 0o400 == 0
            || self.later_activity.iter().any(|interval| interval.contains_ctime(current.ctime));
        let matches_final = after.is_some_and(|after| {
            !after.is_late
                && after.state.has_same_metadata(current)
                && (after.state.ctime == current.ctime || is_ctime_explained)
        });
        let matches_original = before.is_some_and(|before| before.has_same_metadata(current));
        !(matches_final || (matches_original && is_ctime_explained))
    }

    /// Calls `report` with each entry that an overlapping recording changed, and that checkpoint's
    /// id.
    pub(super) fn visit_overlapping_changes(&self, mut report: impl FnMut(&Entry, &str)) {
        // A resumed rollback has already checked for overlaps.
        for path in
            self.overlapping_checkpoints.iter().filter(|_| self.interrupted_rollback.is_none())
        {
            let Ok(Archive { history, .. }) = Archive::load(path, 0) else { continue };
            for entry in &history.entries {
                let is_changed = match entry.before {
                    None if !history.is_sealed => true,
                    _ => history.is_changed(entry, entry.after.as_deref()),
                };
                if is_changed {
                    report(entry, get_checkpoint_id(path));
                }
            }
        }
    }
}
