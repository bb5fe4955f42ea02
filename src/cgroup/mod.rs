//! A jail's cgroup v2, which enforces its limits on memory and processes.
//!
//! Only the command and its descendants are in it, so the stage survives an out-of-memory kill and
//! its threads are not counted. The stage and the engine each remove it if the other is killed. If
//! both are, the next run does.

mod delegation;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub(crate) use self::delegation::Delegation;
use crate::protocol::Limits;

const NAME_PREFIX: &str = "pinfold-run-";
/// The kernel's `PID_MAX_LIMIT`. `pids.max` rejects a larger number.
const MAX_PID_COUNT: u64 = 1 << 22;
/// Another run can remove a cgroup between its creation and its lock.
const MAX_CREATE_ATTEMPTS: usize = 8;
/// How long a removal waits for killed processes to exit.
const EXIT_TIMEOUT: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };

/// Dropping it kills its processes and removes it.
#[derive(Debug)]
pub(crate) struct Cgroup {
    pub name: String,
    path: PathBuf,
    /// It holds the `flock` that marks the cgroup as in use. The stage shares that lock.
    directory: File,
}

impl Cgroup {
    pub(crate) fn create(
        delegation: &Delegation,
        run_id: &str,
        limits: &Limits,
    ) -> io::Result<Cgroup> {
        delegation.enable_controllers()?;
        remove_abandoned_cgroups(&delegation.directory);
        let mut attempt_index = 0;
        loop {
            let name = format!("{NAME_PREFIX}{run_id}-{attempt_index}");
            attempt_index += 1;
            match Cgroup::try_create(&delegation.directory, name, limits) {
                Err(_) if attempt_index < MAX_CREATE_ATTEMPTS => {}
                result => return result,
            }
        }
    }

    fn try_create(parent: &Path, name: String, limits: &Limits) -> io::Result<Cgroup> {
        let path = parent.join(&name);
        fs::create_dir(&path)?;
        let directory = File::open(&path).inspect_err(|_| _ = fs::remove_dir(&path))?;
        let cgroup = Cgroup { name, path, directory };
        cgroup.directory.try_lock()?;
        if let Some(byte_count) = limits.memory {
            cgroup.write_value("memory.max", byte_count)?;
            cgroup.write_value("memory.oom.group", 1)?;
            // `memory.max` does not count swap. The file is absent without swap accounting.
            if cgroup.path.join("memory.swap.max").exists() {
                cgroup.write_value("memory.swap.max", 0)?;
            }
        }
        if let Some(process_count) = limits.processes {
            cgroup.write_value("pids.max", process_count.min(MAX_PID_COUNT))?;
        }
        Ok(cgroup)
    }

    fn write_value(&self, file: &str, value: u64) -> io::Result<()> {
        fs::write(self.path.join(file), value.to_string())
    }

    fn wait_until_empty(&self) -> io::Result<()> {
        let (events, mut content) = (File::open(self.path.join("cgroup.events"))?, [0; 64]);
        loop {
            let length = events.read_at(&mut content, 0)?;
            let mut fds = [PollFd::new(&events, PollFlags::PRI)];
            if content[..length].starts_with(b"populated 0")
                || rustix::io::retry_on_intr(|| poll(&mut fds, Some(&EXIT_TIMEOUT)))? == 0
            {
                return Ok(());
            }
        }
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if fs::remove_dir(&self.path).is_err_and(|error| error.kind() == ErrorKind::ResourceBusy) {
            // `cgroup.kill` exists from Linux 5.14. Older kernels run only the arms whose pid
            // namespace kills the jail.
            let _ = self.write_value("cgroup.kill", 1);
            let _ = self.wait_until_empty().and_then(|()| fs::remove_dir(&self.path));
        }
    }
}

/// Removes each empty cgroup in `parent` whose engine and stage have both exited.
fn remove_abandoned_cgroups(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(NAME_PREFIX.as_bytes())
            && let Ok(directory) = File::open(entry.path())
            && directory.try_lock().is_ok()
        {
            let _ = fs::remove_dir(entry.path());
        }
    }
}
