//! Short-lived helper threads, for work that the calling thread could also do alone.

use std::thread;

use rustix::process::{Resource, getrlimit};

/// glibc reserves 64 MiB of address space for a thread that allocates, and never returns it. This
/// keeps those reservations to a small part of `RLIMIT_AS`.
const ADDRESS_SPACE_PER_THREAD: u64 = 512 << 20;

/// Runs `own_task` on this thread, and `helper_task` on each of up to `helper_count` others. Returns
/// the results of all that ran.
pub(crate) fn run_with_helpers<T: Send>(
    helper_count: usize,
    helper_task: impl Fn() -> T + Sync,
    own_task: impl FnOnce() -> T,
) -> Vec<T> {
    let max_count = getrlimit(Resource::As).current.unwrap_or(u64::MAX) / ADDRESS_SPACE_PER_THREAD;
    thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, &helper_task).ok();
        let helpers = Vec::from_iter((0..max_count.min(helper_count as u64)).map_while(spawn));
        let own_result = own_task();
        let helper_results = helpers.into_iter().map(|helper| {
            helper.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload))
        });
        helper_results.chain([own_result]).collect()
    })
}
