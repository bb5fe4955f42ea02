//! A progress line on a terminal, for operations that turn out to be long.

use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use pinfold::checkpoint::{Operation, Progress, Store};

const INITIAL_DELAY: Duration = Duration::from_millis(300);
const REFRESH_INTERVAL: Duration = Duration::from_millis(100);
const ERASE_LINE: &str = "\r\x1b[K";

#[derive(Clone, Default)]
pub struct ProgressLine(Arc<Mutex<LineState>>);

#[derive(Default)]
struct LineState {
    next_refresh: Option<Instant>,
    is_visible: bool,
}

impl ProgressLine {
    pub fn attach(&self, store: Store) -> Store {
        let line = self.clone();
        match io::stderr().is_terminal() {
            true => store.on_progress(move |progress| line.update(progress)),
            false => store,
        }
    }

    fn update(&self, progress: Progress) {
        let (state, now) =
            (&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        if now < *state.next_refresh.get_or_insert(now + INITIAL_DELAY) {
            return;
        }
        (state.next_refresh, state.is_visible) = (Some(now + REFRESH_INTERVAL), true);
        let verb = match progress.operation {
            Operation::Remove => "removing",
            Operation::Restore => "restoring",
            _ => "scanning",
        };
        let line = format!(
            "{ERASE_LINE}pinfold: {verb} {} of {} paths",
            progress.completed, progress.total
        );
        let _ = io::stderr().write_all(line.as_bytes());
    }

    /// Erases the line, and restarts the initial delay for the next operation.
    pub fn clear(&self) {
        if std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner)).is_visible {
            let _ = io::stderr().write_all(ERASE_LINE.as_bytes());
        }
    }
}
