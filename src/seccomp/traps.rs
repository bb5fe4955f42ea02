//! Which system calls are trapped, and for what purpose.
//!
//! The filter and the broker both derive from [`for_each_trap`]: the filter assembles the argument
//! conditions into BPF, and the broker evaluates them to select a handler.

use libc::c_long;

use super::bpf::{ArgCondition, arg};
use super::emulation::for_each_emulation_trap;
use super::network::list_ip_socket_conditions;
use super::restrictions::{RestrictionRule, list_arm_restrictions, list_base_restrictions};
use super::syscalls::{
    Args, DENY_FEATURES, FIOASYNC, MUTATION_FEATURES, OPEN_FEATURES, Syscall, WRITE_FLAGS,
    XATTR_FEATURES, decode, get_open_flags_arg,
};
use crate::plan::{BrokerFeatures, SeccompConfig};

const FS_IOC_SETFLAGS: i32 = 0x4008_6602;
/// An open that has only `O_DIRECTORY` among these flags can do nothing but list a directory.
const LISTING_MASK: i32 = WRITE_FLAGS | libc::O_TMPFILE;

/// The ways to request `SIGIO`. On a terminal they make its foreground group the signal's owner.
pub(super) const ASYNC_REQUESTS: [(c_long, &[ArgCondition]); 2] = [
    (libc::SYS_fcntl, &[arg(1).is(libc::F_SETFL), arg(2).has_any(libc::O_ASYNC)]),
    (libc::SYS_ioctl, &[arg(1).is(FIOASYNC)]),
];

/// Why the broker needs a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// To report it for `--explain`.
    Observe,
    /// To perform it if its path is in a deferred output.
    RouteOutput,
    /// To perform it if it refers to one of the jail's private files.
    Emulate,
    /// To check it, and to perform or refuse it.
    Enforce,
}

/// A decoded system call, and what the broker must do with it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TrappedSyscall {
    pub syscall: Syscall,
    pub may_use_output: bool,
    pub may_be_private: bool,
    pub is_enforced: bool,
}

/// Decodes a notification. Returns `None` for a system call that no trap of `config` matches.
pub(crate) fn classify_syscall(
    config: &SeccompConfig,
    number: c_long,
    args: Args,
) -> Option<TrappedSyscall> {
    let is_match = |rule: &RestrictionRule| {
        rule.number == number && rule.conditions.iter().all(|condition| condition.matches(&args))
    };
    if config.features.contains(BrokerFeatures::EXPLAIN)
        && let Some(RestrictionRule { restriction, errno, .. }) = list_base_restrictions()
            .chain(list_arm_restrictions(config.has_namespaces))
            .find(is_match)
    {
        let syscall = Syscall::Restricted { restriction, errno };
        let (may_use_output, may_be_private) = (false, false);
        return Some(TrappedSyscall { syscall, may_use_output, may_be_private, is_enforced: true });
    }
    let syscall = decode(number, args)?;
    let (mut is_observed, mut may_use_output, mut is_enforced) = (false, false, false);
    let mut may_be_private = false;
    for_each_trap(config, number, syscall, &mut |purpose, conditions| {
        *match purpose {
            Purpose::Observe => &mut is_observed,
            Purpose::RouteOutput => &mut may_use_output,
            Purpose::Emulate => &mut may_be_private,
            Purpose::Enforce => &mut is_enforced,
        } |= conditions.iter().all(|condition| condition.matches(&args));
    });
    let trapped = TrappedSyscall { syscall, may_use_output, may_be_private, is_enforced };
    (is_observed || may_use_output || may_be_private || is_enforced).then_some(trapped)
}

/// Whether the broker can handle [`ASYNC_REQUESTS`].
pub(super) fn can_broker_async_requests(config: &SeccompConfig) -> bool {
    config.features.contains(BrokerFeatures::SIGNALS) && config.has_pidfd_getfd
}

/// Whether `umask` is trapped. Otherwise the broker must read a caller's umask for each file that it
/// creates.
pub(crate) fn traps_umask(config: &SeccompConfig) -> bool {
    let creates_files = OPEN_FEATURES | BrokerFeatures::SOCKETS | BrokerFeatures::OUTPUTS;
    config.features.intersects(creates_files)
}

/// Calls `add_trap` for each trap on the system call `number`. A trap applies if all its conditions
/// match. Only the variant of `syscall` is used, not its arguments.
pub(super) fn for_each_trap(
    config: &SeccompConfig,
    number: c_long,
    syscall: Syscall,
    add_trap: &mut dyn FnMut(Purpose, &[ArgCondition]),
) {
    use BrokerFeatures as Features;
    if config.features.is_empty() {
        return;
    }
    for_each_emulation_trap(config, number, syscall, &mut |conditions| {
        add_trap(Purpose::Emulate, conditions);
    });
    let has = |features| config.features.intersects(features);
    let mut enforce_if = |is_enforced: bool, conditions: &[ArgCondition]| {
        if is_enforced {
            add_trap(Purpose::Enforce, conditions);
        }
    };
    // These two decode to different variants by their request argument.
    if let Some((_, conditions)) = ASYNC_REQUESTS.iter().find(|request| request.0 == number) {
        enforce_if(!config.allows_sigio && can_broker_async_requests(config), conditions);
        return if number == libc::SYS_ioctl {
            enforce_if(has(MUTATION_FEATURES), &[arg(1).is(FS_IOC_SETFLAGS)]);
        } else {
            let sets_owner = [arg(1).is(libc::F_SETOWN), arg(2).is_not(0)];
            enforce_if(has(Features::SIGNALS) && !config.has_namespaces, &sets_owner);
        };
    }
    let (is_enforced, may_use_output) = match syscall {
        Syscall::Open { .. } => match get_open_flags_arg(number) {
            Some(flags) => return for_each_open_trap(config, flags, add_trap),
            None => (has(OPEN_FEATURES), true),
        },
        Syscall::Mkdir { .. } | Syscall::Mknod { .. } | Syscall::Unlink { .. } => {
            (has(DENY_FEATURES), true)
        }
        // These could replace a socket that the broker has just bound with a host socket.
        Syscall::Symlink { .. } | Syscall::Link { .. } | Syscall::Rename { .. } => {
            (has(DENY_FEATURES | Features::SOCKETS | Features::OUTPUTS), true)
        }
        Syscall::Truncate { .. } if !config.landlock_handles_truncate => {
            (has(MUTATION_FEATURES), true)
        }
        Syscall::Truncate { .. } => (has(DENY_FEATURES | Features::COPY_ON_WRITE), true),
        Syscall::SetAttr { .. } => (has(MUTATION_FEATURES), false),
        Syscall::Bind { .. } if config.restricts_ip_sockets() => (true, config.has_pidfd_getfd),
        Syscall::Bind { .. } if !config.has_pidfd_getfd => (false, false),
        Syscall::Bind { .. } => (has(DENY_FEATURES | Features::SOCKETS), true),
        Syscall::Connect { .. } => {
            (has(Features::SOCKETS | Features::NETWORK | Features::LOOPBACK), false)
        }
        Syscall::Exec { .. } => (has(Features::DENY), false),
        Syscall::Chdir { .. } => (config.traps_directories, false),
        Syscall::Stat { .. } => (false, false),
        // Only a send with a destination address can reach a new host.
        Syscall::SendTo { .. } if has(Features::EXPLAIN) => {
            return add_trap(Purpose::Observe, &[arg(5).is_not(0)]);
        }
        Syscall::SendTo { .. } | Syscall::Restricted { .. } => return,
        // The broker refuses these in place of the filter, in order to report them.
        Syscall::Socket { .. } if config.no_network => {
            let is_enforced = has(Features::EXPLAIN) || config.restricts_ip_sockets();
            return enforce_if(is_enforced, &[arg(0).is_not(libc::AF_UNIX)]);
        }
        Syscall::Socket { .. } => {
            list_ip_socket_conditions(libc::SOCK_STREAM, libc::IPPROTO_TCP)
                .for_each(|conditions| enforce_if(config.holds_sockets(), &conditions));
            // The broker substitutes a socket to the stub resolver, or reports the refusal.
            let traps_udp =
                config.restricts_ip_sockets() && has(Features::NETWORK | Features::EXPLAIN);
            return list_ip_socket_conditions(libc::SOCK_DGRAM, libc::IPPROTO_UDP)
                .for_each(|conditions| enforce_if(traps_udp, &conditions));
        }
        Syscall::Listen { .. } | Syscall::SocketName { .. } => {
            return enforce_if(config.restricts_ip_sockets(), &[]);
        }
        // From a pid namespace, only the caller's own process group can include host processes.
        Syscall::Signal { .. } if config.has_namespaces => {
            return enforce_if(has(Features::SIGNALS) && number == libc::SYS_kill, &[arg(0).is(0)]);
        }
        Syscall::Signal { .. } | Syscall::AsyncRequest { .. } => {
            return enforce_if(has(Features::SIGNALS), &[]);
        }
        Syscall::Schedule { .. } => {
            let has_selector = matches!(number, libc::SYS_setpriority | libc::SYS_ioprio_set);
            // Target 0 is the calling thread.
            return enforce_if(!config.has_namespaces, &[arg(has_selector.into()).is_not(0)]);
        }
        // A split grant lets the command open a denied directory that the host creates later.
        Syscall::GetXattr { .. } if number == libc::SYS_fgetxattr => {
            return enforce_if(has(Features::DENY_METADATA), &[]);
        }
        Syscall::GetXattr { .. } => return enforce_if(has(XATTR_FEATURES), &[]),
        Syscall::Fork => return enforce_if(has(Features::PROCESSES), &[]),
        Syscall::Umask { .. } => return enforce_if(traps_umask(config), &[]),
        Syscall::RestrictSelf => {
            let emulates = has(Features::PRIVATE_FILES | Features::LOOPBACK);
            return enforce_if(emulates || config.writes_process_settings, &[]);
        }
        // The other requests of `ioctl` have returned above.
        Syscall::OpenPtySlave { .. } => return,
    };
    enforce_if(is_enforced, &[]);
    if may_use_output && has(Features::OUTPUTS) {
        add_trap(Purpose::RouteOutput, &[]);
    }
    if has(Features::EXPLAIN) {
        add_trap(Purpose::Observe, &[]);
    }
}

fn for_each_open_trap(
    config: &SeccompConfig,
    flags: ArgCondition,
    add_trap: &mut dyn FnMut(Purpose, &[ArgCondition]),
) {
    use BrokerFeatures as Features;
    let has = |features| config.features.intersects(features);
    let (opens_file, writes) = (flags.bits(libc::O_PATH).is(0), flags.has_any(WRITE_FLAGS));
    if has(Features::EXPLAIN) {
        add_trap(Purpose::Observe, &[]);
    }
    if config.traps_output_reads {
        add_trap(Purpose::RouteOutput, &[opens_file]);
    } else if has(Features::OUTPUTS) {
        add_trap(Purpose::RouteOutput, &[opens_file, writes]);
    }
    // The exemptions below only save a notification, so they do not apply if one is sent anyway.
    let traps_every_open = has(Features::EXPLAIN) || config.traps_output_reads;
    if has(Features::DENY | Features::DEVICES) {
        if config.traps_directories || traps_every_open {
            add_trap(Purpose::Enforce, &[opens_file]);
        } else {
            let is_not_listing = flags.bits(LISTING_MASK).is_not(libc::O_DIRECTORY);
            add_trap(Purpose::Enforce, &[opens_file, is_not_listing]);
        }
    } else if has(OPEN_FEATURES) {
        if traps_every_open || has(DENY_FEATURES | Features::OUTPUTS) {
            add_trap(Purpose::Enforce, &[opens_file, writes]);
        } else {
            // Only copy-on-write remains, and an exclusive create cannot open an existing file.
            let exclusive = libc::O_CREAT | libc::O_EXCL;
            let may_exist = flags.bits(exclusive).is_not(exclusive);
            add_trap(Purpose::Enforce, &[opens_file, writes, may_exist]);
        }
    }
}
