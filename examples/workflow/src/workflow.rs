//! Parses the workflow file and orders its tasks.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZero;
use std::path::Path;

use pinfold::{Error, Grants, Policy};
use serde::Deserialize;

use crate::Result;
use crate::step::Step;

pub struct Workflow {
    pub parallel: NonZero<usize>,
    /// In topological order: each task follows its dependencies.
    pub tasks: Vec<Task>,
}

pub struct Task {
    pub name: String,
    pub needs: Vec<String>,
    pub grants: Grants,
    pub step: Step,
    pub copies: NonZero<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WorkflowFile {
    parallel: Option<NonZero<usize>>,
    tasks: BTreeMap<String, TaskEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TaskEntry {
    #[serde(default)]
    needs: Vec<String>,
    /// The keys of a pinfold policy file.
    #[serde(default)]
    grants: toml::Table,
    step: Step,
    copies: Option<NonZero<usize>>,
}

impl Workflow {
    /// Loads `file` and freezes every task's grants, so that policy errors are reported before any
    /// task runs.
    pub fn load(file: &Path) -> Result<Workflow> {
        let WorkflowFile { parallel, tasks: mut entries } =
            toml::from_str(&std::fs::read_to_string(file)?)?;
        let (mut tasks, mut ordered_names) = (Vec::new(), BTreeSet::new());
        while let Some((first_name, _)) = entries.first_key_value() {
            let is_ready = |entry: &TaskEntry| {
                entry.needs.iter().all(|dependency| ordered_names.contains(dependency))
            };
            let dependency_error =
                format!("task {first_name} depends on a cycle or on an undefined task");
            let next = entries
                .iter()
                .find(|(_, entry)| is_ready(entry))
                .ok_or(dependency_error)?
                .0
                .clone();
            let (name, entry) = entries.remove_entry(&next).expect("the key was found above");
            let grants = freeze_grants(&entry.grants, file).map_err(|error| match error {
                // Omit the line number, which is relative to the table and not to the file.
                Error::Policy(policy_error) => format!("task {name}: {}", policy_error.message),
                other => format!("task {name}: {other}"),
            })?;
            let copies = entry.copies.unwrap_or(NonZero::<usize>::MIN);
            ordered_names.insert(next);
            tasks.push(Task { name, needs: entry.needs, grants, step: entry.step, copies });
        }
        Ok(Workflow {
            parallel: parallel.map_or_else(std::thread::available_parallelism, Ok)?,
            tasks,
        })
    }
}

fn freeze_grants(grants: &toml::Table, file: &Path) -> pinfold::Result<Grants> {
    // A task that could edit the workflow could grant itself anything for the next run.
    Policy::from_toml(&grants.to_string())?.deny_write(file).freeze()
}
