//! Characters whose case-folded, normalized spelling has several characters, as `ß` has in `ss`.

use foldhash::HashMap;
use icu_normalizer::ComposingNormalizer;
use icu_properties::CodePointSetData;
use icu_properties::props::{ChangesWhenCasefolded, FullCompositionExclusion};

use crate::fork::OnceLock;
use crate::path::collision_key;

pub(super) struct Expansion {
    pub character: char,
    /// The collision key of `character`, in NFC.
    pub spelling: Vec<char>,
}

/// Indexed by the first character of the spelling.
static EXPANSIONS: OnceLock<HashMap<char, Vec<Expansion>>> = OnceLock::new();

fn compute_expansions() -> HashMap<char, Vec<Expansion>> {
    // NFC composes the collision key of every other character into one character.
    let candidates = CodePointSetData::new::<ChangesWhenCasefolded>()
        .iter_ranges()
        .chain(CodePointSetData::new::<FullCompositionExclusion>().iter_ranges());
    let mut expansions = HashMap::<_, Vec<_>>::default();
    for character in candidates.flatten().filter_map(char::from_u32) {
        let mut buffer = [0; 4];
        let key = collision_key(character.encode_utf8(&mut buffer).as_bytes());
        let key = String::from_utf8_lossy(&key);
        let spelling: Vec<_> = ComposingNormalizer::new_nfc().normalize_iter(key.chars()).collect();
        if let [first, _, ..] = spelling[..] {
            expansions.entry(first).or_default().push(Expansion { character, spelling });
        }
    }
    expansions
}

/// The expansions that `name` starts with.
pub(super) fn find_expansions(name: &[Option<char>]) -> impl Iterator<Item = &'static Expansion> {
    let candidates = name
        .first()
        .copied()
        .flatten()
        .and_then(|first| EXPANSIONS.get_or_init(compute_expansions).get(&first));
    candidates.into_iter().flatten().filter(|Expansion { spelling, .. }| {
        spelling.iter().copied().map(Some).eq(name.iter().copied().take(spelling.len()))
    })
}
