//! Expands the values of git's `pathname` type: `~`, `~user`, `%(prefix)` and `:(optional)`.

use std::path::{Path, PathBuf};

use nix::unistd::User;

use crate::path::{join_nonempty, path_bytes, path_from_bytes};

pub(super) struct PathExpander {
    pub home: PathBuf,
    /// The installation prefix of each git on the host, in `PATH` order.
    pub prefixes: Vec<PathBuf>,
}

impl PathExpander {
    /// Expands a leading `~`, `~user` or `%(prefix)`, the last once for each installed git.
    pub(super) fn interpolate(&self, value: &Path) -> Vec<PathBuf> {
        let value = path_bytes(value);
        let (first, rest) = value.split_at(value.iter().take_while(|&&byte| byte != b'/').count());
        let rest = path_from_bytes(&rest[rest.iter().take_while(|&&byte| byte == b'/').count()..]);
        let bases = match first {
            b"%(prefix)" if first != value => self.prefixes.clone(),
            b"~" => vec![self.home.clone()],
            [b'~', name @ ..] => Vec::from_iter(find_home(name)),
            _ => return vec![path_from_bytes(value).into()],
        };
        bases.iter().map(|base| join_nonempty(base, rest)).collect()
    }

    /// Every path that some version of git reads `value` as. Before 2.52, `:(optional)` was part of
    /// the file name.
    pub(super) fn list_interpretations(&self, value: &Path) -> Vec<PathBuf> {
        let interpretations = strip_optional(value).into_iter().chain([value]);
        interpretations.flat_map(|interpretation| self.interpolate(interpretation)).collect()
    }

    /// The path that current git reads `value` as, or `None` if it ignores the setting.
    pub(super) fn resolve_optional(&self, value: &Path) -> Option<PathBuf> {
        let optional = strip_optional(value);
        let path = self.interpolate(optional.unwrap_or(value)).into_iter().next()?;
        (optional.is_none() || path.exists()).then_some(path)
    }
}

fn strip_optional(value: &Path) -> Option<&Path> {
    path_bytes(value).strip_prefix(b":(optional)").map(path_from_bytes)
}

fn find_home(user_name: &[u8]) -> Option<PathBuf> {
    Some(User::from_name(str::from_utf8(user_name).ok()?).ok()??.dir)
}
