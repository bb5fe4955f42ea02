//! Determines which paths git tracks, from [the index file](https://git-scm.com/docs/index-format).
//!
//! Running git would apply a configuration that a command may have written. The index is untrusted
//! too, so no access decision depends on it, and one that cannot be parsed tracks nothing.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use foldhash::{HashMap, HashSet};

use crate::path::{PATH_MAX, open_path_fd, path_bytes, path_from_bytes, proc_fd_path};

const MAX_FILE_SIZE: u64 = 256 << 20;
/// SHA-1 and SHA-256. The index does not say which one it uses.
const HASH_SIZES: [usize; 2] = [20, 32];
/// The size of the `stat` fields at the start of an entry.
const STAT_SIZE: usize = 40;
const EXTENDED_FLAG: u16 = 0x4000;
const NAME_LENGTH_MASK: u16 = 0x0fff;

/// Returns each of the real `paths` that is or contains a tracked file, with its git directory.
pub(crate) fn find_tracked_paths<'a>(
    paths: impl Iterator<Item = &'a Path>,
) -> BTreeMap<PathBuf, PathBuf> {
    let mut is_work_tree = HashMap::<&Path, bool>::default();
    let mut by_work_tree = HashMap::<&Path, HashSet<&[u8]>>::default();
    for path in paths {
        let work_tree = path.ancestors().skip(1).find(|&directory| {
            *is_work_tree.entry(directory).or_insert_with(|| directory.join(".git").exists())
        });
        if let Some(work_tree) = work_tree
            && let Ok(relative) = path.strip_prefix(work_tree)
        {
            by_work_tree.entry(work_tree).or_default().insert(path_bytes(relative));
        }
    }
    let mut tracked = BTreeMap::new();
    for (work_tree, candidates) in by_work_tree {
        let Some(git_directory) = find_git_directory(work_tree) else { continue };
        let Some(index) = search_index(&git_directory.join("index"), &candidates) else { continue };
        let shared = index.shared_index.and_then(|hash| {
            search_index(&git_directory.join(format!("sharedindex.{hash}")), &candidates)
        });
        for name in
            index.matches.into_iter().chain(shared.into_iter().flat_map(|shared| shared.matches))
        {
            tracked.insert(work_tree.join(path_from_bytes(name)), git_directory.clone());
        }
    }
    tracked
}

fn find_git_directory(work_tree: &Path) -> Option<PathBuf> {
    let dot_git = work_tree.join(".git").canonicalize().ok()?;
    let Some(contents) = read_regular_file(&dot_git) else { return Some(dot_git) };
    let target = contents.strip_prefix(b"gitdir: ")?.trim_ascii_end();
    work_tree.join(path_from_bytes(target)).canonicalize().ok()
}

fn read_regular_file(path: &Path) -> Option<Vec<u8>> {
    let (handle, _) = open_path_fd(path).ok().filter(|(_, stat)| stat.file_type.is_file())?;
    let file = std::fs::File::open(proc_fd_path(&handle)).ok()?;
    file.metadata().ok().filter(|metadata| metadata.len() <= MAX_FILE_SIZE)?;
    let mut contents = Vec::new();
    file.take(MAX_FILE_SIZE).read_to_end(&mut contents).ok().map(|_| contents)
}

struct IndexSearch<'a> {
    /// The candidates that are an entry's path, or one of its ancestors.
    matches: HashSet<&'a [u8]>,
    /// The hash in the name of the file that holds the other entries of a split index.
    shared_index: Option<String>,
}

fn search_index<'a>(path: &Path, candidates: &HashSet<&'a [u8]>) -> Option<IndexSearch<'a>> {
    let contents = read_regular_file(path)?;
    HASH_SIZES.into_iter().find_map(|hash_size| parse_index(&contents, hash_size, candidates))
}

fn parse_index<'a>(
    contents: &[u8],
    hash_size: usize,
    candidates: &HashSet<&'a [u8]>,
) -> Option<IndexSearch<'a>> {
    let mut input = contents.strip_prefix(b"DIRC")?;
    let version = take_u32(&mut input).filter(|version| (2..=4).contains(version))?;
    let mut search = IndexSearch { matches: HashSet::default(), shared_index: None };
    let max_length = candidates.iter().map(|candidate| candidate.len()).max()?;
    let mut name = Vec::new();
    for _ in 0..take_u32(&mut input)? {
        take_entry(&mut input, version, hash_size, &mut name)?;
        let ends = (1..=name.len().min(max_length))
            .filter(|&end| name.get(end).is_none_or(|&byte| byte == b'/'));
        search.matches.extend(ends.filter_map(|end| candidates.get(&name[..end])));
    }
    while input.len() != hash_size {
        let signature = input.split_off(..4)?;
        let size = take_u32(&mut input)? as usize;
        let extension = input.split_off(..size)?;
        if signature == b"link" {
            search.shared_index = extension.get(..hash_size).map(hex::encode);
        }
    }
    Some(search)
}

/// Consumes one entry, and replaces the previous entry's path in `name` with its own.
fn take_entry(input: &mut &[u8], version: u32, hash_size: usize, name: &mut Vec<u8>) -> Option<()> {
    let initial_length = input.len();
    input.split_off(..STAT_SIZE + hash_size)?;
    let flags = u16::from_be_bytes(input.split_off(..2)?.try_into().ok()?);
    input.split_off(..if flags & EXTENDED_FLAG == 0 { 0 } else { 2 })?;
    let removed_length = if version == 4 { take_varint(input)? } else { name.len() };
    name.truncate(name.len().checked_sub(removed_length)?);
    let suffix_length = input.iter().position(|&byte| byte == 0)?;
    name.extend(input.split_off(..suffix_length)?);
    // Before version 4, NUL bytes pad an entry to a multiple of 8 bytes.
    let padding = if version == 4 { 1 } else { 8 - (initial_length - input.len()) % 8 };
    input.split_off(..padding)?;
    let stored_length = usize::from(flags & NAME_LENGTH_MASK);
    (name.len() < PATH_MAX && name.len() == stored_length).then_some(())
}

fn take_u32(input: &mut &[u8]) -> Option<u32> {
    input.split_off(..4)?.try_into().ok().map(u32::from_be_bytes)
}

/// The offset encoding of gitformat-pack(5).
fn take_varint(input: &mut &[u8]) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let byte = *input.split_off_first()?;
        value |= usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(0x80)?;
    }
}
