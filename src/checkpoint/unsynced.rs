//! Makes the files that a rollback has written durable.

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;

use crate::threads::run_with_helpers;

/// Up to this many files are synced individually. For more, syncing their filesystem is faster.
const MAX_FSYNC_COUNT: usize = 128;
/// Concurrent calls of `fsync` share a journal commit and a flush of the disk's cache.
const FILES_PER_THREAD: usize = 8;

#[derive(Default)]
pub(super) struct UnsyncedFiles {
    files: Vec<File>,
    filesystems: HashMap<u64, File>,
}

impl UnsyncedFiles {
    pub(super) fn add(&mut self, file: File) -> io::Result<()> {
        match self.files.len() < MAX_FSYNC_COUNT {
            true => self.files.push(file),
            false => drop(self.filesystems.insert(rustix::fs::fstat(&file)?.st_dev, file)),
        }
        Ok(())
    }

    pub(super) fn sync(&mut self) -> io::Result<()> {
        self.filesystems.drain().try_for_each(|(_, file)| rustix::fs::syncfs(file))?;
        let (files, next_index) = (std::mem::take(&mut self.files), AtomicUsize::new(0));
        let sync_remaining = || {
            std::iter::from_fn(|| files.get(next_index.fetch_add(1, Relaxed)))
                .try_for_each(sync_file)
        };
        run_with_helpers(files.len() / FILES_PER_THREAD, sync_remaining, sync_remaining)
            .into_iter()
            .collect()
    }
}

fn sync_file(file: &File) -> io::Result<()> {
    match file.sync_all() {
        // The filesystem has no fsync.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        result => result,
    }
}
