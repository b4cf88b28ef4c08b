//! What the workers share, and what must be true of it when they stop.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ebbpool::*;
use ebbpool_lirs::Lirs;

use crate::blocks::{CachedTable, KEYS, Key};
use crate::census::{Allocation, BUDGET, Census};
use crate::mischief::{self, Shaky, Trap};

/// Short, because workers wait while they hold pins and memory that others need.
const DEADLINE: Duration = Duration::from_millis(20);
const DISK_QUOTA: u64 = 16 * KIB;

/// A cache of the user's own.
pub(crate) struct Stack {
    blocks: Mutex<Vec<(u64, Allocation)>>,
    account: Account,
}

impl Stack {
    pub(crate) fn push(&self, bytes: u64, census: &Arc<Census>) {
        if self.account.charge(bytes, Purpose::Block, self).is_ok() {
            self.blocks.lock().unwrap().push((bytes, Allocation::new(census, bytes)));
            self.account.notify_evictable();
        }
    }

    pub(crate) fn pop(&self) -> bool {
        let bytes = self.blocks.lock().unwrap().pop().map(|(bytes, _)| bytes);
        bytes.inspect(|&bytes| self.account.release(bytes)).is_some()
    }
}

impl Reclaim for Stack {
    fn evictable(&self, _: &Demand<'_>) -> u64 {
        mischief::RECLAIM.may_panic();
        self.blocks.lock().unwrap().iter().map(|block| block.0).sum()
    }

    fn evict(&self, demand: &mut Demand<'_>) -> Result<(), u64> {
        let mut blocks = self.blocks.lock().unwrap();
        let (mut bytes, mut kept) = (0, blocks.len());
        while bytes < demand.bytes() {
            kept = kept.checked_sub(1).ok_or(bytes)?;
            bytes += blocks[kept].0;
        }
        if !demand.confirm(bytes) {
            return Ok(());
        }
        let count = blocks.drain(kept..).count();
        drop(blocks);
        demand.repay(bytes, count as u64);
        mischief::RECLAIM.may_panic();
        Ok(())
    }
}

pub(crate) struct World {
    pub(crate) manager: MemoryManager,
    pub(crate) census: Arc<Census>,
    pub(crate) stack: Arc<Stack>,
    pub(crate) caches: Mutex<Vec<CachedTable>>,
    /// Several workers use each.
    pub(crate) tasks: Mutex<[Task; 8]>,
}

fn run_blocking(job: pool::Job) {
    static DROPS_JOB: Trap = Trap::every(29);
    mischief::BLOCKING_HOOK.may_panic();
    if !DROPS_JOB.springs() {
        tokio::task::spawn_blocking(job);
    }
}

impl World {
    pub(crate) fn new(policy: impl Policy) -> Arc<Self> {
        let disk = Disk::builder(std::env::temp_dir()).quota(DISK_QUOTA).lz4(true);
        let manager = MemoryManager::builder()
            .budget(BUDGET)
            .policy(Shaky(policy))
            .deadline(DEADLINE)
            .disk(disk.faults(|_| mischief::disk_fault()).build().unwrap())
            .blocking_hook(run_blocking)
            .build()
            .unwrap();
        let stack = Arc::new_cyclic(|stack: &Weak<Stack>| Stack {
            blocks: Mutex::default(),
            account: manager.heap().account("stack", stack.clone()),
        });
        let tasks = Mutex::new(std::array::from_fn(|_| manager.task("shared")));
        let world =
            Self { manager, census: Arc::default(), stack, caches: Mutex::default(), tasks };
        *world.caches.lock().unwrap() = (0..3).map(|index| world.new_cache(index)).collect();
        Arc::new(world)
    }

    fn new_cache(&self, index: usize) -> CachedTable {
        match index {
            0 => CachedTable::new(&self.manager, &self.census, Lru::default()),
            1 => CachedTable::new(&self.manager, &self.census, Clock::default()),
            _ => CachedTable::new(&self.manager, &self.census, Lirs::default()),
        }
    }

    /// The old cache goes when the last worker that is using it lets go.
    pub(crate) fn replace_cache(&self, any: usize) {
        let new = self.new_cache(any % 3);
        let _old = std::mem::replace(&mut self.caches.lock().unwrap()[any % 3], new);
    }

    /// With no call under way, the pool's figures are exactly what the values count.
    pub(crate) fn check_at_rest(&self) {
        let mut disk_bytes = 0;
        for CachedTable { cache, table } in &*self.caches.lock().unwrap() {
            let weigh = |key| cache.peek(&Key(key)).inspect(table.expect(key));
            let bytes: u64 = (0..KEYS).filter_map(weigh).map(|it| Handle::weight(&it)).sum();
            assert_eq!(cache.stats().bytes, bytes);
            disk_bytes += cache.stats().disk_bytes;
        }
        assert_eq!(self.manager.disk().unwrap().used(), disk_bytes);

        let snapshot = self.manager.snapshot();
        let Usage { budget, execution, storage, unroll, free, debt, .. } = snapshot.usage;
        assert_eq!(execution + storage, self.census.bytes(), "{snapshot}");
        assert_eq!((execution + storage + free, unroll), (budget + debt, 0), "{snapshot}");
        assert!(snapshot.tasks.iter().all(|task| task.waiting == 0), "{snapshot}");
    }

    pub(crate) fn finish(&self) {
        self.caches.lock().unwrap().clear();
        while self.stack.pop() {}
        self.manager.resize(BUDGET).unwrap();
        self.check_at_rest();
        let Snapshot { policy, usage, activity, evictions, caches, tasks, .. } =
            self.manager.snapshot();
        assert_eq!((usage.execution, usage.storage, usage.free), (0, 0, BUDGET));
        assert_eq!((caches.len(), tasks.len()), (1, self.tasks.lock().unwrap().len()));
        let region = self.manager.heap().layout().execution;
        self.manager.task("last").reservation("all").try_grow(region).unwrap();

        // A soak that never filled the budget, or never had to wait, would show little.
        let peak = self.census.peak();
        println!(
            "{policy}\n  {activity:?}\n  {evictions:?}\n  at most {peak} of {BUDGET} B existed"
        );
        assert!(activity.waits > 0 && activity.spills > 0 && evictions.blocks > 0);
        assert!(peak > BUDGET / 2);
    }
}
