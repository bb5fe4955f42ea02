//! `pinfold diff`.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Component, Path, PathBuf};

use clap::ColorChoice;
use pinfold::checkpoint::{Change, ChangeKind, Checkpoint, Diff};
use pinfold::{Result, printable};
use serde_json::json;

use super::applicability::BlockedPaths;
use super::args::DiffArgs;
use super::patch::{FilePatch, LineStyle, PatchWriter, load_patches, quote_path};
use super::{find_checkpoint, format_count, open_store, shorten_path};
use crate::Outcome;
use crate::output::{check_stdout_write, os_error, print_json};

const MAX_GRAPH_WIDTH: usize = 40;

pub fn show_diff(args: DiffArgs) -> Outcome {
    let (store, progress_line) = open_store()?;
    let checkpoint = find_checkpoint(&store, args.run.as_deref())?;
    let diff = checkpoint.diff();
    progress_line.clear();
    let (diff, filter) = (diff?, resolve_paths(&args.paths)?);
    let is_selected = |change: &&Change| {
        filter.is_empty() || filter.iter().any(|path| change.path.starts_with(path))
    };
    let changes: Vec<_> = diff.changes().iter().filter(is_selected).collect();
    if args.json {
        print_json(&json!({ "checkpoint": checkpoint, "changes": changes }))?;
        return Ok(0);
    }

    let is_terminal = io::stdout().is_terminal();
    let has_color = match args.color {
        ColorChoice::Auto => is_terminal && is_color_allowed(),
        choice => choice == ColorChoice::Always,
    };
    // Coloured output is meant for a terminal even when it goes through a pager.
    let is_escaped = is_terminal || has_color;
    let mut writer =
        PatchWriter { output: BufWriter::new(io::stdout().lock()), has_color, is_escaped };
    let changes = pair_renames(&changes);
    if args.name_status {
        check_stdout_write(
            changes
                .iter()
                .try_for_each(|pair| write_name_status(&mut writer.output, &checkpoint, pair)),
        )?;
    } else if args.stat {
        write_stat(&mut writer, &diff, &checkpoint, &changes)?;
    } else {
        let blocked_paths = BlockedPaths::find(&changes, |pair| {
            Ok(load_patches(&diff, &checkpoint, pair)?.iter().any(FilePatch::removes_old_file))
        })?;
        for pair in &changes {
            let is_blocked = blocked_paths.covers(&pair.change.path);
            let patches = load_patches(&diff, &checkpoint, pair)?;
            check_stdout_write(
                patches.iter().try_for_each(|patch| writer.write_patch(patch, is_blocked)),
            )?;
        }
    }
    check_stdout_write(writer.output.flush()).map(|()| 0)
}

fn is_color_allowed() -> bool {
    std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// Makes each path absolute, and resolves `..` lexically.
fn resolve_paths(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let resolve = |path: &PathBuf| {
        let absolute = std::path::absolute(path);
        let absolute =
            absolute.map_err(|cause| os_error(format!("resolve `{}`", printable(path)), cause))?;
        Ok(absolute.components().fold(PathBuf::new(), |mut resolved, component| {
            match component {
                Component::ParentDir => drop(resolved.pop()),
                component => resolved.push(component),
            }
            resolved
        }))
    };
    paths.iter().map(resolve).collect()
}

/// A change, with the deletion that it completes if it is a rename.
pub struct PairedChange<'a> {
    pub change: &'a Change,
    pub source: Option<&'a Change>,
}

fn pair_renames<'a>(changes: &[&'a Change]) -> Vec<PairedChange<'a>> {
    let by_path: HashMap<&Path, &Change> =
        changes.iter().map(|&change| (&*change.path, change)).collect();
    let pair = |&change: &&'a Change| {
        let source = change.renamed_from.as_deref().and_then(|path| by_path.get(path).copied());
        PairedChange { change, source }
    };
    let mut pairs: Vec<_> = changes.iter().map(pair).collect();
    let sources: HashSet<&Path> =
        pairs.iter().filter_map(|pair| Some(&*pair.source?.path)).collect();
    pairs.retain(|pair| !sources.contains(&*pair.change.path));
    pairs
}

fn write_name_status(
    output: &mut impl Write,
    checkpoint: &Checkpoint,
    pair: &PairedChange,
) -> io::Result<()> {
    let quote = |change: &Change| quote_path("", shorten_path(&change.path, checkpoint));
    let kinds = [&pair.change.before, &pair.change.after]
        .map(|state| state.as_ref().map(|state| state.kind));
    let status = match (pair.source, pair.change.kind) {
        (Some(source), _) => format!("R100\t{}", quote(source)),
        (None, ChangeKind::Create) => "A".into(),
        (None, ChangeKind::Delete) => "D".into(),
        (None, ChangeKind::Modify) if kinds[0] != kinds[1] => "T".into(),
        (None, ChangeKind::Modify) => "M".into(),
    };
    writeln!(output, "{status}\t{}", quote(pair.change))
}

fn write_stat(
    writer: &mut PatchWriter<impl Write>,
    diff: &Diff,
    checkpoint: &Checkpoint,
    changes: &[PairedChange],
) -> Result<()> {
    let mut rows = Vec::new();
    for pair in changes {
        let paths = pair.source.into_iter().chain([pair.change]);
        let names: Vec<_> =
            paths.map(|change| quote_path("", shorten_path(&change.path, checkpoint))).collect();
        let patches = load_patches(diff, checkpoint, pair)?;
        let counts = patches.iter().map(FilePatch::count_lines);
        let (added, removed) =
            counts.fold((0, 0), |total, count| (total.0 + count.0, total.1 + count.1));
        rows.push((
            names.join(" => "),
            added,
            removed,
            patches.iter().any(|patch| patch.is_binary),
        ));
    }
    let name_width = rows.iter().map(|row| row.0.chars().count()).max().unwrap_or(0).min(60);
    let max_count = rows.iter().map(|row| row.1 + row.2).max().unwrap_or(0).max(MAX_GRAPH_WIDTH);
    let scale = |count: usize| (count * MAX_GRAPH_WIDTH).div_ceil(max_count);
    let count_width = max_count.to_string().len().max("Bin".len());
    for (name, added, removed, is_binary) in &rows {
        let count = if *is_binary { "Bin".into() } else { (added + removed).to_string() };
        let graph = writer.colorize(LineStyle::Added, &"+".repeat(scale(*added)))
            + &writer.colorize(LineStyle::Removed, &"-".repeat(scale(*removed)));
        let row = format!(" {name:name_width$} | {count:>count_width$} {graph}");
        check_stdout_write(writeln!(writer.output, "{}", row.trim_end()))?;
    }
    if rows.is_empty() {
        return Ok(());
    }
    check_stdout_write(writeln!(
        writer.output,
        " {} changed, {}(+), {}(-)",
        format_count(rows.len(), "path"),
        format_count(rows.iter().map(|row| row.1).sum(), "insertion"),
        format_count(rows.iter().map(|row| row.2).sum(), "deletion"),
    ))
}
