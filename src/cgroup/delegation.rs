//! Finds the cgroup v2 directory in which pinfold may create cgroups.
//!
//! Each cgroup has one manager, so write permission is not enough: root can write to all of them,
//! and a user to those of the user's service manager. The cgroup must have been delegated, and be
//! the engine's own or its parent.
//! [cgroups(7)](https://man7.org/linux/man-pages/man7/cgroups.7.html)

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use crate::error::HostError;
use crate::escape::printable;
use crate::path::{MountTable, join_nonempty, path_from_bytes};
use crate::procfs::is_descendant;

const CONTROLLERS: [&str; 2] = ["memory", "pids"];
/// The child cgroup into which the engine moves itself.
const ENGINE_CGROUP_NAME: &str = "pinfold-engine";
/// The engine can spawn a process while its processes are being moved.
const MAX_MOVE_ATTEMPTS: usize = 8;
/// Each of these files is absent, empty or starts with `max` unless it sets a limit.
const LIMIT_FILES: [&str; 8] = [
    "memory.max",
    "memory.high",
    "memory.swap.max",
    "pids.max",
    "cpu.max",
    "io.max",
    "cpuset.cpus",
    "cpuset.mems",
];

/// A cgroup that is delegated to the engine.
#[derive(Debug)]
pub(crate) struct Delegation {
    pub directory: PathBuf,
    /// The engine is in `directory` itself, and not in a child of it.
    contains_engine: bool,
}

impl Delegation {
    /// Changes nothing. The error says why there is no usable cgroup.
    pub(crate) fn find(mounts: &MountTable) -> Result<Delegation, HostError> {
        let hint = "run pinfold in a delegated cgroup, as with \
                    `systemd-run --user --scope -p Delegate=yes pinfold …`";
        Delegation::select(mounts).map_err(|cause| HostError::new(cause, hint))
    }

    fn select(mounts: &MountTable) -> Result<Delegation, String> {
        let own = find_own_cgroup(mounts).ok_or("this process is in no mounted cgroup v2")?;
        // Moving the engine makes `own` unable to contain processes again. A service manager
        // removes the cgroup when the engine exits, and nothing else is known to.
        let contains_engine = is_marked_delegated(&own);
        let directory = if contains_engine { &own } else { own.parent().unwrap_or(&own) };
        if !is_marked_delegated(directory) && !is_delegated_by_ownership(directory) {
            return Err(format!("the cgroup {} is not in a delegated subtree", printable(&own)));
        }
        let name = printable(directory);
        let available = read_text(directory, "cgroup.controllers");
        let is_missing = |name: &&str| !available.split_whitespace().any(|word| word == *name);
        if let Some(controller) = CONTROLLERS.into_iter().find(is_missing) {
            return Err(format!("the cgroup {name} has no {controller} controller"));
        }
        for file in ["", "cgroup.procs", "cgroup.subtree_control"] {
            rustix::fs::access(directory.join(file), rustix::fs::Access::WRITE_OK)
                .map_err(|errno| format!("the cgroup {name} is not writable: {errno}"))?;
        }
        if list_members(directory).into_iter().any(|pid| !contains_engine || !is_own_process(pid)) {
            return Err(format!("the cgroup {name} contains other processes"));
        }
        // A jail's cgroup is a sibling of `own`, so the command would escape such a limit.
        let sets_limit = |file: &&str| {
            read_text(&own, file).split_whitespace().next().is_some_and(|value| value != "max")
        };
        if !contains_engine && let Some(file) = LIMIT_FILES.into_iter().find(sets_limit) {
            return Err(format!("the command must stay under {}", printable(&own.join(file))));
        }
        Ok(Delegation { directory: directory.into(), contains_engine })
    }

    /// Enables the controllers for the children of the delegated cgroup. The kernel refuses that
    /// while the cgroup contains a process, so the engine first moves into a child.
    pub(super) fn enable_controllers(&self) -> io::Result<()> {
        let request = CONTROLLERS.map(|controller| format!("+{controller}")).join(" ");
        let mut attempt_count = 0;
        loop {
            if self.contains_engine {
                self.move_engine()?;
            }
            attempt_count += 1;
            match fs::write(self.directory.join("cgroup.subtree_control"), &request) {
                Err(error)
                    if error.kind() == ErrorKind::ResourceBusy
                        && attempt_count < MAX_MOVE_ATTEMPTS => {}
                result => return result,
            }
        }
    }

    fn move_engine(&self) -> io::Result<()> {
        let destination = self.directory.join(ENGINE_CGROUP_NAME);
        fs::create_dir_all(&destination)?;
        for pid in list_members(&self.directory).into_iter().filter(|&pid| is_own_process(pid)) {
            match fs::write(destination.join("cgroup.procs"), pid.to_string()) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                result => result?,
            }
        }
        Ok(())
    }
}

fn find_own_cgroup(mounts: &MountTable) -> Option<PathBuf> {
    let content = fs::read("/proc/self/cgroup").ok()?;
    let mut lines = content.split(|&byte| byte == b'\n');
    let path = path_from_bytes(lines.find_map(|line| line.strip_prefix(b"0::"))?);
    // A cgroup outside this process's cgroup namespace has `..` in its path.
    if path.components().any(|component| component == Component::ParentDir) {
        return None;
    }
    mounts.list_mounts_of_type("cgroup2").find_map(|(root, mount_point)| {
        Some(join_nonempty(mount_point, path.strip_prefix(root).ok()?))
    })
}

/// systemd 251 and later set this attribute on the cgroup of a unit with `Delegate=yes`.
fn is_marked_delegated(directory: &Path) -> bool {
    let mut value = [0; 1];
    rustix::fs::getxattr(directory, "user.delegate", &mut value) == Ok(1) && value == *b"1"
}

/// Whether `directory` is the top of a subtree that its owner has given to this user.
fn is_delegated_by_ownership(directory: &Path) -> bool {
    let uid = rustix::process::geteuid().as_raw();
    let read_owner = |path: &Path| fs::metadata(path).ok().map(|metadata| metadata.uid());
    read_owner(directory) == Some(uid)
        && directory.parent().and_then(read_owner).is_some_and(|owner| owner != uid)
}

fn read_text(directory: &Path, file: &str) -> String {
    fs::read_to_string(directory.join(file)).unwrap_or_default()
}

fn list_members(directory: &Path) -> Vec<i32> {
    read_text(directory, "cgroup.procs").lines().filter_map(|pid| pid.parse().ok()).collect()
}

fn is_own_process(pid: i32) -> bool {
    pid == rustix::process::getpid().as_raw_pid() || is_descendant(pid) == Some(true)
}
