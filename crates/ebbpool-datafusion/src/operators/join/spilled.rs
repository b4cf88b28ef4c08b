//! Joining the buckets on disk, one pair at a time.

use std::sync::Arc;

use datafusion::arrow::record_batch::RecordBatch;
use datafusion::common::{JoinSide, JoinType};
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use futures::{StreamExt, TryStreamExt};

use super::stock::Join;
use crate::operators::buckets::{Buckets, Division, MOST_BUCKETS};
use crate::operators::disk::Spilled;
use crate::operators::feed::{Output, forward, replay};
use crate::operators::memory::Memory;
use crate::operators::rows::Rows;
use crate::operators::work::Work;

/// The rows of both inputs that are in one bucket.
struct Pair {
    sides: [Spilled; 2],
    level: u64,
    /// What the pair that it came from needed in memory.
    parent_bytes: u64,
}

pub(super) struct SpilledJoin {
    pub(super) work: Work,
    pub(super) join: Join,
    pub(super) memory: Memory,
}

impl SpilledJoin {
    pub(super) async fn run(mut self, sides: [Vec<Spilled>; 2], out: &mut Output) -> Result<()> {
        let mut pairs: Vec<_> = pair_up(sides, 0, u64::MAX).collect();
        while let Some(Pair { sides, level, parent_bytes }) = pairs.pop() {
            if sides.iter().all(|side| side.rows == 0) {
                continue;
            }
            let [left, right] = sides.each_ref().map(|it| self.build_bytes(it.rows, it.bytes));
            // DataFusion cannot swap the inputs of every `not in`.
            let swaps = right < left && !self.join.is_null_aware();
            let (build, bytes) =
                if swaps { (JoinSide::Right, right) } else { (JoinSide::Left, left) };
            let has_keys = !self.join.keys(build).expressions.is_empty();
            if self.memory.resize(bytes).await? {
                let inputs = sides.each_ref().map(Spilled::read);
                forward(self.join.run(&self.work, inputs, build)?, out).await?;
            } else if has_keys && bytes <= parent_bytes / 2 {
                let count = (2 * bytes / self.memory.floor().max(1)).clamp(4, MOST_BUCKETS as u64);
                let division = Division { level: level + 1, count: count as usize };
                let [left, right] = sides;
                let left = self.divide(left, JoinSide::Left, division).await?;
                let right = self.divide(right, JoinSide::Right, division).await?;
                pairs.extend(pair_up([left, right], level + 1, bytes));
            } else {
                // Most of its rows have one key, or there are no keys to divide them by.
                self.in_blocks(sides, build, out).await?;
            }
        }
        Ok(())
    }

    /// DataFusion copies the batches of a build side into one.
    fn build_bytes(&self, rows: usize, bytes: u64) -> u64 {
        2 * bytes + self.join.table_bytes(rows)
    }

    async fn divide(
        &mut self,
        rows: Spilled,
        side: JoinSide,
        how: Division,
    ) -> Result<Vec<Spilled>> {
        let (schema, keys) = (Arc::clone(rows.schema()), self.join.keys(side));
        let mut buckets = Buckets::new(&self.work, &self.memory, schema, keys, how);
        self.memory.resize(buckets.queue_bytes).await?;
        let mut batches = rows.read();
        while let Some(batch) = batches.try_next().await? {
            buckets.divide(&batch)?;
        }
        buckets.finish()
    }

    /// Joins one block of an input after another with all of the other input. That is right for an
    /// input whose matches are tracked, so a full join takes a second round for its right input.
    async fn in_blocks(
        &mut self,
        sides: [Spilled; 2],
        smaller: JoinSide,
        out: &mut Output,
    ) -> Result<()> {
        let join = self.join.clone();
        if join.kind != JoinType::Full {
            let side =
                if join.tracks_matches(smaller.negate()) { smaller.negate() } else { smaller };
            return self.each_block(&join, &sides, side, out, Ok).await;
        }
        let left = Join { kind: JoinType::Left, ..join.clone() };
        self.each_block(&left, &sides, JoinSide::Left, out, Ok).await?;

        let unmatched = Join { kind: JoinType::RightAnti, projection: None, ..join.clone() };
        let (work, schema) = (self.work.clone(), Arc::clone(sides[0].schema()));
        let pad = |rows| join.run(&work, [replay(&schema, Vec::new()), rows], JoinSide::Left);
        self.each_block(&unmatched, &sides, JoinSide::Right, out, pad).await
    }

    async fn each_block(
        &mut self,
        join: &Join,
        [left, right]: &[Spilled; 2],
        side: JoinSide,
        out: &mut Output,
        then: impl Fn(SendableRecordBatchStream) -> Result<SendableRecordBatchStream>,
    ) -> Result<()> {
        let (own, other) = if side == JoinSide::Left { (left, right) } else { (right, left) };
        let mut batches = own.read().fuse();
        loop {
            let block = self.next_block(&mut batches).await?;
            if block.is_empty() {
                return Ok(());
            }
            let mut inputs = [replay(own.schema(), block), other.read()];
            if side == JoinSide::Right {
                inputs.reverse();
            }
            forward(then(join.run(&self.work, inputs, side)?)?, out).await?;
        }
    }

    async fn next_block(
        &mut self,
        batches: &mut (impl futures::Stream<Item = Result<RecordBatch>> + Unpin),
    ) -> Result<Vec<RecordBatch>> {
        let mut block = Rows::new(self.memory.floor() / 2);
        while let Some(batch) = batches.try_next().await? {
            block.push(batch)?;
            let bytes = self.build_bytes(block.count(), block.bytes());
            if bytes > self.memory.allowance() || !self.memory.resize(bytes).await? {
                self.memory.force(bytes);
                break;
            }
        }
        Ok(block.take())
    }
}

fn pair_up(
    [left, right]: [Vec<Spilled>; 2],
    level: u64,
    parent_bytes: u64,
) -> impl Iterator<Item = Pair> {
    left.into_iter().zip(right).map(move |sides| Pair { sides: sides.into(), level, parent_bytes })
}
