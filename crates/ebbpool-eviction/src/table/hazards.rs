//! Hazard pointers: pins that write nothing that other threads read.
//!
//! Counting pins in a hot block's word would pass its cache line from core to core. Once a block
//! is *shared*, a reader instead writes the block's id into a hazard pointer in its own record.
//! Whoever wants the block gone turns the hazard pointers that name it into counted pins.
//!
//! | Reader | Holder of the cache's lock |
//! | --- | --- |
//! | 1. Sets a hazard pointer | 1. Marks the block as not shared |
//! | 2. Checks that the block is still shared | 2. Looks for the block in every record |
//!
//! The steps are sequentially consistent, so at least one side sees the other's first.

use ebbpool_sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use ebbpool_sync::atomic::{AtomicU32, AtomicUsize, fence};
use ebbpool_sync::{CachePadded, IS_MODEL, model_seq_cst};

use super::Header;
use crate::BlockId;

/// More threads than this share records, which is slower but as safe.
const RECORDS: usize = if IS_MODEL { 2 } else { 64 };
const POINTERS_PER_RECORD: usize = if IS_MODEL { 2 } else { 16 };
/// With more records in use than this, only some batches of hits share a block.
const RECORDS_PER_BATCH: u64 = 8;

const CLEAR: u32 = u32::MAX;
/// The reader has been given a pin in its block's word.
const COUNTED: u32 = u32::MAX - 1;

/// `CLEAR`, `COUNTED`, or the id of the block that a reader is using.
pub(super) struct HazardPointer(AtomicU32);

impl HazardPointer {
    /// Returns whether the reader now has a counted pin to drop.
    #[inline]
    pub(super) fn clear(&self) -> bool {
        // AcqRel: our reads happen before the block is frozen, and a pin is counted before we
        // drop it. Both pair with `count_pins`.
        self.0.swap(CLEAR, AcqRel) == COUNTED
    }
}

/// Which record of hazard pointers a thread uses.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RecordId(u8);

pub(crate) struct Hazards {
    records: Box<[CachePadded<[HazardPointer; POINTERS_PER_RECORD]>; RECORDS]>,
    readers: AtomicUsize,
}

impl Hazards {
    pub(super) fn new() -> Self {
        let record = |_| std::array::from_fn(|_| HazardPointer(AtomicU32::new(CLEAR))).into();
        Self { records: Box::new(std::array::from_fn(record)), readers: AtomicUsize::new(0) }
    }

    /// Gives a record to a thread that has not read before.
    pub(crate) fn register(&self) -> RecordId {
        // SeqCst: this is part of the reader's first step.
        RecordId((self.readers.fetch_add(1, SeqCst) % RECORDS) as u8)
    }

    /// Whether a thread should share the block of the last hit in its `batch`.
    ///
    /// So the blocks that are shared are the hot ones, and looking through the records costs a few
    /// loads a batch at worst. One reader alone has nobody to take cache lines from.
    pub(crate) fn is_worth_sharing(&self, batch: u64) -> bool {
        let records = self.records_in_use() as u64;
        IS_MODEL || (records > 1 && batch.is_multiple_of(records.div_ceil(RECORDS_PER_BATCH)))
    }

    /// `None` if the record's pointer for this block is in use.
    #[inline]
    pub(super) fn protect(
        &self,
        RecordId(record): RecordId,
        id: BlockId,
    ) -> Option<&HazardPointer> {
        let hazard = self.pointer(record.into(), id);
        hazard.0.compare_exchange(CLEAR, id.into(), SeqCst, Relaxed).ok()?;
        model_seq_cst();
        Some(hazard)
    }

    /// Counts in `header` every pointer that names the block, which the caller has just unshared.
    #[cold]
    pub(super) fn count_pins(&self, id: BlockId, header: &Header) {
        fence(SeqCst);
        for record in 0..self.records_in_use() {
            let HazardPointer(hazard) = self.pointer(record, id);
            if hazard.load(Acquire) == u32::from(id) {
                // The pin first: the reader may drop it as soon as the pointer says so.
                header.pin_again();
                if hazard.compare_exchange(id.into(), COUNTED, AcqRel, Acquire).is_err() {
                    header.unpin();
                }
            }
        }
    }

    /// How many threads have registered.
    #[inline]
    pub(crate) fn readers(&self) -> usize {
        self.readers.load(Relaxed)
    }

    fn records_in_use(&self) -> usize {
        self.readers().min(RECORDS)
    }

    #[inline]
    fn pointer(&self, record: usize, id: BlockId) -> &HazardPointer {
        &self.records[record % RECORDS][id.index() % POINTERS_PER_RECORD]
    }
}
