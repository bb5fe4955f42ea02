//! A checkpoint's log, replayed into memory.
//!
//! The model is flat. Each path that a command touched has one entry, with the index of the object
//! (inode) that the path originally referred to. Renaming a directory touches every path beneath
//! it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::format::{
    ContentCopy, EntryIndex, FinalState, Header, InodeState, ObjectIndex, Record, Timestamp,
    corruption_error,
};
use crate::path::{PathMap, PathSet, ancestors_from_root, path_bytes, path_from_bytes};

/// An inode that existed before the command first touched it.
#[derive(Debug)]
pub(super) struct Object {
    pub state: InodeState,
    pub copy: Option<ContentCopy>,
    pub is_altered: bool,
}

#[derive(Debug)]
pub(super) struct Entry {
    pub path: Arc<Path>,
    pub before: Option<ObjectIndex>,
    pub is_displaced: bool,
    pub after: Option<Box<FinalState>>,
}

#[derive(Debug, Default)]
pub(super) struct History {
    pub header: Header,
    pub roots: HashSet<PathBuf>,
    pub objects: Vec<Object>,
    pub entries: Vec<Entry>,
    pub is_sealed: bool,
    pub last_selection: Vec<PathBuf>,
    /// The paths that partial rollbacks have restored, with their descendants.
    pub restored_paths: PathSet,
    entries_by_path: PathMap<EntryIndex>,
    /// Non-directories by inode number, oldest first.
    objects_by_ino: HashMap<u64, Vec<ObjectIndex>>,
}

/// Whether `path` is absolute, with no empty, `.` or `..` component.
pub(super) fn is_canonical(path: &Path) -> bool {
    let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..");
    let relative = path_bytes(path).strip_prefix(b"/");
    relative.is_some_and(|rest| rest.is_empty() || rest.split(|&byte| byte == b'/').all(is_name))
}

fn parse_path(path: &[u8]) -> io::Result<&Path> {
    let path = Some(path_from_bytes(path)).filter(|path| is_canonical(path));
    path.ok_or_else(|| corruption_error("a path is not absolute and normalized"))
}

fn get_indexed<T>(items: &mut [T], index: u32) -> io::Result<&mut T> {
    let error = || corruption_error(format_args!("index {index} is out of range"));
    items.get_mut(index as usize).ok_or_else(error)
}

impl History {
    pub(super) fn apply(&mut self, record: Record) -> io::Result<()> {
        match record {
            Record::Header(header) => self.header = header,
            Record::Root(path) => drop(self.roots.insert(parse_path(&path)?.into())),
            Record::Object(state) => {
                if !state.is_directory() {
                    let index = self.objects.len() as ObjectIndex;
                    self.objects_by_ino.entry(state.id.ino).or_default().push(index);
                }
                self.objects.push(Object { state, copy: None, is_altered: false });
            }
            Record::Entry(path, before) => {
                before.map(|index| get_indexed(&mut self.objects, index)).transpose()?;
                let path: Arc<Path> = parse_path(&path)?.into();
                let next_index = self.entries.len() as EntryIndex;
                let index = *self.entries_by_path.get_or_insert_with(&path, || next_index);
                let entry = Entry { path, before, is_displaced: false, after: None };
                match self.entries.get_mut(index as usize) {
                    Some(existing) => *existing = entry,
                    None => self.entries.push(entry),
                }
            }
            Record::Displaced(index) => get_indexed(&mut self.entries, index)?.is_displaced = true,
            Record::Altered(index) => get_indexed(&mut self.objects, index)?.is_altered = true,
            Record::Content(index, copy) => {
                get_indexed(&mut self.objects, index)?.copy = Some(copy)
            }
            Record::SealBegin => self.entries.iter_mut().for_each(|entry| entry.after = None),
            Record::Final(index, after) => {
                after.object.map(|index| get_indexed(&mut self.objects, index)).transpose()?;
                get_indexed(&mut self.entries, index)?.after = Some(after.into());
            }
            Record::SealEnd => self.is_sealed = true,
            Record::Selection(paths) => {
                let paths = paths.iter().map(|path| parse_path(path).map(PathBuf::from));
                self.last_selection = paths.collect::<io::Result<_>>()?;
            }
            Record::SelectionRestored => {
                self.last_selection.iter().for_each(|path| self.restored_paths.insert(path))
            }
        }
        Ok(())
    }

    pub(super) fn object(&self, index: ObjectIndex) -> &Object {
        &self.objects[index as usize]
    }

    pub(super) fn entry(&self, index: EntryIndex) -> &Entry {
        &self.entries[index as usize]
    }

    pub(super) fn find_entry(&self, path: &Path) -> Option<EntryIndex> {
        self.entries_by_path.get(path).copied()
    }

    /// The entries of the proper ancestors of `path`, from the root down.
    pub(super) fn list_ancestor_entries(&self, path: &Path) -> impl Iterator<Item = &Entry> {
        let ancestors = self.entries_by_path.list_ancestors(path);
        ancestors.filter(|(_, rest)| !rest.is_empty()).map(|(&index, _)| self.entry(index))
    }

    pub(super) fn original_state(&self, entry: &Entry) -> Option<&InodeState> {
        entry.before.map(|index| &self.object(index).state)
    }

    /// The entries in byte order of their paths, which puts a directory before its descendants.
    pub(super) fn sorted_entries(&self) -> Vec<EntryIndex> {
        let mut indexes: Vec<_> = (0..self.entries.len() as EntryIndex).collect();
        indexes.sort_unstable_by_key(|&index| path_bytes(&self.entry(index).path));
        indexes
    }

    pub(super) fn is_in_root(&self, path: &Path) -> bool {
        ancestors_from_root(path_bytes(path)).any(|dir| self.roots.contains(path_from_bytes(dir)))
    }

    /// Finds the object whose inode is `current`, the state of a recorded path.
    ///
    /// The btime distinguishes a new inode that reuses a freed inode's number. overlayfs changes
    /// the btime on copy-up, so for an object with no copy, an unchanged size is also accepted.
    pub(super) fn find_object(&self, current: &InodeState) -> Option<ObjectIndex> {
        let candidates = self.objects_by_ino.get(&current.id.ino)?;
        candidates.iter().rev().copied().find(|&index| {
            let Object { state, copy, .. } = self.object(index);
            let is_same_btime = state.id.btime == current.id.btime;
            // Device numbers can change across a reboot.
            let is_same_device = state.id.dev == current.id.dev
                || (is_same_btime && state.id.btime != Timestamp::default());
            is_same_device
                && (is_same_btime || (copy.is_none() && state.size == current.size))
                && (state.kind, state.rdev) == (current.kind, current.rdev)
                && state.symlink_target == current.symlink_target
        })
    }

    /// Finds the object whose inode is `current`, the state of a hard link that has no entry.
    pub(super) fn find_linked_object(&self, current: &InodeState) -> Option<ObjectIndex> {
        self.find_object(current).filter(|&index| {
            let state = &self.object(index).state;
            state.link_count > 1 && state.id.btime == current.id.btime
        })
    }

    /// Whether the command changed the entry, apart from a directory's timestamps.
    pub(super) fn is_changed(&self, entry: &Entry, after: Option<&FinalState>) -> bool {
        let Some(index) = entry.before else { return after.is_some() };
        let object = self.object(index);
        match after {
            Some(after) if object.state.is_directory() && after.state.is_directory() => {
                !object.state.has_same_attributes(&after.state)
            }
            Some(after) if after.object == Some(index) => {
                object.is_altered
                    && (after.is_content_changed || !object.state.has_same_metadata(&after.state))
            }
            // Otherwise another process removed or replaced it.
            _ => entry.is_displaced || object.is_altered,
        }
    }

    /// For each object, the entries that referred to it originally, and those that referred to it
    /// at the end.
    pub(super) fn group_by_object(&self) -> Vec<ObjectEntries> {
        let mut groups: Vec<ObjectEntries> = Vec::new();
        groups.resize_with(self.objects.len(), Default::default);
        for (entry, index) in self.entries.iter().zip(0..) {
            if let Some(object) = entry.before {
                groups[object as usize].before.push(index);
            }
            if let Some(object) = entry.after.as_ref().and_then(|after| after.object) {
                groups[object as usize].after.push(index);
            }
        }
        groups
    }
}

#[derive(Debug, Default)]
pub(super) struct ObjectEntries {
    pub before: Vec<EntryIndex>,
    pub after: Vec<EntryIndex>,
}

#[cfg(test)]
mod tests {
    use super::super::inode::Inode;
    use super::*;

    #[test]
    fn a_new_file_that_reuses_an_inode_number_is_not_the_original() {
        let file = std::fs::File::open(std::env::current_exe().unwrap()).unwrap();
        let original = Inode::read(file.into()).unwrap().state;
        let mut history = History::default();
        history.apply(Record::Object(original.clone())).unwrap();
        let mut copied_up = original.clone();
        copied_up.id.btime.0 += 1;
        assert_eq!(history.find_object(&InodeState { size: 0, ..original }), Some(0));
        assert_eq!(history.find_object(&copied_up), Some(0));
        assert_eq!(history.find_object(&InodeState { size: 0, ..copied_up }), None);
    }
}
