//! A checkpoint that is being recorded, shared by the commands and guards that write to it.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use foldhash::HashSet;

use super::diff::describe_change;
use super::format::EntryIndex;
use super::history::ObjectEntries;
use super::recorder::Recorder;
use super::seal::{compare_contents, read_final_state, record_other_links};
use super::stored::get_checkpoint_id;
use super::tree::Tree;
use super::{Change, Checkpoint, Store, lock_mutex};
use crate::access::Access;
use crate::checker::{Mutation, MutationRecorder};
use crate::error::{Context, Result};
use crate::escape::printable;
use crate::fork::Owner;
use crate::policy::Grants;

/// A checkpoint that is being recorded. Clones share it, and dropping the last one finishes it.
/// It belongs to the process that began it: in a forked child, every use of it fails.
#[derive(Clone, Debug)]
pub struct Recording(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    owner: Owner,
    store: Store,
    path: PathBuf,
    /// `None` once the recording is finished.
    recorder: Mutex<Option<Recorder>>,
    failure: Mutex<Option<SaveFailure>>,
    reported_entries: Mutex<HashSet<EntryIndex>>,
}

/// The changes that were refused because their previous state could not be saved.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SaveFailure {
    /// The number of refused changes.
    pub count: u64,
    /// The path of the first refused change.
    pub path: PathBuf,
    /// The error from saving the first refused change.
    pub cause: Arc<io::Error>,
}

impl Recording {
    pub(super) fn new(recorder: Recorder) -> Recording {
        Recording(Arc::new(Shared {
            owner: Owner::current(),
            store: recorder.store.clone(),
            path: recorder.archive.directory.clone(),
            recorder: Mutex::new(Some(recorder)),
            failure: Mutex::default(),
            reported_entries: Mutex::default(),
        }))
    }

    /// The checkpoint's id.
    pub fn id(&self) -> &str {
        get_checkpoint_id(&self.0.path)
    }

    /// The changes that have been refused so far, if any.
    pub fn failure(&self) -> Option<SaveFailure> {
        self.0.owner.is_current().then(|| lock_mutex(&self.0.failure).clone())?
    }

    /// Ends the recording, syncs it to the disk, and removes the store's expired checkpoints.
    /// Commands and guards that still use it can make no further change.
    ///
    /// # Errors
    ///
    /// Fails if the checkpoint cannot be written or synced.
    pub fn finish(&self) -> Result<Checkpoint> {
        let Shared { store, path, .. } = &*self.0;
        self.0.finish().path_context("finish the checkpoint", path)?;
        let checkpoint = Checkpoint::open(store, path).path_context("read the checkpoint", path)?;
        if let Err(error) = store.prune() {
            tracing::warn!("{error}");
        }
        Ok(checkpoint)
    }

    /// Like [`finish`](Recording::finish), for the recording of one run. If the run `has_failed`
    /// with no change, as when it was refused, its checkpoint is removed, so that it does not hide
    /// the previous one.
    ///
    /// # Errors
    ///
    /// Fails if the checkpoint cannot be written, read or removed.
    pub fn finish_run(&self, has_failed: bool) -> Result<Option<Checkpoint>> {
        let checkpoint = self.finish()?;
        match has_failed && checkpoint.diff()?.changes().is_empty() {
            true => checkpoint.remove().map(|()| None),
            false => Ok(Some(checkpoint)),
        }
    }

    /// The real path of the store.
    pub(crate) fn store_directory(&self) -> &Path {
        self.0.path.parent().unwrap_or(&self.0.path)
    }

    fn with_recorder<T>(&self, work: impl FnOnce(&mut Recorder) -> io::Result<T>) -> io::Result<T> {
        self.0.owner.require_current()?;
        let finished =
            || io::Error::new(io::ErrorKind::ReadOnlyFilesystem, "the checkpoint is finished");
        work(lock_mutex(&self.0.recorder).as_mut().ok_or_else(finished)?)
    }

    /// Registers the real paths of a command's or a guard's write grants.
    pub(crate) fn add_roots<'a>(&self, roots: impl IntoIterator<Item = &'a Path>) -> Result<()> {
        self.with_recorder(|recorder| {
            roots.into_iter().try_for_each(|root| recorder.add_root(root))
        })
        .path_context("record changes in the checkpoint", &self.0.path)
    }

    /// Returns what a guard with `grants` needs: the recorder, and the store to deny.
    pub(crate) fn attach_guard(
        &self,
        grants: &Grants,
    ) -> Result<(Arc<dyn MutationRecorder>, &Path)> {
        let admitted = grants.admit()?;
        let writable =
            admitted.resolved_grants().filter(|(_, grant, _)| grant.access == Access::Write);
        self.add_roots(writable.map(|(_, grant, _)| &*grant.prefix))?;
        Ok((Arc::new(self.clone()), self.store_directory()))
    }

    pub(super) fn duplicate_lock_fd(&self) -> io::Result<OwnedFd> {
        self.with_recorder(|recorder| recorder.lease.lock_fd().try_clone_to_owned())
    }

    /// Saves what `mutation` is about to change, and adds the entries to `touched_entries`.
    pub(super) fn record_and_track(
        &self,
        mutation: Mutation,
        touched_entries: Option<&mut HashSet<EntryIndex>>,
    ) -> io::Result<()> {
        self.0.owner.require_current()?;
        let result = self.with_recorder(|recorder| {
            recorder.record(&mut Tree::default(), mutation)?;
            touched_entries.into_iter().for_each(|set| set.extend(&recorder.touched_entries));
            Ok(())
        });
        result.inspect_err(|error| {
            let (path, failure) = (mutation.path(), &mut *lock_mutex(&self.0.failure));
            let first = || {
                tracing::warn!("cannot save {} in the checkpoint: {error}", printable(path));
                let cause = io::Error::new(error.kind(), error.to_string()).into();
                SaveFailure { count: 0, path: path.into(), cause }
            };
            failure.get_or_insert_with(first).count += 1;
        })
    }

    /// The changes among `entries` that no earlier call has returned, sorted by path.
    pub(super) fn take_changes(&self, mut entries: HashSet<EntryIndex>) -> io::Result<Vec<Change>> {
        self.with_recorder(|Recorder { archive, store, .. }| {
            let (tree, mut changes) = (&mut Tree::default(), Vec::new());
            let known_count = archive.history.entries.len() as EntryIndex;
            record_other_links(store, archive, tree)?;
            entries.extend(known_count..archive.history.entries.len() as EntryIndex);
            let reported = &mut *lock_mutex(&self.0.reported_entries);
            let mut entries: Vec<_> = entries.difference(reported).copied().collect();
            entries.sort_unstable_by_key(|&index| archive.history.entry(index).path.as_os_str());
            for index in entries {
                let mut after = read_final_state(archive, tree, index)?;
                if let Some(after) = &mut after {
                    compare_contents(archive, tree, index, &ObjectEntries::default(), after)?;
                }
                if let Some(change) = describe_change(&archive.history, index, after.as_ref()) {
                    reported.insert(index);
                    changes.push(change);
                }
            }
            Ok(changes)
        })
    }
}

impl MutationRecorder for Recording {
    fn record(&self, mutation: Mutation) -> io::Result<()> {
        self.record_and_track(mutation, None)
    }
}

impl Shared {
    fn finish(&self) -> io::Result<()> {
        self.owner.require_current()?;
        let mut recorder = lock_mutex(&self.recorder);
        recorder.take().map_or(Ok(()), Recorder::finish)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.owner.is_current() {
            std::mem::forget(std::mem::take(&mut self.recorder));
        } else if let Err(error) = self.finish() {
            tracing::error!("cannot finish the checkpoint {}: {error}", printable(&self.path));
        }
    }
}
