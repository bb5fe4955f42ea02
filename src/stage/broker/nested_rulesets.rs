//! Tracks the processes that have applied a Landlock ruleset of their own.
//!
//! A system call that the broker emulates would bypass such a ruleset, so those processes get no
//! emulation. The kernel does not expose a process's Landlock domain. The broker therefore lowers
//! its hard `RLIMIT_LOCKS`, which Linux does not enforce, which children inherit, and which a
//! process without capabilities cannot raise.

use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use super::caller::Caller;
use super::{Outcome, Reply};
use crate::sys::process::read_limit;

fn read_initial_limit() -> u64 {
    getrlimit(Resource::Locks).maximum.unwrap_or(u64::MAX)
}

impl Caller<'_> {
    /// Handles `landlock_restrict_self`.
    pub(super) fn mark_own_ruleset(&self) -> Outcome {
        if !self.has_own_ruleset() {
            let marker = Some(read_initial_limit().saturating_sub(1));
            let pid = Pid::from_raw(self.tid).ok_or(Errno::SRCH)?;
            self.check_still_waiting()?;
            prlimit(Some(pid), Resource::Locks, Rlimit { current: marker, maximum: marker })?;
        }
        Ok(Reply::Continue)
    }

    /// Also true if that cannot be determined.
    pub(super) fn has_own_ruleset(&self) -> bool {
        let limit = read_limit(self.tid, Resource::Locks);
        !limit.is_ok_and(|limit| limit.rlim_max >= read_initial_limit().max(1))
    }
}
