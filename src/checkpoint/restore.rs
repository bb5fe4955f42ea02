//! Executing a rollback's plan.
//!
//! The staging phase collects each original inode at a unique staging path, removes what the run
//! created, and restores contents. The placing phase then only creates directory entries. Every
//! step can be repeated, and the stored phase determines where a resumed rollback starts.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{CWD, OFlags};

use super::archive::Archive;
use super::content::Content;
use super::format::{InodeState, ObjectIndex};
use super::inode::{Inode, OWNER_READ_WRITE};
use super::is_out_of_space;
use super::plan::{DirectoryTask, FileTask, Plan, Source};
use super::recorder::Recorder;
use super::store::{Operation, Store};
use super::tree::Tree;
use super::unsynced::UnsyncedFiles;
use crate::checker::Mutation;
use crate::error::{Context, Error, Result};
use crate::path::open_no_symlinks;

pub(super) struct Restorer<'a> {
    pub store: &'a Store,
    pub archive: &'a mut Archive,
    pub plan: &'a Plan,
    pub tree: Tree,
    /// Saves what the rollback replaces.
    pub recorder: Option<&'a mut Recorder>,
    /// Whether the recorder ran out of space. Conflicting paths were saved before any other.
    pub is_recorder_full: bool,
    pub attribute_errors: Vec<Error>,
    pub unsynced: UnsyncedFiles,
}

fn concurrent_change_error() -> io::Error {
    io::Error::other("another process changed it during the rollback")
}

impl Restorer<'_> {
    pub(super) fn run_staging_phase(&mut self) -> Result<()> {
        let plan = self.plan;
        for path in &plan.missing_ancestors {
            self.create_ancestor(path).path_context("create the directory", path)?;
        }
        for &(entry, object) in &plan.inodes_to_save {
            let path = self.archive.history.entry(entry).path.clone();
            let mut save = || {
                let inode = self.tree.find_inode(&path)?.ok_or_else(concurrent_change_error)?;
                self.archive.save_inode(object, &inode)?;
                self.archive.flush()
            };
            save().path_context("save", &path)?;
        }
        // Inodes are staged before their paths are removed. Copies are created after the removals,
        // which free space, unless they are read from the tree.
        let is_copied_from_store = |task: &&FileTask| {
            task.source == Source::Copy && self.archive.history.object(task.object).copy.is_some()
        };
        let (late_tasks, early_tasks): (Vec<_>, Vec<_>) =
            plan.files.iter().partition(is_copied_from_store);
        self.for_each_task(early_tasks, Self::stage_inode)?;
        self.remove_paths()?;
        self.for_each_task(late_tasks, Self::stage_inode)?;
        self.for_each_task(plan.files.iter().collect(), Self::restore_in_place)?;
        self.sync_tree()
    }

    pub(super) fn run_placing_phase(&mut self, is_resumed: bool) -> Result<()> {
        let plan = self.plan;
        if is_resumed {
            self.remove_paths()?;
            for path in &plan.missing_ancestors {
                self.create_ancestor(path).path_context("create the directory", path)?;
            }
        }
        self.for_each_directory(plan.directories.iter(), Self::create_directory)?;
        self.for_each_task(plan.files.iter().collect(), Self::place_inode)?;
        for (path, mode) in &plan.restricted_files {
            self.reset_temporary_mode(path, *mode).path_context("restore", path)?;
        }
        self.for_each_directory(plan.directories.iter().rev(), Self::restore_directory)?;
        self.sync_tree()
    }

    fn for_each_task(
        &mut self,
        tasks: Vec<&FileTask>,
        step: fn(&mut Self, &FileTask) -> io::Result<()>,
    ) -> Result<()> {
        for (position, task) in tasks.iter().enumerate() {
            self.store.report_progress(Operation::Restore, position, tasks.len());
            step(self, task)
                .or_else(|error| Err(error).path_context("restore", self.original_path(task)))?;
        }
        Ok(())
    }

    fn for_each_directory<'t>(
        &mut self,
        tasks: impl ExactSizeIterator<Item = &'t DirectoryTask>,
        step: fn(&mut Self, &DirectoryTask, &Path, &InodeState) -> io::Result<()>,
    ) -> Result<()> {
        let total = tasks.len();
        for (position, task) in tasks.enumerate() {
            self.store.report_progress(Operation::Restore, position, total);
            let entry = self.archive.history.entry(task.entry);
            if let Some(original) = self.archive.history.original_state(entry).cloned() {
                let path = entry.path.clone();
                step(self, task, &path, &original).path_context("restore", &path)?;
            }
        }
        Ok(())
    }

    fn original_path(&self, task: &FileTask) -> &Path {
        &self.archive.history.entry(self.plan.groups[task.object as usize].before[0]).path
    }

    fn record(&mut self, mutation: Mutation) -> io::Result<()> {
        let Some(recorder) = self.recorder.as_mut().filter(|_| !self.is_recorder_full) else {
            return Ok(());
        };
        match recorder.record(&mut self.tree, mutation) {
            Err(error) if is_out_of_space(&error) => self.is_recorder_full = true,
            result => result?,
        }
        Ok(())
    }

    fn remove_path(&mut self, path: &Path) -> io::Result<()> {
        self.record(Mutation::Remove(path))?;
        self.tree.remove(path)
    }

    fn rename_path(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        self.record(Mutation::Rename { from, to, is_exchange: false })?;
        self.tree.rename(from, to)
    }

    fn remove_paths(&mut self) -> Result<()> {
        for (position, path) in self.plan.removals.iter().rev().enumerate() {
            self.store.report_progress(Operation::Remove, position, self.plan.removals.len());
            let history = &self.archive.history;
            let after =
                history.find_entry(path).and_then(|index| history.entry(index).after.as_ref());
            let object =
                after.filter(|after| after.state.link_count > 1).and_then(|after| after.object);
            let result = object.map_or(Ok(()), |object| self.record_original_paths(object));
            result.and_then(|()| self.remove_path(path)).path_context("remove", path)?;
        }
        Ok(())
    }

    /// Records an inode's original paths, which remain when another of its paths is removed. The
    /// seal then finds the inode, and keeps no hard link that would raise the restored link count.
    fn record_original_paths(&mut self, object: ObjectIndex) -> io::Result<()> {
        for &index in &self.plan.groups[object as usize].before {
            let path = self.archive.history.entry(index).path.clone();
            self.record(Mutation::Create(&path))?;
        }
        Ok(())
    }

    fn is_directory(&mut self, path: &Path) -> io::Result<bool> {
        Ok(self.tree.find_state(path)?.is_some_and(|state| state.is_directory()))
    }

    fn create_ancestor(&mut self, path: &Path) -> io::Result<()> {
        if !self.is_directory(path)? {
            self.remove_path(path)?;
            self.record(Mutation::Create(path))?;
            self.tree.create_directory(path)?;
        }
        Ok(())
    }

    /// Opens the inode at `path`, which must match `task.source_id` if that is set.
    fn open_source(&mut self, task: &FileTask, path: &Path) -> io::Result<Inode> {
        let kind = self.archive.history.object(task.object).state.kind;
        let is_expected = |Inode { state, .. }: &Inode| {
            state.kind == kind && task.source_id.is_none_or(|id| id == (state.id.dev, state.id.ino))
        };
        self.tree.find_inode(path)?.filter(is_expected).ok_or_else(concurrent_change_error)
    }

    fn stage_inode(&mut self, task: &FileTask) -> io::Result<()> {
        let (staging_path, partial_path) =
            (&task.staging_path, task.staging_path.with_extension("part"));
        // A killed rollback may have left an incomplete copy.
        if self.tree.find_inode(&partial_path)?.is_some() {
            self.remove_path(&partial_path)?;
        }
        match &task.source {
            Source::Moved(path) => self.rename_path(path, staging_path),
            Source::Kept(path) if !task.paths.is_empty() => {
                let inode = self.open_source(task, path)?;
                self.record(Mutation::Link {
                    from: path,
                    inode: inode.handle.as_fd(),
                    to: staging_path,
                })?;
                self.tree.link(&inode, staging_path)
            }
            Source::Copy => {
                self.create_copy(task, &partial_path)?;
                self.rename_path(&partial_path, staging_path)
            }
            Source::Kept(_) | Source::Staged | Source::StoreLink => Ok(()),
        }
    }

    fn create_copy(&mut self, task: &FileTask, path: &Path) -> io::Result<()> {
        let original = self.archive.history.object(task.object).state.clone();
        self.record(Mutation::Create(path))?;
        let file = self.tree.create_like(path, &original)?;
        let inode = match &file {
            Some(file) => Inode::read(file.try_clone()?.into())?,
            None => self.open_source(task, path)?,
        };
        if let Some(file) = file {
            let entries = &self.plan.groups[task.object as usize];
            let content = self.archive.open_original(&mut self.tree, task.object, entries)?;
            content.ok_or_else(concurrent_change_error)?.append_to(&file, 0)?;
            self.unsynced.add(file)?;
        }
        let results = [inode.restore_attributes(&original), inode.restore_times(&original)];
        let path = self.original_path(task).to_owned();
        self.collect_attribute_errors(results, &path)
    }

    /// Restores the contents and attributes of an inode that is being reused.
    fn restore_in_place(&mut self, task: &FileTask) -> io::Result<()> {
        let object = self.archive.history.object(task.object);
        let path = match &task.source {
            _ if !object.is_altered => return Ok(()),
            Source::Copy => return Ok(()),
            Source::Kept(path) => path.to_path_buf(),
            Source::Staged | Source::Moved(_) => task.staging_path.clone(),
            Source::StoreLink => self.archive.link_path(task.object),
        };
        let (original, is_in_tree) = (object.state.clone(), task.source != Source::StoreLink);
        let inode = self.open_source(task, &path)?;
        let copy = self.archive.open_copy(task.object)?;
        // With no copy, contents that another process wrote stay, and so must their mtime.
        let restores_times = copy.is_some() || !self.is_written_by_others(task, &inode.state);
        let differing_copy = match copy {
            Some(copy) if !copy.is_equal_to(&Content::of_inode(&inode)?)? => Some(copy),
            _ if inode.state.has_same_metadata(&original) => return Ok(()),
            _ => None,
        };
        if is_in_tree {
            let mutation =
                if differing_copy.is_some() { Mutation::Write } else { Mutation::SetAttributes };
            self.record(mutation(&path, inode.handle.as_fd()))?;
        }
        if let Some(copy) = differing_copy {
            let file = inode.open(OFlags::WRONLY)?;
            copy.overwrite(&file)?;
            self.unsynced.add(file)?;
        }
        let attribute_result = inode.restore_attributes(&original);
        let time_result = if restores_times { inode.restore_times(&original) } else { Ok(()) };
        let path = self.original_path(task).to_owned();
        self.collect_attribute_errors([attribute_result, time_result], &path)
    }

    fn is_written_by_others(&self, task: &FileTask, current: &InodeState) -> bool {
        let history = &self.archive.history;
        let entries = self.plan.groups[task.object as usize].after.iter();
        let mut final_states = entries.filter_map(|&index| history.entry(index).after.as_ref());
        current.size != history.object(task.object).state.size
            || final_states.any(|after| after.state.mtime != current.mtime)
    }

    /// An attribute that this process has no permission to set does not stop the rollback.
    fn collect_attribute_errors(
        &mut self,
        results: [io::Result<()>; 2],
        path: &Path,
    ) -> io::Result<()> {
        match results.into_iter().collect::<io::Result<()>>() {
            Err(error) if is_out_of_space(&error) => return Err(error),
            result => self
                .attribute_errors
                .extend(result.path_context("restore the attributes of", path).err()),
        }
        Ok(())
    }

    fn create_directory(
        &mut self,
        _: &DirectoryTask,
        path: &Path,
        original: &InodeState,
    ) -> io::Result<()> {
        if !self.is_directory(path)? {
            self.record(Mutation::Create(path))?;
            self.tree.create_like(path, original)?;
        }
        Ok(())
    }

    fn place_inode(&mut self, task: &FileTask) -> io::Result<()> {
        let is_in_store = task.source == Source::StoreLink;
        // A resumed rollback would mistake the store's link for a source that is yet to be placed.
        if !is_in_store && !task.has_remaining_paths {
            self.archive.remove_link(task.object)?;
        }
        let source_path = match &task.source {
            Source::Kept(_) if task.paths.is_empty() => return Ok(()),
            Source::StoreLink => self.archive.link_path(task.object),
            _ => task.staging_path.clone(),
        };
        let (inode, keeps_source) =
            (self.open_source(task, &source_path)?, is_in_store && task.has_remaining_paths);
        // Renaming to the last path works on filesystems that have no hard links.
        let renamed = task.paths.last().filter(|_| !keeps_source);
        for path in &task.paths[..task.paths.len() - usize::from(renamed.is_some())] {
            self.record(Mutation::Create(path))?;
            self.tree.link(&inode, path)?;
        }
        match (renamed, is_in_store) {
            (Some(path), true) => {
                self.record(Mutation::Create(path))?;
                self.tree.rename(&source_path, path)
            }
            (Some(path), false) => self.rename_path(&source_path, path),
            (None, true) if keeps_source => Ok(()),
            (None, true) => self.tree.remove(&source_path),
            (None, false) => {
                self.record_original_paths(task.object)?;
                self.remove_path(&source_path)
            }
        }
    }

    /// A process that was killed while it read the inode may have left it with a temporary mode.
    fn reset_temporary_mode(&mut self, path: &Path, mode: u16) -> io::Result<()> {
        let is_temporary = |inode: &Inode| inode.state.mode == mode | OWNER_READ_WRITE;
        let Some(inode) = self.tree.find_inode(path)?.filter(is_temporary) else { return Ok(()) };
        self.record(Mutation::SetAttributes(path, inode.handle.as_fd()))?;
        self.collect_attribute_errors([inode.set_mode(mode).map_err(Into::into), Ok(())], path)
    }

    fn restore_directory(
        &mut self,
        task: &DirectoryTask,
        path: &Path,
        original: &InodeState,
    ) -> io::Result<()> {
        let inode = self.tree.find_inode(path)?.filter(|inode| inode.state.is_directory());
        let inode = inode.ok_or_else(concurrent_change_error)?;
        let restores_attributes =
            task.restores_attributes && !inode.state.has_same_attributes(original);
        if !restores_attributes && inode.state.mtime == original.mtime {
            return Ok(());
        }
        self.record(Mutation::SetAttributes(path, inode.handle.as_fd()))?;
        let mut results = [Ok(()), inode.restore_times(original)];
        // Only the owner can set timestamps, so this is expected in a shared directory like /tmp.
        if inode.state.uid != rustix::process::geteuid().as_raw() {
            results[1] = Ok(());
        }
        if restores_attributes {
            self.tree.keep_current_mode(path);
            results[0] = inode.restore_attributes(original);
        }
        self.collect_attribute_errors(results, path)
    }

    /// Makes the work so far durable, before the store records that it is done.
    fn sync_tree(&mut self) -> Result<()> {
        let history = &self.archive.history;
        let mut sync = || {
            for task in &self.plan.directories {
                let flags = OFlags::RDONLY | OFlags::DIRECTORY;
                // It may be unreadable, or not yet created.
                if let Ok(directory) = open_no_symlinks(CWD, &history.entry(task.entry).path, flags)
                {
                    self.unsynced.add(directory.into())?;
                }
            }
            self.unsynced.sync()
        };
        sync().context("sync the restored files")
    }
}
