//! The list of a checkpoint's changes, and the contents on each side of them.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fmt, io};

use super::archive::Archive;
use super::content::Content;
use super::format::{EntryIndex, FileKind, FinalState, InodeState, Status, Timestamp};
use super::history::{History, ObjectEntries};
use super::store::Store;
use super::tree::Tree;
use crate::error::{Context, Result};
use crate::fork::OnceLock;
use crate::path::{Identity, path_from_bytes};

/// How a path changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    /// It did not exist before.
    Create,
    /// Its type, contents, symlink target, mode, owner or xattrs changed, or a non-directory's mtime.
    Modify,
    /// It does not exist afterwards.
    Delete,
}

impl ChangeKind {
    /// The name that the journal and `pinfold diff --json` use.
    pub fn name(self) -> &'static str {
        match self {
            ChangeKind::Create => "create",
            ChangeKind::Modify => "modify",
            ChangeKind::Delete => "delete",
        }
    }
}

impl fmt::Display for ChangeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The state of a path before or after a change.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileState {
    /// The type.
    pub kind: FileKind,
    /// The permission, set-id and sticky bits.
    pub mode: u32,
    /// The owner.
    pub uid: u32,
    /// The group.
    pub gid: u32,
    /// `st_size`.
    pub size: u64,
    /// The modification time.
    pub mtime: SystemTime,
    /// A symlink's target.
    pub symlink_target: Option<PathBuf>,
    /// The extended attributes, sorted by name.
    pub xattrs: Vec<(OsString, Vec<u8>)>,
    /// The device and inode numbers.
    pub identity: Identity,
}

impl FileState {
    fn new(state: &InodeState) -> FileState {
        let xattrs = state.xattrs.iter().cloned();
        let is_symlink = state.kind == FileKind::Symlink;
        FileState {
            kind: state.kind,
            mode: state.mode.into(),
            uid: state.uid,
            gid: state.gid,
            size: state.size,
            mtime: state.mtime.to_system_time(),
            symlink_target: is_symlink.then(|| path_from_bytes(&state.symlink_target).into()),
            xattrs: xattrs.map(|(name, value)| (OsString::from_vec(name), value)).collect(),
            identity: Identity { dev: state.id.dev, ino: state.id.ino },
        }
    }
}

/// A path that differs between the start and the end of a checkpoint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Change {
    /// The real path.
    pub path: PathBuf,
    /// How it changed.
    pub kind: ChangeKind,
    /// Its state at the start.
    pub before: Option<FileState>,
    /// Its state at the end.
    pub after: Option<FileState>,
    /// Whether it was a regular file both before and after, with different contents.
    pub is_content_changed: bool,
    /// For a created path, the deleted path whose inode it has, with unchanged contents.
    pub renamed_from: Option<PathBuf>,
    entry: EntryIndex,
}

pub(super) fn describe_change(
    history: &History,
    index: EntryIndex,
    after: Option<&FinalState>,
) -> Option<Change> {
    let entry = history.entry(index);
    let before = history.original_state(entry);
    let kind = match (before, after) {
        _ if !history.is_changed(entry, after) => return None,
        (None, _) => ChangeKind::Create,
        (_, None) => ChangeKind::Delete,
        // An identical copy has replaced the inode.
        (Some(before), Some(after))
            if !after.is_content_changed && before.has_same_metadata(&after.state) =>
        {
            return None;
        }
        _ => ChangeKind::Modify,
    };
    Some(Change {
        path: entry.path.to_path_buf(),
        kind,
        before: before.map(FileState::new),
        after: after.map(|after| FileState::new(&after.state)),
        is_content_changed: after.is_some_and(|after| after.is_content_changed),
        renamed_from: None,
        entry: index,
    })
}

#[derive(Debug)]
struct IndexedArchive {
    archive: Archive,
    groups: Vec<ObjectEntries>,
}

impl IndexedArchive {
    fn new(archive: Archive) -> IndexedArchive {
        IndexedArchive { groups: archive.history.group_by_object(), archive }
    }

    /// The original contents of `path`, if it was a file with the size and mtime of `expected`.
    fn open_original(
        &self,
        tree: &mut Tree,
        path: &Path,
        expected: &InodeState,
    ) -> io::Result<Option<Content>> {
        let history = &self.archive.history;
        match history.find_entry(path).and_then(|index| history.entry(index).before) {
            Some(object) if is_same_version(&history.object(object).state, expected) => {
                self.archive.verify_copy(object)?;
                self.archive.open_original(tree, object, &self.groups[object as usize])
            }
            _ => Ok(None),
        }
    }
}

fn is_same_version(state: &InodeState, expected: &InodeState) -> bool {
    state.is_file() && (state.size, state.mtime) == (expected.size, expected.mtime)
}

/// What a checkpoint changed.
#[derive(Debug)]
pub struct Diff {
    changes: Vec<Change>,
    own: IndexedArchive,
    store: Store,
    start: Timestamp,
    /// Oldest first. They contain the contents that later runs and rollbacks replaced.
    later_archives: OnceLock<Vec<IndexedArchive>>,
}

impl Diff {
    pub(super) fn new(store: &Store, archive: Archive, status: &Status) -> Diff {
        let own = IndexedArchive::new(archive);
        let (history, mut changes) = (&own.archive.history, Vec::new());
        let mut renamed_counts = vec![0; own.groups.len()];
        for index in history.sorted_entries() {
            let after = history.entry(index).after.as_deref();
            let Some(mut change) = describe_change(history, index, after) else { continue };
            if change.kind == ChangeKind::Create
                && let Some(object) = after.and_then(|after| after.object)
                && history.object(object).copy.is_none()
            {
                // Each deleted hard link is the source of at most one rename.
                let position = &mut renamed_counts[object as usize];
                for &source in &own.groups[object as usize].before[*position..] {
                    *position += 1;
                    if history.entry(source).after.is_none() {
                        change.renamed_from = Some(history.entry(source).path.to_path_buf());
                        break;
                    }
                }
            }
            changes.push(change);
        }
        let (store, start) = (store.clone(), status.recording.start);
        Diff { changes, own, store, start, later_archives: OnceLock::new() }
    }

    /// The changes, sorted by path.
    pub fn changes(&self) -> &[Change] {
        &self.changes
    }

    /// The contents of the regular file that `change.before` describes.
    ///
    /// `None` means that there is no such file, or that another process has since modified or
    /// removed a file whose contents the run left unchanged.
    ///
    /// # Errors
    ///
    /// Fails if the file that holds the contents cannot be read.
    pub fn read_before(&self, change: &Change) -> Result<Option<Vec<u8>>> {
        let history = &self.own.archive.history;
        let entry = history.entries.get(change.entry as usize);
        self.read_version(change, entry.and_then(|entry| history.original_state(entry)), true)
    }

    /// The contents of the regular file that `change.after` describes.
    ///
    /// They are read from the tree, or from the later checkpoint that replaced them. `None` means
    /// that there is no such file, or that it has since been changed without a checkpoint.
    ///
    /// # Errors
    ///
    /// Fails if the file that holds the contents cannot be read.
    pub fn read_after(&self, change: &Change) -> Result<Option<Vec<u8>>> {
        let entry = self.own.archive.history.entries.get(change.entry as usize);
        self.read_version(change, entry.and_then(|entry| Some(&entry.after.as_ref()?.state)), false)
    }

    fn read_version(
        &self,
        change: &Change,
        state: Option<&InodeState>,
        is_original: bool,
    ) -> Result<Option<Vec<u8>>> {
        let Some(state) = state.filter(|state| state.is_file()) else { return Ok(None) };
        let tree = &mut Tree::default();
        let content = match is_original {
            true => self.own.open_original(tree, &change.path, state),
            false => self.open_final(tree, &change.path, state),
        };
        let bytes = content.and_then(|content| content.as_ref().map(Content::read_all).transpose());
        bytes.path_context("read the contents of", &change.path)
    }

    fn open_final(
        &self,
        tree: &mut Tree,
        path: &Path,
        expected: &InodeState,
    ) -> io::Result<Option<Content>> {
        let current =
            tree.find_inode(path)?.filter(|inode| is_same_version(&inode.state, expected));
        if current.as_ref().is_none_or(|inode| inode.state.ctime != expected.ctime) {
            for later in self.later_archives.get_or_init(|| self.load_later_archives()) {
                if let Ok(Some(content)) = later.open_original(tree, path, expected) {
                    return Ok(Some(content));
                }
            }
        }
        current.as_ref().map(Content::of_inode).transpose()
    }

    fn load_later_archives(&self) -> Vec<IndexedArchive> {
        let statuses = self.store.read_statuses().unwrap_or_default();
        let later = statuses.iter().rev().filter(|(_, status)| status.recording.start > self.start);
        later.filter_map(|(path, _)| Archive::load(path, 0).ok().map(IndexedArchive::new)).collect()
    }
}
