//! Suggestions for mistyped paths, used only in diagnostics.

use std::path::{Path, PathBuf};

use super::join_nonempty;

/// Bounds the time spent on a large directory.
const MAX_ENTRIES: usize = 10_000;

/// An existing path that differs from the absent `path` in one component, by letter case or by an
/// edit distance of 1.
pub(crate) fn suggest_similar_path(path: &Path) -> Option<PathBuf> {
    let dir = path.ancestors().skip(1).find(|dir| dir.exists())?;
    let mut rest = path.strip_prefix(dir).ok()?.iter();
    let missing_name = rest.next()?.to_str()?.to_lowercase();
    let is_similar = |name: &str| strsim::osa_distance(&missing_name, &name.to_lowercase()) <= 1;
    let entries = dir.read_dir().ok()?.take(MAX_ENTRIES).flatten();
    let similar = entries.filter(|entry| {
        missing_name.len() > 2 && entry.file_name().to_str().is_some_and(is_similar)
    });
    similar
        .map(|entry| join_nonempty(&entry.path(), rest.as_path()))
        .filter(|path| path.exists())
        .min()
}
