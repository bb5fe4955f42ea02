//! The guard's operations that create, rename and remove directory entries.

use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, mkdirat, renameat, symlinkat, unlinkat};
use rustix::io::{Errno, fcntl_dupfd_cloexec};

use super::Guard;
use crate::checker::{CheckError, Operation};
use crate::error::Result;
use crate::path::{
    FinalComponent, Lookup, ResolvedPath, Resolver, Stat, TreeWalker, open_path_fd,
    path_from_bytes, resolve_path,
};

impl Guard {
    /// Creates a directory.
    ///
    /// # Errors
    ///
    /// Fails if `path` is not writable under the policy, or `mkdirat` fails.
    pub fn create_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.run_operation("create_dir", path, || {
            let _lock = self.checker.lock_project()?;
            self.create_dir_at(&self.resolve(path, FinalComponent::Entry)?)
        })
    }

    fn create_dir_at(&self, resolved: &ResolvedPath) -> Result<(), CheckError> {
        self.checker.check(Operation::Write, resolved)?;
        self.checker.save_before_create(resolved)?;
        mkdirat(&resolved.dir, resolved.entry_name()?, Mode::from_raw_mode(0o777))?;
        self.record_created("create_dir", resolved)
    }

    fn record_created(
        &self,
        operation_name: &'static str,
        resolved: &ResolvedPath,
    ) -> Result<(), CheckError> {
        // Another process may have removed the entry, and then there is no inode to journal.
        match Stat::at(&resolved.dir, &resolved.name) {
            Ok(stat) => Ok(self.record_access(
                operation_name,
                Operation::Write,
                &resolved.real_path,
                &stat,
            )?),
            Err(_) => Ok(()),
        }
    }

    /// Creates a directory and its absent ancestors.
    ///
    /// # Errors
    ///
    /// Fails if one of the absent directories is not writable under the policy, or cannot be
    /// created.
    pub fn create_dir_all(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.run_operation("create_dir", path, || {
            let _lock = self.checker.lock_project()?;
            let absolute_path: PathBuf = self.to_absolute(path)?.components().collect();
            let target = ResolvedPath::resolve(&absolute_path)?;
            let exists = target.stat().is_some_and(|stat| stat.file_type.is_dir());
            self.checker.check(if exists { Operation::Stat } else { Operation::Write }, &target)?;

            let is_dir = |path: &Path| {
                resolve_path(&path.join(""), FinalComponent::Follow)?.object().map(|_| ())
            };
            let absent_ancestors = absolute_path
                .ancestors()
                .skip(1)
                .take_while(|path| is_dir(path) == Err(Errno::NOENT));
            let directories: Vec<_> =
                [absolute_path.as_path()].into_iter().chain(absent_ancestors).collect();
            for path in directories.into_iter().rev() {
                // The directory can exist by now, after `missing/..` or a concurrent `mkdir`.
                if is_dir(path).is_err()
                    && let Err(error) =
                        self.create_dir_at(&resolve_path(path, FinalComponent::Entry)?)
                    && is_dir(path).is_err()
                {
                    return Err(error);
                }
            }
            Ok(())
        })
    }

    /// Renames a file or a directory, replacing `to` if it exists.
    ///
    /// # Errors
    ///
    /// Fails if `from` or `to` is not writable under the policy or is an ancestor of a deny, or
    /// `renameat` fails.
    pub fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.run_operation("rename", from.as_ref(), || {
            let _lock = self.checker.lock_project()?;
            let from = self.resolve(from.as_ref(), FinalComponent::Entry)?;
            let to = self.resolve(to.as_ref(), FinalComponent::Entry)?;
            let record = |stat| {
                self.record_access("rename_from", Operation::ModifyEntry, &from.real_path, stat)?;
                self.record_access("rename_to", Operation::ModifyEntry, &to.real_path, stat)
            };
            if self.checker.is_checked_rename(&from, &to)? {
                self.checker.rename_checked(&from, None, &to)?;
                return Ok(record(from.object()?.1)?);
            }
            self.checker.check_rename(&from, &to)?;
            let (old_name, new_name, stat) =
                (from.entry_name()?, to.entry_name()?, from.object()?.1);
            self.checker.save_before_rename(&from, &to, false)?;
            record(stat)?;
            Ok(renameat(&from.dir, old_name, &to.dir, new_name)?)
        })
    }

    /// Creates a hard link. It requires write access to `original`, which `link` would otherwise
    /// provide.
    ///
    /// # Errors
    ///
    /// Fails if `original` or `link` is not writable under the policy, or `linkat` fails.
    pub fn hard_link(&self, original: impl AsRef<Path>, link: impl AsRef<Path>) -> Result<()> {
        self.run_operation("link", original.as_ref(), || {
            let _lock = self.checker.lock_project()?;
            let from = self.resolve(original.as_ref(), FinalComponent::NoFollow)?;
            let to = self.resolve(link.as_ref(), FinalComponent::Entry)?;
            self.checker.check_link(&from, &to)?;
            self.checker.save_before_link(&from, &to)?;
            self.record_access("link", Operation::ModifyEntry, &to.real_path, from.object()?.1)?;
            Ok(from.hard_link_to(&to)?)
        })
    }

    /// Creates a symlink at `link`. `target` is checked only when the symlink is followed.
    ///
    /// # Errors
    ///
    /// Fails if `link` is not writable under the policy or would redirect a deny, or `symlinkat`
    /// fails.
    pub fn symlink(&self, target: impl AsRef<Path>, link: impl AsRef<Path>) -> Result<()> {
        self.run_operation("symlink", link.as_ref(), || {
            let _lock = self.checker.lock_project()?;
            let resolved = self.resolve(link.as_ref(), FinalComponent::Entry)?;
            self.checker.check_symlink(target.as_ref(), &resolved)?;
            self.checker.save_before_create(&resolved)?;
            symlinkat(target.as_ref(), &resolved.dir, resolved.entry_name()?)?;
            self.record_created("symlink", &resolved)
        })
    }

    /// Removes a file or a symlink.
    ///
    /// # Errors
    ///
    /// Fails if `path` is not writable under the policy, or `unlinkat` fails.
    pub fn remove_file(&self, path: impl AsRef<Path>) -> Result<()> {
        self.remove(path.as_ref(), AtFlags::empty())
    }

    /// Removes an empty directory.
    ///
    /// # Errors
    ///
    /// Fails if `path` is not writable under the policy, or is not an empty directory.
    pub fn remove_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        self.remove(path.as_ref(), AtFlags::REMOVEDIR)
    }

    fn remove(&self, path: &Path, flags: AtFlags) -> Result<()> {
        self.run_operation("remove", path, || {
            self.remove_at(&self.resolve(path, FinalComponent::Entry)?, flags)
        })
    }

    fn remove_at(&self, resolved: &ResolvedPath, flags: AtFlags) -> Result<(), CheckError> {
        self.checker.check(Operation::ModifyEntry, resolved)?;
        self.checker.save_before_remove(resolved)?;
        self.record_access(
            "remove",
            Operation::ModifyEntry,
            &resolved.real_path,
            resolved.object()?.1,
        )?;
        Ok(unlinkat(&resolved.dir, resolved.entry_name()?, flags)?)
    }

    /// Removes a directory and its descendants, following no symlink. If a deny covers a
    /// descendant, nothing is removed.
    ///
    /// # Errors
    ///
    /// Fails if `path` or a descendant is not writable under the policy, or cannot be listed or
    /// removed.
    pub fn remove_dir_all(&self, path: impl AsRef<Path>) -> Result<()> {
        self.run_operation("remove", path.as_ref(), || {
            let root = self.resolve(path.as_ref(), FinalComponent::Entry)?;
            self.checker.check_removal(&root)?;
            let (_, stat) = root.object()?;
            if stat.file_type.is_symlink() {
                return self.remove_at(&root, AtFlags::empty());
            }
            if root.name == "." || root.name == ".." {
                return Err(Errno::INVAL.into());
            }
            // A first pass finds any hard link to a denied file before anything is removed.
            if self.checker.denies.is_some() {
                visit_descendants(&root.real_path, |resolved, _| {
                    self.checker.check(Operation::ModifyEntry, resolved)
                })?;
            }
            visit_descendants(&root.real_path, |resolved, flags| {
                match self.remove_at(resolved, flags) {
                    Err(CheckError::Os(Errno::NOENT)) => Ok(()),
                    other => other,
                }
            })?;
            self.remove_at(&root, AtFlags::REMOVEDIR)
        })
    }
}

/// Calls `visit` on each descendant of the directory `root`, with the `unlinkat` flags that remove
/// it. A directory is visited after its entries.
fn visit_descendants(
    root: &Path,
    mut visit: impl FnMut(&ResolvedPath, AtFlags) -> Result<(), CheckError>,
) -> Result<(), CheckError> {
    let resolve_entry = |parent_fd, parent: &Path, name: &Path| {
        Resolver::from_directory(parent_fd, parent.to_owned()).resolve(name, FinalComponent::Entry)
    };
    let (mut walker, mut directories) = (TreeWalker::new(root, ()), Vec::new());
    while let Some(entry) = walker.next_entry() {
        let entry = match entry {
            Err(error) if error.errno == Errno::NOENT => continue,
            entry => entry.map_err(|error| error.errno)?,
        };
        let parent_fd = fcntl_dupfd_cloexec(entry.parent_fd(), 0)?;
        let resolved =
            resolve_entry(parent_fd, entry.parent_path(), path_from_bytes(entry.name()))?;
        match &resolved.lookup {
            Lookup::Absent => {}
            Lookup::Object(_, stat) if stat.file_type.is_dir() => {
                directories.push(resolved.real_path);
                entry.descend(());
            }
            _ => visit(&resolved, AtFlags::empty())?,
        }
    }
    for (parent, name) in
        directories.iter().rev().filter_map(|path| path.parent().zip(path.file_name()))
    {
        let resolved = match open_path_fd(parent) {
            Err(Errno::NOENT) => continue,
            opened => resolve_entry(opened?.0, parent, name.as_ref())?,
        };
        if !matches!(resolved.lookup, Lookup::Absent) {
            visit(&resolved, AtFlags::REMOVEDIR)?;
        }
    }
    Ok(())
}
