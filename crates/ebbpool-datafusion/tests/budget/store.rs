use std::sync::Arc;

use anyhow::Result;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::prelude::{ParquetReadOptions, SessionConfig, SessionContext};
use ebbpool::MIB;
use ebbpool_datafusion::{Budget, CachedStore};
use futures::{TryStreamExt, poll};
use object_store::path::Path;
use object_store::{Error, GetOptions, ObjectStore, ObjectStoreExt};

use crate::spy::Spy;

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

    async fn start(&self) -> object_store::Result<bytes::Bytes> {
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
        let rig = Rig::stale().await?;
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
async fn a_revalidating_handle_sees_a_change_that_nothing_has_shown() -> Result<()> {
    let (stale, fresh) = (Rig::stale().await?, Rig::warm().await?);
    assert_eq!(stale.store.revalidating().get_range(&stale.path, 0..3).await?, "new");
    assert_eq!(fresh.store.revalidating().get_range(&fresh.path, 0..3).await?, "old");
    assert_eq!(fresh.inner.take_reads(), 0);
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
async fn bytes_in_a_readers_hands_do_not_keep_memory_from_a_query() -> Result<()> {
    let rig = Rig::warm().await?;
    let bytes = rig.start().await?;
    MemoryConsumer::new("join")
        .register(&rig.budget.memory_pool("query"))
        .try_grow(MIB as usize)?;
    assert_eq!(bytes, "old");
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
