//! The configuration of a command's standard streams.

use std::fs::File;
use std::io::{PipeReader, PipeWriter};
use std::os::fd::OwnedFd;
use std::process::{ChildStderr, ChildStdin, ChildStdout};
use std::sync::Arc;

use crate::dispatch::FdSource;

/// What a standard stream of a command is connected to, like [`std::process::Stdio`].
#[derive(Clone, Debug)]
pub struct Stdio(pub(super) FdSource);

/// The stdin, stdout and stderr to use where the caller has set none.
pub(crate) type DefaultStdio = [Stdio; 3];
pub(crate) const INHERITED: DefaultStdio = [Stdio::inherit(), Stdio::inherit(), Stdio::inherit()];
pub(crate) const CAPTURED: DefaultStdio = [Stdio::null(), Stdio::piped(), Stdio::piped()];

impl Stdio {
    /// Inherits the corresponding stream of the calling process.
    pub const fn inherit() -> Stdio {
        Stdio(FdSource::Inherit)
    }

    /// Connects the stream to `/dev/null`.
    pub const fn null() -> Stdio {
        Stdio(FdSource::Null)
    }

    /// Connects the stream to a new pipe, whose other end is in the [`Child`](super::Child).
    pub const fn piped() -> Stdio {
        Stdio(FdSource::Piped)
    }
}

macro_rules! impl_from_fd {
    ($($type:ty),+) => {$(
        impl From<$type> for Stdio {
            fn from(fd: $type) -> Stdio {
                Stdio(FdSource::Open(Arc::new(fd.into())))
            }
        }
    )+};
}
impl_from_fd!(OwnedFd, File, PipeReader, PipeWriter, ChildStdin, ChildStdout, ChildStderr);
