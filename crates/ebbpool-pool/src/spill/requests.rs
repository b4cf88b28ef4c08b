use std::fmt;
use std::sync::Arc;

use super::Source;
use super::source::Custody;
use crate::Reservation;

/// The inbox of an operator that can only spill on its own thread.
///
/// Poll it between batches, or await it beside the operator's input. Dropping it ends the
/// requests. When the operator's own [`grow`](Reservation::grow) has nobody else left to ask, it
/// fails with [`SpillRequested`](crate::ErrorKind::SpillRequested): spill, and grow again.
///
/// ```
/// let pool = ebbpool_pool::Pool::new(1000)?;
/// let mut memory = pool.task("query").reservation("join");
/// let mut requests = memory.spill_requests();
/// memory.grow(1000)?;
///
/// let newcomer = std::thread::spawn(move || pool.task("other").reservation("scan").grow(200));
/// let request = futures::executor::block_on(requests.next()).expect("the reservation is alive");
/// memory.shrink(request.bytes()); // after writing that much to disk
/// drop(request);
/// newcomer.join().unwrap()?;
/// # Ok::<(), ebbpool_pool::Error>(())
/// ```
#[must_use = "requests end as soon as this is dropped"]
pub struct SpillRequests(Arc<Source>);

impl SpillRequests {
    #[track_caller]
    pub(crate) fn attach(memory: &mut Reservation) -> Self {
        let taken = memory.source.as_ref().is_some_and(|source| !source.is_retired());
        assert!(!taken, "{memory:?} takes spill requests already");
        Self(Source::attach(memory, true))
    }

    /// The request that is pending, if any. With none, this is one load.
    #[inline]
    pub fn poll(&mut self) -> Option<SpillRequest<'_>> {
        self.0.is_asked().then(|| self.accept())?
    }

    /// Waits for a request, on any executor, or returns `None` once the reservation is dropped.
    /// Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<SpillRequest<'_>> {
        loop {
            if let Some(request) = self.accept() {
                return Some(request);
            }
            if self.0.is_retired() {
                return None;
            }
            self.0.owner.notified().await;
        }
    }

    fn accept(&self) -> Option<SpillRequest<'_>> {
        let mut slot = self.0.slot.lock();
        let bytes = slot.wanted().filter(|_| matches!(slot.custody, Custody::Owner(_)))?;
        let size_before = self.0.meter.size();
        slot.custody = Custody::Spiller(size_before);
        Some(SpillRequest { source: &self.0, bytes, size_before })
    }
}

impl Drop for SpillRequests {
    fn drop(&mut self) {
        if let Some(task) = self.0.task.upgrade() {
            self.0.retire(&task);
        }
    }
}

impl fmt::Debug for SpillRequests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SpillRequests").field(&self.0.meter.name).finish()
    }
}

/// A request to free memory. Spill, shrink the reservation, and then drop this.
///
/// Dropping it without shrinking declines. While it lives, the reservation's own grows are
/// scratch memory, as in [`Spill::spill`](crate::Spill::spill).
#[must_use = "dropping a request declines it"]
pub struct SpillRequest<'a> {
    source: &'a Source,
    bytes: u64,
    size_before: u64,
}

impl SpillRequest<'_> {
    /// How much the waiting requests need, or all that the reservation holds if that is less.
    pub fn bytes(&self) -> u64 {
        self.bytes.min(self.size_before)
    }
}

impl Drop for SpillRequest<'_> {
    fn drop(&mut self) {
        self.source.finish_spill(Custody::Owner(None), self.size_before);
    }
}

impl fmt::Debug for SpillRequest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SpillRequest").field("bytes", &self.bytes()).finish()
    }
}
