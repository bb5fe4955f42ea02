//! The broker's side of a checkpoint: before each change, it waits for the engine to save the
//! previous state.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use rustix::io::Errno;

use super::lock;
use crate::checker::{Mutation, MutationRecorder};
use crate::protocol::{Channel, CheckpointScope, SaveRequest};

#[derive(Debug)]
pub(in crate::stage) struct CheckpointClient {
    scope: CheckpointScope,
    channel: Mutex<Channel>,
    /// Keeps a rollback from starting while the jail of a killed engine can still write.
    _lease: OwnedFd,
}

impl CheckpointClient {
    pub(in crate::stage) fn new(
        scope: CheckpointScope,
        socket: OwnedFd,
        lease: OwnedFd,
    ) -> CheckpointClient {
        CheckpointClient { scope, channel: Mutex::new(socket.into()), _lease: lease }
    }
}

impl MutationRecorder for CheckpointClient {
    fn record(&self, mutation: Mutation) -> io::Result<()> {
        // Renaming a jail-private directory would move a grant beneath it to an excluded path.
        if let Mutation::Rename { from, to, .. } = mutation
            && [from, to].iter().any(|path| {
                self.scope.is_excluded(path.as_os_str())
                    && self.scope.roots().any(|root| root.starts_with(path))
            })
        {
            return Err(Errno::BUSY.into());
        }
        let (request, fd) = SaveRequest::encode(mutation);
        if request.paths.iter().all(|path| self.scope.is_excluded(path)) {
            return Ok(());
        }
        let channel = lock(&self.channel);
        match channel.send(&request, fd.as_slice()).and_then(|()| channel.receive()) {
            Ok(Some((0, _))) => Ok(()),
            Ok(Some((errno, _))) => Err(io::Error::from_raw_os_error(errno)),
            // The engine has exited.
            Ok(None) | Err(_) => Err(Errno::IO.into()),
        }
    }
}
