//! Deserializes a map of options, with errors that spell each key as the caller does.

use std::time::Duration;

use pinfold::{Error, PolicyError, Result, Syntax, printable};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// Returns the error for an invalid argument.
pub fn invalid_input(message: impl Into<String>) -> Error {
    PolicyError::new(message).into()
}

/// Deserializes the map `options` to `T`, whose fields are in snake case and all optional.
pub fn parse<T: DeserializeOwned>(options: Value, syntax: Syntax) -> Result<T> {
    deserialize_map(normalize_keys(options, '_')?, syntax)
}

/// Joins the words of each key with `separator`, and omits the `null` values.
pub(crate) fn normalize_keys(options: Value, separator: char) -> Result<Map<String, Value>> {
    let entries = match options {
        Value::Object(entries) => entries,
        Value::Null => Map::new(),
        _ => return Err(invalid_input("expected a map of options")),
    };
    let mut normalized_entries = Map::new();
    for (key, value) in entries.into_iter().filter(|(_, value)| !value.is_null()) {
        let mut normalized_key = String::new();
        for character in key.chars() {
            match character {
                '_' | '-' => normalized_key.push(separator),
                'A'..='Z' => normalized_key.extend([separator, character.to_ascii_lowercase()]),
                _ => normalized_key.push(character),
            }
        }
        if normalized_entries.insert(normalized_key, value).is_some() {
            return Err(invalid_input(format!("`{}` is given in two spellings", printable(&key))));
        }
    }
    Ok(normalized_entries)
}

pub(crate) fn deserialize_map<T: DeserializeOwned>(
    entries: Map<String, Value>,
    syntax: Syntax,
) -> Result<T> {
    T::deserialize(&entries).map_err(|map_error| {
        // serde's error does not name the key, so find the entry that fails alone.
        let message = entries.into_iter().find_map(|(key, value)| {
            let value_text = value.to_string();
            let error = T::deserialize(&Map::from_iter([(key.clone(), value)])).err()?.to_string();
            let quoted_key = format!("`{key}`");
            let message = match error.contains(&quoted_key) {
                true => error,
                false => format!("{quoted_key}: {error}"),
            };
            let parts = message.split('`').enumerate().map(|(index, part)| {
                let is_key = index % 2 == 1 && !value_text.contains(part);
                if is_key { spell_key(part, syntax) } else { part.to_owned() }
            });
            Some(parts.collect::<Vec<_>>().join("`"))
        });
        invalid_input(printable(&message.unwrap_or_else(|| map_error.to_string())).to_string())
    })
}

/// Converts a key in snake case or kebab case to the convention of `syntax`.
pub(crate) fn spell_key(key: &str, syntax: Syntax) -> String {
    if syntax != Syntax::JavaScript {
        return key.replace('-', "_");
    }
    let mut words = key.split(['_', '-']);
    let mut spelling = words.next().unwrap_or_default().to_owned();
    for mut characters in words.map(str::chars) {
        spelling.extend(characters.next().map(|first| first.to_ascii_uppercase()));
        spelling.extend(characters);
    }
    spelling
}

/// A duration that deserializes from a number of seconds.
#[derive(Clone, Copy, Debug, serde::Deserialize)]
#[serde(try_from = "f64")]
pub(crate) struct Seconds(pub Duration);

impl TryFrom<f64> for Seconds {
    type Error = &'static str;

    fn try_from(seconds: f64) -> Result<Seconds, &'static str> {
        let duration = Duration::try_from_secs_f64(seconds);
        duration.map(Seconds).map_err(|_| "the duration is negative or too large")
    }
}
