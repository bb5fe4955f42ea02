//! Recognizes git directories by their entries, and the paths in them that decide what git runs.
//! [gitrepository-layout(5)](https://git-scm.com/docs/gitrepository-layout)

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::state_files::STATE_FILES;
use crate::lossless;
use crate::path::{Stat, collision_key, open_path_fd, path_bytes, split_components};

/// The entries whose presence makes git take a directory for a git directory.
const MARKERS: [&str; 4] = ["HEAD", "commondir", "objects", "refs"];

/// The directories that contain checked or forbidden entries.
pub(super) const CHECKED_DIRECTORIES: [&str; 8] = [
    "branches",
    "hooks",
    "objects",
    "objects/info",
    "rebase-apply",
    "rebase-merge",
    "remotes",
    "sequencer",
];

/// What the git profile found when the policy was frozen.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct GitLayout {
    /// The top of the work tree, or else the working directory.
    #[serde(with = "lossless")]
    pub root: PathBuf,
    /// The git directory of the working directory's repository, or `.git` in `root`.
    #[serde(with = "lossless")]
    pub git_directory: PathBuf,
    #[serde(with = "lossless")]
    pub common_directory: PathBuf,
    /// Whether the repository existed.
    pub has_repository: bool,
    /// Set if the user's configuration makes git run a file in each work tree. It names the cause.
    pub host_dependency: Option<String>,
    pub dependencies: Vec<WorkTreeDependency>,
}

/// A git directory that runs a file in its work tree, and so must not get another work tree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct WorkTreeDependency {
    #[serde(with = "lossless")]
    pub git_directory: PathBuf,
    pub cause: String,
}

/// A file whose contents are checked before they are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CheckedFile {
    Config,
    /// A `.git`, which can also be a directory.
    DotGit,
    CommonDirectory,
    /// A linked worktree's `gitdir`.
    BackReference,
    /// An index into [`STATE_FILES`].
    State(usize),
}

/// The meaning that a path has to git.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GitRole {
    File(CheckedFile),
    /// The `NAME.lock` that git writes and then renames over a checked file.
    Lock,
    /// One of [`CHECKED_DIRECTORIES`].
    Directory,
    /// A path that may only be removed, with the reason.
    Forbidden(&'static str),
}

/// Lists the checked files of a git directory by relative path.
pub(super) fn list_checked_files() -> impl Iterator<Item = (Cow<'static, str>, CheckedFile)> {
    let files = [
        ("config", CheckedFile::Config),
        ("config.worktree", CheckedFile::Config),
        ("commondir", CheckedFile::CommonDirectory),
        ("gitdir", CheckedFile::BackReference),
    ];
    let state_files = STATE_FILES.iter().enumerate().map(|(index, file)| {
        (format!("{}/{}", file.directory, file.name).into(), CheckedFile::State(index))
    });
    files.into_iter().map(|(name, file)| (name.into(), file)).chain(state_files)
}

/// The role of the case-folded path `relative` in a git directory.
pub(super) fn classify_relative(relative: &[u8]) -> Option<GitRole> {
    let mut parts = relative.splitn(2, |&byte| byte == b'/');
    let unlocked = relative.strip_suffix(b".lock");
    match (parts.next()?, parts.next()) {
        (b"hooks", Some(name)) if name.ends_with(b".sample") && !name.contains(&b'/') => None,
        (b"hooks", Some(_)) => Some(GitRole::Forbidden("the host's git would run a hook")),
        (b"branches" | b"remotes", Some(_)) => {
            Some(GitRole::Forbidden("it would define a remote that is not checked"))
        }
        (b"objects", Some(b"info/alternates")) => {
            Some(GitRole::Forbidden("the host's git would read objects from the paths in it"))
        }
        _ if CHECKED_DIRECTORIES.iter().any(|name| name.as_bytes() == relative) => {
            Some(GitRole::Directory)
        }
        (b"objects", _) => None,
        _ => list_checked_files()
            .find(|(name, _)| name.as_bytes() == unlocked.unwrap_or(relative))
            .map(|(_, file)| if unlocked.is_some() { GitRole::Lock } else { GitRole::File(file) }),
    }
}

fn fold_file_name(path: &Path) -> Cow<'_, [u8]> {
    collision_key(path_bytes(path.file_name().unwrap_or_default().as_ref()))
}

/// Whether some filesystem takes the last component of `path` for `name`.
pub(crate) fn has_name(path: &Path, name: &str) -> bool {
    fold_file_name(path).eq_ignore_ascii_case(name.as_bytes())
}

/// Whether `path` is in `directory` or equal to it, on some filesystem.
fn is_within(path: &Path, directory: &Path) -> bool {
    let mut names = split_components(path_bytes(path)).map(collision_key);
    split_components(path_bytes(directory)).all(|name| names.next() == Some(collision_key(name)))
}

/// Whether a path in a git directory that starts with `name` can have a role.
fn may_have_role(name: &[u8]) -> bool {
    matches!(
        name.strip_suffix(b".lock").unwrap_or(name),
        b"commondir" | b"config" | b"config.worktree" | b"gitdir"
    ) || CHECKED_DIRECTORIES.iter().any(|directory| directory.as_bytes() == name)
}

impl GitLayout {
    pub(crate) fn is_marker(path: &Path) -> bool {
        let name = fold_file_name(path);
        MARKERS.iter().any(|marker| name.eq_ignore_ascii_case(marker.as_bytes()))
    }

    /// Whether `path` would be a checked file or a marker in some directory.
    pub(crate) fn has_reserved_name(path: &Path) -> bool {
        let name = fold_file_name(path);
        let name = name.strip_suffix(b".lock").unwrap_or(&name);
        name == b".git"
            || may_have_role(name)
            || STATE_FILES.iter().any(|file| file.name.as_bytes() == name)
            || GitLayout::is_marker(path)
    }

    /// Whether `directory` is a git directory whatever its entries are. No directory can be renamed
    /// to such a path.
    pub(crate) fn is_fixed_git_directory(&self, directory: &Path) -> bool {
        has_name(directory, ".git")
            || (is_within(directory, &self.common_directory)
                && is_within(&self.common_directory, directory))
    }

    /// The common directory, if `directory` is at the path of a linked worktree's git directory.
    pub(crate) fn find_common_directory<'a>(&self, directory: &'a Path) -> Option<&'a Path> {
        let container = directory.parent().filter(|parent| has_name(parent, "worktrees"))?;
        container.parent().filter(|common| self.is_fixed_git_directory(common))
    }

    /// The `modules` or `worktrees` directory that contains `path` or is equal to it. A `.git` file
    /// may point only into these, and a command cannot move a directory into or out of them.
    pub(crate) fn find_container<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        path.ancestors().find(|ancestor| {
            matches!(&*fold_file_name(ancestor), b"modules" | b"worktrees")
                && ancestor.parent().is_some_and(|parent| self.is_fixed_git_directory(parent))
        })
    }

    /// Whether git could use `directory`, supposing that the path `new_entry` in it exists.
    pub(crate) fn is_git_directory(
        &self,
        directory: &Path,
        new_entry: Option<&Path>,
    ) -> Result<bool> {
        if self.is_fixed_git_directory(directory) || self.find_common_directory(directory).is_some()
        {
            return Ok(true);
        }
        let handle = match open_path_fd(directory) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) => {
                return Ok(false);
            }
            opened => opened?.0,
        };
        let has_entry = |name: &str| match Stat::at(&handle, name) {
            Err(Errno::NOENT) => Ok(new_entry.is_some_and(|entry| has_name(entry, name))),
            Err(Errno::NOTDIR) => Ok(false),
            result => result.map(|_| true),
        };
        Ok(has_entry("HEAD")?
            && (has_entry("commondir")? || (has_entry("objects")? && has_entry("refs")?)))
    }

    /// Whether `path`, once it exists, is beneath a git directory and not in a work tree that is
    /// stored there.
    pub(crate) fn is_in_git_directory(&self, path: &Path) -> Result<bool> {
        for (entry, directory) in path.ancestors().zip(path.ancestors().skip(1)) {
            if self.is_git_directory(directory, Some(entry))? {
                return Ok(true);
            }
            if directory == self.root {
                break;
            }
        }
        Ok(false)
    }

    /// The role of the real path `path`, which need not exist.
    pub(crate) fn classify(&self, path: &Path) -> Result<Option<GitRole>> {
        for entry in path.ancestors().filter(|entry| may_have_role(&fold_file_name(entry))) {
            let Some(directory) = entry.parent() else { continue };
            let relative = path_bytes(path.strip_prefix(directory).unwrap_or(path));
            let Some(role) = classify_relative(&collision_key(relative)) else { continue };
            // git needs `exec` lines in the jail, so these files are checked when the jail exits.
            let is_own_state = self.has_repository
                && directory == self.git_directory
                && STATE_FILES.iter().any(|file| has_name(entry, file.directory));
            if !is_own_state && self.is_git_directory(directory, Some(entry))? {
                return Ok(Some(role));
            }
        }
        Ok(match &*fold_file_name(path) {
            b".git" => Some(GitRole::File(CheckedFile::DotGit)),
            b".git.lock" => Some(GitRole::Lock),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_checked_file_is_recognized_in_any_letter_case() {
        let layout = GitLayout { common_directory: "/store".into(), ..GitLayout::default() };
        for (name, file) in list_checked_files() {
            for directory in ["/a/.git", "/a/.GIT/worktrees/b", "/store"] {
                let path = Path::new(directory).join(name.to_uppercase());
                assert_eq!(layout.classify(&path), Ok(Some(GitRole::File(file))));
                let lock = path.with_added_extension("lock");
                assert_eq!(layout.classify(&lock), Ok(Some(GitRole::Lock)));
                assert!(GitLayout::has_reserved_name(&path) && GitLayout::has_reserved_name(&lock));
            }
        }
    }
}
