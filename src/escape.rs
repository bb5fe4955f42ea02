//! Escaping untrusted text for a terminal, a shell or JSON output.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;

/// Whether a terminal or an editor would interpret `character` instead of displaying it.
pub(crate) fn needs_escape(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Displays `text` on one line, with control characters and invalid UTF-8 as `\xNN`.
pub fn printable(text: &(impl AsRef<OsStr> + ?Sized)) -> impl fmt::Display {
    Escaped { bytes: text.as_ref().as_bytes(), in_quotes: false }
}

/// Quotes `text` as one shell word, so that the user can paste it into a command line.
pub(crate) fn quoted(text: &(impl AsRef<OsStr> + ?Sized)) -> String {
    let bytes = text.as_ref().as_bytes();
    let needs_no_quotes = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-+=:,@%".contains(byte);
    match str::from_utf8(bytes) {
        Ok(word) if !word.is_empty() && bytes.iter().all(needs_no_quotes) => word.to_owned(),
        Ok(word) if !word.chars().any(needs_escape) => format!("'{}'", word.replace('\'', r"'\''")),
        _ => format!("$'{}'", Escaped { bytes, in_quotes: true }),
    }
}

/// Escapes the characters that JSON allows in a string but a terminal would interpret.
///
/// `json` is serialized JSON. The result parses to the same value.
pub fn printable_json(json: &str) -> Cow<'_, str> {
    // A serializer escapes C0 controls inside strings, so any that remain are whitespace.
    if json.is_ascii() && !json.contains('\x7f') {
        return json.into();
    }
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if character >= '\x7f' && needs_escape(character) {
            let _ = write!(escaped, "\\u{:04x}", character as u32);
        } else {
            escaped.push(character);
        }
    }
    escaped.into()
}

struct Escaped<'a> {
    bytes: &'a [u8],
    in_quotes: bool,
}

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let write_hex = |f: &mut fmt::Formatter<'_>, bytes: &[u8]| {
            bytes.iter().try_for_each(|byte| write!(f, "\\x{byte:02x}"))
        };
        for chunk in self.bytes.utf8_chunks() {
            for character in chunk.valid().chars() {
                if needs_escape(character) || (self.in_quotes && matches!(character, '\'' | '\\')) {
                    write_hex(f, character.encode_utf8(&mut [0; 4]).as_bytes())?;
                } else {
                    f.write_char(character)?;
                }
            }
            write_hex(f, chunk.invalid())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_json_parses_to_the_same_value() {
        let value = serde_json::json!(["é\x1b\x7f\u{9b}\u{202e}\n"]);
        let json = serde_json::to_string_pretty(&value).unwrap();
        let escaped = printable_json(&json);
        assert_eq!(escaped, "[\n  \"é\\u001b\\u007f\\u009b\\u202e\\n\"\n]");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&escaped).unwrap(), value);
    }

    #[test]
    fn control_characters_and_invalid_utf8_are_escaped() {
        let name = OsStr::from_bytes(b"a\x1b[2J\n\xff\xc2\x9b\xc3\xa9");
        assert_eq!(printable(name).to_string(), r"a\x1b[2J\x0a\xff\xc2\x9bé");
    }

    #[test]
    fn a_suggested_path_is_one_shell_word() {
        assert_eq!(quoted("/a/b.c"), "/a/b.c");
        assert_eq!(quoted("it's $(x)"), r"'it'\''s $(x)'");
        assert_eq!(quoted("a\n'b"), r"$'a\x0a\x27b'");
    }
}
