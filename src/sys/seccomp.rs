//! seccomp filters, and the listener for their notifications.
//! [seccomp_unotify(2)](https://man7.org/linux/man-pages/man2/seccomp_unotify.2.html)

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::{Errno, Result};

use super::check_return;

/// After the broker receives a notification, only a fatal signal interrupts the caller. Otherwise a
/// system call that the broker has performed could be restarted and performed twice.
const LISTENER_FLAGS: libc::c_ulong =
    libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
const SYNC_WAKE_UP: usize = 1;

fn set_filter(flags: libc::c_ulong, program: Option<&[libc::sock_filter]>) -> Result<libc::c_long> {
    let program = program
        .map(|code| libc::sock_fprog { len: code.len() as u16, filter: code.as_ptr().cast_mut() });
    let program = program.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: the kernel only copies the program, and refuses a null one.
    check_return(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, program)
    })
}

/// Adds a filter to the calling thread.
pub(crate) fn install_filter(program: &[libc::sock_filter]) -> Result<()> {
    set_filter(0, Some(program)).map(drop)
}

/// Installs a filter that uses `SECCOMP_RET_USER_NOTIF`, and returns its listener.
pub(super) fn install_with_listener(program: &[libc::sock_filter]) -> Result<OwnedFd> {
    let fd = set_filter(LISTENER_FLAGS, Some(program))?;
    // SAFETY: with this flag the result is a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// Checks that the calling thread can create a seccomp listener.
pub(crate) fn probe_listener() -> Result<()> {
    // The kernel checks the flags, then reads the program, and only then looks for a listener
    // among the filters that are there already.
    match set_filter(LISTENER_FLAGS, None) {
        Err(Errno::FAULT) => {}
        other => return other.map(drop),
    }
    // SAFETY: the system call takes no pointer.
    if unsafe { libc::prctl(libc::PR_GET_SECCOMP) } == 0 {
        return Ok(());
    }
    // A filter cannot be removed, so a temporary thread installs it.
    let probe_thread = std::thread::Builder::new().spawn(|| {
        let (code, k) = (libc::BPF_RET as u16, libc::SECCOMP_RET_ALLOW);
        rustix::thread::set_no_new_privs(true)?;
        install_with_listener(&[libc::sock_filter { code, jt: 0, jf: 0, k }])
    });
    // Any other failure may be transient. It is reported if it recurs with the command's filter.
    match probe_thread.map(std::thread::JoinHandle::join) {
        Ok(Ok(Err(Errno::BUSY))) => Err(Errno::BUSY),
        _ => Ok(()),
    }
}

/// A trapped system call that awaits a response.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Notification {
    pub id: u64,
    pub tid: i32,
    pub number: i32,
    pub args: [u64; 6],
}

pub(crate) struct Listener {
    fd: OwnedFd,
    has_sync_responses: AtomicBool,
}

impl Listener {
    pub(crate) fn new(fd: OwnedFd) -> Listener {
        let listener = Listener { fd, has_sync_responses: true.into() };
        listener.set_sync_wake_up(true);
        listener
    }

    /// Sets `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP` (Linux 6.6), with which the caller and the broker
    /// wake each other on the same CPU. That is several times faster. An older kernel's error is
    /// harmless.
    fn set_sync_wake_up(&self, is_enabled: bool) {
        let flags = if is_enabled { SYNC_WAKE_UP } else { 0 };
        // SAFETY: this request takes its flags by value.
        unsafe { libc::ioctl(self.fd.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, flags) };
    }

    /// Sets whether a response wakes the caller on the responding thread's CPU. A notification
    /// always wakes its receiver on the caller's CPU.
    pub(crate) fn set_sync_responses(&self, is_enabled: bool) {
        self.has_sync_responses.store(is_enabled, Relaxed);
    }

    pub(crate) fn receive(&self) -> Result<Notification> {
        // SAFETY: the structure holds only integers, and the kernel requires it to be zeroed.
        let mut notification: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: this request fills in a `seccomp_notif`.
        check_return(unsafe {
            libc::ioctl(self.fd.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notification)
        })?;
        let libc::seccomp_data { nr: number, args, .. } = notification.data;
        Ok(Notification { id: notification.id, tid: notification.pid as i32, number, args })
    }

    /// Whether notification `id` is still pending, so that the caller's thread id has not been
    /// reused.
    pub(crate) fn is_waiting(&self, id: u64) -> bool {
        // SAFETY: this request reads a 64-bit id.
        let check_id = || unsafe {
            check_return(libc::ioctl(self.fd.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &id))
        };
        rustix::io::retry_on_intr(check_id).is_ok()
    }

    /// Completes the system call with a return value or an errno.
    pub(crate) fn send_result(&self, id: u64, result: std::result::Result<i64, i32>) -> Result<()> {
        let (val, error) = result.map_or_else(|errno| (0, -errno), |value| (value, 0));
        self.send(libc::seccomp_notif_resp { id, val, error, flags: 0 })
    }

    /// Responds with `SECCOMP_USER_NOTIF_FLAG_CONTINUE`, so that the kernel performs the system
    /// call.
    pub(crate) fn send_continue(&self, id: u64) -> Result<()> {
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        self.send(libc::seccomp_notif_resp { id, val: 0, error: 0, flags })
    }

    fn send(&self, mut response: libc::seccomp_notif_resp) -> Result<()> {
        let is_async = !self.has_sync_responses.load(Relaxed);
        is_async.then(|| self.set_sync_wake_up(false));
        // SAFETY: this request reads a `seccomp_notif_resp`.
        let result = rustix::io::retry_on_intr(|| unsafe {
            check_return(libc::ioctl(
                self.fd.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_SEND,
                &mut response,
            ))
        });
        is_async.then(|| self.set_sync_wake_up(true));
        result.map(drop)
    }

    /// Duplicates `file` into the caller, and returns the new descriptor number. It sends no
    /// response: with `SECCOMP_ADDFD_FLAG_SEND`, a broker that is stopped or frozen in the ioctl
    /// would make the caller's system call return 0.
    pub(crate) fn add_fd(&self, id: u64, file: BorrowedFd, cloexec: bool) -> Result<i32> {
        let request = libc::seccomp_notif_addfd {
            id,
            flags: 0,
            srcfd: file.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: if cloexec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: this request reads a `seccomp_notif_addfd`.
        rustix::io::retry_on_intr(|| unsafe {
            check_return(libc::ioctl(
                self.fd.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_ADDFD,
                &request,
            ))
        })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
