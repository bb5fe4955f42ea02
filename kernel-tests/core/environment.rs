//! How the caller's environment variables affect a policy. Each test sets them in a subprocess.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use pinfold::{Access, Guard, Policy};

use crate::support::{
    ROLE_VARIABLE, Scratch, assert_contains, assert_denied, create_guard, expect_policy_error,
    is_subprocess, rerun_in_subprocess,
};

fn get_environment(policy: Policy) -> Vec<String> {
    let environment = policy.freeze().unwrap().environment();
    environment
        .iter()
        .map(|(name, value)| format!("{}={}", name.display(), value.display()))
        .collect()
}

fn run_with_test_environment(test: impl FnOnce()) {
    if is_subprocess() {
        return test();
    }
    let variables =
        [("PATH", "/bin"), ("LC_TIME", "C"), ("A", "a"), ("B", "b"), (ROLE_VARIABLE, "1")];
    rerun_in_subprocess(|command| command.env_clear().envs(variables).env("HOME", "/var"))
        .assert_passes();
}

#[test]
fn only_standard_and_named_variables_are_inherited() {
    run_with_test_environment(|| {
        assert_eq!(get_environment(Policy::new()), ["HOME=/var", "LC_TIME=C", "PATH=/bin"]);
        let policy =
            Policy::new().home("/usr").env("A").env("UNSET").env("C=x=y").env("PATH=${home}/bin");
        assert_eq!(
            get_environment(policy),
            ["A=a", "C=x=y", "HOME=/usr", "LC_TIME=C", "PATH=/usr/bin"]
        );
    });
}

#[test]
fn a_variable_is_passed_only_if_every_layer_lists_it_and_has_the_outermost_value() {
    run_with_test_environment(|| {
        let inner = Policy::new().env("A").env("C=inner").env("D=inner");
        let outer = Policy::new().env("B").env("C=outer").env("D").env("PATH=/outer");
        let stack = inner.within(outer).within(Policy::unrestricted());
        assert_eq!(
            get_environment(stack),
            ["C=outer", "D=inner", "HOME=/var", "LC_TIME=C", "PATH=/outer"]
        );
    });
}

#[test]
fn home_defaults_to_the_passwd_entry_when_unset_or_empty() {
    if !is_subprocess() {
        rerun_in_subprocess(|command| command.env_remove("HOME")).assert_passes();
        return rerun_in_subprocess(|command| command.env("HOME", "")).assert_passes();
    }
    let account = nix::unistd::User::from_uid(nix::unistd::getuid()).unwrap();
    let frozen = Policy::unrestricted().deny("~/private").freeze();
    match account.map(|account| account.dir).filter(|home| home.is_dir()) {
        Some(home) => {
            let guard = Guard::new(&frozen.unwrap()).unwrap();
            assert_denied(guard.check(Access::Read, home.join("private")));
            guard.check(Access::Read, home.join("public")).unwrap();
        }
        None => assert_contains(expect_policy_error(frozen), "home directory"),
    }
}

#[test]
fn xdg_directories_are_expanded_lexically_under_the_home_anchor() {
    if !is_subprocess() {
        let scratch = Scratch::new();
        scratch
            .create_symlink("linked", "home")
            .create_symlink("home/.local", "../outside")
            .create_symlink("tmp", "ws");
        return rerun_in_subprocess(|command| {
            command.env("HOME", scratch.path("linked")).env("TMPDIR", scratch.path("tmp"));
            command
                .env("XDG_CONFIG_HOME", scratch.path("linked/conf"))
                .env("XDG_DATA_HOME", "relative");
            command.env("XDG_CACHE_HOME", OsStr::from_bytes(b"/\xff"))
        })
        .assert_passes();
    }
    let root = PathBuf::from(std::env::var_os("HOME").unwrap()).with_file_name("");
    let guard = create_guard(Policy::new().read("${xdg_config}").read("${tmp}"));
    guard.check(Access::Read, root.join("home/conf/app")).unwrap();
    guard.check(Access::Read, root.join("ws/f")).unwrap();
    let escaping = Policy::new().read("${xdg_data}").freeze().unwrap();
    assert_contains(escaping.admit().unwrap_err(), "outside/share, outside the granted paths");
    assert_contains(
        expect_policy_error(Policy::new().read("${xdg_cache}").freeze()),
        "is not Unicode",
    );
}
