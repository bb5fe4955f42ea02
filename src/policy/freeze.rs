//! Validates a `Policy` and converts it to `Grants`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::anchors::Anchors;
use super::deny_syntax::check_deny_syntax;
use super::env::{LayerVariables, Variables};
use super::grants::FrozenPolicy;
use super::parsed_path::{MAX_PATH, ParsedPath};
use super::{
    Deny, DenyEntry, Entry, Exceptions, Grant, Grants, Key, Layer, Origin, Policy, Source, baseline,
};
use crate::access::{Access, Rights};
use crate::error::{PolicyError, Result};
use crate::escape::printable;
use crate::fork::OnceLock;
use crate::path::{
    DEV_NULL, ResolutionTrace, is_normalized, is_windows_null_device, normalize_lexically,
    path_bytes, split_components,
};

const MAX_ENTRIES: usize = 100_000;
const MAX_LAYERS: usize = 64;
/// Each deny is checked against each exception of its layer, so their product is limited.
const MAX_EXCEPTION_PAIRS: usize = 100_000;
const PRIVATE_HOME: &str = "${project_cache}/home";
const PARTIAL_PROC_ERROR: &str = "/proc can only be granted whole, and only for reading";

pub(super) fn freeze(mut innermost: Policy) -> Result<Grants> {
    let anchors = Anchors::find(innermost.cwd.take(), innermost.home.take());
    let outer = std::mem::take(&mut innermost.outer);
    let policies: Vec<Policy> = std::iter::once(innermost).chain(outer).collect();
    check_limits(&policies)?;

    let (net, network_rules) = super::network::freeze_network(&policies)?;
    let mut frozen = FrozenPolicy {
        layers: Vec::new(),
        denies: Vec::new(),
        deny_entries: Vec::new(),
        deny_warnings: OnceLock::new(),
        traces: anchors.named().map(|(_, anchor)| anchor.trace.clone()).collect(),
        anchors,
        net,
        network_rules: network_rules.into(),
        system: policies.iter().all(|policy| !policy.no_system),
        may_read_proc: true,
        portable_names: policies.iter().any(|policy| policy.portable_names),
        private_home: None,
        profiles: Vec::new(),
        profile_findings: Default::default(),
        variables: Variables::default(),
        digest: OnceLock::new(),
    };
    let mut variables = Vec::new();
    for policy in policies {
        let is_restricting = !policy.unrestricted;
        let layer_variables = add_layer(&mut frozen, policy)?;
        variables
            .extend((is_restricting || !layer_variables.is_empty()).then_some(layer_variables));
    }
    frozen.variables = Variables::intersect_layers(variables);
    frozen.traces.retain(|trace| *trace != ResolutionTrace::default());
    Ok(Grants(Arc::new(frozen)))
}

fn check_limits(policies: &[Policy]) -> Result<(), PolicyError> {
    let entries = policies
        .iter()
        .flat_map(|policy| &policy.entries)
        .filter(|entry| entry.key != Key::Env)
        .count();
    let limit_error = |count, unit, limit| {
        Err(PolicyError::new(format!("the policy has {count} {unit}, past the limit of {limit}")))
    };
    match policies.len() {
        layers if layers > MAX_LAYERS => limit_error(layers, "layers", MAX_LAYERS),
        _ if entries > MAX_ENTRIES => limit_error(entries, "grants and denies", MAX_ENTRIES),
        _ => Ok(()),
    }
}

fn add_layer(frozen: &mut FrozenPolicy, mut policy: Policy) -> Result<LayerVariables> {
    let has_exec_list = policy.entries.iter().any(|entry| entry.key == Key::Grant(Access::Exec));
    let mut layer = Layer { has_exec_list, unrestricted: policy.unrestricted, ..Layer::default() };
    layer.exceptions = parse_exceptions(&policy.entries, &frozen.anchors)?;
    if !policy.no_system {
        layer.grants = baseline::baseline_grants(frozen.net, has_exec_list, &mut frozen.traces)?;
    }
    if policy.unrestricted {
        layer.grants.push(Grant::literal(Access::Write, "/".into(), Source::User));
    } else if !policy.no_system {
        frozen.denies.extend(baseline::list_baseline_denies(&policy.entries));
    }

    // The profiles come first, so that the user's own value of a variable replaces theirs.
    let mut entries = Vec::new();
    policy.profiles.sort();
    policy.profiles.dedup();
    for profile in policy.profiles {
        let added = profile.apply(frozen, &policy.entries)?;
        entries.extend(added.into_iter().map(|entry| (entry, Source::Profile(profile))));
        frozen.profiles.push(profile);
    }
    if policy.private_home {
        frozen.private_home = Some(add_private_home(&mut policy.entries, &frozen.anchors)?);
    }
    let entries =
        entries.into_iter().chain(policy.entries.into_iter().map(|entry| (entry, Source::User)));

    let mut variables = LayerVariables::default();
    let mut may_read_proc = !policy.no_system || policy.unrestricted;
    let mut proc_error = None;
    for (Entry { key, text, origin }, source) in entries {
        let anchors = &frozen.anchors;
        let entry_error = |reason: &str| origin.error(format!("`{}`: {reason}", printable(&text)));
        let added = match key {
            Key::Network(_) | Key::Except => Ok(()),
            Key::Env => variables.add_entry(&text, anchors),
            Key::Grant(_) if frozen.portable_names && is_windows_null_device(text.as_ref()) => {
                Ok(())
            }
            Key::Grant(access) => ParsedPath::parse(&text, anchors).and_then(|parsed| {
                let grant = parsed.to_grant(access, source)?;
                may_read_proc |= grant.pattern.is_none()
                    && access.granted_rights(true).contains(Rights::READ)
                    && Path::new("/proc").starts_with(&grant.prefix);
                if is_in_procfs(&grant) {
                    proc_error.get_or_insert_with(|| entry_error(PARTIAL_PROC_ERROR));
                }
                layer.grants.extend(is_host_path(&grant)?.then_some(grant));
                Ok(())
            }),
            Key::Deny | Key::DenyWrite | Key::Redact => {
                ParsedPath::parse(&text, anchors).and_then(|parsed| {
                    let mut denies = parsed.to_denies(key)?;
                    if source == Source::User {
                        check_deny_syntax(parsed.text, anchors)?;
                        if !layer.exceptions.is_empty() {
                            layer.exempted_denies.extend(denies.iter().cloned());
                        }
                        denies
                            .iter_mut()
                            .for_each(|deny| deny.exceptions = layer.exceptions.clone());
                        if !is_wholly_exempt(&denies[0]) {
                            let (text, deny) = (parsed.text.into(), denies[0].clone());
                            frozen.deny_entries.push(DenyEntry {
                                text,
                                deny,
                                origin: origin.clone(),
                            });
                        }
                        denies.retain(|deny| !is_wholly_exempt(deny));
                    }
                    frozen.denies.extend(denies);
                    Ok(())
                })
            }
        };
        // A variable's value may be a secret, so only a path is quoted in the error.
        added.map_err(|reason| match key {
            Key::Env => origin.error(reason),
            _ if text.len() > MAX_PATH => origin.error(reason),
            _ => entry_error(&reason),
        })?;
    }
    if let Some(error) = proc_error.filter(|_| !may_read_proc) {
        return Err(error.into());
    }
    frozen.may_read_proc &= may_read_proc;
    frozen.denies.extend(policy.files.iter().map(|path| Deny::for_policy_file(path)));
    frozen.layers.push(layer);
    Ok(variables)
}

fn parse_exceptions(entries: &[Entry], anchors: &Anchors) -> Result<Exceptions, PolicyError> {
    let exceptions = entries.iter().filter(|entry| entry.key == Key::Except);
    let is_deny = |entry: &&Entry| matches!(entry.key, Key::Deny | Key::DenyWrite | Key::Redact);
    let (exception_count, deny_count) =
        (exceptions.clone().count(), entries.iter().filter(is_deny).count());
    if exception_count.saturating_mul(deny_count) > MAX_EXCEPTION_PAIRS {
        return Err(PolicyError::new(format!(
            "a layer has {exception_count} exceptions and {deny_count} denies, whose product is \
             past the limit of {MAX_EXCEPTION_PAIRS}"
        )));
    }
    let exceptions = exceptions.map(|Entry { text, origin, .. }| {
        let exception = ParsedPath::parse(text, anchors).and_then(|parsed| parsed.to_exception());
        exception.map_err(|reason| match text.len() > MAX_PATH {
            true => origin.error(reason),
            false => origin.error(format!("`{}`: {reason}", printable(text))),
        })
    });
    exceptions.collect::<Result<_, _>>().map(Exceptions::new)
}

fn is_wholly_exempt(deny: &Deny) -> bool {
    deny.exceptions.covers(&deny.prefix) && is_normalized(&deny.prefix)
}

/// Appends the grant and the variable that `private-home` stands for, and returns the directory.
fn add_private_home(entries: &mut Vec<Entry>, anchors: &Anchors) -> Result<PathBuf, PolicyError> {
    let sets_home = |entry: &&Entry| {
        entry.key == Key::Env && entry.text.as_encoded_bytes().starts_with(b"HOME=")
    };
    if let Some(entry) = entries.iter().find(sets_home) {
        return Err(entry.origin.error("`env` sets HOME, and so does `private-home`; remove one"));
    }
    let added = [
        (Key::Grant(Access::Write), format!("{PRIVATE_HOME}/")),
        (Key::Env, format!("HOME={PRIVATE_HOME}")),
    ];
    entries.extend(added.map(|(key, text)| Entry {
        key,
        text: text.into(),
        origin: Origin::default(),
    }));
    let directory = anchors.absolute(PRIVATE_HOME.as_ref());
    directory
        .map(|directory| normalize_lexically(&directory))
        .map_err(|reason| PolicyError::new(format!("`private-home`: {reason}")))
}

/// Whether `grant` refers to a host path, as opposed to the jail's private `/proc` or `/dev`.
fn is_host_path(grant: &Grant) -> Result<bool, String> {
    if is_in_procfs(grant) {
        return match grant.access {
            Access::Read => Ok(false),
            _ => Err(PARTIAL_PROC_ERROR.into()),
        };
    }
    if grant.prefix == Path::new("/dev") && grant.pattern.is_none() {
        return Err(
            "/dev cannot be granted whole; add a device grant for each node, such as /dev/kvm"
                .into(),
        );
    }
    // A command may always reopen its standard streams.
    let always_allowed = [DEV_NULL, "/dev/stdin", "/dev/stdout", "/dev/stderr"];
    Ok(!always_allowed.iter().any(|path| grant.prefix == Path::new(path)))
}

/// Whether a grant is in `/proc` and stays there. One that leaves it through a magic link, such as
/// `/proc/self/root`, goes to the re-gate like a grant through any other symlink.
fn is_in_procfs(grant: &Grant) -> bool {
    if !grant.prefix.starts_with("/proc") {
        return false;
    }
    let components: Vec<_> = split_components(path_bytes(&grant.prefix)).collect();
    let process_entry = match &components[..] {
        [_, _, b"task", _, rest @ ..] | [_, _, rest @ ..] => rest,
        _ => &[],
    };
    match process_entry {
        // Like `/dev/stdin`, these need no grant.
        [b"fd", b"0" | b"1" | b"2"] => true,
        [b"root" | b"cwd" | b"exe", ..] | [b"fd" | b"map_files", _, ..] => false,
        _ => true,
    }
}
