//! A query runs again only if that is known to be as good as running once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use async_trait::async_trait;
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::datasource::TableType;
use datafusion::functions_aggregate::min_max::MaxAccumulator;
use datafusion::logical_expr::{Expr, LogicalPlan, Volatility, create_udaf};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;
use ebbpool::MIB;
use ebbpool_datafusion::Budget;
use futures::TryStreamExt;

use crate::support::{MEDIANS, budget_session, collect, is_out_of_memory};

#[cfg(not(feature = "datafusion-56"))]
type Projection = Vec<usize>;
#[cfg(feature = "datafusion-56")]
type Projection = [usize];

/// A table of somebody else's, which plans a query of its own for each scan.
#[derive(Debug)]
struct Foreign {
    rows: LogicalPlan,
    scans: AtomicUsize,
}

#[async_trait]
impl TableProvider for Foreign {
    fn schema(&self) -> SchemaRef {
        Arc::clone(self.rows.schema().inner())
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        session: &dyn Session,
        _: Option<&Projection>,
        _: &[Expr],
        _: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        self.scans.fetch_add(1, Relaxed);
        session.create_physical_plan(&self.rows).await
    }
}

async fn register_foreign(context: &SessionContext) -> Result<Arc<Foreign>> {
    let rows = context.sql("select value as n from range(10)").await?.into_unoptimized_plan();
    let table = Arc::new(Foreign { rows, scans: AtomicUsize::new(0) });
    context.register_table("queue", table.clone())?;
    context.sql("create view hidden as select n from queue").await?;
    Ok(table)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_is_scanned_once_unless_it_is_declared_repeatable() -> Result<()> {
    let sql = format!("{MEDIANS} where id >= (select min(n) from hidden)");
    let budget = Budget::new(4 * MIB)?;
    for (budget, is_declared) in
        [(budget.clone(), false), (budget.with_repeatable_table::<Foreign>(), true)]
    {
        let context = budget_session(&budget, Default::default()).await?;
        let table = register_foreign(&context).await?;
        assert!(is_out_of_memory(&collect(&context, &sql).await.unwrap_err()));
        assert_eq!(table.scans.load(Relaxed) > 1, is_declared);
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_volatile_aggregate_or_window_function_runs_once() -> Result<()> {
    let budget = Budget::new(1000)?;
    let context = budget_session(&budget, Default::default()).await?;
    for (volatility, runs_once) in [(Volatility::Volatile, true), (Volatility::Immutable, false)] {
        let (number, numbers) = (Arc::new(DataType::Int64), vec![DataType::Int64]);
        context.register_udaf(create_udaf(
            "draw",
            numbers.clone(),
            number,
            volatility,
            Arc::new(|_| Ok(Box::new(MaxAccumulator::try_new(&DataType::Int64)?))),
            Arc::new(numbers),
        ));
        for call in ["draw(l.a)", "draw(l.a) over ()"] {
            let sql = format!("select {call} from t l join t r on l.key = r.id");
            let mut stream = budget.run(context.sql(&sql).await?);
            assert!(is_out_of_memory(&stream.try_next().await.unwrap_err()));
            assert_eq!(stream.attempts() == 1, runs_once, "{call}");
        }
    }
    Ok(())
}
