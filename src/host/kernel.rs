//! Probes kernel features with system calls that have no side effects.

use std::io::IoSliceMut;
use std::os::fd::AsRawFd;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};

use super::read_sysctl;
use crate::error::HostError;
use crate::sys;

#[derive(Clone, Debug)]
pub(crate) struct KernelFeatures {
    /// The Landlock ABI, from 2 up.
    pub landlock: Result<u32, HostError>,
    pub broker: Result<(), HostError>,
    /// Whether the broker can duplicate a command's socket. Docker's seccomp profile prevents it.
    pub has_pidfd_getfd: bool,
}

impl KernelFeatures {
    /// `max_abi` caps the reported Landlock ABI.
    pub(crate) fn probe(max_abi: u32) -> KernelFeatures {
        let pidfd = pidfd_open(getpid(), PidfdFlags::empty());
        let duplicate =
            pidfd.and_then(|fd| pidfd_getfd(&fd, fd.as_raw_fd(), PidfdGetfdFlags::empty()));
        KernelFeatures {
            landlock: probe_landlock(max_abi),
            broker: probe_broker(),
            has_pidfd_getfd: duplicate.is_ok(),
        }
    }
}

fn probe_landlock(max_abi: u32) -> Result<u32, HostError> {
    let upgrade = "use Linux 5.19 or later";
    match sys::landlock::abi().map(|abi| abi.min(max_abi)) {
        Ok(abi @ 2..) => Ok(abi),
        Ok(1) => {
            Err(HostError::new("this kernel has Landlock ABI 1, which breaks renames", upgrade))
        }
        Err(Errno::NOSYS) if super::diagnose::is_wsl1() => Err(super::diagnose::wsl1_error()),
        Ok(_) | Err(Errno::NOSYS) => Err(HostError::new(
            "this kernel has no Landlock",
            format!("{upgrade}, built with CONFIG_SECURITY_LANDLOCK"),
        )),
        Err(Errno::OPNOTSUPP) => Err(HostError::new(
            "Landlock is disabled in this kernel",
            "add `landlock` to `lsm=` on the kernel's command line, and reboot",
        )),
        Err(errno) => Err(HostError::new(
            format!("a seccomp profile refuses Landlock: {errno}"),
            "allow the three landlock_* system calls in the container's seccomp profile",
        )),
    }
}

fn probe_broker() -> Result<(), HostError> {
    sys::seccomp::probe_listener().map_err(|errno| match errno {
        Errno::BUSY => HostError::new(
            "this process already has a seccomp listener, and the kernel allows only one",
            "run it outside the jail or the container that has one, or disable emulation in that \
             jail; in WSL 2, turn mirrored networking off",
        ),
        Errno::INVAL => HostError::new(
            "this kernel's seccomp is too old for the broker",
            "use Linux 5.19 or later",
        ),
        _ => HostError::new(
            format!("the broker cannot install its seccomp filter: {errno}"),
            "allow the seccomp system call in the container's seccomp profile",
        ),
    })?;
    if read_sysctl("kernel/yama/ptrace_scope").is_some_and(|scope| scope > 1) {
        return Err(HostError::new(
            "Yama prevents the broker from reading a command's arguments",
            "set the sysctl kernel.yama.ptrace_scope to 1",
        ));
    }
    let (source, mut copy) = ([0u8], [0]);
    let remote = [RemoteIoVec { base: source.as_ptr() as usize, len: 1 }];
    match process_vm_readv(nix::unistd::getpid(), &mut [IoSliceMut::new(&mut copy)], &remote) {
        Ok(_) => Ok(()),
        Err(errno) => Err(HostError::new(
            format!("the broker cannot read a command's arguments: {errno}"),
            "allow process_vm_readv in the container's seccomp profile",
        )),
    }
}
