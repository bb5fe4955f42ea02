//! The policy and host state from which a plan is computed.

use std::path::{Path, PathBuf};

use super::DenyPlan;
use crate::error::HostError;
use crate::path::{ResolutionTrace, Stat};
use crate::policy::Grants;
use crate::regate::EffectiveGrants;

/// The inputs of a [`Plan`] that do not depend on the arm.
pub(crate) struct PlanInputs<'a> {
    pub grants: &'a Grants,
    pub effective_grants: &'a EffectiveGrants,
    pub deny_plan: &'a DenyPlan,
    /// The symlinks and directories that the jail needs for paths to resolve as on the host.
    pub traces: Vec<&'a ResolutionTrace>,
    pub cwd: &'a Path,
    pub dev_null: Stat,
    /// The terminal that the command inherits. It is mounted so that `ttyname` succeeds.
    pub console: Option<(PathBuf, Stat)>,
    /// The libraries that the stage needs in order to start inside bwrap.
    pub libraries: &'a [(PathBuf, Stat, ResolutionTrace)],
    pub explain: bool,
    pub limits_processes: bool,
    pub has_checkpoint: bool,
    /// A descriptor of the command refers to a host mount, which is not read-only.
    pub inherits_host_file: bool,
    /// The kernel exempts root from `RLIMIT_NPROC`.
    pub is_root: bool,
    /// The engine has an `RLIMIT_FSIZE`, which bwrap inherits.
    pub has_file_size_limit: bool,
    pub broker: Result<(), &'a HostError>,
    pub has_pidfd_getfd: bool,
    /// The broker may provide what the kernel's rules cannot, such as ptys without namespaces.
    pub allows_emulation: bool,
    /// A write grant contains a file to copy before it is changed.
    pub has_shared_files: bool,
    /// The policy and the directory's mode both let a command create an entry in `/`.
    pub can_create_in_root: bool,
}
