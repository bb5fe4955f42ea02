//! Opening a path that must contain no symlink.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat, openat2, readlinkat};
use rustix::io::{Errno, Result};

use super::{Stat, path_bytes, path_from_bytes, split_components};

pub(crate) const PATH_MAX: usize = 4096;

/// Opens an existing `path`, or fails with `ELOOP` if any component is a symlink. See
/// [openat2(2)](https://man7.org/linux/man-pages/man2/openat2.2.html).
pub(crate) fn open_no_symlinks(dir: impl AsFd, path: &Path, flags: OFlags) -> Result<OwnedFd> {
    open_no_symlinks_with_mode(dir, path, flags, Mode::empty())
}

/// Like [`open_no_symlinks`], with the `mode` for a file that `flags` create.
pub(crate) fn open_no_symlinks_with_mode(
    dir: impl AsFd,
    path: &Path,
    flags: OFlags,
    mode: Mode,
) -> Result<OwnedFd> {
    // Unlike `openat`, `openat2` rejects a nonzero mode without `O_CREAT`.
    let mode = if flags.contains(OFlags::CREATE) { mode } else { Mode::empty() };
    let flags = flags | OFlags::CLOEXEC;
    match open_in_segments(dir.as_fd(), path_bytes(path), flags, mode) {
        // `openat2` is disabled in a brokered jail, and this process may be running in one.
        Err(Errno::NOSYS) => {}
        result => return result,
    }
    let path_flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut current_fd =
        openat(dir, if path.has_root() { "/" } else { "." }, path_flags, Mode::empty())?;
    let mut names = split_components(path_bytes(path)).peekable();
    while let Some(name) = names.next() {
        let open = || openat(&current_fd, name, flags | OFlags::NOFOLLOW, mode);
        let is_last = names.peek().is_none();
        if is_last && flags.contains(OFlags::CREATE) {
            return open();
        }
        let next_fd = openat(&current_fd, name, path_flags, Mode::empty())?;
        if Stat::of(&next_fd)?.file_type.is_symlink() {
            return Err(Errno::LOOP);
        }
        if is_last {
            return open();
        }
        current_fd = next_fd;
    }
    openat(current_fd, ".", flags, Mode::empty())
}

/// `openat2` with `RESOLVE_NO_SYMLINKS`, called once for each `PATH_MAX` bytes of `path`.
fn open_in_segments(
    dir: BorrowedFd,
    mut path: &[u8],
    flags: OFlags,
    mode: Mode,
) -> Result<OwnedFd> {
    let mut parent: Option<OwnedFd> = None;
    loop {
        let start = parent.as_ref().map_or(dir, AsFd::as_fd);
        let open = |path, flags, mode| openat2(start, path, flags, mode, ResolveFlags::NO_SYMLINKS);
        if path.len() < PATH_MAX {
            return open(path, flags, mode);
        }
        let separator = path[..PATH_MAX - 1].iter().rposition(|&byte| byte == b'/');
        let (segment, rest) = path.split_at(separator.ok_or(Errno::NAMETOOLONG)? + 1);
        let search_flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        parent = Some(open(segment, search_flags, Mode::empty())?);
        path = rest.iter().position(|&byte| byte != b'/').map_or(b".", |index| &rest[index..]);
    }
}

/// Opens the real path `path` with `O_PATH`.
pub(crate) fn open_path_fd(path: &Path) -> Result<(OwnedFd, Stat)> {
    open_path_fd_at(CWD, path)
}

pub(crate) fn open_path_fd_at(dir: impl AsFd, path: &Path) -> Result<(OwnedFd, Stat)> {
    let fd = open_no_symlinks(dir, path, OFlags::PATH | OFlags::NOFOLLOW)?;
    let stat = reject_symlink(Stat::of(&fd)?)?;
    Ok((fd, stat))
}

fn reject_symlink(stat: Stat) -> Result<Stat> {
    if stat.file_type.is_symlink() { Err(Errno::LOOP) } else { Ok(stat) }
}

/// [`open_path_fd`] for one pass over many real paths. Consecutive paths with the same parent
/// directory share one descriptor for it, which stays open until another directory repeats. If that
/// is a subdirectory, the outermost descriptor stays open too, since the pass usually returns to it.
#[derive(Default)]
pub(crate) struct ParentDirCache {
    previous_parent: Vec<u8>,
    /// At most two directories. The first is an ancestor of the second.
    cached_parents: Vec<(Vec<u8>, OwnedFd)>,
}

impl ParentDirCache {
    #[cfg(feature = "landlock")]
    pub(crate) fn open(&mut self, path: &Path) -> Result<(OwnedFd, Stat)> {
        self.split_at_cached_parent(path)
            .map_or_else(|| open_path_fd(path), |(dir, name)| open_path_fd_at(dir, name))
    }

    pub(crate) fn stat(&mut self, path: &Path) -> Result<Stat> {
        match self.split_at_cached_parent(path) {
            Some((dir, name)) => reject_symlink(Stat::at(dir, name)?),
            None => open_path_fd(path).map(|(_, stat)| stat),
        }
    }

    /// The parent's descriptor and the file name of `path`, if that parent is cached or was also
    /// the previous path's.
    pub(crate) fn split_at_cached_parent<'a>(
        &mut self,
        path: &'a Path,
    ) -> Option<(&OwnedFd, &'a Path)> {
        let (parent, name) =
            path_bytes(path).split_at(path_bytes(path).iter().rposition(|&byte| byte == b'/')? + 1);
        if name.is_empty() {
            return None;
        }
        if !self.cached_parents.iter().any(|(cached, _)| cached == parent) {
            if parent != self.previous_parent {
                parent.clone_into(&mut self.previous_parent);
                return None;
            }
            self.cached_parents.retain(|(cached, _)| parent.starts_with(cached));
            self.cached_parents.truncate(1);
            let flags = OFlags::PATH | OFlags::DIRECTORY;
            let fd = open_no_symlinks(CWD, path_from_bytes(parent), flags).ok()?;
            self.cached_parents.push((parent.into(), fd));
        }
        let (_, fd) = self.cached_parents.iter().find(|(cached, _)| cached == parent)?;
        Some((fd, path_from_bytes(name)))
    }
}

/// Whether the existing components of `path` contain no symlink.
pub(crate) fn has_no_symlinks(path: &Path) -> bool {
    // Every open with these flags fails, so there is no descriptor to close.
    let flags = OFlags::WRONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    matches!(
        openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS),
        Err(Errno::NOENT | Errno::ISDIR | Errno::NOTDIR)
    )
}

/// The `/proc/self/fd` path of `fd`, for system calls that reject an `O_PATH` descriptor.
pub(crate) fn proc_fd_path(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// The path that the kernel reports for `fd`. It is not absolute for a pipe or a socket.
pub(crate) fn read_fd_path(fd: impl AsFd) -> Result<PathBuf> {
    let name = readlinkat(CWD, proc_fd_path(fd), Vec::new())?;
    Ok(std::ffi::OsString::from_vec(name.into_bytes()).into())
}
