//! Landlock rulesets that are created before their dispatch, for the inodes of an earlier one.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{FsWord, fstatfs};

use super::rulesets::{RulesetLayout, Rulesets};
use crate::fork::CloseOnFork;
use crate::path::{
    Identity, ParentDirCache, is_kernel_filesystem, is_local_filesystem, is_overlay_filesystem,
};
use crate::plan::{PinSpec, Plan};

/// Bounds the kernel memory of an idle spare.
const MAX_RULES: usize = 4096;

/// The rules of a plan's pins, up to the first pin that is absent, split or exposes devices.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct PinRules {
    layout: RulesetLayout,
    /// The judged inode and the access mask of each pin.
    rules: Vec<(Identity, u64)>,
}

/// Rulesets for one jail that contain only [`PinRules`]. A rule keeps its inode allocated, so a
/// later dispatch that finds the same inode number has found that inode.
pub(crate) struct PreparedRulesets {
    rules: Arc<PinRules>,
    /// A forked child would keep the inodes of all later rules allocated. This field is dropped
    /// before the descriptors are closed.
    _close_on_fork: Vec<CloseOnFork<RawFd>>,
    rulesets: Rulesets,
}

impl PinRules {
    /// Returns `None` if the pins must stay open.
    pub(crate) fn for_plan(plan: &Plan) -> Option<PinRules> {
        if super::keeps_fds(plan) {
            return None;
        }
        let to_rule = |spec: &PinSpec| {
            let stat = spec.expected_stat?;
            let mask = plan.handled.mask(spec.rights, stat.file_type.is_dir());
            (!plan.is_split(spec) && !plan.exposes_host_devices(spec)).then_some((stat.id, mask))
        };
        let rules = plan.pins.iter().take(MAX_RULES).map_while(to_rule).collect();
        Some(PinRules { layout: RulesetLayout::for_plan(plan), rules })
    }

    /// Whether `plan`, for a command that inherits `child_fds`, needs no rule but these and its
    /// local rules.
    pub(crate) fn covers_plan(&self, plan: &Plan, child_fds: &[BorrowedFd]) -> bool {
        const PIPEFS_MAGIC: FsWord = 0x5049_5045;
        const SOCKFS_MAGIC: FsWord = 0x534F_434B;
        let is_anonymous = |fd| {
            fstatfs(fd).is_ok_and(|statfs| matches!(statfs.f_type, PIPEFS_MAGIC | SOCKFS_MAGIC))
        };
        self.rules.len() == plan.pins.len()
            && plan.deferred.outputs.is_empty()
            && plan.denied_executables.is_empty()
            && child_fds.iter().all(is_anonymous)
    }

    /// `paths` are those of the pins. Returns `None` if one no longer has its inode or is on a remote
    /// filesystem, or on any error. The dispatch then creates the rules itself, and reports the error.
    pub(crate) fn create_rulesets<'a>(
        self: Arc<Self>,
        mut paths: impl Iterator<Item = &'a Path>,
    ) -> Option<PreparedRulesets> {
        let rulesets = Rulesets::new(self.layout).ok()?;
        let (mut parent_cache, mut seen_devices) =
            (ParentDirCache::default(), foldhash::HashSet::default());
        for (identity, mask) in &self.rules {
            let (fd, stat) = parent_cache.open(paths.next()?).ok()?;
            let is_new_device = seen_devices.insert(stat.id.dev);
            if stat.id != *identity || (is_new_device && !keeps_inodes_allocated(&fd)) {
                return None;
            }
            rulesets.allow(fd, *mask).ok()?;
        }
        let mut prepared = PreparedRulesets { rules: self, _close_on_fork: Vec::new(), rulesets };
        prepared._close_on_fork =
            prepared.list_fds().iter().map(|fd| CloseOnFork::new(fd.as_raw_fd())).collect();
        Some(prepared)
    }
}

/// A server can remove a file that its client references, and reuse the inode number.
fn keeps_inodes_allocated(fd: impl AsFd) -> bool {
    fstatfs(fd).is_ok_and(|filesystem| {
        is_local_filesystem(&filesystem)
            || is_overlay_filesystem(&filesystem)
            || is_kernel_filesystem(&filesystem)
    })
}

impl PreparedRulesets {
    pub(crate) fn get_rule_count(&self) -> usize {
        self.rules.rules.len()
    }

    /// The command's ruleset, and the stage's if it differs.
    pub(crate) fn list_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.rulesets.command.iter().chain(&self.rulesets.stage).map(AsFd::as_fd).collect()
    }

    /// Returns the rulesets and the number of pins that they cover, if `plan` needs exactly these
    /// rules.
    pub(super) fn into_rulesets(self, plan: &Plan) -> Option<(Rulesets, usize)> {
        let PreparedRulesets { rules, _close_on_fork, rulesets } = self;
        drop(_close_on_fork);
        (PinRules::for_plan(plan)? == *rules).then_some((rulesets, rules.rules.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Arm;
    use crate::plan::JailLocalRule;
    use crate::plan::tests::Fixture;
    use crate::policy::Policy;

    #[test]
    fn rulesets_are_used_only_for_the_same_inodes_rights_and_layout() {
        let fixture = Fixture::new();
        let create_plan = |policy| fixture.create_plan(policy, Arm::Native, &[]).unwrap();
        let policy = Policy::new().read("input");
        let rules = Arc::new(PinRules::for_plan(&create_plan(policy.clone())).unwrap());
        let is_used = |plan: Plan| {
            let (rules, rulesets) = (rules.clone(), Rulesets::default());
            let prepared = PreparedRulesets { rules, _close_on_fork: Vec::new(), rulesets };
            prepared.into_rulesets(&plan).is_some()
        };
        assert!(is_used(create_plan(policy.clone())));
        assert!(!is_used(create_plan(Policy::new())));
        assert!(!is_used(create_plan(Policy::new().write("input"))));

        let mut plan = create_plan(policy.clone());
        plan.local_rules = vec![JailLocalRule::Proc];
        assert!(!is_used(plan));
        let mut plan = create_plan(policy);
        plan.pins[0].expected_stat.as_mut().unwrap().id.ino += 1;
        assert!(!is_used(plan));
    }
}
