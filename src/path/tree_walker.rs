//! Traversal of a directory tree that follows no symlink.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, OFlags, RawDir};
use rustix::io::Errno;

use super::{Stat, open_no_symlinks, path_bytes, path_from_bytes};

const GETDENTS_BUFFER_SIZE: usize = 32 << 10;
/// The interval between the ancestors that can be cached, in bytes of a path.
const ANCESTOR_INTERVAL: usize = 128;
/// A shorter path is opened from the root.
const MIN_DEEP_PATH_LENGTH: usize = 4 * ANCESTOR_INTERVAL;

/// Yields the entries of a directory, and then those of each subdirectory on which the caller has
/// called [`TreeEntry::descend`]. Each directory carries a caller-defined state `S`.
///
/// The entries of one directory are consecutive. The walker holds at most two descriptors, and
/// paths may exceed `PATH_MAX`.
pub(crate) struct TreeWalker<S = ()> {
    pub(super) pending: Vec<(PathBuf, S)>,
    current: Option<OpenDirectory<S>>,
    batch: Batch,
    caches_ancestor: bool,
    /// An ancestor of the last deep directory that was opened.
    cached_ancestor: Option<(PathBuf, OwnedFd)>,
}

struct OpenDirectory<S> {
    fd: OwnedFd,
    path: PathBuf,
    state: S,
}

/// The result of one `getdents64` call. Its allocations are reused.
struct Batch {
    buffer: Vec<u8>,
    names: Vec<u8>,
    records: Vec<Record>,
    next_index: usize,
}

struct Record {
    name_range: Range<usize>,
    ino: u64,
    file_type: FileType,
}

/// A directory entry other than `.` and `..`.
pub(crate) struct TreeEntry<'a, S = ()> {
    directory: &'a OpenDirectory<S>,
    name: &'a [u8],
    record: &'a Record,
    pending: &'a mut Vec<(PathBuf, S)>,
}

/// A directory that could not be opened or read. The traversal can continue after it.
#[derive(Debug)]
pub(crate) struct UnreadableDirectory<S = ()> {
    pub path: PathBuf,
    pub state: S,
    pub errno: Errno,
}

impl<S> UnreadableDirectory<S> {
    /// Whether the directory was removed, or replaced by a file or a symlink.
    pub(crate) fn is_missing(&self) -> bool {
        matches!(self.errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
    }
}

impl<S> TreeWalker<S> {
    /// `root` must be a real path: a symlink in any component is reported as `ELOOP`.
    pub(crate) fn new(root: &Path, state: S) -> TreeWalker<S> {
        TreeWalker {
            caches_ancestor: false,
            ..TreeWalker::from_roots(vec![(root.to_owned(), state)])
        }
    }

    /// Returns a walker for a search that modifies nothing. If a deep directory is renamed during
    /// the search, its descendants may still be reported under their old paths.
    pub(super) fn from_roots(roots: Vec<(PathBuf, S)>) -> TreeWalker<S> {
        let buffer = Vec::with_capacity(GETDENTS_BUFFER_SIZE);
        let batch = Batch { buffer, names: Vec::new(), records: Vec::new(), next_index: 0 };
        TreeWalker {
            pending: roots,
            current: None,
            batch,
            caches_ancestor: true,
            cached_ancestor: None,
        }
    }

    /// With `caches_ancestor`, opens a deep directory relative to an ancestor, so that most opens
    /// resolve only a few components.
    fn open_directory(&mut self, path: &Path) -> Result<OwnedFd, Errno> {
        let (bytes, flags) = (path_bytes(path), OFlags::RDONLY | OFlags::DIRECTORY);
        if !self.caches_ancestor || bytes.len() < MIN_DEEP_PATH_LENGTH {
            self.cached_ancestor = None;
            return open_no_symlinks(CWD, path, flags);
        }
        let aligned = &bytes[..bytes.len() / ANCESTOR_INTERVAL * ANCESTOR_INTERVAL];
        let ancestor_length =
            aligned.iter().rposition(|&byte| byte == b'/').map_or(0, |end| end + 1);
        let (ancestor_path, rest) = bytes.split_at(ancestor_length);
        let ancestor_fd = match self.cached_ancestor.take() {
            Some((cached_path, fd)) if path_bytes(&cached_path) == ancestor_path => fd,
            _ => open_no_symlinks(CWD, path_from_bytes(ancestor_path), OFlags::PATH)?,
        };
        let (_, ancestor_fd) =
            self.cached_ancestor.insert((path_from_bytes(ancestor_path).into(), ancestor_fd));
        open_no_symlinks(ancestor_fd, path_from_bytes(&[b"./", rest].concat()), flags)
    }

    pub(crate) fn next_entry(
        &mut self,
    ) -> Option<Result<TreeEntry<'_, S>, UnreadableDirectory<S>>> {
        while self.batch.next_index == self.batch.records.len() {
            let directory = match self.current.take() {
                Some(directory) => directory,
                None => {
                    let (path, state) = self.pending.pop()?;
                    match self.open_directory(&path) {
                        Ok(fd) => OpenDirectory { fd, path, state },
                        Err(errno) => return Some(Err(UnreadableDirectory { path, state, errno })),
                    }
                }
            };
            match self.batch.refill(directory.fd.as_fd()) {
                Ok(has_more) => self.current = has_more.then_some(directory),
                Err(errno) => {
                    let OpenDirectory { path, state, .. } = directory;
                    return Some(Err(UnreadableDirectory { path, state, errno }));
                }
            }
        }
        let record = &self.batch.records[self.batch.next_index];
        self.batch.next_index += 1;
        let name = &self.batch.names[record.name_range.clone()];
        let directory = self.current.as_ref()?;
        Some(Ok(TreeEntry { directory, name, record, pending: &mut self.pending }))
    }
}

impl Batch {
    /// Returns false at the end of the directory.
    fn refill(&mut self, directory_fd: BorrowedFd) -> Result<bool, Errno> {
        self.names.clear();
        self.records.clear();
        self.next_index = 0;
        let mut reader = RawDir::new(directory_fd, self.buffer.spare_capacity_mut());
        loop {
            let entry = match reader.next() {
                // `getdents64` fails with `ENOENT` on a directory that has been removed.
                None | Some(Err(Errno::NOENT)) => return Ok(false),
                Some(Err(Errno::INTR)) => continue,
                Some(entry) => entry?,
            };
            let name = entry.file_name().to_bytes();
            if !matches!(name, b"." | b"..") {
                let name_range = self.names.len()..self.names.len() + name.len();
                self.names.extend_from_slice(name);
                let (ino, file_type) = (entry.ino(), entry.file_type());
                self.records.push(Record { name_range, ino, file_type });
            }
            if reader.is_buffer_empty() {
                return Ok(true);
            }
        }
    }
}

impl<S> TreeEntry<'_, S> {
    pub(crate) fn name(&self) -> &[u8] {
        self.name
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.parent_path().join(path_from_bytes(self.name))
    }

    pub(crate) fn parent_path(&self) -> &Path {
        &self.directory.path
    }

    pub(crate) fn parent_fd(&self) -> BorrowedFd<'_> {
        self.directory.fd.as_fd()
    }

    pub(crate) fn parent_state(&self) -> &S {
        &self.directory.state
    }

    /// `d_ino`. For a mount point, it is the inode that the mount covers.
    #[cfg_attr(not(feature = "landlock"), allow(dead_code))]
    pub(crate) fn ino(&self) -> u64 {
        self.record.ino
    }

    /// `d_type`. It costs a `statx` only on a filesystem that reports `DT_UNKNOWN`.
    pub(crate) fn file_type(&self) -> Result<FileType, Errno> {
        match self.record.file_type {
            FileType::Unknown => Ok(self.stat()?.file_type),
            file_type => Ok(file_type),
        }
    }

    pub(crate) fn is_dir(&self) -> bool {
        self.file_type().is_ok_and(FileType::is_dir)
    }

    /// The metadata of the entry itself, even if it is a symlink.
    pub(crate) fn stat(&self) -> Result<Stat, Errno> {
        Stat::at(self.parent_fd(), self.name)
    }

    /// Queues this directory to be read, with `state`. Without this call its subtree is skipped.
    pub(crate) fn descend(self, state: S) {
        let path = self.path();
        self.pending.push((path, state));
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{MetadataExt, symlink};

    use super::*;

    #[test]
    fn yields_each_entry_once_and_skips_symlinks_and_unqueued_directories() {
        let temp_dir = tempfile::tempdir().unwrap();
        let root = temp_dir.path().canonicalize().unwrap();
        fs::create_dir_all(root.join("skipped/child")).unwrap();
        fs::create_dir(root.join("large")).unwrap();
        symlink("large", root.join("symlink")).unwrap();
        let mut expected =
            Vec::from(["large", "skipped", "symlink"].map(|name| (root.join(name), 0)));
        // These names fill several `getdents64` buffers.
        for index in 0..400 {
            let path = root.join(format!("large/{index:0200}"));
            fs::write(&path, "").unwrap();
            expected.push((path, 1));
        }

        let (mut walker, mut actual) = (TreeWalker::new(&root, 0), Vec::new());
        while let Some(entry) = walker.next_entry() {
            let entry = entry.unwrap();
            let depth = *entry.parent_state();
            assert_eq!(entry.ino(), entry.path().symlink_metadata().unwrap().ino());
            actual.push((entry.path(), depth));
            if entry.is_dir() && entry.name() != b"skipped" {
                entry.descend(depth + 1);
            }
        }
        actual.sort();
        expected.sort();
        assert_eq!(actual, expected);
    }

    #[test]
    fn yields_the_entries_of_deep_directories_under_their_own_paths() {
        let temp_dir = tempfile::tempdir().unwrap();
        let root = temp_dir.path().canonicalize().unwrap();
        let (mut directory, mut expected) = (root.clone(), Vec::new());
        for depth in 0..60 {
            let name_length = if depth % 20 == 19 { 255 } else { depth % 20 + 1 };
            let sibling = directory.join("a".repeat(name_length));
            directory.push("b".repeat(name_length));
            expected.extend([sibling.clone(), sibling.join("leaf"), directory.clone()]);
        }
        expected.iter().for_each(|path| fs::create_dir(path).unwrap());
        assert!(path_bytes(&directory).len() > 2 * MIN_DEEP_PATH_LENGTH);

        let (mut walker, mut actual) = (TreeWalker::from_roots(vec![(root, ())]), Vec::new());
        while let Some(entry) = walker.next_entry() {
            let entry = entry.unwrap();
            assert_eq!(entry.ino(), entry.path().metadata().unwrap().ino());
            actual.push(entry.path());
            entry.descend(());
        }
        actual.sort();
        expected.sort();
        assert_eq!(actual, expected);
    }

    #[test]
    fn reports_a_queued_directory_that_was_replaced_by_a_symlink() {
        let temp_dir = tempfile::tempdir().unwrap();
        let root = temp_dir.path().canonicalize().unwrap();
        fs::create_dir(root.join("child")).unwrap();
        let mut walker = TreeWalker::new(&root, ());
        walker.next_entry().unwrap().unwrap().descend(());
        fs::remove_dir(root.join("child")).unwrap();
        symlink("/", root.join("child")).unwrap();
        let error = walker.next_entry().unwrap().err().unwrap();
        assert_eq!((error.path, error.errno), (root.join("child"), Errno::LOOP));
        assert!(walker.next_entry().is_none());
    }
}
