//! System calls on deferred outputs.
//!
//! The command has no Landlock rule that lets it write to an output, whose inode did not exist at
//! dispatch, so the broker performs those system calls. Choosing that route is racy and enforces
//! nothing: the handlers resolve the path again and check it against [`Bounds`], and the kernel
//! applies the command's ruleset to a system call that continues.

use std::os::fd::AsFd;

use libc::AT_FDCWD;
use rustix::fs::{AtFlags, Dir, Mode, OFlags, RenameFlags, mkdirat, renameat_with, unlinkat};
use rustix::io::Errno;

use super::caller::Caller;
use super::open_flags::OpenFlags;
use super::output_table::{LockedOutputs, OutputTable, Position};
use super::sockets::{RawSocketAddress, UnixAddress};
use super::{Broker, Reply};
#[cfg(doc)]
use crate::checker::Bounds;
use crate::checker::{AccessChecker, CheckError, Operation};
use crate::path::{FinalComponent, ResolvedPath, open_no_symlinks};
use crate::seccomp::{PathArg, Syscall};

pub(super) struct Outputs {
    pub table: OutputTable,
    /// The denies without the bounds, which forbid changes to an output's own directory entry.
    pub denies: AccessChecker,
}

pub(super) enum Route {
    /// No path argument of the system call is in an output.
    Unrelated,
    /// The broker's regular handler must perform the system call.
    Perform,
    Completed(Reply),
}

/// A resolved path argument, with the index of its output and its position relative to that output.
struct Target {
    resolved: ResolvedPath,
    output: Option<(usize, Position)>,
}

impl Target {
    fn get_root_index(&self) -> Option<usize> {
        self.output.filter(|(_, position)| *position == Position::Root).map(|(index, _)| index)
    }
}

/// One system call on an output, with the locks held.
struct OutputSyscall<'a> {
    broker: &'a Broker,
    denies: &'a AccessChecker,
    table: LockedOutputs<'a>,
}

impl Broker {
    pub(super) fn route_output_syscall(
        &self,
        caller: &Caller,
        syscall: Syscall,
    ) -> Result<Route, CheckError> {
        let Some(Outputs { table, denies }) = &self.outputs else { return Ok(Route::Unrelated) };
        // The regular handler reports a path that cannot be read or resolved.
        let Ok((source, target)) = resolve_arguments(caller, syscall) else {
            return Ok(Route::Unrelated);
        };
        let classify = |resolved| {
            let is_mkdir = matches!(syscall, Syscall::Mkdir { .. });
            let output = table.find_position(&resolved);
            let output =
                output.filter(|found| is_mkdir || !matches!(found.1, Position::Ancestor(_)));
            Target { resolved, output }
        };
        let (source, target) = (source.map(classify), classify(target));
        let source_output = source.as_ref().and_then(|source| source.output);
        if source_output.or(target.output).is_none() {
            return Ok(Route::Unrelated);
        }

        let _guard = self.directory_lock.lock_with_umask(caller)?;
        let mut output_syscall =
            OutputSyscall { broker: self, denies, table: table.lock(&self.events) };
        if let Some(source) = &source {
            match source_output {
                Some((index, _)) if !output_syscall.table.refresh(index, false)? => {
                    return Err(Errno::NOENT.into());
                }
                Some(_) => {}
                None => drop(source.resolved.object()?),
            }
        }
        output_syscall.route_syscall(caller, syscall, source, target)
    }
}

/// Resolves the source of a rename or a hard link, and the path that `syscall` creates or acts on.
fn resolve_arguments(
    caller: &Caller,
    syscall: Syscall,
) -> Result<(Option<ResolvedPath>, ResolvedPath), Errno> {
    let resolve = |path_arg: PathArg, final_component| {
        caller.resolve_at(path_arg.dirfd, &caller.read_path(path_arg)?, final_component)
    };
    Ok(match syscall {
        Syscall::Open { path_arg, flags, .. } => {
            (None, resolve(path_arg, FinalComponent::for_open(OFlags::from_bits_retain(flags)))?)
        }
        Syscall::Mkdir { path_arg, .. }
        | Syscall::Mknod { path_arg, .. }
        | Syscall::Symlink { path_arg, .. }
        | Syscall::Unlink { path_arg, .. } => (None, caller.resolve_entry(path_arg)?),
        Syscall::Truncate { path_arg, .. } => (None, caller.resolve_object(path_arg)?),
        Syscall::Link { from, to } => {
            (Some(caller.resolve_object(from)?), caller.resolve_entry(to)?)
        }
        Syscall::Rename { from, to, .. } => {
            (Some(caller.resolve_entry(from)?), caller.resolve_entry(to)?)
        }
        Syscall::Bind { address, length, .. } => {
            match RawSocketAddress::read(caller, address, length)?.unix_address() {
                UnixAddress::Path(path) => {
                    (None, caller.resolve_at(AT_FDCWD, path, FinalComponent::Entry)?)
                }
                _ => return Err(Errno::INVAL),
            }
        }
        _ => return Err(Errno::INVAL),
    })
}

fn is_creation(syscall: Syscall) -> bool {
    match syscall {
        Syscall::Open { flags, .. } => flags as i32 & libc::O_CREAT != 0,
        Syscall::Rename { flags, .. } => flags & libc::RENAME_EXCHANGE == 0,
        Syscall::Unlink { .. } | Syscall::Truncate { .. } => false,
        _ => true,
    }
}

/// The kernel reports `EBUSY` for a mount point before it checks for emptiness. A needless unmount
/// would disconnect every working directory beneath the output.
fn check_empty(resolved: &ResolvedPath) -> Result<(), Errno> {
    let directory =
        open_no_symlinks(resolved.dir.as_fd(), resolved.name.as_ref(), OFlags::DIRECTORY);
    // The first two entries are `.` and `..`.
    match directory.and_then(Dir::new).map(|entries| entries.take(3).count()) {
        Ok(3) => Err(Errno::NOTEMPTY),
        _ => Ok(()),
    }
}

impl OutputSyscall<'_> {
    fn route_syscall(
        &mut self,
        caller: &Caller,
        syscall: Syscall,
        source: Option<Target>,
        mut target: Target,
    ) -> Result<Route, CheckError> {
        if let (Some((index, Position::Ancestor(depth))), Syscall::Mkdir { mode, .. }) =
            (target.output, syscall)
        {
            self.denies.check(Operation::Write, &target.resolved)?;
            self.table.create_ancestor(index, depth, Mode::from_raw_mode(mode))?;
            return Ok(Route::Completed(Reply::Done));
        }
        if let Some((index, position)) = target.output
            && !self.table.refresh(index, false)?
        {
            if !is_creation(syscall) || position == Position::Descendant {
                return Err(Errno::NOENT.into());
            }
            self.denies.check(Operation::Write, &target.resolved)?;
            match (position, syscall) {
                (Position::Child, _) => {
                    match self.create_directory(index, 0o777) {
                        Ok(()) | Err(Errno::EXIST) => {}
                        Err(errno) => return Err(errno.into()),
                    }
                    if let Syscall::Rename { to, .. } = syscall {
                        target.resolved = caller.resolve_entry(to)?;
                    }
                }
                (_, Syscall::Mkdir { mode, .. }) => {
                    self.create_directory(index, mode)?;
                    return Ok(Route::Completed(Reply::Done));
                }
                (_, Syscall::Open { flags, mode, .. }) => {
                    caller.check_fd_available()?;
                    return self.create_file(
                        index,
                        target.resolved.has_trailing_slash,
                        flags,
                        mode,
                    );
                }
                // An output is a separate mount, and a hard link cannot cross mounts.
                (_, Syscall::Link { .. }) => return Err(Errno::XDEV.into()),
                (_, Syscall::Rename { .. }) => {}
                // A symlink or a special file. In the private `/tmp`, the regular handler would
                // create it on the tmpfs, where it would hide the output from later writes.
                _ => return Err(Errno::ACCESS.into()),
            }
        }
        match (syscall, source, target.get_root_index()) {
            (Syscall::Unlink { flags, .. }, _, Some(index)) => self.remove(index, &target, flags),
            (Syscall::Rename { flags, .. }, Some(source), root_index)
                if root_index.or(source.get_root_index()).is_some() =>
            {
                self.rename(source, target, RenameFlags::from_bits_retain(flags))
            }
            _ => Ok(Route::Perform),
        }
    }

    fn create_directory(&mut self, index: usize, mode: u32) -> Result<(), Errno> {
        let resolved = self.table.resolve_on_host(index)?;
        let result = mkdirat(&resolved.dir, &resolved.name, Mode::from_raw_mode(mode));
        self.table.refresh(index, result.is_ok()).and(result)
    }

    fn create_file(
        &mut self,
        index: usize,
        has_trailing_slash: bool,
        flags: u32,
        mode: u32,
    ) -> Result<Route, CheckError> {
        let (flags, mode) = (OpenFlags::parse(flags)?.flags, Mode::from_raw_mode(mode & 0o7777));
        let resolved = ResolvedPath { has_trailing_slash, ..self.table.resolve_on_host(index)? };
        match self.denies.open(&resolved, flags | OFlags::EXCL, mode) {
            Ok(Some(opened)) => {
                self.table.record_and_mount(index, opened.stat, true)?;
                let cloexec = flags.contains(OFlags::CLOEXEC);
                Ok(Route::Completed(Reply::File { file: opened.finish()?, cloexec }))
            }
            // Another process created it first.
            Ok(None) | Err(CheckError::Os(Errno::EXIST)) => {
                self.table.refresh(index, false)?;
                Ok(Route::Perform)
            }
            Err(error) => Err(error),
        }
    }

    /// Resolves `target` on the host's mount, if it is an output's own directory entry.
    fn resolve_root_on_host(&self, target: &Target) -> Result<Option<ResolvedPath>, Errno> {
        let resolved =
            target.get_root_index().map(|index| self.table.resolve_on_host(index)).transpose()?;
        Ok(resolved.map(|resolved| ResolvedPath {
            has_trailing_slash: target.resolved.has_trailing_slash,
            ..resolved
        }))
    }

    fn remove(&mut self, index: usize, target: &Target, flags: u32) -> Result<Route, CheckError> {
        let flags = AtFlags::from_bits_retain(flags);
        let resolved = self.resolve_root_on_host(target)?.ok_or(Errno::INVAL)?;
        self.denies.check(Operation::ModifyEntry, &resolved)?;
        if flags == AtFlags::REMOVEDIR {
            check_empty(&resolved)?;
        }
        self.broker.deny_checker.save_before_remove(&resolved)?;
        self.table
            .retry_unmounted(&[index], || unlinkat(&resolved.dir, resolved.entry_name()?, flags))?;
        self.table.refresh(index, false)?;
        Ok(Route::Completed(Reply::Done))
    }

    fn rename(
        &mut self,
        source: Target,
        target: Target,
        flags: RenameFlags,
    ) -> Result<Route, CheckError> {
        if ![RenameFlags::empty(), RenameFlags::NOREPLACE, RenameFlags::EXCHANGE].contains(&flags) {
            return Err(Errno::INVAL.into());
        }
        let (source_index, target_index) = (source.get_root_index(), target.get_root_index());
        let from = self.resolve_root_on_host(&source)?.unwrap_or(source.resolved);
        let to = self.resolve_root_on_host(&target)?.unwrap_or(target.resolved);
        let is_exchange = flags == RenameFlags::EXCHANGE;
        self.check_move((&from, source_index), (&to, target_index))?;
        if is_exchange {
            self.check_move((&to, target_index), (&from, source_index))?;
        }
        self.broker.deny_checker.save_before_rename(&from, &to, is_exchange)?;
        let is_same_inode = from.stat().map(|stat| stat.id) == to.stat().map(|stat| stat.id);

        let indexes: Vec<_> = source_index.into_iter().chain(target_index).collect();
        self.table.retry_unmounted(&indexes, || {
            renameat_with(&from.dir, from.entry_name()?, &to.dir, to.entry_name()?, flags)
        })?;
        for index in indexes {
            let is_created = !is_same_inode && (is_exchange || Some(index) == target_index);
            self.table.refresh(index, is_created)?;
        }
        Ok(Route::Completed(Reply::Done))
    }

    /// The source and the target each have an index if they are an output's own directory entry.
    fn check_move(
        &self,
        (from, from_index): (&ResolvedPath, Option<usize>),
        (to, to_index): (&ResolvedPath, Option<usize>),
    ) -> Result<(), CheckError> {
        let select_checker =
            |index: Option<usize>| index.map_or(&self.broker.deny_checker, |_| self.denies);
        select_checker(from_index).check_removal(from)?;
        select_checker(to_index).check_new_entry(Some(from), to)?;
        let file_type = from.object()?.1.file_type;
        if to_index.is_some() && !file_type.is_dir() && !file_type.is_file() {
            return Err(Errno::ACCESS.into());
        }
        Ok(())
    }
}
