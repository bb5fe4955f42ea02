//! The `except` entries of a layer: paths to which that layer's own denies do not apply.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Pattern;
use super::grants::with_pattern;
use crate::lossless;
use crate::path::{PathMap, path_bytes, split_components};

/// Like a grant, it matches real paths exactly as written, and covers their descendants.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Exception {
    /// The literal prefix, with `.` and `..` removed lexically.
    #[serde(with = "lossless")]
    pub prefix: PathBuf,
    /// The literal prefix as it was written.
    #[serde(with = "lossless")]
    pub written_prefix: PathBuf,
    pub pattern: Option<Pattern>,
}

impl Exception {
    /// The normalized prefix, with the pattern.
    pub(crate) fn text(&self) -> PathBuf {
        with_pattern(self.prefix.clone(), self.pattern.as_ref())
    }

    /// Whether `path` and all of its descendants are exempt.
    pub(crate) fn covers(&self, path: &Path) -> bool {
        self.strip_prefix(path)
            .is_some_and(|rest| self.pattern.as_ref().is_none_or(|pattern| pattern.covers(rest)))
    }

    /// Whether `directory`, or an existing or future descendant of it, is exempt.
    pub(crate) fn overlaps(&self, directory: &Path) -> bool {
        self.prefix.starts_with(directory)
            || self.strip_prefix(directory).is_some_and(|rest| {
                self.pattern.as_ref().is_none_or(|pattern| pattern.advance(rest) != 0)
            })
    }

    /// The components of `path` after the prefix.
    fn strip_prefix<'a>(&self, path: &'a Path) -> Option<impl Iterator<Item = &'a [u8]>> {
        Some(split_components(path_bytes(path.strip_prefix(&self.prefix).ok()?)))
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Exceptions(Option<Arc<IndexedExceptions>>);

#[derive(Debug)]
struct IndexedExceptions {
    list: Vec<Exception>,
    /// The indexes in `list` of the exceptions with each prefix.
    by_prefix: PathMap<Vec<usize>>,
}

impl Exceptions {
    pub(super) fn new(list: Vec<Exception>) -> Exceptions {
        Exceptions((!list.is_empty()).then(|| {
            let mut by_prefix = PathMap::default();
            for (index, exception) in list.iter().enumerate() {
                by_prefix.get_or_insert_with(&exception.prefix, Vec::new).push(index);
            }
            Arc::new(IndexedExceptions { list, by_prefix })
        }))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// A value that is the same for the denies of one layer, and differs for other exceptions.
    pub(crate) fn get_identity(&self) -> Option<usize> {
        self.0.as_ref().map(|indexed| Arc::as_ptr(indexed).addr())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Exception> {
        self.0.iter().flat_map(|indexed| &indexed.list)
    }

    /// Whether `path` and all of its descendants are exempt.
    pub(crate) fn covers(&self, path: &Path) -> bool {
        self.list_ancestor_exceptions(path).any(|exception| exception.covers(path))
    }

    /// Whether `directory`, or an existing or future descendant of it, is exempt.
    pub(crate) fn overlaps(&self, directory: &Path) -> bool {
        self.0.iter().any(|indexed| indexed.by_prefix.has_descendant_of(directory))
            || self
                .list_ancestor_exceptions(directory)
                .any(|exception| exception.overlaps(directory))
    }

    /// The exceptions whose prefix is `path` or an ancestor of it.
    fn list_ancestor_exceptions(&self, path: &Path) -> impl Iterator<Item = &Exception> {
        self.0.iter().flat_map(|indexed| {
            let indexes = indexed.by_prefix.list_ancestors(path).flat_map(|(indexes, _)| indexes);
            indexes.map(|&index| &indexed.list[index])
        })
    }
}

impl Serialize for Exceptions {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.as_ref().map_or(&[][..], |indexed| &indexed.list).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Exceptions {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Exceptions, D::Error> {
        Vec::deserialize(deserializer).map(Exceptions::new)
    }
}
