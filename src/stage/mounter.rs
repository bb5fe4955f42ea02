//! The mounter: a process outside the jail that mounts deferred outputs once they exist.
//!
//! The stage cannot: it is under Landlock, has no capability, and does not see the host's mounts.
//! The engine sends the list of outputs first, so the stage cannot request any other path.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, fstatvfs, mkdirat, mknodat, unlinkat};
use rustix::io::{Errno, Result};
use rustix::mount::{
    MountFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, move_mount, open_tree, unmount,
};
use rustix::process::fchdir;
use serde::{Deserialize, Serialize};

use super::mounts::remount;
use crate::path::{Identity, open_no_symlinks, open_path_fd, open_path_fd_at};
use crate::plan::Output;
use crate::protocol::Channel;
use crate::sys::namespace::open_owning_user_namespace;
use crate::sys::to_errno;

const SEARCH_FLAGS: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);

/// Each `index` refers to the engine's list of outputs.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum MountRequest {
    /// The first request. It carries a descriptor of the jail's mount namespace.
    Join,
    /// Creates mount points for the first `depth` directories between the output's parent and the
    /// output.
    CreateAncestors {
        index: usize,
        depth: usize,
    },
    Attach {
        index: usize,
        identity: Identity,
    },
    Detach {
        index: usize,
        identity: Identity,
    },
}

/// The stage's end of the mounter's socket.
pub(super) struct MounterClient(Channel);

impl MounterClient {
    /// Makes the mounter join the calling process's mount namespace.
    pub(super) fn connect(socket: OwnedFd) -> Result<MounterClient> {
        let client = MounterClient(socket.into());
        client.exchange(&MountRequest::Join, Some(&open_own_namespace()?))?;
        Ok(client)
    }

    pub(super) fn send_request(&mut self, request: &MountRequest) -> Result<()> {
        self.exchange(request, None)
    }

    fn exchange(&self, request: &MountRequest, fd: Option<&File>) -> Result<()> {
        let sent = self.0.send(request, fd.map(AsFd::as_fd).as_slice());
        match sent.and_then(|()| self.0.receive::<std::result::Result<(), i32>>()) {
            Ok(Some((result, _))) => result.map_err(Errno::from_raw_os_error),
            Ok(None) | Err(_) => Err(Errno::IO),
        }
    }
}

fn open_own_namespace() -> Result<File> {
    rustix::fs::open("/proc/self/ns/mnt", OFlags::CLOEXEC, Mode::empty()).map(File::from)
}

/// Serves requests until the stage closes `channel`.
pub(crate) fn serve_mount_requests(channel: &Channel) -> std::io::Result<()> {
    let Some((outputs, _)) = channel.receive::<Vec<Output>>()? else { return Ok(()) };
    let mut namespaces = None;
    while let Some((request, mut fds)) = channel.receive()? {
        let get_output = |index: usize| outputs.get(index).ok_or(Errno::INVAL);
        let result = match (request, &namespaces) {
            (MountRequest::Join, None) => {
                let joined = fds.pop().ok_or(Errno::INVAL).and_then(Namespaces::join);
                joined.map(|joined| namespaces = Some(joined))
            }
            (MountRequest::CreateAncestors { index, depth }, Some(namespaces)) => get_output(index)
                .and_then(|output| namespaces.create_mount_point(output, depth, true)),
            (MountRequest::Attach { index, identity }, Some(namespaces)) => {
                get_output(index).and_then(|output| namespaces.attach(output, identity))
            }
            (MountRequest::Detach { index, identity }, Some(namespaces)) => {
                get_output(index).and_then(|output| namespaces.detach(output, identity))
            }
            _ => Err(Errno::INVAL),
        };
        channel.send(&result.map_err(Errno::raw_os_error), &[])?;
    }
    Ok(())
}

struct Namespaces {
    /// A copy of the host's mounts. Only a mount namespace that the jail's user namespace owns can
    /// be cloned from.
    host: File,
    jail: OwnedFd,
}

fn enter_namespace(namespace: impl AsFd) -> Result<()> {
    setns(namespace, CloneFlags::CLONE_NEWNS).map_err(to_errno)
}

fn split_path(path: &Path) -> Result<(&Path, &Path)> {
    path.parent().zip(path.file_name().map(Path::new)).ok_or(Errno::INVAL)
}

impl Namespaces {
    fn join(jail: OwnedFd) -> Result<Namespaces> {
        setns(open_owning_user_namespace(jail.as_fd())?, CloneFlags::CLONE_NEWUSER)
            .map_err(to_errno)?;
        unshare(CloneFlags::CLONE_NEWNS).map_err(to_errno)?;
        let host = open_own_namespace()?;
        enter_namespace(&jail)?;
        Ok(Namespaces { host, jail })
    }

    fn attach(&self, output: &Output, identity: Identity) -> Result<()> {
        enter_namespace(&self.host)?;
        let (source, stat) = open_path_fd(&output.path)?;
        if stat.id != identity {
            return Err(Errno::STALE);
        }
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE
            | OpenTreeFlags::AT_EMPTY_PATH;
        let tree = open_tree(&source, "", flags)?;
        self.create_mount_point(
            output,
            output.relative_path().iter().count(),
            stat.file_type.is_dir(),
        )?;

        enter_namespace(&self.jail)?;
        let (directory_path, name) = split_path(&output.path)?;
        let directory = open_no_symlinks(CWD, directory_path, SEARCH_FLAGS)?;
        let (mount_point, _) = open_path_fd_at(&directory, name)?;
        let flags =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        move_mount(&tree, "", mount_point, "", flags)?;
        // A mount point cannot be replaced, so `name` still resolves to it.
        fchdir(directory)?;
        remount(name, fstatvfs(&tree)?.f_flag, MountFlags::NOSUID | MountFlags::NODEV)
    }

    fn detach(&self, output: &Output, identity: Identity) -> Result<()> {
        enter_namespace(&self.jail)?;
        let (directory_path, name) = split_path(&output.path)?;
        // The kernel detaches the mount itself when the host removes its mount point.
        let Ok(directory) = open_no_symlinks(CWD, directory_path, SEARCH_FLAGS) else {
            return Ok(());
        };
        let Ok((_, stat)) = open_path_fd_at(&directory, name) else { return Ok(()) };
        if !stat.is_mount_root || stat.id != identity {
            return Ok(());
        }
        fchdir(directory)?;
        unmount(name, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)?;
        if output.skeleton_rights.is_some() {
            self.enter_writable_skeleton(output)?;
            let flags = if stat.file_type.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            unlinkat(open_no_symlinks(CWD, directory_path, SEARCH_FLAGS)?, name, flags)?;
        }
        Ok(())
    }

    /// Creates the first `depth` components of the output's relative path, if its parent is on a
    /// skeleton tmpfs. The last is a regular file unless `is_directory`.
    fn create_mount_point(&self, output: &Output, depth: usize, is_directory: bool) -> Result<()> {
        if output.skeleton_rights.is_none() {
            return Ok(());
        }
        self.enter_writable_skeleton(output)?;
        let (mut directory, _) = open_path_fd(&output.parent)?;
        for (index, name) in output.relative_path().iter().take(depth).enumerate() {
            let result = match is_directory || index + 1 < depth {
                true => mkdirat(&directory, name, Mode::from_raw_mode(0o555)),
                false => mknodat(&directory, name, FileType::RegularFile, Mode::empty(), 0),
            };
            result.or_else(|errno| if errno == Errno::EXIST { Ok(()) } else { Err(errno) })?;
            (directory, _) = open_path_fd_at(&directory, name.as_ref())?;
        }
        Ok(())
    }

    /// Enters a temporary copy of the jail's mounts in which the tmpfs that contains the output's
    /// parent is writable. The jail's own mount stays read-only.
    fn enter_writable_skeleton(&self, output: &Output) -> Result<()> {
        enter_namespace(&self.jail)?;
        unshare(CloneFlags::CLONE_NEWNS).map_err(to_errno)?;
        for path in output.parent.ancestors() {
            let (handle, stat) = open_path_fd(path)?;
            if stat.is_mount_root {
                let flags = fstatvfs(handle)?.f_flag - rustix::fs::StatVfsMountFlags::RDONLY;
                return remount(path, flags, MountFlags::empty());
            }
        }
        Err(Errno::INVAL)
    }
}
