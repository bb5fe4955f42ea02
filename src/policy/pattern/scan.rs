//! Finds a pattern's matches in the filesystem, without following symlinks.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use rustix::fs::FileType;
use rustix::io::Errno;

use super::{Pattern, States};
use crate::path::{Stat, TreeEntry, TreeWalker, WalkEntry, walk_in_parallel};

type Result<T, E = Errno> = std::result::Result<T, E>;

pub(crate) enum ScanResult {
    /// The entry matches. It may be a symlink.
    Match(Stat),
    /// The entry is a symlink that matches a directory component. The field is the matcher's states
    /// after that component.
    SymlinkComponent(States),
    /// A directory that could contain a match cannot be listed.
    Unreadable,
}

/// A pattern's index among those of a scan, and its states in one directory.
type ActivePattern = (usize, States);

/// A result, with the index of its pattern and its path.
type Finding = (usize, PathBuf, ScanResult);

/// Calls `visit` with each result for `pattern` beneath the real path `root`, until it returns
/// `Break`.
pub(crate) fn scan_pattern(
    root: &Path,
    pattern: &Pattern,
    mut visit: impl FnMut(PathBuf, ScanResult) -> ControlFlow<()>,
) -> Result<ControlFlow<()>> {
    let (mut walker, mut findings) = (TreeWalker::new(root, vec![(0, pattern.start)]), Vec::new());
    while let Some(entry) = walker.next_entry() {
        examine_entry(entry, &[pattern], &mut findings).map_err(|(_, errno)| errno)?;
        if findings.drain(..).any(|(_, path, result)| visit(path, result).is_break()) {
            return Ok(ControlFlow::Break(()));
        }
    }
    Ok(ControlFlow::Continue(()))
}

/// Returns the results for each pattern beneath its root, which is a real path, sorted by index in
/// `scans` and then by path. Patterns with the same root share one traversal. An error has the path
/// that caused it.
pub(crate) fn scan_patterns(scans: &[(&Path, &Pattern)]) -> Result<Vec<Finding>, (PathBuf, Errno)> {
    let mut roots = HashMap::<PathBuf, Vec<ActivePattern>>::default();
    for (index, (root, pattern)) in scans.iter().enumerate() {
        roots.entry(root.into()).or_default().push((index, pattern.start));
    }
    let patterns = Vec::from_iter(scans.iter().map(|&(_, pattern)| pattern));
    let mut findings = walk_in_parallel(Vec::from_iter(roots), |entry, findings| {
        examine_entry(entry, &patterns, findings)
    })?;
    findings.sort_unstable_by(|a, b| (a.0, &a.1).cmp(&(b.0, &b.1)));
    Ok(findings)
}

/// Appends the results for `entry` to `findings`, and descends into it if a pattern can match there.
fn examine_entry(
    entry: WalkEntry<Vec<ActivePattern>>,
    patterns: &[&Pattern],
    findings: &mut Vec<Finding>,
) -> Result<(), (PathBuf, Errno)> {
    let entry = match entry {
        Ok(entry) => entry,
        Err(error) if error.is_missing() => return Ok(()),
        Err(error) if error.errno == Errno::ACCESS => {
            let to_finding = |&(index, _): &_| (index, error.path.clone(), ScanResult::Unreadable);
            findings.extend(error.state.iter().map(to_finding));
            return Ok(());
        }
        Err(error) => return Err((error.path, error.errno)),
    };
    let mut active_patterns = Vec::new();
    for &(index, states) in entry.parent_state() {
        let result = match match_entry(&entry, patterns[index], states) {
            Ok(Step::Skip) | Err(Errno::NOENT) => continue,
            Ok(Step::Descend(next_states)) => {
                active_patterns.push((index, next_states));
                continue;
            }
            Ok(Step::Report(result)) => result,
            Err(Errno::ACCESS) => ScanResult::Unreadable,
            Err(errno) => return Err((entry.path(), errno)),
        };
        findings.push((index, entry.path(), result));
    }
    if !active_patterns.is_empty() {
        entry.descend(active_patterns);
    }
    Ok(())
}

enum Step {
    Skip,
    Descend(States),
    Report(ScanResult),
}

fn match_entry<S>(entry: &TreeEntry<S>, pattern: &Pattern, states: States) -> Result<Step> {
    let next_states = pattern.step(states, entry.name());
    if next_states == 0 {
        return Ok(Step::Skip);
    } else if pattern.is_match(next_states) {
        return Ok(Step::Report(ScanResult::Match(entry.stat()?)));
    }
    Ok(match entry.file_type()? {
        FileType::Directory => Step::Descend(next_states),
        FileType::Symlink => match pattern.step_literal(states, entry.name()) {
            0 => Step::Skip,
            literal_states => Step::Report(ScanResult::SymlinkComponent(literal_states)),
        },
        _ => Step::Skip,
    })
}
