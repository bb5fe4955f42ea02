//! Which directories `--explain` and `--learn` grant in place of the files in them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::access::Access;
use crate::policy::Grants;

/// With this many grants beneath it, a directory replaces them.
const MIN_DESCENDANTS_TO_GROUP: usize = 7;
/// With this many granted entries, a directory that has few others replaces them.
const MIN_ENTRIES_TO_GROUP: usize = 3;

/// The last components of directories that exist to hold credentials.
const CREDENTIAL_DIRECTORIES: [&str; 12] = [
    ".aws",
    ".azure",
    ".config/gcloud",
    ".config/gh",
    ".docker",
    ".gnupg",
    ".kube",
    ".mozilla",
    ".password-store",
    ".pki",
    ".ssh",
    "share/keyrings",
];
const CREDENTIAL_FILES: [&str; 10] = [
    ".credentials.json",
    ".env",
    ".git-credentials",
    ".netrc",
    ".npmrc",
    ".pypirc",
    "auth.json",
    "credentials",
    "credentials.json",
    "credentials.toml",
];

/// Classifies directories by what a grant on them would expose.
pub(super) struct Breadth {
    cwd: PathBuf,
    /// The directories that hold the credentials of many programs.
    credential_roots: Vec<PathBuf>,
    /// The directories that hold the unrelated files of many programs.
    shared_roots: Vec<PathBuf>,
}

impl Breadth {
    pub(super) fn new(grants: &Grants) -> Breadth {
        let expand = |texts: &[&str]| -> Vec<PathBuf> {
            texts.iter().flat_map(|text| grants.anchors().absolute(text.as_ref())).collect()
        };
        Breadth {
            cwd: expand(&["."]).pop().unwrap_or_default(),
            credential_roots: expand(&["/etc", "~", "${xdg_config}", "${xdg_data}"]),
            shared_roots: expand(&[
                "${xdg_cache}",
                "${project_cache}",
                "${tmp}",
                "~/.local/state",
                "/dev/shm",
                "/run/user",
                "/var/lib",
                "/var/tmp",
            ]),
        }
    }

    /// Whether `path` is never suggested or learned: the home directory, a directory of
    /// credentials, or an ancestor of the former.
    pub(super) fn is_too_broad(&self, path: &Path) -> bool {
        self.credential_roots.iter().any(|root| root.starts_with(path))
            || is_credential_directory(path)
    }

    /// Whether `path` is too broad, or holds the unrelated files of many programs.
    pub(super) fn is_shared(&self, path: &Path) -> bool {
        self.is_too_broad(path) || self.shared_roots.iter().any(|root| root.starts_with(path))
    }

    /// Whether `directory` may be granted although the command needed only files in it.
    fn is_groupable(&self, directory: &Path) -> bool {
        !self.is_too_broad(directory)
            && (directory.starts_with(&self.cwd) && !self.is_too_broad(&self.cwd)
                || (directory.components().count() > 2
                    && !self.cwd.starts_with(directory)
                    && !self.is_shared(directory)
                    && !directory.ancestors().any(is_credential_directory)
                    && list_credentials(directory).is_empty()))
    }

    /// Replaces `paths`, which need `access`, by fewer that cover them. `may_grant` must accept each
    /// directory that is introduced.
    pub(super) fn group_paths(
        &self,
        access: Access,
        paths: impl IntoIterator<Item = PathBuf>,
        may_grant: impl Fn(&Path) -> bool,
    ) -> BTreeSet<PathBuf> {
        let mut sorted = Vec::from_iter(BTreeSet::from_iter(paths));
        sorted.dedup_by(|path, previous| path.starts_with(previous));
        let mut paths = BTreeSet::from_iter(sorted.iter().cloned());
        if !matches!(access, Access::Read | Access::Write) {
            return paths;
        }
        let directories =
            BTreeSet::from_iter(sorted.iter().flat_map(|path| path.ancestors().skip(1)));
        // A directory sorts before its descendants, so they are grouped first.
        for directory in directories.into_iter().rev() {
            let members =
                Vec::from_iter(list_descendants(&paths, directory).take(MIN_DESCENDANTS_TO_GROUP));
            if is_worth_grouping(access, directory, &members)
                && self.is_groupable(directory)
                && may_grant(directory)
            {
                let members = Vec::from_iter(list_descendants(&paths, directory).cloned());
                members.iter().for_each(|member| _ = paths.remove(member));
                paths.insert(directory.to_owned());
            }
        }
        paths
    }
}

fn is_worth_grouping(access: Access, directory: &Path, members: &[&PathBuf]) -> bool {
    let granted_count = members.iter().filter(|path| path.parent() == Some(directory)).count();
    let max_entry_count = if access == Access::Read { 2 * granted_count } else { granted_count };
    let has_few_entries =
        || directory.read_dir().is_ok_and(|mut entries| entries.nth(max_entry_count).is_none());
    members.len() >= MIN_DESCENDANTS_TO_GROUP
        || (granted_count >= MIN_ENTRIES_TO_GROUP && has_few_entries())
}

/// The elements of `paths` that are `directory` or are beneath it.
pub(super) fn list_descendants<'a>(
    paths: &'a BTreeSet<PathBuf>,
    directory: &'a Path,
) -> impl Iterator<Item = &'a PathBuf> {
    paths.range(directory.to_owned()..).take_while(move |path| path.starts_with(directory))
}

/// The element of `paths` that is `path` or its outermost ancestor.
pub(super) fn find_ancestor<'a>(paths: &BTreeSet<PathBuf>, path: &'a Path) -> Option<&'a Path> {
    path.ancestors().filter(|ancestor| paths.contains(*ancestor)).last()
}

fn is_credential_directory(path: &Path) -> bool {
    CREDENTIAL_DIRECTORIES.iter().any(|suffix| path.ends_with(suffix))
}

/// Whether the name of `path` is that of a file or directory of credentials.
pub(super) fn is_credential(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_template = |suffix| matches!(suffix, "example" | "sample" | "template");
    name.strip_prefix(".env.").is_some_and(|suffix| !is_template(suffix))
        || CREDENTIAL_FILES.contains(&&*name)
        || is_credential_directory(path)
}

/// The entries of `directory` that hold credentials.
pub(super) fn list_credentials(directory: &Path) -> Vec<PathBuf> {
    let entries = directory.read_dir().into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| is_credential(path)).collect()
}
