//! Converts a stage's failure event, or its unexpected exit, to an [`Error`].

use std::io;

use rustix::io::Errno;

use crate::error::{Error, FailedAction};
use crate::escape::printable;
use crate::host::{Arm, Host};
use crate::pin::Pinned;
use crate::protocol::StageFailure;
use crate::sys::spawn::SpawnPhase;

/// Returns the error for a stage that exited before it was ready without sending an event.
pub(crate) fn early_exit_error(host: &Host, pinned: &Pinned, bwrap_stderr: &str) -> Error {
    let bwrap = host.bwrap().ok().filter(|_| pinned.plan.arm() == Arm::Bwrap);
    let programs = bwrap
        .map(|program| ("bwrap", program))
        .into_iter()
        .chain(host.stage().map(|program| ("the helper", program)));
    let programs: Vec<_> =
        programs.map(|(role, program)| format!("{role} {}", printable(&program.path))).collect();
    let mut cause = format!("{} exited before the jail was ready", programs.join(" or "));
    let (message, errno) = split_errno(bwrap_stderr);
    if !message.is_empty() {
        cause += &format!(": {}", printable(message));
    }
    match errno {
        Some(errno) => Error::os(format!("set up the jail: {cause}"), errno),
        None => Error::os("set up the jail", io::Error::other(cause)),
    }
}

/// Splits off the `strerror` text that ends bwrap's stderr. bwrap runs in the C locale and
/// has no other way to report an errno. The errno selects a hint, and never a journal event.
fn split_errno(stderr: &str) -> (&str, Option<Errno>) {
    let suffixes = [
        (": Resource temporarily unavailable", Errno::AGAIN),
        (": Cannot allocate memory", Errno::NOMEM),
        (": Too many open files", Errno::MFILE),
        (": No space left on device", Errno::NOSPC),
        (": Operation not permitted", Errno::PERM),
    ];
    let strip_errno = |(suffix, errno)| Some((stderr.strip_suffix(suffix)?, Some(errno)));
    suffixes.into_iter().find_map(strip_errno).unwrap_or((stderr, None))
}

pub(crate) fn jail_killed_error() -> Error {
    Error::os("wait for the command", io::Error::other("the jail's stage or supervisor was killed"))
}

pub(crate) fn from_stage_failure(failure: StageFailure) -> Error {
    let (action, errno) = match failure {
        StageFailure::SupervisorKilled => return jail_killed_error(),
        StageFailure::Os { operation, path, errno } => {
            (FailedAction { path: path.map(Into::into), ..operation.into() }, errno)
        }
        StageFailure::Spawn(SpawnPhase::Landlock, errno) => {
            ("apply Landlock to the command".into(), errno)
        }
        StageFailure::Spawn(SpawnPhase::Seccomp, errno) => {
            ("apply seccomp to the command".into(), errno)
        }
        StageFailure::Spawn(_, errno) => ("start the command's process".into(), errno),
        StageFailure::Replaced(_) => ("check the jail's mounts".into(), libc::ESTALE),
    };
    Error::os(action, io::Error::from_raw_os_error(errno))
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::path::Path;

    use super::*;
    use crate::error::Context;
    use crate::protocol::Channel;

    #[test]
    fn stage_failure_keeps_its_operation_path_and_errno() {
        let path = Path::new(OsStr::from_bytes(b"/not/utf-8/\xff\n"));
        let original = Err::<(), _>(Errno::ACCESS).path_context("mount", path).unwrap_err();
        let (sender, receiver) = Channel::pair().unwrap();
        sender.send(&StageFailure::from(original), &[]).unwrap();
        let error = from_stage_failure(Channel::from(receiver).receive().unwrap().unwrap().0);
        assert_eq!(error.operation(), Some("mount"));
        assert_eq!(error.path(), Some(path));
        assert_eq!(error.raw_os_error(), Some(libc::EACCES));
    }
}
