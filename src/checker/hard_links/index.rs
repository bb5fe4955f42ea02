//! The guard's index of the files beneath denied directories.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use foldhash::HashMap;
use rustix::fs::CWD;

use super::scanner::{Scanner, list_scan_roots};
use crate::error::Result;
use crate::fork::ProcessLocal;
use crate::path::{Identity, MountTable, Stat};

/// The coarsest timestamp resolution of a filesystem. A directory that changed more recently than
/// this can change again and keep its ctime.
const CTIME_RESOLUTION_SECONDS: i64 = 2;

/// Caches one scan for each filesystem, and repeats it when a directory has changed.
#[derive(Debug, Default)]
pub(crate) struct DeniedFileIndex(ProcessLocal<Mutex<HashMap<u64, Snapshot>>>);

#[derive(Debug, Default)]
struct Snapshot {
    roots: Vec<PathBuf>,
    directories: Vec<(PathBuf, Stat)>,
    /// Each file, with its index in `roots`. A link count can rise with no change to a directory
    /// here, so files with one link are included.
    files: HashMap<Identity, usize>,
    /// The start of the scan, in seconds since the epoch.
    start_time: i64,
}

impl DeniedFileIndex {
    /// Returns the index in `roots` of a directory that contains a hard link to `file`, which was
    /// found at `path`. `is_exempt` takes the parent and name of a link, and excludes it.
    pub(crate) fn find_root(
        &self,
        roots: Vec<PathBuf>,
        path: &Path,
        file: &Stat,
        mounts: &MountTable,
        is_exempt: &(dyn Fn(&Path, &Path) -> bool + Sync),
    ) -> Result<Option<usize>> {
        if roots.is_empty() {
            return Ok(None);
        }
        // On overlayfs a file's `st_dev` can differ from that of every directory.
        let parent = path.parent().and_then(|parent| Stat::at(CWD, parent).ok());
        let devices = [file.id.dev, parent.map_or(file.id.dev, |parent| parent.id.dev)];
        let mut snapshots = self.0.get().lock().unwrap_or_else(PoisonError::into_inner);
        let snapshot = snapshots.entry(file.id.dev).or_default();
        if snapshot.roots != roots || !snapshot.is_current() {
            *snapshot = Snapshot::scan(roots, devices, mounts, is_exempt)?;
        }
        Ok(snapshot.files.get(&file.id).copied())
    }
}

impl Snapshot {
    fn scan(
        roots: Vec<PathBuf>,
        devices: [u64; 2],
        mounts: &MountTable,
        is_exempt: &(dyn Fn(&Path, &Path) -> bool + Sync),
    ) -> Result<Snapshot> {
        let start_time = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs() as i64);
        let (directories, mut files) = (Mutex::new(Vec::new()), HashMap::default());
        let mut scanner = Scanner::default();
        for (root_index, root) in roots.iter().enumerate() {
            for root in list_scan_roots(root, mounts) {
                let should_enter = |path: &Path, stat: &Stat| {
                    let mut directories =
                        directories.lock().unwrap_or_else(PoisonError::into_inner);
                    directories.push((path.to_owned(), *stat));
                    devices.contains(&stat.id.dev)
                };
                files.extend(scanner.scan_tree(root, should_enter, |parent, name, stat| {
                    (!is_exempt(parent, name)).then_some((stat.id, root_index))
                })?);
            }
        }
        let directories = directories.into_inner().unwrap_or_else(PoisonError::into_inner);
        Ok(Snapshot { roots, directories, files, start_time })
    }

    fn is_current(&self) -> bool {
        self.directories.iter().all(|(path, scanned)| {
            scanned.ctime.0 + CTIME_RESOLUTION_SECONDS < self.start_time
                && Stat::at(CWD, path)
                    .is_ok_and(|current| (current.id, current.ctime) == (scanned.id, scanned.ctime))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_snapshot_expires_when_a_subdirectory_is_replaced_or_recently_changed() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().canonicalize().unwrap();
        fs::create_dir_all(path.join("a/b")).unwrap();
        let devices = [Stat::at(CWD, &path).unwrap().id.dev; 2];
        let mounts = MountTable::parse(Vec::new());
        let mut snapshot =
            Snapshot::scan(vec![path.clone()], devices, &mounts, &|_, _| false).unwrap();
        snapshot.start_time = snapshot.directories[0].1.ctime.0;
        assert!(!snapshot.is_current());
        snapshot.start_time += 3600;
        assert!(snapshot.is_current());
        fs::rename(path.join("a/b"), path.join("a/c")).unwrap();
        assert!(!snapshot.is_current());
    }
}
