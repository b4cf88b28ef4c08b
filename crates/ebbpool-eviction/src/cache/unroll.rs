//! Storing a block that arrives as a stream of items.

use std::convert::Infallible;
use std::error::Error;
use std::fmt;

use super::leftover::{Backlog, Leftover, SLACK};
use crate::error::as_error;
use crate::tier::Part;
use crate::weigh::total_bytes;
use crate::{Cache, CacheError, Key, StorageLevel, UnrollReservation, Weigh};

/// Spark's `spark.storage.unrollMemoryThreshold`.
const FIRST_RESERVATION: u64 = 1 << 20;
/// Spark's `spark.storage.unrollMemoryCheckPeriod`.
const CHECK_PERIOD: usize = 16;
/// The parts of a streamed block are half as large as its reservation, within these bounds.
const SMALLEST_PART: u64 = 4 << 10;
const LARGEST_PART: u64 = 1 << 20;
/// A part is at most this share of the pool's storage too, since its encoding is not charged.
const PART_SHARE: u64 = 64;

/// Why [`Cache::unroll`] stored nothing.
pub enum UnrollError<K, T, I: Iterator, E = Infallible> {
    /// The block does not fit in memory, and the disk may not or cannot take it. Here are all its
    /// items; [`Leftover::error`] says why.
    TooLarge(Box<Leftover<K, T, I>>),
    /// Storing the block failed, and so did reading back the items that had been written. They are
    /// lost.
    Disk(CacheError),
    /// The source failed.
    Source(E),
}

impl<K: Key, T: Weigh + Send + Sync + 'static> Cache<K, Vec<T>> {
    /// Stores `items` as one block, without knowing how many there are and without holding more of
    /// them than the budget has room for.
    ///
    /// As in Spark, it reserves 1 MiB, checks every 16 items, grows to one and a half times the
    /// size so far, and settles to the exact size. Unlike Spark, it also reserves for an item that
    /// outgrows the reservation between checks, and it goes on if only the surplus is refused.
    ///
    /// If the key is removed or written meanwhile, the items may be stale, and are not stored.
    ///
    /// A block that does not fit is streamed to disk if its level allows. Read one that is larger
    /// than memory with [`fetch_parts`](Self::fetch_parts).
    ///
    /// ```
    /// # use ebbpool_eviction::{Cache, Lru, UnrollError};
    /// # let pool = ebbpool_pool::Pool::new(1000)?;
    /// let cache = Cache::new(&pool, Lru::default());
    /// cache.unroll("few", 0..100_u32)?;
    ///
    /// let Err(UnrollError::TooLarge(rows)) = cache.unroll("many", 0..10_000) else { panic!() };
    /// assert!(rows.eq(0..10_000));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// See [`UnrollError`]. No part of the block is visible afterwards.
    pub fn unroll<I: IntoIterator<Item = T>>(
        &self,
        key: K,
        items: I,
    ) -> Result<(), UnrollError<K, T, I::IntoIter>> {
        self.unroll_from(key, items.into_iter(), Ok, |item| item)
    }

    /// As [`unroll`](Self::unroll), from a source that can fail.
    ///
    /// # Errors
    ///
    /// As [`unroll`](Self::unroll), or the source's first error.
    pub fn try_unroll<E, I: IntoIterator<Item = Result<T, E>>>(
        &self,
        key: K,
        items: I,
    ) -> Result<(), UnrollError<K, T, I::IntoIter, E>> {
        self.unroll_from(key, items.into_iter(), |item| item, Ok)
    }

    fn unroll_from<E, I: Iterator>(
        &self,
        key: K,
        source: I,
        unwrap: impl Fn(I::Item) -> Result<T, E> + Copy,
        wrap: fn(T) -> I::Item,
    ) -> Result<(), UnrollError<K, T, I, E>> {
        let mut rest = source.fuse();
        self.store.pay_footprint(&key);
        let mut buffer = Buffer::new(self.reserve(key));
        let outcome = match self.terms.level {
            StorageLevel::DiskOnly => None,
            _ => Some(buffer.fill(rest.by_ref().map(unwrap)).map_err(UnrollError::Source)?),
        };
        let Buffer { mut items, mut reservation, bytes, .. } = buffer;
        let mut written = Vec::new();
        let (unwritten, error) = match outcome {
            Some(Ok(())) => {
                items.shrink_to_fit();
                let Err(refused) = reservation.commit(items, bytes) else { return Ok(()) };
                (Backlog::new(refused.value), refused.error)
            }
            Some(Err(error)) if self.terms.level == StorageLevel::MemoryOnly => {
                (Backlog::new(items), error.into())
            }
            _ => {
                let (mut read, source) = (Backlog::new(items), rest.by_ref().map(unwrap));
                let outcome = stream(&mut reservation, &mut written, &mut read, source);
                let Err(error) = outcome.map_err(UnrollError::Source)? else { return Ok(()) };
                (read, error)
            }
        };
        Err(match Leftover::new((written, unwritten, rest), reservation, wrap, error) {
            Ok(leftover) => UnrollError::TooLarge(Box::new(leftover)),
            Err(error) => UnrollError::Disk(error),
        })
    }
}

/// The items so far, and the room that they take.
struct Buffer<K, T> {
    items: Vec<T>,
    reservation: UnrollReservation<K, Vec<T>>,
    /// What they would be charged as a block.
    bytes: u64,
    /// The size at which the next check grows the reservation.
    threshold: u64,
}

impl<K: Key, T: Weigh + Send + Sync + 'static> Buffer<K, T> {
    fn new(reservation: UnrollReservation<K, Vec<T>>) -> Self {
        let bytes = reservation.cache.own_overhead(&reservation.key);
        let mut buffer = Self { items: Vec::new(), reservation, bytes, threshold: 0 };
        buffer.reserve_ahead(FIRST_RESERVATION);
        buffer
    }

    /// Reads until the source ends or fails, or an item does not fit. That item is kept too.
    fn fill<E>(
        &mut self,
        source: impl Iterator<Item = Result<T, E>>,
    ) -> Result<Result<(), ebbpool_pool::Error>, E> {
        for item in source {
            let item = item?;
            self.bytes = self.bytes.saturating_add(total_bytes(&item));
            self.push(item);
            if self.items.len().is_multiple_of(CHECK_PERIOD) && self.bytes >= self.threshold {
                self.reserve_ahead(self.bytes.saturating_add(self.bytes / 2));
            }
            if self.bytes > self.reservation.size()
                && let Err(error) = self.reserve_enough()
            {
                return Ok(Err(error));
            }
        }
        Ok(Ok(()))
    }

    /// Grows the list no further than the reservation covers. Doubling it could leave as much
    /// uncharged as is charged.
    fn push(&mut self, item: T) {
        let count = self.items.len();
        if count == self.items.capacity() {
            let bytes_per_item = self.bytes / (count as u64 + 1);
            let covered =
                self.reservation.size().saturating_sub(self.bytes) / bytes_per_item.max(1);
            self.items.reserve_exact(1 + (covered.min(count as u64) as usize).max(count / SLACK));
        }
        self.items.push(item);
    }

    /// A refusal does not matter yet: the block may end sooner.
    fn reserve_ahead(&mut self, bytes: u64) {
        self.threshold = bytes;
        _ = self.reservation.grow(bytes.saturating_sub(self.reservation.size()));
    }

    /// Covers the items so far, with a little to spare if possible, so that small items do not
    /// each make a request.
    #[cold]
    fn reserve_enough(&mut self) -> Result<(), ebbpool_pool::Error> {
        let missing = self.bytes - self.reservation.size();
        let mut step = missing.max(self.bytes / 64);
        while step > missing && self.reservation.grow(step).is_err() {
            step /= 8;
        }
        self.reservation.grow(self.bytes.saturating_sub(self.reservation.size()))
    }
}

/// Writes `read` and then `rest` to disk in parts, and makes them the key's block.
///
/// If the disk or the codec fails, every item is in `written`, `read` or `rest`.
fn stream<K: Key, T: Weigh + Send + Sync + 'static, E>(
    reservation: &mut UnrollReservation<K, Vec<T>>,
    written: &mut Vec<Part>,
    read: &mut Backlog<T>,
    mut rest: impl Iterator<Item = Result<T, E>>,
) -> Result<Result<(), CacheError>, E> {
    let UnrollReservation { charge, cache, key, dataset, write } = reservation;
    let store = &*cache.store;
    let tier = match store.tier() {
        Ok(tier) => tier,
        Err(error) => return Ok(Err(error)),
    };
    let hash = store.table.hash(key);
    let _old = store.pin_copy(hash, key);
    let storage = store.pool.layout().storage;
    let wanted = (charge.bytes() / 2).min(storage / PART_SHARE);
    let part_bytes = wanted.clamp(SMALLEST_PART.min(storage / 4), LARGEST_PART);

    // Enough for a part that fails, and for one that is then read back. Streaming goes on without.
    let working_bytes = 2 * part_bytes;
    _ = charge.grow_to(working_bytes, &store.excluding(*dataset, None));

    let mut part = Vec::new();
    let mut bytes = cache.own_overhead(key);
    let mut last = false;
    while !last {
        let item = read.pop().map(Ok).or_else(|| rest.next()).transpose()?;
        last = item.is_none();
        if let Some(item) = item {
            bytes = bytes.saturating_add(total_bytes(&item));
            part.push(item);
        }
        if bytes >= part_bytes || (last && (written.is_empty() || !part.is_empty())) {
            match tier.write_part(&part, std::mem::take(&mut bytes)) {
                Ok(stored) => written.push(stored),
                Err(error) => {
                    read.put_back(part);
                    return Ok(Err(error));
                }
            }
            part.clear();
            charge.shrink_to(read.bytes().saturating_add(working_bytes));
        }
    }
    drop(part);

    let join = |whole: &mut Vec<T>, part: Vec<T>| {
        whole.reserve_exact(part.len());
        whole.extend(part);
    };
    let terms = (cache.terms.level, cache.terms.expiry.start(store.clock()));
    Ok(tier.join_parts((key.clone(), hash), terms, written, join).map(|copy| {
        charge.shrink_to(0);
        store.insert_on_disk(copy, write.precondition());
    }))
}

impl<K, T, I: Iterator, E: fmt::Debug> fmt::Debug for UnrollError<K, T, I, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooLarge(leftover) => f.debug_tuple("TooLarge").field(leftover).finish(),
            Self::Disk(error) => f.debug_tuple("Disk").field(error).finish(),
            Self::Source(error) => f.debug_tuple("Source").field(error).finish(),
        }
    }
}

impl<K, T, I: Iterator, E: fmt::Display> fmt::Display for UnrollError<K, T, I, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooLarge(leftover) => leftover.error().fmt(f),
            Self::Disk(error) => error.fmt(f),
            Self::Source(error) => write!(f, "the block's source failed: {error}"),
        }
    }
}

/// [`source`](Error::source) works as [`LoadError`](crate::LoadError)'s does.
impl<K, T, I: Iterator, E: fmt::Debug + fmt::Display + 'static> Error for UnrollError<K, T, I, E> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self {
            Self::TooLarge(leftover) => Some(leftover.error()),
            Self::Disk(error) => Some(error),
            Self::Source(error) => as_error(error),
        }
    }
}
