//! Sends requests to a running jail and shuts it down, from any thread.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use rustix::process::{Pid, Signal, kill_process, pidfd_send_signal};

use crate::error::{Context, Result};
use crate::fork::Owner;
use crate::host::Arm;
use crate::procfs::read_children;
use crate::protocol::{Channel, StageRequest};
use crate::sys::spawn::Process;

/// A cloneable handle that signals or kills a jail while another thread waits for its
/// [`Child`](crate::Child). Its methods do nothing once the jail has exited. Its file descriptor is
/// the `Child`'s.
#[derive(Clone, Debug)]
pub struct JailController {
    pub(crate) owner: Owner,
    pub(super) channel: Arc<Channel>,
    pub(super) process: Weak<Process>,
    pub(super) arm: Arm,
}

impl JailController {
    /// Sends `signal` to the command, if it is still running.
    ///
    /// # Errors
    ///
    /// The same as [`Child::signal`](crate::Child::signal).
    pub fn signal(&self, signal: i32) -> Result<()> {
        self.send_request(&StageRequest::Signal(validate_signal(signal)?))
    }

    pub(crate) fn relay(&self, signal: i32) -> Result<()> {
        self.send_request(&StageRequest::Relay(validate_signal(signal)?))
    }

    pub(crate) fn send_request(&self, request: &StageRequest) -> Result<()> {
        match self.owner.require_current().and_then(|()| self.channel.send(request, &[])) {
            Err(error) if is_disconnected(&error) => Ok(()),
            result => result.context("signal the command"),
        }
    }

    /// Kills every process in the jail, without blocking. It does nothing in a forked child of the
    /// process that started the jail.
    pub fn kill(&self) {
        // The stage's remaining events can still be received.
        if self.owner.is_current() {
            self.shut_down_channel(Shutdown::Write);
        }
    }

    /// The stage kills the jail when it reads end of file. It may be stopped, so this also sends
    /// `SIGCONT`.
    pub(super) fn shut_down_channel(&self, direction: Shutdown) {
        let _ = shutdown(&self.channel, direction);
        let Some(process) = self.process.upgrade() else { return };
        // Except on `native`, the stage is a child of `process`. A reaped process's pid can be
        // reused, so the list is valid only if the signal then shows that `process` still exists.
        let pid = process.pid.as_raw_pid();
        let children = (self.arm != Arm::Native).then(|| read_children(pid, pid)).flatten();
        if pidfd_send_signal(&process.pidfd, Signal::CONT).is_ok() {
            for pid in children.into_iter().flatten().filter_map(Pid::from_raw) {
                let _ = kill_process(pid, Signal::CONT);
            }
        }
    }
}

impl AsFd for JailController {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

/// Whether a send failed because the stage has closed its end of the channel.
pub(crate) fn is_disconnected(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
}

fn validate_signal(signal: i32) -> Result<i32> {
    match (0..=libc::SIGRTMAX()).contains(&signal) {
        true => Ok(signal),
        false => Err(Errno::INVAL).context(&format!("send signal {signal}")),
    }
}
