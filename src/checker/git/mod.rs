//! The git profile's rules for the repositories that a command may create and change.
//!
//! They keep one invariant after every system call: a git directory has no hook that a command
//! wrote, and each of its checked files is an inode that pinfold created from checked contents, and
//! to which no command has a writable descriptor or a hard link.

mod lock;
mod replace;

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{CWD, FileType, OFlags};
use rustix::io::Errno;

use self::lock::{ProjectLock, ProjectLockGuard};
use super::{AccessChecker, CheckError, Operation, Region};
use crate::access::{Access, Rights};
use crate::error::Rule;
use crate::path::{
    ResolvedPath, Stat, TreeWalker, open_no_symlinks, open_path_fd, path_from_bytes, read_fd_path,
};
use crate::policy::git::{
    CheckedFile, FileSnapshot, GitLayout, GitRole, check_config_removal, has_name,
    read_linked_work_tree,
};

/// The target of the symlink with which `git init` tests the filesystem.
const SYMLINK_PROBE_TARGET: &str = "testing";

const UNCHECKED_WRITE: &str =
    "it can only be replaced whole, as git does, so that its contents can be checked";
const REDIRECTING_SYMLINK: &str =
    "a symlink in a git directory could redirect the host's git to any file";

#[derive(Debug)]
pub(crate) struct GitRules {
    layout: GitLayout,
    layers: Arc<[Region]>,
    /// The jail's temporary directories, which are exempt, each with its device number.
    private_directories: Vec<(PathBuf, u64)>,
    lock: ProjectLock,
}

fn create_denial(real_path: &Path, reason: impl Into<String>) -> CheckError {
    CheckError::denied(Access::Write, real_path, Rule::Git { reason: reason.into() })
}

impl GitRules {
    pub(crate) fn new(
        layout: GitLayout,
        layers: Arc<[Region]>,
        private_directories: Vec<PathBuf>,
    ) -> Result<GitRules, Errno> {
        let is_readable =
            layers.iter().all(|layer| layer.rights(&layout.root).contains(Rights::READ));
        let open_root = || open_no_symlinks(CWD, &layout.root, OFlags::DIRECTORY);
        let lock = ProjectLock::new(is_readable.then(open_root).transpose()?);
        let private_directories = private_directories
            .into_iter()
            .filter_map(|path| open_path_fd(&path).ok().map(|(_, stat)| (path, stat.id.dev)));
        Ok(GitRules { layout, layers, private_directories: private_directories.collect(), lock })
    }

    /// A grant can be mounted beneath a private directory, so the devices are compared too.
    fn is_private(&self, real_path: &Path) -> bool {
        self.private_directories.iter().any(|(directory, device)| {
            real_path.starts_with(directory)
                && (real_path.ancestors().map(open_path_fd))
                    .find(|opened| !matches!(opened, Err(Errno::NOENT | Errno::LOOP)))
                    .is_some_and(|opened| opened.is_ok_and(|(_, stat)| stat.id.dev == *device))
        })
    }

    pub(super) fn is_writable(&self, path: &Path) -> bool {
        self.layers.iter().all(|layer| layer.rights(path).contains(Rights::WRITE))
            || self.is_private(path)
    }

    fn classify(&self, real_path: &Path) -> Result<Option<GitRole>, Errno> {
        Ok(self.layout.classify(real_path)?.filter(|_| !self.is_private(real_path)))
    }

    fn find_container<'a>(&self, real_path: &'a Path) -> Option<&'a Path> {
        self.layout.find_container(real_path).filter(|_| !self.is_private(real_path))
    }

    fn is_in_git_directory(&self, real_path: &Path) -> Result<bool, Errno> {
        Ok(!self.is_private(real_path) && self.layout.is_in_git_directory(real_path)?)
    }

    /// Checks a mutation that is not a checked replacement.
    pub(super) fn check_mutation(
        &self,
        operation: Operation,
        real_path: &Path,
        stat: Option<&Stat>,
    ) -> Result<(), CheckError> {
        self.check_worktree_owner(real_path)?;
        match (self.classify(real_path)?, operation) {
            (Some(GitRole::File(CheckedFile::DotGit)), Operation::Write) => match stat {
                None => self.check_new_repository(real_path)?,
                Some(stat) if stat.file_type.is_dir() => {}
                Some(_) => return Err(create_denial(real_path, UNCHECKED_WRITE)),
            },
            (Some(GitRole::File(_) | GitRole::Lock), Operation::Write) => {
                return Err(create_denial(real_path, UNCHECKED_WRITE));
            }
            (Some(GitRole::File(CheckedFile::Config)), Operation::ModifyEntry) => {
                check_config_removal(real_path)
                    .map_err(|reason| create_denial(real_path, reason))?;
            }
            (Some(GitRole::Forbidden(reason)), Operation::Write | Operation::SetAttr) => {
                return Err(create_denial(real_path, reason));
            }
            _ => {}
        }
        self.check_new_marker(real_path).map(drop)
    }

    fn check_new_repository(&self, entry: &Path) -> Result<(), CheckError> {
        self.layout.check_new_repository(entry).map_err(|reason| create_denial(entry, reason))
    }

    /// Protects the git directory of a linked worktree that the command cannot write. git would
    /// prune it in a jail, where that worktree appears to be deleted.
    fn check_worktree_owner(&self, real_path: &Path) -> Result<(), CheckError> {
        let relative = real_path.strip_prefix(&self.layout.common_directory);
        let name =
            relative.ok().and_then(|path| path.strip_prefix("worktrees").ok()?.iter().next());
        let Some(name) = name else { return Ok(()) };
        let directory = self.layout.common_directory.join("worktrees").join(name);
        if directory != self.layout.git_directory
            && read_linked_work_tree(&directory).is_some_and(|path| !self.is_writable(&path))
        {
            return Err(create_denial(
                real_path,
                "it belongs to a worktree outside the write grants",
            ));
        }
        Ok(())
    }

    /// If creating `entry` would turn its parent into a git directory, checks that directory and
    /// returns its checked files.
    fn check_new_marker(&self, entry: &Path) -> Result<Vec<FileSnapshot>, CheckError> {
        let directory = entry.parent().unwrap_or(entry);
        if !GitLayout::is_marker(entry)
            || !self.layout.is_git_directory(directory, Some(entry))?
            || self.layout.is_git_directory(directory, None)?
            || self.is_private(entry)
        {
            return Ok(Vec::new());
        }
        self.check_new_repository(entry)?;
        if may_contain(directory, is_symlink) {
            return Err(create_denial(
                entry,
                format!("it would complete a repository: {REDIRECTING_SYMLINK}"),
            ));
        }
        GitLayout::check_no_locks(directory)
            .and_then(|()| {
                self.layout.check_git_directory(directory, &|path| self.is_writable(path))
            })
            .map_err(|reason| {
                create_denial(entry, format!("it would complete a repository: {reason}"))
            })
    }

    /// Checks a new directory entry `to` for the file `from`, or for a symlink if `from` is `None`.
    pub(super) fn check_new_entry(
        &self,
        from: Option<&ResolvedPath>,
        to: &Path,
    ) -> Result<(), CheckError> {
        let role = self.classify(to)?;
        let file_type = from.and_then(ResolvedPath::stat).map(|stat| stat.file_type);
        match (role, from) {
            (Some(GitRole::Forbidden(reason)), _) => Err(create_denial(to, reason)),
            (_, Some(from)) if file_type == Some(FileType::Directory) => {
                self.check_directory_rename(&from.real_path, to, role.is_some())
            }
            (Some(_), _) => Err(create_denial(to, "it cannot be a link, or be moved into place")),
            _ if file_type == Some(FileType::Symlink) && self.is_in_git_directory(to)? => {
                Err(create_denial(to, REDIRECTING_SYMLINK))
            }
            _ => Ok(()),
        }
    }

    fn check_directory_rename(
        &self,
        from: &Path,
        to: &Path,
        has_role: bool,
    ) -> Result<(), CheckError> {
        // The `commondir` and `core.worktree` in these are relative paths.
        let has_worktrees = || open_path_fd(&from.join("worktrees")).err() != Some(Errno::NOENT);
        if self.find_container(from).is_some()
            || (has_name(from, ".git") && has_worktrees() && !self.is_private(from))
        {
            return Err(create_denial(
                from,
                "the git directory of a submodule or worktree cannot be moved",
            ));
        }
        let is_admitted = |path| self.layout.check_new_repository(path).is_ok();
        let is_unchecked = (self.is_private(from) && !self.is_private(to))
            || (is_admitted(from) && !is_admitted(to));
        // On `EXDEV`, `mv` and its equivalents copy the tree, and the copy is checked.
        if has_role
            || self.find_container(to).is_some()
            || (is_unchecked && may_contain(from, is_repository_marker))
            || (self.is_in_git_directory(to)? && may_contain(from, is_symlink))
        {
            return Err(Errno::XDEV.into());
        }
        Ok(())
    }

    pub(super) fn check_symlink(&self, target: &Path, link: &Path) -> Result<(), CheckError> {
        let is_probe = || {
            target == Path::new(SYMLINK_PROBE_TARGET)
                && self.find_container(link) != Some(link)
                && matches!(open_path_fd(&link.with_file_name(target)), Err(Errno::NOENT))
        };
        if self.is_in_git_directory(link)? && !is_probe() {
            return Err(create_denial(link, REDIRECTING_SYMLINK));
        }
        Ok(())
    }

    pub(super) fn check_link_source(&self, real_path: &Path) -> Result<(), CheckError> {
        match self.classify(real_path)? {
            // libgit2 tries `link` before `rename`, so this is not reported.
            Some(GitRole::Lock) => Err(Errno::PERM.into()),
            Some(_) => Err(create_denial(real_path, "a hard link would allow an unchecked write")),
            None => Ok(()),
        }
    }

    /// Checks an open that can write or create `resolved`, after the other checks.
    pub(super) fn check_open(
        &self,
        operation: Operation,
        resolved: &ResolvedPath,
    ) -> Result<(), CheckError> {
        let path = &resolved.real_path;
        match resolved.stat() {
            // Such an open can block.
            Some(stat) if stat.file_type.is_fifo() || stat.is_device() => self.lock.release(),
            None if operation == Operation::Write
                && self.classify(path)? == Some(GitRole::File(CheckedFile::DotGit)) =>
            {
                return Err(create_denial(path, UNCHECKED_WRITE));
            }
            _ => {}
        }
        Ok(())
    }

    /// Checks an existing `file` that was opened for writing without the lock. Its directory may
    /// have become a git directory since `real_path` was checked.
    pub(super) fn check_opened(&self, file: impl AsFd, real_path: &Path) -> Result<(), CheckError> {
        if !GitLayout::has_reserved_name(real_path) || has_name(real_path, "HEAD") {
            return Ok(());
        }
        let _lock = self.lock.acquire()?;
        let current_path = read_fd_path(&file)?;
        match self.classify(&current_path)? {
            Some(GitRole::File(_) | GitRole::Lock) => {
                Err(create_denial(&current_path, UNCHECKED_WRITE))
            }
            _ => Ok(()),
        }
    }
}

fn is_symlink(_name: &[u8], file_type: FileType) -> bool {
    file_type.is_symlink()
}

fn is_repository_marker(name: &[u8], _file_type: FileType) -> bool {
    has_name(path_from_bytes(name), ".git") || name == b"HEAD"
}

/// Whether a descendant of `root` satisfies `predicate`, or cannot be examined.
fn may_contain(root: &Path, predicate: fn(&[u8], FileType) -> bool) -> bool {
    let mut walker = TreeWalker::new(root, ());
    while let Some(entry) = walker.next_entry() {
        let Ok(entry) = entry else { return true };
        if entry.file_type().ok().is_none_or(|file_type| predicate(entry.name(), file_type)) {
            return true;
        }
        if entry.is_dir() {
            entry.descend(());
        }
    }
    false
}

impl AccessChecker {
    /// Under the git profile, hold this from resolving a path until its directory entry is created.
    pub(crate) fn lock_project(&self) -> Result<Option<ProjectLockGuard<'_>>, Errno> {
        self.git.as_ref().map(|git| git.lock.acquire()).transpose()
    }
}
