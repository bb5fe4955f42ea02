//! A child that is created and restricted before its program is known.
//!
//! It shares its parent's memory, descriptors and working directory. It runs a task only while the
//! parent waits, and like any child of [`Spawn::start`] it must not allocate, lock or unwind. Between
//! tasks it only calls `futex`, for which rustix's default backend does not use the shared `errno`.

use std::ffi::{c_int, c_void};
use std::rc::Rc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use nix::sched::{CloneFlags, unshare};
use rustix::io::Errno;
use rustix::process::{Signal, pidfd_send_signal};
use rustix::thread::futex;

use super::{ChildContext, ChildStack, Executable, Process, Spawn, SpawnPhase, SpawnResult};
use crate::sys::process::discard_pending_signals;
use crate::sys::to_errno;

/// The kernel stores this when the child executes a program or exits: see `CLONE_CHILD_CLEARTID` in
/// [clone(2)](https://man7.org/linux/man-pages/man2/clone.2.html).
const EXECED_OR_EXITED: u32 = 0;
const IDLE: u32 = 1;
const RUNNING: u32 = 2;

/// The kernel's wake-up for `CLONE_CHILD_CLEARTID` is not a private one.
const FUTEX_FLAGS: futex::Flags = futex::Flags::empty();

const CHILD_EXITED_ERROR: (SpawnPhase, Errno) = (SpawnPhase::Clone, Errno::SRCH);

type Task<'a> = &'a mut dyn FnMut();

struct SharedState {
    state: AtomicU32,
    /// Points to a [`Task`] while `state` is [`RUNNING`].
    task: AtomicPtr<c_void>,
}

impl SharedState {
    /// Returns `false` unless the state was `current`.
    fn change_state(&self, current: u32, new: u32) -> bool {
        let is_changed = self.state.compare_exchange(current, new, AcqRel, Acquire).is_ok();
        let _ = futex::wake(&self.state, FUTEX_FLAGS, 1);
        is_changed
    }

    fn wait_while(&self, state: u32) {
        while self.state.load(Acquire) == state {
            let _ = futex::wait(&self.state, FUTEX_FLAGS, state, None);
        }
    }
}

/// Dropping it kills the child.
pub(crate) struct PausedChild {
    /// `None` once the child has executed its program.
    process: Option<Process>,
    /// The child has a pointer to it, which moving a `Box` would invalidate.
    shared: Rc<SharedState>,
    _stack: ChildStack,
}

impl PausedChild {
    /// Creates a child with the rulesets and the filter of `restrictions`. Its umask must be unset,
    /// because the child still shares its parent's.
    pub(crate) fn new(restrictions: &Spawn) -> SpawnResult<PausedChild> {
        let shared = SharedState { state: AtomicU32::new(IDLE), task: AtomicPtr::default() };
        let (shared, mut stack) = (Rc::new(shared), ChildStack::new());
        let flags = libc::CLONE_FILES | libc::CLONE_FS | libc::CLONE_CHILD_CLEARTID;
        let argument = Rc::as_ptr(&shared).cast_mut().cast();
        // SAFETY: `shared` and `stack` are freed only after the child has exec'd or has been reaped.
        let process =
            unsafe { stack.clone_child(run_tasks, argument, flags, shared.state.as_ptr()) }?;
        let child = PausedChild { process: Some(process), shared, _stack: stack };
        let mut result = Err(CHILD_EXITED_ERROR);
        child.run_task(&mut || result = restrictions.apply_restrictions())?;
        result.map(|()| child)
    }

    /// Fails if the child has been killed.
    pub(crate) fn check_alive(&self) -> SpawnResult<()> {
        if self.shared.state.load(Acquire) == IDLE { Ok(()) } else { Err(CHILD_EXITED_ERROR) }
    }

    /// Like [`Spawn::start`], in this child. It discards the signals that it has received so far.
    pub(crate) fn start<'a>(
        mut self,
        spawn: &'a Spawn<'a>,
        executable: Executable<'a>,
    ) -> SpawnResult<Process> {
        let mut context = ChildContext::new(spawn, executable);
        self.run_task(&mut || {
            discard_pending_signals();
            let Err(failure) = unshare(CloneFlags::CLONE_FILES | CloneFlags::CLONE_FS)
                .map_err(|error| (SpawnPhase::Prepare, to_errno(error)))
                .and_then(|()| context.setup_and_exec());
            context.failure = Some(failure);
        })?;
        context.failure.map_or_else(|| self.process.take().ok_or(CHILD_EXITED_ERROR), Err)
    }

    /// Returns once the child has finished `task`, has exec'd or has been killed.
    fn run_task(&self, mut task: Task) -> SpawnResult<()> {
        self.shared.task.store((&raw mut task).cast(), Relaxed);
        if !self.shared.change_state(IDLE, RUNNING) {
            return Err(CHILD_EXITED_ERROR);
        }
        self.shared.wait_while(RUNNING);
        Ok(())
    }
}

impl Drop for PausedChild {
    fn drop(&mut self) {
        if let Some(process) = &self.process {
            let _ = pidfd_send_signal(&process.pidfd, Signal::KILL);
            process.reap();
        }
        debug_assert_eq!(self.shared.state.load(Acquire), EXECED_OR_EXITED);
    }
}

extern "C" fn run_tasks(shared: *mut c_void) -> c_int {
    // SAFETY: `PausedChild::new` passed this pointer, and keeps it valid.
    let shared = unsafe { &*shared.cast::<SharedState>() };
    loop {
        shared.wait_while(IDLE);
        // SAFETY: `run_task` owns the task, and waits until the state is no longer `RUNNING`.
        unsafe { (*shared.task.load(Relaxed).cast::<Task>())() };
        shared.change_state(RUNNING, IDLE);
    }
}
