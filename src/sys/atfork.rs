//! The handler that runs in the child of a `fork`.
//! [pthread_atfork(3)](https://man7.org/linux/man-pages/man3/pthread_atfork.3.html)
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use nix::libc;

static GENERATION: AtomicU64 = AtomicU64::new(0);
/// One bit for each descriptor below the kernel's default `fs.nr_open`. A lock would not be safe in
/// the handler.
static MARKED_FDS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];
static USED_WORD_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Returns a number that is greater in a forked child than in each of its ancestors. Unlike a pid,
/// it is never reused, and reading it takes no system call.
pub(super) fn get_generation() -> u64 {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    // Two threads may both register the handler, which is idempotent but for the increment.
    if !IS_REGISTERED.load(SeqCst) {
        // SAFETY: the handler uses only atomics and async-signal-safe functions.
        let result = unsafe { libc::pthread_atfork(None, None, Some(handle_fork_in_child)) };
        IS_REGISTERED.fetch_or(result == 0, SeqCst);
    }
    GENERATION.load(SeqCst)
}

/// Sets whether a forked child loses its duplicate of `fd`.
pub(super) fn set_close_on_fork(fd: RawFd, is_set: bool) {
    let (index, bit) = (fd as usize / 64, 1 << (fd % 64));
    let Some(word) = MARKED_FDS.get(index) else { return };
    if is_set {
        USED_WORD_COUNT.fetch_max(index + 1, SeqCst);
        word.fetch_or(bit, SeqCst);
    } else {
        word.fetch_and(!bit, SeqCst);
    }
}

extern "C" fn handle_fork_in_child() {
    GENERATION.fetch_add(1, SeqCst);
    let word_count = USED_WORD_COUNT.swap(0, SeqCst);
    if word_count == 0 {
        return;
    }
    // Each number stays in use, because its owner has been copied too and may still close it.
    // SAFETY: the path is a C string.
    let placeholder = unsafe { libc::open(c"/".as_ptr(), libc::O_PATH | libc::O_CLOEXEC) };
    for (index, word) in MARKED_FDS[..word_count].iter().enumerate() {
        let bits = word.swap(0, SeqCst);
        for offset in (0..64).filter(|offset| bits >> offset & 1 == 1) {
            // SAFETY: the descriptor's owner asked for this, and the child has no other thread.
            unsafe { libc::dup3(placeholder, (index * 64 + offset) as RawFd, libc::O_CLOEXEC) };
        }
    }
    // SAFETY: nothing else has this descriptor.
    unsafe { libc::close(placeholder) };
}
