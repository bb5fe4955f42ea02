//! The re-gate: resolves every grant again, and checks it against the current filesystem.

mod deny_lint;
mod effective;
mod exceptions;
#[cfg(feature = "landlock")]
mod lint;
mod shared_files;
mod warnings;

use std::path::PathBuf;
use std::sync::Arc;

pub use effective::Allowance;
pub(crate) use effective::EffectiveGrants;
#[cfg(feature = "landlock")]
pub(crate) use lint::{admit_for_check, lint_grants};
use rustix::io::Errno;
pub(crate) use shared_files::SharedFiles;
pub use warnings::Notice;

use crate::access::{Access, Rights};
use crate::checker::{DenyView, Region};
use crate::error::{Context, Error, Refusal, Result};
use crate::journal::Event;
use crate::path::{ParentDirCache, ResolutionTrace, ResolvedPath, Stat, is_normalized};
use crate::policy::{Grant, Grants, Layer, Source};

/// Grants that have just passed the re-gate. Only [`Grants::admit`] creates this type, and pinning,
/// planning and the guard all require it.
#[derive(Debug)]
pub struct Admitted {
    pub(crate) grants: Grants,
    /// The paths that each layer declares.
    pub(crate) layers: Arc<[Region]>,
    /// What each grant of each layer resolved to.
    pub(crate) resolutions: Vec<Vec<GrantResolution>>,
    /// The symlinks that the admitted grants traverse.
    #[cfg_attr(not(feature = "landlock"), allow(dead_code))]
    pub(crate) traces: Vec<ResolutionTrace>,
}

#[derive(Debug)]
pub(crate) enum GrantResolution {
    Direct(Stat),
    Absent,
    Redirected(PathBuf, Option<Box<(PathBuf, PathBuf)>>),
    /// A profile's optional file that resolves to this path, outside its layer. It grants nothing.
    Skipped(PathBuf),
    /// A dispatch would be refused because of it. Only `check` continues, without the grant.
    Refused,
}

impl Grants {
    /// Runs the re-gate. Every dispatch and every guard runs it too; call it to validate the grants
    /// in advance.
    ///
    /// A path that is replaced after this call is detected when it is pinned.
    ///
    /// # Errors
    ///
    /// Returns [`Refusal::Escapes`] if a grant resolves outside the paths that its layer declares.
    /// Also fails if a grant cannot be resolved, or if a deny evidently misses the file that it was
    /// written for.
    pub fn admit(&self) -> Result<Admitted> {
        let admitted = self.admit_with(&mut Err)?;
        deny_lint::lint_denies_once(&admitted)?;
        Ok(admitted)
    }

    /// Runs the re-gate, and passes each grant's error to `on_refusal`, which returns it to stop.
    pub(crate) fn admit_with(&self, on_refusal: &mut OnRefusal) -> Result<Admitted> {
        let mut traces = Vec::new();
        let judged = self.layers().iter().map(|layer| admit_layer(layer, &mut traces, on_refusal));
        let (layers, resolutions): (Vec<_>, _) = judged.collect::<Result<(_, _)>>()?;
        Ok(Admitted { grants: self.clone(), layers: layers.into(), resolutions, traces })
    }
}

type OnRefusal<'a> = dyn FnMut(Error) -> Result<()> + 'a;

fn admit_layer(
    layer: &Layer,
    traces: &mut Vec<ResolutionTrace>,
    on_refusal: &mut OnRefusal,
) -> Result<(Region, Vec<GrantResolution>)> {
    for exception in layer.exceptions.iter() {
        exceptions::admit_exception(exception, &layer.exceptions).or_else(&mut *on_refusal)?;
    }
    let mut parent_cache = ParentDirCache::default();
    let resolutions = layer.grants.iter().map(|grant| {
        resolve_grant(grant, &mut parent_cache, traces)
            .or_else(|error| on_refusal(error).map(|()| GrantResolution::Refused))
    });
    let mut resolutions = resolutions.collect::<Result<Vec<_>>>()?;

    let mut declared = Region::default();
    if layer.unrestricted {
        declared.add("/".as_ref(), None, Rights::all());
    }
    for (grant, resolution) in layer.grants.iter().zip(&resolutions) {
        if !matches!(resolution, GrantResolution::Redirected(..) | GrantResolution::Refused) {
            let rights = grant.access.granted_rights(layer.has_exec_list);
            declared.add(&grant.prefix, grant.pattern.as_deref(), rights);
        }
    }
    for (grant, resolution) in layer.grants.iter().zip(&mut resolutions) {
        if let GrantResolution::Redirected(resolved, first_symlink) = resolution
            && !declared.rights(resolved).contains(grant.access.required_right())
        {
            let is_optional = matches!(grant.source, Source::Profile(_))
                && grant.access == Access::Read
                && !resolved.is_dir();
            if is_optional {
                *resolution = GrantResolution::Skipped(resolved.clone());
                continue;
            }
            let (access, judged) = (grant.access, grant.prefix.clone());
            let (resolved, first_symlink) = (resolved.clone(), first_symlink.clone());
            on_refusal(Refusal::Escapes { access, judged, resolved, link: first_symlink }.into())?;
            *resolution = GrantResolution::Refused;
        }
    }
    Ok((declared, resolutions))
}

fn resolve_grant(
    grant: &Grant,
    parent_cache: &mut ParentDirCache,
    traces: &mut Vec<ResolutionTrace>,
) -> Result<GrantResolution> {
    let written = grant.written_path();
    let to_error =
        |errno| Err(errno).path_context(&format!("resolve the {} grant", grant.access), written);
    let stat_result = match is_normalized(written).then(|| parent_cache.stat(written)) {
        Some(Ok(stat)) => Ok(stat),
        _ => {
            let resolved = match ResolvedPath::resolve(written) {
                Ok(resolved) => resolved,
                Err(errno) => return to_error(errno),
            };
            let stat_result = resolved.object().map(|(_, stat)| *stat);
            let first_symlink = resolved.trace.symlinks.first().cloned().map(Box::new);
            traces.extend((resolved.trace != ResolutionTrace::default()).then_some(resolved.trace));
            if resolved.real_path != grant.prefix {
                return Ok(GrantResolution::Redirected(resolved.real_path, first_symlink));
            }
            stat_result
        }
    };
    match stat_result {
        Ok(stat) if grant.is_dir && !stat.file_type.is_dir() => to_error(Errno::NOTDIR),
        Ok(stat) => Ok(GrantResolution::Direct(stat)),
        Err(Errno::NOENT) => Ok(GrantResolution::Absent),
        Err(Errno::NOTDIR) if grant.access != Access::Write => Ok(GrantResolution::Absent),
        Err(errno) => to_error(errno),
    }
}

impl Admitted {
    /// The grants that were judged.
    pub fn grants(&self) -> &Grants {
        &self.grants
    }

    /// The files that a command may access, before denies are applied.
    ///
    /// # Errors
    ///
    /// Fails if a jail cannot enforce a grant, such as a write pattern or a read grant on a device,
    /// or a pattern's directory cannot be scanned.
    pub fn allowances(&self) -> Result<Vec<Allowance>> {
        Ok(self.compute_effective_grants(None)?.list)
    }

    #[cfg(feature = "landlock")]
    pub(crate) fn deny_warnings(&self) -> impl Iterator<Item = Notice> {
        let warnings = self.grants.deny_warnings().get().into_iter().flatten();
        warnings.cloned().map(Notice::SuspectDeny)
    }

    pub(crate) fn compute_effective_grants(
        &self,
        denies: Option<&DenyView>,
    ) -> Result<EffectiveGrants> {
        effective::compute_effective_grants(self, denies)
    }

    #[cfg(feature = "landlock")]
    pub(crate) fn check_denies_against_cwd(&self, command_cwd: &std::path::Path) -> Result<()> {
        deny_lint::check_denies_against_cwd(self, command_cwd)
    }

    #[cfg(feature = "landlock")]
    pub(crate) fn has_write_grant(&self) -> bool {
        self.resolved_grants().any(|(_, grant, _)| grant.access == Access::Write)
    }

    /// Each grant with its layer's index and its resolution.
    pub(crate) fn resolved_grants(
        &self,
    ) -> impl Iterator<Item = (usize, &Grant, &GrantResolution)> {
        let layers = self.grants.layers().iter().zip(&self.resolutions).enumerate();
        layers.flat_map(|(layer_index, (layer, resolutions))| {
            layer
                .grants
                .iter()
                .zip(resolutions)
                .map(move |(grant, resolution)| (layer_index, grant, resolution))
        })
    }

    pub(crate) fn alias_events(&self) -> impl Iterator<Item = Event> {
        self.resolved_grants().filter_map(|(_, grant, resolution)| match resolution {
            GrantResolution::Redirected(resolved, _) => Some(Event::Alias {
                access: grant.access,
                judged: grant.prefix.clone(),
                resolved: resolved.clone(),
            }),
            _ => None,
        })
    }
}
