//! Control of a sandbox's pool of spares.

use std::fs;

use pinfold::Sandbox;
use rustix::process::Pid;

use super::{Scratch, list_own_children, read_status_field, wait_until};

/// Dispatches until a spare has mounted the workspace in advance, and returns its pid. The pool's
/// capacity must be 1.
pub fn wait_for_premounted_spare(sandbox: &Sandbox, scratch: &Scratch) -> Pid {
    let mount_point = format!(" {} ", scratch.workspace.display());
    let is_premounted = |pid: &Pid| {
        let mounts = fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
        // The host's `/sys` is gone once the stage has entered the jail's root.
        mounts.contains(&mount_point) && !mounts.contains(" /sys ")
    };
    let mut spares = Vec::new();
    for _ in 0..8 {
        assert!(sandbox.command("true").output().unwrap().status.success());
        wait_until("the pool is full", || {
            spares = list_own_children();
            spares.len() == 1
                && !["jail-init", ""].contains(&&*read_status_field(spares[0], "Name"))
        });
    }
    wait_until("the spare has its mounts", || is_premounted(&spares[0]));
    spares[0]
}
