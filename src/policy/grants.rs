//! A frozen policy.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::anchors::Anchors;
use super::digest::compute_digest;
use super::env::Variables;
use super::network::NetworkRules;
use super::profile::ProfileFindings;
use super::{DenyEntry, Exceptions, Net, Pattern, Profile};
use crate::access::{Access, Rights};
use crate::escape::printable;
use crate::fork::OnceLock;
use crate::lossless;
use crate::path::{ResolutionTrace, normalize_lexically};

/// A frozen [`Policy`](super::Policy): validated and immutable, with absolute paths. It is cheap
/// to clone.
#[derive(Clone, Debug)]
pub struct Grants(pub(super) Arc<FrozenPolicy>);

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct FrozenPolicy {
    /// Innermost first.
    pub layers: Vec<Layer>,
    /// The denies of all layers, because a deny in any layer is final.
    pub denies: Vec<Deny>,
    /// The denies that the user wrote.
    pub deny_entries: Vec<DenyEntry>,
    /// Set once `deny_entries` have been linted against the filesystem with no error.
    #[serde(skip)]
    pub deny_warnings: OnceLock<Vec<String>>,
    pub anchors: Anchors,
    /// The symlinks that the anchors and the baseline resolve through.
    #[serde(with = "lossless::nested")]
    pub traces: Vec<ResolutionTrace>,
    pub net: Net,
    pub network_rules: Arc<NetworkRules>,
    pub system: bool,
    /// Whether the jail's own `/proc` may be read.
    pub may_read_proc: bool,
    pub portable_names: bool,
    /// Set if a layer has `private-home`.
    #[serde(with = "lossless::nested")]
    pub private_home: Option<PathBuf>,
    pub profiles: Vec<Profile>,
    pub profile_findings: ProfileFindings,
    /// Encoded separately, because the values may be secrets.
    #[serde(skip)]
    pub variables: Variables,
    #[serde(skip)]
    pub digest: OnceLock<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Layer {
    pub grants: Vec<Grant>,
    pub exceptions: Exceptions,
    /// If there are `exceptions`, the denies that they apply to, without them.
    #[cfg_attr(not(feature = "landlock"), allow(dead_code))]
    pub exempted_denies: Vec<Deny>,
    pub has_exec_list: bool,
    pub unrestricted: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub access: Access,
    /// The literal prefix, with `.` and `..` removed lexically.
    #[serde(with = "lossless")]
    pub prefix: PathBuf,
    /// The prefix as it was written, if it contains `..`.
    #[serde(with = "lossless::nested")]
    pub unnormalized: Option<PathBuf>,
    pub pattern: Option<Box<Pattern>>,
    /// Whether it was written with a trailing `/` or `/**`.
    pub is_dir: bool,
    pub source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Source {
    User,
    Profile(Profile),
    Baseline,
}

impl Grant {
    pub(super) fn literal(access: Access, prefix: PathBuf, source: Source) -> Grant {
        Grant { access, prefix, unnormalized: None, pattern: None, is_dir: false, source }
    }

    pub(crate) fn written_path(&self) -> &Path {
        self.unnormalized.as_ref().unwrap_or(&self.prefix)
    }

    /// The whole grant, with its pattern.
    pub(crate) fn text(&self) -> PathBuf {
        with_pattern(self.prefix.clone(), self.pattern.as_deref())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Deny {
    pub writes_only: bool,
    /// The literal prefix, not normalized.
    #[serde(with = "lossless")]
    pub prefix: PathBuf,
    pub pattern: Option<Pattern>,
    /// Identifies the deny in messages and in the journal.
    pub label: Arc<str>,
    /// Whether this is the implicit deny on a file that the policy was read from.
    pub protects_policy_file: bool,
    /// Whether it was written with a trailing `/` or `/**`.
    pub is_dir: bool,
    /// A checkpoint store contains hard links to files that are not denied under their other paths.
    pub is_checkpoint_store: bool,
    /// Whether a regular file that it covers reads as empty.
    pub is_redaction: bool,
    /// Whether the git profile lets the file be replaced with contents that it has checked.
    pub allows_checked_config: bool,
    /// The `except` entries of its layer, if the user wrote this deny.
    pub exceptions: Exceptions,
}

impl Deny {
    pub(crate) fn new(writes_only: bool, prefix: PathBuf, pattern: Option<Pattern>) -> Deny {
        let key = if writes_only { "deny-write" } else { "deny" };
        let label = format!(
            "{key} {}",
            printable(&with_pattern(normalize_lexically(&prefix), pattern.as_ref()))
        );
        Deny {
            writes_only,
            prefix,
            pattern,
            label: label.into(),
            protects_policy_file: false,
            is_dir: false,
            is_checkpoint_store: false,
            is_redaction: false,
            allows_checked_config: false,
            exceptions: Exceptions::default(),
        }
    }

    pub(super) fn for_redaction(prefix: PathBuf, pattern: Option<Pattern>) -> Deny {
        let deny = Deny::new(false, prefix, pattern);
        let label = format!("redact {}", printable(&deny.text())).into();
        Deny { label, is_redaction: true, ..deny }
    }

    /// Whether a command may open something at or beneath `path`, although this deny covers `path`.
    pub(crate) fn is_partial_at(&self, path: &Path) -> bool {
        self.is_redaction || self.exceptions.overlaps(path)
    }

    pub(super) fn for_policy_file(path: &Path) -> Deny {
        Deny { protects_policy_file: true, ..Deny::for_sandbox_file("a policy file", true, path) }
    }

    /// The normalized prefix, with the pattern.
    pub(crate) fn text(&self) -> PathBuf {
        with_pattern(normalize_lexically(&self.prefix), self.pattern.as_ref())
    }

    /// A deny that protects one of pinfold's own files.
    pub(crate) fn for_sandbox_file(description: &str, writes_only: bool, path: &Path) -> Deny {
        let deny = Deny::new(writes_only, path.to_owned(), None);
        Deny { label: format!("{} ({description})", deny.label).into(), ..deny }
    }

    /// A deny on changing an executable or a library that builds jails.
    #[cfg(feature = "landlock")]
    pub(crate) fn for_sandbox_program(path: &Path) -> Deny {
        Deny::for_sandbox_file("part of the sandbox", true, path)
    }

    /// The same deny, applied to another path that it resolves to.
    pub(crate) fn with_path(&self, prefix: PathBuf, pattern: Option<Pattern>) -> Deny {
        let (label, exceptions) = (self.label.clone(), self.exceptions.clone());
        Deny { prefix, pattern, label, exceptions, ..*self }
    }
}

pub(super) fn with_pattern(mut prefix: PathBuf, pattern: Option<&Pattern>) -> PathBuf {
    prefix.extend(pattern.map(Pattern::text));
    prefix
}

impl Grants {
    /// Grants that allow nothing, created without accessing the filesystem.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(crate) fn empty() -> Grants {
        let layer = Layer::default();
        Grants(Arc::new(FrozenPolicy { layers: vec![layer], ..FrozenPolicy::default() }))
    }

    /// The layers, innermost first.
    pub(crate) fn layers(&self) -> &[Layer] {
        &self.0.layers
    }

    /// The denies of every layer.
    pub(crate) fn denies(&self) -> &[Deny] {
        &self.0.denies
    }

    /// The denies as the user wrote them.
    pub(crate) fn deny_entries(&self) -> &[DenyEntry] {
        &self.0.deny_entries
    }

    /// The key and path of the user's denies, of all other denies, and of the exceptions.
    pub(crate) fn list_deny_labels(&self) -> [Vec<String>; 3] {
        let mut seen = foldhash::HashSet::default();
        let mut to_new_label =
            |deny: &Deny| seen.insert(deny.label.clone()).then(|| deny.label.to_string());
        let written =
            self.deny_entries().iter().filter_map(|entry| to_new_label(&entry.deny)).collect();
        let implied = self.denies().iter().filter_map(to_new_label).collect();
        let exceptions = self.layers().iter().flat_map(|layer| layer.exceptions.iter());
        let exceptions =
            exceptions.map(|exception| format!("except {}", printable(&exception.text())));
        [written, implied, exceptions.collect()]
    }

    /// The cached result of linting `deny_entries` against the filesystem.
    pub(crate) fn deny_warnings(&self) -> &OnceLock<Vec<String>> {
        &self.0.deny_warnings
    }

    pub(crate) fn anchors(&self) -> &Anchors {
        &self.0.anchors
    }

    /// The symlinks that the anchors and the baseline resolve through.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(crate) fn traces(&self) -> &[ResolutionTrace] {
        &self.0.traces
    }

    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(crate) fn has_baseline(&self) -> bool {
        self.0.system
    }

    /// Whether the jail's own `/proc` may be read.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(crate) fn may_read_proc(&self) -> bool {
        self.0.may_read_proc
    }

    pub(crate) fn has_portable_names(&self) -> bool {
        self.0.portable_names
    }

    /// The directory that `private-home` grants.
    pub(crate) fn private_home(&self) -> Option<&Path> {
        self.0.private_home.as_deref()
    }

    pub(crate) fn profiles(&self) -> &[Profile] {
        &self.0.profiles
    }

    pub(crate) fn profile_findings(&self) -> &ProfileFindings {
        &self.0.profile_findings
    }

    /// The command's rights in the jail's private temporary directories.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(crate) fn temp_dir_rights(&self) -> Rights {
        Access::Write.granted_rights(self.layers().iter().any(|layer| layer.has_exec_list))
    }

    /// Whether commands can reach the network.
    pub fn net(&self) -> Net {
        self.0.net
    }

    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(crate) fn network_rules(&self) -> &Arc<NetworkRules> {
        &self.0.network_rules
    }

    /// The environment that a command would receive now.
    pub fn environment(&self) -> BTreeMap<OsString, OsString> {
        self.build_environment(None)
    }

    /// Passes variables from `caller_env`, or else from this process's environment.
    pub(crate) fn build_environment(
        &self,
        caller_env: Option<&[(OsString, OsString)]>,
    ) -> BTreeMap<OsString, OsString> {
        let mut environment = match caller_env {
            Some(variables) => self.0.variables.build_environment(variables.iter().cloned()),
            None => self.0.variables.build_environment(std::env::vars_os()),
        };
        // `~` means the same to the command as it did to the policy.
        if let (Ok(home), None) = (&self.0.anchors.home, self.0.variables.get_value("HOME")) {
            environment.insert("HOME".into(), home.given.clone().into());
        }
        environment
    }

    /// The hex SHA-256 of what is granted and denied, independent of the order of entries. It
    /// covers the names of variables, but not their values, which may be secrets.
    pub fn digest(&self) -> &str {
        self.0.digest.get_or_init(|| compute_digest(&self.0))
    }
}
