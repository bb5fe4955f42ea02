//! Atomic replacement of a file.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::fchown;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, fchmod, fstat, openat, renameat, unlinkat};
use rustix::io::Errno;

use super::Guard;
use crate::checker::{Mutation, Operation};
use crate::error::{Context, Result};
use crate::fork::Owner;
use crate::journal::generate_random_id;
use crate::path::{FinalComponent, Lookup, ResolvedPath, Stat};

/// New contents for a file, written to a temporary file in the same directory.
/// [`commit`](StagedFile::commit) renames it over the target; dropping it leaves the target
/// unchanged.
#[derive(Debug)]
pub struct StagedFile {
    guard: Guard,
    target: ResolvedPath,
    file: File,
    /// The temporary file's name. It is `None` for `/dev/null`, which is written to directly.
    temporary_name: Option<String>,
    owner: Owner,
}

impl Guard {
    /// Begins to replace or create the file that `path` resolves to. The file keeps its mode, and
    /// its owner and group if this process may set them.
    ///
    /// # Errors
    ///
    /// Fails if `path` is not writable under the policy or is not a regular file, or the temporary
    /// file cannot be created.
    pub fn stage(&self, path: impl AsRef<Path>) -> Result<StagedFile> {
        let path = path.as_ref();
        self.run_operation("write", path, || {
            let target = self.resolve(path, FinalComponent::Follow)?;
            self.checker.check(Operation::Write, &target)?;
            let old_stat = match &target.lookup {
                _ if Operation::Write.is_dev_null_access(&target.real_path) => {
                    let file = self.create(path)?;
                    return Ok(StagedFile {
                        guard: self.clone(),
                        target,
                        file,
                        temporary_name: None,
                        owner: Owner::current(),
                    });
                }
                Lookup::Object(fd, stat) if stat.file_type.is_file() => Some(fstat(fd)?),
                Lookup::Object(_, stat) if !stat.file_type.is_dir() => {
                    return Err(Errno::INVAL.into());
                }
                Lookup::Absent if !target.has_trailing_slash => None,
                Lookup::Object(..) | Lookup::Absent => return Err(Errno::ISDIR.into()),
                Lookup::Stopped(errno) => return Err((*errno).into()),
            };
            let name = format!(".pinfold-{}", generate_random_id()?);
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mode =
                Mode::from_raw_mode(old_stat.map_or(0o666, |old_stat| old_stat.st_mode & 0o777));
            self.checker.save(Mutation::Create(&target.real_path.with_file_name(&name)))?;
            let file = openat(&target.dir, &name, flags, mode)?.into();
            let staged = StagedFile {
                guard: self.clone(),
                target,
                file,
                temporary_name: Some(name),
                owner: Owner::current(),
            };
            if let Some(old_stat) = old_stat {
                // The umask may have cleared bits. The comparison avoids `fchmod` on a filesystem
                // without modes.
                if Stat::of(&staged.file)?.mode != mode.bits() as u16 {
                    fchmod(&staged.file, mode)?;
                }
                let _ = fchown(&staged.file, None, Some(old_stat.st_gid));
                let _ = fchown(&staged.file, Some(old_stat.st_uid), None);
            }
            Ok(staged)
        })
    }

    /// Replaces a file's contents atomically: a reader sees either the old or the new contents,
    /// even after a crash.
    ///
    /// # Errors
    ///
    /// Fails if [`stage`](Guard::stage), the write or [`StagedFile::commit`] fails.
    pub fn write_atomic(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
        if self.write_git_file(path.as_ref(), contents.as_ref())? {
            return Ok(());
        }
        let mut staged = self.stage(&path)?;
        staged.write_all(contents.as_ref()).path_context("write", path.as_ref())?;
        staged.commit()
    }
}

impl StagedFile {
    /// Flushes the contents to disk, and renames the temporary file over the target.
    ///
    /// # Errors
    ///
    /// Fails if a deny now covers the target, or `fsync` or `renameat` fails.
    pub fn commit(mut self) -> Result<()> {
        let (guard, target) = (&self.guard, &self.target);
        let Some(temporary_name) = &self.temporary_name else { return Ok(()) };
        guard.run_operation("write", &target.real_path, || {
            rustix::fs::fsync(&self.file)?;
            let _lock = guard.checker.lock_project()?;
            // A deny may have started to resolve to the target while the contents were written.
            guard.checker.check(Operation::Write, target)?;
            guard.checker.check_git_entry(target)?;
            guard.checker.seal_git_directory(target)?;
            let from = &target.real_path.with_file_name(temporary_name);
            guard.checker.save(Mutation::Rename {
                from,
                to: &target.real_path,
                is_exchange: false,
            })?;
            guard.record_access(
                "replace",
                Operation::Write,
                &target.real_path,
                &Stat::of(&self.file)?,
            )?;
            Ok(renameat(&target.dir, temporary_name, &target.dir, &target.name)?)
        })?;
        self.temporary_name = None;
        Ok(())
    }
}

impl Write for StagedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        if let Some(temporary_name) = &self.temporary_name
            && self.owner.is_current()
        {
            let _ = unlinkat(&self.target.dir, temporary_name, AtFlags::empty());
        }
    }
}
