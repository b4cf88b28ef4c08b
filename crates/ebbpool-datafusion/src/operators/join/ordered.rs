//! Putting the rows of a join that has spilled back in the order of its probe side.

use std::sync::Arc;

use datafusion::arrow::array::UInt64Array;
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{JoinSide, JoinType};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::joins::utils::build_join_schema;
use futures::StreamExt;

use super::spilled::SpilledJoin;
use super::stock::Join;
use crate::operators::disk::Spilled;
use crate::operators::feed::{Output, forward, stream_of};
use crate::operators::order::claimed_order;
use crate::operators::rows::batch_of;
use crate::operators::sort::sort;

const POSITION: &str = "__position";

/// `input`, with the position of each row as a last column.
pub(super) fn number(input: SendableRecordBatchStream) -> SendableRecordBatchStream {
    let mut fields = input.schema().fields().to_vec();
    fields.push(Arc::new(Field::new(POSITION, DataType::UInt64, false)));
    let (schema, mut next) = (Arc::new(Schema::new(fields)), 0);
    stream_of(
        &Arc::clone(&schema),
        input.map(move |batch| {
            let (_, mut columns, rows) = batch?.into_parts();
            columns.push(Arc::new(UInt64Array::from_iter_values(next..next + rows as u64)));
            next += rows as u64;
            batch_of(&schema, columns, rows)
        }),
    )
}

/// Joins buckets whose probe side has been [numbered](number), and sorts the rows by that.
pub(super) async fn join_in_order(
    spilled: SpilledJoin,
    sides: [Vec<Spilled>; 2],
    out: &mut Output,
) -> Result<()> {
    let (work, join) = (spilled.work.clone(), spilled.join.clone());
    let (schema, _) = build_join_schema(sides[0][0].schema(), sides[1][0].schema(), &join.kind);
    let last = schema.fields().len() - 1;
    let position = last - usize::from(join.kind == JoinType::RightMark);

    let mut order = vec![PhysicalSortExpr::new_default(Arc::new(Column::new(POSITION, position)))];
    if matches!(join.kind, JoinType::Inner | JoinType::Right) {
        // DataFusion takes the matches of one row to be in the order of the build side.
        order.extend(claimed_order(join.input(JoinSide::Left).as_ref()).into_iter().flatten());
    }
    let order = LexOrdering::new(order).expect("it has the position");

    let spilled = SpilledJoin { join: Join { projection: None, ..join.clone() }, ..spilled };
    let joined = work
        .clone()
        .stream(&Arc::new(schema), async |_, mut out| spilled.run(sides, &mut out).await);
    let columns = join.projection.unwrap_or_else(|| (0..last).collect());
    let columns: Vec<_> = columns.iter().map(|&it| it + usize::from(it >= position)).collect();
    let rows = sort(work, joined, order).map(move |batch| Ok(batch?.project(&columns)?));
    forward(stream_of(&join.planned.schema(), rows), out).await
}
