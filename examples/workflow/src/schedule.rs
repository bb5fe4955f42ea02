//! Runs tasks in parallel, each after its dependencies have succeeded.

use std::collections::BTreeSet;
use std::sync::mpsc;
use std::{iter, thread};

use crate::Result;
use crate::workflow::{Task, Workflow};

/// Returns whether every task succeeded.
pub fn run_tasks(workflow: &Workflow, execute: impl Fn(&Task) -> Result<String> + Sync) -> bool {
    let copies = workflow.tasks.iter().flat_map(|task| iter::repeat_n(task, task.copies.get()));
    let mut waiting: Vec<&Task> = copies.collect();
    let mut running = Vec::<&Task>::new();
    let mut failed = BTreeSet::new();
    let (sender, receiver) = mpsc::channel();
    thread::scope(|scope| {
        loop {
            let has_succeeded = |name: &String| {
                !failed.contains(name)
                    && !waiting.iter().chain(&running).any(|task| task.name == *name)
            };
            let next = waiting.iter().position(|task| task.needs.iter().all(has_succeeded));
            if let Some(next) = next.filter(|_| running.len() < workflow.parallel.get()) {
                let (task, sender, execute) = (waiting.remove(next), sender.clone(), &execute);
                running.push(task);
                scope.spawn(move || sender.send((task, execute(task))));
            } else if running.is_empty() {
                break;
            } else if let Ok((task, outcome)) = receiver.recv() {
                let index = running.iter().position(|other| other.name == task.name);
                running.remove(index.expect("only a running task can finish"));
                match outcome {
                    Ok(output) => print_outcome(task, "ok", &output),
                    Err(error) => {
                        failed.insert(task.name.clone());
                        print_outcome(task, "failed", &error.to_string());
                    }
                }
            }
        }
    });
    waiting.iter().for_each(|task| print_outcome(task, "skipped", ""));
    failed.is_empty()
}

fn print_outcome(task: &Task, outcome: &str, details: &str) {
    println!("{}: {outcome}", task.name);
    // Task output is untrusted, so escape its terminal control characters.
    details.lines().for_each(|line| println!("    {}", pinfold::printable(line)));
}
