//! The built-in policies for toolchains: one policy file each, adapted to the host when frozen.

mod builder;
mod cargo_config;
mod credentials;
pub(crate) mod git;
mod java;
mod node;
mod toolchains;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use self::builder::ProfileBuilder;
pub(super) use self::builder::read_text;
pub(super) use self::credentials::may_contain_credential;
use super::grants::FrozenPolicy;
use super::{Entry, file};
use crate::access::Access;
use crate::error::Result;
use crate::named::named;
use crate::path::ResolutionTrace;

/// A built-in policy file for a toolchain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Profile {
    /// git, with its hooks and configuration write-protected.
    Git,
    /// rustup and cargo.
    Rust,
    /// Python from the system, pyenv, uv or a venv.
    Python,
    /// Node, npm, pnpm and Yarn from the system or nvm.
    Node,
    /// Go.
    Go,
    /// A JDK, Maven and Gradle from the system or SDKMAN!.
    Java,
}

named!(Profile, "profile", {
    Git => "git", Rust => "rust", Python => "python", Node => "node", Go => "go", Java => "java",
});

/// Host state that the profiles detected, and that a dispatch needs.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct ProfileFindings {
    /// Grants that a tool needs, but that a command could have chosen, so only the user may add.
    #[serde(with = "crate::lossless::nested")]
    pub missing_grants: Vec<(Profile, Access, PathBuf)>,
    /// The project's caches that a jail with mounts also has at the path of the host's cache.
    pub cache_aliases: Vec<CacheAlias>,
    /// Set under the git profile.
    pub git_layout: Option<git::GitLayout>,
}

/// A symlink that exists only in the jail, for a tool that records its cache's path in the project.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CacheAlias {
    /// The variable that the profile sets to `target`.
    pub variable: String,
    /// Its value if the jail has the symlink.
    #[serde(with = "crate::lossless")]
    pub host_spelling: PathBuf,
    #[serde(with = "crate::lossless")]
    pub real_path: PathBuf,
    #[serde(with = "crate::lossless")]
    pub target: PathBuf,
}

impl Profile {
    /// The profile's policy file.
    pub fn source(self) -> &'static str {
        match self {
            Profile::Git => include_str!("git.toml"),
            Profile::Rust => include_str!("rust.toml"),
            Profile::Python => include_str!("python.toml"),
            Profile::Node => include_str!("node.toml"),
            Profile::Go => include_str!("go.toml"),
            Profile::Java => include_str!("java.toml"),
        }
    }

    /// Returns the profile's entries for this host, and adds to `frozen` what entries cannot
    /// express. `user_entries` are the user's entries in the same layer.
    pub(super) fn apply(
        self,
        frozen: &mut FrozenPolicy,
        user_entries: &[Entry],
    ) -> Result<Vec<Entry>> {
        let (anchors, net) = (&frozen.anchors, frozen.net);
        let name = PathBuf::from(format!("profile {self}"));
        let entries = file::parse_policy(self.source(), Some(name.as_path().into()))?.entries;
        let mut builder = ProfileBuilder::new(&name, entries, anchors, user_entries)?;
        match self {
            Profile::Git => git::apply_git_profile(&mut builder)?,
            Profile::Rust => toolchains::apply_rust_profile(&mut builder, net)?,
            Profile::Python => toolchains::apply_python_profile(&mut builder)?,
            Profile::Node => node::apply_node_profile(&mut builder, net)?,
            Profile::Java => java::apply_java_profile(&mut builder, net)?,
            Profile::Go => toolchains::apply_go_profile(&mut builder, net)?,
        }
        if !net.is_offline() {
            toolchains::grant_certificates(&mut builder);
        }
        frozen.denies.extend(builder.denies);
        let findings = &mut frozen.profile_findings;
        for alias in builder.findings.cache_aliases {
            let symlinks = vec![(alias.real_path.clone(), alias.target.clone())];
            frozen.traces.push(ResolutionTrace { symlinks, ..ResolutionTrace::default() });
            findings.cache_aliases.push(alias);
        }
        findings.missing_grants.extend(builder.findings.missing_grants);
        findings.git_layout = findings.git_layout.take().or(builder.findings.git_layout);
        Ok(builder.entries)
    }
}
