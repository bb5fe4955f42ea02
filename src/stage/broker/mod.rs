//! The broker: it checks and performs the system calls that Landlock and mounts cannot restrict.
//!
//! It runs in the stage, with no capability and under the jail's Landlock ruleset. It
//! copies a system call's arguments once, checks the object that they resolve to, and operates on
//! that descriptor. It lets a system call continue only if its register arguments determine the
//! result, or if another layer enforces the rule.

mod attributes;
mod caller;
mod checkpoint;
mod copy_on_write;
mod entries;
mod event_queue;
mod git_files;
mod held_sockets;
mod inline;
mod mounts;
mod nested_rulesets;
mod observe;
mod open;
mod open_flags;
mod output_table;
mod outputs;
mod private_files;
mod process_settings;
mod procfs;
mod ptys;
mod run_home;
mod socket_names;
mod sockets;
mod tasks;
mod workers;
mod xattrs;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::io::Errno;

use self::caller::Caller;
pub(super) use self::checkpoint::CheckpointClient;
use self::entries::DirectoryLock;
use self::event_queue::EventQueue;
pub(super) use self::inline::{InlineBroker, InlineSetup};
use self::output_table::OutputTable;
use self::outputs::{Outputs, Route};
pub(super) use self::private_files::PrivateFiles;
#[cfg(fuzzing)]
pub(crate) use self::sockets::parse_memory;
use self::workers::start_workers;
use super::network::{HeldSockets, Interceptor};
use super::outputs::OutputSetup;
use crate::checker::{AccessChecker, CheckError, GitRules, Operation};
use crate::error::Context;
use crate::plan::{BrokerFeatures, SeccompConfig};
use crate::protocol::{BrokerJob, Channel, StageFailure};
use crate::seccomp::{
    AttrChange, PathArg, Syscall, TrappedSyscall, classify_syscall, is_unmapped_group, traps_umask,
};
use crate::sys::seccomp::{Listener, Notification};

pub(super) struct Broker {
    pub events: EventQueue,
    seccomp: SeccompConfig,
    /// Checks denies only. Landlock enforces the grants on what the broker opens and creates.
    deny_checker: AccessChecker,
    /// Checks the grants, for operations that Landlock does not restrict.
    grant_checker: AccessChecker,
    outputs: Option<Outputs>,
    copy_on_write: copy_on_write::CopyOnWrite,
    staged_files: git_files::StagedFiles,
    procfs: procfs::Procfs,
    may_read_proc: bool,
    jail_mounts: mounts::JailMounts,
    directory_lock: DirectoryLock,
    sockets: sockets::Sockets,
    interceptor: Option<Interceptor>,
    held_sockets: Mutex<HeldSockets>,
    private_files: PrivateFiles,
    task_limiter: tasks::TaskLimiter,
    started: AtomicBool,
}

/// The response to a system call that does not fail.
enum Reply {
    Done,
    /// A return value other than 0.
    Value(i32),
    File {
        file: OwnedFd,
        cloexec: bool,
    },
    /// The kernel performs the system call.
    Continue,
}

type Outcome = Result<Reply, CheckError>;

/// A panic terminates the stage, so poisoned state is never used.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Broker {
    pub(super) fn new(
        job: BrokerJob,
        output_setup: Option<OutputSetup>,
        checkpoint: Option<CheckpointClient>,
        interceptor: Option<Interceptor>,
        private_files: PrivateFiles,
        seccomp: SeccompConfig,
    ) -> Result<Arc<Broker>, StageFailure> {
        let git = job.git_layout.map(|layout| {
            let private_directories = job.private_directories.into_iter().map(Into::into).collect();
            GitRules::new(layout, [job.region.clone()].into(), private_directories).map(Arc::new)
        });
        let git = git.transpose().context("open the work tree")?;
        let (outputs, bounds) = output_setup
            .map(|OutputSetup { outputs, parents, mounter, bounds }| {
                let denies = AccessChecker {
                    denies: job.denies.clone().into_deny_set(),
                    git: git.clone(),
                    ..AccessChecker::default()
                };
                (Outputs { table: OutputTable::new(outputs, parents, mounter), denies }, bounds)
            })
            .unzip();
        let denies = job.denies.into_deny_set();
        for denies in denies.iter().chain(outputs.iter().flat_map(|outputs| &outputs.denies.denies))
        {
            // Resolves each deny now, before the command can remove search permission from an
            // ancestor.
            denies.view().context("resolve the denies")?;
        }
        Ok(Arc::new(Broker {
            events: EventQueue::new().context("create the broker's event queue")?,
            seccomp,
            deny_checker: AccessChecker {
                denies,
                bounds,
                git,
                checkpoint: checkpoint.map(|client| Arc::new(client) as _),
                ..AccessChecker::default()
            },
            outputs,
            grant_checker: AccessChecker {
                layers: [job.region].into(),
                ..AccessChecker::default()
            },
            copy_on_write: copy_on_write::CopyOnWrite::new(job.shared_files),
            staged_files: git_files::StagedFiles::default(),
            procfs: procfs::Procfs::open().context("find the broker in /proc")?,
            may_read_proc: job.may_read_proc,
            jail_mounts: mounts::JailMounts::default(),
            directory_lock: DirectoryLock::new(traps_umask(&seccomp)),
            sockets: sockets::Sockets::new(job.sockets),
            interceptor,
            held_sockets: Mutex::default(),
            private_files,
            task_limiter: tasks::TaskLimiter::new(job.max_processes),
            started: AtomicBool::new(false),
        }))
    }

    /// Starts the broker's threads, which receive the seccomp listener from `listener_receiver`.
    pub(super) fn start(self: &Arc<Self>, listener_receiver: Channel) -> Result<(), StageFailure> {
        Ok(start_workers(self.clone(), listener_receiver).context("start the broker")?)
    }

    /// Must be called before the command is spawned.
    pub(super) fn set_initial_umask(&self, umask: u32) {
        self.directory_lock.initial_umask.store(umask, SeqCst);
    }

    /// Records that the command's program has been executed.
    pub(super) fn mark_started(&self) {
        self.started.store(true, SeqCst);
    }

    fn has_feature(&self, features: BrokerFeatures) -> bool {
        self.seccomp.features.intersects(features)
    }

    /// Handles a notification and responds, unless a signal interrupted it before it had any
    /// effect.
    fn handle_notification(
        &self,
        listener: &Listener,
        notification: &Notification,
    ) -> Result<(), Interrupted> {
        let (id, caller) = (notification.id, Caller::new(listener, notification, &self.procfs));
        let trapped =
            classify_syscall(&self.seccomp, notification.number.into(), notification.args);
        let outcome = trapped
            .map_or(Err(Errno::NOSYS.into()), |trapped| self.handle_syscall(&caller, trapped));
        let result = match outcome {
            Ok(Reply::Done) => Ok(0),
            Ok(Reply::Value(value)) => Ok(value),
            // The broker's descriptor is closed before the response. It would delay a FIFO's end of
            // file, keep a lock held, and cause `ETXTBSY` for a newly written program.
            Ok(Reply::File { file, cloexec }) => listener.add_fd(id, file.as_fd(), cloexec),
            Ok(Reply::Continue) => {
                let _ = listener.send_continue(id);
                return Ok(());
            }
            Err(CheckError::Os(Errno::INTR)) => return Err(Interrupted),
            Err(CheckError::Os(errno)) => Err(errno),
            Err(CheckError::Other(error)) => {
                error.denial().into_iter().for_each(|denial| self.events.push_denial(denial));
                Err(Errno::ACCESS)
            }
        };
        // This fails only if the caller has died.
        let _ = listener.send_result(id, result.map(i64::from).map_err(Errno::raw_os_error));
        Ok(())
    }

    fn handle_syscall(&self, caller: &Caller, trapped: TrappedSyscall) -> Outcome {
        self.store_closed_files();
        let may_create_entry = git_files::may_create_entry(trapped.syscall);
        let _lock = may_create_entry.then(|| self.deny_checker.lock_project()).transpose()?;
        let TrappedSyscall { syscall, may_use_output, may_be_private, mut is_enforced } = trapped;
        // This precedes the observation, which must see the substituted paths.
        if may_be_private {
            match self.route_private_syscall(caller, syscall, is_enforced)? {
                Route::Completed(reply) => return Ok(reply),
                Route::Perform => is_enforced = true,
                Route::Unrelated => {}
            }
        }
        if may_use_output {
            self.substitute_home_entries(caller, syscall);
        }
        if self.has_feature(BrokerFeatures::EXPLAIN) {
            self.observe_syscall(caller, syscall);
            // The base filter has left this refusal to the broker.
            if let Syscall::SetAttr { change: AttrChange::Owner(_, gid), .. } = syscall
                && self.seccomp.has_namespaces
                && is_unmapped_group(gid)
            {
                return Err(Errno::PERM.into());
            }
        }
        let route = if may_use_output {
            self.route_output_syscall(caller, syscall)?
        } else {
            Route::Unrelated
        };
        match route {
            Route::Completed(reply) => return Ok(reply),
            Route::Unrelated if !is_enforced => return Ok(Reply::Continue),
            Route::Unrelated | Route::Perform => {}
        }
        if let Some(result) = self.handle_held_socket(caller, syscall) {
            return Ok(result?);
        }
        match syscall {
            Syscall::Open { path_arg, flags, mode } => self.open(caller, path_arg, flags, mode),
            Syscall::Mkdir { path_arg, mode } => self.mkdir(caller, path_arg, mode),
            Syscall::Mknod { path_arg, mode, device } => self.mknod(caller, path_arg, mode, device),
            Syscall::Symlink { target, path_arg } => self.symlink(caller, target, path_arg),
            Syscall::Link { from, to } => self.link(caller, from, to),
            Syscall::Rename { from, to, flags } => self.rename(caller, from, to, flags),
            Syscall::Unlink { path_arg, flags } => self.unlink(caller, path_arg, flags),
            Syscall::Truncate { path_arg, length } => self.truncate(caller, path_arg, length),
            Syscall::SetAttr { path_arg, change } => self.set_attr(caller, path_arg, change),
            Syscall::Bind { socket, address, length } => self.bind(caller, socket, address, length),
            Syscall::Connect { socket, address, length } => {
                self.connect(caller, socket, address, length)
            }
            Syscall::Exec { path_arg } => {
                self.precheck_and_continue(caller, path_arg, Operation::Exec)
            }
            Syscall::Chdir { path_arg } => {
                self.precheck_and_continue(caller, path_arg, Operation::Read)
            }
            Syscall::Listen { socket, backlog } => self.listen(caller, socket, backlog),
            Syscall::Socket { flags, .. } => self.create_socket(flags),
            Syscall::Signal { target, signal } => tasks::handle_signal(caller, target, signal),
            Syscall::Schedule { target } => tasks::handle_signal(caller, target, None),
            Syscall::AsyncRequest { fd, request } => tasks::set_async(caller, fd, request),
            Syscall::SocketName { socket, is_peer, pointers } => {
                Ok(self.get_socket_name(caller, socket, is_peer, pointers))
            }
            Syscall::GetXattr { path_arg, args } => self.get_xattr(caller, path_arg, args),
            Syscall::RestrictSelf => caller.mark_own_ruleset(),
            Syscall::OpenPtySlave { .. } => Ok(Reply::Continue),
            Syscall::Fork => self.task_limiter.check_fork(caller),
            Syscall::Umask { mask } => {
                self.directory_lock.record_umask(mask);
                Ok(Reply::Continue)
            }
            Syscall::Stat { .. } | Syscall::SendTo { .. } => Ok(Reply::Continue),
            Syscall::Restricted { errno, .. } => Err(errno.into()),
        }
    }

    /// Checks a system call that only the kernel can perform. Another thread can modify the path
    /// before the kernel reads it (TOCTOU), so Landlock or a mask must enforce the deny.
    fn precheck_and_continue(
        &self,
        caller: &Caller,
        path_arg: PathArg,
        operation: Operation,
    ) -> Outcome {
        match caller.resolve_object(path_arg) {
            Ok(resolved) => self.deny_checker.check(operation, &resolved)?,
            // Until its first exec the command shares the stage's memory, which is non-dumpable.
            Err(_) if !self.started.load(SeqCst) => {}
            Err(errno) => return Err(errno.into()),
        }
        Ok(Reply::Continue)
    }
}

struct Interrupted;
