//! The pool of idle stages, spawned before their dispatch, and the thread that spawns and reaps
//! them.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use super::jail::Jail;
use super::prediction::{PlanPredictor, SparePlan};
use super::{StageConfig, spawn_idle_stage};
use crate::fork::ProcessLocal;
use crate::host::{Arm, Host};
use crate::path::MountWatch;
use crate::pin::{FdReservation, PreparedRulesets};
use crate::protocol::SetupRequest;

/// While a spare remains, a refill waits this long, so that it does not compete with a short command
/// for the CPUs.
const REFILL_DELAY: Duration = Duration::from_millis(2);

type Pool = Mutex<Spares>;

#[derive(Default)]
struct Spares {
    /// Oldest first.
    stages: VecDeque<PooledStage>,
    predictor: PlanPredictor,
}

/// An idle stage, with the predicted plan that it has received and the rulesets for that plan.
pub(crate) struct Spare {
    pub jail: Jail,
    pub plan: Option<SparePlan>,
    pub rulesets: Option<PreparedRulesets>,
}

impl Spare {
    pub(crate) fn new(jail: Jail) -> Spare {
        Spare { jail, plan: None, rulesets: None }
    }

    pub(crate) fn can_run(&self, actual: &SparePlan) -> bool {
        self.plan.as_ref().is_none_or(|plan| plan.can_run(actual))
    }

    /// Returns `None` if the stage has exited.
    fn apply_plan(mut self, mut plan: SparePlan) -> Option<Spare> {
        let Some(tree) = plan.tree.to_fully_verified() else { return Some(self) };
        self.jail.channel.send(&tree, &[]).ok()?;
        self.jail.mount_tree = Some(plan.tree.clone());
        let paths = tree.pins.iter().map(|pin| &*pin.path);
        self.rulesets = plan.rules.clone().and_then(|rules| rules.create_rulesets(paths));
        plan.confinement.take_if(|_| self.rulesets.is_none());
        if let Some((confinement, rulesets)) = plan.confinement.clone().zip(self.rulesets.as_ref())
        {
            self.jail
                .channel
                .send(&SetupRequest::Confine(confinement), &rulesets.list_fds())
                .ok()?;
            self.jail.is_confined = true;
        }
        // The host can move or detach only a mount whose mount point it owns, and an inode with a
        // prepared rule cannot become stale. So this verification stays valid while the spare is idle.
        let rule_count = self.rulesets.as_ref().map(PreparedRulesets::get_rule_count);
        if rule_count == Some(tree.pins.len()) && !tree.mounts.iter().any(|mount| mount.on_host) {
            self.jail.send_mounts(|| plan.tree.clone()).ok()?;
        }
        Some(Spare { plan: Some(plan), ..self })
    }
}

struct PooledStage {
    spare: Spare,
    /// The host's [`MountWatch::change_count`], read before the stage copied the mount table.
    mount_change_count: u64,
    _reservation: FdReservation,
}

impl PooledStage {
    fn spawn(host: &Host, config: StageConfig, plan: Option<SparePlan>) -> Option<PooledStage> {
        let _reservation = FdReservation::for_spare();
        let mount_change_count = host.mounts(MountWatch::change_count).ok()?;
        let spare = Spare::new(spawn_idle_stage(host, config).ok()?);
        let spare = plan.into_iter().try_fold(spare, Spare::apply_plan)?;
        Some(PooledStage { spare, mount_change_count, _reservation })
    }

    fn is_compatible_with(&self, config: StageConfig) -> bool {
        self.spare.jail.config.is_compatible_with(config)
    }
}

enum PoolTask {
    Refill(Arc<Host>, StageConfig),
    /// Reaps a jail in the background, because its teardown takes longer than its start-up.
    Reap(Jail),
}

pub(crate) struct StagePool {
    pub capacity: usize,
    /// The stages and the worker thread belong to one process, so a forked child starts with none.
    state: ProcessLocal<PoolState>,
}

#[derive(Default)]
struct PoolState {
    spares: Arc<Pool>,
    worker: OnceLock<Option<(Sender<PoolTask>, JoinHandle<()>)>>,
}

fn lock(pool: &Pool) -> MutexGuard<'_, Spares> {
    pool.lock().unwrap_or_else(PoisonError::into_inner)
}

impl StagePool {
    pub(crate) fn new(capacity: usize) -> StagePool {
        StagePool { capacity, state: ProcessLocal::new() }
    }

    /// Removes an idle stage that is compatible with `config`.
    pub(crate) fn take(&self, host: &Host, config: StageConfig) -> Option<Spare> {
        loop {
            let mut pool = lock(&self.state.get().spares);
            let index = pool.stages.iter().position(|stage| stage.is_compatible_with(config))?;
            let PooledStage { spare, mount_change_count, .. } = pool.stages.remove(index)?;
            drop(pool);
            let is_current = !config.arm.has_namespaces()
                || host.mounts(MountWatch::change_count).ok()? == mount_change_count;
            if is_current && !spare.jail.has_pending_event() {
                return Some(spare);
            }
            spare.plan.iter().for_each(|plan| self.record_miss(plan));
            self.reap(spare.jail);
        }
    }

    /// Records the plan of a dispatch on the `native` arm, and discards the spares that cannot run it.
    pub(crate) fn record_plan(&self, plan: SparePlan) -> SparePlan {
        let mut pool = lock(&self.state.get().spares);
        let plan = pool.predictor.record_plan(plan);
        let outdated: VecDeque<_>;
        (pool.stages, outdated) = std::mem::take(&mut pool.stages)
            .into_iter()
            .partition(|stage| stage.spare.can_run(&plan));
        drop(pool);
        outdated.into_iter().for_each(|stage| self.reap(stage.spare.jail));
        plan
    }

    /// Records that a spare with the `predicted` plan could not be used.
    pub(crate) fn record_miss(&self, predicted: &SparePlan) {
        lock(&self.state.get().spares).predictor.record_miss(predicted);
    }

    /// Spawns one stage on the calling thread, and adds it to the pool.
    pub(crate) fn spawn_one(&self, host: &Host, config: StageConfig) {
        let stage = PooledStage::spawn(host, config, None);
        lock(&self.state.get().spares).stages.extend(stage);
    }

    pub(crate) fn refill(&self, host: &Arc<Host>, config: StageConfig) {
        self.submit_task(PoolTask::Refill(host.clone(), config));
    }

    pub(crate) fn reap(&self, jail: Jail) {
        self.submit_task(PoolTask::Reap(jail));
    }

    /// Sends `task` to the worker thread. If there is no worker, `task` is dropped, which reaps its
    /// jail.
    fn submit_task(&self, task: PoolTask) {
        let state = self.state.get();
        let worker = state.worker.get_or_init(|| {
            let (sender, tasks) = (self.capacity > 0).then(channel)?;
            let (pool, capacity) = (state.spares.clone(), self.capacity);
            let thread = std::thread::Builder::new().name("pinfold-spares".into());
            Some((sender, thread.spawn(move || run_tasks(&tasks, &pool, capacity)).ok()?))
        });
        if let Some((sender, _)) = worker {
            let _ = sender.send(task);
        }
    }
}

fn run_tasks(tasks: &Receiver<PoolTask>, pool: &Pool, capacity: usize) {
    for task in tasks {
        let (host, config) = match task {
            PoolTask::Refill(host, config) => (host, config),
            PoolTask::Reap(jail) => {
                drop(jail);
                continue;
            }
        };
        let is_compatible = |stage: &&PooledStage| stage.is_compatible_with(config);
        let count_idle = || lock(pool).stages.iter().filter(is_compatible).count();
        if (1..capacity).contains(&count_idle()) {
            std::thread::sleep(REFILL_DELAY);
        }
        let spawn_spare = |_| {
            let plan = lock(pool).predictor.predict_plan().filter(|_| config.arm == Arm::Native);
            PooledStage::spawn(&host, config, plan)
        };
        for stage in (count_idle()..capacity).map_while(spawn_spare) {
            lock(pool).stages.push_back(stage);
        }
    }
}

impl Drop for PoolState {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.worker.take().flatten() {
            drop(sender);
            let _ = thread.join();
        }
    }
}
