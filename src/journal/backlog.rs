//! Recording the events of a command that has started, when a failure can no longer stop it.

use super::{Event, RunRecorder};
use crate::error::Result;

/// The events that the journal has not accepted yet. The size limit of the broker's event queue
/// bounds them.
#[derive(Debug, Default)]
pub(crate) struct Backlog(Vec<Event>);

impl Backlog {
    /// Records `event`. After one failure the rest are queued, since each attempt can wait for
    /// the file's lock until its timeout.
    pub(crate) fn record(&mut self, run: &RunRecorder, event: Event) {
        if !self.0.is_empty() || run.record(|| [event.clone()]).is_err() {
            self.0.push(event);
        }
    }

    /// Leaves `events` for `finish`, which records them in one write.
    pub(crate) fn queue(&mut self, events: impl IntoIterator<Item = Event>) {
        self.0.extend(events);
    }

    /// Records the queued events and `exit`. An error means that some of them are missing.
    pub(crate) fn finish(&mut self, run: &RunRecorder, exit: Event) -> Result<()> {
        let queued = std::mem::take(&mut self.0);
        let queued_count = queued.len();
        let recorded = run.record(|| queued.into_iter().chain([exit.clone()]));
        if let (Err(error), 1..) = (&recorded, queued_count) {
            let reason = format!("{queued_count} of this run's events are missing: {error}");
            // The space reserved at the start may still fit these two events.
            let _ = run.record(|| [Event::Gap { reason }, exit]);
        }
        recorded
    }
}
