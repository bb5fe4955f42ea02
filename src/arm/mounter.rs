//! Spawns the mounter for a jail that has mounts and deferred outputs.

use std::os::fd::{AsFd, AsRawFd};

use rustix::process::{Signal, pidfd_send_signal};

use super::spawn_helper;
use crate::error::{Context, Result};
use crate::host::Host;
use crate::plan::Output;
use crate::protocol::Channel;
use crate::protocol::format_mounter_args;
use crate::sys::spawn::Process;

/// Dropping it kills and reaps the process.
#[derive(Debug)]
pub(crate) struct Mounter(Process);

impl Mounter {
    /// Also returns the socket to pass to the stage. The mounter exits when that is closed.
    pub(crate) fn spawn(host: &Host, outputs: &[Output]) -> Result<(Mounter, Channel)> {
        let (channel, remote_end) = Channel::pair().context("create the mounter's socket")?;
        let arguments = format_mounter_args(remote_end.as_raw_fd());
        let result = spawn_helper(host, arguments, remote_end.as_fd(), None)?;
        let mounter = Mounter(result.map_err(|(_, errno)| errno).context("start the mounter")?);
        drop(remote_end);
        channel.send(&outputs, &[]).context("send the outputs to the mounter")?;
        Ok((mounter, channel))
    }
}

impl Drop for Mounter {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(&self.0.pidfd, Signal::KILL);
        self.0.reap();
    }
}
