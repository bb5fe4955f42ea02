//! Detects a deny that misses the file that it was evidently written for: it assumes another base
//! directory or gitignore's matching rules, or it has a typo.
//!
//! The evidence is always an existing file that the policy grants and no deny covers. A deny of a
//! name that is simply absent has none, and is not reported.

mod exposure;
mod search;

use std::path::{Path, PathBuf};

use self::exposure::Exposure;
use self::search::{Budget, Outcome, Search};
#[cfg(feature = "landlock")]
use super::warnings::Notice;
use super::{Admitted, GrantResolution};
use crate::error::Result;
use crate::escape::printable;
use crate::path::{join_nonempty, normalize_lexically, suggest_similar_path};
use crate::policy::{DenyEntry, Pattern, Source};

const DISPATCH_BUDGET: Budget = Budget { directory_count: 128, step_count: 20_000 };
const CHECK_BUDGET: Budget = Budget { directory_count: 10_000, step_count: 1_000_000 };
/// Each of these bounds the time spent on a very long policy.
const MAX_LINTED_DENIES: usize = 256;
const MAX_GRANTED_BASES: usize = 16;
const MAX_TYPO_SEARCHES: usize = 16;

/// Commonly denied names, which are not typos of the similar names `.venv`, `.nvmrc` or `.zsh`.
const WELL_KNOWN_NAMES: [&str; 9] =
    [".env", ".envrc", ".npmrc", ".netrc", ".ssh", ".aws", ".git", ".zshrc", ".vscode"];

/// Lints the denies when the grants are first admitted. Later admissions skip it, so a file
/// that one command creates cannot make an engine's next command fail.
pub(crate) fn lint_denies_once(admitted: &Admitted) -> Result<()> {
    let cache = admitted.grants.deny_warnings();
    if cache.get().is_none() && !admitted.grants.deny_entries().is_empty() {
        let _ = cache.set(Linter::new(admitted, false).lint_all()?);
    }
    Ok(())
}

/// The warnings of a larger search, for `check`. It also examines denies of existing names.
#[cfg(feature = "landlock")]
pub(crate) fn lint_denies_thoroughly(admitted: &Admitted) -> Result<Vec<Notice>> {
    Ok(Linter::new(admitted, true).lint_all()?.into_iter().map(Notice::SuspectDeny).collect())
}

/// Fails if a relative deny was evidently written for `command_cwd`, a real path.
#[cfg(feature = "landlock")]
pub(crate) fn check_denies_against_cwd(admitted: &Admitted, command_cwd: &Path) -> Result<()> {
    let grants = &admitted.grants;
    if grants.deny_entries().is_empty()
        || grants.anchors().cwd.as_ref().is_ok_and(|cwd| cwd.real_path == command_cwd)
    {
        return Ok(());
    }
    let mut linter = Linter::new(admitted, false);
    let bases = [Base { directory: command_cwd.into(), kind: BaseKind::CommandCwd }];
    for entry in grants.deny_entries().iter().take(MAX_LINTED_DENIES) {
        if let Some(Finding::Error(message)) = linter.lint_base_directory(entry, &bases) {
            return Err(entry.to_error(&message).into());
        }
    }
    Ok(())
}

enum Finding {
    Error(String),
    Warning(String),
}

impl Finding {
    fn new(is_error: bool, message: String) -> Finding {
        if is_error { Finding::Error(message) } else { Finding::Warning(message) }
    }
}

/// A directory that the policy's author may have assumed to be the base of relative paths.
#[derive(Clone)]
struct Base {
    directory: PathBuf,
    kind: BaseKind,
}

#[derive(Clone, Copy, PartialEq)]
enum BaseKind {
    #[cfg(feature = "landlock")]
    CommandCwd,
    PolicyFile,
    Granted,
}

struct Linter<'a> {
    exposure: Exposure<'a>,
    search: Search,
    is_thorough: bool,
    typo_search_count: usize,
}

impl<'a> Linter<'a> {
    fn new(admitted: &'a Admitted, is_thorough: bool) -> Linter<'a> {
        let search = Search::new(if is_thorough { CHECK_BUDGET } else { DISPATCH_BUDGET });
        Linter { exposure: Exposure::new(admitted), search, is_thorough, typo_search_count: 0 }
    }

    /// Returns the warnings, or the first error.
    fn lint_all(mut self) -> Result<Vec<String>> {
        let admitted = self.exposure.admitted;
        let grants = &admitted.grants;
        let granted = admitted.resolved_grants().filter_map(|(_, grant, resolution)| {
            let is_dir =
                matches!(resolution, GrantResolution::Direct(stat) if stat.file_type.is_dir());
            // Commands control the private home's contents, so they are no evidence.
            let is_private_home = grants.private_home() == Some(&grant.prefix);
            (is_dir && grant.source == Source::User && !is_private_home).then_some(&grant.prefix)
        });
        let home = grants.anchors().home.iter().map(|home| &home.real_path);
        let granted_bases = Vec::from_iter(
            (granted.take(MAX_GRANTED_BASES).chain(home))
                .map(|directory| Base { directory: directory.clone(), kind: BaseKind::Granted }),
        );

        let mut warnings = Vec::new();
        for entry in grants.deny_entries().iter().take(MAX_LINTED_DENIES) {
            let file_directory =
                entry.file().and_then(|file| Some(file.canonicalize().ok()?.parent()?.to_owned()));
            let file_base =
                file_directory.map(|directory| Base { directory, kind: BaseKind::PolicyFile });
            let bases = Vec::from_iter(file_base.into_iter().chain(granted_bases.iter().cloned()));
            let findings = [
                self.lint_base_directory(entry, &bases),
                self.lint_leading_slash(entry, &bases),
                self.lint_depth(entry, &granted_bases),
            ];
            // An error takes precedence, and one finding is enough for an entry.
            let finding = findings
                .into_iter()
                .flatten()
                .min_by_key(|finding| matches!(finding, Finding::Warning(_)));
            match finding.or_else(|| self.lint_typo(entry)) {
                Some(Finding::Error(message)) => return Err(entry.to_error(&message).into()),
                Some(Finding::Warning(message)) => {
                    warnings.push(entry.to_error(&message).to_string())
                }
                None => {}
            }
        }
        Ok(warnings)
    }

    /// A relative deny that matches a file only when it starts at one of `bases`.
    fn lint_base_directory(&mut self, entry: &DenyEntry, bases: &[Base]) -> Option<Finding> {
        let cwd = self.exposure.cwd().filter(|_| entry.is_relative())?;
        let relative_prefix = entry.deny.prefix.strip_prefix(cwd).ok()?;
        // `.`, `..` and `*` match in every directory, so a match is no evidence.
        if entry.text.chars().all(|character| matches!(character, '.' | '/' | '*')) {
            return None;
        }
        // With several directories granted, the deny may be meant for a future file in this one.
        // A pattern such as `**/*.pem` then matches in the others by chance.
        let is_reachable =
            self.exposure.overlaps_grant(entry, &normalize_lexically(&entry.deny.prefix));
        let is_plausible = |base: &Base| is_reachable && base.kind == BaseKind::Granted;
        let is_relevant = |base: &&Base| {
            base.directory != cwd && !(is_plausible(base) && entry.deny.pattern.is_some())
        };
        let (base, exposed) = bases.iter().filter(is_relevant).find_map(|base| {
            Some((
                base,
                self.find_exposed(entry, &join_nonempty(&base.directory, relative_prefix))?,
            ))
        })?;
        let is_certain = match self.find_protected(entry) {
            Outcome::Found(_) => return None,
            Outcome::NotFound => true,
            Outcome::BudgetExhausted => false,
        };
        let base_name = match base.kind {
            #[cfg(feature = "landlock")]
            BaseKind::CommandCwd => "the command's working directory",
            BaseKind::PolicyFile => "the policy file's directory",
            BaseKind::Granted => "a granted directory",
        };
        let text = entry.text.trim_start_matches("./");
        let message = format!(
            "the deny does not cover {}: a relative path starts at {}, not at {base_name}\n  \
             Write `{}`, or `${{cwd}}/{}` if the path is intended as it is",
            printable(&exposed),
            printable(cwd),
            printable(&base.directory.join(text)),
            printable(text),
        );
        Some(Finding::new(is_certain && !is_plausible(base), message))
    }

    /// In gitignore, a leading `/` means the project's root.
    fn lint_leading_slash(&mut self, entry: &DenyEntry, bases: &[Base]) -> Option<Finding> {
        let text = entry.text.strip_prefix('/').filter(|text| !text.starts_with("./"))?;
        let relative_prefix = entry.deny.prefix.strip_prefix("/").ok()?;
        // `/etc/app/key` is an absolute path even if it is absent, and so is `/etc`.
        if entry.deny.prefix.ancestors().any(|path| path.parent().is_some() && path.exists()) {
            return None;
        }
        let cwd = self.exposure.cwd();
        let mut directories = cwd.into_iter().chain(bases.iter().map(|base| &*base.directory));
        let (directory, exposed) = directories.find_map(|directory| {
            Some((directory, self.find_exposed(entry, &join_nonempty(directory, relative_prefix))?))
        })?;
        let corrected = if Some(directory) == cwd { ".".as_ref() } else { directory }.join(text);
        Some(Finding::Error(format!(
            "the deny does not cover {}: a leading `/` is the root of the filesystem\n  \
             Write `{}`, or `/./{}` if the path is intended as it is",
            printable(&exposed),
            printable(&corrected),
            printable(text),
        )))
    }

    /// In gitignore a name without a `/` matches at any depth, and in some globs `**.pem` does.
    fn lint_depth(&mut self, entry: &DenyEntry, granted_bases: &[Base]) -> Option<Finding> {
        let text = entry.text.trim_end_matches('/');
        let (parent, name) = text.split_at(text.rfind('/').map_or(0, |index| index + 1));
        let is_bare = parent.is_empty() && entry.is_relative() && !matches!(name, "." | "..");
        let is_recursive = name.contains("**") && !parent.contains('*');
        if !(is_bare || is_recursive) || name.chars().all(|character| character == '*') {
            return None;
        }
        let is_pattern = entry.deny.pattern.is_some();
        let has_match = matches!(self.find_protected(entry), Outcome::Found(_));
        if has_match && !is_pattern && !self.is_thorough {
            return None;
        }
        let name = name.replace("**", "*");
        let root = if is_pattern { &entry.deny.prefix } else { entry.deny.prefix.parent()? };
        let pattern = Pattern::new(&["**", &name], true).ok()?;
        let (exposed, any_depth) = if is_bare && !self.exposure.is_granted(entry, root) {
            granted_bases.iter().find_map(|Base { directory, .. }| {
                let exposed = self.search_exposed(entry, directory, &pattern)?;
                Some((exposed, directory.join(pattern.text())))
            })?
        } else {
            (self.search_exposed(entry, root, &pattern)?, Path::new(parent).join(pattern.text()))
        };
        let top_level = if parent.is_empty() { "./" } else { parent };
        let message = format!(
            "the deny does not cover {}: it matches in one directory only\n  \
             Write `{}` for any depth, or `{}` for that directory alone",
            printable(&exposed),
            printable(&any_depth),
            printable(&format!("{top_level}{name}")),
        );
        Some(Finding::new(!has_match, message))
    }

    fn lint_typo(&mut self, entry: &DenyEntry) -> Option<Finding> {
        let prefix = normalize_lexically(&entry.deny.prefix);
        let is_missing = |path: &&Path| path.symlink_metadata().is_err();
        let missing_name = prefix.ancestors().take_while(is_missing).last()?.file_name()?;
        if WELL_KNOWN_NAMES.iter().any(|name| missing_name == *name)
            || self.typo_search_count == MAX_TYPO_SEARCHES
        {
            return None;
        }
        self.typo_search_count += 1;
        let similar =
            suggest_similar_path(&prefix).filter(|path| self.exposure.is_exposed(entry, path))?;
        let (prefix, similar) = (printable(&prefix), printable(&similar));
        Some(Finding::Warning(format!("{prefix} does not exist; did you mean {similar}?")))
    }

    /// An exposed file that `entry` would cover if its literal prefix were `prefix`.
    fn find_exposed(&mut self, entry: &DenyEntry, prefix: &Path) -> Option<PathBuf> {
        let prefix = normalize_lexically(prefix);
        let Some(pattern) = &entry.deny.pattern else {
            let is_exposed =
                self.exposure.is_exposed(entry, &prefix) && prefix.symlink_metadata().is_ok();
            return is_exposed.then_some(prefix);
        };
        let is_already_searched = pattern.text().starts_with("**/")
            && prefix.starts_with(normalize_lexically(&entry.deny.prefix));
        if is_already_searched {
            return None;
        }
        self.search_exposed(entry, &prefix, pattern)
    }

    fn search_exposed(
        &mut self,
        entry: &DenyEntry,
        root: &Path,
        pattern: &Pattern,
    ) -> Option<PathBuf> {
        let exposure = &self.exposure;
        if !exposure.is_granted(entry, root) {
            return None;
        }
        match self.search.find_match(root, pattern, |path| exposure.is_exposed(entry, path)) {
            Outcome::Found(path) => Some(path),
            Outcome::NotFound | Outcome::BudgetExhausted => None,
        }
    }

    /// A granted file that `entry` covers as it is written.
    fn find_protected(&mut self, entry: &DenyEntry) -> Outcome {
        let (exposure, prefix) = (&self.exposure, normalize_lexically(&entry.deny.prefix));
        let is_reachable = |path: &Path| exposure.overlaps_grant(entry, path);
        let real_path = || prefix.canonicalize().unwrap_or_else(|_| prefix.clone());
        if !is_reachable(&prefix) && !is_reachable(&real_path()) {
            return Outcome::NotFound;
        }
        match &entry.deny.pattern {
            Some(pattern) => self
                .search
                .find_match(&real_path(), pattern, |path| exposure.is_granted(entry, path)),
            None if prefix.symlink_metadata().is_ok() => Outcome::Found(prefix),
            None => Outcome::NotFound,
        }
    }
}
