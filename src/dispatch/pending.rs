//! The first steps of a dispatch, which do not depend on its command.

use super::DispatchConfig;
use super::idle_stage::IdleStage;
use crate::error::Result;
use crate::pin::FdReservation;
use crate::regate::Admitted;

/// A dispatch that has a stage, and the result of its re-gate. That result can become stale, so call
/// `Command::spawn_pending` immediately.
pub struct PendingDispatch {
    pub(crate) config: DispatchConfig,
    pub(super) idle_stage: Option<IdleStage>,
    pub(super) admitted: Result<Admitted>,
    pub(super) _reservation: FdReservation,
}

impl PendingDispatch {
    /// Runs the re-gate unless `admitted` is its result.
    pub(crate) fn new(config: DispatchConfig, admitted: Option<Admitted>) -> PendingDispatch {
        let _reservation = FdReservation::for_dispatch();
        let idle_stage = IdleStage::acquire(&config);
        let admitted = admitted.map_or_else(|| config.grants.admit(), Ok);
        PendingDispatch { config, idle_stage, admitted, _reservation }
    }
}

impl std::fmt::Debug for PendingDispatch {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("PendingDispatch").finish_non_exhaustive()
    }
}
