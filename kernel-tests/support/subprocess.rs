//! Rerunning the current test in a subprocess, for tests that change process-wide state.

use std::process::{Command, Stdio};
use std::{env, thread};

use super::{is_root, report_skip};

pub const ROLE_VARIABLE: &str = "PINFOLD_TEST_ROLE";

/// Returns the role that the parent test assigned to this subprocess.
pub fn get_subprocess_role() -> Option<String> {
    env::var(ROLE_VARIABLE).ok()
}

/// Returns whether this process was started to rerun one test.
pub fn is_subprocess() -> bool {
    get_subprocess_role().is_some()
}

/// Makes the test executable in `command` run only the current test, with `role` as its role.
fn select_current_test(command: &mut Command, role: &str) {
    command.env(ROLE_VARIABLE, role).stdin(Stdio::null());
    command.args(["--exact", "--include-ignored", "--nocapture"]);
    command.arg(thread::current().name().unwrap());
}

/// Reruns the current test in a subprocess. The last word of `command` must be the test executable.
#[track_caller]
pub fn rerun_with_command(
    mut command: Command,
    prepare: impl FnOnce(&mut Command) -> &mut Command,
) -> TestSubprocess {
    select_current_test(&mut command, "rerun");
    let piped = std::process::Stdio::piped;
    TestSubprocess(prepare(&mut command).stdout(piped()).stderr(piped()).spawn().unwrap())
}

#[track_caller]
pub fn rerun_in_subprocess(prepare: impl FnOnce(&mut Command) -> &mut Command) -> TestSubprocess {
    rerun_with_command(Command::new(env::current_exe().unwrap()), prepare)
}

/// Builds a command that reruns the current test in a new session. `wrapper` is an argv prefix.
pub fn build_session_rerun(wrapper: &[&str], role: &str) -> Command {
    let mut command = Command::new("setsid");
    command.args(wrapper).arg(env::current_exe().unwrap());
    select_current_test(&mut command, role);
    command
}

#[must_use]
pub struct TestSubprocess(std::process::Child);

impl TestSubprocess {
    #[track_caller]
    pub fn assert_passes(self) {
        let output = self.0.wait_with_output().unwrap();
        let combined = String::from_utf8_lossy_owned([output.stdout, output.stderr].concat());
        assert!(output.status.success() && combined.contains(" 1 passed"), "{combined}");
    }
}

/// Runs `test` in a subprocess with a new mount namespace, in which it may mount.
#[track_caller]
pub fn run_in_mount_namespace(test: impl FnOnce()) {
    if is_subprocess() {
        return test();
    }
    let unshare = || {
        let mut command = Command::new("unshare");
        command.arg(if is_root() { "-m" } else { "-Urm" });
        command
    };
    if !unshare().arg("true").output().unwrap().status.success() {
        return report_skip("cannot create a mount namespace");
    }
    let mut command = unshare();
    command.arg(env::current_exe().unwrap());
    rerun_with_command(command, |command| command).assert_passes();
}
