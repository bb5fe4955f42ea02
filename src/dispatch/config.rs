//! The settings that all dispatches of one sandbox share.

use std::fmt;
use std::sync::Arc;

use crate::arm::StagePool;
use crate::checkpoint::Recording;
use crate::host::{Arm, Guarantee, Host};
use crate::journal::Journal;
use crate::policy::Grants;
use crate::regate::Notice;

type Callback<T> = Option<Arc<dyn Fn(&T) + Send + Sync>>;

/// A step of a dispatch that has just completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The re-gate has passed.
    Admitted,
    /// The plan has been computed.
    Planned,
    /// The grants have been pinned.
    Pinned,
    /// The stage, or bwrap, has been spawned.
    Launched,
    /// The stage has verified the jail, and waits for the request to start the command.
    Ready,
}

/// The values set on the `Sandbox` builder, and the caches that its clones share.
#[derive(Clone)]
pub(crate) struct DispatchConfig {
    pub grants: Grants,
    /// `None` selects the arm automatically.
    pub arm: Option<Arm>,
    pub waived: Vec<Guarantee>,
    pub allows_emulation: bool,
    pub journal: Option<Journal>,
    pub checkpoint: Option<Recording>,
    pub host: Arc<Host>,
    pub stage_pool: Arc<StagePool>,
    pub on_notice: Callback<Notice>,
    pub on_step: Callback<Step>,
}

impl DispatchConfig {
    pub(super) fn notify_step(&self, step: Step) {
        if let Some(callback) = &self.on_step {
            callback(&step);
        }
    }

    /// Passes `notice` to the `on_notice` callback, or logs it if there is none.
    pub(crate) fn emit_warning(&self, notice: &Notice) {
        match &self.on_notice {
            Some(callback) => callback(notice),
            None => tracing::warn!("{notice}"),
        }
    }
}

impl fmt::Debug for DispatchConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("DispatchConfig");
        fields.field("arm", &self.arm).field("waived", &self.waived);
        fields.field("journal", &self.journal).finish_non_exhaustive()
    }
}
