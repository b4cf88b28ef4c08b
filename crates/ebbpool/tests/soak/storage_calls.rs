//! Calls on caches.

use ebbpool::StorageLevel::{DiskOnly, MemoryAndDisk, MemoryOnly};
use ebbpool::{KIB, Removal, UnrollError};

use crate::blocks::{Blocks, CachedTable, KEYS, Key, Pin, Table};
use crate::census::Allocation;
use crate::mischief;
use crate::worker::{Worker, may_cancel};

/// More than a block is ever charged on top of its rows.
const OVERHEAD: u64 = 4 * KIB;

impl Worker {
    pub(crate) async fn call_storage(&mut self) {
        let CachedTable { cache, table } =
            self.rng.choice(&*self.world.caches.lock().unwrap()).unwrap().clone();
        let levels =
            [MemoryOnly, MemoryOnly, MemoryAndDisk, MemoryAndDisk, MemoryAndDisk, DiskOnly];
        let cache = cache.with_level(self.rng.choice(levels).unwrap());
        // Low keys are busy enough for calls on them to meet.
        let key = self.rng.u64(..KEYS).min(self.rng.u64(..KEYS)).min(self.rng.u64(..KEYS));
        let bytes = self.bytes();
        match self.rng.u32(..1000) {
            0..500 => {
                let check = table.expect(key);
                let block = self.read(&cache, &table, key, bytes).await.inspect(check);
                self.pins.extend(block.filter(|_| self.rng.u32(..8) == 0));
            }
            500..550 => drop(self.pins.pop()),
            550..580 => self.world.stack.push(bytes, &table.census),
            580..590 => drop(self.world.stack.pop()),
            590..592 => cache.retain(|key, _| {
                mischief::RETAIN.may_panic();
                key.0 % 5 > 0
            }),
            592 => cache.remove_dataset(key % 4),
            593 if self.rng.u32(..4) == 0 => cache.clear(),
            594 if self.rng.u32(..4) == 0 => self.world.replace_cache(self.rng.usize(..)),
            593..610 => drop((cache.stats(), cache.len(), cache.contains(&Key(key)))),
            610..800 => table.insert(&cache, key, bytes),
            _ => table.update(key, || self.write(&cache, &table, key, bytes)),
        }
        // A new block starts to count when it is first seen.
        let check = table.expect(key);
        cache.peek(&Key(key)).inspect(check);
    }

    async fn read(&mut self, cache: &Blocks, table: &Table, key: u64, bytes: u64) -> Option<Pin> {
        let fails = self.rng.u32(..8) == 0;
        // With a declared weight, room is made before the loader runs.
        let load = |declared: bool| {
            let row = table.row(key, bytes);
            let rows = vec![if declared { row.charged() } else { row }];
            mischief::LOADER.may_panic();
            if fails { Err(()) } else { Ok(rows) }
        };
        let slowly = async |declared| {
            let rows = load(declared);
            tokio::task::yield_now().await;
            rows
        };
        let (blocks, rng, name) = (self.blocks(), &mut self.rng, Key(key));
        match (rng.u32(..10), blocks) {
            (0..3, _) => cache.get(&name),
            (3, _) => cache.peek(&name),
            (4..6, true) => cache.fetch(&name).ok()?,
            (4..6, false) => may_cancel(rng, cache.fetch_async(&name)).await?.ok()?,
            (6, true) => cache.get_or_load(name, || load(false)).ok(),
            (6, false) => may_cancel(rng, cache.get_or_load_async(name, slowly(false))).await?.ok(),
            (7..9, true) => cache.get_or_load_weighted(name, bytes, || load(true)).ok(),
            (7..9, false) => {
                let load = cache.get_or_load_weighted_async(name, bytes, slowly(true));
                may_cancel(rng, load).await?.ok()
            }
            _ => cache.fetch_parts(&name)?.map_while(Result::ok).last(),
        }
    }

    /// Returns whether the key's old value has gone.
    fn write(&mut self, cache: &Blocks, table: &Table, key: u64, bytes: u64) -> bool {
        let (name, rows) = (Key(key), || vec![table.row(key, bytes)]);
        let excuse = || table.census.excuse(bytes + OVERHEAD);
        match self.rng.u32(..7) {
            0 => (excuse(), cache.insert(name, rows()).is_ok()).1,
            1 => (excuse(), cache.insert_if_absent(name, rows(), bytes).unwrap_or(false)).1,
            2 => cache.try_remove(&name) != Removal::Pinned,
            3 => {
                cache.remove(&name);
                true
            }
            4 => {
                let mut room = cache.reserve(name);
                let _ = room.grow(self.rng.u64(..=2 * bytes));
                drop(Allocation::new(&table.census, room.size()));
                (excuse(), room.commit(rows(), bytes).is_ok()).1
            }
            _ => {
                let (count, fails_at) = (self.rng.u64(1..20), self.rng.u64(..100));
                let source = (0..count).map(|index| {
                    mischief::UNROLL_SOURCE.may_panic();
                    if index == fails_at { Err(()) } else { Ok(table.row(key, bytes / count)) }
                });
                let _excuse = excuse();
                match cache.try_unroll(name, source) {
                    Err(UnrollError::TooLarge(mut leftover)) => {
                        // The faulty disk may lose rows, but never in silence.
                        let mut rows = std::iter::from_fn(|| leftover.try_next().transpose());
                        let rows = rows.try_fold(0, |rows, row| row.map(|_| rows + 1));
                        assert!(rows.is_err() || rows.is_ok_and(|rows| rows == count));
                        false
                    }
                    outcome => outcome.is_ok(),
                }
            }
        }
    }
}
