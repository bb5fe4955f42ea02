//! Denies writes to the programs, hooks and other paths that git's settings name.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::Protector;
use crate::access::Access::Write;
use crate::escape::printable;
use crate::path::{DEV_NULL, is_normalized, path_bytes, path_from_bytes};
use crate::policy::Pattern;
use crate::policy::profile::builder::read_text;
use crate::policy::profile::git::programs::{ProgramFinder, ValueKind, classify_setting};
use crate::policy::profile::git::repository::{has_valid_head, resolve_dot_git};
use crate::policy::profile::git::syntax::Setting;

/// A stand-in for a work tree that a command could add.
const OTHER_WORK_TREE: &str = "/dev/null/work-tree";

/// A word that identifies a hook manager's hooks, and the project files that list what they run.
const HOOK_MANAGERS: [(&str, &str); 3] = [
    ("husky", ".husky"),
    ("pre_commit", ".pre-commit-config.yaml"),
    ("lefthook", "{,.}lefthook{,-local}{,.yml,.yaml,.toml,.json,.jsonc}"),
];

impl Protector<'_, '_> {
    /// Protects what `settings` name. A relative path can start at any of `directories`. Returns a
    /// description of one setting that would name another file in another work tree.
    pub(super) fn protect_named_paths<'s>(
        &mut self,
        settings: impl Iterator<Item = &'s Setting>,
        directories: &[PathBuf],
    ) -> Option<String> {
        let host = self.host;
        let interpret = |value: &Path| {
            let interpretations = host.paths.list_interpretations(value).into_iter();
            interpretations.filter(|path| !path.is_empty() && path != Path::new(DEV_NULL))
        };
        let resolve =
            |value: &Path| {
                Vec::from_iter(interpret(value).flat_map(|path| {
                    Vec::from_iter(directories.iter().map(|base| base.join(&path)))
                }))
            };
        let mut cause = None;
        for setting in settings {
            // git before 2.52 takes `:(optional)/a` for a relative path too.
            let is_relative = || interpret(setting.path()).any(|path| path.is_relative());
            let depends_on_work_tree =
                match classify_setting(setting) {
                    ValueKind::ShellCommand => self
                        .protect_programs(directories, |finder| finder.add_command(&setting.value)),
                    ValueKind::Program => self
                        .protect_programs(directories, |finder| finder.add_program(&setting.value)),
                    ValueKind::HooksDirectory => {
                        for hooks in resolve(setting.path()) {
                            cause = cause.or(self.protect_hooks(&hooks, directories));
                        }
                        is_relative()
                    }
                    ValueKind::TrustedPath => {
                        resolve(setting.path()).iter().for_each(|path| self.deny_write(path));
                        is_relative()
                    }
                    ValueKind::RemoteUrl => {
                        let path = setting.value.strip_prefix(b"file://").unwrap_or(&setting.value);
                        resolve(path_from_bytes(path))
                            .into_iter()
                            .for_each(|path| self.queue_local_remote(path));
                        setting.value.strip_prefix(b"ext::").is_some_and(|command| {
                            self.protect_programs(directories, |finder| finder.add_command(command))
                        })
                    }
                    ValueKind::Other => false,
                };
            if depends_on_work_tree {
                cause = Some(format!("the setting `{}`", printable(&setting.key)));
            }
        }
        cause
    }

    /// A push to a local repository runs that repository's hooks.
    fn queue_local_remote(&mut self, path: PathBuf) {
        for candidate in [path.with_added_extension("git"), path] {
            let Ok(remote) = candidate.canonicalize() else { continue };
            if !self.builder.is_granted_by_user(Write, &remote) {
                continue;
            }
            if has_valid_head(&remote) {
                self.candidates.push((remote, None));
            } else if remote.join(".git").exists() {
                self.candidates.push((resolve_dot_git(&remote), Some(remote)));
            }
        }
    }

    /// Returns whether `scan` would find other files in another work tree.
    fn protect_programs(
        &mut self,
        directories: &[PathBuf],
        scan: impl Fn(&mut ProgramFinder),
    ) -> bool {
        let builder = &*self.builder;
        let lookup = |name: &str| {
            let value = match name {
                "HOME" => builder.home.real_path.clone(),
                "PWD" => return None,
                _ => builder.read_variable(name)?.into(),
            };
            value.is_absolute().then(|| path_bytes(&value).to_vec())
        };
        let [finder, other] = [directories, &[OTHER_WORK_TREE.into()]].map(|directories| {
            let mut finder = ProgramFinder::new(&self.host.paths, &lookup, directories);
            scan(&mut finder);
            finder
        });
        let ProgramFinder { mut files, command_names, .. } = finder;
        let depends_on_work_tree = BTreeSet::from_iter(&files) != BTreeSet::from_iter(&other.files);
        // Every deny slows the broker, so `PATH` is searched only where the command can write.
        let is_writable = |path: &PathBuf| {
            builder.is_granted_by_user(Write, path)
                || path
                    .canonicalize()
                    .is_ok_and(|real_path| builder.is_granted_by_user(Write, &real_path))
        };
        let mut candidates = Vec::new();
        for name in command_names.iter().filter(|name| !path_bytes(name).contains(&0)) {
            let paths =
                self.host.search_path.iter().map(|entry| directories[0].join(entry).join(name));
            candidates.extend(paths.filter(is_writable));
        }
        files.extend(candidates.into_iter().filter(|path| !self.deny_absent_command(path)));
        for file in files {
            if file.metadata().ok().is_none_or(|metadata| metadata.is_file()) {
                self.deny_write(&file);
            }
        }
        depends_on_work_tree
    }

    /// Denies creating `path`, if it is absent and in the work tree, and returns whether it is.
    /// Unlike a literal deny, a pattern lets a directory such as `.venv` be moved or removed.
    fn deny_absent_command(&mut self, path: &Path) -> bool {
        let root = self.layout.root.clone();
        let relative = path.strip_prefix(&root).ok().and_then(Path::to_str);
        let components = Vec::from_iter(relative.iter().flat_map(|text| text.split('/')));
        let is_applicable = relative.is_some_and(|text| !text.contains('*'))
            && is_normalized(path)
            && path.symlink_metadata().is_err()
            && Pattern::new(&components, true).is_ok();
        if is_applicable {
            self.deny_write_matches(&root, &components);
        }
        is_applicable
    }

    /// Returns a description of a hook that runs what a file in the work tree lists.
    pub(super) fn protect_hooks(
        &mut self,
        hooks: &Path,
        directories: &[PathBuf],
    ) -> Option<String> {
        let mut cause = None;
        self.deny_write(hooks);
        // That deny does not cover the target of a symlink in the directory. A pattern finds those
        // at each dispatch, but is too costly to add for every nested repository.
        if self.repository.is_none_or(|repository| directories.contains(&repository.git_directory))
        {
            self.deny_write_matches(hooks, &["*"]);
        }
        let entries = hooks.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        for hook in entries.filter(|hook| hook.extension().is_none_or(|suffix| suffix != "sample"))
        {
            if hook.is_symlink() {
                self.deny_write(&hook);
            }
            let text = read_text(&hook).unwrap_or_default();
            for (_, glob) in HOOK_MANAGERS.iter().filter(|(marker, _)| text.contains(marker)) {
                cause = Some(format!("the hook {}", printable(&hook)));
                directories
                    .iter()
                    .for_each(|directory| self.deny_write_matches(directory, &[glob]));
            }
        }
        // husky's generated hooks run the scripts in the parent of their directory.
        if let Some(parent) = hooks.parent().filter(|_| hooks.ends_with(".husky/_")) {
            self.deny_write(parent);
        }
        cause
    }
}
