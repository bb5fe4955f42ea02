//! The plan: every decision about a jail, as data. [`Plan::new`] makes no system call;
//! [`plan_denies`] reads its inputs from the filesystem.

mod denied_links;
mod denies;
mod directory_denies;
mod emulation;
mod executables;
mod git_index;
mod inputs;
mod layout;
mod masks;
mod mount;
pub(crate) mod network;
mod order;
mod outputs;
mod partial_denies;
mod pins;
mod redactions;
mod rights;
mod seccomp;
mod split;
#[cfg(test)]
pub(crate) mod tests;

use std::path::PathBuf;

pub(crate) use denies::{DenyPlan, DenySnapshot, plan_denies};
pub(crate) use git_index::find_tracked_paths;
pub(crate) use inputs::PlanInputs;
pub(crate) use mount::{BindMode, Mount, MountKind};
pub(crate) use outputs::{Output, OutputPlan};
pub(crate) use pins::PinSpec;
pub(crate) use rights::{HandledAccess, JailLocalRule};
pub(crate) use seccomp::{BrokerFeatures, SeccompConfig};
pub(crate) use split::GrantSplit;

use self::network::{Isolation, RelayInputs, RelayPlan, select_guarantee};
use crate::access::Rights;
use crate::error::HostError;
use crate::escape::printable;
use crate::host::{Arm, Guarantee, GuaranteeTable, Mechanism};
use crate::journal::Begin;
use crate::path::path_bytes;
use crate::policy::{Grants, Source};

#[derive(Debug)]
pub(crate) struct Plan {
    pub guarantees: GuaranteeTable,
    /// The guarantees that the policy needs.
    pub required_guarantees: Vec<Guarantee>,
    pub pins: Vec<PinSpec>,
    /// How many of the first `pins` are for the baseline.
    pub baseline_pin_count: usize,
    pub deferred: OutputPlan,
    pub handled: HandledAccess,
    /// Landlock rules on the jail's own mounts, which only the stage can open.
    pub local_rules: Vec<JailLocalRule>,
    /// Denied programs that no mask covers. The broker cannot perform an `execve` for the command,
    /// so Landlock must deny their execution.
    pub denied_executables: Vec<PathBuf>,
    /// Set if Landlock enforces the denies.
    pub split: Option<GrantSplit>,
    pub mounts: Vec<Mount>,
    pub seccomp: SeccompConfig,
    pub private_network: bool,
    pub relay: Option<RelayPlan>,
    #[cfg_attr(not(feature = "bwrap"), expect(dead_code))]
    pub has_baseline: bool,
    /// The value of `TMPDIR` in a jail whose `/tmp` is the host's and read-only.
    pub tmpdir: Option<&'static str>,
}

const PTS: &str = "/dev/pts";

impl Plan {
    /// Plans a jail on `table.arm`, or returns the feature that the arm lacks.
    pub(crate) fn new(table: GuaranteeTable, inputs: &PlanInputs) -> Result<Plan, HostError> {
        let (arm, grants) = (table.arm, inputs.grants);
        let network_guarantee = select_guarantee(grants.net());
        let required_guarantees =
            Guarantee::ALL.iter().copied().filter(|guarantee| match guarantee {
                Guarantee::Denies => {
                    inputs.deny_plan.has_deny
                        || inputs.deny_plan.has_mask_only_deny
                        || inputs.deny_plan.has_deny_write
                        || inputs.has_shared_files
                }
                Guarantee::Network | Guarantee::Egress => network_guarantee == Some(*guarantee),
                _ => true,
            });
        let required_guarantees: Vec<_> = required_guarantees.collect();
        required_guarantees.iter().try_for_each(|&guarantee| table.require(guarantee))?;
        let is_waived = network_guarantee
            .is_some_and(|guarantee| table.has_mechanism(guarantee, Mechanism::Waived));
        let isolation =
            if is_waived { Isolation::None } else { Isolation::select(arm, grants.net()) };
        let emulation = emulation::plan_emulation(&table, inputs, isolation);
        let relay = RelayPlan::new(&RelayInputs {
            isolation,
            is_filtered: network_guarantee == Some(Guarantee::Egress),
            emulates_loopback: emulation.contains(BrokerFeatures::LOOPBACK),
            rules: grants.network_rules(),
            explain: inputs.explain,
            can_broker: inputs.broker.is_ok()
                && inputs.has_pidfd_getfd
                && table.get(Guarantee::Egress).is_ok(),
        });
        let mut seccomp =
            seccomp::plan_seccomp(&table, inputs, isolation, relay.as_ref(), emulation)?;

        let mut pins = pins::plan_pins(inputs);
        let (mounts, local_rules, tmpdir) = match arm.has_namespaces() {
            true => layout::plan_mounts(arm, &seccomp, inputs, &mut pins),
            false => (Vec::new(), JailLocalRule::without_namespaces(inputs), None),
        };
        if mounts.iter().any(|mount| mount.kind == MountKind::Devpts) {
            reject_host_terminals(inputs)?;
        }
        let deferred = outputs::plan_outputs(inputs, &mounts)?;
        seccomp.traps_output_reads = deferred.traps_reads;
        let executables = inputs.deny_plan.masks.iter().filter(|mask| mask.contains_executable);
        Ok(Plan {
            handled: HandledAccess::new(&table, &seccomp),
            denied_executables: executables
                .filter(|mask| {
                    arm == Arm::Landlock && !masks::is_enforced_by_split(mask, seccomp.features)
                })
                .map(|mask| mask.real_path.clone())
                .collect(),
            split: (inputs.deny_plan.split.as_ref())
                .filter(|_| seccomp.features.contains(BrokerFeatures::DENY_METADATA))
                .cloned(),
            private_network: isolation == Isolation::Namespace,
            relay,
            has_baseline: grants.has_baseline(),
            guarantees: table,
            required_guarantees,
            pins,
            baseline_pin_count: (inputs.effective_grants.list.iter())
                .take_while(|grant| grant.source == Source::Baseline)
                .count(),
            deferred,
            local_rules,
            mounts,
            seccomp,
            tmpdir,
        })
    }

    pub(crate) fn arm(&self) -> Arm {
        self.guarantees.arm
    }

    pub(crate) fn needs_mounter(&self) -> bool {
        self.arm().has_namespaces() && !self.deferred.outputs.is_empty()
    }

    /// The journal's `run.begin`.
    pub(crate) fn begin_event(&self, grants: &Grants) -> Begin {
        let names = |waived| {
            let selected = self.required_guarantees.iter().filter(|&&guarantee| {
                self.guarantees.has_mechanism(guarantee, Mechanism::Waived) == waived
            });
            selected.map(|guarantee| guarantee.name()).collect()
        };
        Begin {
            arm: Some(self.arm().to_string()),
            landlock_abi: self.guarantees.abi,
            guarantees: names(false),
            waived: names(true),
            broker: self.seccomp.features.names(),
            baseline_pins: self.baseline_pin_count,
            ..Begin::for_grants(grants)
        }
    }

    /// Whether `pin_spec` is a grant on the root, in a jail whose `/dev` is the host's and whose
    /// broker does not check devices. Its rule would allow access to the user's other terminals
    /// and, for root, to block devices.
    pub(crate) fn exposes_host_devices(&self, pin_spec: &PinSpec) -> bool {
        !self.arm().has_namespaces()
            && path_bytes(&pin_spec.path) == b"/"
            && !self.seccomp.features.contains(BrokerFeatures::DEVICES)
    }

    /// Whether `pin_spec` is a split grant, whose entries get the rules.
    pub(crate) fn is_split(&self, pin_spec: &PinSpec) -> bool {
        self.split.as_ref().is_some_and(|split| split.directories.contains(&pin_spec.path))
    }

    /// The paths whose Landlock rules allow the use of devices, in a jail without mounts.
    pub(crate) fn list_devices(&self) -> impl Iterator<Item = PathBuf> {
        let pinned = self.pins.iter().filter(|pin_spec| pin_spec.rights.contains(Rights::DEVICE));
        let multiplexer = self.local_rules.iter().filter(|&&rule| rule == JailLocalRule::Ptmx);
        let multiplexer = multiplexer.map(|rule| rule.get_path_and_mask(&self.handled).0.into());
        pinned.map(|pin_spec| pin_spec.path.clone()).chain(multiplexer)
    }

    pub(crate) fn mount_count(&self) -> usize {
        self.mounts
            .iter()
            .filter(|mount| {
                !matches!(
                    mount.kind,
                    MountKind::Dir | MountKind::Symlink(_) | MountKind::Copy { .. }
                )
            })
            .count()
    }
}

/// Fails for a grant on a host terminal. Nothing can be mounted in the jail's own `/dev/pts`, where
/// the same path would be a different terminal.
fn reject_host_terminals(inputs: &PlanInputs) -> Result<(), HostError> {
    let mut paths = inputs.effective_grants.list.iter().map(|grant| &grant.path);
    let Some(path) = paths.find(|path| path.parent() == Some(PTS.as_ref())) else { return Ok(()) };
    Err(HostError::new(
        format!("a jail with mounts has its own /dev/pts, and cannot mount {}", printable(path)),
        "pass it to the command as a standard stream",
    )
    .with_hint(Arm::Landlock.to_hint("or run without mounts")))
}
