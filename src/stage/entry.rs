//! The entry point of a process that was started as a stage or a mounter.

use std::sync::atomic::Ordering::Relaxed;

use nix::sys::signal::SigSet;

use super::mounter::serve_mount_requests;
use super::mounts::verify_mounts;
use super::setup::{Stage, apply_base_restrictions};
use crate::error::Context;
use crate::host::{Arm, IS_STAGE_CAPABLE, LIST_LIBRARIES_ROLE, STAGE_FLAG, print_loaded_libraries};
use crate::protocol::{
    Channel, HelperRole, MountTree, PROTOCOL_VERSION, SetupRequest, StageConfig, StageEvent,
    StageFailure, parse_helper_args,
};
use crate::sys::process::{close_all_except, is_set_id};

/// Lets this executable serve as the stage of its own jails. Call it first in `main`, before any
/// thread is spawned. In a process that was started as a stage it does not return.
///
/// A program that cannot call it, such as a test, sets a [helper](crate::Sandbox::helper).
pub fn init() {
    IS_STAGE_CAPABLE.store(true, Relaxed);
    let mut args = std::env::args_os().skip(1);
    if args.next().is_none_or(|first| first != STAGE_FLAG) {
        return;
    }
    let args: Vec<_> = args.map(|arg| arg.into_string().unwrap_or_default()).collect();
    if args == [LIST_LIBRARIES_ROLE] {
        std::process::exit(print_loaded_libraries().is_err().into());
    }
    // A stage runs any command that it receives, so it must have no privilege that its caller lacks.
    let parsed = parse_helper_args(&args).filter(|_| !is_set_id());
    let Some((role, channel)) =
        parsed.and_then(|(role, fd)| Some((role, close_all_except(fd).ok()?)))
    else {
        eprintln!("pinfold: {STAGE_FLAG} is only for the jails of pinfold {PROTOCOL_VERSION}");
        std::process::exit(125);
    };
    let channel = Channel::from(channel);
    let HelperRole::Stage(config) = role else {
        std::process::exit(serve_mount_requests(&channel).is_err().into())
    };
    if let Err(failure) = run_stage(config, &channel) {
        let _ = channel.send(&StageEvent::Failed(failure), &[]);
    }
    std::process::exit(0)
}

/// The `main` of the `pinfold-stage` executable.
#[cfg(feature = "stage")]
#[doc(hidden)]
pub fn run_stage_executable() -> ! {
    init();
    eprintln!(
        "pinfold-stage {PROTOCOL_VERSION} serves only as a sandbox's helper, not as its wrapper"
    );
    std::process::exit(125)
}

fn run_stage(config: StageConfig, channel: &Channel) -> Result<(), StageFailure> {
    // bwrap unblocks SIGCHLD.
    SigSet::all().thread_block().context("block signals")?;
    #[cfg(feature = "native")]
    let (mut network, mounts) = (config.arm == Arm::Native)
        .then(|| super::namespaces::prepare_namespaces(config))
        .transpose()?
        .unzip();
    let umask = apply_base_restrictions(config)?;
    let wait_for_job = || Stage::wait_for_job(channel, config.defers_restrictions, umask);
    if config.arm == Arm::Landlock {
        return super::supervisor::run_supervised(wait_for_job, channel);
    }

    let Some((tree, _)) = channel.receive::<MountTree>().context("receive the mounts")? else {
        return Ok(());
    };
    #[cfg(feature = "native")]
    mounts.into_iter().try_for_each(|mounts| super::mounts::enter_mount_tree(&tree, mounts))?;
    let receive_request = || channel.receive().context("receive a request from the engine");
    #[cfg_attr(not(feature = "native"), expect(unused_mut))]
    let (mut request, mut spare) = (receive_request()?, None);
    #[cfg(feature = "native")]
    if let Some((SetupRequest::Confine(confinement), fds)) = request {
        network.take().map(|network| network.enter(&confinement)).transpose()?;
        spare = Some(super::confinement::ConfinedSpare::new(confinement, fds)?);
        request = receive_request()?;
    }
    let Some((SetupRequest::VerifyMounts, _)) = request else { return Ok(()) };
    verify_mounts(&tree)?;
    drop(tree);
    let Some(stage) = wait_for_job()? else { return Ok(()) };
    #[cfg(feature = "native")]
    if config.arm == Arm::Native {
        network.map(|network| network.enter(&stage.job.confinement)).transpose()?;
        if super::limits::get_rlimit_process_count(&stage.job).is_some() {
            super::namespaces::wait_for_joined_threads();
        }
    }
    stage.run(channel, spare)
}
