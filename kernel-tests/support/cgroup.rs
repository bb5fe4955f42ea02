//! Running pinfold in a delegated cgroup. Only the test VMs provide one: the tests never change the
//! cgroups of another host.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use rustix::fs::{XattrFlags, setxattr};

use super::{Scratch, is_in_vm, wrap_in_shell};

/// A cgroup with the memory and pids controllers, which is removed on drop.
pub struct TestCgroup {
    pub path: PathBuf,
}

impl TestCgroup {
    /// Returns `None` outside a test VM.
    pub fn create() -> Option<TestCgroup> {
        let parent = is_in_vm().then(|| std::env::var_os("PINFOLD_TEST_CGROUP").unwrap())?;
        let path = PathBuf::from(parent).join(format!("test-{:x}", fastrand::u64(..)));
        fs::create_dir(&path).unwrap();
        Some(TestCgroup { path })
    }

    /// Creates a cgroup that is marked as delegated, as systemd does for `Delegate=yes`.
    pub fn create_delegated() -> Option<TestCgroup> {
        let cgroup = TestCgroup::create()?;
        setxattr(&cgroup.path, "user.delegate", b"1", XattrFlags::empty()).unwrap();
        Some(cgroup)
    }

    /// Returns a command that runs `command` in the descendant `name`, which is created. An empty
    /// `name` is this cgroup.
    pub fn wrap_command(&self, scratch: &Scratch, name: &str, command: &Command) -> Command {
        let path = self.path.join(name);
        fs::create_dir_all(&path).unwrap();
        wrap_in_shell(scratch, &format!("echo 0 >{}/cgroup.procs", path.display()), command)
    }

    pub fn list_children(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.path).unwrap().flatten();
        let directories = entries.filter(|entry| entry.path().is_dir());
        let mut names =
            Vec::from_iter(directories.map(|entry| entry.file_name().into_string().unwrap()));
        names.sort();
        names
    }
}

impl Drop for TestCgroup {
    fn drop(&mut self) {
        self.list_children().iter().for_each(|name| _ = fs::remove_dir(self.path.join(name)));
        let _ = fs::remove_dir(&self.path);
    }
}
