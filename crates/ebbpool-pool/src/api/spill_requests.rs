use std::fmt;
use std::sync::Arc;

use ebbpool_sync::ThreadId;

use super::Reservation;
use crate::engine::Operator;
use crate::spill::Spilling;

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
pub struct SpillRequests(Arc<Operator>);

impl SpillRequests {
    #[track_caller]
    pub(super) fn attach(memory: &mut Reservation) -> Self {
        assert!(!memory.state.is_operator(), "{memory:?} takes spill requests already");
        let operator = memory.state.make_operator(true);
        operator.note_thread(Some(ThreadId::current()), false);
        Self(operator)
    }

    /// The request that is pending, if any. With none, this is two stores and a load.
    #[inline]
    pub fn poll(&mut self) -> Option<SpillRequest<'_>> {
        self.0.note_thread(Some(ThreadId::current()), true);
        self.0.is_asked().then(|| self.accept())?
    }

    /// Waits for a request, on any executor, or returns `None` once the reservation is dropped.
    /// Dropping the future loses nothing.
    pub async fn next(&mut self) -> Option<SpillRequest<'_>> {
        self.0.note_thread(None, false);
        loop {
            if let Some(request) = self.accept() {
                return Some(request);
            }
            if self.0.is_closed() {
                return None;
            }
            self.0.owner.notified().await;
        }
    }

    fn accept(&self) -> Option<SpillRequest<'_>> {
        let spilling = self.0.task.upgrade()?.engine().start_spill(&self.0, None)?;
        let bytes = spilling.wanted.min(spilling.size_before);
        Some(SpillRequest { operator: &self.0, bytes, spilling: Some(spilling) })
    }
}

impl Drop for SpillRequests {
    fn drop(&mut self) {
        if let Some(task) = self.0.task.upgrade() {
            task.engine().close(&self.0);
        }
    }
}

impl fmt::Debug for SpillRequests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SpillRequests").field(&self.0.consumer.name).finish()
    }
}

/// A request to free memory. Spill, shrink the reservation, and then drop this.
///
/// Dropping it without shrinking declines. While it lives, the reservation's own grows are
/// scratch memory, as in [`Spill::spill`](crate::Spill::spill).
#[must_use = "dropping a request declines it"]
pub struct SpillRequest<'a> {
    operator: &'a Operator,
    bytes: u64,
    /// `None` only inside `drop`.
    spilling: Option<Spilling>,
}

impl SpillRequest<'_> {
    /// How much the waiting requests need or the pool owes, or all that the reservation holds if that is less.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for SpillRequest<'_> {
    fn drop(&mut self) {
        // If the task has gone, so has the reservation, which closed the operator.
        if let Some((task, spilling)) = self.operator.task.upgrade().zip(self.spilling.take()) {
            task.engine().finish_spill(self.operator, spilling, None);
        }
    }
}

impl fmt::Debug for SpillRequest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SpillRequest").field("bytes", &self.bytes()).finish()
    }
}
