//! The file descriptors that a command inherits.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;

use crate::error::{Context, PolicyError, Result};
use crate::path::Stat;

/// Includes stdin, stdout and stderr, and does not depend on the policy.
const MAX_CHILD_FDS: usize = 249;

/// What one descriptor is connected to. `Inherit` and `Piped` apply only to descriptors 0 to 2.
#[derive(Clone, Debug)]
pub(crate) enum FdSource {
    Inherit,
    Null,
    Piped,
    Open(Arc<OwnedFd>),
}

/// The descriptors of one dispatch.
#[derive(Default)]
pub(crate) struct ChildFds {
    /// Each descriptor to send to the stage, with its number in the command.
    open_fds: Vec<(RawFd, Box<dyn AsFd>)>,
    /// The numbers on which the stage opens the jail's `/dev/null`. Through a descriptor of the
    /// host's `/dev/null`, root could change that file's mode.
    pub null_fds: Vec<RawFd>,
    /// The engine's ends of the pipes for stdin, stdout and stderr.
    pub pipes: [Option<OwnedFd>; 3],
}

impl ChildFds {
    /// `sources` is keyed by the descriptor's number in the command.
    pub(crate) fn new(sources: BTreeMap<RawFd, &FdSource>) -> Result<ChildFds> {
        if sources.len() > MAX_CHILD_FDS || sources.keys().any(|&number| number < 0) {
            let message =
                format!("a command takes at most {MAX_CHILD_FDS} descriptors, numbered from 0");
            return Err(PolicyError::new(message).into());
        }
        let mut child_fds = ChildFds::default();
        for (number, source) in sources {
            let fd: Box<dyn AsFd> = match source {
                FdSource::Open(fd) => Box::new(fd.clone()),
                FdSource::Inherit if number == 0 => Box::new(rustix::stdio::stdin()),
                FdSource::Inherit if number == 1 => Box::new(rustix::stdio::stdout()),
                FdSource::Inherit => Box::new(rustix::stdio::stderr()),
                FdSource::Null => {
                    child_fds.null_fds.push(number);
                    continue;
                }
                FdSource::Piped => {
                    let (reader, writer) = std::io::pipe().context("create a pipe")?;
                    let (reader, writer) = (OwnedFd::from(reader), OwnedFd::from(writer));
                    let (engine_end, child_end) =
                        if number == 0 { (writer, reader) } else { (reader, writer) };
                    child_fds.pipes[number as usize] = Some(engine_end);
                    Box::new(child_end)
                }
            };
            if !matches!(source, FdSource::Piped) && is_null_device(fd.as_fd()) {
                child_fds.null_fds.push(number);
                continue;
            }
            child_fds.open_fds.push((number, fd));
        }
        Ok(child_fds)
    }

    /// The number in the command of each of [`ChildFds::fds`].
    pub(super) fn numbers(&self) -> Vec<RawFd> {
        self.open_fds.iter().map(|(number, _)| *number).collect()
    }

    pub(super) fn fds(&self) -> Vec<BorrowedFd<'_>> {
        self.open_fds.iter().map(|(_, fd)| fd.as_fd()).collect()
    }
}

fn is_null_device(fd: BorrowedFd) -> bool {
    Stat::of(fd)
        .is_ok_and(|stat| stat.file_type.is_char_device() && stat.rdev == rustix::fs::makedev(1, 3))
}
