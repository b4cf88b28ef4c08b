//! Reading the probe side: past the buckets that are in memory, and to disk for the others.

use std::sync::Arc;

use datafusion::arrow::record_batch::RecordBatch;
use datafusion::common::JoinSide;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream;
use ebbpool::SpillRequests;
use futures::lock::Mutex;
use futures::{StreamExt, TryStreamExt, stream};

use super::stock::Join;
use crate::operators::buckets::{Buckets, FIRST_DIVISION};
use crate::operators::disk::Spilled;
use crate::operators::feed::{Output, forward, stream_of};
use crate::operators::memory::{Event, Memory, next_event};
use crate::operators::work::Work;

pub(super) struct Probe {
    input: SendableRecordBatchStream,
    buckets: Buckets,
    pub(super) memory: Memory,
    /// `None` unless the join can let go of its build side half-way.
    requests: Option<SpillRequests>,
    /// It has been asked to, and so has ended the rows for the buckets in memory early.
    pub(super) was_asked: bool,
}

impl Probe {
    pub(super) fn new(
        work: &Work,
        join: &Join,
        input: SendableRecordBatchStream,
        memory: Memory,
    ) -> Self {
        let (schema, keys) = (input.schema(), join.keys(JoinSide::Right));
        let buckets = Buckets::new(work, &memory, schema.clone(), keys, FIRST_DIVISION);
        let input = stream_of(&schema, input.fuse());
        Self { input, buckets, memory, requests: None, was_asked: false }
    }

    /// Puts out what `join` makes of the rows of the first `kept` buckets.
    pub(super) async fn join_kept(
        mut self,
        kept: usize,
        requests: Option<SpillRequests>,
        out: &mut Output,
        join: impl FnOnce(SendableRecordBatchStream) -> Result<SendableRecordBatchStream>,
    ) -> Result<Self> {
        (self.buckets.kept, self.requests) = (kept, requests);
        let (schema, shared) = (self.input.schema(), Arc::new(Mutex::new(Some(self))));
        let next = async |shared: Arc<Mutex<Option<Self>>>| {
            let Some(probe) = &mut *shared.lock().await else { return Ok(None) };
            Result::<_>::Ok(probe.next_kept().await?.map(|batch| (batch, Arc::clone(&shared))))
        };
        forward(join(stream_of(&schema, stream::try_unfold(Arc::clone(&shared), next)))?, out)
            .await?;
        let probe = shared.lock().await.take().expect("only this takes it");
        Ok(Self { requests: None, ..probe })
    }

    /// Writes all rows that are left to their buckets.
    pub(super) async fn spill(mut self) -> Result<(Vec<Spilled>, Memory)> {
        self.memory.force(0);
        self.memory.resize(self.buckets.queue_bytes).await?;
        self.buckets.kept = 0;
        while let Some(batch) = self.input.try_next().await? {
            self.buckets.divide(&batch)?;
        }
        Ok((self.buckets.finish()?, self.memory))
    }

    async fn next_kept(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            let event = match &mut self.requests {
                Some(_) if self.memory.is_in_the_way() => break,
                Some(requests) => next_event(&mut self.input, requests).await?,
                None => self.input.try_next().await?.map(Event::Batch),
            };
            match event {
                None => return Ok(None),
                Some(Event::Request(_)) if self.memory.can_give() => break,
                Some(Event::Request(_)) => {}
                Some(Event::Batch(batch)) if self.buckets.kept == self.buckets.count() => {
                    return Ok(Some(batch));
                }
                Some(Event::Batch(batch)) => {
                    if let Some(kept) = self.buckets.divide(&batch)? {
                        return Ok(Some(kept));
                    }
                }
            }
        }
        self.was_asked = true;
        Ok(None)
    }
}
