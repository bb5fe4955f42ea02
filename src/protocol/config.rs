//! The configuration with which a stage is spawned.

use rustix::process::{Gid, Uid, getegid, geteuid};

use crate::host::Arm;
use crate::plan::network::Isolation;
use crate::plan::{BrokerFeatures, Plan};
use crate::policy::Net;

/// The properties of a stage that are fixed when it is spawned, before it has a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StageConfig {
    pub arm: Arm,
    pub private_network: bool,
    /// Whether its base filter leaves to the broker the refusals that `--explain` reports.
    pub defers_restrictions: bool,
    pub uid: Uid,
    pub gid: Gid,
}

impl StageConfig {
    pub(crate) fn new(arm: Arm, net: Net) -> StageConfig {
        let private_network = Isolation::select(arm, net) == Isolation::Namespace;
        StageConfig {
            arm,
            private_network,
            defers_restrictions: false,
            uid: geteuid(),
            gid: getegid(),
        }
    }

    pub(crate) fn for_plan(plan: &Plan) -> StageConfig {
        StageConfig {
            arm: plan.arm(),
            private_network: plan.private_network,
            defers_restrictions: plan.seccomp.features.contains(BrokerFeatures::EXPLAIN),
            uid: geteuid(),
            gid: getegid(),
        }
    }

    /// Whether a stage with this configuration can run a job that requires `required`. A stage
    /// enters the network namespace that it created only if the job requests it.
    pub(crate) fn is_compatible_with(self, required: StageConfig) -> bool {
        self == required || self == StageConfig { private_network: true, ..required }
    }
}

/// Whether the Cargo feature of `arm` is enabled.
pub(crate) fn is_arm_built(arm: Arm) -> bool {
    [cfg!(feature = "bwrap"), cfg!(feature = "native"), true][arm as usize]
}
