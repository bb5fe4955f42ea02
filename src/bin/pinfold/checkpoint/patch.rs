//! Unified diffs in git's format.
//!
//! Whatever `git apply` cannot apply is written on lines that start with `#`, which it skips.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use pinfold::checkpoint::{Change, Checkpoint, Diff, FileKind, FileState};
use pinfold::{Result, printable};
use similar::{Algorithm, DiffOp, DiffTag, capture_diff_slices_deadline, group_diff_ops};

use super::applicability::is_valid_git_path;
use super::diff::PairedChange;
use super::shorten_path;

/// A larger file is summarised like a binary one.
const MAX_TEXT_SIZE: u64 = 32 << 20;
/// As in git, a file is binary if this many leading bytes contain a NUL.
const BINARY_PROBE_SIZE: usize = 8000;
const SYMLINK_MODE: &str = "120000";
const CONTEXT_LINE_COUNT: usize = 3;
/// After this, a file's diff is still correct but no longer minimal.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);

/// One side of a patch.
struct Version<'a> {
    path: &'a Path,
    git_mode: &'static str,
    text: Vec<u8>,
}

#[derive(Default)]
pub struct FilePatch<'a> {
    old: Option<Version<'a>>,
    new: Option<Version<'a>>,
    /// Describes what a patch cannot express.
    comment: Option<String>,
    pub is_binary: bool,
}

fn get_git_mode(state: &FileState) -> Option<&'static str> {
    match state.kind {
        FileKind::File if state.mode & 0o100 != 0 => Some("100755"),
        FileKind::File => Some("100644"),
        FileKind::Symlink => Some(SYMLINK_MODE),
        _ => None,
    }
}

/// The patches for one change: two if the file's type changed, and perhaps a comment.
pub fn load_patches<'a>(
    diff: &Diff,
    checkpoint: &Checkpoint,
    pair: &PairedChange<'a>,
) -> Result<Vec<FilePatch<'a>>> {
    let (old_change, new_change) = (pair.source.unwrap_or(pair.change), pair.change);
    let (old_state, new_state) = (old_change.before.as_ref(), new_change.after.as_ref());
    let [old_path, new_path] =
        [old_change, new_change].map(|change| shorten_path(&change.path, checkpoint));
    let name = quote_path("", new_path);
    let create_comment = |text: String| FilePatch {
        comment: Some(format!("{name}: {text}")),
        ..FilePatch::default()
    };

    if let (Some(old), Some(new)) = (old_state, new_state)
        && old.kind == new.kind
        && old.symlink_target == new.symlink_target
        && !new_change.is_content_changed
    {
        let [old_version, new_version] = [(old_path, old), (new_path, new)].map(|(path, state)| {
            Some(Version { path, git_mode: get_git_mode(state)?, text: Vec::new() })
        });
        let is_patch = get_git_mode(old).is_some()
            && (old_path != new_path || get_git_mode(old) != get_git_mode(new));
        let patch = is_patch.then(|| FilePatch {
            old: old_version,
            new: new_version,
            ..FilePatch::default()
        });
        let mut details = describe_attribute_changes(old, new);
        if !is_patch && old_path != new_path {
            details.push(format!("renamed from {}", quote_path("", old_path)));
        } else if details.is_empty() && old.mtime != new.mtime {
            details.push("mtime changed".into());
        }
        let comment = (!details.is_empty()).then(|| create_comment(details.join(", ")));
        return Ok(comment.into_iter().chain(patch).collect());
    }

    let mut patches = Vec::new();
    let (mut versions, mut is_binary, mut is_available) = ([None, None], false, true);
    type Reader = fn(&Diff, &Change) -> Result<Option<Vec<u8>>>;
    let sides = [
        (old_state, Diff::read_before as Reader, "deleted"),
        (new_state, Diff::read_after, "created"),
    ];
    for ((state, read, verb), version) in sides.into_iter().zip(&mut versions) {
        let Some(state) = state else { continue };
        let Some(git_mode) = get_git_mode(state) else {
            patches.push(create_comment(format!("{} {verb}", state.kind.name())));
            continue;
        };
        let text = match &state.symlink_target {
            Some(target) => Some(target.as_os_str().as_bytes().into()),
            None if state.size > MAX_TEXT_SIZE => Some(vec![0]),
            None => read(diff, new_change)?,
        };
        is_available &= text.is_some();
        let text = text.unwrap_or_default();
        is_binary |= text[..text.len().min(BINARY_PROBE_SIZE)].contains(&0);
        *version = Some(Version { path: new_path, git_mode, text });
    }
    let same_kind_states = old_state.zip(new_state).filter(|(old, new)| old.kind == new.kind);
    let details =
        same_kind_states.map(|(old, new)| describe_attribute_changes(old, new)).unwrap_or_default();
    patches.extend((!details.is_empty()).then(|| create_comment(details.join(", "))));
    let [old, new] = versions;
    if is_binary || !is_available {
        let [old_size, new_size] = [old_state, new_state]
            .map(|state| state.map_or("absent".into(), |state| format!("{} bytes", state.size)));
        let reason = if is_available { "binary file" } else { "changed again since the run" };
        patches.push(FilePatch {
            is_binary,
            ..create_comment(format!("{reason}, {old_size} -> {new_size}"))
        });
    } else if same_kind_states.is_some() {
        patches.push(FilePatch { old, new, ..FilePatch::default() });
    } else {
        patches.extend(old.map(|old| FilePatch { old: Some(old), ..FilePatch::default() }));
        patches.extend(new.map(|new| FilePatch { new: Some(new), ..FilePatch::default() }));
    }
    Ok(patches)
}

fn describe_attribute_changes(old: &FileState, new: &FileState) -> Vec<String> {
    let mut details = Vec::new();
    let is_git_mode_change =
        get_git_mode(old) != get_git_mode(new) && (old.mode ^ new.mode) & !0o111 == 0;
    if old.mode != new.mode && !is_git_mode_change {
        details.push(format!("mode {:04o} -> {:04o}", old.mode, new.mode));
    }
    if (old.uid, old.gid) != (new.uid, new.gid) {
        details.push(format!("owner {}:{} -> {}:{}", old.uid, old.gid, new.uid, new.gid));
    }
    if old.xattrs != new.xattrs {
        details.push("xattrs changed".into());
    }
    details
}

fn split_lines<'a>(version: &'a Option<Version>) -> Vec<&'a [u8]> {
    version.iter().flat_map(|version| version.text.split_inclusive(|&byte| byte == b'\n')).collect()
}

fn diff_lines(old: &[&[u8]], new: &[&[u8]]) -> Vec<DiffOp> {
    capture_diff_slices_deadline(Algorithm::Myers, old, new, Some(Instant::now() + DIFF_TIMEOUT))
}

impl FilePatch<'_> {
    fn has_valid_paths(&self) -> bool {
        let mut versions = self.old.iter().chain(&self.new);
        versions.all(|version| is_valid_git_path(version.path, version.git_mode == SYMLINK_MODE))
    }

    /// Whether `git apply` accepts the patch, and removes or replaces the old file.
    pub fn removes_old_file(&self) -> bool {
        self.old.is_some() && self.has_valid_paths()
    }

    /// The numbers of added and of removed lines.
    pub fn count_lines(&self) -> (usize, usize) {
        let operations = diff_lines(&split_lines(&self.old), &split_lines(&self.new));
        let changes = operations.iter().filter(|operation| operation.tag() != DiffTag::Equal);
        changes.fold((0, 0), |(added, removed), change| {
            (added + change.new_range().len(), removed + change.old_range().len())
        })
    }
}

/// `prefix` and `path`, in git's C-style quotes if the path is not plain printable text.
pub fn quote_path(prefix: &str, path: &Path) -> String {
    let text = printable(path).to_string();
    let bytes = path.as_os_str().as_bytes();
    let prefix = if path.has_root() { prefix.trim_end_matches('/') } else { prefix };
    if text.as_bytes() == bytes && !text.contains(['"', '\\']) {
        return format!("{prefix}{text}");
    }
    let mut quoted = format!("\"{prefix}");
    for &byte in bytes {
        let _ = match byte {
            b'"' | b'\\' | b'\n' | b'\t' => write!(quoted, "{}", byte.escape_ascii()),
            b' '..=b'~' => quoted.write_char(byte.into()),
            _ => write!(quoted, "\\{byte:03o}"),
        };
    }
    quoted + "\""
}

#[derive(Clone, Copy)]
pub enum LineStyle {
    Plain,
    Header,
    HunkHeader,
    Added,
    Removed,
    Comment,
}

pub struct PatchWriter<W> {
    pub output: W,
    pub has_color: bool,
    /// Whether control characters in contents are escaped. `git apply` needs them verbatim.
    pub is_escaped: bool,
}

impl<W: Write> PatchWriter<W> {
    pub fn colorize(&self, style: LineStyle, text: &str) -> String {
        let code = match style {
            _ if !self.has_color || text.is_empty() => return text.into(),
            LineStyle::Plain => return text.into(),
            LineStyle::Header => 1,
            LineStyle::Removed => 31,
            LineStyle::Added => 32,
            LineStyle::Comment => 33,
            LineStyle::HunkHeader => 36,
        };
        format!("\x1b[{code}m{text}\x1b[m")
    }

    fn write_line(&mut self, style: LineStyle, prefix: &str, line: &[u8]) -> io::Result<()> {
        if !self.is_escaped {
            return [prefix.as_bytes(), line, b"\n"]
                .iter()
                .try_for_each(|part| self.output.write_all(part));
        }
        let escape = |field| printable(std::ffi::OsStr::from_bytes(field)).to_string();
        let fields: Vec<_> = line.split(|&byte| byte == b'\t').map(escape).collect();
        let colorized = self.colorize(style, &format!("{prefix}{}", fields.join("\t")));
        writeln!(self.output, "{colorized}")
    }

    /// If `is_blocked`, a patch that creates a file is commented out.
    pub fn write_patch(&mut self, patch: &FilePatch, is_blocked: bool) -> io::Result<()> {
        if let Some(comment) = &patch.comment {
            return self.write_line(LineStyle::Comment, "# ", comment.as_bytes());
        }
        let (old, new) = (patch.old.as_ref(), patch.new.as_ref());
        let Some((first, last)) = old.or(new).zip(new.or(old)) else { return Ok(()) };
        let is_applicable = patch.has_valid_paths() && !(is_blocked && new.is_some());
        let prefix = if is_applicable { "" } else { "# " };
        let (old_name, new_name) = (quote_path("a/", first.path), quote_path("b/", last.path));
        let mut header = vec![format!("diff --git {old_name} {new_name}")];
        match (old, new) {
            (None, _) => header.push(format!("new file mode {}", last.git_mode)),
            (_, None) => header.push(format!("deleted file mode {}", first.git_mode)),
            _ if first.git_mode != last.git_mode => {
                header.push(format!("old mode {}", first.git_mode));
                header.push(format!("new mode {}", last.git_mode));
            }
            _ => {}
        }
        if first.path != last.path {
            header.push("similarity index 100%".into());
            header.push(format!("rename from {}", quote_path("", first.path)));
            header.push(format!("rename to {}", quote_path("", last.path)));
        }
        let (old_lines, new_lines) = (split_lines(&patch.old), split_lines(&patch.new));
        let hunks = group_diff_ops(diff_lines(&old_lines, &new_lines), CONTEXT_LINE_COUNT);
        if !hunks.is_empty() {
            for (marker, name, version) in [("---", old_name, old), ("+++", new_name, new)] {
                let name = if version.is_some() { &name } else { "/dev/null" };
                // A tab ends a name that contains a space.
                header
                    .push(format!("{marker} {name}{}", if name.contains(' ') { "\t" } else { "" }));
            }
        }
        header
            .iter()
            .try_for_each(|line| self.write_line(LineStyle::Header, prefix, line.as_bytes()))?;
        hunks.iter().try_for_each(|hunk| self.write_hunk(prefix, hunk, &old_lines, &new_lines))
    }

    fn write_hunk(
        &mut self,
        prefix: &str,
        hunk: &[DiffOp],
        old_lines: &[&[u8]],
        new_lines: &[&[u8]],
    ) -> io::Result<()> {
        let format_range = |get_range: fn(&DiffOp) -> Range<usize>| {
            let start = hunk.first().map_or(0, |operation| get_range(operation).start);
            match hunk.iter().map(|operation| get_range(operation).len()).sum() {
                0 => format!("{start},0"),
                1 => format!("{}", start + 1),
                length => format!("{},{length}", start + 1),
            }
        };
        let header = format!(
            "@@ -{} +{} @@",
            format_range(DiffOp::old_range),
            format_range(DiffOp::new_range)
        );
        self.write_line(LineStyle::HunkHeader, prefix, header.as_bytes())?;
        for operation in hunk {
            let (old, new) = (&old_lines[operation.old_range()], &new_lines[operation.new_range()]);
            let blocks: &[_] = match operation.tag() {
                DiffTag::Equal => &[(LineStyle::Plain, ' ', old)],
                _ => &[(LineStyle::Removed, '-', old), (LineStyle::Added, '+', new)],
            };
            for &(style, marker, lines) in blocks {
                let line_prefix = format!("{prefix}{marker}");
                for line in lines {
                    self.write_line(style, &line_prefix, line.strip_suffix(b"\n").unwrap_or(line))?;
                    if !line.ends_with(b"\n") {
                        self.write_line(LineStyle::Plain, prefix, br"\ No newline at end of file")?;
                    }
                }
            }
        }
        Ok(())
    }
}
