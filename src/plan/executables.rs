//! Denied programs. `execve` opens a program and its ELF interpreter without the broker, so each
//! hard link to one needs a mask or a Landlock rule.

use std::ffi::OsString;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use foldhash::{HashMap, HashSet};
use rustix::fs::{Access, CWD, OFlags, access};
use rustix::io::Errno;
use rustix::process::geteuid;

use crate::error::{Context, Result};
use crate::path::{Identity, Stat, TreeWalker, open_no_symlinks};

/// The number of entries of a denied directory to search before assuming that it contains a
/// program.
const SEARCH_LIMIT: usize = 10_000;

/// Whether `path` is, or contains, an ELF executable. A script does not count: its interpreter
/// opens it, and that open is brokered.
pub(crate) fn contains_executable(path: &Path, stat: &Stat) -> bool {
    let is_program = |path: &Path, stat: &Stat| {
        let read_magic = || {
            let mut magic = Vec::new();
            let file = open_no_symlinks(CWD, path, OFlags::RDONLY | OFlags::NONBLOCK).ok()?;
            fs::File::from(file).take(2).read_to_end(&mut magic).ok().map(|_| magic)
        };
        stat.file_type.is_file()
            && stat.mode & 0o111 != 0
            && read_magic().is_none_or(|magic| magic == b"\x7fE")
    };
    if !stat.file_type.is_dir() {
        return is_program(path, stat);
    }
    let is_searchable = |directory: &Path| access(directory, Access::EXEC_OK).is_ok();
    if !is_searchable(path) {
        return true;
    }
    let mut walker = TreeWalker::new(path, ());
    for _ in 0..=SEARCH_LIMIT {
        let Some(entry) = walker.next_entry() else { return false };
        let Ok(entry) = entry else { return true };
        let path = entry.path();
        match entry.stat() {
            Ok(stat) if stat.file_type.is_dir() && is_searchable(&path) => entry.descend(()),
            Ok(stat) if stat.file_type.is_dir() || is_program(&path, &stat) => return true,
            Err(_) if entry.is_dir() => return true,
            _ => {}
        }
    }
    true
}

/// Finds the other hard links to denied programs.
#[derive(Default)]
pub(crate) struct HardLinkSearch {
    /// For each program, the number of hard links not yet found.
    missing: HashMap<Identity, u32>,
    /// The directory entries found so far, as parent identity and name, so that mount aliases count
    /// once.
    entries: HashSet<(Identity, OsString)>,
}

impl HardLinkSearch {
    pub(crate) fn add_target(&mut self, path: &Path, stat: &Stat) {
        self.missing.entry(stat.id).or_insert(stat.nlink);
        self.record_entry(path, stat);
    }

    fn record_entry(&mut self, path: &Path, stat: &Stat) {
        let dir =
            path.parent().and_then(|dir| Stat::at(CWD, dir).ok()).filter(|_| !stat.is_mount_root);
        let entry = dir.zip(path.file_name()).map(|(dir, name)| (dir.id, name.to_owned()));
        if entry.is_some_and(|entry| self.entries.insert(entry)) {
            self.missing.entry(stat.id).and_modify(|count| *count = count.saturating_sub(1));
        }
    }

    fn is_done(&self) -> bool {
        self.missing.values().all(|&count| count == 0)
    }

    /// Searches each of `roots` in turn, until every hard link is found.
    pub(crate) fn find<'a>(
        mut self,
        roots: impl Iterator<Item = &'a Path>,
    ) -> Result<Vec<(PathBuf, Stat)>> {
        let (devices, inodes): (HashSet<_>, HashSet<_>) =
            self.missing.keys().map(|id| (id.dev, id.ino)).unzip();
        let (mut visited, mut links, mut unreadable) = (HashSet::default(), Vec::new(), Vec::new());
        // No hard link crosses to another filesystem, and each mount in a grant is also a root.
        let mut should_enter = |directory: &Path, unreadable: &mut Vec<PathBuf>| {
            let is_relevant = Stat::at(CWD, directory)
                .is_ok_and(|stat| stat.file_type.is_dir() && devices.contains(&stat.id.dev))
                && visited.insert(directory.to_owned());
            if is_relevant && access(directory, Access::EXEC_OK).is_err() {
                unreadable.push(directory.to_owned());
                return false;
            }
            is_relevant
        };
        for root in roots {
            if self.is_done() || self.record_candidate(root.to_owned(), &mut links) {
                return Ok(links);
            }
            if !should_enter(root, &mut unreadable) {
                continue;
            }
            let mut walker = TreeWalker::new(root, ());
            while let Some(entry) = walker.next_entry() {
                let Ok(entry) = entry.map_err(|error| unreadable.push(error.path)) else {
                    continue;
                };
                if inodes.contains(&entry.ino()) && self.record_candidate(entry.path(), &mut links)
                {
                    return Ok(links);
                }
                if entry.is_dir() && should_enter(&entry.path(), &mut unreadable) {
                    entry.descend(());
                }
            }
        }
        let action = "search for the hard links of a denied program in";
        let searchable = unreadable.into_iter().rev().find_map(filter_searchable);
        searchable
            .map_or(Ok(links), |directory| Err(Errno::ACCESS).path_context(action, &directory))
    }

    /// Adds `path` to `links` if it is a hard link to a target. Returns true if it was the last.
    fn record_candidate(&mut self, path: PathBuf, links: &mut Vec<(PathBuf, Stat)>) -> bool {
        let stat = Stat::at(CWD, &path).ok().filter(|stat| self.missing.contains_key(&stat.id));
        let Some(stat) = stat else { return false };
        self.record_entry(&path, &stat);
        links.push((path, stat));
        self.is_done()
    }
}

/// Returns `dir` if a command has search permission on it, or could get it with `chmod`.
pub(crate) fn filter_searchable(dir: PathBuf) -> Option<PathBuf> {
    let is_owner = Stat::at(CWD, &dir).is_ok_and(|stat| stat.uid == geteuid().as_raw());
    (is_owner || access(&dir, Access::EXEC_OK).is_ok()).then_some(dir)
}
