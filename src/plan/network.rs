//! How a jail's network is isolated, and how its connections reach the relay.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use crate::host::{Arm, Guarantee};
use crate::policy::Net;
use crate::policy::network::{Host, HostPattern, LOCALHOST_ADDRESSES, NetworkRules};

/// A jail has no capability, so its servers cannot bind a lower port.
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
/// With more allowed loopback addresses than this, one wildcard listener replaces theirs.
const MAX_LOOPBACK_LISTENERS_PER_PORT: usize = 4;

/// The mechanism that isolates a jail from the host's network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Isolation {
    /// Nothing: the jail uses the host's network.
    None,
    Namespace,
    /// The jail is in the host's namespace, and seccomp restricts its sockets.
    Seccomp,
}

impl Isolation {
    pub(crate) fn select(arm: Arm, net: Net) -> Isolation {
        match (select_guarantee(net), arm.has_namespaces()) {
            (None, _) => Isolation::None,
            (Some(_), true) => Isolation::Namespace,
            (Some(_), false) => Isolation::Seccomp,
        }
    }
}

/// Returns the guarantee that enforces `net`. All enforcement derives from this match. It has no
/// wildcard, so that a new mode does not compile until it is handled here.
pub(super) fn select_guarantee(net: Net) -> Option<Guarantee> {
    match net {
        Net::Off => Some(Guarantee::Network),
        Net::Filtered => Some(Guarantee::Egress),
        Net::On => None,
    }
}

pub(crate) fn is_network_open(net: Net) -> bool {
    select_guarantee(net).is_none()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RelayPlan {
    pub isolation: Isolation,
    /// Whether the broker connects the command's sockets to the relay.
    pub is_brokered: bool,
    /// Whether the jail may run servers on a loopback of its own.
    pub has_loopback: bool,
    /// Whether a refused name gets an address, so that the port of its connection can be reported.
    pub answers_refused_names: bool,
    /// The relay's listeners in the jail's namespace.
    pub listeners: Vec<SocketAddr>,
    /// The allowed ranges, which become local routes so that they reach the listeners.
    pub routes: Vec<IpNet>,
    /// Whether an IPv6 address other than `::1` is allowed.
    pub has_ipv6_destinations: bool,
}

/// The inputs of a [`RelayPlan`].
pub(crate) struct RelayInputs<'a> {
    pub isolation: Isolation,
    pub is_filtered: bool,
    /// Whether a jail with the network off and no namespace has a loopback.
    pub emulates_loopback: bool,
    pub rules: &'a NetworkRules,
    pub explain: bool,
    /// Whether the broker can run here and can access the command's sockets.
    pub can_broker: bool,
}

impl RelayPlan {
    /// Returns `None` if the jail needs no relay.
    pub(crate) fn new(inputs: &RelayInputs) -> Option<RelayPlan> {
        let &RelayInputs { isolation, is_filtered, emulates_loopback, rules, explain, can_broker } =
            inputs;
        let explain = explain && can_broker;
        if isolation == Isolation::None || !(is_filtered || explain) {
            return None;
        }
        let has_namespace = isolation == Isolation::Namespace;
        let remote_ports = rules.list_ports_matching(|pattern| match pattern {
            HostPattern::Localhost => false,
            HostPattern::Range(range) => !is_loopback_range(range),
            HostPattern::AnyName | HostPattern::Subdomains(_) | HostPattern::Name(_) => true,
        });
        // A listener on an unprivileged port would keep the jail's own servers from binding it.
        let has_port_conflict = remote_ports.last() >= Some(&FIRST_UNPRIVILEGED_PORT);
        let is_brokered = !has_namespace || explain || (has_port_conflict && can_broker);

        let (loopback_ranges, mut routes): (Vec<_>, Vec<_>) =
            rules.list_ranges().into_iter().partition(is_loopback_range);
        let has_ipv6_destinations = routes.iter().any(|range| range.addr().is_ipv6());
        if is_brokered {
            routes.clear();
        }
        let mut listeners = Vec::new();
        for port in rules.list_ports().into_iter().filter(|_| has_namespace) {
            let mut addresses = list_loopback_addresses(rules, &loopback_ranges, port);
            if !is_brokered && remote_ports.contains(&port) {
                addresses.retain(|address| address.is_ipv6() && !has_ipv6_destinations);
                addresses.push(Ipv4Addr::UNSPECIFIED.into());
                addresses
                    .extend(has_ipv6_destinations.then_some(IpAddr::V6(Ipv6Addr::UNSPECIFIED)));
            }
            listeners.extend(addresses.into_iter().map(|address| SocketAddr::new(address, port)));
        }
        Some(RelayPlan {
            isolation,
            is_brokered,
            has_loopback: has_namespace || is_filtered || emulates_loopback,
            answers_refused_names: explain,
            listeners,
            routes: IpNet::aggregate(&routes),
            has_ipv6_destinations,
        })
    }
}

fn is_loopback_range(range: &IpNet) -> bool {
    range.network().is_loopback() && range.broadcast().is_loopback()
}

/// The addresses to listen on so that each allowed loopback address reaches the relay on `port`.
fn list_loopback_addresses(rules: &NetworkRules, ranges: &[IpNet], port: u16) -> Vec<IpAddr> {
    let is_allowed = |address: &IpAddr| rules.check_host(&Host::Address(*address), port).is_ok();
    // The first few addresses of each range are enough to determine whether the limit is exceeded.
    let candidates =
        ranges.iter().flat_map(|range| range.hosts().take(MAX_LOOPBACK_LISTENERS_PER_PORT + 1));
    let mut addresses: Vec<_> = candidates.chain(LOCALHOST_ADDRESSES).filter(is_allowed).collect();
    addresses.sort();
    addresses.dedup();
    if addresses.len() > MAX_LOOPBACK_LISTENERS_PER_PORT {
        addresses.retain(IpAddr::is_ipv6);
        addresses.push(Ipv4Addr::UNSPECIFIED.into());
    }
    addresses
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::network::tests::build_rules;

    fn plan_relay(
        arm: Arm,
        net: Net,
        rules: &str,
        explain: bool,
        can_broker: bool,
    ) -> Option<RelayPlan> {
        let (isolation, rules) = (Isolation::select(arm, net), &build_rules(&[rules]));
        let is_filtered = net == Net::Filtered;
        RelayPlan::new(&RelayInputs {
            isolation,
            is_filtered,
            emulates_loopback: false,
            rules,
            explain,
            can_broker,
        })
    }

    fn format_listeners(plan: &RelayPlan) -> String {
        Vec::from_iter(plan.listeners.iter().map(ToString::to_string)).join(" ")
    }

    #[test]
    fn only_network_rules_or_explain_start_a_relay() {
        for &arm in Arm::ALL {
            assert_eq!(plan_relay(arm, Net::Off, "", false, true), None);
            assert_eq!(plan_relay(arm, Net::Off, "", true, false), None);
            assert_eq!(plan_relay(arm, Net::On, "", true, true), None);
            assert!(plan_relay(arm, Net::Off, "", true, true).unwrap().is_brokered);
        }
    }

    #[test]
    fn privileged_ports_and_loopback_ports_need_no_broker() {
        let rules = "a.test localhost:5432 127.0.0.0/8:81 192.0.2.0/24:443";
        let plan = plan_relay(Arm::Native, Net::Filtered, rules, false, true).unwrap();
        assert!(!plan.is_brokered);
        let expected = "0.0.0.0:80 0.0.0.0:81 0.0.0.0:443 127.0.0.1:5432 [::1]:5432";
        assert_eq!(format_listeners(&plan), expected);
        assert_eq!(plan.routes, ["192.0.2.0/24".parse().unwrap()]);
    }

    #[test]
    fn an_unprivileged_remote_port_is_brokered_where_possible() {
        let plan =
            |can_broker| plan_relay(Arm::Bwrap, Net::Filtered, "a.test:8443", false, can_broker);
        assert_eq!(format_listeners(&plan(true).unwrap()), "");
        assert_eq!(format_listeners(&plan(false).unwrap()), "0.0.0.0:8443");
    }

    #[test]
    fn a_jail_without_a_namespace_has_no_listener_or_route() {
        let rules = "localhost:5432 192.0.2.7";
        let plan = plan_relay(Arm::Landlock, Net::Filtered, rules, false, true).unwrap();
        assert!(plan.is_brokered && plan.listeners.is_empty() && plan.routes.is_empty());
    }
}
