//! Finds the files that git would run because a setting names them.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::paths::PathExpander;
use super::shell::{Token, UNKNOWN, VariableLookup, tokenize};
use super::syntax::Setting;
use crate::path::{path_bytes, path_from_bytes};

/// Words after which the next word is still a command name.
const COMMAND_PREFIXES: [&str; 19] = [
    "!", "{", "if", "then", "elif", "else", "while", "until", "do", "command", "env", "exec",
    "nice", "nohup", "setsid", "sudo", "time", "timeout", "xargs",
];

/// Programs that run the first file among their arguments, without version suffixes.
const INTERPRETERS: [&str; 20] = [
    "sh", "ash", "bash", "dash", "fish", "ksh", "zsh", "bun", "deno", "java", "lua", "node",
    "perl", "php", "pwsh", "python", "ruby", "tclsh", "tsx", "run",
];

/// Programs that run the file after `-f`.
const FILE_OPTION_INTERPRETERS: [&str; 5] = ["awk", "gawk", "jq", "make", "sed"];

const MAX_NESTING_DEPTH: usize = 4;
const MAX_DIRECTORY_COUNT: usize = 64;

/// How git interprets a setting's value.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum ValueKind {
    ShellCommand,
    /// One program's path, which git may also pass to a shell.
    Program,
    HooksDirectory,
    /// A file or directory that decides what git installs or trusts.
    TrustedPath,
    RemoteUrl,
    Other,
}

/// Classifies by the last part of the key, so that it also covers extensions such as Git LFS.
pub(super) fn classify_setting(setting: &Setting) -> ValueKind {
    match (setting.section(), setting.name()) {
        ("alias" | "pager", _) | ("submodule", "update") => ValueKind::ShellCommand,
        ("core", "hookspath") => ValueKind::HooksDirectory,
        ("remote", "url" | "pushurl") => ValueKind::RemoteUrl,
        ("browser" | "difftool" | "lfs" | "man" | "mergetool", "path")
        | (_, "askpass" | "fsmonitor" | "gitproxy" | "program" | "smtpserver") => {
            ValueKind::Program
        }
        (
            _,
            "clean" | "difffilter" | "driver" | "editor" | "external" | "helper" | "httpd"
            | "pager" | "process" | "receivepack" | "smudge" | "textconv" | "tunnel" | "uploadpack",
        ) => ValueKind::ShellCommand,
        (_, name) if ["cmd", "command", "hook"].iter().any(|suffix| name.ends_with(suffix)) => {
            ValueKind::ShellCommand
        }
        (
            _,
            "aliasesfile" | "allowedsignersfile" | "modulepath" | "proxysslcainfo"
            | "revocationfile" | "skiplist" | "smtpsslcertpath" | "sslcainfo" | "sslcapath"
            | "templatedir",
        ) => ValueKind::TrustedPath,
        _ => ValueKind::Other,
    }
}

/// The programs in shell commands. It is a static approximation: it finds no path that the command
/// computes, and nothing that a program runs in turn.
pub(super) struct ProgramFinder<'a> {
    paths: &'a PathExpander,
    lookup: VariableLookup<'a>,
    /// The possible working directories.
    directories: Vec<PathBuf>,
    /// Paths that may not exist yet.
    pub files: Vec<PathBuf>,
    /// Names that the shell would search for in `PATH`.
    pub command_names: Vec<PathBuf>,
}

/// The role of a word in its command.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Position {
    Command,
    Script,
    Directory,
    Argument,
}

impl<'a> ProgramFinder<'a> {
    pub(super) fn new(
        paths: &'a PathExpander,
        lookup: VariableLookup<'a>,
        directories: &[PathBuf],
    ) -> Self {
        let directories = directories.to_vec();
        ProgramFinder { paths, lookup, directories, files: Vec::new(), command_names: Vec::new() }
    }

    pub(super) fn add_program(&mut self, value: &[u8]) {
        if value.contains(&b'/') {
            self.files.extend(self.resolve_word(value));
        }
        self.add_command(value);
    }

    pub(super) fn add_command(&mut self, value: &[u8]) {
        self.scan_command(value.strip_prefix(b"!").unwrap_or(value), 0);
    }

    fn scan_command(&mut self, command: &[u8], depth: usize) {
        let (mut position, mut is_redirected) = (Position::Command, false);
        let (mut takes_script_option, mut takes_command) = (false, false);
        for token in tokenize(command, self.lookup) {
            let word = match token {
                Token::Word(_) if std::mem::take(&mut is_redirected) => continue,
                Token::Word(word) => word,
                Token::OutputRedirection => {
                    is_redirected = true;
                    continue;
                }
                Token::Separator => {
                    (position, takes_script_option, takes_command) =
                        (Position::Command, false, false);
                    continue;
                }
            };
            if takes_command && depth < MAX_NESTING_DEPTH {
                self.scan_command(&word, depth + 1);
            }
            let text = String::from_utf8_lossy(&word);
            takes_command = matches!(&*text, "eval" | "foreach" | "--exec" | "-x")
                || (position == Position::Script && text.starts_with('-') && text.ends_with('c'));
            takes_script_option |= FILE_OPTION_INTERPRETERS.contains(&extract_program_name(&text));
            position = match self.scan_word(&word, &text, position) {
                _ if takes_script_option && text == "-f" => Position::Script,
                _ if takes_command => Position::Argument,
                next => next,
            };
        }
    }

    /// Records what `word` names, and returns the position of the next word.
    fn scan_word(&mut self, word: &[u8], text: &str, position: Position) -> Position {
        // Wherever a script appears, also as the value of an option or a variable, it may be run.
        let value = word.splitn(2, |&byte| byte == b'=').nth(1);
        let mentioned = [word].into_iter().chain(value).flat_map(|word| self.resolve_word(word));
        let scripts = Vec::from_iter(mentioned.filter(|path| is_script(path)));
        self.files.extend(scripts);

        let candidates = self.resolve_word(word);
        let is_assignment = text.split_once('=').is_some_and(|(name, _)| !name.contains('/'));
        let is_number = text.bytes().all(|byte| byte.is_ascii_digit());
        if text.starts_with('-') || is_assignment || is_number {
            return position;
        }
        match position {
            Position::Command if COMMAND_PREFIXES.contains(&text) => return position,
            Position::Command if matches!(text, "." | "source") => return Position::Script,
            Position::Command if text == "cd" => return Position::Directory,
            Position::Command if text.contains('/') => self.files.extend(candidates),
            Position::Command => self.command_names.push(path_from_bytes(word).into()),
            Position::Script => {
                if !text.contains(['.', '/']) && !candidates.iter().any(|path| path.is_file()) {
                    return position;
                }
                self.files.extend(candidates);
            }
            Position::Directory if self.directories.len() < MAX_DIRECTORY_COUNT => {
                self.directories.extend(candidates);
            }
            Position::Directory | Position::Argument => {}
        }
        let is_interpreter = INTERPRETERS.contains(&extract_program_name(text));
        if is_interpreter { Position::Script } else { Position::Argument }
    }

    /// An unknown prefix, as in `$(git rev-parse --show-toplevel)/x`, is replaced with each
    /// possible working directory.
    fn resolve_word(&self, word: &[u8]) -> Vec<PathBuf> {
        let word = word.strip_prefix(&[UNKNOWN, b'/']).unwrap_or(word);
        let interpretations = self.paths.list_interpretations(path_from_bytes(word));
        let interpretations =
            interpretations.iter().filter(|path| !path_bytes(path).contains(&UNKNOWN));
        interpretations
            .flat_map(|path| self.directories.iter().map(move |base| base.join(path)))
            .collect()
    }
}

/// `python` for `/usr/bin/python3.13`.
fn extract_program_name(word: &str) -> &str {
    let name = word.rsplit('/').next().unwrap_or_default();
    name.trim_end_matches(|character: char| character.is_ascii_digit() || character == '.')
}

/// Whether `path` is a regular file that is executable or starts with `#!`.
fn is_script(path: &Path) -> bool {
    let has_shebang = || {
        let mut start = [0; 2];
        let file =
            File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path);
        file.and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *b"#!"
    };
    path.metadata().is_ok_and(|metadata| {
        metadata.is_file() && (metadata.permissions().mode() & 0o111 != 0 || has_shebang())
    })
}
