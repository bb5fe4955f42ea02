//! Selects the grants of a learned policy.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::needs::{Need, Needs};
use crate::access::{Access, Rights};
use crate::checker::Region;
use crate::diagnostics::breadth::{
    Breadth, find_ancestor, is_credential, list_credentials, list_descendants,
};
use crate::escape::printable;
use crate::guard::Guard;
use crate::hint::Hint;
use crate::path::ResolvedPath;
use crate::policy::{Grant, Grants, Policy, Source};

/// What a learned policy need not grant, and what it must not.
pub(super) struct GrantLimits<'a> {
    grants: &'a Grants,
    breadth: &'a Breadth,
    /// The original policy.
    given: &'a Grants,
    /// Enforces the original policy.
    guard: &'a Guard,
    /// What the baseline, the profiles and the private home grant.
    implicit: Region,
    /// The paths that a jail contains, with their ancestors, if it has no other grant.
    implicit_paths: BTreeSet<PathBuf>,
}

impl<'a> GrantLimits<'a> {
    pub(super) fn new(
        grants: &'a Grants,
        breadth: &'a Breadth,
        given: &'a Grants,
        guard: &'a Guard,
    ) -> GrantLimits<'a> {
        let (layer, mut implicit) = (&grants.layers()[0], Region::default());
        let symlinks = grants.traces().iter().flat_map(|trace| &trace.symlinks);
        let mut implicit_paths = BTreeSet::from_iter(symlinks.map(|(symlink, _)| symlink.clone()));
        implicit_paths.extend(grants.anchors().absolute(".".as_ref()));
        for grant in &layer.grants {
            if grant.source != Source::User || Some(&*grant.prefix) == grants.private_home() {
                let rights = grant.access.granted_rights(layer.has_exec_list);
                implicit.add(&grant.prefix, grant.pattern.as_deref(), rights);
                implicit_paths.extend(grant.prefix.exists().then(|| grant.prefix.clone()));
            }
        }
        if grants.has_baseline() {
            implicit.add("/proc".as_ref(), None, Rights::READ);
        }
        GrantLimits { grants, breadth, given, guard, implicit, implicit_paths }
    }

    fn may_grant(&self, access: Access, path: &Path) -> bool {
        // The observation of `/proc` shows that it was allowed, though no region contains it.
        let is_proc = access == Access::Read && path == Path::new("/proc");
        (is_proc || self.guard.checker().find_ungranted_layer(access, path).is_none())
            && !self.breadth.is_too_broad(path)
            && self.grants.anchors().abbreviate(path).is_some()
    }

    /// Whether the original policy would grant `access` to `alias` if it had no symlink, as it may
    /// not in a later run.
    fn may_grant_alias(&self, access: Access, alias: &Path) -> bool {
        let is_covering = |grant: &Grant| {
            grant.pattern.is_none()
                && alias.starts_with(&grant.prefix)
                && grant.access.granted_rights(true).contains(access.required_right())
        };
        self.given.layers()[0].grants.iter().any(is_covering) || self.may_grant(access, alias)
    }

    /// Returns `path`, or its nearest ancestor if no grant can name `path`, provided that it may be
    /// granted.
    fn find_grantable<'p>(&self, access: Access, path: &'p Path) -> Option<&'p Path> {
        let is_nameable = |path: &&Path| {
            self.grants.anchors().abbreviate(path).is_some()
                && ResolvedPath::resolve(path).is_ok_and(|resolved| resolved.real_path == *path)
        };
        let nameable = path.ancestors().find(is_nameable)?;
        let is_valid = nameable == path || !matches!(access, Access::Connect | Access::Device);
        (is_valid && self.may_grant(access, nameable)).then_some(nameable)
    }
}

/// The grants of a learned policy.
pub(super) struct Selection<'a> {
    limits: &'a GrantLimits<'a>,
    needs: Needs,
    paths: BTreeMap<Access, BTreeSet<PathBuf>>,
    /// The grants that resolve through a symlink to one of `paths`.
    aliases: BTreeMap<PathBuf, Access>,
    omitted: BTreeSet<(Access, PathBuf)>,
}

pub(super) fn select_grants<'a>(limits: &'a GrantLimits, mut needs: Needs) -> Selection<'a> {
    let (grants, aliases) = (std::mem::take(&mut needs.grants), std::mem::take(&mut needs.aliases));
    let directories = std::mem::take(&mut needs.directories);
    let (paths, omitted) = Default::default();
    let mut selection = Selection { limits, needs, paths, aliases: BTreeMap::new(), omitted };
    // Write and exec grants also allow reading, so they are chosen first.
    for access in [Access::Write, Access::Exec, Access::Read, Access::Connect, Access::Device] {
        grants
            .iter()
            .filter(|need| need.access == access)
            .for_each(|need| selection.add_need(need));
        selection.group_paths(access);
    }
    // In reverse order, a grant can make its ancestors exist before they are considered.
    aliases.iter().rev().for_each(|alias| selection.add_alias(alias));
    selection.group_aliases();
    for directory in directories.iter().rev() {
        if !selection.is_visible(directory) && !directory.ancestors().any(is_credential) {
            selection.add_optional_read(directory);
        }
    }
    selection.group_paths(Access::Read);
    selection
}

impl Selection<'_> {
    fn is_covered(&self, access: Access, path: &Path) -> bool {
        let is_sufficient =
            |granted: Access| granted.granted_rights(true).contains(access.required_right());
        self.limits.implicit.rights(path).contains(access.required_right())
            || self.paths.iter().any(|(&granted, paths)| {
                is_sufficient(granted) && find_ancestor(paths, path).is_some()
            })
    }

    /// Whether a jail with mounts has `path`, if only as the ancestor of a mount.
    fn is_visible(&self, path: &Path) -> bool {
        let mut path_sets = self.paths.values().chain([&self.limits.implicit_paths]);
        self.is_covered(Access::Read, path)
            || path_sets.any(|paths| list_descendants(paths, path).next().is_some())
            || self
                .aliases
                .range(path.to_owned()..)
                .next()
                .is_some_and(|(alias, _)| alias.starts_with(path))
    }

    fn add_need(&mut self, Need { access, path, fallback, is_optional }: &Need) {
        let is_unjustified = || {
            self.limits.breadth.is_shared(path) || self.limits.guard.check(*access, path).is_err()
        };
        if self.is_covered(*access, path) || (*is_optional && is_unjustified()) {
            return;
        }
        let mut candidates = std::iter::once(path).chain(fallback);
        match candidates.find_map(|path| self.limits.find_grantable(*access, path)) {
            Some(path) => drop(self.paths.entry(*access).or_default().insert(path.to_owned())),
            None if *is_optional => {}
            None => drop(self.omitted.insert((*access, path.clone()))),
        }
    }

    fn add_optional_read(&mut self, path: &Path) {
        let (access, path) = (Access::Read, path.to_owned());
        self.add_need(&Need { access, path, fallback: None, is_optional: true });
    }

    fn group_paths(&mut self, access: Access) {
        let paths = self.paths.remove(&access).unwrap_or_default();
        let may_grant = |directory: &Path| {
            self.limits.may_grant(access, directory)
                && find_ancestor(&self.needs.outputs, directory).is_none()
        };
        let grouped = self.limits.breadth.group_paths(access, paths, may_grant);
        self.paths.insert(access, grouped);
    }

    /// Makes the symlinks in `alias` exist in the jail. The re-gate admits a grant through a symlink
    /// if another grant covers its target.
    fn add_alias(&mut self, alias: &Path) {
        let Ok(resolved) = ResolvedPath::resolve(alias) else { return };
        let symlinks = resolved.trace.symlinks.iter().map(|(symlink, _)| symlink);
        let missing = Vec::from_iter(symlinks.filter(|symlink| !self.is_visible(symlink)));
        if missing.is_empty() {
            return;
        }
        let mut accesses = [Access::Read, Access::Connect, Access::Device].into_iter();
        match accesses.find(|&access| self.is_covered(access, &resolved.real_path)) {
            Some(access) if !self.limits.may_grant_alias(access, alias) => {
                self.omitted.insert((access, alias.to_owned()));
            }
            Some(access) if self.limits.grants.anchors().abbreviate(alias).is_some() => {
                self.aliases.insert(alias.to_owned(), access);
            }
            _ => missing.iter().flat_map(|symlink| symlink.parent()).for_each(|directory| {
                self.add_optional_read(directory);
            }),
        }
    }

    /// Grants a directory in place of many symlinks in it.
    fn group_aliases(&mut self) {
        let may_grant = |directory: &Path| {
            self.limits.find_grantable(Access::Read, directory) == Some(directory)
        };
        let paths = self.aliases.keys().cloned();
        let mut directories = self.limits.breadth.group_paths(Access::Read, paths, may_grant);
        directories.retain(|path| !self.aliases.contains_key(path));
        self.aliases.retain(|alias, _| find_ancestor(&directories, alias).is_none());
        self.paths.entry(Access::Read).or_default().extend(directories);
    }

    pub(super) fn add_to_policy(self, mut policy: Policy, warnings: &mut Vec<Hint>) -> Policy {
        let anchors = self.limits.grants.anchors();
        let paths = self
            .paths
            .iter()
            .flat_map(|(&access, paths)| paths.iter().map(move |path| (access, path)));
        for (access, path) in
            paths.clone().chain(self.aliases.iter().map(|(path, access)| (*access, path)))
        {
            let Some(text) = anchors.abbreviate(path) else { continue };
            // With a slash, a dispatch creates the directory if it is missing.
            let has_slash = access == Access::Write
                && text != "."
                && path.is_dir()
                && !self.needs.outputs.contains(path);
            policy = policy.grant(access, if has_slash { text + "/" } else { text });
        }
        let credentials = BTreeSet::from_iter(paths.flat_map(|(_, path)| list_credentials(path)));
        for path in credentials.iter().filter(|path| self.should_deny(path)) {
            policy = anchors.abbreviate(path).into_iter().fold(policy, Policy::deny);
        }
        for (access, path) in &self.omitted {
            if !self.is_covered(*access, path) {
                warnings.push(self.describe_omission(*access, path).into());
            }
        }
        policy
    }

    /// Whether the credential at `path` is unused, and is not denied already.
    fn should_deny(&self, path: &Path) -> bool {
        list_descendants(&self.needs.opened, path).next().is_none()
            && !path.is_symlink()
            && self.limits.implicit.rights(path).is_empty()
            && self.limits.guard.check(Access::Read, path).is_ok()
    }

    fn describe_omission(&self, access: Access, path: &Path) -> String {
        let reason = match self.limits.breadth.is_too_broad(path) {
            true => "which would expose credentials",
            false if self.limits.guard.checker().find_ungranted_layer(access, path).is_some() => {
                "which the policy does not grant"
            }
            false => "which no narrower grant can express",
        };
        format!(
            "the command needed {access} access to all of {}, {reason}; it is omitted",
            printable(path)
        )
    }
}
