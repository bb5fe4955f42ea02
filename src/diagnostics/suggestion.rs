//! Selects the grants that would allow a set of refused accesses.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::breadth::{Breadth, find_ancestor, list_credentials, list_descendants};
use super::outcome::Refusal;
use crate::access::Access;
use crate::error::Rule;
use crate::escape::printable;
use crate::hint::Remedy;
use crate::path::{ResolvedPath, path_bytes, path_from_bytes};
use crate::policy::{Grants, is_literal_path};

/// Each remedy or rule, with the refused paths that it accounts for.
pub(super) type PathsBy<T> = BTreeMap<T, BTreeSet<PathBuf>>;

/// Returns the remedies for `refusals`, and the rules of those that have none.
pub(super) fn suggest_grants(
    grants: &Grants,
    refusals: &[Refusal],
) -> (PathsBy<Remedy>, PathsBy<Rule>) {
    let (mut remedies, mut rules) = (PathsBy::<Remedy>::new(), PathsBy::<Rule>::new());
    let breadth = Breadth::new(grants);
    // A grant also puts its ancestors into the jail, which is all that a lookup of them needs.
    let granted = refusals.iter().flat_map(|refusal| &refusal.grant);
    let granted = BTreeSet::from_iter(granted.map(|(_, path)| path.clone()));
    let mut needs = Vec::new();
    for Refusal { denial, grant, alias, is_lookup } in refusals {
        let mut add_rule = |rule| _ = rules.entry(rule).or_default().insert(denial.path.clone());
        if *is_lookup
            && grant.is_some()
            && list_descendants(&granted, &denial.path).nth(1).is_some()
        {
            continue;
        }
        match grant.as_ref().map(|(access, path)| (*access, find_grantable_path(*access, path))) {
            Some((access, path)) if breadth.is_too_broad(path) => {
                let path = printable(path);
                let reason = format!("only a {access} grant on all of {path} would allow it");
                add_rule(Rule::Builtin { reason });
            }
            None if alias.is_none() => add_rule(denial.rule.clone()),
            grant => {
                needs.extend(grant.map(|(access, path)| (access, path, &denial.path)));
                for (access, path) in alias.iter().filter(|(_, path)| is_grant_text(path)) {
                    let remedy = Remedy::Grant(*access, path.clone());
                    remedies.entry(remedy).or_default().insert(path.clone());
                }
            }
        }
    }
    // Write and exec grants also allow reading, so they are chosen first.
    let mut chosen: Vec<(Access, BTreeSet<PathBuf>)> = Vec::new();
    for access in [Access::Write, Access::Exec, Access::Read, Access::Connect, Access::Device] {
        let is_uncovered = |path: &Path| find_covering(&chosen, access, path).is_none();
        let paths = needs.iter().filter(|need| need.0 == access && is_uncovered(need.1));
        let paths = Vec::from_iter(paths.map(|need| need.1.to_owned()));
        let may_grant = |directory: &Path| list_credentials(directory).is_empty();
        chosen.push((access, breadth.group_paths(access, paths, may_grant)));
    }
    for (access, path, refused_path) in needs {
        if let Some((access, path)) = find_covering(&chosen, access, path) {
            let remedy = Remedy::Grant(access, path.to_owned());
            remedies.entry(remedy).or_default().insert(refused_path.clone());
        }
    }
    (remedies, rules)
}

fn find_covering<'a>(
    chosen: &[(Access, BTreeSet<PathBuf>)],
    access: Access,
    path: &'a Path,
) -> Option<(Access, &'a Path)> {
    let mut sufficient = chosen
        .iter()
        .filter(|(granted, _)| granted.granted_rights(true).contains(access.required_right()));
    sufficient.find_map(|(granted, paths)| Some((*granted, find_ancestor(paths, path)?)))
}

/// Unlike a policy file, a flag can show control characters, because it is quoted.
fn is_grant_text(path: &Path) -> bool {
    let is_visible = |byte: &&u8| !byte.is_ascii_control();
    let visible = Vec::from_iter(path_bytes(path).iter().filter(is_visible).copied());
    is_literal_path(path_from_bytes(&visible))
}

/// Returns `path`, or its nearest ancestor if a grant cannot name it: a pattern would match other
/// files, and the re-gate refuses a symlink.
fn find_grantable_path(access: Access, path: &Path) -> &Path {
    let is_grantable = |path: &&Path| {
        is_grant_text(path)
            && (access == Access::Device
                || ResolvedPath::resolve(path).is_ok_and(|resolved| resolved.real_path == *path))
    };
    path.ancestors().find(is_grantable).unwrap_or(path)
}
