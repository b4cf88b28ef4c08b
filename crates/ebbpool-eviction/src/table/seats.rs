//! Pins that write nothing that other threads read.
//!
//! Counting pins in a hot block's word would pass its cache line from core to core. Once a block
//! is *shared*, a reader instead writes the block's id into a seat in a row of its own, as with a
//! hazard pointer. Whoever wants the block gone turns the seats that name it into counted pins.
//!
//! | Reader | Holder of the cache's lock |
//! | --- | --- |
//! | 1. Takes a seat | 1. Marks the block as not shared |
//! | 2. Checks that the block is still shared | 2. Looks at the seat in every row |
//!
//! The steps are sequentially consistent, so at least one side sees the other's first.

use std::sync::atomic::AtomicUsize;

use ebbpool_sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use ebbpool_sync::atomic::{AtomicU32, fence};
use ebbpool_sync::{CachePadded, IS_MODEL, model_seq_cst};

use super::Header;
use crate::BlockId;

/// More threads than this share rows, which is slower but as safe.
const ROWS: usize = if IS_MODEL { 1 } else { 64 };
const SEATS_PER_ROW: usize = if IS_MODEL { 2 } else { 16 };
/// With more rows in use than this, only some batches of hits share a block.
const ROWS_PER_BATCH: u64 = 8;

const VACANT: u32 = u32::MAX;
/// The occupant has been given a pin in its block's word.
const COUNTED: u32 = u32::MAX - 1;

/// `VACANT`, `COUNTED`, or the id of the block that the occupant reads.
pub(super) struct Seat(AtomicU32);

impl Seat {
    /// Returns whether the occupant now has a counted pin to drop.
    #[inline]
    pub(super) fn leave(&self) -> bool {
        // AcqRel: our reads happen before the block is claimed, and a pin is counted before we
        // drop it. Both pair with `count_pins`.
        self.0.swap(VACANT, AcqRel) == COUNTED
    }
}

/// Which row a thread uses.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Row(u8);

pub(crate) struct Seats {
    rows: Box<[CachePadded<[Seat; SEATS_PER_ROW]>; ROWS]>,
    readers: AtomicUsize,
}

impl Seats {
    pub(super) fn new() -> Self {
        let row = |_| CachePadded::new(std::array::from_fn(|_| Seat(AtomicU32::new(VACANT))));
        Self { rows: Box::new(std::array::from_fn(row)), readers: AtomicUsize::new(0) }
    }

    /// Gives a row to a thread that has not read before.
    pub(crate) fn admit(&self) -> Row {
        // SeqCst: this is part of the reader's first step.
        Row((self.readers.fetch_add(1, SeqCst) % ROWS) as u8)
    }

    /// Whether a thread should share the block of the last hit in its `batch`.
    ///
    /// So the blocks that are shared are the hot ones, and looking through the rows costs a few
    /// loads a batch at worst. One reader alone has nobody to take cache lines from.
    pub(crate) fn is_worth_sharing(&self, batch: u64) -> bool {
        let rows = self.rows_in_use() as u64;
        IS_MODEL || (rows > 1 && batch.is_multiple_of(rows.div_ceil(ROWS_PER_BATCH)))
    }

    /// `None` if the row's seat for this block is occupied.
    #[inline]
    pub(super) fn take(&self, Row(row): Row, id: BlockId) -> Option<&Seat> {
        let seat = self.seat(row.into(), id);
        seat.0.compare_exchange(VACANT, id.into(), SeqCst, Relaxed).ok()?;
        model_seq_cst();
        Some(seat)
    }

    /// Counts in `header` every seat that names the block, which the caller has just unshared.
    #[cold]
    pub(super) fn count_pins(&self, id: BlockId, header: &Header) {
        fence(SeqCst);
        for row in 0..self.rows_in_use() {
            let Seat(seat) = self.seat(row, id);
            if seat.load(Acquire) == u32::from(id) {
                // The pin first: the occupant may drop it as soon as the seat says so.
                header.pin_again();
                if seat.compare_exchange(id.into(), COUNTED, AcqRel, Acquire).is_err() {
                    header.unpin();
                }
            }
        }
    }

    /// How many threads have been admitted.
    #[inline]
    pub(crate) fn readers(&self) -> usize {
        self.readers.load(Relaxed)
    }

    fn rows_in_use(&self) -> usize {
        self.readers().min(ROWS)
    }

    #[inline]
    fn seat(&self, row: usize, id: BlockId) -> &Seat {
        &self.rows[row % ROWS][id.index() % SEATS_PER_ROW]
    }
}
