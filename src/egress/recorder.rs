//! Records the relay's events in the run's journal, and keeps its verdicts for `--explain` and
//! `--learn`.

use std::fmt;
use std::sync::Mutex;

use foldhash::HashSet;

use super::lock;
use super::transfer::TransferSummary;
use crate::journal::{Event, RunRecorder};
use crate::policy::network::{Host, RefusalReason};

/// Maximum number of distinct refusals, and of allowed destinations, that one run records.
const MAX_VERDICT_COUNT: usize = 10_000;

/// A lookup or a connection that the relay refused.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Refusal {
    pub host: Host,
    /// `None` for a lookup.
    pub port: Option<u16>,
    pub cause: RefusalCause,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RefusalCause {
    Rule(RefusalReason),
    /// No rule can allow it: the server name is unreadable, or a limit is reached.
    Relay(&'static str),
}

impl Refusal {
    pub(super) fn new(host: Host, port: Option<u16>, reason: RefusalReason) -> Refusal {
        Refusal { host, port, cause: RefusalCause::Rule(reason) }
    }
}

impl fmt::Display for RefusalCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            RefusalCause::Rule(reason) => reason.fmt(f),
            RefusalCause::Relay(description) => f.write_str(description),
        }
    }
}

/// The distinct verdicts of one run's relay.
#[derive(Debug, Default)]
pub(crate) struct RelayReport {
    pub refusals: Vec<Refusal>,
    /// Each host with a port, or with `None` for a lookup.
    pub allowed: Vec<(Host, Option<u16>)>,
    pub is_truncated: bool,
}

pub(super) struct Recorder(Mutex<RecorderState>);

struct RecorderState {
    /// `None` once the relay has stopped, so that no event follows the run's `exit`.
    run: Option<RunRecorder>,
    refusals: HashSet<Refusal>,
    has_dropped_refusals: bool,
    allowed: HashSet<(Host, Option<u16>)>,
    /// The events that the journal has not accepted. No connection starts while there are any, so
    /// the limits on connections and refusals bound them.
    unrecorded: Vec<Event>,
}

impl Recorder {
    pub(super) fn new(run: RunRecorder) -> Recorder {
        let (refusals, unrecorded) = Default::default();
        Recorder(Mutex::new(RecorderState {
            run: Some(run),
            refusals,
            has_dropped_refusals: false,
            allowed: HashSet::default(),
            unrecorded,
        }))
    }

    /// Records the start of a connection, and returns whether it may carry data.
    #[must_use]
    pub(super) fn record_start(&self, host: &Host, port: u16, event: Event) -> bool {
        let mut state = lock(&self.0);
        let Some(run) = &state.run else { return false };
        let is_recorded = run.record(|| state.unrecorded.iter().cloned().chain([event])).is_ok();
        if is_recorded {
            state.unrecorded.clear();
        } else {
            let cause = RefusalCause::Relay("the connection cannot be recorded in the journal");
            state.record_refusal(Refusal { host: host.clone(), port: Some(port), cause });
        }
        is_recorded
    }

    pub(super) fn record_close(&self, host: &Host, port: u16, summary: &TransferSummary) {
        let &TransferSummary { bytes_sent, bytes_received, .. } = summary;
        lock(&self.0).record_or_queue(Event::NetClose {
            host: host.to_string(),
            port,
            bytes_sent,
            bytes_received,
        });
    }

    /// Records each distinct refusal once.
    pub(super) fn record_refusal(&self, refusal: Refusal) {
        lock(&self.0).record_refusal(refusal);
    }

    pub(super) fn record_allowed(&self, host: &Host, port: Option<u16>) {
        let allowed = &mut lock(&self.0).allowed;
        if allowed.len() <= MAX_VERDICT_COUNT {
            allowed.insert((host.clone(), port));
        }
    }

    pub(super) fn create_report(&self) -> RelayReport {
        let state = lock(&self.0);
        RelayReport {
            refusals: state.refusals.iter().cloned().collect(),
            allowed: state.allowed.iter().cloned().collect(),
            is_truncated: state.has_dropped_refusals || state.allowed.len() > MAX_VERDICT_COUNT,
        }
    }

    /// Stops recording, and returns the events that the journal has not accepted.
    pub(super) fn close(&self) -> Vec<Event> {
        let mut state = lock(&self.0);
        state.run = None;
        std::mem::take(&mut state.unrecorded)
    }
}

impl RecorderState {
    fn record_refusal(&mut self, refusal: Refusal) {
        if self.refusals.contains(&refusal) || self.has_dropped_refusals {
            return;
        }
        self.has_dropped_refusals = self.refusals.len() == MAX_VERDICT_COUNT;
        let event = if self.has_dropped_refusals {
            Event::Gap { reason: "too many network denials: later ones are not recorded".into() }
        } else {
            self.refusals.insert(refusal.clone());
            let Refusal { host, port, cause } = refusal;
            Event::NetDenied { host: host.to_string(), port, rule: cause.to_string() }
        };
        self.record_or_queue(event);
    }

    /// After one failure it queues, because each attempt can wait for the journal's lock.
    fn record_or_queue(&mut self, event: Event) {
        let Some(run) = &self.run else { return };
        if !self.unrecorded.is_empty() || run.record(|| [event.clone()]).is_err() {
            self.unrecorded.push(event);
        }
    }
}
