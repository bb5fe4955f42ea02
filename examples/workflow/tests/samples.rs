//! Runs the engine on its samples, in real jails.

use std::fs;
use std::path::Path;
use std::process::Command;

use pinfold::journal::{self, Record};
use tempfile::TempDir;

struct WorkflowRun {
    directory: TempDir,
    exit_code: Option<i32>,
    output_text: String,
}

impl WorkflowRun {
    fn execute(workflow: &str) -> WorkflowRun {
        WorkflowRun::execute_with_env(&[], workflow)
    }

    fn execute_with_env(variables: &[(&str, &str)], workflow: &str) -> WorkflowRun {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("workflow.toml"), workflow).unwrap();
        let mut engine = Command::new(env!("CARGO_BIN_EXE_workflow"));
        engine.envs(variables.iter().copied());
        let output = engine.arg("workflow.toml").current_dir(&directory).output().unwrap();
        let output_text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        println!("{output_text}");
        WorkflowRun { directory, exit_code: output.status.code(), output_text }
    }

    fn read_file(&self, name: impl AsRef<Path>) -> Option<String> {
        fs::read_to_string(self.directory.path().join(name)).ok()
    }

    /// Verifies the journal, and returns the number of records of type `event`.
    fn count_events(&self, event: &str) -> usize {
        let text = self.read_file("journal.jsonl").unwrap();
        journal::verify(text.as_bytes(), None).unwrap();
        let is_expected = |record: &Record| record.text("event") == Some(event);
        journal::records(text.as_bytes()).map(Result::unwrap).filter(is_expected).count()
    }
}

#[test]
fn invalid_workflow_is_rejected_before_any_task_runs() {
    let valid_task = "[tasks.a]\ngrants.write = ['.']\nstep.write = { path = 'a', text = 'a' }\n";
    assert_eq!(WorkflowRun::execute(valid_task).read_file("a").as_deref(), Some("a"));
    for (invalid_line, message) in [("grants.raed = ['.']", "`read`"), ("needs = ['b']", "cycle")] {
        let run = WorkflowRun::execute(&format!(
            "{valid_task}[tasks.b]\nstep.run.script = 'true'\n{invalid_line}"
        ));
        assert_eq!((run.exit_code, run.read_file("a")), (Some(2), None));
        assert!(run.output_text.contains("task b") && run.output_text.contains(message));
    }
}

#[test]
fn file_step_outside_grants_fails_and_dependents_are_skipped() {
    let run = WorkflowRun::execute(
        "[tasks]
        a = { grants.write = ['out/'], step.write = { path = 'ungranted', text = '' } }
        b = { grants.write = ['.'], step.write = { path = 'workflow.toml', text = '' } }
        c = { needs = ['a'], step.run.script = 'true' }",
    );
    assert_eq!(
        (run.exit_code, run.read_file("ungranted"), run.count_events("fs.denied")),
        (Some(1), None, 2)
    );
    assert!(run.output_text.ends_with("c: skipped\n"));
}

#[cfg(not(feature = "linux"))]
#[test]
fn commands_are_refused_without_a_backend() {
    let run = WorkflowRun::execute(include_str!("../samples/report.toml"));
    assert!(run.output_text.contains("text: ok") && run.output_text.contains("has no sandbox"));
    assert_eq!((run.exit_code, run.read_file("count/words")), (Some(1), None));
}

#[cfg(feature = "linux")]
mod jailed {
    use pinfold::{Policy, Sandbox};

    use super::WorkflowRun;

    /// Runs `workflow` through both backends, on each arm that this host supports.
    fn execute_on_each_arm(workflow: &str) -> impl Iterator<Item = WorkflowRun> {
        // A test binary has no `main` that calls `init`, so use the engine as the stage executable.
        let sandbox = Sandbox::new(Policy::new().freeze().unwrap());
        let mut arms = sandbox.helper(env!("CARGO_BIN_EXE_workflow")).doctor().arms;
        arms.retain(|arm| arm.unusable.is_none() && arm.missing().is_empty());
        assert!(!arms.is_empty(), "no arm is usable on this host; run `pinfold doctor`");
        let cases = arms.into_iter().flat_map(|arm| [(arm.arm, "dispatch"), (arm.arm, "wrap")]);
        cases.map(move |(arm, backend)| {
            println!("on the {arm} arm, with the {backend} backend");
            let variables = [("WORKFLOW_ARM", arm.name()), ("WORKFLOW_BACKEND", backend)];
            let run = WorkflowRun::execute_with_env(&variables, workflow);
            assert!(run.read_file("journal.jsonl").unwrap().contains(&format!(r#""arm":"{arm}""#)));
            run
        })
    }

    #[test]
    fn commands_and_file_steps_share_one_journal() {
        for run in execute_on_each_arm(include_str!("../samples/report.toml")) {
            assert_eq!(run.read_file("public/report.txt").unwrap(), "12 words, 4 of them 'the'\n");
            assert_eq!(
                (run.exit_code, run.count_events("exec"), run.count_events("exit")),
                (Some(0), 3, 3)
            );
            assert!(run.count_events("fs.access") >= 3);
        }
    }

    #[test]
    fn exit_code_125_and_a_timeout_are_reported_as_such() {
        let workflow = "[tasks]
            exit = { grants.read = ['.'], step.run.script = 'exit 125' }
            sleep = { grants.read = ['.'], step.run = { script = 'sleep 300', timeout = 0 } }";
        for run in execute_on_each_arm(workflow) {
            assert!(run.output_text.contains("exit: failed\n    exit status: 125\n"));
            assert!(run.output_text.contains("sleep: failed\n    timed out\n"));
        }
    }

    #[test]
    fn tasks_run_concurrently() {
        let format_task = |own, other| {
            format!(
                "[tasks.{own}]\ngrants.write = ['.']\nstep.run.timeout = 60
                step.run.script = 'touch {own}; until [ -e {other} ]; do sleep 0.01; done'\n"
            )
        };
        for run in execute_on_each_arm(&format!(
            "parallel = 2\n{}{}",
            format_task("a", "b"),
            format_task("b", "a")
        )) {
            assert_eq!(run.exit_code, Some(0));
        }
    }

    #[test]
    fn symlink_created_by_earlier_task_is_refused() {
        for run in execute_on_each_arm(include_str!("../samples/pivot-sequenced.toml")) {
            assert_eq!(run.read_file("workspace/data/file").unwrap(), "dummy-secret\n");
            assert!(run.output_text.contains("before: ok\n    harmless\n"));
            assert!(
                run.output_text.contains("read: failed")
                    && run.output_text.contains("refused: read grant")
                    && run.output_text.contains("copy: failed")
            );
            assert!(
                !run.output_text.contains("dummy-secret") && run.read_file("public/file").is_none()
            );
            assert_eq!((run.count_events("fs.path_mismatch"), run.count_events("exec")), (2, 2));
        }
    }

    #[test]
    fn symlink_swapped_in_by_concurrent_task_is_not_followed() {
        for run in execute_on_each_arm(include_str!("../samples/pivot-parallel.toml")) {
            assert!(
                run.output_text.contains("exchange: ok") && run.output_text.contains("harmless")
            );
            assert!(run.count_events("fs.path_mismatch") > 0);
            assert!(!run.output_text.contains("dummy-secret"));
        }
    }
}
