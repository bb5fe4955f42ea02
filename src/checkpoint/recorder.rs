//! Saving the previous state before each change.
//!
//! `Recorder::record` returns `Ok` only when the store contains everything needed to undo the
//! change, so a crash at any point leaves a checkpoint that can be rolled back.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use rustix::fs::{Access, AtFlags, CWD, accessat, fstatfs};
use rustix::io::Errno;

use super::Store;
use super::archive::{Archive, sync_files};
use super::format::{EntryIndex, ObjectIndex, Phase, Record};
use super::inode::Inode;
use super::lease::Lease;
use super::seal::seal_archive;
use super::spelling::Spellings;
use super::tree::Tree;
use crate::checker::Mutation;
use crate::escape::printable;
use crate::path::{path_bytes, path_from_bytes, proc_fd_path};

/// Bounds the engine's memory, at about 500 bytes for each path.
const MAX_ENTRY_COUNT: usize = 4_000_000;
/// How long the total size of the other checkpoints is cached.
const USAGE_CACHE_TIME: Duration = Duration::from_secs(1);
/// vfat, exFAT, 9p, FUSE, CIFS and SMB2, whose inode numbers may not survive cache eviction.
const UNSTABLE_INODE_MAGICS: [u32; 6] =
    [0x4d44, 0x2011_bab0, 0x0102_1997, 0x6573_5546, 0xff53_4d42, 0xfe53_4d42];

#[derive(Debug)]
pub(super) struct Recorder {
    pub archive: Archive,
    pub lease: Lease,
    /// The entries that were touched since the caller last cleared this.
    pub touched_entries: Vec<EntryIndex>,
    pub store: Store,
    /// The size of the copied and hard-linked files.
    saved_size: u64,
    other_usage: Option<(Instant, u64)>,
    linked_objects: HashSet<ObjectIndex>,
    spellings: Spellings,
}

fn quota_error(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::QuotaExceeded, message)
}

impl Recorder {
    pub(super) fn new(store: &Store, mut lease: Lease) -> io::Result<Recorder> {
        lease.start_heartbeat()?;
        Ok(Recorder {
            archive: Archive::load(&lease.directory, 0)?,
            lease,
            touched_entries: Vec::new(),
            store: store.clone(),
            saved_size: 0,
            other_usage: None,
            linked_objects: HashSet::default(),
            spellings: Spellings::default(),
        })
    }

    pub(super) fn add_root(&mut self, path: &Path) -> io::Result<()> {
        if !self.archive.history.roots.contains(path) {
            self.archive.append(Record::Root(path_bytes(path).into()))?;
        }
        Ok(())
    }

    pub(super) fn record(&mut self, tree: &mut Tree, mutation: Mutation) -> io::Result<()> {
        self.touched_entries.clear();
        let result = self.save_previous_state(tree, mutation);
        self.commit().and(result)
    }

    /// Copies whatever is at `path`, so that it is saved even if no later change can be recorded.
    pub(super) fn save_path(&mut self, tree: &mut Tree, path: &Path) -> io::Result<()> {
        let current = tree.find_inode(path)?;
        let (_, object) = self.record_entry(path, current.as_ref())?;
        if let Some((object, inode)) = object.zip(current) {
            self.save_copy(object, &inode)?;
        }
        self.commit()
    }

    fn commit(&mut self) -> io::Result<()> {
        self.lease.set_size(self.size());
        self.archive.flush()
    }

    fn save_previous_state(&mut self, tree: &mut Tree, mutation: Mutation) -> io::Result<()> {
        match mutation {
            Mutation::Create(path) => self.record_creation(tree, path),
            Mutation::Write(path, fd) => match self.record_inode(tree, path, fd)? {
                Some((object, inode)) => self.save_copy(object, &inode),
                None => Ok(()),
            },
            Mutation::SetAttributes(path, fd) => match self.record_inode(tree, path, fd)? {
                Some((object, inode)) => {
                    self.archive.mark_altered(object)?;
                    self.save_if_inode_is_unstable(object, &inode)
                }
                None => Ok(()),
            },
            Mutation::SetFlags(path, fd) => match self.record_inode(tree, path, fd)? {
                Some(_) => Err(io::Error::new(
                    io::ErrorKind::Unsupported,
                    "a checkpoint cannot restore inode flags (chattr)",
                )),
                None => Ok(()),
            },
            Mutation::Remove(path) => {
                let path = self.spellings.canonicalize(tree, path)?;
                self.record_parent(tree, &path)?;
                self.record_removal(tree, &path)
            }
            Mutation::Link { from, inode, to } => {
                self.record_inode(tree, from, inode)?;
                self.record_creation(tree, to)
            }
            Mutation::Rename { from, to, is_exchange } => {
                let from = self.spellings.canonicalize(tree, from)?;
                let to = self.spellings.canonicalize(tree, to)?;
                self.record_parent(tree, &from)?;
                self.record_parent(tree, &to)?;
                self.record_move(tree, &from, &to)?;
                match is_exchange {
                    true => self.record_move(tree, &to, &from),
                    false => self.record_removal(tree, &to),
                }
            }
        }
    }

    fn record_creation(&mut self, tree: &mut Tree, path: &Path) -> io::Result<()> {
        let path = self.spellings.canonicalize(tree, path)?;
        self.record_parent(tree, &path)?;
        self.record_path(tree, &path)
    }

    /// Saves the mtime of the directory whose entries are about to change.
    fn record_parent(&mut self, tree: &mut Tree, path: &Path) -> io::Result<()> {
        match path.parent().filter(|parent| self.archive.history.is_in_root(parent)) {
            Some(parent) => self.record_path(tree, parent),
            None => Ok(()),
        }
    }

    fn record_path(&mut self, tree: &mut Tree, path: &Path) -> io::Result<()> {
        match self.archive.history.find_entry(path) {
            Some(entry) => self.touched_entries.push(entry),
            None => drop(self.record_entry(path, tree.find_inode(path)?.as_ref())?),
        }
        Ok(())
    }

    /// Records `current` as the original state of `path`, unless it has an entry. Returns the
    /// entry, and the object if `current` is an original inode.
    fn record_entry(
        &mut self,
        path: &Path,
        current: Option<&Inode>,
    ) -> io::Result<(EntryIndex, Option<ObjectIndex>)> {
        let history = &self.archive.history;
        let existing = history.find_entry(path);
        if let Some(index) = existing {
            let entry = history.entry(index);
            let original = entry.before.map(|object| history.object(object));
            let object = match current.map(|inode| &inode.state) {
                Some(state) if state.is_directory() => {
                    entry.before.filter(|&object| history.object(object).state.is_directory())
                }
                state => state.and_then(|state| history.find_object(state)),
            };
            // Another process has replaced an unsaved file, so its version becomes the original.
            let is_outdated = object.is_none()
                && current.is_some()
                && !entry.is_displaced
                && original.is_some_and(|original| original.copy.is_none());
            if !is_outdated {
                self.touched_entries.push(index);
                return Ok((index, object));
            }
        }
        let index = existing.unwrap_or(history.entries.len() as EntryIndex);
        if history.entries.len() >= MAX_ENTRY_COUNT {
            return Err(quota_error(format!("a checkpoint holds at most {MAX_ENTRY_COUNT} paths")));
        }
        let mut object = current.and_then(|inode| history.find_linked_object(&inode.state));
        self.check_quota(path_bytes(path).len() as u64)?;
        if let (None, Some(inode)) = (object, current) {
            object = Some(self.archive.history.objects.len() as ObjectIndex);
            self.archive.append(Record::Object(inode.state.clone()))?;
        }
        self.archive.append(Record::Entry(path_bytes(path).into(), object))?;
        self.touched_entries.push(index);
        Ok((index, object))
    }

    /// Records the inode behind `fd`. Returns it and its object, unless the command created it.
    fn record_inode(
        &mut self,
        tree: &mut Tree,
        path: &Path,
        fd: BorrowedFd,
    ) -> io::Result<Option<(ObjectIndex, Inode)>> {
        let inode = Inode::read(fd.try_clone_to_owned()?)?;
        if inode.state.link_count == 0 {
            return Ok(None);
        }
        let path = self.spellings.canonicalize(tree, path)?;
        // The descriptor belongs to the jail's mount, and can be read-only or `nodev` there.
        if let Some(current) = tree.find_inode(&path)?
            && current.state.is_same_inode(&inode.state)
        {
            let (_, object) = self.record_entry(&path, Some(&current))?;
            return Ok(object.map(|object| (object, current)));
        }
        // The entry was renamed or removed. If the command did that, the inode is known or new.
        let history = &self.archive.history;
        let last_path =
            path_bytes(&path).strip_suffix(b" (deleted)").map_or(&*path, path_from_bytes);
        match history.find_object(&inode.state) {
            Some(object) => Ok(Some((object, inode))),
            None if [&*path, last_path].iter().any(|path| history.find_entry(path).is_some()) => {
                Ok(None)
            }
            None => Err(Errno::STALE.into()),
        }
    }

    /// Records that `inode` is about to be unlinked or renamed from `path`. Returns its object if
    /// it is an original.
    fn record_displacement(
        &mut self,
        path: &Path,
        inode: &Inode,
    ) -> io::Result<Option<ObjectIndex>> {
        let (index, object) = self.record_entry(path, Some(inode))?;
        let entry = self.archive.history.entry(index);
        // Removing or renaming a mount point fails with `EBUSY`.
        if entry.before.is_some() && !entry.is_displaced && !inode.is_mount_root {
            self.archive.append(Record::Displaced(index))?;
        }
        Ok(object.filter(|_| !inode.state.is_directory()))
    }

    fn record_removal(&mut self, tree: &mut Tree, path: &Path) -> io::Result<()> {
        let Some(inode) = tree.find_inode(path)? else { return Ok(()) };
        let Some(object) = self.record_displacement(path, &inode)? else { return Ok(()) };
        if !self.linked_objects.contains(&object) {
            let has_copy = self.archive.history.object(object).copy.is_some();
            let size = if has_copy { 0 } else { inode.stored_size };
            self.check_quota(size)?;
            if self.archive.save_inode(object, &inode)? {
                self.linked_objects.insert(object);
            }
            self.saved_size += size;
        }
        Ok(())
    }

    /// Records `from` and its descendants, and the paths that they will have beneath `to`. No
    /// contents are saved: the inodes stay in the tree, where the seal finds them.
    fn record_move(&mut self, tree: &mut Tree, from: &Path, to: &Path) -> io::Result<()> {
        let mut pending = vec![(from.to_owned(), to.to_owned())];
        while let Some((source, destination)) = pending.pop() {
            let Some(inode) = tree.find_inode(&source)? else { continue };
            if source != from && inode.is_mount_root {
                let message = format!("{} is a mount point", printable(&source));
                return Err(io::Error::new(io::ErrorKind::ResourceBusy, message));
            }
            if let Some(object) = self.record_displacement(&source, &inode)? {
                self.save_if_inode_is_unstable(object, &inode)?;
            }
            self.record_path(tree, &destination)?;
            if inode.state.is_directory() {
                check_movable_entries(&source, &inode)?;
                // Listing an inaccessible directory changes its mode temporarily.
                self.archive.flush()?;
                for child in tree.list_children(&source)? {
                    let destination = destination.join(child.path.file_name().unwrap_or_default());
                    pending.push((child.path, destination));
                }
            }
        }
        Ok(())
    }

    fn save_if_inode_is_unstable(&mut self, object: ObjectIndex, inode: &Inode) -> io::Result<()> {
        match UNSTABLE_INODE_MAGICS.contains(&(fstatfs(&inode.handle)?.f_type as u32)) {
            true => self.save_copy(object, inode),
            false => Ok(()),
        }
    }

    fn save_copy(&mut self, object: ObjectIndex, inode: &Inode) -> io::Result<()> {
        let is_needed = inode.state.is_file() && self.archive.history.object(object).copy.is_none();
        let size = if is_needed { inode.stored_size } else { 0 };
        self.check_quota(size)?;
        self.archive.save_copy(object, inode)?;
        self.saved_size += size;
        Ok(())
    }

    fn size(&self) -> u64 {
        self.saved_size + self.archive.log_length + self.archive.pending_size() as u64
    }

    fn check_quota(&mut self, additional_size: u64) -> io::Result<()> {
        let other_usage = match self.other_usage {
            _ if additional_size == 0 => return Ok(()),
            Some((time, usage)) if time.elapsed() < USAGE_CACHE_TIME => usage,
            _ => {
                let usage = self.store.measure_usage(&self.archive.directory)?;
                self.other_usage.insert((Instant::now(), usage)).1
            }
        };
        let (usage, limit) = (other_usage.saturating_add(self.size()), self.store.max_size);
        if usage.saturating_add(additional_size) <= limit {
            return Ok(());
        }
        if self.store.prune().is_ok_and(|removed_count| removed_count > 0) {
            self.other_usage = None;
            return self.check_quota(additional_size);
        }
        Err(quota_error(format!(
            "the store holds {usage} bytes, and {additional_size} more would exceed its limit of \
             {limit} bytes"
        )))
    }

    /// Ends the recording. If the seal cannot be written, a later reader repeats it.
    pub(super) fn finish(mut self) -> io::Result<()> {
        let seal_result = seal_archive(&self.store, &mut self.archive, &self.lease.status(), true);
        let is_empty = self.archive.history.entries.is_empty();
        let write_result = seal_result.and_then(|()| self.archive.flush());
        let sync_result = if is_empty { Ok(()) } else { sync_files(&self.archive.directory) };
        self.lease.update(|status| {
            status.phase = Phase::Recorded;
            status.size = self.saved_size + self.archive.log_length;
            if !is_empty && sync_result.is_ok() {
                status.synced_log_length = self.archive.log_length;
            }
        })?;
        if !is_empty {
            self.lease.sync()?;
        }
        match write_result.and(sync_result) {
            Err(error) if super::is_out_of_space(&error) => Ok(()),
            result => result,
        }
    }
}

/// A rollback moves a renamed directory's entries one by one, which needs write access to it.
fn check_movable_entries(path: &Path, directory: &Inode) -> io::Result<()> {
    let access = Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK;
    if directory.state.uid == rustix::process::geteuid().as_raw()
        || accessat(CWD, proc_fd_path(&directory.handle), access, AtFlags::empty()).is_ok()
    {
        return Ok(());
    }
    let message = format!("{} belongs to another user and is not writable", printable(path));
    Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
}
