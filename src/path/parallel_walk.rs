//! Traversal of directory trees on several threads.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use super::tree_walker::{TreeEntry, TreeWalker, UnreadableDirectory};
use crate::threads::run_with_helpers;

/// The number of entries to read before starting threads, so that a small tree starts none.
const SERIAL_ENTRY_COUNT: usize = 1000;
const MAX_THREAD_COUNT: usize = 8;

pub(crate) type WalkEntry<'a, S> = Result<TreeEntry<'a, S>, UnreadableDirectory<S>>;

/// Calls `visit` with each entry that a [`TreeWalker`] would yield for `roots`, and with a list to
/// append results to. Returns all results in no particular order, or an error that `visit` returned.
pub(crate) fn walk_in_parallel<S: Send, T: Send, E: Send>(
    roots: Vec<(PathBuf, S)>,
    visit: impl Fn(WalkEntry<S>, &mut Vec<T>) -> Result<(), E> + Sync,
) -> Result<Vec<T>, E> {
    let (mut walker, mut results) = (TreeWalker::from_roots(roots), Vec::new());
    let mut entry_count = 0;
    while entry_count < SERIAL_ENTRY_COUNT || walker.pending.is_empty() {
        let Some(entry) = walker.next_entry() else { return Ok(results) };
        visit(entry, &mut results)?;
        entry_count += 1;
    }
    let queue = WorkQueue::new();
    let run_worker = |walker| queue.run_worker(walker, &visit);
    let run_new_worker = || {
        queue.lock().worker_count += 1;
        run_worker(TreeWalker::from_roots(Vec::new()))
    };
    let thread_count = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREAD_COUNT);
    for worker_results in run_with_helpers(thread_count - 1, run_new_worker, || run_worker(walker))
    {
        results.extend(worker_results?);
    }
    Ok(results)
}

/// The directories that busy workers have given up for idle ones.
struct WorkQueue<S> {
    state: Mutex<QueueState<S>>,
    changed: Condvar,
    /// The number of workers that wait for directories. It changes only under the lock.
    idle_count: AtomicUsize,
    is_finished: AtomicBool,
}

struct QueueState<S> {
    directories: Vec<(PathBuf, S)>,
    worker_count: usize,
}

/// Ends the walk when any worker returns or panics.
struct FinishGuard<'a, S>(&'a WorkQueue<S>);

impl<S> Drop for FinishGuard<'_, S> {
    fn drop(&mut self) {
        let _state = self.0.lock();
        self.0.is_finished.store(true, Relaxed);
        self.0.changed.notify_all();
    }
}

impl<S> WorkQueue<S> {
    fn new() -> WorkQueue<S> {
        WorkQueue {
            state: Mutex::new(QueueState { directories: Vec::new(), worker_count: 1 }),
            changed: Condvar::new(),
            idle_count: AtomicUsize::new(0),
            is_finished: AtomicBool::new(false),
        }
    }

    fn lock(&self) -> MutexGuard<'_, QueueState<S>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run_worker<T, E>(
        &self,
        mut walker: TreeWalker<S>,
        visit: &impl Fn(WalkEntry<S>, &mut Vec<T>) -> Result<(), E>,
    ) -> Result<Vec<T>, E> {
        let (_guard, mut results) = (FinishGuard(self), Vec::new());
        while !self.is_finished.load(Relaxed) {
            match walker.next_entry() {
                Some(entry) => visit(entry, &mut results)?,
                None => match self.wait_for_directories() {
                    Some(directories) => walker.pending = directories,
                    None => break,
                },
            }
            if walker.pending.len() > 1 && self.idle_count.load(Relaxed) > 0 {
                self.share_directories(&mut walker.pending);
            }
        }
        Ok(results)
    }

    /// Moves the older half of `pending`, which is nearer the root, to the queue if that is empty.
    fn share_directories(&self, pending: &mut Vec<(PathBuf, S)>) {
        let mut state = self.lock();
        if state.directories.is_empty() {
            state.directories.extend(pending.drain(..pending.len() / 2));
            self.changed.notify_one();
        }
    }

    /// Returns `None` once every worker is idle, or one has failed.
    fn wait_for_directories(&self) -> Option<Vec<(PathBuf, S)>> {
        let mut state = self.lock();
        self.idle_count.fetch_add(1, Relaxed);
        while state.directories.is_empty() {
            if self.idle_count.load(Relaxed) == state.worker_count || self.is_finished.load(Relaxed)
            {
                return None;
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        self.idle_count.fetch_sub(1, Relaxed);
        Some(std::mem::take(&mut state.directories))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn yields_each_entry_once_or_the_error_of_any_thread() {
        let temp_dir = tempfile::tempdir().unwrap();
        let root = temp_dir.path().canonicalize().unwrap();
        let mut expected = Vec::new();
        for index in 0..SERIAL_ENTRY_COUNT {
            expected.push(root.join(format!("{}/{}/{index}", index % 5, index % 50)));
            fs::create_dir_all(&expected[index]).unwrap();
            expected[index].push("file");
            fs::write(&expected[index], "").unwrap();
        }
        expected.sort();
        let list_files = |failing_path: Option<&PathBuf>| {
            walk_in_parallel(vec![(root.clone(), ())], |entry, paths| {
                match entry.unwrap() {
                    entry if entry.is_dir() => entry.descend(()),
                    entry if Some(&entry.path()) == failing_path => return Err(entry.path()),
                    entry => paths.push(entry.path()),
                }
                Ok(())
            })
        };
        for failing_path in expected.iter().step_by(100) {
            assert_eq!(list_files(Some(failing_path)).as_ref(), Err(failing_path));
            let mut actual = list_files(None).unwrap();
            actual.sort();
            assert_eq!(actual, expected);
        }
    }
}
