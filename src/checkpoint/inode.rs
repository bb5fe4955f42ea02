//! One inode, held by descriptor: reading its state, and restoring its attributes.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{
    self, AtFlags, CWD, FileType, Gid, Mode, OFlags, StatxAttributes, StatxFlags, StatxTimestamp,
    Timestamps, Uid, XattrFlags,
};
use rustix::io::Errno;

use super::format::{FileKind, InodeId, InodeState, Timestamp, Xattr};
use crate::path::proc_fd_path;

pub(super) const OWNER_READ_WRITE: u16 = 0o600;
/// The kernel's `XATTR_SIZE_MAX` and `XATTR_LIST_MAX`.
const XATTR_MAX_SIZE: usize = 1 << 16;

const FILE_TYPES: [(FileKind, FileType); 7] = [
    (FileKind::File, FileType::RegularFile),
    (FileKind::Directory, FileType::Directory),
    (FileKind::Symlink, FileType::Symlink),
    (FileKind::Fifo, FileType::Fifo),
    (FileKind::Socket, FileType::Socket),
    (FileKind::CharacterDevice, FileType::CharacterDevice),
    (FileKind::BlockDevice, FileType::BlockDevice),
];

impl FileKind {
    /// The name that `pinfold diff` prints.
    pub fn name(self) -> &'static str {
        match self {
            FileKind::File => "file",
            FileKind::Directory => "directory",
            FileKind::Symlink => "symlink",
            FileKind::Fifo => "fifo",
            FileKind::Socket => "socket",
            FileKind::CharacterDevice => "character-device",
            FileKind::BlockDevice => "block-device",
        }
    }

    pub(super) fn to_file_type(self) -> FileType {
        FILE_TYPES.iter().find(|(kind, _)| *kind == self).map_or(FileType::Unknown, |pair| pair.1)
    }
}

impl InodeState {
    pub(super) fn is_directory(&self) -> bool {
        self.kind == FileKind::Directory
    }

    pub(super) fn is_file(&self) -> bool {
        self.kind == FileKind::File
    }

    pub(super) fn is_same_inode(&self, other: &InodeState) -> bool {
        (self.id.dev, self.id.ino) == (other.id.dev, other.id.ino)
    }

    /// Compares the type, mode, owner and xattrs.
    pub(super) fn has_same_attributes(&self, other: &InodeState) -> bool {
        (self.kind, self.mode, self.uid, self.gid, &self.xattrs)
            == (other.kind, other.mode, other.uid, other.gid, &other.xattrs)
    }

    /// Compares all that a rollback restores, except a regular file's bytes.
    pub(super) fn has_same_metadata(&self, other: &InodeState) -> bool {
        self.has_same_attributes(other)
            && (self.size, self.mtime, self.rdev, &self.symlink_target)
                == (other.size, other.mtime, other.rdev, &other.symlink_target)
    }
}

#[derive(Debug)]
pub(super) struct Inode {
    pub handle: OwnedFd,
    pub state: InodeState,
    /// The size, excluding holes.
    pub stored_size: u64,
    pub is_mount_root: bool,
}

impl Inode {
    pub(super) fn read(handle: OwnedFd) -> io::Result<Inode> {
        let mask = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
        let stat = fs::statx(&handle, "", AtFlags::EMPTY_PATH, mask)?;
        let file_type = FileType::from_raw_mode(stat.stx_mode.into());
        // An eventfd, or another anonymous inode, has no type.
        let kind = FILE_TYPES.iter().find(|pair| pair.1 == file_type).ok_or(Errno::OPNOTSUPP)?.0;
        let convert = |time: StatxTimestamp| Timestamp(time.tv_sec, time.tv_nsec);
        let has_btime = stat.stx_mask & StatxFlags::BTIME.bits() != 0;
        let state = InodeState {
            id: InodeId {
                dev: fs::makedev(stat.stx_dev_major, stat.stx_dev_minor),
                ino: stat.stx_ino,
                btime: if has_btime { convert(stat.stx_btime) } else { Timestamp::default() },
            },
            kind,
            mode: stat.stx_mode & 0o7777,
            uid: stat.stx_uid,
            gid: stat.stx_gid,
            link_count: stat.stx_nlink,
            size: stat.stx_size,
            rdev: fs::makedev(stat.stx_rdev_major, stat.stx_rdev_minor),
            atime: convert(stat.stx_atime),
            mtime: convert(stat.stx_mtime),
            ctime: convert(stat.stx_ctime),
            symlink_target: match kind {
                FileKind::Symlink => fs::readlinkat(&handle, "", Vec::new())?.into_bytes(),
                _ => Vec::new(),
            },
            xattrs: Vec::new(),
        };
        let mut inode = Inode {
            stored_size: stat.stx_size.min(stat.stx_blocks.saturating_mul(512)),
            is_mount_root: stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
            handle,
            state,
        };
        inode.state.xattrs = inode.with_owner_access(|| inode.read_xattrs())?;
        Ok(inode)
    }

    fn read_xattrs(&self) -> Result<Vec<Xattr>, Errno> {
        let path = proc_fd_path(&self.handle);
        if matches!(fs::listxattr_query(&path), Ok(0) | Err(Errno::OPNOTSUPP)) {
            return Ok(Vec::new());
        }
        let mut buffer = vec![0; XATTR_MAX_SIZE];
        let length = fs::listxattr(&path, &mut buffer[..])?;
        let names = buffer[..length].to_vec();
        let mut xattrs = Vec::new();
        for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
            match fs::getxattr(&path, name, &mut buffer[..]) {
                Ok(length) => xattrs.push((name.to_vec(), buffer[..length].to_vec())),
                Err(Errno::NODATA) => {}
                Err(errno) => return Err(errno),
            }
        }
        xattrs.sort();
        Ok(xattrs)
    }

    pub(super) fn set_mode(&self, mode: u16) -> Result<(), Errno> {
        fs::chmod(proc_fd_path(&self.handle), Mode::from_raw_mode(mode.into()))
    }

    /// Retries `operation` on `EACCES` with the owner's read and write bits temporarily set.
    fn with_owner_access<T>(&self, operation: impl Fn() -> Result<T, Errno>) -> Result<T, Errno> {
        match operation() {
            Err(Errno::ACCESS) => {}
            result => return result,
        }
        let mode = (fs::fstat(&self.handle)?.st_mode & 0o7777) as u16;
        self.set_mode(mode | OWNER_READ_WRITE).map_err(|_| Errno::ACCESS)?;
        let result = operation();
        self.set_mode(mode).and(result)
    }

    /// Reopens the inode, which must be a regular file, through its descriptor.
    pub(super) fn open(&self, access: OFlags) -> io::Result<File> {
        if !self.state.is_file() {
            return Err(Errno::INVAL.into());
        }
        let open = || fs::open(proc_fd_path(&self.handle), access | OFlags::CLOEXEC, Mode::empty());
        Ok(self.with_owner_access(open)?.into())
    }

    /// Sets the owner, xattrs and mode, attempting each even if another fails.
    pub(super) fn restore_attributes(&self, original: &InodeState) -> io::Result<()> {
        let current = Inode::read(self.handle.try_clone()?)?.state;
        if current.has_same_attributes(original) {
            return Ok(());
        }
        // `chown` clears the set-id bits and file capabilities, and an ACL changes the mode.
        let owner_result = self.restore_owner(&current, original);
        let xattr_result = self.with_owner_access(|| self.restore_xattrs(original));
        let mode_result = match original.kind {
            FileKind::Symlink => Ok(()),
            // With the wrong owner, a set-id bit would run another user's program with this
            // process's ids.
            FileKind::File if owner_result.is_err() => self.set_mode(original.mode & 0o1777),
            _ => self.set_mode(original.mode),
        };
        Ok(owner_result.and(xattr_result).and(mode_result)?)
    }

    fn restore_owner(&self, current: &InodeState, original: &InodeState) -> Result<(), Errno> {
        let change_owner = |uid, gid| fs::chownat(&self.handle, "", uid, gid, AtFlags::EMPTY_PATH);
        let gid = (current.gid != original.gid).then(|| Gid::from_raw(original.gid));
        let uid = (current.uid != original.uid).then(|| Uid::from_raw(original.uid));
        // An unprivileged process may be able to set the group, though not the user.
        let group_result = gid.map_or(Ok(()), |gid| change_owner(None, Some(gid)));
        uid.map_or(Ok(()), |uid| change_owner(Some(uid), None)).and(group_result)
    }

    fn restore_xattrs(&self, original: &InodeState) -> Result<(), Errno> {
        let (path, current) = (proc_fd_path(&self.handle), self.read_xattrs()?);
        let mut result = Ok(());
        for (name, _) in &current {
            if !original.xattrs.iter().any(|(original_name, _)| original_name == name) {
                result = result.and(fs::removexattr(&path, &name[..]));
            }
        }
        for (name, value) in original.xattrs.iter().filter(|xattr| !current.contains(xattr)) {
            result = result.and(fs::setxattr(&path, &name[..], value, XattrFlags::empty()));
        }
        result
    }

    pub(super) fn restore_times(&self, original: &InodeState) -> io::Result<()> {
        let times = Timestamps {
            last_access: original.atime.to_timespec(),
            last_modification: original.mtime.to_timespec(),
        };
        Ok(fs::utimensat(CWD, proc_fd_path(&self.handle), &times, AtFlags::empty())?)
    }
}
