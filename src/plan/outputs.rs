//! Deferred outputs: absent write grants that the broker creates on the command's first write.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{BindMode, Mount, MountKind, PinSpec, PlanInputs};
use crate::access::Rights;
use crate::error::HostError;
use crate::escape::printable;
use crate::lossless;

/// The parents' descriptors are sent with the job, and one message carries at most 253.
const MAX_PARENT_COUNT: usize = 128;
const REMEDY: &str = "end the grant with a slash for a directory, or create the file first";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Output {
    #[serde(with = "lossless")]
    pub path: PathBuf,
    /// The nearest ancestor that existed at dispatch.
    #[serde(with = "lossless")]
    pub parent: PathBuf,
    /// Its index in [`OutputPlan::parents`].
    pub parent_index: usize,
    /// Set if `parent` is on a skeleton tmpfs in the jail: the rights that the command's
    /// Landlock rule on that directory gives.
    pub skeleton_rights: Option<Rights>,
}

impl Output {
    /// `path`, relative to `parent`.
    pub(crate) fn relative_path(&self) -> &Path {
        self.path.strip_prefix(&self.parent).unwrap_or(&self.path)
    }
}

#[derive(Debug, Default)]
pub(crate) struct OutputPlan {
    pub outputs: Vec<Output>,
    /// The directories to pin. They are not mounted, and the command gets no rule on them.
    pub parents: Vec<PinSpec>,
    /// Whether the broker must open outputs for reading, because no Landlock rule lets the command
    /// read one of them.
    pub traps_reads: bool,
}

/// Returns whether `inputs` has deferred outputs, or an error if no broker can create them.
pub(super) fn check_outputs(inputs: &PlanInputs) -> Result<bool, HostError> {
    let Some((output, _)) = inputs.effective_grants.deferred().next() else { return Ok(false) };
    inputs.broker.map(|()| true).map_err(|HostError { cause, .. }| {
        let path = printable(&output.path);
        HostError::new(
            format!("the absent write grant {path} needs the broker, and {cause}"),
            REMEDY,
        )
    })
}

/// `mounts` is empty on an arm without namespaces.
pub(super) fn plan_outputs(inputs: &PlanInputs, mounts: &[Mount]) -> Result<OutputPlan, HostError> {
    let mut plan = OutputPlan::default();
    let mut skeleton_rights_by_parent = Vec::new();
    for (allowance, (parent, stat)) in inputs.effective_grants.deferred() {
        let known_index = plan.parents.iter().position(|pin_spec| pin_spec.path == *parent);
        let parent_index = known_index.unwrap_or(plan.parents.len());
        if parent_index == MAX_PARENT_COUNT {
            let cause =
                format!("absent write grants are in more than {MAX_PARENT_COUNT} directories");
            return Err(HostError::new(cause, REMEDY));
        }
        if known_index.is_none() {
            plan.parents.push(PinSpec::auxiliary(parent, *stat, Rights::empty()));
            let enclosing = mounts.iter().rfind(|mount| parent.starts_with(&mount.target));
            let is_skeleton =
                enclosing.is_some_and(|mount| !matches!(mount.kind, MountKind::Bind { .. }));
            skeleton_rights_by_parent
                .push(is_skeleton.then(|| get_common_rights(inputs, mounts, parent)));
        }
        let skeleton_rights = skeleton_rights_by_parent[parent_index];
        // Without mounts, a grant on the root is a rule on each entry that exists at dispatch.
        let is_root_without_rule = mounts.is_empty() && parent.parent().is_none();
        let rights =
            skeleton_rights.unwrap_or_else(|| inputs.effective_grants.region.rights(parent));
        plan.traps_reads |= is_root_without_rule || !rights.contains(Rights::READ);
        let (path, parent) = (allowance.path.clone(), parent.clone());
        plan.outputs.push(Output { path, parent, parent_index, skeleton_rights });
    }
    Ok(plan)
}

/// A Landlock rule covers every mount beneath `directory`, so it may give only the read and execute
/// rights that all of them have already.
fn get_common_rights(inputs: &PlanInputs, mounts: &[Mount], directory: &Path) -> Rights {
    let (grants, region) = (inputs.grants, &inputs.effective_grants.region);
    let mounts = mounts.iter().filter(|mount| mount.target.starts_with(directory));
    let mount_rights = mounts.map(|mount| match mount.kind {
        MountKind::Bind { mode: BindMode::Device, .. } => Rights::all(),
        // A unix socket can be neither opened nor executed.
        MountKind::Bind { .. } if region.rights(&mount.target) == Rights::CONNECT => Rights::all(),
        MountKind::Bind { .. } | MountKind::Copy { .. } => region.rights(&mount.target),
        MountKind::WritableTmpfs => grants.temp_dir_rights(),
        MountKind::Proc { .. } if !grants.may_read_proc() => Rights::empty(),
        _ => Rights::all(),
    });
    let outputs = inputs.effective_grants.deferred().map(|(output, _)| output);
    let output_rights =
        outputs.filter(|output| output.path.starts_with(directory)).map(|output| output.rights);
    mount_rights.chain(output_rights).fold(Rights::READ | Rights::EXEC, Rights::intersection)
}
