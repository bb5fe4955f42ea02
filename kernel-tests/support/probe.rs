//! Running the `probe` example, and parsing its results.

use std::io::{BufRead, BufReader, Seek, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};

use super::{
    AvailableArm, CommandOutput, Scratch, build_unconfined_command, get_pinfold_path, path_to_str,
    split_words,
};

/// A typical policy with denies. It starts the broker on every arm.
pub const TYPICAL_DENY_FLAGS: &str = "--write . --deny .env --deny-write .git/hooks";

const REFUSAL_ERRNOS: [&str; 6] = ["EACCES", "EPERM", "EROFS", "EBUSY", "EXDEV", "ENOSYS"];

/// Returns the path of the `probe` example, which a plain `cargo test` also builds.
pub fn get_probe_path() -> PathBuf {
    let get_default_path = || get_pinfold_path().with_file_name("examples").join("probe");
    std::env::var_os("PINFOLD_TEST_PROBE").map_or_else(get_default_path, Into::into)
}

/// Builds a command that runs the probe in a jail with `flags`. The caller appends the probe's
/// mode.
pub fn build_jailed_probe_with_args(
    arm: &AvailableArm,
    scratch: &Scratch,
    flags: &[&str],
) -> Command {
    let probe = get_probe_path();
    let mut command =
        arm.build_command(scratch, &[flags, &["--read", path_to_str(&probe)]].concat());
    command.arg(probe);
    command
}

/// Like [`build_jailed_probe_with_args`], with whitespace-separated `flags` and a timeout.
pub fn build_jailed_probe(arm: &AvailableArm, scratch: &Scratch, flags: &str) -> Command {
    let flags = [split_words(flags), vec!["--timeout", "120s"]].concat();
    build_jailed_probe_with_args(arm, scratch, &flags)
}

/// Builds a command that runs the probe without a jail.
pub fn build_unconfined_probe(scratch: &Scratch) -> Command {
    build_unconfined_command(scratch, get_probe_path())
}

/// Runs the probe's `attempts` mode, and returns `ok` or an errno name for each attempt.
#[track_caller]
pub fn run_attempts(mut probe: Command, attempts: &[impl AsRef<str>]) -> Vec<String> {
    let stdout =
        CommandOutput::capture(probe.arg("attempts").args(attempts.iter().map(AsRef::as_ref)))
            .expect_success();
    let outcomes: Vec<_> = stdout.lines().map(String::from).collect();
    assert_eq!(outcomes.len(), attempts.len(), "{stdout}");
    outcomes
}

/// Returns the elements of `attempts` that succeed.
#[track_caller]
pub fn get_successful_attempts(probe: Command, attempts: &[impl AsRef<str>]) -> Vec<String> {
    let pairs = attempts.iter().zip(run_attempts(probe, attempts));
    pairs
        .filter(|(_, outcome)| outcome == "ok")
        .map(|(attempt, _)| attempt.as_ref().into())
        .collect()
}

/// Asserts that in `jail` all of `allowed` and none of `refused` succeed. As a control, asserts
/// that all of `refused` succeed unconfined.
#[track_caller]
pub fn assert_enforced(scratch: &Scratch, jail: Command, allowed: &[&str], refused: &[&str]) {
    assert_eq!(get_successful_attempts(jail, &[allowed, refused].concat()), allowed, "in the jail");
    assert_eq!(
        get_successful_attempts(build_unconfined_probe(scratch), refused),
        refused,
        "unconfined"
    );
}

/// Runs `calls` in the probe's `calls` mode, and returns its output.
pub fn run_calls(mut probe: Command, calls: &[impl AsRef<str>]) -> CommandOutput {
    let mut input = tempfile::tempfile().unwrap();
    input
        .write_all(
            calls.iter().flat_map(|call| [call.as_ref(), "\n"]).collect::<String>().as_bytes(),
        )
        .unwrap();
    input.rewind().unwrap();
    CommandOutput::capture(probe.arg("calls").stdin(input))
}

/// Runs `calls` in the probe's `calls` mode, and returns the result line of each.
#[track_caller]
pub fn get_call_results(probe: Command, calls: &[impl AsRef<str>]) -> Vec<String> {
    let results: Vec<_> =
        run_calls(probe, calls).expect_success().lines().map(String::from).collect();
    assert_eq!(results.len(), calls.len());
    results
}

pub fn is_refusal(result: &str) -> bool {
    REFUSAL_ERRNOS.contains(&result)
}

/// A running probe that performs one call at a time, so that the test can act between calls.
pub struct ProbeSession {
    pub child: Child,
    results: BufReader<ChildStdout>,
}

impl ProbeSession {
    /// Returns once the probe is running.
    pub fn start(mut probe: Command) -> ProbeSession {
        let mut child =
            probe.arg("calls").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut session =
            ProbeSession { results: BufReader::new(child.stdout.take().unwrap()), child };
        session.expect_success("pid");
        session
    }

    pub fn call(&mut self, call: &str) -> String {
        writeln!(self.child.stdin.as_ref().unwrap(), "{call}").unwrap();
        let mut result = String::new();
        self.results.read_line(&mut result).unwrap();
        result.trim_end().into()
    }

    /// Asserts that `call` succeeds, and returns the text after `ok`.
    #[track_caller]
    pub fn expect_success(&mut self, call: &str) -> String {
        let result = self.call(call);
        result.strip_prefix("ok").unwrap_or_else(|| panic!("{call}: {result}")).trim().into()
    }

    #[track_caller]
    pub fn expect_refusal(&mut self, call: &str) {
        let result = self.call(call);
        assert!(is_refusal(&result), "{call}: {result}");
    }

    /// Waits for EOF on the probe's stdout, without closing its stdin.
    pub fn wait_for_eof(&mut self) {
        assert_eq!(std::io::read_to_string(&mut self.results).unwrap(), "");
    }
}

impl Drop for ProbeSession {
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}
