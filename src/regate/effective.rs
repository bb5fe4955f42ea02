//! The effective grants: admitted grants with patterns expanded and layers intersected.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use foldhash::HashSet;

use super::warnings::Notice;
use super::{Admitted, GrantResolution};
use crate::access::{Access, Rights};
use crate::checker::{DenyView, Region};
use crate::error::{Context, Refusal, Result};
use crate::hint::{Hint, Remedy};
use crate::journal::Event;
use crate::path::{DEV_NULL, Identity, Stat, open_path_fd, path_bytes, suggest_similar_path};
use crate::policy::{Grant, ScanResult, Source, scan_pattern};

/// Each suggestion lists a directory, so their number is bounded.
const MAX_SUGGESTIONS: usize = 4;

/// A file or directory tree that a command may access: a grant or a pattern's match, restricted by
/// the other layers.
#[derive(Clone, Debug)]
pub struct Allowance {
    pub(crate) access: Access,
    pub(crate) path: PathBuf,
    pub(crate) rights: Rights,
    /// The metadata at the re-gate, or `None` for an absent write grant.
    pub(crate) stat: Option<Stat>,
    pub(crate) is_dir: bool,
    /// For a deferred output, its nearest existing ancestor.
    deferred_parent: Option<(PathBuf, Stat)>,
    pub(crate) source: Source,
}

impl Allowance {
    #[cfg(feature = "landlock")]
    pub(crate) fn is_deferred(&self) -> bool {
        self.deferred_parent.is_some()
    }

    /// The granted access.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The real path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The identity of the judged file, or `None` for a write grant that does not exist yet.
    pub fn identity(&self) -> Option<Identity> {
        self.stat.map(|stat| stat.id)
    }

    /// Whether programs in it may be executed.
    pub fn is_executable(&self) -> bool {
        self.rights.contains(Rights::EXEC)
    }
}

#[derive(Debug, Default)]
pub(crate) struct EffectiveGrants {
    pub list: Vec<Allowance>,
    /// `list`, indexed by path.
    pub region: Region,
    /// The `fs.alias` and `fs.absent` events.
    pub events: Vec<Event>,
    pub notices: Vec<Notice>,
}

impl EffectiveGrants {
    /// The absent write grants that the command is to create, each with its nearest existing
    /// ancestor.
    #[cfg(feature = "landlock")]
    pub(crate) fn deferred(&self) -> impl Iterator<Item = (&Allowance, &(PathBuf, Stat))> {
        self.list.iter().filter_map(|grant| Some((grant, grant.deferred_parent.as_ref()?)))
    }

    /// Leaves each absent grant to be created at dispatch, defers it, or drops it. `directories`
    /// contains the absent write grants that end in a slash, and their ancestors.
    fn classify_absent_grants(&mut self, directories: &HashSet<PathBuf>) {
        self.list.retain_mut(|grant| {
            if grant.stat.is_some() {
                return true;
            }
            let is_writable = |parent| self.region.rights(parent).contains(Rights::WRITE);
            let is_covered = grant.path.parent().is_some_and(is_writable);
            let is_write = grant.access == Access::Write;
            grant.is_dir = directories.contains(&grant.path);
            if is_write && grant.is_dir && (!is_covered || grant.source == Source::User) {
                return true;
            }
            self.events.push(Event::Absent { access: grant.access, judged: grant.path.clone() });
            if is_write && !is_covered {
                let mut ancestors = grant.path.ancestors().skip(1);
                grant.deferred_parent =
                    ancestors.find_map(|path| Some((path.to_owned(), open_path_fd(path).ok()?.1)));
            }
            grant.deferred_parent.is_some()
        });
    }
}

pub(crate) fn compute_effective_grants(
    admitted: &Admitted,
    denies: Option<&DenyView>,
) -> Result<EffectiveGrants> {
    let mut effective_grants =
        EffectiveGrants { events: admitted.alias_events().collect(), ..EffectiveGrants::default() };
    effective_grants.notices.extend(list_profile_notices(admitted));
    let mut absent_directories = HashSet::default();
    for (layer, grant, resolution) in admitted.resolved_grants() {
        let is_user_grant = layer == 0 && grant.source == Source::User;
        let mut notices = Vec::new();
        let objects = expand_grant(grant, resolution)?;
        if objects.is_empty()
            && !matches!(resolution, GrantResolution::Redirected(..) | GrantResolution::Refused)
        {
            effective_grants
                .events
                .push(Event::Absent { access: grant.access, judged: grant.text() });
            let should_suggest = is_user_grant && effective_grants.notices.len() < MAX_SUGGESTIONS;
            let suggestion = should_suggest.then(|| suggest_similar_path(&grant.text())).flatten();
            notices.push(Notice::Absent(grant.access, grant.text(), suggestion));
        }
        for (path, stat) in objects {
            let (rights, notice) = intersect_rights(admitted, layer, grant, &path, denies);
            notices.extend(notice.filter(|_| grant.pattern.is_none()));
            let Some(access) = select_access(grant.access, rights) else { continue };
            if stat.is_none() && grant.is_dir && access == Access::Write {
                absent_directories.extend(path.ancestors().map(Path::to_owned));
            }
            if check_file_type(grant, &path, stat.as_ref())? {
                let is_dir = stat.map_or(grant.is_dir, |stat| stat.file_type.is_dir());
                let source = grant.source;
                effective_grants.list.push(Allowance {
                    access,
                    path,
                    rights,
                    stat,
                    is_dir,
                    deferred_parent: None,
                    source,
                });
            }
        }
        if is_user_grant {
            effective_grants.notices.extend(notices);
        }
    }

    remove_duplicates(&mut effective_grants.list);
    effective_grants
        .list
        .iter()
        .for_each(|allowance| effective_grants.region.add(&allowance.path, None, allowance.rights));
    effective_grants.classify_absent_grants(&absent_directories);
    Ok(effective_grants)
}

/// Keeps the first allowance with each access and path.
fn remove_duplicates(list: &mut Vec<Allowance>) {
    let mut seen = HashSet::with_capacity_and_hasher(list.len(), Default::default());
    let flags = list.iter().map(|grant| seen.insert((grant.access, path_bytes(&grant.path))));
    let mut first_occurrence_flags = Vec::from_iter(flags).into_iter();
    list.retain(|_| first_occurrence_flags.next() == Some(true));
}

/// The rights of `grant` at `path` that remain after the other layers and `denies`, with a
/// notice if its own access is removed.
fn intersect_rights(
    admitted: &Admitted,
    layer: usize,
    grant: &Grant,
    path: &Path,
    denies: Option<&DenyView>,
) -> (Rights, Option<Notice>) {
    let granted = grant.access.granted_rights(admitted.grants.layers()[layer].has_exec_list);
    let other_layers = admitted.layers.iter().enumerate().filter(|(index, _)| *index != layer);
    let rights =
        other_layers.fold(granted, |remaining, (_, region)| remaining & region.rights(path));
    let find_overriding_deny = |is_mutation| {
        let rule = denies?.find_covering_tree(path, is_mutation)?;
        Some(Notice::Voided(grant.access, path.to_owned(), rule.to_string()))
    };
    if let Some(notice) = find_overriding_deny(false) {
        (Rights::empty(), Some(notice))
    } else if let Some(notice) =
        rights.contains(Rights::WRITE).then(|| find_overriding_deny(true)).flatten()
    {
        (rights - Rights::WRITE, Some(notice))
    } else {
        let is_narrowed = !rights.contains(grant.access.required_right());
        (rights, is_narrowed.then(|| Notice::Narrowed(grant.access, path.to_owned())))
    }
}

fn list_profile_notices(admitted: &Admitted) -> impl Iterator<Item = Notice> {
    let missing = admitted.grants.profile_findings().missing_grants.iter().cloned();
    let skipped = admitted.resolved_grants().filter_map(|(_, grant, resolution)| {
        match (grant.source, resolution) {
            (Source::Profile(profile), GrantResolution::Skipped(target)) if target.exists() => {
                Some(Notice::SkippedSymlink(profile, grant.prefix.clone(), target.clone()))
            }
            _ => None,
        }
    });
    missing
        .map(|(profile, access, path)| Notice::MissingGrant(profile, access, path))
        .chain(skipped)
}

/// The access that describes the `remaining` rights of a grant.
fn select_access(granted: Access, remaining: Rights) -> Option<Access> {
    [granted, Access::Read].into_iter().find(|access| remaining.contains(access.required_right()))
}

fn unusable_grant_error(
    grant: &Grant,
    judged: PathBuf,
    reason: &str,
    hint: Option<Hint>,
) -> crate::Error {
    let (reason, hints) = (reason.into(), hint.into_iter().collect());
    Refusal::Unusable { access: grant.access, judged, reason, hints }.into()
}

/// Fails if a jail cannot enforce `grant`.
#[cfg(feature = "landlock")]
pub(crate) fn check_enforceable(grant: &Grant, resolution: &GrantResolution) -> Result<()> {
    let objects = expand_grant(grant, resolution)?;
    objects
        .iter()
        .try_for_each(|(path, stat)| check_file_type(grant, path, stat.as_ref()).map(drop))
}

pub(super) fn expand_grant(
    grant: &Grant,
    resolution: &GrantResolution,
) -> Result<Vec<(PathBuf, Option<Stat>)>> {
    let mut objects = Vec::new();
    match (resolution, grant.pattern.as_deref()) {
        (
            GrantResolution::Redirected(..)
            | GrantResolution::Skipped(_)
            | GrantResolution::Refused,
            _,
        ) => {}
        (_, Some(_)) if grant.access == Access::Write => {
            let reason = "is a pattern, which only the guard can enforce";
            let remedy = Remedy::Grant(Access::Write, grant.prefix.clone());
            let hint = Hint::new("for a command, grant its directory", remedy);
            return Err(unusable_grant_error(grant, grant.text(), reason, Some(hint)));
        }
        (GrantResolution::Direct(stat), None) => objects.push((grant.prefix.clone(), Some(*stat))),
        (GrantResolution::Absent, None) if grant.access == Access::Write => {
            objects.push((grant.prefix.clone(), None));
        }
        (GrantResolution::Absent, _) => {}
        (GrantResolution::Direct(_), Some(pattern)) => {
            let visit = |path, scan_result| {
                if let ScanResult::Match(stat) = scan_result
                    && !stat.file_type.is_symlink()
                {
                    objects.push((path, Some(stat)));
                }
                ControlFlow::Continue(())
            };
            let _ = scan_pattern(&grant.prefix, pattern, visit)
                .path_context("search", &grant.prefix)?;
            objects.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        }
    }
    Ok(objects)
}

fn is_device_directory(dir: &Path) -> bool {
    dir.starts_with("/dev") && !dir.starts_with("/dev/shm") && !dir.starts_with("/dev/mqueue")
}

/// Whether `grant` can apply to the file's type. A mismatch is an error, except for a pattern or
/// the baseline.
fn check_file_type(grant: &Grant, path: &Path, stat: Option<&Stat>) -> Result<bool> {
    let Some(stat) = stat else { return Ok(true) };
    let (reason, hint) = match grant.access {
        _ if path == Path::new(DEV_NULL) => return Ok(false),
        Access::Connect if !stat.file_type.is_socket() => ("is not a unix socket", None),
        // Landlock's rule on a directory would also allow opening the regular files in it.
        Access::Device
            if !(stat.is_device() || (stat.file_type.is_dir() && is_device_directory(path))) =>
        {
            ("is not a device, or a directory of them under /dev", None)
        }
        Access::Read | Access::Write | Access::Exec if stat.is_device() => {
            let remedy = Remedy::Grant(Access::Device, path.to_owned());
            ("is a device", Some(Hint::new("grant it as a device", remedy)))
        }
        _ => return Ok(true),
    };
    if grant.pattern.is_some() || grant.source == Source::Baseline {
        return Ok(false);
    }
    Err(unusable_grant_error(grant, path.to_owned(), reason, hint))
}
