//! Access to a tree that a command controlled. No operation follows a symlink.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::format::{FileKind, InodeState};
use super::inode::Inode;
use crate::path::{Stat, TreeWalker, open_no_symlinks, path_bytes, proc_fd_path};

const HANDLE_FLAGS: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const CACHED_DIRECTORY_COUNT: usize = 4;
const OWNER_SEARCH: u16 = 0o100;
const OWNER_ALL: u16 = 0o700;

/// Takes absolute real paths. A directory whose mode excludes its owner, as in Go's module cache,
/// is made accessible when needed, and gets its mode back when this is dropped.
#[derive(Default)]
pub(super) struct Tree {
    recent_directories: Vec<(PathBuf, Rc<OwnedFd>)>,
    /// The inode number and the original mode of each directory that was made accessible.
    original_modes: BTreeMap<PathBuf, (u64, u16)>,
}

pub(super) struct Child {
    pub path: PathBuf,
    pub ino: u64,
    pub is_directory: bool,
}

fn split_path(path: &Path) -> (&Path, &OsStr) {
    path.parent().zip(path.file_name()).unwrap_or((path, ".".as_ref()))
}

/// Whether `errno` means that a path does not resolve to anything without following a symlink.
fn is_absent_error(errno: Errno) -> bool {
    matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG)
}

impl Tree {
    fn open_directory(&mut self, path: &Path) -> Result<Rc<OwnedFd>, Errno> {
        let recent = &mut self.recent_directories;
        let cached =
            match recent.iter().position(|(cached, _)| path_bytes(cached) == path_bytes(path)) {
                Some(index) => recent.remove(index),
                None => (
                    path.into(),
                    open_no_symlinks(CWD, path, OFlags::PATH | OFlags::DIRECTORY)?.into(),
                ),
            };
        recent.truncate(CACHED_DIRECTORY_COUNT - 1);
        recent.insert(0, cached);
        Ok(recent[0].1.clone())
    }

    /// Runs `operation`, and after `EACCES` makes `directories` accessible and retries it.
    fn with_access<T>(
        &mut self,
        directories: &[&Path],
        operation: impl Fn(&mut Tree) -> Result<T, Errno>,
    ) -> Result<T, Errno> {
        match operation(self) {
            Err(Errno::ACCESS) => {}
            result => return result,
        }
        for directory in directories {
            let mut ancestors: Vec<_> = directory.ancestors().collect();
            while let Some(ancestor) = ancestors.pop() {
                let required = if ancestors.is_empty() { OWNER_ALL } else { OWNER_SEARCH };
                // If this fails, so does the retry, with the error to report.
                let _ = self.make_accessible(ancestor, required);
            }
        }
        operation(self)
    }

    fn make_accessible(&mut self, path: &Path, required_bits: u16) -> Result<(), Errno> {
        let directory = self.open_directory(path)?;
        let stat = Stat::of(&directory)?;
        if stat.mode & required_bits != required_bits {
            fs::chmod(
                proc_fd_path(&directory),
                Mode::from_raw_mode((stat.mode | OWNER_ALL).into()),
            )?;
            self.original_modes.insert(path.into(), (stat.id.ino, stat.mode));
        }
        Ok(())
    }

    fn with_parent<T>(
        &mut self,
        path: &Path,
        operation: impl Fn(&OwnedFd, &OsStr) -> Result<T, Errno>,
    ) -> Result<T, Errno> {
        let (parent, name) = split_path(path);
        self.with_access(&[parent], |tree| operation(&*tree.open_directory(parent)?, name))
    }

    /// The inode at `path`, or `None` if there is none or an ancestor is not a directory.
    pub(super) fn find_inode(&mut self, path: &Path) -> io::Result<Option<Inode>> {
        let open =
            |parent: &OwnedFd, name: &OsStr| fs::openat(parent, name, HANDLE_FLAGS, Mode::empty());
        let mut inode = match self.with_parent(path, open) {
            Err(errno) if is_absent_error(errno) => return Ok(None),
            handle => Inode::read(handle?)?,
        };
        match self.original_modes.get(path) {
            Some(&(ino, mode)) if ino == inode.state.id.ino => inode.state.mode = mode,
            _ => {}
        }
        Ok(Some(inode))
    }

    pub(super) fn find_state(&mut self, path: &Path) -> io::Result<Option<InodeState>> {
        Ok(self.find_inode(path)?.map(|inode| inode.state))
    }

    /// The entries of a directory, sorted by name. The list is empty if `path` is not a directory.
    pub(super) fn list_children(&mut self, path: &Path) -> io::Result<Vec<Child>> {
        match self.with_access(&[path], |_| list_directory(path)) {
            Err(errno) if is_absent_error(errno) => Ok(Vec::new()),
            children => Ok(children?),
        }
    }

    /// Creates an empty inode of the type of `original`, which only its owner can access. Returns
    /// a regular file open for writing.
    pub(super) fn create_like(
        &mut self,
        path: &Path,
        original: &InodeState,
    ) -> io::Result<Option<File>> {
        let mode = Mode::RUSR | Mode::WUSR;
        Ok(self.with_parent(path, |parent, name| {
            match original.kind {
                FileKind::File => {
                    let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
                    return Ok(Some(fs::openat(parent, name, flags, mode)?.into()));
                }
                FileKind::Directory => fs::mkdirat(parent, name, Mode::RWXU)?,
                FileKind::Symlink => fs::symlinkat(&original.symlink_target[..], parent, name)?,
                kind => fs::mknodat(parent, name, kind.to_file_type(), mode, original.rdev)?,
            }
            Ok(None)
        })?)
    }

    /// Creates a directory with the default mode.
    pub(super) fn create_directory(&mut self, path: &Path) -> io::Result<()> {
        let mode = Mode::from_raw_mode(0o777);
        Ok(self.with_parent(path, |parent, name| fs::mkdirat(parent, name, mode))?)
    }

    pub(super) fn link(&mut self, inode: &Inode, path: &Path) -> io::Result<()> {
        let source = proc_fd_path(&inode.handle);
        Ok(self.with_parent(path, |parent, name| {
            fs::linkat(CWD, &source, parent, name, AtFlags::SYMLINK_FOLLOW)
        })?)
    }

    /// Renames a non-directory. Fails if `to` exists.
    pub(super) fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let ((from_parent, from_name), (to_parent, to_name)) = (split_path(from), split_path(to));
        Ok(self.with_access(&[from_parent, to_parent], |tree| {
            let (from, to) = (tree.open_directory(from_parent)?, tree.open_directory(to_parent)?);
            match fs::renameat_with(&from, from_name, &to, to_name, RenameFlags::NOREPLACE) {
                // NFS and 9p support no flags.
                Err(Errno::INVAL) if Stat::at(&to, to_name).err() == Some(Errno::NOENT) => {
                    fs::renameat(&from, from_name, &to, to_name)
                }
                result => result,
            }
        })?)
    }

    /// Removes a non-directory or an empty directory, if `path` exists.
    pub(super) fn remove(&mut self, path: &Path) -> io::Result<()> {
        let result = self.with_parent(path, |parent, name| {
            match fs::unlinkat(parent, name, AtFlags::empty()) {
                Err(Errno::ISDIR) => fs::unlinkat(parent, name, AtFlags::REMOVEDIR),
                result => result,
            }
        });
        match result {
            Err(errno) if !is_absent_error(errno) => return Err(errno.into()),
            _ => {}
        }
        self.recent_directories
            .retain(|(cached, _)| !path_bytes(cached).starts_with(path_bytes(path)));
        self.keep_current_mode(path);
        Ok(())
    }

    /// Cancels the pending reset of a directory's mode, because the caller has set its mode.
    pub(super) fn keep_current_mode(&mut self, path: &Path) {
        self.original_modes.remove(path);
    }
}

fn list_directory(path: &Path) -> Result<Vec<Child>, Errno> {
    let mut children = Vec::new();
    let mut walker = TreeWalker::new(path, ());
    while let Some(entry) = walker.next_entry() {
        let entry = entry.map_err(|error| error.errno)?;
        children.push(Child { path: entry.path(), ino: entry.ino(), is_directory: entry.is_dir() });
    }
    children.sort_unstable_by(|left, right| path_bytes(&left.path).cmp(path_bytes(&right.path)));
    Ok(children)
}

impl Drop for Tree {
    fn drop(&mut self) {
        // Descendants first, while their ancestors can still be searched.
        while let Some((path, (ino, mode))) = self.original_modes.pop_last() {
            if let Ok(directory) = self.open_directory(&path)
                && Stat::of(&directory).is_ok_and(|stat| stat.id.ino == ino)
            {
                let _ = fs::chmod(proc_fd_path(&directory), Mode::from_raw_mode(mode.into()));
            }
        }
    }
}
