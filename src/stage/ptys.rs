//! The ptys of a jail that shares the host's `/dev/pts`.
//!
//! A Landlock rule on `/dev/pts` would cover the host's terminals, and a rule cannot be added for a
//! pty that is created later. The unconfined supervisor therefore creates each pty, and reopens only
//! those that it created. The broker's own ruleset needs no access to any.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use crate::path::{Identity, Stat, proc_fd_path};
use crate::protocol::Channel;
use crate::sys::pty::open_slave_path;

/// The open flags that a request can set.
const ALLOWED_FLAGS: OFlags = OFlags::ACCMODE
    .union(OFlags::NONBLOCK)
    .union(OFlags::APPEND)
    .union(OFlags::SYNC)
    .union(OFlags::PATH);

#[derive(Serialize, Deserialize)]
struct OpenRequest {
    /// With `None`, the request is for the master of a new pty.
    slave: Option<Identity>,
    flags: u32,
}

/// An errno, or success with one descriptor. A slave that is not the jail's is `ENOENT`.
type OpenReply = std::result::Result<(), i32>;

/// The broker's end of the channel to the supervisor.
pub(super) struct PtyClient(Mutex<Channel>);

impl PtyClient {
    pub(super) fn new(channel: Channel) -> PtyClient {
        PtyClient(Mutex::new(channel))
    }

    pub(super) fn open_master(&self, flags: OFlags) -> Result<OwnedFd> {
        self.send_request(None, flags)
    }

    /// Returns `None` unless `slave` belongs to a pty from [`open_master`](Self::open_master).
    pub(super) fn open_slave(&self, slave: Identity, flags: OFlags) -> Result<Option<OwnedFd>> {
        match self.send_request(Some(slave), flags) {
            Err(Errno::NOENT) => Ok(None),
            result => result.map(Some),
        }
    }

    fn send_request(&self, slave: Option<Identity>, flags: OFlags) -> Result<OwnedFd> {
        let channel = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let to_errno = |error| Errno::from_io_error(&error).unwrap_or(Errno::IO);
        channel.send(&OpenRequest { slave, flags: flags.bits() }, &[]).map_err(to_errno)?;
        let reply = channel.receive::<OpenReply>();
        channel.receive::<()>().map_err(to_errno)?;
        let (reply, mut fds) = reply.map_err(to_errno)?.ok_or(Errno::IO)?;
        reply.map_err(Errno::from_raw_os_error)?;
        fds.pop().ok_or(Errno::IO)
    }
}

/// Serves a [`PtyClient`] until it closes `channel`.
pub(super) fn serve_ptys(channel: Channel) -> io::Result<()> {
    let mut slaves = Vec::new();
    while let Some((request, _)) = channel.receive()? {
        match open_pty(&mut slaves, request) {
            Ok(file) => channel.send(&OpenReply::Ok(()), &[file.as_fd()])?,
            Err(errno) => channel.send(&OpenReply::Err(errno.raw_os_error()), &[])?,
        }
        // Confirms that this process has closed its descriptor, which would delay a hangup.
        channel.send(&(), &[])?;
    }
    Ok(())
}

/// `slaves` has an `O_PATH` descriptor for each of the jail's ptys. A slave is reopened only through
/// that descriptor, because a later pty of the host can reuse its name and inode number.
fn open_pty(slaves: &mut Vec<(Identity, OwnedFd)>, request: OpenRequest) -> Result<OwnedFd> {
    let flags = OFlags::from_bits_retain(request.flags) & ALLOWED_FLAGS;
    let flags = flags | OFlags::NOCTTY | OFlags::CLOEXEC;
    // The kernel unlinks a slave when its master is closed.
    slaves.retain(|(_, handle)| Stat::of(handle).is_ok_and(|stat| stat.nlink > 0));
    if let Some(requested) = request.slave {
        let (_, handle) = slaves.iter().find(|(id, _)| *id == requested).ok_or(Errno::NOENT)?;
        return rustix::fs::open(proc_fd_path(handle), flags, Mode::empty());
    }
    let master = rustix::fs::open("/dev/ptmx", flags, Mode::empty())?;
    let handle = open_slave_path(&master)?;
    slaves.push((Stat::of(&handle)?.id, handle));
    Ok(master)
}
