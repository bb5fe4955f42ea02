//! Opening a journal file again in another process.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::CWD;
use serde::{Deserialize, Serialize};

use super::Journal;
use super::file::{JournalFile, OPEN_FLAGS};
use crate::error::{Context, PolicyError, Result};
use crate::lossless;
use crate::path::{Identity, Stat, open_no_symlinks, read_fd_path};

/// Identifies the file that a [`Journal`] has open.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct JournalLocation {
    /// The path with which it was opened.
    #[serde(with = "lossless")]
    path: PathBuf,
    #[serde(with = "lossless")]
    real_path: PathBuf,
    identity: Identity,
    sync_enabled: bool,
}

impl JournalLocation {
    pub(crate) fn of(journal: &Journal) -> Result<JournalLocation> {
        let (Some(path), Some(journal_file)) = (&journal.path, &journal.journal_file) else {
            let message = "a wrapped command cannot send events to a journal's sink";
            return Err(PolicyError::new(message).with_hint("use a journal file").into());
        };
        Ok(JournalLocation {
            path: path.to_path_buf(),
            real_path: read_fd_path(&journal_file.original)
                .path_context("locate the journal", path)?,
            identity: journal_file.identity,
            sync_enabled: journal.sync_enabled,
        })
    }

    /// Opens the same inode. It creates no file, and follows no symlink.
    pub(crate) fn open(&self) -> Result<Journal> {
        let open = || {
            let fd = open_no_symlinks(CWD, &self.real_path, OPEN_FLAGS)?;
            if Stat::of(&fd)?.id != self.identity {
                return Err(io::Error::other("it was replaced after the command was wrapped"));
            }
            JournalFile::from_file(fd.into(), &self.real_path)
        };
        let journal_file = Arc::new(open().path_context("open the journal", &self.real_path)?);
        Ok(Journal::from_file(journal_file, self.path.clone()).with_sync(self.sync_enabled))
    }
}
