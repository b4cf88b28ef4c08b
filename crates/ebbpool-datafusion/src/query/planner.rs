//! Routing all of a session's plans through the budget.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{exec_err, plan_datafusion_err};
use datafusion::error::Result;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{
    SendableRecordBatchStream, SessionState, SessionStateBuilder, TaskContext,
};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::metrics::{Count, Metric, MetricValue, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PhysicalExpr, PlanProperties, displayable,
};
use ebbpool_sync::Mutex;

use super::attempts::{Query, rows};
use super::history::History;
use crate::budget::Budget;

type Planner = Arc<dyn QueryPlanner + Send + Sync>;

/// Gives each plan of another planner a [`BudgetExec`] as its root. Every statement is planned
/// here, and SQL cannot replace a planner as it can a memory pool.
#[derive(Debug)]
pub(crate) struct BudgetPlanner {
    budget: Budget,
    inner: Planner,
}

impl BudgetPlanner {
    pub(crate) fn new(budget: Budget, inner: Option<Planner>) -> Self {
        // DataFusion's own planner has no public name.
        let stock = || Arc::clone(SessionStateBuilder::new().build().query_planner());
        Self { budget, inner: Self::strip(&inner.unwrap_or_else(stock)) }
    }

    /// What does the planning for `planner`.
    pub(super) fn strip(planner: &Planner) -> Planner {
        let ours = (&**planner as &dyn Any).downcast_ref::<Self>();
        Arc::clone(ours.map_or(planner, |ours| &ours.inner))
    }
}

#[async_trait]
impl QueryPlanner for BudgetPlanner {
    async fn create_physical_plan(
        &self,
        logical: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let state = session.as_any().downcast_ref::<SessionState>();
        let state = state.ok_or_else(|| plan_datafusion_err!("a budget needs a SessionState"))?;
        let query =
            Query::new(self.budget.clone(), state.clone(), self.inner.clone(), logical.clone());
        let plan = query.plan().await?;
        if matches!(logical, LogicalPlan::Explain(_)) {
            return Ok(plan);
        }
        // Another attempt may have other partitions, so it promises one, and nothing of its order.
        let properties = PlanProperties::new(
            EquivalenceProperties::new(plan.schema()),
            Partitioning::UnknownPartitioning(1),
            plan.pipeline_behavior(),
            plan.boundedness(),
        );
        Ok(Arc::new(BudgetExec {
            properties: Arc::new(properties),
            planned: Mutex::new(Some((query, plan))),
            history: History::default(),
        }))
    }
}

/// Runs a query in a budget, once. It has no children, because each attempt has its own plan.
struct BudgetExec {
    properties: Arc<PlanProperties>,
    planned: Mutex<Option<(Query, Arc<dyn ExecutionPlan>)>>,
    history: History,
}

impl ExecutionPlan for BudgetExec {
    fn name(&self) -> &str {
        Self::static_name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let Some((query, plan)) = self.planned.lock().take() else {
            return exec_err!("this plan has been executed already; create another");
        };
        let history = self.history.clone();
        history.count_attempt();
        let batches = rows(async move { query.start(plan, &context, history).await });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    /// Those of all operators in all attempts, and a count called `attempts`.
    fn metrics(&self) -> Option<MetricsSet> {
        let (mut metrics, count) = (self.history.metrics(), Count::new());
        count.add(self.history.attempts());
        let attempts = MetricValue::Count { name: "attempts".into(), count };
        metrics.push(Arc::new(Metric::new(attempts, None)));
        Some(metrics)
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}

impl DisplayAs for BudgetExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        let Some((_, plan)) = &*self.planned.lock() else { return Ok(()) };
        let text = displayable(plan.as_ref()).indent(false).to_string();
        text.lines().try_for_each(|line| write!(f, "\n  {line}"))
    }
}

impl fmt::Debug for BudgetExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BudgetExec").field("history", &self.history).finish_non_exhaustive()
    }
}
