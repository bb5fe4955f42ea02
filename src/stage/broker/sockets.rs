//! Binds and connects sockets on behalf of a caller.
//!
//! The broker performs these system calls for every address family: the kernel would look the
//! descriptor up again, and another thread could have replaced it with a unix socket.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Mutex;

use libc::AT_FDCWD;
use rustix::event::epoll;
use rustix::fs::OFlags;
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};
use rustix::net::sockopt::{socket_domain, socket_type};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType, getsockname};
use rustix::process::fchdir;

use super::caller::Caller;
use super::procfs::Procfs;
use super::{Broker, Outcome, Reply, lock};
use crate::checker::{InodeKey, Operation};
use crate::path::{
    FinalComponent, Identity, Lookup, ResolvedPath, Stat, path_bytes, path_from_bytes, proc_fd_path,
};
use crate::plan::BrokerFeatures;
use crate::seccomp::DENY_FEATURES;
use crate::stage::network::Interceptor;
use crate::sys::socket;

/// The maximum number of the jail's socket files that are tracked, and that are held open.
const MAX_TRACKED_FILES: usize = 1 << 16;
const MAX_OPEN_FILES: usize = 64;

/// The features under which the broker binds unix sockets.
const BIND_FEATURES: BrokerFeatures =
    DENY_FEATURES.union(BrokerFeatures::SOCKETS).union(BrokerFeatures::OUTPUTS);

/// A `sockaddr` copied from the caller's memory.
pub(super) struct RawSocketAddress(Vec<u8>);

pub(super) enum UnixAddress<'a> {
    Path(&'a Path),
    Abstract(&'a [u8]),
    /// An address of another family, an invalid one, or a request for autobind.
    Other,
}

/// The sockets that a jail may connect to.
pub(super) struct Sockets {
    granted: Vec<Identity>,
    bound: Mutex<BoundSockets>,
}

#[derive(Default)]
struct BoundSockets {
    files: VecDeque<InodeKey>,
    /// `btime` has a coarse resolution, so the newest inodes are held open to prevent their reuse.
    recent_fds: VecDeque<OwnedFd>,
    /// Each abstract name, with its socket's type and inode. Each socket type has its own
    /// namespace.
    abstract_names: Vec<(Vec<u8>, SocketType, u64)>,
    /// An epoll set lists a socket while it is open, and holds no reference to it.
    liveness_epoll: Option<OwnedFd>,
}

impl RawSocketAddress {
    pub(super) fn read(caller: &Caller, address: u64, length: i32) -> Result<RawSocketAddress> {
        match usize::try_from(length) {
            Ok(length @ ..=128) => caller.read_memory(address, length).map(RawSocketAddress),
            _ => Err(Errno::INVAL),
        }
    }

    fn from_path(path: &Path) -> RawSocketAddress {
        RawSocketAddress([&(libc::AF_UNIX as u16).to_ne_bytes(), path_bytes(path)].concat())
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Returns the address family and the remaining bytes.
    fn split(&self) -> Option<(i32, &[u8])> {
        self.0.split_first_chunk().map(|(family, rest)| (u16::from_ne_bytes(*family).into(), rest))
    }

    pub(super) fn unix_address(&self) -> UnixAddress<'_> {
        match self.split().filter(|_| self.0.len() <= size_of::<libc::sockaddr_un>()) {
            Some((libc::AF_UNIX, [0, name @ ..])) => UnixAddress::Abstract(name),
            Some((libc::AF_UNIX, path @ [_, ..])) => UnixAddress::Path(path_from_bytes(
                path.split(|&byte| byte == 0).next().unwrap_or(path),
            )),
            _ => UnixAddress::Other,
        }
    }
}

impl Broker {
    /// In a jail with network rules, returns a socket to the stub resolver in place of a UDP
    /// socket. In any other jail it fails with `EACCES`.
    pub(super) fn create_socket(&self, flags: i32) -> Outcome {
        let interceptor = self.interceptor.as_ref().ok_or(Errno::ACCESS)?;
        let file = interceptor.create_resolver_socket(flags & libc::SOCK_NONBLOCK != 0)?;
        Ok(Reply::File { file, cloexec: flags & libc::SOCK_CLOEXEC != 0 })
    }

    /// Without an interceptor, Landlock refuses the caller's TCP sockets.
    fn get_interceptor(&self, caller: &Caller) -> Option<&Interceptor> {
        // Under these features the broker could perform the system call unchecked, and no process
        // can apply a ruleset.
        let is_exempt = self.has_feature(BrokerFeatures::LOOPBACK)
            && !self.has_feature(BIND_FEATURES)
            && caller.has_own_ruleset();
        self.interceptor.as_ref().filter(|_| !is_exempt)
    }

    pub(super) fn listen(&self, caller: &Caller, fd: i32, backlog: i32) -> Outcome {
        let interceptor = self.interceptor.as_ref().ok_or(Errno::ACCESS)?;
        interceptor.listen(&caller.duplicate_fd(fd)?, backlog)?;
        Ok(Reply::Done)
    }

    pub(super) fn bind(&self, caller: &Caller, fd: i32, address: u64, length: i32) -> Outcome {
        let address = RawSocketAddress::read(caller, address, length);
        let socket = caller.duplicate_fd(fd);
        if let (Some(interceptor), Ok(socket), Ok(address)) =
            (self.get_interceptor(caller), &socket, &address)
            && let Some(result) = interceptor.bind(socket, &address.0)
        {
            return Ok(result.map(|()| Reply::Done)?);
        }
        if !self.has_feature(BIND_FEATURES) {
            // If the kernel now finds a TCP socket, Landlock refuses it.
            return Ok(Reply::Continue);
        }
        let socket = socket?;
        let (is_unix, address) = (socket_domain(&socket)? == AddressFamily::UNIX, address?);
        let (true, UnixAddress::Path(path)) = (is_unix, address.unix_address()) else {
            socket::bind(&socket, &address.0)?;
            if is_unix && self.has_feature(BrokerFeatures::SOCKETS) {
                lock(&self.sockets.bound).add_abstract_name(&socket, &self.procfs)?;
            }
            return Ok(Reply::Done);
        };
        self.bind_path(caller, &socket, path, &address)
    }

    fn bind_path(
        &self,
        caller: &Caller,
        socket: &OwnedFd,
        path: &Path,
        address: &RawSocketAddress,
    ) -> Outcome {
        let _guard = self.directory_lock.lock_with_umask(caller)?;
        let cwd = caller.open_fd_path(AT_FDCWD, OFlags::DIRECTORY)?;
        let resolve_entry =
            || caller.resolve_from(fcntl_dupfd_cloexec(&cwd, 0)?, path, FinalComponent::Entry);
        let resolved = resolve_entry()?;
        self.deny_checker.check(Operation::Write, &resolved)?;
        self.deny_checker.save_before_create(&resolved)?;
        let entry = resolved.entry_name()?;
        // `getsockname` returns the path that was bound, so the kernel must resolve the caller's
        // path again. The directory lock keeps it from resolving to a denied path, unless it passes
        // through `/proc`. A symlink can also be unlinked meanwhile, so that the path resolves into
        // an output's parent.
        let is_indirect = self.outputs.is_some() && resolved.trace != Default::default();
        if caller.used_magic_link.get() || is_indirect {
            fchdir(&resolved.dir)?;
            socket::bind(socket, &RawSocketAddress::from_path(entry.as_ref()).0)?;
        } else {
            path.is_relative().then(|| fchdir(&cwd)).transpose()?;
            socket::bind(socket, &address.0)?;
        }
        // Without a deny, `unlink` and `mkdir` take no lock. They can redirect the path once, but
        // cannot restore it.
        if self.has_feature(BrokerFeatures::SOCKETS)
            && resolved.stat().is_none()
            && let Ok(socket_file) = resolve_entry()
            && Stat::of(&socket_file.dir)?.id == Stat::of(&resolved.dir)?.id
        {
            lock(&self.sockets.bound).add_file(socket_file);
        }
        Ok(Reply::Done)
    }

    pub(super) fn connect(&self, caller: &Caller, fd: i32, address: u64, length: i32) -> Outcome {
        let address = RawSocketAddress::read(caller, address, length);
        let socket = caller.duplicate_fd(fd);
        if let (Some(interceptor), Ok(socket), Ok(address)) =
            (self.get_interceptor(caller), &socket, &address)
            && let Some(result) = interceptor.connect(socket, &address.0)
        {
            return Ok(result.map(|()| Reply::Done)?);
        }
        if !self.has_feature(BrokerFeatures::SOCKETS) {
            // If the kernel now finds a TCP socket, the network namespace or Landlock confines it.
            return Ok(Reply::Continue);
        }
        let socket = socket?;
        let (is_unix, address) = (socket_domain(&socket)? == AddressFamily::UNIX, address?);
        match address.unix_address() {
            UnixAddress::Path(path) if is_unix => {
                let resolved = caller.resolve_at(AT_FDCWD, path, FinalComponent::Follow)?;
                self.deny_checker.check(Operation::Connect, &resolved)?;
                self.sockets.check_connect(&resolved)?;
                socket::connect(
                    &socket,
                    &RawSocketAddress::from_path(&proc_fd_path(resolved.object()?.0)).0,
                )?;
            }
            UnixAddress::Abstract(name) if is_unix => {
                lock(&self.sockets.bound).check_connect(
                    name,
                    socket_type(&socket)?,
                    &self.procfs,
                )?;
                socket::connect(&socket, &address.0)?;
            }
            _ => socket::connect(&socket, &address.0)?,
        }
        Ok(Reply::Done)
    }
}

impl Sockets {
    pub(super) fn new(granted: Vec<Identity>) -> Sockets {
        Sockets { granted, bound: Mutex::default() }
    }

    fn check_connect(&self, resolved: &ResolvedPath) -> Result<()> {
        let (_, stat) = resolved.object()?;
        if !stat.file_type.is_socket() {
            return Err(Errno::CONNREFUSED);
        }
        let is_allowed = self.granted.contains(&stat.id)
            || lock(&self.bound).files.contains(&InodeKey::of(stat));
        if is_allowed { Ok(()) } else { Err(Errno::ACCESS) }
    }
}

impl BoundSockets {
    fn add_file(&mut self, resolved: ResolvedPath) {
        if let Lookup::Object(handle, stat) = resolved.lookup {
            self.files.push_front(InodeKey::of(&stat));
            self.files.truncate(MAX_TRACKED_FILES);
            self.recent_fds.push_front(handle);
            self.recent_fds.truncate(MAX_OPEN_FILES);
        }
    }

    fn add_abstract_name(&mut self, socket: &OwnedFd, procfs: &Procfs) -> Result<()> {
        // The kernel may have chosen the name.
        let address = SocketAddrUnix::try_from(getsockname(socket)?)?;
        let Some(name) = address.abstract_name() else { return Ok(()) };
        self.prune_closed_sockets(procfs)?;
        let liveness_epoll = match &mut self.liveness_epoll {
            Some(liveness_epoll) => liveness_epoll,
            none => none.insert(epoll::create(epoll::CreateFlags::CLOEXEC)?),
        };
        let inode = rustix::fs::fstat(socket)?.st_ino;
        match epoll::add(
            liveness_epoll,
            socket,
            epoll::EventData::new_u64(inode),
            epoll::EventFlags::empty(),
        ) {
            Err(Errno::EXIST) => {}
            result => result?,
        }
        self.abstract_names.retain(|(.., known_inode)| *known_inode != inode);
        self.abstract_names.push((name.to_vec(), socket_type(socket)?, inode));
        Ok(())
    }

    /// An abstract name belongs to the jail only while its socket is open. Any process can bind it
    /// afterwards.
    fn prune_closed_sockets(&mut self, procfs: &Procfs) -> Result<()> {
        let Some(liveness_epoll) = &self.liveness_epoll else { return Ok(()) };
        let fdinfo = procfs.read(&format!("self/fdinfo/{}", liveness_epoll.as_raw_fd()))?;
        let fdinfo = String::from_utf8_lossy(&fdinfo);
        let data = fdinfo.split("data:").skip(1).filter_map(|rest| rest.split_whitespace().next());
        let open_inodes: foldhash::HashSet<_> =
            data.flat_map(|hex| u64::from_str_radix(hex, 16)).collect();
        self.abstract_names.retain(|(.., inode)| open_inodes.contains(inode));
        Ok(())
    }

    /// Any name that the jail has not bound appears unbound, as from another network namespace.
    fn check_connect(
        &mut self,
        name: &[u8],
        expected_type: SocketType,
        procfs: &Procfs,
    ) -> Result<()> {
        self.prune_closed_sockets(procfs)?;
        let is_bound_in_jail =
            self.abstract_names.iter().any(|bound| bound.0 == name && bound.1 == expected_type);
        if is_bound_in_jail { Ok(()) } else { Err(Errno::CONNREFUSED) }
    }
}

/// Asserts that a path parsed from `memory` has no NUL byte and is a prefix of `sun_path`.
#[cfg(fuzzing)]
pub(crate) fn parse_memory(memory: &[u8]) {
    if let UnixAddress::Path(path) = RawSocketAddress(memory.to_vec()).unix_address() {
        assert!(!path_bytes(path).contains(&0) && memory[2..].starts_with(path_bytes(path)));
    }
}
