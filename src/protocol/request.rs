//! The requests from the engine to the stage.

use serde::{Deserialize, Serialize};

use super::Confinement;

/// A request that follows the mounts, and precedes the job.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum SetupRequest {
    /// Confines a spare, and creates its command's process. It is sent with the command's ruleset,
    /// and the stage's if that differs.
    Confine(Confinement),
    /// The stage verifies each mount against its pin, and then waits for its job.
    VerifyMounts,
}

/// A request that follows the job.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum StageRequest {
    /// The pins are in the journal: start the command.
    Start {
        /// The engine's umask, if the stage was spawned before the dispatch.
        umask: Option<u32>,
    },
    Signal(i32),
    /// Forwards a signal that the engine received, unless the command received it too.
    Relay(i32),
    Resume {
        foreground: bool,
    },
}
