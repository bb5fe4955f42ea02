//! Finds the files of cargo's user configuration that a command may read.

use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};

use super::builder::read_text;
use super::credentials::may_contain_credential;

/// Bounds a cycle or a chain of includes.
const MAX_FILE_COUNT: usize = 64;

/// Returns `config` and the files that it includes. cargo fails without a required file, so the
/// result is empty if one of those could contain a credential.
pub(super) fn list_secret_free_files(config: &Path) -> Vec<PathBuf> {
    let mut remaining_count = MAX_FILE_COUNT;
    collect_files(config, &mut remaining_count).unwrap_or_default()
}

fn collect_files(path: &Path, remaining_count: &mut usize) -> Option<Vec<PathBuf>> {
    *remaining_count = remaining_count.checked_sub(1)?;
    let text = read_text(path).filter(|text| !may_contain_credential(text))?;
    let table = DeTable::parse(&text).ok()?.into_inner();
    // An `[env]` table could contain any secret.
    if table.contains_key("env") {
        return None;
    }
    let mut files = vec![path.to_owned()];
    let Some(includes) = table.get("include") else { return Some(files) };
    for include in includes.get_ref().as_array()?.iter() {
        let (relative_path, is_optional) = parse_include(include.get_ref())?;
        match collect_files(&path.parent()?.join(relative_path), remaining_count) {
            Some(included_files) => files.extend(included_files),
            None if is_optional => {}
            None => return None,
        }
    }
    Some(files)
}

/// Parses `"PATH"` or `{ path = "PATH", optional = true }`. cargo accepts only `.toml` files.
fn parse_include<'a>(include: &'a DeValue) -> Option<(&'a str, bool)> {
    let get_field = |name: &str| Some(include.as_table()?.get(name)?.get_ref());
    let path = include.as_str().or_else(|| get_field("path")?.as_str())?;
    let is_optional = get_field("optional").and_then(DeValue::as_bool) == Some(true);
    path.ends_with(".toml").then_some((path, is_optional))
}
