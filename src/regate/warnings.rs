//! Warnings that do not stop a dispatch.

use std::fmt;
use std::path::PathBuf;

use crate::access::Access;
use crate::error::Error;
use crate::escape::printable;
use crate::hint::{Hint, Remedy, Syntax, append_hints};
use crate::policy::Profile;

/// A warning about a policy or a dispatch. It displays as a sentence.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// A grant's path does not exist. The second path is a similar one that does.
    Absent(Access, PathBuf, Option<PathBuf>),
    /// The deny in the last field overrides a grant.
    Voided(Access, PathBuf, String),
    /// Another layer does not allow a grant's access.
    Narrowed(Access, PathBuf),
    /// A grant resolves through a symlink to the second path. Only `check` reports it.
    ThroughLink(Access, PathBuf, PathBuf),
    /// A `read` grant is beneath a `write` grant, so its path is writable. Only `check` reports it.
    ReadBeneathWrite(PathBuf),
    /// No grant covers the working directory or a path beneath it.
    BareCwd(PathBuf),
    /// The command ran, but this error kept some of its events from the journal.
    JournalIncomplete(String),
    /// `auto` fell back to the `landlock` arm, for this reason.
    NoNamespaces(String),
    /// On the `landlock` arm, this denied program prevents the execution of new files in its
    /// ancestor directories.
    Fenced(PathBuf),
    /// A profile's tool needs this grant, which only the user can add.
    MissingGrant(Profile, Access, PathBuf),
    /// A profile's optional file resolves to the second path, which is not granted.
    SkippedSymlink(Profile, PathBuf, PathBuf),
    /// The command left a git state file from which the host's git could run a program. The second
    /// field is the path that the file was renamed to, or the error if that failed.
    UntrustedGitState(PathBuf, Result<PathBuf, String>),
    /// The git profile refused a change to this path, for this reason.
    GitChangeRefused(PathBuf, String),
    /// git tracks this denied path, and the command can read the repository at the second path.
    /// Only `check` reports it.
    TrackedByGit(PathBuf, PathBuf),
    /// An `except` matches no path that its layer denies. Only `check` reports it.
    UnusedException(PathBuf),
    /// A deny may not cover the file that it was written for.
    SuspectDeny(String),
    /// A dispatch would be refused with this message and these hints. Only `check` reports it.
    WouldRefuse(String, Vec<Hint>),
}

impl Notice {
    /// Whether this is about the policy, and not about the host. `check --strict` fails on these.
    pub fn is_finding(&self) -> bool {
        !matches!(self, Notice::NoNamespaces(_))
    }

    #[cfg_attr(not(feature = "landlock"), allow(dead_code))]
    pub(crate) fn from_refusal(error: &Error) -> Notice {
        Notice::WouldRefuse(error.message(), error.hints())
    }

    /// Returns the warning, without the hints.
    pub fn message(&self) -> String {
        fmt::from_fn(|f| self.write_message(f)).to_string()
    }

    /// Returns the ways to resolve the warning.
    pub fn hints(&self) -> Vec<Hint> {
        let grant =
            |text, access, path: &PathBuf| Hint::new(text, Remedy::Grant(access, path.clone()));
        vec![match self {
            Notice::Absent(access, _, Some(similar)) => {
                grant("a similar path exists", *access, similar)
            }
            Notice::ReadBeneathWrite(path) => {
                Hint::new("to protect it", Remedy::DenyWrite(path.clone()))
            }
            Notice::BareCwd(_) => grant("to read it", Access::Read, &".".into()),
            Notice::Fenced(_) => "build in another existing directory".into(),
            Notice::MissingGrant(_, access, path) => grant("to grant it", *access, path),
            Notice::SkippedSymlink(_, _, target) => grant("to grant it", Access::Read, target),
            Notice::TrackedByGit(_, git_directory) => {
                Hint::new("to hide them", Remedy::Deny(git_directory.clone()))
            }
            Notice::WouldRefuse(_, hints) => return hints.clone(),
            _ => return Vec::new(),
        }]
    }

    /// Returns the message, followed by one line for each hint in `syntax`.
    pub fn render(&self, syntax: Syntax) -> String {
        append_hints(self.message(), &self.hints(), syntax)
    }

    fn write_message(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Notice::Absent(access, path, _) => {
                write!(f, "{access} grant {} does not exist, so it grants nothing", printable(path))
            }
            Notice::Voided(access, path, deny) => {
                write!(f, "{access} grant {} is overridden by {deny}", printable(path))
            }
            Notice::Narrowed(access, path) => {
                write!(f, "{access} grant {} is not allowed by an enclosing layer", printable(path))
            }
            Notice::ThroughLink(access, path, resolved) => write!(
                f,
                "{access} grant {} resolves through a symlink to {}, which another grant covers",
                printable(path),
                printable(resolved)
            ),
            Notice::ReadBeneathWrite(path) => write!(
                f,
                "read grant {} is beneath a write grant, so it is writable",
                printable(path)
            ),
            Notice::BareCwd(path) => {
                write!(f, "nothing in the working directory {} is granted", printable(path))
            }
            Notice::Fenced(path) => write!(
                f,
                "to keep the denied {} from running, the landlock arm executes no program that is \
                 created in a directory above it",
                printable(path)
            ),
            Notice::MissingGrant(profile, _, path) => write!(
                f,
                "profile {profile}: the repository uses {}, which is not granted",
                printable(path)
            ),
            Notice::SkippedSymlink(profile, path, _) => write!(
                f,
                "profile {profile}: skipped {}, which resolves through a symlink to a file that is \
                 not granted",
                printable(path)
            ),
            Notice::UntrustedGitState(path, outcome) => {
                let path = printable(path);
                write!(f, "the command left {path}, from which git could run a program; ")?;
                match outcome {
                    Ok(new_path) => write!(
                        f,
                        "it is now {}: review it, and rename it back to continue",
                        printable(new_path)
                    ),
                    Err(error) => write!(f, "review it now, since renaming it failed: {error}"),
                }
            }
            Notice::GitChangeRefused(path, reason) => {
                write!(f, "profile git: refused a change to {}: {reason}", printable(path))
            }
            Notice::JournalIncomplete(error) => {
                write!(f, "the command ran, but the journal is incomplete: {error}")
            }
            Notice::TrackedByGit(path, _) => write!(
                f,
                "git tracks the denied {}, so its committed contents are also in the repository",
                printable(path)
            ),
            Notice::UnusedException(path) => write!(
                f,
                "except {} has no effect: it matches nothing that a deny, deny-write or redact of \
                 its own layer covers",
                printable(path)
            ),
            Notice::SuspectDeny(warning) => f.write_str(warning),
            Notice::WouldRefuse(message, _) => write!(f, "a run would fail: {message}"),
            Notice::NoNamespaces(cause) => write!(
                f,
                "using the landlock arm, where ungranted paths are visible but cannot be opened: \
                 {cause}"
            ),
        }
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(Syntax::Rust))
    }
}
