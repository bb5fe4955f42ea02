//! A fixture for the tools that `scripts/test-tools` installs.

use std::path::PathBuf;

use pinfold::{Arm, Guarantee};

use crate::support::{
    AvailableArm, CommandOutput, ShellFixture, for_each_arm, report_skip, split_words,
};

pub struct ToolFixture {
    pub shell: ShellFixture,
    pub arm: AvailableArm,
    prefix: PathBuf,
}

impl ToolFixture {
    /// Runs `script` in a jail that can read the tools and write the project, and also has `flags`.
    pub fn run_in_jail(&self, flags: &str, script: &str) -> CommandOutput {
        let common_flags =
            ["--write=.", "--env=PYTHONPATH", "--read", self.prefix.to_str().unwrap()];
        self.shell.run_in_jail(&[&common_flags[..], &split_words(flags)].concat(), script)
    }
}

/// Runs `test` on the `native` and `landlock` arms only, since these tools start slowly.
/// The project is `home/project`.
pub fn for_each_tool_fixture(mut test: impl FnMut(&mut ToolFixture)) {
    let Some(prefix) = std::env::var_os("PINFOLD_TEST_TOOLS").map(PathBuf::from) else {
        return report_skip("set PINFOLD_TEST_TOOLS to a directory that scripts/test-tools filled");
    };
    for_each_arm(&[Guarantee::Denies], |arm| {
        if arm.kind == Arm::Bwrap {
            return;
        }
        let mut shell = ShellFixture::new(arm);
        let directories =
            ["node/node_modules/.bin", "python/bin", "gradle/bin", "/usr/local/bin", "/usr/bin"];
        shell.set_env(
            "PATH",
            std::env::join_paths(directories.map(|name| prefix.join(name))).unwrap(),
        );
        shell.set_env("PYTHONPATH", prefix.join("python"));
        shell.scratch.create_dir("home/project");
        shell.set_cwd("home/project");
        test(&mut ToolFixture { shell, arm: arm.clone(), prefix: prefix.clone() });
    });
}
