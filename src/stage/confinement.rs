//! Confines the stage: its last Landlock rules, its capabilities and its own ruleset.

use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::thread::{CapabilitySet, CapabilitySets};

use super::broker::{InlineBroker, InlineSetup};
use super::proc_writer::{ProcWriter, open_writable_procfs};
use crate::error::Context;
use crate::path::open_path_fd;
use crate::pin::Rulesets;
use crate::plan::JailLocalRule;
use crate::protocol::{Channel, Confinement, Job, StageFailure};
use crate::seccomp::build_command_filter;
use crate::sys::landlock::{add_rule, restrict_self};
use crate::sys::spawn::{PausedChild, Spawn};

/// The broker's descriptors and workers that are created before the stage applies Landlock.
pub(super) struct BrokerSetup {
    pub proc_writer: Option<ProcWriter>,
    /// The command's end of the socket that carries the seccomp listener.
    pub listener_sender: Option<OwnedFd>,
    /// The other end, for a broker with threads.
    pub listener_receiver: Option<Channel>,
    pub inline_broker: Option<InlineBroker>,
}

/// A spare that is confined before it has a job, with the process of its command.
pub(super) struct ConfinedSpare {
    confinement: Confinement,
    broker_setup: BrokerSetup,
    child: PausedChild,
}

impl ConfinedSpare {
    /// `fds` are the command's ruleset, and the stage's if it differs.
    #[cfg_attr(not(feature = "native"), expect(dead_code))]
    pub(super) fn new(
        confinement: Confinement,
        fds: Vec<OwnedFd>,
    ) -> Result<ConfinedSpare, StageFailure> {
        let mut fds = fds.into_iter();
        let rulesets = Rulesets { command: fds.next(), stage: fds.next(), exec_ruleset: None };
        let (mut broker_setup, ()) = confine_stage(&confinement, &rulesets, || Ok(()))?;
        let child = PausedChild::new(&Spawn {
            rulesets: &rulesets.list_command_layers(),
            filter: &build_command_filter(&confinement.seccomp),
            broker: broker_setup.listener_sender.take().as_ref().map(AsFd::as_fd),
            ..Spawn::default()
        })?;
        let server = broker_setup.inline_broker.take().map(InlineBroker::into_server);
        broker_setup.inline_broker = server.transpose()?.map(InlineBroker::Started);
        Ok(ConfinedSpare { confinement, broker_setup, child })
    }

    /// Fails if `job` needs any other restriction than those that the spare has applied.
    pub(super) fn accept_job(
        self,
        job: &Job,
        rulesets: &Rulesets,
    ) -> Result<(BrokerSetup, PausedChild), StageFailure> {
        let has_other_restriction =
            job.cgroup_name.is_some() || !rulesets.list_command_layers().is_empty();
        if job.confinement != self.confinement || has_other_restriction {
            Err(Errno::BADMSG).context("run a job whose restrictions differ from the spare's")?;
        }
        self.child.check_alive()?;
        Ok((self.broker_setup, self.child))
    }
}

/// Calls `open_cgroup` when the stage has no capabilities, and is not yet under Landlock.
pub(super) fn confine_stage<T>(
    confinement: &Confinement,
    rulesets: &Rulesets,
    open_cgroup: impl FnOnce() -> Result<T, StageFailure>,
) -> Result<(BrokerSetup, T), StageFailure> {
    if rulesets.command.is_none() && !confinement.handled.files().is_empty() {
        Err(Errno::BADMSG).context("receive the Landlock ruleset")?;
    }
    add_local_rules(confinement, rulesets)?;
    let seccomp = &confinement.seccomp;
    let procfs = seccomp.writes_process_settings.then(|| open_writable_procfs(seccomp));
    let procfs = procfs.transpose()?;
    // With a capability, root could clear a read-only flag even under Landlock.
    let none = CapabilitySet::empty();
    let none = CapabilitySets { effective: none, permitted: none, inheritable: none };
    rustix::thread::set_capabilities(None, none).context("drop the capabilities")?;
    let cgroup = open_cgroup()?;
    let proc_writer = procfs.map(|procfs| ProcWriter::new(confinement, rulesets, procfs));
    let mut proc_writer = proc_writer.transpose()?;
    let listener_socket = (!seccomp.features.is_empty()).then(Channel::pair);
    let listener_socket = listener_socket.transpose().context("create the broker's socket")?;
    let (mut listener_receiver, listener_sender) = listener_socket.unzip();
    let inline_receiver = listener_receiver.take_if(|_| seccomp.has_inline_broker());
    let inline_broker = inline_receiver.map(|listener_receiver| {
        let (proc_writer, seccomp) = (proc_writer.take(), *seccomp);
        InlineBroker::Pending(InlineSetup { listener_receiver, proc_writer, seccomp })
    });
    // The command gets the same rules as a nested layer, which denies it `ptrace` access to the
    // stage.
    if let Some(ruleset) = rulesets.stage.as_ref().or(rulesets.command.as_ref()) {
        restrict_self(ruleset).context("apply the Landlock ruleset")?;
    }
    Ok((BrokerSetup { proc_writer, listener_sender, listener_receiver, inline_broker }, cgroup))
}

fn add_local_rules(confinement: &Confinement, rulesets: &Rulesets) -> Result<(), StageFailure> {
    let open = |path: &str| open_path_fd(path.as_ref()).map(|(handle, _)| handle);
    for rule in confinement.local_rules.iter().filter(|_| rulesets.command.is_some()) {
        let (path, mask) = rule.get_path_and_mask(&confinement.handled);
        match open(path) {
            // In a container this is a symlink into `/dev/pts`, which has its own rule.
            Err(Errno::LOOP) if *rule == JailLocalRule::Ptmx => Ok(()),
            object => object.and_then(|object| rulesets.allow(object, mask)),
        }
        .path_context("create a Landlock rule for", path.as_ref())?;
    }
    let (path, mask) = JailLocalRule::Proc.get_path_and_mask(&confinement.handled);
    let result = rulesets.stage.iter().try_for_each(|ruleset| add_rule(ruleset, open(path)?, mask));
    Ok(result.context("let the stage read /proc")?)
}
