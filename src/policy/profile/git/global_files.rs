//! Rewrites the user's global configuration as files for the jail's git.
//!
//! Each `includeIf` stays a conditional include, so that git evaluates it for every repository and
//! branch that the command uses.

use std::path::Path;

use super::conditions::Conditions;
use super::config::{Config, Include, MAX_FILE_COUNT, MAX_INCLUDE_DEPTH};
use super::defaults::format_file_name;
use super::paths::PathExpander;
use super::syntax::Setting;

pub(super) struct GlobalFileWriter<'a> {
    config: &'a Config,
    conditions: &'a Conditions<'a>,
    paths: &'a PathExpander,
    is_forwardable: fn(&Setting) -> bool,
    /// The text of each file, by the index in its name. The global file itself is first.
    files: Vec<Vec<u8>>,
    include_count: usize,
}

impl<'a> GlobalFileWriter<'a> {
    pub(super) fn new(
        config: &'a Config,
        conditions: &'a Conditions<'a>,
        paths: &'a PathExpander,
        is_forwardable: fn(&Setting) -> bool,
    ) -> GlobalFileWriter<'a> {
        let files = vec![Vec::new()];
        GlobalFileWriter { config, conditions, paths, is_forwardable, files, include_count: 0 }
    }

    /// Returns the text of each file. The global file begins with `system_settings`.
    pub(super) fn format_files(mut self, system_settings: &[&Setting]) -> Vec<Vec<u8>> {
        let mut text = Vec::new();
        system_settings.iter().for_each(|setting| append_setting(&mut text, setting));
        for root in &self.config.roots {
            self.append_file(&mut text, root, 0);
        }
        self.files[0] = text;
        self.files
    }

    fn append_file(&mut self, text: &mut Vec<u8>, file: &Path, depth: usize) {
        for setting in self.config.files.get(file).into_iter().flatten() {
            match Include::parse(setting, file, self.paths) {
                None if (self.is_forwardable)(setting) => append_setting(text, setting),
                Some(include)
                    if depth < MAX_INCLUDE_DEPTH && self.include_count < MAX_FILE_COUNT =>
                {
                    self.append_include(text, &include, file, depth + 1);
                }
                _ => {}
            }
        }
    }

    /// `file` contains `include`, and `depth` is that of its target.
    fn append_include(&mut self, text: &mut Vec<u8>, include: &Include, file: &Path, depth: usize) {
        let translate = |condition| self.conditions.translate(condition, file, self.paths);
        let jail_conditions = include.condition.map(translate);
        if jail_conditions.as_ref().is_some_and(Vec::is_empty) {
            return;
        }
        self.include_count += 1;
        let Some(jail_conditions) = jail_conditions else {
            return self.append_file(text, &include.target, depth);
        };
        let mut included_text = Vec::new();
        self.append_file(&mut included_text, &include.target, depth);
        if !included_text.is_empty() {
            let name = format_file_name(self.files.len());
            for condition in jail_conditions {
                append_section(text, "includeIf", Some(&condition), "path", name.as_bytes());
            }
            self.files.push(included_text);
        }
    }
}

pub(super) fn append_setting(text: &mut Vec<u8>, setting: &Setting) {
    let (header, name) = setting.key.rsplit_once('.').unwrap_or_default();
    let subsection = header.split_once('.').map(|(_, subsection)| subsection.as_bytes());
    append_section(text, setting.section(), subsection, name, &setting.value);
}

fn append_section(
    text: &mut Vec<u8>,
    section: &str,
    subsection: Option<&[u8]>,
    name: &str,
    value: &[u8],
) {
    text.extend(format!("[{section}").bytes());
    if let Some(subsection) = subsection {
        text.push(b' ');
        append_quoted(text, subsection);
    }
    text.extend(format!("]\n\t{name} = ").bytes());
    append_quoted(text, value);
    text.push(b'\n');
}

fn append_quoted(text: &mut Vec<u8>, value: &[u8]) {
    text.push(b'"');
    for &byte in value {
        match byte {
            b'\n' => text.extend(b"\\n"),
            b'"' | b'\\' => text.extend([b'\\', byte]),
            _ => text.push(byte),
        }
    }
    text.push(b'"');
}
