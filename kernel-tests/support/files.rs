//! Inspecting and modifying files and mounts.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use pinfold::Identity;

pub fn path_to_str(path: &Path) -> &str {
    path.to_str().unwrap()
}

pub fn get_identity(path: impl AsRef<Path>) -> Identity {
    let stat = rustix::fs::stat(path.as_ref()).unwrap();
    Identity { dev: stat.st_dev, ino: stat.st_ino }
}

pub fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode)).unwrap();
}

pub fn list_directory(directory: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = entries.map(|name| name.to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// Returns the contents and metadata of every entry under `root`. Adds the owner permissions that
/// it needs to read them, after recording the original mode.
pub fn snapshot_tree(root: &Path) -> BTreeMap<PathBuf, String> {
    let (mut snapshot, mut pending) = (BTreeMap::new(), vec![root.to_owned()]);
    let mut modes = BTreeMap::new();
    while let Some(path) = pending.pop() {
        let metadata = fs::symlink_metadata(&path).unwrap();
        let mode = *modes.entry(metadata.ino()).or_insert(metadata.mode());
        let required_mode = if metadata.is_dir() { 0o700 } else { 0o400 };
        if metadata.mode() & required_mode != required_mode {
            fs::set_permissions(&path, PermissionsExt::from_mode(metadata.mode() | required_mode))
                .unwrap();
        }
        if metadata.is_dir() {
            let mut children: Vec<_> =
                fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()).collect();
            children.sort();
            pending.extend(children);
        }
        let contents =
            metadata.is_file().then(|| String::from_utf8_lossy_owned(fs::read(&path).unwrap()));
        let flags =
            metadata.is_file().then(|| rustix::fs::ioctl_getflags(fs::File::open(&path).unwrap()));
        let mut value = [0; 16];
        let xattr = rustix::fs::lgetxattr(&path, "user.a", &mut value)
            .map(|length| value[..length].to_vec());
        let explicit_mtime =
            Some((metadata.mtime(), metadata.mtime_nsec())).filter(|&(seconds, _)| seconds < 1000);
        let attributes =
            (metadata.nlink(), fs::read_link(&path).ok(), contents, flags, xattr, explicit_mtime);
        snapshot.insert(
            path.strip_prefix(root).unwrap().to_owned(),
            format!("{mode:o} {attributes:?}"),
        );
    }
    snapshot
}

/// A mount that is detached on drop, so that the scratch directory can be removed.
pub struct ScopedMount(std::path::PathBuf);

impl ScopedMount {
    pub fn bind(source: impl AsRef<Path>, destination: impl AsRef<Path>) -> ScopedMount {
        rustix::mount::mount_bind(source.as_ref(), destination.as_ref()).unwrap();
        ScopedMount(destination.as_ref().into())
    }

    pub fn tmpfs(target: impl AsRef<Path>, options: &std::ffi::CStr) -> ScopedMount {
        let flags = rustix::mount::MountFlags::empty();
        rustix::mount::mount("tmpfs", target.as_ref(), "tmpfs", flags, options).unwrap();
        ScopedMount(target.as_ref().into())
    }

    /// Mounts an overlayfs whose lower layer is `target`, or reports a skip.
    pub fn overlay(target: &Path, state_directory: &Path) -> Option<ScopedMount> {
        let [upper, work] = ["upper", "work"].map(|name| state_directory.join(name));
        [&upper, &work].iter().for_each(|path| std::fs::create_dir_all(path).unwrap());
        let [lower, upper, work] = [target, &upper, &work].map(Path::display);
        let options = format!("lowerdir={lower},upperdir={upper},workdir={work}");
        let options = std::ffi::CString::new(options).unwrap();
        let flags = rustix::mount::MountFlags::empty();
        if let Err(errno) = rustix::mount::mount("overlay", target, "overlay", flags, &*options) {
            super::report_skip(&format!("cannot mount an overlayfs: {errno}"));
            return None;
        }
        Some(ScopedMount(target.into()))
    }
}

impl Drop for ScopedMount {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.0, rustix::mount::UnmountFlags::DETACH);
    }
}
