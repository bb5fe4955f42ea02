//! Running a test that counts or limits the descriptors or children of its whole process.

use std::env;

use rustix::process::getpid;

use super::{
    CommandOutput, Scratch, build_session_rerun, check_user_namespaces, get_available_arms,
    get_subprocess_role, report_skip,
};

/// Runs `test` in a subprocess that is a child subreaper and has an empty `TMPDIR`.
pub fn run_isolated(test: impl FnOnce()) {
    run_isolated_with_wrapper(&[], test);
}

/// Like [`run_isolated`], as root in new user and mount namespaces.
pub fn run_isolated_with_mounts(test: impl FnOnce()) {
    if check_user_namespaces() {
        run_isolated_with_wrapper(&["unshare", "-Urm"], test);
    }
}

fn run_isolated_with_wrapper(wrapper: &[&str], test: impl FnOnce()) {
    if get_available_arms().is_empty() {
        report_skip("no arm is available");
    } else if get_subprocess_role().is_some() {
        rustix::process::set_child_subreaper(Some(getpid())).unwrap();
        test();
    } else {
        let scratch = Scratch::new();
        let timeout_seconds =
            if env::args().any(|arg| arg.ends_with("-ignored")) { "3600" } else { "600" };
        let mut test = build_session_rerun(
            &[&["timeout", "-sKILL", timeout_seconds], wrapper].concat(),
            "isolated",
        );
        let output =
            CommandOutput::capture(test.env("TMPDIR", scratch.create_dir("tmp").path("tmp")));
        print!("{}", output.stdout);
        eprint!("{}", output.stderr);
        assert!(output.code == Some(0) && output.stdout.contains(" 1 passed"));
    }
}
