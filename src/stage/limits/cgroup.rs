//! The stage's handle to the cgroup that the engine created for the command.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use landlock::AccessFs;
use rustix::fs::{AtFlags, Mode, OFlags, openat, unlinkat};

use crate::error::{Context, Result};
use crate::plan::HandledAccess;
use crate::stage::confined_worker::ConfinedWorker;

pub(in crate::stage) struct JailCgroup {
    /// It holds the lock that keeps other runs from removing the cgroup.
    _directory: OwnedFd,
    name: String,
    /// `cgroup.procs`, to which the command writes before its exec.
    pub member_list: OwnedFd,
    memory_events: File,
    /// It may remove directories in the parent cgroup.
    remover: ConfinedWorker,
}

impl JailCgroup {
    /// Must be called before the stage applies Landlock.
    pub(in crate::stage) fn open(
        directory: OwnedFd,
        name: String,
        handled: HandledAccess,
    ) -> Result<JailCgroup> {
        let open = |file, flags| {
            openat(&directory, file, flags | OFlags::CLOEXEC, Mode::empty())
                .context("open the jail's cgroup")
        };
        let parent = open("..", OFlags::PATH)?;
        Ok(JailCgroup {
            member_list: open("cgroup.procs", OFlags::WRONLY)?,
            memory_events: open("memory.events", OFlags::RDONLY)?.into(),
            remover: ConfinedWorker::spawn(handled, parent, AccessFs::RemoveDir as u64)?,
            _directory: directory,
            name,
        })
    }

    /// Whether reclaim has failed at this cgroup's own `memory.max`. The kernel does not count an
    /// ancestor's limit, or the host's, as `oom` here.
    pub(super) fn is_out_of_memory(&self) -> bool {
        let mut content = [0; 512];
        let length = self.memory_events.read_at(&mut content, 0).unwrap_or(0);
        let mut lines = content[..length].split(|&byte| byte == b'\n');
        lines.find_map(|line| line.strip_prefix(b"oom ")).is_some_and(|count| count != b"0")
    }

    /// If this fails, the engine or a later run removes the cgroup.
    pub(super) fn remove(&self) {
        let name = self.name.clone();
        let _ = self.remover.run_task(|parent| unlinkat(parent, name, AtFlags::REMOVEDIR));
    }
}
