//! Turns a jailed command into an ordinary one, which the engine spawns itself.

mod request;
mod wrapper;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::fcntl_dupfd_cloexec;
pub use wrapper::init_wrapper;

use self::request::{
    Request, StatusTarget, StoreSettings, VariableSource, Variables, WRAPPER_FLAG,
    format_fd_argument,
};
use super::StatusReader;
use super::status_channel::{create_status_deny, resolve_status_path};
use crate::checkpoint::Store;
use crate::dispatch::{CommandOptions, DispatchConfig};
use crate::error::{Context, HostError, PolicyError, Result};
use crate::escape::printable;
use crate::hint::Syntax;
use crate::host::{Host, HostOverrides};
use crate::journal::JournalLocation;
use crate::path::{Stat, join_nonempty};
use crate::policy::{Deny, Grants};
use crate::sys::spawn::pass_fd;

/// Half of what `execve` accepts for the argv and the environment, with the default stack limit.
const MAX_INLINE_BYTES: usize = 1 << 20;

/// A command that runs in a jail when the engine spawns it, from [`Sandbox::wrap`] or
/// [`Command::wrap`](crate::Command::wrap).
///
/// The spawned process, the *wrapper*, performs the dispatch: it runs the re-gate on the frozen
/// paths, pins them, relays signals and exits as `pinfold run` does. Killing it kills the jail.
/// Its environment is the one from which the policy passes variables.
///
/// [`Sandbox::wrap`]: crate::Sandbox::wrap
#[derive(Clone, Debug)]
#[must_use]
pub struct Wrapped {
    wrapper: PathBuf,
    /// Its variables are inline.
    request: Request,
    /// The encoded variables, if one of them has a value.
    env: Vec<(OsString, OsString)>,
    command_argv: Vec<OsString>,
    cwd: Option<PathBuf>,
    status: StatusTarget,
}

impl Wrapped {
    pub(super) fn new(config: &DispatchConfig, options: &CommandOptions) -> Result<Wrapped> {
        // No field is elided, so that a new setting does not compile until it is handled here.
        let DispatchConfig {
            grants,
            arm,
            waived,
            allows_emulation,
            journal,
            checkpoint,
            host,
            stage_pool: _,
            on_notice: _,
            on_step: _,
        } = config;
        options.validate()?;
        if checkpoint.is_some() {
            let message = "a wrapped command cannot share the sandbox's checkpoint recording";
            let hint = "give the wrapped command a checkpoint store, or run it without wrapping";
            return Err(PolicyError::new(message).with_hint(hint).into());
        }
        if options.explain {
            return Err(PolicyError::new("a wrapped command cannot return an explanation").into());
        }
        let cwd = get_working_directory(grants, options);
        let mut options = options.clone();
        let command_argv = std::mem::take(&mut options.argv);
        let command = std::mem::take(&mut options.env);
        let has_values = grants.has_variable_values() || command.values().any(Option::is_some);
        let variables = Variables { policy: grants.encode_variables(), command };
        let env = if has_values { variables.to_environment()? } else { Vec::new() };
        let request = Request {
            rules: grants.encode_rules(),
            variables: VariableSource::Inline(variables),
            arm: *arm,
            waived: waived.clone(),
            allows_emulation: *allows_emulation,
            overrides: resolve_overrides(host)?,
            journal: journal.as_ref().map(JournalLocation::of).transpose()?,
            store: None,
            options,
            inherits_cwd: false,
            passed_fds: Vec::new(),
            syntax: Syntax::Rust,
        };
        let wrapper = find_wrapper_path(host)?;
        Ok(Wrapped { wrapper, request, env, command_argv, cwd, status: StatusTarget::None })
    }

    /// Writes the [`RunStatus`](crate::RunStatus) to the descriptor `number`, which the engine
    /// must pass to the wrapper.
    pub fn status_fd(self, number: RawFd) -> Wrapped {
        Wrapped { status: StatusTarget::Fd(number), ..self }
    }

    /// Writes the [`RunStatus`](crate::RunStatus) to the file `path`. The command cannot change
    /// it, even inside a write grant.
    pub fn status_file(mut self, path: impl Into<PathBuf>) -> Wrapped {
        let path = path.into();
        // If this fails, so does the resolution of `path` for the argv.
        let path = std::path::absolute(&path).unwrap_or(path);
        self.request.overrides.extra_denies.push(create_status_deny(&path, true));
        Wrapped { status: StatusTarget::File(path), ..self }
    }

    /// Passes the wrapper's descriptor `number` on to the command, which otherwise inherits only
    /// the standard streams.
    pub fn pass_fd(mut self, number: RawFd) -> Wrapped {
        self.request.passed_fds.push(number);
        self
    }

    /// Starts the command in the wrapper's working directory. The policy's `${cwd}` is unchanged.
    pub fn inherit_cwd(mut self) -> Wrapped {
        self.request.inherits_cwd = true;
        self
    }

    /// Records each run as a new checkpoint in `store`. The status has its id.
    pub fn checkpoint(mut self, store: &Store) -> Wrapped {
        let (directory, max_size, retention) = (store.directory(), store.max_size, store.retention);
        let directory = std::path::absolute(directory).unwrap_or_else(|_| directory.into());
        self.request.store = Some(StoreSettings { directory, max_size, retention });
        self
    }

    /// Sets the syntax of the wrapper's hints. The default is [`Syntax::Rust`].
    pub fn syntax(mut self, syntax: Syntax) -> Wrapped {
        self.request.syntax = syntax;
        self
    }

    /// Returns the argv to spawn, with [`env`](Wrapped::env) added to its environment. It needs no
    /// descriptor and no temporary file, and contains no variable's value.
    ///
    /// # Errors
    ///
    /// - [`Error::Policy`](crate::Error::Policy) if the encoded policy exceeds 1 MiB.
    /// - [`Error::Os`](crate::Error::Os) if the status file's directory cannot be resolved.
    pub fn argv(&self) -> Result<Vec<OsString>> {
        self.build_argv(self.encode_inline()?)
    }

    /// Returns the variables to add to the environment of [`argv`](Wrapped::argv). It is empty
    /// unless the policy, one of its profiles or the command sets a variable's value.
    pub fn env(&self) -> &[(OsString, OsString)] {
        &self.env
    }

    /// Returns an argv, and a descriptor that the engine must pass to it as `number`. The policy
    /// and the variables are in the descriptor, so there is no size limit and no
    /// [`env`](Wrapped::env) is needed.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if the descriptor cannot be created, or the status file's
    /// directory cannot be resolved.
    pub fn argv_with_fd(&self, number: RawFd) -> Result<(Vec<OsString>, OwnedFd)> {
        Ok((self.build_argv(vec![format_fd_argument(number)])?, self.create_request_fd()?))
    }

    /// Returns a command with the [`argv`](Wrapped::argv), the [`env`](Wrapped::env) and the
    /// working directory. The engine may add arguments, and change the standard streams and the
    /// working directory. A policy that is too large for an argv is passed in a descriptor.
    ///
    /// # Errors
    ///
    /// Those of [`argv_with_fd`](Wrapped::argv_with_fd).
    pub fn into_command(mut self) -> Result<std::process::Command> {
        self.cwd = self.cwd.filter(|_| !self.request.inherits_cwd);
        self.request.inherits_cwd |= self.cwd.is_some();
        let mut command = std::process::Command::new(&self.wrapper);
        if let Some(cwd) = &self.cwd {
            command.current_dir(cwd);
        }
        let request_arguments = match self.encode_inline() {
            Ok(arguments) => {
                command.envs(self.env.clone());
                arguments
            }
            Err(_) => {
                let fd = self.duplicate_above_passed_fds(self.create_request_fd()?)?;
                let arguments = vec![format_fd_argument(fd.as_raw_fd())];
                pass_fd(&mut command, fd);
                arguments
            }
        };
        command.args(&self.build_argv(request_arguments)?[1..]);
        Ok(command)
    }

    /// Like [`into_command`](Wrapped::into_command), with a status channel that has no path.
    ///
    /// # Errors
    ///
    /// Those of [`argv_with_fd`](Wrapped::argv_with_fd).
    pub fn into_command_with_status(self) -> Result<(std::process::Command, StatusReader)> {
        let reader = StatusReader::new().context("create the status channel")?;
        let fd = self.duplicate_above_passed_fds(&reader.0)?;
        let mut command = self.status_fd(fd.as_raw_fd()).into_command()?;
        pass_fd(&mut command, fd);
        Ok((command, reader))
    }

    /// The engine will place its own descriptors at their numbers, which would replace `fd`.
    fn duplicate_above_passed_fds(&self, fd: impl std::os::fd::AsFd) -> Result<OwnedFd> {
        let status_fd = if let StatusTarget::Fd(number) = self.status { number } else { 0 };
        let highest = self.request.passed_fds.iter().copied().fold(status_fd.max(2), RawFd::max);
        fcntl_dupfd_cloexec(fd, highest.saturating_add(1)).context("duplicate a descriptor")
    }

    fn encode_inline(&self) -> Result<Vec<OsString>, PolicyError> {
        let mut request = self.request.clone();
        if !self.env.is_empty() {
            let names = self.env.iter().map(|(name, _)| name.clone());
            request.variables = VariableSource::Environment(names.collect());
        }
        let arguments = request.to_arguments();
        let chunks = arguments.iter().chain(self.env.iter().map(|(_, value)| value));
        let byte_count: usize = chunks.map(|chunk| chunk.len()).sum();
        if byte_count > MAX_INLINE_BYTES {
            let message = format!(
                "the policy takes {byte_count} bytes in an argv, past the limit of {MAX_INLINE_BYTES}"
            );
            return Err(PolicyError::new(message).with_hint("pass the policy in a descriptor"));
        }
        Ok(arguments)
    }

    fn create_request_fd(&self) -> Result<OwnedFd> {
        let create = || -> io::Result<OwnedFd> {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let mut file = File::from(memfd_create("pinfold-policy", flags)?);
            file.write_all(&self.request.encode())?;
            fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK)?;
            Ok(file.into())
        };
        create().context("create the policy's descriptor")
    }

    fn build_argv(&self, request_arguments: Vec<OsString>) -> Result<Vec<OsString>> {
        let status = match &self.status {
            StatusTarget::File(path) => StatusTarget::File(resolve_status_path(path)?),
            other => other.clone(),
        };
        let mut argv = vec![self.wrapper.clone().into(), WRAPPER_FLAG.into(), status.to_argument()];
        argv.extend(request_arguments);
        argv.push("--".into());
        argv.extend_from_slice(&self.command_argv);
        Ok(argv)
    }
}

/// Returns the directory in which a command with `options` starts, if it is known.
fn get_working_directory(grants: &Grants, options: &CommandOptions) -> Option<PathBuf> {
    let directory = options.cwd.as_deref().unwrap_or(Path::new(""));
    match &grants.anchors().cwd {
        _ if directory.is_absolute() => Some(directory.into()),
        Ok(anchor) => Some(join_nonempty(&anchor.real_path, directory)),
        Err(_) => None,
    }
}

fn find_wrapper_path(host: &Host) -> Result<PathBuf> {
    let wrapper = host.wrapper()?;
    if !Stat::at(CWD, &wrapper.path).is_ok_and(|stat| stat.id == wrapper.stat.id) {
        let cause = format!("the wrapper {} was replaced or removed", printable(&wrapper.path));
        return Err(HostError::new(cause, "restart the engine").into());
    }
    Ok(wrapper.path.clone())
}

/// Returns the overrides with absolute paths, and with the denies that depend on this process.
fn resolve_overrides(host: &Host) -> Result<HostOverrides> {
    let mut overrides = HostOverrides { wrapper: None, ..host.overrides.clone() };
    if let Some(helper) = &mut overrides.helper {
        helper.clone_from(&host.stage()?.path);
    } else if let Ok(stage) = host.stage()
        && stage.stat.id != host.wrapper()?.stat.id
    {
        overrides.extra_denies.push(Deny::for_sandbox_program(&stage.path));
    }
    if let Some(bwrap) = &mut overrides.bwrap {
        *bwrap = match host.bwrap() {
            Ok(program) => program.path.clone(),
            Err(_) => std::path::absolute(&bwrap).path_context("resolve", bwrap)?,
        };
    }
    // The store's location depends on the environment, and the wrapper's may differ.
    overrides.extra_denies.extend(Deny::for_checkpoint_stores(None));
    Ok(overrides)
}
