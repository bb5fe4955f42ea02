//! A deny as the user wrote it, kept for diagnostics.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Deny, Origin};
use crate::error::PolicyError;
use crate::escape::printable;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct DenyEntry {
    pub text: String,
    /// The primary interpretation of `text`, in which only a component with a `*` starts a pattern.
    pub deny: Deny,
    pub(super) origin: Origin,
}

impl DenyEntry {
    /// Whether the text starts at the working directory without naming it.
    pub(crate) fn is_relative(&self) -> bool {
        !self.text.starts_with(['/', '~', '$'])
    }

    /// The policy file that contains the entry.
    pub(crate) fn file(&self) -> Option<&Path> {
        self.origin.file.as_deref()
    }

    pub(crate) fn to_error(&self, message: &str) -> PolicyError {
        self.origin.error(format!("`{}`: {message}", printable(&self.text)))
    }
}
