//! The configuration that the host's git reads in every repository.

use std::path::{Path, PathBuf};

use super::config::Config;
use super::paths::PathExpander;
use super::shell::{Token, tokenize};
use super::syntax::Setting;
use crate::error::Result;
use crate::path::path_bytes;
use crate::policy::profile::builder::ProfileBuilder;

/// The system file of a git whose prefix is `/usr`. The baseline grants it, unless it shows a
/// credential.
pub(super) const SYSTEM_CONFIG: &str = "/etc/gitconfig";

/// Variables that name a program or a directory of programs, each with an equivalent key.
const PROGRAM_VARIABLES: [(&str, &str); 14] = [
    ("GIT_EDITOR", "core.editor"),
    ("VISUAL", "core.editor"),
    ("EDITOR", "core.editor"),
    ("GIT_SEQUENCE_EDITOR", "sequence.editor"),
    ("GIT_PAGER", "core.pager"),
    ("PAGER", "core.pager"),
    ("GIT_SSH", "core.askpass"),
    ("GIT_ASKPASS", "core.askpass"),
    ("SSH_ASKPASS", "core.askpass"),
    ("GIT_SSH_COMMAND", "core.sshcommand"),
    ("GIT_PROXY_COMMAND", "core.gitproxy"),
    ("GIT_EXTERNAL_DIFF", "diff.external"),
    ("GIT_TEMPLATE_DIR", "init.templatedir"),
    ("GIT_EXEC_PATH", "init.templatedir"),
];

pub(super) struct HostConfig {
    pub paths: PathExpander,
    /// The caller's `PATH`.
    pub search_path: Vec<PathBuf>,
    pub system: Config,
    pub global: Config,
    /// From `GIT_CONFIG_COUNT` and `GIT_CONFIG_PARAMETERS`.
    pub environment: Config,
    /// The files that git reads with another environment, or that another installed git reads.
    inactive: Config,
    variables: Config,
}

impl HostConfig {
    pub(super) fn read(builder: &ProfileBuilder) -> Result<HostConfig> {
        let search_path = std::env::var_os("PATH").unwrap_or_default();
        let search_path = Vec::from_iter(std::env::split_paths(&search_path));
        let paths = PathExpander {
            home: builder.home.real_path.clone(),
            prefixes: find_prefixes(&search_path),
        };
        let get_override = |name| {
            let value = builder.read_variable(name)?;
            Some(Vec::from_iter((!value.is_empty()).then(|| builder.cwd.real_path.join(value))))
        };

        let system_files = paths.prefixes.iter().map(|prefix| match prefix.to_str() {
            Some("/usr") => SYSTEM_CONFIG.into(),
            _ => prefix.join("etc/gitconfig"),
        });
        let system_files = Vec::from_iter(system_files);
        let global_files =
            [builder.expand_path("${xdg_config}/git/config")?, paths.home.join(".gitconfig")];
        let mut system = get_override("GIT_CONFIG_SYSTEM").unwrap_or(system_files[..1].into());
        let global = get_override("GIT_CONFIG_GLOBAL").unwrap_or(global_files.to_vec());
        let mut inactive =
            [&system_files[..], &global_files, &[paths.home.join(".config/git/config")]].concat();
        if builder
            .read_variable("GIT_CONFIG_NOSYSTEM")
            .is_some_and(|value| is_true(&value.to_string_lossy()))
        {
            inactive.append(&mut system);
        }
        inactive.retain(|file| !system.contains(file) && !global.contains(file));

        let variables = PROGRAM_VARIABLES.iter().filter_map(|(name, key)| {
            Some(Setting::new(key.as_bytes(), builder.read_variable(name)?.as_encoded_bytes()))
        });
        let to_error = |message| builder.origin.error(message);
        Ok(HostConfig {
            system: Config::read(system, &paths).map_err(to_error)?,
            global: Config::read(global, &paths).map_err(to_error)?,
            inactive: Config::read(inactive, &paths).map_err(to_error)?,
            environment: Config::from_settings(read_environment(builder), &paths)
                .map_err(to_error)?,
            variables: Config::from_settings(variables.collect(), &paths).map_err(to_error)?,
            paths,
            search_path,
        })
    }

    pub(super) fn scopes(&self) -> [&Config; 5] {
        [&self.system, &self.global, &self.environment, &self.inactive, &self.variables]
    }
}

fn is_true(value: &str) -> bool {
    !matches!(&*value.to_ascii_lowercase(), "" | "0" | "false" | "no" | "off")
}

/// The parent of each directory that has a `git`, and then `/usr`.
fn find_prefixes(search_path: &[PathBuf]) -> Vec<PathBuf> {
    let programs = search_path.iter().map(|directory| directory.join("git"));
    let programs = programs.filter(|program| program.is_absolute() && program.is_file());
    let mut prefixes = Vec::new();
    for program in
        programs.filter_map(|path| path.canonicalize().ok()).chain(["/usr/bin/git".into()])
    {
        let prefix = program.ancestors().nth(2).map(Path::to_owned);
        prefixes.extend(prefix.filter(|prefix| !prefixes.contains(prefix)));
    }
    prefixes
}

fn read_environment(builder: &ProfileBuilder) -> Vec<Setting> {
    let get = |name: &str| builder.read_variable(name).map(PathBuf::from);
    let count = get("GIT_CONFIG_COUNT").and_then(|count| count.to_str()?.trim().parse().ok());
    let pairs = (0..count.unwrap_or(0_usize)).map_while(|index| {
        let key = get(&format!("GIT_CONFIG_KEY_{index}"))?;
        Some(Setting::new(
            path_bytes(&key),
            path_bytes(&get(&format!("GIT_CONFIG_VALUE_{index}"))?),
        ))
    });
    let mut settings = Vec::from_iter(pairs);
    // `git -c` passes its settings to child processes as shell-quoted `key=value` words.
    for token in tokenize(path_bytes(&get("GIT_CONFIG_PARAMETERS").unwrap_or_default()), &|_| None)
    {
        if let Token::Word(word) = token {
            let mut parts = word.splitn(2, |&byte| byte == b'=');
            let key = parts.next().unwrap_or_default();
            settings.push(Setting::new(key, parts.next().unwrap_or(b"true")));
        }
    }
    settings
}
