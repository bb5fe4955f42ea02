//! Detects changes to directory entries with
//! [inotify(7)](https://man7.org/linux/man-pages/man7/inotify.7.html).
//!
//! The kernel queues an event before the system call that caused it returns. So if the queue is
//! empty, no watched entry has changed, and one `poll` revalidates any number of paths.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;

use foldhash::{HashMap, HashSet};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{CWD, OFlags, fstatfs};
use rustix::io::{Errno, retry_on_intr};

use crate::path::{
    ancestors_from_root, collision_key, is_local_filesystem, is_overlay_filesystem,
    open_no_symlinks, path_bytes, path_from_bytes, proc_fd_path, split_components,
};

/// Instances and watches are limited per user. This many instances are left to other programs.
const RESERVED_INSTANCE_COUNT: usize = 16;
/// An instance uses at most `fs.inotify.max_user_watches` divided by this.
const WATCH_LIMIT_DIVISOR: usize = 4;

type WatchDescriptor = i32;
/// The ids that depend on each entry of a directory, by the collision key of the entry's name.
type Dependents = HashMap<Box<[u8]>, HashSet<usize>>;

/// Maps changes of directory entries to the ids of the paths that traverse them.
#[derive(Debug)]
pub(super) struct EntryWatch {
    inotify: OwnedFd,
    /// A mount changes an entry without an inotify event.
    mountinfo: File,
    directories: HashMap<WatchDescriptor, Dependents>,
    max_directory_count: usize,
}

pub(super) enum Changes {
    /// The ids that may be affected. They must be added again.
    Ids(Vec<usize>),
    /// Any id may be affected.
    All,
}

/// Adds paths to an [`EntryWatch`]. It caches directories by path, which is valid only until the
/// next events are read.
pub(super) struct WatchBatch<'a> {
    watch: &'a mut EntryWatch,
    directories: HashMap<Box<[u8]>, Result<WatchDescriptor, Errno>>,
}

impl EntryWatch {
    pub(super) fn open() -> io::Result<EntryWatch> {
        let create_instance = || inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK);
        let inotify = create_instance()?;
        let reserved = (0..RESERVED_INSTANCE_COUNT).map(|_| create_instance());
        drop(reserved.collect::<Result<Vec<_>, _>>()?);
        let limit = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches")?;
        let limit: usize = limit.trim().parse().map_err(io::Error::other)?;
        Ok(EntryWatch {
            inotify,
            mountinfo: File::open("/proc/self/mountinfo")?,
            directories: HashMap::default(),
            max_directory_count: limit / WATCH_LIMIT_DIVISOR,
        })
    }

    pub(super) fn start_batch(&mut self) -> WatchBatch<'_> {
        WatchBatch { watch: self, directories: HashMap::default() }
    }

    /// Returns the changes since the last call. After an error, the watch is unusable.
    pub(super) fn take_changes(&mut self) -> Result<Changes, Errno> {
        let mut fds = [
            PollFd::new(&self.inotify, PollFlags::IN),
            PollFd::new(&self.mountinfo, PollFlags::PRI),
        ];
        retry_on_intr(|| poll(&mut fds, Some(&Timespec::default())))?;
        let [has_events, has_mount_change] = fds.map(|fd| !fd.revents().is_empty());
        let changes = if has_events { self.read_events()? } else { Changes::Ids(Vec::new()) };
        Ok(if has_mount_change { Changes::All } else { changes })
    }

    fn read_events(&mut self) -> Result<Changes, Errno> {
        // Events that arrive later are left in the queue, so that a busy directory cannot keep this
        // loop running.
        let queued_size = rustix::io::ioctl_fionread(&self.inotify)? as usize;
        // The reader skips up to 3 bytes to align the buffer.
        let mut buffer = vec![MaybeUninit::uninit(); queued_size + 3];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        let (mut ids, mut has_overflowed) = (Vec::new(), false);
        loop {
            let event = reader.next()?;
            has_overflowed |= event.events().contains(ReadFlags::QUEUE_OVERFLOW);
            if event.events().contains(ReadFlags::IGNORED) {
                let dependents = self.directories.remove(&event.wd()).unwrap_or_default();
                ids.extend(dependents.into_values().flatten());
            } else if let Some(name) = event.file_name()
                && let Some(dependents) = self.directories.get_mut(&event.wd())
            {
                ids.extend(dependents.remove(&*collision_key(name.to_bytes())).unwrap_or_default());
            }
            if reader.is_buffer_empty() {
                return Ok(if has_overflowed { Changes::All } else { Changes::Ids(ids) });
            }
        }
    }

    fn watch_directory(&mut self, real_path: &Path) -> Result<WatchDescriptor, Errno> {
        let directory = open_no_symlinks(CWD, real_path, OFlags::PATH | OFlags::DIRECTORY)?;
        let filesystem = fstatfs(&directory)?;
        // inotify misses a change that this kernel did not make, and any change in procfs.
        if !is_local_filesystem(&filesystem) && !is_overlay_filesystem(&filesystem) {
            return Err(Errno::REMOTE);
        }
        let events =
            WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVED_FROM | WatchFlags::MOVED_TO;
        // `ENOENT` would be mistaken for the absence of the directory.
        let descriptor = inotify::add_watch(&self.inotify, proc_fd_path(&directory), events)
            .map_err(|_| Errno::ACCESS)?;
        if self.directories.len() >= self.max_directory_count
            && !self.directories.contains_key(&descriptor)
        {
            inotify::remove_watch(&self.inotify, descriptor)?;
            return Err(Errno::NOSPC);
        }
        self.directories.entry(descriptor).or_default();
        Ok(descriptor)
    }
}

impl WatchBatch<'_> {
    /// Reports `id` when an entry on the path from the root to `real_path` changes from now on.
    /// Fails if one of the directories cannot be watched.
    pub(super) fn add_path(&mut self, id: usize, real_path: &Path) -> Result<(), Errno> {
        let path = path_bytes(real_path);
        // Each parent is watched before its child is opened, so no replacement goes unnoticed.
        for (parent, name) in ancestors_from_root(path).zip(split_components(path)) {
            let result = self.directories.get(parent).copied().unwrap_or_else(|| {
                let result = self.watch.watch_directory(path_from_bytes(parent));
                self.directories.insert(parent.into(), result);
                result
            });
            let dependents = match result {
                Ok(descriptor) => self.watch.directories.entry(descriptor).or_default(),
                // `parent` is not a directory, and its own entry is watched.
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => break,
                Err(errno) => return Err(errno),
            };
            dependents.entry(collision_key(name).into()).or_default().insert(id);
        }
        Ok(())
    }
}
