//! A run's temporary directory. The stage creates it and the supervisor removes it. The engine
//! removes it if the supervisor is killed.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::access::Rights;
use crate::lossless;
use crate::path::{TreeWalker, open_path_fd, proc_fd_path};

/// Describes the temporary directory of a jail that has no private `/tmp`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TempDirSpec {
    #[serde(with = "lossless")]
    pub path: PathBuf,
    pub rights: Rights,
    /// The name and target of each symlink in [`TempDirSpec::HOME_NAME`]. With `None`, that
    /// directory is not created.
    pub home_symlinks: Option<Vec<(OsString, OsString)>>,
    /// Only emulation uses the directory, so the command runs even if it cannot be created.
    pub is_optional: bool,
}

impl TempDirSpec {
    /// The subdirectory that serves as `HOME`.
    pub(crate) const HOME_NAME: &str = ".home";
    /// The subdirectory that substitutes for `/dev/shm`. The broker creates it on first use.
    pub(crate) const SHM_NAME: &str = ".shm";
}

/// The temporary directory of a run without a private `/tmp`. It is removed on drop.
#[derive(Debug)]
pub(crate) struct RunTempDir(pub PathBuf);

impl Drop for RunTempDir {
    fn drop(&mut self) {
        let still_exists = |error: std::io::Error| error.kind() != std::io::ErrorKind::NotFound;
        if fs::remove_dir(&self.0).is_err_and(still_exists) && fs::remove_dir_all(&self.0).is_err()
        {
            restore_permissions(&self.0);
            let _ = fs::remove_dir_all(&self.0);
        }
    }
}

/// Restores the owner's permissions on the directories beneath `root`.
fn restore_permissions(root: &Path) {
    // Another jail may be able to write here, so no symlink is followed.
    let make_accessible = |directory: &Path| {
        if let Ok((fd, _)) = open_path_fd(directory) {
            let _ = fs::set_permissions(proc_fd_path(&fd), fs::Permissions::from_mode(0o700));
        }
    };
    make_accessible(root);
    let mut walker = TreeWalker::new(root, ());
    while let Some(entry) = walker.next_entry() {
        if let Ok(entry) = entry
            && entry.is_dir()
        {
            make_accessible(&entry.path());
            entry.descend(());
        }
    }
}
