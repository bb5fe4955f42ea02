//! Tests that need a real kernel. `vm/run` runs them on each kernel of the matrix.

#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod checkpoint;
mod core;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod denies;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod diagnostics;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod engine;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod jail;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod network;
mod support;
#[cfg(all(feature = "cli", feature = "bwrap", feature = "native"))]
mod work;
