//! Measures the memory of a jail that the kernel could not reclaim without swap.
//!
//! Each page is counted once. A temporary file, a memfd or a System V segment is counted whole, and
//! its mappings are then ignored. Any other page is divided among the processes that map it.

use std::fs;
use std::os::fd::{BorrowedFd, OwnedFd};

use foldhash::{HashMap, HashSet};
use rustix::fs::{
    AtFlags, Dir, MemfdFlags, Mode, OFlags, makedev, memfd_create, readlinkat, statat,
};
use rustix::io::Result;

use super::temp_files::{TempDirMeter, get_allocated_size, measure_tmpfs};
use crate::path::{Identity, Stat, open_path_fd};
use crate::plan::MountKind;
use crate::procfs::{ProcessStatus, list_descendant_pids, list_thread_ids};
use crate::protocol::Job;
use crate::sys::process::has_same_address_space;

const UNLINKED_SUFFIX: &[u8] = b" (deleted)";

pub(super) struct MemoryMeter {
    limit: u64,
    /// A cgroup counts everything except the inodes that the broker creates, so only the temporary
    /// files are measured.
    has_cgroup: bool,
    has_ipc_namespace: bool,
    private_tmpfs_roots: Vec<OwnedFd>,
    temp_dir: Option<TempDirMeter>,
    /// The device of the kernel's internal tmpfs, which holds memfds and shared anonymous memory.
    shmem_device: u64,
    /// The files that the engine passed to the command. They are not the jail's memory.
    inherited_files: HashSet<Identity>,
}

/// A process of the jail, and a thread of it that has not exited.
struct Process {
    tid: i32,
    status: ProcessStatus,
}

impl MemoryMeter {
    pub(super) fn new<'a>(
        job: &Job,
        limit: u64,
        child_fds: impl Iterator<Item = BorrowedFd<'a>>,
    ) -> Result<MemoryMeter> {
        let private_mounts =
            job.mounts.iter().filter(|mount| mount.kind == MountKind::WritableTmpfs);
        let temp_dir = job.temp_dir.as_ref().map(|temp_dir| TempDirMeter::new(&temp_dir.path));
        Ok(MemoryMeter {
            limit,
            has_cgroup: job.cgroup_name.is_some(),
            has_ipc_namespace: job.confinement.seccomp.has_namespaces,
            private_tmpfs_roots: private_mounts
                .map(|mount| Ok(open_path_fd(&mount.target)?.0))
                .collect::<Result<_>>()?,
            temp_dir: temp_dir.transpose()?.flatten(),
            shmem_device: Stat::of(memfd_create("", MemfdFlags::CLOEXEC)?)?.id.dev,
            inherited_files: child_fds.flat_map(Stat::of).map(|stat| stat.id).collect(),
        })
    }

    /// Returns the bytes that remain below the limit, or `None` if the jail exceeds it.
    pub(super) fn measure_headroom(&mut self) -> Option<u64> {
        // A sample is not atomic: if a process exits during it, its share of a page is counted
        // again for the others. A second sample must therefore confirm an excess.
        (0..2).find_map(|_| self.limit.checked_sub(self.measure_usage()))
    }

    /// A result at or below the limit may be an overestimate.
    fn measure_usage(&mut self) -> u64 {
        let temp_file_size = self.private_tmpfs_roots.iter().filter_map(measure_tmpfs).sum::<u64>()
            + self.temp_dir.as_mut().map_or(0, TempDirMeter::measure_files);
        if self.has_cgroup {
            return temp_file_size;
        }
        let processes: HashMap<_, _> = (list_descendant_pids().into_iter())
            .filter_map(|pid| Some((pid, Process::read(pid)?)))
            .collect();
        let unlinked_files: HashMap<_, _> =
            processes.values().flat_map(|process| self.list_unlinked_files(process.tid)).collect();
        let file_size = temp_file_size
            + unlinked_files.values().sum::<u64>()
            + if self.has_ipc_namespace { measure_system_v_segments() } else { 0 };
        let upper_bound =
            file_size + processes.values().map(Process::get_resident_size).sum::<u64>();
        if upper_bound <= self.limit {
            return upper_bound;
        }
        // Proportional sizes cost a walk of each process's page tables.
        let is_distinct = |process: &&Process| {
            let parent_pid = process.status.parse_field("PPid", 10).unwrap_or(0) as i32;
            !processes.get(&parent_pid).is_some_and(|parent| process.shares_memory_with(parent))
        };
        let (mut proportional_size, mut non_dumpable_size) = (0, 0);
        for process in processes.values().filter(is_distinct) {
            match self.measure_proportional_size(process, &unlinked_files) {
                Some(size) => proportional_size += size,
                // The mappings of non-dumpable processes cannot be read, and they may all be shared.
                None => {
                    let size =
                        Process::read(process.tid).map(|process| process.get_resident_size());
                    non_dumpable_size = non_dumpable_size.max(size.unwrap_or(0));
                }
            }
        }
        file_size + proportional_size + non_dumpable_size
    }

    /// Whether a file with no path is the jail's memory. One on a private tmpfs is already counted.
    fn is_counted_when_unlinked(&self, id: Identity) -> bool {
        let is_in_temp_dir = self.temp_dir.as_ref().is_some_and(|meter| meter.device == id.dev);
        (id.dev == self.shmem_device || is_in_temp_dir) && !self.inherited_files.contains(&id)
    }

    /// Lists the memfds and unlinked temporary files that `tid` has open, each with its size.
    fn list_unlinked_files(&self, tid: i32) -> Vec<(Identity, u64)> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let Ok(directory) = rustix::fs::open(format!("/proc/{tid}/fd"), flags, Mode::empty())
        else {
            return Vec::new();
        };
        let measure_file = |entry: rustix::fs::DirEntry| {
            // The symlink is read first, because a `stat` can block on a network filesystem.
            let target = readlinkat(&directory, entry.file_name(), Vec::new()).ok()?;
            target.as_bytes().strip_suffix(UNLINKED_SUFFIX)?;
            let stat = statat(&directory, entry.file_name(), AtFlags::empty()).ok()?;
            let id = Identity { dev: stat.st_dev, ino: stat.st_ino };
            (stat.st_nlink == 0 && self.is_counted_when_unlinked(id))
                .then(|| (id, get_allocated_size(&stat)))
        };
        Dir::read_from(&directory)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(measure_file)
            .collect()
    }

    /// [proc_pid_smaps(5)](https://man7.org/linux/man-pages/man5/proc_pid_smaps.5.html)
    fn measure_proportional_size(
        &self,
        process: &Process,
        counted_files: &HashMap<Identity, u64>,
    ) -> Option<u64> {
        let read = |file| fs::read(format!("/proc/{}/{file}", process.tid)).ok();
        let totals = ProcessStatus(read("smaps_rollup")?);
        let private_size = totals.parse_size("Pss_Anon")?
            + totals.parse_size("SwapPss")?
            + process.status.parse_size("VmPTE")?;
        let mut size = private_size.saturating_sub(totals.parse_size("LazyFree")?);
        if totals.parse_size("Pss_Shmem")? > 0 {
            let is_uncounted = |mapping: &SharedMapping| {
                self.is_counted_when_unlinked(mapping.id)
                    && (mapping.is_unlinked || mapping.id.dev == self.shmem_device)
                    && !(mapping.is_system_v && self.has_ipc_namespace)
                    && !counted_files.contains_key(&mapping.id)
            };
            let mappings = parse_shared_mappings(&read("smaps")?).into_iter().filter(is_uncounted);
            size += mappings.map(|mapping| mapping.proportional_size).sum::<u64>();
        }
        Some(size)
    }
}

impl Process {
    fn read(pid: i32) -> Option<Process> {
        // The status of a thread that has exited has no sizes, even if its process continues.
        let read_thread = |tid| {
            let status = ProcessStatus::read(tid).ok()?;
            status.get_field("RssAnon").is_some().then_some(Process { tid, status })
        };
        read_thread(pid).or_else(|| list_thread_ids(pid).find_map(read_thread))
    }

    /// Counts each shared page in full.
    fn get_resident_size(&self) -> u64 {
        let fields = ["RssAnon", "RssShmem", "VmSwap", "VmPTE"];
        fields.into_iter().filter_map(|field| self.status.parse_size(field)).sum()
    }

    /// Between `vfork` and `exec`, a process reports its parent's memory as its own.
    fn shares_memory_with(&self, parent: &Process) -> bool {
        // A container may block `kcmp`. `fork` does not copy the page tables of file mappings, so
        // `RssFile` distinguishes it.
        has_same_address_space(self.tid, parent.tid).unwrap_or_else(|_| {
            let is_equal = |field| self.status.get_field(field) == parent.status.get_field(field);
            ["VmSize", "RssFile", "RssAnon"].into_iter().all(is_equal)
        })
    }
}

#[derive(Debug, PartialEq, Eq)]
struct SharedMapping {
    id: Identity,
    is_unlinked: bool,
    is_system_v: bool,
    proportional_size: u64,
}

fn parse_shared_mappings(smaps: &[u8]) -> Vec<SharedMapping> {
    let parse_header = |line: &str| {
        let mut fields = line.split_ascii_whitespace();
        fields.nth(1).filter(|permissions| permissions.ends_with('s'))?;
        let (major, minor) = fields.nth(1)?.split_once(':')?;
        let [major, minor] = [major, minor].map(|number| u32::from_str_radix(number, 16).ok());
        Some(SharedMapping {
            id: Identity { dev: makedev(major?, minor?), ino: fields.next()?.parse().ok()? },
            is_unlinked: line.as_bytes().ends_with(UNLINKED_SUFFIX),
            is_system_v: fields.next().is_some_and(|path| path.starts_with("/SYSV")),
            proportional_size: 0,
        })
    };
    let (mut mappings, mut current) = (Vec::new(), None);
    // The kernel escapes a newline in a path. Only a header starts with a lowercase hex digit.
    for line in String::from_utf8_lossy(smaps).lines() {
        if line.starts_with(|first| matches!(first, '0'..='9' | 'a'..='f')) {
            current = parse_header(line);
        } else if line.starts_with("Pss:")
            && let Some(mapping) = current.take()
        {
            let proportional_size = ProcessStatus(line.into()).parse_size("Pss").unwrap_or(0);
            mappings.push(SharedMapping { proportional_size, ..mapping });
        }
    }
    mappings
}

/// Returns the resident and swapped bytes of the segments in this IPC namespace, which are the last
/// two columns.
fn measure_system_v_segments() -> u64 {
    let table = fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default();
    let sizes = table.lines().skip(1).flat_map(|row| row.split_ascii_whitespace().rev().take(2));
    sizes.filter_map(|size| size.parse::<u64>().ok()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_shared_mappings_are_parsed_and_a_name_cannot_imitate_system_v() {
        let smaps = b"1000-2000 rw-p 00000000 00:01 7  /memfd:a (deleted)\nPss:  4 kB\n\
            a000-b000 rw-s 00000000 00:1f 8  /memfd:\xff /SYSV (deleted)\nRss: 9 kB\nPss:  3 kB\n\
            Pss_Dirty: 1 kB\n\
            b000-c000 r--s 00000000 00:01 0  /SYSV00000000 (deleted)\nPss:  2 kB\n";
        let create_mapping = |minor, ino, is_system_v, proportional_size| SharedMapping {
            id: Identity { dev: makedev(0, minor), ino },
            is_unlinked: true,
            is_system_v,
            proportional_size,
        };
        assert_eq!(
            parse_shared_mappings(smaps),
            [create_mapping(31, 8, false, 3072), create_mapping(1, 0, true, 2048)]
        );
    }
}
