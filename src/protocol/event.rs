//! The messages from the stage to the engine.

use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::ObservedAccess;
use crate::access::Access;
use crate::error::{Error, Rule};
use crate::lossless;
use crate::path::Identity;
use crate::status::KillCause;
use crate::sys::spawn::SpawnPhase;

/// A message from the stage to the engine.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum StageEvent {
    Ready,
    Failed(StageFailure),
    Started,
    Stopped(i32),
    Denied(Access, #[serde(with = "lossless")] PathBuf, Rule),
    /// The size limit for `Denied` events is reached, so no more follow.
    DenialsTruncated,
    /// The first file that the command wrote without an error, but that was not stored.
    WriteDiscarded(#[serde(with = "lossless")] PathBuf),
    Observed(ObservedAccess),
    /// A deferred output now has this inode. `is_created` is false if another process created it.
    OutputPinned {
        #[serde(with = "lossless")]
        path: PathBuf,
        identity: Identity,
        is_created: bool,
    },
    /// The command's wait status, sent once nothing else in the jail is alive.
    Exited {
        status: i32,
        kill_cause: Option<KillCause>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum StageFailure {
    /// The mount of the pin at this index is missing, or has another inode.
    Replaced(usize),
    /// bwrap or the supervisor was killed.
    SupervisorKilled,
    /// The fields of an [`Error::Os`].
    Os {
        operation: String,
        path: Option<OsString>,
        errno: i32,
    },
    Spawn(SpawnPhase, i32),
}

impl From<(SpawnPhase, rustix::io::Errno)> for StageFailure {
    fn from((phase, errno): (SpawnPhase, rustix::io::Errno)) -> StageFailure {
        StageFailure::Spawn(phase, errno.raw_os_error())
    }
}

impl From<Error> for StageFailure {
    /// An error with no errno, such as a malformed message, is sent as `EPROTO`.
    fn from(error: Error) -> StageFailure {
        StageFailure::Os {
            operation: error.operation().map_or_else(|| error.message(), str::to_owned),
            path: error.path().map(Into::into),
            errno: error.raw_os_error().unwrap_or(libc::EPROTO),
        }
    }
}
