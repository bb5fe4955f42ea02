//! Refuses to redact a tracked file, whose empty contents git could commit.

use std::path::{Path, PathBuf};

use super::git_index::find_tracked_paths;
use crate::checker::{DenyMatch, DenyMatches, Scanner};
use crate::error::{PolicyError, Result};
use crate::escape::printable;
use crate::hint::{Hint, Remedy};
use crate::path::Stat;
use crate::policy::Deny;

/// Fails if git tracks a file that a `redact` covers.
pub(super) fn reject_tracked_redactions(deny_matches: &DenyMatches) -> Result<()> {
    let mut paths = Vec::new();
    for DenyMatch { deny_index, real_path, stat } in &deny_matches.matches {
        let Deny { is_redaction: true, exceptions, .. } = &deny_matches.denies[*deny_index] else {
            continue;
        };
        if !(stat.file_type.is_dir() && exceptions.overlaps(real_path)) {
            paths.push(real_path.clone());
            continue;
        }
        let should_enter = |path: &Path, _: &Stat| !exceptions.covers(path);
        paths.extend(Scanner::default().scan_tree(
            real_path,
            should_enter,
            |parent, name, _| Some(parent.join(name)).filter(|path| !exceptions.covers(path)),
        )?);
    }
    let tracked = find_tracked_paths(paths.iter().map(PathBuf::as_path));
    let Some(path) = tracked.into_keys().next() else { return Ok(()) };
    let message = format!(
        "cannot redact {}: git tracks it, so a command could commit it as empty",
        printable(&path)
    );
    let hint = Hint::new("exempt it, or deny it instead", Remedy::Deny(path));
    Err(PolicyError::new(message).with_hint(hint).into())
}
