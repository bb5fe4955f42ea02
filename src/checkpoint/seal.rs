//! Sealing a checkpoint: recording the state of each touched path when the recording ends.

use std::io;
use std::path::PathBuf;

use foldhash::HashSet;

use super::archive::Archive;
use super::content::Content;
use super::format::{EntryIndex, FinalState, InodeState, Phase, Record, Status, Timestamp};
use super::history::ObjectEntries;
use super::store::{Operation, Store};
use super::tree::Tree;
use crate::path::path_bytes;

/// The file name prefix of the inodes that a rollback stages in the tree.
pub(super) const STAGING_PREFIX: &str = ".pinfold-rollback-";

/// Queues the seal's records in `archive`. Only a caller that `has_lease` may flush them.
pub(super) fn seal_archive(
    store: &Store,
    archive: &mut Archive,
    status: &Status,
    has_lease: bool,
) -> io::Result<()> {
    let tree = &mut Tree::default();
    record_other_links(store, archive, tree)?;
    let mut final_states = Vec::new();
    let (indexes, mut newest_ctime) = (archive.history.sorted_entries(), Timestamp::default());
    for (&index, position) in indexes.iter().zip(0..) {
        store.report_progress(Operation::Scan, position, indexes.len());
        let Some(mut after) = read_final_state(archive, tree, index)? else { continue };
        // Reading a file that lacks the owner's read bit takes a `chmod`, which updates its ctime.
        let InodeState { mode, mtime, ctime, .. } = after.state;
        let ctime = if mode & 0o400 == 0 { ctime.min(mtime) } else { ctime };
        after.is_late = status.phase != Phase::Recording
            && ctime > status.recording.end
            && !status.rollback.is_some_and(|rollback| rollback.contains_ctime(ctime));
        final_states.push((index, after));
    }

    // The store's hard link to an inode that is still in the tree would only raise its link count.
    let mut unlinked_objects = HashSet::default();
    if has_lease && !status.is_rolling_back() {
        for object in final_states.iter().filter_map(|(_, after)| after.object) {
            if archive.remove_link(object)? {
                unlinked_objects.insert(object);
            }
        }
    }

    let mut groups = archive.history.group_by_object();
    groups.iter_mut().for_each(|group| group.after.clear());
    for (index, after) in &final_states {
        after.object.iter().for_each(|&object| groups[object as usize].after.push(*index));
    }
    for (index, after) in &mut final_states {
        let entry = archive.history.entry(*index);
        if let Some(object) = entry.before {
            compare_contents(archive, tree, *index, &groups[object as usize], after)?;
        }
        if after.object.is_some_and(|object| unlinked_objects.contains(&object))
            && let Some(state) = tree.find_state(&entry.path)?
        {
            after.state.ctime = state.ctime;
        }
        newest_ctime = newest_ctime.max(after.state.ctime);
    }

    archive.append(Record::SealBegin)?;
    for (index, after) in final_states {
        archive.append(Record::Final(index, after))?;
    }
    archive.append(Record::SealEnd)?;
    newest_ctime.wait_until_past();
    Ok(())
}

pub(super) fn read_final_state(
    archive: &Archive,
    tree: &mut Tree,
    index: EntryIndex,
) -> io::Result<Option<FinalState>> {
    let state = tree.find_state(&archive.history.entry(index).path)?;
    Ok(state.map(|state| FinalState {
        object: archive.history.find_object(&state),
        state,
        is_content_changed: false,
        is_late: false,
    }))
}

/// Sets `after.is_content_changed`. The bytes are compared, because a command can reset the mtime,
/// and a write through `mmap` need not update it.
pub(super) fn compare_contents(
    archive: &Archive,
    tree: &mut Tree,
    index: EntryIndex,
    original_entries: &ObjectEntries,
    after: &mut FinalState,
) -> io::Result<()> {
    let entry = archive.history.entry(index);
    let Some(object_index) = entry.before else { return Ok(()) };
    let object = archive.history.object(object_index);
    let is_unwritten = after.object == Some(object_index) && object.copy.is_none();
    if !object.state.is_file() || !after.state.is_file() || is_unwritten {
        return Ok(());
    }
    let mut is_equal = || -> io::Result<bool> {
        let original = archive.open_original(tree, object_index, original_entries)?;
        match original.zip(tree.find_inode(&entry.path)?) {
            Some((original, inode)) => original.is_equal_to(&Content::of_inode(&inode)?),
            None => Ok(false),
        }
    };
    // Contents that cannot be read count as changed.
    after.is_content_changed =
        object.state.size != after.state.size || !is_equal().unwrap_or(false);
    Ok(())
}

/// Adds an entry for each untouched hard link to an altered inode. This searches the write grants,
/// so it is the one step whose cost depends on the size of the tree.
pub(super) fn record_other_links(
    store: &Store,
    archive: &mut Archive,
    tree: &mut Tree,
) -> io::Result<()> {
    let history = &archive.history;
    let groups = history.group_by_object();
    let incomplete = history.objects.iter().zip(&groups).filter(|(object, entries)| {
        object.is_altered
            && !object.state.is_directory()
            && object.state.link_count as usize > entries.before.len()
    });
    let (devices, inode_numbers): (HashSet<u64>, HashSet<u64>) =
        incomplete.map(|(object, _)| (object.state.id.dev, object.state.id.ino)).unzip();
    if inode_numbers.is_empty() {
        return Ok(());
    }
    let is_outermost =
        |root: &&PathBuf| !root.parent().is_some_and(|parent| history.is_in_root(parent));
    let mut directories: Vec<PathBuf> =
        history.roots.iter().filter(is_outermost).cloned().collect();
    let mut candidates = directories.clone();
    let mut directory_count = 0;
    while let Some(directory) = directories.pop() {
        directory_count += 1;
        store.report_progress(
            Operation::Scan,
            directory_count,
            directory_count + directories.len(),
        );
        // Another filesystem is entered only if it contains a recorded path.
        let is_searched = |state: InodeState| {
            devices.contains(&state.id.dev)
                || history.entries.iter().any(|entry| entry.path.starts_with(&directory))
        };
        if Some(&*directory) == archive.directory.parent()
            || !tree.find_state(&directory).ok().flatten().is_some_and(is_searched)
        {
            continue;
        }
        for child in tree.list_children(&directory).unwrap_or_default() {
            if inode_numbers.contains(&child.ino) {
                candidates.push(child.path.clone());
            }
            if child.is_directory {
                directories.push(child.path);
            }
        }
    }
    for path in candidates {
        let name = path.file_name().unwrap_or_default();
        if archive.history.find_entry(&path).is_none()
            && !name.as_encoded_bytes().starts_with(STAGING_PREFIX.as_bytes())
            && let Some(state) = tree.find_state(&path)?
            && let Some(object) = archive.history.find_linked_object(&state)
        {
            archive.append(Record::Entry(path_bytes(&path).into(), Some(object)))?;
        }
    }
    Ok(())
}
