//! Adapts a profile's entries to the host.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::ProfileFindings;
use crate::access::Access;
use crate::error::Result;
use crate::path::{join_nonempty, normalize_lexically, open_path_fd};
use crate::policy::anchors::{Anchor, Anchors};
use crate::policy::{Deny, Entry, Key, Origin};

pub(super) const MAX_FILE_SIZE: u64 = 16 << 20;

pub(super) struct ProfileBuilder<'a> {
    pub entries: Vec<Entry>,
    /// Denies that policy text cannot express.
    pub denies: Vec<Deny>,
    pub findings: ProfileFindings,
    pub origin: Origin,
    pub cwd: &'a Anchor,
    pub home: &'a Anchor,
    anchors: &'a Anchors,
    user_entries: &'a [Entry],
}

impl<'a> ProfileBuilder<'a> {
    pub(super) fn new(
        name: &Path,
        entries: Vec<Entry>,
        anchors: &'a Anchors,
        user_entries: &'a [Entry],
    ) -> Result<ProfileBuilder<'a>> {
        let origin = Origin { file: Some(name.into()), line: None };
        let cwd = anchors.cwd.as_ref().map_err(|reason| origin.error(reason))?;
        let home = anchors.home.as_ref().map_err(|reason| origin.error(reason))?;
        let (denies, findings) = Default::default();
        Ok(ProfileBuilder { entries, denies, findings, origin, cwd, home, anchors, user_entries })
    }

    /// The absolute path that the policy path `text` expands to.
    pub(super) fn expand_path(&self, text: &str) -> Result<PathBuf> {
        Ok(self.anchors.absolute(text.as_ref()).map_err(|reason| self.origin.error(reason))?)
    }

    /// The absolute path in one of the caller's variables.
    pub(super) fn read_path_variable(&self, name: &str) -> Option<PathBuf> {
        let path = std::env::split_paths(&self.read_variable(name)?).next()?;
        path.is_absolute().then(|| self.resolve_anchor_prefix(&path))
    }

    /// The value of one of the caller's variables, unless the engine has set another home: the
    /// process's variables describe only its own.
    pub(super) fn read_variable(&self, name: &str) -> Option<OsString> {
        let is_own_home = std::env::var_os("HOME").is_none_or(|home| self.home.given == home);
        std::env::var_os(name).filter(|_| is_own_home)
    }

    /// Replaces a leading anchor in `path` with its real path, and resolves no other symlink.
    pub(super) fn resolve_anchor_prefix(&self, path: &Path) -> PathBuf {
        let path = normalize_lexically(path);
        let rebase = |anchor: &Anchor| {
            Some(join_nonempty(&anchor.real_path, path.strip_prefix(&anchor.given).ok()?))
        };
        rebase(self.cwd).or_else(|| rebase(self.home)).unwrap_or(path)
    }

    /// Converts `path` to policy syntax. A variable keeps a `*` in an anchor's name literal.
    fn to_policy_path(&self, path: &Path) -> PathBuf {
        let rebase = |variable: &str, anchor: &Anchor| {
            Some(join_nonempty(variable.as_ref(), path.strip_prefix(&anchor.real_path).ok()?))
        };
        rebase("${cwd}", self.cwd).or_else(|| rebase("${home}", self.home)).unwrap_or(path.into())
    }

    fn add(&mut self, key: Key, text: impl Into<OsString>) {
        self.entries.push(Entry { key, text: text.into(), origin: self.origin.clone() });
    }

    /// Grants `path`, unless policy syntax would interpret it as a pattern.
    pub(super) fn grant(&mut self, access: Access, path: impl AsRef<Path>) {
        let text = self.to_policy_path(path.as_ref());
        if is_literal(&text) {
            self.add(Key::Grant(access), text);
        }
    }

    pub(super) fn deny(&mut self, path: impl AsRef<Path>) {
        self.add(Key::Deny, self.to_policy_path(path.as_ref()));
    }

    /// Denies writes to `path`, which is never a pattern and need not be Unicode.
    pub(super) fn deny_write(&mut self, path: &Path) {
        self.denies.push(Deny::new(true, path.into(), None));
    }

    /// Sets an environment variable, overriding the profile file's value.
    pub(super) fn set_variable(&mut self, name: &str, value: impl Into<OsString>) {
        let mut text = OsString::from(format!("{name}="));
        text.push(value.into());
        self.add(Key::Env, text);
    }

    pub(super) fn remove(&mut self, text: &str) {
        self.entries.retain(|entry| entry.text != text);
    }

    /// Replaces the prefix `from` with `to` in the profile file's paths.
    pub(super) fn relocate(&mut self, from: &str, to: &Path) {
        let to = self.to_policy_path(to);
        self.entries.retain_mut(|entry| {
            let Ok(rest) = Path::new(&entry.text).strip_prefix(from) else { return true };
            entry.text = join_nonempty(&to, rest).into();
            is_literal(&to) || !matches!(entry.key, Key::Grant(_))
        });
    }

    /// Returns the directory in the variable `name`, or else `default`, and relocates entries to it.
    pub(super) fn locate_install_dir(&mut self, name: &str, default: &str) -> Result<PathBuf> {
        let Some(dir) = self.read_path_variable(name) else { return self.expand_path(default) };
        self.relocate(default, &dir);
        Ok(dir)
    }

    /// The paths in the user's entries, each with its key.
    fn user_paths(&self) -> impl Iterator<Item = (Key, PathBuf)> {
        self.user_entries.iter().filter(|entry| entry.key != Key::Env).filter_map(|entry| {
            let path = normalize_lexically(&self.anchors.absolute(entry.text.as_ref()).ok()?);
            Some((entry.key, if path.ends_with("**") { path.parent()?.into() } else { path }))
        })
    }

    /// Whether one of the user's grants gives `access` to all of `path`.
    pub(super) fn is_granted_by_user(&self, access: Access, path: &Path) -> bool {
        self.user_paths().any(|(key, granted)| {
            matches!(key, Key::Grant(granted_access) if granted_access.granted_rights(true).contains(access.required_right()))
                && path.starts_with(granted)
        })
    }

    pub(super) fn list_user_grants(&self) -> impl Iterator<Item = PathBuf> {
        self.user_paths().filter(|(key, _)| matches!(key, Key::Grant(_))).map(|(_, path)| path)
    }

    /// Whether one of the user's entries names `directory` or a descendant of it.
    pub(super) fn has_user_path_beneath(&self, directory: &Path) -> bool {
        self.user_paths().any(|(_, path)| path.starts_with(directory))
    }

    /// Whether the user has granted or denied exactly `path`.
    pub(super) fn is_named_by_user(&self, path: &Path) -> bool {
        self.user_paths().any(|(key, user_path)| {
            !matches!(key, Key::DenyWrite | Key::Except) && user_path == path
        })
    }
}

fn is_literal(text: &Path) -> bool {
    text.to_str().is_some_and(|text| !text.contains('*') && !text.contains("/${"))
}

/// The text of a regular file. A command may have left a FIFO or a huge file in its place.
pub(in crate::policy) fn read_text(path: &Path) -> Option<String> {
    read_bytes(path).map(String::from_utf8_lossy_owned)
}

/// At most [`MAX_FILE_SIZE`] bytes of a regular file.
pub(super) fn read_bytes(path: &Path) -> Option<Vec<u8>> {
    let size = path.metadata().ok().filter(|metadata| metadata.is_file())?.len();
    let flags = (OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32;
    let file = File::options().read(true).custom_flags(flags).open(path).ok()?;
    let mut bytes = Vec::with_capacity(size.min(MAX_FILE_SIZE) as usize + 1);
    file.take(MAX_FILE_SIZE).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// Lists the subdirectories of `dir`, or none if any component of `dir` is a symlink.
pub(super) fn list_subdirectories(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = open_path_fd(dir).ok().and_then(|_| dir.read_dir().ok()).into_iter().flatten();
    entries
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|file_type| file_type.is_dir()))
        .map(|entry| entry.path())
}
