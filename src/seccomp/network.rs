//! The seccomp rules of a jail with network rules or an emulated loopback, and no network namespace.
//!
//! They allow the command only TCP sockets, which only the broker can bind or connect.

use libc::{AF_INET, AF_INET6, AF_UNIX, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET};
use rustix::io::Errno;

use super::bpf::{Action, ArgCondition, FilterBuilder, arg};

/// `SOCK_TYPE_MASK`: the bits of a socket's type that are not flags.
const TYPE_MASK: i32 = 0xf;
const IP_LOCAL_PORT_RANGE: i32 = 51;

/// Every other IP-level option is refused. Some of those choose a packet's next hop or interface,
/// whatever address the socket is connected to.
const ALLOWED_IP_OPTIONS: [(i32, i32); 9] = [
    (IPPROTO_IP, libc::IP_TOS),
    (IPPROTO_IP, libc::IP_TTL),
    (IPPROTO_IP, libc::IP_MTU_DISCOVER),
    (IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT),
    (IPPROTO_IP, IP_LOCAL_PORT_RANGE),
    (IPPROTO_IPV6, libc::IPV6_V6ONLY),
    (IPPROTO_IPV6, libc::IPV6_TCLASS),
    (IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS),
    (IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER),
];

pub(super) fn restrict_ip_sockets(rules: &mut FilterBuilder) {
    restrict_socket_creation(rules);
    restrict_socket_options(rules);
    // With this flag a send connects the socket. This is the error of a kernel without Fast Open.
    for (number, flags) in [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)]
    {
        rules.add(
            number,
            &[arg(flags).has_any(libc::MSG_FASTOPEN)],
            Action::Fail(Errno::OPNOTSUPP),
        );
    }
}

/// The arguments of `socket` that request an IP socket of `socket_type` and `protocol`.
pub(super) fn list_ip_socket_conditions(
    socket_type: i32,
    protocol: i32,
) -> impl Iterator<Item = [ArgCondition; 3]> {
    let has_type = arg(1).bits(TYPE_MASK).is(socket_type);
    [AF_INET, AF_INET6].into_iter().flat_map(move |family| {
        [0, protocol].map(|protocol| [arg(0).is(family), has_type, arg(2).is(protocol)])
    })
}

fn restrict_socket_creation(rules: &mut FilterBuilder) {
    let (family, socket_type, protocol) = (arg(0), arg(1).bits(TYPE_MASK), arg(2));
    let is_stream = socket_type.is(libc::SOCK_STREAM);
    for is_ip in [family.is(AF_INET), family.is(AF_INET6)] {
        for tcp in [0, IPPROTO_TCP] {
            rules.add(libc::SYS_socket, &[is_ip, is_stream, protocol.is(tcp)], Action::Allow);
        }
        // Programs fall back from MPTCP to TCP on this error.
        rules.add(libc::SYS_socket, &[is_ip, is_stream], Action::Fail(Errno::PROTONOSUPPORT));
    }
    for number in [libc::SYS_socket, libc::SYS_socketpair] {
        rules.add(number, &[family.is_not(AF_UNIX)], Action::Fail(Errno::ACCESS));
    }
}

fn restrict_socket_options(rules: &mut FilterBuilder) {
    let mut add_rule = |level, option, action| {
        rules.add(libc::SYS_setsockopt, &[arg(1).is(level), arg(2).is(option)], action);
    };
    for (level, option) in ALLOWED_IP_OPTIONS {
        add_rule(level, option, Action::Allow);
    }
    // glibc's resolver fails if it cannot set these on the substitute for its UDP socket.
    add_rule(IPPROTO_IP, libc::IP_RECVERR, Action::ReturnZero);
    add_rule(IPPROTO_IPV6, libc::IPV6_RECVERR, Action::ReturnZero);
    // This defers the connection to the first send.
    add_rule(IPPROTO_TCP, libc::TCP_FASTOPEN_CONNECT, Action::Fail(Errno::OPNOTSUPP));
    // The `smc` upper-layer protocol converts a TCP socket to a family that the broker and Landlock
    // do not restrict.
    add_rule(IPPROTO_TCP, libc::TCP_ULP, Action::Fail(Errno::PERM));
    // These would send packets for a loopback address out of another interface.
    add_rule(SOL_SOCKET, libc::SO_BINDTODEVICE, Action::Fail(Errno::PERM));
    add_rule(SOL_SOCKET, libc::SO_BINDTOIFINDEX, Action::Fail(Errno::PERM));
    for level in [IPPROTO_IP, IPPROTO_IPV6] {
        rules.add(libc::SYS_setsockopt, &[arg(1).is(level)], Action::Fail(Errno::NOPROTOOPT));
    }
}
