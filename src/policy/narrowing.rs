//! The edits with which a learned policy is derived from the policy of its run.

use std::path::{Path, PathBuf};

use super::anchors::Anchors;
use super::network::NetworkKey;
use super::pattern::has_star;
use super::{Key, Net, Policy};
use crate::escape::needs_escape;

impl Policy {
    /// Removes the innermost layer's grants and hosts, and keeps every other setting.
    pub(crate) fn without_grants(mut self) -> Policy {
        self.entries.retain(|entry| {
            !matches!(entry.key, Key::Grant(_) | Key::Network(NetworkKey::AllowHost))
        });
        // An unrestricted layer without `env` entries passes the other layers' variables.
        if self.unrestricted && !self.entries.iter().any(|entry| entry.key == Key::Env) {
            let outer_entries = self.outer.iter().flat_map(|layer| &layer.entries);
            self.entries.extend(outer_entries.filter(|entry| entry.key == Key::Env).cloned());
        }
        Policy { net: self.net.filter(|net| *net == Net::Off), unrestricted: false, ..self }
    }

    /// Denies writes to `path`, as for a file that the policy was read from.
    pub(crate) fn with_policy_file(mut self, path: PathBuf) -> Policy {
        self.files.push(path);
        self
    }
}

/// Whether a grant can contain `path` literally, and a terminal displays it faithfully.
pub(crate) fn is_literal_path(path: &Path) -> bool {
    path.to_str()
        .is_some_and(|text| !has_star(text) && !text.contains("${") && !text.contains(needs_escape))
}

impl Anchors {
    /// Returns the policy text of `real_path`, relative to the nearest of the working directory,
    /// the home directory and the project's cache. Returns `None` if no text means that path.
    pub(crate) fn abbreviate(&self, real_path: &Path) -> Option<String> {
        let bases = [".", "~", "${project_cache}", "/"].into_iter().filter_map(|base_text| {
            let base = self.absolute(base_text.as_ref()).ok()?;
            let is_usable = base_text == "/" || base.parent().is_some();
            Some((base_text, real_path.strip_prefix(base).ok().filter(|_| is_usable)?))
        });
        let (base_text, rest) = bases.min_by_key(|(_, rest)| rest.as_os_str().len())?;
        Some(match (base_text, rest.to_str().filter(|_| is_literal_path(rest))?) {
            (_, "") => base_text.into(),
            ("/", rest) => format!("/{rest}"),
            (".", rest) if !rest.starts_with(['~', '$']) => rest.into(),
            (_, rest) => format!("{base_text}/{rest}"),
        })
    }
}
