//! Denied directories that masks cannot cover, so that the broker must check directory opens.

use std::path::Path;

use super::denies::Mask;
use super::executables::filter_searchable;
use crate::checker::{DenyMatches, DenyView};
use crate::policy::Deny;

/// The denies that are written as directories and may match one that does not exist yet.
pub(crate) fn find_absent_directory_denies(deny_matches: &DenyMatches) -> Vec<Deny> {
    let existing: foldhash::HashSet<_> =
        deny_matches.matches.iter().map(|deny_match| deny_match.deny_index).collect();
    let denies = deny_matches.denies.iter().enumerate().filter(|(index, deny)| {
        deny.is_dir && !deny.writes_only && (deny.pattern.is_some() || !existing.contains(index))
    });
    denies.map(|(_, deny)| deny.clone()).collect()
}

/// Whether an existing denied directory may be visible in a jail at a path that `masks` omit.
/// `entry_points` are the jail's grants and the mount points in them.
pub(crate) fn has_unmaskable_directory<'a>(
    deny_matches: &DenyMatches,
    read_denies: &DenyView,
    mut entry_points: impl Iterator<Item = &'a Path>,
    masks: &[Mask],
) -> bool {
    let is_masked = |path: &Path| {
        masks
            .iter()
            .any(|mask| !mask.writes_only && !mask.is_partial && path.starts_with(&mask.real_path))
    };
    // A bind mount can expose a subdirectory of a denied directory.
    entry_points.any(|path| read_denies.find_covering(path, false).is_some() && !is_masked(path))
        // The jail has its own procfs, in which nothing is mounted.
        || deny_matches.matches.iter().any(|deny_match| {
            deny_match.stat.file_type.is_dir() && deny_match.real_path.starts_with("/proc")
        })
        // An earlier command could have hidden a match from the scan with `chmod`.
        || deny_matches.unreadable_paths.iter().any(|path| {
            let directory = path.ancestors().find(|ancestor| ancestor.exists());
            directory.and_then(|directory| filter_searchable(directory.to_owned())).is_some()
        })
}
