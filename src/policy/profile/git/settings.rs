//! Forwards the user's settings to the jail's git, without their credentials.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use super::conditions::Conditions;
use super::config::{Config, EffectiveSetting};
use super::defaults::{FIRST_OVERRIDE_KEY, format_variable_name};
use super::global_files::{GlobalFileWriter, append_setting};
use super::host::{HostConfig, SYSTEM_CONFIG};
use super::repository::Repository;
use super::syntax::Setting;
use crate::access::Access::Read;
use crate::error::Result;
use crate::escape::printable;
use crate::hint::{Hint, Remedy};
use crate::path::{normalize_lexically, path_bytes};
use crate::policy::baseline::is_withheld;
use crate::policy::profile::builder::ProfileBuilder;
use crate::policy::profile::credentials;

/// The sections and keys that are forwarded to the jail.
const FORWARDED_KEYS: &[&str] = &[
    "advice",
    "alias",
    "author",
    "color",
    "column",
    "committer",
    "rebase",
    "rerere",
    "stash",
    "status",
    "branch.sort",
    "commit.cleanup",
    "commit.verbose",
    "core.abbrev",
    "core.autocrlf",
    "core.commentchar",
    "core.editor",
    "core.eol",
    "core.pager",
    "core.quotepath",
    "core.safecrlf",
    "core.whitespace",
    "diff.algorithm",
    "diff.colormoved",
    "diff.renames",
    "fetch.prune",
    "filter.lfs.clean",
    "filter.lfs.process",
    "filter.lfs.required",
    "filter.lfs.smudge",
    "init.defaultbranch",
    "log.date",
    "merge.conflictstyle",
    "merge.ff",
    "pull.ff",
    "pull.rebase",
    "push.default",
    "safe.barerepository",
    "safe.directory",
    "tag.sort",
    "user.email",
    "user.name",
    "user.useconfigonly",
];

/// git must read its repository's configuration, so a credential in it cannot be hidden.
pub(super) fn refuse_credentials(
    builder: &ProfileBuilder,
    repository: &Repository,
    config: &Config,
) -> Result<()> {
    for (file, settings) in &config.files {
        let file = normalize_lexically(file);
        if !file.starts_with(&repository.common_directory) || builder.is_named_by_user(&file) {
            continue;
        }
        if let Some(setting) = settings.iter().find(|setting| has_credential(setting)) {
            let message = format!(
                "{} appears to contain a credential, in `{}` under [{}]",
                printable(&file),
                printable(setting.name()),
                printable(setting.section()),
            );
            return Err(builder
                .origin
                .error(message)
                .with_hint("move it to a credential helper")
                .with_hint(Hint::new("or let the command read it", Remedy::Grant(Read, file)))
                .into());
        }
    }
    Ok(())
}

fn has_credential(setting: &Setting) -> bool {
    let (name, value) = (setting.name(), &*setting.text());
    credentials::has_credential_keyword(name)
        || credentials::has_url_credential(&setting.key)
        || credentials::has_url_credential(value)
        || credentials::has_proxy_credential(&format!("{name} {value}"))
        || (matches!(setting.section(), "credential" | "alias")
            && credentials::has_credential_keyword(value))
}

fn is_forwardable(setting: &Setting) -> bool {
    (FORWARDED_KEYS.contains(&setting.section()) || FORWARDED_KEYS.contains(&&*setting.key))
        && !setting.value.starts_with(b"!")
        && !has_credential(setting)
}

/// Sets the variables for the settings that are in effect on the host and that the jail's git would
/// not find by itself.
pub(super) fn forward_settings(
    builder: &mut ProfileBuilder,
    host: &HostConfig,
    repository: Option<&Repository>,
    local: &Config,
) -> Result<()> {
    let scopes = [&host.system, &host.global, local, &host.environment];
    let mut conditions = Conditions::new(builder, repository);
    let resolve =
        |conditions: &Conditions| scopes.map(|scope| scope.resolve(conditions, &host.paths));
    let [system, global, local, environment] =
        resolve(&conditions).map(|scope| scope.into_iter().map(|entry| entry.setting));
    conditions.set_remote_urls(local, system.chain(global).chain(environment));
    let [system, global, local, environment] = resolve(&conditions);

    // On the `landlock` arm, git would fail on a system file that exists and cannot be read.
    let is_system_withheld = is_withheld(SYSTEM_CONFIG.as_ref())
        && !builder.is_granted_by_user(Read, SYSTEM_CONFIG.as_ref());
    // A `gitdir` condition can depend on `PWD` and on symlinks that the jail does not have.
    let is_visible = |entry: &EffectiveSetting| {
        let file = normalize_lexically(entry.file);
        let is_readable = file == Path::new(SYSTEM_CONFIG)
            || builder.is_granted_by_user(Read, &file)
            || repository.is_some_and(|repository| file.starts_with(&repository.common_directory));
        is_readable && !entry.depends_on_location
    };
    let mut defaults = Vec::new();
    add_hidden_settings(&mut defaults, &system, |entry| !is_system_withheld && is_visible(entry));
    let mut files = GlobalFileWriter::new(&host.global, &conditions, &host.paths, is_forwardable)
        .format_files(&defaults);
    add_hidden_settings(&mut defaults, &global, |_| false);
    let mut overrides = Vec::new();
    add_hidden_settings(&mut overrides, &local, is_visible);
    add_hidden_settings(&mut overrides, &environment, |_| false);
    overrides.retain(|setting| {
        let last = local.iter().rfind(|entry| entry.setting.key == setting.key);
        last.is_none_or(|entry| is_forwardable(entry.setting))
    });

    if is_system_withheld {
        builder.set_variable("GIT_CONFIG_NOSYSTEM", "1");
    }
    let mut ignore_files = Vec::new();
    for (key, default) in [
        ("core.excludesfile", "${xdg_config}/git/ignore"),
        ("core.attributesfile", "${xdg_config}/git/attributes"),
    ] {
        let values = global.iter().rev().filter(|entry| entry.setting.key == key);
        let mut paths = values.map(|entry| host.paths.resolve_optional(entry.setting.path()));
        let file = match paths.find_map(|path| path) {
            Some(path) => builder.resolve_anchor_prefix(&builder.cwd.real_path.join(path)),
            None => builder.expand_path(default)?,
        };
        builder.remove(default);
        if file.is_file() && !local.iter().any(|entry| entry.setting.key == key) {
            builder.grant(Read, &file);
            ignore_files.push(Setting::new(key.as_bytes(), path_bytes(&file)));
        }
    }

    defaults.extend(&ignore_files);
    ignore_files.iter().for_each(|setting| append_setting(&mut files[0], setting));
    for (index, text) in files.into_iter().enumerate() {
        builder.set_variable(&format_variable_name(index), OsString::from_vec(text));
    }

    // The variables override every file, so they omit what the current repository sets.
    defaults.retain(|setting| local.iter().all(|entry| entry.setting.key != setting.key));
    // Maintenance runs in the background, where the end of the jail would kill it with locks held.
    let maintenance = [(FIRST_OVERRIDE_KEY, "0"), ("maintenance.auto", "false")]
        .map(|(key, value)| Setting::new(key.as_bytes(), value.as_bytes()));
    let forwarded = Vec::from_iter(defaults.into_iter().chain(&maintenance).chain(overrides));
    builder.set_variable("GIT_CONFIG_COUNT", forwarded.len().to_string());
    for (index, setting) in forwarded.into_iter().enumerate() {
        builder.set_variable(&format!("GIT_CONFIG_KEY_{index}"), &setting.key);
        builder.set_variable(&format!("GIT_CONFIG_VALUE_{index}"), setting.path());
    }
    Ok(())
}

/// Appends the forwardable `entries` that the jail's git cannot read. One that it can read removes
/// the earlier values of its key.
fn add_hidden_settings<'a>(
    hidden: &mut Vec<&'a Setting>,
    entries: &[EffectiveSetting<'a>],
    is_visible: impl Fn(&EffectiveSetting) -> bool,
) {
    for entry in entries.iter().filter(|entry| is_forwardable(entry.setting)) {
        if is_visible(entry) {
            hidden.retain(|setting| setting.key != entry.setting.key);
        } else {
            hidden.push(entry.setting);
        }
    }
}
