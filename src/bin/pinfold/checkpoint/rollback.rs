//! `pinfold rollback`.

use pinfold::checkpoint::{ConflictReason, RollbackOptions, RollbackOutcome, State};

use super::args::RollbackArgs;
use super::{find_checkpoint, format_count, open_store};
use crate::output::{print_diagnostic, print_stdout};
use crate::{EXIT_NEGATIVE, Outcome};

pub fn roll_back(args: RollbackArgs) -> Outcome {
    let (store, progress_line) = open_store()?;
    let checkpoint = find_checkpoint(&store, args.run.as_deref())?;
    let id = checkpoint.id();
    if checkpoint.state() == State::RolledBack {
        return print_stdout(format!("{id} is already rolled back\n")).map(|()| 0);
    }
    let options = args.paths.into_iter().fold(RollbackOptions::new(), RollbackOptions::path);
    let outcome = checkpoint.rollback(&options.force(args.force));
    progress_line.clear();
    let report = match outcome? {
        RollbackOutcome::Restored(report) => report,
        RollbackOutcome::Conflicts(conflicts) => {
            let lines: String =
                conflicts.iter().map(|conflict| format!("  {conflict}\n")).collect();
            print_diagnostic(format_args!(
                "cannot roll back {id}, and nothing was changed: {}\n{lines}  \
                 With --force, these paths are saved in a new checkpoint and then restored, \
                 except any whose original contents are not available.",
                format_count(conflicts.len(), "conflict")
            ));
            return Ok(EXIT_NEGATIVE);
        }
    };
    let mut skipped = report.conflicts;
    skipped.retain(|conflict| conflict.reason == ConflictReason::Unavailable);
    skipped.iter().for_each(|conflict| print_diagnostic(format_args!("skipped {conflict}")));
    report.attribute_errors.iter().for_each(print_diagnostic);
    if report.is_output_discarded {
        print_diagnostic(
            "the store had no space for the files that the run wrote, so they were discarded",
        );
    }
    let mut summary = format!("rolled back {id}: {}\n", format_count(report.path_count, "path"));
    if let Some(saved) = report.saved_checkpoint {
        summary += &format!("what it replaced is saved as {saved}\n");
    }
    print_stdout(summary)?;
    Ok(if skipped.is_empty() && report.attribute_errors.is_empty() { 0 } else { EXIT_NEGATIVE })
}
