//! The native addon of the Node.js package. `lib/native.ts` declares its functions.
//!
//! Arguments and results are JSON text, buffers and opaque handles. File operations run on libuv's
//! thread pool, as those of `node:fs` do. Each jail has a thread of its own.

#[cfg(panic = "abort")]
compile_error!("a panic would abort the host process: build with `--profile release-unwind`");

pub mod checkpoint;
mod descriptors;
pub mod guard;
pub mod handle;
pub mod jail;
pub mod journal;
pub mod policy;
pub mod reply;
pub mod sandbox;
mod supervise;
#[allow(unsafe_code)]
mod sys;
mod threads;
pub mod wrap;

const SYNTAX: pinfold::Syntax = pinfold::Syntax::JavaScript;
