//! Recording what commands change, showing it, and undoing it.
//!
//! Writes reach the real files at once. Before a file or directory entry first changes, its
//! previous state is saved in a [`Store`], so the cost is proportional to the size of the change.
//!
//! ```no_run
//! use pinfold::checkpoint::{RollbackOptions, Store};
//!
//! let sandbox = pinfold::Sandbox::new(pinfold::Policy::new().write(".").freeze()?);
//! let recording = Store::for_user()?.begin(".", "make clean")?;
//! sandbox.checkpoint(&recording).command("make").arg("clean").status()?;
//! let checkpoint = recording.finish()?;
//! for change in checkpoint.diff()?.changes() {
//!     println!("{} {}", change.kind, change.path.display());
//! }
//! checkpoint.rollback(&RollbackOptions::new())?;
//! # Ok::<(), pinfold::Error>(())
//! ```

mod archive;
mod clock;
mod conflict;
mod content;
mod diff;
mod format;
mod history;
mod inode;
mod json;
mod lease;
mod plan;
mod recorder;
mod recording;
mod restore;
mod rollback;
mod seal;
mod session;
mod spelling;
mod store;
mod stored;
mod tree;
mod unsynced;

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use conflict::{Conflict, ConflictReason};
pub use diff::{Change, ChangeKind, Diff, FileState};
pub use format::FileKind;
pub use recording::{Recording, SaveFailure};
pub use rollback::{RollbackOptions, RollbackOutcome, RollbackReport};
pub(crate) use session::Session;
pub use store::{Operation, Progress, Store};
pub use stored::{Checkpoint, State};

/// The log is consistent after any prefix of a method's writes, so a panic invalidates nothing.
fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether the disk, a disk quota or the store's size limit is exhausted.
fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
