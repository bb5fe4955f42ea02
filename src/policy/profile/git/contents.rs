//! Checks the contents of a git directory's files before they are stored.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::{Component, Path, PathBuf};

use rustix::io::Errno;

use super::allow_list::check_config_change;
use super::layout::{
    CHECKED_DIRECTORIES, CheckedFile, GitLayout, GitRole, classify_relative, has_name,
    list_checked_files,
};
use super::remotes::UserRemotes;
use super::repository::parse_path_line;
use super::state_files::STATE_FILES;
use super::syntax::parse_settings;
use crate::escape::printable;
use crate::path::{
    Stat, TreeWalker, collision_key, normalize_lexically, open_path_fd, path_bytes,
    path_from_bytes, proc_fd_path,
};

const MAX_CHECKED_SIZE: u64 = 4 << 20;

/// A proposed change to a checked file. Every error in this module is a reason for the user.
pub(crate) struct FileChange<'a> {
    pub path: &'a Path,
    pub file: CheckedFile,
    pub old: &'a [u8],
    pub new: &'a [u8],
    /// Whether the profile denies writes to the file, other than a checked replacement.
    pub is_protected: bool,
}

/// The state of a checked file that passed.
pub(crate) struct FileSnapshot {
    pub path: PathBuf,
    pub stat: Stat,
    pub contents: Vec<u8>,
}

/// Reads the regular file that `handle` refers to.
pub(crate) fn read_checked_file(handle: impl AsFd) -> Result<Vec<u8>, String> {
    if !Stat::of(&handle).is_ok_and(|stat| stat.file_type.is_file()) {
        return Err("it is not a regular file".into());
    }
    let mut contents = Vec::new();
    File::open(proc_fd_path(&handle))
        .and_then(|file| file.take(MAX_CHECKED_SIZE + 1).read_to_end(&mut contents))
        .map_err(|error| format!("it cannot be read: {error}"))?;
    if contents.len() as u64 > MAX_CHECKED_SIZE {
        return Err(format!("it is larger than {MAX_CHECKED_SIZE} bytes"));
    }
    Ok(contents)
}

/// Fails if the configuration file at `path` has a setting that a command could not write again.
pub(crate) fn check_config_removal(path: &Path) -> Result<(), String> {
    match open_path_fd(path) {
        Ok((handle, stat)) if stat.file_type.is_file() => {
            check_config_change(&read_checked_file(handle)?, &[], None)
        }
        _ => Ok(()),
    }
}

/// Whether the `.git` file in `work_tree` points to `git_directory`.
fn is_work_tree_of(work_tree: &Path, git_directory: &Path) -> bool {
    let gitfile = open_path_fd(&normalize_lexically(&work_tree.join(".git"))).ok();
    (gitfile.and_then(|(handle, _)| read_checked_file(handle).ok()))
        .and_then(|contents| parse_path_line(&contents, b"gitdir: "))
        .is_some_and(|target| normalize_lexically(&work_tree.join(target)) == git_directory)
}

/// Removes the line in which git points a submodule's `git_directory` at its work tree. A command
/// could replace that path with a symlink, through which the host's git would check files out.
/// Without the setting, git uses the directory of the `.git` file, so the line is removed only if it
/// names that directory. In a copied repository, `old` is empty and that file may not exist yet.
fn remove_work_tree_line(git_directory: &Path, old: &[u8], new: &[u8]) -> Vec<u8> {
    let is_redundant = |line: &[u8]| {
        line.starts_with(b"\tworktree = ")
            && parse_settings(line).first().is_some_and(|setting| {
                setting.value.starts_with(b"../")
                    && (old.is_empty()
                        || is_work_tree_of(&git_directory.join(setting.path()), git_directory))
            })
    };
    if parse_settings(old).iter().any(|setting| setting.key == "core.worktree") {
        return new.into();
    }
    let lines = new.split_inclusive(|&byte| byte == b'\n');
    lines.filter(|line| !is_redundant(line)).flatten().copied().collect()
}

fn describe_dependency(cause: &str) -> String {
    format!("{cause} would make the host's git run a file in the new work tree")
}

impl GitLayout {
    /// Returns the contents to store. `is_writable` tells whether the command can write a path.
    pub(crate) fn check_contents(
        &self,
        change: &FileChange,
        is_writable: &dyn Fn(&Path) -> bool,
    ) -> Result<Vec<u8>, String> {
        let &FileChange { path, old, new, .. } = change;
        let directory = path.parent().unwrap_or(path);
        match change.file {
            CheckedFile::Config => {
                let is_inner = self.find_container(path).is_some();
                let new =
                    if is_inner { remove_work_tree_line(directory, old, new) } else { new.into() };
                let remotes =
                    change.is_protected.then(|| UserRemotes::parse(old, has_name(path, "config")));
                let new = match &remotes {
                    Some(remotes) => remotes.update_markers(&new),
                    None => new,
                };
                return check_config_change(old, &new, remotes.as_ref()).map(|()| new);
            }
            CheckedFile::DotGit => return self.check_gitfile(directory, new),
            CheckedFile::CommonDirectory => {
                let common = self.find_common_directory(directory).filter(|_| new == b"../..\n");
                self.check_independent(common.ok_or(
                    "only a directory in `.git/worktrees` may have a `commondir`, of `../..`",
                )?)?;
            }
            // The profile grants the repository to a jail in the work tree that this file names.
            CheckedFile::BackReference => {
                let target = parse_path_line(new, b"").unwrap_or_default();
                if !is_writable(&normalize_lexically(&directory.join(target))) {
                    return Err("it names a work tree outside the write grants".into());
                }
            }
            CheckedFile::State(index) => {
                let find_commands =
                    |text| (STATE_FILES[index].find_commands)(&String::from_utf8_lossy(text));
                let trusted = foldhash::HashSet::from_iter(find_commands(old));
                if let Some(command) = find_commands(new).iter().find(|c| !trusted.contains(*c)) {
                    let command = printable(command);
                    return Err(format!("the host's git would act on `{command}` to continue"));
                }
            }
        }
        Ok(new.into())
    }

    /// Checks that the directory `work_tree` may become a repository.
    pub(crate) fn check_new_repository(&self, work_tree: &Path) -> Result<(), String> {
        let cause = self.host_dependency.as_ref().filter(|_| work_tree.starts_with(&self.root));
        cause.map_or(Ok(()), |cause| Err(describe_dependency(cause)))
    }

    /// Fails if a git directory whose path ends with `suffix` runs a file in its work tree.
    fn check_independent(&self, suffix: &Path) -> Result<(), String> {
        let suffix = collision_key(path_bytes(suffix));
        let dependency = self.dependencies.iter().find(|dependency| {
            collision_key(path_bytes(&dependency.git_directory)).ends_with(&suffix)
        });
        dependency.map_or(Ok(()), |dependency| Err(describe_dependency(&dependency.cause)))
    }

    /// Returns the `.git` file to store in `work_tree`. Its path must have no component that a
    /// command could replace with a symlink, wherever `work_tree` is moved. So it is either in the
    /// common directory, or some `..` and then a `.git`. An equivalent path is rewritten.
    fn check_gitfile(&self, work_tree: &Path, contents: &[u8]) -> Result<Vec<u8>, String> {
        // Tools create an empty `.git` to stop git's search for a repository.
        let Some(written) = parse_path_line(contents, b"gitdir: ") else {
            return Ok(contents.into());
        };
        self.check_new_repository(work_tree)?;
        let target = normalize_lexically(&work_tree.join(&written));
        let container = self.find_container(&target).filter(|container| *container != target);
        let owner = container.and_then(Path::parent);
        let absolute = owner.filter(|owner| *owner == self.common_directory).map(|_| &target);
        let base = owner.filter(|owner| owner.ends_with(".git")).and_then(Path::parent);
        let relative = base.and_then(|base| {
            let depth = work_tree.strip_prefix(base).ok()?.components().count();
            let parents = PathBuf::from_iter(std::iter::repeat_n(Component::ParentDir, depth));
            Some(parents.join(target.strip_prefix(base).ok()?))
        });
        let stable = (relative.as_ref().filter(|relative| **relative == written))
            .or(absolute)
            .or(relative.as_ref())
            .ok_or(
                "a `.git` file may point only into `modules` or `worktrees` of the project's \
                 repository or of an enclosing one",
            )?;
        // git strips line ends from the path, which could leave `..`.
        if path_bytes(stable).iter().any(u8::is_ascii_control) {
            return Err("its path contains a control character".into());
        }
        let suffix = PathBuf::from_iter(stable.components().filter(|c| *c != Component::ParentDir));
        self.check_independent(&suffix)?;
        if let Some(common) = self.find_common_directory(&suffix) {
            self.check_independent(common)?;
        }
        Ok([b"gitdir: ", path_bytes(stable), b"\n"].concat())
    }

    /// Checks the existing file at `path` as if a command had written it.
    pub(super) fn check_existing_file(
        &self,
        path: PathBuf,
        file: CheckedFile,
        is_writable: &dyn Fn(&Path) -> bool,
    ) -> Result<Option<FileSnapshot>, String> {
        let (handle, stat) = match open_path_fd(&path) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
            opened => opened.map_err(|errno| format!("it cannot be opened: {errno}"))?,
        };
        let contents = read_checked_file(handle)?;
        let change =
            FileChange { path: &path, file, old: &[], new: &contents, is_protected: false };
        if self.check_contents(&change, is_writable)? != contents {
            return Err("it names a path that a command could redirect".into());
        }
        Ok(Some(FileSnapshot { path, stat, contents }))
    }

    /// Checks that `directory` has only what a command may store in a git directory, and returns
    /// its checked files.
    pub(crate) fn check_git_directory(
        &self,
        directory: &Path,
        is_writable: &dyn Fn(&Path) -> bool,
    ) -> Result<Vec<FileSnapshot>, String> {
        for name in CHECKED_DIRECTORIES {
            check_directory_entries(directory, name)?;
        }
        let mut snapshots = Vec::new();
        for (name, file) in list_checked_files() {
            let snapshot = self.check_existing_file(directory.join(&*name), file, is_writable);
            snapshots.extend(snapshot.map_err(|reason| format!("`{name}`: {reason}"))?);
        }
        Ok(snapshots)
    }

    /// Fails if `directory` has a lock file, which a command could have opened before it was one.
    pub(crate) fn check_no_locks(directory: &Path) -> Result<(), String> {
        let mut locks = list_checked_files().map(|(name, _)| format!("{name}.lock"));
        let is_absent = |name: &String| {
            matches!(open_path_fd(&directory.join(name)), Err(Errno::NOENT | Errno::NOTDIR))
        };
        locks.find(|name| !is_absent(name)).map_or(Ok(()), |name| Err(format!("`{name}` exists")))
    }
}

/// Checks that `name` in `git_directory` is not a symlink and has no forbidden entry.
fn check_directory_entries(git_directory: &Path, name: &str) -> Result<(), String> {
    let mut walker = TreeWalker::new(&git_directory.join(name), ());
    while let Some(entry) = walker.next_entry() {
        let entry = match entry {
            Err(error) if matches!(error.errno, Errno::NOENT | Errno::NOTDIR) => continue,
            Err(error) if error.errno == Errno::LOOP => {
                return Err(format!("`{name}` is a symlink"));
            }
            entry => {
                entry.map_err(|error| format!("`{name}` cannot be listed: {}", error.errno))?
            }
        };
        let relative = [name.as_bytes(), b"/", &collision_key(entry.name())].concat();
        if let Some(GitRole::Forbidden(reason)) = classify_relative(&relative) {
            let path = Path::new(name).join(path_from_bytes(entry.name()));
            return Err(format!("`{}`: {reason}", printable(&path)));
        }
    }
    Ok(())
}
