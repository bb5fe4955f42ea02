//! An independent description of a tree, to compare with what a checkpoint reports and restores.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// Includes the type.
    pub mode: u32,
    pub owner: (u32, u32),
    pub mtime: (i64, i64),
    /// The length and hash of a regular file.
    pub contents: Option<(usize, u64)>,
    pub symlink_target: Option<PathBuf>,
    pub xattrs: BTreeMap<String, Vec<u8>>,
    /// The first path in the snapshot with the same inode, and a non-directory's link count.
    pub hard_link: (PathBuf, u64),
}

impl Node {
    pub fn is_directory(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFDIR
    }
}

/// By relative path. The root's is empty.
pub type Snapshot = BTreeMap<PathBuf, Node>;

pub fn take_snapshot(root: &Path) -> Snapshot {
    let mut snapshot = Snapshot::new();
    add_node(root, "".as_ref(), &mut snapshot, &mut BTreeMap::new());
    snapshot
}

fn add_node(
    path: &Path,
    relative: &Path,
    snapshot: &mut Snapshot,
    inodes: &mut BTreeMap<u64, PathBuf>,
) {
    let metadata = path.symlink_metadata().unwrap();
    let required_bits = if metadata.is_dir() { 0o500 } else { 0o400 };
    let is_locked = metadata.mode() & required_bits != required_bits;
    if is_locked {
        fs::set_permissions(path, Permissions::from_mode(metadata.mode() | required_bits)).unwrap();
    }
    let hash_contents = || {
        let (bytes, mut hasher) = (fs::read(path).unwrap(), DefaultHasher::new());
        bytes.hash(&mut hasher);
        (bytes.len(), hasher.finish())
    };
    let first_path = inodes.entry(metadata.ino()).or_insert(relative.into()).clone();
    let node = Node {
        mode: metadata.mode(),
        owner: (metadata.uid(), metadata.gid()),
        mtime: (metadata.mtime(), metadata.mtime_nsec()),
        contents: metadata.is_file().then(hash_contents),
        symlink_target: fs::read_link(path).ok(),
        xattrs: read_xattrs(path),
        hard_link: (first_path, if metadata.is_dir() { 0 } else { metadata.nlink() }),
    };
    snapshot.insert(relative.into(), node);
    if metadata.is_dir() {
        let mut names: Vec<_> =
            fs::read_dir(path).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        for name in names {
            add_node(&path.join(&name), &relative.join(&name), snapshot, inodes);
        }
    }
    if is_locked {
        fs::set_permissions(path, metadata.permissions()).unwrap();
    }
}

fn read_xattrs(path: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut names = [0; 1024];
    let length = rustix::fs::llistxattr(path, &mut names[..]).unwrap_or(0);
    let read = |name: &str| {
        let mut value = [0; 1024];
        let length = rustix::fs::lgetxattr(path, name, &mut value[..]).unwrap();
        (name.to_owned(), value[..length].to_vec())
    };
    str::from_utf8(&names[..length]).unwrap().split_terminator('\0').map(read).collect()
}

/// Each differing path with its operation, and whether a regular file's bytes differ.
pub fn compare_snapshots(before: &Snapshot, after: &Snapshot) -> BTreeMap<PathBuf, (String, bool)> {
    let comparable = |node: &Node| {
        let mtime = if node.is_directory() { (0, 0) } else { node.mtime };
        Node { mtime, hard_link: Default::default(), ..node.clone() }
    };
    let classify = |path: &PathBuf| {
        let change = match (before.get(path), after.get(path)) {
            (Some(old), Some(new)) if comparable(old) == comparable(new) => return None,
            (Some(old), Some(new)) => {
                ("modify", old.contents.zip(new.contents).is_some_and(|(old, new)| old != new))
            }
            (Some(_), None) => ("delete", false),
            (None, _) => ("create", false),
        };
        Some((path.clone(), (change.0.into(), change.1)))
    };
    before.keys().chain(after.keys()).filter_map(classify).collect()
}

#[track_caller]
pub fn assert_identical(expected: &Snapshot, actual: &Snapshot, context: &str) {
    for path in expected.keys().chain(actual.keys()) {
        assert_eq!(expected.get(path), actual.get(path), "{path:?}; {context}");
    }
}

/// Makes every directory removable.
pub fn unlock_directories(path: &Path) {
    if path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
        let _ = fs::set_permissions(path, Permissions::from_mode(0o700));
        fs::read_dir(path)
            .into_iter()
            .flatten()
            .flatten()
            .for_each(|entry| unlock_directories(&entry.path()));
    }
}
