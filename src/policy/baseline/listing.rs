//! A directory's entries, read with fewer system calls and allocations than `std::fs::read_dir`
//! makes. The baseline lists dozens of directories for each policy.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags, RawDir, openat};
use rustix::io::Result;

use crate::path::path_from_bytes;

pub(super) struct Listing {
    fd: OwnedFd,
    /// The concatenated names.
    names: Vec<u8>,
    entries: Vec<(Range<usize>, FileType)>,
}

impl Listing {
    pub(super) fn read(parent: BorrowedFd, path: &Path) -> Result<Listing> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let fd = openat(parent, path, flags, Mode::empty())?;
        let (mut names, mut entries) = (Vec::new(), Vec::new());
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut reader = RawDir::new(&fd, &mut buffer);
        while let Some(entry) = reader.next().transpose()? {
            let name = entry.file_name().to_bytes();
            if !matches!(name, b"." | b"..") {
                entries.push((names.len()..names.len() + name.len(), entry.file_type()));
                names.extend(name);
            }
        }
        Ok(Listing { fd, names, entries })
    }

    /// The name and type of each entry. The type can be [`FileType::Unknown`].
    pub(super) fn entries(&self) -> impl Iterator<Item = (&Path, FileType)> {
        let entries = self.entries.iter().cloned();
        entries.map(|(range, file_type)| (path_from_bytes(&self.names[range]), file_type))
    }
}

impl AsFd for Listing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
