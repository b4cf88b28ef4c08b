use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_plan::ExecutionPlan;
use ebbpool::MIB;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use crate::Budget;
use crate::fit::{fit_disk, fit_options};
use crate::pool::{CROWD_PART, TaskPool};
use crate::shape::Shape;

/// What each partition of a sort, join or aggregation needs in order to start.
const PARTITION_MINIMUM_BYTES: u64 = MIB;
/// The budget is booked in this many parts, so that it can be resized.
const PLACES: u32 = 1024;
/// Should admitted plans be waiting for this one, it must not wait for them for ever.
const ADMISSION_LIMIT: Duration = Duration::from_secs(300);
/// How a rerun waits for the queries that are already returning rows.
const DRAIN_POLL: Duration = Duration::from_millis(5);
const DRAIN_STALL: Duration = Duration::from_secs(2);
const DRAIN_LIMIT: Duration = Duration::from_secs(60);

/// A physical plan's place among those that run in a [`Budget`], and the context to run it in.
#[derive(Debug)]
#[must_use = "the next plan may be admitted as soon as this is dropped"]
pub struct Admission {
    context: Arc<TaskContext>,
    pub(crate) pool: Arc<TaskPool>,
    pub(crate) shape: Shape,
    _places: Option<OwnedSemaphorePermit>,
}

impl Admission {
    /// The context to execute the plan in. It has a memory pool of its own, and sort settings
    /// that fit the budget.
    pub fn context(&self) -> Arc<TaskContext> {
        Arc::clone(&self.context)
    }

    /// Whether `error` means that the plan ran out of memory while others held some, or while its
    /// sorts competed for it, and the plan neither writes nor reads a stream. It is then worth
    /// running again.
    pub fn was_crowded_out(&self, error: &DataFusionError) -> bool {
        // A sort that spills frees memory before its merge asks for it, and another can step in.
        let had_rivals = self.pool.was_crowded() || self.shape.sorting_partitions > 1;
        self.may_recover_from(error) && had_rivals
    }

    pub(crate) fn may_recover_from(&self, error: &DataFusionError) -> bool {
        !self.shape.runs_only_once
            && matches!(error.find_root(), DataFusionError::ResourcesExhausted(_))
    }
}

/// What the plans in one budget know of each other.
#[derive(Debug)]
pub(crate) struct Traffic {
    /// These are bookings, not bytes. The pool's own admission would evict cached blocks for a
    /// minimum that most queries never reach, and for the whole budget before each rerun.
    places: Arc<Semaphore>,
    /// Relaxed: these name queries and show progress, and publish nothing.
    pub(crate) queries: AtomicU64,
    pub(crate) batches: AtomicU64,
}

impl Traffic {
    pub(crate) fn new() -> Self {
        let places = Arc::new(Semaphore::new(PLACES as usize));
        Self { places, queries: AtomicU64::new(0), batches: AtomicU64::new(0) }
    }

    async fn book(&self, bytes: u64, budget: u64) -> Option<OwnedSemaphorePermit> {
        if bytes == 0 {
            return None;
        }
        let places = (u128::from(bytes) * u128::from(PLACES)).div_ceil(budget.into()) as u32;
        let booking = Arc::clone(&self.places).acquire_many_owned(places);
        timeout(ADMISSION_LIMIT, booking).await.ok()?.ok()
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
    /// called `name`.
    ///
    /// This is for engines that execute physical plans themselves; [`run`](Self::run) does it for
    /// a query. Plans are admitted in order of arrival. One that buffers nothing never waits, and
    /// one that has waited for five minutes starts regardless.
    ///
    /// # Errors
    ///
    /// If DataFusion cannot build the plan's runtime.
    pub async fn admit(
        &self,
        name: &str,
        plan: &Arc<dyn ExecutionPlan>,
        context: &TaskContext,
    ) -> Result<Admission> {
        self.admit_with(Company::Others, name, plan, context).await
    }

    pub(crate) async fn admit_with(
        &self,
        company: Company,
        name: &str,
        plan: &Arc<dyn ExecutionPlan>,
        context: &TaskContext,
    ) -> Result<Admission> {
        let heap = self.manager().heap();
        let budget = heap.layout().execution;
        let shape = Shape::of(plan);
        let minimum = match company {
            Company::Alone => budget,
            // It might keep its place for ever.
            Company::Others if shape.is_unbounded => 0,
            Company::Others => (shape.buffering_partitions * PARTITION_MINIMUM_BYTES).min(budget),
        };
        let places = self.traffic.book(minimum, budget).await;
        if company == Company::Alone {
            self.drain().await;
        }

        let pool = Arc::new(TaskPool::new(heap, name));
        let config = fit_options(context.session_config().clone(), &shape, budget);
        let mut runtime = RuntimeEnv::clone(&context.runtime_env());
        runtime.disk_manager = fit_disk(&runtime.disk_manager, &shape, config.batch_size(), &pool)?;
        runtime.memory_pool = pool.clone();
        let context = copy(context).with_session_config(config).with_runtime(Arc::new(runtime));
        Ok(Admission { context: Arc::new(context), pool, shape, _places: places })
    }

    /// Waits for the queries that are returning rows to give their memory back.
    ///
    /// They advance only as their rows are read, and the reader may be waiting for us. So this
    /// gives up when nothing moves, which it has to poll for.
    async fn drain(&self) {
        let start = Instant::now();
        let (mut last_seen, mut last_moved) = (None, start);
        while last_moved.elapsed() < DRAIN_STALL && start.elapsed() < DRAIN_LIMIT {
            let usage = self.manager().heap().usage();
            if usage.execution <= usage.budget / CROWD_PART {
                return;
            }
            let seen = Some((usage.execution, self.traffic.batches.load(Relaxed)));
            if seen != last_seen {
                (last_seen, last_moved) = (seen, Instant::now());
            }
            sleep(DRAIN_POLL).await;
        }
    }
}

/// `TaskContext` is not `Clone`.
fn copy(context: &TaskContext) -> TaskContext {
    TaskContext::new(
        context.task_id(),
        context.session_id(),
        context.session_config().clone(),
        context.scalar_functions().clone(),
        context.higher_order_functions().clone(),
        context.aggregate_functions().clone(),
        context.window_functions().clone(),
        context.runtime_env(),
    )
}
