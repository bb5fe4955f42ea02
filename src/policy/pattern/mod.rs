//! Patterns, matched one component at a time so that a walk can stop where none can match.

mod expansion;
mod glob;
mod scan;

use std::borrow::Cow;
use std::sync::Arc;

pub(super) use glob::Glob;
use icu_normalizer::ComposingNormalizer;
pub(crate) use scan::{ScanResult, scan_pattern, scan_patterns};
use serde::{Deserialize, Serialize};

use crate::fork::OnceLock;
use crate::path::collision_key;

/// `States` has one bit per component, and one more for a complete match.
const MAX_COMPONENTS: usize = 63;
/// `NAME_MAX`. It also bounds the nesting depth of braces.
pub(super) const MAX_NAME: usize = 255;

/// A set of matcher states: bit `index` is set if the first `index` components have matched.
pub(crate) type States = u64;

/// The part of a policy path after its literal prefix. It covers each match and its descendants.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Pattern {
    components: Arc<[Component]>,
    /// Set for a deny, whose pattern matches both as a glob and literally, in any case and
    /// normalization form.
    lenient: bool,
    pub start: States,
}

#[derive(Debug, Serialize, Deserialize)]
struct Component {
    text: String,
    #[serde(skip)]
    compiled: OnceLock<Vec<Glob>>,
}

/// Whether a component of a grant is a pattern.
pub(crate) fn has_star(component: &str) -> bool {
    component.contains('*')
}

/// Whether a component of a deny can also be read as a pattern.
pub(crate) fn has_glob_syntax(component: &str) -> bool {
    let has_metacharacter = component.contains(['?', '[', '{']) && component.len() <= MAX_NAME;
    has_star(component) || (has_metacharacter && Glob::parse(component).is_ok())
}

impl Pattern {
    pub(crate) fn new(components: &[&str], lenient: bool) -> Result<Pattern, String> {
        if components.len() > MAX_COMPONENTS {
            return Err(format!("a pattern can have at most {MAX_COMPONENTS} components"));
        }
        for text in components {
            if *text == ".." {
                return Err("`..` cannot follow a pattern".into());
            }
            if text.len() > MAX_NAME {
                return Err(format!("a component of a pattern can have at most {MAX_NAME} bytes"));
            }
            if has_star(text) && !lenient {
                Glob::parse(text)?;
            }
        }
        let components = components.iter().map(|text| Component::new(text)).collect();
        let pattern = Pattern { components, lenient, start: 0 };
        Ok(pattern.with_start(pattern.skip_globstars(1)))
    }

    /// The same pattern, with matching resumed from `start`.
    pub(crate) fn with_start(&self, start: States) -> Pattern {
        Pattern { start, ..self.clone() }
    }

    pub(crate) fn text(&self) -> String {
        self.components.iter().map(|component| &*component.text).collect::<Vec<_>>().join("/")
    }

    pub(crate) fn is_match(&self, states: States) -> bool {
        states >> self.components.len() != 0
    }

    pub(crate) fn step(&self, states: States, name: &[u8]) -> States {
        let globstar_states =
            self.active_components(states).filter(|(_, component)| component.text == "**");
        let globstar_states = globstar_states.fold(0, |result, (bit, _)| result | bit);
        if self.is_match(states) {
            states
        } else {
            self.skip_globstars(globstar_states) | self.step_literal(states, name)
        }
    }

    /// The states that `name` reaches by matching a component other than `**`.
    pub(crate) fn step_literal(&self, states: States, name: &[u8]) -> States {
        let matched = self
            .active_components(states)
            .filter(|(_, component)| component.matches(name, self.lenient));
        self.skip_globstars(matched.fold(0, |result, (bit, _)| result | bit << 1))
    }

    pub(crate) fn advance<'a>(&self, names: impl Iterator<Item = &'a [u8]>) -> States {
        names.fold(self.start, |states, name| self.step(states, name))
    }

    pub(crate) fn covers<'a>(&self, names: impl Iterator<Item = &'a [u8]>) -> bool {
        self.is_match(self.advance(names))
    }

    /// Whether `names` match with `lenient` off.
    pub(crate) fn covers_as_written<'a>(&self, names: impl Iterator<Item = &'a [u8]>) -> bool {
        let components = self.components.iter().map(|component| Component::new(&component.text));
        Pattern { components: components.collect(), lenient: false, start: self.start }
            .covers(names)
    }

    fn active_components(&self, states: States) -> impl Iterator<Item = (States, &Component)> {
        let with_bits =
            self.components.iter().enumerate().map(|(index, component)| (1 << index, component));
        with_bits.filter(move |(bit, _)| states & bit != 0)
    }

    /// Adds the states in which a `**` matches zero components.
    fn skip_globstars(&self, states: States) -> States {
        self.components.iter().enumerate().fold(states, |result, (index, component)| {
            if component.text == "**" { result | (result & 1 << index) << 1 } else { result }
        })
    }
}

impl Component {
    fn new(text: &str) -> Component {
        Component { text: text.into(), compiled: OnceLock::new() }
    }

    fn matches(&self, name: &[u8], lenient: bool) -> bool {
        if self.text == "**" {
            return false;
        }
        let globs = self.compiled.get_or_init(|| self.compile(lenient));
        if !globs.iter().any(|glob| glob.may_match(name)) {
            return false;
        }
        let matches = if lenient { Glob::matches_with_expansions } else { Glob::matches };
        let is_match = |name: &[u8]| globs.iter().any(|glob| matches(glob, name));
        is_match(name) || (lenient && equivalent_spellings(name).any(|other| is_match(&other)))
    }

    fn compile(&self, lenient: bool) -> Vec<Glob> {
        if !lenient {
            let glob = Glob::parse(&self.text).ok().filter(|_| has_star(&self.text));
            return vec![glob.unwrap_or_else(|| Glob::parse_stars_only(&self.text))];
        }
        let mut globs = Vec::new();
        let written = self.text.as_bytes();
        for text in equivalent_spellings(written).chain([written.into()]) {
            let text = String::from_utf8_lossy(&text);
            globs.extend(Glob::parse(&text).into_iter().chain([Glob::parse_stars_only(&text)]));
        }
        globs.dedup();
        globs
    }
}

/// The collision key of `name` and its NFC form, in which `é` is a single character for `?`.
fn equivalent_spellings(name: &[u8]) -> impl Iterator<Item = Cow<'_, [u8]>> {
    let key = collision_key(name);
    let composed = str::from_utf8(&key).ok().filter(|key| !key.is_ascii());
    let composed = composed.map(|key| ComposingNormalizer::new_nfc().normalize(key).into_owned());
    let spellings = [key].into_iter().chain(composed.map(|text| text.into_bytes().into()));
    spellings.filter(move |other| **other != *name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::path::split_components;

    fn covers(pattern: &str, lenient: bool, path: &str) -> bool {
        let components: Vec<_> = pattern.split('/').collect();
        Pattern::new(&components, lenient).unwrap().covers(split_components(path.as_bytes()))
    }

    #[test]
    fn a_star_stays_within_a_component_and_two_cross_any_number() {
        assert!(covers("*.rs", false, "a.rs") && covers("*.rs", false, ".a.rs/inside"));
        assert!(!covers("*.rs", false, "a/b.rs") && !covers("*.rs", false, ""));
        assert!(covers("**/x", false, "x") && covers("**/x", false, "a/b/x"));
        assert!(covers("a*/**/**/x", false, "ab/x") && !covers("**/x", false, "a/xx"));
    }

    #[test]
    fn brackets_without_a_star_are_a_name_to_a_grant_and_both_to_a_deny() {
        assert!(covers("*/[id]", false, "a/[id]") && !covers("*/[id]", false, "a/i"));
        assert!(covers("*/[id]", true, "a/[id]") && covers("*/[id]", true, "a/i"));
        assert!(covers("[id]*", true, "[id].key") && covers("[*", true, "[x"));
    }

    #[test]
    fn a_character_class_in_a_deny_matches_spellings_of_another_length() {
        for pattern in ["stra?e", "stra[ßx]e", "stra[!x]e", "s*[à-ÿß]e"] {
            assert!(covers(pattern, true, "STRASSE"), "{pattern}");
            assert!(!covers(pattern, true, "straxye"), "{pattern}");
        }
        assert!(!covers("stra[a-r]e", true, "strasse") && !covers("s*a?e", false, "strasse"));
    }

    #[test]
    fn a_question_mark_in_a_deny_matches_the_collision_key_of_every_visible_character() {
        let pattern = Pattern::new(&["_?_"], true).unwrap();
        for character in '\u{80}'..'\u{20000}' {
            let name = format!("_{character}_");
            let key = collision_key(name.as_bytes());
            if *key != *name.as_bytes() && *key != *b"__" {
                assert!(pattern.covers(split_components(&key)), "{}", character.escape_unicode());
            }
        }
    }

    #[test]
    fn only_a_deny_matches_other_spellings() {
        assert!(covers("*.{Pem,key}", true, "A.PEM") && covers("caf\u{e9}*", true, "cafe\u{301}s"));
        assert!(covers("caf?.*", true, "CAFE\u{301}.txt"));
        assert!(!covers("*.pem", false, "a.PEM"));
    }
}
