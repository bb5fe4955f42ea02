//! Probes of the network rules.

use std::io::{self, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::net::{
    Shutdown, SocketAddr, SocketAddrV4, TcpListener, TcpStream, ToSocketAddrs, UdpSocket,
};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketType, ipproto,
    sockopt,
};

pub fn run(name: &str, args: &[String]) -> bool {
    if name != "network" {
        return false;
    }
    for words in args {
        match run_operation(&words.splitn(3, ' ').collect::<Vec<_>>()) {
            Ok(output) => println!("{output}"),
            Err(error) => match error.raw_os_error() {
                Some(errno) => println!("{:?}", Errno::from_raw(errno)),
                None => println!("unresolved"),
            },
        }
    }
    true
}

fn run_operation(words: &[&str]) -> io::Result<String> {
    let ok = |()| "ok".to_owned();
    match *words {
        ["resolve", name] => resolve(&format!("{name}:1")).map(|address| address.ip().to_string()),
        ["request", address] => send_request(TcpStream::connect(address)?, "ping\n"),
        ["request", address, text] => send_request(TcpStream::connect(address)?, text),
        ["send-and-exit", address, size] => {
            TcpStream::connect(address)?.write_all(&vec![0; size.parse().unwrap()]).map(ok)
        }
        ["pass", address] => pass_socket(TcpStream::connect(address)?).map(ok),
        ["pass", address, count] => (0..count.parse().unwrap())
            .try_for_each(|_| pass_socket(TcpStream::connect(address)?))
            .map(ok),
        ["wait"] => io::stdin().read(&mut [0]).map(drop).map(ok),
        ["serve", address] => serve(TcpListener::bind(address)?).map(ok),
        ["serve-unbound"] => {
            let socket = create_tcp_socket()?;
            net::listen(&socket, 1)?;
            TcpListener::from(socket)
                .local_addr()
                .map(|address| address.ip().is_loopback().to_string())
        }
        ["udp", address] => {
            UdpSocket::bind("0.0.0.0:0")?.send_to(b"ping", address).map(drop).map(ok)
        }
        ["udp-unbound", address] => {
            let socket = net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
            UdpSocket::from(socket).send_to(b"ping", address).map(drop).map(ok)
        }
        ["fast-open", address] => {
            let flags = SendFlags::from_bits_retain(libc::MSG_FASTOPEN as u32);
            Ok(net::sendto(create_tcp_socket()?, b"ping", flags, &resolve(address)?)
                .map(drop)
                .map(ok)?)
        }
        ["mptcp", address] => {
            let socket =
                net::socket(AddressFamily::INET, SocketType::STREAM, Some(ipproto::MPTCP))?;
            net::connect(&socket, &resolve(address)?)?;
            send_request(socket.into(), "ping\n")
        }
        ["reconnect", first, second] => {
            let socket = TcpStream::connect(first)?;
            net::connect_unspec(&socket)?;
            let _ = socket.take_error();
            net::connect(&socket, &resolve(second)?)?;
            send_request(socket, "ping\n")
        }
        ["set-option", level, option] => {
            let (socket, value) = (create_tcp_socket()?, 1i32);
            let (level, option) = (level.parse().unwrap(), option.parse().unwrap());
            let result = unsafe {
                libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const value).cast(), 4)
            };
            Ok(Errno::result(result).map(drop).map(ok)?)
        }
        ["rewrite", addresses, count] => {
            let (allowed, forbidden) = addresses.split_once(',').unwrap();
            rewrite_address([resolve(allowed)?, resolve(forbidden)?], count.parse().unwrap())
        }
        ["swap", address, count] => {
            swap_descriptor(address.parse().unwrap(), count.parse().unwrap()).map(ok)
        }
        _ => panic!("unknown operation: {words:?}"),
    }
}

fn resolve(address: &str) -> io::Result<SocketAddr> {
    Ok(address.to_socket_addrs()?.next().unwrap())
}

fn create_tcp_socket() -> io::Result<OwnedFd> {
    Ok(net::socket(AddressFamily::INET, SocketType::STREAM, None)?)
}

/// Sends `request`, half-closes, and returns the response.
fn send_request(mut stream: TcpStream, request: &str) -> io::Result<String> {
    stream.write_all(request.as_bytes())?;
    // After a reset this fails with `ENOTCONN`, and the read reports the reset.
    let _ = stream.shutdown(Shutdown::Write);
    let mut response = String::new();
    stream.read_to_string(&mut response).map(|_| response)
}

/// Sends `stream` to the test, over the unix socket on standard input.
fn pass_socket(stream: TcpStream) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, fds) = (SendAncillaryBuffer::new(&mut space), [stream.as_fd()]);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    Ok(net::sendmsg(io::stdin(), &[IoSlice::new(&[0])], &mut control, SendFlags::empty())
        .map(drop)?)
}

/// Answers each request with `jail`, until the probe exits.
fn serve(listener: TcpListener) -> io::Result<()> {
    let answer_requests = move || {
        for mut stream in listener.incoming().flatten() {
            let _ = io::copy(&mut stream, &mut io::sink()).and_then(|_| stream.write_all(b"jail"));
        }
    };
    thread::Builder::new().spawn(answer_requests).map(drop)
}

/// The first eight bytes of a `sockaddr_in`. The other eight are zero.
fn encode_address(address: SocketAddrV4) -> u64 {
    let family = (libc::AF_INET as u16).to_ne_bytes();
    let bytes = [&family[..], &address.port().to_be_bytes(), &address.ip().octets()].concat();
    u64::from_ne_bytes(bytes.try_into().unwrap())
}

/// Runs `attempt` `count` times while another thread calls `interfere` with alternating indexes.
fn run_race(
    count: usize,
    interfere: impl Fn(usize) + Sync,
    attempt: impl FnMut(usize) -> io::Result<()>,
) -> io::Result<()> {
    let is_finished = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            for index in [0, 1].into_iter().cycle().take_while(|_| !is_finished.load(Relaxed)) {
                interfere(index);
                // Shorter than one brokered call. Spinning would take the CPU from the broker.
                thread::sleep(Duration::from_micros(20));
            }
        });
        let result = (0..count).try_for_each(attempt);
        is_finished.store(true, Relaxed);
        result
    })
}

/// Connects while a second thread rewrites the address. Reports whether both outcomes occurred.
fn rewrite_address(addresses: [SocketAddr; 2], count: usize) -> io::Result<String> {
    let encoded = addresses.map(|address| encode_address(address.to_string().parse().unwrap()));
    let shared = [AtomicU64::new(encoded[0]), AtomicU64::new(0)];
    let mut outcomes = [false; 2];
    let attempt = |_| {
        let socket = create_tcp_socket()?;
        sockopt::set_socket_linger(&socket, Some(Default::default()))?;
        let result = unsafe { libc::connect(socket.as_raw_fd(), shared.as_ptr().cast(), 16) };
        outcomes[usize::from(result == 0)] = true;
        Ok(())
    };
    run_race(count, |index| shared[0].store(encoded[index], Relaxed), attempt)?;
    Ok(format!("{outcomes:?}"))
}

/// Connects while a second thread swaps the descriptor between a unix socket and a TCP socket, and
/// the address between the two families.
fn swap_descriptor(forbidden: SocketAddrV4, count: usize) -> io::Result<()> {
    let sockets =
        [net::socket(AddressFamily::UNIX, SocketType::STREAM, None)?, create_tcp_socket()?];
    let (target, encoded) =
        (sockets[0].try_clone()?, [libc::AF_UNIX as u64, encode_address(forbidden)]);
    let shared = [AtomicU64::new(0), AtomicU64::new(0)];
    let interfere = |index: usize| {
        shared[0].store(encoded[index], Relaxed);
        unsafe { libc::dup2(sockets[index].as_raw_fd(), target.as_raw_fd()) };
    };
    run_race(count, interfere, |_| {
        unsafe { libc::connect(target.as_raw_fd(), shared.as_ptr().cast(), 16) };
        Ok(())
    })
}
