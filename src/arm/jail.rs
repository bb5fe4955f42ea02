//! The engine's handle to a stage and its jail.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::Shutdown;

use super::{JailController, Mounter, StageConfig};
use crate::error::{Context, Result};
use crate::fork::Owner;
use crate::procfs::kill_orphaned_bwraps;
use crate::protocol::RunTempDir;
use crate::protocol::{Channel, MountTree, SetupRequest, StageEvent, StageRequest, TempDirSpec};
use crate::sys::spawn::Process;

/// Dropping it kills the jail and reaps `process`.
#[derive(Debug)]
pub(crate) struct Jail {
    pub channel: Arc<Channel>,
    pub config: StageConfig,
    /// The engine's direct child: the stage, its supervisor, or bwrap.
    pub process: Arc<Process>,
    /// Present on the `bwrap` arm until the stage sends its first event.
    bwrap_startup: Option<BwrapStartup>,
    /// The supervisor removes this directory, unless it is killed first.
    cleanup_directory: Option<RunTempDir>,
    /// The mounts that the stage has received.
    pub mount_tree: Option<Arc<MountTree>>,
    /// For a pooled stage, the engine's current umask, which may differ from the inherited one.
    pub umask: Option<u32>,
    /// The stage has received its rulesets, before its job.
    pub is_confined: bool,
    is_verify_sent: bool,
    is_start_sent: bool,
    pub mounter: Option<Mounter>,
}

#[derive(Debug)]
pub(super) struct BwrapStartup {
    /// The non-blocking read end of bwrap's standard error.
    pub stderr: OwnedFd,
    /// The descriptor number and inode of bwrap's end of the channel.
    pub channel_end: (i32, u64),
}

impl Jail {
    pub(super) fn new(config: StageConfig, channel: Channel, process: Process) -> Jail {
        Jail {
            channel: Arc::new(channel),
            config,
            process: Arc::new(process),
            bwrap_startup: None,
            cleanup_directory: None,
            mount_tree: None,
            umask: None,
            is_confined: false,
            is_verify_sent: false,
            is_start_sent: false,
            mounter: None,
        }
    }

    #[cfg_attr(not(feature = "bwrap"), expect(dead_code))]
    pub(super) fn with_bwrap_startup(mut self, startup: BwrapStartup) -> Jail {
        self.bwrap_startup = Some(startup);
        self
    }

    /// Registers the run's temporary directory for removal when the jail is dropped.
    pub(crate) fn set_cleanup_directory(&mut self, temp_dir: Option<&TempDirSpec>) {
        self.cleanup_directory = temp_dir.map(|temp_dir| RunTempDir(temp_dir.path.clone()));
    }

    /// Has the stage verify its mounts. If it has received none, `get_tree` supplies them. Later
    /// calls do nothing.
    pub(crate) fn send_mounts(
        &mut self,
        get_tree: impl FnOnce() -> Arc<MountTree>,
    ) -> std::io::Result<()> {
        if self.mount_tree.is_none() {
            self.channel.send(self.mount_tree.insert(get_tree()), &[])?;
        }
        match std::mem::replace(&mut self.is_verify_sent, true) {
            true => Ok(()),
            false => self.channel.send(&SetupRequest::VerifyMounts, &[]),
        }
    }

    /// Allows the stage to start the command. Later calls do nothing.
    pub(crate) fn send_start(&mut self) -> std::io::Result<()> {
        match std::mem::replace(&mut self.is_start_sent, true) {
            true => Ok(()),
            false => self.channel.send(&StageRequest::Start { umask: self.umask }, &[]),
        }
    }

    /// Returns the stage's next event, or `None` if the stage has exited.
    pub(crate) fn receive_event(&mut self) -> Result<Option<StageEvent>> {
        let action = "receive an event from the stage";
        if let Some(BwrapStartup { channel_end: (fd_number, inode), .. }) = &self.bwrap_startup {
            let mut fds = [
                PollFd::new(&self.channel, PollFlags::IN),
                PollFd::new(&self.process.pidfd, PollFlags::IN),
            ];
            retry_on_intr(|| poll(&mut fds, None)).context(action)?;
            if fds[0].revents().is_empty() {
                // A bwrap that is killed just after its fork leaves a child blocked forever.
                kill_orphaned_bwraps(*fd_number, *inode);
                return Ok(None);
            }
        }
        let event = self.channel.receive().context(action)?.map(|(event, _)| event);
        self.bwrap_startup.take_if(|_| event.is_some());
        Ok(event)
    }

    /// Reaps a bwrap that failed, and returns the start of its standard error.
    pub(crate) fn read_bwrap_stderr(&mut self) -> String {
        let mut stderr = Vec::new();
        if let Some(startup) = self.bwrap_startup.take() {
            self.shutdown_and_reap();
            let _ = File::from(startup.stderr).take(4096).read_to_end(&mut stderr);
        }
        String::from_utf8_lossy(&stderr).trim().to_owned()
    }

    /// Whether the stage has no files on the host to remove after its `Exited` event.
    pub(crate) fn can_reap_in_background(&self) -> bool {
        self.config.arm.has_namespaces()
    }

    pub(crate) fn create_controller(&self) -> JailController {
        let process = Arc::downgrade(&self.process);
        JailController {
            owner: Owner::current(),
            channel: self.channel.clone(),
            process,
            arm: self.config.arm,
        }
    }

    /// Whether [`Jail::receive_event`] would return without blocking: the stage has sent an event
    /// or exited.
    pub(crate) fn has_pending_event(&self) -> bool {
        let mut fds = [PollFd::new(&self.channel, PollFlags::IN)];
        poll(&mut fds, Some(&Default::default())) != Ok(0)
    }

    fn shutdown_and_reap(&self) {
        // Shut down both directions, so that the stage cannot block while sending an event.
        self.create_controller().shut_down_channel(Shutdown::Both);
        self.process.reap();
    }
}

impl Drop for Jail {
    fn drop(&mut self) {
        self.shutdown_and_reap();
    }
}
