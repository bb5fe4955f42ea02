//! A sandbox's cache of host state. Each value is computed on first use.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::libraries::list_helper_libraries;
use super::{Arm, KernelFeatures, PinnedProgram};
use crate::checker::BWRAP_PATHS;
use crate::error::{Context, HostError, Result};
use crate::escape::printable;
use crate::fork::OnceLock;
use crate::hint::{Hint, Remedy};
use crate::path::{DEV_NULL, MountWatch};
use crate::policy::Deny;

/// Whether the running executable has called `init`, and so can be a stage.
pub(crate) static IS_STAGE_CAPABLE: AtomicBool = AtomicBool::new(false);

/// Whether it has called `init_wrapper`.
static IS_WRAPPER_CAPABLE: AtomicBool = AtomicBool::new(false);

/// Host settings that the caller specified, which replace detection.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct HostOverrides {
    #[serde(with = "crate::lossless::nested")]
    pub helper: Option<PathBuf>,
    #[serde(with = "crate::lossless::nested")]
    pub bwrap: Option<PathBuf>,
    #[serde(with = "crate::lossless::nested")]
    pub wrapper: Option<PathBuf>,
    pub max_abi: Option<u32>,
    /// Denies for files of pinfold's that a dispatch cannot find itself.
    pub extra_denies: Vec<Deny>,
}

#[derive(Debug, Default)]
pub(crate) struct Host {
    pub overrides: HostOverrides,
    kernel: OnceLock<KernelFeatures>,
    stage: OnceLock<PinnedProgram>,
    bwrap: OnceLock<PinnedProgram>,
    wrapper: OnceLock<PinnedProgram>,
    libraries: OnceLock<Vec<PathBuf>>,
    dev_null: OnceLock<OwnedFd>,
    mounts: OnceLock<MountWatch>,
    arm_probe_result: [OnceLock<Result<(), HostError>>; 3],
}

/// Caches only success, because an error such as `EMFILE` may be transient.
fn get_or_try_init<T>(cell: &OnceLock<T>, initialize: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => initialize().map(|value| cell.get_or_init(|| value)),
    }
}

fn pin_program(description: &str, path: &Path, hints: &[Hint]) -> Result<PinnedProgram> {
    match PinnedProgram::pin(path) {
        Err(errno @ (Errno::NOENT | Errno::ACCESS | Errno::NOTDIR | Errno::LOOP)) => {
            Err(HostError::from_hints(
                format!("{description} {} cannot be executed: {errno}", printable(path)),
                hints.into(),
            )
            .into())
        }
        other => other.path_context("pin", path),
    }
}

fn pin_running_executable() -> Result<PinnedProgram> {
    pin_program("the running executable", "/proc/self/exe".as_ref(), &["mount /proc".into()])
}

impl Host {
    pub(crate) fn new(overrides: HostOverrides) -> Host {
        Host { overrides, ..Host::default() }
    }

    pub(crate) fn kernel(&self) -> &KernelFeatures {
        self.kernel
            .get_or_init(|| KernelFeatures::probe(self.overrides.max_abi.unwrap_or(u32::MAX)))
    }

    pub(crate) fn stage(&self) -> Result<&PinnedProgram> {
        let hint = "call pinfold::init() first in main, or pass the pinfold-stage executable to Sandbox::helper";
        get_or_try_init(&self.stage, || match &self.overrides.helper {
            Some(helper) => pin_program("the helper", helper, &[hint.into()]),
            None if IS_STAGE_CAPABLE.load(Relaxed) => pin_running_executable(),
            None => Err(HostError::new("no program can serve as a jail's stage", hint).into()),
        })
    }

    pub(crate) fn enable_own_wrapper() {
        IS_WRAPPER_CAPABLE.store(true, Relaxed);
    }

    /// Returns the executable that a wrapped command runs.
    pub(crate) fn wrapper(&self) -> Result<&PinnedProgram> {
        let hint =
            "call pinfold::init_wrapper() in main, or pass the pinfold command to Sandbox::wrapper";
        get_or_try_init(&self.wrapper, || match &self.overrides.wrapper {
            Some(wrapper) => pin_program("the wrapper", wrapper, &[hint.into()]),
            None if IS_WRAPPER_CAPABLE.load(Relaxed) => pin_running_executable(),
            None => Err(HostError::new("no program can run a wrapped command", hint).into()),
        })
    }

    /// Returns the wrapper, unless there is none or both it and the stage are this executable.
    pub(crate) fn separate_wrapper(&self) -> Option<&PinnedProgram> {
        self.overrides.wrapper.as_ref().or(self.overrides.helper.as_ref())?;
        self.wrapper().ok()
    }

    pub(crate) fn bwrap(&self) -> Result<&PinnedProgram> {
        get_or_try_init(&self.bwrap, || {
            let hints = [
                Hint::new(
                    "install the bubblewrap package, or specify its path",
                    Remedy::SetBwrapPath,
                ),
                Arm::Native.to_hint("or run without bwrap"),
            ];
            let not_installed = || HostError::from_hints("bwrap is not installed", hints.to_vec());
            let find_installed = || BWRAP_PATHS.iter().map(Path::new).find(|path| path.is_file());
            let path = self.overrides.bwrap.as_deref().or_else(find_installed);
            pin_program("bwrap", path.ok_or_else(not_installed)?, &hints)
        })
    }

    /// Returns the stage's loader and libraries, except those that the baseline grants.
    pub(crate) fn extra_libraries(
        &self,
        has_baseline: bool,
    ) -> Result<impl Iterator<Item = &PathBuf>> {
        let is_system = |path: &Path| {
            ["/usr", "/lib", "/lib64"].iter().any(|directory| path.starts_with(directory))
        };
        let all = get_or_try_init(&self.libraries, || match self.overrides.helper {
            Some(_) => list_helper_libraries(self.stage()?, self.dev_null()?),
            None => Ok(crate::sys::process::list_loaded_libraries()),
        })?;
        Ok(all.iter().filter(move |path| !(has_baseline && is_system(path))))
    }

    pub(crate) fn dev_null(&self) -> Result<BorrowedFd<'_>> {
        let open = || rustix::fs::open(DEV_NULL, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
        get_or_try_init(&self.dev_null, || open().context("open /dev/null")).map(AsFd::as_fd)
    }

    pub(crate) fn mounts<T>(&self, query: fn(&MountWatch) -> std::io::Result<T>) -> Result<T> {
        let operation = "read the mount table";
        query(get_or_try_init(&self.mounts, || MountWatch::open().context(operation))?)
            .context(operation)
    }

    /// Returns the cached result of probing `arm`.
    pub(crate) fn arm_probe_result(&self, arm: Arm) -> &OnceLock<Result<(), HostError>> {
        &self.arm_probe_result[arm as usize]
    }
}
