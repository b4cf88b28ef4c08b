//! Keeping a window over frames from holding on to the strings of rows that it has put out.
//!
//! It appends each batch to what is left of the last, and a column of views then keeps the strings
//! of both. So it is given plain strings in the columns that its functions do not read.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::windows::BoundedWindowAggExec;
use datafusion::physical_plan::{ExecutionPlan, PhysicalExpr, replace_children_if_necessary};

use super::feed::FeedExec;
use super::window::may_have_filter;
use super::work::Work;

/// The types that the window's input is to have, if any differs from what it has.
pub(super) fn plain_types(window: &BoundedWindowAggExec) -> Option<Vec<DataType>> {
    let mut read = Vec::new();
    for function in window.window_expr() {
        if may_have_filter(function) {
            return None;
        }
        let all = function.all_expressions();
        // A sort key that is a mere column can be of any type.
        let keys = all.order_by_exprs.iter().filter(|key| !key.is::<Column>());
        let expressions = all.args.iter().chain(&all.partition_by_exprs).chain(keys);
        read.extend(expressions.flat_map(collect_columns).map(|column| column.index()));
    }
    let before = types(&window.input().schema());
    let plain = |(index, kind): (usize, &DataType)| match kind {
        DataType::Utf8View if !read.contains(&index) => DataType::LargeUtf8,
        DataType::BinaryView if !read.contains(&index) => DataType::LargeBinary,
        other => other.clone(),
    };
    Some(before.iter().enumerate().map(plain).collect()).filter(|after| *after != before)
}

pub(super) fn frames(
    work: &Work,
    input: SendableRecordBatchStream,
    planned: &Arc<dyn ExecutionPlan>,
) -> Result<SendableRecordBatchStream> {
    let feed = FeedExec::like(planned.children()[0]);
    feed.set(work.partition, input);
    let plain = planned.downcast_ref().and_then(plain_types);
    let plain = plain.unwrap_or_else(|| types(&feed.schema()));
    let window = replace_children_if_necessary(Arc::clone(planned), vec![cast(feed, plain)?])?;
    cast(window, types(&planned.schema()))?.execute(work.partition, Arc::clone(&work.context))
}

fn types(schema: &Schema) -> Vec<DataType> {
    schema.fields().iter().map(|field| field.data_type().clone()).collect()
}

fn cast(input: Arc<dyn ExecutionPlan>, types: Vec<DataType>) -> Result<Arc<dyn ExecutionPlan>> {
    let schema = input.schema();
    let columns = schema.fields().iter().zip(types).enumerate().map(|(index, (field, kind))| {
        let mut column: Arc<dyn PhysicalExpr> = Arc::new(Column::new(field.name(), index));
        if kind != *field.data_type() {
            column = Arc::new(CastExpr::new(column, kind, None));
        }
        (column, field.name().clone())
    });
    Ok(Arc::new(ProjectionExec::try_new(columns, input)?))
}
