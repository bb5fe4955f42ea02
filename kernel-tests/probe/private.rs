//! Uses ptys, shared memory, temporary files and the loopback through the C library.
//!
//! Each argument names a scenario, with an optional `=VALUE`. The probe prints `ok` or an errno name
//! for each, and panics if an operation succeeds with a wrong result.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io::{Error, Read, Result, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::*;

pub fn run(mode: &str, args: &[String]) -> bool {
    for scenario in args.iter().filter(|_| mode == "private") {
        let (name, value) = scenario.split_once('=').unwrap_or((scenario, ""));
        match run_scenario(name, value) {
            Ok(()) => println!("ok"),
            Err(error) => println!("{:?}", nix::Error::from_raw(error.raw_os_error().unwrap())),
        }
    }
    mode == "private"
}

fn run_scenario(name: &str, value: &str) -> Result<()> {
    let c_value = CString::new(value).unwrap();
    match name {
        "openpty" => {
            let pty = nix::pty::openpty(None, None)?;
            assert_connected(File::from(pty.slave), pty.master.into())
        }
        "ptsname" => {
            open_master().and_then(|(master, path)| assert_connected(open_terminal(&path)?, master))
        }
        "peer-ioctl" => open_master().and_then(|(master, _)| {
            let slave = unsafe { ioctl(master.as_raw_fd(), TIOCGPTPEER, O_RDWR | O_NOCTTY) };
            assert_connected(to_file(slave)?, master)
        }),
        "chmod-pty" => open_master().and_then(|(_master, path)| {
            fs::set_permissions(path, fs::Permissions::from_mode(0o600))
        }),
        "hangup" => check_hangup(),
        "session" => run_session(),
        "open-terminal" => open_terminal(value).map(drop),
        "chmod" => fs::set_permissions(value, fs::metadata(value)?.permissions()),
        "tmpfile" => {
            let stream = unsafe { tmpfile() };
            let file = to_file(if stream.is_null() { -1 } else { unsafe { fileno(stream) } })?;
            assert_eq!(file.metadata()?.nlink(), 0);
            (&file).write_all(b"data")
        }
        "named-tmpfile" => {
            File::options().read(true).write(true).create_new(true).open(value)?;
            fs::remove_file(value)
        }
        "shm" => share_memory(&c_value),
        "shm-create" => to_file(unsafe { shm_open(c_value.as_ptr(), O_RDWR | O_CREAT, 0o600) })?
            .write_all(b"jail"),
        "shm-read" => to_file(unsafe { shm_open(c_value.as_ptr(), O_RDONLY, 0) }).map(drop),
        "shm-unlink" => check_status(unsafe { shm_unlink(c_value.as_ptr()) }).map(drop),
        "semaphore" => share_semaphore(&c_value),
        "serve" => {
            let listener = TcpListener::bind((value, 0))?;
            let client = TcpStream::connect((value, listener.local_addr()?.port()))?;
            assert_eq!(listener.local_addr()?.ip().to_string(), value);
            assert_eq!(client.peer_addr()?, listener.local_addr()?);
            assert_connected(client, listener.accept()?.0)
        }
        "closed-socket" => {
            let (mut address, mut length) = (unsafe { std::mem::zeroed() }, 16);
            let error = check_status(unsafe { getsockname(-1, &mut address, &mut length) });
            assert_eq!(error.unwrap_err().raw_os_error(), Some(EBADF));
            check_status(unsafe { listen(-1, 1) }).map(drop)
        }
        "rebind" => rebind_closed_ports(),
        "connect-nonblocking" => {
            let listener = TcpListener::bind("127.0.0.1:0")?;
            let address = listener.local_addr()?;
            let connect = || TcpStream::connect_timeout(&address, std::time::Duration::MAX);
            drop(connect()?);
            // The close of the client and of the listener must take effect at once.
            assert_eq!(listener.accept()?.0.read(&mut [0])?, 0);
            drop(listener);
            assert_eq!(connect().unwrap_err().raw_os_error(), Some(ECONNREFUSED));
            Ok(())
        }
        "connect" => TcpStream::connect(value).map(drop),
        "serve-unix" => {
            let listener = UnixListener::bind(value)?;
            assert_connected(UnixStream::connect(value)?, listener.accept()?.0)?;
            fs::remove_file(value)
        }
        "restrict-self" => restrict_self(),
        // Runs one scenario in a child process, which prints a line of its own.
        "child" => Command::new(std::env::args().next().unwrap())
            .args(["private", value])
            .status()
            .map(drop),
        _ => panic!("unknown scenario: {name}"),
    }
}

fn check_status(status: c_int) -> Result<c_int> {
    if status < 0 { Err(Error::last_os_error()) } else { Ok(status) }
}

fn to_file(fd: c_int) -> Result<File> {
    check_status(fd).map(|fd| unsafe { File::from_raw_fd(fd) })
}

fn assert_connected<Stream: Read + Write>(mut writer: Stream, mut reader: Stream) -> Result<()> {
    let mut received = [0];
    writer.write_all(b"x")?;
    reader.read_exact(&mut received)?;
    assert_eq!(&received, b"x");
    Ok(())
}

/// Returns a new master, and the path of its slave.
fn open_master() -> Result<(File, String)> {
    let master = to_file(unsafe { posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC) })?;
    let fd = master.as_raw_fd();
    check_status(unsafe { grantpt(fd) | unlockpt(fd) })?;
    Ok((master, unsafe { CStr::from_ptr(ptsname(fd)) }.to_str().unwrap().into()))
}

fn open_terminal(path: &str) -> Result<File> {
    File::options().read(true).write(true).custom_flags(O_NOCTTY | O_NONBLOCK).open(path)
}

/// No other process may hold the master, or the slave would not see its close at once.
fn check_hangup() -> Result<()> {
    let (master, path) = open_master()?;
    let mut slave = open_terminal(&path)?;
    drop(master);
    assert_eq!(slave.write(b"x").unwrap_err().raw_os_error(), Some(EIO));
    Ok(())
}

/// Runs a shell with a new controlling terminal, which it reopens by each of its names.
fn run_session() -> Result<()> {
    let (mut master, path) = open_master()?;
    let slave = open_terminal(&path)?;
    let mut shell = Command::new("sh");
    shell.args(["-ec", "printf a >/dev/tty; printf b >/dev/stdout; printf c >$(tty)"]);
    shell.stdin(slave.try_clone()?).stdout(slave);
    unsafe { shell.pre_exec(|| check_status(setsid() | ioctl(0, TIOCSCTTY, 0)).map(drop)) };
    assert!(shell.status()?.success());
    let mut output = [0; 3];
    master.read_exact(&mut output)?;
    assert_eq!(&output, b"abc");
    Ok(())
}

fn share_memory(name: &CStr) -> Result<()> {
    let open = |flags| to_file(unsafe { shm_open(name.as_ptr(), flags, 0o666) });
    let old_umask = unsafe { umask(0o177) };
    let writer = open(O_RDWR | O_CREAT | O_EXCL);
    unsafe { umask(old_umask) };
    let writer = writer?;
    assert_eq!(writer.metadata()?.mode() & 0o777, 0o600);
    assert_eq!(open(O_RDWR | O_CREAT | O_EXCL).unwrap_err().raw_os_error(), Some(EEXIST));
    assert_connected(writer, open(O_RDONLY)?)?;
    check_status(unsafe { shm_unlink(name.as_ptr()) })?;
    assert_eq!(open(O_RDWR).unwrap_err().raw_os_error(), Some(ENOENT));
    Ok(())
}

fn share_semaphore(name: &CStr) -> Result<()> {
    let open = |flags| match unsafe { sem_open(name.as_ptr(), flags, 0o600, 0) } {
        SEM_FAILED => Err(Error::last_os_error()),
        semaphore => Ok(semaphore),
    };
    let first = open(O_CREAT | O_EXCL)?;
    check_status(unsafe { sem_post(first) | sem_close(first) })?;
    check_status(unsafe { sem_trywait(open(0)?) | sem_unlink(name.as_ptr()) })?;
    assert_eq!(open(0).unwrap_err().raw_os_error(), Some(ENOENT));
    Ok(())
}

/// Finds an unused port as test suites do, by binding a socket and closing it.
fn rebind_closed_ports() -> Result<()> {
    use rustix::net::{AddressFamily, SocketType, bind, getsockname, socket};
    let create_socket = || socket(AddressFamily::INET, SocketType::STREAM, None);
    (0..600).try_for_each(|_| create_socket().map(drop))?;
    let socket = create_socket()?;
    bind(&socket, &std::net::SocketAddrV4::new([127, 0, 0, 1].into(), 0))?;
    let port = std::net::SocketAddr::try_from(getsockname(&socket)?)?.port();
    drop(socket);
    TcpListener::bind(("127.0.0.1", port)).map(drop)
}

/// Applies a Landlock ruleset that refuses only the creation of block devices.
fn restrict_self() -> Result<()> {
    use landlock::{AccessFs, Ruleset, RulesetAttr};
    let ruleset = Ruleset::default().handle_access(AccessFs::MakeBlock).unwrap().create().unwrap();
    let to_error = |error| Error::from_raw_os_error(*landlock::Errno::from(error));
    ruleset.restrict_self().map(drop).map_err(to_error)
}
