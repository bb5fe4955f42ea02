//! Building and running commands on the host.

use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use super::Scratch;

pub fn get_pinfold_path() -> PathBuf {
    std::env::var_os("PINFOLD_TEST_BIN").map_or(env!("CARGO_BIN_EXE_pinfold").into(), Into::into)
}

/// Builds a command that runs `program` without a jail, in `ws/`, with only `PATH` and `HOME` set.
pub fn build_unconfined_command(
    scratch: &Scratch,
    program: impl AsRef<std::ffi::OsStr>,
) -> Command {
    let mut command = Command::new(program);
    command.current_dir(&scratch.workspace).stdin(Stdio::null()).env_clear();
    command.env("PATH", "/usr/bin:/bin:/usr/sbin:/sbin").env("HOME", &scratch.home);
    command
}

pub fn build_pinfold_command(scratch: &Scratch) -> Command {
    build_unconfined_command(scratch, get_pinfold_path())
}

/// Builds a command that runs the argv of `command` after the argv prefix `wrapper`.
pub fn wrap_command(scratch: &Scratch, wrapper: &[&str], command: &Command) -> Command {
    let mut wrapped = build_unconfined_command(scratch, wrapper[0]);
    wrapped.args(&wrapper[1..]).arg(command.get_program()).args(command.get_args());
    wrapped
}

/// Builds a shell command that runs `script` and then executes `command`.
pub fn wrap_in_shell(scratch: &Scratch, script: &str, command: &Command) -> Command {
    wrap_command(scratch, &["sh", "-ec", &format!("{script}\nexec \"$@\""), "sh"], command)
}

/// Like [`wrap_in_shell`], as root in new user and mount namespaces.
pub fn wrap_in_namespace(scratch: &Scratch, script: &str, command: &Command) -> Command {
    wrap_command(scratch, &["unshare", "-Urm"], &wrap_in_shell(scratch, script, command))
}

pub fn split_words(text: &str) -> Vec<&str> {
    text.split_whitespace().collect()
}

pub fn decode_lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// The exit code and the decoded output of a finished command.
#[derive(Debug)]
pub struct CommandOutput {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    pub fn capture(command: &mut Command) -> CommandOutput {
        let Output { status, stdout, stderr } = command.output().unwrap();
        let decode = String::from_utf8_lossy_owned;
        CommandOutput { code: status.code(), stdout: decode(stdout), stderr: decode(stderr) }
    }

    /// Asserts that the exit code is 0, and returns stdout.
    #[track_caller]
    pub fn expect_success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    /// Asserts that the command started and then failed, and returns stderr.
    #[track_caller]
    pub fn expect_failure(self) -> String {
        assert!(matches!(self.code, Some(1..=123 | 128..)), "{self:#?}");
        self.stderr
    }

    /// Asserts that pinfold refused to start the command (exit code 125), and returns stderr.
    #[track_caller]
    pub fn expect_refusal(self) -> String {
        assert_eq!((self.code, &*self.stdout), (Some(125), ""), "{self:#?}");
        self.stderr
    }
}
