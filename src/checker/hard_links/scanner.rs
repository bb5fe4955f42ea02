//! Reading the metadata of every file in a set of directory trees.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use foldhash::HashSet;
use rustix::fs::CWD;
use rustix::io::Errno;

use crate::error::{Context, Result};
use crate::path::{Identity, MountTable, Stat, path_from_bytes, walk_in_parallel};

/// Follows no symlink, and lists each directory once, however many roots or mounts contain it.
#[derive(Default)]
pub(crate) struct Scanner {
    visited: HashSet<Identity>,
    /// The directories that could not be listed or searched.
    pub unreadable: BTreeSet<PathBuf>,
}

impl Scanner {
    /// Calls `select` with the parent directory, name and metadata of each non-directory beneath
    /// `root`, and returns its results in no particular order. It skips a directory for which
    /// `should_enter` returns false.
    pub(crate) fn scan_tree<T: Send>(
        &mut self,
        root: &Path,
        should_enter: impl Fn(&Path, &Stat) -> bool + Sync,
        select: impl Fn(&Path, &Path, &Stat) -> Option<T> + Sync,
    ) -> Result<Vec<T>> {
        let (visited, unreadable) =
            (Mutex::new(&mut self.visited), Mutex::new(&mut self.unreadable));
        let is_new_directory =
            |path: &Path, stat: &Stat| should_enter(path, stat) && lock(&visited).insert(stat.id);
        let root_stat = Stat::at(CWD, root).ok().filter(|stat| stat.file_type.is_dir());
        if !root_stat.is_some_and(|stat| is_new_directory(root, &stat)) {
            return Ok(Vec::new());
        }
        walk_in_parallel(vec![(root.to_owned(), ())], |entry, results| {
            let (directory, errno) = match entry {
                Err(error) => (error.path, error.errno),
                Ok(entry) => match entry.stat() {
                    Ok(stat) => {
                        if !stat.file_type.is_dir() {
                            let name = path_from_bytes(entry.name());
                            results.extend(select(entry.parent_path(), name, &stat));
                        } else if is_new_directory(&entry.path(), &stat) {
                            entry.descend(());
                        }
                        return Ok(());
                    }
                    // The entry is the mount point of a FUSE or NFS server that has exited.
                    Err(Errno::STALE | Errno::NOTCONN) => return Ok(()),
                    // Another user's FUSE mount refuses `statx`, which must not hide its siblings.
                    Err(errno) => (entry.parent_path().to_owned(), errno),
                },
            };
            match errno {
                Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::SRCH => {}
                Errno::ACCESS | Errno::PERM => drop(lock(&unreadable).insert(directory)),
                _ => return Err(errno).path_context("search for hard links in", &directory),
            }
            Ok(())
        })
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `root` and the mount points beneath it. A scan that skips other filesystems must start at each,
/// because one of them can contain a mount of the relevant filesystem.
pub(crate) fn list_scan_roots<'a>(
    root: &'a Path,
    mounts: &'a MountTable,
) -> impl Iterator<Item = &'a Path> {
    std::iter::once(root).chain(mounts.mount_points().filter(move |point| point.starts_with(root)))
}
