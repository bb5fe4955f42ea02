//! Lets the command write the few files in `/proc` that only describe one of the jail's processes,
//! as `pthread_setname_np` does for another thread.
//!
//! A Landlock rule could only cover all of `/proc`. That includes `autogroup`, which sets the
//! priority of the caller's whole session, and on the `landlock` arm the host's processes.

use std::ffi::OsStr;
use std::path::Path;

use libc::AT_FDCWD;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::caller::Caller;
use super::outputs::Route;
use super::procfs::is_on_procfs;
use super::{Broker, Reply};
use crate::checker::{CheckError, Operation};
use crate::path::{FinalComponent, Stat};
use crate::procfs::is_descendant;

const WRITABLE_FILES: [&str; 5] =
    ["comm", "oom_score_adj", "oom_adj", "coredump_filter", "clear_refs"];

impl Broker {
    pub(super) fn route_process_setting(
        &self,
        caller: &Caller,
        path: &Path,
        flags: OFlags,
    ) -> Result<Route, CheckError> {
        let is_candidate = flags.intersects(OFlags::ACCMODE)
            && !flags.intersects(OFlags::EXCL | OFlags::DIRECTORY)
            // Resolving any other path could block on another filesystem.
            && path.strip_prefix("/proc").is_ok_and(|path| parse_owner(path).is_some());
        let Some(writer) = self.private_files.proc_writer.as_ref().filter(|_| is_candidate) else {
            return Ok(Route::Unrelated);
        };
        let Ok(resolved) = caller.resolve_at(AT_FDCWD, path, FinalComponent::NoFollow) else {
            return Ok(Route::Unrelated);
        };
        let (Ok((handle, stat)), Ok(relative_path)) =
            (resolved.object(), resolved.real_path.strip_prefix("/proc"))
        else {
            return Ok(Route::Unrelated);
        };
        if !is_on_procfs(handle, stat)
            || parse_owner(relative_path).and_then(|pid| is_descendant(pid.parse().ok()?))
                != Some(true)
            || caller.has_own_ruleset()
        {
            return Ok(Route::Unrelated);
        }
        self.check_pty_denies(Operation::Write, &resolved)?;
        let file = writer.open_file(relative_path.into(), flags)?;
        // The process may have exited, and a host process may have taken its pid.
        if Stat::of(&file)?.id != stat.id {
            return Err(Errno::SRCH.into());
        }
        Ok(Route::Completed(Reply::File { file, cloexec: flags.contains(OFlags::CLOEXEC) }))
    }
}

/// Returns `PID` in `PID/NAME` or `PID/task/TID/NAME`, if `NAME` is one of [`WRITABLE_FILES`]. `PID`
/// can be `self` or `thread-self`.
fn parse_owner(relative_path: &Path) -> Option<&str> {
    match relative_path.iter().map(OsStr::to_str).collect::<Option<Vec<_>>>()?[..] {
        [pid, name] | [pid, "task", _, name] if WRITABLE_FILES.contains(&name) && pid != ".." => {
            Some(pid)
        }
        _ => None,
    }
}
