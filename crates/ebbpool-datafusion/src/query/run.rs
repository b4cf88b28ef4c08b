use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::record_batch::RecordBatch;
use datafusion::dataframe::DataFrame;
use datafusion::error::Result;
use datafusion::execution::{RecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::metrics::MetricsSet;
use futures::{Stream, StreamExt};

use super::attempts::{Batches, Query, rows};
use super::history::History;
use super::planner::BudgetPlanner;
use crate::budget::Budget;

impl Budget {
    /// Runs `query` as a task of its own, and recovers if it runs out of memory before its first
    /// row. It may come from any session.
    ///
    /// The query starts when the stream is first polled and it has been [admitted](Self::admit).
    /// Its joins, sorts, windows and large aggregations spill, so one attempt is the rule. If it has
    /// state that cannot spill and other queries held the memory for it, it waits for them and runs
    /// again. If it does not fit alone, it is planned with smaller batches and fewer partitions. It
    /// also starts again if an object behind a [cache](Self::cache) is replaced while it is being read.
    ///
    /// A query runs only once if it writes, calls a volatile function, has an extension node or
    /// reads a table that is not known to be [repeatable](Self::with_repeatable_table).
    ///
    /// The stream needs a Tokio runtime with its timer enabled.
    pub fn run(&self, query: DataFrame) -> QueryStream {
        let (state, logical) = query.into_parts();
        // The types of its columns are final only once it has been optimized.
        let optimized = state.optimize(&logical);
        let schema = Arc::clone(optimized.as_ref().unwrap_or(&logical).schema().inner());
        let history = History::default();
        let start = self.clone().start(state, optimized, history.clone());
        QueryStream { schema, batches: rows(start), history }
    }

    async fn start(
        self,
        state: SessionState,
        logical: Result<LogicalPlan>,
        history: History,
    ) -> Result<Batches> {
        history.count_attempt();
        let (logical, context) = (logical?, TaskContext::from(&state));
        let planner = BudgetPlanner::strip(state.query_planner());
        let query = Query::new(self, state, planner, logical);
        let plan = query.plan().await?;
        query.start(plan, &context, history).await
    }
}

/// The rows of a query, from [`Budget::run`].
///
/// The query's memory goes back when the stream ends, fails or is dropped.
#[must_use = "the query does not start until this is polled"]
pub struct QueryStream {
    schema: SchemaRef,
    batches: Batches,
    history: History,
}

impl QueryStream {
    /// How many times the query has been started.
    pub fn attempts(&self) -> usize {
        self.history.attempts()
    }

    /// The metrics of all operators in all attempts so far.
    pub fn metrics(&self) -> MetricsSet {
        self.history.metrics()
    }
}

impl Stream for QueryStream {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.batches.poll_next_unpin(cx)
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
