//! Builds a policy from a map.

use std::ffi::OsString;

use pinfold::{Access, Policy, Result, Syntax};
use serde::Deserialize;
use serde_json::Value;

use crate::input::{deserialize_map, invalid_input, normalize_keys, spell_key};
use crate::text::Text;

/// Builds a policy from the keys of a policy file, and `cwd` and `home`. `within` is a list of maps.
pub fn build_policy(options: Value, syntax: Syntax) -> Result<Policy> {
    let mut entries = normalize_keys(options, '-')?;
    // The file format has no anchors, and no bytes that are not UTF-8. The builder takes those.
    let mut additions = Policy::new();
    let parse_text = |key: &str, value: &Value| match Text::deserialize(value) {
        Ok(text) => Ok(text.0),
        Err(error) => Err(invalid_input(format!("`{}`: {error}", spell_key(key, syntax)))),
    };
    if let Some(cwd) = entries.shift_remove("cwd") {
        additions = additions.cwd(parse_text("cwd", &cwd)?);
    }
    if let Some(home) = entries.shift_remove("home") {
        additions = additions.home(parse_text("home", &home)?);
    }
    let outer_layers = match entries.shift_remove("within") {
        None => Vec::new(),
        Some(Value::Array(layers)) => layers,
        Some(layer) => vec![layer],
    };
    let mut remaining_entries = serde_json::Map::new();
    for (key, value) in entries {
        let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        match find_setter(&key).filter(|_| items.iter().any(Value::is_object)) {
            Some(add_entry) => {
                for item in items {
                    additions = add_entry(additions, parse_text(&key, item)?);
                }
            }
            None => drop(remaining_entries.insert(key, value)),
        }
    }
    let policy = deserialize_map::<Policy>(remaining_entries, syntax)?.merge(additions);
    (outer_layers.into_iter())
        .try_fold(policy, |policy, layer| Ok(policy.within(build_policy(layer, syntax)?)))
}

/// Returns the builder method for `key`, if its entries are OS strings.
fn find_setter(key: &str) -> Option<Box<dyn Fn(Policy, OsString) -> Policy>> {
    Some(match key {
        "deny" => Box::new(Policy::deny),
        "deny-write" => Box::new(Policy::deny_write),
        "redact" => Box::new(Policy::redact),
        "except" => Box::new(Policy::except),
        "env" => Box::new(Policy::env),
        _ => {
            let access: Access = key.parse().ok()?;
            Box::new(move |policy, path| policy.grant(access, path))
        }
    })
}
