//! Replaces a checked file with a new inode that holds checked contents.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, fchmod, openat, renameat, unlinkat};
use rustix::io::Errno;

use super::create_denial;
use crate::checker::{AccessChecker, CheckError, Mutation, Operation};
use crate::path::{FinalComponent, Lookup, ResolvedPath, Stat, resolve_path};
use crate::policy::git::{CheckedFile, FileChange, GitRole, read_checked_file};

impl AccessChecker {
    /// The role of `resolved`, if it is a checked file or a lock file that an open could write.
    pub(crate) fn find_checked_role(
        &self,
        resolved: &ResolvedPath,
    ) -> Result<Option<GitRole>, Errno> {
        let is_file = match &resolved.lookup {
            Lookup::Object(_, stat) => stat.file_type.is_file(),
            Lookup::Absent => true,
            Lookup::Stopped(_) => false,
        };
        let is_entry = !resolved.has_trailing_slash && !resolved.via_magic_link;
        let Some(git) = self.git.as_ref().filter(|_| is_file && is_entry) else { return Ok(None) };
        let role = git.classify(&resolved.real_path)?;
        Ok(role.filter(|role| matches!(role, GitRole::File(_) | GitRole::Lock)))
    }

    /// Whether a jail may open `resolved` for writing, with the contents checked afterwards. git
    /// reads its other files without a trapped system call first, so it could see stale contents.
    pub(crate) fn is_stageable(&self, resolved: &ResolvedPath) -> Result<bool, CheckError> {
        let Some(git) = &self.git else { return Ok(false) };
        let role = match resolved.lookup {
            // `why` also answers for a file whose directory does not exist yet.
            Lookup::Stopped(Errno::NOENT) => git.classify(&resolved.real_path)?,
            _ => self.find_checked_role(resolved)?,
        };
        match role {
            Some(GitRole::File(CheckedFile::DotGit | CheckedFile::BackReference)) => {}
            Some(GitRole::File(_) | GitRole::Lock) if resolved.stat().is_none() => {}
            _ => return Ok(false),
        }
        git.check_worktree_owner(&resolved.real_path)?;
        let ResolvedPath { real_path, trace, .. } = resolved;
        self.check_grants_and_denies(
            Operation::Write,
            real_path,
            &trace.alternate_paths,
            resolved.stat(),
            false,
        )?;
        // A lock file is useless unless its target may be replaced.
        if role == Some(GitRole::Lock) {
            let target = real_path.with_extension("");
            self.check_grants_and_denies(Operation::ModifyEntry, &target, &[], None, true)?;
        }
        Ok(true)
    }

    /// Checks that the policy lets `target` be replaced, and returns its current contents.
    pub(crate) fn read_replaceable(&self, target: &ResolvedPath) -> Result<Vec<u8>, CheckError> {
        let path = &target.real_path;
        self.git.iter().try_for_each(|git| git.check_worktree_owner(path))?;
        let lock_path = path.with_added_extension("lock");
        self.check_grants_and_denies(Operation::ModifyEntry, &lock_path, &[], None, true)?;
        let alternate_paths = &target.trace.alternate_paths;
        self.check_grants_and_denies(
            Operation::ModifyEntry,
            path,
            alternate_paths,
            target.stat(),
            true,
        )?;
        match target.object() {
            Err(Errno::NOENT) => Ok(Vec::new()),
            object => read_checked_file(object?.0).map_err(|reason| create_denial(path, reason)),
        }
    }

    /// Returns the contents to store if `target` may be replaced with `contents`.
    fn check_replacement(
        &self,
        target: &ResolvedPath,
        contents: &[u8],
    ) -> Result<Vec<u8>, CheckError> {
        let path = &target.real_path;
        let (Some(git), Some(GitRole::File(file))) = (&self.git, self.find_checked_role(target)?)
        else {
            return Err(create_denial(path, "it changed while its new contents were written"));
        };
        let old = &self.read_replaceable(target)?;
        let is_protected = self.is_protected_config(path)?;
        let change = FileChange { path, file, old, new: contents, is_protected };
        let is_writable = |path: &Path| git.is_writable(path);
        git.layout
            .check_contents(&change, &is_writable)
            .map_err(|reason| create_denial(path, reason))
    }

    fn is_protected_config(&self, real_path: &Path) -> Result<bool, CheckError> {
        Ok(self.deny_view(true)?.is_some_and(|view| {
            view.find_covering_where(real_path, |deny, _| deny.allows_checked_config).is_some()
        }))
    }

    /// Whether changing the mode of `target` to `mode` is the test of the executable bit that
    /// `git init` makes on a protected configuration file. If it failed, git would turn
    /// `core.fileMode` off.
    #[cfg(feature = "landlock")]
    pub(crate) fn is_mode_probe(&self, target: &ResolvedPath, mode: Mode) -> bool {
        let is_probe = |stat: &Stat| (u32::from(stat.mode) ^ mode.bits()) & 0o7677 == 0;
        target.stat().is_some_and(is_probe)
            && self.find_checked_role(target) == Ok(Some(GitRole::File(CheckedFile::Config)))
            && self.read_replaceable(target).is_ok()
    }

    /// Checks `contents`, and stores them at `target`. The caller holds the project's lock.
    pub(crate) fn write_checked(
        &self,
        target: &ResolvedPath,
        contents: &[u8],
        mode: Mode,
    ) -> Result<(), CheckError> {
        let contents = self.check_replacement(target, contents)?;
        self.seal_git_directory(target)?;
        self.store_file(target, &contents, mode)
    }

    /// Whether a rename must be left to [`AccessChecker::rename_checked`].
    pub(crate) fn is_checked_rename(
        &self,
        from: &ResolvedPath,
        to: &ResolvedPath,
    ) -> Result<bool, Errno> {
        Ok(from.stat().is_some_and(|stat| stat.file_type.is_file())
            && matches!(self.find_checked_role(to)?, Some(GitRole::File(_))))
    }

    /// Performs the rename of the regular file `from` to the checked file `to` as a copy, since the
    /// command may still be able to write `from`. `staged` overrides the contents of `from`.
    pub(crate) fn rename_checked(
        &self,
        from: &ResolvedPath,
        staged: Option<&File>,
        to: &ResolvedPath,
    ) -> Result<(), CheckError> {
        let (handle, stat) = from.object()?;
        self.check_removal(from)?;
        if to.stat().is_some_and(|existing| existing.id == stat.id) {
            return Ok(());
        }
        let contents = staged.map_or_else(|| read_checked_file(handle), read_checked_file);
        let contents = contents.map_err(|reason| create_denial(&to.real_path, reason))?;
        let contents = self.check_replacement(to, &contents)?;
        let remove_source = || {
            self.save_before_remove(from)?;
            Ok::<_, CheckError>(unlinkat(&from.dir, from.entry_name()?, AtFlags::empty())?)
        };
        let is_lock = from.real_path == to.real_path.with_added_extension("lock");
        if is_lock {
            remove_source()?;
        }
        self.seal_git_directory(to)?;
        self.store_file(to, &contents, Mode::from_raw_mode(stat.mode.into()))?;
        if is_lock { Ok(()) } else { remove_source() }
    }

    /// If creating `entry` turns its parent into a git directory, replaces each checked file in it
    /// with a copy. A command's descriptors, mappings and hard links keep the old inode.
    pub(crate) fn seal_git_directory(&self, entry: &ResolvedPath) -> Result<(), CheckError> {
        let Some(git) = self.git.as_deref() else { return Ok(()) };
        for snapshot in git.check_new_marker(&entry.real_path)? {
            let target = resolve_path(&snapshot.path, FinalComponent::Entry)?;
            self.read_replaceable(&target)?;
            let mode = Mode::from_raw_mode(snapshot.stat.mode.into());
            self.store_file(&target, &snapshot.contents, mode)?;
        }
        Ok(())
    }

    /// Creates the lock file of `target` with `contents`, as git does.
    pub(crate) fn create_lock_file(
        &self,
        target: &ResolvedPath,
        contents: &[u8],
        mode: Mode,
    ) -> Result<File, CheckError> {
        let lock_name = Path::new(&target.name).with_added_extension("lock");
        self.save(Mutation::Create(&target.real_path.with_added_extension("lock")))?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = File::from(openat(&target.dir, &lock_name, flags, mode)?);
        // This undoes the umask. It fails on a filesystem without modes.
        let _ = fchmod(&file, mode);
        if let Err(error) = file.write_all(contents) {
            let _ = unlinkat(&target.dir, &lock_name, AtFlags::empty());
            return Err(Errno::from_io_error(&error).unwrap_or(Errno::IO).into());
        }
        Ok(file)
    }

    fn store_file(
        &self,
        target: &ResolvedPath,
        contents: &[u8],
        mode: Mode,
    ) -> Result<(), CheckError> {
        self.create_lock_file(target, contents, mode)?;
        let lock_name = Path::new(&target.name).with_added_extension("lock");
        let (from, to) = (&target.real_path.with_added_extension("lock"), &target.real_path);
        let result = self
            .save(Mutation::Rename { from, to, is_exchange: false })
            .and_then(|()| Ok(renameat(&target.dir, &lock_name, &target.dir, &target.name)?));
        if result.is_err() {
            let _ = unlinkat(&target.dir, &lock_name, AtFlags::empty());
        }
        result
    }

    /// Checks that a file with unchecked contents may be renamed to `target`, which was resolved
    /// without the project's lock.
    pub(crate) fn check_git_entry(&self, target: &ResolvedPath) -> Result<(), CheckError> {
        let Some(git) = &self.git else { return Ok(()) };
        git.check_new_entry(None, &target.real_path)?;
        let current = resolve_path(&target.real_path, FinalComponent::Entry)?;
        let is_unmoved = current.real_path == target.real_path
            && current.name == target.name
            && Stat::of(&current.dir)?.id == Stat::of(&target.dir)?.id;
        if is_unmoved { Ok(()) } else { Err(Errno::NOENT.into()) }
    }
}
