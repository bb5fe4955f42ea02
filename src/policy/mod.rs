//! The `Policy` builder, and the validated `Grants` that it is frozen into.

mod anchors;
mod baseline;
#[cfg(feature = "landlock")]
mod binary;
mod deny_entry;
mod deny_syntax;
mod digest;
mod env;
mod exceptions;
mod file;
mod freeze;
mod grants;
#[cfg(feature = "landlock")]
mod narrowing;
pub(crate) mod network;
mod parsed_path;
mod pattern;
mod profile;
mod serialize;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[cfg(feature = "bwrap")]
pub(crate) use baseline::DEVICES;
#[cfg(feature = "landlock")]
pub(crate) use baseline::ETC_WITH_NETWORK;
pub(crate) use deny_entry::DenyEntry;
pub(crate) use exceptions::{Exception, Exceptions};
pub use grants::Grants;
pub(crate) use grants::{Deny, Grant, Layer, Source};
#[cfg(feature = "landlock")]
pub(crate) use narrowing::is_literal_path;
pub(crate) use pattern::{Pattern, ScanResult, States, scan_pattern, scan_patterns};
pub use profile::Profile;
pub(crate) use profile::git;

use serde::{Deserialize, Serialize};

use self::network::NetworkKey;
use crate::access::Access;
use crate::error::{PolicyError, Result};
use crate::named::named;

/// Whether a command can reach the network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Net {
    /// A private loopback at most.
    #[default]
    Off,
    /// The host's network.
    On,
    /// Only what the network rules allow. [`Policy::allow_host`], [`Policy::deny_host`] and
    /// [`Policy::publish`] select this.
    Filtered,
}

named!(Net, "network setting", { Off => "off", On => "on", Filtered => "filtered" });

/// Describes what a command may access. [`freeze`](Policy::freeze) validates it into [`Grants`].
///
/// Grants accumulate and a deny overrides them, so the order of calls never matters. A path may be
/// relative, begin with `~` or a variable such as `${cwd}`, and contain patterns.
///
/// ```
/// let grants = pinfold::Policy::new().read("data").write("out/").deny("data/private").freeze()?;
/// # Ok::<(), pinfold::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Policy {
    entries: Vec<Entry>,
    profiles: Vec<Profile>,
    net: Option<Net>,
    no_system: bool,
    portable_names: bool,
    private_home: bool,
    unrestricted: bool,
    /// The files that this layer was read from.
    files: Vec<PathBuf>,
    /// The enclosing layers, innermost first.
    outer: Vec<Policy>,
    cwd: Option<PathBuf>,
    home: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry {
    key: Key,
    text: OsString,
    origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Key {
    Grant(Access),
    Deny,
    DenyWrite,
    Redact,
    Except,
    Env,
    Network(NetworkKey),
}

/// The source location of an entry, for error messages.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Origin {
    #[serde(with = "crate::lossless::nested")]
    file: Option<Arc<Path>>,
    line: Option<usize>,
}

impl Origin {
    fn error(&self, message: impl Into<String>) -> PolicyError {
        let file = self.file.as_deref().map(Path::to_owned);
        PolicyError { file, line: self.line, ..PolicyError::new(message) }
    }
}

impl Policy {
    /// A policy that grants the system baseline and nothing else.
    pub fn new() -> Policy {
        Policy::default()
    }

    /// A layer that allows whatever the other layers allow, except for its own denies.
    pub fn unrestricted() -> Policy {
        Policy { unrestricted: true, ..Policy::new() }
    }

    /// Reads a policy file. Commands that run under the policy cannot modify that file.
    ///
    /// # Errors
    ///
    /// [`Error::Os`](crate::Error::Os) if `path` cannot be read, and the errors of
    /// [`from_toml`](Policy::from_toml).
    pub fn from_file(path: impl AsRef<Path>) -> Result<Policy> {
        file::read_policy_file(path.as_ref())
    }

    /// Parses the text of a policy file.
    ///
    /// # Errors
    ///
    /// [`Error::Policy`](crate::Error::Policy), with the line number, if `text` exceeds 16 MiB, is
    /// not valid TOML, or has an unknown key or a value of the wrong type.
    pub fn from_toml(text: &str) -> Result<Policy> {
        Ok(file::parse_policy(text, None)?)
    }

    fn with_entry(mut self, key: Key, text: impl Into<OsString>) -> Policy {
        self.entries.push(Entry { key, text: text.into(), origin: Origin::default() });
        self
    }

    /// Grants `access` to `path` and its descendants.
    pub fn grant(self, access: Access, path: impl AsRef<Path>) -> Policy {
        self.with_entry(Key::Grant(access), path.as_ref())
    }

    /// Grants reading and listing, and also executing unless the policy has an `exec` list.
    pub fn read(self, path: impl AsRef<Path>) -> Policy {
        self.grant(Access::Read, path)
    }

    /// Grants what [`read`](Policy::read) does, and creating, changing, renaming and deleting.
    pub fn write(self, path: impl AsRef<Path>) -> Policy {
        self.grant(Access::Write, path)
    }

    /// Grants reading and executing. With any `exec` grant, `execve` fails on all other files.
    pub fn exec(self, path: impl AsRef<Path>) -> Policy {
        self.grant(Access::Exec, path)
    }

    /// Grants connecting to a unix socket.
    pub fn connect(self, path: impl AsRef<Path>) -> Policy {
        self.grant(Access::Connect, path)
    }

    /// Grants the use of a device node, or of those in a directory.
    pub fn device(self, path: impl AsRef<Path>) -> Policy {
        self.grant(Access::Device, path)
    }

    /// Denies all access, whatever is granted.
    ///
    /// A `path` that matches nothing and evidently means something else, such as a list or a
    /// gitignore rule, is an [`Error::Policy`](crate::Error::Policy) when frozen or first used.
    pub fn deny(self, path: impl AsRef<Path>) -> Policy {
        self.with_entry(Key::Deny, path.as_ref())
    }

    /// Denies every change, whatever is granted.
    pub fn deny_write(self, path: impl AsRef<Path>) -> Policy {
        self.with_entry(Key::DenyWrite, path.as_ref())
    }

    /// Like [`deny`](Policy::deny), but an existing file reads as empty instead of failing.
    ///
    /// A run fails with [`Error::Policy`](crate::Error::Policy) if git tracks a redacted file.
    pub fn redact(self, path: impl AsRef<Path>) -> Policy {
        self.with_entry(Key::Redact, path.as_ref())
    }

    /// Exempts `path` from this layer's [`deny`](Policy::deny), [`deny_write`](Policy::deny_write)
    /// and [`redact`](Policy::redact) entries. It grants nothing, and does not affect the denies of
    /// another layer, of a profile or of pinfold itself.
    pub fn except(self, path: impl AsRef<Path>) -> Policy {
        self.with_entry(Key::Except, path.as_ref())
    }

    /// Whether `HOME` is `${project_cache}/home`, a writable directory that persists between runs.
    pub fn private_home(self, private_home: bool) -> Policy {
        Policy { private_home, ..self }
    }

    /// Passes the environment variable `NAME` through, or sets `NAME=VALUE`. A pattern such as
    /// `AWS_*` passes every variable that it matches.
    pub fn env(self, variable: impl Into<OsString>) -> Policy {
        self.with_entry(Key::Env, variable)
    }

    /// Adds the built-in policy for a toolchain.
    pub fn profile(mut self, profile: Profile) -> Policy {
        self.profiles.push(profile);
        self
    }

    /// Turns the network on or off. It is off by default.
    pub fn net(self, net: Net) -> Policy {
        Policy { net: Some(net), ..self }
    }

    /// Allows TCP connections to a host: `example.com` (ports 80 and 443), `*.example.com:8443`,
    /// `localhost:5432`, `192.0.2.0/24:443`, or `*` for every public host.
    pub fn allow_host(self, rule: impl Into<String>) -> Policy {
        self.with_entry(Key::Network(NetworkKey::AllowHost), rule.into())
    }

    /// Denies connections to a host, whatever is allowed. With no port, `rule` covers every port.
    pub fn deny_host(self, rule: impl Into<String>) -> Policy {
        self.with_entry(Key::Network(NetworkKey::DenyHost), rule.into())
    }

    /// Forwards a port of the host's loopback to the jail: `PORT` or `HOST_PORT:JAIL_PORT`.
    pub fn publish(self, ports: impl Into<String>) -> Policy {
        self.with_entry(Key::Network(NetworkKey::Publish), ports.into())
    }

    /// Whether to grant the baseline that ordinary programs need. It is granted by default.
    pub fn system(self, granted: bool) -> Policy {
        Policy { no_system: !granted, ..self }
    }

    /// Whether the guard refuses DOS device names such as `nul.txt`.
    pub fn portable_names(self, portable_names: bool) -> Policy {
        Policy { portable_names, ..self }
    }

    /// Sets `${cwd}`, where relative paths start, for every layer. The default is the process's.
    pub fn cwd(self, dir: impl Into<PathBuf>) -> Policy {
        Policy { cwd: Some(dir.into()), ..self }
    }

    /// Sets `~` for every layer. The default is `HOME`, or else the account's home.
    pub fn home(self, dir: impl Into<PathBuf>) -> Policy {
        Policy { home: Some(dir.into()), ..self }
    }

    /// Adds `other` to this layer. The network is on, or filtered, if it is in either.
    pub fn merge(mut self, other: Policy) -> Policy {
        self.net = network::merge_modes(&self, &other);
        self.entries.extend(other.entries);
        self.profiles.extend(other.profiles);
        self.files.extend(other.files);
        self.outer.extend(other.outer);
        self.no_system |= other.no_system;
        self.portable_names |= other.portable_names;
        self.private_home |= other.private_home;
        self.unrestricted |= other.unrestricted;
        Policy { cwd: self.cwd.or(other.cwd), home: self.home.or(other.home), ..self }
    }

    /// Adds `outer` as an enclosing layer. An access must then be allowed by both.
    pub fn within(mut self, mut outer: Policy) -> Policy {
        self.cwd = self.cwd.or(outer.cwd.take());
        self.home = self.home.or(outer.home.take());
        let outer_layers = std::mem::take(&mut outer.outer);
        self.outer.push(outer);
        self.outer.extend(outer_layers);
        self
    }

    /// Validates every entry, and resolves the symlinks in the anchors and the baseline only.
    ///
    /// # Errors
    ///
    /// [`Error::Policy`](crate::Error::Policy) if an entry is malformed or the policy exceeds a
    /// limit, and [`Error::Os`](crate::Error::Os) if the baseline cannot be resolved.
    pub fn freeze(self) -> Result<Grants> {
        freeze::freeze(self)
    }
}
