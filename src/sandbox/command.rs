//! The command builder.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::{OwnedFd, RawFd};
use std::path::Path;
use std::time::Duration;

use super::job_control::supervise_child;
use super::stdio::{CAPTURED, DefaultStdio, INHERITED, Stdio};
use super::{Child, Wrapped};
use crate::dispatch::{ChildFds, CommandOptions, DispatchConfig, PendingDispatch, start_run};
use crate::error::{PolicyError, Result};
use crate::regate::Admitted;
use crate::status::{ExitStatus, Output};
use crate::sys::spawn::ProcessGroup;

/// A resource limit for a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// Bytes of memory that the whole jail uses, including its private `/tmp` and `/dev/shm`. Past
    /// the limit, every process in the jail is killed.
    ///
    /// If the calling process is alone in a cgroup that a service manager has delegated to it, the
    /// first spawn with this limit or [`Limit::Processes`] moves it into a child of that cgroup.
    Memory(u64),
    /// Seconds of CPU time per process. At the limit it receives `SIGXCPU`, and one second later
    /// `SIGKILL`.
    CpuSeconds(u64),
    /// Concurrent processes and threads in the whole jail.
    Processes(u64),
    /// Maximum size in bytes of a written file. A write past it raises `SIGXFSZ`.
    FileSize(u64),
    /// Bytes of address space per process, including unused mappings. An allocation past it fails.
    AddressSpace(u64),
}

/// A builder for a command to run in a jail, like [`std::process::Command`]. Each spawn is a new
/// dispatch, with its own re-gate and its own jail.
#[derive(Clone, Debug)]
pub struct Command {
    config: DispatchConfig,
    pub(super) options: CommandOptions,
    descriptors: BTreeMap<RawFd, Stdio>,
}

impl Command {
    pub(super) fn new(config: DispatchConfig, program: OsString) -> Command {
        let options = CommandOptions { argv: vec![program], ..CommandOptions::default() };
        Command { config, options, descriptors: BTreeMap::new() }
    }

    /// Adds an argument.
    pub fn arg(&mut self, arg: impl AsRef<OsStr>) -> &mut Command {
        self.args([arg])
    }

    /// Adds arguments.
    pub fn args(&mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> &mut Command {
        self.options.argv.extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    /// Sets `argv[0]`, like [`CommandExt::arg0`](std::os::unix::process::CommandExt::arg0). It does
    /// not change which program is looked up and executed.
    pub fn arg0(&mut self, arg0: impl AsRef<OsStr>) -> &mut Command {
        self.options.arg0 = Some(arg0.as_ref().to_owned());
        self
    }

    /// Sets an environment variable, in addition to those that the policy passes.
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Command {
        self.options.env.insert(name.as_ref().to_owned(), Some(value.as_ref().to_owned()));
        self
    }

    /// Sets several environment variables.
    pub fn envs(
        &mut self,
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> &mut Command {
        variables.into_iter().fold(self, |command, (name, value)| command.env(name, value))
    }

    /// Removes an environment variable.
    pub fn env_remove(&mut self, name: impl AsRef<OsStr>) -> &mut Command {
        self.options.env.insert(name.as_ref().to_owned(), None);
        self
    }

    /// Removes every environment variable, including those that the policy passes.
    pub fn env_clear(&mut self) -> &mut Command {
        (self.options.env, self.options.clears_env) = (BTreeMap::new(), true);
        self
    }

    /// Makes the policy pass variables from `variables`, instead of from this process's environment
    /// at the time of the spawn. Use it if another thread may change that environment meanwhile.
    /// An entry that no environment could contain is ignored. A [wrapped](Command::wrap) command
    /// uses its wrapper's environment instead.
    pub fn caller_env(
        &mut self,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> &mut Command {
        let is_valid = |(name, value): &(OsString, OsString)| {
            let (name, value) = (name.as_encoded_bytes(), value.as_encoded_bytes());
            !name.contains(&b'=') && !name.contains(&0) && !value.contains(&0)
        };
        self.options.caller_env = Some(variables.into_iter().filter(is_valid).collect());
        self
    }

    /// Sets the working directory, without granting access to it. The default is the policy's
    /// `${cwd}`, against which a relative `dir` is also resolved.
    pub fn current_dir(&mut self, dir: impl AsRef<Path>) -> &mut Command {
        self.options.cwd = Some(dir.as_ref().to_owned());
        self
    }

    /// Sets standard input.
    pub fn stdin(&mut self, stdio: impl Into<Stdio>) -> &mut Command {
        self.set_fd(0, stdio.into())
    }

    /// Sets standard output.
    pub fn stdout(&mut self, stdio: impl Into<Stdio>) -> &mut Command {
        self.set_fd(1, stdio.into())
    }

    /// Sets standard error.
    pub fn stderr(&mut self, stdio: impl Into<Stdio>) -> &mut Command {
        self.set_fd(2, stdio.into())
    }

    /// Passes `fd` to the command as descriptor `number`. The command inherits only its standard
    /// streams and the descriptors passed this way.
    pub fn fd(&mut self, number: RawFd, fd: OwnedFd) -> &mut Command {
        self.set_fd(number, fd.into())
    }

    /// Uses `terminal`, the slave side of a pty, as the three standard streams and as the
    /// controlling terminal of a new session.
    pub fn terminal(&mut self, terminal: OwnedFd) -> &mut Command {
        self.options.group = ProcessGroup::Session;
        let terminal = Stdio::from(terminal);
        self.stdin(terminal.clone()).stdout(terminal.clone()).stderr(terminal)
    }

    /// Starts the command in a new process group, which becomes the foreground group of the
    /// terminal on its stdin, like a shell job. By default it is in the caller's process group.
    pub fn foreground(&mut self) -> &mut Command {
        self.options.group = ProcessGroup::Foreground;
        self
    }

    /// Makes a spawn permanently block every signal in the calling thread, for a caller that will
    /// [`relay`](Child::relay) them. They are blocked after the re-gate, which can be slow, and
    /// before any file is created or the command is started.
    pub fn block_signals(&mut self) -> &mut Command {
        self.options.blocks_signals = true;
        self
    }

    /// Kills every process in the jail once the command has run for `timeout`, even if the caller
    /// is not waiting.
    pub fn timeout(&mut self, timeout: Duration) -> &mut Command {
        self.options.timeout = Some(timeout);
        self
    }

    /// Sets a resource limit, which the command cannot raise.
    pub fn limit(&mut self, limit: Limit) -> &mut Command {
        let limits = &mut self.options.limits;
        match limit {
            Limit::Memory(bytes) => limits.memory = Some(bytes),
            Limit::AddressSpace(bytes) => limits.address_space = Some(bytes),
            Limit::CpuSeconds(seconds) => limits.cpu_seconds = Some(seconds),
            Limit::Processes(count) => limits.processes = Some(count),
            Limit::FileSize(bytes) => limits.file_size = Some(bytes),
        }
        self
    }

    /// Observes the command's system calls for [`Child::explanation`]. This slows the command, and
    /// grants no access.
    pub fn explain(&mut self, explain: bool) -> &mut Command {
        self.options.explain = explain;
        self
    }

    /// Starts the command. Standard streams that were not set are inherited.
    ///
    /// # Errors
    ///
    /// - [`Error::Refused`](crate::Error::Refused) if a grant fails the re-gate or the pin.
    /// - [`Error::Policy`](crate::Error::Policy) for an invalid option or a denied working
    ///   directory.
    /// - [`Error::Host`](crate::Error::Host) if no arm can enforce the policy on this host.
    /// - [`Error::NotFound`](crate::Error::NotFound) if the program does not exist.
    /// - [`Error::CannotRun`](crate::Error::CannotRun) if it cannot be executed.
    /// - [`Error::Os`](crate::Error::Os) if a system call or a journal write fails.
    pub fn spawn(&mut self) -> Result<Child> {
        self.start(None, INHERITED)
    }

    /// Runs the command and waits for it to exit.
    ///
    /// # Errors
    ///
    /// Those of [`spawn`](Command::spawn) and [`Child::wait`].
    pub fn status(&mut self) -> Result<ExitStatus> {
        self.spawn()?.wait()
    }

    /// Runs the command and waits for it to exit. By default stdin is `/dev/null`, and stdout and
    /// stderr are captured.
    ///
    /// # Errors
    ///
    /// Those of [`spawn`](Command::spawn) and [`Child::wait_with_output`].
    pub fn output(&mut self) -> Result<Output> {
        self.start(None, CAPTURED)?.wait_with_output()
    }

    /// Runs the command as this process's job, as `pinfold run` does: relays signals to it, stops
    /// when it stops, and passes it the terminal. Returns its status and the finished child. Every
    /// signal stays [blocked](Command::block_signals) in the calling thread.
    ///
    /// # Errors
    ///
    /// Those of [`spawn`](Command::spawn) and [`Child::wait`].
    pub fn supervise(&mut self) -> Result<(ExitStatus, Child)> {
        supervise_child(self)
    }

    /// Returns this command in a form that the caller spawns itself. It keeps the settings of the
    /// sandbox and of this builder, but not the [`on_notice`](super::Sandbox::on_notice) callback:
    /// warnings go to the status channel, or else to stderr.
    ///
    /// # Errors
    ///
    /// - [`Error::Policy`](crate::Error::Policy) for an invalid option, or for a setting that
    ///   cannot leave this process: a descriptor, [`explain`](Command::explain), a journal's sink
    ///   or a checkpoint recording.
    /// - [`Error::Host`](crate::Error::Host) if there is no [wrapper](super::Sandbox::wrapper).
    pub fn wrap(&self) -> Result<Wrapped> {
        if let Some(number) = self.descriptors.keys().next() {
            let message = format!("a command cannot be wrapped with its descriptor {number} set");
            let hint = "set the descriptor when spawning the wrapped command";
            return Err(PolicyError::new(message).with_hint(hint).into());
        }
        Wrapped::new(&self.config, &self.options)
    }

    /// Like [`spawn`](Command::spawn), for [`Sandbox::begin_dispatch`](super::Sandbox::begin_dispatch).
    /// Of this command's own sandbox, only the callback for warnings is used.
    #[doc(hidden)]
    pub fn spawn_pending(&mut self, mut pending: PendingDispatch) -> Result<Child> {
        pending.config.on_notice = self.config.on_notice.clone();
        self.start_with_dispatch(|| pending, INHERITED)
    }

    pub(crate) fn start(
        &self,
        admitted: Option<Admitted>,
        defaults: DefaultStdio,
    ) -> Result<Child> {
        self.start_with_dispatch(|| PendingDispatch::new(self.config.clone(), admitted), defaults)
    }

    fn start_with_dispatch(
        &self,
        begin_dispatch: impl FnOnce() -> PendingDispatch,
        defaults: DefaultStdio,
    ) -> Result<Child> {
        self.options.validate()?;
        let explicit = self.descriptors.iter().map(|(&number, stdio)| (number, stdio));
        let sources = (0..).zip(&defaults).chain(explicit);
        let child_fds = ChildFds::new(sources.map(|(number, stdio)| (number, &stdio.0)).collect())?;
        let pending = begin_dispatch();
        let config = pending.config.clone();
        let run = start_run(pending, &self.options, &child_fds)?;
        Ok(Child::new(config, run, child_fds.pipes))
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn is_explain_enabled(&self) -> bool {
        self.options.explain
    }

    fn set_fd(&mut self, number: RawFd, stdio: Stdio) -> &mut Command {
        self.descriptors.insert(number, stdio);
        self
    }
}
