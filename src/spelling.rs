//! Suggestions for misspelled names.

/// Returns the candidate with the smallest edit distance from the first 64 characters of `name`.
pub(crate) fn find_closest_match<'a>(
    name: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> &'a str {
    let name = name.chars().take(64).collect::<String>().to_lowercase();
    candidates
        .into_iter()
        .min_by_key(|candidate| strsim::osa_distance(&name, candidate))
        .unwrap_or_default()
}
