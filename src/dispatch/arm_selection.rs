//! Selects the arm of a dispatch.

use super::probe::require_working_arm;
use super::{DispatchConfig, DispatchInputs};
use crate::arm::{StageConfig, require_arm_built};
use crate::error::{Error, HostError, Result};
use crate::host::{Arm, FASTEST_ARMS_FIRST, Host, prefers_bwrap};
use crate::path::MountWatch;
use crate::plan::Plan;
use crate::policy::Net;
use crate::regate::Notice;

/// Above this mount count bwrap is so slow that `native` is tried first in any case.
const MAX_BWRAP_MOUNTS: usize = 128;

/// Returns the arms that a dispatch may use, in order of preference. `count_mounts` is called only
/// if the order depends on its result.
fn list_candidate_arms(config: &DispatchConfig, count_mounts: impl FnOnce() -> usize) -> &[Arm] {
    match &config.arm {
        Some(arm) => std::slice::from_ref(arm),
        // bwrap takes its mounts as arguments, so it cannot be spawned in advance for the pool.
        None if config.stage_pool.capacity == 0
            && prefers_bwrap(&config.host)
            && count_mounts() <= MAX_BWRAP_MOUNTS =>
        {
            &[Arm::Bwrap, Arm::Native, Arm::Landlock]
        }
        None => &FASTEST_ARMS_FIRST,
    }
}

/// Fails if `arm` is already known to be unusable. Does not probe it.
fn check_arm_available(host: &Host, arm: Arm) -> Result<(), HostError> {
    require_arm_built(arm)?;
    host.arm_probe_result(arm).get().cloned().unwrap_or(Ok(()))?;
    if arm == Arm::Bwrap
        && let Err(Error::Host(error)) = host.bwrap()
    {
        return Err(error);
    }
    Ok(())
}

/// Fails if the mounts of a large `plan` do not fit in a mount namespace.
fn check_mount_limit(host: &Host, plan: &Plan) -> Result<(), HostError> {
    const MIN_CHECKED_COUNT: usize = 1000;
    let mount_count = plan.mount_count();
    if mount_count < MIN_CHECKED_COUNT {
        return Ok(());
    }
    let text = std::fs::read_to_string("/proc/sys/fs/mount-max").unwrap_or_default();
    let limit = text.trim().parse().unwrap_or(usize::MAX);
    // The namespace starts with a copy of the host's mounts, and a grant can include each again.
    let host_count =
        host.mounts(MountWatch::current).map_or(0, |table| table.mount_points().count());
    if mount_count + 2 * host_count <= limit {
        return Ok(());
    }
    let cause = format!(
        "the jail needs {mount_count} mounts besides the host's, and the sysctl fs.mount-max is {limit}"
    );
    Err(HostError::new(cause, "grant directories instead of their files, or raise the sysctl")
        .with_hint(Arm::Landlock.to_hint("or run without mounts")))
}

/// Predicts the stage of the next dispatch, so that it can be spawned before the plan exists.
/// Returns `None` for bwrap, which needs the plan's mounts as arguments.
pub(crate) fn predict_stage_config(config: &DispatchConfig, net: Net) -> Option<StageConfig> {
    let estimate_mount_count = || config.grants.layers()[0].grants.len();
    let mut arms = list_candidate_arms(config, estimate_mount_count).iter().copied();
    let arm = arms.find(|&arm| check_arm_available(&config.host, arm).is_ok())?;
    (arm != Arm::Bwrap).then(|| StageConfig::new(arm, net))
}

/// Calls `attempt` with the plan of each candidate arm that provides the guarantees, until it
/// returns anything but a [`HostError`]. Its second argument is the warning for a fallback to the
/// `landlock` arm.
pub(crate) fn try_each_arm<T>(
    config: &DispatchConfig,
    inputs: &DispatchInputs,
    mut attempt: impl FnMut(Plan, Option<Notice>) -> Result<T>,
) -> Result<T> {
    let create_plan = |arm| {
        check_arm_available(&config.host, arm)?;
        let plan = inputs.create_plan(arm, &config.waived, config.allows_emulation)?;
        check_mount_limit(&config.host, &plan).map(|()| plan)
    };
    if let Some(arm) = config.arm {
        return attempt(create_plan(arm)?, None);
    }

    // The exact mount count requires a plan, so compute it only if it could exceed the threshold.
    let path_count = inputs.effective_grants.list.len() + inputs.deny_plan.masks.len();
    let mut native_plan = None;
    let arms = list_candidate_arms(config, || {
        native_plan = (path_count > MAX_BWRAP_MOUNTS / 2).then(|| create_plan(Arm::Native));
        native_plan.iter().flatten().map(Plan::mount_count).sum()
    });
    let mut errors: Vec<(Arm, HostError)> = Vec::new();
    for &arm in arms {
        let fallback_warning = errors
            .iter()
            .find(|(failed_arm, _)| arm == Arm::Landlock && *failed_arm == Arm::Native)
            .map(|(_, error)| Notice::NoNamespaces(error.cause.clone()));
        let plan = native_plan.take_if(|_| arm == Arm::Native).unwrap_or_else(|| create_plan(arm));
        match plan.map_err(Error::from).and_then(|plan| attempt(plan, fallback_warning)) {
            Err(Error::Host(error)) => errors.push((arm, error)),
            result => return result,
        }
    }
    errors.sort_by_key(|&(arm, _)| arm as usize);
    // Prefer the probe's error: waiving a guarantee cannot help an arm that does not work at all.
    for (arm, error) in errors.iter_mut().filter(|(arm, _)| arm.has_namespaces()) {
        if let Err(Error::Host(probe_error)) = require_working_arm(&config.host, *arm) {
            *error = probe_error;
        }
    }
    Err(merge_host_errors(errors).into())
}

fn merge_host_errors(mut errors: Vec<(Arm, HostError)>) -> HostError {
    if errors.iter().all(|(_, error)| error.cause == errors[0].1.cause) {
        return errors.swap_remove(0).1;
    }
    let mut cause = String::from("no arm can enforce this policy on this host");
    let mut hints = Vec::new();
    for (arm, error) in errors {
        cause += &format!("\n  {arm}: {}", error.cause);
        for mut hint in error.hints {
            hint.text = format!("for {arm}, {}", hint.text);
            hints.push(hint);
        }
    }
    HostError::from_hints(cause, hints)
}
