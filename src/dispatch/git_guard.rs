//! Under the git profile, quarantines commands added to the state of an unfinished git operation.

use super::DispatchConfig;
use crate::access::Rights;
use crate::error::{Context, Result};
use crate::policy::git::{OperationSnapshot, QuarantineSpec};
use crate::regate::{Admitted, Notice};

/// Create it before the command starts, and drop it once the jail is empty.
#[derive(Debug)]
pub(super) struct GitOperationGuard {
    config: DispatchConfig,
    snapshot: OperationSnapshot,
}

impl GitOperationGuard {
    /// Returns `None` unless the git profile found a git directory that the command can write.
    pub(super) fn new(
        config: &DispatchConfig,
        admitted: &Admitted,
    ) -> Result<Option<GitOperationGuard>> {
        let layout = admitted.grants.profile_findings().git_layout.as_ref();
        let Some(layout) = layout.filter(|layout| layout.has_repository) else { return Ok(None) };
        let path = &layout.git_directory;
        if !admitted.layers.iter().all(|layer| layer.rights(path).contains(Rights::WRITE)) {
            return Ok(None);
        }
        let snapshot = QuarantineSpec::new(path).and_then(OperationSnapshot::new);
        let snapshot = snapshot.path_context("open the git directory", path)?;
        Ok(Some(GitOperationGuard { config: config.clone(), snapshot }))
    }

    pub(super) fn get_spec(&self) -> QuarantineSpec {
        self.snapshot.spec.clone()
    }
}

impl Drop for GitOperationGuard {
    fn drop(&mut self) {
        for (path, outcome) in self.snapshot.quarantine_new_commands() {
            let outcome = outcome.map_err(|error| error.to_string());
            self.config.emit_warning(&Notice::UntrustedGitState(path, outcome));
        }
    }
}
