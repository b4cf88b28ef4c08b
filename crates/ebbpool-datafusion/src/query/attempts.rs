//! Planning a query and executing it, again if need be.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::arrow::record_batch::RecordBatch;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt, future};
use tokio::sync::OwnedMutexGuard;

use super::history::History;
use super::recovery::{economise, is_repeatable};
use crate::admission::Admission;
use crate::budget::Budget;
use crate::joins::guard_joins;
use crate::operators::{has_large_distinct, split_distinct, will_spill};
use crate::refusal::{explain, refusal};
use crate::store::ObjectVersions;
use crate::traffic::wait_for_end;
use crate::watch::check_batches;

/// A query whose objects are replaced this many times fails with that error.
const MOST_REPLACEMENTS: usize = 3;
/// What each partition of a query that spills should have of the process, reported or not.
const LARGE_PARTITION_BYTES: u64 = 16 << 20;

pub(super) type Batches = BoxStream<'static, Result<RecordBatch>>;

/// An optimized logical plan, and what it takes to plan and execute it in a budget.
pub(super) struct Query {
    budget: Budget,
    state: SessionState,
    logical: LogicalPlan,
    versions: ObjectVersions,
}

impl Query {
    /// `planner` takes the place of the session's, so that a table which plans a query of its own
    /// becomes part of this one.
    pub(super) fn new(
        budget: Budget,
        session: SessionState,
        planner: Arc<dyn QueryPlanner + Send + Sync>,
        logical: LogicalPlan,
    ) -> Self {
        budget.file_caches.track_listings(session.runtime_env());
        let versions = ObjectVersions::default();
        let (id, runtime) =
            (session.session_id().to_owned(), versions.pin_runtime(session.runtime_env()));
        let state = guard_joins(SessionStateBuilder::from(session))
            .with_session_id(id)
            .with_runtime_env(runtime)
            .with_query_planner(planner)
            .build();
        Self { budget, state, logical, versions }
    }

    pub(super) async fn plan(&self) -> Result<Arc<dyn ExecutionPlan>> {
        let planner = self.state.query_planner();
        let split = split_distinct(self.logical.clone())?;
        // Only a physical plan has statistics, and to plan twice is to scan twice.
        if split.transformed && is_repeatable(&self.logical, &self.budget.repeatable_tables)? {
            let plan = planner.create_physical_plan(&self.logical, &self.state).await?;
            if !has_large_distinct(&plan, self.budget.manager().heap().layout().execution) {
                return Ok(plan);
            }
        }
        planner.create_physical_plan(&split.data, &self.state).await
    }

    /// Makes attempts, the first with `plan`, until one has a first row or an end to show.
    pub(super) async fn start(
        mut self,
        mut plan: Arc<dyn ExecutionPlan>,
        context: &TaskContext,
        history: History,
    ) -> Result<Batches> {
        let number = self.budget.traffic.queries.fetch_add(1, Relaxed) + 1;
        let name =
            self.budget.owner.name.clone().unwrap_or_else(|| format!("query {number}").into());
        let mut context = self.versions.pin(context);
        let (mut turn, mut replacements) = (None, 0);
        loop {
            let place = self.wait_if_large(&plan).await;
            let admission = self.budget.admit_repaired(&name, plan, &context).await?;
            let metrics = history.watch(admission.plan());
            let error = match first_rows(&admission).await {
                Ok(batches) => return Ok(self.finish(batches, metrics)),
                Err(error) => error,
            };
            if admission.shape.runs_only_once
                || !is_repeatable(&self.logical, &self.budget.repeatable_tables)?
            {
                return Err(error);
            }
            let is_replaced = self.versions.reset() && replacements < MOST_REPLACEMENTS;
            if is_replaced {
                replacements += 1;
            } else if refusal(&error).is_none() {
                return Err(error);
            } else if turn.is_none() && admission.was_crowded() {
                // The same plan may fit once the others have gone.
            } else if economise(self.state.config_mut().options_mut(), &admission.shape) {
                context = context.with_session_config(self.state.config().clone());
            } else {
                return Err(error);
            }
            tracing::debug!(query = &*name, %error, "running again");
            let failed = Arc::downgrade(&admission.pool);
            drop((metrics, admission, place));
            wait_for_end(&failed).await;
            history.count_attempt();
            if !is_replaced {
                drop(turn.take());
                turn = Some(self.wait_for_memory().await);
            }
            plan = self.plan().await?;
        }
    }

    async fn wait_if_large(&self, plan: &Arc<dyn ExecutionPlan>) -> Option<Arc<()>> {
        let heap = self.budget.manager().heap();
        let bytes = LARGE_PARTITION_BYTES * self.state.config().target_partitions() as u64;
        if !will_spill(plan, heap.layout().execution) {
            return None;
        }
        Some(self.budget.traffic.join_large(heap, bytes).await)
    }

    async fn wait_for_memory(&self) -> Option<OwnedMutexGuard<()>> {
        let manager = self.budget.manager();
        let turn = self.budget.traffic.take_turn(manager.heap()).await;
        // What the others had not reported has gone too, and the budget should show it at once.
        let is_lowered = manager.heap().layout().budget() < manager.plan().heap.budget.bytes;
        manager.monitor().filter(|_| is_lowered).inspect(|monitor| monitor.refresh());
        turn
    }

    /// The rows of the attempt that is the last, whatever happens to it.
    fn finish(self, batches: Batches, metrics: impl Send + 'static) -> Batches {
        let (traffic, until_the_end) = (self.budget.traffic, (metrics, self.versions));
        let on_batch = move |_: &_| {
            let _ = &until_the_end;
            traffic.batches.fetch_add(1, Relaxed);
        };
        batches.inspect(on_batch).boxed()
    }
}

/// Executes a plan as far as its first row, and returns all of its batches.
async fn first_rows(admission: &Admission) -> Result<Batches> {
    let mut batches = execute_stream(admission.plan(), admission.context())?;
    if let Some(watch) = &admission.watch {
        batches = check_batches(batches, watch);
    }
    let share = Arc::clone(&admission.share);
    let batches = batches.map_err(move |error| explain(error, || share.describe()));
    let mut batches = batches.try_filter(|batch| future::ready(batch.num_rows() > 0));
    Ok(match batches.try_next().await? {
        Some(first) => stream::iter([Ok(first)]).chain(batches).boxed(),
        None => stream::empty().boxed(),
    })
}

/// The rows that `start` leads to. They end at the first error, and let go of the query then.
pub(super) fn rows(start: impl Future<Output = Result<Batches>> + Send + 'static) -> Batches {
    // Spawned, so that a stream that is set aside half-way does not hold up the queue.
    let started = async {
        let joined = SpawnedTask::spawn(start).join_unwind().await;
        joined.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
    };
    let next = async |mut batches: Batches| {
        let batch = batches.try_next().await?;
        Ok(batch.map(|batch| (batch, batches)))
    };
    stream::try_unfold(stream::once(started).try_flatten().boxed(), next).boxed()
}
