//! Finding everything that the cache has under a key, in order to change it.

use std::borrow::Borrow;
use std::sync::Arc;

use ebbpool_sync::MutexGuard;

use super::lock::Manner;
use super::{EarlierWrites, FlightId, State, Store};
use crate::table::KeyHash;
use crate::tier::DiskCopy;
use crate::{BlockId, Departure};

pub(crate) struct Location<K, V> {
    pub(crate) block: Option<BlockId>,
    pub(crate) copy: Option<Arc<DiskCopy<K, V>>>,
    pub(super) flight: Option<FlightId>,
    pub(crate) pending: Option<EarlierWrites>,
}

/// The cache's lock, and what a key has for as long as that is held.
pub(crate) type Locked<'a, K, V> = (MutexGuard<'a, State<K, V>>, Location<K, V>);

impl<K, V> Location<K, V> {
    pub(crate) fn is_stored(&self) -> bool {
        self.block.is_some() || self.copy.is_some()
    }
}

impl<K, V> Store<K, V> {
    /// Takes the lock and looks `key` up everywhere, after removing its value if that has expired.
    ///
    /// This is the last time that a change runs the key's `Eq`, so a panic there leaves nothing
    /// half done.
    #[inline(always)]
    pub(crate) fn lock_key<Q>(&self, hash: KeyHash, key: &Q, manner: Manner) -> Locked<'_, K, V>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let mut state = self.state.lock_as(manner);
        if state.has_had_expiry {
            state = self.remove_if_expired(state, hash, key);
        }
        let location = self.locate(&mut state, hash, key);
        (state, location)
    }

    /// It may release the lock and take it again.
    #[cold]
    fn remove_if_expired<'a, Q>(
        &'a self,
        mut state: MutexGuard<'a, State<K, V>>,
        hash: KeyHash,
        key: &Q,
    ) -> MutexGuard<'a, State<K, V>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let mut now = None;
        loop {
            let location = self.locate(&mut state, hash, key);
            match (self.lifetime_at(&state, &location), now) {
                (None, _) => return state,
                (Some(lifetime), Some(now)) if lifetime.check(now, false) => return state,
                (Some(_), Some(_)) => {
                    self.remove_located(
                        state,
                        Location { pending: None, ..location },
                        Departure::Expired,
                    );
                }
                (Some(_), None) => {
                    drop(state);
                    now = Some(self.clock().now());
                }
            }
            state = self.state.lock();
        }
    }

    #[inline(always)]
    fn locate<Q>(&self, state: &mut State<K, V>, hash: KeyHash, key: &Q) -> Location<K, V>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        Location {
            block: self.table.find(&state.ids, hash, key),
            copy: state.disk_index.find(hash, key),
            flight: state.flights.find(hash, key).map(|flight| flight.flight_id),
            pending: state.pending.find(hash, key),
        }
    }
}
