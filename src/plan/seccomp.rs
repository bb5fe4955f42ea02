//! The broker's features and the configuration of the command's seccomp filter.

use serde::{Deserialize, Serialize};

use super::network::{Isolation, RelayPlan};
use super::{PlanInputs, masks, outputs};
use crate::access::Access;
use crate::error::HostError;
use crate::host::{Guarantee, GuaranteeTable, Mechanism};

bitflags::bitflags! {
    /// The features that need the broker. It does not run if the set is empty.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
    pub(crate) struct BrokerFeatures: u16 {
        const DENY = 1;
        const DENY_WRITE = 1 << 1;
        const METADATA = 1 << 2;
        const SOCKETS = 1 << 3;
        const SIGNALS = 1 << 4;
        const PROCESSES = 1 << 5;
        const EXPLAIN = 1 << 6;
        const OUTPUTS = 1 << 7;
        const COPY_ON_WRITE = 1 << 8;
        const DEVICES = 1 << 9;
        const NETWORK = 1 << 10;
        const CHECKPOINT = 1 << 11;
        const PRIVATE_FILES = 1 << 12;
        const LOOPBACK = 1 << 13;
        /// Split grants enforce the denies, except on what Landlock does not restrict.
        const DENY_METADATA = 1 << 14;
        /// [`SeccompConfig::writes_process_settings`], if no other feature starts the broker.
        const PROCESS_SETTINGS = 1 << 15;
    }
}

/// The features with which the broker receives the denies.
const CHECKS_DENIES: BrokerFeatures =
    BrokerFeatures::DENY.union(BrokerFeatures::DENY_WRITE).union(BrokerFeatures::DENY_METADATA);

impl BrokerFeatures {
    pub(crate) fn names(self) -> Vec<&'static str> {
        let names = [
            "deny",
            "deny-write",
            "metadata",
            "sockets",
            "signals",
            "processes",
            "explain",
            "outputs",
            "copy-on-write",
            "devices",
            "network",
            "checkpoint",
            "private-files",
            "loopback",
            "deny-metadata",
            "process-settings",
        ];
        self.iter().map(|feature| names[feature.bits().trailing_zeros() as usize]).collect()
    }
}

/// The inputs of the command's seccomp filter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SeccompConfig {
    pub features: BrokerFeatures,
    /// Under [`BrokerFeatures::DENY`], `chdir` and opens with `O_DIRECTORY` are trapped too.
    pub traps_directories: bool,
    pub has_namespaces: bool,
    pub no_network: bool,
    pub no_unix_sockets: bool,
    /// Each datagram can have its own destination address, and the broker checks only `connect`.
    pub no_unix_datagrams: bool,
    /// Landlock restricts truncation, as it does from ABI 3.
    pub landlock_handles_truncate: bool,
    /// A request for `SIGIO` needs no check: Landlock scopes signals, as it does from ABI 6, or the
    /// guarantee is waived.
    pub allows_sigio: bool,
    pub has_pidfd_getfd: bool,
    /// The broker must also open deferred outputs for reading.
    pub traps_output_reads: bool,
    /// The broker opens files such as `/proc/PID/comm` for writing, for the jail's own processes.
    pub writes_process_settings: bool,
}

impl SeccompConfig {
    /// Whether the command has TCP sockets of the host's network, which only the broker may use.
    pub(crate) fn restricts_ip_sockets(&self) -> bool {
        !self.has_namespaces
            && self.features.intersects(BrokerFeatures::NETWORK | BrokerFeatures::LOOPBACK)
    }

    /// Whether the broker only opens process settings, for which it needs no threads.
    pub(crate) fn has_inline_broker(&self) -> bool {
        self.features == BrokerFeatures::PROCESS_SETTINGS
    }

    /// Whether the broker creates the command's TCP sockets, because it cannot duplicate them.
    pub(crate) fn holds_sockets(&self) -> bool {
        self.features.contains(BrokerFeatures::LOOPBACK) && !self.has_pidfd_getfd
    }
}

/// Whether split grants can replace the broker's check of each open on `table.arm`.
fn can_split_grants(table: &GuaranteeTable, inputs: &PlanInputs) -> bool {
    let deny_plan = inputs.deny_plan;
    let Some(split) = &deny_plan.split else { return false };
    table.abi > 0
        && !table.has_mechanism(Guarantee::Metadata, Mechanism::Waived)
        // Every open is trapped anyway, and the broker reports each denial with its rule.
        && !inputs.explain
        && !split.directories.contains(inputs.cwd)
        && (table.arm.has_namespaces()
            || deny_plan.masks.iter().all(|mask| mask.writes_only || mask.is_split_off))
        // The rule that lets a split directory be listed applies to all its descendants.
        && !masks::traps_directories(deny_plan, table.arm, BrokerFeatures::DENY_METADATA)
}

pub(super) fn plan_seccomp(
    table: &GuaranteeTable,
    inputs: &PlanInputs,
    isolation: Isolation,
    relay: Option<&RelayPlan>,
    emulation: BrokerFeatures,
) -> Result<SeccompConfig, HostError> {
    let is_brokered = |guarantee| table.has_mechanism(guarantee, Mechanism::Broker);
    let has_namespaces = table.arm.has_namespaces();
    let mut features = emulation;
    // With a mount namespace, a mask denies reads of the journal.
    let has_read_deny =
        inputs.deny_plan.has_deny || (inputs.deny_plan.has_mask_only_deny && !has_namespaces);
    if is_brokered(Guarantee::Denies) && has_read_deny {
        features |= match can_split_grants(table, inputs) {
            true => BrokerFeatures::DENY_METADATA,
            false => BrokerFeatures::DENY,
        };
    }
    features.set(
        BrokerFeatures::DENY_WRITE,
        is_brokered(Guarantee::Denies) && inputs.deny_plan.has_deny_write,
    );
    features.set(
        BrokerFeatures::COPY_ON_WRITE,
        is_brokered(Guarantee::Denies) && inputs.has_shared_files,
    );
    // A rule for each entry of `/` except `/dev` would not cover the entries that the command
    // creates.
    let needs_root_rule = !has_namespaces && inputs.can_create_in_root;
    features.set(BrokerFeatures::DEVICES, is_brokered(Guarantee::Denies) && needs_root_rule);
    let is_waived = |guarantee| table.has_mechanism(guarantee, Mechanism::Waived);
    // Kernels too old for Landlock have no broker either.
    let bypasses_mounts = inputs.inherits_host_file
        && !is_waived(Guarantee::Metadata)
        && !is_waived(Guarantee::Landlock);
    if let (true, Err(HostError { cause, .. })) = (bypasses_mounts, inputs.broker) {
        return Err(HostError::new(
            format!("protecting an inherited file or directory needs the broker, and {cause}"),
            "pass the input through a pipe",
        )
        .with_hint(Guarantee::Metadata.to_waiver_hint()));
    }
    features.set(BrokerFeatures::METADATA, is_brokered(Guarantee::Metadata) || bypasses_mounts);
    features.set(BrokerFeatures::SOCKETS, is_brokered(Guarantee::Sockets));
    features.set(BrokerFeatures::SIGNALS, is_brokered(Guarantee::Signals));
    features.set(BrokerFeatures::OUTPUTS, outputs::check_outputs(inputs)?);
    features.set(BrokerFeatures::EXPLAIN, inputs.explain);
    features.set(BrokerFeatures::CHECKPOINT, inputs.has_checkpoint);
    if let (true, Err(error)) = (inputs.has_checkpoint, inputs.broker) {
        let cause = format!("a checkpoint needs the broker, and {}", error.cause);
        return Err(HostError { cause, ..error.clone() });
    }
    features.set(BrokerFeatures::NETWORK, relay.is_some_and(|relay| relay.is_brokered));
    // `RLIMIT_NPROC` counts a user namespace's tasks, including the stage's threads for the
    // broker and for published ports.
    let can_use_rlimit = has_namespaces
        && !inputs.is_root
        && features.is_empty()
        && inputs.grants.network_rules().published.is_empty()
        && inputs.broker.is_ok();
    features.set(BrokerFeatures::PROCESSES, inputs.limits_processes && !can_use_rlimit);
    if let (false, Err(HostError { cause, hints, .. })) = (features.is_empty(), inputs.broker) {
        let requirement =
            if inputs.explain { "explaining denials" } else { "a limit on processes" };
        return Err(HostError::from_hints(
            format!("{requirement} needs the broker, and {cause}"),
            hints.clone(),
        ));
    }

    // `--explain` must not add access.
    let has_other_broker = !features.difference(BrokerFeatures::EXPLAIN).is_empty();
    // Waiving `sockets` is the way to run without a broker on every kernel.
    let may_start_broker =
        has_namespaces && inputs.broker.is_ok() && !is_waived(Guarantee::Sockets);
    let writes_process_settings = inputs.allows_emulation
        && inputs.grants.may_read_proc()
        && table.abi > 0
        && (!inputs.deny_plan.has_proc_deny || features.intersects(CHECKS_DENIES))
        && (has_other_broker || may_start_broker);
    features.set(BrokerFeatures::PROCESS_SETTINGS, writes_process_settings && !has_other_broker);

    let no_unix_sockets = table.has_mechanism(Guarantee::Sockets, Mechanism::NoSockets);
    if no_unix_sockets
        && inputs.effective_grants.list.iter().any(|allowance| allowance.access == Access::Connect)
    {
        return Err(HostError::new(
            "the guarantee `sockets` can only be enforced on this host by refusing all unix sockets, \
             and the policy has a connect grant",
            "use Linux 7.1 or later, or allow pidfd_getfd in the container's seccomp profile",
        )
        .with_hint(Guarantee::Sockets.to_waiver_hint()));
    }
    Ok(SeccompConfig {
        features,
        traps_directories: masks::traps_directories(inputs.deny_plan, table.arm, features),
        has_namespaces,
        no_network: isolation == Isolation::Seccomp
            && !features.intersects(BrokerFeatures::NETWORK | BrokerFeatures::LOOPBACK),
        no_unix_sockets,
        no_unix_datagrams: no_unix_sockets || features.contains(BrokerFeatures::SOCKETS),
        landlock_handles_truncate: table.abi >= 3,
        allows_sigio: table.abi >= 6 || table.has_mechanism(Guarantee::Signals, Mechanism::Waived),
        has_pidfd_getfd: inputs.has_pidfd_getfd,
        traps_output_reads: false,
        writes_process_settings,
    })
}
