//! The ends of every range: a result or an error, and never a wrap-around or a leak.

use std::time::Duration;

use ebbpool::*;
use ebbpool_lirs::Lirs;
use futures::executor::block_on;

const TIB: u64 = 1 << 40;

fn managers(budget: u64) -> [MemoryManager; 3] {
    let builder = MemoryManager::builder().budget(budget).off_heap(budget).deadline(Duration::ZERO);
    [
        builder.clone().policy(Unified::default()),
        builder.clone().policy(Elastic::default()),
        builder.policy(Static::new(2, 2, 1)),
    ]
    .map(|builder| builder.build().unwrap())
}

fn every_manager() -> impl Iterator<Item = MemoryManager> {
    [0, 1, MIB, 64 * TIB, MAX_BUDGET].into_iter().flat_map(managers)
}

#[track_caller]
fn assert_empty(pool: &Pool) {
    let usage = pool.usage();
    assert_eq!((usage.execution, usage.storage, usage.debt), (0, 0, 0));
    assert_eq!(usage.free, usage.budget);
    pool.task("last").reservation("all").try_grow(pool.layout().execution).unwrap();
}

struct FreesAll;

impl Spill for FreesAll {
    fn spill(&mut self, memory: &mut Reservation, _: u64) -> Result<(), BoxError> {
        assert!(memory.try_grow(u64::MAX).is_err(), "not even as scratch memory");
        memory.free();
        Ok(())
    }
}

#[test]
fn zero_bytes_always_succeed_and_cost_nothing() {
    for manager in every_manager() {
        let task = block_on(manager.task_builder("task").limit(0).weight(0).admit(0)).unwrap();
        let mut memory = task.reservation("operator");
        memory.try_grow(0).unwrap();
        memory.try_grow_part(0, 0).unwrap();
        memory.grow(0).unwrap();
        memory.force_grow(0).unwrap();
        block_on(memory.grow_async(0)).unwrap();
        assert_eq!(memory.acquire(0).unwrap(), 0);
        assert_eq!(memory.try_acquire(0).unwrap(), 0);
        assert_eq!(block_on(memory.acquire_async(0)).unwrap(), 0);
        memory.shrink(0);
        let part = memory.split(0);
        memory.merge(part);
        drop(task.spillable("sort", FreesAll).grow(0).unwrap());
        Buffer::new(task.reservation("buffer")).reserve(0).unwrap();

        let cache = manager.cache::<u8, ()>(Lirs::default());
        cache.insert_weighted(1, (), 0).unwrap();
        drop(cache.get_or_load_weighted(2, 0, || Ok::<_, ()>(())).unwrap());
        let mut room = cache.reserve(3);
        room.grow(0).unwrap();
        room.commit((), 0).unwrap();
        assert_eq!(cache.len(), 3);

        drop((task, memory));
        assert_empty(manager.heap());
    }
}

#[test]
fn the_largest_request_for_execution_is_refused_or_cut_short() {
    for manager in every_manager() {
        let (task, region) = (manager.task("task"), manager.heap().layout().execution);
        let mut memory = task.reservation("operator");
        // What is held already must not wrap the sum around.
        for held in 0..region.min(4) {
            for bytes in [u64::MAX, u64::MAX - held, 1 << 63, 1 << 62] {
                assert_eq!(memory.try_grow(bytes).unwrap_err().requested(), Some(bytes));
                assert!(memory.try_grow_part(bytes, bytes).is_err());
                assert_eq!(memory.grow(bytes).unwrap_err().kind(), ErrorKind::OverBudget);
                assert!(block_on(memory.grow_async(bytes)).is_err());
                assert_eq!(memory.force_grow(bytes).unwrap_err().kind(), ErrorKind::Invalid);
                assert_eq!(memory.try_shrink(bytes).unwrap_err().kind(), ErrorKind::Invalid);
                assert!(task.spillable("sort", FreesAll).grow(bytes).is_err());
                assert!(block_on(manager.task_builder("late").admit(bytes)).is_err());
                assert!(manager.resize(bytes).is_err());
                assert_eq!(memory.size(), held);
            }
            memory.try_grow(1).unwrap();
        }
        assert_eq!(memory.size() + memory.acquire(u64::MAX).unwrap(), region);
        assert_eq!(memory.try_acquire(u64::MAX).unwrap(), 0);
        drop(memory);

        for pool in [manager.heap(), manager.off_heap()] {
            let mut buffer = Buffer::new(pool.task("task").reservation("buffer"));
            assert!(buffer.try_reserve(usize::MAX).is_err() && buffer.reserve(usize::MAX).is_err());
            assert!(buffer.resize(usize::MAX, 0).is_err());
            assert_empty(pool);
        }
    }
}

#[test]
fn the_largest_block_is_refused_and_evicts_nothing() {
    for manager in managers(64 * TIB) {
        let cache = manager.cache::<u8, ()>(Lirs::default());
        cache.insert_weighted(1, (), 1).unwrap();
        let mut room = cache.reserve(1);
        room.grow(1).unwrap();
        assert!(room.grow(u64::MAX).is_err() && room.commit((), u64::MAX).is_err());
        for key in [1, 2] {
            assert!(cache.insert_weighted(key, (), u64::MAX).is_err());
        }
        assert!(cache.insert_if_absent(2, (), u64::MAX).is_err());
        let load = cache.get_or_load_weighted(2, u64::MAX, || Ok::<_, ()>(()));
        assert!(matches!(load, Err(LoadError::NotLoaded(_))));
        assert_eq!((cache.len(), manager.usage().storage), (1, 2));
        drop((room, cache));
        assert_empty(manager.heap());
    }
}

#[test]
fn a_value_that_claims_to_weigh_everything_is_refused() {
    #[derive(Clone, Default)]
    struct Huge(String);

    impl Weigh for Huge {
        fn heap_bytes(&self) -> u64 {
            self.0.heap_bytes().saturating_add(u64::MAX)
        }
    }

    let manager = MemoryManager::new(64 * TIB).unwrap();
    let cache = manager.cache::<u8, Vec<Huge>>(Clock::default());
    assert!(cache.insert(1, vec![Huge::default(); 2]).is_err());
    assert!(cache.get_or_load(1, || Ok::<_, ()>(vec![Huge::default()])).is_err());
    let Err(UnrollError::TooLarge(leftover)) = cache.unroll(1, vec![Huge::default(); 3]) else {
        panic!("it was stored")
    };
    assert_eq!(leftover.count(), 3);
    assert_empty(manager.heap());
}

#[test]
fn a_budget_of_one_byte_goes_to_whoever_may_have_it() {
    let manager = MemoryManager::new(1).unwrap();
    let cache = manager.cache::<u8, ()>(Lirs::default());
    cache.insert_weighted(1, (), 1).unwrap();
    cache.insert_weighted(2, (), 1).unwrap();
    assert!(!cache.contains(&1) && cache.insert(3, ()).is_err());

    let task = manager.task("task");
    let mut sort = task.spillable("sort", FreesAll);
    drop(sort.grow(1).unwrap());
    assert!(cache.is_empty() && cache.insert_weighted(1, (), 1).is_err());
    assert_eq!(manager.task("other").reservation("scan").acquire(1).unwrap(), 0);
    task.reservation("join").grow(1).unwrap();
    assert_eq!(sort.size(), 0);
    assert_empty(manager.heap());
}

#[test]
fn the_largest_budgets_are_counted_to_the_byte() {
    for budget in [64 * TIB, MAX_BUDGET.next_power_of_two() / 2] {
        let manager = MemoryManager::new(budget).unwrap();
        let cache = manager.cache::<u8, ()>(Lirs::default());
        (0..4).for_each(|key| cache.insert_weighted(key, (), budget / 4).unwrap());

        let task = manager.task_builder("task").weight(u16::MAX).limit(u64::MAX).build();
        let mut memory = task.reservation("operator");
        memory.set_deadline(Duration::MAX);
        memory.grow(budget / 2 - 1).unwrap();
        memory.try_grow(1).unwrap();
        assert_eq!((cache.len(), manager.usage().free), (2, 0));
        assert_eq!(memory.try_grow(1).unwrap_err().kind(), ErrorKind::OverCap);

        manager.resize(1).unwrap();
        assert_eq!((cache.len(), manager.usage().debt), (0, budget / 2 - 1));
        memory.force_grow(MAX_BUDGET - budget / 2).unwrap();
        assert!(memory.force_grow(1).is_err());
        assert_eq!(manager.usage().debt, MAX_BUDGET - 1);
        assert!(manager.snapshot().to_string().contains("task"));
        drop(memory);
        manager.resize(budget).unwrap();
        assert_empty(manager.heap());
    }
    assert!(MemoryManager::new(MAX_BUDGET + 1).is_err() && MemoryManager::new(u64::MAX).is_err());
    assert!(MemoryManager::builder().budget(1).off_heap(u64::MAX).build().is_err());
    assert!(MemoryManager::builder().system_memory(u64::MAX).build().is_err());
    assert!(MemoryManager::builder().system_memory(GIB).reserved_memory(u64::MAX).build().is_err());
}

#[test]
fn a_million_tasks_come_and_go_without_a_trace() {
    let manager = MemoryManager::new(GIB).unwrap();
    let start = |number: u64| {
        let mut memory = manager.task("task").reservation("operator");
        // They end holding nothing, a few bytes, or a lease too.
        (0..number % 3).for_each(|_| memory.try_grow(100).unwrap());
        memory
    };
    for _ in 0..1000 {
        drop((0..1000).map(start).collect::<Vec<_>>());
    }
    assert!(manager.snapshot().tasks.is_empty());
    assert_empty(manager.heap());
}
