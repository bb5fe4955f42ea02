//! Tells the user's remotes in a protected repository from those that a command added, so that no
//! command can redirect a push from the host. A comment in `config` marks each added remote, which
//! makes the distinction outlast the run.

use std::collections::BTreeSet;

use super::syntax::{Setting, parse_settings};
use crate::escape::printable;

const MARKER_PREFIX: &str = "# pinfold: a command added the remote ";

/// git uses this remote for a branch that has no upstream.
const DEFAULT_REMOTE: &str = "origin";

/// The remotes of a protected repository whose URLs a command cannot change.
pub(super) struct UserRemotes {
    names: BTreeSet<String>,
    /// False for `config.worktree`, whose settings would apply to the remotes in `config`.
    is_main_file: bool,
}

/// The remote whose URL `setting` is.
fn get_defined_remote(setting: &Setting) -> Option<&str> {
    let (name, suffix) = setting.key.strip_prefix("remote.")?.rsplit_once('.')?;
    matches!(suffix, "url" | "pushurl").then_some(name)
}

/// The remote that `setting` makes a default. `.` is the repository itself.
fn get_selected_remote(setting: &Setting) -> Option<String> {
    let is_selector = matches!(
        (setting.section(), setting.name()),
        ("branch", "remote" | "pushremote") | ("remote", "pushdefault")
    );
    (is_selector && setting.value != b".").then(|| setting.text().into_owned())
}

fn format_marker(name: &str) -> String {
    format!("{MARKER_PREFIX}{}\n", printable(name))
}

fn split_lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|&byte| byte == b'\n')
}

impl UserRemotes {
    /// Finds the remotes in the configuration `text` that have no marker or are a default.
    pub(super) fn parse(text: &[u8], is_main_file: bool) -> UserRemotes {
        let (lines, settings) = (BTreeSet::from_iter(split_lines(text)), parse_settings(text));
        let unmarked = (settings.iter().filter_map(get_defined_remote))
            .filter(|name| !lines.contains(format_marker(name).as_bytes()));
        let selected = settings.iter().filter_map(get_selected_remote);
        UserRemotes { names: unmarked.map(String::from).chain(selected).collect(), is_main_file }
    }

    /// Whether adding or removing `setting` leaves a push with a remote of the user's, if any exists.
    pub(super) fn allows_change(&self, setting: &Setting) -> bool {
        let is_allowed = match (get_defined_remote(setting), get_selected_remote(setting)) {
            (Some(name), _) => name != DEFAULT_REMOTE && !self.names.contains(name),
            (_, Some(name)) => self.names.contains(&name),
            _ => return true,
        };
        self.is_main_file && (is_allowed || self.names.is_empty())
    }

    /// Returns the configuration `text` with a marker for each remote that is not the user's.
    pub(super) fn update_markers(&self, text: &[u8]) -> Vec<u8> {
        let lines = split_lines(text).filter(|line| !line.starts_with(MARKER_PREFIX.as_bytes()));
        let mut text = Vec::from_iter(lines.flatten().copied());
        let settings = parse_settings(&text);
        let names = BTreeSet::from_iter(settings.iter().filter_map(get_defined_remote));
        for name in names.into_iter().filter(|name| !self.names.contains(*name)) {
            if !text.ends_with(b"\n") {
                text.push(b'\n');
            }
            text.extend(format_marker(name).bytes());
        }
        text
    }
}
