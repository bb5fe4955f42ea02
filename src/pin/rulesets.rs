//! A jail's Landlock rulesets. They are created for each spawn, because the stage adds rules.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use landlock::{
    AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, Ruleset, RulesetAttr, Scope,
};
use rustix::fs::{Dir, OFlags, fcntl_getfl};
use rustix::io::Errno;

use crate::access::Rights;
use crate::error::{Context, Error, Result};
use crate::path::{Stat, open_no_symlinks, open_path_fd, open_path_fd_at, path_from_bytes};
use crate::plan::{GrantSplit, HandledAccess, JailLocalRule, PinSpec, Plan};
use crate::sys::landlock::add_rule;

#[derive(Default)]
pub(crate) struct Rulesets {
    /// The command's ruleset, or `None` if Landlock is waived.
    pub command: Option<OwnedFd>,
    /// The stage's ruleset, if it differs. The stage needs `/proc` even if the command is denied it,
    /// the parents of deferred outputs, and TCP if the broker connects for the command. An inline
    /// broker needs to write to `/proc`.
    pub stage: Option<OwnedFd>,
    /// An additional ruleset on the command that allows executing everything but the denied
    /// programs.
    pub exec_ruleset: Option<OwnedFd>,
}

pub(crate) fn create_ruleset(
    files: BitFlags<AccessFs>,
    scopes: BitFlags<Scope>,
    ports: BitFlags<AccessNet>,
) -> Result<OwnedFd> {
    let try_create = || {
        // By default the crate silently ignores access rights that the kernel does not support.
        let builder = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        let ruleset = builder.handle_access(files)?;
        let ruleset = if ports.is_empty() { ruleset } else { ruleset.handle_access(ports)? };
        if scopes.is_empty() { ruleset.create() } else { ruleset.scope(scopes)?.create() }
    };
    let to_error = |cause| Error::os("create a Landlock ruleset", cause);
    let ruleset = try_create()
        .map_err(|error| to_error(Errno::from_raw_os_error(*landlock::Errno::from(error))))?;
    Option::from(ruleset).ok_or_else(|| to_error(Errno::NOSYS))
}

/// Which main rulesets a jail has, and what they handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RulesetLayout {
    handled: HandledAccess,
    denies_tcp: bool,
    has_stage_ruleset: bool,
}

impl RulesetLayout {
    pub(super) fn for_plan(plan: &Plan) -> RulesetLayout {
        let denies_tcp = plan.seccomp.restricts_ip_sockets() && plan.guarantees.abi >= 4;
        let has_stage_ruleset = denies_tcp
            || plan.seccomp.has_inline_broker()
            || !plan.local_rules.contains(&JailLocalRule::Proc)
            || !plan.deferred.outputs.is_empty();
        RulesetLayout { handled: plan.handled, denies_tcp, has_stage_ruleset }
    }
}

impl Rulesets {
    pub(super) fn new(layout: RulesetLayout) -> Result<Rulesets> {
        let RulesetLayout { handled, denies_tcp, has_stage_ruleset } = layout;
        if handled.files().is_empty() {
            return Ok(Rulesets::default());
        }
        let create_main_ruleset = |ports| create_ruleset(handled.files(), handled.scopes(), ports);
        // No port gets a rule, so only the broker can bind or connect a TCP socket.
        let ports =
            if denies_tcp { AccessNet::BindTcp | AccessNet::ConnectTcp } else { BitFlags::EMPTY };
        Ok(Rulesets {
            command: Some(create_main_ruleset(ports)?),
            stage: has_stage_ruleset.then(|| create_main_ruleset(BitFlags::EMPTY)).transpose()?,
            exec_ruleset: None,
        })
    }

    pub(crate) fn list_command_layers(&self) -> Vec<BorrowedFd<'_>> {
        self.command.iter().chain(&self.exec_ruleset).map(AsFd::as_fd).collect()
    }

    /// The ruleset allows only paths that exist, so call this after creating the absent grants.
    pub(super) fn create_exec_ruleset(&mut self, denied_paths: &[PathBuf]) -> Result<()> {
        self.exec_ruleset =
            (!denied_paths.is_empty()).then(|| build_exec_ruleset(denied_paths)).transpose()?;
        Ok(())
    }

    /// Allows execution beneath a directory that was created after the exec ruleset.
    pub(crate) fn allow_exec_beneath(&self, directory: impl AsFd) -> rustix::io::Result<()> {
        self.exec_ruleset
            .iter()
            .try_for_each(|ruleset| add_rule(ruleset, &directory, AccessFs::Execute as u64))
    }

    pub(crate) fn allow(&self, object: impl AsFd, mask: u64) -> rustix::io::Result<()> {
        let mut rulesets = self.command.iter().chain(&self.stage).filter(|_| mask != 0);
        rulesets.try_for_each(|ruleset| add_rule(ruleset, &object, mask))
    }

    /// Grants `rights` on `root` except for devices. Landlock has no deny rules, so `root` itself
    /// can only be listed, and each of its entries except `/dev` gets a rule.
    pub(super) fn allow_all_but_devices(
        &self,
        root: &OwnedFd,
        rights: Rights,
        handled: &HandledAccess,
    ) -> rustix::io::Result<()> {
        self.allow(root, handled.read_dir_mask())?;
        self.allow_entries(root, "/".as_ref(), rights, handled, |_, _| true)
    }

    /// Grants the rights of `spec`, whose pin is `pin`, except on the paths that `split` denies. The
    /// rules cover only paths that exist, so call this after creating the absent grants.
    pub(super) fn allow_split_grant(
        &self,
        pin: &OwnedFd,
        spec: &PinSpec,
        split: &GrantSplit,
        handled: &HandledAccess,
    ) -> Result<()> {
        let action = "create Landlock rules for the entries of";
        self.allow(pin, handled.read_dir_mask()).path_context(action, &spec.path)?;
        let open = |path: &Path| {
            let relative = Path::new(".").join(path.strip_prefix(&spec.path).ok()?);
            match open_path_fd_at(pin, &relative) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => None,
                result => Some(result.path_context(action, path)),
            }
        };
        // An ancestor that the host renames meanwhile must not get a rule under its new name.
        let ancestors = split.directories.iter().filter_map(|path| open(path));
        let ancestor_ids: foldhash::HashSet<_> =
            ancestors.map(|result| result.map(|(_, stat)| stat.id)).collect::<Result<_>>()?;
        let is_allowed = |path: &Path, stat: &Stat| {
            !ancestor_ids.contains(&stat.id) && !split.excludes(path, stat)
        };
        for path in &split.directories {
            if let Some((directory, _)) = open(path).transpose()? {
                self.allow_entries(&directory, path, spec.rights, handled, is_allowed)
                    .path_context(action, path)?;
            }
        }
        Ok(())
    }

    /// Grants `rights` on each entry of `directory` that `filter` accepts, except for devices. `path`
    /// is the directory's real path.
    fn allow_entries(
        &self,
        directory: &OwnedFd,
        path: &Path,
        rights: Rights,
        handled: &HandledAccess,
        filter: impl Fn(&Path, &Stat) -> bool,
    ) -> rustix::io::Result<()> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY;
        for entry in Dir::new(open_no_symlinks(directory, ".".as_ref(), flags)?)? {
            let entry = entry?;
            let name = path_from_bytes(match entry.file_name().to_bytes() {
                b"." | b".." => continue,
                b"dev" if path == Path::new("/") => b"dev/shm",
                name => name,
            });
            match open_path_fd_at(directory, name) {
                Ok((_, stat)) if stat.is_device() || !filter(&path.join(name), &stat) => {}
                Ok((path_fd, stat)) => {
                    self.allow(path_fd, handled.mask(rights, stat.file_type.is_dir()))?
                }
                Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => return Err(errno),
                // It is a symlink, has been removed, or is a mount whose server is unreachable.
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Adds a rule for the file behind `fd`, because opening a path such as `/dev/stdout` reopens
    /// it.
    pub(super) fn allow_reopening(&self, fd: BorrowedFd, handled: &HandledAccess) -> Result<()> {
        let allow = || {
            let (flags, stat) = (fcntl_getfl(fd)?, Stat::of(fd)?);
            let rights = match flags & (OFlags::ACCMODE | OFlags::PATH) {
                _ if stat.file_type.is_dir() => return Ok(()),
                _ if stat.is_device() && rustix::termios::isatty(fd) => Rights::DEVICE,
                OFlags::RDONLY => Rights::READ,
                OFlags::WRONLY => Rights::WRITE,
                OFlags::RDWR => Rights::READ | Rights::WRITE,
                _ => return Ok(()),
            };
            match self.allow(fd, handled.mask(rights, false)) {
                // A pipe or a socket is on no filesystem that Landlock governs.
                Err(Errno::BADFD) => Ok(()),
                result => result,
            }
        };
        allow().context("create a Landlock rule for a descriptor")
    }
}

/// Landlock has no deny rules, so this allows every sibling of each of `denied_paths` and of their
/// ancestors.
fn build_exec_ruleset(denied_paths: &[PathBuf]) -> Result<OwnedFd> {
    let ruleset =
        create_ruleset(AccessFs::Execute | AccessFs::Refer, BitFlags::EMPTY, BitFlags::EMPTY)?;
    let denied_ids =
        denied_paths.iter().flat_map(|path| open_path_fd(path)).map(|(_, stat)| stat.id);
    let denied_ids: foldhash::HashSet<_> = denied_ids.collect();
    let allow = |path: &Path, right: AccessFs| match open_path_fd(path) {
        // Rules apply to inodes, so a rule on a hard link would allow the denied path too.
        Ok((_, stat)) if denied_ids.contains(&stat.id) => Ok(()),
        Ok((path_fd, _)) => add_rule(&ruleset, path_fd, right as u64)
            .path_context("create a Landlock rule for", path),
        Err(Errno::LOOP | Errno::NOENT | Errno::ACCESS) => Ok(()),
        Err(errno) => Err(errno).path_context("pin", path),
    };
    allow("/".as_ref(), AccessFs::Refer)?;
    let denied: BTreeSet<&Path> = denied_paths.iter().map(PathBuf::as_path).collect();
    let denied_and_ancestors: BTreeSet<&Path> =
        denied_paths.iter().flat_map(|path| path.ancestors()).collect();
    for directory in denied_and_ancestors
        .iter()
        .filter(|directory| !directory.ancestors().any(|ancestor| denied.contains(ancestor)))
    {
        for entry in std::fs::read_dir(directory).into_iter().flatten().flatten() {
            if !denied_and_ancestors.contains(&*entry.path()) {
                allow(&entry.path(), AccessFs::Execute)?;
            }
        }
    }
    Ok(ruleset)
}
