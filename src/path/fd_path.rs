//! The real path of an open file descriptor.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use rustix::fs::{Dir, Mode, OFlags, openat};
use rustix::io::{Errno, Result};

use super::case_folding::{is_fat, may_be_short_name};
use super::{
    FinalComponent, Identity, Stat, open_path_fd, path_bytes, path_from_bytes, read_fd_path,
    resolve_path, split_components,
};
use crate::fork::ProcessLocal;

/// The total length of the cached paths above which the cache is cleared.
const MAX_CACHED_BYTES: usize = 32 << 20;

/// The paths of directories deeper than `PATH_MAX`. An entry is verified before each use.
#[derive(Default)]
struct DeepPathCache {
    /// The path of the directory or of a descendant, and the length of the directory's own path.
    paths: HashMap<Identity, (Arc<Path>, usize)>,
    byte_count: usize,
}

/// All threads share the cache, since the broker replaces a worker whose system call is slow.
fn lock_cache() -> MutexGuard<'static, DeepPathCache> {
    static CACHE: ProcessLocal<Mutex<DeepPathCache>> = ProcessLocal::new();
    CACHE.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// The path that the resolver would return for the file that `fd` refers to.
pub(crate) fn canonical_fd_path(fd: &OwnedFd) -> Result<PathBuf> {
    let real_path = read_long_fd_path(fd)?;
    if !real_path.has_root() || !split_components(path_bytes(&real_path)).any(may_be_short_name) {
        return Ok(real_path);
    }
    // On vfat the kernel reports the name that was last looked up, which may be an 8.3 short name.
    let id = Stat::of(fd)?.id;
    match resolve_path(&real_path, FinalComponent::NoFollow) {
        Ok(resolved) if resolved.stat().is_some_and(|stat| stat.id == id) => Ok(resolved.real_path),
        _ if is_fat(fd)? => Err(Errno::ACCESS),
        _ => Ok(real_path),
    }
}

/// The kernel reports no path longer than `PATH_MAX`. The rest of a directory's path is then found
/// by listing each parent, up to the first ancestor whose path is reported or cached.
fn read_long_fd_path(fd: &OwnedFd) -> Result<PathBuf> {
    let (mut ancestor, mut descendants) = (None, Vec::<(Identity, OsString)>::new());
    loop {
        let current = ancestor.as_ref().unwrap_or(fd);
        let known_path = match read_fd_path(current) {
            Err(Errno::NAMETOOLONG) if Stat::of(current)?.file_type.is_dir() => None,
            path if descendants.is_empty() => return path,
            path => Some(path?),
        };
        let id = Stat::of(current)?.id;
        if let Some(path) = known_path.or_else(|| find_cached_path(id)) {
            return Ok(cache_descendants(path, descendants));
        }
        let parent = openat(current, "..", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let entry = Dir::read_from(&parent)?
            .flatten()
            .find(|entry| Stat::at(&parent, entry.file_name()).is_ok_and(|stat| stat.id == id));
        descendants
            .push((id, path_from_bytes(entry.ok_or(Errno::NOENT)?.file_name().to_bytes()).into()));
        ancestor = Some(parent);
    }
}

/// Returns the cached path of the directory `id`, if it still resolves to that directory.
fn find_cached_path(id: Identity) -> Option<PathBuf> {
    let (path, length) = lock_cache().paths.get(&id).cloned()?;
    let path = path_from_bytes(&path_bytes(&path)[..length]);
    if open_path_fd(path).is_ok_and(|(_, stat)| stat.id == id) {
        return Some(path.to_owned());
    }
    // After a rename, the entries of the ancestors are probably stale too.
    *lock_cache() = DeepPathCache::default();
    None
}

/// Appends the names of `descendants`, which are listed deepest first, to `path`, and caches the
/// path of each.
fn cache_descendants(mut path: PathBuf, descendants: Vec<(Identity, OsString)>) -> PathBuf {
    if descendants.is_empty() {
        return path;
    }
    let mut lengths = Vec::new();
    for (id, name) in descendants.into_iter().rev() {
        path.push(name);
        lengths.push((id, path_bytes(&path).len()));
    }
    let shared = Arc::<Path>::from(&*path);
    let mut cache = lock_cache();
    if cache.byte_count > MAX_CACHED_BYTES {
        *cache = DeepPathCache::default();
    }
    cache.byte_count += path_bytes(&path).len();
    cache.paths.extend(lengths.into_iter().map(|(id, length)| (id, (shared.clone(), length))));
    path
}
