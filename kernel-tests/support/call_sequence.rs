//! Comparing a sequence of probe calls in a jail with the same sequence unconfined.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use super::{
    Scratch, build_jailed_probe, build_unconfined_probe, create_tree, for_each_broker_arm,
    get_call_results, is_refusal, snapshot_tree,
};

/// A sequence of probe calls, each with a marker for its expected result in a jail:
///
/// - `call` succeeds, with the same result as unconfined;
/// - `? call` succeeds or fails, with the same result as unconfined;
/// - `! call` is refused, and succeeds unconfined;
/// - `EACCES call` is refused with that errno, and succeeds unconfined;
/// - `~ call` is refused, and succeeds unconfined unless the kernel returns `ENOSYS`.
///
/// The final directory tree must equal that of an unconfined run without the refused calls.
pub struct CallSequence<'a> {
    entries: &'a [&'a str],
    calls: Vec<(&'a str, &'a str)>,
    results: Vec<String>,
    tree: BTreeMap<PathBuf, String>,
}

impl<'a> CallSequence<'a> {
    /// Runs the calls unconfined, to record the expected results and to check the controls.
    #[track_caller]
    pub fn new(entries: &'a [&'a str], lines: &'a [impl AsRef<str>]) -> CallSequence<'a> {
        let split_marker = |line: &'a str| match line.split_once(' ') {
            Some((marker, call)) if ["!", "?", "~"].contains(&marker) || is_refusal(marker) => {
                (marker, call)
            }
            _ => ("", line),
        };
        let calls: Vec<_> = lines.iter().map(|line| split_marker(line.as_ref())).collect();
        let mut allowed = Vec::new();
        for &(marker, call) in &calls {
            if is_allowed(marker) {
                allowed.push(call);
                continue;
            }
            let control = get_call_results(
                build_unconfined_probe(&create_tree(entries)),
                &[&allowed, &[call][..]].concat(),
            )
            .pop()
            .unwrap();
            let succeeds = control.starts_with("ok") || (marker == "~" && control == "ENOSYS");
            assert!(succeeds, "unconfined, `{call}` gives {control}");
        }
        let scratch = create_tree(entries);
        CallSequence {
            entries,
            results: get_call_results(build_unconfined_probe(&scratch), &allowed),
            tree: snapshot_tree(&scratch.root),
            calls,
        }
    }

    #[track_caller]
    pub fn verify(&self, probe: impl FnOnce(&Scratch) -> Command) {
        let scratch = create_tree(self.entries);
        let calls: Vec<_> = self.calls.iter().map(|&(_, call)| call).collect();
        let (mut controls, mut mismatches) = (self.results.iter(), Vec::new());
        for (&(marker, call), result) in
            self.calls.iter().zip(get_call_results(probe(&scratch), &calls))
        {
            let expected = if is_allowed(marker) { controls.next().unwrap() } else { marker };
            let is_match = match marker {
                "!" | "~" => is_refusal(&result),
                "" => result == expected && result.starts_with("ok"),
                _ => result == expected,
            };
            mismatches.extend(
                (!is_match).then(|| format!("{call:.200}: got {result}, expected {expected}")),
            );
        }
        assert!(mismatches.is_empty(), "{:#?}", &mismatches[..mismatches.len().min(30)]);
        let after = snapshot_tree(&scratch.root);
        for path in after.keys().chain(self.tree.keys()) {
            assert_eq!(after.get(path), self.tree.get(path), "{path:?}");
        }
    }
}

fn is_allowed(marker: &str) -> bool {
    marker.is_empty() || marker == "?"
}

/// Verifies a [`CallSequence`] with `flags` on each arm that provides the `denies` guarantee.
#[track_caller]
pub fn verify_calls(entries: &[&str], flags: &str, lines: &[impl AsRef<str>]) {
    let sequence = CallSequence::new(entries, lines);
    for_each_broker_arm(|arm| sequence.verify(|scratch| build_jailed_probe(arm, scratch, flags)));
}

/// Returns `lines`, followed by `legacy_calls` if this architecture has the system calls that
/// predate the `*at` variants.
pub fn add_legacy_syscalls<'a>(lines: &[&'a str], legacy_calls: &[&'a str]) -> Vec<&'a str> {
    [lines, if cfg!(target_arch = "x86_64") { legacy_calls } else { &[] }].concat()
}
