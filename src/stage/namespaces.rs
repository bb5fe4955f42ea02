//! The native arm's namespaces, in which the stage creates the mounts itself.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, setns, unshare};
use rustix::io::Errno;

use super::mounts::PreparedMounts;
use crate::error::{Context, Result};
use crate::protocol::{Confinement, StageConfig, StageFailure};

/// A network namespace is the slowest to create, so a thread does it concurrently.
pub(crate) struct PreparedNetwork(Option<JoinHandle<Result<OwnedFd>>>);

/// Copies the host's mount table. The engine discards a stage that predates a change to that table.
pub(crate) fn prepare_namespaces(
    config: StageConfig,
) -> Result<(PreparedNetwork, PreparedMounts), StageFailure> {
    let thread =
        config.private_network.then(|| std::thread::Builder::new().spawn(create_network_namespace));
    let network = thread.transpose().context("start a thread in the stage")?;
    let format_identity_map = |id: u32| format!("{id} {id} 1");
    let (uid_map, gid_map) =
        (format_identity_map(config.uid.as_raw()), format_identity_map(config.gid.as_raw()));
    for (file, content) in [("uid_map", &*uid_map), ("setgroups", "deny"), ("gid_map", &gid_map)] {
        std::fs::write(format!("/proc/self/{file}"), content)
            .context("set up the user namespace")?;
    }
    unshare(CloneFlags::CLONE_NEWIPC).context("create an IPC namespace")?;
    unshare(CloneFlags::CLONE_NEWNS).context("create a mount namespace")?;
    Ok((PreparedNetwork(network), PreparedMounts::create()))
}

fn create_network_namespace() -> Result<OwnedFd> {
    unshare(CloneFlags::CLONE_NEWNET).context("create a network namespace")?;
    crate::sys::socket::bring_up_loopback().context("bring up the jail's loopback")?;
    File::open("/proc/thread-self/ns/net").map(Into::into).context("open the network namespace")
}

impl PreparedNetwork {
    /// Moves the stage into the network namespace, if `confinement` has one.
    pub(super) fn enter(self, confinement: &Confinement) -> Result<(), StageFailure> {
        let network = self.0.and_then(|thread| thread.join().ok());
        if confinement.private_network {
            let network = network.ok_or(Errno::INVAL).context("create a network namespace")??;
            setns(network, CloneFlags::CLONE_NEWNET).context("enter the network namespace")?;
        }
        Ok(())
    }
}

/// A joined thread briefly still counts towards `RLIMIT_NPROC`. The timeout is for a thread that the
/// engine's executable has started before `init`.
pub(super) fn wait_for_joined_threads() {
    let deadline = Instant::now() + Duration::from_secs(1);
    let has_threads = || rustix::fs::stat("/proc/self/task").is_ok_and(|stat| stat.st_nlink > 3);
    while has_threads() && Instant::now() < deadline {
        std::thread::yield_now();
    }
}
