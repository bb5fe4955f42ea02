//! File metadata from `statx`.

use std::os::fd::AsFd;

use rustix::fs::{AtFlags, FileType, StatxAttributes, StatxFlags, makedev, statx};
use rustix::io::Result;
use serde::{Deserialize, Serialize};

/// The device and inode numbers that identify a file on this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    /// `st_dev`.
    pub dev: u64,
    /// `st_ino`.
    pub ino: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Stat {
    pub id: Identity,
    pub file_type: FileType,
    pub mode: u16,
    pub uid: u32,
    pub nlink: u32,
    #[cfg_attr(not(feature = "landlock"), allow(dead_code))]
    pub rdev: u64,
    /// Distinguishes an inode from a later one with the same number, if the filesystem records it.
    pub btime: (i64, u32),
    pub ctime: (i64, u32),
    pub is_mount_root: bool,
}

impl Stat {
    pub(crate) fn of(fd: impl AsFd) -> Result<Stat> {
        Stat::at(fd, "")
    }

    /// Does not follow a symlink in the final component.
    pub(crate) fn at(dir: impl AsFd, name: impl rustix::path::Arg) -> Result<Stat> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
        let raw = statx(dir, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
        let file_type = FileType::from_raw_mode(raw.stx_mode.into());
        Ok(Stat {
            id: Identity { dev: makedev(raw.stx_dev_major, raw.stx_dev_minor), ino: raw.stx_ino },
            file_type,
            mode: raw.stx_mode & 0o7777,
            uid: raw.stx_uid,
            nlink: raw.stx_nlink,
            rdev: makedev(raw.stx_rdev_major, raw.stx_rdev_minor),
            btime: (raw.stx_btime.tv_sec, raw.stx_btime.tv_nsec),
            ctime: (raw.stx_ctime.tv_sec, raw.stx_ctime.tv_nsec),
            is_mount_root: raw.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
        })
    }

    pub(crate) fn is_device(&self) -> bool {
        self.file_type.is_char_device() || self.file_type.is_block_device()
    }

    pub(crate) fn has_hard_links(&self) -> bool {
        self.nlink > 1 && !self.file_type.is_dir()
    }
}
