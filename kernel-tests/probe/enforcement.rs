//! The probe modes that exercise Landlock, the mounts and the seccomp filter.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{MetadataExt, chown, fchown};
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::SystemTime;

use nix::errno::Errno;
use rustix::fs::{Mode, OFlags, XattrFlags};
use rustix::net::{AddressFamily, SocketType, ipproto};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

pub fn run(name: &str, args: &[String]) -> bool {
    match name {
        "attempts" => args.iter().for_each(|words| print_attempt_result(words)),
        "descriptors" => print_open_fds(),
        "host-without" => exec_without_feature(&args[0], &args[1..]),
        _ => return false,
    }
    true
}

/// Performs the attempt `words`, and prints `ok` or an errno name.
fn print_attempt_result(words: &str) {
    match attempt(&words.split(' ').collect::<Vec<_>>()) {
        Ok(()) => println!("ok"),
        Err(error) => println!("{:?}", Errno::from_raw(error.raw_os_error().unwrap())),
    }
}

fn attempt(words: &[&str]) -> io::Result<()> {
    let handlers = [
        attempt_file_access,
        attempt_metadata_change,
        attempt_socket_access,
        attempt_signal,
        attempt_privileged_syscall,
    ];
    let result = handlers.iter().find_map(|attempt| attempt(words).transpose());
    result.unwrap_or_else(|| panic!("unknown attempt: {words:?}"))
}

/// `Ok(None)` means that the function does not implement the operation.
type AttemptResult = io::Result<Option<()>>;

macro_rules! syscall {
    ($number:expr $(, $argument:expr)*) => {{
        let [a, b, c, d, e] = pad_arguments(&[$($argument as usize),*]);
        Errno::result(unsafe { libc::syscall($number, a, b, c, d, e) }).map(drop)
    }};
}

fn pad_arguments(arguments: &[usize]) -> [usize; 5] {
    std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0))
}

fn attempt_file_access(words: &[&str]) -> AttemptResult {
    match *words {
        ["stat", path] => _ = fs::metadata(path)?,
        ["read", path] => drop(File::open(path)?),
        ["list", path] => drop(fs::read_dir(path)?),
        ["write", path] => drop(File::options().write(true).open(path)?),
        ["name-thread"] => name_other_thread()?,
        ["create", path] => File::create_new(path).and_then(|_| fs::remove_file(path))?,
        ["rename", from, to] => fs::rename(from, to).and_then(|()| fs::rename(to, from))?,
        // The file need not be executable code: the kernel returns `ENOEXEC` only after the access
        // check.
        ["run", path] => {
            let path = CString::new(path)?;
            match nix::unistd::execv(&path, &[&path]).unwrap_err() {
                Errno::ENOEXEC | Errno::ETXTBSY => {}
                errno => return Err(errno.into()),
            }
        }
        _ => return Ok(None),
    }
    Ok(Some(()))
}

/// For any thread but the caller, `pthread_setname_np` writes to `/proc/self/task/TID/comm`.
fn name_other_thread() -> io::Result<()> {
    use std::os::unix::thread::JoinHandleExt;
    let thread =
        std::thread::spawn(|| std::thread::sleep(std::time::Duration::MAX)).into_pthread_t();
    let mut name = [0u8; 16];
    match unsafe { libc::pthread_setname_np(thread, c"renamed".as_ptr()) } {
        0 => unsafe { libc::pthread_getname_np(thread, name.as_mut_ptr().cast(), name.len()) },
        errno => return Err(io::Error::from_raw_os_error(errno)),
    };
    assert!(name.starts_with(b"renamed\0"));
    Ok(())
}

/// Modes and owners are set to their current values, so a success changes nothing.
fn attempt_metadata_change(words: &[&str]) -> AttemptResult {
    let [name, path] = *words else { return Ok(None) };
    let (open, stat) = (|| File::open(path), || fs::metadata(path));
    let (c_path, dirfd) = (CString::new(path)?, libc::AT_FDCWD);
    match name {
        "truncate" => nix::unistd::truncate(path, 0)?,
        "read-truncating" => drop(rustix::fs::open(path, OFlags::TRUNC, Mode::empty())?),
        "chmod" => fs::set_permissions(path, stat()?.permissions())?,
        "fchmod" => open()?.set_permissions(stat()?.permissions())?,
        "fchmodat2" => syscall!(452, dirfd, c_path.as_ptr(), stat()?.mode() & 0o7777)?,
        "chown" => chown(path, Some(stat()?.uid()), None)?,
        "fchown" => fchown(open()?, Some(stat()?.uid()), None)?,
        "utimens" => syscall!(libc::SYS_utimensat, dirfd, c_path.as_ptr())?,
        "futimens" => open()?.set_modified(SystemTime::now())?,
        "setxattr" => rustix::fs::setxattr(path, "user.probe", b"x", XattrFlags::empty())?,
        "fsetxattr" => rustix::fs::fsetxattr(open()?, "user.probe", b"x", XattrFlags::empty())?,
        "setflags" => rustix::fs::ioctl_setflags(open()?, rustix::fs::ioctl_getflags(open()?)?)?,
        _ => return Ok(None),
    }
    Ok(Some(()))
}

fn attempt_socket_access(words: &[&str]) -> AttemptResult {
    match *words {
        ["connect", path] => drop(UnixStream::connect(path)?),
        ["connect-abstract", name] => {
            UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
        }
        ["send", path] => drop(UnixDatagram::unbound()?.send_to(b"x", path)?),
        ["send-from-pair", path] => drop(UnixDatagram::pair()?.0.send_to(b"x", path)?),
        ["serve", path] => {
            let _server = UnixListener::bind(path)?;
            UnixStream::connect(path)?;
            fs::remove_file(path)?;
        }
        ["serve-loopback"] => {
            let server = TcpListener::bind("127.0.0.1:0")?;
            TcpStream::connect(server.local_addr()?)?;
        }
        ["tcp", address] => TcpStream::connect(address)?.write_all(b"x")?,
        ["mptcp", address] => {
            let (family, protocol) = (AddressFamily::INET, Some(ipproto::MPTCP));
            let socket = rustix::net::socket(family, SocketType::STREAM, protocol)?;
            rustix::net::connect(socket, &address.parse::<std::net::SocketAddr>().unwrap())?;
        }
        // On loopback, ICMP "port unreachable" arrives before `send` returns.
        ["udp", address] => {
            let socket = UdpSocket::bind("127.0.0.1:0")?;
            socket.connect(address)?;
            socket.send(b"x")?;
            socket.take_error()?.map_or(Ok(()), Err)?;
        }
        _ => return Ok(None),
    }
    Ok(Some(()))
}

/// Each method sends SIGIO, whose default action terminates the target.
fn attempt_signal(words: &[&str]) -> AttemptResult {
    let ["signal", method, pid] = *words else { return Ok(None) };
    let (pid, signal) = (pid.parse::<i32>().unwrap(), libc::SIGIO);
    assert!(pid > 1);
    match method {
        "kill" => syscall!(libc::SYS_kill, pid, signal)?,
        "killpg" => syscall!(libc::SYS_kill, -pid, signal)?,
        "tkill" => syscall!(libc::SYS_tkill, pid, signal)?,
        "tgkill" => syscall!(libc::SYS_tgkill, pid, pid, signal)?,
        "sigqueue" => {
            let mut info: libc::siginfo_t = unsafe { std::mem::zeroed() };
            info.si_code = libc::SI_QUEUE;
            syscall!(libc::SYS_rt_sigqueueinfo, pid, signal, &raw const info)?;
        }
        "pidfd" => {
            let pid = rustix::process::Pid::from_raw(pid).unwrap();
            let handle = rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty())?;
            syscall!(libc::SYS_pidfd_send_signal, handle.as_raw_fd(), signal)?;
        }
        "owner" => {
            let (reader, mut writer) = io::pipe()?;
            syscall!(libc::SYS_fcntl, reader.as_raw_fd(), libc::F_SETOWN, pid)?;
            syscall!(libc::SYS_fcntl, reader.as_raw_fd(), libc::F_SETFL, libc::O_ASYNC)?;
            writer.write_all(b"x")?;
        }
        _ => return Ok(None),
    }
    Ok(Some(()))
}

/// Most of these pass invalid arguments, so that the kernel fails them with an errno other than the
/// filter's.
fn attempt_privileged_syscall(words: &[&str]) -> AttemptResult {
    match *words {
        ["unshare"] => syscall!(libc::SYS_unshare, libc::CLONE_NEWUSER | libc::CLONE_PARENT)?,
        ["clone"] => syscall!(libc::SYS_clone, libc::CLONE_NEWUSER | libc::CLONE_FS)?,
        ["clone3"] => syscall!(libc::SYS_clone3, 0)?,
        ["keyctl"] => syscall!(libc::SYS_keyctl, -1_i32)?,
        ["add_key"] => syscall!(libc::SYS_add_key, 0)?,
        ["request_key"] => syscall!(libc::SYS_request_key, 0)?,
        ["io_uring"] => syscall!(libc::SYS_io_uring_setup, 0)?,
        ["bpf"] => syscall!(libc::SYS_bpf, -1_i32)?,
        #[cfg(target_arch = "x86_64")]
        ["i386"] => {
            let mut result = 20; // getpid
            unsafe { std::arch::asm!("int 0x80", inout("eax") result, clobber_abi("C")) };
            if result < 0 {
                return Err(io::Error::from_raw_os_error(-result));
            }
        }
        ["remount", path] => {
            rustix::mount::mount_remount(path, rustix::mount::MountFlags::BIND, "")?;
        }
        ["clear-read-only", path] => {
            let (path, change) = (CString::new(path)?, [0, libc::MOUNT_ATTR_RDONLY, 0, 0]);
            let (dirfd, size) = (libc::AT_FDCWD, size_of_val(&change));
            syscall!(libc::SYS_mount_setattr, dirfd, path.as_ptr(), 0, change.as_ptr(), size)?;
        }
        ["ioctl", path] => {
            const RNDGETENTCNT: usize = 0x8004_5200;
            let (device, mut count) = (File::open(path)?, 0);
            syscall!(libc::SYS_ioctl, device.as_raw_fd(), RNDGETENTCNT, &raw mut count)?;
        }
        _ => return Ok(None),
    }
    Ok(Some(()))
}

fn print_open_fds() {
    let open = (0..4096).filter(|&fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } >= 0);
    println!("{:?}", open.collect::<Vec<_>>());
}

/// Executes `command` under a seccomp filter that simulates a host without `feature`.
fn exec_without_feature(feature: &str, command: &[String]) {
    let landlock = [(libc::SYS_landlock_create_ruleset, Vec::new())];
    match feature {
        "landlock" => install_errno_filter(landlock, libc::ENOSYS),
        "landlock-enabled" => install_errno_filter(landlock, libc::EOPNOTSUPP),
        "broker" => install_errno_filter([(libc::SYS_process_vm_readv, Vec::new())], libc::EPERM),
        "fdatasync" => install_errno_filter([(libc::SYS_fdatasync, Vec::new())], libc::EIO),
        "fsync" => install_errno_filter([(libc::SYS_fsync, Vec::new())], libc::EIO),
        // As Docker's default profile does.
        "namespaces" => {
            let match_flag = |flag: i32| {
                let (width, test) = (SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(flag as u64));
                let condition = SeccompCondition::new(0, width, test, flag as u64).unwrap();
                SeccompRule::new(vec![condition]).unwrap()
            };
            let flags = || vec![match_flag(libc::CLONE_NEWUSER), match_flag(libc::CLONE_NEWNS)];
            install_errno_filter(
                [(libc::SYS_clone, flags()), (libc::SYS_unshare, flags())],
                libc::EPERM,
            );
            install_errno_filter([(libc::SYS_pidfd_getfd, Vec::new())], libc::EPERM);
            install_errno_filter([(libc::SYS_clone3, Vec::new())], libc::ENOSYS);
        }
        _ => panic!("unknown feature: {feature}"),
    }
    panic!("{}", Command::new(&command[0]).args(&command[1..]).exec());
}

fn install_errno_filter(calls: impl Into<BTreeMap<i64, Vec<SeccompRule>>>, errno: i32) {
    let (otherwise, refusal) = (SeccompAction::Allow, SeccompAction::Errno(errno as u32));
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(calls.into(), otherwise, refusal, architecture).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}
