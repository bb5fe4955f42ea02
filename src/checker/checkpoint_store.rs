//! The location of the user's checkpoint store, and the deny that protects it from commands and
//! guards.

use std::path::{Path, PathBuf};

use crate::policy::Deny;

/// `$XDG_STATE_HOME/pinfold/checkpoints`.
pub(crate) fn locate_user_store() -> Option<PathBuf> {
    let configured = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let default = || std::env::home_dir().map(|home| home.join(".local/state"));
    let state_home = configured.filter(|path| path.is_absolute()).or_else(default)?;
    state_home.is_absolute().then(|| state_home.join("pinfold/checkpoints"))
}

/// Creates the store at `path` and its missing ancestors, accessible only to their owner.
#[cfg(feature = "landlock")]
pub(crate) fn create_store_directory(path: &Path) -> std::io::Result<()> {
    use std::os::unix::fs::DirBuilderExt;
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

impl Deny {
    /// The denies for the user's store and for `other_store`. They apply to an absent store too: a
    /// command could forge a checkpoint there, and another run could create it at any time.
    pub(crate) fn for_checkpoint_stores(other_store: Option<&Path>) -> Vec<Deny> {
        let user_store = locate_user_store().filter(|path| Some(&**path) != other_store);
        let create_deny = |path: &Path| Deny {
            is_checkpoint_store: true,
            ..Deny::for_sandbox_file("the checkpoint store", false, path)
        };
        user_store.as_deref().into_iter().chain(other_store).map(create_deny).collect()
    }
}
