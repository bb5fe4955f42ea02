//! One component of a pattern: `*`, `?`, `[a-z]`, `[!a-z]` and `{a,b}`.
//!
//! It matches by character. The usual crates match by byte, where a deny of `caf?` misses `café`
//! and a grant of `[é]*` matches `ü`.

use std::iter::Peekable;
use std::ops::RangeInclusive;
use std::str::Chars;

use serde::{Deserialize, Serialize};

use super::expansion::find_expansions;

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Glob(Vec<Token>);

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Token {
    Char(char),
    Star,
    Class { negated: bool, ranges: Vec<RangeInclusive<char>> },
    Alternatives(Vec<Glob>),
}

type CharStream<'a> = Peekable<Chars<'a>>;

impl Glob {
    pub(crate) fn parse(text: &str) -> Result<Glob, &'static str> {
        parse_sequence(&mut text.chars().peekable(), false)
    }

    /// Parses `text` with `*` as the only metacharacter.
    pub(super) fn parse_stars_only(text: &str) -> Glob {
        Glob(text.chars().map(|c| if c == '*' { Token::Star } else { Token::Char(c) }).collect())
    }

    pub(crate) fn matches(&self, name: &[u8]) -> bool {
        self.match_name(name, false)
    }

    /// As [`Glob::matches`], but `?` and `[…]` also match a character's expansion: `ss` for `ß`.
    pub(super) fn matches_with_expansions(&self, name: &[u8]) -> bool {
        self.match_name(name, true)
    }

    /// Returns false only if neither `name` nor an equivalent spelling matches. It allocates nothing,
    /// and rejects nearly every name in a tree.
    pub(super) fn may_match(&self, name: &[u8]) -> bool {
        if name.len() >= u128::BITS as usize || !name.is_ascii() {
            return true;
        }
        if let (Some(Token::Char(expected)), Some(&byte)) = (self.0.last(), name.last())
            && !expected.eq_ignore_ascii_case(&byte.into())
        {
            return false;
        }
        self.find_possible_ends(name, 1) >> name.len() != 0
    }

    fn match_name(&self, name: &[u8], use_expansions: bool) -> bool {
        // An invalid UTF-8 byte counts as one character, which matches no literal.
        let mut chars = Vec::with_capacity(name.len());
        for chunk in name.utf8_chunks() {
            chars.extend(chunk.valid().chars().map(Some));
            chars.extend(chunk.invalid().iter().map(|_| None));
        }
        self.find_match_ends(&chars, vec![0], use_expansions).last() == Some(&chars.len())
    }

    /// A superset of [`Glob::find_match_ends`] for an ASCII `name` of fewer than 128 bytes, with one
    /// bit for each position. It ignores case, and treats a character class as a star.
    fn find_possible_ends(&self, name: &[u8], mut positions: u128) -> u128 {
        for token in &self.0 {
            if positions == 0 {
                break;
            }
            positions = match token {
                Token::Char(expected) => {
                    let (mut remaining, mut ends) = (positions, 0);
                    while let Some(&byte) = name.get(remaining.trailing_zeros() as usize) {
                        let lowest = remaining.isolate_lowest_one();
                        ends |= if expected.eq_ignore_ascii_case(&byte.into()) {
                            lowest << 1
                        } else {
                            0
                        };
                        remaining ^= lowest;
                    }
                    ends
                }
                Token::Star | Token::Class { .. } => {
                    (u128::MAX << positions.trailing_zeros()) & (u128::MAX >> (127 - name.len()))
                }
                Token::Alternatives(alternatives) => (alternatives.iter())
                    .fold(0, |ends, glob| ends | glob.find_possible_ends(name, positions)),
            };
        }
        positions
    }

    /// Returns the sorted positions at which a match that starts at any of `positions` can end,
    /// without backtracking.
    fn find_match_ends(
        &self,
        name: &[Option<char>],
        mut positions: Vec<usize>,
        use_expansions: bool,
    ) -> Vec<usize> {
        let consume = |positions: &mut Vec<usize>, predicate: &dyn Fn(Option<char>) -> bool| {
            positions.retain(|&position| name.get(position).is_some_and(|&c| predicate(c)));
            positions.iter_mut().for_each(|position| *position += 1);
        };
        for token in &self.0 {
            let Some(&first) = positions.first() else { break };
            match token {
                Token::Char(expected) => consume(&mut positions, &|c| c == Some(*expected)),
                Token::Star => positions = (first..=name.len()).collect(),
                Token::Class { negated, ranges } => {
                    let is_member = |c: Option<char>| {
                        *negated != c.is_some_and(|c| ranges.iter().any(|range| range.contains(&c)))
                    };
                    let mut expansion_ends = Vec::new();
                    for &start in positions.iter().filter(|_| use_expansions) {
                        let members = find_expansions(&name[start..])
                            .filter(|expansion| is_member(Some(expansion.character)));
                        expansion_ends.extend(members.map(|member| start + member.spelling.len()));
                    }
                    consume(&mut positions, &is_member);
                    positions.extend(expansion_ends);
                    positions.sort_unstable();
                    positions.dedup();
                }
                Token::Alternatives(alternatives) => {
                    positions = alternatives
                        .iter()
                        .flat_map(|glob| {
                            glob.find_match_ends(name, positions.clone(), use_expansions)
                        })
                        .collect();
                    positions.sort_unstable();
                    positions.dedup();
                }
            }
        }
        positions
    }
}

fn parse_sequence(text: &mut CharStream, in_braces: bool) -> Result<Glob, &'static str> {
    let mut tokens = Vec::new();
    while let Some(c) = text.next_if(|c| !(in_braces && matches!(c, ',' | '}'))) {
        tokens.push(match c {
            '*' => Token::Star,
            '?' => Token::Class { negated: true, ranges: Vec::new() },
            '[' => parse_class(text)?,
            '{' => parse_alternatives(text)?,
            c => Token::Char(c),
        });
    }
    Ok(Glob(tokens))
}

fn parse_alternatives(text: &mut CharStream) -> Result<Token, &'static str> {
    let mut alternatives = vec![parse_sequence(text, true)?];
    while text.next().ok_or("a `{` is not closed; write `[{]` for the character")? == ',' {
        alternatives.push(parse_sequence(text, true)?);
    }
    Ok(Token::Alternatives(alternatives))
}

/// As in a shell, a leading `]` and a trailing `-` are literal.
fn parse_class(text: &mut CharStream) -> Result<Token, &'static str> {
    let negated = text.next_if(|c| matches!(c, '!' | '^')).is_some();
    let mut ranges = Vec::new();
    loop {
        let low = text.next().ok_or("a `[` is not closed; write `[[]` for the character")?;
        if low == ']' && !ranges.is_empty() {
            return Ok(Token::Class { negated, ranges });
        }
        let mut lookahead = text.clone();
        match (lookahead.next(), lookahead.next()) {
            (Some('-'), Some(high)) if high != ']' && high < low => {
                return Err("a range in `[…]` runs backwards");
            }
            (Some('-'), Some(high)) if high != ']' => {
                ranges.push(low..=high);
                *text = lookahead;
            }
            _ => ranges.push(low..=low),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_matches_what_a_shell_would() {
        let table = [
            ("a*b*c", "abbcc", "abcb"),
            ("caf?", "café", "cafés"),
            ("[é]*", "été", "über"),
            ("[!a-c]", "d", "b"),
            ("[]x-]", "-", "y"),
            ("[[]*[]]", "[id]", "id"),
            (".env{,.{local,p*}}", ".env", ".env."),
            ("a,b}\\*", "a,b}\\\n", "a"),
        ];
        for (text, matching, non_matching) in table {
            let glob = Glob::parse(text).unwrap();
            assert!(
                glob.matches(matching.as_bytes()) && !glob.matches(non_matching.as_bytes()),
                "{text}"
            );
        }
    }

    #[test]
    fn the_ascii_filter_rejects_no_match() {
        let tokens = ["", "a", "s", "*", "?", "[!a]", "{a,s*,}"];
        let short_names = ["", "a", "s", "as", "sa", "ss", "ass", "ssa", "asa"].map(String::from);
        let long_names = [126, 127, 128].map(|length| "s".repeat(length - 1) + "a");
        for index in 0..tokens.len().pow(3) {
            let text =
                [0, 1, 2].map(|digit| tokens[index / tokens.len().pow(digit) % tokens.len()]);
            let glob = Glob::parse(&text.concat()).unwrap();
            for name in short_names.iter().chain(&long_names) {
                if glob.matches_with_expansions(name.as_bytes()) {
                    assert!(glob.may_match(name.as_bytes()), "{text:?} {name}");
                    assert!(glob.may_match(name.to_uppercase().as_bytes()), "{text:?} {name}");
                }
            }
        }
    }

    #[test]
    fn an_invalid_byte_matches_a_wildcard_but_no_literal() {
        assert!(Glob::parse("a?").unwrap().matches(b"a\xff"));
        assert!(!Glob::parse("a\u{fffd}").unwrap().matches(b"a\xff"));
    }

    #[test]
    fn an_ambiguous_glob_matches_without_exponential_backtracking() {
        let glob = Glob::parse(&format!("{}b", "{a,*}".repeat(50))).unwrap();
        assert!(!glob.matches(&[b'a'; 255]));
    }
}
