//! From one of DataFusion's consumers to the reservation that stands for it.

use ebbpool::Reservation;
use ebbpool_sync::{BiasedLock, CachePadded};
use foldhash::HashMap;

/// Consumers have consecutive ids, so those of one query seldom share a stripe.
const STRIPES: usize = 64;

/// Reservations by consumer id.
///
/// An operator runs on one thread for long stretches, in which its stripe costs it no atomic
/// read-modify-write. The `adapter` benchmark measures that, and the saved look-up.
pub(crate) struct Consumers([CachePadded<BiasedLock<Stripe>>; STRIPES]);

#[derive(Default)]
struct Stripe {
    /// Usually the only one, and found without hashing.
    first: Option<(usize, Reservation)>,
    others: HashMap<usize, Reservation>,
}

impl Consumers {
    pub(crate) fn new() -> Self {
        Self(std::array::from_fn(|_| CachePadded::default()))
    }

    /// Passes the consumer's reservation to `call`. If it has none yet, `open` makes one.
    #[inline]
    pub(crate) fn with<T>(
        &self,
        id: usize,
        open: impl FnOnce() -> Reservation,
        call: impl FnOnce(&mut Reservation) -> T,
    ) -> T {
        self.0[id % STRIPES].with(|stripe| {
            call(match &mut stripe.first {
                Some((first, reservation)) if *first == id => reservation,
                _ => stripe.find_or_add(id, open),
            })
        })
    }

    pub(crate) fn remove(&self, id: usize) -> Option<Reservation> {
        self.0[id % STRIPES].with(|stripe| {
            let first = stripe.first.take_if(|(first, _)| *first == id);
            first.map(|(_, reservation)| reservation).or_else(|| stripe.others.remove(&id))
        })
    }
}

impl Stripe {
    /// For a consumer that is not `first`. It becomes that if the place is free.
    #[cold]
    fn find_or_add(&mut self, id: usize, open: impl FnOnce() -> Reservation) -> &mut Reservation {
        if self.first.is_some() {
            return self.others.entry(id).or_insert_with(open);
        }
        &mut self.first.insert((id, self.others.remove(&id).unwrap_or_else(open))).1
    }
}
