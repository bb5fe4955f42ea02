//! OS strings in JSON.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use serde::{Deserialize, Deserializer, de};
use serde_json::{Value, json};

/// An OS string that deserializes from a string or from `{"hex": …}`.
#[derive(Clone, Debug)]
pub struct Text(pub OsString);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Text, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => Ok(Text(text.into())),
            other => (other["hex"].as_str().and_then(|digits| hex::decode(digits).ok()))
                .map(|bytes| Text(OsString::from_vec(bytes)))
                .ok_or_else(|| de::Error::custom("expected a string or bytes")),
        }
    }
}

impl AsRef<OsStr> for Text {
    fn as_ref(&self) -> &OsStr {
        &self.0
    }
}

impl AsRef<Path> for Text {
    fn as_ref(&self) -> &Path {
        self.0.as_ref()
    }
}

/// Returns a string, or `{"hex": …}` if `text` is not UTF-8.
pub fn encode_text(text: impl AsRef<OsStr>) -> Value {
    let text = text.as_ref();
    text.to_str().map_or_else(|| json!({ "hex": hex::encode(text.as_bytes()) }), Value::from)
}
