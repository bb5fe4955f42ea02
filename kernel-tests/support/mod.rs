//! Helpers that the test modules share. Import them from here, not from the submodules.

#![cfg_attr(
    not(all(feature = "cli", feature = "bwrap", feature = "native")),
    allow(dead_code, reason = "the tests that need a jail are not compiled")
)]

#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod arms;
mod assertions;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod call_sequence;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod cgroup;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod command;
mod files;
mod guard;
mod host;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod install;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod isolation;
mod journal;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod probe;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod processes;
mod property;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod pty;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod sandbox_fixture;
mod scratch;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod shell_fixture;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod spares;
mod subprocess;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod wait;

#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
pub use self::{
    arms::*, call_sequence::*, cgroup::*, command::*, install::*, isolation::*, probe::*,
    processes::*, pty::*, sandbox_fixture::*, shell_fixture::*, spares::*, wait::*,
};
pub use self::{
    assertions::*, files::*, guard::*, host::*, journal::*, property::*, scratch::*, subprocess::*,
};
