//! What a planned jail lets its command see and do. `why`, `--explain` and `--learn` derive the
//! result of a system call from it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::job::{Launch, plan_temp_dir};
use super::{DispatchInputs, create_guard};
use crate::access::{Access, Rights};
use crate::checker::Region;
use crate::error::Result;
use crate::guard::Guard;
use crate::host::{Guarantee, Mechanism};
use crate::path::{join_nonempty, read_fd_path};
use crate::plan::{BrokerFeatures, JailLocalRule, MountKind, Output, Plan};
use crate::policy::Grants;
use crate::protocol::TempDirSpec;

/// What a path of the jail refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Location<'a> {
    /// The host's file at the same path, or the absence of one.
    Host,
    /// A mask, or a path beneath one.
    Masked,
    /// A path in this writable directory, which belongs to the jail.
    Private(&'a Path),
    /// A directory or symlink that exists only so that the path of a mount resolves.
    Skeleton,
    /// Nothing, whatever the host has there.
    Hidden,
}

#[derive(Debug)]
pub(crate) struct JailView {
    pub grants: Grants,
    /// Created before the run, because the command can make the re-gate fail.
    pub guard: Guard,
    pub cwd: PathBuf,
    /// The command's program, whose own `execve` the broker cannot observe.
    pub program: Option<PathBuf>,
    pub features: BrokerFeatures,
    region: Region,
    mounts: BTreeMap<PathBuf, MountKind>,
    /// The length of the longest key in `mounts`. Longer ancestors of a deep path are not looked up.
    max_target_length: usize,
    /// The ancestors of grants that a command can list.
    listable_directories: BTreeSet<PathBuf>,
    local_rules: Vec<JailLocalRule>,
    outputs: Vec<Output>,
    temp_dir: Option<TempDirSpec>,
    /// The files behind the command's descriptors, which Landlock lets it open again.
    inherited_paths: Vec<PathBuf>,
    waived: Vec<Guarantee>,
}

impl JailView {
    /// The view of a jail that has no command.
    pub(crate) fn new(inputs: &DispatchInputs, plan: &Plan) -> Result<JailView> {
        let grants = inputs.admitted.grants.clone();
        let is_waived =
            |guarantee: &Guarantee| plan.guarantees.has_mechanism(*guarantee, Mechanism::Waived);
        let mounts = plan.mounts.iter().filter(|mount| !mount.is_hidden());
        let listable = mounts.clone().filter(|mount| mount.is_listable);
        Ok(JailView {
            guard: create_guard(inputs.host, &grants, None, None)?,
            grants,
            cwd: inputs.cwd.clone(),
            program: None,
            features: plan.seccomp.features,
            region: inputs.effective_grants.region.clone(),
            max_target_length: (mounts.clone().map(|mount| mount.target.as_os_str().len()).max())
                .unwrap_or_default(),
            mounts: mounts.map(|mount| (mount.target.clone(), mount.kind.clone())).collect(),
            listable_directories: listable.map(|mount| mount.target.clone()).collect(),
            local_rules: plan.local_rules.clone(),
            outputs: plan.deferred.outputs.clone(),
            temp_dir: None,
            inherited_paths: Vec::new(),
            waived: Guarantee::ALL.iter().copied().filter(is_waived).collect(),
        })
    }

    pub(super) fn for_launch(
        inputs: &DispatchInputs,
        plan: &Plan,
        launch: &Launch,
    ) -> Result<JailView> {
        let mut env = launch.policy_env.clone();
        Ok(JailView {
            program: Some(inputs.cwd.join(&launch.program)),
            temp_dir: launch.run_id.and_then(|id| plan_temp_dir(inputs, plan, id, &mut env)),
            inherited_paths: launch.child_fds.fds().into_iter().flat_map(read_fd_path).collect(),
            ..JailView::new(inputs, plan)?
        })
    }

    pub(crate) fn has_mounts(&self) -> bool {
        !self.mounts.is_empty()
    }

    pub(crate) fn has_local_rule(&self, rule: JailLocalRule) -> bool {
        self.local_rules.contains(&rule)
    }

    pub(crate) fn is_listable(&self, path: &Path) -> bool {
        let has_rule =
            self.has_local_rule(JailLocalRule::Root) || self.is_waived(Guarantee::Landlock);
        has_rule && self.listable_directories.contains(path)
    }

    pub(crate) fn is_waived(&self, guarantee: Guarantee) -> bool {
        self.waived.contains(&guarantee)
    }

    pub(crate) fn is_inherited(&self, path: &Path) -> bool {
        self.inherited_paths.iter().any(|inherited| inherited == path)
    }

    pub(crate) fn locate(&self, path: &Path) -> Location<'_> {
        if let Some(temp_dir) = &self.temp_dir
            && path.starts_with(&temp_dir.path)
        {
            return Location::Private(&temp_dir.path);
        }
        let mount = path
            .ancestors()
            .skip_while(|ancestor| ancestor.as_os_str().len() > self.max_target_length)
            .find_map(|ancestor| self.mounts.get_key_value(ancestor));
        match mount.filter(|_| self.find_output(path).is_none()) {
            Some((_, MountKind::Mask { .. })) => Location::Masked,
            Some((target, MountKind::WritableTmpfs)) => Location::Private(target),
            Some((
                target,
                MountKind::SkeletonTmpfs | MountKind::Dev | MountKind::Dir | MountKind::Symlink(_),
            )) => match target == path {
                true => Location::Skeleton,
                false => Location::Hidden,
            },
            _ => Location::Host,
        }
    }

    /// Whether the jail has the host's directory or symlink at `path`, or a substitute for it.
    pub(crate) fn is_visible(&self, path: &Path) -> bool {
        match self.locate(path) {
            Location::Host | Location::Skeleton => true,
            Location::Private(root) => root == path,
            Location::Masked | Location::Hidden => false,
        }
    }

    /// If `path` is in a per-run `HOME`, returns the path that it stands for in the real one.
    pub(crate) fn find_real_home_path(&self, path: &Path) -> Option<PathBuf> {
        let temp_dir = self.temp_dir.as_ref().filter(|spec| spec.home_symlinks.is_some())?;
        let rest = path.strip_prefix(&temp_dir.path).ok()?;
        let home = self.grants.anchors().home.as_ref().ok()?;
        Some(join_nonempty(&home.real_path, rest.strip_prefix(TempDirSpec::HOME_NAME).ok()?))
    }

    /// The deferred output that is `path` or contains it.
    pub(crate) fn find_output(&self, path: &Path) -> Option<&Output> {
        self.outputs.iter().find(|output| path.starts_with(&output.path))
    }

    pub(crate) fn is_output_root(&self, path: &Path) -> bool {
        self.find_output(path).is_some_and(|output| output.path == path)
    }

    /// Whether `path` is a missing ancestor of a deferred output, which the command may create.
    pub(crate) fn is_output_ancestor(&self, path: &Path) -> bool {
        let is_between = |output: &Output| {
            output.path.starts_with(path) && output.path != path && !output.parent.starts_with(path)
        };
        self.outputs.iter().any(is_between)
    }

    /// Whether the jail's grants give `access` to `real_path`, regardless of denies.
    pub(crate) fn is_granted(&self, access: Access, real_path: &Path) -> bool {
        let has_right = |rights: Rights| rights.contains(access.required_right());
        has_right(self.region.rights(real_path))
            || has_right(self.region.case_insensitive_rights(real_path))
    }

    /// The index of the first enclosing layer that does not give `access` to `real_path`.
    pub(crate) fn find_narrower_layer(&self, access: Access, real_path: &Path) -> Option<usize> {
        let layers = &self.guard.checker().layers;
        (1..layers.len())
            .find(|&index| !layers[index].rights(real_path).contains(access.required_right()))
    }
}
