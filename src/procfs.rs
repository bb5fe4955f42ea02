//! Reads process information from `/proc`, and kills the processes of a jail.

use std::fs;
use std::io::{self, Read};

use foldhash::HashMap;
use rustix::io::Errno;
use rustix::process::{WaitOptions, getpid, wait};

use crate::sys::process::kill;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ProcessStat {
    pub pid: i32,
    pub ppid: i32,
    /// 0 for a group whose leader is outside this pid namespace.
    pub pgid: i32,
    /// The controlling terminal's device, as the kernel encodes it; 0 for none.
    pub tty_device: u32,
    pub thread_count: u64,
}

impl ProcessStat {
    /// [proc_pid_stat(5)](https://man7.org/linux/man-pages/man5/proc_pid_stat.5.html)
    pub(crate) fn read(pid: i32) -> Option<ProcessStat> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The `comm` field precedes these, and may contain any byte, including `)`.
        let after_comm = stat.rsplit(|&byte| byte == b')').next()?;
        let fields: Vec<_> = str::from_utf8(after_comm).ok()?.split_ascii_whitespace().collect();
        let field = |position: usize| fields.get(position - 3)?.parse::<i64>().ok();
        let (ppid, pgid) = (field(4)? as i32, field(5)? as i32);
        Some(ProcessStat {
            pid,
            ppid,
            pgid,
            tty_device: field(7)? as u32,
            thread_count: field(20)? as u64,
        })
    }

    pub(crate) fn all() -> impl Iterator<Item = ProcessStat> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| ProcessStat::read(entry.file_name().to_str()?.parse().ok()?))
    }
}

/// The content of a thread's `status` file.
/// [proc_pid_status(5)](https://man7.org/linux/man-pages/man5/proc_pid_status.5.html)
pub(crate) struct ProcessStatus(pub Vec<u8>);

impl ProcessStatus {
    pub(crate) fn read(tid: i32) -> io::Result<ProcessStatus> {
        read_proc_file(fs::File::open(format!("/proc/{tid}/status"))?).map(ProcessStatus)
    }

    pub(crate) fn read_current_thread() -> io::Result<ProcessStatus> {
        read_proc_file(fs::File::open("/proc/thread-self/status")?).map(ProcessStatus)
    }

    pub(crate) fn get_field(&self, name: &str) -> Option<&str> {
        // A process controls only its `Name` field, in which the kernel escapes newlines.
        let mut lines = self.0.split(|&byte| byte == b'\n');
        let value = lines.find_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b":"));
        str::from_utf8(value?).ok().map(str::trim)
    }

    /// Fails with `ESRCH` if the field is missing, as some are once the thread has exited.
    pub(crate) fn parse_field(&self, name: &str, radix: u32) -> Result<u64, Errno> {
        let value = self.get_field(name).and_then(|value| u64::from_str_radix(value, radix).ok());
        value.ok_or(Errno::SRCH)
    }

    /// Returns the bytes of a field that is given in `kB`.
    pub(crate) fn parse_size(&self, name: &str) -> Option<u64> {
        Some(self.get_field(name)?.strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
    }

    pub(crate) fn parse_umask(&self) -> Result<u32, Errno> {
        self.parse_field("Umask", 8).map(|umask| umask as u32)
    }
}

/// Reads `file` to its end. `take` skips the query for its size, which procfs reports as 0.
pub(crate) fn read_proc_file(file: fs::File) -> io::Result<Vec<u8>> {
    let mut content = Vec::with_capacity(4096);
    file.take(u64::MAX).read_to_end(&mut content).map(|_| content)
}

/// Reads the umask from `/proc`, because `umask(2)` also changes it for every thread.
pub(crate) fn read_umask() -> std::io::Result<u32> {
    Ok(ProcessStatus::read_current_thread()?.parse_umask()?)
}

fn get_own_pid() -> i32 {
    getpid().as_raw_pid()
}

/// Lists the descendants of this process. Orphans are reparented to the stage, so they are
/// included.
pub(crate) fn list_descendants() -> Vec<ProcessStat> {
    let mut children = HashMap::<i32, Vec<ProcessStat>>::default();
    ProcessStat::all().for_each(|process| children.entry(process.ppid).or_default().push(process));
    let mut descendants = children.remove(&get_own_pid()).unwrap_or_default();
    let mut index = 0;
    while let Some(pid) = descendants.get(index).map(|process| process.pid) {
        descendants.extend(children.remove(&pid).unwrap_or_default());
        index += 1;
    }
    descendants
}

/// Like [`list_descendants`], at a cost that does not depend on the host's other processes.
pub(crate) fn list_descendant_pids() -> Vec<i32> {
    if read_children(get_own_pid(), get_own_pid()).is_none() {
        return list_descendants().iter().map(|process| process.pid).collect();
    }
    let (mut pids, mut index) = (vec![get_own_pid()], 0);
    while let Some(&pid) = pids.get(index) {
        pids.extend(list_thread_ids(pid).filter_map(|tid| read_children(pid, tid)).flatten());
        index += 1;
    }
    pids.split_off(1)
}

pub(crate) fn list_thread_ids(pid: i32) -> impl Iterator<Item = i32> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Returns the children of the thread `tid` of the process `pid`. Returns `None` if the thread has
/// exited, or the kernel lacks `CONFIG_PROC_CHILDREN`.
pub(crate) fn read_children(pid: i32, tid: i32) -> Option<Vec<i32>> {
    let child_list = fs::read_to_string(format!("/proc/{pid}/task/{tid}/children")).ok()?;
    Some(child_list.split_ascii_whitespace().filter_map(|pid| pid.parse().ok()).collect())
}

/// Whether the process or thread `pid` descends from this process. `None` if it does not exist.
pub(crate) fn is_descendant(pid: i32) -> Option<bool> {
    let first = ProcessStat::read(pid)?;
    let mut ancestors =
        std::iter::successors(Some(first), |process| ProcessStat::read(process.ppid));
    Some(ancestors.any(|process| process.ppid == get_own_pid()))
}

/// Kills each bwrap whose descriptor `fd` is the socket with this `inode`. Any other process that
/// has the socket is a fork of the engine.
pub(crate) fn kill_orphaned_bwraps(fd: i32, inode: u64) {
    let socket = std::path::PathBuf::from(format!("socket:[{inode}]"));
    let has_socket =
        |pid| fs::read_link(format!("/proc/{pid}/fd/{fd}")).is_ok_and(|content| content == socket);
    let is_bwrap = |pid| {
        fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|content| content.starts_with(b"bwrap\0"))
    };
    // Checked again, since such a fork may meanwhile close the socket and exec another jail's
    // bwrap.
    for holder in ProcessStat::all().filter(|process| has_socket(process.pid)) {
        if is_bwrap(holder.pid) && has_socket(holder.pid) {
            let _ = kill(holder.pid, libc::SIGKILL);
        }
    }
}

/// Prefers the `children` file, which needs `CONFIG_PROC_CHILDREN`: on a busy host, a process that
/// repeatedly forks and exits could evade a scan of `/proc`.
fn list_children() -> Vec<i32> {
    let tid = rustix::thread::gettid().as_raw_pid();
    let children = read_children(get_own_pid(), tid).unwrap_or_default();
    if children.is_empty() {
        return ProcessStat::all()
            .filter(|process| process.ppid == get_own_pid())
            .map(|process| process.pid)
            .collect();
    }
    children
}

/// Kills and reaps every descendant.
pub(crate) fn kill_descendants() {
    let any_child = WaitOptions::from_bits_retain(libc::__WALL as u32);
    loop {
        match wait(any_child | WaitOptions::NOHANG) {
            Ok(Some(_)) | Err(Errno::INTR) => continue,
            Ok(None) => {}
            Err(_) => return,
        }
        if get_own_pid() == 1 {
            let _ = kill(-1, libc::SIGKILL);
            let _ = wait(any_child);
            continue;
        }
        // Only an unreaped child's pid cannot be reused. The children of a killed child are
        // reparented to this process, and killed in the next iteration.
        if list_children().into_iter().filter(|&pid| kill(pid, libc::SIGKILL).is_ok()).count() > 0 {
            let _ = wait(any_child);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn status_field_is_matched_by_its_whole_name() {
        let content = b"Name:\t\xff Umask:\t0777\nUmask:\t0027\nSeccomp_filters:\t3\nSeccomp:\t2\n";
        let status = ProcessStatus(content.to_vec());
        assert_eq!(status.parse_umask(), Ok(0o27));
        assert_eq!(status.get_field("Seccomp"), Some("2"));
        assert_eq!(status.parse_field("Tgid", 10), Err(Errno::SRCH));
    }
}
