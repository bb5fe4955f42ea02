//! The job: what a stage needs, besides its mounts, to build a jail and run a command.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::network::NetworkJob;
use super::{Confinement, TempDirSpec};
use crate::checker::Region;
use crate::lossless;
use crate::path::Identity;
use crate::plan::{DenySnapshot, Mount, Output};
use crate::policy::git::{GitLayout, QuarantineSpec};
use crate::regate::SharedFiles;
use crate::sys::spawn::ProcessGroup;

/// It is sent with its [`JobFds`](super::JobFds).
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Job {
    /// The writable tmpfs mounts and the copied files. With `outputs`, also the listable directories.
    pub mounts: Vec<Mount>,
    pub confinement: Confinement,
    pub network: Option<NetworkJob>,
    pub outputs: Vec<Output>,
    /// An inline broker needs none.
    pub broker: Option<BrokerJob>,
    pub checkpoint: Option<super::CheckpointScope>,
    pub temp_dir: Option<TempDirSpec>,
    /// The path and the text of each file to create in a private directory.
    pub private_files: Vec<(OsString, OsString)>,
    pub git_quarantine: Option<QuarantineSpec>,
    /// The directory name of the command's cgroup.
    pub cgroup_name: Option<String>,
    pub command: CommandJob,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct BrokerJob {
    pub denies: DenySnapshot,
    pub shared_files: SharedFiles,
    /// The paths whose metadata the command may change, and the devices that it may open.
    pub region: Region,
    /// The sockets of `connect` grants.
    pub sockets: Vec<Identity>,
    pub git_layout: Option<GitLayout>,
    /// The writable directories that are removed with the jail.
    pub private_directories: Vec<OsString>,
    pub may_read_proc: bool,
    pub max_processes: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CommandJob {
    #[serde(with = "lossless")]
    pub program: PathBuf,
    pub argv: Vec<OsString>,
    /// As `NAME=VALUE`. It applies only to the command's exec, so it cannot affect the stage or
    /// bwrap.
    pub env: Vec<OsString>,
    #[serde(with = "lossless")]
    pub cwd: PathBuf,
    /// The descriptor numbers at which the stage opens the jail's `/dev/null`.
    pub null_fds: Vec<i32>,
    pub group: ProcessGroup,
    pub limits: Limits,
    pub timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Limits {
    pub memory: Option<u64>,
    pub address_space: Option<u64>,
    pub cpu_seconds: Option<u64>,
    pub processes: Option<u64>,
    pub file_size: Option<u64>,
    /// The engine's original soft `RLIMIT_NOFILE`, if the engine has raised it.
    pub open_files: Option<u64>,
}
