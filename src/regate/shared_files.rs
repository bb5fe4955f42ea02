//! The files in write grants that also have a hard link outside them, as package managers create
//! from their caches.

use std::path::Path;
use std::time::SystemTime;

use foldhash::HashSet;
use rustix::fs::CWD;
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use super::EffectiveGrants;
use crate::access::Rights;
use crate::checker::{InodeKey, LinkCounter, Scanner};
use crate::error::Result;
use crate::path::Stat;
use crate::policy::{Grants, Profile, Source};

/// The inodes that are copied before a command or the guard changes them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct SharedFiles {
    inodes: HashSet<InodeKey>,
    /// Set if the scan could not list a directory that the command could `chmod`.
    incomplete: Option<IncompleteScan>,
}

/// Any file with several hard links counts as shared, unless it is in `internal` or newer than
/// `end_time`.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct IncompleteScan {
    /// The inodes whose links were all found.
    internal: HashSet<InodeKey>,
    /// A file with a later birth time was created by the command.
    end_time: (i64, u32),
}

impl SharedFiles {
    /// Whether `grants` has a toolchain profile.
    pub(crate) fn are_protected(grants: &Grants) -> bool {
        grants.profiles().iter().any(|&profile| profile != Profile::Git)
    }

    /// Scans the write grants, if `grants` has a toolchain profile.
    pub(crate) fn scan(grants: &Grants, effective_grants: &EffectiveGrants) -> Result<SharedFiles> {
        if !SharedFiles::are_protected(grants) {
            return Ok(SharedFiles::default());
        }
        let is_writable =
            |path: &Path| effective_grants.region.rights(path).contains(Rights::WRITE);
        if is_writable("/".as_ref()) {
            return Ok(SharedFiles::default());
        }
        let anchors = grants.anchors();
        let contains_home =
            |path: &Path| anchors.home.as_ref().is_ok_and(|home| home.real_path.starts_with(path));
        let writable =
            effective_grants.list.iter().filter(|grant| grant.rights.contains(Rights::WRITE));
        // A profile's cache is written only by jails, and a home contains the host's caches. Both
        // are large, so they are scanned only to find the remaining links of a project's file.
        let (secondary, projects): (Vec<_>, Vec<_>) = writable.clone().partition(|grant| {
            matches!(grant.source, Source::Profile(_)) || contains_home(&grant.path)
        });
        let cwd = anchors.cwd.iter().map(|cwd| &*cwd.real_path);
        let cwd = cwd.filter(|cwd| is_writable(cwd) && !contains_home(cwd));

        let (mut scanner, mut counter) = (Scanner::default(), LinkCounter::default());
        for root in projects.iter().map(|grant| &*grant.path).chain(cwd) {
            let select = |_: &Path, _: &Path, stat: &Stat| {
                (stat.file_type.is_file() && stat.has_hard_links()).then_some(*stat)
            };
            scanner
                .scan_tree(root, |_, _| true, select)?
                .iter()
                .for_each(|stat| counter.count_link(stat));
        }
        let is_owner = |path| Stat::at(CWD, path).is_ok_and(|stat| stat.uid == geteuid().as_raw());
        let is_incomplete = scanner.unreadable.iter().any(is_owner);
        for grant in secondary {
            if counter.select_inodes(true).next().is_none() {
                break;
            }
            let select =
                |_: &Path, _: &Path, stat: &Stat| counter.has_unseen_links(stat).then_some(*stat);
            let links = scanner.scan_tree(&grant.path, |_, _| true, select)?;
            links.iter().for_each(|stat| counter.count_link(stat));
        }

        // A grant of a single file names its inode, which is then meant to change.
        let granted_inodes = writable.filter_map(|grant| grant.stat.as_ref().map(InodeKey::of));
        let granted_inodes: HashSet<_> = granted_inodes.collect();
        let inodes = counter.select_inodes(true).filter(|inode| !granted_inodes.contains(inode));
        let inodes = inodes.collect();
        let incomplete = is_incomplete.then(|| {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            IncompleteScan {
                internal: counter.select_inodes(false).chain(granted_inodes).collect(),
                end_time: (now.as_secs() as i64, now.subsec_nanos()),
            }
        });
        Ok(SharedFiles { inodes, incomplete })
    }

    #[cfg(feature = "landlock")]
    pub(crate) fn is_empty(&self) -> bool {
        self.inodes.is_empty() && self.incomplete.is_none()
    }

    /// Ignores the current link count of a scanned inode: a command can lower it by unlinking the
    /// project's entry while it holds a descriptor.
    pub(crate) fn contains(&self, stat: &Stat) -> bool {
        let inode = InodeKey::of(stat);
        let may_be_shared = |scan: &IncompleteScan| {
            stat.has_hard_links() && stat.btime < scan.end_time && !scan.internal.contains(&inode)
        };
        stat.file_type.is_file()
            && (self.inodes.contains(&inode) || self.incomplete.as_ref().is_some_and(may_be_shared))
    }
}
