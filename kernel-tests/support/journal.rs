//! Reading and writing journals.

use std::path::Path;
use std::sync::Mutex;
use std::{fs, io};

use serde_json::Value;

use super::Scratch;

/// Puts the journal next to `ws/`, outside the grants that tests use.
pub const JOURNAL_FLAG: &str = "--journal=../journal";

/// Verifies the hash chain of the file `journal`, and returns its events.
pub fn read_journal(journal: impl AsRef<Path>) -> Vec<Value> {
    let text = fs::read_to_string(journal).unwrap();
    pinfold::journal::verify(text.as_bytes(), None).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Returns the events of the journal that [`JOURNAL_FLAG`] names, and removes the file.
pub fn take_journal(scratch: &Scratch) -> Vec<Value> {
    let events = read_journal(scratch.path("journal"));
    std::fs::remove_file(scratch.path("journal")).unwrap();
    events
}

pub fn filter_events<'a>(events: &'a [Value], event: &str) -> Vec<&'a Value> {
    events.iter().filter(|record| record["event"] == event).collect()
}

#[track_caller]
pub fn assert_refusal_journaled(events: &[Value]) {
    let count = |event| filter_events(events, event).len();
    assert_eq!((count("run.refused"), count("exec")), (1, 0), "{events:#?}");
}

/// Appends one `run.refused` event with `reason` to `journal`.
pub fn append_test_event(journal: &pinfold::Journal, reason: &str) -> io::Result<()> {
    use pinfold::journal::{Event, Sink};
    journal.record("test", &[Event::Refused { reason: reason.into() }])
}

/// A journal sink that stores up to `capacity` events in memory, and then fails.
#[derive(Clone)]
pub struct RecordingSink {
    pub events: std::sync::Arc<Mutex<Vec<(String, pinfold::journal::Event)>>>,
    capacity: usize,
}

impl RecordingSink {
    pub fn with_capacity(capacity: usize) -> RecordingSink {
        RecordingSink { events: Default::default(), capacity }
    }
}

impl pinfold::journal::Sink for RecordingSink {
    fn record(&self, run: &str, events: &[pinfold::journal::Event]) -> io::Result<()> {
        let mut recorded = self.events.lock().unwrap();
        if recorded.len() + events.len() > self.capacity {
            return Err(io::Error::other("the sink is full"));
        }
        recorded.extend(events.iter().map(|event| (run.to_owned(), event.clone())));
        Ok(())
    }
}
