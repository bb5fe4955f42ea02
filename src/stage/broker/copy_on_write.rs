//! Replacing a file that is hard-linked from outside the write grants with a private copy, before
//! a command changes it.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Mutex;

use foldhash::HashMap;
use rustix::fs::{Access, access};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::caller::Caller;
use super::lock;
use crate::checker::{AccessChecker, CheckError, InodeKey, Operation, replace_with_copy};
use crate::path::{FinalComponent, ResolvedPath, Stat, path_bytes, path_from_bytes, proc_fd_path};
use crate::regate::SharedFiles;

/// The number of attempts when a directory entry keeps being replaced between its lookup and its
/// copy.
const MAX_ATTEMPTS: usize = 64;

pub(super) struct CopyOnWrite {
    files: SharedFiles,
    /// For a descriptor that was opened before the copy: maps the original inode and the name under
    /// which it was unlinked to the name of the copy. The mutex also serializes copies.
    replaced: Mutex<HashMap<(InodeKey, OsString), OsString>>,
}

impl CopyOnWrite {
    pub(super) fn new(files: SharedFiles) -> CopyOnWrite {
        CopyOnWrite { files, replaced: Mutex::default() }
    }

    pub(super) fn is_shared(&self, stat: &Stat) -> bool {
        self.files.contains(stat)
    }

    /// Returns the object to change in place of `target`: `target` itself unless it is shared.
    ///
    /// `needs_owner` is true for a change that only the file's owner may make.
    pub(super) fn unshare_file(
        &self,
        caller: &Caller,
        checker: &AccessChecker,
        mut target: ResolvedPath,
        needs_owner: bool,
    ) -> Result<ResolvedPath, CheckError> {
        let resolve_entry = |path: &Path| {
            let entry = caller.resolve_at(libc::AT_FDCWD, path, FinalComponent::Entry)?;
            checker.check(Operation::Write, &entry).map(|()| entry)
        };
        for _ in 0..MAX_ATTEMPTS {
            let Some((handle, stat)) =
                target.object().ok().filter(|(_, stat)| self.is_shared(stat))
            else {
                return Ok(target);
            };
            // The copy belongs to the command's user, and must not add permissions.
            match needs_owner {
                true if stat.uid != geteuid().as_raw() => return Err(Errno::PERM.into()),
                true => {}
                false => access(proc_fd_path(handle), Access::WRITE_OK)?,
            }
            let mut replaced = lock(&self.replaced);
            let path = path_bytes(&target.real_path);
            let unlinked_path = path.strip_suffix(b" (deleted)").filter(|_| target.via_magic_link);
            let path = path_from_bytes(unlinked_path.unwrap_or(path));
            let key = (InodeKey::of(stat), path.file_name().ok_or(Errno::ACCESS)?.to_owned());
            let entry = resolve_entry(&target.real_path)?;
            target = if entry.stat().is_some_and(|found| found.id == stat.id) {
                if let Some(final_name) = replace_with_copy(checker, &entry)? {
                    replaced.insert((key.0, final_name), entry.name);
                }
                resolve_entry(&target.real_path)?
            } else if let Some(name) = replaced.get(&key) {
                resolve_entry(&path.with_file_name(name))?
            } else if target.via_magic_link {
                // The entry in the write grant was removed, so a change would affect only the hard
                // links outside it.
                return Err(Errno::ACCESS.into());
            } else {
                entry
            };
        }
        Err(Errno::AGAIN.into())
    }
}
