//! The syntax of git's configuration files.
//! [git-config(1)](https://git-scm.com/docs/git-config#_configuration_file)

use std::borrow::Cow;
use std::iter::Peekable;
use std::path::Path;
use std::vec::IntoIter;

use crate::path::path_from_bytes;

type Input = Peekable<IntoIter<u8>>;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Setting {
    /// `section.name` or `section.subsection.name`, in lower case except for the subsection.
    pub key: String,
    pub value: Vec<u8>,
}

impl Setting {
    /// Normalizes the case of `key`, and truncates `value` at a NUL, as git's C strings do.
    pub(super) fn new(key: &[u8], value: &[u8]) -> Setting {
        let mut key = String::from_utf8_lossy(key).replace('\0', "");
        let section_end = key.find('.').unwrap_or(0);
        let name_start = key.rfind('.').unwrap_or(0);
        key[..section_end].make_ascii_lowercase();
        key[name_start..].make_ascii_lowercase();
        Setting { key, value: value.iter().copied().take_while(|&byte| byte != 0).collect() }
    }

    pub(super) fn section(&self) -> &str {
        self.key.split('.').next().unwrap_or_default()
    }

    pub(super) fn name(&self) -> &str {
        self.key.rsplit('.').next().unwrap_or_default()
    }

    pub(super) fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.value)
    }

    /// The value as a path, with no expansion.
    pub(super) fn path(&self) -> &Path {
        path_from_bytes(&self.value)
    }
}

pub(super) fn parse_settings(text: &[u8]) -> Vec<Setting> {
    let is_crlf = |index: usize| text[index..].starts_with(b"\r\n");
    let bytes = (0..text.len()).filter(|&index| !is_crlf(index)).map(|index| text[index]);
    let mut input = Vec::from_iter(bytes).into_iter().peekable();
    let (mut section, mut settings) = (Vec::new(), Vec::new());
    while let Some(first) = input.next() {
        match first {
            b'#' | b';' => skip_line(&mut input),
            b'[' => section = parse_header(&mut input),
            _ if first.is_ascii_alphabetic() => {
                let mut key = [&section[..], &[b'.', first]].concat();
                while let Some(byte) = input.next_if(|&b| b.is_ascii_alphanumeric() || b == b'-') {
                    key.push(byte);
                }
                while input.next_if(|byte| matches!(byte, b' ' | b'\t')).is_some() {}
                let value = input.next_if_eq(&b'=').map(|_| parse_value(&mut input));
                settings.push(Setting::new(&key, value.as_deref().unwrap_or(b"true")));
            }
            _ => {}
        }
    }
    settings
}

fn skip_line(input: &mut Input) {
    input.find(|&byte| byte == b'\n');
}

fn parse_header(input: &mut Input) -> Vec<u8> {
    let (mut section, mut is_quoted) = (Vec::new(), false);
    while let Some(byte) = input.next() {
        match (byte, is_quoted) {
            (b'\n', _) | (b']', false) => break,
            (b'"', _) => {
                section.extend((!is_quoted).then_some(b'.'));
                is_quoted = !is_quoted;
            }
            (b'\\', true) => section.extend(input.next()),
            (_, true) => section.push(byte),
            (b' ' | b'\t' | b'\r', false) => {}
            (_, false) => section.push(byte.to_ascii_lowercase()),
        }
    }
    section
}

fn parse_value(input: &mut Input) -> Vec<u8> {
    let (mut value, mut trimmed_length, mut is_quoted) = (Vec::new(), 0, false);
    while let Some(byte) = input.next() {
        match (byte, is_quoted) {
            (b'\n', _) => break,
            (b'#' | b';', false) => {
                skip_line(input);
                break;
            }
            (b' ' | b'\t' | b'\r', false) => {
                value.extend((!value.is_empty()).then_some(byte));
                continue;
            }
            (b'"', _) => is_quoted = !is_quoted,
            (b'\\', _) => value.extend(input.next().and_then(|escaped| match escaped {
                b'\n' => None,
                b'n' => Some(b'\n'),
                b't' => Some(b'\t'),
                b'b' => Some(8),
                other => Some(other),
            })),
            _ => value.push(byte),
        }
        trimmed_length = value.len();
    }
    value.truncate(trimmed_length);
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_escapes_comments_and_continuations_are_parsed() {
        let text = "\u{feff}# a = b\r\n[User] Name = A  B ; c\n[url \"X\\\"]y\"]\n\tbare\n\
                    q = \" a#b \" c\\\n d\\n  \n[Old.Style]\nk=";
        let settings = parse_settings(text.as_bytes());
        let lines = settings.iter().map(|setting| format!("{}={}", setting.key, setting.text()));
        assert_eq!(
            Vec::from_iter(lines),
            ["user.name=A  B", "url.X\"]y.bare=true", "url.X\"]y.q= a#b  c d\n", "old.style.k="]
        );
    }
}
