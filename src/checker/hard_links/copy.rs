//! Separates one path of a file from its other hard links.

use std::ffi::OsString;
use std::fs::{File, FileTimes};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, fchown};

use rustix::fs::{
    AtFlags, Mode, OFlags, RenameFlags, XattrFlags, fchmod, fgetxattr, flistxattr, fsetxattr,
    openat, renameat, renameat_with, unlinkat,
};
use rustix::io::Errno;

use crate::checker::{AccessChecker, CheckError, Mutation};
use crate::journal::generate_random_id;
use crate::path::{ResolvedPath, Stat, proc_fd_path};

/// The kernel's `XATTR_LIST_MAX` and `XATTR_SIZE_MAX`.
const XATTR_BUFFER_SIZE: usize = 65536;

/// Replaces `entry` with a copy. Returns the name under which the original was unlinked, or `None`
/// if another process replaced `entry` first.
pub(crate) fn replace_with_copy(
    checker: &AccessChecker,
    entry: &ResolvedPath,
) -> Result<Option<OsString>, CheckError> {
    let (handle, stat) = entry.object()?;
    let (directory, name) = (&entry.dir, &entry.name);
    let temporary_name =
        OsString::from(format!(".pinfold-{}", generate_random_id().map_err(|_| Errno::IO)?));
    checker.save(Mutation::Create(&entry.real_path.with_file_name(&temporary_name)))?;
    checker.save_before_remove(entry)?;
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let copy = openat(directory, &temporary_name, flags, Mode::RUSR | Mode::WUSR)?.into();
    let exchange =
        || renameat_with(directory, &temporary_name, directory, name, RenameFlags::EXCHANGE);
    let copied =
        copy_file(handle, copy).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO));
    // A plain rename would destroy a file that was moved to `name` during the copy.
    let result = match copied.and_then(|()| exchange()) {
        Ok(()) if Stat::at(directory, &temporary_name)?.id == stat.id => {
            Ok(Some(temporary_name.clone()))
        }
        Ok(()) => {
            exchange()?;
            Ok(None)
        }
        Err(Errno::NOENT) => Ok(None),
        // The filesystem has no `RENAME_EXCHANGE`, as on NFS.
        Err(Errno::INVAL) => match Stat::at(directory, name) {
            Ok(found) if found.id == stat.id => {
                renameat(directory, &temporary_name, directory, name).map(|()| Some(name.clone()))
            }
            _ => Ok(None),
        },
        Err(errno) => Err(errno),
    };
    let _ = unlinkat(directory, &temporary_name, AtFlags::empty());
    Ok(result?)
}

/// Copies the contents, group, extended attributes, mode and times.
fn copy_file(original: &OwnedFd, mut copy: File) -> io::Result<()> {
    let mut original = File::open(proc_fd_path(original))?;
    let metadata = original.metadata()?;
    // `copy_file_range` shares the extents on filesystems that support reflinks.
    io::copy(&mut original, &mut copy)?;
    // This fails for a group that the user is not in, or that the jail does not map.
    let _ = fchown(&copy, None, Some(metadata.gid()));
    let (mut names, mut value) = (vec![0; XATTR_BUFFER_SIZE], vec![0; XATTR_BUFFER_SIZE]);
    let names_length = flistxattr(&original, &mut names[..]).unwrap_or(0);
    for name in names[..names_length].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        let length = fgetxattr(&original, name, &mut value[..])?;
        match fsetxattr(&copy, name, &value[..length], XattrFlags::empty()) {
            // Setting a `security.*` attribute needs a capability.
            Err(_) if name.starts_with(b"security.") => {}
            result => result?,
        }
    }
    fchmod(&copy, Mode::from_raw_mode(metadata.mode()))?;
    let times = FileTimes::new().set_accessed(metadata.accessed()?);
    copy.set_times(times.set_modified(metadata.modified()?))
}
