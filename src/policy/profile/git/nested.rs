//! Repositories nested in the work tree. git applies their configuration when it is run inside one,
//! and `git status` enters those that have a `.git`.

use std::convert::Infallible;
use std::path::{Path, PathBuf};

use super::layout::{CheckedFile, GitLayout};
use crate::path::walk_in_parallel;

/// Whether a command could have created `git_directory`, and the `.git` of `work_tree`. Such a
/// repository needs no denies, so a later command can change or remove it.
pub(super) fn is_admissible(
    layout: &GitLayout,
    git_directory: &Path,
    work_tree: Option<&Path>,
    is_writable: &dyn Fn(&Path) -> bool,
) -> bool {
    let gitfile = work_tree.map(|path| path.join(".git")).filter(|path| path != git_directory);
    let gitfile = gitfile.map_or(Ok(None), |path| {
        layout.check_existing_file(path, CheckedFile::DotGit, is_writable)
    });
    let (Ok(gitfile), Ok(files)) =
        (gitfile, layout.check_git_directory(git_directory, is_writable))
    else {
        return false;
    };
    // A linked worktree would still use the directory after a command removed its `HEAD`.
    let is_recognizable =
        layout.is_fixed_git_directory(git_directory) || !git_directory.join("worktrees").exists();
    let common = layout.find_common_directory(git_directory);
    is_recognizable
        && layout.check_new_repository(git_directory).is_ok()
        && !files.iter().chain(&gitfile).any(|file| file.stat.has_hard_links())
        && common.is_none_or(|common| {
            common == layout.common_directory || is_admissible(layout, common, None, is_writable)
        })
}

/// Returns each `.git` and `HEAD` beneath `root`, outside the directories in `exempt`.
pub(super) fn find_repository_markers(root: &Path, exempt: &[&Path]) -> Vec<PathBuf> {
    if exempt.contains(&root) {
        return Vec::new();
    }
    let Ok(mut markers) = walk_in_parallel(vec![(root.to_owned(), ())], |entry, markers| {
        match entry {
            Ok(entry) if matches!(entry.name(), b".git" | b"HEAD") => markers.push(entry.path()),
            Ok(entry) if entry.is_dir() && !exempt.contains(&&*entry.path()) => entry.descend(()),
            _ => {}
        }
        Ok::<_, Infallible>(())
    });
    markers.sort_unstable();
    markers
}
