//! A checkpoint in a store.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use super::archive::{Archive, read_header, sync_files};
use super::format::{Header, Phase, Status};
use super::lease::{Lease, is_leased, read_status};
use super::rollback::roll_back;
use super::seal::seal_archive;
use super::store::REMOVING_EXTENSION;
use super::{Diff, RollbackOptions, RollbackOutcome, Store, is_out_of_space};
use crate::error::{Context, PolicyError, Result};
use crate::path::path_from_bytes;

/// Long enough for the jail of a killed engine to end.
const LEASE_TIMEOUT: Duration = Duration::from_secs(3);

/// The life cycle state of a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// A process is recording changes in it.
    Recording,
    /// Its recording has ended, and it can be rolled back.
    Recorded,
    /// A rollback is in progress or was interrupted. Rolling back again completes it.
    RollingBack,
    /// It has been rolled back.
    RolledBack,
}

impl State {
    /// The name that the command prints.
    pub fn name(self) -> &'static str {
        match self {
            State::Recording => "recording",
            State::Recorded => "recorded",
            State::RollingBack => "rolling-back",
            State::RolledBack => "rolled-back",
        }
    }
}

/// A checkpoint. Its getters return what was true when it was obtained from its [`Store`].
#[derive(Clone, Debug)]
pub struct Checkpoint {
    store: Store,
    path: PathBuf,
    header: Header,
    status: Status,
    state: State,
}

pub(super) fn get_checkpoint_id(path: &Path) -> &str {
    path.file_name().and_then(OsStr::to_str).unwrap_or_default()
}

impl Checkpoint {
    pub(super) fn open(store: &Store, path: &Path) -> io::Result<Checkpoint> {
        let status = read_status(path)?;
        let state = match status.phase {
            Phase::Recording if is_leased(path) => State::Recording,
            Phase::Recording | Phase::Recorded => State::Recorded,
            Phase::Staging | Phase::Placing => State::RollingBack,
            Phase::RolledBack => State::RolledBack,
        };
        let header = read_header(path)?;
        Ok(Checkpoint { store: store.clone(), path: path.into(), header, status, state })
    }

    /// Its id: 12 hexadecimal digits.
    pub fn id(&self) -> &str {
        get_checkpoint_id(&self.path)
    }

    /// The real path of the directory that it was begun in.
    pub fn directory(&self) -> &Path {
        path_from_bytes(&self.header.directory)
    }

    /// The description that it was begun with.
    pub fn description(&self) -> &OsStr {
        path_from_bytes(&self.header.description).as_os_str()
    }

    /// If it records a rollback, the id of the checkpoint that was rolled back.
    pub fn rollback_of(&self) -> Option<&str> {
        self.header.rollback_of.as_deref()
    }

    /// Its state.
    pub fn state(&self) -> State {
        self.state
    }

    /// When its recording began.
    pub fn start_time(&self) -> SystemTime {
        self.status.recording.start.to_system_time()
    }

    /// When it expires.
    pub fn expiry_time(&self) -> SystemTime {
        self.status.expiry.to_system_time()
    }

    /// The bytes that count towards the store's size limit.
    pub fn size(&self) -> u64 {
        self.status.size
    }

    /// Lists the changes. For a recording in progress, it lists those made so far.
    ///
    /// # Errors
    ///
    /// Fails if the checkpoint or a changed path cannot be read.
    pub fn diff(&self) -> Result<Diff> {
        let load = || -> io::Result<Diff> {
            let status = read_status(&self.path)?;
            let mut archive = Archive::load(&self.path, status.synced_log_length)?;
            if !archive.history.is_sealed {
                match Lease::acquire(&self.path, Duration::ZERO)? {
                    Some(lease) => archive = load_sealed(&self.store, &lease)?,
                    None => seal_archive(&self.store, &mut archive, &status, false)?,
                }
            }
            Ok(Diff::new(&self.store, archive, &status))
        };
        load().path_context("read the checkpoint", &self.path)
    }

    /// Restores what was changed, unless there are conflicts.
    ///
    /// # Errors
    ///
    /// Fails if the checkpoint is in use, or if a path in `options` covers no change. After any
    /// other error, or a crash, calling this again continues the rollback.
    pub fn rollback(&self, options: &RollbackOptions) -> Result<RollbackOutcome> {
        roll_back(&self.store, self.acquire_lease()?, options)
    }

    /// Removes the checkpoint from its store, unless it is in use.
    ///
    /// # Errors
    ///
    /// Fails if the checkpoint is in use, or its files cannot be removed.
    pub fn remove(self) -> Result<()> {
        let _lease = self.acquire_lease()?;
        remove_checkpoint(&self.path).path_context("remove the checkpoint", &self.path)
    }

    fn acquire_lease(&self) -> Result<Lease> {
        let lease = Lease::acquire(&self.path, LEASE_TIMEOUT)
            .path_context("lock the checkpoint", &self.path)?;
        let message = || format!("checkpoint {} is in use by a run or a rollback", self.id());
        Ok(lease.ok_or_else(|| PolicyError::new(message()))?)
    }
}

/// Loads a checkpoint, and seals it if its recording was killed or ran out of space. If there is
/// still no space, the seal stays in memory.
pub(super) fn load_sealed(store: &Store, lease: &Lease) -> io::Result<Archive> {
    let mut status = lease.status().with_heartbeat_timeout();
    let is_interrupted = status.phase == Phase::Recording;
    if is_interrupted {
        status.phase = Phase::Recorded;
    }
    let mut archive = Archive::load(&lease.directory, status.synced_log_length)?;
    if !archive.history.is_sealed {
        seal_archive(store, &mut archive, &status, true)?;
        // Once a rollback has begun, the tree no longer shows what the run left.
        if status.phase == Phase::Recorded {
            match archive.flush().and_then(|()| sync_files(&lease.directory)) {
                Err(error) if !is_out_of_space(&error) => return Err(error),
                _ => {}
            }
        }
    }
    if is_interrupted {
        lease.update(|stored| *stored = status)?;
    }
    Ok(archive)
}

/// Another process may be removing the same checkpoint.
pub(super) fn remove_checkpoint(path: &Path) -> io::Result<()> {
    let renamed = path.with_extension(REMOVING_EXTENSION);
    let result = match fs::rename(path, &renamed) {
        // A full disk may have no space for the new directory entry.
        Err(error) if is_out_of_space(&error) => fs::remove_dir_all(path),
        result => result.and_then(|()| fs::remove_dir_all(renamed)),
    };
    result
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
