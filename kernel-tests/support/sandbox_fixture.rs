//! A fixture for tests of the library API.

use pinfold::{Command, Output, Sandbox};

use super::{AvailableArm, Scratch, decode_lossy, for_each_arm};

/// Spawns background processes that try to outlive the shell and inherit its stdout, then prints
/// `up`.
pub const SPAWN_DAEMONS_SCRIPT: &str =
    "setsid sleep 300 & (trap '' TERM HUP; sleep 300 &); echo up";

/// A sandbox on one arm, with a write grant on `ws/`.
pub struct SandboxFixture {
    pub scratch: Scratch,
    pub sandbox: Sandbox,
    pub arm: AvailableArm,
}

impl SandboxFixture {
    pub fn new(arm: &AvailableArm) -> SandboxFixture {
        let scratch = Scratch::new();
        let sandbox = arm.create_sandbox(scratch.policy().write("."));
        SandboxFixture { scratch, sandbox, arm: arm.clone() }
    }

    pub fn map_sandbox(self, configure: impl FnOnce(Sandbox) -> Sandbox) -> SandboxFixture {
        SandboxFixture { sandbox: configure(self.sandbox), ..self }
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = self.sandbox.command(program);
        command.current_dir(&self.scratch.workspace);
        command
    }

    pub fn shell_command(&self, script: &str) -> Command {
        let mut command = self.command("sh");
        command.args(["-c", script]);
        command
    }
}

pub fn for_each_sandbox(mut test: impl FnMut(SandboxFixture)) {
    for_each_arm(&[], |arm| test(SandboxFixture::new(arm)));
}

/// Asserts that the command succeeded, and returns its stdout.
#[track_caller]
pub fn expect_stdout(output: pinfold::Result<Output>) -> String {
    let output = output.unwrap();
    assert!(output.status.success(), "{}: {}", output.status, decode_lossy(&output.stderr));
    decode_lossy(&output.stdout)
}
