//! Inspecting processes through `/proc`.

use std::collections::BTreeSet;
use std::time::Instant;
use std::{fs, thread};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, wait};

use super::TEST_TIMEOUT;

/// Returns the children of `parent`, including zombies.
pub fn list_children(parent: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    let pids = lists.collect::<Vec<_>>().join(" ");
    pids.split_whitespace().map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap()).collect()
}

pub fn list_own_children() -> Vec<Pid> {
    list_children(getpid())
}

/// Returns the first child of this process, the first child of that child, and so on.
pub fn list_descendant_chain() -> Vec<Pid> {
    let first_child = |&parent: &Pid| list_children(parent).first().copied();
    std::iter::successors(first_child(&getpid()), first_child).collect()
}

/// Returns the value of the field `name` in `/proc/PID/status`, or "" if the process does not
/// exist.
pub fn read_status_field(pid: Pid, name: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap_or_default().trim().into()
}

pub fn list_open_fds() -> BTreeSet<String> {
    let entries = fs::read_dir("/proc/self/fd").unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// Reaps every descendant of this process. Panics if any does not exit by itself.
#[track_caller]
pub fn assert_no_surviving_processes() {
    let start = Instant::now();
    while !matches!(wait(WaitOptions::NOHANG), Err(Errno::CHILD)) {
        if start.elapsed() > TEST_TIMEOUT / 3 {
            let describe = |&pid| (read_status_field(pid, "Name"), read_status_field(pid, "State"));
            let survivors: Vec<_> = list_descendant_chain().iter().map(describe).collect();
            list_own_children().into_iter().for_each(|child| _ = kill_process(child, Signal::KILL));
            panic!("surviving processes: {survivors:?}");
        }
        thread::sleep(std::time::Duration::from_micros(200));
    }
}
