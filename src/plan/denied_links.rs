//! The files beneath denied directories that a jail could reach through another hard link.

use std::path::Path;

use foldhash::HashSet;
use rustix::fs::CWD;

use crate::access::Rights;
use crate::checker::{DenyMatch, DenyMatches, DenyView, LinkCounter, Scanner, list_scan_roots};
use crate::error::Result;
use crate::path::{MountTable, Stat};

/// Returns each file beneath a denied directory that has a hard link outside those directories.
/// `entry_points` are the grants and the mount points within them.
pub(super) fn find_exposed_files(
    deny_matches: &DenyMatches,
    denies: &DenyView,
    entry_points: &[(&Path, Rights)],
    mounts: &MountTable,
) -> Result<Vec<DenyMatch>> {
    let mut exposed = Vec::new();
    for (writes_only, relevant_rights) in [(false, Rights::all()), (true, Rights::WRITE)] {
        let directories = deny_matches.matches.iter().filter(|deny_match| {
            deny_match.stat.file_type.is_dir()
                && !deny_matches.denies[deny_match.deny_index].is_checkpoint_store
                && deny_matches.denies[deny_match.deny_index].writes_only == writes_only
        });
        let directories: Vec<_> = directories.collect();
        if directories.is_empty() {
            continue;
        }
        let granted = entry_points.iter().filter(|(path, rights)| {
            rights.intersects(relevant_rights)
                && denies.find_covering_tree(path, writes_only).is_none()
        });
        let granted: HashSet<_> = granted.map(|&(path, _)| path).collect();
        let devices = collect_devices(&granted, &directories);

        let (mut scanner, mut counter) = (Scanner::default(), LinkCounter::default());
        let has_exceptions = deny_matches.denies.iter().any(|deny| !deny.exceptions.is_empty());
        let is_exempt =
            |path: &Path| has_exceptions && denies.find_covering(path, writes_only).is_none();
        let mut files = Vec::new();
        for &&DenyMatch { deny_index, ref real_path, .. } in &directories {
            for root in list_scan_roots(real_path, mounts) {
                let should_enter =
                    |path: &Path, stat: &Stat| devices.contains(&stat.id.dev) && !is_exempt(path);
                files.extend(scanner.scan_tree(root, should_enter, |parent, name, stat| {
                    let real_path = stat.has_hard_links().then(|| parent.join(name))?;
                    (!is_exempt(&real_path)).then_some(DenyMatch {
                        deny_index,
                        real_path,
                        stat: *stat,
                    })
                })?);
            }
        }
        files.iter().for_each(|file| counter.count_link(&file.stat));
        exposed.extend(files.into_iter().filter(|file| counter.has_unseen_links(&file.stat)));
    }
    Ok(exposed)
}

/// The filesystems on which the jail can reach a hard link. A hard link cannot cross filesystems.
fn collect_devices(granted: &HashSet<&Path>, denied_directories: &[&DenyMatch]) -> HashSet<u64> {
    // A btrfs subvolume within a grant has its own `st_dev`, and no mount point.
    let parents = denied_directories.iter().filter_map(|directory| directory.real_path.parent());
    let parents = parents.filter(|parent| parent.ancestors().any(|path| granted.contains(path)));
    let get_device = |path: &Path| match Stat::at(CWD, path).ok()? {
        stat if stat.file_type.is_dir() => Some(stat.id.dev),
        // On overlayfs a file's `st_dev` can differ from that of every directory.
        stat if stat.has_hard_links() => Some(Stat::at(CWD, path.parent()?).ok()?.id.dev),
        _ => None,
    };
    granted.iter().copied().chain(parents).filter_map(get_device).collect()
}
