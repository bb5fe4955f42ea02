//! Starting a program without forking.
//!
//! As in `posix_spawn`, the child shares its parent's memory until the exec, so the cost of a spawn
//! does not depend on the parent's size. Until then the child must not allocate, lock or unwind.

mod paused;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::ptr::{null, null_mut};

use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{self, Pid, Resource, Rlimit, WaitId, WaitIdOptions};
use rustix::thread::{self, CapabilitySet};
use serde::{Deserialize, Serialize};

pub(crate) use self::paused::PausedChild;
use super::{check_return, landlock, seccomp, to_errno};

const CHILD_STACK_SIZE: usize = 64 << 10;

pub(crate) enum Executable<'a> {
    /// A descriptor of the executable. It stays open in the program, so that a script's interpreter
    /// can read it.
    Pinned(BorrowedFd<'a>),
    Named(&'a CStr),
}

/// The process group that a program starts in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ProcessGroup {
    #[default]
    Inherited,
    Own,
    /// A new group, which becomes the foreground group of the terminal on standard input.
    Foreground,
    /// A new session, whose controlling terminal is standard input.
    Session,
}

#[derive(Default)]
pub(crate) struct Spawn<'a> {
    pub argv: &'a [CString],
    pub env: &'a [CString],
    /// The descriptors to pass, each with its number in the child. All others are closed.
    pub fds: Vec<(BorrowedFd<'a>, RawFd)>,
    /// `CLONE_NEW*` flags.
    pub namespaces: c_int,
    /// The capabilities in the new user namespace that are kept across the exec.
    pub capabilities: &'a [CapabilitySet],
    pub group: ProcessGroup,
    pub limits: &'a [(Resource, Rlimit)],
    /// The `cgroup.procs` file of the cgroup that the program starts in.
    pub cgroup: Option<BorrowedFd<'a>>,
    pub umask: Option<u32>,
    pub rulesets: &'a [BorrowedFd<'a>],
    pub filter: &'a [libc::sock_filter],
    /// The socket that receives the filter's listener. With `None`, no listener is created.
    pub broker: Option<BorrowedFd<'a>>,
    /// Whether the program starts with every signal blocked, instead of none.
    pub block_all_signals: bool,
    /// Whether the program receives `SIGKILL` when the spawning thread ends.
    pub dies_with_parent: bool,
}

/// The phase in which a spawn failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum SpawnPhase {
    Clone,
    Prepare,
    Landlock,
    Seccomp,
    Exec,
}

pub(crate) type SpawnResult<T> = std::result::Result<T, (SpawnPhase, Errno)>;

/// A child of this process.
#[derive(Debug)]
pub(crate) struct Process {
    pub pid: Pid,
    pub pidfd: OwnedFd,
}

impl Process {
    /// Waits for the process to exit. `ECHILD` is ignored, since the engine may reap its children
    /// itself.
    pub(crate) fn reap(&self) {
        let _ = retry_on_intr(|| {
            process::waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED)
        });
    }
}

struct ChildContext<'a> {
    spawn: &'a Spawn<'a>,
    executable: Executable<'a>,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    /// Pairs of a descriptor and its new number, sorted by the second.
    fd_mappings: Vec<(RawFd, RawFd)>,
    failure: Option<(SpawnPhase, Errno)>,
}

struct ChildStack(Vec<u128>);

impl ChildStack {
    fn new() -> ChildStack {
        ChildStack(Vec::with_capacity(CHILD_STACK_SIZE / size_of::<u128>()))
    }

    /// Calls `entry` with `argument` on this stack, in a new process that shares the caller's memory
    /// and blocks every signal. `child_tid` is for `CLONE_CHILD_CLEARTID`.
    ///
    /// # Safety
    ///
    /// The stack and both pointers must stay valid until the child has exec'd or ended.
    unsafe fn clone_child(
        &mut self,
        entry: extern "C" fn(*mut c_void) -> c_int,
        argument: *mut c_void,
        flags: c_int,
        child_tid: *mut u32,
    ) -> SpawnResult<Process> {
        let stack_top = self.0.spare_capacity_mut().as_mut_ptr_range().end.cast();
        // The parent's signal handlers must not run in the child, which shares the parent's memory.
        let clone_error = |errno| (SpawnPhase::Clone, errno);
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
        let mask = mask.map_err(to_errno).map_err(clone_error)?;
        let flags = flags | libc::CLONE_VM | libc::CLONE_PIDFD | libc::SIGCHLD;
        let (mut pidfd, tls): (c_int, *mut c_void) = (-1, null_mut());
        // SAFETY: the caller guarantees the pointers, and the kernel writes `pidfd` during the call.
        let pid = check_return(unsafe {
            libc::clone(entry, stack_top, flags, argument, &raw mut pidfd, tls, child_tid)
        });
        let _ = mask.thread_set_mask();

        let pid = Pid::from_raw(pid.map_err(clone_error)?).ok_or(clone_error(Errno::SRCH))?;
        // SAFETY: CLONE_PIDFD stored a new descriptor there.
        Ok(Process { pid, pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) } })
    }
}

impl<'a> Spawn<'a> {
    pub(crate) fn start(&self, executable: Executable<'a>) -> SpawnResult<Process> {
        let (mut context, mut stack) = (ChildContext::new(self, executable), ChildStack::new());
        let (argument, flags) = ((&raw mut context).cast(), libc::CLONE_VFORK | self.namespaces);
        // SAFETY: CLONE_VFORK suspends this thread until the child has exec'd or ended, so the
        // child alone uses `context` and `stack` meanwhile, and both outlive that.
        let process = unsafe { stack.clone_child(run_child, argument, flags, null_mut()) }?;
        match context.failure {
            None => Ok(process),
            Some(failure) => {
                process.reap();
                Err(failure)
            }
        }
    }
}

extern "C" fn run_child(context: *mut c_void) -> c_int {
    // SAFETY: `start` passed this pointer, and is suspended until the child execs or exits.
    let context = unsafe { &mut *context.cast::<ChildContext>() };
    let Err(failure) = context.setup_and_exec();
    context.failure = Some(failure);
    127
}

impl<'a> ChildContext<'a> {
    fn new(spawn: &'a Spawn<'a>, executable: Executable<'a>) -> ChildContext<'a> {
        let to_pointers = |strings: &[CString]| {
            strings.iter().map(|string| string.as_ptr()).chain([null()]).collect()
        };
        let mut fd_mappings: Vec<_> =
            spawn.fds.iter().map(|(fd, target_fd)| (fd.as_raw_fd(), *target_fd)).collect();
        if let Executable::Pinned(fd) = executable {
            fd_mappings.push((fd.as_raw_fd(), fd.as_raw_fd()));
        }
        fd_mappings.sort_unstable_by_key(|&(_, target_fd)| target_fd);
        let (argv, env) = (to_pointers(spawn.argv), to_pointers(spawn.env));
        ChildContext { spawn, executable, argv, env, fd_mappings, failure: None }
    }

    fn setup_and_exec(&mut self) -> SpawnResult<!> {
        self.spawn.apply_restrictions()?;
        self.install_fds()
            .and_then(|()| self.spawn.prepare())
            .map_err(|errno| (SpawnPhase::Prepare, errno))?;

        let (argv, env) = (self.argv.as_ptr(), self.env.as_ptr());
        // SAFETY: both lists end in a null pointer, and point at C strings that `spawn` holds.
        let result = check_return(unsafe {
            match self.executable {
                Executable::Named(path) => {
                    libc::syscall(libc::SYS_execve, path.as_ptr(), argv, env)
                }
                Executable::Pinned(fd) => {
                    let (fd, flags) = (fd.as_raw_fd(), libc::AT_EMPTY_PATH);
                    libc::syscall(libc::SYS_execveat, fd, c"".as_ptr(), argv, env, flags)
                }
            }
        });
        Err((SpawnPhase::Exec, result.err().unwrap_or(Errno::NOEXEC)))
    }

    fn install_fds(&mut self) -> Result<()> {
        // A source descriptor whose number is another's target is first duplicated to a free
        // number.
        let is_target = |fd_mappings: &[(RawFd, RawFd)], fd| {
            fd_mappings.binary_search_by_key(&fd, |entry| entry.1).is_ok()
        };
        for index in 0..self.fd_mappings.len() {
            while self.fd_mappings[index].0 != self.fd_mappings[index].1
                && is_target(&self.fd_mappings, self.fd_mappings[index].0)
            {
                let source_fd = self.fd_mappings[index].0;
                // SAFETY: the child has a descriptor table of its own, where nothing has an owner.
                self.fd_mappings[index].0 = check_return(unsafe {
                    libc::fcntl(source_fd, libc::F_DUPFD_CLOEXEC, source_fd + 1)
                })?;
            }
        }
        for &(source_fd, target_fd) in &self.fd_mappings {
            // SAFETY: as above.
            check_return(unsafe {
                if source_fd == target_fd {
                    libc::fcntl(target_fd, libc::F_SETFD, 0)
                } else {
                    libc::dup2(source_fd, target_fd)
                }
            })?;
        }
        let mut next_fd = 0;
        for &(_, kept_fd) in &self.fd_mappings {
            if kept_fd > next_fd {
                super::process::close_range(next_fd as u32, kept_fd as u32 - 1)?;
            }
            next_fd = kept_fd + 1;
        }
        super::process::close_range(next_fd as u32, u32::MAX)
    }
}

impl Spawn<'_> {
    fn apply_restrictions(&self) -> SpawnResult<()> {
        let with_phase = |phase| move |errno| (phase, errno);
        if let Some(member_list) = self.cgroup {
            // Pid 0 is the writer. The jail's filter blocks `clone3`, and so `CLONE_INTO_CGROUP`.
            rustix::io::write(member_list, b"0").map_err(with_phase(SpawnPhase::Prepare))?;
        }
        (self.rulesets.iter().try_for_each(landlock::restrict_self))
            .map_err(with_phase(SpawnPhase::Landlock))?;
        if let Some(mask) = self.umask {
            process::umask(rustix::fs::Mode::from_raw_mode(mask));
        }
        self.install_seccomp().map_err(with_phase(SpawnPhase::Seccomp))
    }

    fn install_seccomp(&self) -> Result<()> {
        let Some(broker) = self.broker else {
            return if self.filter.is_empty() {
                Ok(())
            } else {
                seccomp::install_filter(self.filter)
            };
        };
        let listener = seccomp::install_with_listener(self.filter)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, fds) = (SendAncillaryBuffer::new(&mut space), [listener.as_fd()]);
        control.push(SendAncillaryMessage::ScmRights(&fds));
        sendmsg(broker, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    fn prepare(&self) -> Result<()> {
        let terminal = rustix::stdio::stdin();
        match self.group {
            ProcessGroup::Inherited => {}
            ProcessGroup::Own => process::setpgid(None, None)?,
            ProcessGroup::Foreground => {
                process::setpgid(None, None)?;
                rustix::termios::tcsetpgrp(terminal, process::getpid())?;
            }
            ProcessGroup::Session => {
                process::setsid()?;
                process::ioctl_tiocsctty(terminal)?;
            }
        }
        if !self.capabilities.is_empty() {
            // No user is mapped yet, so only ambient capabilities survive the exec.
            let mut sets = thread::capabilities(None)?;
            sets.inheritable = self.capabilities.iter().copied().collect();
            thread::set_capabilities(None, sets)?;
            for &capability in self.capabilities {
                thread::configure_capability_in_ambient_set(capability, true)?;
            }
        }
        if self.dies_with_parent {
            process::set_parent_process_death_signal(Some(process::Signal::KILL))?;
        }
        for &(resource, limit) in self.limits {
            process::setrlimit(resource, limit)?;
        }
        // Rust ignores SIGPIPE, and a stage could not wait for anything with SIGCHLD ignored.
        // Python and Node also ignore SIGXFSZ, by which a file size limit ends the program.
        let limits_file_size = self.limits.iter().any(|(resource, _)| *resource == Resource::Fsize);
        for signal in [libc::SIGPIPE, libc::SIGCHLD]
            .into_iter()
            .chain(limits_file_size.then_some(libc::SIGXFSZ))
        {
            // SAFETY: the child has its own signal dispositions, and `SIG_DFL` runs no code.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        if self.block_all_signals {
            Ok(())
        } else {
            SigSet::empty().thread_set_mask().map_err(to_errno)
        }
    }
}

/// Duplicates the descriptor `number`. Fails if this process opened that number itself, which
/// `FD_CLOEXEC` shows: no inherited descriptor has that flag.
pub(crate) fn duplicate_inherited_fd(number: RawFd) -> std::io::Result<OwnedFd> {
    // SAFETY: the system call takes no pointer, and fails if `number` is not open.
    let flags = unsafe { libc::fcntl(number, libc::F_GETFD) };
    if flags == -1 || flags & libc::FD_CLOEXEC != 0 {
        return Err(std::io::Error::other("it was not passed to this process"));
    }
    // SAFETY: `number` is open, and nothing in this crate closes a descriptor that it inherited.
    Ok(rustix::io::fcntl_dupfd_cloexec(unsafe { BorrowedFd::borrow_raw(number) }, 3)?)
}

/// Makes each process that `command` spawns inherit `fd` under its current number. No other child
/// of this process inherits it.
pub(crate) fn pass_fd(command: &mut std::process::Command, fd: OwnedFd) {
    // SAFETY: the closure makes one `fcntl` call, which is async-signal-safe.
    unsafe {
        command.pre_exec(move || Ok(rustix::io::fcntl_setfd(&fd, rustix::io::FdFlags::empty())?))
    };
}
