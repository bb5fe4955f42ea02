//! The mount table, and the aliases that bind mounts give to a path.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{ancestors_from_root, join_nonempty, path_bytes, path_from_bytes};
use crate::fork::ProcessLocal;

#[derive(Debug)]
struct Mount {
    id: Box<[u8]>,
    parent: Box<[u8]>,
    device: Box<[u8]>,
    /// The root of the mount within its filesystem.
    root: PathBuf,
    mount_point: PathBuf,
    #[cfg_attr(not(feature = "landlock"), expect(dead_code))]
    filesystem_type: Box<[u8]>,
}

/// A snapshot of a mount namespace, parsed from
/// [mountinfo](https://man7.org/linux/man-pages/man5/proc_pid_mountinfo.5.html).
#[derive(Debug, Default)]
pub(crate) struct MountTable {
    #[cfg_attr(not(feature = "landlock"), allow(dead_code))]
    pub text: Vec<u8>,
    mounts: Vec<Mount>,
    by_mount_point: HashMap<Box<[u8]>, Vec<usize>>,
    by_device: HashMap<Box<[u8]>, Vec<usize>>,
    /// The length of the longest mount point. Longer ancestors of a deep path are not hashed.
    max_mount_point_length: usize,
}

impl MountTable {
    pub(crate) fn parse(text: Vec<u8>) -> MountTable {
        let mut table = MountTable::default();
        for line in text.split(|&byte| byte == b'\n') {
            let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
            let [id, parent, device, root, mount_point, ref rest @ ..] = fields[..] else {
                continue;
            };
            // A hyphen ends the optional fields.
            let type_field = rest.iter().skip_while(|field| **field != b"-").nth(1);
            let filesystem_type = type_field.copied().unwrap_or_default().into();
            let (id, parent, root, mount_point) =
                (id.into(), parent.into(), unescape(root), unescape(mount_point));
            let mount =
                Mount { id, parent, device: device.into(), root, mount_point, filesystem_type };
            table
                .by_mount_point
                .entry(path_bytes(&mount.mount_point).into())
                .or_default()
                .push(table.mounts.len());
            table.by_device.entry(device.into()).or_default().push(table.mounts.len());
            table.max_mount_point_length =
                table.max_mount_point_length.max(path_bytes(&mount.mount_point).len());
            table.mounts.push(mount);
        }
        MountTable { text, ..table }
    }

    pub(crate) fn mount_points(&self) -> impl Iterator<Item = &Path> {
        self.mounts.iter().map(|mount| mount.mount_point.as_path())
    }

    /// Lists the root and the mount point of each mount of a filesystem of this type.
    #[cfg(feature = "landlock")]
    pub(crate) fn list_mounts_of_type(&self, name: &str) -> impl Iterator<Item = (&Path, &Path)> {
        let mounts = self.mounts.iter().filter(|mount| *mount.filesystem_type == *name.as_bytes());
        mounts.map(|mount| (mount.root.as_path(), mount.mount_point.as_path()))
    }

    /// The other paths at which mounts expose the file at `real_path`.
    pub(crate) fn aliases(&self, real_path: &Path) -> Vec<PathBuf> {
        let Some(own_index) = self.find_mount(real_path) else { return Vec::new() };
        let mount = &self.mounts[own_index];
        let siblings = &self.by_device[&mount.device];
        if siblings.len() == 1 {
            return Vec::new();
        }
        let filesystem_path = join_nonempty(
            &mount.root,
            real_path.strip_prefix(&mount.mount_point).unwrap_or(real_path),
        );
        let find_alias = |&other_index: &usize| {
            let Mount { root, mount_point, .. } = &self.mounts[other_index];
            let alias = join_nonempty(mount_point, filesystem_path.strip_prefix(root).ok()?);
            // A later mount may cover that path.
            (other_index != own_index && self.find_mount(&alias) == Some(other_index))
                .then_some(alias)
        };
        siblings.iter().filter_map(find_alias).collect()
    }

    /// The index of the mount that contains `real_path`. mountinfo also lists mounts that a later
    /// one covers, and those are skipped.
    fn find_mount(&self, real_path: &Path) -> Option<usize> {
        let mut topmost: Option<usize> = None;
        let ancestors = ancestors_from_root(path_bytes(real_path))
            .take_while(|dir| dir.len() <= self.max_mount_point_length);
        for candidates in ancestors.filter_map(|ancestor| self.by_mount_point.get(ancestor)) {
            let is_mounted_on = |topmost: Option<usize>, index: usize| {
                topmost.is_none_or(|topmost| {
                    topmost != index && self.mounts[index].parent == self.mounts[topmost].id
                })
            };
            while let Some(&next) = candidates.iter().find(|&&index| is_mounted_on(topmost, index))
            {
                topmost = Some(next);
            }
        }
        topmost
    }
}

/// The kernel writes a space, a tab, a newline and a backslash as three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at(part.len().min(3));
        path.push(digits.iter().fold(0u8, |byte, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    path_from_bytes(&path).into()
}

/// This process's mount table, cached until `poll` reports a change. It reports each change
/// once to an open file description, so a forked child opens its own.
#[derive(Debug)]
pub(crate) struct MountWatch(ProcessLocal<Mutex<WatchState>>);

#[derive(Debug)]
struct WatchState {
    file: File,
    table: Option<Arc<MountTable>>,
    change_count: u64,
}

impl WatchState {
    fn open() -> io::Result<Mutex<WatchState>> {
        let file = File::open("/proc/self/mountinfo")?;
        Ok(Mutex::new(WatchState { file, table: None, change_count: 0 }))
    }
}

impl MountWatch {
    pub(crate) fn open() -> io::Result<MountWatch> {
        WatchState::open().map(|state| MountWatch(ProcessLocal::with_value(state)))
    }

    pub(crate) fn current(&self) -> io::Result<Arc<MountTable>> {
        let WatchState { file, table, .. } = &mut *self.poll_changes()?;
        if let Some(table) = table {
            return Ok(table.clone());
        }
        let mut text = Vec::with_capacity(8192);
        file.rewind()?;
        file.read_to_end(&mut text)?;
        Ok(table.insert(Arc::new(MountTable::parse(text))).clone())
    }

    /// A counter that increases when the mount table has changed.
    #[cfg(feature = "landlock")]
    pub(crate) fn change_count(&self) -> io::Result<u64> {
        Ok(self.poll_changes()?.change_count)
    }

    fn poll_changes(&self) -> io::Result<MutexGuard<'_, WatchState>> {
        let state = self.0.get_or_try_init(|_| WatchState::open())?;
        let mut state = state.lock().unwrap_or_else(PoisonError::into_inner);
        let mut poll_fds = [PollFd::new(&state.file, PollFlags::PRI)];
        if rustix::io::retry_on_intr(|| poll(&mut poll_fds, Some(&Timespec::default())))? > 0 {
            (state.table, state.change_count) = (None, state.change_count + 1);
        }
        Ok(state)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bind_mount_creates_an_alias_unless_it_is_covered() {
        let table = MountTable::parse(
            b"1 0 8:1 / / rw\n2 1 8:1 /srv/a\\040b /mnt rw\n3 2 0:9 / /mnt/over rw\n".to_vec(),
        );
        assert_eq!(table.aliases(Path::new("/mnt/key")), [Path::new("/srv/a b/key")]);
        assert_eq!(table.aliases(Path::new("/srv/a b")), [Path::new("/mnt")]);
        assert!(table.aliases(Path::new("/srv/a b/over/x")).is_empty());
        assert!(table.aliases(Path::new("/srv/other")).is_empty());
    }
}
