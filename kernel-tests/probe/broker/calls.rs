//! The `calls` mode: reads one call per line from stdin, performs it, and prints one line: `ok` and
//! the call's output, or an errno name.
//!
//! A call is an operation of [`perform`] or a system call of [`raw`], followed by its arguments.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};
use std::process::Command;

use landlock::{AccessFs, Ruleset, RulesetAttr};
use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};
use rustix::net;
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use super::raw;

pub fn serve() {
    // Drop capabilities and extra descriptors, so that an unconfined run starts like a jailed one.
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .unwrap();
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };

    for line in io::stdin().lines() {
        let line = line.unwrap();
        match perform(&line.split(' ').collect::<Vec<_>>()) {
            Ok(output) => println!("{}", format!("ok {}", output.escape_debug()).trim_end()),
            Err(error) => println!("{:?}", Errno::from_raw(error.raw_os_error().expect(&line))),
        }
    }
}

fn perform(words: &[&str]) -> io::Result<String> {
    match *words {
        ["read", path] => return fs::read_to_string(path),
        ["list", path] => return list_directory(path),
        ["stat", path] => return fs::metadata(path).map(|metadata| describe_metadata(&metadata)),
        ["run", path] => return Ok(Command::new(path).output()?.status.to_string()),
        ["pid"] => return Ok(std::process::id().to_string()),
        ["parent-pid"] => return Ok(std::os::unix::process::parent_id().to_string()),
        ["bind", path] => return leak_listener(UnixListener::bind_addr(&parse_address(path)?)?),
        ["connect", path] => {
            return Ok(format!(
                "{:?}",
                UnixStream::connect_addr(&parse_address(path)?)?.peer_addr()?
            ));
        }
        ["take-signal", signal] => return Ok(take_pending_signal(signal).to_string()),
        ["signal-child"] => return signal_child(),
        ["write", path] => fs::write(path, "written")?,
        ["append", path] => File::options().append(true).open(path)?.write_all(b"appended")?,
        ["mkdir", path] => fs::create_dir(path)?,
        ["rmdir", path] => fs::remove_dir(path)?,
        ["unlink", path] => fs::remove_file(path)?,
        ["symlink", target, path] => symlink(target, path)?,
        ["link", from, to] => fs::hard_link(from, to)?,
        ["rename", from, to] => fs::rename(from, to)?,
        ["chmod", path, mode] => {
            fs::set_permissions(path, PermissionsExt::from_mode(raw::parse_number(mode) as u32))?
        }
        ["cd", path] => std::env::set_current_dir(path)?,
        ["send", path] => drop(UnixDatagram::unbound()?.send_to_addr(b"x", &parse_address(path)?)?),
        ["send-from-pair", path] => {
            UnixDatagram::pair()?.0.send_to_addr(b"x", &parse_address(path)?)?;
        }
        ["pair"] => drop(UnixStream::pair()?),
        ["chattr", fd] => {
            let fd = unsafe { BorrowedFd::borrow_raw(raw::parse_number(fd) as i32) };
            ioctl_setflags(fd, ioctl_getflags(fd)? | IFlags::NODUMP)?;
        }
        ["block-signal", signal] => parse_signal_set(signal).thread_block()?,
        ["bind-seqpacket", name] => {
            let socket = net::socket(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, None)?;
            net::bind(&socket, &net::SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
            std::mem::forget(socket);
        }
        ["signal-via-async-io", pid] => signal_via_async_io(raw::parse_number(pid) as i32)?,
        ["install-listener"] => install_listener()?,
        ["restrict-reads"] => restrict_reads()?,
        _ => return raw::perform_syscall(words),
    }
    Ok(String::new())
}

pub fn describe_metadata(file: &fs::Metadata) -> String {
    format!("mode {:o} size {}", file.mode(), if file.is_file() { file.len() } else { 0 })
}

fn list_directory(path: &str) -> io::Result<String> {
    let names =
        fs::read_dir(path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names.join(" "))
}

/// Parses `name` as a path, or as `@` followed by an abstract name.
fn parse_address(name: &str) -> io::Result<SocketAddr> {
    name.strip_prefix('@')
        .map_or_else(|| SocketAddr::from_pathname(name), SocketAddr::from_abstract_name)
}

/// Keeps `listener` open on a descriptor from 100 up, and returns its address.
fn leak_listener(listener: UnixListener) -> io::Result<String> {
    unsafe { libc::fcntl(listener.as_raw_fd(), libc::F_DUPFD_CLOEXEC, 100) };
    Ok(format!("{:?}", listener.local_addr()?))
}

fn parse_signal_set(signal: &str) -> SigSet {
    signal.parse::<Signal>().unwrap().into()
}

/// Consumes `signal` if it is pending, and returns whether it was.
fn take_pending_signal(signal: &str) -> bool {
    let no_wait = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    unsafe {
        libc::sigtimedwait(parse_signal_set(signal).as_ref(), std::ptr::null_mut(), &no_wait) > 0
    }
}

fn signal_child() -> io::Result<String> {
    let mut child = Command::new("sleep").arg("600").spawn()?;
    child.kill()?;
    Ok(child.wait()?.to_string())
}

/// Applies a Landlock ruleset that refuses every file read.
fn restrict_reads() -> io::Result<()> {
    let ruleset = Ruleset::default().handle_access(AccessFs::ReadFile).unwrap().create().unwrap();
    let ruleset = Option::<std::os::fd::OwnedFd>::from(ruleset).ok_or(Errno::ENOSYS)?;
    rustix::thread::set_no_new_privs(true)?;
    Errno::result(unsafe {
        libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0)
    })?;
    Ok(())
}

/// Makes the kernel send SIGURG to `pid`, through `F_SETOWN` and `O_ASYNC` on a pipe.
fn signal_via_async_io(pid: i32) -> io::Result<()> {
    const F_SETSIG: i32 = 10;
    let (reader, mut writer) = io::pipe()?;
    for (command, value) in
        [(libc::F_SETOWN, pid), (F_SETSIG, libc::SIGURG), (libc::F_SETFL, libc::O_ASYNC)]
    {
        Errno::result(unsafe { libc::fcntl(reader.as_raw_fd(), command, value) })?;
    }
    writer.write_all(b"x")
}

/// Runs `command` under a seccomp filter with a listener, which exists while this process keeps its
/// descriptor open.
pub fn run_with_listener(command: &[String]) {
    rustix::thread::set_no_new_privs(true).unwrap();
    install_listener().unwrap();
    let status = Command::new(&command[0]).args(&command[1..]).status().unwrap();
    std::process::exit(status.code().unwrap());
}

/// Installs a seccomp filter that allows everything and has a listener.
fn install_listener() -> io::Result<()> {
    let mut allow =
        libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW };
    let program = libc::sock_fprog { len: 1, filter: &raw mut allow };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    Errno::result(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) })?;
    Ok(())
}
