//! The handle to a command that is running in a jail.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{ChildStderr, ChildStdin, ChildStdout};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use crate::access::Access;
use crate::arm::JailController;
use crate::diagnostics::{Explanation, RunReports};
use crate::dispatch::{DispatchConfig, Run, from_stage_failure, jail_killed_error};
use crate::error::{Context, Denial, Result, Rule};
use crate::journal::Event;
use crate::protocol::{ObservedAccess, StageEvent, StageRequest};
use crate::regate::Notice;
use crate::status::{ExitStatus, Output};

/// The most refusals of the git profile that one run warns of. The journal has the others.
const MAX_GIT_WARNINGS: usize = 20;

/// A running command, like [`std::process::Child`].
///
/// When the command exits, every other process in its jail is killed. Dropping the `Child` kills
/// them all, and so does the exit of the calling process. Its file descriptor is readable when
/// [`try_wait`](Child::try_wait) has an event to process.
///
/// The jail belongs to the process that started it. In a forked child, waiting and signalling fail,
/// and killing and dropping do nothing.
#[derive(Debug)]
pub struct Child {
    /// The command's standard input, if it is piped.
    pub stdin: Option<ChildStdin>,
    /// The command's standard output, if it is piped.
    pub stdout: Option<ChildStdout>,
    /// The command's standard error, if it is piped.
    pub stderr: Option<ChildStderr>,
    config: DispatchConfig,
    id: u32,
    controller: JailController,
    run: Option<Run>,
    status: Option<ExitStatus>,
    stop_signal: Option<i32>,
    git_warning_count: usize,
    discarded_path: Option<std::path::PathBuf>,
    reports: RunReports,
}

impl Child {
    pub(super) fn new(config: DispatchConfig, mut run: Run, pipes: [Option<OwnedFd>; 3]) -> Child {
        let [stdin, stdout, stderr] = pipes;
        Child {
            stdin: stdin.map(Into::into),
            stdout: stdout.map(Into::into),
            stderr: stderr.map(Into::into),
            config,
            id: run.jail.process.pid.as_raw_pid() as u32,
            controller: run.jail.create_controller(),
            reports: RunReports { view: run.view.take(), ..RunReports::default() },
            run: Some(run),
            status: None,
            stop_signal: None,
            git_warning_count: 0,
            discarded_path: None,
        }
    }

    /// Returns the pid of the caller's direct child: the stage, its supervisor or bwrap. The
    /// command is a descendant of that process, so use [`signal`](Child::signal) to signal it.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// Kills every process in the jail, without waiting.
    ///
    /// # Errors
    ///
    /// Currently never fails.
    pub fn kill(&mut self) -> Result<()> {
        if self.run.is_some() {
            self.controller.kill();
        }
        Ok(())
    }

    /// Sends `signal` to the command, if it is still running.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if `signal` is not a signal number, or the request cannot be
    /// sent.
    pub fn signal(&self, signal: i32) -> Result<()> {
        self.controller.signal(signal)
    }

    /// Forwards a signal that the caller received, unless it was sent to the caller's whole process
    /// group and has therefore already reached the command.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if `signal` is not a signal number, or the request cannot be
    /// sent.
    pub fn relay(&self, signal: i32) -> Result<()> {
        self.controller.relay(signal)
    }

    /// Returns the signal that stopped the command, if a wait has observed a stop since the last
    /// call.
    pub fn take_stop(&mut self) -> Option<i32> {
        self.stop_signal.take()
    }

    /// Continues a stopped command, like a shell's `fg` if `foreground` is true and `bg` otherwise.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if the request cannot be sent.
    pub fn resume(&self, foreground: bool) -> Result<()> {
        self.controller.send_request(&StageRequest::Resume { foreground })
    }

    /// Closes the command's stdin, and waits until every process in the jail has exited.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if the stage failed or was killed, so that the command's
    /// status is unknown. Also if the command succeeded, but the git profile refused a file after
    /// the command had closed it.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        self.stdin = None;
        while self.run.is_some() {
            self.handle_next_event()?;
        }
        self.status.ok_or_else(jail_killed_error)
    }

    /// Returns the command's status if it has exited, without waiting for it.
    ///
    /// # Errors
    ///
    /// The same as [`wait`](Child::wait).
    pub fn try_wait(&mut self) -> Result<Option<ExitStatus>> {
        while self.run.as_ref().is_some_and(|run| run.jail.has_pending_event()) {
            self.handle_next_event()?;
        }
        if self.run.is_some() { Ok(None) } else { self.wait().map(Some) }
    }

    /// Closes the command's stdin, reads its piped output to the end, and waits.
    ///
    /// # Errors
    ///
    /// The same as [`wait`](Child::wait), or an error from reading a pipe.
    pub fn wait_with_output(mut self) -> Result<Output> {
        self.stdin = None;
        let pipes = [self.stdout.take().map(OwnedFd::from), self.stderr.take().map(OwnedFd::from)];
        let mut pipes = pipes.map(|pipe| (pipe.map(io::PipeReader::from), Vec::new()));
        let (action, mut buffer) = ("read the command's output", [0; 32 << 10]);
        while pipes.iter().any(|(pipe, _)| pipe.is_some()) {
            let [stdout, stderr] = pipes.each_ref().map(|(pipe, _)| pipe.as_ref().map(AsFd::as_fd));
            let event_fd = self.run.is_some().then(|| self.controller.as_fd());
            let [stdout, stderr, has_event] =
                poll_readable([stdout, stderr, event_fd]).context(action)?;
            for ((pipe, output), is_ready) in pipes.iter_mut().zip([stdout, stderr]) {
                let Some(reader) = pipe.as_mut().filter(|_| is_ready) else { continue };
                match reader.read(&mut buffer).context(action)? {
                    0 => *pipe = None,
                    byte_count => output.extend(&buffer[..byte_count]),
                }
            }
            if has_event {
                self.handle_next_event()?;
            }
        }
        let [(_, stdout), (_, stderr)] = pipes;
        Ok(Output { status: self.wait()?, stdout, stderr })
    }

    /// Returns the denied accesses that the waits so far have received. Without
    /// [`explain`](super::Command::explain), it has only those that matched a deny.
    pub fn explanation(&self) -> Explanation {
        Explanation::new(&self.config.grants, &self.reports)
    }

    /// Returns a handle with which other threads can signal the command or kill the jail.
    pub fn controller(&self) -> JailController {
        self.controller.clone()
    }

    /// Blocks until the stage sends one event, and processes it.
    fn handle_next_event(&mut self) -> Result<()> {
        self.controller.owner.require_current().context("wait for the command")?;
        let Some(run) = &mut self.run else { return Ok(()) };
        match run.jail.receive_event() {
            Ok(Some(StageEvent::Exited { status, kill_cause })) => {
                let status = std::process::ExitStatus::from_raw(status);
                // No system call failed, so the command's success would be false.
                self.finish(match self.discarded_path.as_ref().filter(|_| status.success()) {
                    Some(path) => Err(rustix::io::Errno::ACCESS).path_context("store", path),
                    None => Ok(ExitStatus::with_kill_cause(status, kill_cause)),
                })
            }
            Ok(Some(StageEvent::WriteDiscarded(path))) => {
                self.discarded_path = Some(path);
                Ok(())
            }
            Ok(Some(StageEvent::Stopped(signal))) => {
                self.stop_signal = Some(signal);
                Ok(())
            }
            Ok(Some(StageEvent::Denied(access, path, rule))) => {
                let denial = Denial { access, path, rule };
                run.record(Event::from(&denial));
                // git reports only "Permission denied".
                if let Rule::Git { reason } = &denial.rule
                    && self.git_warning_count < MAX_GIT_WARNINGS
                {
                    self.git_warning_count += 1;
                    let notice = Notice::GitChangeRefused(denial.path.clone(), reason.clone());
                    self.config.emit_warning(&notice);
                }
                self.reports.denials.push(denial);
                Ok(())
            }
            Ok(Some(StageEvent::DenialsTruncated)) => {
                let reason = "too many denials: later ones are not recorded".into();
                run.record(Event::Gap { reason });
                self.reports.accesses.push(ObservedAccess::Truncated);
                Ok(())
            }
            Ok(Some(StageEvent::OutputPinned { path: judged, identity, is_created })) => {
                let (access, dev, ino) = (Access::Write, identity.dev, identity.ino);
                let created = is_created.then(|| Event::Created { access, judged: judged.clone() });
                for event in created.into_iter().chain([Event::Pinned { access, judged, dev, ino }])
                {
                    run.record(event);
                }
                Ok(())
            }
            Ok(Some(StageEvent::Observed(access))) => {
                self.reports.accesses.push(access);
                Ok(())
            }
            Ok(Some(StageEvent::Ready | StageEvent::Started)) => Ok(()),
            Ok(Some(StageEvent::Failed(failure))) => self.finish(Err(from_stage_failure(failure))),
            Ok(None) => self.finish(Err(jail_killed_error())),
            Err(error) => self.finish(Err(error)),
        }
    }

    fn finish(&mut self, outcome: Result<ExitStatus>) -> Result<()> {
        if let Some(run) = self.run.take() {
            let (outcome, relay_report) = run.finish(&self.config, outcome);
            self.reports.relay = relay_report;
            self.status = Some(outcome?);
        }
        Ok(())
    }
}

impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.controller.as_fd()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if !self.controller.owner.is_current() {
            std::mem::forget(self.run.take());
        }
        let _ = self.kill();
        while self.run.is_some() {
            if let Err(error) = self.handle_next_event() {
                tracing::error!("{error}");
            }
        }
    }
}

/// Waits until at least one of `fds` is readable, and returns the readiness of each.
fn poll_readable<const N: usize>(fds: [Option<BorrowedFd>; N]) -> rustix::io::Result<[bool; N]> {
    let mut poll_fds: Vec<_> =
        fds.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    retry_on_intr(|| poll(&mut poll_fds, None))?;
    let mut readiness = poll_fds.iter().map(|fd| !fd.revents().is_empty());
    Ok(fds.map(|fd| fd.is_some() && readiness.next() == Some(true)))
}
