//! The inputs of the scale suite.

use std::process::Command;
use std::{env, fs};

use anyhow::Result;
use pinfold::{Guard, Journal, Policy};

use super::operation::{JOURNAL_FILE, Operation};
use crate::measure::run_command;

pub struct Workload {
    pub name: &'static str,
    /// The smaller of the two sizes.
    pub size: usize,
    pub operation: Operation,
    pub script: &'static str,
    /// Creates the files for a size in the current directory, and returns the policy file's text.
    pub create_input: fn(usize) -> Result<String>,
}

impl Workload {
    const fn new(
        name: &'static str,
        size: usize,
        create_input: fn(usize) -> Result<String>,
    ) -> Self {
        Workload { name, size, operation: Operation::Run, script: "", create_input }
    }

    const fn with_operation(self, operation: Operation, script: &'static str) -> Self {
        Workload { operation, script, ..self }
    }
}

const WRITE: &str = "write = ['.']\n";
const PATTERNS: &str = "deny = ['**/*.pem', '**/.env*', '**/id_rsa']\n";
const READ_FILES: &str = "grep -r contents tree >/dev/null";
const REMOVE_FILES: &str = "rm -r tree";

pub const WORKLOADS: &[Workload] = &[
    Workload::new("start, deny patterns, one directory of files", 10_000, |size| {
        create_files((0..size).map(|index| format!("tree/f{index}")))?;
        Ok([WRITE, PATTERNS].concat())
    }),
    Workload::new("start, deny patterns, nested directories", 300, create_deep_tree_with_denies),
    Workload::new("start, files that a deny pattern matches", 300, |size| {
        create_files(list_paths(size).map(|path| path + ".pem"))?;
        Ok([WRITE, PATTERNS].concat())
    }),
    Workload::new("start, denies", 1000, |size| create_listed_files("deny", size)),
    Workload::new("start, write denies", 1000, |size| create_listed_files("deny-write", size)),
    Workload::new("start, redactions", 1000, |size| create_listed_files("redact", size)),
    Workload::new("start, exceptions", 1000, |size| {
        Ok(create_listed_files("except", size)? + "deny = ['tree']\n")
    }),
    Workload::new("start, absent write grants", 1000, |size| {
        Ok("read = ['.']\n".to_owned() + &format_list("write", (0..size).map(|n| format!("o{n}"))))
    }),
    Workload::new("start, network rules", 1000, |size| {
        let hosts = (0..size).map(|index| format!("*.host{index}.test"));
        Ok(WRITE.to_owned() + &format_list("allow-host", hosts))
    }),
    Workload::new("start, git profile, repositories", 20, |size| {
        for directory in (0..size).map(|index| format!("tree/r{index}")).chain([".".into()]) {
            run_command(Command::new("git").args(["init", &directory]))?;
        }
        Ok(format!("{WRITE}profile = ['git']"))
    }),
    Workload::new("start, git profile, nested directories", 300, |size| {
        run_command(Command::new("git").arg("init"))?;
        create_deep_tree(size).map(|_| format!("{WRITE}profile = ['git']"))
    }),
    Workload::new("start, go profile, hard links", 2000, |size| create_linked_files("go", size)),
    Workload::new("start, java profile, hard links", 2000, |size| {
        create_linked_files("java", size)
    }),
    Workload::new("start, node profile, hard links", 2000, |size| {
        create_linked_files("node", size)
    }),
    Workload::new("start, python profile, hard links", 2000, |size| {
        create_linked_files("python", size)
    }),
    Workload::new("start, rust profile, hard links", 2000, |size| {
        create_linked_files("rust", size)
    }),
    Workload::new("`grep -r` under denies, nested directories", 300, create_deep_tree_with_denies)
        .with_operation(Operation::Run, READ_FILES),
    Workload::new("`check`, grants", 1000, |size| {
        create_files(list_paths(size))?;
        Ok(format_list("read", list_paths(size)))
    })
    .with_operation(Operation::Check, ""),
    Workload::new("`check`, denies", 1000, |size| create_listed_files("deny", size))
        .with_operation(Operation::Check, ""),
    Workload::new("remove and roll back, files", 1000, create_tree)
        .with_operation(Operation::RollBack, REMOVE_FILES),
    Workload::new("remove and roll back, nested directories", 100, create_deep_tree)
        .with_operation(Operation::RollBack, REMOVE_FILES),
    Workload::new("learn from `grep -r`, files", 2000, create_tree)
        .with_operation(Operation::Learn, READ_FILES),
    Workload::new("learn from `grep -r`, nested directories", 100, create_deep_tree)
        .with_operation(Operation::Learn, READ_FILES),
    Workload::new("read a journal, events", 10_000, create_journal)
        .with_operation(Operation::ReadJournal, ""),
];

/// Lists `count` paths, ten in each directory.
fn list_paths(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|index| format!("tree/d{}/f{}", index / 10, index % 10))
}

fn format_list(key: &str, values: impl Iterator<Item = String>) -> String {
    format!("{key} = {:?}\n", Vec::from_iter(values))
}

fn create_files(mut paths: impl Iterator<Item = String>) -> Result<()> {
    paths.try_for_each(|path| {
        fs::create_dir_all(path.rsplit_once('/').map_or(".", |(directory, _)| directory))?;
        Ok(fs::write(path, "KEY=contents\n")?)
    })
}

fn create_tree(file_count: usize) -> Result<String> {
    create_files(list_paths(file_count)).map(|()| WRITE.into())
}

/// Creates files, and a policy that lists each of them under `key`.
fn create_listed_files(key: &str, count: usize) -> Result<String> {
    Ok(create_tree(count)? + &format_list(key, list_paths(count)))
}

/// Creates files that each have another link outside the write grant, as in a package store.
fn create_linked_files(profile: &str, count: usize) -> Result<String> {
    let policy = create_tree(count)? + &format!("profile = ['{profile}']");
    fs::create_dir("../store")?;
    let mut paths = list_paths(count).enumerate();
    paths.try_for_each(|(index, path)| fs::hard_link(path, format!("../store/{index}")))?;
    Ok(policy)
}

/// Creates `depth` nested directories. Each also has a file and an empty directory.
fn create_deep_tree(depth: usize) -> Result<String> {
    let root = env::current_dir()?;
    for name in std::iter::once("tree").chain(std::iter::repeat_n("d", depth)) {
        fs::create_dir(name)?;
        env::set_current_dir(name)?;
        fs::create_dir("empty")?;
        fs::write("file", "contents\n")?;
    }
    env::set_current_dir(root)?;
    Ok(WRITE.into())
}

fn create_deep_tree_with_denies(depth: usize) -> Result<String> {
    Ok(create_deep_tree(depth)? + PATTERNS)
}

/// Records `event_count` accesses by a guard.
fn create_journal(event_count: usize) -> Result<String> {
    let journal = Journal::open(JOURNAL_FILE)?.with_sync(false);
    let guard = Guard::with_journal(&Policy::new().write(".").freeze()?, journal)?;
    fs::write("file", "")?;
    (0..event_count).try_for_each(|_| guard.open("file").map(drop))?;
    Ok(WRITE.into())
}
