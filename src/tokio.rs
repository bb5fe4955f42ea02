//! An asynchronous API for Tokio, like [`tokio::process`].
//!
//! Filesystem access and blocking waits run on the blocking thread pool, so spawning is `async`.
//! Every future is cancel safe. The runtime must have its I/O driver enabled.
//!
//! ```no_run
//! # async fn build(sandbox: &pinfold::Sandbox) -> pinfold::Result<()> {
//! let output = pinfold::tokio::Command::new(sandbox, "make").arg("all").output().await?;
//! # Ok(()) }
//! ```

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::path::Path;
use std::time::Duration;

use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{ChildStderr, ChildStdin, ChildStdout};
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::oneshot::{self};

use crate::arm::JailController;
use crate::error::{Context, Result};
use crate::sandbox::{CAPTURED, DefaultStdio, INHERITED};
use crate::{ExitStatus, Explanation, Limit, Output, Sandbox, Stdio, sandbox};

/// A builder for a command to run in a jail. It can also be converted from a [`crate::Command`].
#[derive(Clone, Debug)]
pub struct Command(sandbox::Command);

impl From<sandbox::Command> for Command {
    fn from(command: sandbox::Command) -> Command {
        Command(command)
    }
}

macro_rules! delegate_setters {
    ($($name:ident($($arg:ident: $type:ty),*);)+) => {$(
        #[doc = concat!("See [`crate::Command::", stringify!($name), "`].")]
        pub fn $name(&mut self, $($arg: $type),*) -> &mut Command {
            self.0.$name($($arg),*);
            self
        }
    )+};
}

impl Command {
    /// Creates a command builder, like [`Sandbox::command`].
    pub fn new(sandbox: &Sandbox, program: impl Into<OsString>) -> Command {
        Command(sandbox.command(program))
    }

    delegate_setters! {
        arg(arg: impl AsRef<OsStr>);
        args(args: impl IntoIterator<Item: AsRef<OsStr>>);
        arg0(arg0: impl AsRef<OsStr>);
        env(name: impl AsRef<OsStr>, value: impl AsRef<OsStr>);
        envs(variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>);
        env_remove(name: impl AsRef<OsStr>);
        env_clear();
        current_dir(dir: impl AsRef<Path>);
        stdin(stdio: impl Into<Stdio>);
        stdout(stdio: impl Into<Stdio>);
        stderr(stdio: impl Into<Stdio>);
        fd(number: RawFd, fd: OwnedFd);
        terminal(terminal: OwnedFd);
        timeout(timeout: Duration);
        limit(limit: Limit);
        explain(explain: bool);
    }

    /// Starts the command. Once the future has been polled, cancelling it does not stop the
    /// dispatch: a command that starts is killed immediately.
    ///
    /// # Errors
    ///
    /// Those of [`crate::Command::spawn`], or an error if the runtime is shutting down.
    pub fn spawn(&mut self) -> impl Future<Output = Result<Child>> + use<> {
        spawn_child(self.0.clone(), INHERITED)
    }

    /// Runs the command with any piped stream closed, and waits for it to exit. Cancelling the
    /// future kills the jail.
    ///
    /// # Errors
    ///
    /// Those of [`spawn`](Command::spawn) and [`Child::wait`].
    pub fn status(&mut self) -> impl Future<Output = Result<ExitStatus>> + use<> {
        let child = self.spawn();
        async {
            let mut child = child.await?;
            // Nobody can read these pipes, so a command that filled one would block forever.
            (child.stdout, child.stderr) = (None, None);
            child.wait().await
        }
    }

    /// Runs the command and captures its output, like [`crate::Command::output`]. Cancelling the
    /// future kills the jail.
    ///
    /// # Errors
    ///
    /// Those of [`spawn`](Command::spawn) and [`Child::wait`].
    pub fn output(&mut self) -> impl Future<Output = Result<Output>> + use<> {
        let child = spawn_child(self.0.clone(), CAPTURED);
        async { child.await?.wait_with_output().await }
    }
}

/// A running command. Dropping it kills the jail, which a background task then reaps.
#[derive(Debug)]
pub struct Child {
    /// The command's standard input, if it is piped.
    pub stdin: Option<ChildStdin>,
    /// The command's standard output, if it is piped.
    pub stdout: Option<ChildStdout>,
    /// The command's standard error, if it is piped.
    pub stderr: Option<ChildStderr>,
    id: u32,
    controller: JailController,

    exit_receiver: Option<oneshot::Receiver<Result<ExitInfo>>>,
    exit_info: Option<ExitInfo>,
}

type ExitInfo = (ExitStatus, Option<Explanation>);

impl Child {
    /// See [`crate::Child::id`]. Returns `None` once a wait has observed the exit.
    pub fn id(&self) -> Option<u32> {
        self.exit_receiver.as_ref().map(|_| self.id)
    }

    /// Kills every process in the jail, without waiting.
    ///
    /// # Errors
    ///
    /// Currently never fails.
    pub fn start_kill(&mut self) -> Result<()> {
        self.controller.kill();
        Ok(())
    }

    /// Kills every process in the jail, and waits until they have exited.
    ///
    /// # Errors
    ///
    /// The same as [`wait`](Child::wait).
    pub async fn kill(&mut self) -> Result<()> {
        self.start_kill()?;
        self.wait().await.map(drop)
    }

    /// Sends `signal` to the command, if it is still running.
    ///
    /// # Errors
    ///
    /// The same as [`crate::Child::signal`].
    pub async fn signal(&self, signal: i32) -> Result<()> {
        let controller = self.controller.clone();
        run_blocking(move || controller.signal(signal)).await?
    }

    /// Closes the command's stdin, and waits until every process in the jail has exited. If the
    /// future is cancelled, the command keeps running and a later wait returns its status.
    ///
    /// # Errors
    ///
    /// Those of [`crate::Child::wait`], or an error if the runtime has shut down.
    pub async fn wait(&mut self) -> Result<ExitStatus> {
        self.stdin = None;
        let received = match &mut self.exit_receiver {
            Some(exit_receiver) => exit_receiver.await.ok(),
            None => None,
        };
        self.store_result(received)
    }

    /// Returns the command's status, if the background task has observed its exit.
    ///
    /// # Errors
    ///
    /// The same as [`wait`](Child::wait).
    pub fn try_wait(&mut self) -> Result<Option<ExitStatus>> {
        match self.exit_receiver.as_mut().map(oneshot::Receiver::try_recv) {
            Some(Err(TryRecvError::Empty)) => Ok(None),
            received => self.store_result(received.and_then(|received| received.ok())).map(Some),
        }
    }

    /// Closes the command's stdin, reads its piped output to the end, and waits.
    ///
    /// # Errors
    ///
    /// The same as [`wait`](Child::wait), or an error from reading a pipe.
    pub async fn wait_with_output(mut self) -> Result<Output> {
        let (stdout, stderr) = (read_all(self.stdout.take()), read_all(self.stderr.take()));
        let (status, stdout, stderr) = tokio::try_join!(self.wait(), stdout, stderr)?;
        Ok(Output { status, stdout, stderr })
    }

    /// Returns the denied accesses after a wait, if [`Command::explain`] was set.
    pub fn explanation(&self) -> Option<&Explanation> {
        self.exit_info.as_ref()?.1.as_ref()
    }

    fn store_result(&mut self, received: Option<Result<ExitInfo>>) -> Result<ExitStatus> {
        self.exit_receiver = None;
        if let Some(result) = received {
            self.exit_info = Some(result?);
        }
        let status = self.exit_info.as_ref().map(|(status, _)| *status);
        status
            .ok_or_else(|| {
                io::Error::other("the task that owned the jail has failed or was cancelled")
            })
            .context("wait for the command")
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.controller.kill();
    }
}

/// Spawns a task that owns the jail. Only a runtime shutdown can cancel that task.
async fn spawn_child(command: sandbox::Command, defaults: DefaultStdio) -> Result<Child> {
    let (child_sender, child_receiver) = oneshot::channel();
    tokio::spawn(async move {
        let ((exit_sender, exit_receiver), is_explain_enabled) =
            (oneshot::channel(), command.is_explain_enabled());
        let dispatch = move || register_with_runtime(command.start(None, defaults)?, exit_receiver);
        match run_blocking(dispatch).await.flatten() {
            Ok((child, blocking_child, event_fd)) => {
                drop(child_sender.send(Ok(child)));
                drop(
                    exit_sender
                        .send(wait_for_exit(blocking_child, event_fd, is_explain_enabled).await),
                );
            }
            Err(error) => drop(child_sender.send(Err(error))),
        }
    });
    child_receiver
        .await
        .map_err(|_| io::Error::other("the runtime is shutting down"))
        .context("start a jail")?
}

fn register_with_runtime(
    mut blocking_child: sandbox::Child,
    exit_receiver: oneshot::Receiver<Result<ExitInfo>>,
) -> Result<(Child, sandbox::Child, AsyncFd<OwnedFd>)> {
    let action = "register the jail with the runtime";
    let event_fd = blocking_child
        .as_fd()
        .try_clone_to_owned()
        .and_then(crate::sys::register_async_fd)
        .context(action)?;
    let child = Child {
        stdin: blocking_child.stdin.take().map(ChildStdin::from_std).transpose().context(action)?,
        stdout: blocking_child
            .stdout
            .take()
            .map(ChildStdout::from_std)
            .transpose()
            .context(action)?,
        stderr: blocking_child
            .stderr
            .take()
            .map(ChildStderr::from_std)
            .transpose()
            .context(action)?,
        id: blocking_child.id(),
        controller: blocking_child.controller(),

        exit_receiver: Some(exit_receiver),
        exit_info: None,
    };
    Ok((child, blocking_child, event_fd))
}

async fn wait_for_exit(
    mut blocking_child: sandbox::Child,
    event_fd: AsyncFd<OwnedFd>,
    is_explain_enabled: bool,
) -> Result<ExitInfo> {
    use std::ops::ControlFlow::{Break, Continue};
    loop {
        event_fd.readable().await.context("wait for the command")?.clear_ready();
        let process_events =
            move || match blocking_child.try_wait().transpose() {
                None => Continue(blocking_child),
                Some(result) => Break(result.map(|status| {
                    (status, is_explain_enabled.then(|| blocking_child.explanation()))
                })),
            };
        match run_blocking(process_events).await? {
            Continue(still_running) => blocking_child = still_running,
            Break(result) => return result,
        }
    }
}

async fn run_blocking<T: Send + 'static>(task: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(task).await.context("run a blocking task for the jail")
}

async fn read_all(pipe: Option<impl AsyncRead + Unpin>) -> Result<Vec<u8>> {
    let mut output = Vec::new();
    if let Some(mut pipe) = pipe {
        pipe.read_to_end(&mut output).await.context("read the command's output")?;
    }
    Ok(output)
}
