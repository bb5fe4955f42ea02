//! The syntax of a path in a policy.

use std::path::PathBuf;

use super::anchors::Anchors;
use super::pattern::{has_glob_syntax, has_star};
use super::{Deny, Exception, Grant, Key, Pattern, Source};
use crate::access::Access;
use crate::path::{PATH_MAX, normalize_lexically};

pub(super) const MAX_PATH: usize = PATH_MAX - 1;

/// A policy path, split into its base directory and the components beneath it.
pub(super) struct ParsedPath<'a> {
    pub text: &'a str,
    base: PathBuf,
    components: Vec<&'a str>,
    is_dir: bool,
}

impl<'a> ParsedPath<'a> {
    pub(super) fn parse(
        text: &'a std::ffi::OsStr,
        anchors: &Anchors,
    ) -> Result<ParsedPath<'a>, String> {
        let text = text.to_str().ok_or("a path in a policy must be Unicode")?;
        let first = text.split('/').next().unwrap_or_default();
        if text.is_empty() {
            return Err("the path is empty; for the working directory write `.`".into());
        }
        if text.contains('\0') || text.len() > MAX_PATH {
            return Err(format!("a path can have at most {MAX_PATH} bytes, and no NUL"));
        }
        // Read literally, a deny of `$HOME/.ssh` would protect nothing.
        if first.len() > 1 && first.starts_with(['~', '$']) && !first.starts_with("${") {
            return Err("only `~` and variables such as `${home}` are expanded; \
                        put `./` before a file name that starts with `~` or `$`"
                .into());
        }
        let (base, rest) = anchors.split(text.as_bytes())?;
        let rest = &text[text.len() - rest.len()..];
        if rest.contains("${") {
            return Err("a variable can only begin a path".into());
        }
        let mut components: Vec<_> =
            rest.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
        let mut is_dir = text.ends_with('/');
        while components.pop_if(|last| *last == "**").is_some() {
            is_dir = true;
        }
        Ok(ParsedPath { text, base, components, is_dir })
    }

    /// Splits into a literal prefix and a pattern, at the first component that `is_pattern` accepts.
    fn split_pattern(
        &self,
        is_pattern: fn(&str) -> bool,
        lenient: bool,
    ) -> Result<(PathBuf, Option<Pattern>), String> {
        let first = self.components.iter().position(|component| is_pattern(component));
        let (literal, rest) = self.components.split_at(first.unwrap_or(self.components.len()));
        let mut prefix = self.base.clone();
        prefix.extend(literal);
        Ok((prefix, first.map(|_| Pattern::new(rest, lenient)).transpose()?))
    }

    pub(super) fn to_grant(&self, access: Access, source: Source) -> Result<Grant, String> {
        let (unnormalized, pattern) = self.split_pattern(has_star, false)?;
        let prefix = normalize_lexically(&unnormalized);
        Ok(Grant {
            unnormalized: (unnormalized != prefix).then_some(unnormalized),
            pattern: pattern.map(Box::new),
            is_dir: self.is_dir,
            ..Grant::literal(access, prefix, source)
        })
    }

    pub(super) fn to_exception(&self) -> Result<Exception, String> {
        let (written_prefix, pattern) = self.split_pattern(has_star, false)?;
        Ok(Exception { prefix: normalize_lexically(&written_prefix), written_prefix, pattern })
    }

    /// `app[2]` may be a literal name or a pattern, so a deny is enforced as both.
    pub(super) fn to_denies(&self, key: Key) -> Result<Vec<Deny>, String> {
        let (prefix, pattern) = self.split_pattern(has_star, true)?;
        let deny = match key {
            Key::Redact => Deny::for_redaction(prefix, pattern),
            _ => Deny::new(key == Key::DenyWrite, prefix, pattern),
        };
        let deny = Deny { is_dir: self.is_dir, ..deny };
        let other = self
            .split_pattern(has_glob_syntax, true)
            .ok()
            .filter(|(other, _)| *other != deny.prefix);
        let other = other.map(|(prefix, pattern)| deny.with_path(prefix, pattern));
        Ok(std::iter::once(deny).chain(other).collect())
    }
}
