//! Converts the accesses that the broker observed to the policy changes that would allow them.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;

use super::network::{ConnectionVerdict, Finding, explain_refusals, is_resolver_config_file};
use super::redaction::list_redactable_paths;
use super::suggestion::{PathsBy, suggest_grants};
use super::{Observation, RunReports};
use crate::error::{Denial, Rule};
use crate::escape::printable;
use crate::hint::{Remedy, Syntax};
use crate::host::Arm;
use crate::policy::Grants;
use crate::policy::network::{Host, LOCALHOST_ADDRESSES, RefusalReason};
use crate::protocol::ObservedAccess;
use crate::seccomp::Restriction;

const MAX_LINES: usize = 200;

/// The accesses that a command was denied, grouped by the rule or the missing grant.
#[derive(Clone, Debug, Default)]
pub struct Explanation {
    /// Each remedy, with the paths that it would allow.
    remedies: PathsBy<Remedy>,
    /// Each rule that no grant can override, with the paths that it denied.
    rules: PathsBy<Rule>,
    /// The rules that denied only the path that their deny names, which is not displayed twice.
    exact_path_rules: BTreeSet<Rule>,
    denied_connections: BTreeSet<ConnectionVerdict>,
    observations: Vec<Observation>,
}

impl Explanation {
    pub(crate) fn new(grants: &Grants, reports: &RunReports) -> Explanation {
        let (observations, mut refusals) = reports.judge_accesses();
        let needs_network =
            grants.net().is_offline() && reports.accesses.contains(&ObservedAccess::Network);
        // The remedy for the network also grants these files.
        if needs_network || !reports.relay.refusals.is_empty() {
            refusals.retain(|refusal| !is_resolver_config_file(&refusal.denial.path));
        }
        let (remedies, rules) = suggest_grants(grants, &refusals);
        let mut explanation = Explanation { remedies, rules, ..Default::default() };
        // With a view, a missing grant is among `refusals`.
        let has_deny = |denial: &&Denial| !matches!(denial.rule, Rule::NotGranted { .. });
        for Denial { path, rule, .. } in reports.denials.iter().filter(has_deny) {
            explanation.rules.entry(rule.clone()).or_default().insert(path.clone());
        }
        for path in list_redactable_paths(&reports.denials, grants) {
            explanation.remedies.entry(Remedy::Redact(path.clone())).or_default().insert(path);
        }
        for finding in explain_refusals(&reports.relay.refusals) {
            match finding {
                Finding::Remedy(remedy) => drop(explanation.remedies.entry(remedy).or_default()),
                Finding::Denied(verdict) => drop(explanation.denied_connections.insert(verdict)),
            }
        }
        explanation
            .remedies
            .extend(needs_network.then(|| (Remedy::EnableNetwork, BTreeSet::new())));
        for (reason, remedy) in
            observations.iter().filter_map(|seen| describe_refusal(seen, grants))
        {
            explanation.rules.entry(Rule::Builtin { reason }).or_default();
            explanation.remedies.extend(remedy.map(|remedy| (remedy, BTreeSet::new())));
        }
        if let Some(layer) = find_offline_layer(grants).filter(|&layer| layer > 0)
            && explanation.remedies.remove(&Remedy::EnableNetwork).is_some()
        {
            let reason = format!("enclosing layer {layer} turns the network off");
            explanation.rules.entry(Rule::Builtin { reason }).or_default();
        }
        if explanation.remedies.contains_key(&Remedy::EnableNetwork) {
            explanation.remedies.retain(|remedy, _| !matches!(remedy, Remedy::AllowHost(_)));
        }
        for deny in grants.denies() {
            let rule = Rule::Deny { deny: deny.label.to_string(), respelled: false };
            if explanation.rules.get(&rule).is_some_and(|paths| paths.iter().eq([&deny.text()])) {
                explanation.exact_path_rules.insert(rule);
            }
        }
        Explanation { observations, ..explanation }
    }

    /// Whether nothing was refused.
    pub fn is_empty(&self) -> bool {
        self.remedies.is_empty() && self.rules.is_empty() && self.denied_connections.is_empty()
    }

    /// Returns each change to the policy that would allow a failed access, with the paths affected.
    pub fn remedies(&self) -> impl Iterator<Item = (&Remedy, &BTreeSet<PathBuf>)> {
        self.remedies.iter()
    }

    /// Returns each rule that no grant can override, with the paths that it denied.
    pub fn rules(&self) -> impl Iterator<Item = (&Rule, &BTreeSet<PathBuf>)> {
        self.rules.iter()
    }

    /// Returns each refused connection or lookup that has no remedy.
    pub fn denied_connections(&self) -> impl Iterator<Item = &ConnectionVerdict> {
        self.denied_connections.iter()
    }

    /// Returns what the command used and what was refused. Uses of files are reported only with
    /// [`explain`](crate::Command::explain), once each and in their order.
    pub fn observations(&self) -> &[Observation] {
        &self.observations
    }

    /// Returns one indented line for each rule and remedy, up to 200, with remedies in `syntax`.
    pub fn render(&self, syntax: Syntax) -> String {
        fmt::from_fn(|f| self.write_lines(f, syntax)).to_string()
    }

    fn write_lines(&self, f: &mut fmt::Formatter<'_>, syntax: Syntax) -> fmt::Result {
        let rules = self.rules().map(|(rule, paths)| {
            let is_path_shown = self.exact_path_rules.contains(rule);
            ("by rule:", rule.to_string(), paths, is_path_shown)
        });
        let remedies = self.remedies().map(|(remedy, paths)| {
            if matches!(remedy, Remedy::Redact(_)) {
                let text =
                    format!("{}  (replaces the deny; reads as empty)", remedy.render(syntax));
                return ("or use:", text, paths, true);
            }
            let is_path_shown = matches!(remedy, Remedy::Grant(_, path) if paths.contains(path));
            ("to grant:", remedy.render(syntax), paths, is_path_shown)
        });
        let no_paths = BTreeSet::new();
        let connections =
            self.denied_connections().map(|ConnectionVerdict { destination, rule, .. }| {
                ("by rule:", format!("{rule}  ({destination})"), &no_paths, false)
            });
        let entries: Vec<_> = rules.chain(connections).chain(remedies).collect();
        for (label, text, paths, is_path_shown) in entries.iter().take(MAX_LINES) {
            write!(f, "  {label:9} {text}")?;
            match (paths.first(), paths.len()) {
                (Some(first), 1) if !is_path_shown => write!(f, "  ({})", printable(first))?,
                (Some(first), count @ 2..) => {
                    write!(f, "  ({} and {} more)", printable(first), count - 1)?
                }
                _ => {}
            }
            writeln!(f)?;
        }
        match entries.len().saturating_sub(MAX_LINES) {
            0 => Ok(()),
            more => writeln!(f, "  and {more} more"),
        }
    }
}

/// The index of the outermost layer that turns the network off.
fn find_offline_layer(grants: &Grants) -> Option<usize> {
    match grants.network_rules().check_host(&Host::Address(LOCALHOST_ADDRESSES[0]), 1) {
        Err(RefusalReason::NotAllowed { layer }) if grants.net().is_offline() => Some(layer),
        Err(RefusalReason::TurnedOff) => Some(0),
        _ => None,
    }
}

/// Returns the reason and the remedy for a refusal that concerns no file and no TCP connection.
fn describe_refusal(
    observation: &Observation,
    grants: &Grants,
) -> Option<(String, Option<Remedy>)> {
    Some(match observation {
        Observation::Restricted(restriction) => {
            let arm = match restriction {
                Restriction::SharedIpc => Some(Arm::Native),
                Restriction::SupplementaryGroups => Some(Arm::Landlock),
                _ => None,
            };
            (restriction.to_string(), arm.map(|arm| Remedy::Arm(arm.name())))
        }
        // `net on` cannot be combined with network rules.
        Observation::DatagramRefused(address) => (
            format!("only net on allows UDP and ICMP  ({address})"),
            grants.net().is_offline().then_some(Remedy::EnableNetwork),
        ),
        Observation::Truncated => ("too many accesses: later ones were not observed".into(), None),
        _ => return None,
    })
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_lines(f, Syntax::Rust)
    }
}
