//! Making a journal file durable. Concurrent callers share one `fdatasync` (group commit).

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, PoisonError};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::fork::OnceLock;

/// Runs one flush for all the callers that were waiting when it began.
pub(super) struct GroupCommit {
    request_count: AtomicU64,
    /// The number of requests that completed flushes cover. A failure is permanent: the kernel
    /// reports a writeback error once, and a later `fdatasync` succeeds without the lost pages.
    covered_count: Mutex<Result<u64, Errno>>,
}

impl Default for GroupCommit {
    fn default() -> GroupCommit {
        GroupCommit { request_count: AtomicU64::new(0), covered_count: Mutex::new(Ok(0)) }
    }
}

impl GroupCommit {
    /// Returns once a `flush` that began after this call has completed, on any thread.
    pub(super) fn commit(&self, flush: impl FnOnce() -> Result<(), Errno>) -> Result<(), Errno> {
        let request_number = self.request_count.fetch_add(1, SeqCst) + 1;
        let mut covered = self.covered_count.lock().unwrap_or_else(PoisonError::into_inner);
        if (*covered)? < request_number {
            let request_count = self.request_count.load(SeqCst);
            *covered = flush().map(|()| request_count);
        }
        covered.map(drop)
    }
}

/// The directory entry of a journal file, which `fdatasync` on the file does not cover.
pub(super) struct DirectoryEntry {
    directory: PathBuf,
    is_new: bool,
    synced: OnceLock<Result<(), Errno>>,
}

impl DirectoryEntry {
    /// `path` is absolute. `is_new` means that the file was empty when it was opened.
    pub(super) fn new(path: &Path, is_new: bool) -> DirectoryEntry {
        let directory = path.parent().unwrap_or(path).to_owned();
        DirectoryEntry { directory, is_new, synced: OnceLock::new() }
    }

    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(super) fn is_synced(&self) -> bool {
        self.synced.get().is_some()
    }

    /// Syncs the entry once. An existing file's entry is synced too, because its creator may not
    /// have synced it.
    pub(super) fn sync(&self, file: &File) -> io::Result<()> {
        if let Some(result) = self.synced.get() {
            return Ok((*result)?);
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let result = match rustix::fs::open(&self.directory, flags, Mode::empty()) {
            Ok(directory) => match rustix::fs::fsync(directory) {
                // This filesystem has no fsync for directories.
                Err(Errno::INVAL) => Ok(()),
                result => result,
            },
            // The directory is unreadable, or was renamed. `syncfs` is too slow for every run.
            Err(Errno::ACCESS | Errno::NOENT) if self.is_new => rustix::fs::syncfs(file),
            Err(Errno::ACCESS | Errno::NOENT) => Ok(()),
            // EMFILE or ENOMEM may be transient, so it is not cached.
            Err(errno) => return Err(errno.into()),
        };
        Ok((*self.synced.get_or_init(|| result))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_that_arrive_during_a_flush_share_the_next_one() {
        const WAITER_COUNT: u64 = 8;
        let (group, flush_count) = (GroupCommit::default(), AtomicU64::new(0));
        let count_flush = || {
            flush_count.fetch_add(1, SeqCst);
            Ok(())
        };
        std::thread::scope(|scope| {
            let first_flush = || {
                for _ in 0..WAITER_COUNT {
                    scope.spawn(|| group.commit(count_flush).unwrap());
                }
                while group.request_count.load(SeqCst) <= WAITER_COUNT {
                    std::thread::yield_now();
                }
                count_flush()
            };
            group.commit(first_flush).unwrap();
        });
        assert_eq!(flush_count.into_inner(), 2);
    }

    #[test]
    fn a_failed_flush_fails_every_later_request() {
        let group = GroupCommit::default();
        assert_eq!(group.commit(|| Err(Errno::IO)), Err(Errno::IO));
        assert_eq!(group.commit(|| Ok(())), Err(Errno::IO));
    }
}
