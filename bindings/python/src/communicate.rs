//! Runs a command to its end, writing its input and collecting its output on one thread.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use rustix::event::{PollFd, PollFlags};
use serde_json::Value;

use crate::call::{Failure, call_detached};
use crate::child::{RunningChild, SIGNAL_CHECK_INTERVAL, poll_fds};
use crate::command::PreparedCommand;
use crate::value::Json;

/// As in `subprocess`, the time for a command that also received Ctrl-C to exit by itself.
const INTERRUPT_GRACE_PERIOD: Duration = Duration::from_millis(250);

/// The status, and the contents of stdout and stderr if they are piped.
pub type Completion = (Json, Option<Vec<u8>>, Option<Vec<u8>>);

struct Exchange<'a> {
    running: RunningChild,
    unwritten_input: &'a [u8],
    /// stdin, stdout and stderr, until each is closed.
    pipes: [Option<File>; 3],
    outputs: [Option<Vec<u8>>; 2],
    status: Option<Value>,
    is_complete: bool,
}

/// If this fails, the jail has been killed and reaped.
pub fn run_to_completion(
    py: Python<'_>,
    prepared: PreparedCommand,
    input: &[u8],
) -> PyResult<Completion> {
    let warnings = prepared.warnings.clone();
    // A short command takes only this one release of the GIL.
    let mut exchange = call_detached(py, || {
        let mut exchange = Exchange::new(prepared.spawn()?, input)?;
        if warnings.is_empty() {
            exchange.advance(SIGNAL_CHECK_INTERVAL)?;
        }
        Ok(exchange)
    })?;
    let mut finish = || {
        while !exchange.is_complete {
            warnings.emit(py)?;
            py.check_signals()?;
            call_detached(py, || exchange.advance(SIGNAL_CHECK_INTERVAL))?;
        }
        warnings.emit(py)
    };
    if let Err(error) = finish() {
        let is_interrupted = error.is_instance_of::<PyKeyboardInterrupt>(py);
        let _ = call_detached(py, move || {
            if is_interrupted { exchange.advance(INTERRUPT_GRACE_PERIOD) } else { Ok(()) }
        });
        return Err(error);
    }
    let [stdout, stderr] = exchange.outputs;
    Ok((Json(exchange.status.into()), stdout, stderr))
}

impl<'a> Exchange<'a> {
    fn new(mut running: RunningChild, input: &'a [u8]) -> Result<Exchange<'a>, Failure> {
        let mut pipes = running.take_pipes().map(|pipe| pipe.map(File::from));
        pipes[0].take_if(|_| input.is_empty());
        if let Some(stdin) = &pipes[0] {
            rustix::io::ioctl_fionbio(stdin, true)
                .map_err(|errno| Failure::from_io("write the command's input", errno))?;
        }
        let outputs = [&pipes[1], &pipes[2]].map(|pipe| pipe.as_ref().map(|_| Vec::new()));
        Ok(Exchange {
            running,
            unwritten_input: input,
            pipes,
            outputs,
            status: None,
            is_complete: false,
        })
    }

    /// Transfers data until the exchange is complete, `timeout` has passed or a signal arrives.
    fn advance(&mut self, timeout: Duration) -> Result<(), Failure> {
        let start = Instant::now();
        while !self.is_complete && start.elapsed() < timeout {
            // An empty jail writes no more. End of file may never come, because a process that was
            // forked during the dispatch holds the write end too.
            let is_empty = self.status.is_some();
            let remaining = timeout.saturating_sub(start.elapsed());
            let ready = self.poll_sources(if is_empty { Duration::ZERO } else { remaining })?;
            if !ready.contains(&true) {
                self.is_complete = is_empty;
                break;
            }
            let [can_write, has_stdout, has_stderr, has_event] = ready;
            if can_write {
                self.write_input()?;
            }
            for (index, _) in
                [has_stdout, has_stderr].into_iter().enumerate().filter(|(_, is_ready)| *is_ready)
            {
                self.read_output(index)?;
            }
            if has_event {
                self.status = self.running.try_wait()?;
            }
            self.is_complete = self.status.is_some() && self.pipes.iter().all(Option::is_none);
        }
        Ok(())
    }

    /// Returns the readiness of the three pipes and of the jail's events.
    fn poll_sources(&self, timeout: Duration) -> Result<[bool; 4], Failure> {
        let [stdin, stdout, stderr] =
            self.pipes.each_ref().map(|pipe| pipe.as_ref().map(AsFd::as_fd));
        let sources =
            [stdin, stdout, stderr, self.status.is_none().then(|| self.running.child.as_fd())];
        let flags = [PollFlags::OUT, PollFlags::IN, PollFlags::IN, PollFlags::IN];
        let mut fds: Vec<_> = (sources.iter().zip(flags))
            .filter_map(|(fd, flags)| Some(PollFd::from_borrowed_fd((*fd)?, flags)))
            .collect();
        poll_fds(&mut fds, timeout)?;
        let mut readiness = fds.iter().map(|fd| !fd.revents().is_empty());
        Ok(sources.map(|fd| fd.is_some() && readiness.next() == Some(true)))
    }

    fn write_input(&mut self) -> Result<(), Failure> {
        let Some(stdin) = &mut self.pipes[0] else { return Ok(()) };
        let written_count = match stdin.write(self.unwritten_input) {
            Ok(count) => count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            Err(error) if error.kind() == ErrorKind::BrokenPipe => self.unwritten_input.len(),
            Err(error) => return Err(Failure::from_io("write the command's input", error)),
        };
        self.unwritten_input = &self.unwritten_input[written_count..];
        self.pipes[0].take_if(|_| self.unwritten_input.is_empty());
        Ok(())
    }

    /// `index` is 0 for stdout, and 1 for stderr.
    fn read_output(&mut self, index: usize) -> Result<(), Failure> {
        let (pipe, action) = (&mut self.pipes[index + 1], "read the command's output");
        let (Some(reader), Some(output)) = (pipe.as_mut(), &mut self.outputs[index]) else {
            return Ok(());
        };
        let mut buffer = [0; 16 << 10];
        match reader.read(&mut buffer).map_err(|error| Failure::from_io(action, error))? {
            0 => *pipe = None,
            count => {
                // A failed allocation in `extend` would abort the interpreter.
                output
                    .try_reserve(count)
                    .map_err(|_| Failure::from_io(action, rustix::io::Errno::NOMEM))?;
                output.extend(&buffer[..count]);
            }
        }
        Ok(())
    }
}
