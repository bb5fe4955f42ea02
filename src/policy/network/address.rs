//! Classification of IP addresses, after IANA's special-purpose address registries.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use super::host::canonicalize_address;

/// What kind of destination an address is. A name may resolve freely only to a public one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum AddressClass {
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    Public,
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    Loopback,
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    LinkLocal,
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    Private,
    /// Multicast, documentation, benchmarking, tunnel and unassigned ranges.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    Reserved,
    /// Otherwise public, but assigned to an interface of this host.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    ThisHost,
}

impl AddressClass {
    /// Classifies `address` on a host whose interfaces have `interface_addresses`.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(crate) fn new(address: IpAddr, interface_addresses: &[IpAddr]) -> AddressClass {
        let address = canonicalize_address(address);
        let target = extract_nat64_address(address).unwrap_or(address);
        let is_assigned = || [address, target].iter().any(|ip| interface_addresses.contains(ip));
        match classify_range(target) {
            AddressClass::Public if is_assigned() => AddressClass::ThisHost,
            class => class,
        }
    }
}

impl fmt::Display for AddressClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            AddressClass::Public => "a public address",
            AddressClass::Loopback => "a loopback address",
            AddressClass::LinkLocal => "a link-local address",
            AddressClass::Private => "a private address",
            AddressClass::Reserved => "a reserved address",
            AddressClass::ThisHost => "an address of this host",
        })
    }
}

/// Returns the IPv4 address that a NAT64 gateway translates `address` to (RFC 6052).
pub(super) fn extract_nat64_address(address: IpAddr) -> Option<IpAddr> {
    let IpAddr::V6(address) = address else { return None };
    matches!(address.segments(), [0x64, 0xff9b, 0, 0, 0, 0, _, _])
        .then(|| Ipv4Addr::from_bits(address.to_bits() as u32).into())
}

#[cfg_attr(not(feature = "landlock"), expect(dead_code))]
fn classify_range(address: IpAddr) -> AddressClass {
    use AddressClass::*;
    match address {
        IpAddr::V4(address) => match address.octets() {
            [127, ..] => Loopback,
            [169, 254, ..] => LinkLocal,
            [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] => Private,
            // Azure serves its platform endpoint to each virtual machine at this address.
            [168, 63, 129, 16] => LinkLocal,
            [0 | 224..=255, ..] | [198, 18 | 19, ..] => Reserved,
            [192, 0, 0 | 2, _] | [192, 88, 99, _] | [198, 51, 100, _] | [203, 0, 113, _] => {
                Reserved
            }
            _ => Public,
        },
        IpAddr::V6(address) => match address.segments() {
            [0, 0, 0, 0, 0, 0, 0, 1] => Loopback,
            [0xfe80..=0xfebf, ..] => LinkLocal,
            [0xfc00..=0xfdff | 0xfec0..=0xfeff, ..] => Private,
            [0x2001, ..=0x1ff | 0xdb8, ..] | [0x2002, ..] | [0x3fff, ..=0xfff, ..] => Reserved,
            [0x2000..=0x3fff, ..] => Public,
            _ => Reserved,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::AddressClass::{self, *};

    #[test]
    fn each_special_range_ends_at_its_registered_boundary() {
        for (expected, addresses) in [
            (Loopback, "127.0.0.1 127.255.255.255 0.0.0.0 ::1 :: ::ffff:127.0.0.2"),
            (LinkLocal, "169.254.0.0 169.254.255.255 168.63.129.16 fe80::1 febf::1"),
            (LinkLocal, "::ffff:169.254.0.1 64:ff9b::169.254.0.1"),
            (Private, "10.0.0.0 172.16.0.0 172.31.255.255 192.168.0.1 100.64.0.0 100.127.255.255"),
            (Private, "fc00::1 fdff::1 fec0::1 ::ffff:10.0.0.1 64:ff9b::10.0.0.1"),
            (Reserved, "0.0.0.1 192.0.0.8 192.0.2.1 192.88.99.1 198.18.0.0 198.19.255.255"),
            (Reserved, "198.51.100.1 203.0.113.1 224.0.0.1 240.0.0.1 255.255.255.255"),
            (Reserved, "::10.0.0.1 ::ffff:0:10.0.0.1 64:ff9b:1::1 100::1 2001::1 2001:1ff::1"),
            (Reserved, "2001:db8::1 2002:a00:1::1 3fff:fff::1 4000::1 5f00::1 ff02::1"),
            (Public, "9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0"),
            (Public, "169.253.255.255 169.255.0.0 172.15.255.255 172.32.0.0 192.0.1.0 192.169.0.0"),
            (Public, "198.17.255.255 198.20.0.0 223.255.255.255 ::ffff:11.0.0.0"),
            (Public, "2000::1 2001:200::1 2001:db9::1 2003::1 3fff:1000::1 64:ff9b::11.0.0.0"),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(AddressClass::new(address.parse().unwrap(), &[]), expected, "{address}");
            }
        }
    }

    #[test]
    fn an_interface_address_is_special_in_each_form() {
        let interface_addresses = ["11.0.0.1".parse().unwrap()];
        let classify = |text: &str| AddressClass::new(text.parse().unwrap(), &interface_addresses);
        for address in ["11.0.0.1", "::ffff:11.0.0.1", "64:ff9b::11.0.0.1"] {
            assert_eq!(classify(address), ThisHost);
        }
        assert_eq!(classify("11.0.0.2"), Public);
    }
}
