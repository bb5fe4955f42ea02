//! Queries on namespace descriptors.
//! [ioctl_nsfs(2)](https://man7.org/linux/man-pages/man2/ioctl_nsfs.2.html)

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::Result;

use super::check_return;

/// Opens the user namespace that owns `namespace`.
pub(crate) fn open_owning_user_namespace(namespace: BorrowedFd) -> Result<OwnedFd> {
    // SAFETY: this request takes no argument.
    let fd = check_return(unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_USERNS) })?;
    // SAFETY: the kernel returned a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
