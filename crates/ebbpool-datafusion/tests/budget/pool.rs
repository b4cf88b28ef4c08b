use std::sync::Arc;

use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};
use ebbpool::{Lru, MIB};
use ebbpool_datafusion::Budget;

const M: usize = MIB as usize;

fn fixed(pool: &Arc<dyn MemoryPool>, name: &str) -> MemoryReservation {
    MemoryConsumer::new(name).register(pool)
}

fn spillable(pool: &Arc<dyn MemoryPool>, name: &str) -> MemoryReservation {
    MemoryConsumer::new(name).with_can_spill(true).register(pool)
}

#[test]
fn memory_that_cannot_spill_is_limited_only_by_the_budget() -> Result<()> {
    let budget = Budget::new(100 * MIB)?;
    let small = fixed(&budget.memory_pool("small"), "join");
    let large = fixed(&budget.memory_pool("large"), "join");
    small.try_grow(M)?;
    large.try_grow(99 * M)?;
    assert!(large.try_grow(1).is_err());
    assert_eq!(budget.manager().usage().execution, 100 * MIB);
    Ok(())
}

#[test]
fn spillable_memory_leaves_a_quarter_for_the_rest() -> Result<()> {
    let pool = Budget::new(100 * MIB)?.memory_pool("query");
    let sort = spillable(&pool, "sort");
    sort.try_grow(M)?;
    sort.try_grow(74 * M)?;
    assert!(sort.try_grow(M).is_err());
    // An empty reservation has nothing to spill, even if its consumer has.
    let scratch = sort.new_empty();
    scratch.try_grow(5 * M)?;
    fixed(&pool, "merge").try_grow(20 * M)
}

#[test]
fn the_cache_gives_way_to_the_last_byte() -> Result<()> {
    let budget = Budget::new(100 * MIB)?;
    let cache = budget.manager().cache::<u64, ()>(Lru::default());
    (0..100).for_each(|key| cache.insert_weighted(key, (), MIB).unwrap());
    fixed(&budget.memory_pool("query"), "join").try_grow(100 * M)?;
    assert_eq!(budget.manager().usage().storage, 0);
    Ok(())
}

#[test]
fn a_refusal_names_the_asker_and_the_largest_holder() -> Result<()> {
    let budget = Budget::new(100 * MIB)?;
    let holder = fixed(&budget.memory_pool("nightly report"), "HashJoinInput[3]");
    holder.try_grow(90 * M)?;
    let error = fixed(&budget.memory_pool("dashboard"), "TopK[0]").try_grow(20 * M).unwrap_err();
    let DataFusionError::ResourcesExhausted(message) = error else { panic!("{error}") };
    for name in ["nightly report", "HashJoinInput[3]", "dashboard", "TopK[0]"] {
        assert!(message.contains(name), "{name} is not in: {message}");
    }
    Ok(())
}

#[test]
fn grow_runs_into_debt_and_nothing_is_granted_until_it_is_paid() -> Result<()> {
    let budget = Budget::new(100 * MIB)?;
    let pool = budget.memory_pool("query");
    let (debtor, other) = (fixed(&pool, "debtor"), fixed(&pool, "other"));
    debtor.grow(120 * M);
    assert_eq!(pool.reserved(), 120 * M);
    assert!(other.try_grow(1).is_err());
    debtor.shrink(30 * M);
    other.try_grow(10 * M)
}

#[test]
fn an_absurd_request_is_refused() -> Result<()> {
    let reservation = spillable(&Budget::new(MIB)?.memory_pool("query"), "sort");
    reservation.try_grow(1)?;
    reservation.try_grow(0)?;
    assert!(reservation.try_grow(usize::MAX).is_err());
    assert_eq!(reservation.size(), 1);
    Ok(())
}

#[test]
fn parts_of_a_reservation_may_be_freed_on_any_thread() -> Result<()> {
    let budget = Budget::new(100 * MIB)?;
    let pool = budget.memory_pool("query");
    let consumers: Vec<_> = (0..200).map(|_| spillable(&pool, "sort")).collect();
    std::thread::scope(|scope| {
        for seed in 0..4 {
            let consumers = &consumers;
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                for _ in 0..5000 {
                    let part = consumers[random.usize(..consumers.len())].new_empty();
                    part.try_grow(random.usize(1..M)).unwrap();
                    drop(part.split(part.size() / 2));
                }
            });
        }
    });
    assert_eq!((pool.reserved(), budget.manager().usage().execution), (0, 0));
    Ok(())
}

#[test]
fn each_of_many_consumers_keeps_its_own_bytes_as_others_come_and_go() -> Result<()> {
    let budget = Budget::new(100 * MIB)?;
    let pool = budget.memory_pool("query");
    let (mut consumers, mut random) = (Vec::new(), fastrand::Rng::with_seed(1));
    for _ in 0..5000 {
        consumers.push(fixed(&pool, "join"));
        consumers[random.usize(..consumers.len())].try_grow(random.usize(1..1000))?;
        if consumers.len() > 200 {
            consumers.swap_remove(random.usize(..consumers.len()));
        }
        assert_eq!(pool.reserved(), consumers.iter().map(MemoryReservation::size).sum::<usize>());
    }
    let tasks = budget.manager().snapshot().tasks;
    assert_eq!(tasks[0].consumers.len(), consumers.iter().filter(|it| it.size() > 0).count());
    Ok(())
}

#[test]
fn a_listener_may_call_the_pool_that_is_evicting_its_block() -> Result<()> {
    for is_forced in [false, true] {
        let budget = Budget::new(100 * MIB)?;
        let join = Arc::new(fixed(&budget.memory_pool("query"), "join"));
        join.try_grow(M)?;
        let same = Arc::downgrade(&join);
        let cache = budget.manager().cache_builder::<u64, ()>(Lru::default());
        let cache =
            cache.listener(move |_| same.upgrade().iter().for_each(|it| it.shrink(M))).build();
        cache.insert_weighted(0, (), 99 * MIB).unwrap();
        if is_forced {
            join.grow(50 * M)
        } else {
            join.try_grow(50 * M)?
        }
        assert_eq!((cache.len(), budget.manager().usage().execution), (0, 50 * MIB));
    }
    Ok(())
}
