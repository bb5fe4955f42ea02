//! `pinfold checkpoints`.

use pinfold::checkpoint::{Checkpoint, State, Store};
use pinfold::{Result, printable};

use super::args::CheckpointsAction;
use super::format_count;
use crate::Outcome;
use crate::output::{print_json, print_stdout};

pub fn manage_checkpoints(action: CheckpointsAction) -> Outcome {
    let store = Store::for_user()?;
    match action {
        CheckpointsAction::List { json: true } => print_json(&store.list()?)?,
        CheckpointsAction::List { json: false } => print_stdout(format_table(&store.list()?))?,
        CheckpointsAction::Prune { runs, all } => {
            let removed_count = prune_store(&store, &runs, all)?;
            print_stdout(format!("removed {}\n", format_count(removed_count, "checkpoint")))?;
        }
    }
    Ok(0)
}

fn prune_store(store: &Store, ids: &[String], removes_all: bool) -> Result<usize> {
    let mut checkpoints = ids.iter().map(|id| store.get(id)).collect::<Result<Vec<_>>>()?;
    if removes_all {
        let is_idle = |state| matches!(state, State::Recorded | State::RolledBack);
        checkpoints
            .extend(store.list()?.into_iter().filter(|checkpoint| is_idle(checkpoint.state())));
    }
    checkpoints.sort_by(|left, right| left.id().cmp(right.id()));
    checkpoints.dedup_by(|left, right| left.id() == right.id());
    let removed_count = checkpoints.len();
    checkpoints.into_iter().try_for_each(Checkpoint::remove)?;
    Ok(removed_count + if ids.is_empty() { store.prune()? } else { 0 })
}

fn format_table(checkpoints: &[Checkpoint]) -> String {
    let directories: Vec<_> =
        checkpoints.iter().map(|row| printable(row.directory()).to_string()).collect();
    let width =
        directories.iter().map(|text| text.chars().count()).fold("DIRECTORY".len(), usize::max);
    let format_row = |[id, start, state, size, directory, command]: [&str; 6]| {
        format!("{id:12}  {start:20}  {state:12}  {size:>6}  {directory:width$}  {command}\n")
    };
    let rows = checkpoints.iter().zip(&directories).map(|(checkpoint, directory)| {
        format_row([
            checkpoint.id(),
            &humantime::format_rfc3339_seconds(checkpoint.start_time()).to_string(),
            checkpoint.state().name(),
            &format_size(checkpoint.size()),
            directory,
            &printable(checkpoint.description()).to_string(),
        ])
    });
    let header = format_row(["RUN", "STARTED", "STATE", "SIZE", "DIRECTORY", "COMMAND"]);
    [header].into_iter().chain(rows).collect()
}

fn format_size(size: u64) -> String {
    match size.checked_ilog(1024).unwrap_or(0).min(4) {
        0 => size.to_string(),
        power => {
            let unit = ["K", "M", "G", "T"][power as usize - 1];
            format!("{:.1}{unit}", size as f64 / 1024f64.powi(power as i32))
        }
    }
}
