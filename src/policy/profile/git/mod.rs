//! Adapts the git profile to the repository and to the user's configuration.

mod allow_list;
mod conditions;
mod config;
mod contents;
mod defaults;
mod global_files;
mod head;
mod host;
mod layout;
mod nested;
#[cfg(feature = "landlock")]
mod operations;
mod paths;
mod programs;
mod protection;
mod remotes;
mod repository;
mod settings;
mod shell;
mod state_files;
mod syntax;
mod wildmatch;

use std::path::{Path, PathBuf};

use self::config::Config;
pub(crate) use self::contents::{
    FileChange, FileSnapshot, check_config_removal, read_checked_file,
};
#[cfg(feature = "landlock")]
pub(crate) use self::defaults::move_defaults_to_files;
use self::host::HostConfig;
pub(crate) use self::layout::{CheckedFile, GitLayout, GitRole, has_name};
#[cfg(feature = "landlock")]
pub(crate) use self::operations::{OperationSnapshot, QuarantineSpec, generate_quarantine_name};
pub(crate) use self::repository::read_linked_work_tree;
use self::repository::{Repository, list_inner_git_directories, list_object_directories};
use super::Profile;
use super::builder::ProfileBuilder;
use crate::access::Access::{self, Read, Write};
use crate::error::Result;

pub(super) fn apply_git_profile(builder: &mut ProfileBuilder) -> Result<()> {
    let host = HostConfig::read(builder)?;
    let repository = Repository::find(&builder.cwd.real_path);
    let layout = protection::protect_repositories(builder, &host, repository.as_ref())?;
    builder.findings.git_layout = Some(layout);

    let mut local = Config::default();
    if let Some(repository) = &repository {
        local = read_local_config(
            builder,
            &host,
            &repository.common_directory,
            &repository.git_directory,
        )?;
        // With part of the work tree hidden, git would commit the rest as deleted.
        if builder.is_granted_by_user(Read, repository.root()) {
            grant_repository(builder, &host, repository)?;
        }
    }
    settings::forward_settings(builder, &host, repository.as_ref(), &local)
}

fn read_local_config(
    builder: &ProfileBuilder,
    host: &HostConfig,
    common_directory: &Path,
    git_directory: &Path,
) -> Result<Config> {
    let files = vec![common_directory.join("config"), git_directory.join("config.worktree")];
    Ok(Config::read(files, &host.paths).map_err(|message| builder.origin.error(message))?)
}

/// Grants the common directory if it is verified, and reports the other directories that git needs.
/// Their paths come from files that an earlier command could have written, so only the user may
/// grant them.
fn grant_repository(
    builder: &mut ProfileBuilder,
    host: &HostConfig,
    repository: &Repository,
) -> Result<()> {
    let common_directory = &repository.common_directory;
    let access =
        if builder.is_granted_by_user(Write, &builder.cwd.real_path) { Write } else { Read };
    if !repository.is_verified && !builder.is_granted_by_user(Read, common_directory) {
        report_missing_grant(builder, access, common_directory.clone());
        return Ok(());
    }
    if repository.is_verified && !builder.is_granted_by_user(access, common_directory) {
        builder.grant(access, common_directory);
    }
    let mut required = vec![(access, repository.ref_directory.clone())];
    for git_directory in
        list_inner_git_directories(common_directory).iter().chain([common_directory])
    {
        let config = read_local_config(builder, host, git_directory, git_directory)?;
        settings::refuse_credentials(builder, repository, &config)?;
        required
            .extend(list_object_directories(git_directory).into_iter().map(|path| (Read, path)));
    }
    for (access, path) in required {
        if !path.starts_with(common_directory) && !builder.is_granted_by_user(Read, &path) {
            report_missing_grant(builder, access, path);
        }
    }
    Ok(())
}

fn report_missing_grant(builder: &mut ProfileBuilder, access: Access, path: PathBuf) {
    builder.findings.missing_grants.push((Profile::Git, access, path));
}
