//! Under a toolchain profile, the guard writes to a copy of a file that is hard-linked from outside
//! the write grants.

use std::path::Path;

use super::Guard;
use crate::checker::{CheckError, Operation, replace_with_copy};
use crate::path::{FinalComponent, Stat, resolve_path};
use crate::regate::SharedFiles;

impl Guard {
    /// `stat` is a file that was opened for writing at `real_path`. If it is shared, replaces it with
    /// a copy and returns true: the path must then be opened again.
    pub(super) fn unshare_file(&self, real_path: &Path, stat: &Stat) -> Result<bool, CheckError> {
        if !stat.file_type.is_file()
            || !stat.has_hard_links()
            || !SharedFiles::are_protected(&self.grants)
        {
            return Ok(false);
        }
        // A guard can outlive any scan, so each write to such a file repeats it. With grants that
        // only a guard can enforce, such as a write pattern, every such file counts as shared.
        if let Ok(effective_grants) = self.grants.admit()?.compute_effective_grants(None)
            && !SharedFiles::scan(&self.grants, &effective_grants)?.contains(stat)
        {
            return Ok(false);
        }
        let entry = resolve_path(real_path, FinalComponent::Entry)?;
        if entry.stat().is_some_and(|found| found.id == stat.id) {
            self.checker.check(Operation::Write, &entry)?;
            replace_with_copy(&self.checker, &entry)?;
        }
        Ok(true)
    }
}
