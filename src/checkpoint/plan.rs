//! The plan of a rollback: a comparison of the log with the tree, which changes neither.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashSet;

use super::archive::Archive;
use super::conflict::{ConflictReason, Timeline};
use super::format::{EntryIndex, InodeState, ObjectIndex, Phase, Status};
use super::history::{Entry, History, ObjectEntries};
use super::inode::OWNER_READ_WRITE;
use super::seal::STAGING_PREFIX;
use super::store::{Operation, Store};
use super::stored::get_checkpoint_id;
use super::tree::Tree;
use crate::escape::printable;
use crate::path::{PathSet, path_bytes};

/// The source of the inode that is restored at an object's original paths.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Source {
    /// An interrupted rollback left it at the staging path.
    Staged,
    /// It is still at this original path.
    Kept(Arc<Path>),
    /// The run renamed it to this path.
    Moved(Arc<Path>),
    /// The store has a hard link to it.
    StoreLink,
    /// It must be recreated from a copy.
    Copy,
}

/// The restoration of one non-directory.
pub(super) struct FileTask {
    pub object: ObjectIndex,
    pub source: Source,
    /// The source's device and inode numbers, unless it is `Source::Copy`.
    pub source_id: Option<(u64, u64)>,
    pub staging_path: PathBuf,
    /// The directory entries to create.
    pub paths: Vec<Arc<Path>>,
    /// Whether a partial rollback leaves some of the object's paths for later.
    pub has_remaining_paths: bool,
}

pub(super) struct DirectoryTask {
    pub entry: EntryIndex,
    pub restores_attributes: bool,
}

#[derive(Default)]
pub(super) struct Plan {
    pub conflicts: BTreeMap<Arc<Path>, ConflictReason>,
    /// Directories that must exist before anything is staged, ancestors first.
    pub missing_ancestors: Vec<PathBuf>,
    /// Entries to be removed whose inode a later partial rollback needs.
    pub inodes_to_save: Vec<(EntryIndex, ObjectIndex)>,
    pub removals: BTreeSet<Arc<Path>>,
    /// Ancestors first.
    pub directories: Vec<DirectoryTask>,
    pub files: Vec<FileTask>,
    /// Restored paths that need a temporary mode to be read or written, with their original mode.
    pub restricted_files: Vec<(Arc<Path>, u16)>,
    pub groups: Vec<ObjectEntries>,
    pub changed_paths: HashSet<Arc<Path>>,
}

/// Whether a rollback covers an entry.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Coverage {
    Selected,
    Unselected,
    /// An earlier partial rollback covered it.
    Restored,
}

struct Planner<'a> {
    archive: &'a Archive,
    history: &'a History,
    phase: Phase,
    timeline: Timeline,
    tree: Tree,
    coverage: Vec<Coverage>,
    groups: &'a [ObjectEntries],
    created_directories: HashSet<&'a Path>,
    checked_ancestors: HashSet<(PathBuf, bool)>,
    plan: Plan,
}

/// Plans the rollback of the paths at or beneath `selection`, or of all if it is empty.
pub(super) fn plan_rollback(
    store: &Store,
    archive: &Archive,
    status: &Status,
    selection: &[PathBuf],
) -> io::Result<Plan> {
    let (history, groups) = (&archive.history, archive.history.group_by_object());
    let mut planner = Planner {
        archive,
        history,
        phase: status.phase,
        timeline: Timeline::load(store, archive, status)?,
        tree: Tree::default(),
        coverage: compute_coverage(history, selection),
        groups: &groups,
        created_directories: HashSet::default(),
        checked_ancestors: HashSet::default(),
        plan: Plan::default(),
    };
    let mut planned_objects = HashSet::default();
    for (index, position) in history.sorted_entries().into_iter().zip(0..) {
        store.report_progress(Operation::Scan, position, history.entries.len());
        match history.entry(index).before {
            _ if planner.coverage[index as usize] != Coverage::Selected => {}
            Some(object) if history.object(object).state.is_directory() => {
                planner.plan_directory(index, &history.object(object).state)?;
            }
            _ if !planner.is_changed(index) => {}
            Some(object) if planned_objects.insert(object) => planner.plan_file(object)?,
            Some(_) => {}
            None if status.phase == Phase::Placing => {}
            None => planner.plan_created_path(index)?,
        }
    }
    planner.plan_ancestors()?;
    let Planner { timeline, mut plan, .. } = planner;
    timeline.visit_overlapping_changes(|entry, id| {
        if plan.changed_paths.contains(&entry.path) {
            plan.conflicts.entry(entry.path.clone()).or_insert(ConflictReason::Overlap(id.into()));
        }
    });
    Ok(Plan { groups, ..plan })
}

fn compute_coverage(history: &History, selection: &[PathBuf]) -> Vec<Coverage> {
    let selected = PathSet::from_iter(selection);
    let was_directory =
        |entry: &Entry| history.original_state(entry).is_some_and(InodeState::is_directory);
    let is_removed_directory = |entry: &Entry| {
        was_directory(entry) && entry.after.as_ref().is_none_or(|after| !after.state.is_directory())
    };
    // Another process created it, inside a directory that the run created.
    let is_foreign = |entry: &Entry| {
        entry.before.is_some() && !history.list_ancestor_entries(&entry.path).all(was_directory)
    };
    let classify = |entry: &Entry| {
        if history.restored_paths.has_ancestor_of(&entry.path) {
            return Coverage::Restored;
        }
        let is_selected = selection.is_empty()
            || selected.has_ancestor_of(&entry.path)
            || (selected.has_descendant_of(&entry.path) && is_removed_directory(entry));
        if is_selected && !is_foreign(entry) { Coverage::Selected } else { Coverage::Unselected }
    };
    history.entries.iter().map(classify).collect()
}

impl<'a> Planner<'a> {
    fn is_changed(&self, index: EntryIndex) -> bool {
        let entry = self.history.entry(index);
        self.history.is_changed(entry, entry.after.as_deref())
    }

    fn filter_changed(&self, entries: &[EntryIndex], coverage: Coverage) -> Vec<EntryIndex> {
        let is_match = |&index: &EntryIndex| {
            self.coverage[index as usize] == coverage && self.is_changed(index)
        };
        entries.iter().copied().filter(is_match).collect()
    }

    fn add_conflict(&mut self, path: Arc<Path>) {
        self.plan.conflicts.entry(path).or_insert(ConflictReason::Changed);
    }

    /// Checks an entry that the rollback is going to change.
    fn check_entry(&mut self, index: EntryIndex, current: Option<&InodeState>) {
        let entry = self.history.entry(index);
        self.plan.changed_paths.insert(entry.path.clone());
        if self.timeline.is_changed_by_others(self.history, entry, current) {
            self.add_conflict(entry.path.clone());
        }
    }

    fn plan_created_path(&mut self, index: EntryIndex) -> io::Result<()> {
        let Some(current) = self.tree.find_state(&self.history.entry(index).path)? else {
            return Ok(());
        };
        self.check_entry(index, Some(&current));
        self.plan_removal(index, &current)
    }

    fn plan_removal(&mut self, index: EntryIndex, current: &InodeState) -> io::Result<()> {
        let entry = self.history.entry(index);
        self.plan.removals.insert(entry.path.clone());
        if self.phase == Phase::Placing {
            self.add_conflict(entry.path.clone());
        } else if let Some(object) = entry.after.as_ref().and_then(|after| after.object)
            && current.kind == self.history.object(object).state.kind
            && self.has_remaining_paths(object)
        {
            self.plan.inodes_to_save.push((index, object));
        }
        let mut directories = Vec::from_iter(current.is_directory().then(|| entry.path.clone()));
        while let Some(directory) = directories.pop() {
            for child in self.tree.list_children(&directory)? {
                let is_own = self.history.find_entry(&child.path).is_some_and(|index| {
                    self.history.entry(index).before.is_none()
                        && !self.filter_changed(&[index], Coverage::Selected).is_empty()
                });
                if !is_own || self.phase == Phase::Placing {
                    let path: Arc<Path> = child.path.into();
                    self.add_conflict(path.clone());
                    self.plan.removals.insert(path.clone());
                    directories.extend(child.is_directory.then_some(path));
                }
            }
        }
        Ok(())
    }

    fn plan_directory(&mut self, index: EntryIndex, original: &InodeState) -> io::Result<()> {
        let path = &self.history.entry(index).path;
        let (current, is_changed) = (self.tree.find_state(path)?, self.is_changed(index));
        let existing = current.as_ref().filter(|state| state.is_directory());
        if is_changed {
            self.check_entry(index, current.as_ref());
        }
        // A killed rollback may have left it with a temporary mode.
        let has_temporary_mode = existing.is_some_and(|state| {
            state.mode != original.mode && self.timeline.is_from_interrupted_rollback(state.ctime)
        });
        if existing.is_none() && is_changed {
            self.created_directories.insert(path);
            current.iter().try_for_each(|state| self.plan_removal(index, state))?;
        }
        if existing.is_some() || is_changed {
            let restores_attributes = is_changed || has_temporary_mode;
            self.plan.directories.push(DirectoryTask { entry: index, restores_attributes });
        }
        Ok(())
    }

    fn has_remaining_paths(&self, object: ObjectIndex) -> bool {
        let is_remaining = |&index: &EntryIndex| {
            self.coverage[index as usize] == Coverage::Unselected && self.is_changed(index)
        };
        self.groups[object as usize].before.iter().any(is_remaining)
    }

    fn plan_file(&mut self, object: ObjectIndex) -> io::Result<()> {
        let entries = self.filter_changed(&self.groups[object as usize].before, Coverage::Selected);
        let staging_path = self.choose_staging_path(object);
        let source = self.choose_source(object, &staging_path)?;
        let (history, mode) = (self.history, self.history.object(object).state.mode);
        if mode | OWNER_READ_WRITE != mode && (source.is_some() || self.phase == Phase::Placing) {
            let paths = entries.iter().map(|&index| (history.entry(index).path.clone(), mode));
            self.plan.restricted_files.extend(paths);
        }
        let Some((source, state)) = source else {
            // In the placing phase, an inode with no source is already at its original paths.
            for &index in entries.iter().filter(|_| self.phase != Phase::Placing) {
                let path = self.history.entry(index).path.clone();
                self.plan.conflicts.insert(path, ConflictReason::Unavailable);
            }
            return Ok(());
        };
        let mut paths = Vec::new();
        for index in entries {
            let path = &self.history.entry(index).path;
            let current = self.tree.find_state(path)?;
            self.check_entry(index, current.as_ref());
            match (&current, &state) {
                (Some(current), Some(state)) if current.is_same_inode(state) => continue,
                (Some(current), _) => self.plan_removal(index, current)?,
                (None, _) => {}
            }
            paths.push(path.clone());
        }
        self.plan.files.push(FileTask {
            object,
            source,
            source_id: state.map(|state| (state.id.dev, state.id.ino)),
            staging_path,
            paths,
            has_remaining_paths: self.has_remaining_paths(object),
        });
        Ok(())
    }

    /// Returns a path in the nearest ancestor that the run did not rename or remove. It depends
    /// only on records from before the seal, so that a resumed rollback computes the same path.
    fn choose_staging_path(&self, object: ObjectIndex) -> PathBuf {
        let history = self.history;
        let entries = self.groups[object as usize].before.iter().map(|&index| history.entry(index));
        let entry = entries.min_by_key(|entry| !entry.is_displaced);
        let directory = entry.and_then(|entry| {
            let displaced =
                history.list_ancestor_entries(&entry.path).filter(|entry| entry.is_displaced);
            let mut displaced_path_lengths =
                Vec::from_iter(displaced.map(|entry| path_bytes(&entry.path).len()));
            entry.path.ancestors().skip(1).find(|directory| {
                displaced_path_lengths
                    .pop_if(|length| *length == path_bytes(directory).len())
                    .is_none()
                    || !directory.parent().is_some_and(|parent| history.is_in_root(parent))
            })
        });
        let id = get_checkpoint_id(&self.archive.directory);
        directory.unwrap_or("/".as_ref()).join(format!("{STAGING_PREFIX}{id}-{object}"))
    }

    /// Returns the source, with its state unless it is a copy, or `None` if there is no source.
    fn choose_source(
        &mut self,
        index: ObjectIndex,
        staging_path: &Path,
    ) -> io::Result<Option<(Source, Option<InodeState>)>> {
        let (object, group) = (self.history.object(index), &self.groups[index as usize]);
        let is_same_kind = |state: &InodeState| state.kind == object.state.kind;
        // The inode must stay as it is, because it has a new path that is not being rolled back.
        let is_shared = group.after.iter().any(|&entry| {
            self.coverage[entry as usize] == Coverage::Unselected
                && self.history.entry(entry).before != Some(index)
        });
        if self.phase != Phase::Recorded
            && let Some(state) = self.tree.find_state(staging_path)?.filter(is_same_kind)
        {
            return Ok(Some((Source::Staged, Some(state))));
        }
        let link = self.tree.find_state(&self.archive.link_path(index))?.filter(is_same_kind);
        if self.phase == Phase::Placing {
            return Ok(link.filter(|_| !is_shared).map(|state| (Source::StoreLink, Some(state))));
        }
        match self.archive.verify_copy(index) {
            Err(error)
                if matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::NotFound) =>
            {
                return Ok(None);
            }
            result => result?,
        }
        if !is_shared {
            if let Some((source, state)) = self.find_in_tree(index, link.as_ref())? {
                return Ok(Some((source, Some(state))));
            }
            // Restoring in place would overwrite an edit made through an unrecorded hard link.
            let is_edited = |state: &InodeState| {
                object.is_altered
                    && state.link_count > 1
                    && !self.timeline.is_own_ctime(state.ctime)
            };
            if let Some(state) = link.filter(|state| !is_edited(state)) {
                return Ok(Some((Source::StoreLink, Some(state))));
            }
        }
        let is_available = !object.state.is_file()
            || self.archive.open_original(&mut self.tree, index, group)?.is_some();
        Ok(is_available.then_some((Source::Copy, None)))
    }

    /// Finds the object at one of the paths where the run left it, preferring an original one.
    fn find_in_tree(
        &mut self,
        index: ObjectIndex,
        link: Option<&InodeState>,
    ) -> io::Result<Option<(Source, InodeState)>> {
        let (history, mut found) = (self.history, None);
        let object = history.object(index);
        for &entry_index in &self.groups[index as usize].after {
            let entry = history.entry(entry_index);
            let is_kept = entry.before == Some(index);
            let Some(after) = &entry.after else { continue };
            let Some(current) = self.tree.find_state(&entry.path)? else { continue };
            // The rollback of a later run may have recreated it under another inode number. An
            // unknown inode with several hard links is never written to, because a link may be
            // outside the grants.
            let is_object = match link {
                Some(link) => current.is_same_inode(link),
                None => {
                    current.is_same_inode(&after.state)
                        || current.has_same_metadata(&after.state)
                        || current.link_count == 1
                }
            };
            if !is_object
                || (current.kind, current.rdev) != (object.state.kind, object.state.rdev)
                || current.symlink_target != object.state.symlink_target
                || (!is_kept && self.coverage[entry_index as usize] != Coverage::Selected)
            {
                continue;
            }
            // Restoring the inode in place changes it under all of its paths.
            if object.is_altered {
                self.check_entry(entry_index, Some(&current));
            }
            if !matches!(found, Some((Source::Kept(_), _))) {
                let source = if is_kept { Source::Kept } else { Source::Moved };
                found = Some((source(entry.path.clone()), current));
            }
        }
        Ok(found)
    }

    fn plan_ancestors(&mut self) -> io::Result<()> {
        let files = std::mem::take(&mut self.plan.files);
        for task in files.iter().filter(|task| !task.paths.is_empty()) {
            if task.source != Source::StoreLink {
                self.require_parent(&task.staging_path, true)?;
            }
            task.paths.iter().try_for_each(|path| self.require_parent(path, false))?;
        }
        self.plan.files = files;
        let directories: Vec<_> = self.created_directories.iter().copied().collect();
        directories.into_iter().try_for_each(|path| self.require_parent(path, false))
    }

    /// Adds the missing ancestors of `path` to the plan. With `is_for_staging`, they must exist
    /// before the staging phase.
    fn require_parent(&mut self, path: &Path, mut is_for_staging: bool) -> io::Result<()> {
        let mut missing = Vec::new();
        for directory in path.ancestors().skip(1) {
            if !self.checked_ancestors.insert((directory.into(), is_for_staging))
                || self.tree.find_state(directory)?.is_some_and(|state| state.is_directory())
            {
                break;
            }
            if !self.created_directories.contains(directory) {
                if !self.history.is_in_root(directory) {
                    let message = format!("{} is no longer a directory", printable(directory));
                    return Err(io::Error::new(io::ErrorKind::NotADirectory, message));
                }
                self.add_conflict(directory.into());
                is_for_staging = true;
            }
            if is_for_staging {
                self.plan.removals.remove(directory);
                missing.push(directory.to_owned());
            }
        }
        self.plan.missing_ancestors.extend(missing.into_iter().rev());
        Ok(())
    }
}
