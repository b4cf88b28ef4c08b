//! DataFusion's joins, made anew for any two streams of rows.

use std::sync::Arc;

use datafusion::common::{JoinSide, JoinType, NullEquality};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, HashJoinExecBuilder, NestedLoopJoinExec, PartitionMode,
};

use crate::operators::buckets::Keys;
use crate::operators::feed::FeedExec;
use crate::operators::work::Work;
use crate::version;

pub(in crate::operators) fn is_join(operator: &Arc<dyn ExecutionPlan>) -> bool {
    operator.is::<HashJoinExec>()
        || operator.is::<NestedLoopJoinExec>()
        || operator.is::<CrossJoinExec>()
}

/// A hash, nested-loop or cross join, with a type and a projection that may differ from the plan's.
#[derive(Clone)]
pub(super) struct Join {
    pub(super) planned: Arc<dyn ExecutionPlan>,
    pub(super) kind: JoinType,
    pub(super) projection: Option<Vec<usize>>,
}

impl Join {
    pub(super) fn new(planned: &Arc<dyn ExecutionPlan>) -> Self {
        let (kind, projection) = if let Some(join) = planned.downcast_ref::<HashJoinExec>() {
            (*join.join_type(), join.projection.as_deref())
        } else if let Some(join) = planned.downcast_ref::<NestedLoopJoinExec>() {
            (*join.join_type(), join.projection().as_deref())
        } else {
            (JoinType::Inner, None)
        };
        Self { planned: Arc::clone(planned), kind, projection: projection.map(<[_]>::to_vec) }
    }

    pub(super) fn input(&self, side: JoinSide) -> &Arc<dyn ExecutionPlan> {
        self.planned.children()[usize::from(side == JoinSide::Right)]
    }

    /// Whether all partitions probe one build side.
    pub(super) fn collects_left(&self) -> bool {
        self.hash().is_none_or(|join| join.mode == PartitionMode::CollectLeft)
    }

    /// Whether it is a `not in` that nulls affect.
    pub(super) fn is_null_aware(&self) -> bool {
        self.hash().is_some_and(|join| join.null_aware)
    }

    /// Whether a row of `side` is put out according to all rows of the other side together.
    pub(super) fn tracks_matches(&self, side: JoinSide) -> bool {
        use JoinType::*;
        match self.kind {
            Inner => false,
            Full => true,
            Left | LeftSemi | LeftAnti | LeftMark => side == JoinSide::Left,
            Right | RightSemi | RightAnti | RightMark => side == JoinSide::Right,
        }
    }

    pub(super) fn keys(&self, side: JoinSide) -> Keys {
        // Where a `not in` has more to it than one key, a null can affect rows with any other key.
        let is_plain = |join: &&HashJoinExec| join.on.len() == 1 && join.filter.is_none();
        let join = self.hash().filter(|join| !join.null_aware || is_plain(join));
        let pairs = join.iter().flat_map(|join| &join.on);
        let own = pairs.map(|(left, right)| if side == JoinSide::Left { left } else { right });
        Keys {
            expressions: own.cloned().collect(),
            nulls_match: join.is_some_and(|it| it.null_equality == NullEquality::NullEqualsNull),
            is_subquery: self.is_null_aware() && !self.tracks_matches(side),
        }
    }

    /// What it needs beside the rows of its build side. The hash table has a power of two of
    /// entries, and each row has a link to the next and, for a while, its hash.
    pub(super) fn table_bytes(&self, rows: usize) -> u64 {
        const ENTRY_BYTES: u64 = 17;
        const ROW_BYTES: u64 = 12;
        let rows = rows as u64;
        match self.hash() {
            Some(_) if rows > 0 => {
                (rows * 8 / 7).next_power_of_two() * ENTRY_BYTES + rows * ROW_BYTES
            }
            _ => rows / 8,
        }
    }

    /// Joins the two streams, and keeps that of `build` in memory. The memory has been reserved.
    pub(super) fn run(
        &self,
        work: &Work,
        [left, right]: [SendableRecordBatchStream; 2],
        build: JoinSide,
    ) -> Result<SendableRecordBatchStream> {
        let (left, right) = (FeedExec::of(left), FeedExec::of(right));
        let (projection, swaps) = (self.projection.clone(), build == JoinSide::Right);
        let join = if let Some(join) = self.hash() {
            // Not from its own builder, or the join of one bucket would fill in the dynamic filter.
            let bare = HashJoinExecBuilder::new(left, right, join.on.clone(), self.kind);
            let bare = bare.with_filter(join.filter.clone()).with_null_equality(join.null_equality);
            let join = version::copy_not_in(join, bare).with_projection(projection);
            let join = join.with_partition_mode(PartitionMode::CollectLeft).build()?;
            if swaps { join.swap_inputs(PartitionMode::CollectLeft)? } else { Arc::new(join) }
        } else if let Some(join) = self.planned.downcast_ref::<NestedLoopJoinExec>() {
            let filter = join.filter().cloned();
            let join = NestedLoopJoinExec::try_new(left, right, filter, &self.kind, projection)?;
            if swaps { join.swap_inputs()? } else { Arc::new(join) }
        } else {
            let join = CrossJoinExec::new(left, right);
            if swaps { join.swap_inputs()? } else { Arc::new(join) }
        };
        join.execute(0, Arc::clone(&work.uncharged))
    }

    fn hash(&self) -> Option<&HashJoinExec> {
        self.planned.downcast_ref()
    }
}
