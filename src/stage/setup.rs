//! The stage's setup, from its first restrictions to the start of the command.

use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;

use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::DumpableBehavior;

use super::broker::{Broker, CheckpointClient, PrivateFiles};
use super::confinement::{BrokerSetup, ConfinedSpare, confine_stage};
use super::limits::{JailCgroup, LimitMonitor, compute_rlimits};
use super::ptys::PtyClient;
use super::{init, network, outputs};
use crate::access::Rights;
use crate::error::Context;
use crate::path::{DEV_NULL, ParentDirCache, open_no_symlinks_with_mode};
use crate::pin::Rulesets;
use crate::plan::{BrokerFeatures, MountKind};
use crate::policy::git::OperationSnapshot;
use crate::protocol::{
    Channel, Job, StageConfig, StageEvent, StageFailure, StageRequest, receive_job,
};
use crate::seccomp::{build_base_filter, build_command_filter};
use crate::sys::spawn::{Executable, PausedChild, Spawn};

/// A stage that has received its job.
pub(crate) struct Stage {
    pub job: Job,
    pub rulesets: Rulesets,
    /// The command's descriptors, each with its number in the command.
    pub child_fds: Vec<(OwnedFd, RawFd)>,
    pub output_parents: Vec<OwnedFd>,
    pub mounter_socket: Option<OwnedFd>,
    relay_channel: Option<OwnedFd>,
    checkpoint: Option<CheckpointClient>,
    pub(super) ptys: Option<PtyClient>,
    cgroup_directory: Option<OwnedFd>,
    umask: u32,
    /// A pidfd of the supervisor or of bwrap. The jail is killed when that process exits.
    pub supervisor_pidfd: Option<OwnedFd>,
}

impl Stage {
    /// Returns `None` if the engine has closed the channel. `umask` is the inherited one.
    pub(crate) fn wait_for_job(
        channel: &Channel,
        defers_restrictions: bool,
        umask: u32,
    ) -> Result<Option<Stage>, StageFailure> {
        let Some((mut job, fds)) = receive_job(channel).context("receive the job")? else {
            return Ok(None);
        };
        if defers_restrictions
            && !job.confinement.seccomp.features.contains(BrokerFeatures::EXPLAIN)
        {
            let action = "run a job without `explain` in a stage that was spawned for one";
            return Err(Errno::BADMSG).context(action).map_err(Into::into);
        }
        let checkpoint = job.checkpoint.take().zip(fds.checkpoint_socket.zip(fds.checkpoint_lease));
        if checkpoint.is_some()
            != job.confinement.seccomp.features.contains(BrokerFeatures::CHECKPOINT)
        {
            return Err(Errno::BADMSG)
                .context("receive the checkpoint's descriptors")
                .map_err(Into::into);
        }
        Ok(Some(Stage {
            checkpoint: checkpoint
                .map(|(scope, (socket, lease))| CheckpointClient::new(scope, socket, lease)),
            rulesets: Rulesets {
                command: fds.command_ruleset,
                stage: fds.stage_ruleset,
                exec_ruleset: fds.exec_ruleset,
            },
            child_fds: fds.child_fds,
            output_parents: fds.output_parents,
            mounter_socket: fds.mounter_socket,
            relay_channel: fds.relay_channel,
            cgroup_directory: fds.cgroup,
            supervisor_pidfd: fds.supervisor_pidfd,
            ptys: None,
            umask,
            job,
        }))
    }

    /// Runs the job. The jail's mounts must have been verified.
    pub(super) fn run(
        mut self,
        channel: &Channel,
        spare: Option<ConfinedSpare>,
    ) -> Result<(), StageFailure> {
        self.allow_copied_files()?;
        self.open_null_fds()?;
        self.create_private_files()?;
        // The engine has a snapshot too, and reports a git directory that cannot be opened.
        let git_operations =
            self.job.git_quarantine.take().and_then(|spec| OperationSnapshot::new(spec).ok());
        let outputs = outputs::prepare_outputs(&mut self)?;
        let (broker_setup, paused_child, cgroup) = match spare {
            Some(spare) => {
                let (broker_setup, child) = spare.accept_job(&self.job, &self.rulesets)?;
                (broker_setup, Some(child), None)
            }
            None => {
                let open_cgroup = || open_cgroup(&self.job, self.cgroup_directory.take());
                let (broker_setup, cgroup) =
                    confine_stage(&self.job.confinement, &self.rulesets, open_cgroup)?;
                (broker_setup, None, cgroup)
            }
        };
        let BrokerSetup { proc_writer, listener_sender, listener_receiver, inline_broker } =
            broker_setup;
        let (cwd, seccomp) = (&self.job.command.cwd, self.job.confinement.seccomp);
        rustix::process::chdir(cwd).path_context("enter the working directory", cwd)?;
        let child_fds = self.child_fds.iter().map(|(fd, _)| fd.as_fd());
        let mut monitor = LimitMonitor::start(&self.job, cgroup, child_fds)?;
        let relay = self.job.network.as_ref().zip(self.relay_channel.take());
        let interceptor = relay.map(|(job, fd)| network::connect_to_relay(job, fd.into()));
        let interceptor = interceptor.transpose().context("connect to the network relay")?;
        let features = seccomp.features;
        let interceptor = match interceptor.filter(|_| features.contains(BrokerFeatures::NETWORK)) {
            None if features.contains(BrokerFeatures::LOOPBACK) => {
                Some(network::create_loopback()?)
            }
            interceptor => interceptor,
        };
        let broker = self.job.broker.take().map(|broker_job| {
            Broker::new(
                broker_job,
                outputs,
                self.checkpoint.take(),
                interceptor,
                PrivateFiles {
                    temp_dir: self.job.temp_dir.take().map(|spec| spec.path),
                    ptys: self.ptys.take(),
                    proc_writer,
                },
                seccomp,
            )
        });
        let broker = broker.transpose()?;
        if let Some((broker, listener_receiver)) = broker.as_ref().zip(listener_receiver) {
            broker.start(listener_receiver)?;
            // Without a free descriptor number, the kernel would silently drop the listener in
            // transit.
            let spare_fds = [(); 8].map(|()| channel.as_fd().try_clone_to_owned());
            spare_fds
                .into_iter()
                .try_for_each(|fd| fd.map(drop))
                .context("reserve 8 file descriptors for the broker")?;
        }

        monitor.removes_cgroup = true;
        channel.send(&StageEvent::Ready, &[]).context("send an event to the engine")?;
        let request = channel.receive().context("receive a request from the engine")?;
        let Some((StageRequest::Start { umask }, _)) = request else { return Ok(()) };
        self.umask = umask.unwrap_or(self.umask);
        broker.iter().for_each(|broker| broker.set_initial_umask(self.umask));
        init::drain_pending_signals();
        let command = self.spawn_command(paused_child, listener_sender, monitor.cgroup())?;
        broker.iter().for_each(|broker| broker.mark_started());

        // The stage's copies would keep the command's pipes from reaching end of file.
        let terminal = self
            .child_fds
            .into_iter()
            .map(|(fd, _)| fd)
            .take(3)
            .find(|fd| rustix::termios::isatty(fd));
        let (timeout, limits) = (self.job.command.timeout, self.job.command.limits);
        drop((self.job, self.rulesets));
        init::Init {
            channel,
            command,
            broker,
            terminal,
            limits,
            monitor,
            git_operations,
            inline_broker,
            supervisor_pidfd: self.supervisor_pidfd,
        }
        .run(timeout)
    }

    fn open_null_fds(&mut self) -> Result<(), StageFailure> {
        for &number in &self.job.command.null_fds {
            let null = rustix::fs::open(DEV_NULL, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
            self.child_fds.push((null.context("open /dev/null")?, number));
        }
        Ok(())
    }

    fn create_private_files(&self) -> Result<(), StageFailure> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        for (path, text) in &self.job.private_files {
            let create = || {
                let file =
                    open_no_symlinks_with_mode(CWD, path.as_ref(), flags, Mode::RUSR | Mode::WUSR)?;
                File::from(file).write_all(text.as_encoded_bytes())
            };
            create().path_context("create", path.as_ref())?;
        }
        Ok(())
    }

    fn allow_copied_files(&self) -> Result<(), StageFailure> {
        let copies =
            self.job.mounts.iter().filter(|mount| matches!(mount.kind, MountKind::Copy { .. }));
        let (mut parent_cache, read_mask) =
            (ParentDirCache::default(), self.job.confinement.handled.mask(Rights::READ, false));
        for copy in copies {
            (parent_cache.open(&copy.target))
                .and_then(|(file, _)| self.rulesets.allow(file, read_mask))
                .path_context("create a Landlock rule for", &copy.target)?;
        }
        Ok(())
    }

    fn spawn_command(
        &self,
        paused_child: Option<PausedChild>,
        broker: Option<OwnedFd>,
        cgroup: Option<&JailCgroup>,
    ) -> Result<rustix::process::Pid, StageFailure> {
        let command = &self.job.command;
        let c_string =
            |text: &OsString| CString::new(text.clone().into_vec()).map_err(|_| Errno::INVAL);
        let c_strings =
            |strings: &[OsString]| strings.iter().map(c_string).collect::<Result<Vec<_>, _>>();
        let program =
            c_string(&command.program.clone().into()).context("encode the program's name")?;
        let spawn = Spawn {
            argv: &c_strings(&command.argv).context("encode the arguments")?,
            env: &c_strings(&command.env).context("encode the environment")?,
            fds: self.child_fds.iter().map(|(fd, number)| (fd.as_fd(), *number)).collect(),
            group: command.group,
            limits: &compute_rlimits(&self.job),
            cgroup: cgroup.map(|cgroup| cgroup.member_list.as_fd()),
            umask: Some(self.umask),
            // With no pid namespace, nothing else kills the command if the supervisor is killed
            // too.
            dies_with_parent: !self.job.confinement.seccomp.has_namespaces,
            ..Spawn::default()
        };
        let executable = Executable::Named(&program);
        let process = match paused_child {
            Some(child) => child.start(&spawn, executable),
            None => Spawn {
                rulesets: &self.rulesets.list_command_layers(),
                filter: &build_command_filter(&self.job.confinement.seccomp),
                broker: broker.as_ref().map(AsFd::as_fd),
                ..spawn
            }
            .start(executable),
        };
        Ok(process?.pid)
    }
}

fn open_cgroup(job: &Job, directory: Option<OwnedFd>) -> Result<Option<JailCgroup>, StageFailure> {
    Ok(match (directory, job.cgroup_name.clone()) {
        (Some(directory), Some(name)) => {
            Some(JailCgroup::open(directory, name, job.confinement.handled)?)
        }
        (None, None) => None,
        _ => Err(Errno::BADMSG).context("receive the jail's cgroup")?,
    })
}

/// Applies the restrictions common to all jails, and clears the umask. Returns the previous umask.
pub(super) fn apply_base_restrictions(config: StageConfig) -> Result<u32, StageFailure> {
    // Nothing in the jail may trace this process, or read its memory and descriptors.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
        .context("make the stage non-dumpable")?;
    rustix::thread::set_no_new_privs(true).context("set no_new_privs")?;
    clear_bounding_set()?;
    let filter = build_base_filter(config.defers_restrictions, config.arm.has_namespaces());
    crate::sys::seccomp::install_filter(&filter).context("install the seccomp filter")?;
    Ok(rustix::process::umask(Mode::empty()).bits())
}

fn clear_bounding_set() -> Result<(), StageFailure> {
    use caps::{CapSet, Capability};
    // Clearing it needs `CAP_SETPCAP`. Without that capability the set can stay, because
    // `no_new_privs` is set.
    let result =
        caps::has_cap(None, CapSet::Effective, Capability::CAP_SETPCAP).and_then(|has_setpcap| {
            if has_setpcap { caps::clear(None, CapSet::Bounding) } else { Ok(()) }
        });
    result.map_err(|_| Errno::PERM).context("clear the capability bounding set").map_err(Into::into)
}
