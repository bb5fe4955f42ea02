//! The guard's file operations.

use std::ffi::OsString;
use std::os::fd::{IntoRawFd, RawFd};
use std::os::unix::fs::MetadataExt;

use pinfold::OpenOptions;
use pyo3::prelude::*;
use rustix::fs::OFlags;

use crate::call::{DetachOnDrop, call_detached};
use crate::value::OsText;

#[pyclass(frozen, module = "pinfold._native")]
pub struct Guard(pub DetachOnDrop<pinfold::Guard>);

/// The first seven fields of `os.stat_result`, then `st_blksize`, `st_blocks` and `st_rdev`, then
/// the access, modification and change times in nanoseconds.
type StatFields = ([u64; 7], [u64; 3], [i128; 3]);

#[pymethods]
impl Guard {
    /// An `opener` for `io.open`.
    fn open(&self, py: Python<'_>, path: OsText, flags: u32) -> PyResult<RawFd> {
        let flags = OFlags::from_bits_retain(flags);
        let mut options = OpenOptions::new();
        options
            .read(!flags.contains(OFlags::WRONLY))
            .write(flags.intersects(OFlags::WRONLY | OFlags::RDWR))
            .append(flags.contains(OFlags::APPEND))
            .truncate(flags.contains(OFlags::TRUNC))
            .create(flags.contains(OFlags::CREATE))
            .create_new(flags.contains(OFlags::EXCL));
        call_detached(py, || Ok(self.0.open_with(path, &options)?.into_raw_fd()))
    }

    fn read(&self, py: Python<'_>, path: OsText) -> PyResult<Vec<u8>> {
        call_detached(py, || Ok(self.0.read(path)?))
    }

    fn write(&self, py: Python<'_>, path: OsText, data: &[u8], is_atomic: bool) -> PyResult<()> {
        call_detached(py, || {
            Ok(if is_atomic { self.0.write_atomic(path, data) } else { self.0.write(path, data) }?)
        })
    }

    fn stat(&self, py: Python<'_>, path: OsText, follows_symlinks: bool) -> PyResult<StatFields> {
        let stat = call_detached(py, || {
            Ok(if follows_symlinks {
                self.0.metadata(path)
            } else {
                self.0.symlink_metadata(path)
            }?)
        })?;
        let (mode, uid, gid) = (stat.mode().into(), stat.uid().into(), stat.gid().into());
        let times = [
            (stat.atime(), stat.atime_nsec()),
            (stat.mtime(), stat.mtime_nsec()),
            (stat.ctime(), stat.ctime_nsec()),
        ];
        Ok((
            [mode, stat.ino(), stat.dev(), stat.nlink(), uid, gid, stat.size()],
            [stat.blksize(), stat.blocks(), stat.rdev()],
            times.map(|(seconds, fraction)| {
                i128::from(seconds) * 1_000_000_000 + i128::from(fraction)
            }),
        ))
    }

    fn exists(&self, py: Python<'_>, path: OsText) -> PyResult<bool> {
        call_detached(py, || Ok(self.0.exists(path)?))
    }

    fn list_directory(&self, py: Python<'_>, path: OsText) -> PyResult<Vec<OsString>> {
        call_detached(py, || {
            self.0.read_dir(path)?.map(|entry| Ok(entry?.file_name().to_owned())).collect()
        })
    }

    fn create_directory(&self, py: Python<'_>, path: OsText, is_recursive: bool) -> PyResult<()> {
        call_detached(py, || {
            Ok(if is_recursive { self.0.create_dir_all(path) } else { self.0.create_dir(path) }?)
        })
    }

    fn remove_directory(&self, py: Python<'_>, path: OsText, is_recursive: bool) -> PyResult<()> {
        call_detached(py, || {
            Ok(if is_recursive { self.0.remove_dir_all(path) } else { self.0.remove_dir(path) }?)
        })
    }

    fn remove_file(&self, py: Python<'_>, path: OsText) -> PyResult<()> {
        call_detached(py, || Ok(self.0.remove_file(path)?))
    }

    fn rename(&self, py: Python<'_>, source: OsText, destination: OsText) -> PyResult<()> {
        call_detached(py, || Ok(self.0.rename(source, destination)?))
    }

    fn create_hard_link(&self, py: Python<'_>, source: OsText, link: OsText) -> PyResult<()> {
        call_detached(py, || Ok(self.0.hard_link(source, link)?))
    }

    fn create_symlink(&self, py: Python<'_>, target: OsText, link: OsText) -> PyResult<()> {
        call_detached(py, || Ok(self.0.symlink(target, link)?))
    }

    fn read_link(&self, py: Python<'_>, path: OsText) -> PyResult<OsString> {
        call_detached(py, || Ok(self.0.read_link(path)?.into()))
    }

    fn check(&self, py: Python<'_>, access: &str, path: OsText) -> PyResult<String> {
        call_detached(py, || Ok(self.0.check(access.parse()?, path)?.rule))
    }

    fn is_granted(&self, py: Python<'_>, access: &str, path: OsText) -> PyResult<bool> {
        call_detached(py, || Ok(self.0.is_granted(access.parse()?, path)?))
    }
}
