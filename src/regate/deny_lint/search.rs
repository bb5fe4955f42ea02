//! A breadth-first search for a pattern's matches, with a budget. It only supplies evidence for
//! diagnostics, so it may stop early; enforcement never depends on it.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use foldhash::HashMap;

use crate::path::path_bytes;
use crate::policy::Pattern;

/// These contain third-party files, such as test keys, which say nothing about the user's intent.
const SKIPPED_DIRECTORIES: [&str; 8] =
    [".git", "node_modules", "target", "vendor", ".venv", "venv", "site-packages", "__pycache__"];

/// The work that all searches of one policy may do together.
pub(crate) struct Budget {
    pub directory_count: usize,
    /// Directory entries read or compared with a pattern.
    pub step_count: usize,
}

struct Entry {
    name: OsString,
    is_dir: bool,
}

pub(crate) struct Search {
    budget: Budget,
    listings: HashMap<PathBuf, Rc<[Entry]>>,
}

pub(crate) enum Outcome {
    Found(PathBuf),
    NotFound,
    BudgetExhausted,
}

impl Search {
    pub(crate) fn new(budget: Budget) -> Search {
        Search { budget, listings: HashMap::default() }
    }

    /// Finds the shallowest match of `pattern` beneath `root` that `accept` returns true for.
    pub(crate) fn find_match(
        &mut self,
        root: &Path,
        pattern: &Pattern,
        accept: impl Fn(&Path) -> bool,
    ) -> Outcome {
        let mut pending = VecDeque::from([(root.to_owned(), pattern.start)]);
        while let Some((directory, states)) = pending.pop_front() {
            let Some(entries) = self.list_directory(&directory) else {
                return Outcome::BudgetExhausted;
            };
            for Entry { name, is_dir } in entries.iter() {
                let name_bytes = path_bytes(name.as_ref());
                let next_states = pattern.step(states, name_bytes);
                if pattern.is_match(next_states) {
                    let path = directory.join(name);
                    if accept(&path) {
                        return Outcome::Found(path);
                    }
                } else if *is_dir
                    && next_states != 0
                    && (!SKIPPED_DIRECTORIES.iter().any(|skipped| name == skipped)
                        || pattern.step_literal(states, name_bytes) != 0)
                {
                    pending.push_back((directory.join(name), next_states));
                }
            }
        }
        Outcome::NotFound
    }

    /// The sorted entries of `directory`, or `None` if the budget does not cover them.
    fn list_directory(&mut self, directory: &Path) -> Option<Rc<[Entry]>> {
        let budget = &mut self.budget;
        if !self.listings.contains_key(directory) {
            budget.directory_count = budget.directory_count.checked_sub(1)?;
            let entries = directory.read_dir().into_iter().flatten().map_while(Result::ok);
            let mut entries = Vec::from_iter(entries.take(budget.step_count).map(|entry| Entry {
                name: entry.file_name(),
                is_dir: entry.file_type().is_ok_and(|kind| kind.is_dir()),
            }));
            entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
            self.listings.insert(directory.to_owned(), entries.into());
        }
        let entries = &self.listings[directory];
        budget.step_count = budget.step_count.saturating_sub(entries.len() + 1);
        (budget.step_count > 0).then(|| entries.clone())
    }
}
