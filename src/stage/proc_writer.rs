//! Opens files in `/proc` for writing, which the jail's Landlock ruleset does not allow.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::{OFlags, StatVfsMountFlags, fstatvfs};
use rustix::mount::{OpenTreeFlags, open_tree};

use super::confined_worker::ConfinedWorker;
use crate::access::Rights;
use crate::error::{Context, Result};
use crate::path::{open_no_symlinks, open_path_fd};
use crate::pin::Rulesets;
use crate::plan::SeccompConfig;
use crate::protocol::Confinement;
use crate::sys::clear_read_only_flag;
use crate::sys::landlock::add_rule;

pub(super) enum ProcWriter {
    /// The broker opens other files for the command, so its own ruleset must not allow the writes.
    Confined(ConfinedWorker),
    /// The stage's ruleset allows the writes, on this procfs.
    Direct(OwnedFd),
}

/// Returns a writable mount of the jail's procfs, if it can. Root's `/proc` is read-only, so this
/// must be called before the stage drops its capabilities.
pub(super) fn open_writable_procfs(seccomp: &SeccompConfig) -> Result<OwnedFd> {
    let (root, _) = open_path_fd("/proc".as_ref()).context("open /proc")?;
    let is_read_only =
        || fstatvfs(&root).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY));
    if !seccomp.has_namespaces || !is_read_only() {
        return Ok(root);
    }
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    let clone = open_tree(&root, "", flags);
    Ok(clone.and_then(|clone| clear_read_only_flag(&clone).map(|()| clone)).unwrap_or(root))
}

impl ProcWriter {
    /// Must be called before the stage applies Landlock.
    pub(super) fn new(
        confinement: &Confinement,
        rulesets: &Rulesets,
        procfs: OwnedFd,
    ) -> Result<ProcWriter> {
        let Confinement { handled, seccomp, .. } = confinement;
        let mask = handled.mask(Rights::READ | Rights::WRITE, false);
        match rulesets.stage.as_ref().filter(|_| seccomp.has_inline_broker()) {
            Some(ruleset) => {
                add_rule(ruleset, &procfs, mask).context("let the stage write to /proc")?;
                Ok(ProcWriter::Direct(procfs))
            }
            None => ConfinedWorker::spawn(*handled, procfs, mask).map(ProcWriter::Confined),
        }
    }

    /// `relative_path` is relative to `/proc`. `flags` supplies only the access mode.
    pub(super) fn open_file(
        &self,
        relative_path: PathBuf,
        flags: OFlags,
    ) -> rustix::io::Result<OwnedFd> {
        let open = move |procfs: &OwnedFd| {
            open_no_symlinks(procfs, &relative_path, flags & OFlags::ACCMODE)
        };
        match self {
            ProcWriter::Confined(worker) => worker.run_task(open),
            ProcWriter::Direct(procfs) => open(procfs),
        }
    }
}
