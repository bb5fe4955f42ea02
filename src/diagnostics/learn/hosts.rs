//! The network settings of a learned policy.

use std::collections::{BTreeMap, BTreeSet};

use crate::diagnostics::Observation;
use crate::error::{PolicyError, Result};
use crate::hint::{Hint, Remedy};
use crate::policy::network::{DEFAULT_PORTS, Host, LOCALHOST_ADDRESSES, NetworkRules};
use crate::policy::{Grants, Net, Policy};

#[derive(Debug, Default)]
pub(super) struct HostUses {
    /// The ports of each host. A host that was only looked up has none.
    ports_by_host: BTreeMap<String, BTreeSet<u16>>,
    /// Whether the command used the network without a relay.
    has_unfiltered_use: bool,
}

impl HostUses {
    pub(super) fn add_observation(&mut self, observation: &Observation) {
        match observation {
            Observation::HostAllowed { host, port } => {
                self.ports_by_host.entry(host.clone()).or_default().extend(port)
            }
            Observation::Network => self.has_unfiltered_use = true,
            _ => {}
        }
    }

    /// Adds to `policy` the part of the network of `given` that was used.
    pub(super) fn add_rules(
        &self,
        policy: Policy,
        given: &Grants,
        warnings: &mut Vec<Hint>,
    ) -> Result<Policy> {
        let mut rules = BTreeSet::new();
        for (text, ports) in &self.ports_by_host {
            let host = text.parse().map(Host::Address).or_else(|_| Host::parse(text));
            rules.extend(format_rules(
                given.network_rules(),
                &host.map_err(PolicyError::new)?,
                ports,
            ));
        }
        Ok(match given.net() {
            Net::Off => policy,
            Net::On if self.has_unfiltered_use => {
                let text = "net `on` is kept, because an open network does not show host names; to \
                            learn them, replace it";
                warnings.push(Hint::new(text, Remedy::AllowHost("*".into())));
                policy.net(Net::On)
            }
            // With the network off, a profile would switch to the host's caches.
            Net::On | Net::Filtered if rules.is_empty() && !given.profiles().is_empty() => {
                policy.net(Net::Filtered)
            }
            Net::On | Net::Filtered => rules.into_iter().fold(policy, Policy::allow_host),
        })
    }
}

/// Returns the rules for `host`, each of which `given` allows.
fn format_rules(given: &NetworkRules, host: &Host, used_ports: &BTreeSet<u16>) -> Vec<String> {
    let is_allowed = |port: &u16| given.check_host(host, *port).is_ok();
    let mut ports: BTreeSet<_> = used_ports.iter().copied().filter(is_allowed).collect();
    if used_ports.is_empty() {
        // A lookup needs a rule on any port.
        ports.extend(given.list_ports().into_iter().filter(is_allowed).max());
    }
    let has_default_ports =
        matches!(host, Host::Name(_)) && DEFAULT_PORTS.iter().all(|port| ports.contains(port));
    ports.retain(|port| !(has_default_ports && DEFAULT_PORTS.contains(port)));
    let is_localhost = |port| {
        let hosts = LOCALHOST_ADDRESSES.map(Host::Address);
        hosts.contains(host) && hosts.iter().all(|host| given.check_host(host, port).is_ok())
    };
    let rules = ports.into_iter().map(|port| match is_localhost(port) {
        true => format!("localhost:{port}"),
        false => host.format_with_port(port),
    });
    rules.chain(has_default_ports.then(|| host.to_string())).collect()
}
