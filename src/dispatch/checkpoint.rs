//! Attaching a jail to the sandbox's checkpoint.

use std::io::ErrorKind::{NotADirectory, PermissionDenied, ReadOnlyFilesystem};
use std::os::fd::OwnedFd;
use std::path::Path;

use super::DispatchInputs;
use super::job::Launch;
use crate::access::Rights;
use crate::checker::{Mutation, MutationRecorder, create_store_directory};
use crate::checkpoint::{Change, Session};
use crate::error::{Context, Result};
use crate::journal::Event;
use crate::path::Identity;
use crate::plan::MountKind;
use crate::policy::Source;
use crate::protocol::{CheckpointScope, Job};
use crate::regate::Allowance;

fn list_write_grants<'a>(inputs: &'a DispatchInputs) -> impl Iterator<Item = &'a Allowance> {
    let grants = inputs.effective_grants.list.iter();
    grants.filter(|grant| grant.rights.contains(Rights::WRITE) && grant.source != Source::Baseline)
}

/// Creates an absent store that the jail could read later, so that a mask can cover it. Returns
/// whether there was one to create.
pub(super) fn create_exposed_store(inputs: &DispatchInputs) -> Result<bool> {
    let Some(path) = &inputs.deny_plan.exposed_store else { return Ok(false) };
    match create_store_directory(path) {
        // No other run of this user can create it either.
        Err(error)
            if matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem | NotADirectory) =>
        {
            Ok(false)
        }
        result => result.map(|()| true).path_context("create the checkpoint store", path),
    }
}

/// Records the absent write grants and their absent ancestors, which the dispatch or the broker
/// creates outside any grant.
pub(super) fn record_absent_grants(inputs: &DispatchInputs) -> Result<()> {
    let Some(recording) = inputs.checkpoint else { return Ok(()) };
    recording.add_roots(list_write_grants(inputs).map(Allowance::path))?;
    for grant in list_write_grants(inputs).filter(|grant| grant.stat.is_none()) {
        for path in grant.path.ancestors().take_while(|path| path.symlink_metadata().is_err()) {
            recording.record(Mutation::Create(path)).path_context("record the absence of", path)?;
        }
    }
    Ok(())
}

/// Starts serving the save requests of the jail that runs `job`. Returns the stage's socket and
/// the checkpoint's lease.
pub(super) fn start_session(
    inputs: &DispatchInputs,
    launch: &Launch,
    job: &mut Job,
) -> Result<Option<[OwnedFd; 2]>> {
    let Some(recording) = inputs.checkpoint else { return Ok(None) };
    let mut scope = CheckpointScope::default();
    let private_mounts =
        job.mounts.iter().filter(|mount| matches!(mount.kind, MountKind::WritableTmpfs));
    let temporary =
        private_mounts.map(|mount| &*mount.target).chain(job.temp_dir.iter().map(|dir| &*dir.path));
    temporary.chain(["/dev", "/proc"].map(Path::new)).for_each(|path| scope.insert(path, false));
    list_write_grants(inputs).for_each(|grant| scope.insert(&grant.path, true));
    let (session, fds) = Session::start(recording, &scope)?;
    launch.checkpoint_session.set(Some(session));
    job.checkpoint = Some(scope);
    Ok(Some(fds))
}

/// Ends the session of a jail that has ended, and returns its `fs.changed` events.
pub(super) fn list_change_events(session: Session) -> Vec<Event> {
    let to_event = |change: Change| {
        let Identity { dev, ino } = change.after.or(change.before)?.identity;
        Some(Event::Changed { op: change.kind.name(), judged: change.path, dev, ino })
    };
    match session.take_changes() {
        Ok(changes) => changes.into_iter().filter_map(to_event).collect(),
        Err(error) => vec![Event::Gap { reason: error.message() }],
    }
}
