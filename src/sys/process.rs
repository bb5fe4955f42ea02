//! System calls on processes: descriptors, signals, limits and scheduling.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use rustix::io::{FdFlags, Result, fcntl_setfd};
use rustix::process::{Pid, Resource};

use super::{check_return, to_errno};

/// Whether this program was started with more privilege than its caller has.
pub(crate) fn is_set_id() -> bool {
    // SAFETY: the call only reads the auxiliary vector.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// Takes ownership of the inherited `fd`, and closes every other descriptor above 2. Must be called
/// before the process opens any descriptor.
pub(crate) fn close_all_except(fd: RawFd) -> Result<OwnedFd> {
    close_range(3, fd as u32 - 1)?;
    close_range(fd as u32 + 1, u32::MAX)?;
    // SAFETY: if the number is not open, the call fails.
    fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::CLOEXEC)?;
    // SAFETY: `fd` is open, and has no owner in a process that has just started.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

pub(super) fn close_range(first: u32, last: u32) -> Result<()> {
    if first > last {
        return Ok(());
    }
    // SAFETY: both callers run right after or right before an exec, so no owner of these
    // descriptors will use them.
    check_return(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) }).map(drop)
}

/// Discards each signal that is pending in the calling thread, which must block them all.
pub(crate) fn discard_pending_signals() {
    let (signals, timeout) = (nix::sys::signal::SigSet::all(), libc::timespec::default());
    // SAFETY: the call only reads the set and the timeout.
    while unsafe { libc::sigtimedwait(signals.as_ref(), std::ptr::null_mut(), &timeout) } > 0 {}
}

/// Forks a single-threaded stage. Returns the child's pid in the parent, and `None` in the child.
pub(crate) fn fork_stage() -> Result<Option<Pid>> {
    // SAFETY: with one thread, no lock can be held by another.
    check_return(unsafe { libc::fork() }).map(Pid::from_raw)
}

/// Installs an empty handler without `SA_RESTART`, so that `signal` interrupts a blocking system
/// call.
pub(crate) fn install_interrupt_handler(signal: Signal) -> Result<()> {
    extern "C" fn ignore_signal(_: c_int) {}
    let action =
        SigAction::new(SigHandler::Handler(ignore_signal), SaFlags::empty(), SigSet::empty());
    // SAFETY: a handler that does nothing is safe to run anywhere.
    unsafe { sigaction(signal, &action) }.map(drop).map_err(to_errno)
}

/// Sends `signal`, which may be a real-time signal, to the process `target`, or to a process group
/// if `target` is negative.
pub(crate) fn kill(target: i32, signal: i32) -> Result<()> {
    // SAFETY: the system call takes no pointer.
    check_return(unsafe { libc::kill(target, signal) }).map(drop)
}

/// Detaches from the stopped `tracee` and delivers `signal`. Fails with `ESRCH` for any other
/// process.
pub(crate) fn detach_tracee(tracee: Pid, signal: i32) -> Result<()> {
    // `execve` raises `SIGTRAP` only because the process is traced.
    let signal = if signal == libc::SIGTRAP { 0 } else { signal };
    // SAFETY: this request takes no pointer.
    check_return(unsafe {
        libc::ptrace(libc::PTRACE_DETACH, tracee.as_raw_pid(), 0usize, signal as usize)
    })
    .map(drop)
}

/// Reads the soft limit on `resource` of the process `pid`.
pub(crate) fn read_soft_limit(pid: i32, resource: Resource) -> Result<u64> {
    read_limit(pid, resource).map(|limit| limit.rlim_cur)
}

pub(crate) fn read_limit(pid: i32, resource: Resource) -> Result<libc::rlimit> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the kernel fills in `limit`, and with a null pointer sets nothing.
    check_return(unsafe { libc::prlimit(pid, resource as _, std::ptr::null(), &mut limit) })?;
    Ok(limit)
}

/// Reads the CPU time that the kernel compares with `RLIMIT_CPU` for the process `pid`. It is
/// sampled at timer ticks, and so differs from the times in `/proc`.
pub(crate) fn read_limited_cpu_time(pid: i32) -> Result<Duration> {
    // The kernel's `make_process_cpuclock(pid, CPUCLOCK_PROF)`.
    let (clock_id, mut time) = (!pid << 3, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: the kernel fills in `time`.
    check_return(unsafe { libc::clock_gettime(clock_id, &mut time) })?;
    Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// [kcmp(2)](https://man7.org/linux/man-pages/man2/kcmp.2.html)
pub(crate) fn has_same_address_space(tid: i32, other_tid: i32) -> Result<bool> {
    const KCMP_VM: c_int = 1;
    // SAFETY: this comparison takes no pointer.
    check_return(unsafe { libc::syscall(libc::SYS_kcmp, tid, other_tid, KCMP_VM, 0usize, 0usize) })
        .map(|ordering| ordering == 0)
}

/// Whether the thread `tid` has the descriptor `fd`, according to `kcmp`.
pub(crate) fn has_descriptor(tid: i32, fd: i32) -> Result<bool> {
    const KCMP_FILE: c_int = 0;
    let fd = fd as usize;
    // SAFETY: this comparison takes no pointer.
    match check_return(unsafe { libc::syscall(libc::SYS_kcmp, tid, tid, KCMP_FILE, fd, fd) }) {
        Err(rustix::io::Errno::BADF) => Ok(false),
        result => result.map(|_| true),
    }
}

/// Returns a child that has exited or stopped, with the signal that killed it, if one did. It is
/// not reaped. rustix does not return the pid, and nix fails on a real-time signal.
pub(crate) fn peek_waitable_child() -> Option<(Pid, Option<i32>)> {
    let options = libc::WEXITED | libc::WSTOPPED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: `info` is plain data. The kernel sets the fields of `SIGCHLD`, or leaves the pid 0.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        check_return(libc::waitid(libc::P_ALL, 0, &mut info, options)).ok()?;
        let is_killed = matches!(info.si_code, libc::CLD_KILLED | libc::CLD_DUMPED);
        Some((Pid::from_raw(info.si_pid())?, is_killed.then(|| info.si_status())))
    }
}

/// Sets the calling thread's time slice, which threads that it spawns do not inherit. Linux ignores
/// it before 6.12. [sched_setattr(2)](https://man7.org/linux/man-pages/man2/sched_setattr.2.html)
pub(crate) fn set_time_slice(slice: Duration) -> Result<()> {
    // SAFETY: the structure holds only integers.
    let mut attributes: libc::sched_attr = unsafe { std::mem::zeroed() };
    let size = size_of_val(&attributes);
    // SAFETY: the kernel writes at most `size` bytes.
    check_return(unsafe {
        libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0)
    })?;
    // Resetting on fork would also drop a real-time policy or a negative nice value.
    if attributes.sched_policy != libc::SCHED_OTHER as u32 || attributes.sched_nice < 0 {
        return Ok(());
    }
    attributes.sched_runtime = slice.as_nanos() as u64;
    attributes.sched_flags = libc::SCHED_FLAG_RESET_ON_FORK as u64;
    // SAFETY: the kernel reads as many bytes as `sched_getattr` stored in the `size` field.
    check_return(unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) })
        .map(drop)
}

/// Raises `signal` with its default action, even if it is blocked, ignored or handled. A program
/// can use this to stop or terminate in the same way as its command.
pub fn raise(signal: i32) {
    // SAFETY: the sets and the actions are plain data, and the old action is restored.
    unsafe {
        let (mut set, mut mask, mut action) = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, signal);
        let is_action_replaced = libc::sigaction(signal, &std::mem::zeroed(), &mut action) == 0;
        libc::raise(signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, &mut mask);
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut());
        if is_action_replaced {
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
}

/// Lists the paths from which the dynamic loader and the shared libraries were loaded.
pub(crate) fn list_loaded_libraries() -> Vec<PathBuf> {
    unsafe extern "C" fn append_library(
        info: *mut libc::dl_phdr_info,
        _: usize,
        list: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid entry, and the `list` pointer given to
        // `dl_iterate_phdr`.
        let (name, list) = unsafe { ((*info).dlpi_name, &mut *list.cast::<Vec<PathBuf>>()) };
        if !name.is_null() {
            // SAFETY: an entry's name is a C string.
            list.push(OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()).into());
        }
        0
    }
    let mut list: Vec<PathBuf> = Vec::new();
    // SAFETY: `list` outlives the call, and only `append_library` uses it meanwhile.
    unsafe { libc::dl_iterate_phdr(Some(append_library), (&raw mut list).cast()) };
    list.retain(|name| name.is_absolute());
    list
}
