//! Detects changes to the pinned paths, after bwrap has failed to mount them.

use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::{Pinned, replaced_grant_error};
use crate::error::Error;
use crate::path::open_path_fd;

/// The current time on the clock that the kernel takes a `ctime` from.
pub(crate) fn read_ctime_clock() -> (i64, u32) {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    (now.tv_sec, now.tv_nsec as u32)
}

impl Pinned {
    /// Returns the refusal for the first grant whose path no longer resolves to its pinned inode.
    pub(crate) fn find_replaced_grant(&self) -> Option<Error> {
        let pins = self.plan.pins.iter().zip(&self.identities);
        let mut grants = pins.filter(|(pin, identity)| pin.access.is_some() && identity.is_some());
        let replaced = grants.find(|(pin, identity)| match open_path_fd(&pin.path) {
            Ok((_, stat)) => Some(stat.id) != **identity,
            Err(errno) => matches!(errno, Errno::LOOP | Errno::NOENT | Errno::NOTDIR),
        });
        replaced.map(|(pin, _)| replaced_grant_error(pin))
    }

    /// Whether a pinned path or one of its ancestors has a `ctime` of `time` or later. That is true
    /// of a path that was renamed and restored, and of a directory in which any entry changed.
    pub(crate) fn has_path_changed_since(&self, time: (i64, u32)) -> bool {
        let paths = self.plan.pins.iter().flat_map(|pin| pin.path.ancestors());
        let paths: foldhash::HashSet<_> = paths.collect();
        paths
            .into_iter()
            .any(|path| open_path_fd(path).map_or(true, |(_, stat)| stat.ctime >= time))
    }
}
