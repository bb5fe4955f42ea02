//! The broker's use of `/proc`: reading a caller's state, and protecting the broker's own entries.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{
    Dir, Mode, OFlags, PROC_SUPER_MAGIC, fstatfs, major, openat, readlinkat, readlinkat_raw,
};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;

use crate::path::{
    PATH_MAX, Stat, is_normalized, open_path_fd, path_bytes, path_from_bytes, split_components,
};
use crate::procfs::{ProcessStatus, read_proc_file};

/// The entries that are readable for any process. `ps` and container detection read them.
const PUBLIC_ENTRIES: [&[u8]; 9] = [
    b"cgroup",
    b"cmdline",
    b"comm",
    b"mountinfo",
    b"mounts",
    b"stat",
    b"statm",
    b"status",
    b"task",
];

pub(super) struct Procfs {
    root: OwnedFd,
    device: u64,
    /// `/proc/self/fd`.
    own_fds: OwnedFd,
}

/// Whether a thread has a pending signal that it does not block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PendingSignal {
    None,
    ForThread,
    /// The signal is process-directed, and any of several threads may dequeue it.
    ForProcess,
}

impl Procfs {
    pub(super) fn open() -> Result<Procfs> {
        let (root, stat) = open_path_fd("/proc".as_ref())?;
        let own_fds = openat(&root, "self/fd", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let procfs = Procfs { root, device: stat.id.dev, own_fds };
        // In the `/proc` of another pid namespace, a caller's tid would identify a different
        // process.
        let is_own_namespace =
            procfs.read_link("self")? == Path::new(&std::process::id().to_string());
        if is_own_namespace { Ok(procfs) } else { Err(Errno::SRCH) }
    }

    pub(super) fn open_entry(&self, entry: &str, flags: OFlags) -> Result<OwnedFd> {
        openat(&self.root, entry, flags | OFlags::CLOEXEC, Mode::empty())
    }

    fn read_link(&self, entry: &str) -> Result<PathBuf> {
        Ok(path_from_bytes(readlinkat(&self.root, entry, Vec::new())?.as_bytes()).into())
    }

    /// The real path of `directory`, if the path that the kernel reports needs no further
    /// resolution. It is faster than [`canonical_fd_path`](crate::path::canonical_fd_path).
    pub(super) fn read_directory_path(&self, directory: &OwnedFd) -> Option<PathBuf> {
        let mut buffer = [MaybeUninit::uninit(); PATH_MAX];
        let (name, _) =
            readlinkat_raw(&self.own_fds, DecInt::from_fd(directory), &mut buffer).ok()?;
        let path = path_from_bytes(name);
        (name == b"/" || (is_normalized(path) && !name.ends_with(b" (deleted)")))
            .then(|| path.to_owned())
    }

    pub(super) fn stat(&self, entry: &str) -> Result<Stat> {
        Stat::at(&self.root, entry)
    }

    pub(super) fn read(&self, entry: &str) -> Result<Vec<u8>> {
        let content = read_proc_file(self.open_entry(entry, OFlags::RDONLY)?.into());
        content.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }

    pub(super) fn read_status(&self, tid: i32) -> Result<ProcessStatus> {
        self.read(&format!("{tid}/status")).map(ProcessStatus)
    }

    /// Whether the process of `tid` is in a group stop, judging by a thread that is not in
    /// `waiting_tids`.
    pub(super) fn is_stopping(&self, tid: i32, waiting_tids: &[i32]) -> bool {
        let tasks = self.open_entry(&format!("{tid}/task"), OFlags::DIRECTORY).and_then(Dir::new);
        let entries = tasks.into_iter().flatten().flatten();
        let tids = entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok());
        let statuses =
            tids.filter(|id| !waiting_tids.contains(id)).flat_map(|id| self.read_status(id));
        let mut states = statuses.filter_map(|status| status.get_field("State")?.chars().next());
        states.find(|&state| state != 'Z') == Some('T')
    }

    /// Fails for a procfs object that the broker can access and its caller cannot.
    pub(super) fn check_access(&self, path: &Path, stat: &Stat) -> Result<()> {
        // In another procfs instance, the broker's entries cannot be identified.
        if stat.id.dev == self.device { self.check_path_access(path) } else { Err(Errno::ACCESS) }
    }

    /// Rejects the broker's private entries: the kernel skips the ptrace check for a process's own
    /// memory and descriptors.
    pub(super) fn check_path_access(&self, path: &Path) -> Result<()> {
        let components = path.strip_prefix("/proc").map_err(|_| Errno::ACCESS)?;
        let components: Vec<_> = split_components(path_bytes(components)).collect();
        let (owner_id, entry) = match &components[..] {
            [_, b"task", tid, entry @ ..] | [tid, entry @ ..] => (*tid, entry),
            [] => return Ok(()),
        };
        // The directory name of an exited thread may end in " (deleted)".
        let id: String =
            owner_id.iter().map(|&byte| byte as char).take_while(char::is_ascii_digit).collect();
        let is_public = entry.iter().all(|name| PUBLIC_ENTRIES.contains(name));
        if id.is_empty() || is_public {
            return Ok(());
        }
        match self.stat(&format!("self/task/{id}")) {
            Err(Errno::NOENT) => Ok(()),
            _ => Err(Errno::ACCESS),
        }
    }
}

pub(super) fn is_on_procfs(object: impl AsFd, stat: &Stat) -> bool {
    // procfs has device major 0 and no `btime`; test those first to skip `fstatfs`.
    major(stat.id.dev) == 0
        && stat.btime == (0, 0)
        && fstatfs(object).map_or(true, |filesystem| filesystem.f_type == PROC_SUPER_MAGIC)
}

impl PendingSignal {
    pub(super) fn from_status(status: &ProcessStatus) -> PendingSignal {
        let read_mask = |field| status.parse_field(field, 16).unwrap_or(0);
        let has_unblocked = |field| read_mask(field) & !read_mask("SigBlk") != 0;
        match (has_unblocked("SigPnd"), has_unblocked("ShdPnd")) {
            (false, false) => PendingSignal::None,
            (false, true) if status.parse_field("Threads", 10) != Ok(1) => {
                PendingSignal::ForProcess
            }
            _ => PendingSignal::ForThread,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn process_signal_is_for_the_thread_only_if_single_threaded() {
        let pending = |threads: u32, blocked: u32| {
            let text = format!("Threads:\t{threads}\nSigPnd:\t0\nShdPnd:\t2\nSigBlk:\t{blocked}\n");
            PendingSignal::from_status(&ProcessStatus(text.into_bytes()))
        };
        assert_eq!(pending(1, 0), PendingSignal::ForThread);
        assert_eq!(pending(2, 0), PendingSignal::ForProcess);
        assert_eq!(pending(1, 2), PendingSignal::None);
    }

    #[test]
    fn only_public_entries_of_the_broker_are_allowed() {
        let (procfs, own_pid) = (Procfs::open().unwrap(), std::process::id());
        let is_allowed = |path: String| procfs.check_path_access(path.as_ref()).is_ok();
        assert!(is_allowed(format!("/proc/{own_pid}/status")) && is_allowed("/proc/0/mem".into()));
        for entry in ["N/mem", "N/fd/0", "0/task/N/mem", "0/task/N (deleted)/mem", "../mnt/0/stat"]
        {
            let path = Path::new("/proc").join(entry.replace('N', &own_pid.to_string()));
            assert!(
                !is_allowed(crate::path::normalize_lexically(&path).display().to_string()),
                "{entry}"
            );
        }
    }
}
