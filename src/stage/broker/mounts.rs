//! Distinguishes the jail's mounts from the host's, to which an inherited descriptor still refers.

use std::os::fd::OwnedFd;
use std::sync::Mutex;

use foldhash::HashSet;
use rustix::fs::{AtFlags, StatxFlags, statx};
use rustix::io::Result;

use super::lock;
use super::procfs::Procfs;

/// The ids of the mounts in the jail's namespace, as last read.
#[derive(Default)]
pub(super) struct JailMounts(Mutex<HashSet<u64>>);

impl JailMounts {
    /// Whether `handle` was reached through one of the jail's mounts.
    pub(super) fn contains(&self, procfs: &Procfs, handle: &OwnedFd) -> Result<bool> {
        let mount_id = statx(handle, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id;
        let mut mount_ids = lock(&self.0);
        if !mount_ids.contains(&mount_id) {
            let parse_id = |line: &[u8]| {
                str::from_utf8(line.split(|&byte| byte == b' ').next()?).ok()?.parse().ok()
            };
            let table = procfs.read("self/mountinfo")?;
            *mount_ids = table.split(|&byte| byte == b'\n').filter_map(parse_id).collect();
        }
        Ok(mount_ids.contains(&mount_id))
    }
}
