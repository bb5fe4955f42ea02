//! Landlock system calls on a raw ruleset descriptor, which the `landlock` crate cannot import.

use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Result;

use super::check_return;

const CREATE_RULESET_VERSION: u32 = 1;
const RULE_PATH_BENEATH: u32 = 1;

/// The kernel's ABI version, which may be newer than the crate knows.
pub(crate) fn abi() -> Result<u32> {
    // SAFETY: with this flag the kernel reads no memory, and returns no descriptor.
    check_return(unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, CREATE_RULESET_VERSION)
    })
    .map(|abi| abi as u32)
}

/// [landlock_add_rule(2)](https://man7.org/linux/man-pages/man2/landlock_add_rule.2.html)
pub(crate) fn add_rule(ruleset: impl AsFd, parent_fd: impl AsFd, access: u64) -> Result<()> {
    #[repr(C, packed)]
    struct PathBeneath(u64, i32);
    let rule = PathBeneath(access, parent_fd.as_fd().as_raw_fd());
    let ruleset = ruleset.as_fd().as_raw_fd();
    // SAFETY: `rule` has the layout of `landlock_path_beneath_attr`, and is only read.
    check_return(unsafe {
        libc::syscall(libc::SYS_landlock_add_rule, ruleset, RULE_PATH_BENEATH, &rule, 0)
    })
    .map(drop)
}

/// Adds `ruleset` as a Landlock layer of the calling thread.
pub(crate) fn restrict_self(ruleset: impl AsFd) -> Result<()> {
    // SAFETY: the system call takes no pointer.
    check_return(unsafe {
        libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_fd().as_raw_fd(), 0)
    })
    .map(drop)
}
