//! Spawns the stage of each arm. An arm executes a plan, and makes no policy decisions.

#[cfg(feature = "bwrap")]
mod bwrap;
mod controller;
mod jail;
mod mounter;
mod pool;
mod prediction;

use std::ffi::{CString, OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub use controller::JailController;
pub(crate) use controller::is_disconnected;
pub(crate) use jail::Jail;

pub(crate) use mounter::Mounter;
pub(crate) use pool::{Spare, StagePool};
pub(crate) use prediction::SparePlan;

use crate::error::{Context, Error, HostError, Result};
use crate::host::{Arm, Host};
use crate::pin::Pinned;
pub(crate) use crate::protocol::StageConfig;
use crate::protocol::{Channel, format_stage_args, is_arm_built};
use crate::sys::spawn::{Executable, Process, Spawn, SpawnPhase};

pub(crate) fn require_arm_built(arm: Arm) -> Result<(), HostError> {
    let hint = || format!("build pinfold with the Cargo feature `{arm}`");
    is_arm_built(arm)
        .then_some(())
        .ok_or_else(|| HostError::new(format!("this build has no {arm} arm"), hint()))
}

/// Spawns the stage for the plan in `pinned`.
pub(crate) fn spawn_stage(host: &Host, pinned: &Pinned) -> Result<Jail> {
    match StageConfig::for_plan(&pinned.plan) {
        #[cfg(feature = "bwrap")]
        config if config.arm == Arm::Bwrap => bwrap::spawn_bwrap(host, config, pinned),
        config => spawn_idle_stage(host, config),
    }
}

/// Spawns a stage that builds its own jail when it receives its job.
pub(crate) fn spawn_idle_stage(host: &Host, config: StageConfig) -> Result<Jail> {
    let (channel, stage_end) = Channel::pair().context("create the stage's channel")?;
    match spawn_helper(
        host,
        format_stage_args(config, stage_end.as_raw_fd()),
        stage_end.as_fd(),
        Some(config.arm),
    )? {
        Ok(process) => Ok(Jail::new(config, channel, process)),
        Err((SpawnPhase::Clone, errno)) if config.arm.has_namespaces() => {
            Err(Error::os("start a process in a new user namespace", errno))
        }
        Err((_, errno)) => Err(errno).path_context("start the helper", &host.stage()?.path),
    }
}

/// Starts the stage's executable with `channel`, in the namespaces that a stage of `arm` needs.
fn spawn_helper(
    host: &Host,
    arguments: impl Iterator<Item = OsString>,
    channel: BorrowedFd,
    arm: Option<Arm>,
) -> Result<Result<Process, (SpawnPhase, rustix::io::Errno)>> {
    let (stage, dev_null) = (host.stage()?, host.dev_null()?);
    let env = join_library_path(host.extra_libraries(true)?)
        .map(|path| [OsStr::new("LD_LIBRARY_PATH"), &path].join("=".as_ref()));
    let spawn = Spawn {
        argv: &to_c_strings(std::iter::once("pinfold".into()).chain(arguments)),
        env: &to_c_strings(env),
        fds: vec![(dev_null, 0), (dev_null, 1), (dev_null, 2), keep_fd_number(channel)],
        block_all_signals: true,
        ..Spawn::default()
    };
    let spawn = match arm {
        #[cfg(feature = "native")]
        Some(Arm::Native) => add_namespaces(spawn),
        _ => spawn,
    };
    Ok(spawn.start(Executable::Pinned(stage.fd.as_fd())))
}

fn keep_fd_number(fd: BorrowedFd) -> (BorrowedFd, i32) {
    (fd, fd.as_raw_fd())
}

/// The inputs are numbers, options and paths that the kernel has resolved, so none contains a NUL.
fn to_c_strings(strings: impl IntoIterator<Item = OsString>) -> Vec<CString> {
    strings.into_iter().map(|string| CString::new(string.as_bytes()).unwrap_or_default()).collect()
}

/// Returns the stage's `LD_LIBRARY_PATH`: the directories that contain `libraries`.
/// A stage inherits no environment.
fn join_library_path<'a>(libraries: impl Iterator<Item = &'a PathBuf>) -> Option<OsString> {
    let joined = std::env::join_paths(libraries.filter_map(|library| library.parent()));
    joined.ok().filter(|path| !path.is_empty())
}

/// Adds only the namespaces that `clone` must create, since the engine blocks meanwhile. The stage
/// creates the others.
#[cfg(feature = "native")]
fn add_namespaces(spawn: Spawn) -> Spawn {
    use rustix::thread::CapabilitySet as Capability;
    Spawn {
        namespaces: libc::CLONE_NEWUSER | libc::CLONE_NEWPID,
        capabilities: &[
            Capability::SYS_ADMIN,
            Capability::NET_ADMIN,
            Capability::SETPCAP,
            Capability::DAC_OVERRIDE,
        ],
        ..spawn
    }
}
