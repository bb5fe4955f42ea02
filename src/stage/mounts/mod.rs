//! Creates the jail's mounts, and verifies each against its pin.

#[cfg(feature = "native")]
mod sources;
#[cfg(feature = "native")]
mod tree;
mod verify;

#[cfg(feature = "native")]
pub(crate) use sources::PreparedMounts;
#[cfg(feature = "native")]
pub(crate) use tree::enter_mount_tree;
pub(crate) use verify::{remount, verify_mounts};
