//! Adds addresses and local routes to the jail's `lo`, with
//! [rtnetlink(7)](https://man7.org/linux/man-pages/man7/rtnetlink.7.html).

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{RecvFlags, SendFlags, recv, sendto};
use socket2::Socket;

/// `lo` has this interface index in every network namespace.
const LOOPBACK_INDEX: u32 = 1;
/// The size of `struct nlmsghdr`.
const HEADER_BYTES: usize = 16;

/// A `NETLINK_ROUTE` socket of the jail's network namespace.
pub(super) struct RouteSocket(pub Socket);

impl RouteSocket {
    /// On `lo`, an IPv4 address also makes its whole prefix local.
    pub(super) fn add_address(&self, address: IpNet) -> io::Result<()> {
        // `struct ifaddrmsg`
        let mut body = vec![get_family(address), address.prefix_len(), 0, libc::RT_SCOPE_UNIVERSE];
        body.extend(LOOPBACK_INDEX.to_ne_bytes());
        push_attribute(&mut body, libc::IFA_LOCAL, &get_octets(address.addr()));
        self.send_request(libc::RTM_NEWADDR, &body)
    }

    /// Delivers packets for `range` to the sockets of this namespace.
    pub(super) fn add_local_route(&self, range: IpNet) -> io::Result<()> {
        // `struct rtmsg`
        let mut body = vec![get_family(range), range.prefix_len(), 0, 0];
        body.extend([
            libc::RT_TABLE_LOCAL,
            libc::RTPROT_STATIC,
            libc::RT_SCOPE_HOST,
            libc::RTN_LOCAL,
        ]);
        body.extend(0u32.to_ne_bytes());
        push_attribute(&mut body, libc::RTA_DST, &get_octets(range.network()));
        push_attribute(&mut body, libc::RTA_OIF, &LOOPBACK_INDEX.to_ne_bytes());
        self.send_request(libc::RTM_NEWROUTE, &body)
    }

    fn send_request(&self, message_type: u16, body: &[u8]) -> io::Result<()> {
        let length = (HEADER_BYTES + body.len()) as u32;
        let flags = (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16;
        let header =
            [&length.to_ne_bytes()[..], &message_type.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]];
        // With an explicit destination the kernel checks the sender's capabilities alone, and not
        // also those of the stage, which created the socket (`NETLINK_SKB_DST`).
        let message = [&header.concat(), body].concat();
        sendto(&self.0, &message, SendFlags::empty(), &SocketAddrNetlink::new(0, 0))?;

        // The kernel has processed the request during the send. `struct nlmsgerr` begins with the result.
        let mut reply = [0; 256];
        let (length, _) = recv(&self.0, &mut reply, RecvFlags::empty())?;
        let result = reply[..length]
            .get(HEADER_BYTES..)
            .and_then(<[u8]>::first_chunk)
            .ok_or(Errno::BADMSG)?;
        match -i32::from_ne_bytes(*result) {
            0 | libc::EEXIST => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }
}

fn get_family(range: IpNet) -> u8 {
    (if range.addr().is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}

fn get_octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// Appends a `struct rtattr`. Every `value` here is a multiple of four bytes, so it needs no padding.
fn push_attribute(body: &mut Vec<u8>, attribute_type: u16, value: &[u8]) {
    body.extend((4 + value.len() as u16).to_ne_bytes());
    body.extend(attribute_type.to_ne_bytes());
    body.extend(value);
}
