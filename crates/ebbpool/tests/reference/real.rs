//! The calls, made on a real manager.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ebbpool::*;
use ebbpool_lirs::Lirs;
use futures::executor::block_on;

use crate::step::*;

type Blocks = Cache<u8, Vec<u8>>;
type Log = Arc<Mutex<Events>>;

/// Counts the questions put to a policy. Only a lease can grant bytes without asking one.
#[derive(Debug)]
struct Counted(Box<dyn Policy>, AtomicU64);

impl Policy for Counted {
    fn layout(&self, budget: u64) -> Layout {
        self.0.layout(budget)
    }

    fn terms(&self, load: &Load, claim: &Claim) -> Terms {
        self.1.fetch_add(1, Relaxed);
        self.0.terms(load, claim)
    }
}

struct Spiller {
    task: usize,
    operator: usize,
    first_budget: u64,
    log: Log,
}

impl Spill for Spiller {
    fn spill(&mut self, memory: &mut Reservation, _: u64) -> Result<(), BoxError> {
        self.log.lock().unwrap().spilled.push((self.task, self.operator));
        memory
            .shrink(memory.size() - left_by_spill(self.operator, memory.size(), self.first_budget));
        Ok(())
    }
}

struct Work {
    task: Task,
    plain: [Reservation; PLAIN],
    spillable: [Spillable<Spiller>; PLAIN],
}

impl Work {
    fn size(&self, operator: usize) -> u64 {
        match operator.checked_sub(PLAIN) {
            None => self.plain[operator].size(),
            Some(index) => self.spillable[index].size(),
        }
    }

    fn with<R>(&mut self, operator: usize, call: impl FnOnce(&mut Reservation) -> R) -> R {
        match operator.checked_sub(PLAIN) {
            None => call(&mut self.plain[operator]),
            Some(index) => call(self.spillable[index].lock().unwrap().parts().1),
        }
    }

    fn grow(&mut self, operator: usize, bytes: u64, blocking: bool) -> Result<(), Error> {
        match (operator.checked_sub(PLAIN), blocking) {
            (None, true) => self.plain[operator].grow(bytes),
            (None, false) => block_on(self.plain[operator].grow_async(bytes)),
            (Some(index), true) => self.spillable[index].grow(bytes).map(drop),
            (Some(index), false) => block_on(self.spillable[index].grow_async(bytes)).map(drop),
        }
    }
}

pub(crate) struct Real {
    setup: Setup,
    manager: MemoryManager,
    policy: Arc<Counted>,
    log: Log,
    /// `None` only while a task is replaced.
    tasks: [Option<Work>; TASKS],
    caches: [Blocks; CACHES],
    unrolling: [Option<UnrollReservation<u8, Vec<u8>>>; CACHES],
    /// Oldest first, each with the value that it must go on showing.
    pins: Vec<(Handle<u8, Vec<u8>>, u64)>,
    calls: u64,
    leased: u64,
}

fn number(value: &[u8]) -> u64 {
    u64::from_le_bytes(value.try_into().unwrap())
}

fn refusal(error: Error) -> Answer {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::Timeout | ErrorKind::Deadlock => Answer::Waited,
        ErrorKind::OverBudget | ErrorKind::OverLimit => Answer::Refused,
        ErrorKind::OverCap | ErrorKind::Exhausted => Answer::Refused,
        ErrorKind::Cancelled => Answer::Cancelled,
        ErrorKind::Invalid => Answer::Invalid,
        _ => panic!("{error:?}"),
    }
}

fn cache_refusal(error: CacheError) -> Answer {
    match error {
        CacheError::Memory(error) => refusal(error),
        CacheError::NoDisk => Answer::Invalid,
        _ => panic!("{error:?}"),
    }
}

fn done(outcome: Result<(), Error>) -> Answer {
    outcome.map_or_else(refusal, |()| Answer::Done)
}

fn granted(outcome: Result<u64, Error>) -> Answer {
    outcome.map_or_else(refusal, Answer::Granted)
}

fn found(block: Option<Handle<u8, Vec<u8>>>) -> Answer {
    Answer::Found(block.map(|block| number(&block)))
}

impl Real {
    pub(crate) fn new(setup: Setup) -> Self {
        let policy: Box<dyn Policy> = match setup.rules {
            Rules::Unified => Box::new(Unified::new(setup.storage_fraction).unwrap()),
            Rules::Elastic => Box::new(Elastic::new(setup.storage_fraction).unwrap()),
            Rules::Static => Box::new(Static::new(4, 6, 2)),
        };
        let policy = Arc::new(Counted(policy, AtomicU64::new(0)));
        let manager = MemoryManager::builder()
            .budget(setup.budget)
            .policy(policy.clone())
            .deadline(Duration::ZERO)
            .disk(Disk::new(std::env::temp_dir()).unwrap())
            .build()
            .unwrap();
        let log = Log::default();
        let cache = |index| {
            let evictor: Box<dyn Evictor> = match setup.order {
                Order::Lru => Box::new(Lru::default()),
                Order::Clock => Box::new(Clock::default()),
                Order::Lirs => Box::new(Lirs::default()),
            };
            let log = log.clone();
            let builder = manager.cache_builder(evictor).datasets(|&key| dataset_of(key));
            builder.listener(move |notice| {
                if notice.why == Departure::Evicted {
                    log.lock().unwrap().evicted.push((index, *notice.key));
                }
            })
        };
        let caches =
            [cache(0).build(), cache(1).disk(manager.disk().unwrap().clone(), RawBytes).build()];
        let (tasks, unrolling, pins, calls, leased) = Default::default();
        let mut real =
            Self { setup, manager, policy, log, tasks, caches, unrolling, pins, calls, leased };
        (0..TASKS).for_each(|index| real.start(index, real.manager.task("task")));
        real
    }

    pub(crate) fn call(&mut self, call: Call, at: At, bytes: u64) -> Answer {
        self.calls += 1;
        let At { task, operator, .. } = at;
        let work = self.tasks[task].as_mut().unwrap();
        match call {
            Call::TryGrow => {
                let questions = self.policy.1.load(Relaxed);
                let outcome = work.with(operator, |memory| memory.try_grow(bytes));
                let unasked = questions == self.policy.1.load(Relaxed);
                self.leased += u64::from(outcome.is_ok() && bytes > 0 && unasked);
                return done(outcome);
            }
            Call::Grow { blocking } => return done(work.grow(operator, bytes, blocking)),
            Call::Acquire { blocking: true } => {
                return granted(work.with(operator, |memory| memory.acquire(bytes)));
            }
            Call::Acquire { blocking: false } => {
                return granted(
                    work.with(operator, |memory| block_on(memory.acquire_async(bytes))),
                );
            }
            Call::TryAcquire => {
                return granted(work.with(operator, |memory| memory.try_acquire(bytes)));
            }
            Call::ForceGrow => {
                let outcome = work.with(operator, |memory| memory.force_grow(bytes));
                // An operator that was locked pays its part of a debt each time that it is relocked.
                while work.size(operator) != work.with(operator, |memory| memory.size()) {}
                return done(outcome);
            }
            Call::TryShrink => return done(work.with(operator, |memory| memory.try_shrink(bytes))),
            Call::Free => return Answer::Granted(work.with(operator, Reservation::free)),
            Call::Move => {
                let from = &mut work.plain[operator % PLAIN];
                let part = from.split(bytes.min(from.size()));
                work.plain[(operator + 1) % PLAIN].merge(part);
            }
            Call::Renew => {
                let new = work.task.reservation("plain");
                let old = std::mem::replace(&mut work.plain[operator], new);
                work.plain[operator].merge(old);
            }
            Call::SetSpillable(spills) => work.plain[operator % PLAIN].set_spillable(spills),
            Call::Cancel => work.task.cancel(),
            Call::Restart { weight, limited } => {
                self.tasks[task] = None;
                let builder = self.manager.task_builder("task").weight(weight);
                self.start(task, if limited { builder.limit(bytes) } else { builder }.build());
            }
            Call::Admit => {
                self.tasks[task] = None;
                let admitted = block_on(self.manager.task_builder("task").admit(bytes));
                let answer = Answer::Stored(admitted.is_ok());
                self.start(task, admitted.unwrap_or_else(|_| self.manager.task("task")));
                return answer;
            }
            Call::Resize => return done(self.manager.resize(bytes)),
            Call::Usage => return Answer::Usage(self.usage()),
            _ => return self.call_cache(call, at, bytes),
        }
        Answer::Done
    }

    fn call_cache(&mut self, call: Call, At { cache, key, .. }: At, bytes: u64) -> Answer {
        let (unrolling, cache) = (&mut self.unrolling[cache], &self.caches[cache]);
        let calls = self.calls;
        let value = calls.to_le_bytes().to_vec();
        let stored = |outcome: Result<bool, InsertError<Vec<u8>>>| match outcome {
            Ok(stored) => Answer::Stored(stored),
            Err(refused) => {
                assert_eq!(number(&refused.value), calls, "a refusal hands the value back");
                cache_refusal(refused.error)
            }
        };
        match call {
            Call::Insert(level) => {
                stored(cache.with_level(level).insert_weighted(key, value, bytes).map(|()| true))
            }
            Call::InsertMeasured => stored(cache.insert(key, value).map(|()| true)),
            Call::InsertIfAbsent => stored(cache.insert_if_absent(key, value, bytes)),
            Call::Get { pin } => {
                let block = cache.get(&key);
                self.pins.extend(block.iter().filter(|_| pin).map(|it| (it.clone(), number(it))));
                found(block)
            }
            Call::Peek => found(cache.peek(&key)),
            Call::Fetch => cache.fetch(&key).map_or_else(cache_refusal, found),
            Call::Load { succeeds, blocking } => {
                let value = if succeeds { Ok(value) } else { Err(()) };
                let loaded = if blocking {
                    cache.get_or_load_weighted(key, bytes, || value)
                } else {
                    block_on(cache.get_or_load_weighted_async(key, bytes, async { value }))
                };
                match loaded {
                    Ok(block) => found(Some(block)),
                    Err(LoadError::Loader(())) => Answer::LoaderFailed,
                    Err(LoadError::NotLoaded(error)) => cache_refusal(error),
                    Err(error) => panic!("room was reserved, but {error:?}"),
                }
            }
            Call::Unpin => Answer::Found((!self.pins.is_empty()).then(|| {
                let (block, pinned) = self.pins.remove(0);
                assert_eq!(number(&block), pinned);
                pinned
            })),
            Call::Remove => Answer::Stored(cache.remove(&key)),
            Call::TryRemove => Answer::Removal(cache.try_remove(&key)),
            Call::RemoveDataset => {
                cache.remove_dataset(u64::from(key % 2));
                Answer::Done
            }
            Call::Clear => {
                cache.clear();
                Answer::Done
            }
            Call::Unroll => done(unrolling.get_or_insert_with(|| cache.reserve(key)).grow(bytes)),
            Call::Commit => {
                let room = unrolling.get_or_insert_with(|| cache.reserve(key));
                stored(room.commit(value, bytes).map(|()| true))
            }
            Call::Abandon => Answer::Granted(unrolling.take().map_or(0, |room| room.size())),
            _ => unreachable!("{call:?} is not a call on a cache"),
        }
    }

    fn start(&mut self, index: usize, task: Task) {
        let (first_budget, log) = (self.setup.budget, &self.log);
        let spiller = |operator| Spiller { task: index, operator, first_budget, log: log.clone() };
        self.tasks[index] = Some(Work {
            plain: std::array::from_fn(|_| task.reservation("plain")),
            spillable: std::array::from_fn(|at| task.spillable("spillable", spiller(PLAIN + at))),
            task,
        });
    }

    fn each_task<T>(&self, read: impl Fn(&Work) -> T) -> [T; TASKS] {
        self.tasks.each_ref().map(|work| read(work.as_ref().unwrap()))
    }

    pub(crate) fn take_events(&self) -> Events {
        std::mem::take(&mut self.log.lock().unwrap())
    }

    pub(crate) fn holdings(&self) -> Holdings {
        let stats = self.caches.each_ref().map(Cache::stats);
        assert!(stats.iter().all(|stats| stats.evictor_faults == 0));
        Holdings {
            operators: self.each_task(|work| std::array::from_fn(|operator| work.size(operator))),
            caches: stats.map(|stats| [stats.blocks, stats.disk_blocks, stats.charged_bytes]),
        }
    }

    pub(crate) fn usage(&self) -> Figures {
        let usage @ Usage { budget, execution, storage, unroll, free, debt, .. } =
            self.manager.usage();
        let (snapshot, tasks) = (self.manager.snapshot(), self.each_task(|work| work.task.held()));
        assert_eq!(snapshot.usage, usage);
        assert_eq!(snapshot.tasks.iter().map(|task| task.bytes).sum::<u64>(), tasks.iter().sum());
        assert_eq!(snapshot.caches.iter().map(|cache| cache.bytes).sum::<u64>(), storage);
        let storage_ceiling = self.manager.heap().storage_ceiling();
        Figures { budget, execution, storage, unroll, free, debt, storage_ceiling, tasks }
    }

    /// Checks that everything comes back, and returns how many grows came out of a lease.
    pub(crate) fn finish(self) -> u64 {
        let (manager, leased) = (self.manager.clone(), self.leased);
        drop(self);
        let usage = manager.usage();
        assert_eq!((usage.execution, usage.storage, usage.free), (0, 0, usage.budget));
        assert_eq!(manager.disk().unwrap().used(), 0);
        manager
            .task("last")
            .reservation("all")
            .try_grow(manager.heap().layout().execution)
            .unwrap();
        leased
    }
}
