//! Quarantines the state files in which a command has left something for the host's git to run. git
//! must be able to write them in the jail, as for `rebase --exec`.

use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use foldhash::HashSet;
use rustix::fs::{OFlags, renameat};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use super::state_files::STATE_FILES;
use crate::path::{Stat, open_no_symlinks, open_path_fd, open_path_fd_at, proc_fd_path};

const MAX_FILE_SIZE: u64 = 16 << 20;

/// Which git directory to check. The stage and the engine both do, because either can be killed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct QuarantineSpec {
    #[serde(with = "crate::lossless")]
    path: PathBuf,
    /// The suffix of the run's quarantined files, by which the engine finds those of the stage.
    suffix: String,
}

impl QuarantineSpec {
    pub(crate) fn new(path: &Path) -> io::Result<QuarantineSpec> {
        Ok(QuarantineSpec { path: path.into(), suffix: generate_quarantine_name("")? })
    }
}

/// The commands in a git directory's state files before a jail starts. Those are the host's own.
#[derive(Debug)]
pub(crate) struct OperationSnapshot {
    pub spec: QuarantineSpec,
    git_directory: OwnedFd,
    /// One set for each of [`STATE_FILES`].
    trusted_commands: [HashSet<String>; 4],
}

impl OperationSnapshot {
    pub(crate) fn new(spec: QuarantineSpec) -> io::Result<OperationSnapshot> {
        let (git_directory, _) = open_path_fd(&spec.path)?;
        let trusted_commands = STATE_FILES.map(|file| {
            let text = read_state_file(&git_directory, &Path::new(file.directory).join(file.name));
            text.iter().flat_map(|text| (file.find_commands)(text)).collect()
        });
        Ok(OperationSnapshot { spec, git_directory, trusted_commands })
    }

    /// Renames each state file that has gained a command. Returns the path of each file that this
    /// run has quarantined, with the new path or the error. Call it once the jail is empty.
    pub(crate) fn quarantine_new_commands(&self) -> Vec<(PathBuf, io::Result<PathBuf>)> {
        let mut outcomes = Vec::new();
        let mut check_entry = |parent: &OwnedFd, path: PathBuf, name: &str, is_trusted: bool| {
            let new_name = format!("{name}{}", self.spec.suffix);
            let is_quarantined = open_path_fd_at(parent, new_name.as_ref()).is_ok();
            let is_reported = outcomes.iter().any(|(other, _)| *other == path);
            if !is_reported && (is_quarantined || !is_trusted) {
                let result = if is_trusted { Ok(()) } else { rename(parent, name, &new_name) };
                let outcome = result.map(|()| path.with_file_name(new_name));
                outcomes.push((path, outcome));
            }
        };
        for (file, trusted) in STATE_FILES.iter().zip(&self.trusted_commands) {
            let directory = self.spec.path.join(file.directory);
            let opened = self.open_state_directory(file.directory);
            let is_trusted = matches!(opened, Ok(_) | Err(Errno::NOENT | Errno::NOTDIR));
            check_entry(&self.git_directory, directory.clone(), file.directory, is_trusted);
            if let Ok(handle) = opened {
                let is_trusted = match read_state_file(&handle, file.name.as_ref()) {
                    Ok(text) => (file.find_commands)(&text).iter().all(|c| trusted.contains(c)),
                    Err(error) => error.kind() == io::ErrorKind::NotFound,
                };
                check_entry(&handle, directory.join(file.name), file.name, is_trusted);
            }
        }
        outcomes
    }

    fn open_state_directory(&self, name: &str) -> rustix::io::Result<OwnedFd> {
        let open = || open_path_fd_at(&self.git_directory, name.as_ref());
        let (handle, stat) = match open() {
            Err(Errno::ACCESS) if restore_permissions(&self.git_directory).is_ok() => open()?,
            other => other?,
        };
        if stat.file_type.is_dir() { Ok(handle) } else { Err(Errno::NOTDIR) }
    }
}

/// Fails unless `path` is a regular file of at most [`MAX_FILE_SIZE`], with no symlink in it.
fn read_state_file(directory: impl AsFd, path: &Path) -> io::Result<String> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = File::from(open_no_symlinks(directory, path, flags)?);
    if !Stat::of(&file)?.file_type.is_file() {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut bytes = Vec::new();
    if file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_SIZE {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(String::from_utf8_lossy_owned(bytes))
}

/// Returns `name` with a suffix, which is random so that no command can occupy the result.
pub(crate) fn generate_quarantine_name(name: &str) -> rustix::io::Result<String> {
    let mut suffix = [0; 6];
    getrandom(&mut suffix, GetRandomFlags::empty())?;
    Ok(format!("{name}.untrusted-{}", hex::encode(suffix)))
}

fn rename(directory: &OwnedFd, name: &str, new_name: &str) -> io::Result<()> {
    let try_rename = || renameat(directory, name, directory, new_name);
    Ok(match try_rename() {
        Err(Errno::ACCESS) if restore_permissions(directory).is_ok() => try_rename(),
        other => other,
    }?)
}

/// Undoes a `chmod` that keeps the owner from searching or modifying `directory`.
fn restore_permissions(directory: &OwnedFd) -> io::Result<()> {
    let path = proc_fd_path(directory);
    let mode = path.metadata()?.permissions().mode();
    std::fs::set_permissions(path, Permissions::from_mode(mode | 0o700))
}
