//! The deferred outputs of a run, and the current inode of each.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use rustix::fs::{Mode, mkdirat};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};

use super::event_queue::EventQueue;
use super::lock;
use crate::path::{
    FinalComponent, Identity, PathMap, ResolvedPath, Resolver, Stat, open_path_fd_at,
};
use crate::plan::Output;
use crate::protocol::StageEvent;
use crate::stage::mounter::{MountRequest, MounterClient};

/// The position of a path relative to an output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Position {
    /// A directory between the output's parent and the output, this many levels below the parent.
    Ancestor(usize),
    Root,
    Child,
    Descendant,
}

pub(super) struct OutputTable {
    outputs: Vec<Output>,
    parents: Vec<OwnedFd>,
    /// Each output's index and position, for its own path and for its absent ancestors.
    positions: PathMap<(usize, Position)>,
    state: Mutex<State>,
}

struct State {
    mounter: Option<MounterClient>,
    /// The inode that was last journaled for each output, if it exists.
    inodes: Vec<Option<Stat>>,
}

/// Exclusive access to the table. Its methods take an output's index.
pub(super) struct LockedOutputs<'a> {
    table: &'a OutputTable,
    state: MutexGuard<'a, State>,
    events: &'a EventQueue,
}

impl OutputTable {
    pub(super) fn new(
        outputs: Vec<Output>,
        parents: Vec<OwnedFd>,
        mounter: Option<MounterClient>,
    ) -> OutputTable {
        let mut positions = PathMap::default();
        for (index, output) in outputs.iter().enumerate() {
            let depths = (1..output.relative_path().iter().count()).rev().map(Position::Ancestor);
            for (path, position) in
                output.path.ancestors().zip([Position::Root].into_iter().chain(depths))
            {
                *positions.get_or_insert_with(path, || (index, position)) = (index, position);
            }
        }
        let state = Mutex::new(State { mounter, inodes: vec![None; outputs.len()] });
        OutputTable { outputs, parents, positions, state }
    }

    pub(super) fn find_position(&self, resolved: &ResolvedPath) -> Option<(usize, Position)> {
        // The kernel fails `missing/../out`, although it normalizes to an output's path.
        if !resolved.trace.unresolved_paths.is_empty() {
            return None;
        }
        let (&found, rest) = self.positions.list_ancestors(&resolved.real_path).last()?;
        match (rest.iter().count(), found) {
            (0, found) => Some(found),
            (1, (index, Position::Root)) => Some((index, Position::Child)),
            (_, (index, Position::Root)) => Some((index, Position::Descendant)),
            _ => None,
        }
    }

    pub(super) fn lock<'a>(&'a self, events: &'a EventQueue) -> LockedOutputs<'a> {
        LockedOutputs { table: self, state: lock(&self.state), events }
    }
}

impl LockedOutputs<'_> {
    fn get_output(&self, index: usize) -> (&Output, &OwnedFd) {
        let output = &self.table.outputs[index];
        (output, &self.table.parents[output.parent_index])
    }

    fn send_request(&mut self, request: MountRequest) -> Result<()> {
        self.state.mounter.as_mut().map_or(Ok(()), |mounter| mounter.send_request(&request))
    }

    /// Updates the jail's mount and the journal to the output's inode on the host, and returns
    /// whether the output exists. `is_created` is true if this run has just created it.
    pub(super) fn refresh(&mut self, index: usize, is_created: bool) -> Result<bool> {
        let (output, parent) = self.get_output(index);
        let errno = match open_path_fd_at(parent, output.relative_path()) {
            Ok((_, stat)) if stat.file_type.is_dir() || stat.file_type.is_file() => {
                return self.record_and_mount(index, stat, is_created).map(|()| true);
            }
            // A symlink or a special file that another process created at that path is never
            // granted.
            Ok(_) | Err(Errno::LOOP) => Errno::ACCESS,
            Err(errno) => errno,
        };
        self.detach(index)?;
        self.state.inodes[index] = None;
        if errno == Errno::NOENT { Ok(false) } else { Err(errno) }
    }

    /// Journals and mounts `stat` as the output's inode, unless it is already the recorded inode.
    pub(super) fn record_and_mount(
        &mut self,
        index: usize,
        stat: Stat,
        is_created: bool,
    ) -> Result<()> {
        let is_same = |recorded: Stat| (recorded.id, recorded.btime) == (stat.id, stat.btime);
        if !is_created && self.state.inodes[index].is_some_and(is_same) {
            return Ok(());
        }
        if !is_created {
            self.events.check_capacity()?;
        }
        self.detach(index)?;
        self.state.inodes[index] = None;
        let attached = self.attach(index, stat.id);
        if is_created || attached.is_ok() {
            let path = self.get_output(index).0.path.clone();
            self.events.push(StageEvent::OutputPinned { path, identity: stat.id, is_created });
        }
        attached.map(|()| self.state.inodes[index] = Some(stat))
    }

    fn attach(&mut self, index: usize, identity: Identity) -> Result<()> {
        self.send_request(MountRequest::Attach { index, identity })
    }

    fn detach(&mut self, index: usize) -> Result<()> {
        let Some(Stat { id: identity, .. }) = self.state.inodes[index] else { return Ok(()) };
        self.send_request(MountRequest::Detach { index, identity })
    }

    /// Runs `operation`, which removes or renames the outputs at `indexes`. The kernel refuses that
    /// for a mount point, so after `EBUSY` it runs again with them unmounted.
    pub(super) fn retry_unmounted(
        &mut self,
        indexes: &[usize],
        operation: impl Fn() -> Result<()>,
    ) -> Result<()> {
        match operation() {
            Err(Errno::BUSY) => indexes.iter().try_for_each(|&index| self.detach(index))?,
            result => return result,
        }
        operation().inspect_err(|_| {
            for &index in indexes {
                if self.state.inodes[index].is_some_and(|stat| self.attach(index, stat.id).is_err())
                {
                    self.state.inodes[index] = None;
                }
            }
        })
    }

    /// Opens the directory `depth` levels below the output's parent, and creates the missing ones.
    fn create_ancestors(&self, index: usize, depth: usize) -> Result<OwnedFd> {
        let (output, parent) = self.get_output(index);
        let mut directory = fcntl_dupfd_cloexec(parent, 0)?;
        for name in output.relative_path().iter().take(depth) {
            match mkdirat(&directory, name, Mode::from_raw_mode(0o777)) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(errno) => return Err(errno),
            }
            (directory, _) = open_path_fd_at(&directory, name.as_ref())?;
        }
        Ok(directory)
    }

    /// Performs `mkdir` of the output's ancestor at `depth`.
    pub(super) fn create_ancestor(&mut self, index: usize, depth: usize, mode: Mode) -> Result<()> {
        let name = self.get_output(index).0.relative_path().iter().nth(depth - 1);
        let result =
            mkdirat(self.create_ancestors(index, depth - 1)?, name.ok_or(Errno::INVAL)?, mode);
        if matches!(result, Ok(()) | Err(Errno::EXIST)) {
            self.send_request(MountRequest::CreateAncestors { index, depth })?;
        }
        result
    }

    /// Resolves the output's directory entry on the host's mount, which is writable, and creates
    /// its ancestors.
    pub(super) fn resolve_on_host(&self, index: usize) -> Result<ResolvedPath> {
        self.events.check_capacity()?;
        let (output, _) = self.get_output(index);
        let directory = self.create_ancestors(index, output.relative_path().iter().count() - 1)?;
        let (path, name) = output.path.parent().zip(output.path.file_name()).ok_or(Errno::INVAL)?;
        Resolver::from_directory(directory, path.to_owned())
            .resolve(Path::new(name), FinalComponent::Entry)
    }
}
