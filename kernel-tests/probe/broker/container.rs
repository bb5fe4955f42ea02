//! Executes a program under a seccomp allow-list that is a subset of Docker's default profile.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;

use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use super::raw::{Table, table};

const ALLOWED: Table = table! {
    SYS_accept SYS_accept4 SYS_bind SYS_brk SYS_capget SYS_capset SYS_chdir SYS_clock_getres
    SYS_clock_gettime SYS_clock_nanosleep SYS_close SYS_close_range SYS_connect SYS_copy_file_range SYS_dup
    SYS_dup3 SYS_epoll_create1 SYS_epoll_ctl SYS_epoll_pwait SYS_eventfd2 SYS_execve SYS_execveat SYS_exit
    SYS_exit_group SYS_faccessat SYS_faccessat2 SYS_fallocate SYS_fchdir SYS_fchmod SYS_fchmodat SYS_fchown
    SYS_fchownat SYS_fcntl SYS_fdatasync SYS_fgetxattr SYS_flistxattr SYS_flock SYS_fremovexattr
    SYS_fsetxattr SYS_fstat SYS_fstatfs SYS_fsync SYS_ftruncate SYS_futex SYS_getcwd SYS_getdents64
    SYS_getegid SYS_geteuid SYS_getgid SYS_getgroups SYS_getpeername SYS_getpgid SYS_getpid SYS_getppid
    SYS_getpriority SYS_getrandom SYS_getresgid SYS_getresuid SYS_getrusage SYS_getsid SYS_getsockname
    SYS_getsockopt SYS_gettid SYS_gettimeofday SYS_getuid SYS_getxattr SYS_ioctl SYS_kill
    SYS_landlock_add_rule SYS_landlock_create_ruleset SYS_landlock_restrict_self SYS_lgetxattr SYS_linkat
    SYS_listen SYS_listxattr SYS_llistxattr SYS_lremovexattr SYS_lseek SYS_lsetxattr SYS_madvise
    SYS_memfd_create SYS_mkdirat SYS_mknodat SYS_mmap SYS_mprotect SYS_mremap SYS_munmap SYS_nanosleep
    SYS_newfstatat SYS_openat SYS_openat2 SYS_pidfd_open SYS_pidfd_send_signal SYS_pipe2 SYS_ppoll SYS_prctl
    SYS_pread64 SYS_prlimit64 SYS_process_vm_readv SYS_process_vm_writev SYS_pselect6 SYS_pwrite64 SYS_read
    SYS_readlinkat SYS_readv SYS_recvfrom SYS_recvmsg SYS_removexattr SYS_renameat2 SYS_restart_syscall
    SYS_rseq SYS_rt_sigaction SYS_rt_sigpending SYS_rt_sigprocmask SYS_rt_sigqueueinfo SYS_rt_sigreturn
    SYS_rt_sigsuspend SYS_rt_sigtimedwait SYS_rt_tgsigqueueinfo SYS_sched_getaffinity SYS_sched_yield
    SYS_seccomp SYS_sendmsg SYS_sendto SYS_set_robust_list SYS_set_tid_address SYS_setitimer SYS_setpgid
    SYS_setsid SYS_setsockopt SYS_setxattr SYS_shutdown SYS_sigaltstack SYS_signalfd4 SYS_socket
    SYS_socketpair SYS_splice SYS_statfs SYS_statx SYS_symlinkat SYS_sysinfo SYS_tgkill SYS_timer_create
    SYS_timer_delete SYS_timer_settime SYS_timerfd_create SYS_timerfd_settime SYS_tkill SYS_truncate
    SYS_umask SYS_uname SYS_unlinkat SYS_utimensat SYS_wait4 SYS_waitid SYS_write SYS_writev
};

#[cfg(target_arch = "x86_64")]
const ALLOWED_LEGACY: Table = table! {
    SYS_access SYS_alarm SYS_arch_prctl SYS_chmod SYS_chown SYS_creat SYS_dup2 SYS_epoll_wait SYS_fadvise64
    SYS_fork SYS_futimesat SYS_getpgrp SYS_getrlimit SYS_lchown SYS_link SYS_lstat SYS_mkdir SYS_mknod
    SYS_open SYS_pause SYS_pipe SYS_poll SYS_readlink SYS_rename SYS_renameat SYS_rmdir SYS_select
    SYS_sendfile SYS_stat SYS_symlink SYS_unlink SYS_utime SYS_utimes SYS_vfork
};
/// The libc crate has no constant for this system call on AArch64.
#[cfg(target_arch = "aarch64")]
const ALLOWED_LEGACY: Table = &[("SYS_renameat", 38)];

const NAMESPACES: c_int = CLONE_NEWNS
    | CLONE_NEWCGROUP
    | CLONE_NEWUTS
    | CLONE_NEWIPC
    | CLONE_NEWUSER
    | CLONE_NEWPID
    | CLONE_NEWNET;

/// What a user might add to the profile so that a jail can have mounts.
const OPTIONAL: Table = table! {
    SYS_clone SYS_unshare SYS_setns SYS_mount SYS_umount2 SYS_pivot_root SYS_fsopen SYS_fsconfig SYS_fsmount
    SYS_open_tree SYS_move_mount SYS_mount_setattr SYS_pidfd_getfd
};

/// `extra_names` is a comma-separated list of system calls to allow with any arguments.
pub fn exec(extra_names: &str, command: &[String]) {
    let mut allowed: BTreeMap<_, _> =
        ALLOWED.iter().chain(ALLOWED_LEGACY).map(|&(_, call)| (call, vec![])).collect();
    let masked = SeccompCmpOp::MaskedEq(NAMESPACES as u64);
    let no_namespace = SeccompCondition::new(0, SeccompCmpArgLen::Dword, masked, 0).unwrap();
    allowed.insert(SYS_clone, vec![SeccompRule::new(vec![no_namespace]).unwrap()]);
    allowed.insert(SYS_clone3, vec![]);
    for name in extra_names.split_terminator(',').map(|name| format!("SYS_{}", name.trim())) {
        allowed.insert(OPTIONAL.iter().find(|entry| entry.0 == name).unwrap().1, vec![]);
    }

    rustix::thread::set_no_new_privs(true).unwrap();
    install_filter(
        [(SYS_clone3, vec![])].into(),
        SeccompAction::Errno(ENOSYS as u32),
        SeccompAction::Allow,
    );
    install_filter(allowed, SeccompAction::Allow, SeccompAction::Errno(EPERM as u32));
    panic!("{}", std::process::Command::new(&command[0]).args(&command[1..]).exec());
}

fn install_filter(
    rules: BTreeMap<i64, Vec<SeccompRule>>,
    match_action: SeccompAction,
    default_action: SeccompAction,
) {
    let filter = SeccompFilter::new(
        rules,
        default_action,
        match_action,
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}
