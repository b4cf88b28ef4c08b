//! Reading byte ranges through the cache, with one fetch for each however many ask.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use ebbpool::{Cache, MemoryManager};
use ebbpool_lirs::Lirs;
use ebbpool_sync::Mutex;
use foldhash::HashMap;
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use object_store::{
    Error, Extensions, GetOptions, GetRange, OBJECT_STORE_COALESCE_DEFAULT, ObjectStore,
    coalesce_ranges,
};

use super::objects::Object;

/// A range is cached only if this many of its size fit in the budget.
const FEWEST_BLOCKS: u64 = 4;
/// Covers a block's entry in the cache and, should it be the only one, its [`Object`].
const BLOCK_OVERHEAD_BYTES: u64 = 768;

/// The ranges that one read found missing, on their way. Whoever awaits it drives it, so it goes
/// on when the read that started it is dropped.
pub(super) type Fetch = BoxFuture<'static, Result<Arc<HashMap<Range<u64>, Bytes>>, Failure>>;

/// Why a read has to start again. A store's error cannot be cloned, so the first reader to see it
/// takes it and the others try for themselves.
#[derive(Debug, Clone, Default)]
pub(super) struct Failure(Arc<Mutex<Option<Error>>>);

impl Failure {
    pub(super) fn into_error(self) -> Option<Error> {
        self.0.lock().take()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(Arc::new(Mutex::new(Some(error))))
    }
}

#[derive(Debug)]
struct Block {
    bytes: Bytes,
    _object: Arc<Object>,
}

/// The cached ranges of all the stores in a budget.
#[derive(Debug, Clone)]
pub(crate) struct Ranges {
    manager: MemoryManager,
    blocks: Cache<(u64, Range<u64>), Block>,
}

impl Ranges {
    pub(crate) fn new(manager: &MemoryManager) -> Self {
        let blocks = manager.cache_builder(Lirs::default()).name("object ranges").build();
        Self { manager: manager.clone(), blocks }
    }

    /// Whether `range` is valid and small enough to keep.
    pub(super) fn accepts(&self, range: &Range<u64>) -> bool {
        let largest = self.manager.heap().layout().storage / FEWEST_BLOCKS;
        !range.is_empty() && range.end - range.start <= largest
    }

    /// Reads `ranges`, none of them empty, all from one version of `object`.
    pub(super) async fn read(
        &self,
        store: &Arc<dyn ObjectStore>,
        object: &Arc<Object>,
        ranges: &[Range<u64>],
        extensions: &Extensions,
    ) -> Result<Vec<Bytes>, Failure> {
        let mut found = HashMap::default();
        let mut awaited = Vec::new();
        {
            // A fetch fills the cache before it leaves this map, so under the lock every range
            // that need not be fetched is in one or the other.
            let mut fetches = object.fetches.lock();
            let mut missing = Vec::new();
            for range in ranges {
                if let Some(block) = self.blocks.get(&(object.id, range.clone())) {
                    // Not the handle: a reader may keep the bytes for long, and a pinned block
                    // could not give way to a query.
                    found.insert(range.clone(), block.bytes.clone());
                } else if let Some(fetch) = fetches.get(range).and_then(|fetch| fetch.upgrade()) {
                    awaited.push(fetch);
                } else {
                    missing.push(range.clone());
                }
            }
            if !missing.is_empty() {
                fetches.retain(|_, fetch| fetch.upgrade().is_some());
                let (store, object) = (Arc::clone(store), Arc::clone(object));
                let fetch = self.clone().fetch(store, object, missing.clone(), extensions.clone());
                let fetch = fetch.boxed().shared();
                fetches.extend(missing.into_iter().filter_map(|r| Some((r, fetch.downgrade()?))));
                awaited.push(fetch);
            }
        }
        awaited.dedup_by(|a, b| a.ptr_eq(b));
        for fetched in join_all(awaited).await {
            found.extend(fetched?.iter().map(|(range, bytes)| (range.clone(), bytes.clone())));
        }
        Ok(ranges.iter().map(|range| found[range].clone()).collect())
    }

    async fn fetch(
        self,
        store: Arc<dyn ObjectStore>,
        object: Arc<Object>,
        ranges: Vec<Range<u64>>,
        extensions: Extensions,
    ) -> Result<Arc<HashMap<Range<u64>, Bytes>>, Failure> {
        let get = |span| get_span(&*store, &object, span, &ranges, extensions.clone());
        let fetched = coalesce_ranges(&ranges, get, OBJECT_STORE_COALESCE_DEFAULT).await;
        let fetched = fetched.map(|slices| {
            let keep = |(range, slice)| (Range::clone(range), self.keep(&object, range, slice));
            Arc::new(ranges.iter().zip(slices).map(keep).collect())
        });
        let mut fetches = object.fetches.lock();
        for range in &ranges {
            fetches.remove(range);
        }
        fetched
    }

    fn keep(&self, object: &Arc<Object>, range: &Range<u64>, slice: Bytes) -> Bytes {
        if !self.accepts(range) {
            return slice;
        }
        // A slice would keep the whole response alive, uncharged.
        let bytes = Bytes::copy_from_slice(&slice);
        let weight = (bytes.len() + 3 * object.path.as_ref().len()) as u64 + BLOCK_OVERHEAD_BYTES;
        let block = Block { bytes: bytes.clone(), _object: Arc::clone(object) };
        // A refusal means that queries have the memory, and they come first.
        let _ = self.blocks.insert_weighted((object.id, range.clone()), block, weight);
        bytes
    }
}

/// Gets `span`, which covers some of `ranges`, provided that `object` is still current.
async fn get_span(
    store: &dyn ObjectStore,
    object: &Object,
    span: Range<u64>,
    ranges: &[Range<u64>],
    extensions: Extensions,
) -> Result<Bytes, Failure> {
    let options = GetOptions::new().with_range(Some(span)).with_extensions(extensions);
    let response = store.get_opts(&object.path, options).await.inspect_err(|error| {
        if matches!(error, Error::NotFound { .. }) {
            object.retire();
        }
    })?;
    object.version.get_or_init(|| (response.meta.clone(), response.attributes.clone()));
    if !object.is(&response.meta) {
        object.retire();
        return Err(Failure::default());
    }
    for range in ranges {
        GetRange::Bounded(range.clone())
            .as_range(response.meta.size)
            .map_err(|source| Error::Generic { store: "CachedStore", source: source.into() })?;
    }
    Ok(response.bytes().await?)
}
