//! The journal: a record of the paths that were judged and pinned, and the commands that ran.

#[cfg(feature = "landlock")]
mod backlog;
mod event;
mod file;
mod line;
#[cfg(feature = "landlock")]
mod location;
mod sync;
mod verify;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

#[cfg(feature = "landlock")]
pub(crate) use backlog::Backlog;
pub use event::{Begin, EnforcedLimit, Event};
#[cfg(feature = "landlock")]
pub(crate) use location::JournalLocation;
pub use verify::{Record, Verified, VerifyError, records, verify};

use crate::error::{Context, Error, Refusal, Result};
use crate::policy::{Deny, Grants};

/// A destination for events, as an alternative to a journal file.
pub trait Sink: Send + Sync {
    /// Records `events` of the run whose id is `run`, in order.
    ///
    /// # Errors
    ///
    /// An error that is returned before the command has started prevents it from starting.
    fn record(&self, run: &str, events: &[Event]) -> io::Result<()>;
}

/// A handle to a journal file or a [`Sink`]. Clones share the destination, and any number of
/// threads and processes can append to one file.
#[derive(Clone)]
pub struct Journal {
    sink: Arc<dyn Sink>,
    path: Option<Arc<Path>>,
    journal_file: Option<Arc<file::JournalFile>>,
    sync_enabled: bool,
}

impl fmt::Debug for Journal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Journal").field(&self.path).finish()
    }
}

impl Journal {
    /// Opens a journal file for appending, or creates it with mode 0600.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Os`] if `path` cannot be opened, is a symlink, or is not a regular file.
    pub fn open(path: impl AsRef<Path>) -> Result<Journal> {
        let path = path.as_ref();
        let journal_file =
            Arc::new(file::JournalFile::open(path).path_context("open the journal", path)?);
        let path = std::path::absolute(path).path_context("open the journal", path)?;
        Ok(Journal::from_file(journal_file, path))
    }

    fn from_file(journal_file: Arc<file::JournalFile>, path: PathBuf) -> Journal {
        Journal {
            sink: journal_file.clone(),
            path: Some(path.into()),
            journal_file: Some(journal_file),
            sync_enabled: true,
        }
    }

    /// Creates a journal that sends its events to `sink`.
    pub fn to(sink: impl Sink + 'static) -> Journal {
        Journal { sink: Arc::new(sink), path: None, journal_file: None, sync_enabled: true }
    }

    /// Sets whether a journal file is synced to the disk before each command starts. The default
    /// is `true`; with `false`, a power failure can lose the record of a command that started.
    #[must_use]
    pub fn with_sync(self, sync_enabled: bool) -> Journal {
        Journal { sync_enabled, ..self }
    }

    fn file_to_sync(&self) -> Option<&file::JournalFile> {
        self.journal_file.as_deref().filter(|_| self.sync_enabled)
    }

    fn display_path(&self) -> &Path {
        self.path.as_deref().unwrap_or(Path::new("sink"))
    }

    /// Returns denies for the file's path, and for its current path if it has been renamed since.
    pub(crate) fn list_denies(&self) -> Vec<Deny> {
        let original = self.path.as_deref();
        let current =
            self.journal_file.as_ref().and_then(|journal_file| journal_file.find_current_path());
        let paths =
            original.into_iter().chain(current.as_deref().filter(|&path| Some(path) != original));
        paths.map(|path| Deny::for_sandbox_file("the journal", false, path)).collect()
    }
}

/// Lets a custom backend record its runs, and a sink forward events to a file. A
/// batch with an [`Event::Exec`] is synced before this returns.
impl Sink for Journal {
    fn record(&self, run: &str, events: &[Event]) -> io::Result<()> {
        self.sink.record(run, events)?;
        let has_exec = events.iter().any(|event| matches!(event, Event::Exec { .. }));
        self.file_to_sync().filter(|_| has_exec).map_or(Ok(()), file::JournalFile::sync)
    }
}

/// Records the events of one dispatch or one guard under a shared run id.
#[derive(Clone, Debug)]
pub(crate) struct RunRecorder {
    pub id: String,
    pub journal: Option<Journal>,
}

/// Returns 128 random bits, in hex.
pub(crate) fn generate_random_id() -> Result<String> {
    let mut bits = [0; 16];
    rustix::rand::getrandom(&mut bits, rustix::rand::GetRandomFlags::empty())
        .context("get random bytes")?;
    Ok(hex::encode(bits))
}

impl RunRecorder {
    pub(crate) fn new(journal: Option<Journal>) -> Result<RunRecorder> {
        Ok(RunRecorder { id: generate_random_id()?, journal })
    }

    pub(crate) fn is_recording(&self) -> bool {
        self.journal.is_some() || tracing::enabled!(tracing::Level::INFO)
    }

    /// Records the result of `events`, which is called only if a journal or a subscriber is active.
    pub(crate) fn record<I>(&self, events: impl FnOnce() -> I) -> Result<()>
    where
        I: IntoIterator<Item = Event>,
    {
        if !self.is_recording() {
            return Ok(());
        }
        let events: Vec<Event> = events().into_iter().collect();
        events.iter().for_each(|event| tracing::info!(run = self.id, ?event));
        match &self.journal {
            Some(journal) if !events.is_empty() => journal
                .sink
                .record(&self.id, &events)
                .path_context("write to the journal", journal.display_path()),
            _ => Ok(()),
        }
    }

    /// Runs `work` concurrently with the part of [`RunRecorder::sync`] that depends on no event.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(crate) fn prepare_sync_during<T>(&self, work: impl FnOnce() -> T) -> T {
        match self.journal.as_ref().and_then(Journal::file_to_sync) {
            Some(journal_file) => journal_file.sync_entry_during(work),
            None => work(),
        }
    }

    /// Makes the recorded events durable, if the journal is a file that is synced.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(crate) fn sync(&self) -> Result<()> {
        let Some(journal) = &self.journal else { return Ok(()) };
        let synced = journal.file_to_sync().map_or(Ok(()), file::JournalFile::sync);
        synced.path_context("sync the journal", journal.display_path())
    }

    /// Records `run.refused` and returns `error`, which takes precedence over a journal failure.
    /// Pass `begin_grants` if `run.begin` has not been recorded yet.
    pub(crate) fn record_refusal(&self, begin_grants: Option<&Grants>, error: Error) -> Error {
        let mismatch = match &error {
            Error::Refused(
                Refusal::Escapes { access, judged, resolved, .. }
                | Refusal::Replaced { access, judged, resolved },
            ) => Some(Event::PathMismatch {
                access: *access,
                judged: judged.clone(),
                resolved: resolved.clone(),
            }),
            _ => None,
        };
        let refused = Event::Refused { reason: error.message() };
        let begin = begin_grants.into_iter().map(|grants| Begin::for_grants(grants).into());
        if let Err(journal_error) = self.record(|| begin.chain(mismatch).chain([refused])) {
            tracing::error!("{journal_error}");
        }
        error
    }
}
