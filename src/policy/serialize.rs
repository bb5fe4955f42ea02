//! Serde for a policy, with the keys of the policy file.

use serde::ser::{Error as _, SerializeMap};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::file::{KEYS, Setting, parse_policy};
use super::{Key, Origin, Policy};
use crate::error::{PolicyError, Result};
use crate::escape::printable;

/// Writes a map with the keys of a policy file, and omits each key that has its default value.
impl Serialize for Policy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        for &(name, setting) in KEYS {
            match setting {
                Setting::Entries(key) => {
                    let texts = self.list_texts(name, key).map_err(S::Error::custom)?;
                    write_list(&mut map, name, &texts)
                }
                Setting::Profile => write_list(&mut map, name, &self.profiles),
                Setting::Within => write_list(&mut map, name, &self.outer),
                Setting::Net => write_option(&mut map, name, self.net),
                Setting::System => write_option(&mut map, name, self.no_system.then_some(false)),
                Setting::PortableNames => write_flag(&mut map, name, self.portable_names),
                Setting::PrivateHome => write_flag(&mut map, name, self.private_home),
                Setting::Unrestricted => write_flag(&mut map, name, self.unrestricted),
            }?;
        }
        map.end()
    }
}

fn write_option<M: SerializeMap>(
    map: &mut M,
    name: &str,
    value: Option<impl Serialize>,
) -> Result<(), M::Error> {
    value.map_or(Ok(()), |value| map.serialize_entry(name, &value))
}

fn write_flag<M: SerializeMap>(map: &mut M, name: &str, is_set: bool) -> Result<(), M::Error> {
    write_option(map, name, is_set.then_some(true))
}

fn write_list<M: SerializeMap>(
    map: &mut M,
    name: &str,
    items: &[impl Serialize],
) -> Result<(), M::Error> {
    write_option(map, name, (!items.is_empty()).then_some(items))
}

/// Accepts the keys and values of a policy file, in any self-describing format.
impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Policy, D::Error> {
        // The file parser is the only validator. Its line numbers would refer to `text`.
        let table = toml::Table::deserialize(deserializer)?;
        let text = toml::to_string(&table).map_err(de::Error::custom)?;
        let mut policy =
            parse_policy(&text, None).map_err(|error| de::Error::custom(error.message))?;
        let outer_entries = policy.outer.iter_mut().flat_map(|layer| &mut layer.entries);
        for entry in policy.entries.iter_mut().chain(outer_entries) {
            entry.origin = Origin::default();
        }
        Ok(policy)
    }
}

impl Policy {
    /// Returns the text of a policy file that [`from_toml`](Policy::from_toml) parses to this
    /// policy. A file has no key for [`cwd`](Policy::cwd) and [`home`](Policy::home), so its reader
    /// must set them again.
    ///
    /// # Errors
    ///
    /// [`Error::Policy`](crate::Error::Policy) if an entry is not Unicode.
    pub fn to_toml(&self) -> Result<String> {
        Ok(toml::to_string_pretty(self).map_err(|error| PolicyError::new(error.to_string()))?)
    }

    fn list_texts(&self, name: &str, key: Key) -> Result<Vec<&str>, String> {
        let entries = self.entries.iter().filter(|entry| entry.key == key);
        let texts = entries.map(|entry| {
            entry.text.to_str().ok_or_else(|| match key {
                // The value may be a secret.
                Key::Env => "an entry of `env` is not Unicode".into(),
                _ => format!("`{name}` entry `{}` is not Unicode", printable(&entry.text)),
            })
        });
        texts.collect()
    }
}
