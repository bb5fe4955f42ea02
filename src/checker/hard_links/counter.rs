//! Comparing the directory entries that a scan found with each inode's link count.

use foldhash::HashMap;

use crate::checker::deny_matches::InodeKey;
use crate::path::Stat;

/// For each inode, the number of hard links that have not been seen.
#[derive(Default)]
pub(crate) struct LinkCounter(HashMap<InodeKey, u32>);

impl LinkCounter {
    /// Records one directory entry. A bind mount of a file is not a link to it.
    pub(crate) fn count_link(&mut self, stat: &Stat) {
        let unseen_count = self.0.entry(InodeKey::of(stat)).or_insert(stat.nlink);
        *unseen_count = unseen_count.saturating_sub(u32::from(!stat.is_mount_root));
    }

    pub(crate) fn has_unseen_links(&self, stat: &Stat) -> bool {
        self.0.get(&InodeKey::of(stat)).is_some_and(|&unseen_count| unseen_count > 0)
    }

    /// The inodes that have unseen links if `has_unseen_links`, and otherwise the rest.
    pub(crate) fn select_inodes(&self, has_unseen_links: bool) -> impl Iterator<Item = InodeKey> {
        let entries = self.0.iter().filter(move |(_, count)| (**count > 0) == has_unseen_links);
        entries.map(|(inode, _)| *inode)
    }
}
