//! The threads that supervise jails. An idle one is reused, because a new thread has to fault in its
//! stack and its heap.

use std::io;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::ThreadId;
use std::time::Duration;

const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

type Task = Box<dyn FnOnce() + Send>;

/// The most recently used thread is last.
static IDLE_THREADS: Mutex<Vec<(ThreadId, Sender<Task>)>> = Mutex::new(Vec::new());

fn lock_idle_threads() -> MutexGuard<'static, Vec<(ThreadId, Sender<Task>)>> {
    IDLE_THREADS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `task` on a thread that has no other task, so it can block for any duration.
pub(crate) fn spawn_task(task: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let task: Task = Box::new(task);
    let mut idle_threads = lock_idle_threads();
    if let Some((_, sender)) = idle_threads.pop() {
        // The lock is held, so a thread that has just timed out still receives the task.
        return sender.send(task).map_err(|_| io::ErrorKind::BrokenPipe.into());
    }
    drop(idle_threads);
    std::thread::Builder::new().name("pinfold-jail".into()).spawn(|| run_tasks(task)).map(drop)
}

fn run_tasks(first_task: Task) {
    let (own_id, (sender, receiver)) = (std::thread::current().id(), channel());
    let mut next_task = Some(first_task);
    while let Some(task) = next_task {
        task();
        lock_idle_threads().push((own_id, sender.clone()));
        next_task = receiver.recv_timeout(IDLE_TIMEOUT).ok().or_else(|| {
            lock_idle_threads().retain(|&(id, _)| id != own_id);
            receiver.try_recv().ok()
        });
    }
}
