//! Derives the narrowest readable policy that covers what commands used.

mod file;
mod hosts;
mod needs;
mod paths;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub use self::file::PolicyFile;
use self::hosts::HostUses;
use self::needs::FileUses;
use self::paths::{GrantLimits, select_grants};
use super::Observation;
use super::breadth::Breadth;
use crate::access::Access;
use crate::error::{PolicyError, Result};
use crate::guard::Guard;
use crate::hint::{Hint, Syntax};
use crate::policy::{Grants, Policy, Source};
use crate::regate::GrantResolution;

/// Learns a policy from the [observations](crate::Explanation::observations) of one or more runs.
///
/// ```no_run
/// let mut learner = pinfold::Learner::new(pinfold::Policy::new().write("."))?;
/// let sandbox = pinfold::Sandbox::new(learner.grants().clone());
/// let mut child = sandbox.command("make").explain(true).spawn()?;
/// child.wait()?;
/// learner.add_observations(child.explanation().observations());
/// print!("{}", learner.learn()?.to_toml()?);
/// # Ok::<(), pinfold::Error>(())
/// ```
#[derive(Debug)]
pub struct Learner {
    policy: Policy,
    grants: Grants,
    guard: Guard,
    /// The write grants that a dispatch creates as directories.
    absent_directories: BTreeSet<PathBuf>,
    files: FileUses,
    hosts: HostUses,
    is_truncated: bool,
}

/// The result of a [`Learner`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LearnedPolicy {
    /// A policy that allows nothing that the original one does not.
    pub policy: Policy,
    /// Each use that `policy` omits, or could not narrow.
    pub warnings: Vec<Hint>,
}

impl Learner {
    /// Freezes `policy`, under which the commands must run. Call this before they do.
    ///
    /// # Errors
    ///
    /// Those of [`Policy::freeze`] and [`Grants::admit`].
    pub fn new(policy: Policy) -> Result<Learner> {
        let grants = policy.clone().freeze()?;
        let admitted = grants.admit()?;
        let absent = admitted.resolved_grants().filter(|(_, grant, resolution)| {
            grant.access == Access::Write
                && grant.is_dir
                && matches!(resolution, GrantResolution::Absent)
        });
        Ok(Learner {
            absent_directories: absent.map(|(_, grant, _)| grant.prefix.clone()).collect(),
            guard: Guard::new(&grants)?,
            policy,
            grants,
            files: FileUses::default(),
            hosts: HostUses::default(),
            is_truncated: false,
        })
    }

    /// The frozen form of the policy.
    pub fn grants(&self) -> &Grants {
        &self.grants
    }

    /// Adds the observations of a run that had [`explain`](crate::Command::explain) set.
    pub fn add_observations(&mut self, observations: &[Observation]) {
        for observation in observations {
            self.files.add_observation(observation);
            self.hosts.add_observation(observation);
            self.is_truncated |= *observation == Observation::Truncated;
        }
    }

    /// Returns the policy with its grants and hosts replaced by those that the commands used. It
    /// reads the filesystem, so call it before the files that they used are changed.
    ///
    /// # Errors
    ///
    /// [`Error::Policy`](crate::Error::Policy) if no run was observed or the observations were
    /// truncated, and the errors of [`new`](Learner::new).
    pub fn learn(&self) -> Result<LearnedPolicy> {
        if self.is_truncated {
            return Err(PolicyError::new(
                "cannot learn a policy: the command used more paths or hosts than can be observed",
            )
            .into());
        } else if self.files.is_empty() {
            let message = "cannot learn a policy: no command was observed with `explain` set";
            return Err(PolicyError::new(message).into());
        }
        // What the baseline and the profiles grant depends on the other entries, so the second pass
        // relies only on what they still grant after the first.
        let first_pass = self.derive_policy(&self.grants)?;
        let mut learned = self.derive_policy(&first_pass.policy.freeze()?)?;
        learned.policy = self.deny_added_grants(learned.policy)?;
        Ok(learned)
    }

    /// Leaves out what the baseline, the profiles and the private home of `implicit` grant.
    fn derive_policy(&self, implicit: &Grants) -> Result<LearnedPolicy> {
        let (policy, mut warnings) = (self.policy.clone().without_grants(), Vec::new());
        let policy = self.hosts.add_rules(policy, &self.grants, &mut warnings)?;
        let breadth = Breadth::new(&self.grants);
        let limits = GrantLimits::new(implicit, &breadth, &self.grants, &self.guard);
        let needs = self.files.list_needs(&self.grants, &breadth, &self.absent_directories);
        let policy = select_grants(&limits, needs).add_to_policy(policy, &mut warnings);
        Ok(LearnedPolicy { policy, warnings })
    }

    /// Whether every layer of the original policy grants `access` to all of `path`.
    fn allows(&self, access: Access, path: &Path) -> bool {
        self.guard.checker().find_ungranted_layer(access, path).is_none()
    }

    /// A profile can grant a path because the user's grants no longer mention it. This denies each
    /// such path that the original policy did not allow.
    fn deny_added_grants(&self, mut policy: Policy) -> Result<Policy> {
        let grants = policy.clone().freeze()?;
        if self.grants.layers()[0].has_exec_list && !grants.layers()[0].has_exec_list {
            let message = "cannot learn a policy: no `exec` grant can name the command's program";
            return Err(PolicyError::new(message).into());
        }
        for allowance in grants.admit()?.allowances()? {
            let path = allowance.path();
            if matches!(allowance.source, Source::Profile(_))
                && !self.allows(allowance.access(), path)
            {
                let text =
                    self.grants.anchors().abbreviate(path).map_or(path.into(), PathBuf::from);
                policy = match self.allows(Access::Read, path) {
                    true => policy.deny_write(text),
                    false => policy.deny(text),
                };
            }
        }
        Ok(policy)
    }
}

impl LearnedPolicy {
    /// Returns the text of a policy file, with each warning as a comment.
    ///
    /// # Errors
    ///
    /// Those of [`Policy::to_toml`].
    pub fn to_toml(&self) -> Result<String> {
        let comments = self.warnings.iter().map(|warning| warning.render(Syntax::CommandLine));
        let comments: String = comments.map(|comment| format!("# {comment}\n")).collect();
        Ok(comments + &self.policy.to_toml()?)
    }
}
