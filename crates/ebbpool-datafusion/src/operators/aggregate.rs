//! A `group by` whose groups may not fit, aggregated one bucket of them at a time.
//!
//! DataFusion's own spills too, but only once its table has filled the memory. It then needs as much
//! again to sort it, and can be refused half-way through its merge.

use std::sync::Arc;

use datafusion::arrow::record_batch::RecordBatch;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::{ExecutionPlan, replace_children_if_necessary};

use super::buckets::{Buckets, FIRST_DIVISION, Keys};
use super::feed::{FeedExec, forward, replay};
use super::memory::Buffer;
use super::order::claimed_order;
use super::portion::Portion;
use super::rows::Rows;
use super::work::Work;
use crate::context::without_disk;

const NAME: &str = "Aggregate";
/// If every row is a group, the table holds it once and once more as it grows or is put out.
const TABLE_COPIES: u64 = 2;
const ENTRY_BYTES: u64 = 32;

/// Whether it has a hash table of all its groups, which can be made and put out in any order.
pub(super) fn keeps_all_groups(aggregate: &AggregateExec) -> bool {
    let groups = aggregate.group_expr();
    let has_ordered_sets = is_ordered(aggregate) && groups.has_grouping_set();
    !(groups.is_empty() || has_ordered_sets || aggregate.maintains_input_order()[0])
        && *aggregate.mode() != AggregateMode::PartialReduce
        && aggregate.limit_options().is_none()
        && claimed_order(aggregate).is_none()
}

/// Whether the optimizer has reversed an ordered function of an aggregation in one stage. DataFusion
/// 55 merges the states of such a function in the wrong order, so it must not spill them.
pub(super) fn has_reversed_states(aggregate: &AggregateExec) -> bool {
    let mut functions = aggregate.aggr_expr().iter();
    matches!(aggregate.mode(), AggregateMode::Single | AggregateMode::SinglePartitioned)
        && !aggregate.group_expr().is_empty()
        && functions.any(|function| function.is_reversed() && !function.order_bys().is_empty())
}

fn is_ordered(aggregate: &AggregateExec) -> bool {
    aggregate.aggr_expr().iter().any(|function| !function.order_bys().is_empty())
}

pub(super) fn aggregate(
    work: Work,
    input: SendableRecordBatchStream,
    planned: &Arc<dyn ExecutionPlan>,
) -> Result<SendableRecordBatchStream> {
    let stock = planned.downcast_ref::<AggregateExec>().expect("it is an aggregation");
    // A partial aggregation passes its groups on whenever it is refused, so a small table is enough.
    let small = || Portion::new(&work, NAME).at_most(work.memory(NAME).allowance() / 2);
    match stock.mode() {
        AggregateMode::Partial => execute(&work, planned, input, small()),
        _ if !keeps_all_groups(stock) => execute(&work, planned, input, Portion::new(&work, NAME)),
        AggregateMode::Single | AggregateMode::SinglePartitioned if !is_ordered(stock) => {
            let in_mode = |mode, groups, input: &Arc<dyn ExecutionPlan>| {
                let (functions, filters) =
                    (stock.aggr_expr().to_vec(), stock.filter_expr().to_vec());
                let (input, schema) = (Arc::clone(input), stock.input_schema());
                AggregateExec::try_new(mode, groups, functions, filters, input, schema)
                    .map(|aggregate| Arc::new(aggregate) as Arc<dyn ExecutionPlan>)
            };
            let groups = stock.group_expr();
            let partial = in_mode(AggregateMode::Partial, groups.clone(), stock.input())?;
            let merge = in_mode(AggregateMode::FinalPartitioned, groups.as_final(), &partial)?;
            let states = execute(&work, &partial, input, small())?;
            Ok(by_bucket(work, states, merge))
        }
        _ => Ok(by_bucket(work, input, Arc::clone(planned))),
    }
}

/// Runs `stock` on `input` in the place of its own.
fn execute(
    work: &Work,
    stock: &Arc<dyn ExecutionPlan>,
    input: SendableRecordBatchStream,
    memory: Portion,
) -> Result<SendableRecordBatchStream> {
    let feed = FeedExec::like(stock.children()[0]);
    feed.set(work.partition, input);
    let mut context = memory.context(work);
    if stock.downcast_ref().is_some_and(has_reversed_states) {
        context = without_disk(&context)?;
    }
    replace_children_if_necessary(Arc::clone(stock), vec![feed])?.execute(work.partition, context)
}

/// Each bucket has all rows of its groups, in the order in which they came.
fn by_bucket(
    work: Work,
    input: SendableRecordBatchStream,
    stock: Arc<dyn ExecutionPlan>,
) -> SendableRecordBatchStream {
    let aggregate = stock.downcast_ref::<AggregateExec>().expect("it is an aggregation");
    let (expressions, schema) = (aggregate.group_expr().input_exprs(), input.schema());
    work.stream(&stock.schema(), async move |work, mut out| {
        let run =
            |rows, bytes| execute(&work, &stock, rows, Portion::new(&work, NAME).reserved(bytes));
        let mut memory = work.memory(NAME);
        let keys = Keys { expressions, nulls_match: true, is_subquery: false };
        let buckets = Buckets::new(&work, &memory, Arc::clone(&schema), keys, FIRST_DIVISION);
        let mut buffer = Input { rows: Rows::new(memory.floor() / 2), buckets, has_spilled: false };
        let mut requests = memory.requests();
        memory.fill(&mut buffer, input, &mut requests).await?;
        drop(requests);

        if !buffer.has_spilled {
            let table = table_bytes(buffer.rows.count(), buffer.rows.bytes());
            return forward(run(replay(&schema, buffer.rows.take()), table)?, &mut out).await;
        }
        for bucket in buffer.buckets.finish()?.into_iter().filter(|bucket| bucket.rows > 0) {
            let wanted = table_bytes(bucket.rows, bucket.bytes).min(memory.allowance());
            if !memory.resize(wanted).await? {
                memory.resize(memory.floor()).await?;
            }
            forward(run(bucket.read(), memory.size())?, &mut out).await?;
        }
        Ok(())
    })
}

fn table_bytes(rows: usize, bytes: u64) -> u64 {
    TABLE_COPIES * bytes + ENTRY_BYTES * rows as u64
}

struct Input {
    rows: Rows,
    buckets: Buckets,
    has_spilled: bool,
}

impl Buffer for Input {
    fn push(&mut self, batch: RecordBatch) -> Result<()> {
        if self.has_spilled {
            self.buckets.divide(&batch).map(drop)
        } else {
            self.rows.push(batch).map(drop)
        }
    }

    fn bytes(&self) -> u64 {
        if self.has_spilled {
            return self.buckets.queue_bytes;
        }
        self.rows.bytes() + table_bytes(self.rows.count(), self.rows.bytes())
    }

    async fn spill(&mut self) -> Result<()> {
        self.has_spilled = true;
        let rows = self.rows.take();
        self.push_all(rows).await
    }
}
