//! Tests whether an arm works on this host, by building an empty jail with it.

use super::exhaustion::is_resource_exhaustion;
use super::job::Launch;
use super::launch::{launch_stage, start_command};
use super::{ChildFds, CommandOptions, DispatchInputs, FdSource};
use crate::error::{Error, Result};
use crate::host::{Arm, Guarantee, GuaranteeTable, Host, diagnose_failure};
use crate::pin::{CreatedDirectories, Pinned};
use crate::policy::Policy;

/// Fails unless `arm` can build a jail. The result is cached in `host`, except for resource
/// exhaustion, which is transient.
pub(crate) fn require_working_arm(host: &Host, arm: Arm) -> Result<()> {
    let cached_result = host.arm_probe_result(arm);
    if cached_result.get().is_none() {
        let _ = cached_result.set(match probe_arm(host, arm) {
            Ok(()) => Ok(()),
            Err(Error::Host(error)) => Err(error),
            Err(error) if is_resource_exhaustion(&error) => return Err(error),
            Err(error) => Err(diagnose_failure(host, arm, &error)),
        });
    }
    Ok(cached_result.get().cloned().unwrap_or(Ok(()))?)
}

/// Performs every step up to `execve`, which fails because the program is the directory `/`.
fn probe_arm(host: &Host, arm: Arm) -> Result<()> {
    let grants = Policy::new().cwd("/").freeze()?;
    let table = GuaranteeTable::new(host.kernel(), arm, &[]);
    let mut waived = Guarantee::ALL.to_vec();
    waived.retain(|&guarantee| table.get(guarantee).is_err());
    let inputs = DispatchInputs::new(host, None, None, grants.admit()?, None)?;
    let plan = inputs.create_plan(arm, &waived, false)?;
    let pinned = Pinned::new(plan, None, &[], &mut CreatedDirectories::default())?;
    let launch = Launch {
        options: &CommandOptions { argv: vec!["/".into()], ..CommandOptions::default() },
        child_fds: &ChildFds::new((0..3).map(|number| (number, &FdSource::Null)).collect())?,
        program: "/".into(),
        policy_env: Default::default(),
        run_id: None,
        cgroup: None,
        git_quarantine: None,
        checkpoint_session: Default::default(),
    };
    let mut jail = launch_stage(&inputs, &pinned, &launch, None, None, true, || ())?;
    match start_command(&inputs, &mut jail, &launch.program) {
        Ok(()) | Err(Error::CannotRun { .. }) => Ok(()),
        Err(error) => Err(error),
    }
}
