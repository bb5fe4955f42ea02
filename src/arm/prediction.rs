//! Predicts the plan of the next dispatch, so that a spare can apply it in advance.

use std::sync::Arc;

use crate::pin::PinRules;
use crate::protocol::{Confinement, MountTree};

/// The most repeats that a prediction requires.
const MAX_REQUIRED_REPEATS: u32 = 64;
/// Bounds the kernel memory of an idle spare.
const MAX_MOUNTS: usize = 4096;

/// The parts of a plan on the `native` arm that a spare can apply. Each depends on the previous one.
#[derive(Clone)]
pub(crate) struct SparePlan {
    pub tree: Arc<MountTree>,
    pub rules: Option<Arc<PinRules>>,
    /// Set if the command needs no other restriction.
    pub confinement: Option<Confinement>,
}

impl SparePlan {
    /// Whether a spare that has applied `self` can run `actual`. Rules that it has not been confined
    /// with can still be replaced.
    pub(crate) fn can_run(&self, actual: &SparePlan) -> bool {
        self.tree == actual.tree
            && (self.confinement.is_none() || self.has_same_restrictions(actual))
    }

    fn has_same_restrictions(&self, other: &SparePlan) -> bool {
        self.rules == other.rules && self.confinement == other.confinement
    }
}

/// Predicts the last plan once its tree has repeated, and its confinement once that has too.
#[derive(Default)]
pub(super) struct PlanPredictor {
    last_plan: Option<SparePlan>,
    tree_repeats: RepeatCounter<8>,
    confinement_repeats: RepeatCounter<16>,
}

impl PlanPredictor {
    /// Records the plan of a dispatch. Equal consecutive trees are returned as the same `Arc`.
    pub(super) fn record_plan(&mut self, mut plan: SparePlan) -> SparePlan {
        let last_plan = self.last_plan.take().filter(|last_plan| last_plan.tree == plan.tree);
        self.tree_repeats.record(last_plan.is_some());
        let is_same = |last_plan: &SparePlan| last_plan.has_same_restrictions(&plan);
        self.confinement_repeats
            .record(plan.confinement.is_some() && last_plan.iter().any(is_same));
        plan.tree = last_plan.map_or(plan.tree, |last_plan| last_plan.tree);
        self.last_plan.insert(plan).clone()
    }

    /// Records that a spare with the `predicted` plan could not be used.
    pub(super) fn record_miss(&mut self, predicted: &SparePlan) {
        match predicted.confinement {
            Some(_) => self.confinement_repeats.record(false),
            None => self.tree_repeats.record(false),
        }
    }

    pub(super) fn predict_plan(&self) -> Option<SparePlan> {
        let mut plan = self.last_plan.clone()?;
        plan.confinement.take_if(|_| !self.confinement_repeats.has_repeated());
        (self.tree_repeats.has_repeated() && plan.tree.mounts.len() <= MAX_MOUNTS).then_some(plan)
    }
}

/// A miss discards the spares, which costs about as much time as `MIN_PROFITABLE_HITS` hits save.
/// Each miss after fewer hits doubles the number of repeats that the next prediction requires.
#[derive(Default)]
struct RepeatCounter<const MIN_PROFITABLE_HITS: u32> {
    repeat_count: u32,
    early_miss_count: u32,
}

impl<const MIN_PROFITABLE_HITS: u32> RepeatCounter<MIN_PROFITABLE_HITS> {
    fn record(&mut self, is_repeat: bool) {
        if is_repeat {
            self.repeat_count = self.repeat_count.saturating_add(1);
            return;
        }
        match self.repeat_count.checked_sub(self.get_required_repeats()) {
            None => {}
            Some(hit_count) if hit_count >= MIN_PROFITABLE_HITS => self.early_miss_count = 0,
            Some(_) => self.early_miss_count = self.early_miss_count.saturating_add(1),
        }
        self.repeat_count = 0;
    }

    fn has_repeated(&self) -> bool {
        self.repeat_count >= self.get_required_repeats()
    }

    fn get_required_repeats(&self) -> u32 {
        2u32.saturating_pow(self.early_miss_count).min(MAX_REQUIRED_REPEATS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Arm;
    use crate::plan::tests::Fixture;
    use crate::plan::{Mount, MountKind};
    use crate::policy::Policy;

    /// Returns how many of the dispatches in `names` were predicted correctly, and how many wrongly.
    /// A letter names a tree. In lower case its dispatch has a confinement.
    fn count_predictions(names: &str) -> (usize, usize) {
        let plan = Fixture::new().create_plan(Policy::new(), Arm::Native, &[]).unwrap();
        let (mut predictor, mut hit_count, mut miss_count) = (PlanPredictor::default(), 0, 0);
        for name in names.chars() {
            let (target, kind) = (name.to_lowercase().to_string().into(), MountKind::Dir);
            let mounts = vec![Mount { target, kind, on_host: false, is_listable: false }];
            let predicted = predictor.predict_plan();
            let actual = predictor.record_plan(SparePlan {
                tree: Arc::new(MountTree { pins: Vec::new(), mounts }),
                rules: None,
                confinement: name.is_lowercase().then(|| Confinement::for_plan(&plan)),
            });
            match predicted {
                Some(predicted) if predicted.can_run(&actual) => hit_count += 1,
                Some(_) => miss_count += 1,
                None => {}
            }
        }
        (hit_count, miss_count)
    }

    #[test]
    fn an_alternating_confinement_does_not_stop_the_prediction_of_the_tree() {
        assert_eq!(count_predictions(&"aA".repeat(50)), (98, 0));
        assert_eq!(count_predictions(&"aaA".repeat(50)), (147, 1));
    }

    #[test]
    fn only_a_tree_that_keeps_repeating_is_predicted() {
        assert_eq!(count_predictions(&"a".repeat(100)), (98, 0));
        assert_eq!(count_predictions(&"ab".repeat(50)), (0, 0));
        assert_eq!(count_predictions(&"aab".repeat(50)), (0, 1));
        assert_eq!(count_predictions(&("a".repeat(20) + "b").repeat(5)), (90, 5));
    }
}
