//! Spawns a stage, sends it its job, and has it start the command.

use std::os::fd::AsFd;
use std::path::Path;

use super::DispatchInputs;
use super::checkpoint::start_session;
use super::exhaustion::{add_limit_context, is_resource_exhaustion};
use super::failure::{early_exit_error, from_stage_failure, jail_killed_error};
use super::idle_stage::IdleStage;
use super::job::{Launch, build_job};
use super::lookup::cannot_run_error;
use crate::arm::{Jail, Mounter, Spare, StageConfig, is_disconnected, spawn_stage};
use crate::egress::PreparedRelay;
use crate::error::{Context, Result};
use crate::host::Arm;
use crate::pin::{Pinned, read_ctime_clock, replaced_grant_error};
use crate::procfs::read_umask;
use crate::protocol::{self, JobFds, MountTree, StageEvent, StageFailure};
use crate::sys::spawn::SpawnPhase;

/// How many times bwrap is spawned again after it failed while a pinned path was changing.
const MAX_BWRAP_RETRIES: usize = 16;

/// Sends the job to `idle_stage`, or to a new stage if that is incompatible with the plan, and
/// waits until the stage is ready. With `start_without_ack`, `Start` is sent along with the job.
pub(super) fn launch_stage(
    inputs: &DispatchInputs,
    pinned: &Pinned,
    launch: &Launch,
    relay: Option<&PreparedRelay>,
    idle_stage: Option<IdleStage>,
    start_without_ack: bool,
    on_spawned: impl Fn(),
) -> Result<Jail> {
    let stage_config = StageConfig::for_plan(&pinned.plan);
    let mut idle_stage = idle_stage.filter(|idle| idle.is_compatible_with(pinned));
    let mut retries_left = MAX_BWRAP_RETRIES;
    // Returns `None` if the launch is to be retried.
    let mut try_launch = || {
        let launch_time = read_ctime_clock();
        let IdleStage { spare: Spare { mut jail, plan: predicted, .. }, pool } =
            match idle_stage.take() {
                Some(idle_stage) => idle_stage,
                None => IdleStage::new(spawn_stage(inputs.host, pinned)?),
            };
        on_spawned();
        let is_pooled = pool.is_some();
        send_job(inputs, pinned, launch, relay, &mut jail, is_pooled, start_without_ack)?;
        match jail.receive_event()? {
            Some(StageEvent::Ready) => Ok(Some(jail)),
            // The host may have changed since the mounts were created, so a new stage decides.
            _ if let Some((pool, predicted)) = pool.zip(predicted) => {
                pool.record_miss(&predicted);
                Ok(None)
            }
            Some(StageEvent::Failed(StageFailure::Replaced(pin_index))) => {
                Err(replaced_grant_error(&pinned.plan.pins[pin_index]))
            }
            Some(StageEvent::Failed(failure)) => Err(from_stage_failure(failure)),
            // A pooled stage that died while idle has started nothing.
            None if is_pooled => Ok(None),
            _ => {
                let stderr = jail.read_bwrap_stderr();
                let error = early_exit_error(inputs.host, pinned, &stderr);
                if stage_config.arm != Arm::Bwrap {
                    return Err(error);
                }
                // bwrap mounts by path, so a rename makes it fail even if it has been reverted.
                pinned.find_replaced_grant().map_or(Ok(()), Err)?;
                // bwrap reports each of its own failures, so empty stderr means that it was killed.
                if retries_left == 0
                    || stderr.is_empty()
                    || is_resource_exhaustion(&error)
                    || !pinned.has_path_changed_since(launch_time)
                {
                    return Err(error);
                }
                retries_left -= 1;
                Ok(None)
            }
        }
    };
    loop {
        let attempt = try_launch().map_err(|error| add_limit_context(stage_config.arm, error));
        if let Some(jail) = attempt? {
            return Ok(jail);
        }
    }
}

fn send_job(
    inputs: &DispatchInputs,
    pinned: &Pinned,
    launch: &Launch,
    relay: Option<&PreparedRelay>,
    jail: &mut Jail,
    is_pooled: bool,
    start_without_ack: bool,
) -> Result<()> {
    let build_tree = || MountTree::new(&pinned.plan, pinned.identities.iter().copied()).into();
    let has_mounts = pinned.plan.arm().has_namespaces();
    let result = if has_mounts { jail.send_mounts(build_tree) } else { Ok(()) };
    let spawn_mounter = || Mounter::spawn(inputs.host, &pinned.plan.deferred.outputs);
    let mounter_socket;
    (jail.mounter, mounter_socket) =
        pinned.plan.needs_mounter().then(spawn_mounter).transpose()?.unzip();

    let mut job = build_job(inputs, pinned, launch);
    job.network = relay.map(|relay| relay.job.clone());
    jail.set_cleanup_directory(job.temp_dir.as_ref());
    let checkpoint_fds = start_session(inputs, launch, &mut job)?;
    let rulesets = &pinned.rulesets;
    let fds = JobFds {
        command_ruleset: rulesets.command.as_ref().filter(|_| !jail.is_confined).map(AsFd::as_fd),
        stage_ruleset: rulesets.stage.as_ref().filter(|_| !jail.is_confined).map(AsFd::as_fd),
        exec_ruleset: rulesets.exec_ruleset.as_ref().map(AsFd::as_fd),
        supervisor_pidfd: (pinned.plan.arm() == Arm::Bwrap).then(|| jail.process.pidfd.as_fd()),
        relay_channel: relay.map(|relay| relay.stage_fd.as_fd()),
        mounter_socket: mounter_socket.as_ref().map(AsFd::as_fd),
        checkpoint_socket: checkpoint_fds.as_ref().map(|[socket, _]| socket.as_fd()),
        checkpoint_lease: checkpoint_fds.as_ref().map(|[_, lease]| lease.as_fd()),
        cgroup: launch.cgroup.as_ref().map(AsFd::as_fd),
        output_parents: pinned.output_parents.iter().map(AsFd::as_fd).collect(),
        child_fds: launch.child_fds.fds().into_iter().zip(launch.child_fds.numbers()).collect(),
    };
    let result = result.and_then(|()| protocol::send_job(&jail.channel, &job, fds));
    // This read is slow, so it overlaps the stage's setup.
    jail.umask = is_pooled.then(read_umask).transpose().context("read the umask")?;
    match result.and_then(|()| if start_without_ack { jail.send_start() } else { Ok(()) }) {
        // A stage that has exited may have sent the reason, which the next receive returns.
        Err(error) if is_disconnected(&error) => Ok(()),
        result => result.context("send the job to the stage"),
    }
}

/// Requests that the stage start the command, and waits until `program` has been executed.
pub(super) fn start_command(
    inputs: &DispatchInputs,
    jail: &mut Jail,
    program: &Path,
) -> Result<()> {
    // If the stage has exited, the receive reports it.
    let _ = jail.send_start();
    match jail.receive_event()? {
        Some(StageEvent::Started) => Ok(()),
        Some(StageEvent::Failed(StageFailure::Spawn(SpawnPhase::Exec, errno))) => {
            Err(cannot_run_error(inputs, program, errno))
        }
        Some(StageEvent::Failed(failure)) => {
            Err(add_limit_context(jail.config.arm, from_stage_failure(failure)))
        }
        _ => Err(jail_killed_error()),
    }
}
