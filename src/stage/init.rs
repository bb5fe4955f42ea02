//! The stage as the jail's init: it reaps children, forwards signals, enforces the timeout and the
//! memory limit, and kills the remaining processes.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::getpgid;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, WaitStatus, waitpid};

use super::broker::{Broker, InlineBroker};
use super::limits::{LimitMonitor, identify_kernel_kill};
use crate::error::Context;
use crate::policy::git::OperationSnapshot;
use crate::procfs::kill_descendants;
use crate::protocol::{Channel, Limits, StageEvent, StageFailure, StageRequest};
use crate::status::KillCause;
use crate::sys::process::{detach_tracee, discard_pending_signals, kill, peek_waitable_child};

pub(super) struct Init<'a> {
    pub channel: &'a Channel,
    pub command: Pid,
    pub broker: Option<Arc<Broker>>,
    pub inline_broker: Option<InlineBroker>,
    pub terminal: Option<OwnedFd>,
    pub limits: Limits,
    pub monitor: LimitMonitor,
    pub git_operations: Option<OperationSnapshot>,
    pub supervisor_pidfd: Option<OwnedFd>,
}

/// The stage blocks every signal, so each stays pending until it is read from a signalfd.
fn create_signalfd(signals: SigSet) -> nix::Result<SignalFd> {
    SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)
}

/// The stage is in the engine's process group, so a signal pending in the stage was sent to that
/// group. Discards the signals that were sent before the command started.
pub(super) fn drain_pending_signals() {
    // Renames the stage, because `pkill pinfold` would otherwise be mistaken for a signal to the
    // group.
    let _ = rustix::thread::set_name(c"jail-init");
    discard_pending_signals();
}

/// Consumes a pending `signal`, and returns whether the engine's process group received it. The
/// kernel signals newer members first, so the stage has it before the engine does.
fn take_group_signal(signal: i32) -> bool {
    // nix cannot represent a single real-time signal, but the engine reads them in the same order.
    let real_time_signals = || {
        let mut set = SigSet::all();
        Signal::iterator().for_each(|standard| set.remove(standard));
        set
    };
    let set = Signal::try_from(signal).map_or_else(|_| real_time_signals(), SigSet::from);
    matches!(create_signalfd(set).and_then(|signalfd| signalfd.read_signal()), Ok(Some(_)))
}

impl Init<'_> {
    pub(super) fn run(mut self, timeout: Option<Duration>) -> Result<(), StageFailure> {
        let exit_event =
            self.wait_for_command(timeout.and_then(|timeout| Instant::now().checked_add(timeout)));
        kill_descendants();
        self.broker.iter().for_each(|broker| broker.store_closed_files());
        // The engine repeats this and emits the warnings, unless it has been killed.
        self.git_operations.iter().for_each(|snapshot| drop(snapshot.quarantine_new_commands()));
        // This removes the cgroup.
        drop(self.monitor);
        let remaining_events = std::iter::from_fn(|| self.broker.as_ref()?.events.pop());
        for event in remaining_events.chain([exit_event?]) {
            self.channel.send(&event, &[]).context("send an event to the engine")?;
        }
        // The engine may have woken on this CPU, where the stage's exit would delay it.
        std::thread::yield_now();
        Ok(())
    }

    /// Runs the event loop until the command exits.
    fn wait_for_command(
        &mut self,
        mut deadline: Option<Instant>,
    ) -> Result<StageEvent, StageFailure> {
        let sigchld_fd = create_signalfd(Signal::SIGCHLD.into()).context("wait for the command")?;
        self.channel.send(&StageEvent::Started, &[]).context("send an event to the engine")?;
        let inline_server = self.inline_broker.take().map(InlineBroker::into_server).transpose()?;
        // Its descriptors are closed when the stage exits, which is after the exit is reported.
        let inline_server = std::mem::ManuallyDrop::new(inline_server);
        let mut inline_server = inline_server.as_ref();
        let (mut exceeded_limit, mut is_disconnected, mut stop_signal) = (None, false, None);
        let mut requested_signals = Vec::new();
        loop {
            // An engine that does not read the channel must not block the jail or delay its
            // timeout.
            let event_queue = self.broker.as_ref().map(|broker| &broker.events);
            let mut channel_flags = PollFlags::IN;
            channel_flags.set(
                PollFlags::OUT,
                stop_signal.is_some() || event_queue.is_some_and(|queue| queue.has_pending()),
            );
            let optional_fds =
                [self.supervisor_pidfd.as_ref().map(AsFd::as_fd), event_queue.map(AsFd::as_fd)];
            let mut fds = vec![
                PollFd::new(&sigchld_fd, PollFlags::IN),
                PollFd::new(self.channel, channel_flags),
            ];
            fds.extend(
                optional_fds
                    .into_iter()
                    .flatten()
                    .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)),
            );
            let listener_index = fds.len();
            fds.extend(inline_server.iter().map(|server| PollFd::new(server, PollFlags::IN)));
            fds.truncate(if is_disconnected { 1 } else { fds.len() });
            let remaining =
                deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            match poll(
                &mut fds,
                remaining.and_then(|remaining| Timespec::try_from(remaining).ok()).as_ref(),
            ) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => {
                    return Err(errno).context("wait for the command").map_err(Into::into);
                }
            }
            let revents = Vec::from_iter(fds.iter().map(PollFd::revents));
            let get_revents =
                |index: usize| revents.get(index).copied().unwrap_or(PollFlags::empty());

            // The listener hangs up once no process uses its filter.
            inline_server.take_if(|_| get_revents(listener_index).contains(PollFlags::HUP));
            if let Some(server) = &inline_server
                && get_revents(listener_index).contains(PollFlags::IN)
            {
                server.serve_notification().context("receive a seccomp notification")?;
            }

            while sigchld_fd.read_signal().is_ok_and(|signal| signal.is_some()) {}
            while let Some((pid, fatal_signal)) = peek_waitable_child() {
                // The evidence is gone once the command is reaped.
                let kernel_cause = fatal_signal
                    .filter(|signal| pid == self.command && !requested_signals.contains(signal))
                    .and_then(|signal| {
                        identify_kernel_kill(pid.as_raw_pid(), signal, &self.limits)
                    });
                let options = WaitOptions::NOHANG | WaitOptions::UNTRACED;
                let Ok(Some((_, status))) = waitpid(Some(pid), options) else { continue };
                match status.stopping_signal() {
                    // After `PTRACE_TRACEME` every signal is reported as a stop, so the stage
                    // detaches.
                    Some(signal) if detach_tracee(pid, signal).is_ok() => {}
                    _ if pid != self.command => {}
                    None => {
                        let kill_cause =
                            kernel_cause.or_else(|| self.find_kill_cause(status, exceeded_limit));
                        return Ok(StageEvent::Exited { status: status.as_raw(), kill_cause });
                    }
                    signal => stop_signal = signal,
                }
            }
            if self.supervisor_pidfd.is_some() && !get_revents(2).is_empty() {
                return Err(StageFailure::SupervisorKilled);
            }
            if get_revents(1).contains(PollFlags::OUT)
                && let Some(event) =
                    stop_signal.take().map(StageEvent::Stopped).or_else(|| event_queue?.pop())
            {
                let _ = self.channel.send(&event, &[]);
            }
            if get_revents(1).intersects(!PollFlags::OUT) {
                match self.channel.receive() {
                    Ok(Some((request, _))) => {
                        if let StageRequest::Signal(signal) | StageRequest::Relay(signal) = request
                            && !requested_signals.contains(&signal)
                        {
                            requested_signals.push(signal);
                        }
                        self.handle_request(request);
                    }
                    _ => is_disconnected = true,
                }
            }
            if deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
                exceeded_limit.get_or_insert(KillCause::Timeout);
            }
            if self.monitor.is_memory_exceeded() {
                exceeded_limit.get_or_insert(KillCause::Memory);
            }
            if is_disconnected || exceeded_limit.is_some() {
                self.handle_request(StageRequest::Signal(libc::SIGKILL));
            }
        }
    }

    /// `exceeded_limit` is the reason for which the stage has sent `SIGKILL`, if it has. The command
    /// may have exited first.
    fn find_kill_cause(
        &self,
        status: WaitStatus,
        exceeded_limit: Option<KillCause>,
    ) -> Option<KillCause> {
        let is_killed = status.terminating_signal() == Some(libc::SIGKILL);
        // A cgroup's processes are killed one at a time, so the command can see a child die first.
        let is_out_of_memory = status.exit_status() != Some(0) && self.monitor.is_memory_exceeded();
        exceeded_limit.filter(|_| is_killed).or(is_out_of_memory.then_some(KillCause::Memory))
    }

    fn handle_request(&self, request: StageRequest) {
        let command = self.command.as_raw_pid();
        let pgid = || getpgid(Some(nix::unistd::Pid::from_raw(command))).ok();
        let is_group_leader = || pgid().is_some_and(|pgid| pgid.as_raw() == command);
        let shares_group = || pgid() == getpgid(None).ok();
        let _ = match request {
            StageRequest::Start { .. } => Ok(()),
            StageRequest::Signal(signal) => kill(command, signal),
            StageRequest::Relay(signal) => match take_group_signal(signal) {
                true if shares_group() => Ok(()),
                true if is_group_leader() => kill(-command, signal),
                _ => kill(command, signal),
            },
            StageRequest::Resume { foreground } if is_group_leader() => {
                if let Some(terminal) = self.terminal.as_ref().filter(|_| foreground) {
                    let _ = rustix::termios::tcsetpgrp(terminal, self.command);
                }
                kill(-command, libc::SIGCONT)
            }
            StageRequest::Resume { .. } if take_group_signal(libc::SIGCONT) && shares_group() => {
                Ok(())
            }
            StageRequest::Resume { .. } => kill(command, libc::SIGCONT),
        };
    }
}
