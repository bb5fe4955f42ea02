//! The access check: whether a policy allows an operation on a file.

mod bounds;
mod checkpoint_store;
mod deny_cache;
mod deny_index;
mod deny_matches;
mod deny_set;
mod editor_copies;
mod entry_watch;
mod git;
mod hard_links;
mod mutation;
mod open;
mod redaction;
mod region;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use bounds::Bounds;
#[cfg(feature = "landlock")]
pub(crate) use checkpoint_store::{create_store_directory, locate_user_store};
pub(crate) use deny_index::DenyView;
pub(crate) use deny_matches::{DenyMatches, InodeKey};
pub(crate) use deny_set::{DenySet, MountTableSource};
pub(crate) use editor_copies::list_originals;
pub(crate) use git::GitRules;
pub(crate) use hard_links::{LinkCounter, Scanner, replace_with_copy};
pub(crate) use mutation::{Mutation, MutationRecorder};
pub(crate) use region::Region;
use rustix::io::Errno;
#[cfg(feature = "landlock")]
pub(crate) use {
    deny_matches::DenyMatch, hard_links::list_scan_roots, open::is_read_only_truncate,
};

use crate::access::Access;
use crate::error::{Denial, Error, Rule};
use crate::fork::OnceLock;
use crate::path::{DEV_NULL, Identity, ResolvedPath, Stat, is_dos_device, path_bytes};
use crate::policy::Deny;

/// An operation to check. Each requires one [`Access`], and some have additional rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    /// Open to read.
    Read,
    /// Open to write, or create.
    Write,
    Exec,
    Connect,
    /// Read metadata or a symlink's target.
    Stat,
    /// Change mode, owner, times or attributes.
    #[cfg_attr(not(feature = "landlock"), allow(dead_code))]
    SetAttr,
    /// Create, remove or rename a directory entry.
    ModifyEntry,
}

/// The error of a checked operation. `Os` needs no allocation, since most errors in the broker are
/// `ENOENT`.
#[derive(Debug)]
pub(crate) enum CheckError {
    Os(Errno),
    Other(Box<Error>),
}

impl From<Errno> for CheckError {
    fn from(errno: Errno) -> CheckError {
        CheckError::Os(errno)
    }
}

impl From<Error> for CheckError {
    fn from(error: Error) -> CheckError {
        CheckError::Other(Box::new(error))
    }
}

impl CheckError {
    pub(crate) fn denied(access: Access, real_path: &Path, rule: Rule) -> CheckError {
        Error::Denied(Box::new(Denial { access, path: real_path.to_owned(), rule })).into()
    }
}

/// The paths searched for bwrap. `PATH` is not used, since a command may have written to its
/// directories.
pub(crate) const BWRAP_PATHS: [&str; 4] =
    ["/usr/bin/bwrap", "/bin/bwrap", "/usr/local/bin/bwrap", "/run/current-system/sw/bin/bwrap"];

/// The identities of the running executable and the system's bwrap, cached on first use.
pub(crate) fn sandbox_binaries() -> &'static [Identity] {
    // The descriptors keep the inode numbers from being reused.
    static PINS: OnceLock<(Vec<std::os::fd::OwnedFd>, Vec<Identity>)> = OnceLock::new();
    let (_, identities) = PINS.get_or_init(|| {
        use rustix::fs::{Mode, OFlags, open};
        let open_binary = |path| {
            let fd = open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
            Stat::of(&fd).ok().map(|stat| (fd, stat.id))
        };
        open_binary("/proc/self/exe")
            .into_iter()
            .chain(BWRAP_PATHS.into_iter().find_map(open_binary))
            .unzip()
    });
    identities
}

#[derive(Debug, Default)]
pub(crate) struct AccessChecker {
    /// Every layer must allow an access. It is empty for the broker's opens, where Landlock
    /// enforces the grants.
    pub layers: Arc<[Region]>,
    pub denies: Option<DenySet>,
    /// Set in a broker whose Landlock ruleset is wider than the command's.
    pub bounds: Option<Bounds>,
    pub binaries: Vec<Identity>,
    pub portable_names: bool,
    pub checkpoint: Option<Arc<dyn MutationRecorder>>,
    pub git: Option<Arc<GitRules>>,
}

impl Operation {
    pub(crate) fn access(self, stat: Option<&Stat>) -> Access {
        match self {
            Operation::Read | Operation::Write if stat.is_some_and(Stat::is_device) => {
                Access::Device
            }
            Operation::Read | Operation::Stat => Access::Read,
            Operation::Write | Operation::SetAttr | Operation::ModifyEntry => Access::Write,
            Operation::Exec => Access::Exec,
            Operation::Connect => Access::Connect,
        }
    }

    fn is_mutation(self) -> bool {
        matches!(self, Operation::Write | Operation::SetAttr | Operation::ModifyEntry)
    }

    /// Whether this is an access to `/dev/null`, which needs no grant and is not journaled.
    pub(crate) fn is_dev_null_access(self, real_path: &Path) -> bool {
        matches!(self, Operation::Read | Operation::Write | Operation::Stat)
            && path_bytes(real_path) == DEV_NULL.as_bytes()
    }
}

impl AccessChecker {
    pub(crate) fn check(
        &self,
        operation: Operation,
        resolved: &ResolvedPath,
    ) -> Result<(), CheckError> {
        self.check_path(
            operation,
            &resolved.real_path,
            &resolved.trace.alternate_paths,
            resolved.stat(),
        )
    }

    /// `alternate_paths` are the paths of the file before each symlink was resolved.
    pub(crate) fn check_path(
        &self,
        operation: Operation,
        real_path: &Path,
        alternate_paths: &[PathBuf],
        stat: Option<&Stat>,
    ) -> Result<(), CheckError> {
        let result =
            self.check_grants_and_denies(operation, real_path, alternate_paths, stat, false);
        // For a granted path, the git profile's reason explains more than its deny does.
        if let Some(git) = self.git.as_ref().filter(|_| operation.is_mutation())
            && (result.is_ok() || git.is_writable(real_path))
        {
            git.check_mutation(operation, real_path, stat)?;
        }
        result
    }

    /// `is_checked_config` is set for a replacement whose contents the git profile checks.
    fn check_grants_and_denies(
        &self,
        operation: Operation,
        real_path: &Path,
        alternate_paths: &[PathBuf],
        stat: Option<&Stat>,
        is_checked_config: bool,
    ) -> Result<(), CheckError> {
        if operation.is_dev_null_access(real_path) && stat.is_some_and(Stat::is_device) {
            return Ok(());
        }
        let access = operation.access(stat);
        let paths =
            || std::iter::once(real_path).chain(alternate_paths.iter().map(PathBuf::as_path));
        let is_device_name = |path: &Path| {
            path.file_name().is_some_and(|name| is_dos_device(path_bytes(name.as_ref())))
        };
        let deny_if = |rule: Option<Rule>| {
            rule.map_or(Ok(()), |rule| Err(CheckError::denied(access, real_path, rule)))
        };

        deny_if((self.portable_names && paths().any(is_device_name)).then_some(Rule::DeviceName))?;
        deny_if(stat.and_then(|stat| self.find_binary_rule(operation, stat)))?;
        if let Some(view) = self.deny_view(operation.is_mutation())? {
            let applies = |deny: &Deny, _: &Path| {
                (operation.is_mutation() || !deny.writes_only)
                    && !(is_checked_config && deny.allows_checked_config)
            };
            deny_if(paths().find_map(|path| view.find_covering_where(path, applies)))?;
            if stat.is_none_or(|stat| stat.file_type.is_file()) {
                deny_if(
                    list_originals(real_path)
                        .find_map(|original| view.find_covering(&original, false)),
                )?;
            }
            if operation == Operation::ModifyEntry
                && stat.is_some_and(|stat| stat.file_type.is_symlink())
            {
                deny_if(view.find_traversing(real_path))?;
            }
        }
        deny_if(self.find_ungranted_layer(access, real_path))?;
        if let Some(bounds) = self.bounds.as_ref().filter(|_| operation.is_mutation()) {
            bounds.check_change(operation, real_path, stat)?;
        }
        deny_if(
            stat.map(|stat| self.find_hard_link_rule(operation, real_path, stat))
                .transpose()?
                .flatten(),
        )
    }

    /// Applies the checks that depend on the inode, to a file whose path is already allowed.
    pub(crate) fn check_inode(
        &self,
        operation: Operation,
        real_path: &Path,
        stat: &Stat,
    ) -> Result<(), CheckError> {
        if stat.is_device()
            || stat.has_hard_links()
            || self.find_binary_rule(operation, stat).is_some()
        {
            return self.check_path(operation, real_path, &[], Some(stat));
        }
        Ok(())
    }

    /// The rule of the first layer that does not grant `access` to `real_path`.
    pub(crate) fn find_ungranted_layer(&self, access: Access, real_path: &Path) -> Option<Rule> {
        let lacks_right = |region: &Region| {
            !region.rights(real_path).contains(access.required_right())
                && !region.case_insensitive_rights(real_path).contains(access.required_right())
        };
        self.layers.iter().position(lacks_right).map(|layer| Rule::NotGranted { layer })
    }

    fn deny_view(&self, is_mutation: bool) -> Result<Option<DenyView<'_>>, Error> {
        self.denies.as_ref().map(|denies| denies.view_for(is_mutation)).transpose()
    }

    fn find_binary_rule(&self, operation: Operation, stat: &Stat) -> Option<Rule> {
        (matches!(operation, Operation::Write | Operation::SetAttr)
            && self.binaries.contains(&stat.id))
        .then_some(Rule::PinnedBinary)
    }

    fn find_hard_link_rule(
        &self,
        operation: Operation,
        real_path: &Path,
        stat: &Stat,
    ) -> Result<Option<Rule>, Error> {
        match &self.denies {
            Some(denies) if stat.has_hard_links() => {
                denies.find_hard_link_deny(real_path, stat, operation.is_mutation())
            }
            _ => Ok(None),
        }
    }

    /// Checks that `from` and its descendants may be renamed to `to`.
    pub(crate) fn check_rename(
        &self,
        from: &ResolvedPath,
        to: &ResolvedPath,
    ) -> Result<(), CheckError> {
        self.check_removal(from)?;
        self.check_new_entry(Some(from), to)
    }

    /// Checks a hard link. It requires write access to `from`, which `to` would otherwise provide.
    pub(crate) fn check_link(
        &self,
        from: &ResolvedPath,
        to: &ResolvedPath,
    ) -> Result<(), CheckError> {
        self.check(Operation::ModifyEntry, from)?;
        self.git.iter().try_for_each(|git| git.check_link_source(&from.real_path))?;
        self.check_new_entry(Some(from), to)
    }

    /// Checks a new symlink at `link` that contains `target`.
    pub(crate) fn check_symlink(
        &self,
        target: &Path,
        link: &ResolvedPath,
    ) -> Result<(), CheckError> {
        self.check_new_entry(None, link)?;
        self.git.iter().try_for_each(|git| git.check_symlink(target, &link.real_path))
    }

    /// Checks that `from` and its descendants may be renamed or removed.
    pub(crate) fn check_removal(&self, from: &ResolvedPath) -> Result<(), CheckError> {
        self.check(Operation::ModifyEntry, from)?;
        self.check_subtree(Some(from), &from.real_path)
    }

    /// Checks a new directory entry `to` for the file `from`, or for a new symlink if `from` is
    /// `None`.
    pub(crate) fn check_new_entry(
        &self,
        from: Option<&ResolvedPath>,
        to: &ResolvedPath,
    ) -> Result<(), CheckError> {
        self.check(Operation::ModifyEntry, to)?;
        self.check_subtree(from, &to.real_path)?;
        self.git.iter().try_for_each(|git| git.check_new_entry(from, &to.real_path))
    }

    /// Fails if `object`, located at `real_path`, could be an ancestor of a denied path.
    fn check_subtree(
        &self,
        object: Option<&ResolvedPath>,
        real_path: &Path,
    ) -> Result<(), CheckError> {
        let Some(view) = self.deny_view(true)? else { return Ok(()) };
        // The file type can change before a rename, which takes a path (TOCTOU). So no entry of any
        // type may be created or removed at an ancestor of a literal deny.
        let rule = match (
            view.find_traversing(real_path),
            object.map(|resolved| (resolved, resolved.stat())),
        ) {
            (Some(rule), _) => Some(rule),
            (_, Some((resolved, Some(stat)))) if stat.file_type.is_dir() => view
                .find_match_in_tree(&resolved.real_path, real_path)?
                .or_else(|| view.find_mounted_beneath(real_path)),
            (_, Some((_, stat))) if stat.is_none_or(|stat| !stat.file_type.is_symlink()) => None,
            _ => view.find_pattern_component(real_path),
        };
        rule.map_or(Ok(()), |rule| Err(CheckError::denied(Access::Write, real_path, rule)))
    }
}
