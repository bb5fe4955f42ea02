//! The pin: opens each judged path, so that rules and mounts refer to the judged inode.

mod changes;
mod create;
mod nofile_limit;
mod prepared;
mod rulesets;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

pub(crate) use changes::read_ctime_clock;
pub(crate) use create::CreatedDirectories;
pub(crate) use nofile_limit::{FdReservation, original_nofile_limit, raise_nofile_limit};
pub(crate) use prepared::{PinRules, PreparedRulesets};
pub(crate) use rulesets::{Rulesets, create_ruleset};
use rustix::fs::{FsWord, fstatfs, major};
use rustix::io::{Errno, fcntl_dupfd_cloexec};

use self::rulesets::RulesetLayout;
use crate::access::Access;
use crate::error::{Context, Error, Refusal, Result};
use crate::host::Arm;
use crate::journal::Event;
use crate::path::{Identity, ParentDirCache, ResolvedPath, Stat};
use crate::plan::{PinSpec, Plan};

/// A plan whose paths have been opened, so that renaming or replacing one cannot redirect a grant.
pub(crate) struct Pinned {
    pub plan: Plan,
    /// The inode of each of the plan's pins, or `None` for an optional pin that no longer exists.
    pub identities: Vec<Option<Identity>>,
    /// The descriptor of each pin, kept only for bwrap or when Landlock is waived. Otherwise the
    /// Landlock rule references the inode, and the descriptor is closed so that `RLIMIT_NOFILE`
    /// does not limit the number of grants.
    #[cfg_attr(not(feature = "bwrap"), expect(dead_code))]
    pub fds: Vec<Option<OwnedFd>>,
    /// The parent directories of the deferred outputs.
    pub output_parents: Vec<OwnedFd>,
    pub rulesets: Rulesets,
    /// Pins that must stay open until the jail has ended.
    pub retained: Vec<OwnedFd>,
    _reservation: Option<FdReservation>,
}

impl Pinned {
    /// Pins `plan`. `child_fds` are the descriptors that the command inherits, and may reopen
    /// through paths such as `/dev/stdout`. `prepared` is used only if it has the plan's rules.
    pub(crate) fn new(
        plan: Plan,
        prepared: Option<PreparedRulesets>,
        child_fds: &[BorrowedFd],
        created: &mut CreatedDirectories,
    ) -> Result<Pinned> {
        let keeps_fds = keeps_fds(&plan);
        let _reservation =
            keeps_fds.then(|| FdReservation::new(plan.pins.len() + plan.mounts.len()));
        let (mut rulesets, prepared_count) =
            match prepared.and_then(|prepared| prepared.into_rulesets(&plan)) {
                Some(prepared) => prepared,
                None => (Rulesets::new(RulesetLayout::for_plan(&plan))?, 0),
            };
        // A prepared rule pins a baseline file. The policy's own grants are opened in any case.
        let baseline_pins = &plan.pins[..prepared_count.min(plan.baseline_pin_count)];
        let mut identities =
            Vec::from_iter(baseline_pins.iter().map(|spec| spec.expected_stat.map(|stat| stat.id)));
        let mut fds = Vec::from_iter(identities.iter().map(|_| None));
        let (mut retained, mut split_pins) = (Vec::new(), Vec::new());
        let (mut parent_cache, mut is_unstable_by_device) =
            (ParentDirCache::default(), foldhash::HashMap::default());
        for spec in &plan.pins[identities.len()..] {
            let pin = match spec.expected_stat {
                None => {
                    let fd = match created.create_all(&spec.path) {
                        Err(Errno::LOOP) => return Err(replaced_grant_error(spec)),
                        result => result.path_context("create the write grant", &spec.path)?,
                    };
                    let stat = Stat::of(&fd).path_context("pin", &spec.path)?;
                    Some((fd, stat))
                }
                Some(judged) => match open_judged(spec, &judged, &mut parent_cache) {
                    Err(Error::Refused(_)) if spec.optional => None,
                    result => Some(result?),
                },
            };
            if let Some((fd, stat)) = pin.as_ref().filter(|_| identities.len() >= prepared_count) {
                let mask = plan.handled.mask(spec.rights, stat.file_type.is_dir());
                match plan.exposes_host_devices(spec) {
                    _ if plan.is_split(spec) && mask != 0 => {
                        fcntl_dupfd_cloexec(fd, 0).map(|fd| split_pins.push((fd, spec)))
                    }
                    true => rulesets.allow_all_but_devices(fd, spec.rights, &plan.handled),
                    false => rulesets.allow(fd, mask),
                }
                .path_context("create a Landlock rule for", &spec.path)?;
                if *is_unstable_by_device
                    .entry(stat.id.dev)
                    .or_insert_with(|| has_unstable_inodes(fd, stat))
                {
                    raise_nofile_limit(plan.pins.len());
                    retained.push(fd.try_clone().path_context("pin", &spec.path)?);
                }
            }
            identities.push(pin.as_ref().map(|(_, stat)| stat.id));
            fds.push(pin.filter(|_| keeps_fds).map(|(fd, _)| fd));
        }
        let output_parents = plan.deferred.parents.iter().filter_map(|spec| {
            Some(
                open_judged(spec, spec.expected_stat.as_ref()?, &mut parent_cache)
                    .map(|(fd, _)| fd),
            )
        });
        let output_parents = output_parents.collect::<Result<_>>()?;
        if let Some(split) = &plan.split {
            for (pin, spec) in split_pins {
                rulesets.allow_split_grant(&pin, spec, split, &plan.handled)?;
            }
        }
        rulesets.create_exec_ruleset(&plan.denied_executables)?;
        child_fds.iter().try_for_each(|&fd| rulesets.allow_reopening(fd, &plan.handled))?;
        Ok(Pinned { plan, identities, fds, output_parents, rulesets, retained, _reservation })
    }

    /// The `fs.created` and `fs.pinned` events.
    pub(crate) fn list_events(&self, created: &CreatedDirectories) -> Vec<Event> {
        let mut events = Vec::new();
        for (spec, &identity) in self.plan.pins.iter().zip(&self.identities) {
            let Some((access, Identity { dev, ino })) = spec.access.zip(identity) else { continue };
            if spec.expected_stat.is_none() && created.contains(&spec.path) {
                events.push(Event::Created { access, judged: spec.path.clone() });
            }
            events.push(Event::Pinned { access, judged: spec.path.clone(), dev, ino });
        }
        events
    }
}

fn keeps_fds(plan: &Plan) -> bool {
    plan.arm() == Arm::Bwrap || plan.handled.files().is_empty()
}

/// Opens `spec.path` without following any symlink, and verifies that it is the `judged` inode.
fn open_judged(
    spec: &PinSpec,
    judged: &Stat,
    parent_cache: &mut ParentDirCache,
) -> Result<(OwnedFd, Stat)> {
    match parent_cache.open(&spec.path) {
        Ok((fd, stat)) if (stat.id, stat.file_type) == (judged.id, judged.file_type) => {
            Ok((fd, stat))
        }
        Ok(_) | Err(Errno::LOOP | Errno::NOENT | Errno::NOTDIR) => Err(replaced_grant_error(spec)),
        Err(errno) => Err(errno).path_context("pin", &spec.path),
    }
}

/// Uncached 9p, as on WSL's drives, allocates a new inode at each lookup of a path that is not
/// open. A Landlock rule would remain on the old inode.
fn has_unstable_inodes(fd: &OwnedFd, stat: &Stat) -> bool {
    const V9FS_MAGIC: FsWord = 0x0102_1997;
    major(stat.id.dev) == 0 && fstatfs(fd).is_ok_and(|statfs| statfs.f_type == V9FS_MAGIC)
}

/// Returns the refusal for a path that no longer resolves to the judged inode.
pub(crate) fn replaced_grant_error(spec: &PinSpec) -> Error {
    let resolve = |path: &Path| {
        ResolvedPath::resolve(path).map_or(path.to_owned(), |resolved| resolved.real_path)
    };
    let access = spec.access.unwrap_or(Access::Read);
    Refusal::Replaced { access, judged: spec.path.clone(), resolved: resolve(&spec.path) }.into()
}
