//! The descriptors that Python passes by number.
#![allow(unsafe_code)]

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::{DupFlags, Errno, FdFlags, dup3, fcntl_getfd};

fn with_fd<T>(fd: RawFd, work: impl FnOnce(BorrowedFd) -> io::Result<T>) -> io::Result<T> {
    if fd < 0 {
        return Err(Errno::BADF.into());
    }
    // SAFETY: the Python caller keeps `fd` open, as for `os.dup`. Otherwise `work` gets `EBADF`.
    work(unsafe { BorrowedFd::borrow_raw(fd) })
}

pub fn duplicate_fd(fd: RawFd) -> io::Result<OwnedFd> {
    with_fd(fd, |fd| fd.try_clone_to_owned())
}

/// Whether `fd` is open, and would stay open across an exec.
pub fn is_inheritable(fd: RawFd) -> bool {
    with_fd(fd, |fd| Ok(fcntl_getfd(fd)?)).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC))
}

/// Makes the open descriptor `fd` refer to the file of `replacement`.
pub fn replace_fd(fd: RawFd, replacement: &OwnedFd) -> io::Result<()> {
    // SAFETY: `fd` is open, and is not closed here, so its owner still has a valid descriptor.
    let mut target = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(fd) });
    Ok(dup3(replacement, &mut target, DupFlags::CLOEXEC)?)
}
