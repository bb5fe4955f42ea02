//! What the broker and the relay observed during a run, and the result of each attempt.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use rustix::process::{Gid, getegid, getgroups};

use super::outcome::{Outcome, Refusal, list_move_outcomes, list_outcomes, simulate_syscall};
use crate::access::Access;
use crate::dispatch::{JailView, Location};
use crate::egress::{RelayReport, SYNTHETIC_NETWORK};
use crate::error::{Denial, Rule};
use crate::protocol::{FileOperation, ObservedAccess, Presence};
use crate::seccomp::Restriction;

/// One action of a command. An [`Explanation`](super::Explanation) is derived from the refusals,
/// and a [`Learner`](super::Learner) derives a policy from the rest.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Observation {
    /// The command used a granted file of the host.
    #[non_exhaustive]
    Access {
        /// The access that `operation` requires.
        access: Access,
        /// The real path.
        path: PathBuf,
        /// What the system call did.
        operation: FileOperation,
        /// Whether the system call created `path`.
        is_new: bool,
        /// The path that the command used, if it contains a symlink.
        alias: Option<PathBuf>,
    },
    /// The command renamed or hard-linked a granted file. Each path also has an `Access`.
    #[non_exhaustive]
    Moved {
        /// The real path of the source.
        from: PathBuf,
        /// The real path of the new directory entry.
        to: PathBuf,
    },
    /// The command attempted to use the network in a jail that has no relay.
    Network,
    /// The jail refused an access that would have succeeded without it.
    Denied(Denial),
    /// The relay allowed a connection or a name lookup.
    #[non_exhaustive]
    HostAllowed {
        /// The name or address, in canonical form.
        host: String,
        /// `None` for a lookup.
        port: Option<u16>,
    },
    /// The relay refused a connection or a name lookup.
    #[non_exhaustive]
    HostRefused {
        /// The name or address, in canonical form.
        host: String,
        /// `None` for a lookup.
        port: Option<u16>,
    },
    /// The jail refused a datagram, because a relay carries only TCP.
    DatagramRefused(SocketAddr),
    /// The jail refused a system call that no policy allows on its arm.
    Restricted(Restriction),
    /// A size limit was reached, so some actions are missing.
    Truncated,
}

/// The reports of one run. The size limits of the broker and the relay bound their number.
#[derive(Debug, Default)]
pub(crate) struct RunReports {
    /// Set if the broker observes every system call.
    pub view: Option<JailView>,
    pub accesses: Vec<ObservedAccess>,
    /// The accesses that the broker refused because of a deny.
    pub denials: Vec<Denial>,
    /// Set when the jail has ended.
    pub relay: RelayReport,
}

impl RunReports {
    /// Returns every observation, and the refusals that the broker did not report itself.
    pub(super) fn judge_accesses(&self) -> (Vec<Observation>, Vec<Refusal>) {
        let (mut observations, mut refusals) = (Vec::new(), Vec::new());
        let denials =
            self.denials.iter().filter(|denial| !matches!(denial.rule, Rule::NotGranted { .. }));
        let denied =
            BTreeMap::from_iter(denials.map(|denial| (get_denial_key(denial), &denial.rule)));
        let created = self.list_created_paths();
        for outcome in self.view.iter().flat_map(|view| self.list_outcomes(view)) {
            match outcome {
                Outcome::Granted(Observation::Access { access, path, .. })
                    if denied
                        .get(&(access, &*path))
                        .is_some_and(|rule| access != Access::Read || !self.is_redaction(rule)) => {
                }
                Outcome::Granted(observation) => observations.push(observation),
                Outcome::Refused(Refusal { denial, .. })
                    if denied.contains_key(&get_denial_key(&denial))
                        || self.is_own_file(&denial, &created) => {}
                Outcome::Refused(refusal) => refusals.push(refusal),
                Outcome::Exempt(_) | Outcome::Failed => {}
            }
        }
        let all_denials = self.denials.iter().chain(refusals.iter().map(|refusal| &refusal.denial));
        let mut seen = BTreeSet::new();
        let distinct = all_denials.filter(|denial| seen.insert(get_denial_key(denial)));
        observations.extend(distinct.cloned().map(Observation::Denied));
        observations.extend(self.list_other_observations());
        (observations, refusals)
    }

    fn list_outcomes<'a>(&'a self, view: &'a JailView) -> impl Iterator<Item = Outcome> + 'a {
        let program = view.program.iter().flat_map(|program| {
            list_outcomes(view, &simulate_syscall(view, FileOperation::Exec, program))
        });
        program.chain(self.accesses.iter().flat_map(|access| match access {
            ObservedAccess::File(file) => list_outcomes(view, file),
            ObservedAccess::Move(files) => list_move_outcomes(view, files),
            _ => Vec::new(),
        }))
    }

    /// A read that such a rule covers succeeds, and needs a grant.
    fn is_redaction(&self, rule: &Rule) -> bool {
        let Rule::Deny { deny: label, .. } = rule else { return false };
        let mut denies = self.view.iter().flat_map(|view| view.grants.denies());
        denies.any(|deny| deny.is_redaction && *deny.label == **label)
    }

    /// The paths that the command attempted to create.
    fn list_created_paths(&self) -> BTreeSet<&Path> {
        let files = self.accesses.iter().flat_map(ObservedAccess::list_files);
        let created =
            files.filter(|file| file.operation.is_creation() && file.presence == Presence::Absent);
        created.map(|file| file.path.as_path()).collect()
    }

    /// Whether `denial` is about a file of the command's own: a socket that it bound, which needs no
    /// grant, or a file in its private directory that has the same path as one of the host.
    fn is_own_file(&self, denial: &Denial, created: &BTreeSet<&Path>) -> bool {
        let is_private =
            |view: &JailView| matches!(view.locate(&denial.path), Location::Private(_));
        matches!(denial.rule, Rule::NotGranted { .. })
            && created.contains(&*denial.path)
            && (denial.access == Access::Connect || self.view.as_ref().is_some_and(is_private))
    }

    fn list_other_observations(&self) -> impl Iterator<Item = Observation> {
        let has_access = |access| self.accesses.contains(&access);
        let uses_network =
            has_access(ObservedAccess::Network) || has_access(ObservedAccess::LocalNetwork);
        let is_truncated = has_access(ObservedAccess::Truncated) || self.relay.is_truncated;
        let allowed = self.relay.allowed.iter();
        let refused = self.relay.refusals.iter().map(|refusal| Observation::HostRefused {
            host: refusal.host.to_string(),
            port: refusal.port,
        });
        allowed
            .map(|(host, port)| Observation::HostAllowed { host: host.to_string(), port: *port })
            .chain(refused)
            .chain(self.accesses.iter().filter_map(find_syscall_refusal))
            .chain(uses_network.then_some(Observation::Network))
            .chain(is_truncated.then_some(Observation::Truncated))
    }
}

fn find_syscall_refusal(access: &ObservedAccess) -> Option<Observation> {
    match *access {
        ObservedAccess::Restricted(restriction) => Some(Observation::Restricted(restriction)),
        // `getaddrinfo` connects a UDP socket to each of its results in order to sort them.
        ObservedAccess::Datagram(address) => match address.ip() {
            IpAddr::V4(host) if SYNTHETIC_NETWORK.contains(&host) => None,
            _ => Some(Observation::DatagramRefused(address)),
        },
        // A jail's user namespace maps only the effective group.
        ObservedAccess::ChangeGroup(gid) => {
            let is_member = |groups: Vec<Gid>| groups.iter().any(|group| group.as_raw() == gid);
            (gid != getegid().as_raw() && getgroups().is_ok_and(is_member))
                .then_some(Observation::Restricted(Restriction::SupplementaryGroups))
        }
        _ => None,
    }
}

fn get_denial_key(denial: &Denial) -> (Access, &Path) {
    (denial.access, &denial.path)
}
