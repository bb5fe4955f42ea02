//! Prepares deferred outputs: their Landlock rules, and the broker's inputs.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{OFlags, fcntl_getfl};

use super::mounter::MounterClient;
use super::setup::Stage;
use crate::access::Rights;
use crate::checker::{Bounds, Region};
use crate::error::Context;
use crate::path::{Identity, Stat, open_path_fd};
use crate::plan::{JailLocalRule, Output};
use crate::protocol::StageFailure;
use crate::sys::landlock::add_rule;

pub(super) struct OutputSetup {
    pub outputs: Vec<Output>,
    /// The outputs' parent directories on the host's mounts, indexed by [`Output::parent_index`].
    pub parents: Vec<OwnedFd>,
    pub mounter: Option<MounterClient>,
    pub bounds: Bounds,
}

/// Must run before the stage applies its ruleset. Returns `None` if the job has no deferred output.
pub(super) fn prepare_outputs(stage: &mut Stage) -> Result<Option<OutputSetup>, StageFailure> {
    let outputs = std::mem::take(&mut stage.job.outputs);
    let Some(broker) = stage.job.broker.as_ref().filter(|_| !outputs.is_empty()) else {
        return Ok(None);
    };
    let parents = std::mem::take(&mut stage.output_parents);
    let mounter = stage.mounter_socket.take().map(MounterClient::connect);
    let mounter = mounter.transpose().context(
        "join the jail's namespaces to mount an absent write grant (end the grant with a slash \
         for a directory, or create the file first)",
    )?;

    let (handled, rulesets) = (&stage.job.confinement.handled, &stage.rulesets);
    let broker_mask = handled.mask(Rights::READ | Rights::WRITE, true);
    for output in &outputs {
        let add_rules = || {
            let Some(broker_ruleset) = &rulesets.stage else { return Ok(()) };
            if let Some(rights) = output.skeleton_rights {
                let (skeleton, _) = open_path_fd(&output.parent)?;
                rulesets.allow(&skeleton, handled.mask(rights, true))?;
                add_rule(broker_ruleset, &skeleton, broker_mask)?;
            }
            add_rule(broker_ruleset, &parents[output.parent_index], broker_mask)
        };
        add_rules().path_context("create a Landlock rule for", &output.parent)?;
    }

    let bounds = Bounds {
        granted: broker.region.clone(),
        jail_local: get_jail_local_region(stage, &outputs),
        inodes: stage
            .child_fds
            .iter()
            .map(|(fd, _)| fd)
            .filter_map(get_reopen_rights)
            .chain(list_listable_directories(stage))
            .collect(),
    };
    Ok(Some(OutputSetup { outputs, parents, mounter, bounds }))
}

/// The broker checks access to `/proc` separately.
fn get_jail_local_region(stage: &Stage, outputs: &[Output]) -> Region {
    let is_directory = |fd| Stat::of(fd).is_ok_and(|stat| stat.file_type.is_dir());
    let has_inherited_directory = stage.child_fds.iter().map(|(fd, _)| fd).any(is_directory);
    let mut region = Region::default();
    for rule in stage.job.confinement.local_rules.iter().chain(&[JailLocalRule::Proc]) {
        let rights = match *rule {
            JailLocalRule::Root => continue,
            JailLocalRule::Proc | JailLocalRule::Dev => Rights::READ,
            JailLocalRule::Devpts | JailLocalRule::Ptmx => Rights::DEVICE,
            JailLocalRule::Tmp(rights) | JailLocalRule::Shm(rights) => rights,
        };
        // Through an inherited directory descriptor, the same path can resolve to the host's
        // directory.
        let path = Path::new(rule.get_path_and_mask(&stage.job.confinement.handled).0);
        if !has_inherited_directory || !outputs.iter().any(|output| output.path.starts_with(path)) {
            region.add(path, None, rights);
        }
    }
    region
}

/// These are matched by inode, since an inherited directory descriptor can reach the host's
/// directory at the same path.
fn list_listable_directories(stage: &Stage) -> impl Iterator<Item = (Identity, Rights)> {
    let has_rule = stage.job.confinement.local_rules.contains(&JailLocalRule::Root);
    let mounts = stage.job.mounts.iter().filter(move |mount| has_rule && mount.is_listable);
    mounts.filter_map(|mount| Some((open_path_fd(&mount.target).ok()?.1.id, Rights::READ)))
}

fn get_reopen_rights(fd: &OwnedFd) -> Option<(Identity, Rights)> {
    let stat = Stat::of(fd).ok().filter(|stat| !stat.file_type.is_dir())?;
    let rights = match fcntl_getfl(fd).ok()? & (OFlags::ACCMODE | OFlags::PATH) {
        _ if rustix::termios::isatty(fd) => Rights::READ | Rights::WRITE,
        OFlags::RDONLY => Rights::READ,
        OFlags::WRONLY => Rights::WRITE,
        OFlags::RDWR => Rights::READ | Rights::WRITE,
        _ => Rights::empty(),
    };
    Some((stat.id, rights))
}
