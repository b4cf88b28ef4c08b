//! The memory that is really allocated, against what is charged.

use ebbpool_eviction::UnrollError;

use crate::support::Budget;

const MIB: u64 = 1 << 20;

/// The bytes that this thread has allocated and not freed while `work` ran, and their peak.
fn allocated(work: impl FnOnce()) -> (i64, u64) {
    let counts = allocation_counter::measure(work);
    (counts.bytes_current, counts.bytes_max)
}

#[test]
fn a_leftover_frees_plain_items_as_they_are_taken() {
    let budget = Budget::new(8 * MIB);
    let cache = budget.lru::<u32, Vec<u64>>();
    let mut kept = None;
    let (held, _) = allocated(|| {
        let Err(UnrollError::TooLarge(mut rows)) = cache.unroll(1, 0..2 * MIB) else { panic!() };
        assert!(rows.by_ref().take(3 * MIB as usize / 4).eq(0..3 * MIB / 4));
        kept = Some(rows);
    });
    assert!(budget.storage() <= 2 * MIB && held as u64 <= 2 * MIB * 11 / 10, "{held} B");
}
