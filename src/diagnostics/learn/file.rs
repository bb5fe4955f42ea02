//! The file that a learned policy is saved to.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use rustix::fs::Access as Permission;
use rustix::io::Errno;

use super::LearnedPolicy;
use crate::error::{Context, PolicyError, Result};
use crate::escape::printable;
use crate::guard::Guard;
use crate::path::{FinalComponent, Lookup, resolve_path};
use crate::policy::Policy;

const ACTION: &str = "write the learned policy to";

/// The destination of a [`LearnedPolicy`], checked before the commands run.
#[derive(Debug)]
pub struct PolicyFile {
    real_path: PathBuf,
    /// Grants only `real_path`, so that a symlink created later cannot redirect the write.
    guard: Guard,
}

impl PolicyFile {
    /// Checks that a policy can be saved at `path`. It creates nothing.
    ///
    /// # Errors
    ///
    /// Fails if the directory of `path` is not writable, if `path` exists and is not a policy file,
    /// or if it contains a symlink, which an earlier command could have created. Symlinks in the
    /// working, home and temporary directories' own paths are trusted.
    pub fn new(path: impl AsRef<Path>) -> Result<PolicyFile> {
        let path = path.as_ref();
        let absolute = std::path::absolute(path).path_context(ACTION, path)?;
        let resolved =
            resolve_path(&absolute, FinalComponent::Follow).path_context(ACTION, path)?;
        let base_policy = || Policy::new().system(false);
        let anchors = base_policy().freeze()?;
        let is_trusted =
            |symlink| anchors.traces().iter().any(|trace| trace.symlinks.contains(symlink));
        if let Some((symlink, _)) =
            resolved.trace.symlinks.iter().find(|symlink| !is_trusted(symlink))
        {
            let reason = format!("{} is a symlink; name its target instead", printable(symlink));
            return Err(create_error(path, &reason).into());
        }
        let (directory, name) = match (&resolved.lookup, resolved.real_path.parent()) {
            (Lookup::Stopped(errno), _) => return Err(*errno).path_context(ACTION, path),
            (_, Some(parent)) if !resolved.has_trailing_slash => (parent, &resolved.name),
            _ => return Err(Errno::ISDIR).path_context(ACTION, path),
        };
        check_replaceable(&resolved.real_path)?;
        rustix::fs::access(directory, Permission::WRITE_OK).path_context(ACTION, path)?;
        let grants = base_policy().cwd(directory).write(Path::new(".").join(name)).freeze()?;
        Ok(PolicyFile { guard: Guard::new(&grants)?, real_path: resolved.real_path })
    }

    /// Denies the commands of `policy` every change to the file and to its ancestors' names.
    pub fn protect(&self, policy: Policy) -> Policy {
        policy.with_policy_file(self.real_path.clone())
    }

    /// Whether [`save`](PolicyFile::save) would replace a file.
    pub fn exists(&self) -> bool {
        self.real_path.exists()
    }

    /// Replaces the file atomically. On failure, an existing file is unchanged.
    ///
    /// # Errors
    ///
    /// Fails if `learned` cannot be serialized, if the path now has something other than a policy
    /// file, or if a system call fails.
    pub fn save(&self, learned: &LearnedPolicy) -> Result<()> {
        check_replaceable(&self.real_path)?;
        self.guard.write_atomic(&self.real_path, learned.to_toml()?)
    }
}

fn check_replaceable(path: &Path) -> Result<()> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error).path_context(ACTION, path),
        Ok(metadata) if metadata.is_file() && Policy::from_file(path).is_ok() => Ok(()),
        Ok(_) => Err(create_error(path, "it exists, and is not a policy file").into()),
    }
}

fn create_error(path: &Path, reason: &str) -> PolicyError {
    PolicyError::new(format!("cannot {ACTION} {}: {reason}", printable(path)))
}
