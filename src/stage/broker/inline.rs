//! Serves a broker from the stage's event loop, so that the jail starts with no extra thread.
//!
//! It is only for process settings: every other trapped open continues in the kernel. A handler can
//! therefore block only on a page fault in the caller's memory, and the command's filter refuses a
//! userfaultfd that could delay one.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::io::Errno;

use super::workers::WORKER_TIME_SLICE;
use super::{Broker, PrivateFiles};
use crate::error::Context;
use crate::plan::SeccompConfig;
use crate::protocol::{BrokerJob, Channel, StageFailure};
use crate::stage::proc_writer::ProcWriter;
use crate::sys::process::set_time_slice;
use crate::sys::seccomp::Listener;

/// The part of an inline broker that must exist before the command starts.
pub(in crate::stage) struct InlineSetup {
    pub listener_receiver: Channel,
    pub proc_writer: Option<ProcWriter>,
    pub seccomp: SeccompConfig,
}

pub(in crate::stage) struct InlineServer {
    broker: Arc<Broker>,
    listener: Listener,
}

pub(in crate::stage) enum InlineBroker {
    Pending(InlineSetup),
    Started(InlineServer),
}

impl InlineBroker {
    /// The command's process must have installed its filter.
    pub(in crate::stage) fn into_server(self) -> Result<InlineServer, StageFailure> {
        match self {
            InlineBroker::Pending(setup) => setup.start_server(),
            InlineBroker::Started(server) => Ok(server),
        }
    }
}

impl InlineSetup {
    fn start_server(self) -> Result<InlineServer, StageFailure> {
        // It shortens the interval in which a signal can interrupt a trapped system call. The
        // command does not inherit it.
        let _ = set_time_slice(WORKER_TIME_SLICE);
        let received = self.listener_receiver.receive_bytes(&mut [0]);
        let listener = received.and_then(|(_, mut fds)| fds.pop().ok_or(Errno::BADMSG));
        let listener = Listener::new(listener.context("receive the seccomp listener")?);
        let private_files =
            PrivateFiles { temp_dir: None, ptys: None, proc_writer: self.proc_writer };
        let job = BrokerJob::default();
        let broker = Broker::new(job, None, None, None, private_files, self.seccomp)?;
        Ok(InlineServer { broker, listener })
    }
}

impl InlineServer {
    /// Handles one notification. Call it only when the descriptor is readable.
    pub(in crate::stage) fn serve_notification(&self) -> rustix::io::Result<()> {
        match self.listener.receive() {
            Ok(notification) => {
                while self.broker.handle_notification(&self.listener, &notification).is_err() {}
                Ok(())
            }
            // A signal has interrupted the caller.
            Err(Errno::NOENT | Errno::INTR) => Ok(()),
            Err(errno) => Err(errno),
        }
    }
}

impl AsFd for InlineServer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}
