//! Property test: on random trees and paths, the guard gives the same results as the kernel.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use pinfold::{Guard, OpenOptions};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{
    Scratch, check_property, chmod, create_guard, drop_effective_capabilities, list_directory,
    scale_for_vm,
};

/// A symlink target has at most one `..` and a path has at most four components, so resolution
/// ascends at most this many levels. This many read-only directories above the tree contain every
/// operation.
const PADDING_DEPTH: usize = MAX_LINKS + 4;
const MAX_LINKS: usize = 6;
const DIRECTORIES: [&str; 4] = [".", "a", "a/b", "b"];

#[derive(Clone, Debug)]
struct Tree {
    modes: Vec<u32>,
    /// The parent directory, name and target of each symlink. A leading `/` means the root of the
    /// tree.
    symlinks: Vec<(&'static str, &'static str, String)>,
}

#[derive(Clone, Debug)]
enum Operation {
    /// Read, write, append, truncate, create, create_new.
    Open([bool; 6]),
    Metadata,
    SymlinkMetadata,
    ReadLink,
    List,
    CreateDir,
    RemoveFile,
    RemoveDir,
    RenameTo(&'static str),
    RenameFrom(&'static str),
    HardLinkFrom(&'static str),
}

fn path_strategy(
    components: &'static [&'static str],
    max_length: usize,
) -> impl Strategy<Value = String> {
    let ending = select(&["", "", "", "", "/"][..]);
    (vec(select(components), 1..=max_length), ending).prop_map(|(names, end)| names.join("/") + end)
}

fn tree_strategy() -> impl Strategy<Value = Tree> {
    let mode = prop_oneof![12 => Just(0o755), 1 => select(&[0o000, 0o111, 0o555, 0o666][..])];
    let target =
        (select(&["", "", "../", "/"][..]), path_strategy(&["a", "b", "f", "l", "m", "x", "."], 2));
    let target =
        prop_oneof![target.prop_map(|(start, rest)| start.to_owned() + &rest), Just("..".into())];
    let link = (select(&DIRECTORIES[..]), select(&["l", "m"][..]), target);
    (vec(mode, DIRECTORIES.len() - 1), vec(link, 2..=MAX_LINKS))
        .prop_map(|(modes, symlinks)| Tree { modes, symlinks })
}

fn operations_strategy() -> impl Strategy<Value = Vec<(Operation, String)>> {
    use Operation::*;
    let other = || select(&["f", "a/b", "new"][..]);
    let flags = [0.6, 0.6, 0.2, 0.25, 0.3, 0.15].map(prop::bool::weighted);
    let operation = prop_oneof![
        6 => flags.prop_map(Open),
        7 => select(vec![Metadata, SymlinkMetadata, ReadLink, List, CreateDir, RemoveFile, RemoveDir]),
        1 => other().prop_map(RenameTo),
        1 => other().prop_map(RenameFrom),
        1 => other().prop_map(HardLinkFrom),
    ];
    vec((operation, path_strategy(&["a", "a", "b", "f", "l", "l", "m", "x", ".", ".."], 4)), 30)
}

/// Converts `result` for comparison. If both paths of an operation are invalid, either error may be
/// reported, so the errno is dropped.
fn normalize_result(
    root: &Path,
    operation: &Operation,
    result: io::Result<String>,
) -> Result<String, Option<i32>> {
    let is_missing = |path: PathBuf| path.symlink_metadata().is_err();
    result.map_err(|error| match operation {
        Operation::RenameFrom(other) | Operation::HardLinkFrom(other)
            if is_missing(root.join(other)) =>
        {
            None
        }
        Operation::RenameTo(other) if is_missing(root.join(other).with_file_name(".")) => None,
        // std rejects some option combinations itself, without an errno.
        _ => error.raw_os_error().or(Some(libc::EINVAL)),
    })
}

/// Writes one byte to `file`, and returns its path in `/proc/self/fd` and whether the write
/// succeeded.
fn write_marker(mut file: File) -> String {
    let written = file.write(b"+").is_ok();
    format!("{:?} {written}", fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())))
}

macro_rules! options {
    ($type:ty, $flags:expr) => {
        <$type>::new()
            .read($flags[0])
            .write($flags[1])
            .append($flags[2])
            .truncate($flags[3])
            .create($flags[4])
            .create_new($flags[5])
    };
}

fn apply_with_std(root: &Path, operation: &Operation, path: &Path) -> io::Result<String> {
    let to_empty_string = |()| String::new();
    match operation {
        Operation::Open(flags) => options!(fs::OpenOptions, flags).open(path).map(write_marker),
        Operation::Metadata => fs::metadata(path).map(drop).map(to_empty_string),
        Operation::SymlinkMetadata => fs::symlink_metadata(path).map(drop).map(to_empty_string),
        Operation::ReadLink => fs::read_link(path).map(|target| format!("{target:?}")),
        Operation::List => fs::read_dir(path).map(|entries| entries.count().to_string()),
        Operation::CreateDir => fs::create_dir(path).map(to_empty_string),
        Operation::RemoveFile => fs::remove_file(path).map(to_empty_string),
        Operation::RemoveDir => fs::remove_dir(path).map(to_empty_string),
        Operation::RenameTo(other) => fs::rename(path, root.join(other)).map(to_empty_string),
        Operation::RenameFrom(other) => fs::rename(root.join(other), path).map(to_empty_string),
        Operation::HardLinkFrom(other) => {
            fs::hard_link(root.join(other), path).map(to_empty_string)
        }
    }
}

fn apply_with_guard(
    guard: &Guard,
    root: &Path,
    operation: &Operation,
    path: &Path,
) -> io::Result<String> {
    let to_empty_string = |()| String::new();
    let assert_same_inode = |actual: fs::Metadata, expected: io::Result<fs::Metadata>| {
        assert_eq!(actual.ino(), expected.unwrap().ino(), "{operation:?} {path:?}");
    };
    let result = match operation {
        Operation::Open(flags) => {
            guard.open_with(path, options!(OpenOptions, flags)).map(write_marker)
        }
        Operation::Metadata => guard
            .metadata(path)
            .map(|metadata| assert_same_inode(metadata, path.metadata()))
            .map(to_empty_string),
        Operation::SymlinkMetadata => guard
            .symlink_metadata(path)
            .map(|metadata| assert_same_inode(metadata, path.symlink_metadata()))
            .map(to_empty_string),
        Operation::ReadLink => guard.read_link(path).map(|target| format!("{target:?}")),
        Operation::List => guard.read_dir(path).map(|entries| entries.count().to_string()),
        Operation::CreateDir => guard.create_dir(path).map(to_empty_string),
        Operation::RemoveFile => guard.remove_file(path).map(to_empty_string),
        Operation::RemoveDir => guard.remove_dir(path).map(to_empty_string),
        Operation::RenameTo(other) => guard.rename(path, root.join(other)).map(to_empty_string),
        Operation::RenameFrom(other) => guard.rename(root.join(other), path).map(to_empty_string),
        Operation::HardLinkFrom(other) => {
            guard.hard_link(root.join(other), path).map(to_empty_string)
        }
    };
    result.map_err(|error| {
        error.raw_os_error().map_or_else(|| error.into(), io::Error::from_raw_os_error)
    })
}

fn populate_tree(root: &Path, tree: &Tree) {
    for directory in DIRECTORIES {
        fs::create_dir_all(root.join(directory)).unwrap();
        fs::write(root.join(directory).join("f"), directory).unwrap();
    }
    for (directory, name, target) in &tree.symlinks {
        let target = target.strip_prefix('/').map_or(target.into(), |rest| root.join(rest));
        let _ = symlink(target, root.join(directory).join(name));
    }
    DIRECTORIES[1..]
        .iter()
        .zip(&tree.modes)
        .rev()
        .for_each(|(directory, &mode)| chmod(root.join(directory), mode));
}

/// Removes the contents of `directory`, and appends the path, mode and size of each entry to
/// `entries`.
fn drain_tree(directory: &Path, entries: &mut Vec<(PathBuf, u32, u64)>) {
    chmod(directory, 0o755);
    for path in list_directory(directory).into_iter().map(|name| directory.join(name)) {
        let metadata = path.symlink_metadata().unwrap();
        let size = if metadata.is_dir() { 0 } else { metadata.len() };
        entries.push((path.clone(), metadata.permissions().mode(), size));
        if metadata.is_dir() {
            drain_tree(&path, entries);
        }
        fs::remove_file(&path).or_else(|_| fs::remove_dir(&path)).unwrap();
    }
}

#[test]
fn the_guard_resolves_to_the_same_object_or_errno_as_the_kernel() {
    drop_effective_capabilities();
    let scratch = Scratch::new_in("/dev/shm");
    let root = scratch.workspace.join(["p"; PADDING_DEPTH].join("/"));
    fs::create_dir_all(&root).unwrap();
    root.ancestors().skip(1).take(PADDING_DEPTH).for_each(|directory| chmod(directory, 0o555));
    let guard = create_guard(scratch.policy().write(".").deny("unrelated"));
    let run_operations =
        |tree: &Tree,
         operations: &[(Operation, String)],
         apply: &dyn Fn(&Operation, &Path) -> io::Result<String>| {
            populate_tree(&root, tree);
            let outcomes: Vec<_> = operations
                .iter()
                .map(|(operation, name)| {
                    normalize_result(&root, operation, apply(operation, &root.join(name)))
                })
                .collect();
            let mut remaining = Vec::new();
            drain_tree(&root, &mut remaining);
            (outcomes, remaining)
        };
    check_property(
        scale_for_vm(1000),
        (tree_strategy(), operations_strategy()),
        |(tree, operations)| {
            let expected = run_operations(&tree, &operations, &|operation, path| {
                apply_with_std(&root, operation, path)
            });
            let actual = run_operations(&tree, &operations, &|operation, path| {
                apply_with_guard(&guard, &root, operation, path)
            });
            for (operation, (actual, expected)) in
                operations.iter().zip(actual.0.iter().zip(&expected.0))
            {
                assert_eq!(actual, expected, "{operation:?}");
            }
            assert_eq!(actual.1, expected.1);
        },
    );
    root.ancestors().skip(1).take(PADDING_DEPTH).for_each(|directory| chmod(directory, 0o755));
}
