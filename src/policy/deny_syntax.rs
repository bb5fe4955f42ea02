//! Detects a deny that is written in another tool's syntax. Read as one literal path it would
//! match nothing, and so protect nothing.

use std::io::ErrorKind;
use std::path::PathBuf;

use icu_properties::CodePointSetData;
use icu_properties::props::DefaultIgnorableCodePoint;

use super::anchors::Anchors;
use crate::escape::printable;

const QUOTES: [char; 7] = ['"', '\'', '`', '\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}'];
/// File names rarely contain these, so they separate a list even if none of its items exists.
const LIST_SEPARATORS: [char; 6] = [',', ';', '|', '\n', '\r', '\t'];
const SHELL_ESCAPED: &str = " #!&()[]{}'\"";

/// Returns the error message for `text`, if no such path exists and it evidently uses another
/// syntax.
pub(super) fn check_deny_syntax(text: &str, anchors: &Anchors) -> Result<(), String> {
    let is_ordinary = |c: char| c.is_ascii_alphanumeric() || "/._-*?~+@".contains(c);
    if text.chars().all(is_ordinary) || is_marked_literal(text) {
        return Ok(());
    }
    let exists = |text: &str| anchors.absolute(text.as_ref()).is_ok_and(may_exist);
    // Punctuation in the name of an existing directory is no evidence of a mistake.
    let boundaries = text.match_indices('/').map(|(index, _)| index + 1).chain([text.len()]);
    let existing_length = boundaries.take_while(|&end| exists(&text[..end])).last().unwrap_or(0);
    let (existing, missing) = text.split_at(existing_length);
    if missing.is_empty() || exists(text.trim_end_matches('/')) {
        return Ok(());
    }
    let Some(problem) = diagnose_text(existing, missing, &exists) else { return Ok(()) };
    let literal = match existing {
        "" => format!("./{missing}"),
        _ => format!("{existing}./{missing}"),
    };
    Err(format!(
        "{problem}\n  For one path with exactly this name, write `{}`",
        printable(&literal)
    ))
}

/// A `.` component marks the text as one literal path, unless a second path visibly starts in it.
fn is_marked_literal(text: &str) -> bool {
    let mut later_items = text.split(|c| LIST_SEPARATORS.contains(&c) || c == ':' || c == ' ');
    later_items.next();
    (text.starts_with("./") && !later_items.any(|item| item.starts_with("./")))
        || text.contains("/./")
}

/// A path that cannot be examined counts as existing.
fn may_exist(path: PathBuf) -> bool {
    use ErrorKind::{InvalidFilename, NotADirectory, NotFound};
    !path
        .symlink_metadata()
        .is_err_and(|error| matches!(error.kind(), NotFound | NotADirectory | InvalidFilename))
}

/// The text is `existing`, the longest prefix that is an existing directory, and then `missing`.
fn diagnose_text(existing: &str, missing: &str, exists: &dyn Fn(&str) -> bool) -> Option<String> {
    let suggest = |problem: &str, corrected: &str| {
        Some(format!("{problem}; write `{}`", printable(&format!("{existing}{corrected}"))))
    };
    let is_relative = existing.is_empty();
    let trimmed = missing.trim_start_matches(is_invisible).trim_end();
    if trimmed != missing {
        return suggest("the path has leading or trailing whitespace", trimmed);
    }
    if is_relative && missing.starts_with('!') {
        return Some("`!` does not negate a deny; remove the entry, or narrow the deny".into());
    }
    if let Some((path, _comment)) = missing.split_once(" #").filter(|(_, c)| c.starts_with(' ')) {
        return suggest("a path cannot contain a comment", path.trim_end());
    }
    if let Some(variable) = missing.split(['/', '\\']).find(|name| is_variable(name)) {
        let variable = printable(variable);
        return Some(format!("{variable} is not expanded; write its value, or start with `~`"));
    }
    if missing.contains(".*\\.") || (missing.starts_with('^') && is_relative) || is_regex(missing) {
        return Some("a deny is not a regular expression; write a glob such as `**/*.pem`".into());
    }
    if let Some(path) = missing.strip_prefix("file://").filter(|_| is_relative) {
        return suggest("a deny is a path, not a URL", path);
    }
    let rule_argument = |rule| missing.strip_prefix(rule)?.strip_suffix(')');
    if let Some(path) = ["Read(", "Edit(", "Write("].into_iter().find_map(rule_argument) {
        return suggest("a deny is only the path", path);
    }
    if let Some(items) = split_list(existing, missing, exists) {
        let items: Vec<_> = items.iter().map(|item| format!("`{}`", printable(item))).collect();
        return Some(format!(
            "a deny is one path, not a list; deny each of {}",
            items.join(" and ")
        ));
    }
    if missing.starts_with(QUOTES) && missing.matches(QUOTES).count() > 1 {
        return suggest("the quotes would be part of the file name", &missing.replace(QUOTES, ""));
    }
    if missing.contains('\\') {
        return suggest("`\\` is neither a separator nor an escape", &replace_backslashes(missing));
    }
    let (before, alternatives, after) = split_braces(missing)?;
    if alternatives.contains(", ") {
        let alternatives = alternatives.replace(", ", ",");
        let problem = "a space after a comma would be part of the file name";
        return suggest(problem, &format!("{before}{{{alternatives}}}{after}"));
    }
    None
}

fn is_invisible(character: char) -> bool {
    character.is_whitespace()
        || CodePointSetData::new::<DefaultIgnorableCodePoint>().contains(character)
}

/// `$USER`, `$(whoami)` or `%APPDATA%`.
fn is_variable(name: &str) -> bool {
    let identifier = name.strip_prefix('$').or_else(|| name.strip_circumfix('%', '%'));
    let is_uppercase = |c: char| c.is_ascii_uppercase() || c == '_';
    name.starts_with("$(")
        || identifier.is_some_and(|id| id.len() > 1 && id.chars().all(is_uppercase))
}

fn is_regex(text: &str) -> bool {
    text.ends_with('$') && (text.contains("\\.") || text.contains(".*"))
}

fn split_braces(text: &str) -> Option<(&str, &str, &str)> {
    let (before, rest) = text.split_once('{')?;
    let (alternatives, after) = rest.split_once('}')?;
    Some((before, alternatives, after))
}

/// The paths in the text, if it is evidently a list of them.
fn split_list(existing: &str, missing: &str, exists: &dyn Fn(&str) -> bool) -> Option<Vec<String>> {
    // Braces match within one component, so `{a/b,c}` would be two literal components.
    if let Some((before, alternatives, after)) = split_braces(missing)
        && alternatives.contains('/')
        && alternatives.contains(',')
    {
        let expand = |item: &str| format!("{existing}{before}{}{after}", item.trim());
        return Some(alternatives.split(',').map(expand).collect());
    }
    let array_body = missing.strip_circumfix('[', ']').filter(|body| {
        existing.is_empty() && !body.contains(['[', ']']) && body.contains(['.', '/', '"', '\''])
    });
    let body = array_body.unwrap_or(missing);
    let split = |separators: &[char]| {
        let items = split_outside_brackets(body, separators);
        let is_split = items.len() > 1;
        let items = items.into_iter().map(|item| item.trim().trim_matches(QUOTES));
        let mut items: Vec<_> = items.filter(|item| !item.is_empty()).map(String::from).collect();
        items.first_mut()?.insert_str(0, existing);
        is_split.then_some(items)
    };
    let has_later_path = |items: &[String]| items[1..].iter().any(|item| is_path_like(item));
    let is_colon_list =
        |items: &Vec<String>| has_later_path(items) || items.iter().any(|item| exists(item));
    // `Google Drive` is one absent name, even beside a directory `Google`.
    let is_space_list = |items: &Vec<String>| {
        has_later_path(items)
            || items.iter().all(|item| exists(item))
            || (is_path_like(&items[0][existing.len()..]) && exists(&items[0]))
    };
    split(&LIST_SEPARATORS)
        .or_else(|| split(&[':']).filter(is_colon_list))
        .or_else(|| split(&[' ']).filter(|_| !body.contains('\\')).filter(is_space_list))
}

/// Whether `item` starts as a path or a pattern does, and the second word of a name does not.
fn is_path_like(item: &str) -> bool {
    item.starts_with(['.', '/']) || ["~/", "*.", "**"].iter().any(|start| item.starts_with(start))
}

/// Splits `text` at the `separators` that are not inside a glob's `{…}` or `[…]`.
fn split_outside_brackets<'a>(text: &'a str, separators: &[char]) -> Vec<&'a str> {
    let mut depth = 0_usize;
    let mut is_separator = |character: char| {
        match character {
            '{' | '[' => depth += 1,
            '}' | ']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth == 0 && separators.contains(&character)
    };
    text.split(&mut is_separator).collect()
}

/// Removes shell escapes, and turns Windows separators into `/`.
fn replace_backslashes(text: &str) -> String {
    let mut parts = text.split('\\');
    let mut replaced = parts.next().unwrap_or_default().to_owned();
    for part in parts.filter(|part| !part.is_empty()) {
        if !part.starts_with(|c| SHELL_ESCAPED.contains(c)) && !replaced.is_empty() {
            replaced.push('/');
        }
        replaced.push_str(part);
    }
    replaced
}
