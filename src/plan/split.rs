//! Split grants. Landlock has no deny rules, so a read grant that contains a denied path gets a rule
//! on each sibling of that path and of its ancestors instead. The broker then checks no open.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use foldhash::HashSet;
use rustix::io::Errno;

use crate::access::Rights;
use crate::checker::{DenyMatches, list_originals};
use crate::path::{
    Identity, MountTable, Stat, TreeWalker, ancestors_from_root, collision_key, has_no_symlinks,
    normalize_lexically, path_bytes,
};
use crate::regate::EffectiveGrants;

/// The maximum number of entries in all split directories together. Each costs a rule at every
/// dispatch.
const MAX_ENTRY_COUNT: usize = 1000;

/// systemd mounts the boot partitions here on demand, readable only by root.
const BOOT_MOUNT_POINTS: [&str; 2] = ["/boot", "/efi"];

#[derive(Clone, Debug, Default)]
pub(crate) struct GrantSplit {
    /// The granted ancestors of the denied paths. Each can be listed, and its entries get rules.
    pub directories: BTreeSet<PathBuf>,
    /// The collision keys of the denied paths.
    denied_keys: HashSet<Box<[u8]>>,
    /// The collision keys of all their ancestors.
    ancestor_keys: HashSet<Box<[u8]>>,
    denied_ids: HashSet<Identity>,
}

fn compute_key(path: &Path) -> Box<[u8]> {
    collision_key(path_bytes(path)).into()
}

impl GrantSplit {
    /// Returns the split that enforces the denies at `deny_indices`, or `None` if one of them needs
    /// the broker. The caller must have ruled out hard links to the denied files.
    pub(super) fn plan(
        deny_matches: &DenyMatches,
        deny_indices: impl Iterator<Item = usize>,
        grants: &EffectiveGrants,
        mounts: &MountTable,
        cwd: Option<&Path>,
    ) -> Option<GrantSplit> {
        let is_granted = |path: &Path| !grants.region.rights(path).is_empty();
        let mut split = GrantSplit::default();
        for index in deny_indices {
            let (deny, path) =
                (&deny_matches.denies[index], &deny_matches.resolved_prefixes[index]);
            // A rule on one of the jail's own directories covers every mount beneath it.
            let is_under_local_rule = path.starts_with("/proc")
                || path.starts_with("/dev")
                || (path.starts_with("/tmp") && !is_granted("/tmp".as_ref()));
            let is_plain = deny.pattern.is_none()
                && !deny.is_partial_at(path)
                && !cwd.is_some_and(|cwd| path.starts_with(cwd))
                && !is_under_local_rule
                && normalize_lexically(&deny.prefix) == *path
                && has_no_symlinks(&deny.prefix);
            if !is_plain && (is_granted(path) || !deny.is_checkpoint_store) {
                return None;
            }
            split.denied_keys.insert(compute_key(path));
            for ancestor in path.ancestors().skip(1) {
                split.ancestor_keys.insert(compute_key(ancestor));
                split.directories.extend(is_granted(ancestor).then(|| ancestor.to_owned()));
            }
            if split.ancestor_keys.len() > MAX_ENTRY_COUNT {
                return None;
            }
        }
        let nested = split.directories.iter().filter(|directory| split.is_denied(directory));
        for directory in Vec::from_iter(nested.cloned()) {
            split.directories.remove(&directory);
        }
        let matches = deny_matches.matches.iter().filter(|found| split.is_denied(&found.real_path));
        split.denied_ids = matches.map(|found| found.stat.id).collect();
        (split.accepts_grants(grants) && split.accepts_mounts(mounts) && split.accepts_entries())
            .then_some(split)
    }

    /// Whether `path` is at or beneath a denied path, in any spelling.
    pub(super) fn is_denied(&self, path: &Path) -> bool {
        ancestors_from_root(&collision_key(path_bytes(path)))
            .any(|ancestor| self.denied_keys.contains(ancestor))
    }

    /// Whether a rule on `path` would apply to a denied path.
    fn overlaps_deny(&self, path: &Path) -> bool {
        self.ancestor_keys.contains(&*collision_key(path_bytes(path))) || self.is_denied(path)
    }

    /// Whether the file at `path` must get no Landlock rule.
    pub(crate) fn excludes(&self, path: &Path, stat: &Stat) -> bool {
        self.denied_ids.contains(&stat.id)
            || self.overlaps_deny(path)
            || (stat.file_type.is_file()
                && list_originals(path).any(|original| self.is_denied(&original)))
    }

    /// Whether each grant either is a read grant of a split directory, or covers nothing denied.
    fn accepts_grants(&self, grants: &EffectiveGrants) -> bool {
        grants.list.iter().all(|grant| match &grant.stat {
            // The parent of a deferred output can get a rule.
            None => !grant.is_deferred() && !self.overlaps_deny(&grant.path),
            Some(_) if self.directories.contains(&grant.path) => {
                grant.is_dir && (Rights::READ | Rights::EXEC).contains(grant.rights)
            }
            Some(stat) => !self.excludes(&grant.path, stat),
        })
    }

    fn accepts_mounts(&self, mounts: &MountTable) -> bool {
        // A rule applies to an inode, through every mount of it.
        let has_alias = mounts.mount_points().any(|mount_point| {
            let aliases = mounts.aliases(mount_point);
            !aliases.is_empty()
                && (self.overlaps_deny(mount_point)
                    || aliases.iter().any(|alias| self.overlaps_deny(alias)))
        });
        // Uncached 9p allocates a new inode at each lookup.
        let has_unstable_inodes = mounts.list_mounts_of_type("9p").any(|(_, mount_point)| {
            self.directories.iter().any(|directory| directory.starts_with(mount_point))
        });
        // Landlock ignores the rule on a mount point once a filesystem is mounted over it.
        let has_automount = mounts.list_mounts_of_type("autofs").any(|(_, mount_point)| {
            let is_boot = BOOT_MOUNT_POINTS.iter().any(|boot| mount_point == Path::new(boot));
            !is_boot && mount_point.parent().is_some_and(|parent| self.directories.contains(parent))
        });
        !(has_alias || has_unstable_inodes || has_automount)
    }

    /// Whether the split directories can be listed, have at most [`MAX_ENTRY_COUNT`] entries, and
    /// contain no other spelling of an ancestor, whose allowed descendants would get no rule.
    fn accepts_entries(&self) -> bool {
        let mut entry_count = 0;
        for directory in &self.directories {
            let mut walker = TreeWalker::new(directory, ());
            while let Some(entry) = walker.next_entry() {
                let path = match entry {
                    Ok(entry) => entry.path(),
                    Err(error) if error.errno == Errno::NOENT => continue,
                    Err(_) => return false,
                };
                entry_count += 1;
                let is_other_spelling = !self.directories.contains(&path)
                    && self.overlaps_deny(&path)
                    && !self.is_denied(&path);
                if entry_count > MAX_ENTRY_COUNT || is_other_spelling {
                    return false;
                }
            }
        }
        true
    }
}
