//! One partition's way through a join, and what it shares with the others.

use std::sync::Arc;

use datafusion::arrow::record_batch::RecordBatch;
use datafusion::common::JoinSide;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use ebbpool_sync::Mutex;
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, TryFutureExt};

use super::build::Build;
use super::ordered::{join_in_order, number};
use super::probe::Probe;
use super::spilled::SpilledJoin;
use super::stock::Join;
use super::whole::WholeJoin;
use crate::operators::disk::Spilled;
use crate::operators::feed::{Output, forward, replay};
use crate::operators::memory::Memory;
use crate::operators::work::Work;

const NAME: &str = "Join";

/// A shared build side, which whichever partition polls it goes on reading.
type PendingBuild = Shared<BoxFuture<'static, Result<Arc<SharedBuild>, Arc<DataFusionError>>>>;

/// Hands each partition of a join what it shares with the others.
#[derive(Default)]
pub(in crate::operators) struct Executions {
    /// With the number of partitions that have yet to start. It goes with the last of them, so that
    /// a plan keeps no build side alive.
    current: Mutex<Option<(Execution, usize)>>,
    metrics: Arc<Mutex<MetricsSet>>,
}

#[derive(Clone)]
struct Execution {
    join: Join,
    keeps_order: bool,
    whole: Arc<WholeJoin>,
    /// `None` if each partition has a build side of its own.
    build: Option<PendingBuild>,
}

enum SharedBuild {
    Whole { rows: RecordBatch, _memory: Memory },
    Spilled { buckets: Vec<Spilled>, probed: Mutex<Vec<Vec<Spilled>>> },
}

impl Executions {
    pub(in crate::operators) fn join(
        &self,
        work: Work,
        planned: &Arc<dyn ExecutionPlan>,
        keeps_order: bool,
        probe: SendableRecordBatchStream,
    ) -> Result<SendableRecordBatchStream> {
        let execution = self.share(&work, planned, keeps_order)?;
        let (schema, left) = (planned.schema(), execution.join.input(JoinSide::Left));
        let own = || left.execute(work.partition, Arc::clone(&work.context));
        let build = execution.build.is_none().then(own).transpose()?;
        Ok(work.stream(&schema, async move |work, mut out| match build {
            Some(build) => execution.with_own_build(work, [build, probe], &mut out).await,
            None => execution.with_shared_build(work, probe, &mut out).await,
        }))
    }

    pub(in crate::operators) fn metrics(&self) -> MetricsSet {
        self.metrics.lock().clone()
    }

    fn share(
        &self,
        work: &Work,
        planned: &Arc<dyn ExecutionPlan>,
        keeps_order: bool,
    ) -> Result<Execution> {
        let mut current = self.current.lock();
        let (execution, waiting) = match current.take() {
            Some(started) => started,
            None => {
                let (join, partitions) =
                    (Join::new(planned), planned.output_partitioning().partition_count());
                let whole = Arc::new(WholeJoin::new(&join, Arc::clone(&self.metrics))?);
                let mut build = None;
                if join.collects_left() && partitions > 1 {
                    let input = join.input(JoinSide::Left).execute(0, Arc::clone(&work.context))?;
                    let collected = SharedBuild::collect(work.clone(), join.clone(), input);
                    build = Some(collected.map_err(Arc::new).boxed().shared());
                }
                (Execution { join, keeps_order, whole, build }, partitions)
            }
        };
        *current = (waiting > 1).then(|| (execution.clone(), waiting - 1));
        Ok(execution)
    }
}

impl SharedBuild {
    async fn collect(
        work: Work,
        join: Join,
        input: SendableRecordBatchStream,
    ) -> Result<Arc<Self>> {
        let mut memory = work.shared_memory(NAME);
        let mut requests = memory.requests();
        let mut build =
            Build::collect(&work, &join, input, false, (&mut memory, &mut requests)).await?;
        Ok(Arc::new(match build.has_spilled() {
            true => Self::Spilled { buckets: build.buckets.finish()?, probed: Mutex::default() },
            false => Self::Whole { rows: build.take_kept()?, _memory: memory },
        }))
    }
}

impl Execution {
    async fn with_own_build(
        self,
        work: Work,
        [left, right]: [SendableRecordBatchStream; 2],
        out: &mut Output,
    ) -> Result<()> {
        let Self { join, keeps_order, whole, .. } = self;
        let mut memory = work.memory(NAME);
        let mut requests = memory.requests();
        let keeps_some = !keeps_order && !join.is_null_aware();
        let mut build =
            Build::collect(&work, &join, left, keeps_some, (&mut memory, &mut requests)).await?;
        let (kept, has_spilled) = (build.buckets.kept, build.has_spilled());
        // Which rows of its build side have matched is lost when DataFusion's join ends.
        let requests =
            Some(requests).filter(|_| keeps_some && !join.tracks_matches(JoinSide::Left));
        if has_spilled {
            whole.skip(&work)?;
        }
        let whole = Some(whole).filter(|_| !has_spilled);

        let right = if keeps_order && has_spilled { number(right) } else { right };
        let mut probe = Probe::new(&work, &join, right, memory);
        if kept > 0 {
            let rows = build.take_kept()?;
            let start = |right| match &whole {
                Some(whole) => whole.run(&work, rows.clone(), right),
                None => {
                    let left = replay(rows.schema_ref(), vec![rows.clone()]);
                    join.run(&work, [left, right], JoinSide::Left)
                }
            };
            probe = probe.join_kept(kept, requests, out, start).await?;
            if probe.was_asked {
                build.give_up(rows, work.batch_rows()).await?;
            } else if !has_spilled {
                return Ok(());
            }
        } else {
            drop(requests);
        }
        drop(whole);
        let left = build.buckets.finish()?;
        let (right, memory) = probe.spill().await?;
        join_spilled(SpilledJoin { work, join, memory }, [left, right], keeps_order, out).await
    }

    async fn with_shared_build(
        self,
        work: Work,
        right: SendableRecordBatchStream,
        out: &mut Output,
    ) -> Result<()> {
        let Self { join, keeps_order, whole, build } = self;
        let build = build.expect("it has been checked").await.map_err(DataFusionError::Shared)?;
        let (left, probed) = match &*build {
            SharedBuild::Whole { rows, .. } => {
                return forward(whole.run(&work, rows.clone(), right)?, out).await;
            }
            SharedBuild::Spilled { buckets, probed } => (buckets.clone(), probed),
        };
        drop(whole);
        let right = if keeps_order { number(right) } else { right };
        let (mut right, mut memory) =
            Probe::new(&work, &join, right, work.memory(NAME)).spill().await?;
        if join.tracks_matches(JoinSide::Left) {
            // A build row has to meet the rows of all partitions. The last one to get here joins them.
            let mut probed = probed.lock();
            if probed.len() + 1 < join.planned.output_partitioning().partition_count() {
                probed.push(right);
                return Ok(());
            }
            for other in probed.drain(..) {
                right.iter_mut().zip(other).for_each(|(bucket, other)| bucket.append(other));
            }
            memory = work.shared_memory(NAME);
        }
        join_spilled(SpilledJoin { work, join, memory }, [left, right], keeps_order, out).await
    }
}

async fn join_spilled(
    join: SpilledJoin,
    sides: [Vec<Spilled>; 2],
    keeps_order: bool,
    out: &mut Output,
) -> Result<()> {
    if keeps_order { join_in_order(join, sides, out).await } else { join.run(sides, out).await }
}
