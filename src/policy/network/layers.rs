//! Combines the network settings of a policy's layers into one mode and one set of rules.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Host, HostRule, LOCALHOST_ADDRESSES, NetworkRules, PublishedPort, RuleSet};
use crate::error::PolicyError;
use crate::escape::printable;
use crate::policy::{Entry, Key, Net, Policy};

/// Maximum number of distinct allowed ports, and of published ports. Each needs listening sockets.
const MAX_PORT_COUNT: usize = 256;
/// An error does not repeat a longer value.
const MAX_QUOTED_BYTES: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::policy) enum NetworkKey {
    AllowHost,
    DenyHost,
    Publish,
}

/// Returns the `net` setting of the layer that two policies merge into: the more open of theirs.
pub(in crate::policy) fn merge_modes(first: &Policy, second: &Policy) -> Option<Net> {
    let is_allow_rule = |entry: &Entry| {
        matches!(entry.key, Key::Network(NetworkKey::AllowHost | NetworkKey::Publish))
    };
    let modes = [first, second].map(|policy| {
        policy.net.or(policy.entries.iter().any(is_allow_rule).then_some(Net::Filtered))
    });
    modes.into_iter().flatten().max_by_key(|mode| match mode {
        Net::Off => 0,
        Net::Filtered => 1,
        Net::On => 2,
    })
}

impl Net {
    /// Whether the command can reach no host. The match has no wildcard, so that a new mode does
    /// not compile until it is handled here.
    pub(crate) fn is_offline(self) -> bool {
        match self {
            Net::Off => true,
            Net::Filtered | Net::On => false,
        }
    }
}

/// The network settings of one layer.
#[derive(Debug, Default)]
pub(super) struct LayerSettings {
    pub net: Option<Net>,
    pub is_unrestricted: bool,
    pub allowed: Vec<HostRule>,
    pub denied: Vec<HostRule>,
    pub published: Vec<PublishedPort>,
}

impl LayerSettings {
    fn parse(policy: &Policy) -> Result<LayerSettings, PolicyError> {
        let (net, is_unrestricted) = (policy.net, policy.unrestricted);
        let mut settings = LayerSettings { net, is_unrestricted, ..LayerSettings::default() };
        for entry in &policy.entries {
            let Key::Network(key) = entry.key else { continue };
            let text = || entry.text.to_string_lossy();
            let (key, result) = match key {
                NetworkKey::AllowHost => {
                    ("allow-host", HostRule::parse(&text()).map(|rule| settings.allowed.push(rule)))
                }
                NetworkKey::DenyHost => {
                    ("deny-host", HostRule::parse(&text()).map(|rule| settings.denied.push(rule)))
                }
                NetworkKey::Publish => (
                    "publish",
                    PublishedPort::parse(&text()).map(|port| settings.published.push(port)),
                ),
            };
            result.map_err(|error| {
                // A URL may contain a password.
                let is_quotable =
                    !text().contains(['@', '?']) && entry.text.len() <= MAX_QUOTED_BYTES;
                let value = if is_quotable {
                    format!(" `{}`", printable(&entry.text))
                } else {
                    String::new()
                };
                entry.origin.error(format!("{key}{value}: {error}"))
            })?;
        }
        Ok(settings)
    }

    /// Returns `None` for a layer that allows whatever the others allow.
    fn select_mode(&self) -> Result<Option<Net>, String> {
        let has_allow_rules = !self.allowed.is_empty() || !self.published.is_empty();
        let has_denies = !self.denied.is_empty();
        match self.net {
            Some(Net::On) if has_allow_rules || has_denies => {
                Err("net `on` opens the whole network, so the same layer cannot have allow-host, \
                 deny-host or publish; remove it, and allow `*` for every public host"
                    .into())
            }
            Some(net) => Ok(Some(net)),
            None if has_allow_rules => Ok(Some(Net::Filtered)),
            None if self.is_unrestricted => Ok(None),
            None => Ok(Some(if has_denies { Net::Filtered } else { Net::Off })),
        }
    }
}

/// Parses and combines the network settings of `policies`, which are innermost first.
pub(in crate::policy) fn freeze_network(
    policies: &[Policy],
) -> Result<(Net, NetworkRules), PolicyError> {
    let layers = policies.iter().map(LayerSettings::parse).collect::<Result<_, _>>()?;
    combine_layers(layers).map_err(PolicyError::new)
}

/// Intersects `layers`, which are innermost first. The rules allow nothing unless the mode is
/// [`Net::Filtered`].
pub(super) fn combine_layers(layers: Vec<LayerSettings>) -> Result<(Net, NetworkRules), String> {
    let modes = layers.iter().map(LayerSettings::select_mode).collect::<Result<Vec<_>, _>>()?;
    let disabling_layer = modes.iter().rposition(|mode| mode.is_some_and(Net::is_offline));
    if disabling_layer.is_some() || modes.iter().all(Option::is_none) {
        // A refusal then names the layer that no inner rule can override.
        let allowed = Vec::from_iter(disabling_layer.map(|index| (index, RuleSet::default())));
        let is_turned_off = disabling_layer == Some(0) && layers[0].net == Some(Net::Off);
        return Ok((Net::Off, NetworkRules { allowed, is_turned_off, ..NetworkRules::default() }));
    }
    let mut rules = NetworkRules::default();
    let mut published: Option<BTreeSet<PublishedPort>> = None;
    for (index, (layer, mode)) in layers.into_iter().zip(modes).enumerate() {
        rules.denied.0.extend(layer.denied);
        match mode {
            None | Some(Net::On) => {}
            Some(Net::Filtered | Net::Off) => {
                rules.allowed.push((index, RuleSet::from_iter(layer.allowed)));
                let ports = BTreeSet::from_iter(layer.published);
                published = Some(published.map_or(ports.clone(), |inner| &inner & &ports));
            }
        }
    }
    match published {
        Some(published) => {
            rules.published = published.into_iter().collect();
            check_ports(&rules).map(|()| (Net::Filtered, rules))
        }
        None if rules.denied.0.is_empty() => Ok((Net::On, rules)),
        None => Err("deny-host cannot narrow net `on` in another layer; replace that with \
                     allow-host, where `*` is every public host"
            .into()),
    }
}

fn check_ports(rules: &NetworkRules) -> Result<(), String> {
    for (count, kind) in
        [(rules.list_ports().len(), "allowed"), (rules.published.len(), "published")]
    {
        if count > MAX_PORT_COUNT {
            return Err(format!(
                "the policy has {count} {kind} ports; the limit is {MAX_PORT_COUNT}"
            ));
        }
    }
    if let Some([first, second]) =
        rules.published.array_windows().find(|[first, second]| first.host_port == second.host_port)
    {
        return Err(format!("publish {first} and publish {second} use the same host port"));
    }
    for published in &rules.published {
        let port = published.jail_port;
        let check = |&address| rules.check_host(&Host::Address(address), port).ok();
        if let Some(rule) = LOCALHOST_ADDRESSES.iter().find_map(check) {
            return Err(format!(
                "publish {published} needs port {port} of the jail's loopback, which \
                 allow-host {rule} forwards to the host"
            ));
        }
    }
    Ok(())
}
