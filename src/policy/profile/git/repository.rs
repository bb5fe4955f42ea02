//! Repository layouts. [gitrepository-layout(5)](https://git-scm.com/docs/gitrepository-layout)

use std::path::{Path, PathBuf};

use super::syntax::{Setting, parse_settings};
use crate::path::{
    join_nonempty, normalize_lexically, open_path_fd, path_from_bytes, proc_fd_path,
};
use crate::policy::profile::builder::{list_subdirectories, read_bytes};

/// git follows alternates to this depth.
const MAX_ALTERNATE_DEPTH: usize = 6;

/// The repository that the working directory belongs to. No path in it contains a symlink.
pub(super) struct Repository {
    /// `None` in a bare repository.
    pub work_tree: Option<PathBuf>,
    pub git_directory: PathBuf,
    /// The git directory that all worktrees share.
    pub common_directory: PathBuf,
    /// The common directory, unless `extensions.refStorage` names another.
    pub ref_directory: PathBuf,
    pub uses_reftable: bool,
    /// Whether the git directory is known to belong to the work tree, and so may be granted. A
    /// command could have written a `.git` file that points at any repository.
    pub is_verified: bool,
}

impl Repository {
    /// Searches `cwd` and its ancestors for a `.git` or a bare repository, as git does.
    pub(super) fn find(cwd: &Path) -> Option<Repository> {
        let has_dot_git = |directory: &Path| directory.join(".git").symlink_metadata().is_ok();
        let root = cwd.ancestors().find(|path| has_dot_git(path) || is_common_directory(path))?;
        if !has_dot_git(root) {
            return Some(Repository::new(None, root, root, false));
        }
        let target = resolve_dot_git(root);
        let git_directory = target.canonicalize().ok()?;
        let worktrees = git_directory.parent().filter(|parent| parent.ends_with("worktrees"));
        let linked_to = worktrees.and_then(Path::parent).filter(|path| is_common_directory(path));
        let common_directory = linked_to.unwrap_or(&git_directory);
        if !is_common_directory(common_directory) {
            return None;
        }
        let back_reference = || match linked_to {
            Some(_) => read_linked_work_tree(&git_directory),
            None => find_setting(&git_directory, "core.worktree")
                .map(|setting| normalize_lexically(&git_directory.join(setting.path()))),
        };
        let is_verified = git_directory == root.join(".git")
            || (normalize_lexically(&target) == git_directory
                && !git_directory.starts_with(root)
                && back_reference().is_some_and(|work_tree| work_tree == root));
        Some(Repository::new(Some(root), &git_directory, common_directory, is_verified))
    }

    fn new(
        work_tree: Option<&Path>,
        git_directory: &Path,
        common_directory: &Path,
        is_verified: bool,
    ) -> Repository {
        let storage = find_setting(common_directory, "extensions.refstorage");
        let storage = storage.map(|setting| setting.value).unwrap_or_default();
        let separator = storage.windows(3).position(|window| window == b"://");
        let ref_directory =
            separator.map(|index| common_directory.join(path_from_bytes(&storage[index + 3..])));
        Repository {
            work_tree: work_tree.map(Path::to_owned),
            git_directory: git_directory.into(),
            common_directory: common_directory.into(),
            ref_directory: ref_directory
                .and_then(|path| path.canonicalize().ok())
                .unwrap_or(common_directory.into()),
            uses_reftable: storage.starts_with(b"reftable"),
            is_verified,
        }
    }

    /// The top of the work tree, or the bare repository itself.
    pub(super) fn root(&self) -> &Path {
        self.work_tree.as_ref().unwrap_or(&self.git_directory)
    }

    pub(super) fn is_linked(&self) -> bool {
        self.git_directory != self.common_directory
    }

    /// The directory that stores this worktree's `HEAD`.
    pub(super) fn locate_worktree_refs(&self) -> PathBuf {
        let relative = self.git_directory.strip_prefix(&self.common_directory);
        join_nonempty(&self.ref_directory, relative.unwrap_or("".as_ref()))
    }
}

/// The git directories of the submodules and linked worktrees that `git_directory` contains, at
/// any depth.
pub(super) fn list_inner_git_directories(git_directory: &Path) -> Vec<PathBuf> {
    let list_containers =
        |directory: &Path| ["modules", "worktrees"].map(|name| directory.join(name));
    let (mut pending, mut found) = (list_containers(git_directory).to_vec(), Vec::new());
    while let Some(container) = pending.pop() {
        for directory in list_subdirectories(&container) {
            if has_valid_head(&directory) {
                pending.extend(list_containers(&directory));
                found.push(directory);
            } else {
                pending.push(directory);
            }
        }
    }
    found
}

/// The real paths of a repository's object directory and of its alternates.
pub(super) fn list_object_directories(common_directory: &Path) -> Vec<PathBuf> {
    let (mut pending, mut found) = (vec![common_directory.join("objects")], Vec::new());
    for _ in 0..=MAX_ALTERNATE_DEPTH {
        for directory in std::mem::take(&mut pending) {
            let Ok(directory) = directory.canonicalize() else { continue };
            if !found.contains(&directory) {
                let alternates = read_bytes(&directory.join("info/alternates")).unwrap_or_default();
                let lines = alternates.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
                pending.extend(lines.map(|line| directory.join(path_from_bytes(line))));
                found.push(directory);
            }
        }
    }
    found
}

/// The path in `work_tree/.git` if that is a gitfile, or else that path itself.
pub(super) fn resolve_dot_git(work_tree: &Path) -> PathBuf {
    let dot_git = work_tree.join(".git");
    read_path_file(&dot_git, b"gitdir: ").map_or(dot_git, |target| work_tree.join(target))
}

/// The path that follows `prefix` in a one-line file.
pub(super) fn read_path_file(file: &Path, prefix: &[u8]) -> Option<PathBuf> {
    parse_path_line(&read_bytes(file)?, prefix)
}

pub(super) fn parse_path_line(text: &[u8], prefix: &[u8]) -> Option<PathBuf> {
    let mut text = text.to_vec();
    while text.pop_if(|byte| matches!(byte, b'\n' | b'\r')).is_some() {}
    text.strip_prefix(prefix)?
        .split(|&byte| byte == 0)
        .next()
        .map(|path| path_from_bytes(path).into())
}

/// The work tree that a linked worktree's git directory names. No symlink is followed, since a
/// command could have created it.
pub(crate) fn read_linked_work_tree(git_directory: &Path) -> Option<PathBuf> {
    let (handle, _) = open_path_fd(&git_directory.join("gitdir")).ok()?;
    let dot_git =
        normalize_lexically(&git_directory.join(read_path_file(&proc_fd_path(&handle), b"")?));
    dot_git.parent().filter(|_| dot_git.ends_with(".git")).map(Path::to_owned)
}

/// git reads the keys that describe the layout without following includes.
fn find_setting(git_directory: &Path, key: &str) -> Option<Setting> {
    ["config.worktree", "config"].iter().find_map(|name| {
        let (handle, _) = open_path_fd(&git_directory.join(name)).ok()?;
        let settings = parse_settings(&read_bytes(&proc_fd_path(&handle))?);
        settings.into_iter().rfind(|setting| setting.key == key)
    })
}

fn is_common_directory(directory: &Path) -> bool {
    ["objects", "refs"].iter().all(|name| directory.join(name).exists())
        && has_valid_head(directory)
}

/// git treats a directory as a repository only if its `HEAD` is a ref or an object ID.
pub(super) fn has_valid_head(directory: &Path) -> bool {
    let head = directory.join("HEAD");
    let is_object_id =
        |text: &[u8]| text.get(..40).is_some_and(|id| id.iter().all(u8::is_ascii_hexdigit));
    head.is_symlink()
        || read_bytes(&head).is_some_and(|text| text.starts_with(b"ref:") || is_object_id(&text))
}
