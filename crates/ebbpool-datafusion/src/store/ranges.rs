//! Reading byte ranges through the cache, with one fetch for each however many ask.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::object_store::{
    Error, Extensions, GetOptions, GetRange, OBJECT_STORE_COALESCE_DEFAULT, ObjectStore,
    coalesce_ranges,
};
use foldhash::HashMap;
use futures::FutureExt;
use futures::future::join_all;

use super::blocks::Blocks;
use super::objects::{Failure, Object};

/// Reads one version of an object.
#[derive(Clone)]
pub(super) struct Reader {
    pub(super) store: Arc<dyn ObjectStore>,
    pub(super) blocks: Blocks,
    pub(super) object: Arc<Object>,
    pub(super) extensions: Extensions,
}

pub(super) struct Parts {
    pub(super) bytes: Vec<Bytes>,
    /// Whether the read made a request of its own, which showed the version to be current.
    pub(super) is_confirmed: bool,
}

impl Reader {
    /// Reads `ranges`, none of them empty.
    pub(super) async fn read(&self, ranges: &[Range<u64>]) -> Result<Parts, Failure> {
        let (mut found, mut awaited, mut missing) = (HashMap::default(), Vec::new(), Vec::new());
        {
            // A fetch fills the cache before it leaves this map, so under the lock every range
            // that need not be fetched is in one or the other.
            let mut fetches = self.object.fetches.lock();
            for range in ranges {
                if let Some(bytes) = self.blocks.get(&self.object, range) {
                    found.insert(range.clone(), bytes);
                } else if let Some(fetch) = fetches.get(range).and_then(|fetch| fetch.upgrade()) {
                    awaited.push(fetch);
                } else {
                    missing.push(range.clone());
                }
            }
            if !missing.is_empty() {
                fetches.retain(|_, fetch| fetch.upgrade().is_some());
                let fetch = self.clone().fetch(missing.clone()).boxed().shared();
                fetches
                    .extend(missing.iter().filter_map(|r| Some((r.clone(), fetch.downgrade()?))));
                awaited.push(fetch);
            }
        }
        awaited.dedup_by(|a, b| a.ptr_eq(b));
        for fetched in join_all(awaited).await {
            found.extend(fetched?.iter().map(|(range, bytes)| (range.clone(), bytes.clone())));
        }
        let bytes = ranges.iter().map(|range| found[range].clone()).collect();
        Ok(Parts { bytes, is_confirmed: !missing.is_empty() })
    }

    async fn fetch(
        self,
        ranges: Vec<Range<u64>>,
    ) -> Result<Arc<HashMap<Range<u64>, Bytes>>, Failure> {
        let get = |span| self.get_span(span, &ranges);
        let fetched = coalesce_ranges(&ranges, get, OBJECT_STORE_COALESCE_DEFAULT).await;
        let fetched = fetched.map(|slices| {
            let keep = |(range, slice)| (Range::clone(range), self.keep(range, slice));
            Arc::new(ranges.iter().zip(slices).map(keep).collect())
        });
        let mut fetches = self.object.fetches.lock();
        for range in &ranges {
            fetches.remove(range);
        }
        fetched
    }

    fn keep(&self, range: &Range<u64>, slice: Bytes) -> Bytes {
        let length = slice.len() as u64;
        if !self.blocks.accepts(&self.object, length) {
            return slice;
        }
        let Some(charge) = self.blocks.try_charge(&self.object, range, length) else {
            return slice;
        };
        // A slice would keep the whole response alive.
        self.blocks.keep(&self.object, range, Bytes::copy_from_slice(&slice), charge)
    }

    /// Gets `span`, which covers some of `ranges`.
    async fn get_span(&self, span: Range<u64>, ranges: &[Range<u64>]) -> Result<Bytes, Failure> {
        // A range may reach far past the end, so while that is unknown the charge is provisional.
        let size = self.object.meta().map(|meta| meta.size);
        let asked = span.end - span.start;
        let expected =
            asked.min(size.map_or(self.blocks.largest(), |s| s.saturating_sub(span.start)));
        let mut charge = self.blocks.charge(&self.object, &span, expected);

        let response = self.object.get(&*self.store, self.options(span.clone())).await?;
        for range in ranges {
            clamp(range, response.meta.size)?;
        }
        let length = response.range.end - response.range.start;
        if length != expected {
            drop(charge);
            charge = self.blocks.charge(&self.object, &span, length);
        }
        Ok(charge.attach(response.bytes().await?))
    }

    pub(super) fn options(&self, range: Range<u64>) -> GetOptions {
        GetOptions::new().with_range(Some(range)).with_extensions(self.extensions.clone())
    }
}

/// The part of `range` that lies in an object of `size`, which must not be none of it.
pub(super) fn clamp(range: &Range<u64>, size: u64) -> Result<Range<u64>, Error> {
    let clamped = GetRange::Bounded(range.clone()).as_range(size);
    clamped.map_err(|source| Error::Generic { store: "CachedStore", source: source.into() })
}
