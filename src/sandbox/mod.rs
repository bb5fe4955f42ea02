//! The public API for running commands: `Sandbox`, `Command`, `Child` and `Stdio`.

mod child;
mod command;
mod job_control;
mod run_status;
mod status_channel;
mod stdio;
mod wrap;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use child::Child;
pub use command::{Command, Limit};
pub use run_status::{Outcome, RunError, RunStatus};
pub use status_channel::{StatusReader, StatusWriter};
pub use stdio::Stdio;
#[cfg(feature = "tokio")]
pub(crate) use stdio::{CAPTURED, DefaultStdio, INHERITED};
pub use wrap::{Wrapped, init_wrapper};

use crate::access::Access;
use crate::arm::StagePool;
use crate::backend::{Backend, Task};
use crate::checkpoint::Recording;
use crate::diagnostics::{
    AccessVerdict, Diagnosis, Report, check_access, check_policy, diagnose_host,
};
use crate::dispatch::{DispatchConfig, PendingDispatch, create_guard, predict_stage_config};
use crate::error::Result;
use crate::guard::Guard;
use crate::host::{Arm, Guarantee, Host, HostOverrides};
use crate::journal::Journal;
use crate::policy::{Grants, Net};
use crate::regate::{Admitted, Notice};
use crate::status::Output;

/// Runs commands under a set of grants. Create it once and use it from any number of threads:
/// the host is probed once, and the grants are judged again for every command.
///
/// ```no_run
/// pinfold::init();
/// let grants = pinfold::Policy::new().read("data").write("out/").freeze()?;
/// let output = pinfold::Sandbox::new(grants).command("make").arg("all").output()?;
/// # Ok::<(), pinfold::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Sandbox {
    config: DispatchConfig,
}

/// A sandbox that grants nothing, not even the baseline, until it is given
/// [grants](Sandbox::with_grants).
impl Default for Sandbox {
    fn default() -> Sandbox {
        Sandbox::new(Grants::empty())
    }
}

impl Sandbox {
    /// Creates a sandbox that selects the first arm that provides every guarantee.
    pub fn new(grants: Grants) -> Sandbox {
        let overrides = HostOverrides::default();
        #[cfg(test_hooks)]
        let overrides = HostOverrides {
            max_abi: std::env::var("PINFOLD_TEST_ABI_CAP").ok().and_then(|abi| abi.parse().ok()),
            ..overrides
        };
        let config = DispatchConfig {
            grants,
            arm: None,
            waived: Vec::new(),
            allows_emulation: true,
            journal: None,
            checkpoint: None,
            host: Arc::new(Host::new(overrides)),
            stage_pool: Arc::new(StagePool::new(0)),
            on_notice: None,
            on_step: None,
        };
        Sandbox { config }
    }

    /// Uses only `arm`, with no fallback.
    pub fn arm(mut self, arm: Arm) -> Sandbox {
        self.config.arm = Some(arm);
        self
    }

    /// Waives `guarantee`. Commands run without its mechanism, and the journal records the waiver.
    pub fn allow_missing(mut self, guarantee: Guarantee) -> Sandbox {
        self.config.waived.push(guarantee);
        self
    }

    /// Sets whether a command on the `landlock` arm gets its own ptys, POSIX shared memory,
    /// `tmpfile` and loopback, which the broker emulates, and whether a command on any arm can write
    /// its own process settings in `/proc`. The default is `true`. With `false` they are refused,
    /// and fewer system calls are trapped.
    pub fn emulation(mut self, is_enabled: bool) -> Sandbox {
        self.config.allows_emulation = is_enabled;
        self
    }

    /// Records every dispatch in `journal`, whose file is denied to the commands.
    pub fn journal(mut self, journal: Journal) -> Sandbox {
        self.config.journal = Some(journal);
        self
    }

    /// Records in `recording` what commands and guards change, so that it can be undone.
    pub fn checkpoint(mut self, recording: &Recording) -> Sandbox {
        self.config.checkpoint = Some(recording.clone());
        self
    }

    /// Sets the executable of each jail's stage. The default is the current executable. It must
    /// call [`init`](crate::init) of this version of pinfold, as `pinfold` and `pinfold-stage` do.
    pub fn helper(self, path: impl Into<PathBuf>) -> Sandbox {
        self.with_overrides(|overrides| overrides.helper = Some(path.into()))
    }

    /// Sets the executable that [wrapped](Sandbox::wrap) commands run. The default is the current
    /// executable. It must call [`init_wrapper`] of this version of pinfold, as the `pinfold`
    /// command does. Commands and guards cannot change it.
    pub fn wrapper(self, path: impl Into<PathBuf>) -> Sandbox {
        self.with_overrides(|overrides| overrides.wrapper = Some(path.into()))
    }

    /// Prevents this sandbox's commands from changing the file of `writer`, whatever is granted.
    pub fn protect_status(self, writer: &StatusWriter) -> Sandbox {
        self.with_overrides(|overrides| writer.add_denies(&mut overrides.extra_denies))
    }

    /// Sets the path of bwrap. By default it is searched for in the system directories, never in
    /// `PATH`.
    pub fn bwrap(self, path: impl Into<PathBuf>) -> Sandbox {
        self.with_overrides(|overrides| overrides.bwrap = Some(path.into()))
    }

    /// Keeps a pool of `count` idle stages whose namespaces already exist. While dispatches repeat
    /// the same plan, the mounts, the rules and the command's process exist too, so that a dispatch
    /// only has to judge and pin its grants. A stage is used once, and is discarded if its plan is
    /// outdated. A background thread fills the pool, starting at the first dispatch.
    ///
    /// bwrap cannot be spawned in advance, so the `native` arm is then preferred. A pooled stage
    /// has the resource limits, priority and process group that the caller had when it was spawned,
    /// and the start time that `/proc` shows for its command can be that early.
    pub fn spares(mut self, count: usize) -> Sandbox {
        self.config.stage_pool = Arc::new(StagePool::new(count));
        self
    }

    /// Spawns the stage of the next dispatch now, if the arm allows it, so that it starts up while
    /// the caller loads and freezes a policy. `net` is that policy's expected network mode.
    pub fn head_start(&self, net: Net) {
        if let Some(stage_config) = predict_stage_config(&self.config, net) {
            self.config.stage_pool.spawn_one(&self.config.host, stage_config);
        }
    }

    /// Lets the Node.js package run the re-gate on one thread while another builds the command.
    #[doc(hidden)]
    pub fn begin_dispatch(&self) -> PendingDispatch {
        PendingDispatch::new(self.config.clone(), None)
    }

    /// Calls `callback` with each warning of a dispatch. By default warnings are logged with
    /// `tracing`.
    pub fn on_notice(mut self, callback: impl Fn(&Notice) + Send + Sync + 'static) -> Sandbox {
        self.config.on_notice = Some(Arc::new(callback));
        self
    }

    /// Returns a copy of this sandbox with other grants. The two share their probe results, journal
    /// and stage pool.
    pub fn with_grants(&self, grants: Grants) -> Sandbox {
        Sandbox { config: DispatchConfig { grants, ..self.config.clone() } }
    }

    /// Creates a command builder. `program` is a path, or a name to look up in `PATH`.
    pub fn command(&self, program: impl Into<std::ffi::OsString>) -> Command {
        Command::new(self.config.clone(), program.into())
    }

    /// Turns `program` and `args` into a command that the caller spawns itself, and that then runs
    /// them in a jail. [`Command::wrap`] also takes a timeout, limits and variables.
    ///
    /// # Errors
    ///
    /// Those of [`Command::wrap`].
    pub fn wrap(
        &self,
        program: impl Into<std::ffi::OsString>,
        args: impl IntoIterator<Item: AsRef<std::ffi::OsStr>>,
    ) -> Result<Wrapped> {
        self.command(program).args(args).wrap()
    }

    /// Creates a guard for the caller's own file access, with the same grants and journal.
    ///
    /// # Errors
    ///
    /// The same as [`Guard::new`].
    pub fn guard(&self) -> Result<Guard> {
        create_guard(
            &self.config.host,
            &self.config.grants,
            self.config.journal.clone(),
            self.config.checkpoint.as_ref(),
        )
    }

    /// Returns this sandbox as a [`Backend`], which takes its grants from each dispatch.
    pub fn backend(&self) -> impl Backend + use<> {
        LinuxBackend(self.clone())
    }

    /// Runs the re-gate and plans a jail, without creating files, running a command or writing to
    /// the journal.
    ///
    /// Each reason for which a dispatch would be refused is a [`Notice::WouldRefuse`] in the
    /// report, and the plan omits that grant.
    ///
    /// # Errors
    ///
    /// [`Error::Host`](crate::Error::Host) if no arm can enforce the policy, or another error if
    /// the working directory or a denied path cannot be examined.
    pub fn check(&self) -> Result<Report> {
        check_policy(&self.config)
    }

    /// Returns the verdict that a command would get on `access` to `path`, which need not exist.
    /// Unlike [`Guard::check`], it accounts for the arm and for the jail's own `/tmp`, `/proc` and
    /// `/dev`. It creates no file and writes nothing to the journal.
    ///
    /// # Errors
    ///
    /// Those of [`Guard::new`], or an error if `path` cannot be resolved.
    pub fn check_access(&self, access: Access, path: impl AsRef<Path>) -> Result<AccessVerdict> {
        check_access(&self.config, access, path.as_ref())
    }

    /// Builds an empty jail on each arm, and reports which guarantees this host provides and how
    /// to enable the others.
    pub fn doctor(&self) -> Diagnosis {
        diagnose_host(&self.config.host)
    }

    /// Applies `update` to the overrides, and discards the probe results and the pooled stages,
    /// which depend on them.
    fn with_overrides(mut self, update: impl FnOnce(&mut HostOverrides)) -> Sandbox {
        let mut overrides = self.config.host.overrides.clone();
        update(&mut overrides);
        self.config.host = Arc::new(Host::new(overrides));
        let capacity = self.config.stage_pool.capacity;
        self.spares(capacity)
    }
}

/// Hooks for this crate's own tests.
#[cfg(test_hooks)]
#[doc(hidden)]
impl Sandbox {
    /// Behaves as if the kernel's Landlock ABI were at most `abi`.
    pub fn cap_abi(self, abi: u32) -> Sandbox {
        self.with_overrides(|overrides| overrides.max_abi = Some(abi))
    }

    /// Calls `callback` after each step of a dispatch.
    pub fn on_step(mut self, callback: impl Fn(crate::Step) + Send + Sync + 'static) -> Sandbox {
        self.config.on_step = Some(Arc::new(move |step| callback(*step)));
        self
    }
}

struct LinuxBackend(Sandbox);

impl Backend for LinuxBackend {
    fn name(&self) -> &str {
        "linux"
    }

    fn journal(&self) -> Option<&Journal> {
        self.0.config.journal.as_ref()
    }

    fn run(&self, admitted: Admitted, task: &Task) -> Result<Output> {
        let mut command = self.0.with_grants(admitted.grants().clone()).command(&task.program);
        command.args(&task.args).envs(task.env.iter().cloned());
        (command.options.cwd, command.options.timeout) = (task.cwd.clone(), task.timeout);
        command.start(Some(admitted), stdio::CAPTURED)?.wait_with_output()
    }
}
