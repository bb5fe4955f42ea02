//! Errors, statuses and diagnostics as JSON, with hints in the caller's syntax.

use std::collections::BTreeSet;
use std::path::PathBuf;

use pinfold::{
    AccessVerdict, ConnectionVerdict, Diagnosis, Error, ExitStatus, Explanation, Hint, HostError,
    Notice, Refusal, Report, Syntax,
};
use serde_json::{Value, json};

use crate::text::encode_text;

fn render_hints(hints: &[Hint], syntax: Syntax) -> Value {
    hints.iter().map(|hint| hint.render(syntax)).collect()
}

/// Describes `error`. `text` is `message` followed by the hints. A key that does not apply is null.
pub fn describe_error(error: &Error, syntax: Syntax) -> Value {
    let (access, resolved) = match error {
        Error::Denied(denial) => (Some(denial.access), None),
        Error::Refused(Refusal::Unusable { access, .. }) => (Some(*access), None),
        Error::Refused(
            Refusal::Escapes { access, resolved, .. } | Refusal::Replaced { access, resolved, .. },
        ) => (Some(*access), Some(resolved)),
        _ => (None, None),
    };
    json!({
        "kind": error.error_kind(),
        "message": error.message(),
        "hints": render_hints(&error.hints(), syntax),
        "text": error.render(syntax),
        "path": error.path().map(encode_text),
        "errno": error.raw_os_error(),
        "operation": error.operation(),
        "access": access,
        "resolved": resolved.map(encode_text),
        "rule": error.denial().map(|denial| denial.rule.to_string()),
        "line": if let Error::Policy(error) = error { error.line } else { None },
    })
}

/// Describes a warning. `text` is `message` followed by the hints.
pub fn describe_notice(notice: &Notice, syntax: Syntax) -> Value {
    json!({
        "message": notice.message(),
        "hints": render_hints(&notice.hints(), syntax),
        "text": notice.render(syntax),
        "is_finding": notice.is_finding(),
    })
}

/// Describes how a command ended.
pub fn describe_status(status: &ExitStatus) -> Value {
    json!({
        "code": status.code(),
        "signal": status.signal(),
        "timed_out": status.timed_out(),
        "kill_cause": status.kill_cause(),
        "journal_error": status.journal_error().map(|kind| kind.to_string()),
    })
}

/// Describes the accesses that a command was denied.
pub fn describe_explanation(explanation: &Explanation, syntax: Syntax) -> Value {
    let encode_paths = |paths: &BTreeSet<PathBuf>| paths.iter().map(encode_text).collect::<Value>();
    let remedies = (explanation.remedies()).map(
        |(remedy, paths)| json!({ "remedy": remedy.render(syntax), "paths": encode_paths(paths) }),
    );
    let rules = (explanation.rules())
        .map(|(rule, paths)| json!({ "rule": rule.to_string(), "paths": encode_paths(paths) }));
    json!({
        "text": explanation.render(syntax),
        "remedies": remedies.collect::<Value>(),
        "rules": rules.collect::<Value>(),
        "denied_connections": explanation.denied_connections().map(describe_connection).collect::<Value>(),
    })
}

/// Describes a verdict on a TCP connection.
pub fn describe_connection(verdict: &ConnectionVerdict) -> Value {
    json!({ "allowed": verdict.is_allowed, "destination": verdict.destination, "rule": verdict.rule })
}

/// Describes a verdict on an access to a file.
pub fn describe_verdict(verdict: &AccessVerdict, syntax: Syntax) -> Value {
    json!({
        "allowed": verdict.is_allowed,
        "path": encode_text(&verdict.path),
        "rule": verdict.rule,
        "remedies": verdict.remedies.iter().map(|remedy| remedy.render(syntax)).collect::<Value>(),
        "warning": verdict.notice.as_ref().map(|notice| describe_notice(notice, syntax)),
    })
}

/// Returns the keys of `pinfold check --json`, with `denies`, `text` and structured `warnings`.
pub fn describe_report(report: &Report, syntax: Syntax) -> Value {
    let mut view = json!(report);
    view["warnings"] =
        report.notices.iter().map(|notice| describe_notice(notice, syntax)).collect();
    view["denies"] = json!(report.denies);
    view["text"] = report.to_string().into();
    view
}

/// Returns the keys of `pinfold doctor --json`, with each `cure` in `syntax`, and `text`.
pub fn describe_diagnosis(diagnosis: &Diagnosis, syntax: Syntax) -> Value {
    let set_cure = |view: &mut Value, error: &Option<HostError>| {
        if let Some(error) = error {
            let hints: Vec<_> = error.hints.iter().map(|hint| hint.render(syntax)).collect();
            view["cure"] = hints.join("; ").into();
        }
    };
    let mut view = json!(diagnosis);
    set_cure(&mut view["memory_limit"]["cgroup_unusable"], &diagnosis.memory_limit.cgroup_unusable);
    for (arm_index, arm) in diagnosis.arms.iter().enumerate() {
        let arm_view = &mut view["arms"][arm_index];
        set_cure(&mut arm_view["unusable"], &arm.unusable);
        for (index, guarantee) in arm.guarantees.iter().enumerate() {
            set_cure(&mut arm_view["guarantees"][index]["missing"], &guarantee.missing);
        }
    }
    view["text"] = diagnosis.render(syntax).into();
    view
}
