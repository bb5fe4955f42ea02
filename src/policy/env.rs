//! The environment variables that a command receives.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};

use super::anchors::Anchors;
use super::pattern::{Glob, MAX_NAME};
use crate::path::path_from_bytes;

const STANDARD_VARIABLES: [&str; 9] =
    ["PATH", "HOME", "USER", "LOGNAME", "TERM", "COLORTERM", "NO_COLOR", "TZ", "LANG"];

/// A value to set for each name, or `None` to pass the caller's value through.
type NamedVariables = BTreeMap<OsString, Option<OsString>>;

/// The `env` entries of one layer.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct LayerVariables {
    named: NamedVariables,
    patterns: BTreeMap<String, Glob>,
}

impl LayerVariables {
    /// Adds `NAME`, `NAME=VALUE` or a pattern of names. The error never contains a value.
    pub(super) fn add_entry(&mut self, text: &OsStr, anchors: &Anchors) -> Result<(), String> {
        let mut parts = text.as_bytes().splitn(2, |&b| b == b'=');
        let (name, value) = (parts.next().unwrap_or_default(), parts.next());
        if name.is_empty() || text.as_bytes().contains(&0) {
            return Err("`env` takes NAME or NAME=VALUE, with no NUL".into());
        }
        if name.iter().any(|byte| b"*?[{".contains(byte)) {
            if value.is_some() {
                return Err("a pattern in `env` cannot have a value; set each NAME=VALUE".into());
            }
            let pattern = str::from_utf8(name).ok().filter(|name| name.len() <= MAX_NAME);
            let pattern = pattern.ok_or_else(|| {
                format!("a pattern in `env` must be Unicode, with at most {MAX_NAME} bytes")
            })?;
            let glob = Glob::parse(pattern).map_err(|reason| format!("in `env`, {reason}"))?;
            self.patterns.insert(pattern.into(), glob);
            return Ok(());
        }
        let value = match value {
            Some(value) if Anchors::starts_with_variable(value) => {
                Some(anchors.absolute(path_from_bytes(value))?.into())
            }
            value => value.map(|value| OsStr::from_bytes(value).to_owned()),
        };
        self.named.insert(OsStr::from_bytes(name).to_owned(), value);
        Ok(())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.named.is_empty() && self.patterns.is_empty()
    }

    fn matches_pattern(&self, name: &OsStr) -> bool {
        self.patterns.values().any(|glob| glob.matches(name.as_bytes()))
    }

    fn allows_name(&self, name: &OsStr) -> bool {
        is_standard(name) || self.named.contains_key(name) || self.matches_pattern(name)
    }
}

/// The intersection of the layers' variables.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Variables {
    /// The variables that one layer names and every layer allows, with the outermost value.
    named: NamedVariables,
    /// Innermost first.
    layers: Vec<LayerVariables>,
}

impl Variables {
    /// `layers` is ordered innermost first.
    pub(super) fn intersect_layers(layers: Vec<LayerVariables>) -> Variables {
        let mut named = NamedVariables::new();
        for (name, value) in layers.iter().flat_map(|layer| &layer.named) {
            if layers.iter().all(|layer| layer.allows_name(name)) {
                let inner_value = named.entry(name.clone()).or_default();
                *inner_value = value.clone().or(inner_value.take());
            }
        }
        Variables { named, layers }
    }

    /// The value that the policy sets `name` to.
    pub(super) fn get_value(&self, name: &str) -> Option<&OsStr> {
        self.named.get(OsStr::new(name))?.as_deref()
    }

    #[cfg(feature = "landlock")]
    pub(super) fn has_values(&self) -> bool {
        self.layers.iter().flat_map(|layer| layer.named.values()).any(Option::is_some)
    }

    fn is_passed(&self, name: &OsStr) -> bool {
        is_standard(name)
            || self.named.contains_key(name)
            || (!self.layers.is_empty()
                && self.layers.iter().all(|layer| layer.matches_pattern(name)))
    }

    /// Builds the command's environment from the caller's.
    pub(super) fn build_environment(
        &self,
        caller_env: impl Iterator<Item = (OsString, OsString)>,
    ) -> BTreeMap<OsString, OsString> {
        let passed = caller_env.filter(|(name, _)| self.is_passed(name));
        let assigned =
            self.named.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?)));
        passed.chain(assigned).collect()
    }

    pub(super) fn list_digest_records(&self) -> impl Iterator<Item = Vec<u8>> {
        let names = self.named.keys().map(|name| [b"env ", name.as_bytes()].concat());
        let layer_count = self.layers.len();
        let patterns = self.layers.iter().enumerate().flat_map(move |(index, layer)| {
            let encode = move |pattern| format!("env-pattern {index}/{layer_count} {pattern}");
            layer.patterns.keys().map(encode).map(String::into_bytes)
        });
        names.chain(patterns)
    }
}

fn is_standard(name: &OsStr) -> bool {
    STANDARD_VARIABLES.iter().any(|standard| name == *standard)
        || name.as_bytes().starts_with(b"LC_")
}
