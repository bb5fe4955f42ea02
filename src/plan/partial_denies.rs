//! Denied directories that cannot be masked whole, because of `except` or `redact`.

use std::path::Path;

use rustix::fs::CWD;

use super::executables::contains_executable;
use crate::access::Rights;
use crate::checker::{DenyMatch, DenyMatches, Scanner};
use crate::error::Result;
use crate::path::{MountTable, PathSet, Stat};

/// Whether `deny_match` is a directory with descendants that a command may open.
pub(super) fn is_partially_denied(deny_matches: &DenyMatches, deny_match: &DenyMatch) -> bool {
    deny_match.stat.file_type.is_dir()
        && deny_matches.denies[deny_match.deny_index].is_partial_at(&deny_match.real_path)
}

/// Returns the objects in partially denied directories that need a mask of their own: programs,
/// special files, and directories that cannot be searched for those. `entry_points` are the grants
/// and the mount points within them.
pub(super) fn find_maskable_descendants(
    deny_matches: &DenyMatches,
    entry_points: &[(&Path, Rights)],
    mounts: &MountTable,
) -> Result<Vec<DenyMatch>> {
    let directories = Vec::from_iter(deny_matches.matches.iter().filter(|deny_match| {
        !deny_matches.denies[deny_match.deny_index].writes_only
            && is_partially_denied(deny_matches, deny_match)
    }));
    if directories.is_empty() {
        return Ok(Vec::new());
    }
    let granted = entry_points.iter().filter(|(_, rights)| !rights.is_empty());
    let granted: PathSet = granted
        .flat_map(|&(path, _)| mounts.aliases(path).into_iter().chain([path.to_owned()]))
        .collect();
    let is_visible = |path: &Path| granted.has_descendant_of(path) || granted.has_ancestor_of(path);

    let mut descendants = Vec::new();
    for &DenyMatch { deny_index, real_path: ref root, .. } in directories {
        let exceptions = &deny_matches.denies[deny_index].exceptions;
        let mut scanner = Scanner::default();
        let should_enter = |path: &Path, _: &Stat| is_visible(path) && !exceptions.covers(path);
        let files = scanner.scan_tree(root, should_enter, |parent, name, stat| {
            let path = parent.join(name);
            let is_special = !stat.file_type.is_file() && !stat.file_type.is_symlink();
            (!exceptions.covers(&path) && (is_special || contains_executable(&path, stat)))
                .then_some((path, *stat))
        })?;
        let unreadable = scanner.unreadable.into_iter();
        let unreadable = unreadable.filter_map(|path| Some((Stat::at(CWD, &path).ok()?, path)));
        let objects = files.into_iter().chain(unreadable.map(|(stat, path)| (path, stat)));
        descendants.extend(objects.map(|(real_path, stat)| DenyMatch {
            deny_index,
            real_path,
            stat,
        }));
    }
    Ok(descendants)
}
