//! Each operation of a pool, among 100,000 active tasks and among 10.

use std::cell::LazyCell;
use std::hint::black_box;
use std::pin::pin;
use std::time::Duration;

use ebbpool::{
    BoxError, Buffer, Elastic, GIB, KIB, MemoryManager, Reservation, Spill, Spillable, Task,
};
use ebbpool_benches::{Table, timed};
use futures::FutureExt;

const BUDGET: u64 = 1024 * GIB;
const REQUEST: u64 = 4 * KIB;

/// A spill that costs nothing, to leave only the pool's part.
struct Discard;

impl Spill for Discard {
    fn spill(&mut self, memory: &mut Reservation, _wanted: u64) -> Result<(), BoxError> {
        memory.free();
        Ok(())
    }
}

/// A pool in which every task holds a little, in an operator that could spill.
struct Crowded {
    manager: MemoryManager,
    tasks: Vec<Spillable<Discard>>,
}

impl Crowded {
    fn new(tasks: usize) -> Self {
        let builder = MemoryManager::builder().budget(BUDGET).policy(Elastic::default());
        let manager = builder.build().unwrap();
        let task = |_| {
            let mut sort = manager.task("resident").spillable("sort", Discard);
            (0..4).for_each(|_| drop(sort.grow(REQUEST).unwrap()));
            sort
        };
        Self { tasks: (0..tasks).map(task).collect(), manager }
    }

    fn task(&self) -> Task {
        self.manager.task("query")
    }

    /// A reservation that leaves `free` bytes.
    fn hog(&self, free: u64) -> Reservation {
        let mut hog = self.manager.task("hog").reservation("all");
        hog.grow(self.manager.usage().free - free).unwrap();
        hog
    }
}

type Operation = fn(&Crowded, u64) -> Duration;

const OPERATIONS: &[(&str, Operation)] = &[
    ("Grow and shrink", |pool, ops| {
        let mut memory = pool.task().reservation("sort");
        timed(ops, |_| {
            black_box(&mut memory).grow(REQUEST).unwrap();
            black_box(&mut memory).shrink(REQUEST);
        })
    }),
    ("`grow_async` and shrink", |pool, ops| {
        let mut memory = pool.task().reservation("sort");
        timed(ops, |_| {
            black_box(&mut memory).grow_async(REQUEST).now_or_never().unwrap().unwrap();
            black_box(&mut memory).shrink(REQUEST);
        })
    }),
    ("Grow and shrink without a lease", |pool, ops| {
        // `Elastic` allows no lease in its headroom.
        let (_hog, mut memory) = (pool.hog(REQUEST), pool.task().reservation("sort"));
        timed(ops, |_| {
            memory.grow(REQUEST).unwrap();
            memory.shrink(REQUEST);
        })
    }),
    ("Lock a `Spillable`, grow and shrink", |pool, ops| {
        let mut sort = pool.task().spillable("sort", Discard);
        timed(ops, |_| sort.grow(REQUEST).unwrap().shrink(REQUEST))
    }),
    ("Fill a `Buffer` with 4 KiB, and drop it", |pool, ops| {
        let task = pool.task();
        timed(ops, |_| Buffer::new(task.reservation("rows")).extend_from_slice(&[7; 4096]).unwrap())
    }),
    ("Create a task, reserve, drop", |pool, ops| {
        timed(ops, |_| pool.task().reservation("sort").grow(REQUEST).unwrap())
    }),
    ("Admit a task", |pool, ops| {
        let admit = || pool.manager.task_builder("query").admit(REQUEST);
        timed(ops, |_| drop(admit().now_or_never().unwrap().unwrap()))
    }),
    ("Split and merge", |pool, ops| {
        let mut memory = pool.task().reservation("sort");
        memory.grow(REQUEST).unwrap();
        timed(ops, |_| {
            let part = memory.split(KIB);
            memory.merge(part);
        })
    }),
    ("A refusal that is handled", |pool, ops| {
        let (_hog, mut memory) = (pool.hog(0), pool.task().reservation("sort"));
        timed(ops, |_| assert!(memory.try_grow(REQUEST).is_err()))
    }),
    ("`force_grow` into debt, which an idle operator pays", |pool, ops| {
        let (mut hog, mut victim) = (pool.hog(BUDGET / 2), pool.task().spillable("sort", Discard));
        hog.shrink(GIB);
        timed(ops, |_| {
            victim.lock().unwrap().parts().1.force_grow(BUDGET / 2 + GIB).unwrap();
            hog.force_grow(REQUEST).unwrap();
            hog.shrink(REQUEST);
        })
    }),
    ("Wait in `grow_async`, and be granted", |pool, ops| {
        let (mut hog, mut memory) = (pool.hog(0), pool.task().reservation("sort"));
        timed(ops, |_| {
            {
                let mut grow = pin!(memory.grow_async(REQUEST));
                assert!(grow.as_mut().now_or_never().is_none());
                hog.shrink(REQUEST);
                grow.now_or_never().unwrap().unwrap();
            }
            memory.free();
            hog.grow(REQUEST).unwrap();
        })
    }),
    ("Make another task spill", |pool, ops| {
        let _hog = pool.hog(BUDGET / 2);
        let mut victim = pool.task().spillable("sort", Discard);
        let mut memory = pool.task().reservation("join");
        timed(ops, |_| {
            victim.lock().unwrap().try_grow(BUDGET / 2).unwrap();
            memory.grow(REQUEST).unwrap();
            memory.free();
        })
    }),
    ("`resize`", |pool, ops| {
        let time = timed(ops, |i| pool.manager.resize(BUDGET + i % 2 * GIB).unwrap());
        pool.manager.resize(BUDGET).unwrap();
        time
    }),
    ("`usage`", |pool, ops| timed(ops, |_| _ = black_box(pool.manager.usage()))),
    ("Print one refusal after another", |pool, ops| {
        let mut memory = pool.task().reservation("sort");
        timed(ops, |_| drop(black_box(memory.try_grow(u64::MAX).unwrap_err().to_string())))
    }),
];

/// A snapshot has a row for every task, so its cost is given for each.
fn snapshots(pool: &Crowded, ops: u64) -> Duration {
    timed(ops, |_| drop(black_box(pool.manager.snapshot()))) / pool.tasks.len() as u32
}

/// One task has all of a pool in `count` operators, and each grow makes one of them spill.
fn sibling_spills(count: u64) -> impl FnMut(u64) -> Duration {
    let mut operators = LazyCell::new(move || {
        let task = MemoryManager::new(count * REQUEST).unwrap().task("query");
        let partition = |_| {
            let mut partition = task.spillable("partition", Discard);
            drop(partition.grow(REQUEST).unwrap());
            partition
        };
        ((0..count).map(partition).collect::<Vec<_>>(), task.reservation("join"))
    });
    move |ops| {
        let (partitions, join) = &mut *operators;
        timed(ops, |_| {
            join.grow(REQUEST).unwrap();
            join.free();
            // Of equal operators, the oldest spills.
            drop(partitions[0].grow(REQUEST).unwrap());
        })
    }
}

fn main() {
    let pools = [100_000, 10].map(|tasks| LazyCell::new(move || Crowded::new(tasks)));
    let [many, few] = &pools;
    let mut table = Table::new("tasks");
    for &(name, operation) in OPERATIONS {
        table
            .row(name)
            .contender("100,000 tasks", |ops| operation(many, ops))
            .contender("10 tasks", |ops| operation(few, ops))
            .time();
    }
    table
        .row("`snapshot`, for each task")
        .contender("100,000 tasks", |ops| snapshots(many, ops))
        .contender("10 tasks", |ops| snapshots(few, ops))
        .time();
    table
        .row("Make an operator of the same task spill")
        .contender("100,000 operators", sibling_spills(100_000))
        .contender("10 operators", sibling_spills(10))
        .time();
    table.finish();
}
