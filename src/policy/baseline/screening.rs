//! Excludes the files that may contain a secret from an entry of the baseline.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode};

use super::listing::Listing;
use crate::path::Stat;
use crate::policy::profile::{may_contain_credential, read_text};

/// The condition under which the baseline grants a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Requirement {
    None,
    /// Every user can read it.
    WorldReadable,
    /// Every user can read it, and its text shows no credential.
    CredentialFree,
}

pub(super) enum Verdict {
    Public,
    /// Landlock has no deny rules, so a directory that contains a secret is replaced with its other
    /// entries. The symlinks among them are recreated, but their targets are not granted.
    Partial {
        public_paths: Vec<PathBuf>,
        symlinks: Vec<(PathBuf, PathBuf)>,
    },
}

/// Checks the file or directory tree at `real_path` against `requirement`.
pub(super) fn screen_path(real_path: &Path, stat: &Stat, requirement: Requirement) -> Verdict {
    screen_entry(CWD, "".as_ref(), real_path, stat, requirement)
}

/// Screens the entry `name` of `parent`, whose path is `parent_path`.
fn screen_entry(
    parent: BorrowedFd,
    parent_path: &Path,
    name: &Path,
    stat: &Stat,
    requirement: Requirement,
) -> Verdict {
    let is_public = match requirement {
        Requirement::None => true,
        _ if !Mode::from_raw_mode(stat.mode.into()).contains(Mode::ROTH) => false,
        _ if stat.file_type.is_dir() => match Listing::read(parent, name) {
            Ok(listing) => return screen_directory(&listing, &parent_path.join(name), requirement),
            Err(_) => false,
        },
        Requirement::WorldReadable => true,
        _ => read_text(&parent_path.join(name))
            .is_some_and(|text| !may_contain_credential(&text) && !discards_search_path(&text)),
    };
    match is_public {
        true => Verdict::Public,
        false => Verdict::Partial { public_paths: Vec::new(), symlinks: Vec::new() },
    }
}

/// Whether the settings file at `path` exists, and is omitted because it may contain a credential.
pub(in crate::policy) fn is_withheld(path: &Path) -> bool {
    let Ok(real_path) = path.canonicalize() else { return false };
    Stat::at(CWD, &real_path).is_ok_and(|stat| {
        !matches!(screen_path(&real_path, &stat, Requirement::CredentialFree), Verdict::Public)
    })
}

fn screen_directory(listing: &Listing, directory: &Path, requirement: Requirement) -> Verdict {
    let (mut public_paths, mut symlinks) = (Vec::new(), Vec::new());
    let (mut public_names, mut symlink_names) = (Vec::new(), Vec::new());
    let mut is_public = true;
    for (name, file_type) in listing.entries() {
        if file_type.is_symlink() {
            symlink_names.push(name);
            continue;
        }
        let Ok(stat) = Stat::at(listing, name) else { continue };
        match screen_entry(listing.as_fd(), directory, name, &stat, requirement) {
            // Some filesystems list no file types.
            _ if stat.file_type.is_symlink() => symlink_names.push(name),
            Verdict::Public => public_names.push(name),
            Verdict::Partial { public_paths: inner_paths, symlinks: inner_symlinks } => {
                is_public = false;
                public_paths.extend(inner_paths);
                symlinks.extend(inner_symlinks);
            }
        }
    }
    if is_public {
        return Verdict::Public;
    }
    public_paths.extend(public_names.into_iter().map(|name| directory.join(name)));
    let read_target = |path: PathBuf| path.read_link().ok().map(|target| (path, target));
    let symlink_paths = symlink_names.into_iter().map(|name| directory.join(name));
    symlinks.extend(symlink_paths.filter_map(read_target));
    Verdict::Partial { public_paths, symlinks }
}

/// Whether a shell's start-up file overwrites `PATH`, as Debian's `/etc/profile` does. The user's
/// own start-up files would add the toolchains back, but a jail does not have them.
fn discards_search_path(text: &str) -> bool {
    text.lines().any(|line| {
        let value = line.trim_start().trim_start_matches("export ").strip_prefix("PATH=");
        value.is_some_and(|value| !value.contains("PATH"))
    })
}
