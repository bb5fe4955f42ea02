//! Which patches `git apply` accepts. It rejects a whole diff if one patch is invalid.

use std::collections::{HashMap, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use pinfold::Result;
use pinfold::checkpoint::{Change, FileKind};

use super::diff::PairedChange;

/// Whether git accepts `path`. On every platform it rejects the NTFS aliases of `.git`, and those
/// of `.gitmodules` for a symlink.
pub fn is_valid_git_path(path: &Path, is_symlink: bool) -> bool {
    let is_reserved = |component: &[u8]| {
        let component = String::from_utf8_lossy(component).to_ascii_lowercase();
        let name = component.split(':').next().unwrap_or_default().trim_end_matches([' ', '.']);
        matches!(name, ".git" | "git~1") || (is_symlink && is_gitmodules_alias(name))
    };
    let mut components = path.as_os_str().as_bytes().split(|byte| b"/\\".contains(byte));
    path.is_relative() && !components.any(is_reserved)
}

fn is_gitmodules_alias(name: &str) -> bool {
    let is_short_name = |(stem, number): (&str, &str)| {
        name.len() == 8
            && (stem == "gitmod" || "gi7eba".starts_with(stem))
            && number.bytes().all(|byte| byte.is_ascii_digit())
    };
    name == ".gitmodules" || name.split_once('~').is_some_and(is_short_name)
}

/// The paths whose file type changed and whose old file no patch removes, such as a binary file
/// that became a directory. `git apply` cannot create a file at or beneath one of them.
pub struct BlockedPaths<'a>(HashSet<&'a Path>);

impl<'a> BlockedPaths<'a> {
    /// `removes_old_file` returns whether a change has a valid patch that removes its old path.
    pub fn find(
        pairs: &[PairedChange<'a>],
        mut removes_old_file: impl FnMut(&PairedChange<'a>) -> Result<bool>,
    ) -> Result<BlockedPaths<'a>> {
        let is_retyped = |change: &&Change| {
            let states = change.before.as_ref().zip(change.after.as_ref());
            states.is_some_and(|(before, after)| before.kind != after.kind)
        };
        let changes = pairs.iter().map(|pair| pair.change);
        let retyped: HashSet<&Path> =
            changes.filter(is_retyped).map(|change| &*change.path).collect();
        let find_retyped = |path: &'a Path| path.ancestors().find(|path| retyped.contains(path));
        let old_changes = pairs.iter().map(|pair| pair.source.unwrap_or(pair.change));
        let old_changes = old_changes.zip(pairs).filter(|(change, _)| change.before.is_some());
        let nonempty_directories: HashSet<&Path> =
            old_changes.clone().filter_map(|(change, _)| change.path.parent()).collect();

        let mut pending = Vec::new();
        // If a rename's destination is blocked, its source is not removed either.
        let mut sources_by_destination: HashMap<&Path, Vec<&Path>> = HashMap::new();
        for (change, pair) in old_changes {
            let Some(root) = find_retyped(&change.path) else { continue };
            // git removes a directory when it empties it, or creates a file at its path.
            let is_removed = match change.before.as_ref().map(|state| state.kind) {
                Some(FileKind::Directory) => {
                    change.path == root || nonempty_directories.contains(&*change.path)
                }
                _ => removes_old_file(pair)?,
            };
            if !is_removed {
                pending.push(root);
            } else if let Some(destination) = pair.source.and(find_retyped(&pair.change.path)) {
                sources_by_destination.entry(destination).or_default().push(root);
            }
        }
        let mut blocked = HashSet::new();
        while let Some(path) = pending.pop() {
            blocked.insert(path);
            pending.extend(sources_by_destination.remove(path).unwrap_or_default());
        }
        Ok(BlockedPaths(blocked))
    }

    pub fn covers(&self, path: &Path) -> bool {
        !self.0.is_empty() && path.ancestors().any(|ancestor| self.0.contains(ancestor))
    }
}
