//! Selects the denied files for which `--explain` suggests `redact`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::access::Access;
use crate::error::{Denial, Rule};
use crate::path::path_bytes;
use crate::plan::find_tracked_paths;
use crate::policy::Grants;

/// The untracked dotenv files that the command could not read because of a user's `deny`.
pub(super) fn list_redactable_paths(denials: &[Denial], grants: &Grants) -> BTreeSet<PathBuf> {
    let is_user_deny = |label: &str| {
        let mut denies = grants.deny_entries().iter().map(|entry| &entry.deny);
        denies.any(|deny| !deny.is_redaction && *deny.label == *label)
    };
    let denials = denials.iter().filter(|Denial { access, path, rule }| {
        *access == Access::Read
            && is_dotenv_name(path)
            && matches!(rule, Rule::Deny { deny, .. } if is_user_deny(deny))
            && path.is_file()
    });
    let mut paths = BTreeSet::from_iter(denials.map(|denial| denial.path.clone()));
    let tracked = find_tracked_paths(paths.iter().map(PathBuf::as_path));
    paths.retain(|path| !tracked.contains_key(path));
    paths
}

/// `.env`, `.env.local` or `prod.env`.
fn is_dotenv_name(path: &Path) -> bool {
    let name = path_bytes(path.file_name().unwrap_or_default().as_ref());
    name.starts_with(b".env.") || name.ends_with(b".env")
}
