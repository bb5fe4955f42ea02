//! Keeps the resolution of each deny current.
//!
//! An unwatched deny is resolved again for every check. Once that has taken about as long as an
//! inotify instance takes to close, the directory entries that the denies traverse are watched. A
//! watched deny needs no work until one of its entries changes, which makes it unwatched again.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use foldhash::HashMap;
use rustix::fs::FileType;
use rustix::io::Errno;

use super::deny_index::{DenyIndex, ResolvedDeny};
use super::deny_matches::resolve_deny;
use super::entry_watch::{Changes, EntryWatch};
use crate::error::{Context, Result};
use crate::fork::ProcessLocal;
use crate::path::{
    Identity, Lookup, MountTable, has_no_symlinks, is_local_filesystem, is_normalized,
};
use crate::policy::Deny;

/// The number of resolutions before the denies are watched. Closing an inotify instance waits for
/// an SRCU grace period, about 10 ms, which a short run must not pay.
const RESOLUTIONS_BEFORE_WATCH: usize = 8192;
/// The additional number of resolutions, for each deny that could not be watched, before a retry.
const RETRY_RESOLUTIONS_PER_DENY: usize = 256;

#[derive(Debug)]
pub(super) struct DenyCache(ProcessLocal<ProcessCache>);

/// A forked child has its own, so that it does not consume its parent's inotify events.
#[derive(Debug)]
struct ProcessCache {
    state: Mutex<CacheState>,
    /// The index from which a forked child continues, since `state` may be locked at the fork. The
    /// copies are updated one at a time, so one of them is always readable.
    index_copies: [RwLock<Arc<DenyIndex>>; 2],
}

/// Each `usize` that identifies a deny is its index in the slice passed to [`DenyCache::new`].
#[derive(Debug)]
struct CacheState {
    index: Arc<DenyIndex>,
    unwatched: Arc<BTreeSet<usize>>,
    /// The number of resolutions that remain before the next attempt to watch `unwatched`.
    remaining_resolutions: usize,
    watch: Option<EntryWatch>,
    /// Set only while `watch` would report a change to it.
    mounts: Option<Arc<MountTable>>,
    /// The inode of each watched deny. Entries may be stale.
    by_inode: HashMap<Identity, BTreeSet<usize>>,
    /// The watched denies whose inode number can change without an event. Entries may be stale.
    unstable_inodes: BTreeSet<usize>,
    /// The watched denies that are directories. Entries may be stale.
    directories: BTreeSet<usize>,
}

struct Resolution {
    /// `None` if the deny's prefix is its real path, or has none.
    resolved: Option<ResolvedDeny>,
    /// Whether `resolved` names every directory entry on which it depends.
    is_complete: bool,
}

impl ProcessCache {
    /// Starts from the index of `inherited`, which may have a resolution that cannot be repeated.
    fn new(denies: &[Deny], inherited: Option<&ProcessCache>) -> ProcessCache {
        let mut copies = inherited.into_iter().flat_map(|cache| &cache.index_copies);
        let index = (copies.find_map(|copy| Some(copy.try_read().ok()?.clone())))
            .unwrap_or_else(|| Arc::new(DenyIndex::new(denies, vec![None; denies.len()])));
        let index_copies = std::array::from_fn(|_| RwLock::new(index.clone()));
        let state = Mutex::new(CacheState {
            index,
            unwatched: Arc::new((0..denies.len()).collect()),
            remaining_resolutions: RESOLUTIONS_BEFORE_WATCH,
            watch: None,
            mounts: None,
            by_inode: HashMap::default(),
            unstable_inodes: BTreeSet::new(),
            directories: BTreeSet::new(),
        });
        ProcessCache { state, index_copies }
    }
}

impl DenyCache {
    pub(super) fn new(denies: &[Deny]) -> DenyCache {
        DenyCache(ProcessLocal::with_value(ProcessCache::new(denies, None)))
    }

    fn get_local(&self, denies: &[Deny]) -> &ProcessCache {
        let Ok(cache) = self
            .0
            .get_or_try_init(|inherited| Ok::<_, Infallible>(ProcessCache::new(denies, inherited)));
        cache
    }

    /// Locks the state, and applies the pending changes.
    fn lock_current(&self, denies: &[Deny]) -> MutexGuard<'_, CacheState> {
        let mut state = self.get_local(denies).state.lock().unwrap_or_else(PoisonError::into_inner);
        match state.watch.as_mut().map(EntryWatch::take_changes) {
            None => {}
            Some(Ok(Changes::Ids(ids))) if ids.is_empty() => {}
            Some(Ok(Changes::Ids(ids))) => Arc::make_mut(&mut state.unwatched).extend(ids),
            Some(result @ (Ok(Changes::All) | Err(_))) => {
                state.watch.take_if(|_| result.is_err());
                (state.unwatched, state.mounts) = (Arc::new((0..denies.len()).collect()), None);
            }
        }
        state
    }

    /// Returns the current index and mount table. Unless `is_mutation`, each `deny-write` keeps its
    /// previous resolution.
    pub(super) fn refresh(
        &self,
        denies: &[Deny],
        is_mutation: bool,
        read_mounts: impl Fn() -> Result<Arc<MountTable>>,
    ) -> Result<(Arc<DenyIndex>, Arc<MountTable>)> {
        let mut state = self.lock_current(denies);
        if state.remaining_resolutions == 0 {
            state.watch_denies(denies);
        }
        state.remaining_resolutions =
            state.remaining_resolutions.saturating_sub(state.unwatched.len());
        let mounts = state.mounts.clone().map_or_else(read_mounts, Ok)?;
        if state.watch.is_some() {
            state.mounts.get_or_insert_with(|| mounts.clone());
        }
        if state.unwatched.is_empty() {
            return Ok((state.index.clone(), mounts));
        }
        let (index, unwatched) = (state.index.clone(), state.unwatched.clone());
        drop(state);

        let ids = unwatched.iter().copied().filter(|&id| is_mutation || !denies[id].writes_only);
        let changes = list_changes(denies, &index, ids.clone())?;
        if changes.is_empty() {
            return Ok((index, mounts));
        }
        let mut state = self.get_local(denies).state.lock().unwrap_or_else(PoisonError::into_inner);
        // Another thread may have stored a newer resolution, or started to watch the deny.
        let changes =
            match Arc::ptr_eq(&state.index, &index) && Arc::ptr_eq(&state.unwatched, &unwatched) {
                true => changes,
                false => list_changes(denies, &state.index, ids)?,
            };
        let mut resolutions = state.index.resolutions.clone();
        changes.into_iter().for_each(|(id, resolved)| resolutions[id] = resolved);
        state.index = Arc::new(DenyIndex::new(denies, resolutions));
        for copy in &self.get_local(denies).index_copies {
            *copy.write().unwrap_or_else(PoisonError::into_inner) = state.index.clone();
        }
        Ok((state.index.clone(), mounts))
    }

    /// The denies whose prefix may resolve to the inode `id`.
    pub(super) fn list_inode_candidates(&self, denies: &[Deny], id: Identity) -> BTreeSet<usize> {
        let state = self.lock_current(denies);
        let sets = [&*state.unwatched, &state.unstable_inodes].into_iter();
        sets.chain(state.by_inode.get(&id)).flatten().copied().collect()
    }

    /// The denies whose prefix may resolve to a directory.
    pub(super) fn list_directory_candidates(&self, denies: &[Deny]) -> BTreeSet<usize> {
        let state = self.lock_current(denies);
        &*state.unwatched | &state.directories
    }
}

impl CacheState {
    /// A deny that cannot be watched stays in `unwatched`, so a failure affects only speed.
    fn watch_denies(&mut self, denies: &[Deny]) {
        if let Some(mut watch) = self.watch.take().or_else(|| EntryWatch::open().ok()) {
            let (mut batch, index) = (watch.start_batch(), self.index.clone());
            let mut unwatched = BTreeSet::clone(&self.unwatched);
            unwatched.retain(|&id| {
                let (deny, previous) = (&denies[id], &index.resolutions[id]);
                // The deny is resolved after its entries are watched, so no change is missed.
                let is_watched = list_dependencies(deny, previous)
                    .all(|path| batch.add_path(id, path).is_ok())
                    && resolve_prefix(deny, previous).is_ok_and(|resolution| {
                        resolution.is_complete && resolution.resolved == *previous
                    })
                    && self.record_inode(id, deny).is_ok();
                !is_watched
            });
            (self.watch, self.unwatched) = (Some(watch), Arc::new(unwatched));
        }
        self.remaining_resolutions =
            RESOLUTIONS_BEFORE_WATCH + RETRY_RESOLUTIONS_PER_DENY * self.unwatched.len();
    }

    fn record_inode(&mut self, id: usize, deny: &Deny) -> rustix::io::Result<()> {
        match rustix::fs::stat(&deny.prefix) {
            Err(Errno::NOENT | Errno::NOTDIR) => false,
            Err(errno) => return Err(errno),
            Ok(stat) if FileType::from_raw_mode(stat.st_mode).is_dir() => {
                self.directories.insert(id)
            }
            Ok(stat) if is_local_filesystem(&rustix::fs::statfs(&deny.prefix)?) => {
                let inode = Identity { dev: stat.st_dev, ino: stat.st_ino };
                self.by_inode.entry(inode).or_default().insert(id)
            }
            Ok(_) => self.unstable_inodes.insert(id),
        };
        Ok(())
    }
}

/// The real paths whose components are the directory entries that resolving `deny` looked up.
fn list_dependencies<'a>(
    deny: &'a Deny,
    resolved: &'a Option<ResolvedDeny>,
) -> impl Iterator<Item = &'a PathBuf> {
    let real_path = resolved.as_ref().map_or(&deny.prefix, |resolved| &resolved.real_path);
    resolved.iter().flat_map(|resolved| &resolved.traversed_paths).chain([real_path])
}

/// Resolves the denies `ids`, and returns the resolutions that differ from those in `index`.
fn list_changes(
    denies: &[Deny],
    index: &DenyIndex,
    ids: impl Iterator<Item = usize>,
) -> Result<Vec<(usize, Option<ResolvedDeny>)>> {
    let mut changes = Vec::new();
    for id in ids {
        let (deny, previous) = (&denies[id], &index.resolutions[id]);
        let Resolution { resolved, .. } =
            resolve_prefix(deny, previous).path_context("resolve the deny", &deny.prefix)?;
        if resolved != *previous {
            changes.push((id, resolved));
        }
    }
    Ok(changes)
}

fn resolve_prefix(deny: &Deny, previous: &Option<ResolvedDeny>) -> rustix::io::Result<Resolution> {
    if is_normalized(&deny.prefix) && has_no_symlinks(&deny.prefix) {
        return Ok(Resolution { resolved: None, is_complete: true });
    }
    let Some(path) = resolve_deny(deny)? else {
        return Ok(Resolution { resolved: None, is_complete: false });
    };
    let lacks_permission = matches!(path.lookup, Lookup::Stopped(Errno::ACCESS));
    // Removing search permission from a directory must not disable the deny on the target of a
    // symlink in it.
    if lacks_permission && previous.is_some() {
        return Ok(Resolution { resolved: previous.clone(), is_complete: false });
    }
    let is_symlink_loop = path.stat().is_some_and(|stat| stat.file_type.is_symlink());
    let traversed_paths = (path.trace.symlinks.into_iter().map(|(symlink, _)| symlink))
        .chain(path.trace.dot_dot_directories)
        .chain(path.trace.unresolved_paths)
        .collect();
    Ok(Resolution {
        resolved: Some(ResolvedDeny { real_path: path.real_path, traversed_paths }),
        is_complete: !lacks_permission && !is_symlink_loop,
    })
}

#[cfg(test)]
mod tests;
