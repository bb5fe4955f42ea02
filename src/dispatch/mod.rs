//! The pipeline of one dispatch: re-gate, plan, pin, launch, journal, start.

mod arm_selection;
mod baseline_retry;
mod checkpoint;
mod child_fds;
mod config;
mod exhaustion;
mod failure;
mod git_guard;
mod idle_stage;
mod inputs;
mod jail_view;
mod job;
mod launch;
mod limits;
mod lookup;
mod options;
mod pending;
mod private_home;
mod probe;
mod program;
mod run;
mod variables;

pub(crate) use arm_selection::{predict_stage_config, try_each_arm};
pub(crate) use child_fds::{ChildFds, FdSource};
pub(crate) use config::DispatchConfig;
pub use config::Step;
pub(crate) use failure::{from_stage_failure, jail_killed_error};
pub(crate) use inputs::{DispatchInputs, create_guard};
pub(crate) use jail_view::{JailView, Location};
pub(crate) use limits::get_memory_mechanism;
pub(crate) use options::CommandOptions;
pub use pending::PendingDispatch;
pub(crate) use probe::require_working_arm;
pub(crate) use program::{ProgramFormat, read_program_format};
pub(crate) use run::Run;

use self::baseline_retry::retry_on_replaced_baseline;
use self::exhaustion::is_resource_exhaustion;
use self::git_guard::GitOperationGuard;
use self::idle_stage::IdleStage;
use self::job::Launch;
use self::launch::{launch_stage, start_command};
use self::lookup::find_program;
use self::run::RunResources;
use crate::arm::Jail;
use crate::egress::PreparedRelay;
use crate::error::{Context, Error, HostError, Result};
use crate::host::Arm;
use crate::journal::{Begin, Event, RunRecorder};
use crate::pin::{CreatedDirectories, Pinned, PreparedRulesets};
use crate::plan::Plan;
use crate::regate::Admitted;

/// Builds a jail and starts the command in it.
pub(crate) fn start_run(
    pending: PendingDispatch,
    options: &CommandOptions,
    child_fds: &ChildFds,
) -> Result<Run> {
    let PendingDispatch { ref config, mut idle_stage, admitted, _reservation } = pending;
    let recorder = RunRecorder::new(config.journal.clone())?;
    let refuse = |error| recorder.record_refusal(Some(&config.grants), error);
    let admitted = admitted.map_err(refuse)?;
    config.notify_step(Step::Admitted);
    let git_guard = GitOperationGuard::new(config, &admitted).map_err(refuse)?;
    let (mut inputs, mut launch) =
        prepare_launch(config, admitted, options, child_fds, &recorder.id).map_err(refuse)?;
    launch.git_quarantine = git_guard.as_ref().map(GitOperationGuard::get_spec);

    let mut created = CreatedDirectories::default();
    let mut view = None;
    let set_up = |inputs: &DispatchInputs| {
        try_each_arm(config, inputs, |plan, fallback_warning| {
            let mut idle_stage =
                idle_stage.take().and_then(|stage| stage.prepare_for_plan(config, &plan, &launch));
            let rulesets = idle_stage.as_mut().and_then(|stage| stage.spare.rulesets.take());
            let relay = plan
                .relay
                .as_ref()
                .map(|relay| {
                    PreparedRelay::new(
                        relay,
                        config.grants.network_rules().clone(),
                        recorder.clone(),
                    )
                })
                .transpose()?;
            let pinned = pin_plan(config, plan, rulesets, child_fds, &mut created)?;
            let warnings = fallback_warning.into_iter().chain(inputs.list_warnings(&pinned.plan));
            let warnings: Vec<_> = warnings.collect();
            // With no journal, warning or step callback, `Start` is sent with the job to save one
            // round trip. Not to bwrap: its failure is retried, so it must not have started anything.
            // Nor with a relay, which must be listening before the command starts.
            let start_without_ack = !recorder.is_recording()
                && warnings.is_empty()
                && config.on_step.is_none()
                && pinned.plan.arm() != Arm::Bwrap
                && relay.is_none();
            if options.explain {
                view = Some(JailView::for_launch(inputs, &pinned.plan, &launch)?);
            }
            let jail = build_jail(
                config,
                inputs,
                &pinned,
                &launch,
                relay.as_ref(),
                idle_stage,
                start_without_ack,
            )?;
            let relay = relay.map(PreparedRelay::start).transpose()?;
            config.notify_step(Step::Ready);
            if !start_without_ack {
                recorder.record(|| list_start_events(inputs, &pinned, &launch, &created))?;
                warnings.iter().for_each(|warning| config.emit_warning(warning));
            }
            Ok((jail, relay, pinned.retained))
        })
    };
    let result = recorder.prepare_sync_during(|| retry_on_replaced_baseline(&mut inputs, set_up));
    let (jail, relay, retained_pins) =
        result.map_err(|error| record_late_refusal(&recorder, &inputs, &created, error))?;

    let sync_result = recorder.sync();
    let (program, checkpoint_session) = (launch.program, launch.checkpoint_session.take());
    let mut run = Run::new(
        jail,
        RunResources { cgroup: launch.cgroup, checkpoint_session, relay, retained_pins, git_guard },
        recorder,
    );
    run.view = view;
    if let Err(error) = sync_result.and_then(|()| start_command(&inputs, &mut run.jail, &program)) {
        return Err(run.abort(error));
    }
    // Refill last, because spawning a stage would compete with this jail's setup for CPU time.
    if let Some(stage_config) = predict_stage_config(config, config.grants.net()) {
        config.stage_pool.refill(&config.host, stage_config);
    }
    Ok(run)
}

/// Reads the filesystem state that every arm needs, and looks up the program.
fn prepare_launch<'a, 'b>(
    config: &'a DispatchConfig,
    admitted: Admitted,
    options: &'b CommandOptions,
    child_fds: &'b ChildFds,
    run_id: &'b str,
) -> Result<(DispatchInputs<'a>, Launch<'b>)> {
    let (journal, cwd) = (config.journal.as_ref(), options.cwd.as_deref());
    let read_inputs = |admitted| {
        DispatchInputs::new(&config.host, journal, config.checkpoint.as_ref(), admitted, cwd)
    };
    let mut inputs = read_inputs(admitted)?;
    if checkpoint::create_exposed_store(&inputs)? {
        inputs = read_inputs(inputs.admitted)?;
    }
    inputs.check_cwd()?;
    inputs.add_command(options, &child_fds.fds());
    inputs.deny_plan.add_inherited_fds(&child_fds.fds());
    let policy_env = config.grants.build_environment(options.caller_env.as_deref());
    let search_path = options.get_variable(&policy_env, "PATH");
    let (program, traces) = find_program(&inputs, &options.argv[0], search_path)?;
    inputs.traces.extend(traces);
    checkpoint::record_absent_grants(&inputs)?;
    if options.blocks_signals {
        nix::sys::signal::SigSet::all().thread_block().context("block signals")?;
    }
    let cgroup = limits::create_cgroup(&inputs, &options.limits, run_id);
    inputs.limits_processes = options.limits.processes.is_some() && cgroup.is_none();
    Ok((
        inputs,
        Launch {
            options,
            child_fds,
            program,
            policy_env,
            run_id: Some(run_id),
            cgroup,
            git_quarantine: None,
            checkpoint_session: Default::default(),
        },
    ))
}

fn pin_plan(
    config: &DispatchConfig,
    plan: Plan,
    rulesets: Option<PreparedRulesets>,
    child_fds: &ChildFds,
    created: &mut CreatedDirectories,
) -> Result<Pinned> {
    config.notify_step(Step::Planned);
    // A probe doubles the start-up time, so an arm is normally assumed to work until it fails. But
    // no directory may be created on a host that cannot enforce the policy.
    if plan.pins.iter().any(|pin| pin.expected_stat.is_none()) {
        require_working_arm(&config.host, plan.arm())?;
    }
    let pinned = Pinned::new(plan, rulesets, &child_fds.fds(), created)?;
    config.notify_step(Step::Pinned);
    Ok(pinned)
}

/// Launches the stage. A failure that another arm might avoid is returned as [`Error::Host`].
fn build_jail(
    config: &DispatchConfig,
    inputs: &DispatchInputs,
    pinned: &Pinned,
    launch: &Launch,
    relay: Option<&PreparedRelay>,
    idle_stage: Option<IdleStage>,
    start_without_ack: bool,
) -> Result<Jail> {
    private_home::link_home_grants(inputs)?;
    let arm = pinned.plan.arm();
    let on_spawned = || config.notify_step(Step::Launched);
    match launch_stage(inputs, pinned, launch, relay, idle_stage, start_without_ack, on_spawned) {
        Ok(jail) => {
            let _ = config.host.arm_probe_result(arm).set(Ok(()));
            Ok(jail)
        }
        Err(error @ Error::Os { .. }) if !is_resource_exhaustion(&error) => {
            require_working_arm(&config.host, arm)?;
            // bwrap has limitations that depend on the paths, and the next arm may not.
            let hint = Arm::Native.to_hint("create the same mounts without bwrap");
            Err(if arm == Arm::Bwrap {
                HostError::new(error.message(), hint).into()
            } else {
                error
            })
        }
        Err(error) => Err(error),
    }
}

/// Returns the journal events from `run.begin` to `exec`.
fn list_start_events(
    inputs: &DispatchInputs,
    pinned: &Pinned,
    launch: &Launch,
    created: &CreatedDirectories,
) -> Vec<Event> {
    let mut begin = pinned.plan.begin_event(&inputs.admitted.grants);
    begin.limits =
        limits::describe_limits(&launch.options.limits, &pinned.plan, launch.cgroup.is_some());
    let mut events = vec![begin.into()];
    events.extend(inputs.effective_grants.events.iter().cloned());
    events.extend(pinned.list_events(created));
    let (program, argv) = (launch.program.clone(), launch.options.build_argv());
    events.push(Event::Exec { program, argv, cwd: inputs.cwd.clone() });
    events
}

/// Records a refusal that may follow a pin, with `fs.created` for each write grant that was
/// created: those directories remain. Returns `error`.
fn record_late_refusal(
    recorder: &RunRecorder,
    inputs: &DispatchInputs,
    created: &CreatedDirectories,
    error: Error,
) -> Error {
    let list_events = || {
        let grants = inputs.effective_grants.list.iter();
        let created_events = grants
            .filter(|grant| grant.stat.is_none() && created.contains(&grant.path))
            .map(|grant| Event::Created { access: grant.access, judged: grant.path.clone() });
        std::iter::once(Begin::for_grants(&inputs.admitted.grants).into()).chain(created_events)
    };
    if let Err(journal_error) = recorder.record(list_events) {
        tracing::error!("{journal_error}");
    }
    recorder.record_refusal(None, error)
}
