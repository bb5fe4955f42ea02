//! The `stdio` option of `spawn`.

use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use pinfold::{Command, Result, Stdio};
use serde::Deserialize;

use crate::reply::os_error;
use crate::sys::duplicate_fd;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StdioSource {
    Pipe,
    Ignore,
    #[serde(untagged)]
    Fd(RawFd),
}

/// This process's descriptor and the command's, for one entry of `stdio`.
type StdioEnds = (Option<OwnedFd>, Option<OwnedFd>);

/// Call it before the dispatch begins, whose descriptors could take the number of a closed source.
pub fn open_stdio(sources: &[StdioSource]) -> Result<Vec<StdioEnds>> {
    let open = |(number, source): (RawFd, &StdioSource)| {
        open_source(*source, number)
            .map_err(|error| os_error(&format!("set up stdio[{number}]"), None, error))
    };
    (0..).zip(sources).map(open).collect()
}

/// Connects the command's descriptors, from 0, to `ends`. Returns this process's end of each pipe.
pub fn connect_stdio(command: &mut Command, ends: Vec<StdioEnds>) -> Vec<Option<OwnedFd>> {
    let connect = |(number, (parent_end, child_end)): (RawFd, StdioEnds)| {
        match (number, child_end) {
            (_, Some(fd)) => command.fd(number, fd),
            (0, None) => command.stdin(Stdio::null()),
            (1, None) => command.stdout(Stdio::null()),
            (2, None) => command.stderr(Stdio::null()),
            (_, None) => command,
        };
        parent_end
    };
    (0..).zip(ends).map(connect).collect()
}

fn open_source(source: StdioSource, number: RawFd) -> io::Result<StdioEnds> {
    Ok(match (source, number) {
        (StdioSource::Ignore, _) => (None, None),
        (StdioSource::Pipe, 0) => {
            let (reader, writer) = io::pipe()?;
            (Some(writer.into()), Some(reader.into()))
        }
        (StdioSource::Pipe, 1 | 2) => {
            let (reader, writer) = io::pipe()?;
            (Some(reader.into()), Some(writer.into()))
        }
        (StdioSource::Pipe, _) => {
            let (parent_end, child_end) = UnixStream::pair()?;
            (Some(parent_end.into()), Some(child_end.into()))
        }
        (StdioSource::Fd(source_number), _) => {
            let fd = duplicate_fd(source_number)?;
            // Node.js sets O_NONBLOCK on its own standard streams, which few programs expect.
            // libuv clears it in the same way for `child_process`.
            if number <= 2 {
                rustix::io::ioctl_fionbio(&fd, false)?;
            }
            (None, Some(fd))
        }
    })
}
