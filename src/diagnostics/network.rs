//! The network rules in `check`, `why connect` and `--explain`.

use std::collections::BTreeSet;
use std::path::Path;

use crate::egress::{Refusal, RefusalCause, check_connection};
use crate::error::{PolicyError, Result};
use crate::escape::printable;
use crate::hint::Remedy;
use crate::plan::network::is_network_open;
use crate::policy::network::{
    AddressClass, Host, HostName, LOCALHOST_ADDRESSES, NetworkRules, RefusalReason, split_host_port,
};
use crate::policy::{ETC_WITH_NETWORK, Grants};

const HTTPS_PORT: u16 = 443;

/// The verdict on one TCP connection.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct ConnectionVerdict {
    /// Whether a command may make the connection.
    pub is_allowed: bool,
    /// The host in canonical form, and the port if it is known.
    pub destination: String,
    /// The rule that allows the connection, or the reason that it is refused.
    pub rule: String,
}

impl ConnectionVerdict {
    /// Checks a connection to `destination`, which is `HOST:PORT` or `HOST` for port 443, without
    /// making it. As in a run, a name that `grants` allows is resolved and its addresses are
    /// checked.
    ///
    /// # Errors
    ///
    /// [`Error::Policy`](crate::Error::Policy) if `destination` or `HTTPS_PROXY` is malformed.
    pub fn new(grants: &Grants, destination: &str) -> Result<ConnectionVerdict> {
        let parsed = split_host_port(destination)
            .and_then(|(host, port)| Ok((Host::parse(host)?, port.unwrap_or(HTTPS_PORT))));
        let (host, port) = parsed
            .map_err(|error| PolicyError::new(format!("`{}`: {error}", printable(destination))))?;
        let (is_allowed, rule) = if is_network_open(grants.net()) {
            (true, "net on".into())
        } else {
            match check_connection(grants.network_rules(), &host, port)? {
                Ok(rule) => (true, format!("allow-host {rule}")),
                Err(reason) => (false, reason.to_string()),
            }
        };
        Ok(ConnectionVerdict { is_allowed, destination: host.format_with_port(port), rule })
    }
}

/// Formats each rule with its key.
pub(super) fn format_rules(rules: &NetworkRules) -> Vec<String> {
    let allowed = rules.list_allow_rules().map(|(layer, rule)| match layer {
        0 => format!("allow-host {rule}"),
        _ => format!("allow-host {rule} (enclosing layer {layer})"),
    });
    let denied = rules.list_deny_rules().map(|rule| format!("deny-host {rule}"));
    allowed
        .chain(denied)
        .chain(rules.published.iter().map(|port| format!("publish {port}")))
        .collect()
}

/// Whether the baseline grants `path` as soon as the policy has a network rule.
pub(super) fn is_resolver_config_file(path: &Path) -> bool {
    let mut files = ETC_WITH_NETWORK.iter().map(|name| Path::new("/etc").join(name));
    files.any(|file| file == path || file.canonicalize().is_ok_and(|real_path| real_path == path))
}

/// One line of `--explain`.
pub(super) enum Finding {
    /// A setting that allows the connection.
    Remedy(Remedy),
    /// A refusal that no setting of the innermost layer overrides.
    Denied(ConnectionVerdict),
}

pub(super) fn explain_refusals(refusals: &[Refusal]) -> impl Iterator<Item = Finding> {
    let connected_hosts: BTreeSet<_> = refusals
        .iter()
        .filter(|refusal| refusal.port.is_some())
        .map(|refusal| &refusal.host)
        .collect();
    let refused_hosts: BTreeSet<_> = refusals.iter().map(|refusal| &refusal.host).collect();
    // A refused lookup adds nothing to the refused connection that followed it, and a resolver
    // repeats a failed lookup with each of its search domains appended.
    let is_redundant = move |refusal: &Refusal| {
        let text = refusal.host.to_string();
        let mut prefixes =
            text.match_indices('.').flat_map(|(index, _)| HostName::parse(&text[..index]));
        refusal.port.is_none()
            && (connected_hosts.contains(&refusal.host)
                || prefixes.any(|name| refused_hosts.contains(&Host::Name(name))))
    };
    refusals.iter().filter(move |refusal| !is_redundant(refusal)).map(explain_refusal)
}

fn explain_refusal(Refusal { host, port, cause }: &Refusal) -> Finding {
    let format_destination = |host: &Host| match (host, *port) {
        (Host::Address(address), Some(port)) if LOCALHOST_ADDRESSES.contains(address) => {
            format!("localhost:{port}")
        }
        (_, Some(port)) => host.format_with_port(port),
        (_, None) => host.to_string(),
    };
    let suggest_rule = |host: &Host| Finding::Remedy(Remedy::AllowHost(format_destination(host)));
    match cause {
        RefusalCause::Rule(RefusalReason::NotAllowed { layer: 0 }) => suggest_rule(host),
        // Link-local addresses include the metadata services that serve a cloud host's credentials.
        RefusalCause::Rule(RefusalReason::SpecialAddress { address, class })
            if *class != AddressClass::LinkLocal =>
        {
            suggest_rule(&Host::Address(*address))
        }
        _ => Finding::Denied(ConnectionVerdict {
            is_allowed: false,
            destination: format_destination(host),
            rule: cause.to_string(),
        }),
    }
}
