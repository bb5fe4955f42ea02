//! The denies that a jail must enforce: those that overlap its grants.

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::denied_links::find_exposed_files;
use super::directory_denies::{find_absent_directory_denies, has_unmaskable_directory};
use super::executables::{HardLinkSearch, contains_executable};
use super::git_index::find_tracked_paths;
use super::partial_denies::{find_maskable_descendants, is_partially_denied};
use super::redactions::reject_tracked_redactions;
use super::split::GrantSplit;
use crate::access::Rights;
use crate::checker::{DenyMatch, DenyMatches, DenySet, InodeKey, MountTableSource};
use crate::error::Result;
use crate::path::{Identity, MountTable, Stat, normalize_lexically, read_fd_path};
use crate::policy::Deny;
use crate::regate::{Admitted, EffectiveGrants, Notice};

#[derive(Debug, Default)]
pub(crate) struct DenyPlan {
    /// A `deny` overlaps a grant, not counting those of `has_mask_only_deny`.
    pub has_deny: bool,
    /// A grant covers the journal or a checkpoint store, whose deny `masks` alone can enforce.
    pub has_mask_only_deny: bool,
    /// An existing or future denied directory may be at a path that is not in `masks`.
    pub has_unmaskable_directory: bool,
    /// A `deny` or a `deny-write` overlaps a write grant.
    pub has_deny_write: bool,
    /// A deny overlaps `/proc`, where only the broker could write.
    pub has_proc_deny: bool,
    /// An absent checkpoint store that the command could read if another run created it.
    pub exposed_store: Option<PathBuf>,
    /// Set if Landlock rules can enforce every `deny`, except perhaps the journal's.
    pub split: Option<GrantSplit>,
    pub masks: Vec<Mask>,
    pub snapshot: DenySnapshot,
}

/// An existing denied file or directory, at a path that is visible in the jail.
#[derive(Debug)]
pub(crate) struct Mask {
    pub real_path: PathBuf,
    pub stat: Stat,
    pub writes_only: bool,
    pub by_pattern: bool,
    /// It is, or contains, an ELF executable.
    pub contains_executable: bool,
    /// It is a directory that git tracks files in.
    pub is_tracked_directory: bool,
    /// It is a directory with descendants that are exempt or that read as empty, or a file that the
    /// broker may replace.
    pub is_partial: bool,
    /// [`DenyPlan::split`] gives it no rule.
    pub is_split_off: bool,
}

impl DenyPlan {
    /// Makes the broker enforce the denies that the command's descriptors `fds` would bypass.
    pub(crate) fn add_inherited_fds(&mut self, fds: &[BorrowedFd]) {
        for (fd, stat) in fds.iter().filter_map(|fd| Some((fd, Stat::of(fd).ok()?))) {
            if stat.file_type.is_dir() {
                return self.require_broker_for_masks();
            }
            // The file gets a Landlock rule, so that it can be reopened.
            self.split
                .take_if(|split| read_fd_path(fd).is_ok_and(|path| split.excludes(&path, &stat)));
        }
    }

    /// A directory descriptor refers to the host's mount, which has no masks.
    fn require_broker_for_masks(&mut self) {
        self.split = None;
        self.has_deny |= self.has_mask_only_deny;
        self.has_unmaskable_directory |=
            self.masks.iter().any(|mask| !mask.writes_only && mask.stat.file_type.is_dir());
    }

    /// Warns of each denied path whose contents the command can read from a git repository.
    pub(crate) fn find_tracked_denies(&self, effective_grants: &EffectiveGrants) -> Vec<Notice> {
        let denied =
            self.masks.iter().filter(|mask| !mask.writes_only).map(|mask| &*mask.real_path);
        let is_readable = |git_directory: &Path| {
            let objects = git_directory.join("objects");
            effective_grants.region.rights(&objects).contains(Rights::READ)
                && !denied.clone().any(|path| objects.starts_with(path))
        };
        let tracked = find_tracked_paths(denied.clone()).into_iter();
        tracked
            .filter(|(_, git_directory)| is_readable(git_directory))
            .map(|(path, git_directory)| Notice::TrackedByGit(path, git_directory))
            .collect()
    }

    fn mark_tracked_directories(&mut self) {
        let directories =
            self.masks.iter().filter(|mask| !mask.writes_only && mask.stat.file_type.is_dir());
        let tracked = find_tracked_paths(directories.map(|mask| &*mask.real_path));
        for mask in &mut self.masks {
            mask.is_tracked_directory = tracked.contains_key(&mask.real_path);
        }
    }
}

/// The denies for the broker, with the host state that it cannot read from inside the jail.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct DenySnapshot {
    denies: Vec<Deny>,
    files: Vec<(InodeKey, usize)>,
    mounts: Vec<u8>,
}

impl DenySnapshot {
    pub(crate) fn into_deny_set(self) -> Option<DenySet> {
        let mounts = MountTableSource::Fixed(Arc::new(MountTable::parse(self.mounts)));
        (!self.denies.is_empty()).then(|| DenySet::new(self.denies, mounts, Some(self.files)))
    }
}

/// Resolves the policy's denies and `internal_denies`, and computes the effective grants and
/// the denies that a jail must enforce. Hard links to the files in `unwritable` are ignored.
pub(crate) fn plan_denies(
    admitted: &Admitted,
    internal_denies: Vec<Deny>,
    unwritable: &[Identity],
    mount_table: impl FnOnce() -> Result<Arc<MountTable>>,
) -> Result<(EffectiveGrants, DenyPlan)> {
    if admitted.grants.denies().is_empty() && internal_denies.is_empty() {
        return Ok((admitted.compute_effective_grants(None)?, DenyPlan::default()));
    }
    let mount_table = mount_table()?;
    let internal_indices =
        admitted.grants.denies().len()..admitted.grants.denies().len() + internal_denies.len();
    let deny_matches = DenyMatches::scan(
        admitted.grants.denies().iter().cloned().chain(internal_denies).collect(),
    )?;
    reject_tracked_redactions(&deny_matches)?;
    let create_deny_set =
        |denies| DenySet::new(denies, MountTableSource::Fixed(mount_table.clone()), None);
    let all_denies = create_deny_set(deny_matches.denies.clone());
    // Among pinfold's own files, only the journal and checkpoint stores are denied for reading.
    let journal_index =
        deny_matches.matches.iter().find_map(|DenyMatch { deny_index: deny, stat, .. }| {
            let is_journal =
                internal_indices.contains(deny) && !deny_matches.denies[*deny].writes_only;
            (is_journal && stat.file_type.is_file() && !stat.has_hard_links()).then_some(*deny)
        });
    let needs_only_mask =
        |deny: usize| Some(deny) == journal_index || deny_matches.denies[deny].is_checkpoint_store;
    let is_read_deny =
        |deny: usize| !deny_matches.denies[deny].writes_only && !needs_only_mask(deny);
    let read_denies = (0..deny_matches.denies.len()).filter(|&deny| is_read_deny(deny));
    let read_denies =
        create_deny_set(read_denies.map(|deny| deny_matches.denies[deny].clone()).collect());
    let (all_denies, read_denies) = (all_denies.view()?, read_denies.view()?);
    let effective_grants = admitted.compute_effective_grants(Some(&all_denies))?;
    let rights = |path: &Path| effective_grants.region.rights(path);

    // A mount within a grant also exposes its source directory.
    let mut entry_points: Vec<_> = effective_grants
        .list
        .iter()
        .map(|allowance| (&*allowance.path, allowance.rights))
        .collect();
    entry_points
        .extend(mount_table.mount_points().map(|mount_point| (mount_point, rights(mount_point))));
    entry_points
        .extend(admitted.grants.may_read_proc().then_some((Path::new("/proc"), Rights::READ)));
    let has_proc_deny = all_denies.has_deny_beneath("/proc".as_ref());
    let mut deny_plan = DenyPlan { has_proc_deny, ..DenyPlan::default() };
    for (path, rights) in entry_points.iter().filter(|(_, rights)| !rights.is_empty()) {
        deny_plan.has_deny = deny_plan.has_deny || read_denies.has_deny_beneath(path);
        deny_plan.has_deny_write = deny_plan.has_deny_write
            || (rights.contains(Rights::WRITE) && all_denies.has_deny_beneath(path));
    }

    // A grant can contain a denied path through a mount other than the one that the deny
    // resolves through.
    for (deny, real_path) in deny_matches.resolved_prefixes.iter().enumerate() {
        let rights: Rights =
            mount_table.aliases(real_path).iter().map(|alias| rights(alias)).collect();
        deny_plan.has_deny |= is_read_deny(deny) && !rights.is_empty();
        deny_plan.has_deny_write |= rights.contains(Rights::WRITE);
    }
    // The broker denies an absent store. A jail that reads `/` can read whatever a new store saves.
    if !deny_plan.has_deny && !rights("/".as_ref()).contains(Rights::READ) {
        deny_plan.exposed_store = find_exposed_store(&deny_matches, &mount_table, rights);
    }

    let has_write_grant = entry_points.iter().any(|(_, rights)| rights.contains(Rights::WRITE));
    // The git profile checks the repositories in every write grant.
    deny_plan.has_deny_write |=
        has_write_grant && admitted.grants.profile_findings().git_layout.is_some();
    let mut links = HardLinkSearch::default();
    let exposed = find_exposed_files(&deny_matches, &all_denies, &entry_points, &mount_table)?;
    let mut has_denied_hard_link = false;
    for deny_match in deny_matches.matches.iter().chain(&exposed) {
        let writes_only = deny_matches.denies[deny_match.deny_index].writes_only;
        // A hard link could be in any grant, and only the broker can detect it.
        if deny_match.stat.has_hard_links() && !unwritable.contains(&deny_match.stat.id) {
            has_denied_hard_link |= !writes_only;
            deny_plan.has_deny_write |= has_write_grant;
            if !writes_only && contains_executable(&deny_match.real_path, &deny_match.stat) {
                links.add_target(&deny_match.real_path, &deny_match.stat);
            }
        }
    }
    deny_plan.has_deny |= has_denied_hard_link;
    let descendants = find_maskable_descendants(&deny_matches, &entry_points, &mount_table)?;
    let matches = (deny_matches.matches.iter())
        .map(|deny_match| (deny_match, is_partially_denied(&deny_matches, deny_match)))
        .chain(descendants.iter().map(|descendant| (descendant, false)));
    for (deny_match, is_partial) in matches {
        let Deny { writes_only, pattern, allows_checked_config, .. } =
            &deny_matches.denies[deny_match.deny_index];
        let relevant_rights = if *writes_only { Rights::WRITE } else { Rights::all() };
        let paths = mount_table
            .aliases(&deny_match.real_path)
            .into_iter()
            .chain([deny_match.real_path.clone()]);
        let paths: Vec<_> = paths.filter(|path| rights(path).intersects(relevant_rights)).collect();
        deny_plan.has_mask_only_deny |= needs_only_mask(deny_match.deny_index) && !paths.is_empty();
        deny_plan.masks.extend(paths.into_iter().map(|real_path| Mask {
            contains_executable: !writes_only
                && !is_partial
                && contains_executable(&real_path, &deny_match.stat),
            real_path,
            stat: deny_match.stat,
            writes_only: *writes_only,
            by_pattern: pattern.is_some(),
            is_tracked_directory: false,
            is_partial: is_partial || *allows_checked_config,
            is_split_off: false,
        }));
    }
    // Reversed, so that the baseline is searched last.
    let visible = entry_points.iter().rev().filter(|(_, rights)| !rights.is_empty());
    for (link_path, stat) in links.find(visible.map(|&(path, _)| path))? {
        let paths = mount_table.aliases(&link_path).into_iter().chain([link_path]);
        deny_plan.masks.extend(paths.filter(|path| !rights(path).is_empty()).map(|real_path| {
            Mask {
                real_path,
                stat,
                writes_only: false,
                by_pattern: false,
                contains_executable: true,
                is_tracked_directory: false,
                is_partial: false,
                is_split_off: false,
            }
        }));
    }
    if deny_plan.has_deny {
        let granted = entry_points.iter().filter(|(_, rights)| !rights.is_empty());
        let granted = granted.map(|&(path, _)| path);
        let absent = find_absent_directory_denies(&deny_matches);
        let mut aliases =
            absent.iter().flat_map(|deny| mount_table.aliases(&normalize_lexically(&deny.prefix)));
        let has_granted_alias = aliases.any(|alias| !rights(&alias).is_empty());
        let absent = create_deny_set(absent.clone());
        let absent = absent.view()?;
        deny_plan.has_unmaskable_directory = has_granted_alias
            || granted.clone().any(|path| absent.has_deny_beneath(path))
            || has_unmaskable_directory(&deny_matches, &read_denies, granted, &deny_plan.masks);
        deny_plan.mark_tracked_directories();
    }
    if (deny_plan.has_deny || deny_plan.has_mask_only_deny) && !has_denied_hard_link {
        let cwd = admitted.grants.anchors().cwd.as_ref().ok().map(|cwd| &*cwd.real_path);
        // A journal is often in the project, where a mask can deny it instead.
        let masked_journal = journal_index.filter(|&index| {
            let path = &deny_matches.resolved_prefixes[index];
            rights(path).contains(Rights::WRITE) || cwd.is_some_and(|cwd| path.starts_with(cwd))
        });
        let indices = (0..deny_matches.denies.len()).filter(|&index| {
            !deny_matches.denies[index].writes_only && Some(index) != masked_journal
        });
        deny_plan.split =
            GrantSplit::plan(&deny_matches, indices, &effective_grants, &mount_table, cwd);
        if let Some(split) = &deny_plan.split {
            for mask in &mut deny_plan.masks {
                mask.is_split_off = split.is_denied(&mask.real_path);
            }
        }
    }
    if deny_plan.has_deny || deny_plan.has_deny_write || deny_plan.has_mask_only_deny {
        deny_plan.snapshot = create_snapshot(deny_matches, &exposed, &mount_table);
    }
    Ok((effective_grants, deny_plan))
}

/// Returns the real path of an absent checkpoint store that a grant covers through any mount.
fn find_exposed_store(
    deny_matches: &DenyMatches,
    mount_table: &MountTable,
    get_rights: impl Fn(&Path) -> Rights,
) -> Option<PathBuf> {
    let is_readable = |path: &Path| get_rights(path).contains(Rights::READ);
    // Absence is taken from the scan: a store that has been created since then has no mask.
    let is_absent = |index| !deny_matches.matches.iter().any(|found| found.deny_index == index);
    let denies = deny_matches.denies.iter().zip(&deny_matches.resolved_prefixes).enumerate();
    denies
        .filter(|&(index, (deny, _))| deny.is_checkpoint_store && is_absent(index))
        .map(|(_, (_, real_path))| real_path)
        .find(|path| {
            is_readable(path) || mount_table.aliases(path).iter().any(|alias| is_readable(alias))
        })
        .cloned()
}

fn create_snapshot(
    deny_matches: DenyMatches,
    exposed: &[DenyMatch],
    mount_table: &MountTable,
) -> DenySnapshot {
    let files = deny_matches
        .matches
        .iter()
        .chain(exposed)
        .filter(|deny_match| !deny_match.stat.file_type.is_dir());
    let files =
        files.map(|deny_match| (InodeKey::of(&deny_match.stat), deny_match.deny_index)).collect();
    // A symlink that a deny traverses may be outside the jail, so the resolved path is denied too.
    let resolved_denies = deny_matches
        .denies
        .iter()
        .zip(deny_matches.resolved_prefixes)
        .filter(|(deny, real_path)| normalize_lexically(&deny.prefix) != *real_path);
    let resolved_denies: Vec<_> = resolved_denies
        .map(|(deny, real_path)| deny.with_path(real_path, deny.pattern.clone()))
        .collect();
    DenySnapshot {
        denies: [deny_matches.denies, resolved_denies].concat(),
        files,
        mounts: mount_table.text.clone(),
    }
}
