//! Denies writes to everything that the host's git would later run or read as configuration. Any
//! file may add a deny here, even one that a command wrote, because a deny only narrows the policy.

mod named_paths;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::config::Config;
use super::host::HostConfig;
use super::layout::{GitLayout, WorkTreeDependency};
use super::nested::{find_repository_markers, is_admissible};
use super::repository::{
    Repository, has_valid_head, list_inner_git_directories, read_linked_work_tree, read_path_file,
    resolve_dot_git,
};
use crate::access::Access::{Read, Write};
use crate::error::Result;
use crate::path::{
    DEV_NULL, PATH_MAX, has_no_symlinks, is_normalized, path_bytes, split_components,
};
use crate::policy::profile::builder::{ProfileBuilder, list_subdirectories};
use crate::policy::{Deny, Key, Pattern};

const NAME_MAX: usize = 255;

/// The main worktree's own files in the common directory.
const MAIN_WORKTREE_FILES: [&str; 13] = [
    "HEAD",
    "index",
    "info/sparse-checkout",
    "logs/HEAD",
    "modules",
    "rebase-apply",
    "rebase-merge",
    "sequencer",
    "refs/bisect",
    "refs/rewritten",
    "refs/worktree",
    "AUTO_MERGE",
    "SQUASH_MSG",
];
const MAIN_WORKTREE_GLOB: &str = "{*_HEAD,MERGE_*,BISECT_*,sharedindex.*}";

struct Protector<'a, 'b> {
    builder: &'a mut ProfileBuilder<'b>,
    host: &'a HostConfig,
    repository: Option<&'a Repository>,
    /// The profile's paths beneath `.git`, which apply to every git directory.
    protected_entries: Vec<PathBuf>,
    denied: BTreeSet<PathBuf>,
    /// The denied configuration files that a checked replacement may change.
    replaceable: BTreeSet<PathBuf>,
    /// Git directories to protect, each with a work tree that refers to it.
    pending: Vec<(PathBuf, Option<PathBuf>)>,
    /// The same, to protect only if a command could not have created them.
    candidates: Vec<(PathBuf, Option<PathBuf>)>,
    layout: GitLayout,
}

pub(super) fn protect_repositories(
    builder: &mut ProfileBuilder,
    host: &HostConfig,
    repository: Option<&Repository>,
) -> Result<GitLayout> {
    let template = builder.entries.extract_if(.., |entry| entry.key == Key::DenyWrite);
    let template =
        template.filter_map(|entry| Some(Path::new(&entry.text).strip_prefix(".git").ok()?.into()));
    let protected_entries = template.collect();
    let layout = create_layout(builder, repository);
    let (denied, replaceable, pending, candidates) = Default::default();
    let mut protector = Protector {
        builder,
        host,
        repository,
        protected_entries,
        denied,
        replaceable,
        pending,
        candidates,
        layout,
    };

    protector.protect_work_tree();
    if let Some(repository) = repository.filter(|repository| repository.is_linked()) {
        protector.protect_other_worktrees(repository);
    }
    host.scopes().into_iter().for_each(|config| protector.protect_config_files(config));
    let host_settings = host.scopes().into_iter().flat_map(Config::settings);
    let root = protector.layout.root.clone();
    protector.layout.host_dependency = protector.protect_named_paths(host_settings, &[root]);

    let mut visited = BTreeSet::new();
    loop {
        // Whether a candidate is admissible depends on the repositories that are protected.
        let is_candidate = protector.pending.is_empty();
        let next = protector.pending.pop().or_else(|| protector.candidates.pop());
        let Some((git_directory, work_tree)) = next else { return Ok(protector.layout) };
        let git_directory = git_directory.canonicalize().unwrap_or(git_directory);
        if is_candidate {
            protector.examine_candidate(git_directory, work_tree);
        } else if visited.insert((git_directory.clone(), work_tree.clone())) {
            protector.protect_git_directory(&git_directory, work_tree)?;
        }
    }
}

fn create_layout(builder: &ProfileBuilder, repository: Option<&Repository>) -> GitLayout {
    // A home that is a repository is too large to search, unless it is granted.
    let root = repository.map(Repository::root);
    let root = root.filter(|root| builder.is_granted_by_user(Read, root));
    let root = root.unwrap_or(&builder.cwd.real_path);
    GitLayout {
        root: root.into(),
        git_directory: repository.map_or(root.join(".git"), |own| own.git_directory.clone()),
        common_directory: repository.map_or(root.join(".git"), |own| own.common_directory.clone()),
        has_repository: repository.is_some(),
        ..GitLayout::default()
    }
}

impl Protector<'_, '_> {
    /// Denies writes to `path`, which is literal, unless another deny already covers it.
    fn deny_write(&mut self, path: &Path) {
        let is_valid = path_bytes(path).len() < PATH_MAX
            && split_components(path_bytes(path)).all(|name| name.len() <= NAME_MAX);
        if is_valid && path.is_absolute() && path != Path::new(DEV_NULL) && !self.is_denied(path) {
            self.denied.insert(path.into());
            self.builder.deny_write(path);
        }
    }

    /// Denies writes to a git directory's configuration file, except for a checked replacement.
    fn deny_config(&mut self, path: &Path) {
        if !is_normalized(path) || !has_no_symlinks(path) {
            self.deny_write(path);
        } else if !self.is_denied(path) {
            self.denied.insert(path.into());
            self.replaceable.insert(path.into());
            let deny = Deny::new(true, path.into(), None);
            self.builder.denies.push(Deny { allows_checked_config: true, ..deny });
        }
    }

    fn is_denied(&self, path: &Path) -> bool {
        let is_beneath_deny = path.ancestors().any(|ancestor| self.denied.contains(ancestor));
        self.denied.contains(path)
            || (is_beneath_deny && is_normalized(path) && has_no_symlinks(path))
    }

    fn deny_write_matches(&mut self, directory: &Path, components: &[&str]) {
        let pattern = Pattern::new(components, true).expect("the profile's patterns are valid");
        if self.denied.insert(directory.join(pattern.text())) {
            self.builder.denies.push(Deny::new(true, directory.into(), Some(pattern)));
        }
    }

    /// Queues the repositories in the work tree and in its ancestors.
    fn protect_work_tree(&mut self) {
        let (cwd, root) = (self.builder.cwd.real_path.clone(), self.layout.root.clone());
        let exempt = self
            .repository
            .iter()
            .flat_map(|repository| [&*repository.common_directory, &repository.ref_directory]);
        let markers = find_repository_markers(&root, &Vec::from_iter(exempt));
        // If `.git` is made invalid, git treats a directory that has a `HEAD` as a bare repository.
        self.deny_write(&root.join("HEAD"));

        let outer_markers = cwd.ancestors().flat_map(|path| [path.join(".git"), path.join("HEAD")]);
        for marker in outer_markers.chain(markers).filter(|path| path.symlink_metadata().is_ok()) {
            let Some(directory) = marker.parent() else { continue };
            let (git_directory, work_tree) = match marker.ends_with(".git") {
                true => (resolve_dot_git(directory), Some(directory.into())),
                false if self.layout.is_git_directory(directory, None) == Ok(false) => continue,
                false => (directory.into(), None),
            };
            let is_enclosing = cwd.starts_with(directory) && has_valid_head(&git_directory);
            let queue = if is_enclosing { &mut self.pending } else { &mut self.candidates };
            queue.push((git_directory, work_tree));
        }
        if let Some(git_directory) = self.builder.read_variable("GIT_DIR") {
            let work_tree = self.builder.read_variable("GIT_WORK_TREE").unwrap_or_default();
            self.pending.push((cwd.join(git_directory), Some(cwd.join(work_tree))));
        }
    }

    fn examine_candidate(&mut self, git_directory: PathBuf, work_tree: Option<PathBuf>) {
        // A worktree that was in a jail's temporary directory no longer exists.
        let is_writable =
            |path: &Path| self.builder.is_granted_by_user(Write, path) || !path.exists();
        if is_admissible(&self.layout, &git_directory, work_tree.as_deref(), &is_writable) {
            self.queue_inner_directories(&git_directory);
            return;
        }
        if read_linked_work_tree(&git_directory).is_some_and(|path| !is_writable(&path))
            && !self.layout.git_directory.starts_with(&git_directory)
        {
            self.deny_write(&git_directory);
        }
        work_tree.iter().for_each(|work_tree| self.protect_dot_git(work_tree));
        self.pending.push((git_directory, work_tree));
    }

    fn queue_inner_directories(&mut self, git_directory: &Path) {
        let inner = list_inner_git_directories(git_directory);
        self.candidates.extend(inner.into_iter().map(|directory| (directory, None)));
    }

    /// A `.git` that is a file, a symlink or absent could be pointed at any directory.
    fn protect_dot_git(&mut self, work_tree: &Path) {
        let dot_git = work_tree.join(".git");
        // A deny also covers the symlinks that it passes through, but not their other contents.
        self.deny_write(&if has_valid_head(&dot_git) { dot_git.join("hooks") } else { dot_git });
    }

    /// From a linked worktree, protects the files of the main worktree and of the other linked ones.
    fn protect_other_worktrees(&mut self, repository: &Repository) {
        let own_name = repository.git_directory.file_name();
        for shared in [&repository.common_directory, &repository.ref_directory] {
            for name in MAIN_WORKTREE_FILES {
                self.deny_write(&shared.join(name));
            }
            self.deny_write_matches(shared, &[MAIN_WORKTREE_GLOB]);
            let worktrees = shared.join("worktrees");
            for other in list_subdirectories(&worktrees).filter(|path| path.file_name() != own_name)
            {
                let work_tree = read_linked_work_tree(&other);
                if work_tree.as_ref().is_some_and(|path| path.starts_with(repository.root())) {
                    continue;
                }
                self.deny_write(&other);
                // Worktrees are often stored inside a bare repository.
                if let Some(work_tree) = work_tree
                    && work_tree.starts_with(shared)
                    && !repository.root().starts_with(&work_tree)
                {
                    self.builder.deny(work_tree);
                }
            }
        }
        self.deny_write(&repository.git_directory.join("gitdir"));
    }

    fn protect_git_directory(
        &mut self,
        git_directory: &Path,
        work_tree: Option<PathBuf>,
    ) -> Result<()> {
        let own_directory = self.repository.map(|repository| &*repository.git_directory);
        let is_own = own_directory == Some(git_directory);
        for entry in self.protected_entries.clone() {
            let path = git_directory.join(&entry);
            if entry.with_extension("") == Path::new("config") {
                self.deny_config(&path);
            } else if !own_directory.is_some_and(|own_directory| own_directory.starts_with(&path)) {
                self.deny_write(&path);
            }
        }
        if !has_valid_head(git_directory) {
            return Ok(());
        }
        self.queue_inner_directories(git_directory);

        let mut common_directories = Vec::new();
        if let Some(path) = read_path_file(&git_directory.join("commondir"), b"") {
            let path = git_directory.join(path);
            common_directories.push(path.canonicalize().unwrap_or(path));
        }
        common_directories.extend(
            self.repository
                .filter(|_| is_own)
                .map(|repository| repository.common_directory.clone()),
        );
        common_directories.retain(|directory| directory != git_directory);
        self.pending.extend(common_directories.iter().map(|directory| (directory.clone(), None)));
        if common_directories.is_empty() {
            common_directories.push(git_directory.into());
        }
        let files = common_directories.iter().map(|directory| directory.join("config"));
        let files = Vec::from_iter(files.chain([git_directory.join("config.worktree")]));
        files.iter().for_each(|file| self.deny_config(file));
        let config = Config::read(files, &self.host.paths)
            .map_err(|message| self.builder.origin.error(message))?;
        self.protect_config_files(&config);

        let configured = config.settings().filter(|setting| setting.key == "core.worktree");
        let configured = configured.map(|setting| git_directory.join(setting.path()));
        let main_work_tree = git_directory.parent().filter(|_| git_directory.ends_with(".git"));
        let work_trees = (work_tree.into_iter().chain(main_work_tree.map(Path::to_owned)))
            .chain(read_linked_work_tree(git_directory))
            .chain(configured)
            .map(|path| path.canonicalize().unwrap_or(path));
        let mut directories = Vec::from_iter(BTreeSet::from_iter(work_trees));
        for work_tree in &directories {
            self.protect_dot_git(work_tree);
            let submodules = config
                .settings()
                .filter(|setting| setting.section() == "submodule" && setting.name() == "gitdir");
            self.pending.extend(submodules.map(|setting| (work_tree.join(setting.path()), None)));
        }
        // The hooks that a push triggers run in the git directory, also if there is a work tree.
        directories.push(git_directory.into());
        let mut cause = None;
        for common_directory in &common_directories {
            cause = cause.or(self.protect_hooks(&common_directory.join("hooks"), &directories));
        }
        let host_settings = self.host.scopes().into_iter().flat_map(Config::settings);
        let settings = host_settings.chain(config.settings());
        if let Some(cause) = self.protect_named_paths(settings, &directories).or(cause) {
            let git_directory = git_directory.into();
            self.layout.dependencies.push(WorkTreeDependency { git_directory, cause });
        }
        Ok(())
    }

    fn protect_config_files(&mut self, config: &Config) {
        for file in config.files.keys().filter(|file| *file != Path::new(DEV_NULL)) {
            self.deny_write(file);
            // git writes the lock file, and then renames it over the original.
            if file.is_file() && !self.replaceable.contains(file) {
                self.deny_write(&file.with_added_extension("lock"));
            }
        }
    }
}
