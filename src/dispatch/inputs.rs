//! The filesystem state that is read once per dispatch, and shared by every arm that is tried.

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, OFlags, fcntl_getfl};
use rustix::process::{Resource, getrlimit};

use super::CommandOptions;
use crate::access::{Access, Rights};
use crate::checkpoint::Recording;
use crate::error::{Context, HostError, PolicyError, Result};
use crate::escape::printable;
use crate::guard::Guard;
use crate::hint::{Hint, Remedy};
use crate::host::{Arm, Guarantee, GuaranteeTable, Host, PinnedProgram};
use crate::journal::Journal;
use crate::path::{
    DEV_NULL, FinalComponent, MountWatch, ResolutionTrace, Stat, join_nonempty, open_path_fd,
    read_fd_path, resolve_directory, resolve_path,
};
use crate::plan::{DenyPlan, Plan, PlanInputs, plan_denies};
use crate::policy::{Deny, Grants};
use crate::regate::{Admitted, EffectiveGrants, Notice, SharedFiles};

fn working_directory_error(message: impl Into<String>) -> PolicyError {
    PolicyError::new(message)
        .with_hint(Hint::new("use another working directory", Remedy::SetWorkingDirectory))
}

pub(crate) struct DispatchInputs<'a> {
    pub host: &'a Host,
    pub checkpoint: Option<&'a Recording>,
    pub admitted: Admitted,
    pub effective_grants: EffectiveGrants,
    pub deny_plan: DenyPlan,
    pub shared_files: SharedFiles,
    /// The real path of the working directory.
    pub cwd: PathBuf,
    /// The resolution traces of the working directory, the program and its interpreter.
    pub traces: Vec<ResolutionTrace>,
    explain: bool,
    /// The command has a process limit that no cgroup enforces.
    pub(super) limits_processes: bool,
    inherits_host_file: bool,
    console: Option<(PathBuf, Stat)>,
    dev_null: Stat,
    libraries: Vec<(PathBuf, Stat, ResolutionTrace)>,
}

impl<'a> DispatchInputs<'a> {
    pub(crate) fn new(
        host: &'a Host,
        journal: Option<&Journal>,
        checkpoint: Option<&'a Recording>,
        admitted: Admitted,
        cwd: Option<&Path>,
    ) -> Result<DispatchInputs<'a>> {
        let grants = &admitted.grants;
        let mut sandbox_denies: Vec<_> =
            journal.into_iter().flat_map(Journal::list_denies).collect();
        let store = checkpoint.map(Recording::store_directory);
        sandbox_denies.extend(Deny::for_checkpoint_stores(store));
        sandbox_denies.extend_from_slice(&host.overrides.extra_denies);
        let mut unwritable_ids = Vec::new();
        if admitted.has_write_grant() {
            let programs = list_sandbox_programs(host).map(|program| &program.path);
            let sandbox_files = programs.chain(host.extra_libraries(true)?);
            sandbox_denies.extend(sandbox_files.map(|path| Deny::for_sandbox_program(path)));
            // The kernel refuses writes to a running executable (`ETXTBSY`).
            unwritable_ids.extend(host.stage().map(|stage| stage.stat.id));
        }
        let (effective_grants, deny_plan) =
            plan_denies(&admitted, sandbox_denies, &unwritable_ids, || {
                host.mounts(MountWatch::current)
            })?;

        let anchor = grants.anchors().cwd.as_ref().map(|anchor| &anchor.real_path);

        let cwd = match cwd {
            Some(cwd) if cwd.is_absolute() => cwd.to_owned(),
            _ => {
                join_nonempty(anchor.map_err(working_directory_error)?, cwd.unwrap_or("".as_ref()))
            }
        };
        let resolved = resolve_directory(&cwd).path_context("enter the working directory", &cwd)?;

        let libraries = host.extra_libraries(grants.has_baseline())?.filter_map(|path| {
            let resolved = resolve_path(path, FinalComponent::Follow).ok()?;
            resolved.stat().copied().map(|stat| (resolved.real_path, stat, resolved.trace))
        });
        Ok(DispatchInputs {
            shared_files: SharedFiles::scan(&admitted.grants, &effective_grants)?,
            libraries: libraries.collect(),
            dev_null: Stat::of(host.dev_null()?).path_context("examine", DEV_NULL.as_ref())?,
            cwd: resolved.real_path,
            traces: vec![resolved.trace],
            console: None,
            explain: false,
            limits_processes: false,
            inherits_host_file: false,
            checkpoint,
            host,
            admitted,
            effective_grants,
            deny_plan,
        })
    }

    /// Rejects a denied working directory, which an arm without masks would enter. Also rejects a
    /// relative deny that appears to be meant for the working directory but is anchored elsewhere.
    pub(crate) fn check_cwd(&self) -> Result<()> {
        self.admitted.check_denies_against_cwd(&self.cwd)?;
        if !self
            .deny_plan
            .masks
            .iter()
            .any(|mask| !mask.writes_only && self.cwd.starts_with(&mask.real_path))
        {
            return Ok(());
        }
        let check_result = create_guard(self.host, &self.admitted.grants, None, self.checkpoint)?
            .check(Access::Read, &self.cwd);
        // An exception can exempt the working directory from the deny of an ancestor.
        if check_result.is_ok() {
            return Ok(());
        }
        let rule = check_result.err().and_then(|error| Some(format!(": {}", error.denial()?.rule)));
        let (cwd, rule) = (printable(&self.cwd), rule.unwrap_or_default());
        let message = format!("the working directory {cwd} is refused{rule}");
        Err(working_directory_error(message).into())
    }

    /// Adds the properties of a command that affect the plan.
    pub(super) fn add_command(&mut self, options: &CommandOptions, child_fds: &[BorrowedFd]) {
        self.explain = options.explain;
        self.find_console(child_fds);
        self.inspect_descriptors(child_fds);
    }

    /// Sets `inherits_host_file` if one of `fds` bypasses the jail's read-only mounts to an
    /// object that the command must not modify. Output files and terminals are exempt: the command
    /// controls them anyway.
    fn inspect_descriptors(&mut self, fds: &[BorrowedFd]) {
        let is_protected = |&fd: &BorrowedFd| {
            let Ok(stat) = Stat::of(fd) else { return true };
            let is_read_only =
                || fcntl_getfl(fd).is_ok_and(|flags| flags & OFlags::ACCMODE == OFlags::RDONLY);
            let is_writable =
                || read_fd_path(fd).is_ok_and(|path| self.rights(&path).contains(Rights::WRITE));
            match stat.file_type {
                FileType::Directory => true,
                FileType::RegularFile => stat.nlink > 0 && is_read_only() && !is_writable(),
                _ => stat.is_device() && !rustix::termios::isatty(fd),
            }
        };
        self.inherits_host_file = fds.iter().any(is_protected);
    }

    /// Sets `console` to the first of the standard streams that is a terminal with a path on the
    /// host.
    fn find_console(&mut self, child_fds: &[BorrowedFd]) {
        let find_terminal_path = |fd| {
            let path = read_fd_path(fd).ok().filter(|path| path != Path::new("/dev/ptmx"))?;
            let (stat, (_, path_stat)) = (Stat::of(fd).ok()?, open_path_fd(&path).ok()?);
            (stat.id == path_stat.id).then_some((path, stat))
        };
        let mut terminals = child_fds.iter().take(3).filter(|fd| rustix::termios::isatty(fd));
        self.console =
            terminals.find_map(find_terminal_path).filter(|_| self.admitted.grants.has_baseline());
    }

    pub(crate) fn create_plan(
        &self,
        arm: Arm,
        waived: &[Guarantee],
        allows_emulation: bool,
    ) -> Result<Plan, HostError> {
        crate::arm::require_arm_built(arm)?;
        let (kernel, grants) = (self.host.kernel(), &self.admitted.grants);
        let plan_inputs = PlanInputs {
            grants,
            effective_grants: &self.effective_grants,
            deny_plan: &self.deny_plan,
            traces: self.all_traces().collect(),
            cwd: &self.cwd,
            dev_null: self.dev_null,
            console: self.console.clone(),
            libraries: &self.libraries,
            explain: self.explain,
            limits_processes: self.limits_processes,
            has_checkpoint: self.checkpoint.is_some(),
            inherits_host_file: self.inherits_host_file,
            is_root: rustix::process::getuid().is_root(),
            has_file_size_limit: getrlimit(Resource::Fsize).current.is_some(),
            broker: kernel.broker.as_ref().copied(),
            has_pidfd_getfd: kernel.has_pidfd_getfd,
            allows_emulation,
            has_shared_files: !self.shared_files.is_empty(),
            can_create_in_root: self.rights("/".as_ref()).contains(Rights::WRITE)
                && rustix::fs::access("/", rustix::fs::Access::WRITE_OK).is_ok(),
        };
        Plan::new(GuaranteeTable::new(kernel, arm, waived), &plan_inputs)
    }

    pub(crate) fn all_traces(&self) -> impl Iterator<Item = &ResolutionTrace> {
        self.admitted.grants.traces().iter().chain(&self.admitted.traces).chain(&self.traces)
    }

    pub(crate) fn rights(&self, real_path: &Path) -> Rights {
        self.effective_grants.region.rights(real_path)
    }

    /// Returns the warnings to emit once the jail is ready.
    pub(crate) fn list_warnings(&self, plan: &Plan) -> Vec<Notice> {
        let grants = &self.effective_grants.list;
        let is_cwd_ungranted = self.rights(&self.cwd).is_empty()
            && !grants.iter().any(|grant| grant.path.starts_with(&self.cwd));
        let cwd_warning = is_cwd_ungranted.then(|| Notice::BareCwd(self.cwd.clone()));
        let writable_denied_executable =
            plan.denied_executables.iter().find(|path| self.rights(path).contains(Rights::WRITE));
        let exec_warning = writable_denied_executable.cloned().map(Notice::Fenced);
        self.effective_grants
            .notices
            .iter()
            .cloned()
            .chain(self.admitted.deny_warnings())
            .chain(cwd_warning)
            .chain(exec_warning)
            .collect()
    }
}

/// Creates a guard for `grants` that also protects the programs that build the jails.
pub(crate) fn create_guard(
    host: &Host,
    grants: &Grants,
    journal: Option<Journal>,
    checkpoint: Option<&Recording>,
) -> Result<Guard> {
    let program_ids: Vec<_> = list_sandbox_programs(host).map(|program| program.stat.id).collect();
    let checkpoint = checkpoint.map(|recording| recording.attach_guard(grants)).transpose()?;
    // A dispatch runs these programs by descriptor, but a wrapped command finds them by path.
    let program_denies = list_sandbox_programs(host)
        .filter(|_| host.wrapper().is_ok())
        .map(|program| Deny::for_sandbox_program(&program.path));
    Guard::build(grants, journal, &program_ids, program_denies.collect(), checkpoint)
}

/// Returns the stage's executable, bwrap and the wrapper, where they exist.
fn list_sandbox_programs(host: &Host) -> impl Iterator<Item = &PinnedProgram> {
    host.stage().into_iter().chain(host.bwrap()).chain(host.separate_wrapper())
}
