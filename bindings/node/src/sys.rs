//! System calls on descriptors that JavaScript knows only by number.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

/// Duplicates the descriptor `number`, or fails with `EBADF` if it is not open.
pub fn duplicate_fd(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: this `fcntl` command accesses no memory, and leaves `number` unchanged.
    match unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        duplicate => Ok(unsafe { OwnedFd::from_raw_fd(duplicate) }),
    }
}

/// Makes the descriptor `number`, which a `FileHandle` owns, refer to the open file of `source`.
pub fn replace_fd(number: RawFd, source: BorrowedFd) -> io::Result<()> {
    // SAFETY: `dup3` accesses no memory. The only caller passes the descriptor of a `FileHandle`
    // that it has just opened and not shared, and that handle still owns it afterwards.
    match unsafe { libc::dup3(source.as_raw_fd(), number, libc::O_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
