//! The jail specification that all cases share, and the modes in which pinfold launches it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};
use pinfold::{Arm, Grants, Policy, Sandbox, Stdio};

use crate::Options;
use crate::measure::{BenchmarkCase, run_command, time_call};

pub const TRUE_PROGRAM: &str = "/bin/true";

/// The grant counts for which performance targets are defined.
pub const GRANT_COUNTS: [usize; 4] = [1, 10, 100, 1000];

/// Paths granted in addition to the system baseline. Network access is always disabled.
#[derive(Default)]
pub struct JailSpec {
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
}

impl JailSpec {
    /// Creates `count` directories in `scratch`, alternately writable and read-only, and changes
    /// into the first, so that no case needs an extra grant for its working directory.
    pub fn create_and_enter(scratch: &Path, count: usize) -> Result<JailSpec> {
        let mut spec = JailSpec::default();
        for index in 0..count {
            let directory = scratch.join(format!("d{index}"));
            fs::create_dir_all(&directory)?;
            if index % 2 == 0 { &mut spec.write } else { &mut spec.read }.push(directory);
        }
        env::set_current_dir(&spec.write[0])?;
        Ok(spec)
    }

    pub fn build_policy(&self) -> Policy {
        self.write.iter().fold(self.read.iter().fold(Policy::new(), Policy::read), Policy::write)
    }

    pub fn freeze_grants(&self) -> Result<Grants> {
        Ok(self.build_policy().freeze()?)
    }

    /// Builds the `pinfold run` command line, excluding `--` and the program.
    pub fn build_pinfold_command(&self, options: &Options, arm: Option<Arm>) -> Command {
        let mut command = Command::new(&options.pinfold);
        command.arg("run").args(arm.map(|arm| format!("--arm={arm}")));
        command
            .args(interleave_flag("--read", &self.read))
            .args(interleave_flag("--write", &self.write));
        command
    }
}

/// Yields `flag` followed by the path, for each of `paths`.
pub fn interleave_flag<'a>(
    flag: &'a str,
    paths: &'a [impl AsRef<OsStr>],
) -> impl Iterator<Item = &'a OsStr> {
    paths.iter().flat_map(move |path| [flag.as_ref(), path.as_ref()])
}

/// How pinfold launches a jail. `None` selects the default arm.
#[derive(Clone, Copy)]
pub enum LaunchMode {
    Library(Option<Arm>),
    /// The library on the `native` arm, with a pool of two idle stages.
    Pooled,
    Command(Option<Arm>),
}

impl LaunchMode {
    pub const UNPOOLED: LaunchMode = LaunchMode::Library(Some(Arm::Native));

    pub fn name(self) -> String {
        let format_arm = |arm: Option<Arm>| arm.map_or("default".into(), |arm| format!("`{arm}`"));
        match self {
            LaunchMode::Library(arm) => format!("library, {}", format_arm(arm)),
            LaunchMode::Pooled => "library, `native`, spares".into(),
            LaunchMode::Command(arm) => format!("command, {}", format_arm(arm)),
        }
    }

    /// Builds the sandbox that an application would create once and reuse for every dispatch.
    pub fn build_sandbox(self, spec: &JailSpec) -> Result<Sandbox> {
        let sandbox = Sandbox::new(spec.freeze_grants()?);
        Ok(match self {
            LaunchMode::Pooled => sandbox.arm(Arm::Native).spares(2),
            LaunchMode::Library(arm) | LaunchMode::Command(arm) => {
                arm.into_iter().fold(sandbox, Sandbox::arm)
            }
        })
    }

    pub fn build_case(self, options: &Options, spec: &JailSpec) -> Result<BenchmarkCase<'static>> {
        Ok(match self {
            LaunchMode::Command(arm) => {
                build_command_case(self.name(), spec.build_pinfold_command(options, arm))
            }
            LaunchMode::Pooled => {
                let sandbox = self.build_sandbox(spec)?;
                let sample = move || {
                    let elapsed = time_call(|| dispatch_true(&sandbox))?;
                    // Otherwise the pool's refill would slow the next case.
                    std::thread::sleep(elapsed * 3);
                    Ok(elapsed)
                };
                // The pool reaches its steady state once it has replaced its first spares.
                (0..4).try_for_each(|_| sample().map(drop))?;
                BenchmarkCase::new(self.name(), sample)
            }
            _ => build_library_case(self.name(), self.build_sandbox(spec)?),
        })
    }
}

pub fn dispatch_true(sandbox: &Sandbox) -> Result<()> {
    let mut command = sandbox.command(TRUE_PROGRAM);
    let status =
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status()?;
    ensure!(status.success(), "{TRUE_PROGRAM} exited with {status:?}");
    Ok(())
}

/// Creates a case that times `/bin/true` from the library call until the command exits.
pub fn build_library_case(name: String, sandbox: Sandbox) -> BenchmarkCase<'static> {
    BenchmarkCase::new(name, move || time_call(|| dispatch_true(&sandbox)))
}

/// Creates a case that times `/bin/true` under the sandbox command `launcher`.
pub fn build_command_case(
    name: impl Into<String>,
    mut launcher: Command,
) -> BenchmarkCase<'static> {
    launcher.args(["--", TRUE_PROGRAM]);
    BenchmarkCase::new(name, move || time_call(|| run_command(&mut launcher)))
}
