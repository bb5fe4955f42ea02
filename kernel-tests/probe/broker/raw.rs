//! Performs system calls that are written as text, such as `SYS_openat AT_FDCWD a O_WRONLY|O_CREAT
//! 0o644 >10`.
//!
//! An argument is a number, constants joined by `|`, or `[1,2]` for a pointer to 64-bit words. Any
//! other text is passed as a C string. A final `>N` moves the returned descriptor to number N.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;

use libc::*;
use nix::errno::Errno;

macro_rules! table {
    ($($name:ident)*) => { &[$((stringify!($name), $name as i64)),*] };
}
pub(super) use table;

pub type Table = &'static [(&'static str, i64)];

const SYSCALLS: Table = table! {
    SYS_openat SYS_openat2 SYS_mkdirat SYS_mknodat SYS_symlinkat SYS_linkat SYS_renameat2 SYS_unlinkat
    SYS_truncate SYS_ftruncate SYS_fallocate SYS_fchmod SYS_fchmodat SYS_fchown SYS_fchownat SYS_utimensat
    SYS_fgetxattr SYS_setxattr SYS_lsetxattr SYS_fsetxattr SYS_removexattr SYS_lremovexattr SYS_fremovexattr
    SYS_close SYS_write SYS_fchdir SYS_umask SYS_ioctl SYS_fcntl SYS_prctl SYS_prlimit64 SYS_socket
    SYS_setpriority SYS_ioprio_set SYS_sched_setscheduler SYS_sched_setaffinity
    SYS_kill SYS_tkill SYS_tgkill SYS_rt_sigqueueinfo SYS_rt_tgsigqueueinfo SYS_pidfd_open
    SYS_pidfd_send_signal SYS_pidfd_getfd SYS_io_uring_setup SYS_unshare SYS_clone3 SYS_execveat
};

/// Newer than the libc crate, and the same on every architecture.
const NEW_SYSCALLS: Table = &[
    ("SYS_fchmodat2", 452),
    ("SYS_setxattrat", 463),
    ("SYS_removexattrat", 466),
    ("SYS_file_setattr", 469),
    ("SYS_fchroot", 472),
];

#[cfg(target_arch = "x86_64")]
const LEGACY_SYSCALLS: Table = table! {
    SYS_open SYS_creat SYS_mkdir SYS_mknod SYS_symlink SYS_link SYS_rename SYS_renameat SYS_unlink
    SYS_rmdir SYS_chmod SYS_chown SYS_lchown SYS_utime SYS_utimes SYS_futimesat
};
#[cfg(not(target_arch = "x86_64"))]
const LEGACY_SYSCALLS: Table = &[];

const CONSTANTS: Table = table! {
    O_RDONLY O_WRONLY O_RDWR O_CREAT O_EXCL O_TRUNC O_APPEND O_NOFOLLOW O_DIRECTORY O_CLOEXEC O_NONBLOCK
    O_PATH O_TMPFILE O_NOCTTY O_SYNC O_NOATIME AT_FDCWD AT_EMPTY_PATH AT_SYMLINK_FOLLOW AT_SYMLINK_NOFOLLOW
    AT_REMOVEDIR RENAME_NOREPLACE RENAME_EXCHANGE S_IFREG S_IFIFO S_IFSOCK S_IFDIR XATTR_CREATE XATTR_REPLACE
    SIGURG PR_SET_DUMPABLE RLIMIT_NOFILE RLIMIT_FSIZE CLONE_NEWUSER AF_UNIX SOCK_STREAM F_SETFL O_ASYNC
    FIOASYNC
};

fn look_up(tables: &[Table], name: &str) -> Option<i64> {
    tables
        .iter()
        .copied()
        .flatten()
        .find(|(entry_name, _)| *entry_name == name)
        .map(|&(_, value)| value)
}

fn parse(word: &str) -> Option<i64> {
    let parse_part = |part: &str| match (part.strip_prefix("0o"), part.strip_prefix("0x")) {
        (Some(octal), _) => i64::from_str_radix(octal, 8).ok(),
        (_, Some(hex)) => i64::from_str_radix(hex, 16).ok(),
        _ => part.parse().ok().or_else(|| look_up(&[CONSTANTS], part)),
    };
    word.split('|').try_fold(0, |bits, part| Some(bits | parse_part(part)?))
}

pub fn parse_number(word: &str) -> i64 {
    parse(word).expect(word)
}

fn parse_argument(word: &str) -> i64 {
    if let Some(list) = word.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        let mut words: Vec<_> = list.split(',').map(parse_argument).collect();
        words.resize(32, 0);
        return words.leak().as_ptr() as i64;
    }
    parse(word).unwrap_or_else(|| CString::new(word).unwrap().into_raw() as i64)
}

pub fn perform_syscall(words: &[&str]) -> io::Result<String> {
    let target_fd = words.last().and_then(|last| last.strip_prefix('>')).map(parse_number);
    let (name, words) = (words[0], &words[1..words.len() - usize::from(target_fd.is_some())]);
    let call = look_up(&[SYSCALLS, NEW_SYSCALLS, LEGACY_SYSCALLS], name).expect(name);
    let [a, b, c, d, e, f] =
        std::array::from_fn(|index| words.get(index).map_or(0, |word| parse_argument(word)));
    let result = Errno::result(unsafe { syscall(call, a, b, c, d, e, f) })? as i32;
    if target_fd.is_none() && !name.starts_with("SYS_open") && name != "SYS_creat" {
        return Ok(result.to_string());
    }
    let file = unsafe { File::from_raw_fd(result) };
    let [status, flags] = [F_GETFL, F_GETFD].map(|command| unsafe { fcntl(result, command) });
    if let Some(number) = target_fd {
        unsafe { dup2(result, number as i32) };
    }
    Ok(format!(
        "fd {result} status {status:o} flags {flags} {}",
        super::calls::describe_metadata(&file.metadata()?)
    ))
}
