//! A rollback from start to end: planning, conflicts, saving what it replaces, and its phases.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use super::archive::{Archive, sync_files};
use super::format::{Header, Interval, Phase, Record, Timestamp};
use super::lease::Lease;
use super::plan::{Plan, plan_rollback};
use super::recorder::Recorder;
use super::restore::Restorer;
use super::stored::{get_checkpoint_id, load_sealed, remove_checkpoint};
use super::tree::Tree;
use super::unsynced::UnsyncedFiles;
use super::{Conflict, Store, is_out_of_space};
use crate::error::{Context, Error, PolicyError, Result};
use crate::escape::printable;
use crate::path::{PathSet, normalize_lexically, path_bytes};

/// Options for [`Checkpoint::rollback`](super::Checkpoint::rollback).
#[derive(Clone, Debug, Default)]
pub struct RollbackOptions {
    is_forced: bool,
    paths: Vec<PathBuf>,
}

impl RollbackOptions {
    /// Options to restore every path, unless there is a conflict.
    pub fn new() -> RollbackOptions {
        RollbackOptions::default()
    }

    /// Restores conflicting paths too, after saving them in the rollback's own checkpoint.
    pub fn force(self, is_forced: bool) -> RollbackOptions {
        RollbackOptions { is_forced, ..self }
    }

    /// Limits the rollback to `path` and its descendants. It can be called several times. A
    /// relative path starts at the current directory, and no symlink in it is followed.
    pub fn path(mut self, path: impl Into<PathBuf>) -> RollbackOptions {
        self.paths.push(path.into());
        self
    }
}

/// The result of a rollback.
#[derive(Debug)]
#[must_use = "a rollback that finds conflicts changes nothing"]
pub enum RollbackOutcome {
    /// The paths were restored.
    Restored(RollbackReport),
    /// Nothing was changed, because these paths conflict.
    Conflicts(Vec<Conflict>),
}

/// What a rollback did.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct RollbackReport {
    /// The number of paths that it restored or removed.
    pub path_count: usize,
    /// The id of the checkpoint that contains what it replaced. Rolling that back undoes the
    /// rollback.
    pub saved_checkpoint: Option<String>,
    /// Whether the disk had no space for some of the run's own output, which is then discarded.
    /// Conflicting paths are always saved.
    pub is_output_discarded: bool,
    /// The conflicts that `force` overrode.
    pub conflicts: Vec<Conflict>,
    /// The owners, modes, timestamps and xattrs that this process was not permitted to restore.
    pub attribute_errors: Vec<Error>,
}

struct Rollback<'a> {
    store: &'a Store,
    lease: Lease,
    archive: Archive,
    is_forced: bool,
    report: RollbackReport,
}

pub(super) fn roll_back(
    store: &Store,
    lease: Lease,
    options: &RollbackOptions,
) -> Result<RollbackOutcome> {
    // Two rollbacks of one tree would each invalidate the other's plan.
    let store_lock =
        store.resolve_directory().and_then(File::open).and_then(|file| file.lock().map(|()| file));
    let store_lock = store_lock.path_context("lock the checkpoint store", store.directory())?;
    let outcome = roll_back_exclusively(store, lease, options);
    let _ = store_lock.unlock();
    outcome
}

fn roll_back_exclusively(
    store: &Store,
    lease: Lease,
    options: &RollbackOptions,
) -> Result<RollbackOutcome> {
    if lease.status().phase == Phase::RolledBack {
        return Ok(RollbackOutcome::Restored(RollbackReport::default()));
    }
    let archive =
        load_sealed(store, &lease).path_context("read the checkpoint", &lease.directory)?;
    let selection = resolve_selection(&archive, &options.paths)?;
    let (status, report) = (lease.status(), RollbackReport::default());
    // The staged inodes of an interrupted rollback belong to its selection, so that selection is
    // restored first.
    let mut selections = vec![selection];
    if status.is_rolling_back() {
        let interrupted =
            if status.is_partial { archive.history.last_selection.clone() } else { Vec::new() };
        selections.retain(|selection| status.is_partial && *selection != interrupted);
        selections.insert(0, interrupted);
    }
    let mut rollback = Rollback { store, lease, archive, is_forced: options.is_forced, report };
    for selection in selections {
        if let Some(conflicts) = rollback.restore_selection(&selection)? {
            return Ok(RollbackOutcome::Conflicts(conflicts));
        }
    }
    Ok(RollbackOutcome::Restored(rollback.report))
}

fn resolve_selection(archive: &Archive, paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let history = &archive.history;
    let is_changed =
        |entry: &&super::history::Entry| history.is_changed(entry, entry.after.as_deref());
    let changed = history.entries.iter().filter(|_| !paths.is_empty()).filter(is_changed);
    let changed_paths = PathSet::from_iter(changed.map(|entry| &entry.path));
    let resolve = |path: &PathBuf| {
        let absolute =
            normalize_lexically(&std::path::absolute(path).path_context("resolve", path)?);
        if changed_paths.has_descendant_of(&absolute) {
            return Ok(absolute);
        }
        let (id, path) = (get_checkpoint_id(&archive.directory), printable(&absolute));
        Err(PolicyError::new(format!("checkpoint {id} has no change at or beneath {path}")).into())
    };
    paths.iter().map(resolve).collect()
}

impl Rollback<'_> {
    /// Returns the conflicts, if they prevented the rollback.
    fn restore_selection(&mut self, selection: &[PathBuf]) -> Result<Option<Vec<Conflict>>> {
        let mut saves_output = true;
        loop {
            let status = self.lease.status().with_heartbeat_timeout();
            let plan = plan_rollback(self.store, &self.archive, &status, selection);
            let plan = plan.path_context("plan the rollback of", &self.archive.directory)?;
            let to_conflict = |(path, reason): (&std::sync::Arc<Path>, &_)| Conflict {
                path: path.to_path_buf(),
                reason: Clone::clone(reason),
            };
            let conflicts: Vec<_> = plan.conflicts.iter().map(to_conflict).collect();
            if !conflicts.is_empty() && !self.is_forced {
                return Ok(Some(conflicts));
            }
            let mut recorder = self.begin_recorder(&plan, saves_output)?;
            let result = self.execute_plan(&plan, selection, recorder.as_mut());
            let is_disk_full =
                matches!(&result, Err(Error::Os { cause, .. }) if is_out_of_space(cause));
            let is_incomplete = is_disk_full || matches!(result, Ok(false));
            if let Some(recorder) = recorder {
                self.finish_recorder(recorder, is_incomplete && conflicts.is_empty())?;
            }
            self.report.is_output_discarded |= is_incomplete;
            // The saved output may be what filled the tree's disk.
            if is_disk_full && conflicts.is_empty() && std::mem::take(&mut saves_output) {
                continue;
            }
            result?;
            // This releases the hard links that the recording of a killed attempt still holds.
            self.store
                .seal_interrupted()
                .path_context("read the checkpoint store", self.store.directory())?;
            self.mark_restored(selection)
                .path_context("update the checkpoint", &self.archive.directory)?;
            self.report.path_count += plan.changed_paths.len();
            self.report.conflicts.extend(conflicts);
            return Ok(None);
        }
    }

    /// Begins the rollback's own checkpoint, and durably saves the conflicting paths in it.
    fn begin_recorder(&mut self, plan: &Plan, saves_output: bool) -> Result<Option<Recorder>> {
        let (history, id) = (&self.archive.history, get_checkpoint_id(&self.archive.directory));
        if plan.conflicts.is_empty() && (!saves_output || plan.changed_paths.is_empty()) {
            return Ok(None);
        }
        let header = Header {
            directory: history.header.directory.clone(),
            description: format!("rollback of {id}").into(),
            rollback_of: Some(id.into()),
        };
        // The size limit does not apply, because a replaced file may contain edits that another
        // process made during the run.
        let mut recorder = match self.store.clone().max_size(u64::MAX).create_recorder(header) {
            Err(error) if is_out_of_space(&error) && plan.conflicts.is_empty() => {
                self.report.is_output_discarded = true;
                return Ok(None);
            }
            recorder => recorder.path_context("create a checkpoint in", self.store.directory())?,
        };
        let mut save_conflicts = || {
            let (tree, directory) = (&mut Tree::default(), recorder.archive.directory.clone());
            history
                .roots
                .iter()
                .try_for_each(|root| recorder.add_root(root))
                .path_context("write", &directory)?;
            for path in plan.conflicts.keys() {
                recorder.save_path(tree, path).path_context("save the conflicting path", path)?;
            }
            match plan.conflicts.is_empty() {
                true => Ok(()),
                false => sync_files(&directory)
                    .and_then(|()| recorder.lease.sync())
                    .path_context("sync", &directory),
            }
        };
        if let Err(error) = save_conflicts() {
            return self.finish_recorder(recorder, true).and(Err(error));
        }
        Ok(Some(recorder))
    }

    fn finish_recorder(&mut self, recorder: Recorder, is_discarded: bool) -> Result<()> {
        let path = recorder.archive.directory.clone();
        if is_discarded {
            return remove_checkpoint(&path).path_context("remove the checkpoint", &path);
        }
        self.report.saved_checkpoint = Some(get_checkpoint_id(&path).into());
        recorder.finish().path_context("finish the checkpoint", &path)
    }

    /// Returns whether `recorder` had space for all that was replaced.
    fn execute_plan(
        &mut self,
        plan: &Plan,
        selection: &[PathBuf],
        recorder: Option<&mut Recorder>,
    ) -> Result<bool> {
        let (phase, directory) = (self.lease.status().phase, self.archive.directory.clone());
        self.mark_started(selection).path_context("update the checkpoint", &directory)?;
        let mut restorer = Restorer {
            store: self.store,
            archive: &mut self.archive,
            plan,
            tree: Tree::default(),
            recorder,
            is_recorder_full: false,
            attribute_errors: Vec::new(),
            unsynced: UnsyncedFiles::default(),
        };
        if phase != Phase::Placing {
            restorer.run_staging_phase()?;
            let result = self.lease.update(|status| status.phase = Phase::Placing);
            result
                .and_then(|()| self.lease.sync())
                .path_context("update the checkpoint", &directory)?;
        }
        restorer.run_placing_phase(phase == Phase::Placing)?;
        self.report.attribute_errors.append(&mut restorer.attribute_errors);
        Ok(!restorer.is_recorder_full)
    }

    fn mark_started(&mut self, selection: &[PathBuf]) -> io::Result<()> {
        if !self.lease.status().is_rolling_back() {
            if !selection.is_empty() {
                let paths = selection.iter().map(|path| path_bytes(path).into()).collect();
                self.write_record(Record::Selection(paths))?;
            }
            self.lease.update(|status| {
                (status.phase, status.is_partial) = (Phase::Staging, !selection.is_empty());
                status.rollback = Some(Interval::starting_now());
            })?;
        }
        self.lease.update(|_| {})?;
        self.lease.sync()?;
        self.lease.start_heartbeat()
    }

    fn mark_restored(&mut self, selection: &[PathBuf]) -> io::Result<()> {
        let phase = if selection.is_empty() { Phase::RolledBack } else { Phase::Recorded };
        if !selection.is_empty() {
            self.write_record(Record::SelectionRestored)?;
        }
        let size = self.archive.measure_size()?;
        self.lease.update(|status| {
            (status.phase, status.is_partial, status.size) = (phase, false, size)
        })?;
        // Otherwise an edit that follows at once could get a ctime within the rollback's interval.
        Timestamp::now().wait_until_past();
        self.lease.sync()
    }

    fn write_record(&mut self, record: Record) -> io::Result<()> {
        self.archive.append(record)?;
        self.archive.flush()?;
        sync_files(&self.archive.directory)
    }
}
