//! The requests by which a broker has the engine save a file's previous state.
//!
//! They use a socket of their own, so the store is never visible in the jail. The engine answers
//! each with an errno, or with 0 once the change may proceed.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::BorrowedFd;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::checker::Mutation;

/// A [`Mutation`] whose descriptor, if it has one, is sent with `SCM_RIGHTS`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SaveRequest {
    kind: MutationKind,
    /// The source, if there is one, and then the target.
    pub paths: Vec<OsString>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum MutationKind {
    Create,
    Write,
    SetAttributes,
    SetFlags,
    Remove,
    Rename { is_exchange: bool },
    Link,
}

impl SaveRequest {
    pub(crate) fn encode<'a>(mutation: Mutation<'a>) -> (SaveRequest, Option<BorrowedFd<'a>>) {
        let (kind, paths, fd): (_, &[&Path], _) = match mutation {
            Mutation::Create(path) => (MutationKind::Create, &[path], None),
            Mutation::Write(path, fd) => (MutationKind::Write, &[path], Some(fd)),
            Mutation::SetAttributes(path, fd) => (MutationKind::SetAttributes, &[path], Some(fd)),
            Mutation::SetFlags(path, fd) => (MutationKind::SetFlags, &[path], Some(fd)),
            Mutation::Remove(path) => (MutationKind::Remove, &[path], None),
            Mutation::Rename { from, to, is_exchange } => {
                (MutationKind::Rename { is_exchange }, &[from, to], None)
            }
            Mutation::Link { from, inode, to } => (MutationKind::Link, &[from, to], Some(inode)),
        };
        (SaveRequest { kind, paths: paths.iter().map(Into::into).collect() }, fd)
    }

    /// Returns `None` if the paths or the descriptor do not fit the kind.
    pub(crate) fn decode<'a>(&'a self, fd: Option<BorrowedFd<'a>>) -> Option<Mutation<'a>> {
        let paths: Vec<&Path> = self.paths.iter().map(Path::new).collect();
        Some(match (self.kind, &paths[..]) {
            (MutationKind::Create, &[path]) => Mutation::Create(path),
            (MutationKind::Write, &[path]) => Mutation::Write(path, fd?),
            (MutationKind::SetAttributes, &[path]) => Mutation::SetAttributes(path, fd?),
            (MutationKind::SetFlags, &[path]) => Mutation::SetFlags(path, fd?),
            (MutationKind::Remove, &[path]) => Mutation::Remove(path),
            (MutationKind::Rename { is_exchange }, &[from, to]) => {
                Mutation::Rename { from, to, is_exchange }
            }
            (MutationKind::Link, &[from, to]) => Mutation::Link { from, inode: fd?, to },
            _ => return None,
        })
    }
}

/// Which paths of a jail a checkpoint covers. The innermost listed ancestor of a path decides.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct CheckpointScope {
    /// `true` for a write grant, and `false` for a directory that does not outlive the jail.
    is_covered: HashMap<OsString, bool>,
    /// The length of the longest key.
    max_path_length: usize,
}

impl CheckpointScope {
    pub(crate) fn insert(&mut self, path: &Path, is_covered: bool) {
        self.is_covered.insert(path.into(), is_covered);
        self.max_path_length = self.max_path_length.max(path.as_os_str().len());
    }

    /// `path` and its ancestors, innermost first, except those longer than `max_path_length`.
    pub(crate) fn list_candidate_ancestors<'a>(
        &self,
        path: &'a Path,
    ) -> impl Iterator<Item = &'a Path> {
        path.ancestors().skip_while(|ancestor| ancestor.as_os_str().len() > self.max_path_length)
    }

    /// The innermost listed ancestor of `path`, and whether it is covered.
    pub(crate) fn find<'a>(&self, path: &'a Path) -> Option<(&'a Path, bool)> {
        self.list_candidate_ancestors(path)
            .find_map(|ancestor| Some((ancestor, *self.is_covered.get(ancestor.as_os_str())?)))
    }

    /// Whether `path` belongs to the jail alone, or is a pipe or another object with no path.
    pub(crate) fn is_excluded(&self, path: &OsStr) -> bool {
        let path = Path::new(path);
        !path.has_root() || self.find(path).is_some_and(|(_, is_covered)| !is_covered)
    }

    pub(crate) fn roots(&self) -> impl Iterator<Item = &Path> {
        self.is_covered
            .iter()
            .filter(|(_, is_covered)| **is_covered)
            .map(|(path, _)| Path::new(path))
    }
}
