//! Selects how commands are confined. Only this module and `wrap` are platform-specific.

use pinfold::{Backend, Grants, Journal, Task};

use crate::Result;

/// The engine's view of a sandbox.
pub trait CommandRunner: Sync {
    /// Returns the output of `task`, or an error unless it ran and succeeded.
    fn run_task(&self, grants: &Grants, task: &Task) -> Result<String>;
}

/// Lets the sandbox spawn each command.
struct DispatchRunner<B>(B);

impl<B: Backend> CommandRunner for DispatchRunner<B> {
    fn run_task(&self, grants: &Grants, task: &Task) -> Result<String> {
        let pinfold::Output { status, stdout, stderr } = pinfold::dispatch(&self.0, grants, task)?;
        check_output((!status.success()).then(|| status.to_string()), [stdout, stderr])
    }
}

/// Returns the combined `streams`, as an error if there is a `failure`.
pub fn check_output(failure: Option<String>, streams: [Vec<u8>; 2]) -> Result<String> {
    let combined_output = String::from_utf8_lossy_owned(streams.concat());
    match failure {
        Some(failure) => Err(format!("{failure}\n{combined_output}").into()),
        None => Ok(combined_output),
    }
}

#[cfg(feature = "linux")]
pub fn create_runner(journal: Journal) -> Result<Box<dyn CommandRunner>> {
    // The sandbox needs no grants here, because each task passes its own.
    let mut sandbox = pinfold::Sandbox::default().journal(journal);
    if let Some(arm) = std::env::var_os("WORKFLOW_ARM") {
        sandbox = sandbox.arm(arm.to_string_lossy().parse()?);
    }
    match std::env::var_os("WORKFLOW_BACKEND").unwrap_or("dispatch".into()).to_str() {
        Some("dispatch") => Ok(Box::new(DispatchRunner(sandbox.backend()))),
        Some("wrap") => Ok(Box::new(crate::wrap::SpawningRunner(sandbox))),
        _ => Err("WORKFLOW_BACKEND must be `dispatch` or `wrap`".into()),
    }
}

/// Placeholder for another platform's sandbox. A backend receives only grants that passed the
/// re-gate.
#[cfg(not(feature = "linux"))]
pub fn create_runner(journal: Journal) -> Result<Box<dyn CommandRunner>> {
    struct UnsupportedBackend(Journal);

    impl Backend for UnsupportedBackend {
        fn name(&self) -> &str {
            "none"
        }

        fn journal(&self) -> Option<&Journal> {
            Some(&self.0)
        }

        fn run(&self, _: pinfold::Admitted, _: &Task) -> pinfold::Result<pinfold::Output> {
            let cause = std::io::Error::other("this build has no sandbox; enable `linux`");
            Err(pinfold::Error::Os { action: "run a command".into(), cause })
        }
    }

    Ok(Box::new(DispatchRunner(UnsupportedBackend(journal))))
}
