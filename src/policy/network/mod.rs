//! Network rules: `allow-host`, `deny-host` and `publish`, and the verdict on a connection.

mod address;
mod host;
mod layers;
mod publish;
mod rule;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;

pub(crate) use self::address::AddressClass;
use serde::{Deserialize, Serialize};

use self::address::extract_nat64_address;
pub(crate) use self::host::{Host, HostName, LOCALHOST_ADDRESSES};
pub(super) use self::layers::{NetworkKey, freeze_network, merge_modes};
pub(crate) use self::publish::PublishedPort;
pub(crate) use self::rule::{HostPattern, HostRule, RuleSet};
#[cfg(feature = "landlock")]
pub(crate) use self::{
    host::{canonicalize_address, split_host_port},
    rule::DEFAULT_PORTS,
};

/// The network rules of all layers. The default allows nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct NetworkRules {
    /// The `allow-host` rules of each filtering layer, with that layer's index.
    allowed: Vec<(usize, RuleSet)>,
    /// The `deny-host` rules of every layer.
    denied: RuleSet,
    /// The ports that every filtering layer publishes, sorted.
    pub published: Vec<PublishedPort>,
    /// The innermost layer sets `net` to `off`, which overrides any rule that is added to it.
    is_turned_off: bool,
}

/// Why the rules refuse a host. It displays as the journal's `rule` field.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RefusalReason {
    /// No `allow-host` of this layer matches. Layer 0 is the innermost.
    NotAllowed {
        layer: usize,
    },
    TurnedOff,
    Denied(HostRule),
    /// The name is allowed, but resolves to an address that needs a rule of its own.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    SpecialAddress {
        address: IpAddr,
        class: AddressClass,
    },
}

impl fmt::Display for RefusalReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            RefusalReason::NotAllowed { layer: 0 } => write!(f, "no allow-host covers it"),
            RefusalReason::NotAllowed { layer } => {
                write!(f, "no allow-host of enclosing layer {layer} covers it")
            }
            RefusalReason::TurnedOff => write!(f, "the policy sets net to off"),
            RefusalReason::Denied(rule) => write!(f, "deny-host {rule}"),
            RefusalReason::SpecialAddress { address, class } => {
                write!(f, "it resolves to {address}, {class}, which no allow-host covers")
            }
        }
    }
}

impl NetworkRules {
    /// Checks a connection to `host`, and returns the innermost layer's rule that allows it. The
    /// addresses of a name still need [`check_resolved_address`](Self::check_resolved_address).
    pub(crate) fn check_host(&self, host: &Host, port: u16) -> Result<&HostRule, RefusalReason> {
        self.check_denies(host, Some(port))?;
        let mut innermost_rule = None;
        if self.is_turned_off {
            return Err(RefusalReason::TurnedOff);
        }
        for (layer, rules) in &self.allowed {
            let rule = rules.find_matching(host).find(|rule| rule.allowed_ports().contains(&port));
            innermost_rule.get_or_insert(rule.ok_or(RefusalReason::NotAllowed { layer: *layer })?);
        }
        innermost_rule.ok_or(RefusalReason::NotAllowed { layer: 0 })
    }

    /// Checks a DNS lookup, which is allowed if a connection to `name` is allowed on some port.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(crate) fn check_lookup(&self, name: &HostName) -> Result<(), RefusalReason> {
        let host = Host::Name(name.clone());
        self.check_denies(&host, None)?;
        let layer = self.allowed.first().map_or(0, |(layer, _)| *layer);
        let mut reason = match self.is_turned_off {
            true => RefusalReason::TurnedOff,
            false => RefusalReason::NotAllowed { layer },
        };
        for port in self.list_host_ports(&host) {
            match self.check_host(&host, port) {
                Ok(_) => return Ok(()),
                Err(refusal) => reason = refusal,
            }
        }
        Err(reason)
    }

    /// Checks a canonical address that an allowed name resolved to.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(crate) fn check_resolved_address(
        &self,
        address: IpAddr,
        class: AddressClass,
        port: u16,
    ) -> Result<(), RefusalReason> {
        let host = Host::Address(address);
        self.check_denies(&host, Some(port))?;
        match class == AddressClass::Public || self.check_host(&host, port).is_ok() {
            true => Ok(()),
            false => Err(RefusalReason::SpecialAddress { address, class }),
        }
    }

    /// Whether a `deny-host` matches `expanded` on some port, and does not match `name`.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(crate) fn denies_expansion(&self, name: &HostName, expanded: HostName) -> bool {
        let (host, expanded) = (Host::Name(name.clone()), Host::Name(expanded));
        let mut rules = self.denied.find_matching(&expanded);
        rules.any(|rule| !self.denied.find_matching(&host).any(|other| other == rule))
    }

    /// With no `port`, only the rules that deny every port apply.
    fn check_denies(&self, host: &Host, port: Option<u16>) -> Result<(), RefusalReason> {
        let translated = match host {
            Host::Address(address) => extract_nat64_address(*address).map(Host::Address),
            Host::Name(_) => None,
        };
        let hosts = std::iter::once(host).chain(&translated);
        let mut matching = hosts.flat_map(|host| self.denied.find_matching(host));
        match matching.find(|rule| rule.port.is_none() || rule.port == port) {
            Some(rule) => Err(RefusalReason::Denied(rule.clone())),
            None => Ok(()),
        }
    }

    /// The ports on which the innermost filtering layer allows `host`.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(crate) fn list_host_ports(&self, host: &Host) -> impl Iterator<Item = u16> {
        let rules = self.allowed.iter().take(1).flat_map(|(_, rules)| rules.find_matching(host));
        rules.flat_map(HostRule::allowed_ports).copied()
    }

    /// The ports on which every layer allows some host.
    pub(crate) fn list_ports(&self) -> BTreeSet<u16> {
        self.list_ports_matching(|_| true)
    }

    /// The ports on which every layer has a rule whose pattern satisfies `predicate`.
    pub(crate) fn list_ports_matching(
        &self,
        predicate: impl Fn(&HostPattern) -> bool,
    ) -> BTreeSet<u16> {
        let ports_by_layer = self.allowed.iter().map(|(_, rules)| {
            let matching = rules.0.iter().filter(|rule| predicate(&rule.pattern));
            matching.flat_map(HostRule::allowed_ports).copied().collect::<BTreeSet<_>>()
        });
        ports_by_layer.reduce(|inner, outer| &inner & &outer).unwrap_or_default()
    }

    /// The address ranges that are within an `allow-host` range of every layer, on any port.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(crate) fn list_ranges(&self) -> BTreeSet<IpNet> {
        let is_covered = |range: &IpNet, rules: &RuleSet| {
            std::iter::successors(Some(*range), IpNet::supernet)
                .any(|outer| rules.find_by_pattern(HostPattern::Range(outer)).next().is_some())
        };
        let ranges = self.list_allow_rules().filter_map(|(_, rule)| match rule.pattern {
            HostPattern::Range(range) => Some(range),
            _ => None,
        });
        ranges
            .filter(|range| self.allowed.iter().all(|(_, rules)| is_covered(range, rules)))
            .collect()
    }

    /// Each `allow-host` rule, with the index of its layer.
    pub(crate) fn list_allow_rules(&self) -> impl Iterator<Item = (usize, &HostRule)> {
        self.allowed.iter().flat_map(|(layer, rules)| rules.0.iter().map(|rule| (*layer, rule)))
    }

    pub(crate) fn list_deny_rules(&self) -> impl Iterator<Item = &HostRule> {
        self.denied.0.iter()
    }

    /// The rules as input to the policy digest. The format is stable.
    pub(super) fn list_digest_records(&self) -> impl Iterator<Item = String> {
        // A layer that filters and allows nothing has no rule of its own to record.
        let count = self.allowed.len();
        self.list_allow_rules()
            .map(move |(layer, rule)| format!("{layer}/{count} allow-host {rule}"))
            .chain(self.list_deny_rules().map(|rule| format!("deny-host {rule}")))
            .chain(self.published.iter().map(|port| format!("publish {port}")))
    }
}
