//! Loads in progress, and who waits for them.

use std::borrow::Borrow;
use std::sync::{Arc, Weak};

use ebbpool_sync::{Mutex, Signal, ThreadId};
use hashbrown::HashTable;

use super::Handle;
use crate::table::KeyHash;

/// Names a flight.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FlightId {
    hash: KeyHash,
    serial: u64,
}

/// A caller that waits for another's load.
pub(crate) struct Waiter<K, V> {
    /// All that the timer holds, so that it never keeps a block pinned or drops a value.
    pub(crate) signal: Arc<Signal>,
    /// `None` if it is woken by the deadline.
    pub(crate) outcome: Mutex<Option<Outcome<K, V>>>,
}

/// What came of the load that a caller waited for.
pub(crate) enum Outcome<K, V> {
    /// The block, pinned so that it cannot be evicted before the waiter wakes.
    Loaded(Handle<K, V>),
    /// The loader failed, panicked or was dropped, or its key was written or removed.
    Failed,
    /// There was no room for the value.
    NoRoom,
}

/// The load of one key. Dropping it wakes its waiters, so it is dropped with no lock held.
pub(crate) struct Flight<K, V> {
    pub(crate) key: K,
    pub(crate) flight_id: FlightId,
    /// The thread of the latest loader, if that blocks. It must not wait for itself.
    thread: Option<ThreadId>,
    /// How many callers have joined in, rather than wait for it.
    takeovers: u64,
    /// How many callers are loading it.
    loaders: usize,
    pub(crate) waiters: Waiters<K, V>,
}

/// What a caller does about a key that is not in memory.
pub(crate) enum Entry<K, V> {
    Wait(Arc<Waiter<K, V>>),
    Load(FlightId),
}

/// What one caller has waited for so far.
#[derive(Default)]
pub(crate) struct Attempts {
    /// The last flight, and its count of takeovers at the time.
    awaited: Option<(FlightId, u64)>,
    failures: u32,
}

/// One failure may be an accident, so the callers wait for one of them to try again. After this
/// many they all load side by side, so that the last does not wait for each of the others to fail.
const FAILURES_TO_WAIT_FOR: u32 = 2;

impl Attempts {
    /// Returns the block, if the wait has brought one.
    pub(crate) fn note<K, V>(&mut self, outcome: Option<Outcome<K, V>>) -> Option<Handle<K, V>> {
        match outcome? {
            Outcome::Loaded(block) => return Some(block),
            Outcome::Failed => self.failures += 1,
            Outcome::NoRoom => self.failures = FAILURES_TO_WAIT_FOR,
        }
        None
    }
}

impl<K, V> Flight<K, V> {
    /// A caller waits, unless it has waited for this very loader before, or for too many that
    /// failed. It then loads too, and the first loader to succeed ends the flight.
    pub(crate) fn enter(
        &mut self,
        thread: Option<ThreadId>,
        attempts: &mut Attempts,
    ) -> Entry<K, V> {
        let now = (self.flight_id, self.takeovers);
        let has_waited = attempts.awaited.replace(now) == Some(now);
        let is_own = thread.is_some() && thread == self.thread;
        if has_waited || is_own || attempts.failures >= FAILURES_TO_WAIT_FOR {
            (self.thread, self.takeovers) = (thread, self.takeovers + 1);
            self.loaders += 1;
            Entry::Load(self.flight_id)
        } else {
            Entry::Wait(self.waiters.add())
        }
    }
}

/// Dropping this tells them that the load has [failed](Outcome::Failed).
pub(crate) struct Waiters<K, V>(Vec<Weak<Waiter<K, V>>>);

impl<K, V> Waiters<K, V> {
    fn add(&mut self) -> Arc<Waiter<K, V>> {
        if self.0.len() == self.0.capacity() {
            // Cancelled waiters must not pile up behind a loader that has stalled.
            self.0.retain(|waiter| waiter.strong_count() > 0);
        }
        let waiter = Arc::new(Waiter { signal: Arc::default(), outcome: Mutex::new(None) });
        self.0.push(Arc::downgrade(&waiter));
        waiter
    }

    /// Call it with no lock held.
    pub(crate) fn wake(&mut self, outcome: impl Fn() -> Outcome<K, V>) {
        for waiter in self.0.drain(..).filter_map(|waiter| waiter.upgrade()) {
            *waiter.outcome.lock() = Some(outcome());
            waiter.signal.notify();
        }
    }
}

impl<K, V> Drop for Waiters<K, V> {
    fn drop(&mut self) {
        self.wake(|| Outcome::Failed);
    }
}

/// The callers who waited for a loader that has given up, and the flight if it has no other loader.
type Abandoned<K, V> = (Waiters<K, V>, Option<Flight<K, V>>);

/// The loads whose result may still be cached. Writing or removing a key ends its flight, so a
/// slow load cannot bring back an older value.
pub(crate) struct Flights<K, V> {
    flights: HashTable<Flight<K, V>>,
    last_serial: u64,
}

impl<K, V> Default for Flights<K, V> {
    fn default() -> Self {
        Self { flights: HashTable::new(), last_serial: 0 }
    }
}

impl<K, V> Flights<K, V> {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Flight<K, V>> {
        self.flights.iter()
    }

    #[inline]
    pub(crate) fn find<Q>(&mut self, hash: KeyHash, key: &Q) -> Option<&mut Flight<K, V>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        if self.flights.is_empty() {
            return None;
        }
        self.flights.find_mut(hash.spread(), |flight| flight.key.borrow() == key)
    }

    /// Starts the flight of a key that has none.
    pub(crate) fn start(&mut self, hash: KeyHash, key: K, thread: Option<ThreadId>) -> FlightId {
        self.last_serial += 1;
        let flight_id = FlightId { hash, serial: self.last_serial };
        let flight = Flight {
            key,
            flight_id,
            thread,
            takeovers: 0,
            loaders: 1,
            waiters: Waiters(Vec::new()),
        };
        self.flights.insert_unique(hash.spread(), flight, |flight| flight.flight_id.hash.spread());
        flight_id
    }

    /// `None` if the flight has ended already.
    pub(crate) fn end(&mut self, flight_id: FlightId) -> Option<Flight<K, V>> {
        let entry = self
            .flights
            .find_entry(flight_id.hash.spread(), |flight| flight.flight_id == flight_id);
        Some(entry.ok()?.remove().0)
    }

    /// Notes that a loader has given up. Drop the result outside the lock.
    pub(crate) fn leave(&mut self, flight_id: FlightId) -> Option<Abandoned<K, V>> {
        let mut entry = self
            .flights
            .find_entry(flight_id.hash.spread(), |it| it.flight_id == flight_id)
            .ok()?;
        let flight = entry.get_mut();
        flight.loaders -= 1;
        let waiters = Waiters(std::mem::take(&mut flight.waiters.0));
        Some((waiters, (flight.loaders == 0).then(|| entry.remove().0)))
    }

    pub(crate) fn end_all(&mut self) -> HashTable<Flight<K, V>> {
        std::mem::take(&mut self.flights)
    }
}
