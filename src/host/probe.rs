//! Probes that identify why an arm failed. Each reads an errno or an exit code, never a message.

use std::ffi::CString;
use std::os::fd::AsFd;

use rustix::io::retry_on_intr;
use rustix::process::{WaitId, WaitIdOptions, waitid};

use super::Host;
use crate::sys::spawn::{Executable, Spawn, SpawnPhase};

/// Whether `clone` with the namespaces of a jail fails with `EPERM`, `EACCES` or `ENOSYS`.
pub(super) fn are_namespaces_refused() -> bool {
    use libc::*;
    let namespaces = CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWIPC;
    // The program is a directory, so the child fails at `execve`.
    let result = Spawn { namespaces, ..Spawn::default() }.start(Executable::Named(c"/"));
    matches!(result, Err((SpawnPhase::Clone, errno)) if matches!(errno.raw_os_error(), EPERM | EACCES | ENOSYS))
}

/// Whether `mount` fails with `EPERM` before it resolves its target. The kernel checks capabilities
/// only afterwards, so that errno is from a seccomp filter.
pub(super) fn are_mounts_refused() -> bool {
    use rustix::mount::{MountPropagationFlags, mount_change};
    mount_change("", MountPropagationFlags::PRIVATE) == Err(rustix::io::Errno::PERM)
}

/// Whether bwrap rejects an option that the arm needs. It parses its options in order, and exits
/// 0 at `--version`.
pub(super) fn is_bwrap_too_old(host: &Host) -> bool {
    let accepts = |options: &str| {
        let (bwrap, dev_null) = (host.bwrap().ok()?, host.dev_null().ok()?);
        let command_line = format!("bwrap {options} --version");
        let argv: Vec<_> = command_line.split(' ').flat_map(CString::new).collect();
        let fds = vec![(dev_null, 0), (dev_null, 1), (dev_null, 2)];
        let spawn = Spawn { argv: &argv, fds, ..Spawn::default() };
        let process = spawn.start(Executable::Pinned(bwrap.fd.as_fd())).ok()?;
        let wait = || waitid(WaitId::PidFd(process.pidfd.as_fd()), WaitIdOptions::EXITED);
        Some(retry_on_intr(wait).ok()??.exit_status()? == 0)
    };
    accepts("--ro-bind-fd 0 / --perms 0111 --dir / --chmod 0111 /") == Some(false)
        && accepts("--ro-bind / /") == Some(true)
}
