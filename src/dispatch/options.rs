//! The options of one command.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{PolicyError, Result};
use crate::escape::printable;
use crate::protocol::Limits;
use crate::sys::spawn::ProcessGroup;

pub(super) type Environment = BTreeMap<OsString, OsString>;

/// Options set on `Command`: argv, environment, working directory, timeout and limits.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct CommandOptions {
    /// The program as the caller wrote it, followed by its arguments.
    pub argv: Vec<OsString>,
    /// Replaces `argv[0]` once the program has been looked up.
    pub arg0: Option<OsString>,
    /// Overrides of the policy's environment. `None` removes the variable.
    pub env: BTreeMap<OsString, Option<OsString>>,
    pub clears_env: bool,
    /// Replaces this process's environment as the source of the variables that the policy passes.
    /// It may hold secrets, and a wrapper uses its own environment.
    #[serde(skip)]
    pub caller_env: Option<Vec<(OsString, OsString)>>,
    #[serde(with = "crate::lossless::nested")]
    pub cwd: Option<PathBuf>,
    pub group: ProcessGroup,
    pub timeout: Option<Duration>,
    pub limits: Limits,
    pub explain: bool,
    pub blocks_signals: bool,
}

impl CommandOptions {
    /// Rejects arguments and environment variables that `execve` cannot represent.
    pub(crate) fn validate(&self) -> Result<()> {
        let has_nul = |text: &OsString| text.as_bytes().contains(&0);
        if let Some(index) = self.argv.iter().position(has_nul) {
            return Err(PolicyError::new(format!("argv[{index}] contains a NUL byte")).into());
        }
        if self.arg0.as_ref().is_some_and(has_nul) {
            return Err(PolicyError::new("arg0 contains a NUL byte").into());
        }
        for (name, value) in &self.env {
            let problem = if has_nul(name) || value.as_ref().is_some_and(has_nul) {
                "contains a NUL byte"
            } else if name.is_empty() || name.as_bytes().contains(&b'=') {
                "has a name that is empty or contains `=`"
            } else {
                continue;
            };
            let message = format!("environment variable `{}` {problem}", printable(name));
            return Err(PolicyError::new(message).into());
        }
        Ok(())
    }

    /// Returns the argv that the command receives.
    pub(super) fn build_argv(&self) -> Vec<OsString> {
        let arguments = self.argv.iter().skip(self.arg0.iter().count());
        self.arg0.iter().chain(arguments).cloned().collect()
    }

    /// Returns the value that the command will see for the variable `name`.
    pub(super) fn get_variable<'a>(
        &'a self,
        policy_env: &'a Environment,
        name: &str,
    ) -> Option<&'a OsStr> {
        let inherited = policy_env.get(OsStr::new(name)).filter(|_| !self.clears_env);
        self.env.get(OsStr::new(name)).map_or(inherited, Option::as_ref).map(AsRef::as_ref)
    }

    /// Applies the overrides to `policy_env`, and returns `NAME=value` strings.
    pub(super) fn apply_environment(&self, policy_env: Environment) -> Vec<OsString> {
        let inherited = policy_env
            .into_iter()
            .filter(|(name, _)| !self.clears_env && !self.env.contains_key(name));
        let overrides =
            self.env.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?)));
        let variables = inherited.chain(overrides);
        variables.map(|(name, value)| [name, value].join(OsStr::new("="))).collect()
    }
}
