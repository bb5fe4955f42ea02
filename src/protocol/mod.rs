//! The protocol between the engine and the stage.
//!
//! The engine spawns a stage with the protocol version and a [`StageConfig`] in its arguments, and
//! sends a [`MountTree`] and [`SetupRequest`]s if the arm has mounts, and then a [`Job`] with its
//! [`JobFds`]. After that it sends [`StageRequest`]s and receives [`StageEvent`]s.

mod channel;
mod checkpoint;
mod config;
mod confinement;
mod descriptors;
mod event;
mod invocation;
mod job;
mod mount_tree;
pub(crate) mod network;
mod observed;
mod request;
mod temp_dir;

pub(crate) use channel::{Channel, MAX_FDS};
pub(crate) use checkpoint::{CheckpointScope, SaveRequest};
pub(crate) use config::{StageConfig, is_arm_built};
pub(crate) use confinement::Confinement;
pub(crate) use descriptors::{JobFds, receive_job, send_job};
pub(crate) use event::{StageEvent, StageFailure};
pub(crate) use invocation::{
    HelperRole, PROTOCOL_VERSION, format_mounter_args, format_stage_args, parse_helper_args,
};
pub(crate) use job::{BrokerJob, CommandJob, Job, Limits};
pub(crate) use mount_tree::MountTree;
pub use observed::FileOperation;
pub(crate) use observed::{ObservedAccess, ObservedFile, Presence};
pub(crate) use request::{SetupRequest, StageRequest};
pub(crate) use temp_dir::{RunTempDir, TempDirSpec};
