//! `getsockname` and `getpeername` for a jail whose loopback is a pair of aliases.
//!
//! Programs build URLs from these results and check certificates against them, so the broker reports
//! `127.0.0.1` or `::1` in place of an alias. This enforces nothing: after any failure the system
//! call continues, and the kernel returns its own result.

use std::net::SocketAddr;

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use super::caller::Caller;
use super::{Broker, Reply, lock};
use crate::path::Stat;
use crate::stage::network::{SocketNames, encode_socket_address};

impl Broker {
    /// `length_address` points to the size of the caller's buffer at `address`.
    pub(super) fn get_socket_name(
        &self,
        caller: &Caller,
        fd: i32,
        is_peer: bool,
        [address, length_address]: [u64; 2],
    ) -> Reply {
        let write_name = || {
            let name = encode_socket_address(self.find_unaliased_name(caller, fd, is_peer)?);
            let capacity = caller.read_memory(length_address, 4)?.try_into();
            let capacity = i32::from_ne_bytes(capacity.map_err(|_| Errno::FAULT)?);
            let capacity = usize::try_from(capacity).map_err(|_| Errno::INVAL)?;
            caller.write_memory(address, &name[..name.len().min(capacity)])?;
            caller.write_memory(length_address, &(name.len() as u32).to_ne_bytes())
        };
        write_name().map_or(Reply::Continue, |()| Reply::Done)
    }

    fn find_unaliased_name(&self, caller: &Caller, fd: i32, is_peer: bool) -> Result<SocketAddr> {
        let names = match self.seccomp.holds_sockets() {
            true => {
                let id = caller.open_fd_path(fd, OFlags::empty()).and_then(Stat::of)?.id;
                lock(&self.held_sockets).find_names(id)
            }
            false => Some(SocketNames::read(&caller.duplicate_fd(fd)?)),
        };
        let name = names.and_then(|names| if is_peer { names.peer } else { names.local });
        let name = name.and_then(|name| self.interceptor.as_ref()?.unalias(name));
        name.filter(|_| !caller.has_own_ruleset()).ok_or(Errno::NOENT)
    }
}
