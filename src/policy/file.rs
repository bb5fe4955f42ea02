//! The TOML form of a policy.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::network::NetworkKey;
use super::{Entry, Key, Origin, Policy};
use crate::access::Access;
use crate::error::{Context, PolicyError, Result};
use crate::escape::printable;
use crate::path::read_fd_path;
use crate::spelling::find_closest_match;

const MAX_BYTES: usize = 16 << 20;

/// What a key of the file sets.
#[derive(Clone, Copy)]
pub(super) enum Setting {
    Entries(Key),
    Net,
    Profile,
    System,
    PortableNames,
    PrivateHome,
    Unrestricted,
    Within,
}

/// Every key of the file format.
pub(super) const KEYS: &[(&str, Setting)] = &[
    ("read", Setting::Entries(Key::Grant(Access::Read))),
    ("write", Setting::Entries(Key::Grant(Access::Write))),
    ("exec", Setting::Entries(Key::Grant(Access::Exec))),
    ("deny", Setting::Entries(Key::Deny)),
    ("deny-write", Setting::Entries(Key::DenyWrite)),
    ("redact", Setting::Entries(Key::Redact)),
    ("except", Setting::Entries(Key::Except)),
    ("connect", Setting::Entries(Key::Grant(Access::Connect))),
    ("device", Setting::Entries(Key::Grant(Access::Device))),
    ("net", Setting::Net),
    ("allow-host", Setting::Entries(Key::Network(NetworkKey::AllowHost))),
    ("deny-host", Setting::Entries(Key::Network(NetworkKey::DenyHost))),
    ("publish", Setting::Entries(Key::Network(NetworkKey::Publish))),
    ("profile", Setting::Profile),
    ("env", Setting::Entries(Key::Env)),
    ("private-home", Setting::PrivateHome),
    ("system", Setting::System),
    ("portable-names", Setting::PortableNames),
    ("unrestricted", Setting::Unrestricted),
    ("within", Setting::Within),
];

pub(super) fn read_policy_file(path: &Path) -> Result<Policy> {
    let action = "read the policy file";
    let file = File::open(path).path_context(action, path)?;
    let mut bytes = Vec::new();
    (&file).take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).path_context(action, path)?;
    let origin = Origin { file: Some(path.into()), line: None };
    check_size(bytes.len(), &origin)?;
    // UTF-16 without a byte order mark is valid UTF-8 with a NUL in every other byte.
    let text = str::from_utf8(&bytes).map_err(|error| error.valid_up_to());
    let text = text.and_then(|text| text.find('\0').map_or(Ok(text), Err)).map_err(|offset| {
        let line = Some(LineIndex::new(&bytes).line_number(offset));
        Origin { line, ..origin.clone() }.error("this is not UTF-8 text; save the file as UTF-8")
    })?;
    let mut policy = parse_policy(text, origin.file)?;

    if file.metadata().path_context(action, path)?.is_file() {
        // A path such as /dev/stdin resolves differently in each process, so protect its target.
        let name = std::path::absolute(path).path_context(action, path)?;
        let is_per_process = name.starts_with("/dev") || name.starts_with("/proc");
        policy.files.push(if is_per_process {
            read_fd_path(&file).path_context(action, path)?
        } else {
            name
        });
    }
    Ok(policy)
}

fn check_size(size: usize, origin: &Origin) -> Result<(), PolicyError> {
    if size > MAX_BYTES {
        return Err(origin.error("the policy is larger than the limit of 16 MiB"));
    }
    Ok(())
}

pub(super) fn parse_policy(text: &str, file: Option<Arc<Path>>) -> Result<Policy, PolicyError> {
    check_size(text.len(), &Origin { file: file.clone(), line: None })?;
    let lines = LineIndex::new(text.as_bytes());
    let origin_at = |offset| Origin { file: file.clone(), line: Some(lines.line_number(offset)) };
    let table = DeTable::parse(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let source = text.lines().nth(lines.line_number(offset) - 1).unwrap_or_default();
        let source: String = source.trim_ascii().chars().take(120).collect();
        let unicode_space = source.chars().find(|c| c.is_whitespace() && !c.is_ascii());
        let hint = unicode_space.map(|c| {
            format!("\n  The line contains U+{:04X}, which only looks like a space.", c as u32)
        });
        let (message, source) = (printable(error.message()), printable(&source));
        origin_at(offset).error(format!("{message}\n  {source}{}", hint.unwrap_or_default()))
    })?;
    parse_layer(table.get_ref(), &origin_at)
}

fn parse_layer(
    table: &DeTable,
    origin_at: &dyn Fn(usize) -> Origin,
) -> Result<Policy, PolicyError> {
    let mut policy = Policy::new();
    for (key, value) in table {
        let name: &str = key.get_ref();
        let type_error = |value: &Spanned<DeValue>, expected: &str| {
            let actual = value.get_ref().type_str();
            origin_at(value.span().start)
                .error(format!("`{name}` takes {expected}, not this {actual}"))
        };
        let read_bool =
            || value.get_ref().as_bool().ok_or_else(|| type_error(value, "true or false"));
        let read_list = || -> Result<Vec<(&str, Origin)>, PolicyError> {
            let items =
                value.get_ref().as_array().map_or(std::slice::from_ref(value), |array| array);
            let texts = items.iter().map(|item| match item.get_ref() {
                DeValue::String(text) => Ok((&**text, origin_at(item.span().start))),
                DeValue::Integer(port) if name == "publish" && port.radix() == 10 => {
                    Ok((port.as_str(), origin_at(item.span().start)))
                }
                _ => Err(type_error(item, "a list of quoted strings")),
            });
            texts.collect()
        };
        let Some(&(_, setting)) = KEYS.iter().find(|(known, _)| *known == name) else {
            let suggestion = find_closest_match(name, KEYS.iter().map(|(known, _)| *known));
            let message =
                format!("unknown key `{}`; did you mean `{suggestion}`?", printable(name));
            return Err(origin_at(key.span().start).error(message));
        };
        match setting {
            Setting::System => policy.no_system = !read_bool()?,
            Setting::PortableNames => policy.portable_names = read_bool()?,
            Setting::PrivateHome => policy.private_home = read_bool()?,
            Setting::Unrestricted => policy.unrestricted = read_bool()?,
            Setting::Within => {
                let expected = "tables, each begun by a `[[within]]` line";
                let items =
                    value.get_ref().as_array().ok_or_else(|| type_error(value, expected))?;
                for item in items.iter() {
                    let layer =
                        item.get_ref().as_table().ok_or_else(|| type_error(item, expected))?;
                    policy = policy.within(parse_layer(layer, origin_at)?);
                }
            }
            Setting::Net => {
                let text = value.get_ref().as_str();
                let text = text.ok_or_else(|| type_error(value, r#""off" or "on""#))?;
                policy.net = Some(parse_keyword(text, &origin_at(value.span().start))?);
            }
            Setting::Profile => {
                for (text, origin) in read_list()? {
                    policy.profiles.push(parse_keyword(text, &origin)?);
                }
            }
            Setting::Entries(key) => {
                let items = read_list()?;
                if key == Key::Grant(Access::Exec) && items.is_empty() {
                    let message =
                        "an empty `exec` list could run nothing; name a program, or remove it";
                    return Err(origin_at(value.span().start).error(message));
                }
                let entries = items.into_iter().map(|(text, origin)| Entry {
                    key,
                    text: text.into(),
                    origin,
                });
                policy.entries.extend(entries);
            }
        }
    }
    Ok(policy)
}

fn parse_keyword<T: std::str::FromStr<Err = PolicyError>>(
    text: &str,
    origin: &Origin,
) -> Result<T, PolicyError> {
    text.parse().map_err(|error: PolicyError| origin.error(error.message))
}

/// The byte offset of each newline in a text.
struct LineIndex(Vec<u32>);

impl LineIndex {
    fn new(text: &[u8]) -> LineIndex {
        LineIndex(
            (0..).zip(text).filter(|(_, byte)| **byte == b'\n').map(|(offset, _)| offset).collect(),
        )
    }

    fn line_number(&self, offset: usize) -> usize {
        self.0.partition_point(|&end| (end as usize) < offset) + 1
    }
}
