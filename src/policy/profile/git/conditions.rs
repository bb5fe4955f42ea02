//! Evaluates the conditions of `includeIf`.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::head::read_head_target;
use super::paths::PathExpander;
use super::repository::Repository;
use super::syntax::Setting;
use super::wildmatch::wildmatch;
use crate::path::{path_bytes, path_from_bytes};
use crate::policy::profile::builder::ProfileBuilder;
use crate::policy::profile::credentials::has_url_credential;

const REMOTE_URL_PREFIX: &str = "hasconfig:remote.*.url:";

pub(super) struct Conditions<'a> {
    builder: &'a ProfileBuilder<'a>,
    repository: Option<&'a Repository>,
    /// The git directory's real path, and its spellings through the caller's working directory.
    git_directories: Vec<PathBuf>,
    local_remote_urls: Vec<Vec<u8>>,
    /// The URLs from files and variables that the jail does not have.
    hidden_remote_urls: Vec<Vec<u8>>,
    head_target: OnceCell<Option<Vec<u8>>>,
}

impl<'a> Conditions<'a> {
    pub(super) fn new(
        builder: &'a ProfileBuilder<'a>,
        repository: Option<&'a Repository>,
    ) -> Conditions<'a> {
        let mut git_directories = Vec::new();
        if let Some(Repository { git_directory, .. }) = repository {
            git_directories.push(git_directory.clone());
            // git uses `PWD` as the working directory, but only at the root of the repository.
            let logical = builder.read_variable("PWD").map(PathBuf::from);
            for cwd in logical.iter().chain([&builder.cwd.given]).filter(|cwd| cwd.is_absolute()) {
                let is_git_directory = |path: &PathBuf| {
                    path.canonicalize().is_ok_and(|real_path| real_path == *git_directory)
                };
                let spellings = [cwd.join(".git"), cwd.join(".")].into_iter();
                if cwd.canonicalize().is_ok_and(|real_path| real_path == builder.cwd.real_path) {
                    git_directories.extend(spellings.filter(is_git_directory));
                }
            }
        } else {
            // A command can create a repository, whose commits need the identity for its location.
            git_directories.push(builder.cwd.real_path.join(".git"));
        }
        Conditions {
            builder,
            repository,
            git_directories,
            local_remote_urls: Vec::new(),
            hidden_remote_urls: Vec::new(),
            head_target: OnceCell::new(),
        }
    }

    /// `local` has the repository's settings, and `hidden` those of the other scopes.
    pub(super) fn set_remote_urls<'b>(
        &mut self,
        local: impl Iterator<Item = &'b Setting>,
        hidden: impl Iterator<Item = &'b Setting>,
    ) {
        let get_url = |setting: &Setting| {
            (setting.section() == "remote" && setting.name() == "url")
                .then(|| setting.value.clone())
        };
        self.local_remote_urls = local.filter_map(get_url).collect();
        self.hidden_remote_urls = hidden.filter_map(get_url).collect();
    }

    pub(super) fn is_location_condition(condition: &str) -> bool {
        condition.starts_with("gitdir") || condition.starts_with("worktree")
    }

    /// `file` is the configuration file that contains `condition`.
    pub(super) fn is_met(&self, condition: &str, file: &Path, paths: &PathExpander) -> bool {
        if condition.starts_with(REMOTE_URL_PREFIX) {
            return matches_any_url(condition, &self.local_remote_urls)
                || matches_any_url(condition, &self.hidden_remote_urls);
        }
        if let Some(location) = self.parse_location(condition, file, paths) {
            return location.spellings.iter().any(|path| location.matches(path));
        }
        let pattern = condition.strip_prefix("onbranch:").map(complete_pattern);
        let Some((pattern, repository)) = pattern.zip(self.repository) else { return false };
        let target = self.head_target.get_or_init(|| read_head_target(repository));
        let branch = target.as_ref().and_then(|target| target.strip_prefix(b"refs/heads/"));
        branch.is_some_and(|branch| wildmatch(pattern.as_bytes(), branch, false))
    }

    /// Returns the conditions under which the jail's git must apply an include that has `condition`
    /// in `file`. There are none if no repository in the jail can meet it.
    pub(super) fn translate(
        &self,
        condition: &str,
        file: &Path,
        paths: &PathExpander,
    ) -> Vec<Vec<u8>> {
        if condition.starts_with("onbranch:") {
            return vec![condition.into()];
        }
        let mut translated = Vec::new();
        // Whether the current repository meets `condition` by something that the jail may lack.
        let mut needs_literal = false;
        if let Some(location) = self.parse_location(condition, file, paths) {
            needs_literal =
                location.spellings.iter().position(|path| location.matches(path)) > Some(0);
            if self.can_match_in_jail(&location) {
                translated.push([location.keyword.as_bytes(), b":", &location.pattern].concat());
            }
        } else if has_url_credential(condition) {
            needs_literal = self.is_met(condition, file, paths);
        } else if condition.starts_with(REMOTE_URL_PREFIX) {
            needs_literal = matches_any_url(condition, &self.hidden_remote_urls);
            translated.push(condition.into());
        }
        if needs_literal {
            translated.push([&b"gitdir:"[..], &escape_pattern(&self.git_directories[0])].concat());
        }
        translated
    }

    /// Whether the literal prefix of the pattern overlaps the project or the user's grants.
    fn can_match_in_jail(&self, location: &LocationCondition) -> bool {
        let fold_case = |path: PathBuf| match location.ignores_case() {
            true => path.as_os_str().to_ascii_lowercase().into(),
            false => path,
        };
        let is_literal = |name: &&OsStr| !name.as_encoded_bytes().iter().any(is_wildcard);
        let prefix =
            fold_case(path_from_bytes(&location.pattern).iter().take_while(is_literal).collect());
        let cwd = self.builder.cwd;
        let project_paths = self.git_directories.iter().chain([&cwd.real_path, &cwd.given]);
        (project_paths.cloned().chain(self.builder.list_user_grants()).map(fold_case))
            .any(|path| path.starts_with(&prefix) || prefix.starts_with(path))
    }

    /// Returns `None` for another kind of condition, and for one that cannot match in this project.
    fn parse_location<'b>(
        &'b self,
        condition: &'b str,
        file: &Path,
        paths: &PathExpander,
    ) -> Option<LocationCondition<'b>> {
        let (keyword, pattern) = condition.split_once(':')?;
        let spellings = match keyword {
            "gitdir" | "gitdir/i" => &self.git_directories[..],
            "worktree" | "worktree/i" => {
                self.repository.map_or(&[][..], |repository| repository.work_tree.as_slice())
            }
            _ => return None,
        };
        let expanded = paths.interpolate(complete_pattern(pattern).as_ref()).into_iter().next()?;
        let pattern = match path_bytes(&expanded) {
            [b'.', rest @ ..] if rest.starts_with(b"/") => {
                let file = file.canonicalize().ok()?;
                // The file's directory is literal text, and git requires it of the real path too.
                let real_path = spellings.first().unwrap_or(&self.builder.cwd.real_path);
                let directory = file.parent().filter(|parent| real_path.starts_with(parent))?;
                [&escape_pattern(directory), rest].concat()
            }
            absolute @ [b'/', ..] => absolute.to_vec(),
            relative => [b"**/", relative].concat(),
        };
        Some(LocationCondition { keyword, pattern, spellings })
    }
}

/// A `gitdir` or `worktree` condition, whose `pattern` no longer depends on its file or on `HOME`.
struct LocationCondition<'a> {
    keyword: &'a str,
    pattern: Vec<u8>,
    /// The paths that git matches for the current repository. The first is the real path.
    spellings: &'a [PathBuf],
}

impl LocationCondition<'_> {
    fn ignores_case(&self) -> bool {
        self.keyword.ends_with("/i")
    }

    fn matches(&self, path: &Path) -> bool {
        wildmatch(&self.pattern, path_bytes(path), self.ignores_case())
    }
}

fn matches_any_url(condition: &str, urls: &[Vec<u8>]) -> bool {
    let pattern = condition.strip_prefix(REMOTE_URL_PREFIX);
    pattern.is_some_and(|pattern| urls.iter().any(|url| wildmatch(pattern.as_bytes(), url, false)))
}

/// A pattern that names a directory matches everything beneath it.
fn complete_pattern(pattern: &str) -> String {
    let suffix = if pattern.is_empty() || pattern.ends_with('/') { "**" } else { "" };
    format!("{pattern}{suffix}")
}

fn is_wildcard(byte: &u8) -> bool {
    b"*?[\\".contains(byte)
}

fn escape_pattern(path: &Path) -> Vec<u8> {
    let escape = |byte: &u8| is_wildcard(byte).then_some(b'\\').into_iter().chain([*byte]);
    path_bytes(path).iter().flat_map(escape).collect()
}
