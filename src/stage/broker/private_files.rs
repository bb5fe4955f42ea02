//! POSIX shared memory, semaphores and `tmpfile(3)` for a jail without mounts.
//!
//! The C library builds these on fixed paths in `/dev/shm` and `/tmp`, and only opens, links and
//! unlinks them. The broker substitutes a path in the run's temporary directory, and its regular
//! handlers do the rest. Other uses of those directories are not redirected: `stat`, `chdir` and
//! `execve` would not find what an open had created.

use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use super::Broker;
use super::caller::Caller;
use super::outputs::Route;
use crate::access::Access;
use crate::checker::CheckError;
use crate::path::{path_bytes, path_from_bytes};
use crate::plan::BrokerFeatures;
use crate::protocol::TempDirSpec;
use crate::seccomp::{PathArg, Syscall};
use crate::stage::proc_writer::ProcWriter;
use crate::stage::ptys::PtyClient;

const SHM_PREFIX: &[u8] = b"/dev/shm/";
/// The names that `tmpfile` creates and unlinks in musl, and in glibc without `O_TMPFILE`. Six random
/// characters follow.
const TMPFILE_PREFIXES: [&[u8]; 2] = [b"tmpfile_", b"tmpf"];

pub(in crate::stage) struct PrivateFiles {
    /// The run's temporary directory.
    pub temp_dir: Option<PathBuf>,
    pub ptys: Option<PtyClient>,
    pub proc_writer: Option<ProcWriter>,
}

impl Broker {
    /// On [`Route::Perform`], `caller` reads the substituted paths from now on.
    pub(super) fn route_private_syscall(
        &self,
        caller: &Caller,
        syscall: Syscall,
        is_enforced: bool,
    ) -> Result<Route, CheckError> {
        // The kernel or the regular handler reports a path that cannot be read.
        let find_substitute = |path_arg| {
            let path = caller.read_path(path_arg).ok()?;
            Some((path_arg, self.find_private_path(&path)?))
        };
        let substitutes = match syscall {
            Syscall::Open { path_arg, flags, .. } => {
                let flags = OFlags::from_bits_retain(flags);
                return self.route_private_open(caller, path_arg, flags, is_enforced);
            }
            Syscall::OpenPtySlave { master, flags } => {
                return self.route_slave_ioctl(caller, master, OFlags::from_bits_retain(flags));
            }
            Syscall::Unlink { path_arg, .. } => find_substitute(path_arg).map(|entry| vec![entry]),
            Syscall::Link { from, to } => {
                find_substitute(from).and_then(|from| Some(vec![from, find_substitute(to)?]))
            }
            _ => None,
        };
        let Some(substitutes) = substitutes.filter(|_| !caller.has_own_ruleset()) else {
            return Ok(Route::Unrelated);
        };
        substitutes.into_iter().for_each(|(path_arg, path)| caller.set_path(path_arg, path));
        Ok(Route::Perform)
    }

    fn route_private_open(
        &self,
        caller: &Caller,
        path_arg: PathArg,
        flags: OFlags,
        is_enforced: bool,
    ) -> Result<Route, CheckError> {
        let Ok(path) = caller.read_path(path_arg) else { return Ok(Route::Unrelated) };
        // Without emulation, an open is trapped only because it may be of a process setting.
        if self.has_feature(BrokerFeatures::PRIVATE_FILES)
            && let Some(substitute) = self.find_open_substitute(&path, flags)
            && !caller.has_own_ruleset()
        {
            if flags.contains(OFlags::CREATE)
                && let Some(directory) = substitute.parent()
                && directory.ends_with(TempDirSpec::SHM_NAME)
            {
                // The open reports a failure.
                let _guard = self.directory_lock.lock_with_mask(0);
                let _ = rustix::fs::mkdir(directory, Mode::RWXU);
            }
            caller.set_path(path_arg, substitute);
            return Ok(Route::Perform);
        }
        if let route @ Route::Completed(_) = self.route_process_setting(caller, &path, flags)? {
            return Ok(route);
        }
        let route = self.route_pty_open(caller, &path, flags, is_enforced);
        // Saves the regular handler a second read of the caller's memory.
        caller.set_path(path_arg, path);
        route
    }

    fn find_open_substitute(&self, path: &Path, flags: OFlags) -> Option<PathBuf> {
        if flags.contains(OFlags::TMPFILE) {
            let is_shared = path == Path::new("/tmp") || path == Path::new("/dev/shm");
            let is_private = is_shared && !self.is_granted(Access::Write, path);
            return is_private.then(|| self.private_files.temp_dir.clone())?;
        }
        // A shell's `>` is not redirected, because its `<` could not be.
        let access_mode = flags & OFlags::ACCMODE;
        if access_mode != OFlags::RDWR && !flags.contains(OFlags::NOFOLLOW) {
            return None;
        }
        self.find_private_path(path)
    }

    /// Returns the jail's substitute for `path`, unless it can write or read the host's file.
    fn find_private_path(&self, path: &Path) -> Option<PathBuf> {
        let (subdirectory, name) = match path_bytes(path).strip_prefix(SHM_PREFIX) {
            Some(name) => (TempDirSpec::SHM_NAME, name),
            None => ("", path_bytes(path).strip_prefix(b"/tmp/").filter(|name| is_tmpfile(name))?),
        };
        let is_entry = !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/');
        // A write to a substitute would be lost, because a read opens the host's file.
        let reads_host_file =
            || self.is_granted(Access::Read, path) && path.symlink_metadata().is_ok();
        if !is_entry || self.is_granted(Access::Write, path) || reads_host_file() {
            return None;
        }
        Some(self.private_files.temp_dir.as_ref()?.join(subdirectory).join(path_from_bytes(name)))
    }

    fn is_granted(&self, access: Access, path: &Path) -> bool {
        self.grant_checker.find_ungranted_layer(access, path).is_none()
    }
}

fn is_tmpfile(name: &[u8]) -> bool {
    name.split_last_chunk::<6>().is_some_and(|(prefix, _)| TMPFILE_PREFIXES.contains(&prefix))
}
