//! A thread of the stage that has access to one directory, in place of the jail's grants.
//!
//! Landlock restricts only the calling thread, so a thread that starts before the stage applies the
//! jail's ruleset can apply another. The broker then needs no rule on that directory.

use std::os::fd::OwnedFd;
use std::sync::mpsc::{Sender, channel};

use landlock::BitFlags;
use rustix::io::Errno;

use crate::error::{Context, Result};
use crate::pin::create_ruleset;
use crate::plan::HandledAccess;
use crate::sys::landlock::{add_rule, restrict_self};

type Task = Box<dyn FnOnce(&OwnedFd) + Send>;

/// The thread exits when this is dropped.
pub(super) struct ConfinedWorker(Sender<Task>);

impl ConfinedWorker {
    /// `mask` is the Landlock access that the thread has beneath `directory`.
    pub(super) fn spawn(
        handled: HandledAccess,
        directory: OwnedFd,
        mask: u64,
    ) -> Result<ConfinedWorker> {
        let (sender, tasks) = channel::<Task>();
        let thread = std::thread::Builder::new().spawn(move || {
            if restrict_to_directory(&handled, &directory, mask).is_ok() {
                tasks.into_iter().for_each(|task| task(&directory));
            }
        });
        thread.context("start a thread in the stage")?;
        Ok(ConfinedWorker(sender))
    }

    /// Calls `task` with the directory, on the thread. Fails with `EACCES` if the thread could not
    /// apply its ruleset.
    pub(super) fn run_task<T: Send + 'static>(
        &self,
        task: impl FnOnce(&OwnedFd) -> rustix::io::Result<T> + Send + 'static,
    ) -> rustix::io::Result<T> {
        let (sender, receiver) = channel();
        let _ = self.0.send(Box::new(move |directory| _ = sender.send(task(directory))));
        receiver.recv().unwrap_or(Err(Errno::ACCESS))
    }
}

fn restrict_to_directory(handled: &HandledAccess, directory: &OwnedFd, mask: u64) -> Result<()> {
    // No access is handled if Landlock is waived.
    if handled.files().is_empty() {
        return Ok(());
    }
    let ruleset = create_ruleset(handled.files(), handled.scopes(), BitFlags::EMPTY)?;
    add_rule(&ruleset, directory, mask)
        .and_then(|()| restrict_self(&ruleset))
        .context("apply a thread's Landlock ruleset")
}
