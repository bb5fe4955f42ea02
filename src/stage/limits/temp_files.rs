//! Measures the memory that a jail's temporary files use.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use foldhash::HashSet;
use rustix::fs::{AtFlags, fstatfs, statat};
use rustix::io::Result;

use crate::path::{TreeWalker, open_path_fd, path_from_bytes};

/// The kernel memory of an inode and its directory entry, as tmpfs estimates it.
const INODE_SIZE: u64 = 1024;

/// The bytes that `stat` shows as allocated to a file, in memory or in swap.
pub(super) fn get_allocated_size(stat: &rustix::fs::Stat) -> u64 {
    stat.st_blocks as u64 * 512
}

/// Returns the bytes in use on the tmpfs of `fd`, unlinked files included. Returns `None` if it has
/// no size limit, because the kernel then does not count them.
pub(super) fn measure_tmpfs(fd: &OwnedFd) -> Option<u64> {
    let usage = fstatfs(fd).ok().filter(|usage| usage.f_blocks > 0)?;
    let block_count = usage.f_blocks.saturating_sub(usage.f_bfree);
    let inode_count = usage.f_files.saturating_sub(usage.f_ffree);
    Some(block_count * usage.f_bsize as u64 + inode_count * INODE_SIZE)
}

/// A per-run directory on a tmpfs that the jail shares with the host.
pub(super) struct TempDirMeter {
    pub device: u64,
    path: PathBuf,
    fd: OwnedFd,
    initial_tmpfs_usage: u64,
    /// The usage of the whole tmpfs at the last traversal, and that traversal's result.
    cache: Option<(u64, u64)>,
}

impl TempDirMeter {
    /// Returns `None` if `path` is not on a tmpfs.
    pub(super) fn new(path: &Path) -> Result<Option<TempDirMeter>> {
        let (fd, stat) = open_path_fd(path)?;
        Ok((fstatfs(&fd)?.f_type == libc::TMPFS_MAGIC).then(|| TempDirMeter {
            device: stat.id.dev,
            path: path.into(),
            initial_tmpfs_usage: measure_tmpfs(&fd).unwrap_or(0),
            fd,
            cache: None,
        }))
    }

    /// Returns the bytes that the files in the directory use.
    pub(super) fn measure_files(&mut self) -> u64 {
        let tmpfs_usage = measure_tmpfs(&self.fd);
        if let Some((_, size)) = self.cache.filter(|cache| Some(cache.0) == tmpfs_usage) {
            return size;
        }
        let (size, is_complete) = self.traverse_tree();
        let size = match tmpfs_usage {
            // A file that is renamed during the traversal is counted once, but one that is removed
            // may be counted along with its successor.
            Some(usage) if is_complete => size.min(usage),
            // The command has made a directory unreadable, so only the tmpfs's growth is known.
            Some(usage) => size.max(usage.saturating_sub(self.initial_tmpfs_usage)),
            None => size,
        };
        self.cache = tmpfs_usage.map(|usage| (usage, size));
        size
    }

    /// Returns the total size, and whether every entry was accessible.
    fn traverse_tree(&self) -> (u64, bool) {
        let (mut size, mut is_complete, mut seen_inodes) = (0, true, HashSet::default());
        let mut walker = TreeWalker::new(&self.path, ());
        while let Some(entry) = walker.next_entry() {
            let entry = match entry {
                Ok(entry) => entry,
                Err(directory) => {
                    is_complete &= directory.is_missing();
                    continue;
                }
            };
            // tmpfs also charges for each hard link.
            size += INODE_SIZE;
            let name = path_from_bytes(entry.name());
            match statat(entry.parent_fd(), name, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(stat) if seen_inodes.insert(stat.st_ino) => size += get_allocated_size(&stat),
                Ok(_) => {}
                Err(errno) => is_complete &= errno == rustix::io::Errno::NOENT,
            }
            if entry.is_dir() {
                entry.descend(());
            }
        }
        (size, is_complete)
    }
}
