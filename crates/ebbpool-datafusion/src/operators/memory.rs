//! The memory of one partition of an operator.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::record_batch::RecordBatch;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};
use ebbpool::pool::SpillRequest;
use ebbpool::{ErrorKind, Reservation, SpillRequests};
use futures::TryStreamExt;
use futures::future::{Either, select};

use crate::sharing::Share;

/// How long an operator waits for its share. It then goes on with what it has, and waits no more.
const PATIENCE: Duration = Duration::from_secs(1);
/// With less than this part of its share, an operator would spend its time on tiny files.
const FLOOR_PART: u64 = 4;
/// An operator never waits for less, so a small query is not held back by those that are waiting.
const TINY_BYTES: u64 = 1 << 20;

/// Where a query's operators get memory. They find it among the extensions of their session.
pub(crate) struct Grant {
    pub(crate) share: Arc<Share>,
    /// The limits of its session and its tenant, which are charged as well.
    pub(crate) outer: Option<Arc<dyn MemoryPool>>,
}

pub(super) struct Memory {
    share: Arc<Share>,
    reservation: Reservation,
    outer: Option<MemoryReservation>,
    /// How many partitions of the operator divide the query's share.
    partitions: u64,
    is_patient: bool,
}

/// Rows that an operator is collecting.
pub(super) trait Buffer {
    fn push(&mut self, batch: RecordBatch) -> Result<()>;

    /// The memory that it takes, and will take to use the rows.
    fn bytes(&self) -> u64;

    /// Moves some or all of the rows to disk.
    async fn spill(&mut self) -> Result<()>;

    /// Pushes many batches, and lets other tasks run in between.
    async fn push_all(&mut self, batches: impl IntoIterator<Item = RecordBatch>) -> Result<()> {
        for batch in batches {
            self.push(batch)?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }
}

/// What an operator hears of while it waits for input.
pub(super) enum Event<'a> {
    Batch(RecordBatch),
    Request(SpillRequest<'a>),
}

/// The next batch or request, or `None` at the end of `input`.
pub(super) async fn next_event<'a>(
    input: &mut SendableRecordBatchStream,
    requests: &'a mut SpillRequests,
) -> Result<Option<Event<'a>>> {
    let batch = match select(pin!(requests.next()), input.try_next()).await {
        Either::Left((Some(request), _)) => return Ok(Some(Event::Request(request))),
        Either::Left((None, batch)) => batch.await,
        Either::Right((batch, _)) => batch,
    };
    Ok(batch?.map(Event::Batch))
}

impl Memory {
    pub(super) fn new(Grant { share, outer }: &Grant, name: &str, partitions: usize) -> Self {
        let mut reservation = share.task.reservation(name);
        reservation.set_deadline(PATIENCE);
        let consumer = || MemoryConsumer::new(name).with_can_spill(true);
        let outer = outer.as_ref().map(|pool| consumer().register(pool));
        let partitions = partitions.max(1) as u64;
        Self { share: Arc::clone(share), reservation, outer, partitions, is_patient: true }
    }

    pub(super) fn size(&self) -> u64 {
        self.reservation.size()
    }

    /// This partition's part of the query's share.
    pub(super) fn allowance(&self) -> u64 {
        self.share.fair() / self.partitions
    }

    /// This much is never refused, so that every operator can go on.
    pub(super) fn floor(&self) -> u64 {
        self.allowance() / FLOOR_PART
    }

    /// Whether it holds enough for a spill to be worth anybody's while.
    pub(super) fn can_give(&self) -> bool {
        self.size() > self.floor()
    }

    /// Whether it should spill although the pool has not asked.
    pub(super) fn is_in_the_way(&self) -> bool {
        self.share.is_in_the_way() && self.size() > self.allowance()
    }

    /// The pool's requests to spill, for as long as the operator can answer them.
    pub(super) fn requests(&mut self) -> SpillRequests {
        self.reservation.spill_requests()
    }

    /// Comes to hold `size`, or returns `false` if the operator should make do with less.
    pub(super) async fn resize(&mut self, size: u64) -> Result<bool> {
        let more = size.saturating_sub(self.size());
        let is_owed = size <= self.floor();
        if more > 0 && (is_owed || self.share.allows(more)) {
            match self.grow(more, (TINY_BYTES..=self.allowance()).contains(&size)).await {
                Ok(()) => return Ok(true),
                Err(Refusal::Final(error)) => return Err(error),
                Err(Refusal::ForNow(_)) => {}
            }
        }
        if more == 0 || is_owed {
            self.force(size);
        }
        Ok(self.size() == size)
    }

    /// Comes to hold `size` for what cannot spill, beyond the query's share if need be.
    pub(super) async fn require(&mut self, size: u64) -> Result<()> {
        if size <= self.size().max(self.floor()) {
            return self.resize(size).await.map(drop);
        }
        let grown = self.grow(size - self.size(), true).await;
        grown.map_err(|(Refusal::Final(error) | Refusal::ForNow(error))| error)
    }

    /// Comes to hold `size`, as debt if need be.
    pub(super) fn force(&mut self, size: u64) {
        let before = self.size();
        match size.checked_sub(before) {
            // It fails only for more bytes than can exist.
            Some(more) => drop(self.reservation.force_grow(more)),
            None => self.reservation.shrink(before - size),
        }
        self.outer.iter().for_each(|outer| outer.resize(self.size() as usize));
        self.share.record(before, self.size());
    }

    /// Reads all of `input` into `buffer`, which spills when memory is refused or asked for.
    pub(super) async fn fill(
        &mut self,
        buffer: &mut impl Buffer,
        mut input: SendableRecordBatchStream,
        requests: &mut SpillRequests,
    ) -> Result<()> {
        loop {
            let batch = match next_event(&mut input, requests).await? {
                None => return Ok(()),
                Some(Event::Request(request)) if self.can_give() => {
                    self.spill(buffer, Some(request)).await?;
                    continue;
                }
                Some(Event::Request(_)) => continue,
                Some(Event::Batch(batch)) => batch,
            };
            let least = batch.columns().iter().map(|it| it.to_data().get_slice_memory_size());
            let least = least.map(Result::unwrap_or_default).sum::<usize>() as u64;
            if least > self.share.limit() {
                // No amount of spilling would help, and the pool can say why.
                self.require(least).await?;
            }
            buffer.push(batch)?;
            if self.is_in_the_way() || !self.resize(buffer.bytes()).await? {
                self.spill(buffer, requests.poll()).await?;
            }
        }
    }

    /// The request is answered once the memory is free.
    async fn spill(&mut self, buffer: &mut impl Buffer, _: Option<SpillRequest<'_>>) -> Result<()> {
        buffer.spill().await?;
        self.force(buffer.bytes());
        Ok(())
    }

    async fn grow(&mut self, more: u64, may_wait: bool) -> Result<(), Refusal> {
        let before = self.size();
        if let Some(outer) = &self.outer {
            outer.try_grow(more as usize).map_err(Refusal::ForNow)?;
        }
        let grown = match may_wait && self.is_patient {
            true => self.reservation.grow_async(more).await,
            false => self.reservation.try_grow(more),
        };
        self.outer.iter().for_each(|outer| outer.resize(self.size() as usize));
        self.share.record(before, self.size());
        grown.map_err(|error| {
            self.is_patient &= error.kind() != ErrorKind::Timeout;
            let refusal = DataFusionError::ResourcesExhausted(error.to_string());
            match error.kind() {
                ErrorKind::Cancelled | ErrorKind::OverProcessLimit => Refusal::Final(refusal),
                _ => Refusal::ForNow(refusal),
            }
        })
    }
}

enum Refusal {
    ForNow(DataFusionError),
    /// The query has been stopped.
    Final(DataFusionError),
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.share.record(self.size(), 0);
    }
}
