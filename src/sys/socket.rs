//! Socket system calls that take a raw `sockaddr` or option value as bytes.

use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Result;

use super::check_return;

pub(crate) fn bind(socket: impl AsFd, address: &[u8]) -> Result<()> {
    let (fd, length) = (socket.as_fd().as_raw_fd(), address.len() as u32);
    // SAFETY: the kernel copies `length` bytes, and needs no alignment.
    check_return(unsafe { libc::bind(fd, address.as_ptr().cast(), length) }).map(drop)
}

pub(crate) fn connect(socket: impl AsFd, address: &[u8]) -> Result<()> {
    let (fd, length) = (socket.as_fd().as_raw_fd(), address.len() as u32);
    // SAFETY: as for `bind`.
    check_return(unsafe { libc::connect(fd, address.as_ptr().cast(), length) }).map(drop)
}

pub(crate) fn set_option(socket: impl AsFd, level: i32, name: i32, value: &[u8]) -> Result<()> {
    let (fd, length) = (socket.as_fd().as_raw_fd(), value.len() as u32);
    // SAFETY: as for `bind`.
    check_return(unsafe { libc::setsockopt(fd, level, name, value.as_ptr().cast(), length) })
        .map(drop)
}

/// Brings up the `lo` interface, which also assigns its addresses.
#[cfg(feature = "native")]
pub(crate) fn bring_up_loopback() -> Result<()> {
    use rustix::net::{AddressFamily, SocketType, socket};
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: the structure holds only integers and a union of them.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as _;
    // SAFETY: this request reads an `ifreq`.
    check_return(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) })
        .map(drop)
}
