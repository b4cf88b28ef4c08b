use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::memory_pool::UnboundedMemoryPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionContext;

use crate::budget::Budget;
use crate::query::BudgetPlanner;

impl Budget {
    /// A session in which every statement runs as if by [`run`](Self::run), `create table as`,
    /// `copy` and `insert` included. No `set` statement takes it out of the budget.
    ///
    /// # Errors
    ///
    /// If DataFusion cannot build the session's runtime.
    pub fn session(&self) -> Result<SessionContext> {
        self.session_with(SessionStateBuilder::new_with_default_features())
    }

    /// Like [`session`](Self::session), with the settings, functions, planner and runtime of
    /// `state`. If that runtime's memory pool has a limit, it holds beside the budget.
    ///
    /// ```
    /// # use ebbpool_datafusion::datafusion;
    /// use datafusion::execution::SessionStateBuilder;
    /// use datafusion::prelude::SessionConfig;
    ///
    /// let budget = ebbpool_datafusion::Budget::new(512 << 20)?;
    /// let config = SessionConfig::new().with_target_partitions(8);
    /// let context = budget.session_with(SessionStateBuilder::new_with_default_features().with_config(config))?;
    /// assert_eq!(context.copied_config().target_partitions(), 8);
    /// # Ok::<(), datafusion::error::DataFusionError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If DataFusion cannot build the session's runtime.
    pub fn session_with(&self, mut state: SessionStateBuilder) -> Result<SessionContext> {
        let given = state.runtime_env().take().unwrap_or_default();
        let mut runtime = self.adopt(RuntimeEnvBuilder::from_runtime_env(&given));
        if !given.memory_pool.is::<UnboundedMemoryPool>() {
            runtime = runtime.with_memory_pool(Arc::clone(&given.memory_pool));
        }
        let planner = BudgetPlanner::new(self.clone(), state.query_planner().take());
        let state = state.with_runtime_env(runtime.build_arc()?);
        Ok(SessionContext::new_with_state(state.with_query_planner(Arc::new(planner)).build()))
    }
}
