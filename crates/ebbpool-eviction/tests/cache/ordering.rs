//! Removals against writes that are under way.

use ebbpool_eviction::StorageLevel::{DiskOnly, MemoryAndDisk, MemoryOnly};
use ebbpool_eviction::{Cache, Handle, Lru, RawBytes, Removal};

use crate::support::{Budget, Bytes, Calling, Gate, disk, fill, resident};

fn tiered(budget: &Budget) -> Bytes {
    Cache::builder(budget, Lru::default()).datasets(|_| Some(7)).disk(disk(), RawBytes).build()
}

fn first_byte(cache: &Bytes, key: u32) -> Option<u8> {
    Some(cache.fetch_parts(&key)?.next()?.unwrap()[0])
}

#[test]
fn an_unroll_that_a_removal_or_a_later_write_overtakes_is_not_stored() {
    let changes: [(fn(&Bytes), _); 9] = [
        (|cache| _ = cache.remove(&1), None),
        (Cache::clear, None),
        (|cache| cache.retain(|key, _| *key != 1), None),
        (|cache| cache.remove_dataset(7), None),
        (|cache| cache.insert_weighted(1, vec![2], 1).unwrap(), Some(2)),
        (|cache| cache.unroll(1, [2]).unwrap(), Some(2)),
        (|cache| drop(cache.get_or_load_weighted(1, 1, || Ok::<_, ()>(vec![2])).unwrap()), Some(2)),
        (|cache| _ = cache.remove(&2), Some(1)),
        (|cache| assert_eq!(cache.try_remove(&1), Removal::Absent), Some(1)),
    ];
    for (index, (change, expected)) in changes.into_iter().enumerate() {
        for (level, items) in [(MemoryOnly, 10), (MemoryAndDisk, 9 << 20), (DiskOnly, 10)] {
            let budget = Budget::new(if items == 10 { 8 << 20 } else { 50_000 });
            let cache = tiered(&budget).with_level(level);
            let source = (0..items.min(60_000)).map(|item| {
                (
                    if item == 5 {
                        change(&cache)
                    },
                    1,
                )
                    .1
            });
            cache.unroll(1, source).unwrap();
            assert_eq!(first_byte(&cache, 1), expected, "change {index}, {level:?}");
        }
    }
}

#[test]
fn of_two_reservations_the_later_wins_and_each_can_be_used_again() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru();
    for order in [[0, 1], [1, 0]] {
        let mut reservations = [cache.reserve(1), cache.reserve(1)];
        order.iter().for_each(|&which| reservations[which].commit(vec![which as u8], 10).unwrap());
        assert_eq!((first_byte(&cache, 1), budget.storage()), (Some(1), 10));
        reservations[order[1]].commit(vec![9], 10).unwrap();
        assert_eq!(first_byte(&cache, 1), Some(9));
    }
}

#[test]
fn a_write_that_retain_cancels_takes_the_older_value_with_it_and_leaves_a_newer_one() {
    let levels = [MemoryOnly, DiskOnly];
    for (old, new) in levels.into_iter().flat_map(|old| levels.map(|new| (old, new))) {
        for newer in [None, Some(3)] {
            let budget = Budget::new(8 << 20);
            let cache = tiered(&budget);
            cache.with_level(old).insert(1, vec![1]).unwrap();
            let source = [2].into_iter().inspect(|_| {
                // Writes are judged before values.
                let mut is_value = false;
                cache.retain(|_, _| std::mem::replace(&mut is_value, true));
                assert_eq!(first_byte(&cache, 1), Some(1));
                newer.inspect(|&byte| cache.insert(1, vec![byte]).unwrap());
            });
            cache.with_level(new).unroll(1, source).unwrap();
            assert_eq!(first_byte(&cache, 1), newer, "{old:?}, then {new:?}");
        }
    }
}

#[test]
fn a_commit_that_a_running_clear_cancels_takes_the_older_value_with_it() {
    let (budget, gate) = (Budget::new(5000), Gate::new());
    let in_listener = gate.clone();
    let cache: Bytes =
        Cache::builder(&budget, Lru::default()).listener(move |_| in_listener.pass()).build();
    fill(&cache, 0..3000, 1);
    let mut reservation = cache.reserve(2999);
    let commit = || {
        assert!(cache.contains(&2999), "the clear has not got that far");
        reservation.commit(vec![2], 1).unwrap();
        assert!(!cache.contains(&2999));
    };
    gate.hold(|| cache.clear(), commit);
}

#[test]
fn a_commit_that_is_refused_does_not_cancel_an_earlier_one() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru();
    fill(&cache, [1], 10);
    let (mut earlier, mut later) = (cache.reserve(1), cache.reserve(1));
    later.commit(vec![3], 1001).unwrap_err();
    earlier.commit(vec![2], 10).unwrap();
    assert_eq!(first_byte(&cache, 1), Some(2));
}

#[test]
fn a_fetch_that_outlasts_a_retain_does_not_bring_back_what_that_removed() {
    let (budget, reading, judging) = (Budget::new(1000), Gate::new(), Gate::new());
    let in_codec = reading.clone();
    let codec = Calling(move || in_codec.pass());
    let cache: Bytes = Cache::builder(&budget, Lru::default()).disk(disk(), codec).build();
    fill(&cache, [1], 100);
    budget.squeeze(1000);
    let reject = |_: &u32, _: Option<&Vec<u8>>| (judging.pass(), false).1;
    std::thread::scope(|scope| {
        judging.hold(
            || cache.retain(reject),
            || {
                reading.close();
                scope.spawn(|| drop(cache.fetch(&1).unwrap()));
                reading.meet();
            },
        );
        reading.meet();
    });
    assert!(!cache.contains(&1));
}

#[test]
fn retain_removes_only_the_value_that_it_judged() {
    for old in [MemoryOnly, DiskOnly] {
        for new in [MemoryOnly, DiskOnly] {
            let budget = Budget::new(1000);
            let cache = tiered(&budget);
            cache.with_level(old).insert(1, vec![1]).unwrap();
            let mut is_replaced = false;
            cache.retain(|_, _| {
                cache.with_level(new).insert(1, vec![2]).unwrap();
                std::mem::replace(&mut is_replaced, true)
            });
            assert_eq!(first_byte(&cache, 1), Some(2), "{old:?}, then {new:?}");
        }
    }
}

#[test]
fn retain_judges_each_value_once_although_it_is_read_back_meanwhile() {
    let budget = Budget::new(1000);
    let cache = tiered(&budget);
    fill(&cache, 0..3, 100);
    budget.squeeze(1000);
    drop(cache.fetch(&0).unwrap());
    let mut judged = Vec::new();
    cache.retain(|&key, _| {
        assert!(cache.fetch(&2).unwrap().is_some() || judged.contains(&2));
        judged.push(key);
        false
    });
    judged.sort_unstable();
    assert_eq!((judged, cache.len(), cache.stats().disk_blocks), (vec![0, 1, 2], 0, 0));
}

#[test]
fn a_clear_lets_others_in_keeps_what_they_store_and_lets_nothing_escape_to_disk() {
    let budget = Budget::new(5000);
    let pool = budget.clone();
    let cache: Bytes = Cache::builder(&budget, Lru::default())
        .disk(disk(), RawBytes)
        .listener(move |notice| {
            if *notice.key == 0 {
                assert!(notice.cache.get(&4999).is_some(), "the clear has not got that far");
                pool.task("task").reservation("work").grow(100).unwrap();
                fill(notice.cache, 4990..5000, 1);
            }
        })
        .build();
    fill(&cache, 0..5000, 1);
    cache.clear();
    assert!((0..5000).filter(|key| cache.contains(key)).eq(4990..5000));
}

#[test]
fn iterating_is_no_use_and_meets_each_block_that_stays_once() {
    let budget = Budget::new(3000);
    let cache: Bytes = budget.lru();
    fill(&cache, 0..3000, 1);
    let mut seen = Vec::new();
    for block in &cache {
        seen.push(*Handle::key(&block));
        if seen.len() == 1000 {
            (0..2000).for_each(|key| assert!(cache.remove(&key)));
        }
    }
    seen.sort_unstable();
    assert!(seen.into_iter().eq((0..1000).chain(2000..3000)));
    assert_eq!((cache.iter().count(), cache.stats().hits), (1000, 0));
    budget.squeeze(2500);
    assert!(resident(&cache, 0..3000).into_iter().eq(2500..3000));
}
