use std::sync::Arc;

use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use ebbpool::{MIB, Pool};

use crate::budget::Budget;
use crate::context::copy;
use crate::fit::{fit_disk, fit_options};
use crate::operators::{Grant, Spilling, large_partitions};
use crate::pool::{BudgetId, TaskPool, within_limits};
use crate::refusal::refusal;
use crate::shape::Shape;
use crate::sharing::Share;
use crate::version;
use crate::watch::{Watch, WatchedPool, insert_checks};

/// What each partition of a large sort, join, window or aggregation needs in order to start.
const PARTITION_MINIMUM_BYTES: u64 = MIB;
/// No plan waits for more than this part of the memory.
const MINIMUM_PART: u64 = 8;

/// A physical plan's place among those that run in a [`Budget`], and the context to run it in.
#[derive(Debug)]
#[must_use = "the plan has to be executed in this context"]
pub struct Admission {
    plan: Arc<dyn ExecutionPlan>,
    context: Arc<TaskContext>,
    pub(crate) pool: Arc<TaskPool>,
    pub(crate) share: Arc<Share>,
    pub(crate) shape: Shape,
    pub(crate) watch: Option<Arc<Watch>>,
    _starting: Arc<()>,
}

impl Admission {
    /// The plan to execute: the admitted one with operators that spill, and changed where needed to
    /// keep clear of DataFusion's faults. Under a process limit it has checks between its operators.
    pub fn plan(&self) -> Arc<dyn ExecutionPlan> {
        Arc::clone(&self.plan)
    }

    /// The context to execute the plan in. It has a memory pool of its own, and settings
    /// that fit the budget.
    pub fn context(&self) -> Arc<TaskContext> {
        Arc::clone(&self.context)
    }

    /// Whether `error` means that the plan ran out of memory while others held some, and the plan
    /// neither writes nor reads a stream. It is then worth running again.
    pub fn was_crowded_out(&self, error: &DataFusionError) -> bool {
        !self.shape.runs_only_once && refusal(error).is_some() && self.was_crowded()
    }

    /// Whether it was refused while other plans took much of the budget or of the process.
    pub(crate) fn was_crowded(&self) -> bool {
        self.pool.was_crowded() || self.watch.as_ref().is_some_and(|watch| watch.was_crowded())
    }
}

impl Budget {
    /// Waits until the budget has enough for `plan` to start, and makes it a task called `name`.
    /// Execute [`Admission::plan`] in [`Admission::context`].
    ///
    /// This is for engines that execute physical plans themselves; [`run`](Self::run) does it for
    /// a query. Plans wait in the pool's queue, in order of arrival. One that buffers little never
    /// waits, and one that has waited for five minutes starts regardless. If the context's own
    /// memory pool has a limit, that holds too.
    ///
    /// # Errors
    ///
    /// If DataFusion cannot build the plan's runtime, or has planned a join wrongly beyond repair.
    /// [`guard_joins`](crate::guard_joins) prevents the latter.
    pub async fn admit(
        &self,
        name: &str,
        plan: &Arc<dyn ExecutionPlan>,
        context: &TaskContext,
    ) -> Result<Admission> {
        self.admit_repaired(name, version::repair_joins(Arc::clone(plan))?, context).await
    }

    pub(crate) async fn admit_repaired(
        &self,
        name: &str,
        plan: Arc<dyn ExecutionPlan>,
        context: &TaskContext,
    ) -> Result<Admission> {
        let plan = version::guard_plan(plan)?;
        let (shape, mut runtime) = (Shape::of(&plan), RuntimeEnv::clone(&context.runtime_env()));
        let (share, tenant) = self.open_share(name, &plan, &shape, &*runtime.memory_pool).await;
        let heap = self.manager().heap();
        let pool = Arc::new(TaskPool::for_plan(heap, self.id, share.task.clone(), &share));
        let (all, outer) = within_limits(&pool, runtime.memory_pool, tenant);
        runtime.memory_pool = all;

        let mut config = fit_options(context.session_config().clone(), &shape, share.limit());
        version::guard_options(config.options_mut());
        config.set_extension(Arc::new(Grant { share: Arc::clone(&share), outer }));
        let has_disk = runtime.disk_manager.tmp_files_enabled();
        let mut plan =
            Spilling { limit: share.limit(), has_disk }.optimize(plan, config.options())?;
        if has_disk {
            let files = self.spill_areas.on(&runtime.disk_manager, &share);
            runtime.disk_manager = fit_disk(files, &shape, config.batch_size(), &pool)?;
        }
        let watch = self.watches.as_ref().map(|it| it.watch(&share.task, shape.hides_state));
        if let Some(watch) = watch.clone() {
            plan = insert_checks(plan, &watch, config.batch_size(), share.limit())?;
            runtime.memory_pool = Arc::new(WatchedPool { inner: runtime.memory_pool, watch });
        }
        let context =
            Arc::new(copy(context).with_session_config(config).with_runtime(runtime.into()));
        let _starting = Arc::clone(&self.traffic.starting);
        Ok(Admission { plan, context, pool, share, shape, watch, _starting })
    }

    /// Waits for the plan's turn in its tenant's limit and in the budget. Returns its share, and
    /// its pool in that limit.
    async fn open_share(
        &self,
        name: &str,
        plan: &Arc<dyn ExecutionPlan>,
        shape: &Shape,
        session: &dyn MemoryPool,
    ) -> (Arc<Share>, Option<TaskPool>) {
        let (heap, tenant) = (self.manager().heap(), self.owner.tenant_pool());
        let session_limit = match session.memory_limit() {
            MemoryLimit::Finite(bytes) => bytes as u64,
            MemoryLimit::Infinite | MemoryLimit::Unknown => u64::MAX,
        };
        let sizes = tenant.into_iter().chain([heap]).map(|pool| pool.layout().execution);
        let limit = sizes.fold(session_limit, u64::min);
        let partitions = large_partitions(plan, limit);
        // A plan that never ends would keep its minimum for ever.
        let minimum = if shape.is_unbounded { 0 } else { partitions * PARTITION_MINIMUM_BYTES };
        let (task_name, weight) = self.owner.task(name);
        let admit = async |pool: &Pool| {
            let task = || pool.task_builder(&task_name).weight(weight);
            self.traffic.admit(pool, task, minimum.min(limit / MINIMUM_PART)).await
        };
        let tenant = match tenant {
            Some(pool) => Some((pool, admit(pool).await)),
            None => None,
        };
        let task = admit(heap).await;
        let share =
            self.shares.open((name, &self.owner), (heap, &task), session_limit, partitions > 0);
        let tenant =
            tenant.map(|(pool, task)| TaskPool::for_plan(pool, BudgetId::new(), task, &share));
        (share, tenant)
    }
}
