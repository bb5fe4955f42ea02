//! Path resolution, directory traversal and file identity.

mod case_folding;
mod fd_path;
mod filesystem;
mod mounts;
mod no_symlinks;
mod parallel_walk;
mod path_map;
mod resolve;
mod stat;
mod suggest;
mod tree_walker;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

pub(crate) use mounts::{MountTable, MountWatch};
pub use stat::Identity;
pub(crate) use stat::Stat;

pub(crate) use self::case_folding::{
    collision_key, is_case_insensitive, is_dos_device, may_be_short_name,
};
pub(crate) use self::fd_path::canonical_fd_path;
#[cfg(feature = "landlock")]
pub(crate) use self::filesystem::is_kernel_filesystem;
pub(crate) use self::filesystem::{is_local_filesystem, is_overlay_filesystem};
pub(crate) use self::no_symlinks::{
    PATH_MAX, ParentDirCache, has_no_symlinks, open_no_symlinks, open_no_symlinks_with_mode,
    open_path_fd, proc_fd_path, read_fd_path,
};
pub(crate) use self::parallel_walk::{WalkEntry, walk_in_parallel};
pub(crate) use self::path_map::PathMap;
pub(crate) use self::resolve::{
    FinalComponent, Lookup, ResolutionTrace, ResolvedPath, Resolver, resolve_directory,
    resolve_path,
};
pub(crate) use self::suggest::suggest_similar_path;
pub(crate) use self::tree_walker::{TreeEntry, TreeWalker};
#[cfg(feature = "landlock")]
pub(crate) use self::{no_symlinks::open_path_fd_at, path_map::PathSet, resolve::Caller};

/// The only path that needs no grant.
pub(crate) const DEV_NULL: &str = "/dev/null";

/// Whether `path` is `\\.\NUL`, which is what Windows calls [`DEV_NULL`].
pub(crate) fn is_windows_null_device(path: &Path) -> bool {
    path_bytes(path).eq_ignore_ascii_case(br"\\.\NUL")
}

pub(crate) fn path_bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

pub(crate) fn path_from_bytes(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// Removes `.`, `..` and repeated separators from an absolute path, without filesystem access.
pub(crate) fn normalize_lexically(path: &Path) -> PathBuf {
    let mut normalized = PathBuf::with_capacity(path.as_os_str().len());
    for component in path.components() {
        match component {
            Component::ParentDir => drop(normalized.pop()),
            Component::CurDir => {}
            other => normalized.push(other),
        }
    }
    normalized
}

/// Whether an absolute path is its own real path, provided that it contains no symlink.
pub(crate) fn is_normalized(path: &Path) -> bool {
    let needs_resolution = |name: &[u8]| name.is_empty() || may_be_short_name(name);
    path_bytes(path)
        .strip_prefix(b"/")
        .is_some_and(|rest| !rest.split(|&byte| byte == b'/').any(needs_resolution))
}

/// The ancestors of a normalized `path` from the root down, and then `path` itself.
pub(crate) fn ancestors_from_root(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    let intermediate = (1..path.len()).filter(|&end| path[end] == b'/').map(|end| &path[..end]);
    std::iter::once(&b"/"[..]).chain(intermediate).chain((path.len() > 1).then_some(path))
}

/// The components of `path`, without its root.
pub(crate) fn split_components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
}

/// Joins `base` and `rest`, with no trailing separator if `rest` is empty.
pub(crate) fn join_nonempty(base: &Path, rest: &Path) -> PathBuf {
    if rest.as_os_str().is_empty() { base.to_owned() } else { base.join(rest) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normalization_is_lexical_and_stops_at_the_root() {
        assert_eq!(path_bytes(&normalize_lexically(Path::new("/a/./b//../c/"))), b"/a/c");
        assert_eq!(path_bytes(&normalize_lexically(Path::new("/../.."))), b"/");
    }

    #[test]
    fn only_a_path_with_nothing_to_resolve_is_normalized() {
        assert!(is_normalized(Path::new("/a/.b/c.d")));
        for path in ["a", "/a/", "/a//b", "/a/./b", "/a/../b", "/A~1", "/a."] {
            assert!(!is_normalized(Path::new(path)), "{path}");
        }
    }

    #[test]
    fn ancestors_are_listed_from_the_root_down() {
        assert_eq!(ancestors_from_root(b"/a/bc").collect::<Vec<_>>(), [&b"/"[..], b"/a", b"/a/bc"]);
        assert_eq!(ancestors_from_root(b"/").count(), 1);
    }
}
