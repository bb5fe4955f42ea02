//! The two seccomp filters: the base filter of every jail, and the command's filter, which depends
//! on the plan.

use libc::{c_long, sock_filter};
use rustix::io::Errno;

use super::bpf::{Action, ArgCondition, FilterBuilder, arg};
use super::restrictions::{RestrictionRule, list_arm_restrictions, list_base_restrictions};
use super::syscalls::{
    DENY_FEATURES, FIRST_UNKNOWN_SYSCALL, MUTATION_FEATURES, OPEN_FEATURES, SyscallPolicy,
    XATTR_FEATURES, all_syscalls, get_open_flags_arg,
};
use super::traps::{ASYNC_REQUESTS, can_broker_async_requests, for_each_trap};
use crate::plan::{BrokerFeatures, SeccompConfig};

/// On x86-64 this bit selects the x32 ABI.
const X32_SYSCALL_BIT: u32 = 0x4000_0000;

const PERM: Action = Action::Fail(Errno::PERM);
const ACCESS: Action = Action::Fail(Errno::ACCESS);
const NOSYS: Action = Action::Fail(Errno::NOSYS);

/// Matches an ioctl's type and number, and ignores its size and direction bits.
fn match_ioctl(code: i32) -> [ArgCondition; 1] {
    [arg(1).bits(0xffff).is(code)]
}

/// btrfs and bcachefs create, snapshot, modify and remove subvolumes with these ioctls, which
/// Landlock does not check.
const SUBVOLUME_IOCTLS: [i32; 12] = [
    0x9401, 0x940e, 0x940f, 0x9417, 0x9418, 0x941a, 0x9425, 0x943f, 0xbc10, 0xbc11, 0xbc1d, 0xbc1e,
];

/// `FS_IOC_ADD_ENCRYPTION_KEY` and `FS_IOC_REMOVE_ENCRYPTION_KEY`. They need no capability, and
/// unlock or lock directories anywhere on the descriptor's filesystem.
const ENCRYPTION_KEY_IOCTLS: [u32; 2] = [0xc050_6617, 0xc040_6618];

/// These change a file's attributes through a descriptor that is open only for reading.
const ATTRIBUTE_IOCTLS: &[u32] = &[
    0x401c_5820, // FS_IOC_FSSETXATTR
    0x4008_7602, // FS_IOC_SETVERSION
    0x4080_6685, // FS_IOC_ENABLE_VERITY
    0x800c_6613, // FS_IOC_SET_ENCRYPTION_POLICY
    0x4008_6604, // EXT4_IOC_SETVERSION
    0x0000_6609, // EXT4_IOC_MIGRATE
    0x4004_7211, // FAT_IOCTL_SET_ATTRIBUTES
    0x4004_f50d, // F2FS_IOC_SET_PIN_FILE
    0x8008_f512, // F2FS_IOC_RELEASE_COMPRESS_BLOCKS
    0x8008_f513, // F2FS_IOC_RESERVE_COMPRESS_BLOCKS
    0x4008_8302, // ZFS_IOC_SETDOSFLAGS
    0x4028_9702, // CEPH_IOC_SET_LAYOUT
    0x4028_9705, // CEPH_IOC_SET_LAYOUT_POLICY
    0x8008_bc40, // BCHFS_IOC_REINHERIT_ATTRS
];

const UFFD_USER_MODE_ONLY: i32 = 1;
const USERFAULTFD_IOC_NEW: i32 = 0xaa00;
const F_SETOWN_EX: i32 = 15;
const FIOSETOWN: i32 = 0x8901;
const SIOCSPGRP: i32 = 0x8902;

/// The system calls that set a priority, each with the `which` values for a process and a group.
const PRIORITY_SYSCALLS: [(c_long, i32, i32); 2] =
    [(libc::SYS_setpriority, 0, 1), (libc::SYS_ioprio_set, 1, 2)];

/// With `defers_restrictions`, the command's filter must be one with [`BrokerFeatures::EXPLAIN`].
pub(crate) fn build_base_filter(
    defers_restrictions: bool,
    has_namespaces: bool,
) -> Vec<sock_filter> {
    let mut rules = FilterBuilder::default();
    for (number, policy) in all_syscalls() {
        if let SyscallPolicy::AlwaysDeny(errno) = policy {
            rules.add(*number, &[], Action::Fail(*errno));
        }
    }
    for rule in list_base_restrictions().filter(|_| !defers_restrictions) {
        rules.add(rule.number, rule.conditions, Action::Fail(rule.errno));
    }
    SUBVOLUME_IOCTLS
        .into_iter()
        .for_each(|code| rules.add(libc::SYS_ioctl, &match_ioctl(code), PERM));
    for code in ENCRYPTION_KEY_IOCTLS {
        rules.add(libc::SYS_ioctl, &[arg(1).is(code as i32)], PERM);
    }
    // Group 0 is the command's own, which it may share with its caller across a pid namespace.
    for (number, _, group) in PRIORITY_SYSCALLS {
        rules.add(number, &[arg(0).is(group), arg(1).is(0)], PERM);
    }
    // Its flags are in memory, where a filter cannot look for `CLONE_NEWUSER`.
    rules.add(libc::SYS_clone3, &[], NOSYS);
    if has_namespaces {
        super::ids::refuse_unmapped_ids(&mut rules, defers_restrictions);
    }
    rules.assemble(X32_SYSCALL_BIT)
}

/// Returns an empty program if the plan needs no second filter.
pub(crate) fn build_command_filter(config: &SeccompConfig) -> Vec<sock_filter> {
    let mut rules = FilterBuilder::default();
    let is_reported = config.features.contains(BrokerFeatures::EXPLAIN);
    let deferred = list_base_restrictions().filter(|_| is_reported);
    for RestrictionRule { number, conditions, errno, .. } in
        deferred.chain(list_arm_restrictions(config.has_namespaces))
    {
        rules.add(
            number,
            conditions,
            if is_reported { Action::Notify } else { Action::Fail(errno) },
        );
    }
    // The first matching rule applies. Traps override the refusals of `socket`, and no others.
    add_trap_rules(&mut rules, config, |number| number == libc::SYS_socket);
    refuse_sockets(&mut rules, config);
    if !config.allows_sigio && !can_broker_async_requests(config) {
        for (number, conditions) in ASYNC_REQUESTS {
            rules.add(number, conditions, PERM);
        }
    }
    if !config.has_namespaces {
        restrict_shared_namespaces(&mut rules, config);
    }
    if !config.features.is_empty() {
        block_broker_bypasses(&mut rules, config);
    }
    add_trap_rules(&mut rules, config, |number| number != libc::SYS_socket);
    let checks_files = config.features.intersects(MUTATION_FEATURES | XATTR_FEATURES);
    match rules.is_empty() {
        true => Vec::new(),
        false => rules.assemble(if checks_files { FIRST_UNKNOWN_SYSCALL } else { X32_SYSCALL_BIT }),
    }
}

fn refuse_sockets(rules: &mut FilterBuilder, config: &SeccompConfig) {
    let (is_unix, socket_type) = (arg(0).is(libc::AF_UNIX), arg(1).bits(0xf));
    if config.no_network {
        let is_not_unix = [arg(0).is_not(libc::AF_UNIX)];
        rules.add(libc::SYS_socket, &is_not_unix, ACCESS);
        rules.add(libc::SYS_socketpair, &is_not_unix, ACCESS);
    }
    if config.restricts_ip_sockets() {
        super::network::restrict_ip_sockets(rules);
    }
    if config.no_unix_sockets {
        rules.add(libc::SYS_socket, &[is_unix], ACCESS);
    }
    if config.no_unix_datagrams {
        let datagram = [
            is_unix,
            socket_type.is_not(libc::SOCK_STREAM),
            socket_type.is_not(libc::SOCK_SEQPACKET),
        ];
        rules.add(libc::SYS_socket, &datagram, ACCESS);
        rules.add(libc::SYS_socketpair, &datagram, ACCESS);
    }
}

/// Refuses what mounts, a pid namespace and an IPC namespace would otherwise isolate.
fn restrict_shared_namespaces(rules: &mut FilterBuilder, config: &SeccompConfig) {
    use libc::*;
    // Landlock requires no right for an open that neither reads nor writes, yet its descriptor
    // allows ioctls and leases. The flags of `openat2` are in memory, which a filter cannot read.
    let opens =
        all_syscalls().filter_map(|&(number, _)| Some((number, get_open_flags_arg(number)?)));
    for (number, flags) in opens {
        rules.add(number, &[flags.bits(O_PATH | O_RDWR | O_WRONLY).is(O_RDWR | O_WRONLY)], ACCESS);
    }
    rules.add(SYS_openat2, &[], NOSYS);
    // A user has every capability in a user namespace that another of its processes created.
    rules.add(SYS_setns, &[], PERM);
    // A process group or a user can include processes outside the jail.
    for (number, process, _) in PRIORITY_SYSCALLS {
        rules.add(number, &[arg(0).is_not(process)], PERM);
    }
    // Lowering another process's limits can kill it.
    for half in [arg(2), arg(2).high_half()] {
        rules.add(SYS_prlimit64, &[arg(0).is_not(0), half.is_not(0)], PERM);
    }
    // These take their target from a descriptor or from memory, which can change after a check.
    if config.features.contains(BrokerFeatures::SIGNALS) {
        rules.add(SYS_pidfd_send_signal, &[], NOSYS);
        rules.add(SYS_fcntl, &[arg(1).is(F_SETOWN_EX)], PERM);
        for code in [FIOSETOWN, SIOCSPGRP] {
            rules.add(SYS_ioctl, &[arg(1).is(code)], PERM);
        }
    }
}

fn block_broker_bypasses(rules: &mut FilterBuilder, config: &SeccompConfig) {
    let has = |features| config.features.intersects(features);
    let listener = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as i32;
    let creates_listener =
        [arg(0).is(libc::SECCOMP_SET_MODE_FILTER as i32), arg(1).has_any(listener)];
    rules.add(libc::SYS_seccomp, &creates_listener, Action::Fail(Errno::BUSY));
    // System calls that the broker performs would bypass a ruleset that the command applied to
    // itself.
    if has(OPEN_FEATURES | BrokerFeatures::SOCKETS | BrokerFeatures::OUTPUTS) {
        rules.add(libc::SYS_landlock_restrict_self, &[], PERM);
    }
    // The broker cannot read the memory of a non-dumpable process.
    if has(MUTATION_FEATURES | XATTR_FEATURES | BrokerFeatures::SOCKETS | BrokerFeatures::OUTPUTS) {
        rules.add(libc::SYS_prctl, &[arg(0).is(libc::PR_SET_DUMPABLE), arg(1).is(0)], PERM);
    }
    // A fault that the command resolves could block the event loop, which enforces the timeout.
    if config.has_inline_broker() {
        let [by_syscall, by_ioctl] = [0, 2].map(|index| arg(index).bits(UFFD_USER_MODE_ONLY).is(0));
        rules.add(libc::SYS_userfaultfd, &[by_syscall], PERM);
        rules.add(libc::SYS_ioctl, &[arg(1).is(USERFAULTFD_IOC_NEW), by_ioctl], PERM);
    }
    // The filter cannot see `O_TRUNC` in the flags of `openat2`, which are in memory.
    if has(BrokerFeatures::METADATA) && !config.landlock_handles_truncate {
        rules.add(libc::SYS_openat2, &[], NOSYS);
    }
    for (number, policy) in all_syscalls() {
        if let SyscallPolicy::DenyWith(features, errno) = *policy
            && has(features)
        {
            rules.add(*number, &[], Action::Fail(errno));
        }
        // Before ABI 3, Landlock checks `O_RDONLY` with `O_TRUNC` as a read, yet the kernel truncates.
        if let Some(flags) = get_open_flags_arg(*number)
            && has(BrokerFeatures::METADATA)
            && !config.landlock_handles_truncate
            && !has(DENY_FEATURES)
        {
            let is_read_only = flags.bits(libc::O_PATH | libc::O_ACCMODE).is(libc::O_RDONLY);
            rules.add(*number, &[is_read_only, flags.has_any(libc::O_TRUNC)], ACCESS);
        }
    }
    if has(MUTATION_FEATURES) {
        for &code in ATTRIBUTE_IOCTLS {
            rules.add(libc::SYS_ioctl, &[arg(1).is(code as i32)], PERM);
        }
    }
}

fn add_trap_rules(
    rules: &mut FilterBuilder,
    config: &SeccompConfig,
    is_selected: fn(c_long) -> bool,
) {
    for &(number, ref policy) in all_syscalls().filter(|entry| is_selected(entry.0)) {
        if let SyscallPolicy::Brokered(decode) = policy {
            for_each_trap(config, number, decode([0; 6]), &mut |_, conditions| {
                rules.add(number, conditions, Action::Notify);
            });
        }
    }
}
