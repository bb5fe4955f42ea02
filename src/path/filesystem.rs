//! Classifies filesystems by their `f_type`.

use rustix::fs::StatFs;

/// ext4, XFS, Btrfs, tmpfs, ramfs, F2FS, ZFS, bcachefs, SquashFS and EROFS.
const LOCAL_FILESYSTEMS: [u32; 10] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0x0102_1994,
    0x8584_58f6,
    0xf2f5_2010,
    0x2fc1_2fc1,
    0xca45_1a4e,
    0x7371_7368,
    0xe0f5_e1e2,
];

/// Whether only this kernel changes the filesystem, and a file keeps its inode number. That is not
/// so on NFS, FUSE and 9p.
pub(crate) fn is_local_filesystem(filesystem: &StatFs) -> bool {
    LOCAL_FILESYSTEMS.contains(&(filesystem.f_type as u32))
}

/// An overlay's layers must not be modified while it is mounted, so only this kernel changes it.
pub(crate) fn is_overlay_filesystem(filesystem: &StatFs) -> bool {
    filesystem.f_type as u32 == 0x794c_7630
}

/// Whether it is sysfs, cgroup, cgroup2, procfs or devpts, whose files the kernel generates.
#[cfg(feature = "landlock")]
pub(crate) fn is_kernel_filesystem(filesystem: &StatFs) -> bool {
    [0x6265_6572, 0x0027_e0eb, 0x6367_7270, 0x9fa0, 0x1cd1].contains(&(filesystem.f_type as u32))
}
