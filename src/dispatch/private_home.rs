//! Makes the grants beneath the real home directory reachable from the private one.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, mkdirat, symlinkat};
use rustix::io::Errno;

use super::DispatchInputs;
use crate::access::Access;
use crate::error::{Context, Result};
use crate::path::open_no_symlinks;
use crate::regate::GrantResolution;

const DIRECTORY_FLAGS: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);

/// Creates a symlink in the private home for each grant beneath the real home. Earlier commands
/// control the directory's contents, so this follows no symlink and replaces no entry.
pub(super) fn link_home_grants(inputs: &DispatchInputs) -> Result<()> {
    let grants = &inputs.admitted.grants;
    let (Some(private_home), Ok(home)) = (grants.private_home(), &grants.anchors().home) else {
        return Ok(());
    };
    let mut allowances = inputs.effective_grants.list.iter();
    if !allowances
        .any(|allowance| allowance.path == private_home && allowance.access == Access::Write)
    {
        return Ok(());
    }
    let root = open_no_symlinks(CWD, private_home, DIRECTORY_FLAGS)
        .path_context("open the private home", private_home)?;
    let aliases = inputs.admitted.resolved_grants().filter_map(|(_, grant, resolution)| {
        matches!(resolution, GrantResolution::Redirected(..)).then_some(&grant.prefix)
    });
    let granted = inputs.effective_grants.list.iter().map(|allowance| &allowance.path);
    let project_cache = private_home.parent().unwrap_or(private_home);
    // Sorted, so that a directory is linked before the grants beneath it.
    for target in BTreeSet::from_iter(granted.chain(aliases)) {
        let Ok(relative_path) = target.strip_prefix(&home.real_path) else { continue };
        if target.starts_with(project_cache) {
            continue;
        }
        match create_link(root.as_fd(), relative_path, target) {
            // The path is occupied, or a command has changed or removed a directory above it.
            Err(Errno::EXIST | Errno::LOOP | Errno::NOTDIR | Errno::ACCESS | Errno::NOENT) => {}
            result => {
                result.path_context("create the symlink", &private_home.join(relative_path))?
            }
        }
    }
    Ok(())
}

fn create_link(root: BorrowedFd, relative_path: &Path, target: &Path) -> rustix::io::Result<()> {
    let mut names = relative_path.iter();
    let Some(link_name) = names.next_back() else { return Ok(()) };
    let mut parent: Option<OwnedFd> = None;
    for name in names {
        let directory = parent.as_ref().map_or(root, AsFd::as_fd);
        match mkdirat(directory, name, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno),
        }
        parent = Some(open_no_symlinks(directory, name.as_ref(), DIRECTORY_FLAGS)?);
    }
    symlinkat(target, parent.as_ref().map_or(root, AsFd::as_fd), link_name)
}
