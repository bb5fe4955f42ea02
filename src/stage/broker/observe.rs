//! Reports each trapped system call to the engine, for `--explain` and `--learn`. It enforces
//! nothing.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use libc::{AT_FDCWD, AT_SYMLINK_NOFOLLOW};
use rustix::fs::OFlags;
use rustix::net::SocketType;
use rustix::net::sockopt::socket_type;

use super::Broker;
use super::caller::Caller;
use super::sockets::{RawSocketAddress, UnixAddress};
use crate::path::{FinalComponent, ResolutionTrace, ResolvedPath, path_bytes};
use crate::plan::BrokerFeatures;
use crate::protocol::{FileOperation, ObservedAccess, ObservedFile, Presence};
use crate::seccomp::{AttrChange, PathArg, Syscall, WRITE_FLAGS};
use crate::stage::network::{DNS_PORT, parse_socket_address};

/// A name with this many digits contains a date, a time or a counter.
const MIN_GENERATED_DIGITS: usize = 8;
/// The length of the random part of a name from `mkstemp` or `mkdtemp`.
const RANDOM_SUFFIX_LENGTH: usize = 6;

/// One system call that is being reported.
struct Observer<'a> {
    broker: &'a Broker,
    caller: &'a Caller<'a>,
    /// Whether it creates a file exclusively with a mode for the owner alone, as `mkstemp` does.
    is_private_creation: bool,
}

impl Broker {
    pub(super) fn observe_syscall(&self, caller: &Caller, syscall: Syscall) {
        use FileOperation::*;
        let is_private_creation = match syscall {
            Syscall::Open { flags, mode, .. } => {
                flags as i32 & libc::O_EXCL != 0 && mode & 0o77 == 0
            }
            Syscall::Mkdir { mode, .. } => mode & 0o77 == 0,
            _ => false,
        };
        let observer = Observer { broker: self, caller, is_private_creation };
        match syscall {
            Syscall::Open { path_arg, flags, .. } => observer.record_open(path_arg, flags),
            Syscall::Mkdir { path_arg, .. } => observer.record_entry(CreateDirectory, path_arg),
            Syscall::Mknod { path_arg, .. } | Syscall::Symlink { path_arg, .. } => {
                observer.record_entry(CreateSpecial, path_arg)
            }
            Syscall::Unlink { path_arg, .. } => observer.record_entry(Remove, path_arg),
            Syscall::Link { from, to } => observer.record_move((Stat, from), (CreateSpecial, to)),
            Syscall::Rename { from, to, .. } => observer.record_move((Remove, from), (Replace, to)),
            Syscall::Truncate { path_arg, .. } => observer.record_object(Write, path_arg),
            Syscall::SetAttr { path_arg, change } => {
                observer.record_object(SetAttr, path_arg);
                if let (AttrChange::Owner(_, gid), true) = (change, self.seccomp.has_namespaces) {
                    self.events.push_access(ObservedAccess::ChangeGroup(gid));
                }
            }
            Syscall::Exec { path_arg } => observer.record_object(Exec, path_arg),
            Syscall::Chdir { path_arg } => observer.record_object(Chdir, path_arg),
            Syscall::Stat { path_arg, checks_write } => {
                observer.record_object(if checks_write { CheckWritable } else { Stat }, path_arg)
            }
            Syscall::Bind { address, length, .. }
            | Syscall::Connect { address, length, .. }
            | Syscall::SendTo { address, length } => {
                observer.record_socket(syscall, address, length)
            }
            // With an emulated loopback, the broker creates a TCP socket, and refuses the others.
            Syscall::Socket { flags, .. }
                if !self.has_feature(BrokerFeatures::NETWORK)
                    && (self.seccomp.no_network || flags & libc::SOCK_STREAM == 0) =>
            {
                self.events.push_access(ObservedAccess::Network)
            }
            Syscall::Restricted { restriction, .. } => {
                self.events.push_access(ObservedAccess::Restricted(restriction))
            }
            Syscall::Socket { .. }
            | Syscall::Listen { .. }
            | Syscall::Schedule { .. }
            | Syscall::Signal { .. }
            | Syscall::AsyncRequest { .. }
            | Syscall::OpenPtySlave { .. }
            | Syscall::GetXattr { .. }
            | Syscall::RestrictSelf
            | Syscall::SocketName { .. }
            | Syscall::Fork
            | Syscall::Umask { .. } => {}
        }
    }
}

impl Observer<'_> {
    fn record_open(&self, path_arg: PathArg, raw_flags: u32) {
        let flags = OFlags::from_bits_retain(raw_flags);
        let operation = match flags {
            _ if flags.contains(OFlags::PATH) => FileOperation::Stat,
            _ if flags.contains(OFlags::TMPFILE) => FileOperation::CreateUnnamed,
            _ if flags.contains(OFlags::CREATE | OFlags::EXCL) => FileOperation::CreateExclusive,
            _ if flags.contains(OFlags::CREATE) => FileOperation::Create,
            _ if raw_flags as i32 & WRITE_FLAGS != 0 => FileOperation::Write,
            _ => FileOperation::Read,
        };
        if let Ok(path) = self.caller.read_path(path_arg) {
            self.record_path(operation, path_arg.dirfd, &path, FinalComponent::for_open(flags));
        }
    }

    fn record_path(
        &self,
        operation: FileOperation,
        dirfd: i32,
        path: &Path,
        final_component: FinalComponent,
    ) {
        if let Ok(resolved) = self.caller.resolve_at(dirfd, path, final_component) {
            let follows_symlink =
                matches!(final_component, FinalComponent::Follow | FinalComponent::Create);
            self.record(operation, &resolved, follows_symlink);
        }
    }

    fn record_entry(&self, operation: FileOperation, path_arg: PathArg) {
        if let Ok(resolved) = self.caller.resolve_entry(path_arg) {
            self.record(operation, &resolved, false);
        }
    }

    fn record_object(&self, operation: FileOperation, path_arg: PathArg) {
        if let Ok(resolved) = self.caller.resolve_object(path_arg) {
            self.record(operation, &resolved, path_arg.flags & AT_SYMLINK_NOFOLLOW == 0);
        }
    }

    fn record_move(&self, from: (FileOperation, PathArg), to: (FileOperation, PathArg)) {
        let source = match from.0 {
            FileOperation::Remove => self.caller.resolve_entry(from.1),
            _ => self.caller.resolve_object(from.1),
        };
        let (Ok(source), Ok(target)) = (source, self.caller.resolve_entry(to.1)) else { return };
        let access = match [(from.0, source), (to.0, target)]
            .map(|(operation, resolved)| self.describe(operation, &resolved, false))
        {
            [Some(source), Some(target)] => ObservedAccess::Move(Box::new([source, target])),
            [None, Some(target)] => ObservedAccess::File(target),
            [_, None] => return,
        };
        self.broker.events.push_access(access);
    }

    fn record_socket(&self, syscall: Syscall, address: u64, length: i32) {
        let Ok(address) = RawSocketAddress::read(self.caller, address, length) else { return };
        if let UnixAddress::Path(path) = address.unix_address() {
            let (operation, final_component) = match syscall {
                Syscall::Bind { .. } => (FileOperation::CreateSpecial, FinalComponent::Entry),
                _ => (FileOperation::Connect, FinalComponent::Follow),
            };
            self.record_path(operation, AT_FDCWD, path, final_component);
        } else if let Some(address) = parse_socket_address(address.as_bytes())
            && let Some(access) = self.classify_ip_syscall(syscall, address)
        {
            self.broker.events.push_access(access);
        }
    }

    fn classify_ip_syscall(&self, syscall: Syscall, address: SocketAddr) -> Option<ObservedAccess> {
        let host = address.ip().to_canonical();
        let is_bind = matches!(syscall, Syscall::Bind { .. });
        let is_remote = !is_bind && !host.is_loopback() && !host.is_unspecified();
        if !self.broker.has_feature(BrokerFeatures::NETWORK) {
            // Programs bind such an address to test for IPv6, or for a server of their own.
            let is_own = is_bind && host.is_loopback() && address.port() == 0;
            let access =
                if is_remote { ObservedAccess::Network } else { ObservedAccess::LocalNetwork };
            return (!is_own).then_some(access);
        }
        // The relay reports TCP connections and name lookups itself.
        let is_datagram = || match syscall {
            Syscall::Connect { socket, .. } => {
                let socket = self.caller.duplicate_fd(socket);
                socket.and_then(socket_type).is_ok_and(|kind| kind != SocketType::STREAM)
            }
            _ => true,
        };
        (is_remote && address.port() != DNS_PORT && is_datagram())
            .then_some(ObservedAccess::Datagram(SocketAddr::new(host, address.port())))
    }

    fn record(&self, operation: FileOperation, resolved: &ResolvedPath, follows_symlink: bool) {
        if let Some(file) = self.describe(operation, resolved, follows_symlink) {
            self.broker.events.push_access(ObservedAccess::File(file));
        }
    }

    /// Returns `None` if the access needs no report. Reports the directories that the path leaves
    /// through `..`, which the jail must also contain.
    fn describe(
        &self,
        operation: FileOperation,
        resolved: &ResolvedPath,
        follows_symlink: bool,
    ) -> Option<ObservedFile> {
        // A file that is reached through a descriptor was reported when it was opened, but a change
        // to its attributes needs more than that open did.
        let is_linked_file = |stat: &crate::path::Stat| {
            stat.nlink > 0 && (stat.file_type.is_file() || stat.file_type.is_dir())
        };
        if resolved.via_magic_link
            && !(operation == FileOperation::SetAttr && resolved.stat().is_some_and(is_linked_file))
        {
            return None;
        }
        let presence = Presence::of(&resolved.lookup);
        let alias = resolved.trace.alternate_paths.first().filter(|_| !resolved.via_magic_link);
        let mut file = ObservedFile {
            operation,
            path: resolved.real_path.clone(),
            alias: alias.cloned().unwrap_or_default(),
            presence,
            follows_symlink,
            has_generated_name: operation.is_creation()
                && is_generated_name(
                    &resolved.real_path,
                    self.is_private_creation,
                    self.caller.tid,
                ),
        };
        // `/proc` is granted as a whole, and has paths for every process.
        if file.path.starts_with("/proc") {
            match operation {
                _ if presence != Presence::Present => return None,
                FileOperation::Stat | FileOperation::Chdir | FileOperation::CheckWritable => {
                    return None;
                }
                FileOperation::Read => (file.path, file.alias) = ("/proc".into(), PathBuf::new()),
                _ => {}
            }
        }
        let ResolutionTrace { dot_dot_directories, symlinks, .. } = &resolved.trace;
        // `alias` is normalized lexically, so it can lack a symlink that precedes a `..`.
        let symlinks = symlinks.iter().filter(|_| !dot_dot_directories.is_empty());
        for path in dot_dot_directories.iter().chain(symlinks.map(|(symlink, _)| symlink)) {
            self.broker.events.push_access(ObservedAccess::File(ObservedFile {
                operation: FileOperation::Stat,
                path: path.clone(),
                alias: PathBuf::new(),
                presence: Presence::Present,
                follows_symlink: false,
                has_generated_name: false,
            }));
        }
        Some(file)
    }
}

/// Whether the last component of `path` appears to contain a timestamp, the caller's `pid`, or a
/// random string.
fn is_generated_name(path: &Path, is_private_creation: bool, pid: i32) -> bool {
    let name = path_bytes(path.file_name().unwrap_or_default().as_ref());
    let mut words = name.split(|byte| !byte.is_ascii_alphanumeric());
    let is_random = |word: &[u8]| {
        word.len() >= RANDOM_SUFFIX_LENGTH && !word[1..].iter().all(u8::is_ascii_lowercase)
    };
    name.iter().filter(|byte| byte.is_ascii_digit()).count() >= MIN_GENERATED_DIGITS
        || (is_private_creation && words.clone().any(is_random))
        || words.any(|word| word.len() < name.len() && word == pid.to_string().as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generated_name_has_a_timestamp_a_pid_or_a_random_string() {
        let is_generated =
            |name: &str, is_private| is_generated_name(name.as_ref(), is_private, 71);
        assert!(is_generated("/a/2031-04-05T06_07.log", false) && is_generated("/a/x.71", false));
        assert!(is_generated("/a/ccX4bQ9z.s", true) && !is_generated("/a/ccX4bQ9z.s", false));
        for name in ["/20310405/a", "/a/report-2031.txt", "/a/x.710", "/a/71", "/a/Makefile"] {
            assert!(!is_generated(name, true), "{name}");
        }
    }
}
