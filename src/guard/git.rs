//! The guard's writes to the files whose contents the git profile checks.

use std::path::Path;

use rustix::fs::Mode;

use super::Guard;
use crate::checker::Operation;
use crate::error::Result;
use crate::path::{FinalComponent, Stat};
use crate::policy::git::GitRole;

impl Guard {
    /// If `path` is a checked file, checks and stores `contents`, and returns true.
    pub(super) fn write_git_file(&self, path: &Path, contents: &[u8]) -> Result<bool> {
        if self.checker.git.is_none() {
            return Ok(false);
        }
        self.run_operation("write", path, || {
            let _lock = self.checker.lock_project()?;
            let target = self.resolve(path, FinalComponent::Follow)?;
            if !matches!(self.checker.find_checked_role(&target)?, Some(GitRole::File(_))) {
                return Ok(false);
            }
            let mode = Mode::from_raw_mode(target.stat().map_or(0o644, |stat| stat.mode.into()));
            self.checker.write_checked(&target, contents, mode)?;
            let stat = Stat::at(&target.dir, &target.name)?;
            self.record_access("replace", Operation::Write, &target.real_path, &stat)?;
            Ok(true)
        })
    }
}
