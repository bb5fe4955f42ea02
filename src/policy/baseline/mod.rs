//! The baseline: the system paths that every policy grants by default.
//!
//! Root reads its own files without any capability, so `/etc` is never granted whole.

mod listing;
mod paths;
mod screening;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub(crate) use paths::{DEVICES, ETC_WITH_NETWORK};
use rustix::fs::CWD;
use rustix::io::Errno;
pub(super) use screening::is_withheld;

use self::listing::Listing;
use self::screening::{Requirement, Verdict, screen_path};
use super::{Deny, Entry, Grant, Key, Net, Source};
use crate::access::Access;
use crate::error::{Context, Result};
use crate::path::{
    FinalComponent, ParentDirCache, ResolutionTrace, Stat, has_no_symlinks, is_normalized,
    path_bytes, path_from_bytes, resolve_path,
};

/// Returns the baseline's grants. Its symlinks are trusted like anchors: they are resolved here,
/// and appended to `traces` so that the jail recreates them.
pub(super) fn baseline_grants(
    net: Net,
    has_exec_list: bool,
    traces: &mut Vec<ResolutionTrace>,
) -> Result<Vec<Grant>> {
    let mut builder =
        BaselineBuilder { grants: Vec::new(), parent_cache: ParentDirCache::default(), traces };
    let store_paths = find_package_store().into_iter().flat_map(|store| {
        std::iter::once(store).chain(paths::STORE_SYMLINKS.split_ascii_whitespace())
    });
    for path in store_paths.chain(paths::SYSTEM.split_ascii_whitespace()) {
        builder.add_path(Access::Read, path.into(), Requirement::None)?;
    }
    for path in paths::PACKAGE_DATA.split_ascii_whitespace() {
        builder.add_untrusted_path(path.into())?;
    }

    // One listing costs less than a lookup of each absent name.
    let etc = Path::new("/etc");
    let etc_listing = Listing::read(CWD, etc).ok();
    let etc_names = etc_listing.as_ref().map(sort_names);
    for (entries, requirement) in [
        (paths::ETC_PUBLIC, Requirement::None),
        (paths::ETC_WORLD_READABLE, Requirement::WorldReadable),
        (paths::ETC_CREDENTIAL_FREE, Requirement::CredentialFree),
    ] {
        for entry in entries.split_ascii_whitespace() {
            for path in expand_entry(etc, etc_names.as_deref(), entry) {
                builder.add_path(Access::Read, path, requirement)?;
            }
        }
    }

    let network = ETC_WITH_NETWORK.iter().filter(|_| !net.is_offline());
    let loaders = paths::LOADERS.iter().filter(|_| has_exec_list);
    for (access, path) in (network.map(|name| (Access::Read, etc.join(name))))
        .chain(DEVICES.iter().map(|path| (Access::Device, path.into())))
        .chain(loaders.map(|path| (Access::Exec, path.into())))
    {
        builder.add_path(access, path, Requirement::None)?;
    }
    Ok(builder.grants)
}

/// Returns a deny for each settings file under `/usr` that may contain a credential, unless
/// `user_entries` grants it by its own path.
pub(super) fn list_baseline_denies(user_entries: &[Entry]) -> impl Iterator<Item = Deny> {
    let is_granted = |path: &Path| {
        (user_entries.iter()).any(|entry| matches!(entry.key, Key::Grant(_)) && path == entry.text)
    };
    (paths::SYSTEM_SETTINGS.into_iter().map(Path::new))
        .filter(move |path| path.exists() && is_withheld(path) && !is_granted(path))
        .map(|path| Deny::for_sandbox_file("it may contain a credential", false, path))
}

/// Returns the store that the system's programs are in. On other distributions a store has only
/// what users put there, which includes copies of their projects.
fn find_package_store() -> Option<&'static str> {
    let contains_shell = |store: &&str| {
        Path::new(store).is_dir()
            && Path::new("/bin/sh").canonicalize().is_ok_and(|shell| shell.starts_with(store))
    };
    paths::STORES.into_iter().find(contains_shell)
}

fn sort_names(listing: &Listing) -> Vec<&[u8]> {
    let mut names: Vec<_> = listing.entries().map(|(name, _)| path_bytes(name)).collect();
    names.sort_unstable();
    names
}

/// Returns the paths that `entry` may match in `directory`, whose listing is `names` if known.
fn expand_entry(directory: &Path, names: Option<&[&[u8]]>, entry: &str) -> Vec<PathBuf> {
    let (component, rest) = entry.split_once('/').unwrap_or((entry, ""));
    let expand_rest = |name: &[u8]| match (directory.join(path_from_bytes(name)), rest) {
        (path, "") => vec![path],
        (path, _) => expand_entry(&path, None, rest),
    };
    let Some((prefix, suffix)) = component.split_once('*') else {
        return match names.is_none_or(|names| names.binary_search(&component.as_bytes()).is_ok()) {
            true => expand_rest(component.as_bytes()),
            false => Vec::new(),
        };
    };
    let is_match = |name: &&[u8]| {
        let rest = name.strip_prefix(prefix.as_bytes());
        rest.is_some_and(|rest| rest.ends_with(suffix.as_bytes()))
    };
    let listing = names.is_none().then(|| Listing::read(CWD, directory).ok()).flatten();
    let listed_names = listing.as_ref().map(sort_names);
    let names = names.or(listed_names.as_deref()).unwrap_or_default().iter().copied();
    names.filter(is_match).flat_map(expand_rest).collect()
}

struct BaselineBuilder<'a> {
    grants: Vec<Grant>,
    parent_cache: ParentDirCache,
    traces: &'a mut Vec<ResolutionTrace>,
}

impl BaselineBuilder<'_> {
    /// Grants the parts of the target of `path` that meet `requirement`.
    fn add_path(&mut self, access: Access, path: PathBuf, requirement: Requirement) -> Result<()> {
        let Some((real_path, stat)) = self.resolve_symlinks(path)? else { return Ok(()) };
        let is_granted = |grant: &Grant| {
            grant.access == access
                && (real_path.as_os_str().as_bytes())
                    .strip_prefix(grant.prefix.as_os_str().as_bytes())
                    .is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
        };
        // `/etc/mtab` resolves into `/proc`, which each jail has a rule for.
        if real_path.starts_with("/proc") || self.grants.iter().any(is_granted) {
            return Ok(());
        }
        let public_paths = match screen_path(&real_path, &stat, requirement) {
            Verdict::Public => vec![real_path],
            Verdict::Partial { public_paths, symlinks } => {
                self.traces.push(ResolutionTrace { symlinks, ..ResolutionTrace::default() });
                public_paths
            }
        };
        let grants =
            public_paths.into_iter().map(|path| Grant::literal(access, path, Source::Baseline));
        self.grants.extend(grants);
        Ok(())
    }

    /// Grants `path` for reading, unless a symlink in it leads outside the baseline.
    fn add_untrusted_path(&mut self, path: PathBuf) -> Result<()> {
        let (grant_count, trace_count) = (self.grants.len(), self.traces.len());
        self.add_path(Access::Read, path, Requirement::None)?;
        if self.traces.len() > trace_count && self.grants.len() > grant_count {
            self.grants.truncate(grant_count);
            self.traces.truncate(trace_count);
        }
        Ok(())
    }

    /// Resolves `path` with a few system calls if its last component is the only symlink on the way.
    fn resolve_single_symlink(&mut self, path: &Path) -> Option<(PathBuf, Stat)> {
        let mut directory = path.parent().filter(|parent| has_no_symlinks(parent))?;
        let target = path.read_link().ok()?;
        let mut rest = path_bytes(&target);
        while let Some(after_dot_dot) = rest.strip_prefix(b"../") {
            (directory, rest) = (directory.parent()?, after_dot_dot);
        }
        // After a slash, the rest would be mistaken for an absolute path.
        if rest.starts_with(b"/") && !target.is_absolute() {
            return None;
        }
        let real_path =
            Some(directory.join(path_from_bytes(rest))).filter(|path| is_normalized(path))?;
        let stat = match real_path.starts_with("/proc") {
            // The jail has its own procfs, in which the rest of the path resolves.
            true => Stat::at(CWD, "/proc"),
            false => self.parent_cache.stat(&real_path),
        };
        let stat = stat.ok()?;
        let symlinks = vec![(path.to_owned(), target)];
        self.traces.push(ResolutionTrace { symlinks, ..ResolutionTrace::default() });
        Some((real_path, stat))
    }

    /// Returns `None` if `path` does not exist or is inaccessible.
    fn resolve_symlinks(&mut self, path: PathBuf) -> Result<Option<(PathBuf, Stat)>> {
        let result = match self.parent_cache.stat(&path) {
            Ok(stat) => return Ok(Some((path, stat))),
            Err(Errno::LOOP) if let Some(resolved) = self.resolve_single_symlink(&path) => {
                return Ok(Some(resolved));
            }
            Err(Errno::LOOP) => resolve_path(&path, FinalComponent::Follow).and_then(|resolved| {
                let stat = *resolved.object()?.1;
                self.traces.push(resolved.trace);
                Ok((resolved.real_path, stat))
            }),
            Err(errno) => Err(errno),
        };
        match result {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS | Errno::LOOP) => Ok(None),
            other => other.map(Some).path_context("resolve", &path),
        }
    }
}
