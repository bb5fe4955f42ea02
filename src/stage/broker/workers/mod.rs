//! The broker's threads, in the leader/followers pattern.
//!
//! The leader waits for a notification and handles it itself, which saves a context switch. A signal
//! can fail a trapped system call with `EINTR` until its notification is received, so while there is
//! no leader, the next notification wakes a follower, which becomes the leader.
//!
//! At most one worker per CPU runs at a time, and the leader queues the excess. A watchdog exempts
//! a worker from that limit when it blocks, as in the open of a FIFO. The watchdog also interrupts a
//! blocked system call on behalf of its caller, whose own wait only a fatal signal can end.
//!
//! During a burst from a few callers, each has a worker that receives again as soon as it has
//! responded, so no follower is woken.

mod affinity;
mod burst;

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use nix::sys::pthread::{Pthread, pthread_kill, pthread_self};
use nix::sys::signal::{SigSet, Signal};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};

use self::affinity::CpuAllocator;
use self::burst::BurstDetector;
use super::caller::THREAD_SPAWN_LOCK;
use super::procfs::PendingSignal;
use super::{Broker, lock};
use crate::protocol::Channel;
use crate::sys::process::{install_interrupt_handler, set_time_slice};
use crate::sys::seccomp::{Listener, Notification};

/// A system call that is in flight for a whole tick is considered blocked.
const WATCHDOG_TICK: Duration = Duration::from_millis(2);
/// The interval at which the caller of a blocked system call is checked for pending signals.
const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(20);
const INTERRUPT_SIGNAL: Signal = Signal::SIGURG;
/// The kernel turns this into a restart or `EINTR`, depending on the handler's `SA_RESTART`.
const ERESTARTSYS: i32 = 512;
/// The kernel's minimum. A thread with a shorter slice than the running one preempts it on wake-up.
pub(super) const WORKER_TIME_SLICE: Duration = Duration::from_micros(100);
/// More workers than this would mostly contend for the listener's lock.
const MAX_RUNNING_WORKERS: usize = 8;
/// The descriptors to allow for each running worker, so that concurrency does not cause `EMFILE`.
const FDS_PER_WORKER: u64 = 64;

struct WorkerPool {
    broker: Arc<Broker>,
    listener: Listener,
    /// The followers wait on this. It reports the listener at most while there is no leader.
    epoll: OwnedFd,
    cpus: CpuAllocator,
    max_running_count: usize,
    state: Mutex<PoolState>,
    watchdog_wakeup: Condvar,
}

#[derive(Default)]
struct PoolState {
    syscalls: Vec<InFlightSyscall>,
    /// The notifications that were received while no more workers could run.
    queue: VecDeque<Notification>,
    /// The number of threads that wait for a notification. It exceeds 1 only for a burst.
    leader_count: usize,
    /// Whether `epoll` reports the listener.
    wakes_follower: bool,
    burst: BurstDetector,
    last_caller_tid: i32,
    /// The number of threads that are starting, or waiting on `epoll`.
    follower_count: usize,
    /// A system call has started since the last tick.
    has_new_syscall: bool,
    watchdog_started: bool,
    /// The watchdog waits on `watchdog_wakeup`.
    watchdog_parked: bool,
}

struct InFlightSyscall {
    notification: Notification,
    worker: Pthread,
    /// It has been in flight for a whole tick.
    is_blocked: bool,
    /// When the watchdog first saw this system call, or last checked its caller.
    last_checked: Option<Instant>,
    /// The result of the last check for pending signals.
    pending: PendingSignal,
    /// The errno to return, once the watchdog has decided to interrupt the system call.
    interrupt_errno: Option<i32>,
}

/// Starts the first worker, which first receives the listener from `listener_socket`.
pub(super) fn start_workers(broker: Arc<Broker>, listener_socket: Channel) -> io::Result<()> {
    install_interrupt_handler(INTERRUPT_SIGNAL)?;
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    spawn_thread(move || {
        // The other workers inherit the signal mask.
        SigSet::from(INTERRUPT_SIGNAL).thread_unblock()?;
        let Some(listener) = listener_socket.receive_bytes(&mut [0])?.1.pop() else {
            return Ok(());
        };
        drop(listener_socket);
        epoll::add(&epoll, &listener, EventData::new_u64(0), EventFlags::ONESHOT)?;
        let cpus = CpuAllocator::new();
        let pool = WorkerPool {
            broker,
            listener: Listener::new(listener),
            epoll,
            max_running_count: compute_max_running_count(cpus.cpu_count()),
            cpus,
            state: Mutex::new(PoolState { follower_count: 1, ..PoolState::default() }),
            watchdog_wakeup: Condvar::new(),
        };
        Arc::new(pool).run_worker()
    })
}

fn compute_max_running_count(cpu_count: usize) -> usize {
    let fd_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    cpu_count.min((fd_limit / FDS_PER_WORKER) as usize).clamp(1, MAX_RUNNING_WORKERS)
}

/// If `body` fails or panics, the stage exits, which kills the jail.
fn spawn_thread(body: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
    let run = move || {
        if !matches!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)), Ok(Ok(()))) {
            std::process::exit(125);
        }
    };
    let _guard = lock(&THREAD_SPAWN_LOCK);
    thread::Builder::new().stack_size(512 << 10).spawn(run).map(drop)
}

impl WorkerPool {
    /// The thread must be counted in `follower_count`.
    fn run_worker(self: Arc<Self>) -> io::Result<()> {
        // A failure affects only latency.
        let _ = set_time_slice(WORKER_TIME_SLICE);
        let (mut state, mut cpu) = (lock(&self.state), None);
        state.follower_count -= 1;
        loop {
            if state.count_running() < self.max_running_count
                && let Some(notification) = state.queue.pop_front()
            {
                state = self.serve_notification(state, notification)?;
            } else if state.needs_leader() {
                state.leader_count += 1;
                self.set_wakes_follower(&mut state, false)?;
                let needs_own_cpu = state.burst.caller_count() > Some(1);
                drop(state);
                cpu = cpu.filter(|_| needs_own_cpu);
                if needs_own_cpu && cpu.is_none() {
                    cpu = self.cpus.assign_cpu();
                }
                let Some(notification) = self.receive()? else { return Ok(()) };
                state = lock(&self.state);
                state.leader_count -= 1;
                self.enqueue_notification(&mut state, notification);
            } else if state.follower_count < self.max_running_count {
                state.follower_count += 1;
                drop((state, cpu.take()));
                let mut events = [MaybeUninit::uninit()];
                retry_on_intr(|| epoll::wait(&self.epoll, &mut events, None).map(drop))?;
                state = lock(&self.state);
                state.follower_count -= 1;
                state.wakes_follower = false;
            } else {
                return Ok(());
            }
        }
    }

    fn enqueue_notification(&self, state: &mut PoolState, notification: Notification) {
        let tid = notification.tid;
        state.burst.record(tid, Instant::now(), self.max_running_count);
        let is_other_caller = std::mem::replace(&mut state.last_caller_tid, tid) != tid;
        // Synchronous wake-ups would move concurrent callers to one CPU, and serialize a parallel
        // build. In a burst, each worker has its own.
        self.listener.set_sync_responses(!is_other_caller || state.burst.caller_count().is_some());
        state.queue.push_back(notification);
    }

    /// Sets whether a pending or new notification wakes one follower.
    fn set_wakes_follower(&self, state: &mut PoolState, is_enabled: bool) -> io::Result<()> {
        if std::mem::replace(&mut state.wakes_follower, is_enabled) != is_enabled {
            let mut events = EventFlags::ONESHOT;
            events.set(EventFlags::IN, is_enabled);
            epoll::modify(&self.epoll, &self.listener, EventData::new_u64(0), events)?;
        }
        Ok(())
    }

    /// Lets a follower become the leader, if one is needed and there is none.
    fn prepare_follower(self: &Arc<Self>, state: &mut PoolState) -> io::Result<()> {
        if state.leader_count == 0 && state.needs_leader() {
            self.set_wakes_follower(state, true)?;
            if state.follower_count == 0 {
                self.spawn_worker(state);
            }
        }
        Ok(())
    }

    /// If the thread limit is reached, the watchdog retries at its next tick.
    fn spawn_worker(self: &Arc<Self>, state: &mut PoolState) {
        let pool = self.clone();
        let result = spawn_thread(move || {
            pool.cpus.restore_affinity();
            pool.run_worker()
        });
        state.follower_count += usize::from(result.is_ok());
    }

    /// Responds to `notification`, with `state` unlocked in the meantime.
    fn serve_notification<'a>(
        self: &'a Arc<Self>,
        mut state: MutexGuard<'a, PoolState>,
        notification: Notification,
    ) -> io::Result<MutexGuard<'a, PoolState>> {
        self.register_syscall(&mut state, notification);
        self.prepare_follower(&mut state)?;
        drop(state);
        while self.broker.handle_notification(&self.listener, &notification).is_err() {
            let interrupt_errno =
                lock(&self.state).find(notification.id).and_then(|syscall| syscall.interrupt_errno);
            if let Some(errno) = interrupt_errno {
                let _ = self.listener.send_result(notification.id, Err(errno));
                break;
            }
        }
        let mut state = lock(&self.state);
        state.syscalls.retain(|syscall| syscall.notification.id != notification.id);
        Ok(state)
    }

    /// Receives the next notification. Returns `None` once no process uses the filter.
    fn receive(&self) -> rustix::io::Result<Option<Notification>> {
        loop {
            match self.listener.receive() {
                Err(Errno::INTR) => {}
                Err(Errno::NOENT) => {
                    let mut fds = [PollFd::new(&self.listener, PollFlags::empty())];
                    let _ = poll(&mut fds, Some(&Timespec::default()));
                    if fds[0].revents().contains(PollFlags::HUP) {
                        return Ok(None);
                    }
                }
                other => return other.map(Some),
            }
        }
    }

    fn register_syscall(self: &Arc<Self>, state: &mut PoolState, notification: Notification) {
        state.syscalls.push(InFlightSyscall {
            notification,
            worker: pthread_self(),
            is_blocked: false,
            last_checked: None,
            pending: PendingSignal::None,
            interrupt_errno: None,
        });
        state.has_new_syscall = true;
        if std::mem::take(&mut state.watchdog_parked) {
            self.watchdog_wakeup.notify_one();
        }
        // Many jails trap no system call, so the watchdog starts on demand. If the spawn fails, the
        // next notification retries it.
        if !state.watchdog_started {
            let pool = self.clone();
            state.watchdog_started = spawn_thread(move || pool.run_watchdog()).is_ok();
        }
    }

    fn run_watchdog(self: Arc<Self>) -> io::Result<()> {
        self.cpus.restore_affinity();
        loop {
            let (mut state, now) = (self.wait_for_tick(), Instant::now());
            let mut due_notifications = Vec::new();
            for syscall in &mut state.syscalls {
                syscall.is_blocked = syscall.last_checked.is_some();
                if now - *syscall.last_checked.get_or_insert(now) >= SIGNAL_CHECK_INTERVAL {
                    syscall.last_checked = Some(now);
                    due_notifications.push(syscall.notification);
                }
            }
            self.prepare_follower(&mut state)?;
            if !state.queue.is_empty() && state.count_running() < self.max_running_count {
                self.spawn_worker(&mut state);
            }
            drop(state);
            due_notifications
                .iter()
                .for_each(|notification| self.interrupt_if_signaled(notification));
        }
    }

    /// Sleeps for one tick, or parks until the next system call starts.
    fn wait_for_tick(&self) -> MutexGuard<'_, PoolState> {
        let mut state = lock(&self.state);
        if std::mem::take(&mut state.has_new_syscall)
            || state.count_running() > 0
            || (state.leader_count == 0 && state.follower_count == 0)
            || !state.queue.is_empty()
        {
            drop(state);
            thread::sleep(WATCHDOG_TICK);
            return lock(&self.state);
        }
        state.watchdog_parked = true;
        let timeout = if state.syscalls.is_empty() { Duration::MAX } else { SIGNAL_CHECK_INTERVAL };
        let wait_result =
            self.watchdog_wakeup.wait_timeout_while(state, timeout, |state| state.watchdog_parked);
        wait_result.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Interrupts a blocked system call if its caller has a pending signal, is stopping, or has
    /// exited.
    fn interrupt_if_signaled(&self, notification: &Notification) {
        let procfs = &self.broker.procfs;
        let waiting_tids: Vec<_> =
            lock(&self.state).syscalls.iter().map(|syscall| syscall.notification.tid).collect();
        let pending = procfs
            .read_status(notification.tid)
            .map_or(PendingSignal::None, |status| PendingSignal::from_status(&status));
        let is_stopping = procfs.is_stopping(notification.tid, &waiting_tids);
        let has_exited = !self.listener.is_waiting(notification.id);
        let mut state = lock(&self.state);
        let Some(syscall) = state.find(notification.id) else { return };
        syscall.interrupt_errno = match (std::mem::replace(&mut syscall.pending, pending), pending)
        {
            _ if has_exited => Some(libc::EINTR),
            _ if is_stopping => Some(ERESTARTSYS),
            (_, PendingSignal::ForThread) => Some(ERESTARTSYS),
            // No other thread has dequeued the signal. If the kernel did not select this thread for
            // it either, `ERESTARTSYS` would be returned to user space.
            (PendingSignal::ForProcess, PendingSignal::ForProcess) => Some(libc::EINTR),
            _ => None,
        };
        if syscall.interrupt_errno.is_some() {
            // A worker cannot exit while it is in `syscalls`, and the lock is held.
            let _ = pthread_kill(syscall.worker, INTERRUPT_SIGNAL);
        }
    }
}

impl PoolState {
    fn count_running(&self) -> usize {
        self.syscalls.iter().filter(|syscall| !syscall.is_blocked).count()
    }

    /// Whether one more thread should wait for a notification.
    fn needs_leader(&self) -> bool {
        match self.burst.caller_count() {
            Some(caller_count) => self.leader_count + self.count_running() < caller_count,
            None => self.leader_count == 0,
        }
    }

    fn find(&mut self, id: u64) -> Option<&mut InFlightSyscall> {
        self.syscalls.iter_mut().find(|syscall| syscall.notification.id == id)
    }
}
