//! The mounts of a jail that has a mount namespace.

use std::path::{Path, PathBuf};

use super::masks::{is_enforced_without_mount, is_mounted};
use super::mount::{BindMode, Mount, MountKind};
use super::order::{mark_listable_directories, order_mounts, plan_rename_barriers};
use super::{BrokerFeatures, JailLocalRule, PTS, PinSpec, PlanInputs, SeccompConfig};
use crate::access::Rights;
use crate::host::Arm;
use crate::path::path_bytes;
use crate::policy::Source;
use crate::regate::Allowance;

const PTMX: &str = "/dev/ptmx";

pub(super) fn plan_mounts(
    arm: Arm,
    seccomp: &SeccompConfig,
    inputs: &PlanInputs,
    pins: &mut Vec<PinSpec>,
) -> (Vec<Mount>, Vec<JailLocalRule>, Option<&'static str>) {
    let features = seccomp.features;
    let is_brokered = features.intersects(BrokerFeatures::DENY | BrokerFeatures::DENY_WRITE);
    let mut entries: Vec<(PathBuf, MountKind)> = Vec::new();
    let copied_paths: foldhash::HashSet<&Path> = (inputs.effective_grants.list.iter())
        .filter(|grant| arm == Arm::Bwrap && !inputs.has_file_size_limit && is_copyable(grant))
        .map(|grant| &*grant.path)
        .collect();
    let mut add_bind = |pins: &mut Vec<PinSpec>, target: PathBuf, pin_spec: PinSpec, mode| {
        let kind = match mode == BindMode::ReadOnly && copied_paths.contains(&*target) {
            true => MountKind::Copy { pin: pins.len() },
            false => MountKind::Bind { pin: pins.len(), mode },
        };
        entries.push((target, kind));
        pins.push(pin_spec);
    };
    for pin_spec in std::mem::take(pins) {
        // The host's `/dev/ptmx` works only with the host's devpts, so the jail uses its own.
        if path_bytes(&pin_spec.path) == PTMX.as_bytes() {
            pins.push(pin_spec);
            continue;
        }
        let mode = match pin_spec.rights {
            rights if rights.contains(Rights::DEVICE) => BindMode::Device,
            rights if rights.contains(Rights::WRITE) => BindMode::Writable,
            _ => BindMode::ReadOnly,
        };
        add_bind(pins, pin_spec.path.clone(), pin_spec, mode);
    }
    if let Some((path, stat)) = &inputs.console {
        add_bind(
            pins,
            "/dev/console".into(),
            PinSpec::auxiliary(path, *stat, Rights::empty()),
            BindMode::Device,
        );
    }
    let libraries = if arm == Arm::Bwrap { inputs.libraries } else { &[] };
    for (path, stat, _) in libraries {
        add_bind(
            pins,
            path.clone(),
            PinSpec::auxiliary(path, *stat, Rights::empty()),
            BindMode::ReadOnly,
        );
    }

    let masks = inputs.deny_plan.masks.iter().filter(|mask| is_mounted(mask, arm, features));
    let (protected, hidden): (Vec<_>, Vec<_>) = masks.partition(|mask| mask.writes_only);
    for mask in protected {
        let pin_spec = PinSpec {
            optional: is_brokered,
            ..PinSpec::auxiliary(&mask.real_path, mask.stat, Rights::empty())
        };
        add_bind(pins, mask.real_path.clone(), pin_spec, BindMode::Protected);
    }
    entries.extend(hidden.into_iter().map(|mask| {
        let optional = is_enforced_without_mount(mask, features);
        (mask.real_path.clone(), MountKind::Mask { is_dir: mask.stat.file_type.is_dir(), optional })
    }));

    for trace in inputs.traces.iter().copied().chain(libraries.iter().map(|library| &library.2)) {
        entries.extend(trace.symlinks.iter().map(|(target, symlink_target)| {
            (target.clone(), MountKind::Symlink(symlink_target.clone()))
        }));
        entries.extend(trace.dot_dot_directories.iter().map(|dir| (dir.clone(), MountKind::Dir)));
    }
    entries.extend(
        inputs.effective_grants.deferred().map(|(_, (parent, _))| (parent.clone(), MountKind::Dir)),
    );
    entries.push((inputs.cwd.to_owned(), MountKind::Dir));
    let (mut local_rules, tmpdir) = add_jail_local_mounts(seccomp, inputs, &mut entries);

    let mut mounts = order_mounts(entries);
    let outputs = inputs.effective_grants.deferred().map(|(output, _)| &*output.path);
    mark_listable_directories(&mut mounts, &Vec::from_iter(outputs));
    // The rule reaches every mount, and `/proc` is the only one that may be ungranted.
    if mounts[0].is_listable && inputs.grants.may_read_proc() {
        local_rules.push(JailLocalRule::Root);
    }
    if !is_brokered {
        let barriers = plan_rename_barriers(&mounts);
        mounts.extend(barriers);
    }
    (mounts, local_rules, tmpdir)
}

/// Whether a copy can stand in for a mount of `grant`. bwrap parses the mount table after each bind
/// mount, which takes several times as long as copying a small file.
fn is_copyable(grant: &Allowance) -> bool {
    // The host updates these in place when its network changes.
    let is_updated = ["hosts", "resolv.conf"].iter().any(|name| grant.path.ends_with(name));
    // A deny can cover another hard link, which the broker detects by the inode.
    let is_plain_file =
        grant.stat.is_some_and(|stat| stat.file_type.is_file() && !stat.has_hard_links());
    grant.source == Source::Baseline
        && grant.path.starts_with("/etc")
        && is_plain_file
        && !is_updated
}

/// Adds the jail's own `/`, `/proc`, `/dev` and temporary directories. Returns their Landlock rules
/// and the value of `TMPDIR`, if it must be set.
fn add_jail_local_mounts(
    seccomp: &SeccompConfig,
    inputs: &PlanInputs,
    entries: &mut Vec<(PathBuf, MountKind)>,
) -> (Vec<JailLocalRule>, Option<&'static str>) {
    let grants = inputs.grants;
    let mut add_entry = |target: &str, kind| entries.push((target.into(), kind));
    // The stage itself needs a `/proc`. Without a Landlock rule, the command cannot read it.
    add_entry("/", MountKind::SkeletonTmpfs);
    // Root could change the mode of an entry for the whole host, which Landlock does not restrict.
    // A Landlock rule on `/` would also apply to `/proc`.
    let is_writable = seccomp.writes_process_settings
        && !inputs.is_root
        && !inputs.effective_grants.region.rights("/".as_ref()).contains(Rights::WRITE);
    add_entry("/proc", MountKind::Proc { is_writable });
    add_entry("/dev", MountKind::Dev);
    let mut local_rules: Vec<_> =
        grants.may_read_proc().then_some(JailLocalRule::Proc).into_iter().collect();
    if grants.has_baseline()
        || inputs.effective_grants.list.iter().any(|grant| grant.path == Path::new(PTMX))
    {
        add_entry(PTS, MountKind::Devpts);
        add_entry(PTMX, MountKind::Symlink("pts/ptmx".into()));
        local_rules.push(JailLocalRule::Devpts);
    }
    if !grants.has_baseline() {
        return (local_rules, None);
    }

    for (name, target) in [
        ("/dev/fd", "/proc/self/fd"),
        ("/dev/stdin", "/proc/self/fd/0"),
        ("/dev/stdout", "/proc/self/fd/1"),
        ("/dev/stderr", "/proc/self/fd/2"),
    ] {
        add_entry(name, MountKind::Symlink(target.into()));
    }
    local_rules.push(JailLocalRule::Dev);

    let get_rights = |path: &str| inputs.effective_grants.region.rights(path.as_ref());
    let rights = grants.temp_dir_rights();
    if get_rights("/tmp").is_empty() {
        add_entry("/tmp", MountKind::WritableTmpfs);
        local_rules.push(JailLocalRule::Tmp(rights));
    }
    if !inputs.effective_grants.list.iter().any(|allowance| allowance.path == Path::new("/dev/shm"))
    {
        add_entry("/dev/shm", MountKind::WritableTmpfs);
        local_rules.push(JailLocalRule::Shm(rights));
    }
    let tmp_is_read_only =
        !get_rights("/tmp").is_empty() && !get_rights("/tmp").contains(Rights::WRITE);
    (local_rules, tmp_is_read_only.then_some("/dev/shm"))
}
