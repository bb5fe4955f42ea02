//! The index of resolved denies, which matches every alias of a path.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::error::{Context, Result, Rule};
use crate::path::{
    MountTable, ancestors_from_root, collision_key, normalize_lexically, path_bytes,
    path_from_bytes, split_components,
};
use crate::policy::{Deny, Pattern, scan_pattern};

/// The resolution of a deny whose prefix may not be a real path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct ResolvedDeny {
    pub real_path: PathBuf,
    /// The symlinks that it follows, and the directories in which it resolves `..`.
    pub traversed_paths: Vec<PathBuf>,
}

/// The denies by collision key. It is rebuilt whenever the resolution of a deny changes.
#[derive(Debug, Default)]
pub(super) struct DenyIndex {
    pub resolutions: Vec<Option<ResolvedDeny>>,
    by_path: HashMap<Box<[u8]>, Vec<usize>>,
    /// Each path that the resolution of a deny traverses, with the index of one such deny.
    by_ancestor: HashMap<Box<[u8]>, usize>,
    /// The parent directory of each key in `by_ancestor`.
    parent_directories: HashSet<Box<[u8]>>,
}

/// The denies as resolved for one check.
pub(crate) struct DenyView<'a> {
    pub(super) denies: &'a [Deny],
    pub(super) index: Arc<DenyIndex>,
    pub(super) mounts: Arc<MountTable>,
}

impl DenyIndex {
    pub(super) fn new(denies: &[Deny], resolutions: Vec<Option<ResolvedDeny>>) -> DenyIndex {
        let mut index = DenyIndex::default();
        for (deny_index, (deny, resolution)) in denies.iter().zip(&resolutions).enumerate() {
            let lexical_path = normalize_lexically(&deny.prefix);
            let paths = std::iter::once(&lexical_path)
                .chain(resolution.iter().map(|resolution| &resolution.real_path));
            for path in paths.clone() {
                index
                    .by_path
                    .entry(collision_key(path_bytes(path)).into())
                    .or_default()
                    .push(deny_index);
            }
            for traversed in
                paths.chain(resolution.iter().flat_map(|resolution| &resolution.traversed_paths))
            {
                for ancestor in ancestors_from_root(&collision_key(path_bytes(traversed))) {
                    if !index.by_ancestor.contains_key(ancestor) {
                        index.by_ancestor.insert(ancestor.into(), deny_index);
                    }
                }
            }
        }
        let parents = index.by_ancestor.keys().filter_map(|path| path_from_bytes(path).parent());
        index.parent_directories = parents.map(|parent| path_bytes(parent).into()).collect();
        DenyIndex { resolutions, ..index }
    }
}

impl DenyView<'_> {
    /// Calls `predicate` on `real_path` and on each of its mount aliases, until one returns `Some`.
    /// `predicate` must search the denies.
    fn find_in_aliases<T>(
        &self,
        real_path: &Path,
        mut predicate: impl FnMut(&Path) -> Option<T>,
    ) -> Option<T> {
        // A dispatch queries each path of the baseline, and usually has no deny of reads.
        if self.denies.is_empty() {
            return None;
        }
        predicate(real_path)
            .or_else(|| self.mounts.aliases(real_path).iter().find_map(|alias| predicate(alias)))
    }

    /// Calls `predicate` on each deny whose prefix is `path` or an ancestor, with that prefix's
    /// depth.
    fn find_in_ancestors<'a, T>(
        &'a self,
        path: &Path,
        mut predicate: impl FnMut(&'a Deny, usize) -> Option<T>,
    ) -> Option<T> {
        let key = collision_key(path_bytes(path));
        // Hashing every ancestor would take time quadratic in the depth of `path`.
        let ancestors =
            ancestors_from_root(&key).take_while(|&dir| self.index.by_ancestor.contains_key(dir));
        ancestors.enumerate().find_map(|(depth, ancestor)| {
            self.index
                .by_path
                .get(ancestor)?
                .iter()
                .find_map(|&deny_index| predicate(&self.denies[deny_index], depth))
        })
    }

    /// The deny that covers `real_path`.
    pub(crate) fn find_covering(&self, real_path: &Path, is_mutation: bool) -> Option<Rule> {
        self.find_covering_where(real_path, |deny, _| is_mutation || !deny.writes_only)
    }

    /// A deny that covers `real_path` and all its descendants: for writes if `is_mutation`, and
    /// otherwise for reads.
    pub(crate) fn find_covering_tree(&self, real_path: &Path, is_mutation: bool) -> Option<Rule> {
        self.find_covering_where(real_path, |deny, path| match is_mutation {
            true => !deny.exceptions.overlaps(path),
            false => !deny.writes_only && !deny.is_partial_at(path),
        })
    }

    /// The deny that covers `real_path`, among those that satisfy `filter` for the matching alias.
    pub(crate) fn find_covering_where(
        &self,
        real_path: &Path,
        filter: impl Fn(&Deny, &Path) -> bool,
    ) -> Option<Rule> {
        self.find_in_aliases(real_path, |path| {
            self.find_in_ancestors(path, |deny, depth| {
                let rest = || split_components(path_bytes(path)).skip(depth);
                let pattern = deny.pattern.as_ref();
                let applies = filter(deny, path)
                    && pattern.is_none_or(|pattern| pattern.covers(rest()))
                    && !deny.exceptions.covers(path);
                applies.then(|| Rule::Deny {
                    deny: deny.label.to_string(),
                    respelled: !real_path.starts_with(normalize_lexically(&deny.prefix))
                        || pattern.is_some_and(|pattern| !pattern.covers_as_written(rest())),
                })
            })
        })
    }

    /// A deny whose literal prefix traverses `real_path`.
    pub(crate) fn find_traversing(&self, real_path: &Path) -> Option<Rule> {
        let find =
            |path: &Path| self.index.by_ancestor.get(&*collision_key(path_bytes(path))).copied();
        self.find_in_aliases(real_path, find)
            .map(|deny_index| ancestor_rule(&self.denies[deny_index]))
    }

    /// A deny that a mount beneath `real_path` exposes. A rename of `real_path` would move that
    /// mount.
    pub(crate) fn find_mounted_beneath(&self, real_path: &Path) -> Option<Rule> {
        let is_within = |path: &Path| path.starts_with(real_path);
        let mount_points: Vec<_> =
            self.mounts.mount_points().filter(|mount_point| is_within(mount_point)).collect();
        if mount_points.is_empty() {
            return None;
        }
        let partial_mount_rule = mount_points
            .iter()
            .flat_map(|mount_point| self.mounts.aliases(mount_point))
            .find_map(|alias| {
                self.find_covering(&alias, true)
                    .or_else(|| Some(ancestor_rule(self.active_patterns(&alias).first()?.0)))
            });
        let find_whole_mount_rule = || {
            let mut denies = self.denies.iter().zip(&self.index.resolutions);
            denies.find_map(|(deny, resolution)| {
                let deny_path = resolution.as_ref().map_or_else(
                    || normalize_lexically(&deny.prefix),
                    |resolution| resolution.real_path.clone(),
                );
                self.mounts
                    .aliases(&deny_path)
                    .iter()
                    .any(|alias| is_within(alias))
                    .then(|| ancestor_rule(deny))
            })
        };
        partial_mount_rule.or_else(find_whole_mount_rule)
    }

    /// Whether an existing or future file at or beneath `real_path` is denied.
    #[cfg(feature = "landlock")]
    pub(crate) fn has_deny_beneath(&self, real_path: &Path) -> bool {
        let find_parent =
            |path: &Path| self.index.parent_directories.get(&*collision_key(path_bytes(path)));
        self.find_in_aliases(real_path, find_parent).is_some()
            || self.find_covering(real_path, true).is_some()
            || !self.active_patterns(real_path).is_empty()
    }

    /// The pattern denies that could match beneath `real_path`, each with its pattern advanced to
    /// that path, and with the alias of `real_path` through which it applies.
    fn active_patterns(&self, real_path: &Path) -> Vec<(&Deny, Pattern, PathBuf)> {
        let mut active = Vec::new();
        self.find_in_aliases(real_path, |path| {
            self.find_in_ancestors(path, |deny, depth| {
                let pattern = deny.pattern.as_ref()?;
                let states = pattern.advance(split_components(path_bytes(path)).skip(depth));
                let is_active = states != 0 && !deny.exceptions.covers(path);
                active.extend(is_active.then(|| (deny, pattern.with_start(states), path.into())));
                None::<()>
            })
        });
        active
    }

    /// A pattern deny with a literal directory component at `real_path`, which a symlink there
    /// would redirect.
    pub(crate) fn find_pattern_component(&self, real_path: &Path) -> Option<Rule> {
        let name = path_bytes(real_path.file_name()?.as_ref());
        let mut patterns = self.active_patterns(real_path.parent()?).into_iter();
        patterns
            .find(|(deny, pattern, parent)| {
                pattern.step_literal(pattern.start, name) != 0
                    && !deny.exceptions.covers(&parent.join(path_from_bytes(name)))
            })
            .map(|(deny, ..)| ancestor_rule(deny))
    }

    /// A pattern deny that would match a descendant of `tree` if it were renamed to `real_path`.
    pub(crate) fn find_match_in_tree(&self, tree: &Path, real_path: &Path) -> Result<Option<Rule>> {
        for (deny, pattern, destination) in self.active_patterns(real_path) {
            let visit = |path: PathBuf, _| match path.strip_prefix(tree) {
                Ok(rest) if deny.exceptions.covers(&destination.join(rest)) => {
                    ControlFlow::Continue(())
                }
                _ => ControlFlow::Break(()),
            };
            if scan_pattern(tree, &pattern, visit).path_context("search", tree)?.is_break() {
                return Ok(Some(ancestor_rule(deny)));
            }
        }
        Ok(None)
    }
}

fn ancestor_rule(deny: &Deny) -> Rule {
    Rule::AboveDeny { deny: deny.label.to_string() }
}
