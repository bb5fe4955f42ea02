//! Runs a program, or opens a file, with exactly the paths that a policy grants.
//!
//! A [`Policy`] freezes to [`Grants`]. A `Sandbox` runs commands under them, and a [`Guard`] does
//! the caller's own file access. Both check every grant against the current filesystem, operate on
//! the inode that they checked, and record that inode in the [`Journal`].

mod access;
#[cfg(feature = "landlock")]
mod arm;
mod backend;
#[cfg(feature = "landlock")]
mod cgroup;
mod checker;
#[cfg(feature = "landlock")]
pub mod checkpoint;
#[cfg(feature = "landlock")]
mod diagnostics;
#[cfg(feature = "landlock")]
mod dispatch;
#[cfg(feature = "landlock")]
mod egress;
#[cfg(feature = "landlock")]
mod encoding;
mod error;
mod escape;
mod fork;
#[cfg(all(fuzzing, feature = "landlock"))]
pub mod fuzz;
mod guard;
mod hint;
#[cfg(feature = "landlock")]
mod host;
pub mod journal;
mod lossless;
mod named;
mod path;
#[cfg(feature = "landlock")]
mod pin;
#[cfg(feature = "landlock")]
mod plan;
mod policy;
#[cfg(feature = "landlock")]
mod procfs;
#[cfg(feature = "landlock")]
mod protocol;
mod regate;
#[cfg(feature = "landlock")]
mod sandbox;
#[cfg(feature = "landlock")]
mod seccomp;
mod spelling;
#[cfg(feature = "landlock")]
mod stage;
mod status;
#[cfg(feature = "landlock")]
mod sys;
mod threads;
#[cfg(feature = "tokio")]
pub mod tokio;

pub use access::Access;
pub use backend::{Backend, Task, dispatch};
#[cfg(feature = "landlock")]
#[doc(hidden)]
pub use dispatch::PendingDispatch;
#[cfg(all(feature = "landlock", test_hooks))]
#[doc(hidden)]
pub use dispatch::Step;
pub use error::{
    Denial, Error, ErrorKind, FailedAction, HostError, PolicyError, Refusal, Result, Rule,
};
pub use escape::{printable, printable_json};
pub use guard::{Allowed, DirEntry, Guard, Object, OpenOptions, ReadDir, StagedFile};
pub use hint::{Hint, Remedy, Syntax};
pub use journal::Journal;
pub use path::Identity;
pub use policy::{Grants, Net, Policy, Profile};
pub use regate::{Admitted, Allowance, Notice};
#[cfg(feature = "stage")]
#[doc(hidden)]
pub use stage::run_stage_executable;
pub use status::{ExitStatus, KillCause, Output};
#[cfg(feature = "landlock")]
pub use {
    arm::JailController,
    diagnostics::{
        AccessVerdict, ArmDiagnosis, ConnectionVerdict, Diagnosis, Explanation, GuaranteeDiagnosis,
        LearnedPolicy, Learner, MemoryLimitDiagnosis, Observation, PlannedGrant, PlannedMount,
        PolicyFile, Report,
    },
    host::{Arm, Guarantee},
    protocol::FileOperation,
    sandbox::{
        Child, Command, Limit, Outcome, RunError, RunStatus, Sandbox, StatusReader, StatusWriter,
        Stdio, Wrapped, init_wrapper,
    },
    seccomp::Restriction,
    stage::init,
    sys::process::raise,
};

#[cfg(all(doctest, feature = "native", feature = "tokio"))]
#[doc = include_str!("../docs/embedding.md")]
struct Embedding;

#[cfg(all(doctest, feature = "landlock"))]
#[doc = include_str!("../docs/wrapping.md")]
struct Wrapping;

#[cfg(all(doctest, feature = "landlock"))]
#[doc = include_str!("../README.md")]
struct Readme;
