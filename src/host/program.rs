//! The programs that build a jail, pinned by inode and run by descriptor.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

use crate::path::{Stat, read_fd_path};

/// The first argument of an executable that is started in one of the roles that `init` serves.
pub(crate) const STAGE_FLAG: &str = "--pinfold-stage";

#[derive(Debug)]
pub(crate) struct PinnedProgram {
    pub fd: OwnedFd,
    pub stat: Stat,
    /// Its real path when it was pinned.
    pub path: PathBuf,
}

impl PinnedProgram {
    pub(crate) fn pin(path: &Path) -> Result<PinnedProgram> {
        let fd = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let stat = Stat::of(&fd)?;
        if !stat.file_type.is_file() || stat.mode & 0o111 == 0 {
            return Err(Errno::ACCESS);
        }
        Ok(PinnedProgram { path: read_fd_path(&fd)?, fd, stat })
    }
}
