//! Whether a path is granted and not covered by any deny, without filesystem access.

use std::path::Path;

use foldhash::HashMap;

use crate::access::Rights;
use crate::path::{
    ancestors_from_root, collision_key, normalize_lexically, path_bytes, split_components,
};
use crate::policy::{Deny, DenyEntry, Source};
use crate::regate::Admitted;

pub(crate) struct Exposure<'a> {
    pub admitted: &'a Admitted,
    /// Indexed by the collision key of the literal prefix.
    denies: HashMap<Vec<u8>, Vec<&'a Deny>>,
}

impl<'a> Exposure<'a> {
    pub(crate) fn new(admitted: &'a Admitted) -> Exposure<'a> {
        let mut denies = HashMap::<_, Vec<_>>::default();
        for deny in admitted.grants.denies() {
            denies
                .entry(collision_key(path_bytes(&normalize_lexically(&deny.prefix))).into())
                .or_default()
                .push(deny);
        }
        Exposure { admitted, denies }
    }

    /// The directory that relative paths start at.
    pub(crate) fn cwd(&self) -> Option<&'a Path> {
        self.admitted.grants.anchors().cwd.as_ref().ok().map(|cwd| &*cwd.real_path)
    }

    /// Whether every layer grants an access to `path` that `entry` is meant to prevent.
    pub(crate) fn is_granted(&self, entry: &DenyEntry, path: &Path) -> bool {
        let prevented = if entry.deny.writes_only { Rights::WRITE } else { Rights::all() };
        self.admitted.layers.iter().all(|layer| layer.rights(path).intersects(prevented))
    }

    /// Whether `path`, or something beneath it, is granted.
    pub(crate) fn overlaps_grant(&self, entry: &DenyEntry, path: &Path) -> bool {
        self.is_granted(entry, path)
            || self.admitted.resolved_grants().any(|(_, grant, _)| {
                grant.source != Source::Baseline && grant.prefix.starts_with(path)
            })
    }

    /// Whether a command has the access to `path` that `entry` is meant to prevent.
    pub(crate) fn is_exposed(&self, entry: &DenyEntry, path: &Path) -> bool {
        let is_denied = || {
            ancestors_from_root(&collision_key(path_bytes(path))).enumerate().any(
                |(depth, ancestor)| {
                    self.denies.get(ancestor).into_iter().flatten().any(|deny| {
                        let rest = split_components(path_bytes(path)).skip(depth);
                        (entry.deny.writes_only || !deny.writes_only)
                            && deny.pattern.as_ref().is_none_or(|pattern| pattern.covers(rest))
                    })
                },
            )
        };
        self.is_granted(entry, path) && !is_denied()
    }
}
