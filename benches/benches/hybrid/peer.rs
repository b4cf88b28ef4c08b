//! foyer's hybrid cache, set up for its best hit ratio.
//!
//! It has one shard, so that none of its memory is stranded. Its unit of eviction on disk is 1 MiB
//! and not the default of 16, which would be a quarter of this disk. Requests pause for its writes,
//! since it drops those that queue up. Its index and its write buffers are not counted as memory.

use foyer::{
    BlockEngineConfig, DeviceBuilder, EvictionConfig, FsDeviceBuilder, HybridCache,
    HybridCacheBuilder, HybridCachePolicy, LfuConfig, LruConfig, S3FifoConfig,
};

use crate::BLOCK;

const EVICTION_UNIT: usize = 1 << 20;
/// The requests between two pauses. Their blocks fit in one unit of eviction.
const PAUSE_EVERY: usize = 32;

pub(crate) fn best_hits(keys: &[usize], memory: u64, disk: u64) -> anyhow::Result<usize> {
    let evictors: [EvictionConfig; 3] =
        [LruConfig::default().into(), LfuConfig::default().into(), S3FifoConfig::default().into()];
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut best = 0;
    for evictor in evictors {
        for policy in [HybridCachePolicy::WriteOnEviction, HybridCachePolicy::WriteOnInsertion] {
            best =
                best.max(runtime.block_on(hits(keys, (memory, disk), evictor.clone(), policy))?);
        }
    }
    Ok(best)
}

async fn hits(
    keys: &[usize],
    (memory, disk): (u64, u64),
    evictor: EvictionConfig,
    policy: HybridCachePolicy,
) -> anyhow::Result<usize> {
    let folder = tempfile::tempdir()?;
    let device = FsDeviceBuilder::new(folder.path()).with_capacity(disk as usize).build()?;
    let cache: HybridCache<u64, Vec<u8>> = HybridCacheBuilder::new()
        .with_policy(policy)
        .with_flush_on_close(false)
        .memory(memory as usize)
        .with_shards(1)
        .with_eviction_config(evictor)
        .with_weighter(|_: &u64, block: &Vec<u8>| block.len())
        .storage()
        .with_engine_config(BlockEngineConfig::new(device).with_block_size(EVICTION_UNIT))
        .build()
        .await?;
    let mut hits = 0;
    for keys in keys.chunks(PAUSE_EVERY) {
        for key in keys.iter().map(|&key| key as u64) {
            match cache.get(&key).await? {
                Some(block) => hits += usize::from(block[0] == key as u8),
                None => drop(cache.insert(key, vec![key as u8; BLOCK as usize])),
            }
        }
        cache.storage().wait().await;
    }
    cache.close().await?;
    Ok(hits)
}
