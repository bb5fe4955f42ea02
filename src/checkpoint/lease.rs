//! Exclusive ownership of a checkpoint: its lock, its `status` file and its heartbeat.

use std::fs::{File, TryLockError};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, SigmaskHow};

use super::archive::{create_private_file, sync_files};
use super::format::{
    LOCK_FILE, MAGIC, Phase, STATUS_FILE, STATUS_SIZE, Status, Timestamp, append_frame,
    check_magic, corruption_error, read_frame,
};
use super::lock_mutex;
use crate::fork::CloseOnFork;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// How long a killed process is assumed to have lived after its last heartbeat.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(2);
const SYNC_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Lease {
    pub directory: PathBuf,
    lock: CloseOnFork<File>,
    status_file: Arc<Mutex<StatusFile>>,
    /// Dropping the sender stops the thread.
    heartbeat: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

#[derive(Debug)]
struct StatusFile {
    file: File,
    status: Status,
}

fn write_status(file: &File, status: &Status) -> io::Result<()> {
    let mut block = MAGIC.to_vec();
    append_frame(&mut block, status)?;
    block.resize(STATUS_SIZE, 0);
    file.write_all_at(&block, 0)
}

pub(super) fn read_status(directory: &Path) -> io::Result<Status> {
    // A read that overlaps a heartbeat's write can be torn.
    for _ in 0..3 {
        let block = std::fs::read(directory.join(STATUS_FILE))?;
        let mut reader = &block[..];
        check_magic(&mut reader)?;
        if let Some((status, _)) = read_frame(&mut reader)? {
            return Ok(status);
        }
    }
    Err(corruption_error("the status does not match its checksum"))
}

/// Whether a process holds the lease on the checkpoint in `directory`.
pub(super) fn is_leased(directory: &Path) -> bool {
    File::open(directory.join(LOCK_FILE)).is_ok_and(|lock| {
        let result =
            lock.try_lock_shared().and_then(|()| lock.unlock().map_err(TryLockError::Error));
        matches!(result, Err(TryLockError::WouldBlock))
    })
}

/// Starts a thread with all signals blocked, so that it consumes none meant for the engine's
/// `signalfd`.
pub(super) fn spawn_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = thread::Builder::new().name("checkpoint".into()).spawn(work);
    mask.thread_set_mask()?;
    thread
}

impl Lease {
    pub(super) fn create_files(directory: &Path, status: &Status) -> io::Result<()> {
        create_private_file(&directory.join(LOCK_FILE))?;
        write_status(&create_private_file(&directory.join(STATUS_FILE))?, status)
    }

    /// Returns `None` if another process still holds the lease after `timeout`.
    pub(super) fn acquire(directory: &Path, timeout: Duration) -> io::Result<Option<Lease>> {
        let (lock, start) = (File::open(directory.join(LOCK_FILE))?, Instant::now());
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) if start.elapsed() >= timeout => return Ok(None),
                Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(2)),
            }
        }
        let file = File::options().write(true).open(directory.join(STATUS_FILE))?;
        let status_file =
            Arc::new(Mutex::new(StatusFile { file, status: read_status(directory)? }));
        let lock = CloseOnFork::new(lock);
        Ok(Some(Lease { directory: directory.into(), lock, status_file, heartbeat: None }))
    }

    /// A read-only descriptor of an empty file. If this process is killed, the lease lasts for as
    /// long as a duplicate is open.
    pub(super) fn lock_fd(&self) -> BorrowedFd<'_> {
        self.lock.as_fd()
    }

    pub(super) fn status(&self) -> Status {
        lock_mutex(&self.status_file).status
    }

    /// Sets the size that the next update or heartbeat writes.
    pub(super) fn set_size(&self, size: u64) {
        lock_mutex(&self.status_file).status.size = size;
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut Status)) -> io::Result<()> {
        lock_mutex(&self.status_file).update(change)
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        File::open(self.directory.join(STATUS_FILE))?.sync_data()
    }

    /// Keeps the end of the current phase's interval up to date, so that after a crash the
    /// changes of this process can be distinguished from later changes.
    pub(super) fn start_heartbeat(&mut self) -> io::Result<()> {
        if self.heartbeat.is_some() {
            return Ok(());
        }
        let (sender, receiver) = mpsc::channel();
        let (status_file, directory) = (self.status_file.clone(), self.directory.clone());
        let mut last_sync = (Instant::now(), self.status().size);
        let thread = spawn_thread(move || {
            while receiver.recv_timeout(HEARTBEAT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let mut guard = lock_mutex(&status_file);
                // A missed heartbeat can only cause a conflict, and the last sync reports errors.
                let _ = guard.update(|_| {});
                let size = guard.status.size;
                drop(guard);
                if size != last_sync.1 && last_sync.0.elapsed() >= SYNC_INTERVAL {
                    let _ =
                        File::open(directory.join(STATUS_FILE)).and_then(|file| file.sync_data());
                    let _ = sync_files(&directory);
                    last_sync = (Instant::now(), size);
                }
            }
        })?;
        self.heartbeat = Some((sender, thread));
        Ok(())
    }
}

impl Status {
    pub(super) fn is_rolling_back(&self) -> bool {
        matches!(self.phase, Phase::Staging | Phase::Placing)
    }

    /// The end of the interval that the current phase extends.
    fn heartbeat_mut(&mut self) -> Option<&mut Timestamp> {
        match self.phase {
            Phase::Recording => Some(&mut self.recording.end),
            Phase::Staging | Phase::Placing => self.rollback.as_mut().map(|span| &mut span.end),
            Phase::Recorded | Phase::RolledBack => None,
        }
    }

    /// Extends an unfinished interval over the time that may have followed its last heartbeat.
    pub(super) fn with_heartbeat_timeout(mut self) -> Status {
        if let Some(end) = self.heartbeat_mut() {
            *end = end.saturating_add(HEARTBEAT_TIMEOUT).min(Timestamp::now());
        }
        self
    }
}

impl StatusFile {
    /// Extends the current phase's interval to now, applies `change`, and writes the result.
    fn update(&mut self, change: impl FnOnce(&mut Status)) -> io::Result<()> {
        let mut status = self.status;
        let now = Timestamp::now();
        // The retention period starts when the recording ends.
        if status.phase == Phase::Recording {
            let elapsed =
                now.to_system_time().duration_since(status.recording.end.to_system_time());
            status.expiry = status.expiry.saturating_add(elapsed.unwrap_or_default());
        }
        status.heartbeat_mut().into_iter().for_each(|end| *end = now);
        change(&mut status);
        write_status(&self.file, &status)?;
        self.status = status;
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.heartbeat.take() {
            drop(sender);
            let _ = thread.join();
        }
        // Closing is not enough while a stage, or a child that has not yet exec'd, has a duplicate.
        let _ = self.lock.unlock();
    }
}
