//! A running command that any number of threads wait for and signal.

use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pinfold::{JailController, Notice, Syntax};
use pinfold_bindings::{describe_explanation, describe_notice, describe_status};
use pyo3::prelude::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use serde_json::Value;

use crate::call::{Failure, call_detached, call_error_function, lock};
use crate::value::Json;

/// The longest wait before Python's signal handlers run. A signal usually interrupts it sooner.
pub const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The warnings of one command. They are queued because the crate reports them without the GIL.
#[derive(Clone, Default)]
pub struct Warnings(Arc<Mutex<Vec<Value>>>);

impl Warnings {
    pub fn create_callback(&self) -> impl Fn(&Notice) + Send + Sync + use<> {
        let queue = self.0.clone();
        move |notice| lock(&queue).push(describe_notice(notice, Syntax::Python))
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    /// Passes each to `warnings.warn`, which can raise it.
    pub fn emit(&self, py: Python<'_>) -> PyResult<()> {
        let queued = std::mem::take(&mut *lock(&self.0));
        queued
            .iter()
            .try_for_each(|warning| call_error_function(py, "emit_warning", warning).map(drop))
    }
}

pub struct RunningChild {
    pub child: pinfold::Child,
    pub is_explain_enabled: bool,
}

impl RunningChild {
    /// Returns the keys of `describe_status`, and `explanation`, once the jail is empty.
    pub fn try_wait(&mut self) -> Result<Option<Value>, Failure> {
        let Some(status) = self.child.try_wait()? else { return Ok(None) };
        let mut view = describe_status(&status);
        let explain = || describe_explanation(&self.child.explanation(), Syntax::Python);
        view["explanation"] = self.is_explain_enabled.then(explain).into();
        Ok(Some(view))
    }

    pub fn take_pipes(&mut self) -> [Option<OwnedFd>; 3] {
        let child = &mut self.child;
        [
            child.stdin.take().map(Into::into),
            child.stdout.take().map(Into::into),
            child.stderr.take().map(Into::into),
        ]
    }
}

/// Returns the number of ready descriptors, which is 0 after `timeout` or a signal.
pub fn poll_fds(fds: &mut [PollFd], timeout: Duration) -> Result<usize, Failure> {
    match poll(fds, Timespec::try_from(timeout).ok().as_ref()) {
        Err(Errno::INTR) => Ok(0),
        result => result.map_err(|errno| Failure::from_io("wait for the command", errno)),
    }
}

#[pyclass(frozen, module = "pinfold._native")]
pub struct Child {
    #[pyo3(get)]
    pid: u32,
    owner_pid: u32,
    state: Mutex<State>,
    /// Separate from `state`, which is locked while the jail is torn down. `None` afterwards.
    controller: Mutex<Option<JailController>>,
    warnings: Warnings,
}

enum State {
    Running(Box<RunningChild>),
    Finished(Result<Value, Failure>),
}

impl Child {
    pub fn new(running: RunningChild, warnings: Warnings) -> Child {
        Child {
            pid: running.child.id(),
            owner_pid: std::process::id(),
            controller: Mutex::new(Some(running.child.controller())),
            state: Mutex::new(State::Running(Box::new(running))),
            warnings,
        }
    }

    /// In a forked child, the locks may be held by threads that do not exist.
    fn require_owner(&self) -> Result<(), Failure> {
        if std::process::id() == self.owner_pid {
            return Ok(());
        }
        let message = format!("the jail belongs to the parent process, pid {}", self.owner_pid);
        Err(Failure::new("os", message, Some(Errno::CHILD.raw_os_error())))
    }

    fn get_controller(&self) -> Result<Option<JailController>, Failure> {
        self.require_owner()?;
        Ok(lock(&self.controller).clone())
    }

    fn wait_once(&self, timeout: Duration) -> Result<Option<Value>, Failure> {
        // The descriptor stays readable if another thread receives the exit first.
        if let Some(controller) = self.get_controller()? {
            poll_fds(&mut [PollFd::new(&controller, PollFlags::IN)], timeout)?;
        }
        let state = &mut *lock(&self.state);
        let outcome = match state {
            State::Finished(outcome) => return outcome.clone().map(Some),
            State::Running(running) => running.try_wait().transpose(),
        };
        if let Some(outcome) = &outcome {
            *lock(&self.controller) = None;
            *state = State::Finished(outcome.clone());
        }
        outcome.transpose()
    }
}

#[pymethods]
impl Child {
    /// Transfers the ownership of the piped streams to the caller.
    fn take_pipes(&self) -> (Option<RawFd>, Option<RawFd>, Option<RawFd>) {
        match &mut *lock(&self.state) {
            State::Running(running) => {
                running.take_pipes().map(|pipe| pipe.map(OwnedFd::into_raw_fd)).into()
            }
            State::Finished(_) => Default::default(),
        }
    }

    /// A descriptor that is readable when `wait` has an event to process. `wait` closes it.
    fn get_event_fd(&self) -> Result<Option<RawFd>, Failure> {
        Ok(self.get_controller()?.map(|controller| controller.as_fd().as_raw_fd()))
    }

    fn emit_warnings(&self, py: Python<'_>) -> PyResult<()> {
        self.warnings.emit(py)
    }

    /// Returns `None` if the jail is still running after `timeout` seconds.
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Json>> {
        let timeout =
            timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        let start = Instant::now();
        loop {
            let remaining = timeout.unwrap_or(Duration::MAX).saturating_sub(start.elapsed());
            let status =
                call_detached(py, || self.wait_once(remaining.min(SIGNAL_CHECK_INTERVAL)))?;
            if status.is_some() || remaining.is_zero() {
                return Ok(status.map(Json));
            }
            py.check_signals()?;
        }
    }

    fn send_signal(&self, py: Python<'_>, signal: i32) -> PyResult<()> {
        call_detached(py, || {
            Ok(self.get_controller()?.map_or(Ok(()), |controller| controller.signal(signal))?)
        })
    }

    fn kill(&self) -> Result<(), Failure> {
        self.get_controller()?.inspect(JailController::kill);
        Ok(())
    }
}

/// As in `subprocess`, the command outlives its handle: its output may still be being read.
impl Drop for Child {
    fn drop(&mut self) {
        if let Ok(state) = self.state.get_mut()
            && let State::Running(mut running) =
                std::mem::replace(state, State::Finished(Ok(Value::Null)))
            && std::process::id() == self.owner_pid
        {
            // If the thread cannot start, dropping the closure kills the jail.
            let reaper = std::thread::Builder::new().name("pinfold-reaper".into());
            let _ = reaper.spawn(move || drop(running.child.wait()));
        }
    }
}
