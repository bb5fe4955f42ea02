//! Reads git's configuration files and their includes, without running git.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::conditions::Conditions;
use super::paths::PathExpander;
use super::syntax::{Setting, parse_settings};
use crate::escape::printable;
use crate::policy::profile::builder::{MAX_FILE_SIZE, read_bytes};

/// git's own limit, past which it fails.
pub(super) const MAX_INCLUDE_DEPTH: usize = 10;
pub(super) const MAX_FILE_COUNT: usize = 1000;

/// The configuration of one scope.
#[derive(Default)]
pub(super) struct Config {
    pub roots: Vec<PathBuf>,
    /// Every file that git could read under any condition, present or not, with its own settings.
    pub files: BTreeMap<PathBuf, Vec<Setting>>,
}

pub(super) struct EffectiveSetting<'a> {
    pub setting: &'a Setting,
    pub file: &'a Path,
    /// Whether a `gitdir` or `worktree` condition included `file`.
    pub depends_on_location: bool,
}

/// An `include.path` or `includeIf.CONDITION.path` setting.
pub(super) struct Include<'a> {
    pub condition: Option<&'a str>,
    pub target: PathBuf,
}

impl<'a> Include<'a> {
    /// `file` contains `setting`.
    pub(super) fn parse(
        setting: &'a Setting,
        file: &Path,
        paths: &PathExpander,
    ) -> Option<Include<'a>> {
        let target = is_include(setting).then(|| paths.interpolate(setting.path()))?;
        let condition =
            setting.key.strip_prefix("includeif.").and_then(|rest| rest.strip_suffix(".path"));
        Some(Include { condition, target: resolve_include(file, target.first()?) })
    }
}

impl Config {
    pub(super) fn read(roots: Vec<PathBuf>, paths: &PathExpander) -> Result<Config, String> {
        let mut config = Config { roots: roots.clone(), ..Config::default() };
        config.read_files(roots, paths)?;
        Ok(config)
    }

    /// A scope whose `settings` come from no file. Its root has the empty path.
    pub(super) fn from_settings(
        settings: Vec<Setting>,
        paths: &PathExpander,
    ) -> Result<Config, String> {
        let includes = list_includes("".as_ref(), &settings, paths);
        let files = BTreeMap::from([(PathBuf::new(), settings)]);
        let mut config = Config { roots: vec![PathBuf::new()], files };
        config.read_files(includes, paths)?;
        Ok(config)
    }

    /// Reads breadth first, so that each file is visited at its least depth.
    fn read_files(
        &mut self,
        mut pending: Vec<PathBuf>,
        paths: &PathExpander,
    ) -> Result<(), String> {
        for _ in 0..=MAX_INCLUDE_DEPTH {
            for file in std::mem::take(&mut pending) {
                if self.files.contains_key(&file) {
                    continue;
                }
                let text = read_bytes(&file).unwrap_or_default();
                if text.len() as u64 >= MAX_FILE_SIZE || self.files.len() >= MAX_FILE_COUNT {
                    return Err(format!(
                        "cannot read {}: git's configuration is limited to {MAX_FILE_COUNT} files \
                         of less than {MAX_FILE_SIZE} bytes",
                        printable(&file)
                    ));
                }
                let settings = parse_settings(&text);
                pending.extend(list_includes(&file, &settings, paths));
                self.files.insert(file, settings);
            }
        }
        Ok(())
    }

    /// The settings of every file, whether or not it is in effect.
    pub(super) fn settings(&self) -> impl Iterator<Item = &Setting> {
        self.files.values().flatten()
    }

    /// The settings that are in effect under `conditions`, in git's order.
    pub(super) fn resolve(
        &self,
        conditions: &Conditions,
        paths: &PathExpander,
    ) -> Vec<EffectiveSetting<'_>> {
        let open = |path: &Path, depends_on_location| {
            let (file, settings) = self.files.get_key_value(path)?;
            Some((file.as_path(), settings.iter(), depends_on_location))
        };
        let mut stack =
            Vec::from_iter(self.roots.iter().rev().filter_map(|root| open(root, false)));
        // git fails on a cycle of includes. Here it only has to terminate.
        let (mut effective, mut include_count) = (Vec::new(), 0);
        while let Some(&mut (file, ref mut settings, depends_on_location)) = stack.last_mut() {
            let Some(setting) = settings.next() else {
                stack.pop();
                continue;
            };
            let Some(Include { condition, target }) = Include::parse(setting, file, paths) else {
                effective.push(EffectiveSetting { setting, file, depends_on_location });
                continue;
            };
            if include_count < MAX_FILE_COUNT
                && condition.is_none_or(|condition| conditions.is_met(condition, file, paths))
            {
                include_count += 1;
                let is_location = condition.is_some_and(Conditions::is_location_condition);
                stack.extend(open(&target, depends_on_location || is_location));
            }
        }
        effective
    }
}

fn is_include(setting: &Setting) -> bool {
    let is_conditional = setting.section() == "includeif" && setting.name() == "path";
    (setting.key == "include.path" || is_conditional) && !setting.value.is_empty()
}

fn list_includes(file: &Path, settings: &[Setting], paths: &PathExpander) -> Vec<PathBuf> {
    let includes = settings.iter().filter(|setting| is_include(setting));
    let targets = includes.flat_map(|setting| paths.list_interpretations(setting.path()));
    targets.map(|target| resolve_include(file, &target)).filter(|path| path.is_absolute()).collect()
}

/// A relative `target` starts at the directory of `file` as spelled, even if `file` is a symlink.
fn resolve_include(file: &Path, target: &Path) -> PathBuf {
    file.parent().unwrap_or(file).join(target)
}
