//! One load per key, and room before the load.

use std::error::Error;
use std::future::pending;
use std::io;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use ebbpool_eviction::{Cache, CacheError, Handle, LoadError, Lru, RawBytes, StorageLevel};
use ebbpool_pool::{BoxError, Pool};
use futures::FutureExt;
use futures::channel::oneshot;
use futures::executor::block_on;
use futures::future::{BoxFuture, join_all};

use crate::support::{Budget, Bytes, Calling, Gate, disk, fill};

type Loaded = Result<Handle<u32, Vec<u8>>, LoadError<Vec<u8>, &'static str>>;

/// Starts an async load, which must not finish yet.
fn started<'a>(
    cache: &'a Bytes,
    (key, weight): (u32, u64),
    loader: impl Future<Output = Result<Vec<u8>, &'static str>> + Send + 'a,
) -> BoxFuture<'a, Loaded> {
    let mut load = cache.get_or_load_weighted_async(key, weight, loader).boxed();
    assert!((&mut load).now_or_never().is_none());
    load
}

fn load(cache: &Bytes, key: u32, byte: u8) -> Loaded {
    cache.get_or_load_weighted(key, 200, || Ok(vec![byte]))
}

#[test]
fn sixteen_threads_share_one_load() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru();
    let loads = AtomicU32::new(0);
    let loader = || {
        // Every caller has missed before the value appears.
        while cache.stats().misses < 16 {
            thread::yield_now();
        }
        Ok::<_, ()>(vec![loads.fetch_add(1, SeqCst) as u8])
    };
    thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| assert_eq!(*cache.get_or_load_weighted(1, 200, loader).unwrap(), [0]));
        }
    });
    assert_eq!((loads.into_inner(), budget.storage()), (1, 200));
    budget.work().try_grow(1000).unwrap();
}

#[test]
fn one_waiter_takes_over_from_a_loader_that_fails_panics_or_is_dropped() {
    for fate in ["fails", "panics", "is dropped"] {
        // There is room for one block only, so the heir needs what the first loader had.
        let budget = Budget::new(200);
        let cache: Bytes = budget.lru();
        let (go, gone) = oneshot::channel::<()>();
        let first = started(&cache, (1, 200), async move {
            gone.await.unwrap();
            assert_eq!(fate, "fails");
            Err("failed")
        });
        let loads = AtomicU32::new(0);
        let heir = || async { Ok(vec![loads.fetch_add(1, SeqCst) as u8]) };
        let waiters: Vec<_> = (0..15).map(|_| started(&cache, (1, 200), heir())).collect();

        go.send(()).unwrap();
        match fate {
            "fails" => assert!(matches!(block_on(first), Err(LoadError::Loader("failed")))),
            "panics" => {
                assert!(block_on(std::panic::AssertUnwindSafe(first).catch_unwind()).is_err())
            }
            _ => drop(first),
        }
        assert_eq!(budget.storage(), 0);
        assert!(block_on(join_all(waiters)).into_iter().all(|block| *block.unwrap() == [0]));
        assert_eq!((loads.into_inner(), budget.storage()), (1, 200), "{fate}");
        budget.work().try_grow(200).unwrap();
    }
}

#[test]
fn a_waiter_takes_over_from_a_stalled_loader_at_the_deadline() {
    let budget = Budget(Pool::builder(1000).deadline(Duration::from_millis(10)).build().unwrap());
    let cache: Bytes = budget.lru();
    let (go, gone) = oneshot::channel();
    let stalled = started(&cache, (1, 200), async { Ok(gone.await.unwrap()) });
    assert_eq!(*load(&cache, 1, 2).unwrap(), [2]);
    go.send(vec![1]).unwrap();
    assert_eq!(*block_on(stalled).unwrap(), [1]);
    assert_eq!((cache.get(&1).unwrap()[0], budget.storage()), (2, 200));
}

#[test]
fn a_load_that_outlasts_the_deadline_is_still_cached_if_it_ends_first() {
    let budget = Budget(Pool::builder(1000).deadline(Duration::from_millis(10)).build().unwrap());
    let cache: Bytes = budget.lru();
    let (go, gone) = oneshot::channel();
    let slow = started(&cache, (1, 200), async { Ok(gone.await.unwrap()) });
    let relief = || {
        go.send(vec![1]).unwrap();
        Ok::<_, ()>(vec![block_on(slow).unwrap()[0] + 1])
    };
    assert_eq!(*cache.get_or_load_weighted(1, 200, relief).unwrap(), [2]);
    assert_eq!((cache.get(&1).unwrap()[0], budget.storage()), (1, 200));
}

#[test]
fn a_waiter_gets_the_block_even_if_it_is_squeezed_before_the_waiter_wakes() {
    let budget = Budget::new(200);
    let cache: Bytes = budget.lru();
    let (go, gone) = oneshot::channel();
    let first = started(&cache, (1, 200), async { Ok(gone.await.unwrap()) });
    let [waiter, cancelled] =
        [(); 2].map(|()| started(&cache, (1, 200), async { Err("loaded twice") }));
    go.send(vec![1]).unwrap();
    drop((block_on(first), cancelled));
    assert!(budget.work().try_grow(200).is_err());
    assert_eq!(*block_on(waiter).unwrap(), [1]);
    budget.work().try_grow(200).unwrap();
}

#[test]
fn declared_loads_evict_first_and_only_as_many_start_as_fit() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru();
    fill(&cache, 100..110, 100);
    let mut admitted: Vec<_> = (0..3).map(|key| started(&cache, (key, 300), pending())).collect();
    assert_eq!((cache.len(), budget.storage()), (1, 1000));
    for key in 3..8 {
        let refused = cache.get_or_load_weighted(key, 300, || Err("the loader ran"));
        assert!(matches!(refused, Err(LoadError::NotLoaded(_))));
    }
    admitted.pop();
    assert_eq!(budget.storage(), 700);
}

#[test]
fn a_value_of_unknown_size_is_weighed_or_handed_back() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru();
    let block = block_on(cache.get_or_load_async(1, async { Ok::<_, ()>(vec![1; 500]) })).unwrap();
    assert_eq!(Handle::weight(&block), 500 + Bytes::overhead(&1));
    let Err(LoadError::NotStored(refused)) = cache.get_or_load(2, || Ok::<_, ()>(vec![2; 500]))
    else {
        panic!("the first block is pinned, so there is no room");
    };
    assert_eq!(refused.value, [2; 500]);
}

#[test]
fn a_load_error_leads_to_its_cause() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru();
    let failed = cache.get_or_load(1, || Err(io::Error::other("lost"))).unwrap_err();
    assert!(failed.source().unwrap().is::<io::Error>());
    let boxed = cache.get_or_load(1, || Err(BoxError::from("lost"))).unwrap_err();
    assert_eq!(boxed.source().unwrap().to_string(), "lost");
    let refused = cache.get_or_load(1, || Ok::<_, String>(vec![0; 1000])).unwrap_err();
    assert!(refused.source().unwrap().is::<CacheError>());
}

#[test]
fn a_load_that_a_write_or_a_removal_overtakes_is_not_cached() {
    let changes: [(fn(&Bytes), _); 4] = [
        (|cache| cache.insert_weighted(1, vec![2], 0).unwrap(), Some(2)),
        (|cache| assert!(!cache.remove(&1)), None),
        (|cache| cache.retain(|_, value| value.is_some()), None),
        (Cache::clear, None),
    ];
    for (change, expected) in changes {
        let (budget, gate) = (Budget::new(1000), Gate::new());
        let cache: Bytes = budget.lru();
        let loader = || Ok::<_, ()>((gate.pass(), vec![1]).1);
        let old =
            gate.hold(|| cache.get_or_load_weighted(1, 200, loader).unwrap(), || change(&cache));
        assert_eq!((old[0], budget.storage()), (1, 200));
        assert_eq!(cache.get(&1).map(|block| block[0]), expected);
    }
}

#[test]
fn a_loader_may_load_other_keys_and_even_its_own() {
    let budget = Budget::new(1000);
    let cache: Bytes = budget.lru();
    let sum = || Ok::<_, ()>(vec![load(&cache, 2, 3).unwrap()[0] + load(&cache, 1, 4).unwrap()[0]]);
    assert_eq!(*cache.get_or_load_weighted(1, 200, sum).unwrap(), [7]);
}

#[test]
fn a_disk_only_load_is_written_once_and_held_only_by_its_handles() {
    let budget = Budget::new(1000);
    let cache: Bytes = Cache::builder(&budget, Lru::default()).disk(disk(), RawBytes).build();
    let cache = cache.with_level(StorageLevel::DiskOnly);
    assert_eq!([1, 2].map(|byte| load(&cache, 1, byte).unwrap()[0]), [1, 1]);
    assert_eq!((budget.storage(), cache.stats().disk_writes), (0, 1));
}

#[test]
fn async_calls_leave_the_disk_to_the_blocking_hook() {
    let hook = |job| thread::spawn(job).join().unwrap();
    let budget = Budget(Pool::builder(200).blocking_hook(hook).build().unwrap());
    let executor = thread::current().id();
    let codec = Calling(move || assert_ne!(thread::current().id(), executor));
    let cache: Bytes = Cache::builder(&budget, Lru::default()).disk(disk(), codec).build();
    for key in [1, 2] {
        let loader = async { Ok::<_, ()>(vec![key as u8]) };
        drop(block_on(cache.get_or_load_weighted_async(key, 200, loader)).unwrap());
    }
    assert_eq!(*block_on(cache.fetch_async(&1)).unwrap().unwrap(), [1]);
    assert_eq!((cache.stats().disk_writes, cache.stats().disk_failures), (2, 0));
}
