//! The traps that give a jail without namespaces its own ptys, shared memory and `tmpfile`.
//!
//! They apply to default runs, so they select by flags the few system calls that can refer to such
//! a file. A plain open for reading and `stat` are never among them.

use libc::{
    AT_FDCWD, AT_REMOVEDIR, O_ACCMODE, O_APPEND, O_CREAT, O_DIRECTORY, O_EXCL, O_NOFOLLOW,
    O_NONBLOCK, O_PATH, O_RDWR, O_WRONLY, c_long,
};

use super::bpf::{ArgCondition, arg};
use super::syscalls::{DENY_FEATURES, Syscall, TIOCGPTPEER, get_open_flags_arg};
use crate::plan::{BrokerFeatures, SeccompConfig};

/// Calls `add_trap` with the conditions of each emulation trap on the system call `number`.
pub(super) fn for_each_emulation_trap(
    config: &SeccompConfig,
    number: c_long,
    syscall: Syscall,
    add_trap: &mut dyn FnMut(&[ArgCondition]),
) {
    if config.writes_process_settings && matches!(syscall, Syscall::Open { .. }) {
        // Most libraries open these files without `O_CREAT`. A shell's `>` is included only if the
        // broker performs it anyway.
        let performs_writes = config.features.intersects(DENY_FEATURES);
        let excluded_flags =
            if performs_writes { O_EXCL } else { O_CREAT | O_APPEND | O_NONBLOCK | O_DIRECTORY };
        match get_open_flags_arg(number) {
            Some(flags) => {
                add_trap(&[flags.bits(O_PATH | excluded_flags).is(0), flags.has_any(O_ACCMODE)]);
            }
            // This is `creat`, which is trapped wherever the equivalent `open` is.
            None if performs_writes || config.features.contains(BrokerFeatures::PRIVATE_FILES) => {
                add_trap(&[]);
            }
            None => {}
        }
    }
    if !config.features.contains(BrokerFeatures::PRIVATE_FILES) {
        return;
    }
    // Libraries pass `AT_FDCWD` with an absolute path, and tree walkers do not.
    let uses_cwd = arg(0).is(AT_FDCWD);
    match (number, syscall) {
        (libc::SYS_ioctl, _) => add_trap(&[arg(1).is(TIOCGPTPEER)]),
        (libc::SYS_linkat, _) => add_trap(&[uses_cwd]),
        (libc::SYS_unlinkat, _) => add_trap(&[uses_cwd, arg(2).is_not(AT_REMOVEDIR)]),
        (_, Syscall::Link { .. } | Syscall::Unlink { flags: 0, .. }) => add_trap(&[]),
        (_, Syscall::Open { .. }) => {
            let Some(flags) = get_open_flags_arg(number) else { return };
            let mut add_open_trap = |conditions: &[ArgCondition]| match number {
                libc::SYS_openat => add_trap(&[&[uses_cwd], conditions].concat()),
                _ => add_trap(conditions),
            };
            let access_mode = flags.bits(O_PATH | O_ACCMODE);
            add_open_trap(&[access_mode.is(O_RDWR)]);
            // `> /dev/stderr` reopens a pty. An exclusive create cannot.
            let exclusive = O_CREAT | O_EXCL;
            add_open_trap(&[access_mode.is(O_WRONLY), flags.bits(exclusive).is_not(exclusive)]);
            // `shm_open` sets `O_NOFOLLOW` with every access mode.
            add_open_trap(&[flags.bits(O_PATH | O_DIRECTORY | O_NOFOLLOW).is(O_NOFOLLOW)]);
            // The broker performs these anyway, and its own ruleset has no rule for a pty.
            if config.features.intersects(BrokerFeatures::DENY | BrokerFeatures::DEVICES) {
                add_open_trap(&[flags.bits(O_PATH | O_DIRECTORY).is(0)]);
            }
        }
        _ => {}
    }
}
