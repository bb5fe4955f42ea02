//! The system calls that rustix and nix lack, or offer only as `unsafe`.
#![allow(unsafe_code)]

pub(crate) mod landlock;
pub(crate) mod namespace;
pub(crate) mod process;
pub(crate) mod pty;
pub(crate) mod seccomp;
pub(crate) mod socket;
pub(crate) mod spawn;

use rustix::io::{Errno, Result};

/// Converts a libc return value, where -1 means that `errno` is set.
fn check_return<T: PartialEq + From<i8>>(result: T) -> Result<T> {
    if result == T::from(-1) { Err(to_errno(nix::Error::last())) } else { Ok(result) }
}

pub(crate) fn to_errno(error: nix::Error) -> Errno {
    Errno::from_raw_os_error(error as i32)
}

/// Sets `MOUNT_ATTR_*` flags on `mount`, and on its submounts if `recursive`.
#[cfg(feature = "native")]
pub(crate) fn set_mount_attributes(
    mount: impl std::os::fd::AsFd,
    flags: rustix::mount::MountAttrFlags,
    recursive: bool,
) -> Result<()> {
    change_mount_attributes(mount, [flags.bits().into(), 0, 0, 0], recursive)
}

pub(crate) fn clear_read_only_flag(mount: impl std::os::fd::AsFd) -> Result<()> {
    change_mount_attributes(mount, [0, libc::MOUNT_ATTR_RDONLY, 0, 0], false)
}

/// `attributes` begins with the flags to set and the flags to clear.
/// [mount_setattr(2)](https://man7.org/linux/man-pages/man2/mount_setattr.2.html)
fn change_mount_attributes(
    mount: impl std::os::fd::AsFd,
    attributes: [u64; 4],
    recursive: bool,
) -> Result<()> {
    let fd = std::os::fd::AsRawFd::as_raw_fd(&mount.as_fd());
    let at_flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let size = size_of_val(&attributes);
    // SAFETY: `struct mount_attr` is four 64-bit fields, and the kernel only reads them.
    check_return(unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), at_flags, &attributes, size)
    })
    .map(drop)
}

/// Registers `fd` for read readiness with the current Tokio runtime.
#[cfg(feature = "tokio")]
pub(crate) fn register_async_fd(
    fd: std::os::fd::OwnedFd,
) -> std::io::Result<tokio::io::unix::AsyncFd<std::os::fd::OwnedFd>> {
    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;
    // SAFETY: the `AsyncFd` owns the descriptor, which stays open until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}
