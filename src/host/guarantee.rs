//! Maps each guarantee to the mechanism that enforces it, for one arm and one kernel.

use super::KernelFeatures;
use crate::error::HostError;
use crate::hint::{Hint, Remedy};
use crate::named::named;

/// An implementation of the jail. Every arm allows and denies the same accesses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Arm {
    /// Landlock, and mounts created by `bwrap --bind-fd`.
    Bwrap,
    /// Landlock, and the same mounts created by pinfold itself. It needs user namespaces.
    Native,
    /// Landlock and seccomp, with no namespaces.
    Landlock,
}

named!(Arm, "arm", { Bwrap => "bwrap", Native => "native", Landlock => "landlock" });

impl Arm {
    pub(crate) fn has_namespaces(self) -> bool {
        self != Arm::Landlock
    }

    /// Returns a hint to select this arm.
    pub(crate) fn to_hint(self, text: &str) -> Hint {
        Hint::new(text, Remedy::Arm(self.name()))
    }
}

/// A security property of a jail. If the policy needs one that is missing, the run is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Guarantee {
    /// Landlock enforces the grants.
    Landlock,
    /// No truncate, chmod, chown, times or xattrs outside write grants.
    Metadata,
    /// Denies also apply to paths that are created or are replaced during the run.
    Denies,
    /// No unix socket created outside the jail is reachable, unless granted.
    Sockets,
    /// No signal leaves the jail.
    Signals,
    /// With the network off, no address outside the jail is reachable.
    Network,
    /// With network rules, only the destinations that they allow are reachable.
    Egress,
}

named!(Guarantee, "guarantee", {
    Landlock => "landlock", Metadata => "metadata", Denies => "denies",
    Sockets => "sockets", Signals => "signals", Network => "network", Egress => "egress",
});

impl Guarantee {
    /// Returns a hint to run without this guarantee.
    pub(crate) fn to_waiver_hint(self) -> Hint {
        Hint::new("or run without the guarantee", Remedy::AllowMissing(self.name()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mechanism {
    Landlock,
    Namespace,
    Broker,
    /// seccomp refuses to create sockets of that family.
    NoSockets,
    ProcessGroup,
    Waived,
}

#[derive(Clone, Debug)]
pub(crate) struct GuaranteeTable {
    pub arm: Arm,
    /// The ABI in force: 0 if Landlock is missing or waived.
    pub abi: u32,
    rows: [Result<Mechanism, HostError>; Guarantee::ALL.len()],
}

impl GuaranteeTable {
    pub(crate) fn new(kernel: &KernelFeatures, arm: Arm, waived: &[Guarantee]) -> GuaranteeTable {
        use Guarantee as G;
        use Mechanism as M;
        let has_namespaces = arm.has_namespaces();
        let is_waived = |guarantee| waived.contains(&guarantee) && arm.can_waive(guarantee);
        let abi = kernel.landlock.clone().ok().filter(|_| !is_waived(G::Landlock)).unwrap_or(0);
        let broker = || kernel.broker.clone().map(|()| M::Broker);
        let row = |guarantee| match guarantee {
            G::Metadata | G::Network | G::Egress if has_namespaces => Ok(M::Namespace),
            _ if is_waived(guarantee) => Ok(M::Waived),
            G::Landlock => kernel.landlock.clone().map(|_| M::Landlock),
            G::Metadata | G::Denies => broker(),
            G::Sockets if abi >= 9 => Ok(M::Landlock),
            G::Sockets => {
                Ok(broker().ok().filter(|_| kernel.has_pidfd_getfd).unwrap_or(M::NoSockets))
            }
            G::Signals if abi >= 6 => Ok(M::Landlock),
            // Across a pid namespace only `kill(0, …)` can target a process outside. Brokering it
            // lets the command stay in its caller's group, and so share the terminal with a pager.
            G::Signals if has_namespaces => Ok(broker().unwrap_or(M::ProcessGroup)),
            G::Signals => broker(),
            G::Network => Ok(M::NoSockets),
            G::Egress if !kernel.has_pidfd_getfd => Err(HostError::new(
                "the broker cannot access a command's sockets, because pidfd_getfd is refused",
                "allow pidfd_getfd in the container's seccomp profile; in Docker, add --cap-add SYS_PTRACE",
            )),
            // Without Landlock's TCP rules, the broker must perform the `connect` of unix sockets too.
            G::Egress if (1..4).contains(&abi) && is_waived(G::Sockets) => Err(HostError::new(
                "below Landlock ABI 4 it depends on the guarantee `sockets`",
                "do not waive that guarantee, or use Linux 6.7 or later",
            )),
            G::Egress => broker(),
        };
        GuaranteeTable { arm, abi, rows: std::array::from_fn(|index| row(G::ALL[index])) }
    }

    pub(crate) fn get(&self, guarantee: Guarantee) -> Result<Mechanism, &HostError> {
        self.rows[guarantee as usize].as_ref().copied()
    }

    pub(crate) fn has_mechanism(&self, guarantee: Guarantee, mechanism: Mechanism) -> bool {
        self.get(guarantee) == Ok(mechanism)
    }

    /// Returns an error if `guarantee` is neither enforced nor waived.
    pub(crate) fn require(&self, guarantee: Guarantee) -> Result<(), HostError> {
        let Err(HostError { cause, hints, .. }) = self.get(guarantee) else { return Ok(()) };
        let waiver = self.arm.can_waive(guarantee).then(|| guarantee.to_waiver_hint());
        Err(HostError::from_hints(
            format!("the guarantee `{guarantee}` is missing: {cause}"),
            hints.iter().cloned().chain(waiver).collect(),
        ))
    }

    /// Describes the mechanism that enforces `guarantee`, if there is one.
    pub(crate) fn describe(&self, guarantee: Guarantee) -> Option<String> {
        let description = match (self.get(guarantee).ok()?, guarantee) {
            (Mechanism::Waived, _) => return None,
            (Mechanism::Landlock, _) => format!("Landlock ABI {}", self.abi),
            (Mechanism::Namespace, Guarantee::Metadata) => "read-only mounts".into(),
            (Mechanism::Namespace, _) => "a network namespace".into(),
            (Mechanism::Broker, _) => "the broker".into(),
            (Mechanism::NoSockets, Guarantee::Sockets) => "seccomp refuses unix sockets".into(),
            (Mechanism::NoSockets, _) => "seccomp refuses network sockets".into(),
            (Mechanism::ProcessGroup, _) => "a process group".into(),
        };
        let in_pid_namespace = guarantee == Guarantee::Signals && self.arm.has_namespaces();
        Some(if in_pid_namespace {
            format!("a pid namespace, and {description}")
        } else {
            description
        })
    }
}

impl Arm {
    /// Without mounts, only Landlock enforces grants and only the broker enforces denies.
    fn can_waive(self, guarantee: Guarantee) -> bool {
        self.has_namespaces()
            || !matches!(guarantee, Guarantee::Landlock | Guarantee::Denies | Guarantee::Egress)
    }
}

#[cfg(test)]
mod tests {
    use super::{Guarantee as G, Mechanism as M, *};

    fn kernel(abi: u32, broker: bool, has_pidfd_getfd: bool) -> KernelFeatures {
        let unavailable = || HostError::new("none", "get one");
        KernelFeatures {
            landlock: if abi >= 2 { Ok(abi) } else { Err(unavailable()) },
            broker: if broker { Ok(()) } else { Err(unavailable()) },
            has_pidfd_getfd,
        }
    }

    #[test]
    fn sockets_fall_back_from_landlock_to_the_broker_to_a_refusal() {
        let sockets = |kernel| GuaranteeTable::new(&kernel, Arm::Native, &[]).get(G::Sockets).ok();
        assert_eq!(sockets(kernel(9, true, true)), Some(M::Landlock));
        assert_eq!(sockets(kernel(8, true, true)), Some(M::Broker));
        assert_eq!(sockets(kernel(8, true, false)), Some(M::NoSockets));
        assert_eq!(sockets(kernel(8, false, true)), Some(M::NoSockets));
    }

    #[test]
    fn waiving_landlock_moves_dependent_guarantees_to_the_broker() {
        let table = GuaranteeTable::new(&kernel(9, true, true), Arm::Bwrap, &[G::Landlock]);
        assert_eq!(table.abi, 0);
        assert!(
            table.has_mechanism(G::Sockets, M::Broker)
                && table.has_mechanism(G::Signals, M::Broker)
        );
    }

    #[test]
    fn the_landlock_arm_cannot_waive_landlock_or_denies() {
        let table = GuaranteeTable::new(&kernel(0, false, false), Arm::Landlock, G::ALL);
        let missing: Vec<_> =
            G::ALL.iter().filter(|&&guarantee| table.require(guarantee).is_err()).collect();
        assert_eq!(missing, [&G::Landlock, &G::Denies, &G::Egress]);
    }
}
