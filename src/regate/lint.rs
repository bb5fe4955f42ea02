//! The re-gate as a lint: it reports every grant that a dispatch would be refused for.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::deny_lint::lint_denies_thoroughly;
use super::effective::{check_enforceable, expand_grant};
use super::warnings::Notice;
use super::{Admitted, GrantResolution};
use crate::access::{Access, Rights};
use crate::checker::{DenySet, DenyView, MountTableSource};
use crate::error::{Error, Result};
use crate::path::{MountTable, ResolvedPath, Stat};
use crate::policy::{Deny, Exception, Grants, Source};

/// Admits the grants that pass the re-gate, and returns a finding for each of the others.
/// The result is only for reporting: no command may be dispatched with it.
pub(crate) fn admit_for_check(grants: &Grants) -> Result<(Admitted, Vec<Notice>)> {
    let mut findings = Vec::new();
    let mut report = |error: Error| findings.push(Notice::from_refusal(&error));
    let mut admitted = grants.admit_with(&mut |error| {
        report(error);
        Ok(())
    })?;
    for (layer, resolutions) in grants.layers().iter().zip(&mut admitted.resolutions) {
        for (grant, resolution) in layer.grants.iter().zip(resolutions) {
            if let Err(error) = check_enforceable(grant, resolution) {
                report(error);
                *resolution = GrantResolution::Refused;
            }
        }
    }
    findings.extend(lint_denies_thoroughly(&admitted)?);
    Ok((admitted, findings))
}

/// The warnings about grants and exceptions that only `check` reports.
pub(crate) fn lint_grants(admitted: &Admitted) -> Result<Vec<Notice>> {
    let denies = create_deny_set(admitted.grants.denies());
    let denies = denies.view()?;
    let is_writable = |path: &Path| {
        admitted.layers.iter().all(|region| region.rights(path).contains(Rights::WRITE))
            && denies.find_covering_tree(path, true).is_none()
    };
    let mut notices = Vec::new();
    let written = admitted.resolved_grants().filter(|(_, grant, _)| grant.source == Source::User);
    for (_, grant, resolution) in written {
        match resolution {
            GrantResolution::Redirected(resolved, _) => {
                notices.push(Notice::ThroughLink(
                    grant.access,
                    grant.prefix.clone(),
                    resolved.clone(),
                ));
            }
            GrantResolution::Refused => {}
            _ if grant.access == Access::Read && is_writable(&grant.prefix) => {
                let is_file_writable = |(path, stat): &(PathBuf, Option<Stat>)| {
                    let is_directory = stat.is_some_and(|stat| stat.file_type.is_dir());
                    is_writable(path)
                        && (is_directory || denies.find_covering(path, true).is_none())
                };
                let objects = expand_grant(grant, resolution)?;
                if objects.is_empty() || objects.iter().any(is_file_writable) {
                    notices.push(Notice::ReadBeneathWrite(grant.text()));
                }
            }
            _ => {}
        }
    }
    for layer in admitted.grants.layers() {
        let denies = create_deny_set(&layer.exempted_denies);
        let view = denies.view()?;
        let unused = (layer.exceptions.iter())
            .filter(|exception| !may_lift_deny(exception, &layer.exempted_denies, &view));
        notices.extend(unused.map(|exception| Notice::UnusedException(exception.text())));
    }
    Ok(notices)
}

fn create_deny_set(denies: &[Deny]) -> DenySet {
    let mounts = MountTableSource::Fixed(Arc::new(MountTable::parse(Vec::new())));
    DenySet::new(denies.to_vec(), mounts, None)
}

/// Whether an existing or future path can match both `exception` and one of `denies`, whose index
/// is `view`. Two patterns in the same tree are assumed to have such a path.
fn may_lift_deny(exception: &Exception, denies: &[Deny], view: &DenyView) -> bool {
    let is_file = |path: &Path| path.metadata().is_ok_and(|metadata| !metadata.is_dir());
    if view.find_covering(&exception.prefix, true).is_some() {
        return true;
    } else if exception.pattern.is_none() {
        return !is_file(&exception.prefix) && view.has_deny_beneath(&exception.prefix);
    }
    denies.iter().any(|deny| {
        let Ok(ResolvedPath { real_path, .. }) = ResolvedPath::resolve(&deny.prefix) else {
            return true;
        };
        match is_file(&real_path) {
            true => exception.covers(&real_path),
            false => exception.overlaps(&real_path),
        }
    })
}
