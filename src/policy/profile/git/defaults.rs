//! Passes the user's global settings from a frozen policy to files for the jail's git.
//!
//! `GIT_CONFIG_KEY_n` variables override every repository's configuration, but a global file does
//! not. A frozen policy has no files, so it carries both those variables and the files' text.

#[cfg(feature = "landlock")]
use std::{collections::BTreeMap, ffi::OsString, path::Path};

/// The first forwarded key that the files do not replace.
pub(super) const FIRST_OVERRIDE_KEY: &str = "gc.auto";

/// The name of the variable that has the text of the file at `index`.
pub(super) fn format_variable_name(index: usize) -> String {
    format!("PINFOLD_GIT_DEFAULTS_{index}")
}

/// The global file has `index` 0, and includes the others.
pub(super) fn format_file_name(index: usize) -> String {
    format!(".gitconfig.{index}")
}

/// Makes `env` name a global file in `private_directory`, and removes the variables that the file
/// replaces. Returns the path and the text of each file to create.
#[cfg(feature = "landlock")]
pub(crate) fn move_defaults_to_files(
    env: &mut BTreeMap<OsString, OsString>,
    private_directory: Option<&Path>,
) -> Option<Vec<(OsString, OsString)>> {
    let take_text = |index| env.remove(&OsString::from(format_variable_name(index)));
    let texts = Vec::from_iter((0..).map_while(take_text));
    let private_directory = private_directory.filter(|_| !texts.is_empty())?;
    let get_path = |index| private_directory.join(format_file_name(index)).into_os_string();
    let get_variable = |name: &str| env.get(&OsString::from(name));
    get_variable("GIT_CONFIG_GLOBAL").filter(|&value| value == crate::path::DEV_NULL)?;
    let count: usize = get_variable("GIT_CONFIG_COUNT")?.to_str()?.parse().ok()?;
    let mut keys = (0..count).map_while(|index| get_variable(&format!("GIT_CONFIG_KEY_{index}")));
    let default_count = keys.position(|key| key == FIRST_OVERRIDE_KEY)?;
    for index in 0..count.min(env.len()) {
        for prefix in ["GIT_CONFIG_KEY", "GIT_CONFIG_VALUE"] {
            let value = env.remove(&OsString::from(format!("{prefix}_{index}")));
            let name = index.checked_sub(default_count).map(|index| format!("{prefix}_{index}"));
            env.extend(name.map(OsString::from).zip(value));
        }
    }
    env.insert("GIT_CONFIG_COUNT".into(), (count - default_count).to_string().into());
    env.insert("GIT_CONFIG_GLOBAL".into(), get_path(0));
    Some((0..).map(get_path).zip(texts).collect())
}
