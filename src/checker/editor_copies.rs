//! The names under which editors store a copy of a file beside it.

use std::path::{Path, PathBuf};

use crate::path::{path_bytes, path_from_bytes};

/// The prefix and suffix that an editor adds to a file's name.
const AFFIXES: [(&str, &str); 14] = [
    // Backups of Emacs, Vim, nano, gedit and JetBrains' IDEs.
    ("", "~"),
    // Emacs's auto-save file.
    ("#", "#"),
    // Swap files of Vim and nano. Vim adds no second dot to a name that starts with one.
    (".", ".swp"),
    ("", ".swp"),
    (".", ".swo"),
    ("", ".swo"),
    (".", ".swn"),
    ("", ".swn"),
    // Vim's undo history.
    (".", ".un~"),
    ("", ".un~"),
    // nano's emergency copy.
    ("", ".save"),
    (".", ".kate-swp"),
    ("", "___jb_tmp___"),
    ("", "___jb_old___"),
];

/// The paths of which `path` could be an editor's copy.
pub(crate) fn list_originals(path: &Path) -> impl Iterator<Item = PathBuf> {
    let name = path.file_name().map_or(&[][..], |name| path_bytes(name.as_ref()));
    AFFIXES.iter().filter_map(move |(prefix, suffix)| {
        let original = name.strip_suffix(suffix.as_bytes())?.strip_prefix(prefix.as_bytes())?;
        let is_name = !matches!(original, b"" | b"." | b"..");
        is_name.then(|| path.with_file_name(path_from_bytes(original)))
    })
}
