//! Serializes the creation of directory entries among the jails and guards of one project, so that
//! none changes a directory between another's check and its system call.

use std::os::fd::OwnedFd;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{F_RDLCK, F_UNLCK, F_WRLCK, SEEK_SET, c_int, flock};
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::{Errno, Result};

use crate::fork::ProcessLocal;

/// A command can lock the directory too, and must not block the engine forever.
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(1);

/// A reentrant lock. Between processes it is a record lock on the project's root, and not
/// `flock(2)`, which commands do use on directories.
#[derive(Debug)]
pub(super) struct ProjectLock(ProcessLocal<LockState>);

#[derive(Debug)]
struct LockState {
    directory: Option<OwnedFd>,
    owner: Mutex<Option<ThreadId>>,
    released: Condvar,
}

/// Releases the lock on drop, unless the thread already held it.
pub(crate) struct ProjectLockGuard<'a>(Option<&'a LockState>);

impl ProjectLock {
    pub(super) fn new(directory: Option<OwnedFd>) -> ProjectLock {
        ProjectLock(ProcessLocal::with_value(LockState::new(directory)))
    }

    pub(super) fn acquire(&self) -> Result<ProjectLockGuard<'_>> {
        self.get_state()?.acquire()
    }

    /// Releases the lock early, if this thread holds it.
    pub(super) fn release(&self) {
        let _ = self.get_state().map(LockState::release);
    }

    /// The record lock belongs to an open file description, so a forked child opens its own.
    fn get_state(&self) -> Result<&LockState> {
        self.0.get_or_try_init(|inherited| {
            let reopen = |fd| openat(fd, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
            let directory = inherited.and_then(|state| state.directory.as_ref());
            directory.map(reopen).transpose().map(LockState::new)
        })
    }
}

impl LockState {
    fn new(directory: Option<OwnedFd>) -> LockState {
        LockState { directory, owner: Mutex::default(), released: Condvar::new() }
    }

    fn lock_owner(&self) -> MutexGuard<'_, Option<ThreadId>> {
        self.owner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn acquire(&self) -> Result<ProjectLockGuard<'_>> {
        let (thread_id, owner) = (thread::current().id(), self.lock_owner());
        if *owner == Some(thread_id) {
            return Ok(ProjectLockGuard(None));
        }
        let owner = self.released.wait_while(owner, |owner| owner.is_some());
        *owner.unwrap_or_else(PoisonError::into_inner) = Some(thread_id);
        let guard = ProjectLockGuard(Some(self));
        self.directory.iter().try_for_each(lock_directory)?;
        Ok(guard)
    }

    fn release(&self) {
        let mut owner = self.lock_owner();
        if owner.take_if(|owner| *owner == thread::current().id()).is_some() {
            if let Some(directory) = &self.directory {
                let _ = fcntl(directory, FcntlArg::F_OFD_SETLK(&describe_range(F_UNLCK)));
            }
            self.released.notify_one();
        }
    }
}

impl Drop for ProjectLockGuard<'_> {
    fn drop(&mut self) {
        self.0.inspect(|lock| lock.release());
    }
}

fn describe_range(lock_type: c_int) -> flock {
    flock { l_type: lock_type as _, l_whence: SEEK_SET as _, l_start: 0, l_len: 1, l_pid: 0 }
}

/// A directory cannot be opened for writing, so it accepts only read locks. Each process takes one,
/// and proceeds only if there is no other.
fn lock_directory(directory: &OwnedFd) -> Result<()> {
    let control = |argument: FcntlArg| {
        fcntl(directory, argument).map_err(|errno| Errno::from_raw_os_error(errno as i32))
    };
    let start = Instant::now();
    while start.elapsed() < LOCK_TIMEOUT {
        control(FcntlArg::F_OFD_SETLK(&describe_range(F_RDLCK)))?;
        let mut conflict = describe_range(F_WRLCK);
        control(FcntlArg::F_OFD_GETLK(&mut conflict))?;
        if c_int::from(conflict.l_type) == F_UNLCK {
            return Ok(());
        }
        control(FcntlArg::F_OFD_SETLK(&describe_range(F_UNLCK)))?;
        thread::sleep(start.elapsed().min(MAX_RETRY_DELAY));
    }
    Err(Errno::AGAIN)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    #[test]
    fn threads_and_separate_descriptors_exclude_each_other() {
        let directory = tempfile::tempdir().unwrap();
        let open = || Some(std::fs::File::open(directory.path()).unwrap().into());
        let (locks, count) = ([(); 2].map(|()| ProjectLock::new(open())), AtomicUsize::new(0));
        thread::scope(|scope| {
            for lock in locks.iter().chain(&locks) {
                scope.spawn(|| {
                    for _ in 0..25 {
                        let _guard = lock.acquire().unwrap();
                        drop(lock.acquire().unwrap());
                        let previous = count.load(SeqCst);
                        thread::sleep(Duration::from_micros(50));
                        count.store(previous + 1, SeqCst);
                    }
                });
            }
        });
        assert_eq!(count.into_inner(), 100);
    }
}
