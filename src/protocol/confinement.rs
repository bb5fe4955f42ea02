//! The part of a job that does not depend on its command, so that a spare can apply it in advance.

use serde::{Deserialize, Serialize};

use crate::plan::{HandledAccess, JailLocalRule, Plan, SeccompConfig};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Confinement {
    pub private_network: bool,
    pub handled: HandledAccess,
    pub local_rules: Vec<JailLocalRule>,
    pub seccomp: SeccompConfig,
}

impl Confinement {
    pub(crate) fn for_plan(plan: &Plan) -> Confinement {
        Confinement {
            private_network: plan.private_network,
            handled: plan.handled,
            local_rules: plan.local_rules.clone(),
            seccomp: plan.seccomp,
        }
    }
}
