//! Properties of the host that runs the tests, and skipping.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

/// Prints that the current test cannot run on this host. Bypasses the harness's output capture.
pub fn report_skip(reason: &str) {
    let thread = std::thread::current();
    let line = format!("SKIPPED: {}: {reason}\n", thread.name().unwrap_or("a test"));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn is_in_vm() -> bool {
    std::env::var_os("PINFOLD_TEST_VM").is_some()
}

/// Returns `count` on real hardware, and `count / 50`, rounded up, in an emulated VM.
pub fn scale_for_vm(count: usize) -> usize {
    if is_in_vm() { count.div_ceil(50) } else { count }
}

/// Returns whether user namespaces can be created, and reports a skip if not.
pub fn check_user_namespaces() -> bool {
    let is_supported =
        Command::new("unshare").args(["-Urm", "true"]).output().unwrap().status.success();
    if !is_supported {
        report_skip("user namespaces are unavailable");
    }
    is_supported
}

/// Returns whether `path` exists. If not, reports a skip that names `package`.
pub fn check_tool_installed(path: &str, package: &str) -> bool {
    let is_installed = Path::new(path).exists();
    if !is_installed {
        report_skip(&format!("install {package}"));
    }
    is_installed
}

/// Clears the effective capabilities of this thread, so that permission bits also apply to root.
pub fn drop_effective_capabilities() {
    let mut capability_sets = capabilities(None).unwrap();
    capability_sets.effective = CapabilitySet::empty();
    set_capabilities(None, capability_sets).unwrap();
}

/// Returns the path of the cargo that jailed builds use.
pub fn get_cargo_path() -> String {
    std::env::var("PINFOLD_TEST_CARGO").unwrap_or(env!("CARGO").into())
}
