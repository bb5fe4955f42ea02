//! The journal's event types.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;

use serde::{Serialize, Serializer};

use crate::access::Access;
use crate::error::{Denial, Error};
use crate::lossless;
use crate::lossless::Text;
use crate::policy::{Grants, Net};

/// An event in a run. It serializes to the fields of a journal line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "event")]
#[non_exhaustive]
pub enum Event {
    /// `run.begin`: a dispatch began.
    #[serde(rename = "run.begin")]
    Begin(Box<Begin>),
    /// `fs.pinned`: a grant was admitted and pinned.
    #[serde(rename = "fs.pinned")]
    Pinned {
        /// The grant's access.
        access: Access,
        /// The path that was judged.
        #[serde(with = "lossless")]
        judged: PathBuf,
        /// The pin's `st_dev`.
        #[serde(serialize_with = "serialize_decimal")]
        dev: u64,
        /// The pin's `st_ino`.
        #[serde(serialize_with = "serialize_decimal")]
        ino: u64,
    },
    /// `fs.path_mismatch`: a grant did not resolve to the declared path or the judged inode.
    #[serde(rename = "fs.path_mismatch")]
    PathMismatch {
        /// The grant's access.
        access: Access,
        /// The path that was judged.
        #[serde(with = "lossless")]
        judged: PathBuf,
        /// The path that `judged` resolved to.
        #[serde(with = "lossless")]
        resolved: PathBuf,
    },
    /// `fs.alias`: a grant resolved to a path that another grant covers.
    #[serde(rename = "fs.alias")]
    Alias {
        /// The grant's access.
        access: Access,
        /// The path that was judged.
        #[serde(with = "lossless")]
        judged: PathBuf,
        /// The path that `judged` resolved to.
        #[serde(with = "lossless")]
        resolved: PathBuf,
    },
    /// `fs.changed`: a command that ran with a checkpoint left a path changed.
    #[serde(rename = "fs.changed")]
    Changed {
        /// `create`, `modify` or `delete`.
        op: &'static str,
        /// The real path.
        #[serde(with = "lossless")]
        judged: PathBuf,
        /// The device of the inode that is at the path, or that was deleted from it.
        dev: u64,
        /// That inode's number.
        ino: u64,
    },
    /// `fs.absent`: a grant's path does not exist, and was not created.
    #[serde(rename = "fs.absent")]
    Absent {
        /// The grant's access.
        access: Access,
        /// The path that was judged.
        #[serde(with = "lossless")]
        judged: PathBuf,
    },
    /// `fs.created`: an absent write grant was created.
    #[serde(rename = "fs.created")]
    Created {
        /// The grant's access.
        access: Access,
        /// The path that was judged.
        #[serde(with = "lossless")]
        judged: PathBuf,
    },
    /// `fs.access`: the guard is about to use an object.
    #[serde(rename = "fs.access")]
    Accessed {
        /// The requested access.
        access: Access,
        /// The guard's operation, such as `open` or `rename`.
        op: &'static str,
        /// The object's real path.
        #[serde(with = "lossless")]
        judged: PathBuf,
        /// Its `st_dev`.
        #[serde(serialize_with = "serialize_decimal")]
        dev: u64,
        /// Its `st_ino`.
        #[serde(serialize_with = "serialize_decimal")]
        ino: u64,
    },
    /// `fs.denied`: the guard or the broker refused an access.
    #[serde(rename = "fs.denied")]
    Denied {
        /// The requested access.
        access: Access,
        /// The object's real path.
        #[serde(with = "lossless")]
        judged: PathBuf,
        /// The rule that denied the access.
        rule: String,
    },
    /// `net.connect`: the relay connected to an allowed host. No data has been forwarded yet.
    #[serde(rename = "net.connect")]
    NetConnect {
        /// The name or the address that the command connected to.
        host: String,
        /// The port.
        port: u16,
        /// The address that was checked. It is `None` if `proxy` resolved the name.
        address: Option<IpAddr>,
        /// The upstream proxy that was used, as `HOST:PORT`.
        #[serde(skip_serializing_if = "Option::is_none")]
        proxy: Option<String>,
    },
    /// `net.accept`: a connection to a published port reached a server in the jail.
    #[serde(rename = "net.accept")]
    NetAccept {
        /// The loopback address on the host.
        host: String,
        /// The port on the host.
        port: u16,
        /// The port in the jail.
        jail_port: u16,
    },
    /// `net.close`: a connection ended.
    #[serde(rename = "net.close")]
    NetClose {
        /// The `host` of its `net.connect` or `net.accept`.
        host: String,
        /// The `port` of that event.
        port: u16,
        /// The bytes that were forwarded from the jail.
        bytes_sent: u64,
        /// The bytes that were forwarded to the jail.
        bytes_received: u64,
    },
    /// `net.denied`: the relay refused a lookup or a connection.
    #[serde(rename = "net.denied")]
    NetDenied {
        /// The name or the address.
        host: String,
        /// The port. A lookup has none.
        #[serde(skip_serializing_if = "Option::is_none")]
        port: Option<u16>,
        /// The rule that denied the access.
        rule: String,
    },
    /// `run.refused`: the command was not started.
    #[serde(rename = "run.refused")]
    Refused {
        /// The error's message.
        reason: String,
    },
    /// `exec`: the command is about to start.
    #[serde(rename = "exec")]
    Exec {
        /// The program that was found.
        #[serde(with = "lossless")]
        program: PathBuf,
        /// The command, with its arguments.
        #[serde(serialize_with = "serialize_texts")]
        argv: Vec<OsString>,
        /// Its working directory.
        #[serde(with = "lossless")]
        cwd: PathBuf,
    },
    /// `run.killed`: a limit or a seccomp filter killed the command. `exit` follows.
    #[serde(rename = "run.killed")]
    Killed {
        /// The [name](crate::KillCause::name) of the cause.
        cause: &'static str,
    },
    /// `exit`: the command ended.
    #[serde(rename = "exit")]
    Exit {
        /// Its exit code.
        #[serde(skip_serializing_if = "Option::is_none")]
        code: Option<i32>,
        /// The signal that ended it.
        #[serde(skip_serializing_if = "Option::is_none")]
        signal: Option<i32>,
        /// Whether its timeout expired.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        timed_out: bool,
        /// Why it has no status: `execve` failed, or its jail was killed.
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<String>,
    },
    /// `journal.gap`: some events of this run are not in the journal.
    #[serde(rename = "journal.gap")]
    Gap {
        /// Which events are missing, and why.
        reason: String,
    },
    /// `journal.torn`: the lines before this one were truncated by a crash.
    #[serde(rename = "journal.torn")]
    Torn {
        /// The hash of the last complete line.
        after: String,
        /// The hash of the torn lines, each with a newline.
        sha256: String,
    },
}

/// The fields of `run.begin`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Begin {
    /// The policy's [digest](crate::Grants::digest).
    pub policy: String,
    /// The real path of each anchor.
    pub anchors: std::collections::BTreeMap<&'static str, PathBuf>,
    /// The arm, or the name of another backend. A run that was refused early has none.
    pub arm: Option<String>,
    /// The Landlock ABI in force; 0 for none.
    pub landlock_abi: u32,
    /// The guarantees that are enforced.
    pub guarantees: Vec<&'static str>,
    /// The guarantees that were waived.
    pub waived: Vec<&'static str>,
    /// The features that require the broker; empty if it does not run.
    pub broker: Vec<&'static str>,
    /// The network mode.
    pub net: Net,
    /// The key and path of each deny, the user's first, and then of each exception.
    pub denies: Vec<String>,
    /// How many of the run's first `fs.pinned` events are for the baseline.
    pub baseline_pins: usize,
    /// The command's resource limits, by name.
    #[serde(skip_serializing_if = "std::collections::BTreeMap::is_empty")]
    pub limits: std::collections::BTreeMap<&'static str, EnforcedLimit>,
}

/// One entry of [`Begin::limits`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct EnforcedLimit {
    /// The limit, in bytes, seconds or processes.
    pub value: u64,
    /// `cgroup`, `measurement`, `rlimit` or `broker`.
    pub mechanism: &'static str,
}

impl From<&Denial> for Event {
    fn from(Denial { access, path, rule }: &Denial) -> Event {
        Event::Denied { access: *access, judged: path.clone(), rule: rule.to_string() }
    }
}

impl Event {
    /// The `exit` of a command that has no status.
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    pub(crate) fn exit_with_error(error: &Error) -> Event {
        Event::Exit { code: None, signal: None, timed_out: false, error: Some(error.message()) }
    }
}

impl Begin {
    /// Creates the fields of `run.begin` before an arm is selected.
    pub(crate) fn for_grants(grants: &Grants) -> Begin {
        let anchors =
            grants.anchors().named().map(|(name, anchor)| (name, anchor.real_path.clone()));
        Begin {
            policy: grants.digest().into(),
            net: grants.net(),
            denies: grants.list_deny_labels().concat(),
            anchors: anchors.collect(),
            ..Begin::default()
        }
    }
}

impl From<Begin> for Event {
    fn from(begin: Begin) -> Event {
        Event::Begin(Box::new(begin))
    }
}

/// Serializes as a string, because many JSON parsers round integers above 2^53.
fn serialize_decimal<S: Serializer>(number: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(number)
}

fn serialize_texts<S: Serializer>(texts: &[OsString], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(texts.iter().map(|text| Text(text)))
}
