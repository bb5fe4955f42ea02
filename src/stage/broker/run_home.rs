//! Deferred outputs in the home directory, for a jail whose `HOME` is a per-run directory.
//!
//! That directory has a symlink for each granted entry of the real one. A system call that does not
//! follow its last component, such as `mkdir`, would operate on the symlink.

use rustix::fs::{OFlags, readlinkat};

use super::Broker;
use super::caller::Caller;
use crate::path::{FinalComponent, path_from_bytes};
use crate::protocol::TempDirSpec;
use crate::seccomp::{PathArg, Syscall};

impl Broker {
    /// Makes `caller` read the target of such a symlink in place of its path. The target is then
    /// checked like any path that the caller passes.
    pub(super) fn substitute_home_entries(&self, caller: &Caller, syscall: Syscall) {
        let Some(temp_dir) = &self.private_files.temp_dir else { return };
        let substitute = |path_arg: PathArg| {
            if let Ok(entry) = caller.resolve_entry(path_arg)
                && entry.real_path.parent() == Some(&temp_dir.join(TempDirSpec::HOME_NAME))
                && let Ok(target) = readlinkat(&entry.dir, &entry.name, Vec::new())
            {
                caller.set_path(path_arg, path_from_bytes(target.as_bytes()).into());
            }
        };
        match syscall {
            Syscall::Open { path_arg, flags, .. } => {
                match FinalComponent::for_open(OFlags::from_bits_retain(flags)) {
                    FinalComponent::Entry | FinalComponent::NoFollow => substitute(path_arg),
                    FinalComponent::Follow | FinalComponent::Create => {}
                }
            }
            Syscall::Mkdir { path_arg, .. } | Syscall::Unlink { path_arg, .. } => {
                substitute(path_arg)
            }
            Syscall::Rename { from, to, .. } => [from, to].into_iter().for_each(substitute),
            _ => {}
        }
    }
}
