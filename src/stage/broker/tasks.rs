//! Confines signals to the jail, and enforces its process limit.

use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::Errno;
use rustix::termios::tcgetattr;

use super::caller::Caller;
use super::{Outcome, Reply, lock};
use crate::path::Stat;
use crate::procfs::{ProcessStat, is_descendant, list_descendants};
use crate::seccomp::AsyncRequest;
use crate::sys::process::kill;

/// The maximum time for the child of an allowed fork to appear in `/proc`.
const FORK_VISIBILITY_TIMEOUT: Duration = Duration::from_millis(50);

/// `signal` is set only for `kill`, whose `target` can be a group with members outside the jail.
pub(super) fn handle_signal(caller: &Caller, target: i32, signal: Option<i32>) -> Outcome {
    // A process group whose id is the pid of a jailed process was created in the jail.
    let is_inside = (!matches!(target, -1 | 0)).then(|| is_descendant(target.wrapping_abs()));
    let signal = match (is_inside, signal) {
        (Some(Some(true)), _) => return Ok(Reply::Continue),
        (_, Some(signal)) if target <= 0 => signal,
        (Some(Some(false)), _) => return Err(Errno::PERM.into()),
        (Some(None), _) => return Err(Errno::SRCH.into()),
        (None, _) => return Err(Errno::INVAL.into()),
    };
    let sender = ProcessStat::read(caller.read_pid()?).ok_or(Errno::SRCH)?;
    caller.check_still_waiting()?;
    let members = list_descendants().into_iter().filter(|process| match target {
        0 => process.pgid == sender.pgid,
        -1 => process.pid != sender.pid,
        _ => process.pgid == target.wrapping_neg(),
    });
    let results = members.map(|member| kill(member.pid, signal));
    results.reduce(Result::or).unwrap_or(Err(Errno::SRCH))?;
    Ok(Reply::Done)
}

/// Refuses `O_ASYNC` on a terminal, whose foreground group may be outside the jail.
pub(super) fn set_async(caller: &Caller, fd: i32, request: AsyncRequest) -> Outcome {
    let file = caller.duplicate_fd(fd)?;
    let flags = match request {
        AsyncRequest::Fcntl(flags) => OFlags::from_bits_retain(flags),
        AsyncRequest::Ioctl(address) if caller.read_memory(address, 4)? == [0; 4] => {
            fcntl_getfl(&file)? - OFlags::ASYNC
        }
        AsyncRequest::Ioctl(_) => fcntl_getfl(&file)? | OFlags::ASYNC,
    };
    if flags.contains(OFlags::ASYNC) && Stat::of(&file)?.is_device() && may_be_terminal(&file) {
        return Err(Errno::PERM.into());
    }
    fcntl_setfl(&file, flags)?;
    Ok(Reply::Done)
}

/// Landlock may deny `TCGETS`, and it fails on a terminal after a hangup, so only `ENOTTY` and
/// `EINVAL` rule out a terminal.
fn may_be_terminal(device: &OwnedFd) -> bool {
    !matches!(tcgetattr(device), Err(Errno::NOTTY | Errno::INVAL))
}

/// Limits the jail's thread count where `RLIMIT_NPROC` cannot.
pub(super) struct TaskLimiter {
    limit: u64,
    /// The thread id and the time of each recently allowed fork.
    pending_forks: Mutex<Vec<(i32, Instant)>>,
}

impl TaskLimiter {
    pub(super) fn new(limit: Option<u64>) -> TaskLimiter {
        TaskLimiter { limit: limit.unwrap_or(u64::MAX), pending_forks: Mutex::default() }
    }

    pub(super) fn check_fork(&self, caller: &Caller) -> Outcome {
        let mut pending_forks = lock(&self.pending_forks);
        loop {
            pending_forks.retain(|(tid, allowed_at)| {
                *tid != caller.tid && allowed_at.elapsed() < FORK_VISIBILITY_TIMEOUT
            });
            let count: u64 = list_descendants().iter().map(|process| process.thread_count).sum();
            if count >= self.limit {
                return Err(Errno::AGAIN.into());
            }
            if count + (pending_forks.len() as u64) < self.limit {
                pending_forks.push((caller.tid, Instant::now()));
                return Ok(Reply::Continue);
            }
            std::thread::sleep(FORK_VISIBILITY_TIMEOUT / 10);
        }
    }
}
