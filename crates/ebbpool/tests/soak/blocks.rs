//! Keys and values that know what they should be, and a cache of them.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use ebbpool::cache::Notice;
use ebbpool::{BoxError, Cache, Codec, Evictor, Handle, MemoryManager, Weigh};

use crate::census::{Allocation, Census};
use crate::mischief::{self, Shaky, Trap};

pub(crate) const KEYS: u64 = 96;

pub(crate) struct Key(pub(crate) u64);

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        mischief::KEY_HASH.may_panic();
        // Keys collide in pairs.
        (self.0 / 2).hash(state);
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        mischief::KEY_EQ.may_panic();
        self.0 == other.0
    }
}

impl Eq for Key {}

impl Clone for Key {
    fn clone(&self) -> Self {
        mischief::KEY_CLONE.may_panic();
        Self(self.0)
    }
}

/// One item of a block.
pub(crate) struct Row {
    key: u64,
    version: u64,
    weight: u64,
    /// Empty until the row is known to be charged.
    memory: Allocation,
}

impl Row {
    pub(crate) fn charged(self) -> Self {
        self.memory.raise_to(self.weight);
        self
    }
}

impl Weigh for Row {
    fn heap_bytes(&self) -> u64 {
        mischief::WEIGH.may_panic();
        self.weight
    }
}

impl Drop for Row {
    fn drop(&mut self) {
        mischief::VALUE_DROP.may_panic();
    }
}

pub(crate) type Blocks = Cache<Key, Vec<Row>>;
pub(crate) type Pin = Handle<Key, Vec<Row>>;

#[derive(Default)]
struct Versions {
    /// Held while the key is written, so that its versions reach the cache in order.
    writer: Mutex<()>,
    /// What a loader would read.
    newest: AtomicU64,
    /// The last that was written or removed by a call that has returned.
    settled: AtomicU64,
}

/// The source of truth behind one cache.
pub(crate) struct Table {
    pub(crate) census: Arc<Census>,
    versions: Vec<Versions>,
}

impl Table {
    pub(crate) fn row(&self, key: u64, weight: u64) -> Row {
        let version = self.versions[key as usize].newest.load(Relaxed);
        Row { key, version, weight, memory: Allocation::new(&self.census, 0) }
    }

    /// Gives `key` a new version, unless another caller is doing so. `write` returns whether it
    /// has rid the cache of the old one.
    pub(crate) fn update(&self, key: u64, write: impl FnOnce() -> bool) {
        let versions = &self.versions[key as usize];
        versions.writer.clear_poison();
        let Ok(_writer) = versions.writer.try_lock() else { return };
        let version = versions.newest.fetch_add(1, Relaxed) + 1;
        if write() {
            versions.settled.store(version, Release);
        }
    }

    /// Starts a read. The result checks the block that the read gives, and counts it.
    pub(crate) fn expect(&self, key: u64) -> impl Fn(&Pin) + use<> {
        let settled = self.versions[key as usize].settled.load(Acquire);
        move |block| {
            let mut overhead =
                Handle::weight(block) - block.iter().map(|it| it.weight).sum::<u64>();
            for row in block.iter() {
                assert_eq!((Handle::key(block).0, row.key), (key, key));
                assert!(row.version >= settled, "version {} came after {settled}", row.version);
                row.memory.raise_to(row.weight + std::mem::take(&mut overhead));
            }
        }
    }

    pub(crate) fn insert(&self, cache: &Blocks, key: u64, weight: u64) {
        self.update(key, || {
            let _excuse = self.census.excuse(weight);
            cache.insert_weighted(Key(key), vec![self.row(key, weight)], weight).is_ok()
        });
    }

    /// Calls back into the cache now and then.
    fn listen(&self, notice: &Notice<'_, Key, Vec<Row>>) {
        static CALLS_BACK: Trap = Trap::every(7);
        assert!(notice.value.iter().all(|row| row.key == notice.key.0));
        mischief::LISTENER.may_panic();
        if CALLS_BACK.springs() {
            let check = self.expect(notice.key.0);
            notice.cache.get(notice.key).inspect(check);
            self.insert(notice.cache, (notice.key.0 + 1) % KEYS, 1000);
        }
    }
}

struct Rows(Arc<Census>);

impl Codec<Vec<Row>> for Rows {
    fn encode<'a>(&self, rows: &'a Vec<Row>) -> Result<Cow<'a, [u8]>, BoxError> {
        static FAILS: Trap = Trap::every(59);
        mischief::ENCODE.may_panic();
        if FAILS.springs() {
            return Err("mischief".into());
        }
        let words = rows.iter().flat_map(|row| [row.key, row.version, row.weight]);
        Ok(words.flat_map(u64::to_le_bytes).collect())
    }

    /// Room has been made by now, so the rows count at once.
    fn decode(&self, bytes: Vec<u8>) -> Result<Vec<Row>, BoxError> {
        mischief::DECODE.may_panic();
        let rows = bytes.as_chunks().0.as_chunks().0.iter().map(|words: &[[u8; 8]; 3]| {
            let [key, version, weight] = words.map(u64::from_le_bytes);
            Row { key, version, weight, memory: Allocation::new(&self.0, weight) }
        });
        Ok(rows.collect())
    }
}

#[derive(Clone)]
pub(crate) struct CachedTable {
    pub(crate) cache: Blocks,
    pub(crate) table: Arc<Table>,
}

impl CachedTable {
    pub(crate) fn new(
        manager: &MemoryManager,
        census: &Arc<Census>,
        evictor: impl Evictor,
    ) -> Self {
        let versions = (0..KEYS).map(|_| Versions::default()).collect();
        let table = Arc::new(Table { census: census.clone(), versions });
        let listening = table.clone();
        let cache = manager
            .cache_builder(Shaky(evictor))
            .datasets(|key: &Key| {
                mischief::DATASET.may_panic();
                (key.0 < KEYS / 2).then_some(key.0 % 4)
            })
            .listener(move |notice| listening.listen(&notice))
            .disk(manager.disk().unwrap().clone(), Rows(census.clone()))
            .build();
        Self { cache, table }
    }
}
