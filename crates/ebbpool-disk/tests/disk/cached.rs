//! Which cached blocks are evicted, and for whom.

use std::io::{ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier};

use ebbpool_disk::{Error, Fault, Operation};

use crate::{Client, builder, noise};

#[test]
fn the_least_recently_used_block_goes_first_whichever_cache_has_it() {
    let disk = builder().quota(400).build().unwrap();
    let [first, second] = [(); 2].map(|()| Client::new(&disk));
    let a = first.fill(0..2, 100);
    let _b = second.fill(2..4, 100);
    assert!(a[0].pin());
    a[0].unpin();
    let _c = second.fill(4..7, 100);
    assert_eq!((first.evicted(), second.evicted()), (vec![1], vec![2, 3]));
    assert_eq!((a[0].read(0).unwrap(), a[1].read(0).unwrap()), (Some(noise(0, 100)), None));
    assert_eq!((disk.used(), disk.cached()), (400, 400));
}

#[test]
fn a_spill_can_take_the_whole_quota_from_the_smallest_blocks() {
    let disk = builder().quota(100_000).build().unwrap();
    let cache = Client::new(&disk);
    let _blocks = cache.fill(0..10_000, 10);
    let mut run = disk.spill();
    run.write_all(&[1; 100_000]).unwrap();
    let _run = run.finish().unwrap();
    assert!(cache.evicted().into_iter().eq(0..10_000));
    assert!(matches!(cache.area.write(&[0], 0), Err(Error::Quota { .. })));
}

#[test]
fn a_write_that_cannot_fit_evicts_nothing() {
    let disk = builder().quota(1000).build().unwrap();
    let cache = Client::new(&disk);
    let (_run, _blocks) = (disk.write(&[0; 500]).unwrap(), cache.fill(0..5, 100));
    assert!(matches!(disk.write(&[0; 501]), Err(Error::Quota { .. })));
    assert!(matches!(cache.area.write(&[0; 501], 9), Err(Error::Quota { .. })));
    assert_eq!((cache.evicted(), disk.cached()), (vec![], 500));
}

#[test]
fn a_pinned_block_goes_only_for_a_spill_and_last() {
    let disk = builder().quota(300).build().unwrap();
    let cache = Client::new(&disk);
    let blocks = cache.fill(0..3, 100);
    assert!(blocks[0].pin());
    assert!(matches!(cache.area.write(&[0; 201], 9), Err(Error::Quota { .. })));
    let _newer = cache.fill(3..5, 100);
    let _run = disk.write(&[0; 201]).unwrap();
    assert_eq!(cache.evicted(), [1, 2, 3, 4, 0]);
    blocks[0].unpin();
    assert!(!blocks[0].pin() && disk.cached() == 0);
}

#[test]
fn a_redundant_block_goes_before_all_but_stale_ones() {
    let disk = builder().quota(300).build().unwrap();
    let cache = Client::new(&disk);
    let blocks = cache.fill(0..3, 100);
    blocks[2].set_redundant(true);
    let newest = cache.fill(3..4, 100);
    assert_eq!(cache.evicted(), [2]);

    (0..30).for_each(|_| blocks[1].set_redundant(false));
    newest[0].set_redundant(true);
    let _block = cache.fill(4..5, 100);
    assert_eq!(cache.evicted(), [0]);
}

#[test]
fn the_parts_of_a_block_are_safe_until_joined_and_then_go_together() {
    let disk = builder().quota(300).build().unwrap();
    let cache = Client::new(&disk);
    let mut parts = [1, 2, 3].map(|n| cache.area.write_part(&[n; 100]).unwrap()).into();
    assert!(matches!(cache.area.write(&[0], 0), Err(Error::Quota { .. })));
    let block = cache.area.join(&mut parts, 7).unwrap();
    assert_eq!(block.read(1).unwrap().unwrap(), [2; 100]);
    let _run = disk.write(&[0]).unwrap();
    assert_eq!((cache.evicted(), block.read(2).unwrap(), disk.used()), (vec![7], None, 1));
}

#[test]
fn a_spill_passes_the_quota_only_by_the_parts_that_it_cannot_evict() {
    let disk = builder().quota(300).build().unwrap();
    let cache = Client::new(&disk);
    let (_block, mut parts) =
        (cache.fill(0..1, 100), vec![cache.area.write_part(&[1; 200]).unwrap()]);
    let _first = disk.write(&[0; 100]).unwrap();
    assert_eq!((cache.evicted(), disk.used()), (vec![0], 300));
    let _second = disk.write(&[0; 200]).unwrap();
    assert!(matches!(disk.write(&[0]), Err(Error::Quota { .. })));
    assert!(matches!(cache.area.write_part(&[0]), Err(Error::Quota { .. })));
    assert!(matches!(cache.area.join(&mut parts, 7), Err(Error::Quota { .. })));
    assert_eq!(parts.pop().unwrap().read().unwrap(), [1; 200]);
    assert_eq!(disk.used(), 300);
    assert!(matches!(disk.write(&[0]), Err(Error::Quota { .. })));
}

#[test]
fn an_area_can_evict_its_own_blocks() {
    let disk = builder().build().unwrap();
    let [other, own] = [(); 2].map(|()| Client::new(&disk));
    let (_others, blocks) = (other.fill(0..2, 100), own.fill(2..5, 100));
    assert!(blocks[0].pin());
    assert!(std::iter::from_fn(|| own.area.evict_one()).eq([3, 4]));
    assert_eq!((own.evicted(), disk.used()), (vec![], 300));
}

/// A hook that holds the next `operation` between two meetings at the barrier, once armed.
fn stall(operation: Operation) -> (ebbpool_disk::DiskBuilder, Arc<(AtomicBool, Barrier)>) {
    let gate = Arc::new((AtomicBool::new(false), Barrier::new(2)));
    let in_hook = Arc::clone(&gate);
    let hook = move |seen| {
        if seen == operation && in_hook.0.swap(false, SeqCst) {
            in_hook.1.wait();
            in_hook.1.wait();
        }
        None
    };
    (builder().quota(100).faults(hook), gate)
}

#[test]
fn a_reader_that_a_spill_overtakes_sees_a_miss_and_holds_up_nobody() {
    let (builder, gate) = stall(Operation::Read);
    let disk = builder.build().unwrap();
    let block = Client::new(&disk).fill(0..1, 100).remove(0);
    gate.0.store(true, SeqCst);
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| block.read(0));
        gate.1.wait();
        let run = disk.write(&[9; 100]);
        gate.1.wait();
        assert_eq!(reader.join().unwrap().unwrap(), None);
        assert_eq!(run.unwrap().read().unwrap(), [9; 100]);
    });
}

#[test]
fn a_spill_takes_the_room_of_a_block_that_is_still_being_written() {
    let (builder, gate) = stall(Operation::Write);
    let disk = builder.build().unwrap();
    let cache = Client::new(&disk);
    let _old = cache.fill(0..1, 40);
    gate.0.store(true, SeqCst);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| cache.fill(1..2, 60));
        gate.1.wait();
        let spill = scope.spawn(|| disk.write(&[9; 100]));
        while disk.cached() > 0 && !spill.is_finished() {
            std::thread::yield_now();
        }
        let stolen = cache.area.write(&[0; 40], 2);
        gate.1.wait();
        assert!(matches!(stolen, Err(Error::Quota { .. })), "the room is the spill's");
        spill.join().unwrap().map(drop).unwrap();
        assert!(writer.join().unwrap()[0].is_evicted());
    });
}

#[test]
fn spills_never_fail_beside_busy_caches() {
    const QUOTA: usize = 64_000;
    let disk = builder().quota(QUOTA as u64).build().unwrap();
    std::thread::scope(|scope| {
        for seed in 0..3 {
            let (cache, mut rng) = (Client::new(&disk), fastrand::Rng::with_seed(seed));
            scope.spawn(move || {
                let mut blocks = Vec::new();
                for _ in 0..2000 {
                    let bytes = noise(rng.u64(..), rng.usize(1..4000));
                    blocks.extend(cache.area.write(&bytes, 0).ok().map(|block| (block, bytes)));
                    if let Some((block, bytes)) = rng.choice(&blocks) {
                        assert!(block.read(0).unwrap().is_none_or(|read| read == *bytes));
                    }
                    blocks.retain(|(block, _)| !block.is_evicted());
                }
            });
        }
        for _ in 0..2 {
            scope.spawn(|| {
                for _ in 0..200 {
                    let mut run = disk.spill_with_buffer(4000);
                    run.write_all(&[7; QUOTA / 2]).unwrap();
                    assert_eq!(run.finish().unwrap().len(), QUOTA as u64 / 2);
                }
            });
        }
    });
    assert_eq!(disk.used(), 0);
}

#[test]
fn a_device_that_stays_full_costs_a_spill_every_block_and_a_cache_few() {
    let full = Arc::new(AtomicBool::new(false));
    let in_hook = Arc::clone(&full);
    let hook = move |_| in_hook.load(SeqCst).then_some(Fault::Fail(ErrorKind::StorageFull));
    let disk = builder().faults(hook).build().unwrap();
    let cache = Client::new(&disk);
    let _blocks = cache.fill(0..20, 100);
    full.store(true, SeqCst);
    assert!(matches!(cache.area.write(&[0; 100], 99), Err(Error::Full { .. })));
    assert_eq!(cache.evicted(), [0, 1]);
    assert!(matches!(disk.write(&[0; 100]), Err(Error::Full { .. })));
    assert_eq!(disk.used(), 0);
    full.store(false, SeqCst);
    let _blocks = cache.fill(0..20, 100);
    assert_eq!(disk.cached(), 2000);
}
