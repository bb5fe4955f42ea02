//! The engine's side of one jail's save requests.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use foldhash::{HashMap, HashSet};
use rustix::fs::CWD;
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};

use super::format::EntryIndex;
use super::history::is_canonical;
use super::lease::spawn_thread;
use super::{Change, Recording};
use crate::error::{Context, Result};
use crate::path::{Identity, Stat, join_nonempty};
use crate::protocol::{Channel, CheckpointScope, SaveRequest};

/// A thread that serves one broker until the jail ends, or until this is dropped.
#[derive(Debug)]
pub(crate) struct Session {
    recording: Recording,
    channel: Arc<Channel>,
    thread: Option<JoinHandle<HashSet<EntryIndex>>>,
}

struct Server {
    recording: Recording,
    scope: CheckpointScope,
    /// The outermost granted directories, as they were when the jail was built.
    root_identities: HashMap<PathBuf, Identity>,
    touched_entries: HashSet<EntryIndex>,
}

impl Session {
    /// Also returns the stage's descriptors: its end of the socket, and the checkpoint's lease.
    pub(crate) fn start(
        recording: &Recording,
        scope: &CheckpointScope,
    ) -> Result<(Session, [OwnedFd; 2])> {
        let is_outermost = |root: &&Path| {
            root.parent()
                .and_then(|parent| scope.find(parent))
                .is_none_or(|(_, is_covered)| !is_covered)
        };
        let identify = |root: &Path| {
            let stat = Stat::at(CWD, root).ok().filter(|stat| stat.file_type.is_dir())?;
            Some((root.to_owned(), stat.id))
        };
        let server = Server {
            recording: recording.clone(),
            scope: scope.clone(),
            root_identities: scope.roots().filter(is_outermost).filter_map(identify).collect(),
            touched_entries: HashSet::default(),
        };
        let start = || -> io::Result<_> {
            let (channel, stage_socket) = Channel::pair()?;
            let (channel, lease) = (Arc::new(channel), recording.duplicate_lock_fd()?);
            let server_channel = channel.clone();
            let thread = Some(spawn_thread(move || server.serve(&server_channel))?);
            Ok((Session { recording: recording.clone(), channel, thread }, [stage_socket, lease]))
        };
        start().context("start recording the command's changes")
    }

    /// The changes that no earlier session has returned. The jail must have ended.
    pub(crate) fn take_changes(mut self) -> Result<Vec<Change>> {
        let changes = self.stop().map(|entries| self.recording.take_changes(entries));
        changes.unwrap_or(Ok(Vec::new())).context("list the command's changes")
    }

    fn stop(&mut self) -> Option<HashSet<EntryIndex>> {
        let _ = shutdown(&*self.channel, Shutdown::Both);
        self.thread.take()?.join().ok()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Server {
    fn serve(mut self, channel: &Channel) -> HashSet<EntryIndex> {
        while let Ok(Some((request, fds))) = channel.receive() {
            let errno =
                self.handle_request(request, &fds).err().map_or(0, |error| to_errno(&error));
            // Once the command resumes, a descriptor open for writing would cause `ETXTBSY`.
            drop(fds);
            if channel.send(&errno, &[]).is_err() {
                break;
            }
        }
        // From here on the broker fails each change, instead of waiting for a reply.
        let _ = shutdown(channel, Shutdown::Both);
        self.touched_entries
    }

    fn handle_request(&mut self, mut request: SaveRequest, fds: &[OwnedFd]) -> io::Result<()> {
        let mut covered_count = 0;
        for path in &mut request.paths {
            if let Some(host_path) = self.find_host_path(path.as_ref())? {
                *path = host_path.into();
                covered_count += 1;
            }
        }
        let mutation = request.decode(fds.first().map(AsFd::as_fd)).ok_or(Errno::INVAL)?;
        match covered_count {
            // Outside the write grants, the kernel refuses the change.
            0 => Ok(()),
            // An inode outside the scope could be changed or freed with no request. The mount arms
            // give the same error, because the two paths are on different mounts.
            count if count < request.paths.len() => Err(Errno::XDEV.into()),
            _ => self.recording.record_and_track(mutation, Some(&mut self.touched_entries)),
        }
    }

    /// The path beneath a write grant that corresponds to the jail's `path`, if there is one.
    fn find_host_path(&self, path: &Path) -> io::Result<Option<PathBuf>> {
        if self.scope.is_excluded(path.as_os_str()) || !is_canonical(path) {
            return Ok(None);
        }
        let read_identity = |path: &Path| Stat::at(CWD, path).ok().map(|stat| stat.id);
        let host_path = match self.scope.find(path) {
            Some(_) => Some(path.to_owned()),
            // A Landlock rule follows its inode to a second mount, or through a rename.
            None => path.ancestors().find_map(|ancestor| {
                let id = read_identity(ancestor)?;
                let (root, _) = self.root_identities.iter().find(|(_, root_id)| **root_id == id)?;
                Some(join_nonempty(root, path.strip_prefix(ancestor).ok()?))
            }),
        };
        // If another process has moved the grant, its path would save some other directory.
        let is_moved = |root: &Path| {
            self.root_identities.get(root).is_some_and(|&id| read_identity(root) != Some(id))
        };
        match host_path
            .as_ref()
            .is_some_and(|path| self.scope.list_candidate_ancestors(path).any(is_moved))
        {
            true => Err(Errno::STALE.into()),
            false => Ok(host_path),
        }
    }
}

fn to_errno(error: &io::Error) -> i32 {
    let errno = Errno::from_io_error(error).unwrap_or(match error.kind() {
        io::ErrorKind::QuotaExceeded => Errno::DQUOT,
        io::ErrorKind::PermissionDenied => Errno::ACCESS,
        io::ErrorKind::ResourceBusy => Errno::BUSY,
        io::ErrorKind::Unsupported => Errno::OPNOTSUPP,
        io::ErrorKind::ReadOnlyFilesystem => Errno::ROFS,
        _ => Errno::IO,
    });
    errno.raw_os_error()
}
