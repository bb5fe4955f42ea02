//! A policy's denies, as the access check queries them: by path, and by inode.

use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;

use super::deny_cache::DenyCache;
use super::deny_index::DenyView;
use super::deny_matches::{DenyMatches, InodeKey};
use super::hard_links::DeniedFileIndex;
use crate::error::{Context, Result, Rule};
use crate::path::{MountTable, MountWatch, Stat, resolve_directory};
use crate::policy::Deny;

#[derive(Debug)]
pub(crate) struct DenySet {
    denies: Vec<Deny>,
    mounts: MountTableSource,
    /// The denied inodes found at dispatch, with indices into `denies`. If `None`, they are scanned
    /// for on demand.
    denied_inodes: Option<HashMap<InodeKey, Vec<usize>>>,
    /// The indices of the denies that have a pattern.
    pattern_indices: Vec<usize>,
    cache: DenyCache,
    /// Used if `denied_inodes` is `None`: one for reads, and one for mutations.
    file_indexes: [DeniedFileIndex; 2],
}

/// The mount table from which a path's aliases are computed.
#[derive(Debug)]
pub(crate) enum MountTableSource {
    Live(MountWatch),
    /// The host's table at dispatch. A jail's mounts are copies of those.
    #[cfg_attr(not(feature = "landlock"), allow(dead_code))]
    Fixed(Arc<MountTable>),
}

impl DenySet {
    pub(crate) fn new(
        denies: Vec<Deny>,
        mounts: MountTableSource,
        denied_inodes: Option<Vec<(InodeKey, usize)>>,
    ) -> DenySet {
        let denied_inodes = denied_inodes.map(|files| {
            let mut denied_inodes = HashMap::<_, Vec<_>>::default();
            files
                .into_iter()
                .for_each(|(file, deny)| denied_inodes.entry(file).or_default().push(deny));
            denied_inodes
        });
        DenySet {
            pattern_indices: (0..denies.len())
                .filter(|&index| denies[index].pattern.is_some())
                .collect(),
            cache: DenyCache::new(&denies),
            denies,
            mounts,
            denied_inodes,
            file_indexes: Default::default(),
        }
    }

    pub(crate) fn view(&self) -> Result<DenyView<'_>> {
        self.view_for(true)
    }

    /// Unless `is_mutation`, each `deny-write` keeps its previous resolution.
    pub(crate) fn view_for(&self, is_mutation: bool) -> Result<DenyView<'_>> {
        let (index, mounts) =
            self.cache.refresh(&self.denies, is_mutation, || self.get_mount_table())?;
        Ok(DenyView { denies: &self.denies, index, mounts })
    }

    fn get_mount_table(&self) -> Result<Arc<MountTable>> {
        match &self.mounts {
            MountTableSource::Live(watch) => watch.current().context("read the mount table"),
            MountTableSource::Fixed(table) => Ok(table.clone()),
        }
    }

    /// The deny that covers another hard link to the file `stat` at `real_path`.
    pub(crate) fn find_hard_link_deny(
        &self,
        real_path: &Path,
        stat: &Stat,
        is_mutation: bool,
    ) -> Result<Option<Rule>> {
        let applies =
            |deny: &&Deny| (is_mutation || !deny.writes_only) && !deny.is_checkpoint_store;
        let to_rule = |deny: &Deny| Rule::Deny { deny: deny.label.to_string(), respelled: true };
        let is_same_inode = |deny: &&Deny| {
            deny.pattern.is_none()
                && rustix::fs::stat(&deny.prefix).is_ok_and(|denied| {
                    (denied.st_dev, denied.st_ino) == (stat.id.dev, stat.id.ino)
                })
        };
        let get_deny = |index: usize| &self.denies[index];
        let candidates = self.cache.list_inode_candidates(&self.denies, stat.id);
        if let Some(deny) = candidates.into_iter().map(get_deny).filter(applies).find(is_same_inode)
        {
            return Ok(Some(to_rule(deny)));
        }
        if let Some(denied_inodes) = &self.denied_inodes {
            let denies = denied_inodes.get(&InodeKey::of(stat)).into_iter().flatten();
            return Ok(denies.copied().map(get_deny).find(applies).map(to_rule));
        }
        let patterns = self.pattern_indices.iter().copied().map(get_deny).filter(applies);
        let deny_matches = DenyMatches::scan(patterns.cloned().collect())?;
        if let Some(deny_match) =
            deny_matches.matches.iter().find(|deny_match| deny_match.stat.id == stat.id)
        {
            return Ok(Some(to_rule(&deny_matches.denies[deny_match.deny_index])));
        }

        let candidates = self.cache.list_directory_candidates(&self.denies).into_iter();
        let literals =
            candidates.map(get_deny).filter(applies).filter(|deny| deny.pattern.is_none());
        let literals = literals
            .filter_map(|deny| Some((deny, resolve_directory(&deny.prefix).ok()?.real_path)));
        let matches =
            deny_matches.matches.iter().filter(|deny_match| deny_match.stat.file_type.is_dir());
        let matches = matches.map(|deny_match| {
            (&deny_matches.denies[deny_match.deny_index], deny_match.real_path.clone())
        });
        let (denies, roots): (Vec<_>, Vec<_>) = literals.chain(matches).unzip();
        let (index, mounts) =
            (&self.file_indexes[usize::from(is_mutation)], self.get_mount_table()?);
        let has_exceptions = denies.iter().any(|deny| !deny.exceptions.is_empty());
        let view = has_exceptions.then(|| self.view_for(is_mutation)).transpose()?;
        let is_exempt = |parent: &Path, name: &Path| {
            view.as_ref()
                .is_some_and(|view| view.find_covering(&parent.join(name), is_mutation).is_none())
        };
        Ok(index
            .find_root(roots, real_path, stat, &mounts, &is_exempt)?
            .map(|root_index| to_rule(denies[root_index])))
    }
}
