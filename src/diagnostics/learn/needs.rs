//! Converts the files that commands used to the grants that a repetition of their runs needs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::access::Access;
use crate::diagnostics::Observation;
use crate::diagnostics::breadth::{Breadth, find_ancestor, is_credential};
use crate::diagnostics::outcome::find_common_ancestor;
use crate::policy::Grants;
use crate::protocol::FileOperation;

/// The directories that the baseline replaces, or for which it sets `TMPDIR`.
const TEMP_DIRECTORIES: [&str; 2] = ["/tmp", "/dev/shm"];
/// This file marks a directory whose contents a tool regenerates when they are missing.
const CACHE_DIRECTORY_TAG: &str = "CACHEDIR.TAG";

#[derive(Debug, Default)]
pub(super) struct FileUses {
    uses: BTreeSet<(PathBuf, FileOperation, Access)>,
    /// The paths that did not exist when they were first used.
    created: BTreeSet<PathBuf>,
    /// The paths of every use so far.
    known: BTreeSet<PathBuf>,
    moves: BTreeSet<(PathBuf, PathBuf)>,
    aliases: BTreeSet<PathBuf>,
}

/// A grant that a repeated run needs.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Need {
    pub access: Access,
    pub path: PathBuf,
    /// A path that suffices if `path` cannot be granted.
    pub fallback: Option<PathBuf>,
    /// Whether most commands still work without it, so that its omission is not reported.
    pub is_optional: bool,
}

#[derive(Debug, Default)]
pub(super) struct Needs {
    pub grants: BTreeSet<Need>,
    /// The directories that must exist in the jail.
    pub directories: BTreeSet<PathBuf>,
    /// The paths whose symlinks must exist in the jail.
    pub aliases: BTreeSet<PathBuf>,
    /// The write grants that the command creates, and that must not exist beforehand.
    pub outputs: BTreeSet<PathBuf>,
    /// The paths whose contents were read or written, or whose entries were changed.
    pub opened: BTreeSet<PathBuf>,
}

impl Needs {
    fn add_grant(&mut self, access: Access, path: &Path, is_optional: bool) {
        self.grants.insert(Need { access, path: path.to_owned(), fallback: None, is_optional });
    }
}

impl FileUses {
    pub(super) fn is_empty(&self) -> bool {
        self.uses.is_empty()
    }

    pub(super) fn add_observation(&mut self, observation: &Observation) {
        match observation {
            Observation::Access { access, path, operation, is_new, alias } => {
                if self.known.insert(path.clone()) && *is_new {
                    self.created.insert(path.clone());
                }
                self.uses.insert((path.clone(), *operation, *access));
                self.aliases.extend(alias.clone());
            }
            Observation::Moved { from, to } => drop(self.moves.insert((from.clone(), to.clone()))),
            _ => {}
        }
    }

    /// `absent_directories` are the write grants that the dispatch created.
    pub(super) fn list_needs(
        &self,
        grants: &Grants,
        breadth: &Breadth,
        absent_directories: &BTreeSet<PathBuf>,
    ) -> Needs {
        let mut ignored = self.list_temporary_files(grants);
        let mut directories = absent_directories.clone();
        // cargo and pytest create a missing cache under a temporary name, which needs the parent.
        // They use an existing directory as it is, so the dispatch can create that instead.
        for (from, to) in &self.moves {
            if [from, to].iter().all(|path| self.created.contains(*path))
                && from.parent() == to.parent()
                && to.join(CACHE_DIRECTORY_TAG).is_file()
            {
                ignored.insert(from.clone());
                directories.insert(to.clone());
            }
        }
        // The broker creates an output's missing ancestors, so these need no grant.
        let is_output_ancestor =
            |path: &Path| self.created.contains(path) && breadth.is_shared(path);
        let outputs = self.created.iter().filter(|path| !is_output_ancestor(path)).cloned();
        let mut needs = Needs { outputs: outputs.collect(), ..Needs::default() };
        needs.outputs.retain(|path| !directories.contains(path));
        let has_exec_list = grants.layers()[0].has_exec_list;
        for &(ref path, operation, access) in &self.uses {
            if (grants.has_baseline() && is_temp_directory(path))
                || find_ancestor(&ignored, path).is_some()
            {
                continue;
            }
            if !operation.is_lookup() {
                needs.opened.insert(path.clone());
            }
            let access =
                if access == Access::Exec && !has_exec_list { Access::Read } else { access };
            if let Some(directory) = find_ancestor(&directories, path) {
                needs.add_grant(Access::Write, directory, false);
                if access == Access::Exec {
                    needs.add_grant(access, directory.parent().unwrap_or(directory), false);
                }
            } else if !is_output_ancestor(path) {
                self.add_use(&mut needs, path, operation, access);
            }
        }
        // Each write grant is a mount, and a rename or a hard link cannot cross mounts.
        for (from, to) in &self.moves {
            let ancestor = find_common_ancestor(from.parent().unwrap_or(from), to);
            if from.parent() != to.parent()
                && [&needs.outputs, &directories, &ignored]
                    .iter()
                    .all(|roots| find_ancestor(roots, ancestor).is_none())
            {
                needs.add_grant(Access::Write, ancestor, false);
            }
        }
        needs.aliases.extend(self.aliases.iter().cloned());
        needs
    }

    /// The entries of the host's temporary directories that have generated names. With no grant on
    /// those directories, the baseline provides others.
    fn list_temporary_files(&self, grants: &Grants) -> BTreeSet<PathBuf> {
        let temporary = self.uses.iter().filter(|(path, operation, _)| {
            *operation == FileOperation::CreateTemporary
                && grants.has_baseline()
                && path.parent().is_some_and(is_temp_directory)
        });
        temporary.map(|(path, ..)| path.clone()).collect()
    }

    fn add_use(&self, needs: &mut Needs, path: &Path, operation: FileOperation, access: Access) {
        let parent = path.parent().unwrap_or(path);
        let is_temporary = |path: &Path| {
            self.uses.contains(&(path.to_owned(), FileOperation::CreateTemporary, Access::Write))
        };
        match find_ancestor(&needs.outputs, path) {
            // An exec grant on an absent path grants nothing, and without mounts a program in a
            // deferred output needs a grant on the output's parent.
            Some(output) if operation == FileOperation::Exec => {
                needs.add_grant(access, output.parent().unwrap_or(output), false)
            }
            Some(output) if output != path => {}
            Some(_) if is_temporary(path) => needs.add_grant(Access::Write, parent, false),
            Some(_) if operation == FileOperation::Remove && is_temp_directory(parent) => {}
            // The command can remove or replace a deferred output, but its name may be temporary.
            Some(_) if matches!(operation, FileOperation::Remove | FileOperation::Replace) => {
                let (path, fallback) = (parent.to_owned(), Some(path.to_owned()));
                needs.grants.insert(Need { access, path, fallback, is_optional: false });
            }
            _ if operation.needs_parent() => needs.add_grant(access, parent, false),
            Some(_) if operation.is_creation() => needs.add_grant(access, path, false),
            Some(_) => {}
            None if operation.is_lookup() => match path.symlink_metadata() {
                Ok(metadata) if metadata.is_dir() => _ = needs.directories.insert(path.to_owned()),
                Ok(metadata) if metadata.is_symlink() => _ = needs.aliases.insert(path.to_owned()),
                // A test for existence is no reason to expose a credential.
                _ if path.ancestors().any(is_credential) => {}
                _ => needs.add_grant(access, path, true),
            },
            None => needs.add_grant(access, path, operation == FileOperation::CheckWritable),
        }
    }
}

fn is_temp_directory(path: &Path) -> bool {
    TEMP_DIRECTORIES.iter().any(|directory| path == Path::new(directory))
}
