//! The pipes of a command's standard streams. A forked child that held one of their ends would
//! keep the other end from seeing end of file, so it loses them.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Mutex;

use pyo3::prelude::*;
use rustix::fs::{Mode, OFlags, fstat, open};

use crate::call::lock;
use crate::sys::{duplicate_fd, replace_fd};

/// The device and inode of each registered descriptor. Python closes some of them, so an entry is
/// valid only while they match. It is locked only with the GIL, which `os.fork` also holds.
static PIPE_ENDS: Mutex<BTreeMap<RawFd, (u64, u64)>> = Mutex::new(BTreeMap::new());

fn read_identity(fd: &OwnedFd) -> io::Result<(u64, u64)> {
    Ok(fstat(fd).map(|stat| (stat.st_dev, stat.st_ino))?)
}

/// Returns this process's end and the command's end. The read end of an output stays inheritable.
pub fn create_pipe(_py: Python<'_>, is_input: bool) -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = io::pipe()?;
    let (reader, writer) = (OwnedFd::from(reader), OwnedFd::from(writer));
    let (identity, mut ends) = (read_identity(&writer)?, lock(&PIPE_ENDS));
    ends.insert(writer.as_raw_fd(), identity);
    ends.extend(is_input.then(|| (reader.as_raw_fd(), identity)));
    Ok(if is_input { (writer, reader) } else { (reader, writer) })
}

/// Runs in a forked child. Each number stays in use, because its owner may still close it.
#[pyfunction]
pub fn release_inherited_pipes() -> io::Result<()> {
    for (fd, identity) in std::mem::take(&mut *lock(&PIPE_ENDS)) {
        if duplicate_fd(fd).and_then(|copy| read_identity(&copy)).ok() == Some(identity) {
            replace_fd(fd, &open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)?;
        }
    }
    Ok(())
}
