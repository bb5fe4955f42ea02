//! Which of a namespace's private resources the broker emulates for a jail that has no namespaces.

use super::network::Isolation;
use super::{BrokerFeatures, PlanInputs};
use crate::host::{Guarantee, GuaranteeTable, Mechanism};
use crate::policy::Net;

/// Emulation only adds access, so it is omitted wherever it cannot run. A waiver of `metadata` must
/// leave the jail without a broker, so that it can contain another.
pub(super) fn plan_emulation(
    table: &GuaranteeTable,
    inputs: &PlanInputs,
    isolation: Isolation,
) -> BrokerFeatures {
    let mut features = BrokerFeatures::empty();
    if inputs.allows_emulation
        && !table.arm.has_namespaces()
        && table.has_mechanism(Guarantee::Metadata, Mechanism::Broker)
    {
        features.set(BrokerFeatures::PRIVATE_FILES, inputs.grants.has_baseline());
        // Without Landlock's TCP rules, no `connect` may be left to the kernel.
        let controls_sockets =
            table.abi >= 4 || !table.has_mechanism(Guarantee::Sockets, Mechanism::Waived);
        let is_off = isolation == Isolation::Seccomp && inputs.grants.net() == Net::Off;
        features.set(BrokerFeatures::LOOPBACK, is_off && controls_sockets);
    }
    features
}
