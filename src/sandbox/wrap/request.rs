//! What the engine sends to a wrapper, and its encoding in an argv, an environment or a descriptor.
//!
//! The argv is `WRAPPER --pinfold-wrap STATUS REQUEST... -- PROGRAM ARGUMENT...`. `STATUS` is outside
//! the request, so that a request that cannot be decoded is still reported.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use serde::{Deserialize, Serialize};

use crate::dispatch::CommandOptions;
use crate::encoding::{decode, encode};
use crate::error::{Context, PolicyError, Result};
use crate::hint::Syntax;
use crate::host::{Arm, Guarantee, HostOverrides};
use crate::journal::{JournalLocation, generate_random_id};
use crate::lossless;
use crate::sandbox::status_channel::read_whole_file;
use crate::sys::spawn::duplicate_inherited_fd;

pub(super) const WRAPPER_FLAG: &str = "--pinfold-wrap";
const VARIABLE_PREFIX: &str = "PINFOLD_WRAP_";
/// The kernel limits one argument or variable to 128 KiB (`MAX_ARG_STRLEN`). This many bytes take
/// 64 KiB in base64.
const CHUNK_BYTES: usize = 48 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Request {
    /// From `Grants::encode_rules`.
    pub rules: Vec<u8>,
    pub variables: VariableSource,
    pub arm: Option<Arm>,
    pub waived: Vec<Guarantee>,
    pub allows_emulation: bool,
    pub overrides: HostOverrides,
    pub journal: Option<JournalLocation>,
    pub store: Option<StoreSettings>,
    /// Without `argv` and `env`.
    pub options: CommandOptions,
    pub inherits_cwd: bool,
    pub passed_fds: Vec<RawFd>,
    pub syntax: Syntax,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct StoreSettings {
    #[serde(with = "lossless")]
    pub directory: PathBuf,
    pub max_size: u64,
    pub retention: Duration,
}

/// The environment variables of the policy and of the command.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Variables {
    /// From `Grants::encode_variables`.
    pub policy: Vec<u8>,
    pub command: BTreeMap<OsString, Option<OsString>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum VariableSource {
    Inline(Variables),
    /// The names of the wrapper's variables that contain the encoded [`Variables`]. Under its own
    /// name, a variable such as `LD_PRELOAD` would affect the wrapper, outside the jail.
    Environment(Vec<OsString>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum StatusTarget {
    None,
    Fd(RawFd),
    File(PathBuf),
}

impl StatusTarget {
    pub(super) fn to_argument(&self) -> OsString {
        match self {
            StatusTarget::None => "none".into(),
            StatusTarget::Fd(number) => format_fd_argument(*number),
            StatusTarget::File(real_path) => real_path.into(),
        }
    }

    pub(super) fn parse(argument: &OsStr) -> Result<StatusTarget> {
        match parse_fd_argument(argument) {
            Some(number) => Ok(StatusTarget::Fd(number)),
            None if argument == "none" => Ok(StatusTarget::None),
            None if argument.as_bytes().starts_with(b"/") => {
                Ok(StatusTarget::File(argument.into()))
            }
            None => Err(malformed_argv_error().into()),
        }
    }
}

pub(super) fn format_fd_argument(number: RawFd) -> OsString {
    format!("fd:{number}").into()
}

fn parse_fd_argument(argument: &OsStr) -> Option<RawFd> {
    argument.to_str()?.strip_prefix("fd:")?.parse().ok()
}

pub(super) fn malformed_argv_error() -> PolicyError {
    PolicyError::new(format!("{WRAPPER_FLAG} takes only an unmodified argv from Sandbox::wrap"))
}

fn encode_chunks(bytes: &[u8]) -> impl Iterator<Item = OsString> {
    bytes.chunks(CHUNK_BYTES).map(|chunk| BASE64_STANDARD_NO_PAD.encode(chunk).into())
}

fn decode_chunks(chunks: &[OsString]) -> Result<Vec<u8>, PolicyError> {
    let mut bytes = Vec::new();
    for chunk in chunks {
        let result = BASE64_STANDARD_NO_PAD.decode_vec(chunk.as_bytes(), &mut bytes);
        result.map_err(|_| malformed_argv_error())?;
    }
    Ok(bytes)
}

impl Request {
    const KIND: &str = "wrapped command";

    pub(super) fn encode(&self) -> Vec<u8> {
        encode(Request::KIND, self)
    }

    pub(super) fn to_arguments(&self) -> Vec<OsString> {
        encode_chunks(&self.encode()).collect()
    }

    /// `arguments` is the result of [`Request::to_arguments`] or of [`format_fd_argument`].
    pub(super) fn read(arguments: &[OsString]) -> Result<Request> {
        let bytes = match arguments.first().and_then(|first| parse_fd_argument(first)) {
            Some(number) => duplicate_inherited_fd(number)
                .and_then(|fd| read_whole_file(&File::from(fd)))
                .context(&format!("read the policy from descriptor {number}"))?,
            None => decode_chunks(arguments)?,
        };
        Ok(decode(Request::KIND, &bytes)?)
    }
}

impl Variables {
    const KIND: &str = "wrapped command's variables";

    /// The names are random, so that several wrapped commands can share one environment.
    pub(super) fn to_environment(&self) -> Result<Vec<(OsString, OsString)>> {
        let nonce = generate_random_id()?;
        let names = (0..).map(|index| format!("{VARIABLE_PREFIX}{nonce}_{index}").into());
        Ok(names.zip(encode_chunks(&encode(Variables::KIND, self))).collect())
    }
}

impl VariableSource {
    pub(super) fn read(self) -> Result<Variables> {
        let read_chunk = |name: &OsString| {
            std::env::var_os(name).ok_or_else(|| {
                let message = format!("the wrapped command was spawned without {}", name.display());
                let hint = "add the variables that were returned with the argv, after any reset \
                            of the environment";
                PolicyError::new(message).with_hint(hint)
            })
        };
        let mut variables: Variables = match self {
            VariableSource::Inline(variables) => variables,
            VariableSource::Environment(names) => {
                let chunks = names.iter().map(read_chunk).collect::<Result<Vec<_>, _>>()?;
                decode(Variables::KIND, &decode_chunks(&chunks)?)?
            }
        };
        // A pattern such as `*` would pass them on to the command, with those of other commands.
        for (name, _) in std::env::vars_os() {
            if name.as_bytes().starts_with(VARIABLE_PREFIX.as_bytes()) {
                variables.command.entry(name).or_insert(None);
            }
        }
        Ok(variables)
    }
}
