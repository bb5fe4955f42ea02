//! Probes each arm by building an empty jail.

use std::fmt;

use serde::Serialize;

use crate::cgroup::Delegation;
use crate::dispatch::{get_memory_mechanism, require_working_arm};
use crate::error::{Error, HostError};
use crate::hint::Syntax;
use crate::host::{Arm, FASTEST_ARMS_FIRST, Guarantee, GuaranteeTable, Host, prefers_bwrap};
use crate::path::MountWatch;

/// The guarantees of each arm on this host. `Display` prints a report.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The kernel's Landlock ABI; 0 if Landlock is unavailable or too old.
    pub landlock_abi: u32,
    /// The first arm that provides every guarantee, except that `egress` may be missing: only a policy
    /// with network rules needs it.
    pub auto: Option<Arm>,
    /// The diagnosis of each arm.
    pub arms: Vec<ArmDiagnosis>,
    /// How a memory limit is enforced, on any arm.
    pub memory_limit: MemoryLimitDiagnosis,
}

/// How [`Limit::Memory`](crate::Limit::Memory) is enforced for this process's jails.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MemoryLimitDiagnosis {
    /// `cgroup` or `measurement`.
    pub mechanism: &'static str,
    /// Why no cgroup can be used, and how to get one.
    pub cgroup_unusable: Option<HostError>,
}

/// One arm's part of a [`Diagnosis`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ArmDiagnosis {
    /// The arm.
    pub arm: Arm,
    /// Why it cannot build a jail here, whatever is waived.
    pub unusable: Option<HostError>,
    /// Each guarantee, as it would be if the arm worked.
    pub guarantees: Vec<GuaranteeDiagnosis>,
}

/// One guarantee on one arm.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GuaranteeDiagnosis {
    /// The guarantee.
    pub guarantee: Guarantee,
    /// Whether the arm provides it.
    pub given: bool,
    /// The mechanism that enforces it.
    pub mechanism: Option<String>,
    /// Why it is missing, and how to get it.
    pub missing: Option<HostError>,
}

impl ArmDiagnosis {
    /// The guarantees that must be waived for every policy to run on this arm.
    pub fn missing(&self) -> Vec<Guarantee> {
        self.guarantees.iter().filter(|row| !row.given).map(|row| row.guarantee).collect()
    }
}

/// Probes each arm, and lists the guarantees that it provides on `host`.
pub(crate) fn diagnose_host(host: &Host) -> Diagnosis {
    let kernel = host.kernel();
    let diagnose_arm = |&arm: &Arm| {
        let table = GuaranteeTable::new(kernel, arm, &[]);
        let row = |&guarantee: &Guarantee| {
            let (mechanism, missing) =
                (table.describe(guarantee), table.get(guarantee).err().cloned());
            GuaranteeDiagnosis { guarantee, given: missing.is_none(), mechanism, missing }
        };
        let unusable = require_working_arm(host, arm).err().map(|error| match error {
            Error::Host(host_error) => host_error,
            other => HostError::new(other.message(), "try again when the host is less busy"),
        });
        ArmDiagnosis { arm, unusable, guarantees: Guarantee::ALL.iter().map(row).collect() }
    };
    let arms: Vec<_> = Arm::ALL.iter().map(diagnose_arm).collect();
    let order = if prefers_bwrap(host) { Arm::ALL } else { &FASTEST_ARMS_FIRST };
    let first_complete = order.iter().map(|&arm| &arms[arm as usize]).find(|entry| {
        entry.unusable.is_none()
            && entry.missing().iter().all(|&guarantee| guarantee == Guarantee::Egress)
    });
    Diagnosis {
        landlock_abi: kernel.landlock.clone().unwrap_or(0),
        auto: first_complete.map(|entry| entry.arm),
        arms,
        memory_limit: diagnose_memory_limit(host),
    }
}

fn diagnose_memory_limit(host: &Host) -> MemoryLimitDiagnosis {
    let mounts = host.mounts(MountWatch::current).unwrap_or_default();
    let cgroup_unusable = Delegation::find(&mounts).err();
    MemoryLimitDiagnosis {
        mechanism: get_memory_mechanism(cgroup_unusable.is_none()),
        cgroup_unusable,
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_report(f, Syntax::Rust)
    }
}

impl Diagnosis {
    /// Returns the report, with its hints in `syntax`.
    pub fn render(&self, syntax: Syntax) -> String {
        fmt::from_fn(|f| self.write_report(f, syntax)).to_string()
    }

    fn write_report(&self, f: &mut fmt::Formatter<'_>, syntax: Syntax) -> fmt::Result {
        match self.auto {
            Some(arm) => {
                writeln!(f, "auto selects the {arm} arm, with Landlock ABI {}", self.landlock_abi)?
            }
            None => writeln!(f, "no arm provides every guarantee on this host")?,
        }
        for ArmDiagnosis { arm, unusable, guarantees } in &self.arms {
            if let Some(host_error) = unusable {
                writeln!(f, "\n{arm}: unusable: {}", host_error.render(syntax))?;
                continue;
            }
            writeln!(f, "\n{arm}: works")?;
            for GuaranteeDiagnosis { guarantee, mechanism, missing, .. } in guarantees {
                match missing {
                    Some(HostError { cause, hints, .. }) => {
                        writeln!(f, "  {guarantee:9} MISSING: {cause}")?;
                        for hint in hints {
                            writeln!(f, "{:12}hint: {}", "", hint.render(syntax))?;
                        }
                    }
                    None => {
                        writeln!(f, "  {guarantee:9} {}", mechanism.as_deref().unwrap_or_default())?
                    }
                }
            }
        }
        match &self.memory_limit.cgroup_unusable {
            None => writeln!(f, "\na memory limit is enforced by a cgroup"),
            Some(error) => {
                writeln!(f, "\na memory limit is enforced by measurement: {}", error.render(syntax))
            }
        }
    }
}
