use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::object_store::path::Path;
use datafusion::object_store::{Error, GetOptions, ObjectStore, ObjectStoreExt};
use datafusion::prelude::{ParquetReadOptions, SessionConfig, SessionContext};
use ebbpool::MIB;
use ebbpool_datafusion::{Budget, CachedStore};
use futures::{TryStreamExt, poll};

use crate::spy::Spy;
use crate::support::collect;

const OLD: &str = "old old old";
const NEW: &str = "new new new";

struct Rig {
    budget: Budget,
    inner: Arc<Spy>,
    store: CachedStore,
    path: Path,
}

impl Rig {
    /// One object, not yet read.
    async fn cold() -> Result<Self> {
        let (budget, inner) = (Budget::new(MIB)?, Arc::new(Spy::default()));
        let (store, path) = (budget.cache(inner.clone()), Path::from("object"));
        inner.put(&path, OLD.into()).await?;
        Ok(Self { budget, inner, store, path })
    }

    /// One object, whose start is cached.
    async fn warm() -> Result<Self> {
        let rig = Self::cold().await?;
        assert_eq!((rig.start().await?, rig.inner.take_reads()), ("old".into(), 1));
        Ok(rig)
    }

    /// A warm cache whose object has been replaced behind its back.
    async fn stale() -> Result<Self> {
        let rig = Self::warm().await?;
        rig.inner.put(&rig.path, NEW.into()).await?;
        Ok(rig)
    }

    /// The same, with a store that was promised that this would not happen.
    async fn unchecked() -> Result<Self> {
        let mut rig = Self::cold().await?;
        rig.store = rig.store.immutable();
        rig.start().await?;
        rig.inner.put(&rig.path, NEW.into()).await?;
        Ok(rig)
    }

    async fn start(&self) -> datafusion::object_store::Result<bytes::Bytes> {
        self.store.get_range(&self.path, 0..3).await
    }
}

#[tokio::test]
async fn a_range_is_fetched_once_and_charged() -> Result<()> {
    let rig = Rig::warm().await?;
    rig.store.list(None).try_collect::<Vec<_>>().await?;
    rig.store.head(&rig.path).await?;
    assert_eq!((rig.start().await?, rig.inner.take_reads()), ("old".into(), 0));
    assert!(rig.budget.manager().usage().storage > 0);
    Ok(())
}

#[tokio::test]
async fn readers_share_a_fetch_even_if_the_first_gives_up() -> Result<()> {
    let rig = Rig::cold().await?;
    let gate = rig.inner.gate.write().await;
    let mut first = rig.store.get_ranges(&rig.path, &[0..3, 4..7]);
    let mut others = Box::pin(futures::future::try_join_all((0..10).map(|_| rig.start())));
    assert!(poll!(&mut first).is_pending() && poll!(&mut others).is_pending());
    drop((first, gate));
    assert_eq!(others.await?, ["old"; 10]);
    assert_eq!(rig.inner.take_reads(), 1);
    Ok(())
}

#[tokio::test]
async fn every_reader_of_a_failed_fetch_gets_the_stores_error() -> Result<()> {
    let rig = Rig::cold().await?;
    rig.inner.delete(&rig.path).await?;
    let gate = rig.inner.gate.write().await;
    let mut reads = Box::pin(futures::future::join_all((0..10).map(|_| rig.start())));
    assert!(poll!(&mut reads).is_pending());
    drop(gate);
    assert!(reads.await.iter().all(|read| matches!(read, Err(Error::NotFound { .. }))));
    Ok(())
}

#[tokio::test]
async fn every_kind_of_write_invalidates() -> Result<()> {
    for write in ["put", "upload", "copy", "rename"] {
        let (rig, other) = (Rig::warm().await?, Path::from("other"));
        rig.store.put(&other, NEW.into()).await?;
        match write {
            "put" => drop(rig.store.put(&rig.path, NEW.into()).await?),
            "copy" => rig.store.copy(&other, &rig.path).await?,
            "rename" => rig.store.rename(&other, &rig.path).await?,
            _ => {
                let mut upload = rig.store.put_multipart(&rig.path).await?;
                upload.put_part(NEW.into()).await?;
                assert_eq!(rig.start().await?, "old");
                upload.complete().await?;
            }
        }
        assert_eq!(rig.start().await?, "new", "after {write}");
    }
    Ok(())
}

#[tokio::test]
async fn an_object_that_was_deleted_or_moved_is_not_found() -> Result<()> {
    let (deleted, moved, gone) = (Rig::warm().await?, Rig::warm().await?, Rig::warm().await?);
    deleted.store.delete(&deleted.path).await?;
    moved.store.rename(&moved.path, &"other".into()).await?;
    gone.inner.delete(&gone.path).await?;
    assert!(gone.store.head(&gone.path).await.is_err());
    for rig in [deleted, moved, gone] {
        assert!(matches!(rig.start().await, Err(Error::NotFound { .. })));
    }
    Ok(())
}

#[tokio::test]
async fn a_fetch_that_a_write_overtakes_is_not_served_afterwards() -> Result<()> {
    let rig = Rig::cold().await?;
    let gate = rig.inner.gate.write().await;
    let (mut before, mut after) = (Box::pin(rig.start()), Box::pin(rig.start()));
    assert!(poll!(&mut before).is_pending());
    rig.store.put(&rig.path, NEW.into()).await?;
    assert!(poll!(&mut after).is_pending());
    drop(gate);
    let (after, before) = futures::try_join!(after, before)?;
    assert_eq!([before, after, rig.start().await?], ["old", "new", "new"]);
    Ok(())
}

#[tokio::test]
async fn any_sight_of_a_newer_etag_invalidates() -> Result<()> {
    for sight in ["list", "offset", "delimiter", "head", "get", "range"] {
        let rig = Rig::unchecked().await?;
        let Rig { store, path, .. } = &rig;
        match sight {
            "list" => drop(store.list(None).try_next().await?),
            "offset" => drop(store.list_with_offset(None, &"a".into()).try_next().await?),
            "delimiter" => drop(store.list_with_delimiter(None).await?),
            "head" => drop(store.head(path).await?),
            "get" => drop(store.get(path).await?),
            _ => drop(store.get_range(path, 4..7).await?),
        }
        assert_eq!(rig.start().await?, "new", "after {sight}");
    }
    Ok(())
}

#[tokio::test]
async fn one_read_never_mixes_versions() -> Result<()> {
    let rig = Rig::stale().await?;
    assert_eq!(rig.store.get_ranges(&rig.path, &[0..3, 4..7]).await?, ["new", "new"]);
    Ok(())
}

#[tokio::test]
async fn a_read_sees_every_change_made_before_it() -> Result<()> {
    let rig = Rig::warm().await?;
    for store in [rig.store.clone(), rig.store.revalidating(), rig.store.immutable().revalidating()]
    {
        for text in ["one", "two", "six"] {
            rig.inner.put(&rig.path, text.into()).await?;
            assert_eq!(store.get_range(&rig.path, 0..3).await?, text);
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_hit_costs_one_head_unless_the_store_is_immutable() -> Result<()> {
    let (checked, unchecked) = (Rig::warm().await?, Rig::unchecked().await?);
    for (rig, heads) in [(checked, 1), (unchecked, 0)] {
        rig.inner.take_reads();
        assert_eq!(rig.start().await?, "old");
        assert_eq!((rig.inner.take_reads(), rig.inner.take_heads()), (0, heads));
    }
    Ok(())
}

#[tokio::test]
async fn an_object_with_no_etag_and_no_time_is_not_cached() -> Result<()> {
    let rig = Rig::cold().await?;
    rig.inner.is_anonymous.store(true, Relaxed);
    assert_eq!(rig.start().await?, "old");
    rig.inner.put(&rig.path, NEW.into()).await?;
    assert_eq!(rig.start().await?, "new");
    assert_eq!(rig.budget.manager().usage().storage, 0);
    Ok(())
}

#[tokio::test]
async fn conditions_are_judged_by_the_store() -> Result<()> {
    let rig = Rig::warm().await?;
    let e_tag = rig.store.head(&rig.path).await?.e_tag;
    let start = GetOptions::new().with_range(Some(0..3));

    let unless_same =
        rig.store.get_opts(&rig.path, start.clone().with_if_none_match(e_tag.clone()));
    assert!(matches!(unless_same.await, Err(Error::NotModified { .. })));
    assert_eq!((rig.start().await?, rig.inner.take_reads()), ("old".into(), 1));

    rig.inner.put(&rig.path, NEW.into()).await?;
    let if_same = rig.store.get_opts(&rig.path, start.with_if_match(e_tag));
    assert!(matches!(if_same.await, Err(Error::Precondition { .. })));
    assert_eq!(rig.start().await?, "new");
    Ok(())
}

#[tokio::test]
async fn random_reads_and_writes_under_pressure_match_the_inner_store() -> Result<()> {
    let Rig { budget, inner, store, .. } = Rig::cold().await?;
    let query = MemoryConsumer::new("query").register(&budget.memory_pool("query"));
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..3000 {
        let path = Path::from(random.u8(..4).to_string());
        let mut range = || {
            let start = random.u64(..8) * 1000;
            start..start + random.u64(1..5) * 1000
        };
        let ranges = [range(), range()];
        match random.u8(..20) {
            0 => {
                let mut data = vec![0; random.usize(..10_000)];
                random.fill(&mut data);
                store.put(&path, data.into()).await?;
            }
            1 => query.try_resize(MIB as usize - random.usize(..50_000))?,
            2..10 => assert_eq!(
                store.get_ranges(&path, &ranges).await.ok(),
                futures::future::try_join_all(ranges.map(|r| inner.get_range(&path, r))).await.ok()
            ),
            _ => assert_eq!(
                store.get_range(&path, ranges[0].clone()).await.ok(),
                inner.get_range(&path, ranges[0].clone()).await.ok()
            ),
        }
    }
    let manager = budget.manager().clone();
    drop((budget, store, query));
    assert_eq!((manager.usage().storage, manager.usage().execution), (0, 0));
    Ok(())
}

#[tokio::test]
async fn bytes_stay_charged_until_their_reader_drops_them() -> Result<()> {
    let rig = Rig::warm().await?;
    let join = MemoryConsumer::new("join").register(&rig.budget.memory_pool("query"));
    let slice = rig.start().await?.slice(1..);
    rig.store.put(&rig.path, NEW.into()).await?;
    assert!(join.try_grow(MIB as usize).is_err());
    drop(slice);
    join.try_grow(MIB as usize)?;

    // With no room at all, a read runs into debt.
    let bytes = rig.start().await?;
    assert_eq!((&bytes[..], rig.budget.manager().usage().debt), (&b"new"[..], 3));
    drop(bytes);
    assert_eq!(rig.budget.manager().usage().debt, 0);
    Ok(())
}

#[tokio::test]
async fn bytes_are_charged_while_they_are_fetched() -> Result<()> {
    let rig = Rig::cold().await?;
    rig.inner.put(&rig.path, vec![1; 200_000].into()).await?;
    let _gate = rig.inner.gate.write().await;
    let mut read = rig.store.get_ranges(&rig.path, &[0..100_000, 100_000..200_000]);
    assert!(poll!(&mut read).is_pending());
    assert_eq!(rig.budget.manager().usage().storage, 200_000);
    drop(read);
    assert_eq!(rig.budget.manager().usage().storage, 0);
    Ok(())
}

#[tokio::test]
async fn a_long_range_is_streamed_and_cached_in_chunks() -> Result<()> {
    let Rig { budget, inner, store, path } = Rig::cold().await?;
    let mut data = vec![0; 5 * MIB as usize];
    fastrand::Rng::with_seed(1).fill(&mut data);
    inner.put(&path, data.clone().into()).await?;

    for (range, reads) in [(7..500_000, 1), (7..500_000, 0), (7..800_000, 1), (1..u64::MAX, 1)] {
        let response = store.get_opts(&path, GetOptions::new().with_range(Some(range))).await?;
        let mut expected = &data[response.range.start as usize..response.range.end as usize];
        let mut chunks = response.into_stream();
        while let Some(chunk) = chunks.try_next().await? {
            assert!(chunk.len() <= 64 << 10 && budget.manager().usage().debt == 0);
            expected = expected.strip_prefix(&chunk[..]).expect("the bytes are the object's");
        }
        assert_eq!((expected.len(), inner.take_reads()), (0, reads));
    }
    Ok(())
}

#[tokio::test]
async fn a_stream_fails_rather_than_mix_versions() -> Result<()> {
    let Rig { inner, store, path, .. } = Rig::cold().await?;
    inner.put(&path, vec![1; 400_000].into()).await?;
    store.get_range(&path, 0..200_000).await?;
    let response = store.get_opts(&path, GetOptions::new().with_range(Some(0..400_000))).await?;
    inner.put(&path, vec![2; 400_000].into()).await?;
    assert!(matches!(response.bytes().await, Err(Error::Precondition { .. })));
    assert_eq!(store.get_range(&path, 0..400_000).await?, vec![2; 400_000]);
    Ok(())
}

#[tokio::test]
async fn a_parquet_table_is_read_once_and_its_metadata_gives_way_too() -> Result<()> {
    let Rig { budget, inner, store, .. } = Rig::cold().await?;
    let runtime = budget.runtime().build_arc()?;
    let footers = runtime.cache_manager.get_file_metadata_cache();
    let context = SessionContext::new_with_config_rt(SessionConfig::new(), runtime);
    context.register_object_store(ObjectStoreUrl::parse("spy://a")?.as_ref(), Arc::new(store));
    context.sql("copy (select * from range(1000)) to 'spy://a/t.parquet'").await?.collect().await?;
    context.register_parquet("t", "spy://a/t.parquet", ParquetReadOptions::default()).await?;

    let sum = async || context.sql("select sum(value) from t").await?.collect().await;
    let cold = sum().await?;
    assert!(inner.take_reads() > 0);
    assert_eq!((sum().await?, inner.take_reads()), (cold, 0));
    assert_eq!(footers.list_entries().len(), 1);

    MemoryConsumer::new("join").register(&budget.memory_pool("query")).try_grow(MIB as usize)?;
    assert!(footers.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_limit_on_the_metadata_cache_is_kept() -> Result<()> {
    let Rig { budget, inner, .. } = Rig::cold().await?;
    let context = budget.session()?;
    context.register_object_store(ObjectStoreUrl::parse("spy://a")?.as_ref(), inner);
    for file in 0..10 {
        collect(&context, &format!("copy (select {file} as n) to 'spy://a/t/{file}.parquet'"))
            .await?;
    }
    context.register_parquet("t", "spy://a/t/", ParquetReadOptions::default()).await?;

    let footers = context.runtime_env().cache_manager.get_file_metadata_cache();
    for (limit, kept) in [("0", 0..=0), ("8K", 1..=9), ("1M", 10..=10), ("0", 0..=0)] {
        context.sql(&format!("set datafusion.runtime.metadata_cache_limit = '{limit}'")).await?;
        collect(&context, "select sum(n) from t").await?;
        assert!(kept.contains(&footers.len()), "{} in {limit}", footers.len());
    }
    Ok(())
}

#[tokio::test]
async fn listings_and_statistics_are_charged_expire_and_give_way() -> Result<()> {
    let Rig { budget, inner, .. } = Rig::cold().await?;
    let context = budget.session()?;
    context.register_object_store(ObjectStoreUrl::parse("spy://a")?.as_ref(), inner);
    collect(&context, "copy (select 1 as n) to 'spy://a/t/1.parquet'").await?;
    let create = "create external table t stored as parquet location 'spy://a/t/'";
    let caches = Arc::clone(&context.runtime_env().cache_manager);
    let (listings, statistics) =
        (caches.get_list_files_cache().unwrap(), caches.get_file_statistic_cache().unwrap());
    let charged = || {
        let caches = budget.manager().snapshot().caches;
        ["file listings", "file statistics"]
            .map(|name| caches.iter().any(|cache| cache.name == name && cache.bytes > 0))
    };

    collect(&context, create).await?;
    collect(&context, "select sum(n) from t").await?;
    assert_eq!(charged(), [true; 2]);
    MemoryConsumer::new("join").register(&budget.memory_pool("query")).try_grow(MIB as usize)?;
    assert_eq!(charged(), [false; 2]);

    collect(&context, "select sum(n) from t").await?;
    let of_table = || listings.list_entries().into_iter().find(|(key, _)| key.table.is_some());
    let (key, listing) = of_table().unwrap();
    assert!(!statistics.is_empty());
    collect(&context, "drop table t").await?;
    assert!(of_table().is_none());

    for (seconds, is_kept) in [(3600, true), (0, false)] {
        listings.update_cache_ttl(Some(std::time::Duration::from_secs(seconds)));
        listings.put(&key, listing.value.clone());
        assert_eq!(listings.get(&key).is_some(), is_kept);
    }
    Ok(())
}
