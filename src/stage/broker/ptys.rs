//! Recognizes the opens that refer to the jail's own ptys, and passes them to the supervisor.

use std::path::Path;

use libc::AT_FDCWD;
use rustix::fs::{OFlags, major, makedev};
use rustix::io::Errno;

use super::caller::Caller;
use super::open::find_controlling_terminal;
use super::outputs::Route;
use super::{Broker, Reply};
use crate::checker::{CheckError, Operation};
use crate::path::{DEV_NULL, FinalComponent, ResolvedPath, Stat};
use crate::procfs::ProcessStatus;

/// `UNIX98_PTY_SLAVE_MAJOR`.
const SLAVE_MAJOR: u32 = 136;

impl Broker {
    /// If the open `is_enforced`, `/dev/tty` must be resolved here, because it would be the broker's
    /// terminal in the regular handler.
    pub(super) fn route_pty_open(
        &self,
        caller: &Caller,
        path: &Path,
        flags: OFlags,
        is_enforced: bool,
    ) -> Result<Route, CheckError> {
        if self.private_files.ptys.is_none() || !may_open_pty(path, flags) {
            return Ok(Route::Unrelated);
        }
        let Ok(mut resolved) = caller.resolve_at(AT_FDCWD, path, FinalComponent::for_open(flags))
        else {
            return Ok(Route::Unrelated);
        };
        if is_enforced && get_char_device(resolved.stat()) == Some(makedev(5, 0)) {
            self.deny_checker.check(Operation::Read, &resolved)?;
            resolved = find_controlling_terminal(caller).ok().flatten().unwrap_or(resolved);
        }
        self.open_pty(caller, &resolved, flags)
    }

    /// Performs `TIOCGPTPEER`, which Landlock checks as an open of the slave.
    pub(super) fn route_slave_ioctl(
        &self,
        caller: &Caller,
        master: i32,
        flags: OFlags,
    ) -> Result<Route, CheckError> {
        let resolve_slave = || {
            let fdinfo = self.procfs.read(&format!("{}/fdinfo/{master}", caller.tid))?;
            let path = format!("/dev/pts/{}", ProcessStatus(fdinfo).parse_field("tty-index", 10)?);
            caller.resolve_at(AT_FDCWD, path.as_ref(), FinalComponent::NoFollow)
        };
        match resolve_slave() {
            Ok(resolved) if !flags.contains(OFlags::PATH) => {
                self.open_pty(caller, &resolved, flags)
            }
            _ => Ok(Route::Unrelated),
        }
    }

    fn open_pty(
        &self,
        caller: &Caller,
        resolved: &ResolvedPath,
        flags: OFlags,
    ) -> Result<Route, CheckError> {
        let (Some(ptys), Some(device)) =
            (&self.private_files.ptys, get_char_device(resolved.stat()))
        else {
            return Ok(Route::Unrelated);
        };
        let is_multiplexer = device == makedev(5, 2);
        if !(is_multiplexer || major(device) == SLAVE_MAJOR) || caller.has_own_ruleset() {
            return Ok(Route::Unrelated);
        }
        let writes = flags.intersects(OFlags::ACCMODE);
        self.check_pty_denies(if writes { Operation::Write } else { Operation::Read }, resolved)?;
        let file = match is_multiplexer {
            true => Some(ptys.open_master(flags)?),
            false => ptys.open_slave(resolved.object()?.1.id, flags)?,
        };
        let cloexec = flags.contains(OFlags::CLOEXEC);
        Ok(file.map_or(Route::Unrelated, |file| Route::Completed(Reply::File { file, cloexec })))
    }

    /// A pty of the jail needs no grant, so the bounds of a run with deferred outputs do not apply.
    pub(super) fn check_pty_denies(
        &self,
        operation: Operation,
        resolved: &ResolvedPath,
    ) -> Result<(), CheckError> {
        let denies = self.outputs.as_ref().map_or(&self.deny_checker, |outputs| &outputs.denies);
        denies.check(operation, resolved)
    }

    /// Whether `stat` describes the slave of a pty that the jail created.
    pub(super) fn is_private_pty(&self, stat: &Stat) -> Result<bool, Errno> {
        match (&self.private_files.ptys, get_char_device(Some(stat)).map(major)) {
            (Some(ptys), Some(SLAVE_MAJOR)) => {
                Ok(ptys.open_slave(stat.id, OFlags::PATH)?.is_some())
            }
            _ => Ok(false),
        }
    }
}

fn get_char_device(stat: Option<&Stat>) -> Option<u64> {
    stat.filter(|stat| stat.file_type.is_char_device()).map(|stat| stat.rdev)
}

/// Saves most opens a path resolution. A program that expects a terminal behind an arbitrary symlink
/// sets `O_RDWR` and `O_NOCTTY`.
fn may_open_pty(path: &Path, flags: OFlags) -> bool {
    let is_conventional = (path.starts_with("/dev") && path != Path::new(DEV_NULL))
        || (path.starts_with("/proc")
            && path.parent().is_some_and(|parent| parent.ends_with("fd")));
    (is_conventional || flags.contains(OFlags::RDWR | OFlags::NOCTTY))
        && !flags.contains(OFlags::CREATE | OFlags::EXCL)
        && !flags.contains(OFlags::DIRECTORY)
}
