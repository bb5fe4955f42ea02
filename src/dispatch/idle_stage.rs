//! A stage that is started before the plan is pinned, so that its setup overlaps the engine's.

use std::sync::Arc;

use super::DispatchConfig;
use super::arm_selection::predict_stage_config;
use super::job::Launch;
use crate::arm::{Jail, Spare, SparePlan, StageConfig, StagePool, spawn_idle_stage};
use crate::host::Arm;
use crate::pin::{PinRules, Pinned};
use crate::plan::Plan;
use crate::protocol::{Confinement, MountTree};

/// A stage that has been spawned, and has no job yet.
pub(super) struct IdleStage {
    pub spare: Spare,
    /// `None` if the stage was spawned for this dispatch.
    pub pool: Option<Arc<StagePool>>,
}

impl IdleStage {
    pub(super) fn new(jail: Jail) -> IdleStage {
        IdleStage { spare: Spare::new(jail), pool: None }
    }

    /// Takes a stage from the pool, or spawns one that starts up concurrently with the re-gate. It
    /// has no job, and is dropped if the grants are refused.
    pub(super) fn acquire(config: &DispatchConfig) -> Option<IdleStage> {
        let stage_config = predict_stage_config(config, config.grants.net())?;
        match config.stage_pool.take(&config.host, stage_config) {
            Some(spare) => Some(IdleStage { spare, pool: Some(config.stage_pool.clone()) }),
            None => spawn_idle_stage(&config.host, stage_config).ok().map(IdleStage::new),
        }
    }

    /// Returns a stage whose predicted plan, if it has one, matches `plan`. Where possible, it creates
    /// and verifies its mounts while the engine pins the same inodes.
    pub(super) fn prepare_for_plan(
        mut self,
        config: &DispatchConfig,
        plan: &Plan,
        launch: &Launch,
    ) -> Option<IdleStage> {
        if !self.spare.jail.config.is_compatible_with(StageConfig::for_plan(plan)) {
            return None;
        }
        if plan.arm() != Arm::Native {
            return Some(self);
        }
        let judged = plan.pins.iter().map(|spec| spec.expected_stat.map(|stat| stat.id));
        let mut tree = Arc::new(MountTree::new(plan, judged));
        if config.stage_pool.capacity > 0 {
            let actual = config.stage_pool.record_plan(create_spare_plan(tree, plan, launch));
            while !self.spare.can_run(&actual) {
                config.stage_pool.reap(self.spare.jail);
                self = IdleStage::acquire(config)?;
            }
            tree = actual.tree;
        }
        // A step callback expects that the following steps have not begun.
        if config.on_step.is_none() && tree.identities().all(|identity| identity.is_some()) {
            // If the stage has exited, the launch reports it.
            let _ = self.spare.jail.send_mounts(|| tree);
        }
        Some(self)
    }

    /// Whether the stage can run the plan, and any mounts that it has received are of the pins.
    pub(super) fn is_compatible_with(&self, pinned: &Pinned) -> bool {
        let has_pinned_inodes =
            |tree: &Arc<MountTree>| tree.identities().eq(pinned.identities.iter().copied());
        self.spare.jail.config.is_compatible_with(StageConfig::for_plan(&pinned.plan))
            && self.spare.jail.mount_tree.iter().all(has_pinned_inodes)
    }
}

fn create_spare_plan(tree: Arc<MountTree>, plan: &Plan, launch: &Launch) -> SparePlan {
    let rules = PinRules::for_plan(plan);
    // Until its exec the command shares the stage's memory, which must not count towards a limit.
    // musl's `clone` rejects a flag that the paused process needs.
    let can_confine = cfg!(target_env = "gnu")
        && launch.cgroup.is_none()
        && launch.options.limits.memory.is_none()
        && rules.as_ref().is_some_and(|rules| rules.covers_plan(plan, &launch.child_fds.fds()));
    let confinement = can_confine.then(|| Confinement::for_plan(plan));
    SparePlan { tree, rules: rules.map(Arc::new), confinement }
}
