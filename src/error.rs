//! Error types. An error has a stable kind, a message, and hints that each front end renders.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use rustix::io::Errno;
use serde::ser::SerializeStruct;

use crate::access::Access;
use crate::escape::printable;
use crate::hint::{Hint, Remedy, Syntax, append_hints};

/// A `Result` whose error type defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The reason that a command did not run or a file operation failed.
///
/// A command that runs and fails is not an error: see its exit status. `Display` prints the
/// [message](Error::message) and then the [hints](Error::hints) in Rust syntax.
#[derive(Debug, thiserror::Error)]
#[error("{}", self.render(Syntax::Rust))]
#[non_exhaustive]
pub enum Error {
    /// The policy or another input is malformed or exceeds a limit.
    Policy(PolicyError),
    /// A grant is not valid for the current state of the filesystem.
    Refused(Refusal),
    /// The policy does not allow an access that was requested from the guard.
    Denied(Box<Denial>),
    /// This host cannot enforce the policy.
    Host(HostError),
    /// The program was not found.
    #[non_exhaustive]
    NotFound {
        /// The program, as the caller specified it.
        program: OsString,
        /// How to resolve the error.
        hints: Vec<Hint>,
    },
    /// The program exists but cannot be executed.
    #[non_exhaustive]
    CannotRun {
        /// The program's path.
        program: PathBuf,
        /// Why it cannot be executed.
        reason: String,
        /// How to resolve the error.
        hints: Vec<Hint>,
    },
    /// A system call failed.
    Os {
        /// The operation that failed, and its path.
        action: FailedAction,
        /// The operating system's error.
        #[source]
        cause: io::Error,
    },
}

/// The category of an [`Error`]: one value for each of its variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// [`Error::Policy`].
    Policy,
    /// [`Error::Refused`].
    Refused,
    /// [`Error::Denied`].
    Denied,
    /// [`Error::Host`].
    Host,
    /// [`Error::NotFound`].
    NotFound,
    /// [`Error::CannotRun`].
    CannotRun,
    /// [`Error::Os`].
    Os,
}

crate::named::named!(ErrorKind, "error kind", {
    Policy => "policy", Refused => "refused", Denied => "denied", Host => "host",
    NotFound => "not_found", CannotRun => "cannot_run", Os => "os",
});

impl Error {
    pub(crate) fn os(action: impl Into<FailedAction>, cause: impl Into<io::Error>) -> Error {
        let (mut action, cause) = (action.into(), cause.into());
        // RLIMIT_NOFILE also bounds the descriptors in flight over unix sockets (ETOOMANYREFS).
        if matches!(Errno::from_io_error(&cause), Some(Errno::MFILE | Errno::TOOMANYREFS)) {
            let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
            action.limit = limit.map(|limit| format!("`ulimit -n` of {limit}"));
        }
        Error::Os { action, cause }
    }

    /// Returns the category. Its name is stable across releases, unlike the message.
    pub fn error_kind(&self) -> ErrorKind {
        match self {
            Error::Policy(_) => ErrorKind::Policy,
            Error::Refused(_) => ErrorKind::Refused,
            Error::Denied(_) => ErrorKind::Denied,
            Error::Host(_) => ErrorKind::Host,
            Error::NotFound { .. } => ErrorKind::NotFound,
            Error::CannotRun { .. } => ErrorKind::CannotRun,
            Error::Os { .. } => ErrorKind::Os,
        }
    }

    /// Returns the closest [`io::ErrorKind`].
    pub fn kind(&self) -> io::ErrorKind {
        match self {
            Error::Policy(_) => io::ErrorKind::InvalidInput,
            Error::Host(_) => io::ErrorKind::Unsupported,
            Error::NotFound { .. } => io::ErrorKind::NotFound,
            Error::Os { cause, .. } => cause.kind(),
            Error::Refused(_) | Error::Denied(_) | Error::CannotRun { .. } => {
                io::ErrorKind::PermissionDenied
            }
        }
    }

    /// Returns the denial if this is an [`Error::Denied`].
    pub fn denial(&self) -> Option<&Denial> {
        match self {
            Error::Denied(denial) => Some(denial),
            _ => None,
        }
    }

    /// Returns the errno if a system call failed.
    pub fn raw_os_error(&self) -> Option<i32> {
        match self {
            Error::Os { cause, .. } => cause.raw_os_error(),
            _ => None,
        }
    }

    /// Returns the operation that failed, such as `open`, if this is an [`Error::Os`].
    pub fn operation(&self) -> Option<&str> {
        match self {
            Error::Os { action, .. } => Some(&action.operation),
            _ => None,
        }
    }

    /// Returns the path that the error concerns: a policy file, grant, program or operand.
    pub fn path(&self) -> Option<&Path> {
        match self {
            Error::Policy(error) => error.file.as_deref(),
            Error::Refused(
                Refusal::Escapes { judged, .. }
                | Refusal::Replaced { judged, .. }
                | Refusal::Unusable { judged, .. },
            ) => Some(judged),
            Error::Denied(denial) => Some(&denial.path),
            Error::Host(_) => None,
            Error::NotFound { program, .. } => Some(program.as_ref()),
            Error::CannotRun { program, .. } => Some(program),
            Error::Os { action, .. } => action.path.as_deref(),
        }
    }

    /// Returns the description of the problem, without the hints.
    pub fn message(&self) -> String {
        match self {
            Error::Policy(error) => error.format_with_location(),
            Error::Refused(refusal) => format!("refused: {}", refusal.message()),
            Error::Denied(denial) => denial.to_string(),
            Error::Host(error) => error.cause.clone(),
            Error::NotFound { program, .. } => format!("{}: command not found", printable(program)),
            Error::CannotRun { program, reason, .. } => {
                format!("cannot run {}: {reason}", printable(program))
            }
            Error::Os { action, cause } => format!("cannot {action}: {cause}"),
        }
    }

    /// Returns the ways to resolve the error, best first.
    pub fn hints(&self) -> Vec<Hint> {
        match self {
            Error::Policy(PolicyError { hints, .. })
            | Error::Host(HostError { hints, .. })
            | Error::NotFound { hints, .. }
            | Error::CannotRun { hints, .. } => hints.clone(),
            Error::Refused(refusal) => refusal.hints(),
            Error::Denied(_) | Error::Os { .. } => Vec::new(),
        }
    }

    /// Returns the message, followed by one line for each hint in `syntax`.
    pub fn render(&self, syntax: Syntax) -> String {
        append_hints(self.message(), &self.hints(), syntax)
    }
}

// `#[from]` would also make each inner error the `source`, and reports would print it twice.
impl From<PolicyError> for Error {
    fn from(error: PolicyError) -> Error {
        Error::Policy(error)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Error {
        Error::Refused(refusal)
    }
}

impl From<Box<Denial>> for Error {
    fn from(denial: Box<Denial>) -> Error {
        Error::Denied(denial)
    }
}

impl From<HostError> for Error {
    fn from(error: HostError) -> Error {
        Error::Host(error)
    }
}

/// The result has the same [kind](Error::kind), and `io::Error::downcast` recovers the `Error`.
impl From<Error> for io::Error {
    fn from(error: Error) -> io::Error {
        io::Error::new(error.kind(), error)
    }
}

/// The operation of an [`Error::Os`]. A string converts to an action with no path.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FailedAction {
    /// A verb phrase that follows "cannot", such as `open`.
    pub operation: String,
    /// The operand, if the operation has one.
    pub path: Option<PathBuf>,
    /// The resource limit that was reached, if the errno indicates one.
    pub limit: Option<String>,
}

impl FailedAction {
    /// Describes `operation` applied to `path`.
    pub fn new(operation: impl Into<String>, path: impl Into<PathBuf>) -> FailedAction {
        FailedAction { path: Some(path.into()), ..operation.into().into() }
    }
}

impl From<String> for FailedAction {
    fn from(operation: String) -> FailedAction {
        FailedAction { operation, path: None, limit: None }
    }
}

impl From<&str> for FailedAction {
    fn from(operation: &str) -> FailedAction {
        operation.to_owned().into()
    }
}

impl fmt::Display for FailedAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.operation)?;
        self.path.iter().try_for_each(|path| write!(f, " {}", printable(path)))?;
        self.limit.iter().try_for_each(|limit| write!(f, " within {limit}"))
    }
}

/// Converts the error of a system call to an [`Error::Os`] that names the operation.
pub(crate) trait Context<T> {
    fn context(self, operation: &str) -> Result<T>;
    fn path_context(self, operation: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, operation: &str) -> Result<T> {
        self.map_err(|cause| Error::os(operation, cause))
    }

    fn path_context(self, operation: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::os(FailedAction::new(operation, path), cause))
    }
}

/// An invalid policy or command.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", append_hints(self.format_with_location(), hints, Syntax::Rust))]
#[non_exhaustive]
pub struct PolicyError {
    /// What is invalid.
    pub message: String,
    /// The policy file that contains the error, if any.
    pub file: Option<PathBuf>,
    /// The line number, starting at 1.
    pub line: Option<usize>,
    /// How to resolve the error.
    pub hints: Vec<Hint>,
}

impl PolicyError {
    /// Creates an error with no location and no hint, for a front end that validates its own input.
    pub fn new(message: impl Into<String>) -> PolicyError {
        PolicyError { message: message.into(), file: None, line: None, hints: Vec::new() }
    }

    pub(crate) fn with_hint(mut self, hint: impl Into<Hint>) -> PolicyError {
        self.hints.push(hint.into());
        self
    }

    fn format_with_location(&self) -> String {
        let message = &self.message;
        match (&self.file, self.line) {
            (Some(file), Some(line)) => format!("{}, line {line}: {message}", printable(file)),
            (Some(file), None) => format!("{}: {message}", printable(file)),
            (None, Some(line)) => format!("line {line}: {message}"),
            (None, None) => message.clone(),
        }
    }
}

/// The reason that a dispatch, or the creation of a guard, was refused.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", append_hints(self.message(), &self.hints(), Syntax::Rust))]
#[non_exhaustive]
pub enum Refusal {
    /// A grant resolves outside the paths that the policy grants.
    Escapes {
        /// The grant's access.
        access: Access,
        /// The grant's literal prefix.
        judged: PathBuf,
        /// The path that `judged` resolves to.
        resolved: PathBuf,
        /// The first symlink that was followed, and its target.
        link: Option<Box<(PathBuf, PathBuf)>>,
    },
    /// When a grant was pinned or mounted, its path no longer named the judged inode.
    Replaced {
        /// The grant's access.
        access: Access,
        /// The grant's literal prefix.
        judged: PathBuf,
        /// The path that `judged` resolved to after the mismatch was detected.
        resolved: PathBuf,
    },
    /// A grant cannot be enforced as written.
    #[non_exhaustive]
    Unusable {
        /// The grant's access.
        access: Access,
        /// The grant's path or pattern.
        judged: PathBuf,
        /// Why it cannot be enforced.
        reason: String,
        /// How to resolve the error.
        hints: Vec<Hint>,
    },
}

impl Refusal {
    fn message(&self) -> String {
        match self {
            Refusal::Escapes { access, judged, resolved, link } => {
                let symlink_line = link.as_deref().map(|(symlink, target)| {
                    format!("\n  {} is a symlink to {}", printable(symlink), printable(target))
                });
                format!(
                    "{access} grant {} resolves to {}, outside the granted paths \
                     (fs.path_mismatch){}",
                    printable(judged),
                    printable(resolved),
                    symlink_line.unwrap_or_default()
                )
            }
            Refusal::Replaced { access, judged, .. } => format!(
                "{access} grant {} was replaced while the jail was being set up (fs.path_mismatch)",
                printable(judged)
            ),
            Refusal::Unusable { access, judged, reason, .. } => {
                format!("{access} grant {} {reason}", printable(judged))
            }
        }
    }

    fn hints(&self) -> Vec<Hint> {
        match self {
            Refusal::Escapes { access, resolved, .. } => {
                let grant = Remedy::Grant(*access, resolved.clone());
                vec![Hint::new("to allow it, grant the target", grant)]
            }
            Refusal::Replaced { .. } => {
                vec!["find the process that modifies the path, or run again".into()]
            }
            Refusal::Unusable { hints, .. } => hints.clone(),
        }
    }
}

/// A feature that this host lacks.
///
/// It serializes as in the output of `pinfold doctor --json`, with `cure` in command-line syntax.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.render(Syntax::Rust))]
#[non_exhaustive]
pub struct HostError {
    /// What is missing, and why.
    pub cause: String,
    /// `hints` as one line, in Rust syntax.
    pub cure: String,
    /// How to resolve the error.
    pub hints: Vec<Hint>,
}

#[cfg(feature = "landlock")]
impl HostError {
    pub(crate) fn new(cause: impl Into<String>, hint: impl Into<Hint>) -> HostError {
        HostError::from_hints(cause, vec![hint.into()])
    }

    pub(crate) fn from_hints(cause: impl Into<String>, hints: Vec<Hint>) -> HostError {
        HostError { cause: cause.into(), cure: join_hints(&hints, Syntax::Rust), hints }
    }

    pub(crate) fn with_hint(mut self, hint: impl Into<Hint>) -> HostError {
        self.hints.push(hint.into());
        HostError::from_hints(self.cause, self.hints)
    }
}

impl HostError {
    /// Returns the cause, followed by one line for each hint in `syntax`.
    pub fn render(&self, syntax: Syntax) -> String {
        append_hints(self.cause.clone(), &self.hints, syntax)
    }
}

impl serde::Serialize for HostError {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("HostError", 2)?;
        fields.serialize_field("cause", &self.cause)?;
        fields.serialize_field("cure", &join_hints(&self.hints, Syntax::CommandLine))?;
        fields.end()
    }
}

fn join_hints(hints: &[Hint], syntax: Syntax) -> String {
    hints.iter().map(|hint| hint.render(syntax)).collect::<Vec<_>>().join("; ")
}

/// An access that the policy does not allow.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no {access} access to {}: {rule}", printable(path))]
#[non_exhaustive]
pub struct Denial {
    /// The requested access.
    pub access: Access,
    /// The real path of the object that was judged.
    pub path: PathBuf,
    /// The rule that denied the access.
    pub rule: Rule,
}

/// The rule that caused a [`Denial`].
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
#[non_exhaustive]
pub enum Rule {
    /// No grant of one layer covers the object.
    NotGranted {
        /// The layer's index: 0 is the innermost, and 1 encloses it.
        layer: usize,
    },
    /// A deny covers the object.
    Deny {
        /// The deny's key and path, as in `deny-write /ws/.git/hooks`.
        deny: String,
        /// Whether the path differs from the deny as written, such as by letter case, Unicode
        /// normalization, a symlink or a hard link.
        respelled: bool,
    },
    /// The operation would rename, remove or replace an ancestor of a denied path.
    AboveDeny {
        /// The deny's key and path.
        deny: String,
    },
    /// The object is bwrap or the running executable.
    PinnedBinary,
    /// The name is a DOS device name, and the policy sets `portable-names`.
    DeviceName,
    /// The git profile refuses the change, because the host's git could run or obey the result.
    Git {
        /// The setting or file that was refused, and why.
        reason: String,
    },
    /// A restriction of the jail itself, which no grant lifts.
    Builtin {
        /// What the restriction is.
        reason: String,
    },
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Rule::NotGranted { layer: 0 } => write!(f, "no grant covers it"),
            Rule::NotGranted { layer } => {
                write!(f, "no grant of enclosing layer {layer} covers it")
            }
            Rule::Deny { deny, respelled: false } => write!(f, "{deny}"),
            Rule::Deny { deny, respelled: true } => {
                write!(f, "{deny} also matches this spelling")
            }
            Rule::AboveDeny { deny } => write!(f, "the path is an ancestor of {deny}"),
            Rule::Git { reason } => write!(f, "profile git: {reason}"),
            Rule::Builtin { reason } => f.write_str(reason),
            Rule::PinnedBinary => write!(f, "it is an executable that the sandbox itself runs"),
            Rule::DeviceName => write!(f, "it is a DOS device name, and portable-names is set"),
        }
    }
}
