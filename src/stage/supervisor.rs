//! The supervisor of the Landlock arm, which has no namespaces.
//!
//! Without a pid namespace, the kernel neither kills the jail when its stage dies nor removes its
//! temporary files. The stage is therefore the child of an unconfined supervisor, and each kills
//! the jail if the other dies.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::fs::{Mode, OFlags, fchmod, mkdir, mkdirat, open, openat, symlinkat};
use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitOptions, getpid, getppid, pidfd_open, set_child_subreaper,
    set_parent_process_death_signal, setsid, waitpid,
};

use super::ptys::{PtyClient, serve_ptys};
use super::setup::Stage;
use crate::error::{Context, Result};
use crate::plan::{BrokerFeatures, JailLocalRule};
use crate::procfs::kill_descendants;
use crate::protocol::{Channel, RunTempDir, StageFailure, TempDirSpec};
use crate::sys::process::fork_stage;

/// Forks the stage before it calls `wait_for_job`, so that the fork does not delay the command.
pub(crate) fn run_supervised(
    wait_for_job: impl FnOnce() -> Result<Option<Stage>, StageFailure>,
    channel: &Channel,
) -> Result<(), StageFailure> {
    become_subreaper()?;
    let supervisor_pid = getpid();
    let pidfd = pidfd_open(supervisor_pid, PidfdFlags::empty())
        .context("open a pidfd of the supervisor")?;
    // `Channel::pair` would close one end in the forked stage.
    let (client_end, server_end) = UnixStream::pair().context("create the supervisor's socket")?;
    let [client_end, server_end] =
        [client_end, server_end].map(|end| Channel::from(OwnedFd::from(end)));
    if let Some(stage_pid) = fork_stage().context("start the stage")? {
        drop((pidfd, client_end));
        supervise_stage(stage_pid, server_end);
        return Ok(());
    }
    drop(server_end);
    become_subreaper()?;
    // An idle stage dies with its supervisor. One that has a job must outlive it, to kill the jail.
    let set_death_signal =
        |signal| set_parent_process_death_signal(signal).context("set the parent-death signal");
    set_death_signal(Some(Signal::KILL))?;
    if getppid() != Some(supervisor_pid) {
        return Ok(());
    }
    let Some(mut stage) = wait_for_job()? else { return Ok(()) };
    set_death_signal(None)?;
    stage.supervisor_pidfd = Some(pidfd);
    client_end.send(&stage.job.temp_dir, &[]).map_err(|_| StageFailure::SupervisorKilled)?;
    if let Some(spec) = &stage.job.temp_dir {
        match create_temp_dir(spec, &stage) {
            Err(_) if spec.is_optional => stage.job.temp_dir = None,
            result => result?,
        }
    }
    // With a grant on `/dev/pts`, the command opens ptys itself.
    let needs_ptys = stage.job.confinement.seccomp.features.contains(BrokerFeatures::PRIVATE_FILES)
        && !stage.job.confinement.local_rules.contains(&JailLocalRule::Ptmx);
    stage.ptys = needs_ptys.then_some(client_end).map(PtyClient::new);
    stage.run(channel, None)
}

fn become_subreaper() -> Result<()> {
    set_child_subreaper(Some(getpid())).context("become a child subreaper")
}

/// Returns once the jail has ended and its temporary directory is removed.
fn supervise_stage(stage_pid: Pid, stage_channel: Channel) {
    // The supervisor must survive a `SIGKILL` to the engine's process group, in order to clean up.
    // It leaves the session too: otherwise the stage's exit could orphan that group, and the kernel
    // sends `SIGHUP` to a newly orphaned group that has a stopped member.
    let _ = setsid();
    let message = stage_channel.receive::<Option<TempDirSpec>>().ok().flatten();
    let _temp_dir = message.and_then(|(spec, _)| spec).map(|spec| RunTempDir(spec.path));
    // This returns when the stage closes its end. After a failure, the broker's requests fail too.
    let _ = serve_ptys(stage_channel);
    let _ = retry_on_intr(|| waitpid(Some(stage_pid), WaitOptions::empty()));
    kill_descendants();
}

fn create_temp_dir(
    TempDirSpec { path, rights, home_symlinks, .. }: &TempDirSpec,
    stage: &Stage,
) -> Result<()> {
    let operation = "create the run's temporary directory";
    mkdir(path, Mode::RWXU).path_context(operation, path)?;
    let populate = || {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let dir = open(path, flags, Mode::empty())?;
        if let Some(home_symlinks) = home_symlinks {
            mkdirat(&dir, TempDirSpec::HOME_NAME, Mode::RWXU)?;
            let home_dir = openat(&dir, TempDirSpec::HOME_NAME, flags, Mode::empty())?;
            home_symlinks
                .iter()
                .try_for_each(|(name, target)| symlinkat(target, &home_dir, name))?;
            // Read-only, since a file that replaced one of these symlinks would be lost with
            // the directory.
            fchmod(home_dir, Mode::RUSR | Mode::XUSR)?;
        }
        stage.rulesets.allow_exec_beneath(&dir)?;
        stage.rulesets.allow(dir, stage.job.confinement.handled.mask(*rights, true))
    };
    populate().path_context(operation, path)
}
