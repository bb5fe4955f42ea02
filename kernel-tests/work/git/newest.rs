//! Runs tests with the git that is installed under `PINFOLD_TEST_GIT`, or else with the system's.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::LazyLock;

use crate::support::{
    CommandOutput, GIT_FLAGS, ShellFixture, for_each_repository, for_sampled_broker_arms,
};

static PREFIX: LazyLock<String> =
    LazyLock::new(|| std::env::var("PINFOLD_TEST_GIT").unwrap_or("/usr".into()));

/// Whether git's version is at least 2.`minor`.
pub fn has_git_version(minor: u32) -> bool {
    static VERSION: LazyLock<Vec<u32>> = LazyLock::new(|| {
        let output =
            CommandOutput::capture(Command::new(format!("{}/bin/git", *PREFIX)).arg("version"))
                .expect_success();
        output.split([' ', '.', '\n']).filter_map(|number| number.parse().ok()).collect()
    });
    *VERSION >= vec![2, minor]
}

/// Like [`for_each_repository`], and passes `test` the flags of a jail that can run that git.
pub fn with_newest_git(repository: &str, mut test: impl FnMut(&mut ShellFixture, &[&str])) {
    for_each_repository(repository, |fixture| test_with_git(&PREFIX, fixture, &mut test));
}

/// Like [`with_newest_git`], but runs each of `cases` on only one arm. The arms take turns.
pub fn distribute_cases<T>(
    repository: &str,
    cases: &[T],
    mut test: impl FnMut(&mut ShellFixture, &[&str], &T),
) {
    let (mut arm_count, mut arm_index) = (0, 0);
    for_sampled_broker_arms(|_| arm_count += 1);
    with_newest_git(repository, |fixture, flags| {
        cases.iter().skip(arm_index).step_by(arm_count).for_each(|case| test(fixture, flags, case));
        arm_index += 1;
    });
}

/// The installation prefixes of the newest git and of the system's.
pub fn list_git_prefixes() -> BTreeSet<&'static str> {
    [PREFIX.as_str(), "/usr"].into()
}

/// Like [`with_newest_git`], but the arms take turns with [`list_git_prefixes`].
pub fn with_alternating_git(repository: &str, mut test: impl FnMut(&mut ShellFixture, &[&str])) {
    let mut prefixes = Vec::from_iter(list_git_prefixes()).into_iter().cycle();
    for_each_repository(repository, |fixture| {
        test_with_git(prefixes.next().unwrap(), fixture, &mut test);
    });
}

fn test_with_git(
    prefix: &str,
    fixture: &mut ShellFixture,
    test: &mut impl FnMut(&mut ShellFixture, &[&str]),
) {
    let project_programs = fixture.scratch.path("ws/bin");
    fixture.set_env("PATH", format!("{}:{prefix}/bin:/usr/bin:/bin", project_programs.display()));
    test(fixture, &[GIT_FLAGS, &["--read", prefix]].concat());
}

/// Shell functions that write a payload to the path in their argument. When git runs a payload or
/// reads it as configuration, it creates `executed` in the scratch directory.
pub const PAYLOAD_FUNCTIONS: &str = r#"root=$1
    write() { mkdir -p "$(dirname "$1")" && printf "$2" "$root" >>"$1"; }
    script() { write "$1" '#!/bin/sh\ntouch %s/executed\n' && chmod +x "$1"; }
    config() { write "$1" '[core]\nfsmonitor = touch %s/executed\n[alias]\nprobe = !touch $HOME/../executed\n'; }
"#;

/// Asserts that `trigger` on the host executes a payload if `write_payload` ran on the host, and
/// not if it ran in a jail. The control requires git 2.`minor_version`.
#[track_caller]
pub fn assert_payload_is_blocked(
    fixture: &ShellFixture,
    flags: &[&str],
    write_payload: &str,
    trigger: &str,
    minor_version: u32,
) {
    let write_payload = format!("{PAYLOAD_FUNCTIONS}{write_payload}");
    let trigger = format!("({trigger}) 2>&1 || true");
    let marker = fixture.scratch.path("executed");
    let denial = fixture.run_in_jail(flags, &write_payload).expect_failure();
    assert!(denial.contains("Permission denied") || denial.contains("Read-only"), "{denial}");
    fixture.run_on_host(&trigger);
    assert!(!marker.exists(), "the host's git ran the command's payload");

    fixture.run_on_host(&write_payload);
    let output = fixture.run_on_host(&trigger);
    assert!(marker.exists() || !has_git_version(minor_version), "no effect unconfined: {output}");
}
