//! Adapts the `node` profile: nvm, and the caches whose paths pnpm and Yarn record in a project.

use std::path::Path;

use super::CacheAlias;
use super::builder::{ProfileBuilder, list_subdirectories};
use crate::access::Access::Read;
use crate::error::Result;
use crate::path::join_nonempty;
use crate::policy::Net;

const PNPM_STORE_VARIABLE: &str = "pnpm_config_store_dir";

pub(super) fn apply_node_profile(builder: &mut ProfileBuilder, net: Net) -> Result<()> {
    let nvm = builder.locate_install_dir("NVM_DIR", "~/.nvm")?;
    builder.set_variable("NVM_DIR", nvm);
    configure_pnpm(builder, net)?;
    configure_yarn(builder, net)
}

/// pnpm refuses to change a `node_modules` that was installed from a store at another path, so the
/// jail's store has the path of the host's wherever that is possible.
fn configure_pnpm(builder: &mut ProfileBuilder, net: Net) -> Result<()> {
    let host_store = [PNPM_STORE_VARIABLE, "PNPM_CONFIG_STORE_DIR"]
        .into_iter()
        .find_map(|name| builder.read_path_variable(name))
        .or_else(|| Some(builder.read_path_variable("PNPM_HOME")?.join("store")));
    let host_store =
        host_store.map_or_else(|| builder.expand_path("${xdg_data}/pnpm/store"), Ok)?;
    let host_spelling = match host_store.strip_prefix(&builder.home.real_path) {
        Ok(rest) => join_nonempty(&builder.home.given, rest),
        Err(_) => host_store.clone(),
    };
    let project_store = builder.expand_path("${project_cache}/node")?;
    let list_versions = |store: &Path| {
        list_subdirectories(store).filter(|version| version.join("files").is_dir()).collect()
    };
    let [host_versions, project_versions]: [Vec<_>; 2] =
        [&*host_store, &project_store].map(list_versions);
    if net.is_offline() && !host_versions.is_empty() && project_versions.is_empty() {
        host_versions.into_iter().for_each(|version| builder.grant(Read, version));
        builder.set_variable(PNPM_STORE_VARIABLE, host_spelling);
        builder.set_variable("pnpm_config_frozen_store", "true");
    } else if !builder.has_user_path_beneath(&host_store)
        && ![&builder.cwd.real_path, &project_store]
            .iter()
            .any(|path| path.starts_with(&host_store))
    {
        builder.findings.cache_aliases.push(CacheAlias {
            variable: PNPM_STORE_VARIABLE.into(),
            host_spelling,
            real_path: host_store,
            target: project_store,
        });
    }
    Ok(())
}

fn configure_yarn(builder: &mut ProfileBuilder, net: Net) -> Result<()> {
    // Only Yarn 1 needs the variable. In later versions it would replace a project's `.yarn/cache`.
    let mut project_directories =
        builder.cwd.real_path.ancestors().take_while(|path| *path != builder.home.real_path);
    if project_directories.any(|directory| directory.join(".yarnrc.yml").exists()) {
        builder.remove("YARN_CACHE_FOLDER=${project_cache}/node/yarn");
    }
    let host_directory = (builder.read_path_variable("YARN_GLOBAL_FOLDER"))
        .or_else(|| Some(builder.read_path_variable("XDG_DATA_HOME")?.join("yarn/berry")));
    let host_directory = host_directory.map_or_else(|| builder.expand_path("~/.yarn/berry"), Ok)?;
    let has_downloads = |directory: &Path| {
        let entries = directory.join("cache").read_dir().into_iter().flatten();
        entries.flatten().any(|entry| entry.path().extension() == Some("zip".as_ref()))
    };
    if net.is_offline()
        && has_downloads(&host_directory)
        && !has_downloads(&builder.expand_path("${project_cache}/node/yarn-global")?)
    {
        builder.grant(Read, host_directory.join("cache"));
        builder.grant(Read, host_directory.join("index"));
        builder.set_variable("YARN_GLOBAL_FOLDER", host_directory);
    }
    Ok(())
}
