//! Assertions on errors and messages.

use std::fmt::Debug;

use pinfold::{Error, PolicyError, Result};
use rustix::io::Errno;

#[track_caller]
pub fn assert_contains(text: impl ToString, expected: &str) {
    let text = text.to_string();
    assert!(text.contains(expected), "{text:?} does not contain {expected:?}");
}

#[track_caller]
pub fn assert_contains_all(message: &str, fragments: &[&str]) {
    for fragment in fragments {
        assert_contains(message, fragment);
    }
}

/// Asserts that `message` is one `pinfold: ` line, optionally followed by indented hints, and
/// contains every string in `fragments`.
#[track_caller]
pub fn assert_single_diagnostic(message: &str, fragments: &[&str]) {
    let mut unindented = message.lines().filter(|record| !record.starts_with(' '));
    assert!(unindented.next().is_some_and(|record| record.starts_with("pinfold: ")), "{message}");
    assert_eq!(unindented.next(), None, "{message}");
    assert_contains_all(message, fragments);
}

#[track_caller]
pub fn assert_errno<T: Debug>(result: Result<T>, errno: Errno) {
    assert_eq!(
        result.as_ref().unwrap_err().raw_os_error(),
        Some(errno.raw_os_error()),
        "{result:?}"
    );
}

/// Asserts that `result` is `Error::Policy`, and returns the inner error.
#[track_caller]
pub fn expect_policy_error<T>(result: Result<T>) -> PolicyError {
    match result.map(drop) {
        Err(Error::Policy(error)) => error,
        other => panic!("expected Error::Policy, got {other:?}"),
    }
}
