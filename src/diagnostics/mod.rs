//! Reports on policies and runs: `check`, `doctor`, `why`, `--explain` and `--learn`.

mod breadth;
mod check;
mod doctor;
mod explain;
mod host_file;
mod learn;
mod network;
mod observation;
mod outcome;
mod redaction;
mod suggestion;
mod why;

pub(crate) use check::check_policy;
pub use check::{PlannedGrant, PlannedMount, Report};
pub(crate) use doctor::diagnose_host;
pub use doctor::{ArmDiagnosis, Diagnosis, GuaranteeDiagnosis, MemoryLimitDiagnosis};
pub use explain::Explanation;
pub use learn::{LearnedPolicy, Learner, PolicyFile};
pub use network::ConnectionVerdict;
pub use observation::Observation;
pub(crate) use observation::RunReports;
pub use why::AccessVerdict;
pub(crate) use why::check_access;
