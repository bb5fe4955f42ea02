//! A snapshot of the existing files that the denies match.

use std::path::PathBuf;
use std::sync::Arc;

use foldhash::HashSet;
use rustix::io::Errno;
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::path::{
    FinalComponent, Identity, Lookup, ResolvedPath, Stat, normalize_lexically, resolve_path,
};
use crate::policy::{Deny, ScanResult, States, scan_patterns};

#[derive(Debug, Default)]
pub(crate) struct DenyMatches {
    /// The denies, followed by one for each symlink that a pattern matched or traversed.
    pub denies: Vec<Deny>,
    /// The real path of each deny's literal prefix.
    pub resolved_prefixes: Vec<PathBuf>,
    pub matches: Vec<DenyMatch>,
    /// The paths that a pattern's scan had no permission to read.
    pub unreadable_paths: Vec<PathBuf>,
}

/// An existing file that a deny covers.
#[derive(Debug)]
pub(crate) struct DenyMatch {
    /// Its index in [`DenyMatches::denies`].
    pub deny_index: usize,
    pub real_path: PathBuf,
    pub stat: Stat,
}

/// A file's identity and birth time, which recognize it through any hard link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct InodeKey(Identity, (i64, u32));

impl InodeKey {
    pub(crate) fn of(stat: &Stat) -> InodeKey {
        InodeKey(stat.id, stat.btime)
    }
}

/// Resolves the prefix of `deny`. For a symlink loop it returns the symlink itself, or `None` if
/// the loop is in a parent directory.
pub(crate) fn resolve_deny(deny: &Deny) -> rustix::io::Result<Option<ResolvedPath>> {
    match ResolvedPath::resolve(&deny.prefix) {
        Err(Errno::LOOP) => match resolve_path(&deny.prefix, FinalComponent::Entry) {
            Err(Errno::LOOP) => Ok(None),
            other => other.map(Some),
        },
        other => other.map(Some),
    }
}

/// Identifies a scan, so that a symlink cycle does not repeat it. Two layers can have the same deny
/// with different exceptions.
type ScanKey = (Arc<str>, Option<usize>, Identity, String, States);

impl DenyMatches {
    pub(crate) fn scan(denies: Vec<Deny>) -> Result<DenyMatches> {
        let mut deny_matches = DenyMatches { denies, ..DenyMatches::default() };
        let mut scanned = HashSet::default();
        // Each round can add denies, for the symlinks that its patterns match.
        while deny_matches.resolved_prefixes.len() < deny_matches.denies.len() {
            let mut pattern_indices = Vec::new();
            for index in deny_matches.resolved_prefixes.len()..deny_matches.denies.len() {
                let key = deny_matches.resolve_prefix(index)?;
                pattern_indices.extend(key.is_some_and(|key| scanned.insert(key)).then_some(index));
            }
            deny_matches.add_pattern_matches(&pattern_indices)?;
        }
        deny_matches.matches.sort_by_key(|deny_match| deny_match.deny_index);
        Ok(deny_matches)
    }

    /// Resolves the deny at `index`, and adds its match if it is literal. Returns a key if it has a
    /// pattern to scan for.
    fn resolve_prefix(&mut self, index: usize) -> Result<Option<ScanKey>> {
        let (deny, action) = (&self.denies[index], "resolve the deny");
        let Some(resolved) = resolve_deny(deny).path_context(action, &deny.prefix)? else {
            self.resolved_prefixes.push(normalize_lexically(&deny.prefix));
            return Ok(None);
        };
        // A command could have removed search permission from one of this user's directories to
        // hide a symlink's target.
        if matches!(resolved.lookup, Lookup::Stopped(Errno::ACCESS))
            && Stat::of(&resolved.dir)
                .is_ok_and(|dir| dir.uid == geteuid().as_raw() && !dir.is_mount_root)
        {
            return Err(Errno::ACCESS).path_context(action, &deny.prefix);
        }
        self.resolved_prefixes.push(resolved.real_path.clone());
        Ok(match (&deny.pattern, resolved.stat().copied()) {
            _ if deny.exceptions.covers(&resolved.real_path) => None,
            (None, Some(stat)) if !stat.file_type.is_symlink() => {
                let real_path = resolved.real_path;
                self.matches.push(DenyMatch { deny_index: index, real_path, stat });
                None
            }
            (Some(pattern), Some(stat)) => {
                let exceptions = deny.exceptions.get_identity();
                Some((deny.label.clone(), exceptions, stat.id, pattern.text(), pattern.start))
            }
            _ => None,
        })
    }

    /// Scans for the patterns of the denies at `indices`, all in one traversal.
    fn add_pattern_matches(&mut self, indices: &[usize]) -> Result<()> {
        let get_scan = |&index: &usize| {
            Some((&*self.resolved_prefixes[index], self.denies[index].pattern.as_ref()?))
        };
        let scans = Vec::from_iter(indices.iter().filter_map(get_scan));
        if scans.is_empty() {
            return Ok(());
        }
        let findings = scan_patterns(&scans)
            .or_else(|(path, errno)| Err(errno).path_context("search", &path))?;
        for (scan_index, real_path, result) in findings {
            let deny_index = indices[scan_index];
            let deny = &self.denies[deny_index];
            match result {
                _ if deny.exceptions.covers(&real_path) => {}
                ScanResult::Match(stat) if stat.file_type.is_symlink() => {
                    self.denies.push(deny.with_path(real_path, None));
                }
                ScanResult::Match(stat) => {
                    self.matches.push(DenyMatch { deny_index, real_path, stat });
                }
                ScanResult::SymlinkComponent(states) => {
                    let pattern = deny.pattern.as_ref().map(|pattern| pattern.with_start(states));
                    self.denies.push(deny.with_path(real_path, pattern));
                }
                ScanResult::Unreadable => self.unreadable_paths.push(real_path),
            }
        }
        Ok(())
    }
}
