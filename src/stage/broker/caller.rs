//! The thread whose system call was trapped: its memory, its descriptors, and path resolution on
//! its behalf.
//!
//! The thread id can be reused once the notification is no longer pending. Each function that
//! returns an object checks that last, which validates all earlier reads.

use std::cell::{Cell, RefCell};
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Resource, pidfd_getfd, pidfd_open};

use super::lock;
use super::procfs::{Procfs, is_on_procfs};
use crate::path::{
    self, FinalComponent, PATH_MAX, ResolvedPath, Resolver, canonical_fd_path, path_from_bytes,
};
use crate::seccomp::PathArg;
use crate::sys::process::{has_descriptor, read_soft_limit};
use crate::sys::seccomp::{Listener, Notification};

/// A read that crosses a page boundary could fault even though the string ends before it.
const MIN_PAGE_SIZE: usize = 4096;
const PIDFD_THREAD: PidfdFlags = PidfdFlags::from_bits_retain(libc::O_EXCL as u32);

/// Held while the broker starts a thread, which could reuse the id of a caller that has died.
pub(super) static THREAD_SPAWN_LOCK: Mutex<()> = Mutex::new(());

pub(super) struct Caller<'a> {
    pub tid: i32,
    notification_id: u64,
    listener: &'a Listener,
    procfs: &'a Procfs,
    /// Whether path resolution followed a `/proc` symlink, which resolves differently for the
    /// broker.
    pub used_magic_link: Cell<bool>,
    /// The paths that replace those in the caller's memory, by address.
    fixed_paths: RefCell<Vec<(Option<u64>, PathBuf)>>,
}

impl<'a> Caller<'a> {
    pub(super) fn new(
        listener: &'a Listener,
        notification: &Notification,
        procfs: &'a Procfs,
    ) -> Self {
        let used_magic_link = Cell::new(false);
        Caller {
            tid: notification.tid,
            notification_id: notification.id,
            listener,
            procfs,
            used_magic_link,
            fixed_paths: RefCell::default(),
        }
    }

    pub(super) fn check_still_waiting(&self) -> Result<()> {
        if self.listener.is_waiting(self.notification_id) { Ok(()) } else { Err(Errno::SRCH) }
    }

    pub(super) fn read_memory(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut buffer = vec![0; length];
        let remote = [RemoteIoVec { base: address as usize, len: length }];
        let tid = nix::unistd::Pid::from_raw(self.tid);
        match process_vm_readv(tid, &mut [IoSliceMut::new(&mut buffer)], &remote) {
            Ok(count) if count == length => Ok(buffer),
            Ok(_) | Err(nix::Error::EFAULT) => Err(Errno::FAULT),
            Err(_) => Err(Errno::ACCESS),
        }
    }

    pub(super) fn write_memory(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        // If the caller dies after the check, Landlock limits the reuse of its id to the jail's
        // processes and the stage's threads. The lock excludes the latter.
        let _guard = lock(&THREAD_SPAWN_LOCK);
        self.check_still_waiting()?;
        match process_vm_writev(
            nix::unistd::Pid::from_raw(self.tid),
            &[IoSlice::new(bytes)],
            &remote,
        ) {
            Ok(count) if count == bytes.len() => Ok(()),
            _ => Err(Errno::FAULT),
        }
    }

    /// Reads the C string at `address`. Returns `None` if there is no NUL within `limit` bytes.
    pub(super) fn read_c_string(&self, address: u64, limit: usize) -> Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        while bytes.len() < limit {
            let chunk_address = address.wrapping_add(bytes.len() as u64);
            // Most strings are short, so the chunk size starts small.
            let chunk_size = (limit - bytes.len()).min(bytes.len() * 8 + 256);
            let chunk = self.read_memory(
                chunk_address,
                chunk_size.min(MIN_PAGE_SIZE - chunk_address as usize % MIN_PAGE_SIZE),
            )?;
            let nul_index = chunk.iter().position(|&byte| byte == 0);
            bytes.extend(&chunk[..nul_index.unwrap_or(chunk.len())]);
            if nul_index.is_some() {
                return Ok(Some(bytes));
            }
        }
        Ok(None)
    }

    /// Makes [`read_path`](Self::read_path) return `path` for `path_arg`.
    pub(super) fn set_path(&self, path_arg: PathArg, path: PathBuf) {
        self.fixed_paths.borrow_mut().push((path_arg.path, path));
    }

    /// Reads the path of `path_arg`. An empty path is `ENOENT` without `AT_EMPTY_PATH`.
    pub(super) fn read_path(&self, path_arg: PathArg) -> Result<PathBuf> {
        if let Some((_, path)) =
            self.fixed_paths.borrow().iter().rfind(|fixed| fixed.0 == path_arg.path)
        {
            return Ok(path.clone());
        }
        let bytes =
            self.read_c_string(path_arg.path.unwrap_or(0), PATH_MAX)?.ok_or(Errno::NAMETOOLONG)?;
        if bytes.is_empty() && path_arg.flags & AT_EMPTY_PATH == 0 {
            return Err(Errno::NOENT);
        }
        Ok(path_from_bytes(&bytes).into())
    }

    pub(super) fn read_pid(&self) -> Result<i32> {
        Ok(self.procfs.read_status(self.tid)?.parse_field("Tgid", 10)? as i32)
    }

    /// Returns the thread's name and a newline. A thread can set its own, so it must not add access.
    pub(super) fn read_name(&self) -> Result<Vec<u8>> {
        self.procfs.read(&format!("{}/comm", self.tid))
    }

    pub(super) fn read_umask(&self) -> Result<u32> {
        self.procfs.read_status(self.tid)?.parse_umask()
    }

    fn fd_symlink_path(&self, fd: i32) -> String {
        match fd {
            AT_FDCWD => format!("{}/cwd", self.tid),
            _ => format!("{}/fd/{fd}", self.tid),
        }
    }

    /// Opens the caller's `fd`, or its working directory for `AT_FDCWD`, with `O_PATH`.
    pub(super) fn open_fd_path(&self, fd: i32, extra_flags: OFlags) -> Result<OwnedFd> {
        let handle = self.procfs.open_entry(&self.fd_symlink_path(fd), OFlags::PATH | extra_flags);
        handle.map_err(|errno| if errno == Errno::NOENT { Errno::BADF } else { errno })
    }

    /// Duplicates the caller's `fd` with `pidfd_getfd`. A socket cannot be reopened through
    /// `/proc`.
    pub(super) fn duplicate_fd(&self, fd: i32) -> Result<OwnedFd> {
        // rustix asserts that a descriptor number is not negative.
        if fd < 0 {
            return Err(Errno::BADF);
        }
        let open_pidfd = |id, flags| pidfd_open(Pid::from_raw(id).ok_or(Errno::SRCH)?, flags);
        // A thread has a pidfd of its own from Linux 6.9.
        let pidfd = open_pidfd(self.tid, PIDFD_THREAD)
            .or_else(|_| open_pidfd(self.read_pid()?, PidfdFlags::empty()))?;
        let file = pidfd_getfd(pidfd, fd, PidfdGetfdFlags::empty())?;
        self.check_still_waiting().map(|()| file)
    }

    /// Fails with `EMFILE` if the caller has no free descriptor number.
    pub(super) fn check_fd_available(&self) -> Result<()> {
        let limit = read_soft_limit(self.tid, Resource::Nofile)?.min(i32::MAX as u64) as i32;
        // The kernel may lack `kcmp`, and a container may block it.
        let is_listed = |fd| self.procfs.stat(&self.fd_symlink_path(fd)).is_ok();
        let is_free = |fd| !has_descriptor(self.tid, fd).unwrap_or_else(|_| is_listed(fd));
        if (0..limit).rev().any(is_free) { Ok(()) } else { Err(Errno::MFILE) }
    }

    /// An empty `path` resolves to the object of `dirfd`.
    pub(super) fn resolve_at(
        &self,
        dirfd: i32,
        path: &Path,
        final_component: FinalComponent,
    ) -> Result<ResolvedPath> {
        if path.is_empty() {
            return self.check_procfs_access(ResolvedPath::from_fd(
                self.open_fd_path(dirfd, OFlags::empty())?,
            )?);
        }
        match path.has_root() {
            true => self.run_resolver(Resolver::from_root()?, path, final_component),
            false => self.resolve_from(
                self.open_fd_path(dirfd, OFlags::DIRECTORY)?,
                path,
                final_component,
            ),
        }
    }

    pub(super) fn resolve_from(
        &self,
        start: OwnedFd,
        path: &Path,
        final_component: FinalComponent,
    ) -> Result<ResolvedPath> {
        let start_path = self
            .procfs
            .read_directory_path(&start)
            .map_or_else(|| canonical_fd_path(&start), Ok)?;
        self.run_resolver(Resolver::from_directory(start, start_path), path, final_component)
    }

    fn run_resolver(
        &self,
        resolver: Resolver<'_>,
        path: &Path,
        final_component: FinalComponent,
    ) -> Result<ResolvedPath> {
        self.check_procfs_access(resolver.with_caller(self).resolve(path, final_component)?)
    }

    fn check_procfs_access(&self, resolved: ResolvedPath) -> Result<ResolvedPath> {
        if let Ok((handle, stat)) = resolved.object()
            && is_on_procfs(handle, stat)
        {
            self.procfs.check_access(&resolved.real_path, stat)?;
        }
        self.check_still_waiting().map(|()| resolved)
    }

    /// Resolves the directory entry that a system call creates, renames or removes.
    pub(super) fn resolve_entry(&self, path_arg: PathArg) -> Result<ResolvedPath> {
        self.resolve_at(path_arg.dirfd, &self.read_path(path_arg)?, FinalComponent::Entry)
    }

    /// Resolves the object that a system call operates on.
    pub(super) fn resolve_object(&self, path_arg: PathArg) -> Result<ResolvedPath> {
        if path_arg.flags & !PathArg::FLAGS != 0 {
            return Err(Errno::INVAL);
        }
        if path_arg.path.is_some() {
            let follow = path_arg.flags & AT_SYMLINK_NOFOLLOW == 0;
            let final_component =
                if follow { FinalComponent::Follow } else { FinalComponent::NoFollow };
            return self.resolve_at(path_arg.dirfd, &self.read_path(path_arg)?, final_component);
        } else if path_arg.flags != 0 {
            return Err(Errno::INVAL);
        } else if path_arg.dirfd < 0 || !self.is_open(path_arg.dirfd) {
            return Err(Errno::BADF);
        }
        self.resolve_at(path_arg.dirfd, Path::new(""), FinalComponent::Follow)
    }

    /// Whether `fd` is open without `O_PATH`. The mode of its `/proc` symlink reflects the access
    /// mode.
    fn is_open(&self, fd: i32) -> bool {
        self.procfs.stat(&self.fd_symlink_path(fd)).is_ok_and(|stat| stat.mode != 0)
    }
}

impl path::Caller for Caller<'_> {
    fn read_self_symlink(&self, name: &[u8]) -> Result<Option<Vec<u8>>> {
        self.used_magic_link.set(true);
        Ok(match name {
            b"self" => Some(self.read_pid()?.to_string().into()),
            b"thread-self" => Some(format!("{}/task/{}", self.read_pid()?, self.tid).into()),
            _ => None,
        })
    }

    fn check_magic_link(&self, symlink: &Path) -> Result<()> {
        self.procfs.check_path_access(symlink)
    }
}
