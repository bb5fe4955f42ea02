//! The system-call table: the policy and the argument decoder of each system call that is relevant
//! to a jail.

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_FOLLOW, AT_SYMLINK_NOFOLLOW, c_long};
use rustix::io::Errno;

use super::bpf::{ArgCondition, arg};
use super::restrictions::Restriction;
use crate::plan::BrokerFeatures;

/// The first system call number that is newer than this table. It and higher ones fail with
/// `ENOSYS` while the broker checks file changes.
pub(crate) const FIRST_UNKNOWN_SYSCALL: u32 = 473;

const SYS_FCHMODAT2: c_long = 452;
const SYS_SETXATTRAT: c_long = 463;
const SYS_GETXATTRAT: c_long = 464;
const SYS_REMOVEXATTRAT: c_long = 466;
const SYS_OPEN_TREE_ATTR: c_long = 467;
const SYS_FILE_SETATTR: c_long = 469;
const SYS_LISTNS: c_long = 470;
const SYS_RSEQ_SLICE_YIELD: c_long = 471;
const SYS_FCHROOT: c_long = 472;
pub(crate) const FIOASYNC: i32 = libc::FIOASYNC as i32;
pub(super) const TIOCGPTPEER: i32 = libc::TIOCGPTPEER as i32;

/// The arguments with which a system call identifies a file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PathArg {
    pub dirfd: i32,
    /// The address of the path. With `None`, the file is the open descriptor `dirfd`.
    pub path: Option<u64>,
    /// [`PathArg::FLAGS`], and any invalid flags that the caller passed.
    pub flags: i32,
}

impl PathArg {
    pub(crate) const FLAGS: i32 = AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH;
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only `utimensat` exists"))]
pub(crate) enum TimeUnit {
    Seconds,
    Microseconds,
    Nanoseconds,
}

/// A system call with its register arguments decoded. Pointers are not yet dereferenced.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Syscall {
    Open {
        path_arg: PathArg,
        flags: u32,
        mode: u32,
    },
    Mkdir {
        path_arg: PathArg,
        mode: u32,
    },
    Mknod {
        path_arg: PathArg,
        mode: u32,
        device: u64,
    },
    Symlink {
        target: u64,
        path_arg: PathArg,
    },
    Link {
        from: PathArg,
        to: PathArg,
    },
    Rename {
        from: PathArg,
        to: PathArg,
        flags: u32,
    },
    Unlink {
        path_arg: PathArg,
        flags: u32,
    },
    Truncate {
        path_arg: PathArg,
        length: i64,
    },
    SetAttr {
        path_arg: PathArg,
        change: AttrChange,
    },
    GetXattr {
        path_arg: PathArg,
        /// The addresses of the name and of the buffer, and the buffer's size.
        args: [u64; 3],
    },
    Bind {
        socket: i32,
        address: u64,
        length: i32,
    },
    Connect {
        socket: i32,
        address: u64,
        length: i32,
    },
    /// The broker cannot perform `Exec` and `Chdir`, only refuse them early. A mask or Landlock
    /// enforces the deny.
    Exec {
        path_arg: PathArg,
    },
    Chdir {
        path_arg: PathArg,
    },
    /// Only observed, for `--explain`.
    Stat {
        path_arg: PathArg,
        /// It is `access` with `W_OK`.
        checks_write: bool,
    },
    /// Only observed, for `--explain`.
    SendTo {
        address: u64,
        length: i32,
    },
    /// Refused by the broker in place of the filter, for `--explain`.
    Restricted {
        restriction: Restriction,
        errno: Errno,
    },
    Listen {
        socket: i32,
        backlog: i32,
    },
    Socket {
        family: i32,
        /// The type, with `SOCK_NONBLOCK` and `SOCK_CLOEXEC`.
        flags: i32,
    },
    /// Signals `target`: a process, a thread, or a process group if it is negative, as in
    /// `kill(2)`.
    Signal {
        target: i32,
        signal: Option<i32>,
    },
    /// Changes the priority, scheduling policy or CPU affinity of the thread `target`.
    Schedule {
        target: i32,
    },
    /// Requests `SIGIO` when `fd` is ready.
    AsyncRequest {
        fd: i32,
        request: AsyncRequest,
    },
    /// `getpeername` or `getsockname`.
    SocketName {
        socket: i32,
        is_peer: bool,
        /// The addresses of the buffer and of its length.
        pointers: [u64; 2],
    },
    /// `TIOCGPTPEER`.
    OpenPtySlave {
        master: i32,
        flags: u32,
    },
    /// `landlock_restrict_self`.
    RestrictSelf,
    Fork,
    Umask {
        mask: u32,
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum AttrChange {
    Mode(u32),
    Owner(u32, u32),
    Times(u64, TimeUnit),
    SetXattr { name: u64, value: u64, size: u64, flags: u32 },
    RemoveXattr { name: u64 },
    Flags(u64),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum AsyncRequest {
    /// `F_SETFL`, with these status flags.
    Fcntl(u32),
    /// `FIOASYNC`, with the address of its `int` argument.
    Ioctl(u64),
}

pub(super) type Args = [u64; 6];

pub(crate) enum SyscallPolicy {
    /// Decoded by this function, and trapped if a broker feature needs it.
    Brokered(fn(Args) -> Syscall),
    /// Refused while the broker has any of these features. Programs fall back on `ENOSYS`.
    DenyWith(BrokerFeatures, Errno),
    /// Refused in every jail.
    AlwaysDeny(Errno),
    /// Allowed, for the reason in the entry's comment.
    Allow,
}

fn at_arg(dirfd: u64, path: u64, flags: u64) -> PathArg {
    PathArg { dirfd: dirfd as i32, path: Some(path), flags: flags as i32 }
}

fn cwd_arg(path: u64) -> PathArg {
    at_arg(AT_FDCWD as u64, path, 0)
}

fn no_follow_arg(path: u64) -> PathArg {
    at_arg(AT_FDCWD as u64, path, AT_SYMLINK_NOFOLLOW as u64)
}

fn fd_arg(fd: u64) -> PathArg {
    PathArg { dirfd: fd as i32, path: None, flags: 0 }
}

/// In the system calls that set timestamps, a null `path` refers to `dirfd` itself.
fn at_or_fd_arg(dirfd: u64, path: u64, flags: u64) -> PathArg {
    PathArg {
        path: (path != 0 || dirfd as i32 == AT_FDCWD).then_some(path),
        ..at_arg(dirfd, path, flags)
    }
}

fn decode_open(path_arg: PathArg, flags: u64, mode: u64) -> Syscall {
    Syscall::Open { path_arg, flags: flags as u32, mode: mode as u32 }
}

fn decode_stat(dirfd: u64, path: u64, flags: u64, access_mode: u64) -> Syscall {
    let path_arg = at_arg(dirfd, path, flags & AT_SYMLINK_NOFOLLOW as u64);
    Syscall::Stat { path_arg, checks_write: access_mode as i32 & libc::W_OK != 0 }
}

fn decode_lstat(dirfd: u64, path: u64) -> Syscall {
    decode_stat(dirfd, path, AT_SYMLINK_NOFOLLOW as u64, 0)
}

fn decode_set_attr(path_arg: PathArg, change: AttrChange) -> Syscall {
    Syscall::SetAttr { path_arg, change }
}

fn decode_chown(path_arg: PathArg, uid: u64, gid: u64) -> Syscall {
    decode_set_attr(path_arg, AttrChange::Owner(uid as u32, gid as u32))
}

fn decode_setxattr(path_arg: PathArg, args: Args) -> Syscall {
    decode_set_attr(
        path_arg,
        AttrChange::SetXattr {
            name: args[1],
            value: args[2],
            size: args[3],
            flags: args[4] as u32,
        },
    )
}

fn decode_getxattr(path_arg: PathArg, args: Args) -> Syscall {
    Syscall::GetXattr { path_arg, args: [args[1], args[2], args[3]] }
}

fn decode_signal(target: u64) -> Syscall {
    Syscall::Signal { target: target as i32, signal: None }
}

/// The features under which the broker performs every system call that changes a file.
pub(crate) const DENY_FEATURES: BrokerFeatures =
    BrokerFeatures::DENY.union(BrokerFeatures::DENY_WRITE).union(BrokerFeatures::CHECKPOINT);
/// The features under which the broker opens files for the command.
pub(crate) const OPEN_FEATURES: BrokerFeatures =
    DENY_FEATURES.union(BrokerFeatures::COPY_ON_WRITE).union(BrokerFeatures::DEVICES);
pub(crate) const MUTATION_FEATURES: BrokerFeatures = OPEN_FEATURES.union(BrokerFeatures::METADATA);
/// The features under which the broker checks reads of extended attributes.
pub(crate) const XATTR_FEATURES: BrokerFeatures =
    BrokerFeatures::DENY.union(BrokerFeatures::DENY_METADATA);

use SyscallPolicy::{Allow, AlwaysDeny, Brokered, DenyWith};

#[rustfmt::skip]
const SYSCALLS: &[(c_long, SyscallPolicy)] = &[
    (libc::SYS_openat, Brokered(|args| decode_open(at_arg(args[0], args[1], 0), args[2], args[3]))),
    // Its flags are in memory, and the broker cannot pass an `O_PATH` descriptor to the caller.
    (libc::SYS_openat2, DenyWith(OPEN_FEATURES.union(BrokerFeatures::EXPLAIN).union(BrokerFeatures::OUTPUTS), Errno::NOSYS)),
    (libc::SYS_open_by_handle_at, AlwaysDeny(Errno::PERM)),
    (libc::SYS_mkdirat, Brokered(|args| Syscall::Mkdir { path_arg: at_arg(args[0], args[1], 0), mode: args[2] as u32 })),
    (libc::SYS_mknodat, Brokered(|args| Syscall::Mknod { path_arg: at_arg(args[0], args[1], 0), mode: args[2] as u32, device: args[3] })),
    (libc::SYS_symlinkat, Brokered(|args| Syscall::Symlink { target: args[0], path_arg: at_arg(args[1], args[2], 0) })),
    (libc::SYS_linkat, Brokered(|args| {
        // `linkat` follows a symlink only with `AT_SYMLINK_FOLLOW`.
        let flags = args[4] as i32;
        let follow = if flags & AT_SYMLINK_FOLLOW == 0 { AT_SYMLINK_NOFOLLOW } else { 0 };
        let has_valid_flags = flags & !(AT_SYMLINK_FOLLOW | AT_EMPTY_PATH) == 0;
        let flags = if has_valid_flags { follow | flags & AT_EMPTY_PATH } else { -1 };
        Syscall::Link { from: at_arg(args[0], args[1], flags as u64), to: at_arg(args[2], args[3], 0) }
    })),
    (RENAMEAT, Brokered(|args| Syscall::Rename { from: at_arg(args[0], args[1], 0), to: at_arg(args[2], args[3], 0), flags: 0 })),
    (libc::SYS_renameat2, Brokered(|args| Syscall::Rename { from: at_arg(args[0], args[1], 0), to: at_arg(args[2], args[3], 0), flags: args[4] as u32 })),
    (libc::SYS_unlinkat, Brokered(|args| Syscall::Unlink { path_arg: at_arg(args[0], args[1], 0), flags: args[2] as u32 })),
    (libc::SYS_bind, Brokered(|args| Syscall::Bind { socket: args[0] as i32, address: args[1], length: args[2] as i32 })),
    (libc::SYS_connect, Brokered(|args| Syscall::Connect { socket: args[0] as i32, address: args[1], length: args[2] as i32 })),
    (libc::SYS_socket, Brokered(|args| Syscall::Socket { family: args[0] as i32, flags: args[1] as i32 })),
    (libc::SYS_getsockname, Brokered(|args| Syscall::SocketName { socket: args[0] as i32, is_peer: false, pointers: [args[1], args[2]] })),
    (libc::SYS_getpeername, Brokered(|args| Syscall::SocketName { socket: args[0] as i32, is_peer: true, pointers: [args[1], args[2]] })),
    (libc::SYS_sendto, Brokered(|args| Syscall::SendTo { address: args[4], length: args[5] as i32 })),
    (libc::SYS_listen, Brokered(|args| Syscall::Listen { socket: args[0] as i32, backlog: args[1] as i32 })),

    (libc::SYS_truncate, Brokered(|args| Syscall::Truncate { path_arg: cwd_arg(args[0]), length: args[1] as i64 })),
    (libc::SYS_fchmod, Brokered(|args| decode_set_attr(fd_arg(args[0]), AttrChange::Mode(args[1] as u32)))),
    (libc::SYS_fchmodat, Brokered(|args| decode_set_attr(at_arg(args[0], args[1], 0), AttrChange::Mode(args[2] as u32)))),
    (SYS_FCHMODAT2, Brokered(|args| decode_set_attr(at_arg(args[0], args[1], args[3]), AttrChange::Mode(args[2] as u32)))),
    (libc::SYS_fchown, Brokered(|args| decode_chown(fd_arg(args[0]), args[1], args[2]))),
    (libc::SYS_fchownat, Brokered(|args| decode_chown(at_arg(args[0], args[1], args[4]), args[2], args[3]))),
    (libc::SYS_utimensat, Brokered(|args| decode_set_attr(at_or_fd_arg(args[0], args[1], args[3]), AttrChange::Times(args[2], TimeUnit::Nanoseconds)))),
    (libc::SYS_setxattr, Brokered(|args| decode_setxattr(cwd_arg(args[0]), args))),
    (libc::SYS_lsetxattr, Brokered(|args| decode_setxattr(no_follow_arg(args[0]), args))),
    (libc::SYS_fsetxattr, Brokered(|args| decode_setxattr(fd_arg(args[0]), args))),
    (libc::SYS_removexattr, Brokered(|args| decode_set_attr(cwd_arg(args[0]), AttrChange::RemoveXattr { name: args[1] }))),
    (libc::SYS_lremovexattr, Brokered(|args| decode_set_attr(no_follow_arg(args[0]), AttrChange::RemoveXattr { name: args[1] }))),
    (libc::SYS_fremovexattr, Brokered(|args| decode_set_attr(fd_arg(args[0]), AttrChange::RemoveXattr { name: args[1] }))),
    // `FS_IOC_SETFLAGS` is trapped too. The filter refuses the other requests that change a file.
    (libc::SYS_ioctl, Brokered(|args| match args[1] as i32 {
        FIOASYNC => Syscall::AsyncRequest { fd: args[0] as i32, request: AsyncRequest::Ioctl(args[2]) },
        TIOCGPTPEER => Syscall::OpenPtySlave { master: args[0] as i32, flags: args[2] as u32 },
        _ => decode_set_attr(fd_arg(args[0]), AttrChange::Flags(args[2])),
    })),
    (libc::SYS_getxattr, Brokered(|args| decode_getxattr(cwd_arg(args[0]), args))),
    (libc::SYS_lgetxattr, Brokered(|args| decode_getxattr(no_follow_arg(args[0]), args))),
    (SYS_GETXATTRAT, DenyWith(XATTR_FEATURES, Errno::NOSYS)),
    (libc::SYS_fgetxattr, Brokered(|args| decode_getxattr(fd_arg(args[0]), args))),
    (SYS_SETXATTRAT, DenyWith(MUTATION_FEATURES, Errno::NOSYS)),
    (SYS_REMOVEXATTRAT, DenyWith(MUTATION_FEATURES, Errno::NOSYS)),
    (SYS_FILE_SETATTR, DenyWith(MUTATION_FEATURES, Errno::NOSYS)),
    // These need a descriptor that is open for writing, and its open was judged.
    (libc::SYS_ftruncate, Allow),
    (libc::SYS_fallocate, Allow),

    (libc::SYS_execve, Brokered(|args| Syscall::Exec { path_arg: cwd_arg(args[0]) })),
    (libc::SYS_execveat, Brokered(|args| Syscall::Exec { path_arg: at_arg(args[0], args[1], args[4] & PathArg::FLAGS as u64) })),
    (libc::SYS_chdir, Brokered(|args| Syscall::Chdir { path_arg: cwd_arg(args[0]) })),
    (libc::SYS_newfstatat, Brokered(|args| decode_stat(args[0], args[1], args[3], 0))),
    (libc::SYS_statx, Brokered(|args| decode_stat(args[0], args[1], args[2], 0))),
    (libc::SYS_faccessat, Brokered(|args| decode_stat(args[0], args[1], 0, args[2]))),
    (libc::SYS_faccessat2, Brokered(|args| decode_stat(args[0], args[1], args[3], args[2]))),
    (libc::SYS_readlinkat, Brokered(|args| decode_lstat(args[0], args[1]))),
    // These read metadata, or return a descriptor or handle whose every use is checked by real
    // path.
    (libc::SYS_fchdir, Allow),
    (libc::SYS_listxattr, Allow),
    (libc::SYS_inotify_add_watch, Allow),
    (libc::SYS_name_to_handle_at, Allow),
    (libc::SYS_open_tree, Allow),
    (SYS_OPEN_TREE_ATTR, Allow),
    // These return an anonymous file, or a file that a process of the jail has opened already.
    (libc::SYS_memfd_create, Allow),
    (libc::SYS_pidfd_getfd, Allow),
    // Without a capability its events carry no descriptor.
    (libc::SYS_fanotify_init, Allow),
    // These need a capability, and the jail has none and cannot create a user namespace to gain
    // one.
    (libc::SYS_mount, Allow),
    (libc::SYS_fsopen, Allow),
    (libc::SYS_fspick, Allow),
    (libc::SYS_fsmount, Allow),
    (libc::SYS_move_mount, Allow),
    (libc::SYS_mount_setattr, Allow),
    (libc::SYS_umount2, Allow),
    (libc::SYS_pivot_root, Allow),
    (libc::SYS_chroot, Allow),
    (libc::SYS_acct, Allow),
    (libc::SYS_swapon, Allow),
    (libc::SYS_quotactl, Allow),
    // `FD_FAILFS_ROOT` needs no capability, and the broker would resolve paths from the old root.
    (SYS_FCHROOT, DenyWith(MUTATION_FEATURES.union(XATTR_FEATURES).union(BrokerFeatures::SOCKETS).union(BrokerFeatures::OUTPUTS), Errno::NOSYS)),
    // These take no path and return no descriptor.
    (SYS_LISTNS, Allow),
    (SYS_RSEQ_SLICE_YIELD, Allow),
    // io_uring operations bypass seccomp.
    (libc::SYS_io_uring_setup, AlwaysDeny(Errno::NOSYS)),
    (libc::SYS_io_uring_enter, AlwaysDeny(Errno::NOSYS)),
    (libc::SYS_io_uring_register, AlwaysDeny(Errno::NOSYS)),
    (libc::SYS_bpf, AlwaysDeny(Errno::PERM)),

    (libc::SYS_landlock_restrict_self, Brokered(|_| Syscall::RestrictSelf)),
    (libc::SYS_umask, Brokered(|args| Syscall::Umask { mask: args[0] as u32 })),
    (libc::SYS_clone, Brokered(|_| Syscall::Fork)),
    (libc::SYS_kill, Brokered(|args| Syscall::Signal { target: args[0] as i32, signal: Some(args[1] as i32) })),
    (libc::SYS_tkill, Brokered(|args| decode_signal(args[0]))),
    (libc::SYS_tgkill, Brokered(|args| decode_signal(args[0]))),
    (libc::SYS_rt_sigqueueinfo, Brokered(|args| decode_signal(args[0]))),
    (libc::SYS_rt_tgsigqueueinfo, Brokered(|args| decode_signal(args[0]))),
    (libc::SYS_setpriority, Brokered(|args| Syscall::Schedule { target: args[1] as i32 })),
    (libc::SYS_ioprio_set, Brokered(|args| Syscall::Schedule { target: args[1] as i32 })),
    (libc::SYS_sched_setaffinity, Brokered(|args| Syscall::Schedule { target: args[0] as i32 })),
    (libc::SYS_sched_setattr, Brokered(|args| Syscall::Schedule { target: args[0] as i32 })),
    (libc::SYS_sched_setparam, Brokered(|args| Syscall::Schedule { target: args[0] as i32 })),
    (libc::SYS_sched_setscheduler, Brokered(|args| Syscall::Schedule { target: args[0] as i32 })),
    // `F_SETOWN` is trapped too.
    (libc::SYS_fcntl, Brokered(|args| match args[1] as i32 {
        libc::F_SETFL => Syscall::AsyncRequest { fd: args[0] as i32, request: AsyncRequest::Fcntl(args[2] as u32) },
        _ => decode_signal(args[2]),
    })),
];

const RENAMEAT: c_long = cfg_select! {
    target_arch = "x86_64" => libc::SYS_renameat,
    target_arch = "aarch64" => 38,
};

/// The older forms, which only x86-64 has.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
const LEGACY_SYSCALLS: &[(c_long, SyscallPolicy)] = &[
    (libc::SYS_open, Brokered(|args| decode_open(cwd_arg(args[0]), args[1], args[2]))),
    (libc::SYS_creat, Brokered(|args| decode_open(cwd_arg(args[0]), (libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC) as u64, args[1]))),
    (libc::SYS_mkdir, Brokered(|args| Syscall::Mkdir { path_arg: cwd_arg(args[0]), mode: args[1] as u32 })),
    (libc::SYS_mknod, Brokered(|args| Syscall::Mknod { path_arg: cwd_arg(args[0]), mode: args[1] as u32, device: args[2] })),
    (libc::SYS_symlink, Brokered(|args| Syscall::Symlink { target: args[0], path_arg: cwd_arg(args[1]) })),
    (libc::SYS_link, Brokered(|args| Syscall::Link { from: no_follow_arg(args[0]), to: cwd_arg(args[1]) })),
    (libc::SYS_rename, Brokered(|args| Syscall::Rename { from: cwd_arg(args[0]), to: cwd_arg(args[1]), flags: 0 })),
    (libc::SYS_unlink, Brokered(|args| Syscall::Unlink { path_arg: cwd_arg(args[0]), flags: 0 })),
    (libc::SYS_rmdir, Brokered(|args| Syscall::Unlink { path_arg: cwd_arg(args[0]), flags: libc::AT_REMOVEDIR as u32 })),
    (libc::SYS_chmod, Brokered(|args| decode_set_attr(cwd_arg(args[0]), AttrChange::Mode(args[1] as u32)))),
    (libc::SYS_chown, Brokered(|args| decode_chown(cwd_arg(args[0]), args[1], args[2]))),
    (libc::SYS_lchown, Brokered(|args| decode_chown(no_follow_arg(args[0]), args[1], args[2]))),
    (libc::SYS_utime, Brokered(|args| decode_set_attr(cwd_arg(args[0]), AttrChange::Times(args[1], TimeUnit::Seconds)))),
    (libc::SYS_utimes, Brokered(|args| decode_set_attr(cwd_arg(args[0]), AttrChange::Times(args[1], TimeUnit::Microseconds)))),
    (libc::SYS_futimesat, Brokered(|args| decode_set_attr(at_or_fd_arg(args[0], args[1], 0), AttrChange::Times(args[2], TimeUnit::Microseconds)))),
    (libc::SYS_stat, Brokered(|args| decode_stat(AT_FDCWD as u64, args[0], 0, 0))),
    (libc::SYS_lstat, Brokered(|args| decode_lstat(AT_FDCWD as u64, args[0]))),
    (libc::SYS_readlink, Brokered(|args| decode_lstat(AT_FDCWD as u64, args[0]))),
    (libc::SYS_access, Brokered(|args| decode_stat(AT_FDCWD as u64, args[0], 0, args[1]))),
    (libc::SYS_fork, Brokered(|_| Syscall::Fork)),
    (libc::SYS_vfork, Brokered(|_| Syscall::Fork)),
    (libc::SYS_uselib, AlwaysDeny(Errno::NOSYS)),
];
#[cfg(not(target_arch = "x86_64"))]
const LEGACY_SYSCALLS: &[(c_long, SyscallPolicy)] = &[];

pub(crate) fn all_syscalls() -> impl Iterator<Item = &'static (c_long, SyscallPolicy)> {
    SYSCALLS.iter().chain(LEGACY_SYSCALLS)
}

pub(super) fn decode(number: c_long, args: Args) -> Option<Syscall> {
    all_syscalls().find_map(|(entry_number, policy)| match policy {
        Brokered(decode) if *entry_number == number => Some(decode(args)),
        _ => None,
    })
}

/// The flags with which an open can create or modify a file.
pub(crate) const WRITE_FLAGS: i32 = libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC;

/// The argument of `open` or `openat` that holds the flags. `creat` has none.
pub(super) fn get_open_flags_arg(number: c_long) -> Option<ArgCondition> {
    match number {
        libc::SYS_openat => Some(arg(2)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_open => Some(arg(1)),
        _ => None,
    }
}
