//! Pseudoterminal ioctls. [ioctl_tty(2)](https://man7.org/linux/man-pages/man2/ioctl_tty.2.html)

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use rustix::io::Result;

use super::check_return;

/// Opens the slave of `master` with `O_PATH`, which works while the pty is still locked.
pub(crate) fn open_slave_path(master: impl AsFd) -> Result<OwnedFd> {
    let (fd, flags) = (master.as_fd().as_raw_fd(), libc::O_PATH | libc::O_CLOEXEC);
    // SAFETY: this request takes its flags by value.
    let slave = check_return(unsafe { libc::ioctl(fd, libc::TIOCGPTPEER, flags) })?;
    // SAFETY: the result is a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(slave) })
}
