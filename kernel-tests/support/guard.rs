//! Creating a `Guard`, and assertions on its denials.

use std::assert_matches;
use std::fmt::Debug;

use pinfold::{Error, Guard, Policy, Result, Rule};

#[track_caller]
pub fn create_guard(policy: Policy) -> Guard {
    Guard::new(&policy.freeze().unwrap()).unwrap()
}

/// Asserts that `result` is `Error::Denied`, and returns the rule that caused it.
#[track_caller]
pub fn expect_denial_rule<T: Debug>(result: Result<T>) -> Rule {
    match result {
        Err(Error::Denied(denial)) => denial.rule,
        other => panic!("expected Error::Denied, got {other:?}"),
    }
}

#[track_caller]
pub fn assert_not_granted<T: Debug>(result: Result<T>) {
    assert_eq!(expect_denial_rule(result), Rule::NotGranted { layer: 0 });
}

/// Asserts that `result` is a denial by `Rule::Deny`, and returns its `respelled` field: whether
/// the path differs from the one that the deny names.
#[track_caller]
pub fn assert_denied<T: Debug>(result: Result<T>) -> bool {
    match expect_denial_rule(result) {
        Rule::Deny { respelled, .. } => respelled,
        other => panic!("expected Rule::Deny, got {other:?}"),
    }
}

#[track_caller]
pub fn assert_ancestor_of_deny<T: Debug>(result: Result<T>) {
    let rule = expect_denial_rule(result);
    assert_matches!(rule, Rule::AboveDeny { .. });
}
