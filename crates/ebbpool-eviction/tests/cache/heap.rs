//! The memory that is really allocated, against what is charged.

use ebbpool_eviction::{Cache, UnrollError};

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

#[test]
fn blocks_that_weigh_nothing_do_not_outgrow_the_budget() {
    type Write = fn(&Cache<u32, ()>, u32);
    let writes: [Write; 3] = [
        |cache, key| cache.insert_weighted(key, (), 0).unwrap(),
        |cache, key| drop(cache.get_or_load_weighted(key, 0, || Ok::<_, ()>(())).unwrap()),
        |cache, key| cache.reserve(key).commit((), 0).unwrap(),
    ];
    for write in writes {
        let budget = Budget::new(MIB);
        let cache = budget.lru();
        let (held, _) = allocated(|| (0..30_000).for_each(|key| write(&cache, key)));
        assert!(held as u64 <= MIB * 11 / 10, "{held} B");
    }
}

#[test]
fn an_empty_cache_is_small_even_if_it_was_once_large() {
    let budget = Budget::new(100 * MIB);
    for (blocks, limit) in [(0, 4 << 10), (1, 12 << 10), (20_000, 50 << 10)] {
        let mut kept = None;
        let (held, _) = allocated(|| {
            let cache = kept.insert(budget.lru::<u64, Vec<u8>>());
            (0..blocks).for_each(|key| cache.insert(key, vec![0; 16]).unwrap());
            cache.clear();
        });
        assert!(held <= limit, "{held} B after {blocks} blocks");
    }
}

#[test]
fn the_last_of_several_iterators_returns_the_tables_that_they_kept() {
    let budget = Budget::new(100 * MIB);
    let cache = budget.lru::<u64, u64>();
    let (held, _) = allocated(|| {
        (0..20_000).for_each(|key| cache.insert(key, key).unwrap());
        let first = cache.iter();
        cache.clear();
        let second = cache.iter();
        drop((first, second));
    });
    assert!(held <= 50 << 10, "{held} B");
}
