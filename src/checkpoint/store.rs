//! The store: a directory of checkpoints, with its size limit and its retention.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::archive::Archive;
use super::format::{Header, Interval, Phase, Status, Timestamp};
use super::lease::{Lease, is_leased, read_status};
use super::recorder::Recorder;
use super::stored::{load_sealed, remove_checkpoint};
use super::{Checkpoint, Recording};
use crate::checker::{create_store_directory, locate_user_store};
use crate::error::{Context, PolicyError, Result};
use crate::escape::printable;
use crate::journal::generate_random_id;
use crate::path::path_bytes;

const ID_LENGTH: usize = 12;
/// A checkpoint is built under this extension, and then renamed, so that it appears atomically.
const CREATING_EXTENSION: &str = "creating";
/// A checkpoint is renamed to this extension before its files are removed.
pub(super) const REMOVING_EXTENSION: &str = "removing";
/// The age at which a checkpoint that is still being created must have been abandoned.
const CREATION_TIMEOUT: Duration = Duration::from_hours(1);

/// A long operation on a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// Reading the state of the recorded paths.
    Scan,
    /// Removing what a run created.
    Remove,
    /// Restoring what a run changed or removed.
    Restore,
}

/// The progress of an operation, in paths.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The operation.
    pub operation: Operation,
    /// The number of paths that are done.
    pub completed: usize,
    /// The number of paths known so far.
    pub total: usize,
}

/// A directory of checkpoints. Any number of threads and processes can share it.
#[derive(Clone)]
pub struct Store {
    directory: PathBuf,
    pub(crate) max_size: u64,
    pub(crate) retention: Duration,
    on_progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store").field(&self.directory).finish()
    }
}

fn is_checkpoint_id(name: &OsStr) -> bool {
    name.len() == ID_LENGTH && name.as_bytes().iter().all(u8::is_ascii_hexdigit)
}

impl Store {
    /// The default for [`max_size`](Store::max_size): 10 GiB.
    pub const DEFAULT_MAX_SIZE: u64 = 10 << 30;
    /// The default for [`retention`](Store::retention): 7 days.
    pub const DEFAULT_RETENTION: Duration = Duration::from_hours(7 * 24);

    /// The store in `directory`, which is created when the first recording begins.
    pub fn new(directory: impl Into<PathBuf>) -> Store {
        Store {
            directory: directory.into(),
            max_size: Store::DEFAULT_MAX_SIZE,
            retention: Store::DEFAULT_RETENTION,
            on_progress: None,
        }
    }

    /// The store that the `pinfold` command uses: `$XDG_STATE_HOME/pinfold/checkpoints`.
    ///
    /// # Errors
    ///
    /// Fails if neither `XDG_STATE_HOME` nor `HOME` gives the store's location.
    pub fn for_user() -> Result<Store> {
        let message = "cannot locate the checkpoint store: set XDG_STATE_HOME or HOME";
        Ok(Store::new(locate_user_store().ok_or(PolicyError::new(message))?))
    }

    /// Limits the total size of all checkpoints. A change that would exceed it fails with `EDQUOT`.
    pub fn max_size(self, max_size: u64) -> Store {
        Store { max_size, ..self }
    }

    /// Sets how long after its recording ends a new checkpoint expires. Expired checkpoints are
    /// removed when a recording finishes or reaches the size limit, and by
    /// [`prune`](Store::prune).
    pub fn retention(self, retention: Duration) -> Store {
        Store { retention, ..self }
    }

    /// Calls `listener` before each step of a long operation.
    pub fn on_progress(self, listener: impl Fn(Progress) + Send + Sync + 'static) -> Store {
        Store { on_progress: Some(Arc::new(listener)), ..self }
    }

    /// The store's directory.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Begins a checkpoint. `directory` is its key for [`latest`](Store::latest), and the base of a
    /// diff's relative paths. The write grants decide what is recorded.
    ///
    /// # Errors
    ///
    /// Fails if `directory` cannot be resolved, or the checkpoint cannot be created in the store.
    pub fn begin(
        &self,
        directory: impl AsRef<Path>,
        description: impl AsRef<OsStr>,
    ) -> Result<Recording> {
        let directory = fs::canonicalize(&directory).path_context("resolve", directory.as_ref())?;
        let header = Header {
            directory: path_bytes(&directory).into(),
            description: description.as_ref().as_bytes().into(),
            rollback_of: None,
        };
        let recorder = self.seal_interrupted().and_then(|()| self.create_recorder(header));
        Ok(Recording::new(recorder.path_context("create a checkpoint in", &self.directory)?))
    }

    /// Seals each recording whose process was killed, before a new one changes the same paths.
    pub(super) fn seal_interrupted(&self) -> io::Result<()> {
        for (directory, status) in self.read_statuses()? {
            if status.phase == Phase::Recording
                && let Ok(Some(lease)) = Lease::acquire(&directory, Duration::ZERO)
                && let Err(error) = load_sealed(self, &lease)
            {
                tracing::warn!("cannot seal the checkpoint {}: {error}", printable(&directory));
            }
        }
        Ok(())
    }

    pub(super) fn create_recorder(&self, header: Header) -> io::Result<Recorder> {
        create_store_directory(&self.directory)?;
        let id = &generate_random_id()?[..ID_LENGTH];
        let directory = self.resolve_directory()?.join(id);
        let temporary = directory.with_extension(CREATING_EXTENSION);
        let recording = Interval::starting_now();
        let status = Status {
            phase: Phase::Recording,
            is_partial: false,
            recording,
            rollback: None,
            expiry: recording.start.saturating_add(self.retention),
            size: 0,
            synced_log_length: 0,
        };
        DirBuilder::new().mode(0o700).create(&temporary)?;
        let create_files = || -> io::Result<Lease> {
            Archive::create_files(&temporary, header)?;
            Lease::create_files(&temporary, &status)?;
            let lease = Lease::acquire(&temporary, Duration::ZERO)?;
            let mut lease = lease.ok_or(io::ErrorKind::ResourceBusy)?;
            fs::rename(&temporary, &directory)?;
            lease.directory = directory;
            Ok(lease)
        };
        Recorder::new(self, create_files().inspect_err(|_| drop(fs::remove_dir_all(&temporary)))?)
    }

    /// Returns the directory's real path. A rollback trusts the store's contents, so only this
    /// user may have access to it.
    pub(super) fn resolve_directory(&self) -> io::Result<PathBuf> {
        let directory = fs::canonicalize(&self.directory)?;
        let metadata = fs::metadata(&directory)?;
        if metadata.uid() != rustix::process::geteuid().as_raw() {
            let message = format!("the directory belongs to uid {}", metadata.uid());
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
        }
        if metadata.mode() & 0o077 != 0 {
            fs::set_permissions(&directory, Permissions::from_mode(0o700))?;
        }
        Ok(directory)
    }

    /// The checkpoints, complete or not. Other files are ignored.
    fn list_directories(&self) -> io::Result<Vec<PathBuf>> {
        let entries = match self.resolve_directory().and_then(fs::read_dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.retain(|path| {
            let is_known =
                |extension| extension == CREATING_EXTENSION || extension == REMOVING_EXTENSION;
            path.file_stem().is_some_and(is_checkpoint_id) && path.extension().is_none_or(is_known)
        });
        Ok(paths)
    }

    /// The directory and status of each readable checkpoint, newest first.
    pub(super) fn read_statuses(&self) -> io::Result<Vec<(PathBuf, Status)>> {
        let complete =
            self.list_directories()?.into_iter().filter(|path| path.extension().is_none());
        let read = |path: PathBuf| Some((read_status(&path).ok()?, path));
        let statuses = complete.filter_map(read);
        let mut statuses: Vec<_> =
            statuses.map(|(status, path)| (path, status.with_heartbeat_timeout())).collect();
        statuses.sort_by_key(|(_, status)| std::cmp::Reverse(status.recording.start));
        Ok(statuses)
    }

    /// The total size of the checkpoints other than the one in `excluded`.
    pub(super) fn measure_usage(&self, excluded: &Path) -> io::Result<u64> {
        let others = self.read_statuses()?.into_iter().filter(|(path, _)| path != excluded);
        Ok(others.fold(0, |total, (_, status)| status.size.saturating_add(total)))
    }

    /// The readable checkpoints, newest first.
    ///
    /// # Errors
    ///
    /// Fails if the store's directory cannot be read.
    pub fn list(&self) -> Result<Vec<Checkpoint>> {
        let statuses =
            self.read_statuses().path_context("read the checkpoint store", &self.directory)?;
        Ok(statuses.iter().filter_map(|(path, _)| Checkpoint::open(self, path).ok()).collect())
    }

    /// The checkpoint whose id is `id`, or starts with it.
    ///
    /// # Errors
    ///
    /// Fails if `id` does not identify exactly one checkpoint, or the store cannot be read.
    pub fn get(&self, id: &str) -> Result<Checkpoint> {
        let mut paths =
            self.list_directories().path_context("read the checkpoint store", &self.directory)?;
        let has_prefix =
            |name: &OsStr| is_checkpoint_id(name) && name.as_bytes().starts_with(id.as_bytes());
        paths.retain(|path| !id.is_empty() && path.file_name().is_some_and(has_prefix));
        let (id, directory) = (printable(id), printable(&self.directory));
        let message = match &paths[..] {
            [path] => {
                return Checkpoint::open(self, path).path_context("read the checkpoint", path);
            }
            [] => format!("no checkpoint in {directory} has the id `{id}`"),
            _ => format!("the id `{id}` matches {} checkpoints in {directory}", paths.len()),
        };
        Err(PolicyError::new(message).into())
    }

    /// The newest checkpoint that was begun in `directory`, apart from those that have been rolled
    /// back and those that record a rollback.
    ///
    /// # Errors
    ///
    /// Fails if `directory` cannot be resolved, or the store cannot be read.
    pub fn latest(&self, directory: impl AsRef<Path>) -> Result<Option<Checkpoint>> {
        let directory = fs::canonicalize(&directory).path_context("resolve", directory.as_ref())?;
        Ok(self.list()?.into_iter().find(|checkpoint| {
            checkpoint.directory() == directory
                && checkpoint.rollback_of().is_none()
                && checkpoint.state() != super::State::RolledBack
        }))
    }

    /// Removes the expired checkpoints that are not in use. Returns how many it removed.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read or modified.
    pub fn prune(&self) -> Result<usize> {
        let mut removed_count = 0;
        for path in
            self.list_directories().path_context("read the checkpoint store", &self.directory)?
        {
            let is_older_than = |age| {
                let modified = fs::metadata(&path).and_then(|metadata| metadata.modified());
                modified.is_ok_and(|time| time.elapsed().is_ok_and(|elapsed| elapsed > age))
            };
            let is_expired = match path.extension() {
                Some(extension) => {
                    extension == REMOVING_EXTENSION || is_older_than(CREATION_TIMEOUT)
                }
                None => match read_status(&path) {
                    // An interrupted rollback needs its checkpoint in order to complete the tree.
                    Ok(status) => status.expiry <= Timestamp::now() && !status.is_rolling_back(),
                    Err(error) => {
                        error.kind() == io::ErrorKind::InvalidData && is_older_than(self.retention)
                    }
                },
            };
            if is_expired && !is_leased(&path) {
                remove_checkpoint(&path).path_context("remove the checkpoint", &path)?;
                removed_count += usize::from(path.extension().is_none());
            }
        }
        Ok(removed_count)
    }

    pub(super) fn report_progress(&self, operation: Operation, completed: usize, total: usize) {
        self.on_progress.iter().for_each(|report| report(Progress { operation, completed, total }));
    }
}
