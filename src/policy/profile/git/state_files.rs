//! The state files of an unfinished rebase, `am` or cherry-pick, which can name programs that
//! `--continue` runs.

use super::syntax::parse_settings;

/// git runs any other strategy as `git-merge-NAME`, from the work tree if `NAME` has a slash.
const BUILTIN_STRATEGIES: [&str; 6] = ["ort", "recursive", "resolve", "octopus", "ours", "subtree"];

/// The options that `git am` saves for `git apply`. Others can write to arbitrary paths.
const APPLY_OPTIONS: [&str; 9] = [
    "--whitespace=",
    "--ignore-",
    "--directory=",
    "--exclude=",
    "--include=",
    "--reject",
    "-C",
    "-p",
    "-q",
];

pub(super) struct StateFile {
    pub directory: &'static str,
    pub name: &'static str,
    /// Extracts the parts of the file that would make git run a program or write a file.
    pub find_commands: fn(&str) -> Vec<String>,
}

pub(super) const STATE_FILES: [StateFile; 4] = [
    StateFile {
        directory: "rebase-merge",
        name: "git-rebase-todo",
        find_commands: find_exec_lines,
    },
    StateFile { directory: "rebase-merge", name: "strategy", find_commands: find_strategy },
    StateFile { directory: "sequencer", name: "opts", find_commands: find_configured_strategies },
    StateFile { directory: "rebase-apply", name: "apply-opt", find_commands: find_apply_options },
];

fn find_exec_lines(todo: &str) -> Vec<String> {
    let is_exec = |line: &&str| line.starts_with("exec") || line.starts_with('x');
    todo.lines().map(str::trim).filter(is_exec).map(String::from).collect()
}

fn find_strategy(text: &str) -> Vec<String> {
    let name = text.trim_end_matches('\n');
    Vec::from_iter((!BUILTIN_STRATEGIES.contains(&name)).then(|| name.into()))
}

fn find_configured_strategies(text: &str) -> Vec<String> {
    let settings = parse_settings(text.as_bytes()).into_iter();
    let strategies = settings.filter(|setting| setting.key == "options.strategy");
    strategies.flat_map(|setting| find_strategy(&setting.text())).collect()
}

/// Each option in `text` is enclosed in single quotes.
fn find_apply_options(text: &str) -> Vec<String> {
    let is_known = |option: &str| APPLY_OPTIONS.iter().any(|known| option.starts_with(known));
    let options = text.split('\'').map(str::trim);
    options.filter(|option| !option.is_empty() && !is_known(option)).map(String::from).collect()
}
