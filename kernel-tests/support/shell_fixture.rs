//! A fixture for tests that run real tools under a profile.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use super::{
    AvailableArm, CommandOutput, Scratch, build_unconfined_command, for_each_arm,
    for_sampled_broker_arms,
};

pub const GIT_FLAGS: &[&str] = &["--write", ".", "--profile", "git"];

/// A scratch directory, a working directory and environment variables, for running shell scripts
/// on the host and in a jail.
pub struct ShellFixture {
    pub scratch: Scratch,
    pub cwd: PathBuf,
    arm: AvailableArm,
    variables: Vec<(&'static str, OsString)>,
}

impl ShellFixture {
    pub fn new(arm: &AvailableArm) -> ShellFixture {
        let scratch = Scratch::new();
        ShellFixture {
            cwd: scratch.workspace.clone(),
            scratch,
            arm: arm.clone(),
            variables: Vec::new(),
        }
    }

    pub fn set_cwd(&mut self, directory: &str) {
        self.cwd = self.scratch.path(directory);
    }

    pub fn set_env(&mut self, name: &'static str, value: impl Into<OsString>) {
        self.variables.push((name, value.into()));
    }

    /// Makes `shell` run `script` with the root of the scratch directory as `$1`.
    fn add_script(&self, mut shell: Command, script: &str) -> Command {
        shell.current_dir(&self.cwd).envs(self.variables.iter().cloned());
        shell.args(["-ec", script, "sh"]).arg(&self.scratch.root);
        shell
    }

    #[track_caller]
    pub fn run_on_host(&self, script: &str) -> String {
        let shell = build_unconfined_command(&self.scratch, "sh");
        CommandOutput::capture(&mut self.add_script(shell, script)).expect_success()
    }

    pub fn run_in_jail(&self, flags: &[&str], script: &str) -> CommandOutput {
        CommandOutput::capture(&mut self.build_jail_command(flags, script))
    }

    pub fn build_jail_command(&self, flags: &[&str], script: &str) -> Command {
        let mut command = self.arm.build_command(&self.scratch, flags);
        command.arg("sh");
        self.add_script(command, script)
    }

    /// Asserts that each shell command in `attempts` fails in the jail, and then succeeds on the
    /// host.
    #[track_caller]
    pub fn assert_only_host_succeeds(&self, flags: &[&str], attempts: &[String]) {
        let format_attempt =
            |(index, attempt)| format!("if ({attempt}) >/dev/null 2>&1; then echo {index}; fi\n");
        let script: String = attempts.iter().enumerate().map(format_attempt).collect();
        let parse_successes = |output: String| -> Vec<&String> {
            output.lines().map(|index| &attempts[index.parse::<usize>().unwrap()]).collect()
        };
        assert_eq!(parse_successes(self.run_in_jail(flags, &script).expect_success()), [""; 0]);
        assert_eq!(parse_successes(self.run_on_host(&script)), Vec::from_iter(attempts));
    }

    /// Asserts that only the host can write `paths`, which are relative to the scratch root and may
    /// be absent.
    #[track_caller]
    pub fn assert_protected(&self, flags: &[&str], paths: &[&str]) {
        let append = |path: &&str| format!("p=$1/{path}; mkdir -p ${{p%/*}} && echo >>$p");
        self.assert_only_host_succeeds(flags, &Vec::from_iter(paths.iter().map(append)));
    }

    #[track_caller]
    pub fn assert_hidden(&self, flags: &[&str], paths: &[&str]) {
        let read = |path: &&str| format!("cat $1/{path}");
        self.assert_only_host_succeeds(flags, &Vec::from_iter(paths.iter().map(read)));
    }

    /// Commits, stashes and rebases in the jail. Asserts that stderr is empty, and verifies the
    /// result on the host.
    #[track_caller]
    pub fn assert_git_works(&self, flags: &[&str]) {
        let script = "git branch base; echo two >>file; git commit -q -a -m second
            echo three >>file; git stash -q
            git checkout -q base; echo new >new; git add new; git commit -q -m beside
            git checkout -q -; git rebase -q base; git stash pop -q; git update-ref -d refs/heads/base";
        let output = self.run_in_jail(flags, script);
        assert_eq!(output.stderr, "", "{output:#?}");
        output.expect_success();
        let log = self.run_on_host("git log --format='%an %s' -3; git status --short");
        assert_eq!(log, "Ada second\nAda beside\nAda first\n M file\n");
    }
}

/// Runs `test` with a new fixture on each available arm.
pub fn for_each_shell(mut test: impl FnMut(&mut ShellFixture)) {
    for_each_arm(&[], |arm| test(&mut ShellFixture::new(arm)));
}

/// Runs `test` on the arms of [`for_sampled_broker_arms`]. The fixture has a git identity, and a
/// repository at the path `repository` with one commit of `file`.
pub fn for_each_repository(repository: &str, mut test: impl FnMut(&mut ShellFixture)) {
    for_sampled_broker_arms(|arm| {
        let mut fixture = ShellFixture::new(arm);
        fixture
            .scratch
            .write_file("home/.gitconfig", "[user]\nname = Ada\nemail = ada@example.org\n");
        fixture.scratch.write_file(format!("{repository}/file"), "one\n");
        fixture.run_on_host(&format!(
            "cd ../{repository}; git init -q -b main; git add file; git commit -q -m first"
        ));
        test(&mut fixture);
    });
}
