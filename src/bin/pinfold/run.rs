//! `pinfold run`.

use std::sync::{Arc, Mutex, PoisonError};

use pinfold::{
    ExitStatus, Explanation, Journal, PolicyError, Result, RunStatus, Sandbox, StatusWriter, Syntax,
};

use crate::Outcome;
use crate::args::Run;
use crate::checkpoint::RunCheckpoint;
use crate::learn::RunLearner;
use crate::limits::{apply_limits, describe_kill};
use crate::output::print_diagnostic;
use crate::usage::detect_stray_path;

/// The parts of a [`RunStatus`] that do not depend on the run's result.
#[derive(Default)]
struct RunDetails {
    warnings: Arc<Mutex<Vec<String>>>,
    checkpoint_id: Option<String>,
}

pub fn run_command(args: Run) -> Outcome {
    let (writer, mut details) = (args.status.open_writer()?, RunDetails::default());
    let result = run_in_jail(args, writer.as_ref(), &mut details);
    if let Err(error) = &result {
        print_diagnostic(error.render(Syntax::CommandLine));
    }
    let mut status = RunStatus::new(result.as_ref(), Syntax::CommandLine);
    status.warnings.clone_from(&details.warnings.lock().unwrap_or_else(PoisonError::into_inner));
    status.checkpoint = details.checkpoint_id;
    writer.map(|writer| writer.write(&status)).transpose()?;
    Ok(status.propagate())
}

fn run_in_jail(
    args: Run,
    status_writer: Option<&StatusWriter>,
    details: &mut RunDetails,
) -> Result<ExitStatus> {
    if let Some(message) = detect_stray_path(&args.command) {
        return Err(PolicyError::new(message).into());
    }
    let warnings = details.warnings.clone();
    let sandbox = args.host.build_sandbox().on_notice(move |notice| {
        let warning = notice.render(Syntax::CommandLine);
        print_diagnostic(&warning);
        warnings.lock().unwrap_or_else(PoisonError::into_inner).push(warning);
    });
    let sandbox = status_writer.into_iter().fold(sandbox, Sandbox::protect_status);
    sandbox.head_start(args.policy.net.unwrap_or_default());
    // Opening the journal creates its file, so validate the policy first.
    let policy = args.policy.build_policy()?;
    let (grants, learner) = match args.learn {
        Some(path) => {
            RunLearner::new(path, policy).map(|learner| (learner.grants(), Some(learner)))?
        }
        None => (policy.freeze()?, None),
    };
    let mut sandbox = sandbox.with_grants(grants);
    if let Some(path) = args.journal {
        sandbox = sandbox.journal(Journal::open(path)?.with_sync(!args.no_journal_sync));
    }
    let checkpoint = RunCheckpoint::begin(&args.checkpoint, &args.command)?;
    if let Some(checkpoint) = &checkpoint {
        sandbox = sandbox.checkpoint(&checkpoint.recording);
    }
    let mut command = sandbox.command(&args.command[0]);
    command.args(&args.command[1..]).explain(args.explain || learner.is_some());
    if let Some(directory) = args.cwd {
        command.current_dir(directory);
    }
    if let Some(arg0) = args.arg0 {
        command.arg0(arg0);
    }
    apply_limits(&mut command, &args.limits);

    let result = command.supervise();
    let finished = checkpoint.map(|checkpoint| checkpoint.finish(result.is_err())).transpose();
    details.checkpoint_id = finished.as_ref().ok().cloned().flatten().flatten();
    let (status, child) = result?;
    finished?;
    if args.explain || learner.is_some() {
        let explanation = child.explanation();
        if args.explain {
            print_explanation(&explanation);
        }
        learner.map(|learner| learner.finish(&explanation, status.success())).transpose()?;
    }
    drop(child);
    if let Some(cause) = status.kill_cause() {
        print_diagnostic(describe_kill(cause, &args.limits).unwrap_or_else(|| status.to_string()));
    }
    Ok(status)
}

fn print_explanation(explanation: &Explanation) {
    if explanation.is_empty() {
        return print_diagnostic("no access was denied");
    }
    let lines = explanation.render(Syntax::CommandLine);
    print_diagnostic(format!("these accesses were denied:\n{lines}").trim_end());
}
