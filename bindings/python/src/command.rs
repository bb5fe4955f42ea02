//! A command with its descriptors, which is run, spawned or wrapped once.

use std::ffi::OsString;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Mutex;

use pinfold::{RunStatus, Stdio, Syntax, Wrapped};
use pinfold_bindings::{CommandOptions, invalid_input};
use pyo3::prelude::*;

use crate::call::{Failure, call_detached, lock};
use crate::checkpoint::Store;
use crate::child::{Child, RunningChild, Warnings};
use crate::communicate::{Completion, run_to_completion};
use crate::pipes::create_pipe;
use crate::sandbox::Sandbox;
use crate::sys::{duplicate_fd, is_inheritable};
use crate::value::{Json, OsText};

// The constants of `subprocess`.
const PIPE: RawFd = -1;
const STDOUT: RawFd = -2;
const DEVNULL: RawFd = -3;

/// A descriptor or a constant for each standard stream. `None` inherits it.
type Streams = [Option<RawFd>; 3];

type Variables = Vec<(OsString, OsString)>;

#[pyclass(frozen, module = "pinfold._native")]
pub struct Command(Mutex<Option<PreparedCommand>>);

pub struct PreparedCommand {
    command: pinfold::Command,
    /// This process's ends of the pipes for stdin, stdout and stderr.
    pipes: [Option<OwnedFd>; 3],
    is_explain_enabled: bool,
    pub warnings: Warnings,
}

impl PreparedCommand {
    /// Also closes this process's copies of the command's descriptors.
    pub fn spawn(mut self) -> Result<RunningChild, Failure> {
        let mut child = self.command.spawn()?;
        let [stdin, stdout, stderr] = self.pipes;
        child.stdin = stdin.map(Into::into);
        (child.stdout, child.stderr) = (stdout.map(Into::into), stderr.map(Into::into));
        Ok(RunningChild { child, is_explain_enabled: self.is_explain_enabled })
    }

    fn connect_streams(
        &mut self,
        py: Python<'_>,
        [stdin, stdout, stderr]: Streams,
    ) -> Result<(), Failure> {
        let mut create_stdio = |number: RawFd, stream| match stream {
            // If the process started without this stream, its number can be any file of Python's.
            None if !is_inheritable(number) => Ok(Stdio::null()),
            None => Ok(Stdio::inherit()),
            Some(PIPE) => {
                let (own_end, command_end) = create_pipe(py, number == 0)
                    .map_err(|error| Failure::from_io("create a pipe", error))?;
                self.pipes[number as usize] = Some(own_end);
                Ok(Stdio::from(command_end))
            }
            Some(DEVNULL) => Ok(Stdio::null()),
            Some(fd) => duplicate_for_command(fd).map(Stdio::from),
        };
        let output = match (stdout, stderr) {
            (None, Some(STDOUT)) if is_inheritable(1) => create_stdio(1, Some(1))?,
            _ => create_stdio(1, stdout)?,
        };
        let errors = if stderr == Some(STDOUT) { output.clone() } else { create_stdio(2, stderr)? };
        self.command.stdin(create_stdio(0, stdin)?).stdout(output).stderr(errors);
        Ok(())
    }
}

fn duplicate_for_command(fd: RawFd) -> Result<OwnedFd, Failure> {
    duplicate_fd(fd).map_err(|error| Failure::from_io(&format!("pass descriptor {fd}"), error))
}

impl Command {
    fn take(&self) -> Result<PreparedCommand, Failure> {
        Ok(lock(&self.0).take().ok_or_else(|| invalid_input("the command was already used"))?)
    }
}

#[pymethods]
impl Command {
    #[new]
    fn new(
        py: Python<'_>,
        sandbox: &Sandbox,
        args: Vec<OsText>,
        executable: Option<OsText>,
        options: Json,
        streams: Option<Streams>,
        pass_fds: Vec<RawFd>,
    ) -> Result<Command, Failure> {
        let options: CommandOptions = options.parse()?;
        let mut args = args.into_iter().map(|arg| arg.0);
        let arg0 = args.next().ok_or_else(|| invalid_input("`args` is empty"))?;
        let warnings = Warnings::default();
        let sandbox = sandbox.0.clone().on_notice(warnings.create_callback());
        let mut command = sandbox.command(executable.as_ref().map_or(&arg0, |path| &path.0));
        if executable.is_some() {
            command.arg0(arg0);
        }
        // The dispatch runs without the GIL, while another thread may assign to `os.environ`.
        options.apply(command.args(args).caller_env(std::env::vars_os()));
        // Validate these first: a duplicate could take the number of one that is closed.
        for &fd in pass_fds.iter().chain(streams.iter().flatten().flatten().filter(|&&fd| fd >= 0))
        {
            duplicate_for_command(fd)?;
        }
        for fd in pass_fds.into_iter().filter(|&fd| fd > 2) {
            command.fd(fd, duplicate_for_command(fd)?);
        }
        let is_explain_enabled = options.is_explain_enabled();
        let mut prepared =
            PreparedCommand { command, pipes: Default::default(), is_explain_enabled, warnings };
        streams.map(|streams| prepared.connect_streams(py, streams)).transpose()?;
        Ok(Command(Mutex::new(Some(prepared))))
    }

    fn run(&self, py: Python<'_>, input: &[u8]) -> PyResult<Completion> {
        run_to_completion(py, self.take()?, input)
    }

    fn spawn(&self, py: Python<'_>) -> PyResult<Child> {
        let prepared = self.take()?;
        let warnings = prepared.warnings.clone();
        call_detached(py, || Ok(Child::new(prepared.spawn()?, warnings)))
    }

    /// Closes the pipes of a command that will not be started.
    fn discard(&self) {
        lock(&self.0).take();
    }

    /// Returns the argv, and the variables to add to its environment.
    fn wrap(
        &self,
        py: Python<'_>,
        status_fd: Option<RawFd>,
        status_file: Option<OsText>,
        inherits_cwd: bool,
        pass_fds: Vec<RawFd>,
        store: Option<&Store>,
    ) -> PyResult<(Vec<OsString>, Variables)> {
        let prepared = self.take()?;
        call_detached(py, move || {
            let mut wrapped = prepared.command.wrap()?.syntax(Syntax::Python);
            wrapped = pass_fds.into_iter().fold(wrapped, Wrapped::pass_fd);
            if inherits_cwd {
                wrapped = wrapped.inherit_cwd();
            }
            if let Some(store) = store {
                wrapped = wrapped.checkpoint(&store.0);
            }
            if let Some(fd) = status_fd {
                wrapped = wrapped.status_fd(fd);
            }
            if let Some(path) = status_file {
                wrapped = wrapped.status_file(path.0);
            }
            Ok((wrapped.argv()?, wrapped.env().to_vec()))
        })
    }
}

#[pyfunction]
pub fn parse_run_status(py: Python<'_>, data: &[u8]) -> PyResult<Json> {
    call_detached(py, || Ok(Json(serde_json::json!(RunStatus::parse(data)?))))
}
