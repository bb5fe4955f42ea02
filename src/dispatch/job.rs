//! Builds the stage's job from the command's options and the pinned plan.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::options::Environment;
use super::variables::add_dispatch_variables;
use super::{ChildFds, CommandOptions, DispatchInputs};
use crate::access::{Access, Rights};
use crate::cgroup::Cgroup;
use crate::host::{Guarantee, Mechanism};
use crate::path::read_fd_path;
use crate::pin::Pinned;
use crate::plan::{BrokerFeatures, MountKind, Plan};
use crate::policy::git::{QuarantineSpec, move_defaults_to_files};
use crate::protocol::{BrokerJob, CommandJob, Confinement, Job, Limits, TempDirSpec};
use crate::sys::spawn::ProcessGroup;

/// A command whose program has been looked up.
pub(super) struct Launch<'a> {
    pub options: &'a CommandOptions,
    pub child_fds: &'a ChildFds,
    pub program: PathBuf,
    /// The policy's environment, before the command's overrides.
    pub policy_env: Environment,
    /// `None` for a probe, which gets no temporary directory.
    pub run_id: Option<&'a str>,
    pub cgroup: Option<Cgroup>,
    pub git_quarantine: Option<QuarantineSpec>,
    /// The checkpoint session of the most recently launched stage.
    pub checkpoint_session: std::cell::Cell<Option<crate::checkpoint::Session>>,
}

pub(super) fn build_job(inputs: &DispatchInputs, pinned: &Pinned, launch: &Launch) -> Job {
    let (Pinned { plan, .. }, options) = (pinned, launch.options);
    let mut env = launch.policy_env.clone();
    if let Some(directory) = plan.tmpdir {
        env.entry("TMPDIR".into()).or_insert(directory.into());
    }
    let temp_dir = launch.run_id.and_then(|run_id| plan_temp_dir(inputs, plan, run_id, &mut env));
    add_dispatch_variables(inputs, plan, temp_dir.as_ref().map(|spec| &*spec.path), &mut env);
    let required_temp_dir = temp_dir.as_ref().filter(|spec| !spec.is_optional);
    let private_directory = list_private_directories(inputs, plan, required_temp_dir).next();
    let private_files = move_defaults_to_files(&mut env, private_directory).unwrap_or_default();
    let needs_process_group =
        plan.guarantees.has_mechanism(Guarantee::Signals, Mechanism::ProcessGroup);
    let local_mounts = plan.mounts.iter().filter(|mount| {
        matches!(mount.kind, MountKind::WritableTmpfs | MountKind::Copy { .. })
            || (mount.is_listable && !plan.deferred.outputs.is_empty())
    });
    Job {
        mounts: local_mounts.cloned().collect(),
        confinement: Confinement::for_plan(plan),
        network: None,
        checkpoint: None,
        outputs: plan.deferred.outputs.clone(),
        broker: (!plan.seccomp.features.is_empty() && !plan.seccomp.has_inline_broker())
            .then(|| build_broker_job(inputs, plan, temp_dir.as_ref(), launch)),
        temp_dir,
        private_files,
        git_quarantine: launch.git_quarantine.clone(),
        cgroup_name: launch.cgroup.as_ref().map(|cgroup| cgroup.name.clone()),
        command: CommandJob {
            program: launch.program.clone(),
            argv: options.build_argv(),
            env: options.apply_environment(env),
            cwd: inputs.cwd.clone(),
            null_fds: launch.child_fds.null_fds.clone(),
            group: if needs_process_group && options.group == ProcessGroup::Inherited {
                ProcessGroup::Own
            } else {
                options.group
            },
            limits: Limits { open_files: crate::pin::original_nofile_limit(), ..options.limits },
            timeout: options.timeout,
        },
    }
}

fn build_broker_job(
    inputs: &DispatchInputs,
    plan: &Plan,
    temp_dir: Option<&TempDirSpec>,
    launch: &Launch,
) -> BrokerJob {
    let mut region = inputs.effective_grants.region.clone();
    temp_dir.iter().for_each(|temp_dir| region.add(&temp_dir.path, None, temp_dir.rights));
    if plan.seccomp.features.contains(BrokerFeatures::DEVICES) {
        let terminals = launch.child_fds.fds().into_iter().filter(|fd| rustix::termios::isatty(fd));
        for path in plan.list_devices().chain(terminals.flat_map(read_fd_path)) {
            region.add(&path, None, Rights::DEVICE);
        }
    }
    let sockets =
        inputs.effective_grants.list.iter().filter(|grant| grant.access == Access::Connect);
    let private_directories = list_private_directories(inputs, plan, temp_dir);
    BrokerJob {
        git_layout: (inputs.admitted.grants.profile_findings().git_layout.clone())
            .filter(|_| plan.seccomp.features.contains(BrokerFeatures::DENY_WRITE)),
        private_directories: private_directories.map(Into::into).collect(),
        denies: inputs.deny_plan.snapshot.clone(),
        shared_files: inputs.shared_files.clone(),
        region,
        sockets: sockets.filter_map(|grant| grant.identity()).collect(),
        may_read_proc: inputs.admitted.grants.may_read_proc(),
        max_processes: launch.options.limits.processes,
    }
}

/// Returns the writable directories that are removed with the jail.
fn list_private_directories<'a>(
    inputs: &DispatchInputs,
    plan: &'a Plan,
    temp_dir: Option<&'a TempDirSpec>,
) -> impl Iterator<Item = &'a Path> {
    let private_mounts = plan.mounts.iter().filter(|mount| mount.kind == MountKind::WritableTmpfs);
    // A grant of such a directory is mounted over the private one.
    (private_mounts.map(|mount| &*mount.target))
        .filter(|path| !inputs.rights(path).contains(Rights::WRITE))
        .chain(temp_dir.map(|temp_dir| &*temp_dir.path))
}

/// Without mounts, an ungranted path fails with `EACCES` instead of `ENOENT`, which git, cargo and
/// node treat as fatal under `HOME`. Such a jail therefore gets a per-run directory for `HOME` and
/// `TMPDIR`, which this sets in `env`.
pub(super) fn plan_temp_dir(
    inputs: &DispatchInputs,
    plan: &Plan,
    run_id: &str,
    env: &mut Environment,
) -> Option<TempDirSpec> {
    let grants = &inputs.admitted.grants;
    if plan.arm().has_namespaces() || !grants.has_baseline() {
        return None;
    }
    let temp_root = grants
        .anchors()
        .tmp
        .as_ref()
        .map_or("/tmp".as_ref(), |temp_root| temp_root.real_path.as_path());
    let path = temp_root.join(format!("pinfold-{run_id}"));
    let (mut is_used, mut home_symlinks) = (false, None);
    if !env.contains_key(OsStr::new("TMPDIR"))
        && !inputs.rights("/tmp".as_ref()).contains(Rights::WRITE)
    {
        env.insert("TMPDIR".into(), path.clone().into());
        is_used = true;
    }
    if let Ok(home) = &grants.anchors().home
        && env.get(OsStr::new("HOME")).is_some_and(|value| home.given == *value)
        && inputs.rights(&home.real_path).is_empty()
    {
        env.insert("HOME".into(), path.join(TempDirSpec::HOME_NAME).into());
        is_used = true;
        // Symlinks keep the granted entries of the real home directory reachable under `~`.
        let traversed_symlinks =
            inputs.all_traces().flat_map(|trace| &trace.symlinks).map(|(symlink, _)| symlink);
        let visible_paths =
            inputs.effective_grants.list.iter().map(|grant| &grant.path).chain(traversed_symlinks);
        let get_home_entry =
            |path: &Path| Some(path.strip_prefix(&home.real_path).ok()?.iter().next()?.to_owned());
        let entry_names =
            BTreeSet::from_iter(visible_paths.filter_map(|path| get_home_entry(path))).into_iter();
        home_symlinks = Some(
            entry_names.map(|name| (name.clone(), home.real_path.join(name).into())).collect(),
        );
    }
    (is_used || plan.seccomp.features.contains(BrokerFeatures::PRIVATE_FILES)).then(|| {
        TempDirSpec { path, rights: grants.temp_dir_rights(), home_symlinks, is_optional: !is_used }
    })
}
