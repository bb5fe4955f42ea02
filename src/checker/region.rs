//! The paths that one layer grants.

use std::path::Path;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::access::Rights;
use crate::path::{
    ancestors_from_root, collision_key, is_case_insensitive, open_path_fd, path_bytes,
    path_from_bytes, split_components,
};
use crate::policy::Pattern;

/// Keyed by real path, so a query costs one lookup for each ancestor, regardless of the number of
/// grants.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Region {
    literals: HashMap<Box<[u8]>, Rights>,
    patterns: HashMap<Box<[u8]>, Vec<(Pattern, Rights)>>,
    /// The length of the longest key. Longer ancestors of a deep path are not hashed.
    max_prefix_length: usize,
}

impl Region {
    pub(crate) fn add(&mut self, prefix: &Path, pattern: Option<&Pattern>, rights: Rights) {
        let key = path_bytes(prefix).into();
        self.max_prefix_length = self.max_prefix_length.max(path_bytes(prefix).len());
        match pattern {
            None => *self.literals.entry(key).or_default() |= rights,
            Some(pattern) => self.patterns.entry(key).or_default().push((pattern.clone(), rights)),
        }
    }

    pub(crate) fn rights(&self, real_path: &Path) -> Rights {
        let real_path = path_bytes(real_path);
        let ancestors =
            ancestors_from_root(real_path).take_while(|dir| dir.len() <= self.max_prefix_length);
        ancestors
            .map(|ancestor| self.rights_from_prefix(ancestor, &real_path[ancestor.len()..]))
            .collect()
    }

    /// The rights that the grants at `prefix` give to the relative path `rest`.
    fn rights_from_prefix(&self, prefix: &[u8], rest: &[u8]) -> Rights {
        let patterns = self.patterns.get(prefix).into_iter().flatten();
        let matching = patterns.filter(|(pattern, _)| pattern.covers(split_components(rest)));
        matching.map(|(_, rights)| *rights).chain(self.literals.get(prefix).copied()).collect()
    }

    /// The rights that `real_path` has through grants whose prefix differs from one of its
    /// ancestors only in case, on a case-insensitive filesystem.
    pub(crate) fn case_insensitive_rights(&self, real_path: &Path) -> Rights {
        let ignores_case = |dir| open_path_fd(dir).is_ok_and(|(dir, _)| is_case_insensitive(dir));
        if !real_path.ancestors().skip(1).any(ignores_case) {
            return Rights::empty();
        }
        let get_identity = |path| open_path_fd(path_from_bytes(path)).map(|(_, stat)| stat.id).ok();
        let real_path = path_bytes(real_path);
        let rights = self.literals.keys().chain(self.patterns.keys()).filter_map(|prefix| {
            let ancestor = ancestors_from_root(real_path).nth(split_components(prefix).count())?;
            (collision_key(prefix) == collision_key(ancestor)
                && get_identity(prefix)? == get_identity(ancestor)?)
            .then(|| self.rights_from_prefix(prefix, &real_path[ancestor.len()..]))
        });
        rights.collect()
    }
}
