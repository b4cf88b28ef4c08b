//! Blocks whose size is not known until their last item.

use std::borrow::Cow;
use std::error::Error;
use std::io::ErrorKind;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use ebbpool_disk::{Disk, Fault, Operation};
use ebbpool_eviction::{Cache, CacheError, Codec, Lru, StorageLevel, UnrollError};
use ebbpool_pool::BoxError;

use crate::support::{Budget, Bytes, disk, fill, resident};

type Row = [u8; 100];
type Rows = Cache<u32, Vec<Row>>;

const MIB: u64 = 1 << 20;

fn rows(count: usize) -> impl Iterator<Item = Row> {
    (0..count).map(|index| [index as u8; 100])
}

struct Flat;

impl Codec<Vec<Row>> for Flat {
    fn encode<'a>(&self, rows: &'a Vec<Row>) -> Result<Cow<'a, [u8]>, BoxError> {
        Ok(rows.as_flattened().into())
    }

    fn decode(&self, bytes: Vec<u8>) -> Result<Vec<Row>, BoxError> {
        Ok(bytes.as_chunks().0.to_vec())
    }
}

fn tiered(budget: &Budget, disk: &Disk) -> Rows {
    Cache::builder(budget, Lru::default()).disk(disk.clone(), Flat).build()
}

#[test]
fn a_reservation_grows_evicts_and_settles_to_the_blocks_size() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru();
    fill(&cache, 0..5, 200);
    for (reserved, weight) in [(300, 100), (100, 300)] {
        let mut reservation = cache.reserve(9);
        reservation.grow(reserved).unwrap();
        assert_eq!((budget.usage().unroll, cache.contains(&9)), (reserved, false));
        reservation.commit(vec![9], weight).unwrap();
        assert_eq!((reservation.size(), budget.usage().unroll), (0, 0));
        assert_eq!((resident(&cache, 0..10), budget.storage()), (vec![2, 3, 4, 9], 600 + weight));
        cache.remove(&9);
    }
}

#[test]
fn a_refused_growth_or_commit_keeps_the_reservation() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru();
    let mut reservation = cache.reserve(1);
    reservation.grow(600).unwrap();
    assert!(reservation.grow(401).is_err() && reservation.grow(u64::MAX).is_err());
    assert_eq!(reservation.commit(vec![1], 1001).unwrap_err().value, [1]);
    assert_eq!((reservation.size(), budget.storage(), cache.len()), (600, 600, 0));
}

#[test]
fn unrolling_reserves_as_spark_does_and_never_less_than_it_holds() {
    let budget = Budget::new(16 * MIB);
    let cache: Rows = budget.lru();
    let size = |count: usize| 100 * count as u64 + Rows::overhead(&1);
    let mut expected = MIB;
    let source = rows(30_000).enumerate().map(|(held, row)| {
        let reserved = budget.usage().unroll;
        assert!(reserved >= size(held));
        if held % 16 == 0 {
            if size(held) >= expected {
                expected = size(held) * 3 / 2;
            }
            assert_eq!(reserved, expected);
        }
        row
    });
    cache.unroll(1, source).unwrap();
    assert_eq!((budget.storage(), budget.usage().unroll), (size(30_000), 0));
    assert!(cache.get(&1).unwrap().iter().copied().eq(rows(30_000)));
}

#[test]
fn a_block_that_fits_exactly_is_stored_although_its_surplus_would_not() {
    for count in [0, 7, 20_000] {
        let budget = Budget::new(100 * count as u64 + Rows::overhead(&1));
        let cache: Rows = budget.lru();
        cache.unroll(1, rows(count)).unwrap();
        assert_eq!(cache.get(&1).unwrap().len(), count);
    }
}

#[test]
fn a_block_that_is_too_large_hands_back_every_item_still_charged() {
    let budget = Budget::new(1000);
    let cache: Rows = budget.lru();
    for taken in [30, 3] {
        let Err(UnrollError::TooLarge(mut leftover)) = cache.unroll(1, rows(30)) else { panic!() };
        assert!(budget.storage() >= 900);
        assert!(leftover.by_ref().take(taken).eq(rows(taken)));
        assert_eq!((budget.storage() > 0, leftover.next().is_some()), (taken < 30, taken < 30));
        drop(leftover);
        assert_eq!((budget.storage(), cache.contains(&1)), (0, false));
    }
}

#[test]
fn each_item_of_a_leftover_makes_room_for_itself() {
    let budget = Budget::new(100_000);
    let cache = budget.lru::<u32, Vec<Vec<u8>>>();
    let refused = cache.unroll(1, (0..200).map(|_| vec![0; 1000])).unwrap_err();
    assert!(refused.source().unwrap().is::<CacheError>());
    let UnrollError::TooLarge(leftover) = refused else { panic!() };
    let mut work = budget.work();
    for row in leftover.take(100) {
        work.try_grow(row.len() as u64).unwrap();
    }
}

#[test]
fn a_source_that_fails_leaves_no_charge_and_no_partial_block() {
    let (budget, disk) = (Budget::new(1000), disk());
    let cache = tiered(&budget, &disk);
    for failing in [5, 25] {
        let source = rows(30).map(|row| if row[0] == failing { Err("broken") } else { Ok(row) });
        assert!(matches!(cache.try_unroll(1, source), Err(UnrollError::Source("broken"))));
        assert_eq!((budget.storage(), disk.used(), cache.contains(&1)), (0, 0, false));
    }
}

#[test]
fn a_block_larger_than_the_budget_streams_to_disk_and_back() {
    for (bytes, count) in [(1000, 30), (3 * MIB, 100_000)] {
        let (budget, disk) = (Budget::new(bytes), disk());
        let cache = tiered(&budget, &disk);
        cache.unroll(1, rows(count)).unwrap();
        assert_eq!((budget.storage(), disk.used()), (0, 100 * count as u64));
        assert!(matches!(cache.fetch(&1), Err(CacheError::Memory(_))));
        let parts = cache.fetch_parts(&1).unwrap();
        assert!(parts.flat_map(|part| part.unwrap().to_vec()).eq(rows(count)));

        budget.resize(20 * MIB).unwrap();
        assert!(cache.fetch(&1).unwrap().unwrap().iter().copied().eq(rows(count)));
        assert_eq!(budget.storage(), 100 * count as u64 + Rows::overhead(&1));
    }
}

#[test]
fn a_disk_only_block_never_takes_more_than_its_first_reservation() {
    let (budget, disk) = (Budget::new(100 * MIB), disk());
    let cache = tiered(&budget, &disk).with_level(StorageLevel::DiskOnly);
    for count in [0, 50_000] {
        cache.unroll(1, rows(count).inspect(|_| assert!(budget.storage() <= MIB))).unwrap();
        assert!(cache.fetch(&1).unwrap().unwrap().iter().copied().eq(rows(count)));
    }
}

#[test]
fn a_full_disk_hands_back_every_item_and_keeps_the_old_value() {
    let budget = Budget::new(1000);
    let disk = Disk::builder(std::env::temp_dir()).quota(2000).build().unwrap();
    let cache = tiered(&budget, &disk);
    cache.with_level(StorageLevel::DiskOnly).unroll(1, rows(2)).unwrap();
    let Err(UnrollError::TooLarge(leftover)) = cache.unroll(1, rows(30)) else { panic!() };
    assert!(matches!(leftover.error(), CacheError::Disk(ebbpool_disk::Error::Quota { .. })));
    assert!(leftover.eq(rows(30)));
    assert_eq!((disk.used(), cache.fetch(&1).unwrap().unwrap().len()), (200, 2));
}

#[test]
fn a_spill_has_the_whole_quota_beside_an_unroll_which_hands_back_every_item() {
    for spill_at in [20, 29, 30] {
        let budget = Budget::new(1000);
        let disk = Disk::builder(std::env::temp_dir()).quota(3000).build().unwrap();
        let cache = tiered(&budget, &disk);
        let (mut items, mut taken, mut run) = (rows(30), 0.., None);
        let source = std::iter::from_fn(|| {
            if taken.next() == Some(spill_at) {
                assert!(disk.used() > 1000);
                run = Some(disk.write(&[0; 3000]).unwrap());
            }
            items.next()
        });
        let Err(UnrollError::TooLarge(leftover)) = cache.unroll(1, source) else { panic!() };
        assert!(leftover.eq(rows(30)));
        assert_eq!((run.unwrap().len(), disk.used(), cache.contains(&1)), (3000, 3000, false));
    }
}

/// [`Flat`], after asking a hook about each encoding.
struct Checked<F>(F);

impl<F: Fn() -> Result<(), BoxError> + Send + Sync + 'static> Codec<Vec<Row>> for Checked<F> {
    fn encode<'a>(&self, rows: &'a Vec<Row>) -> Result<Cow<'a, [u8]>, BoxError> {
        (self.0)().and_then(|()| Flat.encode(rows))
    }

    fn decode(&self, bytes: Vec<u8>) -> Result<Vec<Row>, BoxError> {
        Flat.decode(bytes)
    }
}

#[test]
fn whichever_write_fails_and_however_every_item_comes_back_within_the_budget() {
    const BUDGET: u64 = 40_000;
    let levels = [StorageLevel::MemoryAndDisk, StorageLevel::DiskOnly];
    for (level, failing) in levels.into_iter().flat_map(|l| (0..25).map(move |n| (l, n))) {
        for cause in ["device", "I/O", "codec", "panic"] {
            let writes = Arc::new(AtomicU32::new(0));
            let seen = Arc::clone(&writes);
            let fault = move |operation| {
                let fails = operation == Operation::Write && seen.load(Relaxed) > failing;
                match cause {
                    "device" if fails => Some(Fault::Fail(ErrorKind::StorageFull)),
                    "I/O" if fails => Some(Fault::Fail(ErrorKind::Other)),
                    _ => None,
                }
            };
            let codec = Checked(move || match (writes.fetch_add(1, Relaxed) == failing, cause) {
                (true, "codec") => Err("broken".into()),
                (true, "panic") => std::panic::resume_unwind(Box::new("broken")),
                _ => Ok(()),
            });
            let budget = Budget::new(BUDGET);
            let disk = Disk::builder(std::env::temp_dir()).faults(fault).build().unwrap();
            let cache = Cache::builder(&budget, Lru::default()).disk(disk.clone(), codec).build();

            let outcome = cache.with_level(level).unroll(1, rows(1000));
            let Err(UnrollError::TooLarge(mut leftover)) = outcome else { panic!("{outcome:?}") };
            assert!(budget.storage() >= 1000, "the items in memory are charged");
            assert!(leftover.by_ref().eq(rows(1000)), "{cause} at write {failing}");
            assert_eq!((budget.storage(), disk.used(), cache.contains(&1)), (0, 0, false));
        }
    }
}

#[test]
fn items_that_cannot_be_read_back_are_reported_and_never_skipped() {
    let (budget, unreadable) = (Budget::new(1000), Arc::new(AtomicBool::new(true)));
    let in_hook = Arc::clone(&unreadable);
    let fault = move |operation| {
        let fails = operation == Operation::Read && in_hook.load(Relaxed);
        fails.then_some(Fault::Fail(ErrorKind::Other))
    };
    let disk = Disk::builder(std::env::temp_dir()).quota(2000).faults(fault).build().unwrap();
    let cache = tiered(&budget, &disk);
    assert!(matches!(cache.unroll(1, rows(30)), Err(UnrollError::Disk(CacheError::Disk(_)))));

    unreadable.store(false, Relaxed);
    let Err(UnrollError::TooLarge(mut leftover)) = cache.unroll(1, rows(30)) else { panic!() };
    unreadable.store(true, Relaxed);
    assert!(matches!(leftover.try_next(), Err(CacheError::Disk(_))));
    assert!(std::panic::catch_unwind(AssertUnwindSafe(|| leftover.next())).is_err());
    unreadable.store(false, Relaxed);
    assert!(leftover.eq(rows(30)));
}

#[test]
fn a_block_that_is_being_read_in_parts_goes_only_for_a_spill_and_says_so() {
    let budget = Budget::new(1000);
    let disk = Disk::builder(std::env::temp_dir()).quota(4000).build().unwrap();
    let cache = tiered(&budget, &disk).with_level(StorageLevel::DiskOnly);
    cache.unroll(1, rows(30)).unwrap();
    let mut parts = cache.fetch_parts(&1).unwrap();
    (2..10).for_each(|key| cache.unroll(key, rows(5)).unwrap());
    let _run = disk.write(&[0; 1000]).unwrap();
    assert!(parts.next().unwrap().is_ok());
    let _run = disk.write(&[0]).unwrap();
    assert!(matches!(parts.next(), Some(Err(CacheError::Evicted))));
    assert!(parts.next().is_none() && !cache.contains(&1));
}
