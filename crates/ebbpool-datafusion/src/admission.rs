use std::sync::Arc;

use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use ebbpool::{MIB, Task};

use crate::budget::Budget;
use crate::context::copy;
use crate::fit::{fit_disk, fit_options};
use crate::operators::{Share, Spilling};
use crate::pool::{TaskPool, within_session_limit};
use crate::refusal::refusal;
use crate::shape::Shape;
use crate::version;
use crate::watch::{Watch, WatchedPool, insert_checks};

/// What each partition of a sort, join or aggregation needs in order to start.
const PARTITION_MINIMUM_BYTES: u64 = MIB;

/// A physical plan's place among those that run in a [`Budget`], and the context to run it in.
#[derive(Debug)]
#[must_use = "the next plan may be admitted as soon as this is dropped"]
pub struct Admission {
    plan: Arc<dyn ExecutionPlan>,
    context: Arc<TaskContext>,
    pub(crate) pool: Arc<TaskPool>,
    pub(crate) shape: Shape,
    pub(crate) watch: Option<Arc<Watch>>,
    _places: Option<Task>,
}

impl Admission {
    /// The plan to execute: the admitted one, changed where needed to keep clear of DataFusion's
    /// faults. Under a process limit it has checks between its operators.
    pub fn plan(&self) -> Arc<dyn ExecutionPlan> {
        Arc::clone(&self.plan)
    }

    /// The context to execute the plan in. It has a memory pool of its own, and sort settings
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

/// Whom a plan runs with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Company {
    Others,
    Alone,
}

impl Budget {
    /// Waits until the plans admitted so far leave enough for `plan` to start, and makes it a task
    /// called `name`. Execute [`Admission::plan`] in [`Admission::context`].
    ///
    /// This is for engines that execute physical plans themselves; [`run`](Self::run) does it for
    /// a query. Plans are admitted in order of arrival. One that buffers nothing never waits, and
    /// one that has waited for five minutes starts regardless. If the context's own memory pool
    /// has a limit, that holds too.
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
        let plan = version::repair_joins(Arc::clone(plan))?;
        self.admit_with(Company::Others, name, plan, context).await
    }

    pub(crate) async fn admit_with(
        &self,
        company: Company,
        name: &str,
        plan: Arc<dyn ExecutionPlan>,
        context: &TaskContext,
    ) -> Result<Admission> {
        let mut plan = version::guard_plan(plan)?;
        let heap = self.manager().heap();
        let budget = heap.layout().execution.max(1);
        let shape = Shape::of(&plan);
        let minimum = match company {
            Company::Alone => budget,
            // It might keep its place for ever.
            Company::Others if shape.is_unbounded => 0,
            Company::Others => (shape.buffering_partitions * PARTITION_MINIMUM_BYTES).min(budget),
        };
        let places = self.traffic.book(minimum, budget).await;
        if company == Company::Alone {
            self.traffic.drain(heap).await;
            // What the others had not reported has gone too, and the budget should show it at once.
            let is_lowered = heap.layout().budget() < self.manager().plan().heap.budget.bytes;
            self.manager().monitor().filter(|_| is_lowered).inspect(|monitor| monitor.refresh());
        }

        let mut runtime = RuntimeEnv::clone(&context.runtime_env());
        let pool = Arc::new(TaskPool::for_plan(heap, self.id, name, &*runtime.memory_pool));
        let mut config = fit_options(context.session_config().clone(), &shape, pool.limit());
        version::guard_options(config.options_mut());
        let has_disk = runtime.disk_manager.tmp_files_enabled();
        plan = Spilling { limit: pool.limit(), has_disk }.optimize(plan, config.options())?;
        if has_disk {
            let files = self.spill_areas.on(&runtime.disk_manager);
            runtime.disk_manager = fit_disk(files, &shape, config.batch_size(), &pool)?;
        }
        let session_pool = Arc::clone(&runtime.memory_pool);
        runtime.memory_pool = within_session_limit(&pool, runtime.memory_pool);
        let outer = Some(session_pool).filter(|_| !runtime.memory_pool.is::<TaskPool>());
        let share = Share::new(Arc::clone(&self.buffers), heap.clone(), pool.task().clone(), 1);
        config.set_extension(Arc::new(share.within(pool.session_limit(), outer)));
        let watch = self.watches.as_ref().map(|it| it.watch(pool.task(), shape.hides_state));
        if let Some(watch) = watch.clone() {
            plan = insert_checks(plan, &watch)?;
            runtime.memory_pool = Arc::new(WatchedPool { inner: runtime.memory_pool, watch });
        }
        let context = copy(context).with_session_config(config).with_runtime(Arc::new(runtime));
        Ok(Admission { plan, context: Arc::new(context), pool, shape, watch, _places: places })
    }
}
