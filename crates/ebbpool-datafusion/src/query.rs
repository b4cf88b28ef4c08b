use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::common::runtime::SpawnedTask;
use datafusion::dataframe::DataFrame;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{RecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use ebbpool_sync::Mutex;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt, future};

use crate::Budget;
use crate::admission::Company;
use crate::recovery::{economise, has_side_effects};
use crate::shape::operators;

type Batches = BoxStream<'static, Result<RecordBatch>>;

impl Budget {
    /// Runs `query` as a task of its own, and recovers if it runs out of memory before its first
    /// row.
    ///
    /// The query starts when the stream is first polled and it has been [admitted](Self::admit).
    /// If other queries held the memory that it needed, it waits for them and runs again alone.
    /// If it does not fit alone, it is planned again: first with joins that can spill, then with
    /// smaller batches and fewer partitions.
    ///
    /// A query runs only once if it writes, calls a volatile function, has an extension node or
    /// reads a streaming table. Every other table must be able to repeat a scan.
    ///
    /// The stream needs a Tokio runtime with its timer enabled.
    pub fn run(&self, query: DataFrame) -> QueryStream {
        let schema = Arc::clone(query.schema().inner());
        let history = Arc::new(Mutex::new(History::default()));
        let start = self.clone().start(query, Arc::clone(&history));
        // Spawned, so that a stream that is set aside half-way does not hold up the queue.
        let started = async {
            let joined = SpawnedTask::spawn(start).join_unwind().await;
            joined.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
        };
        QueryStream { schema, batches: Some(stream::once(started).try_flatten().boxed()), history }
    }

    /// Makes attempts until one has a first row, or an end, to show.
    async fn start(self, query: DataFrame, history: Arc<Mutex<History>>) -> Result<Batches> {
        let name = format!("query {}", self.traffic.queries.fetch_add(1, Relaxed) + 1);
        let (mut state, logical) = query.into_parts();
        let mut company = Company::Others;
        loop {
            history.lock().attempts += 1;
            let plan = state.create_physical_plan(&logical).await?;
            let context = TaskContext::from(&state);
            let admission = self.admit_with(company, &name, &plan, &context).await?;
            history.lock().running = Some(Arc::clone(&plan));

            let error = match first_rows(plan, admission.context()).await {
                Ok(batches) => {
                    let (pool, traffic) = (Arc::clone(&admission.pool), self.traffic);
                    let spare = pool.spare_needed();
                    pool.keep_spare(spare);
                    let batches = batches.inspect(move |_| {
                        traffic.batches.fetch_add(1, Relaxed);
                        pool.keep_spare(spare);
                    });
                    return Ok(batches.boxed());
                }
                Err(error) => error,
            };
            history.lock().end_attempt();
            if !admission.may_recover_from(&error) || has_side_effects(&logical)? {
                return Err(error);
            }
            let crowded_out = company == Company::Others && admission.pool.was_crowded();
            if !crowded_out && !economise(state.config_mut().options_mut(), &admission.shape) {
                return Err(error);
            }
            tracing::debug!(query = name, %error, crowded_out, "running again");
            company = Company::Alone;
        }
    }
}

/// Executes `plan` as far as its first row, and returns all of its batches.
async fn first_rows(plan: Arc<dyn ExecutionPlan>, context: Arc<TaskContext>) -> Result<Batches> {
    let batches = execute_stream(plan, context)?;
    let mut batches = batches.try_filter(|batch| future::ready(batch.num_rows() > 0));
    Ok(match batches.try_next().await? {
        Some(first) => stream::iter([Ok(first)]).chain(batches).boxed(),
        None => stream::empty().boxed(),
    })
}

#[derive(Debug, Default)]
struct History {
    attempts: usize,
    ended: MetricsSet,
    running: Option<Arc<dyn ExecutionPlan>>,
}

impl History {
    fn metrics(&self) -> MetricsSet {
        let running = self.running.iter().flat_map(operators).filter_map(|node| node.metrics());
        let mut all = self.ended.clone();
        running.for_each(|set| set.iter().for_each(|metric| all.push(Arc::clone(metric))));
        all
    }

    /// Lets go of the plan, which owns memory such as the build sides of its joins.
    fn end_attempt(&mut self) {
        self.ended = self.metrics();
        self.running = None;
    }
}

/// The rows of a query, from [`Budget::run`].
///
/// The query's memory goes back when the stream ends, fails or is dropped.
#[must_use = "the query does not start until this is polled"]
pub struct QueryStream {
    schema: SchemaRef,
    batches: Option<Batches>,
    history: Arc<Mutex<History>>,
}

impl QueryStream {
    /// How many times the query has been started.
    pub fn attempts(&self) -> usize {
        self.history.lock().attempts
    }

    /// The metrics of all operators in all attempts so far.
    pub fn metrics(&self) -> MetricsSet {
        self.history.lock().metrics()
    }
}

impl Stream for QueryStream {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(batches) = &mut self.batches else { return Poll::Ready(None) };
        let next = ready!(batches.poll_next_unpin(cx));
        if !matches!(next, Some(Ok(_))) {
            self.batches = None;
            self.history.lock().end_attempt();
        }
        Poll::Ready(next)
    }
}

impl RecordBatchStream for QueryStream {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }
}

impl fmt::Debug for QueryStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueryStream").field("attempts", &self.attempts()).finish_non_exhaustive()
    }
}
