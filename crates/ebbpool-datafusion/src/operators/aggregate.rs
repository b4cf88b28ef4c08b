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
use super::portion::Portion;
use super::rows::Rows;
use super::work::Work;

const NAME: &str = "Aggregate";
/// If every row is a group, the table holds it once and once more as it grows or is put out.
const TABLE_COPIES: u64 = 2;
const ENTRY_BYTES: u64 = 32;

pub(super) fn aggregate(
    work: Work,
    input: SendableRecordBatchStream,
    planned: &AggregateExec,
) -> Result<SendableRecordBatchStream> {
    let in_mode = |mode, groups, input| {
        let (functions, filters) = (planned.aggr_expr().to_vec(), planned.filter_expr().to_vec());
        AggregateExec::try_new(mode, groups, functions, filters, input, planned.input_schema())
    };
    let (mut states, mut groups) = (input, planned.group_expr().clone());
    if !matches!(planned.mode(), AggregateMode::Final | AggregateMode::FinalPartitioned) {
        // It passes its groups on whenever it is refused, so a small table is enough.
        let portion = Portion::new(&work, NAME).at_most(work.memory(NAME).allowance() / 2);
        let partial = in_mode(AggregateMode::Partial, groups.clone(), FeedExec::of(states))?;
        (states, groups) = (partial.execute(0, portion.context(&work))?, groups.as_final());
    }
    if *planned.mode() == AggregateMode::Partial {
        return Ok(states);
    }
    let no_rows = FeedExec::of(replay(&states.schema(), Vec::new()));
    Ok(merge(work, states, in_mode(AggregateMode::Final, groups, no_rows)?))
}

/// Merges the partial `states` of each group with `stock`.
fn merge(
    work: Work,
    states: SendableRecordBatchStream,
    stock: AggregateExec,
) -> SendableRecordBatchStream {
    let expressions = stock.group_expr().input_exprs();
    let (schema, stock): (_, Arc<dyn ExecutionPlan>) = (states.schema(), Arc::new(stock));
    work.stream(&stock.schema(), async move |work, mut out| {
        let run = |rows, reserved| {
            let stock =
                replace_children_if_necessary(Arc::clone(&stock), vec![FeedExec::of(rows)])?;
            stock.execute(0, Portion::new(&work, NAME).reserved(reserved).context(&work))
        };
        let mut memory = work.memory(NAME);
        let keys = Keys { expressions, nulls_match: true, is_subquery: false };
        let buckets = Buckets::new(&work, &memory, Arc::clone(&schema), keys, FIRST_DIVISION);
        let mut buffer =
            States { rows: Rows::new(memory.floor() / 2), buckets, has_spilled: false };
        let mut requests = memory.requests();
        memory.fill(&mut buffer, states, &mut requests).await?;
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

struct States {
    rows: Rows,
    buckets: Buckets,
    has_spilled: bool,
}

impl Buffer for States {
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
        self.rows.take().into_iter().try_for_each(|batch| self.push(batch))
    }
}
