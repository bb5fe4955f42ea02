//! The loop that runs on a jail's thread: signals, input, output and the exit status.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use pinfold::{Child, ExitStatus, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::retry_on_intr;

use crate::reply::os_error;

/// The signals that JavaScript has requested. A request never blocks, and can precede the start of
/// the command.
pub struct SignalQueue {
    signals: Mutex<Vec<i32>>,
    eventfd: OwnedFd,
}

impl SignalQueue {
    pub fn new() -> Result<SignalQueue> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|errno| os_error("create an eventfd", None, errno))?;
        Ok(SignalQueue { signals: Mutex::default(), eventfd })
    }

    pub fn push(&self, signal: i32) {
        self.signals.lock().unwrap_or_else(PoisonError::into_inner).push(signal);
        let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
    }

    fn take_signals(&self) -> Vec<i32> {
        let _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
        std::mem::take(&mut self.signals.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

pub struct Completion {
    pub status: ExitStatus,
    /// What was read from the child's stdout and stderr, if they are piped.
    pub outputs: [Vec<u8>; 2],
    /// The index in `outputs` of the one that exceeded `max_buffer`, which killed the jail.
    pub overflow_index: Option<usize>,
}

/// Writes `input` to the child's stdin, reads its output, and forwards `signal_queue`, until the
/// jail has exited. `SIGKILL` kills every process in the jail.
pub fn supervise_child(
    child: &mut Child,
    signal_queue: &SignalQueue,
    mut input: &[u8],
    max_buffer: usize,
) -> Result<Completion> {
    let io_error =
        |error: io::Error| os_error("transfer the command's input or output", None, error);
    let mut stdin = child.stdin.take();
    if let Some(stdin) = &stdin {
        rustix::io::ioctl_fionbio(stdin, true).map_err(|errno| io_error(errno.into()))?;
    }
    let mut pipes =
        [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)]
            .map(|pipe| pipe.map(File::from));
    let (mut outputs, mut buffer) = ([Vec::new(), Vec::new()], [0; 64 << 10]);
    let (mut status, mut overflow_index, mut is_killed) = (None, None, false);
    loop {
        // A process outside the jail may have received a pipe, so a kill does not wait for its end.
        if let Some(status) = status.filter(|_| is_killed || pipes.iter().all(Option::is_none)) {
            return Ok(Completion { status, outputs, overflow_index });
        }
        stdin = stdin.filter(|_| !input.is_empty());
        let [has_signal, has_event, is_writable, is_readable @ ..] = poll_descriptors([
            Some(PollFd::new(&signal_queue.eventfd, PollFlags::IN)),
            status.is_none().then(|| PollFd::from_borrowed_fd(child.as_fd(), PollFlags::IN)),
            stdin.as_ref().map(|pipe| PollFd::new(pipe, PollFlags::OUT)),
            pipes[0].as_ref().map(|pipe| PollFd::new(pipe, PollFlags::IN)),
            pipes[1].as_ref().map(|pipe| PollFd::new(pipe, PollFlags::IN)),
        ])
        .map_err(io_error)?;

        if let Some(pipe) = stdin.as_mut().filter(|_| is_writable) {
            match pipe.write(input) {
                Ok(byte_count) => input = &input[byte_count..],
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => input = &[],
                Err(error) => return Err(io_error(error)),
            }
        }
        let mut signals = if has_signal { signal_queue.take_signals() } else { Vec::new() };
        for (index, (pipe, output)) in pipes.iter_mut().zip(&mut outputs).enumerate() {
            let Some(reader) = pipe.as_mut().filter(|_| is_readable[index]) else { continue };
            let byte_count = reader.read(&mut buffer).map_err(io_error)?;
            let retained_count = byte_count.min(max_buffer - output.len());
            output.extend_from_slice(&buffer[..retained_count]);
            if byte_count == 0 {
                *pipe = None;
            } else if retained_count < byte_count && overflow_index.is_none() {
                overflow_index = Some(index);
                signals.push(libc::SIGKILL);
            }
        }
        for signal in signals {
            is_killed |= signal == libc::SIGKILL;
            if is_killed { child.kill() } else { child.signal(signal) }?;
        }
        if has_event {
            status = child.try_wait()?;
        }
    }
}

/// Waits until at least one of `poll_fds` is ready, and returns the readiness of each.
fn poll_descriptors<const N: usize>(poll_fds: [Option<PollFd>; N]) -> io::Result<[bool; N]> {
    let mut present_fds: Vec<_> = poll_fds.iter().flatten().cloned().collect();
    retry_on_intr(|| poll(&mut present_fds, None))?;
    let mut readiness = present_fds.iter().map(|fd| !fd.revents().is_empty());
    Ok(poll_fds.map(|fd| fd.is_some() && readiness.next() == Some(true)))
}
