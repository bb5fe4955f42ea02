//! The file of the host that an observed system call would have used without a jail.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access as Permission;
use rustix::process::geteuid;

use super::Observation;
use super::outcome::Outcome;
use crate::access::Access;
use crate::dispatch::{JailView, Location};
use crate::path::{FinalComponent, Stat, open_path_fd, resolve_path};
use crate::protocol::{FileOperation, ObservedFile, Presence};

pub(super) struct HostFile {
    /// The real path on the host.
    pub path: PathBuf,
    /// The path before its first symlink was resolved, if it has one.
    pub alias: Option<PathBuf>,
    /// The current metadata. It is `None` if the file is absent, or has been removed since.
    pub stat: Option<Stat>,
    /// Whether the path resolved to something else in the jail.
    pub is_hidden: bool,
    presence: Presence,
    /// The symlinks in a hidden file's path.
    symlinks: Vec<PathBuf>,
}

impl HostFile {
    /// Describes a file that the jail shares with the host, as it was at the system call.
    pub(super) fn observe(view: &JailView, file: &ObservedFile) -> HostFile {
        let is_present = file.presence == Presence::Present;
        let stat = is_present.then(|| open_path_fd(&file.path).ok()).flatten();
        let alias = view.find_real_home_path(&file.alias).unwrap_or_else(|| file.alias.clone());
        let is_host_alias = |alias: &PathBuf| {
            alias.has_root()
                && *alias != file.path
                && !matches!(view.locate(alias), Location::Private(_))
        };
        // The broker creates the missing directories above and at a deferred output.
        let is_creatable = !is_present && view.find_output(&file.path).is_some();
        HostFile {
            path: file.path.clone(),
            alias: Some(alias).filter(is_host_alias),
            stat: stat.map(|(_, stat)| stat),
            is_hidden: false,
            presence: if is_creatable { Presence::Absent } else { file.presence },
            symlinks: Vec::new(),
        }
    }

    /// Resolves a `path` that the jail does not share. The command cannot have changed it.
    pub(super) fn resolve(path: &Path, follows_symlink: bool) -> Option<HostFile> {
        let final_component =
            if follows_symlink { FinalComponent::Follow } else { FinalComponent::Entry };
        let resolved = resolve_path(path, final_component).ok()?;
        Some(HostFile {
            stat: resolved.stat().copied(),
            presence: Presence::of(&resolved.lookup),
            path: resolved.real_path,
            alias: resolved.trace.alternate_paths.into_iter().next(),
            is_hidden: true,
            symlinks: resolved.trace.symlinks.into_iter().map(|(symlink, _)| symlink).collect(),
        })
    }

    pub(super) fn is_new(&self) -> bool {
        self.presence == Presence::Absent
    }

    /// The path through a symlink that the jail lacks.
    pub(super) fn find_hidden_alias(&self, view: &JailView) -> Option<&Path> {
        self.alias.as_deref().filter(|_| self.symlinks.iter().any(|path| !view.is_visible(path)))
    }

    /// Returns what `operation` does to this file without a jail, or `None` if it fails.
    pub(super) fn select_operation(&self, operation: FileOperation) -> Option<FileOperation> {
        use FileOperation::*;
        match self.presence {
            Presence::Unreachable => return None,
            Presence::Absent => return operation.is_creation().then_some(operation),
            // Programs rely on `EEXIST`.
            Presence::Present if operation.is_exclusive() => return Some(Stat),
            Presence::Present => {}
        }
        let is_valid = self.stat.map(|stat| stat.file_type).is_none_or(|kind| match operation {
            Read => !kind.is_symlink() && !kind.is_socket(),
            Write | Create => !kind.is_symlink() && !kind.is_socket() && !kind.is_dir(),
            Chdir | CreateUnnamed => kind.is_dir(),
            Exec => kind.is_file(),
            Connect => kind.is_socket(),
            _ => true,
        });
        is_valid.then_some(operation)
    }

    /// Whether file permissions allow `operation` to this user without capabilities.
    pub(super) fn is_permitted(&self, operation: FileOperation) -> bool {
        use FileOperation::*;
        let permission = match operation {
            _ if self.is_new() || operation.needs_parent() => {
                let parent = self.path.parent().unwrap_or(&self.path);
                return has_permission(parent, Permission::WRITE_OK | Permission::EXEC_OK);
            }
            Stat => return true,
            SetAttr if self.is_owned() => return true,
            Read => Permission::READ_OK,
            Chdir | Exec => Permission::EXEC_OK,
            _ => Permission::WRITE_OK,
        };
        has_permission(&self.path, permission)
    }

    fn is_owned(&self) -> bool {
        self.stat.is_some_and(|stat| stat.uid == geteuid().as_raw())
    }

    pub(super) fn to_granted_outcome(&self, access: Access, operation: FileOperation) -> Outcome {
        // The command may have changed the mode of its own files since.
        if self.stat.is_some() && !self.is_owned() && !self.is_permitted(operation) {
            return Outcome::Failed;
        }
        let (path, alias, is_new) = (self.path.clone(), self.alias.clone(), self.is_new());
        Outcome::Granted(Observation::Access { access, path, operation, is_new, alias })
    }
}

fn has_permission(path: &Path, permission: Permission) -> bool {
    // `access(2)` applies root's capabilities, which a jail does not have.
    let is_in_mode = |metadata: std::fs::Metadata| {
        let shift = match (metadata.uid(), metadata.gid()) {
            (0, _) => 6,
            (_, 0) => 3,
            _ => 0,
        };
        Permission::from_bits_truncate((metadata.mode() >> shift & 0o7) as _).contains(permission)
    };
    rustix::fs::access(path, permission).is_ok()
        && (!geteuid().is_root() || path.metadata().is_ok_and(is_in_mode))
}
