//! Reads an extended attribute on behalf of a caller. Landlock does not restrict that.

use rustix::io::Errno;

use super::attributes::{XATTR_SIZE_MAX, read_xattr_name};
use super::caller::Caller;
use super::{Broker, Outcome, Reply};
use crate::checker::Operation;
use crate::path::proc_fd_path;
use crate::seccomp::PathArg;

impl Broker {
    /// `name` and `value` are addresses, and `size` is the size of the buffer at `value`.
    pub(super) fn get_xattr(
        &self,
        caller: &Caller,
        path_arg: PathArg,
        [name, value, size]: [u64; 3],
    ) -> Outcome {
        let name = read_xattr_name(caller, name)?;
        let resolved = caller.resolve_object(path_arg)?;
        // As with a file's mode, only `user.` attributes are content. `ls -l` reads the others.
        if name.starts_with(b"user.") {
            self.deny_checker.check(Operation::Read, &resolved)?;
        }
        let mut buffer = vec![0; size.min(XATTR_SIZE_MAX) as usize];
        // This path resolves to the object itself, even if that is a symlink.
        let length =
            rustix::fs::getxattr(proc_fd_path(resolved.object()?.0), name, &mut buffer[..])?;
        // With a `size` of 0, the result is the size that the value needs.
        if let Some(bytes) = buffer.get(..length) {
            caller.write_memory(value, bytes)?;
        }
        Ok(Reply::Value(length.try_into().map_err(|_| Errno::TOOBIG)?))
    }
}
