/// What a cache holds, and what it has done since it was built.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// The blocks in memory.
    pub blocks: u64,
    /// The sum of their weights.
    pub bytes: u64,
    /// All that the pool charges the cache: its blocks, those that have left but still have
    /// handles, room for those being loaded or unrolled, and the index of those on disk.
    pub charged_bytes: u64,
    /// Look-ups that found their block in memory.
    pub hits: u64,
    /// Look-ups that did not.
    pub misses: u64,
    /// Blocks that were evicted from memory.
    pub evictions: u64,
    /// The sum of their weights.
    pub evicted_bytes: u64,
    /// Blocks that were removed from memory because they had expired.
    pub expirations: u64,
    /// The blocks on disk. Some may be in memory too.
    pub disk_blocks: u64,
    /// What they take of the disk's quota.
    pub disk_bytes: u64,
    /// What the pool charges for their index.
    pub disk_index_bytes: u64,
    /// Blocks that were evicted from the disk.
    pub disk_evictions: u64,
    /// Blocks, or parts of streamed blocks, written to disk.
    pub disk_writes: u64,
    /// Blocks, or parts of streamed blocks, read back.
    pub disk_reads: u64,
    /// Reads and writes that the disk or the codec failed.
    pub disk_failures: u64,
    /// 1 if the evictor panicked or broke its contract, and was replaced.
    pub evictor_faults: u64,
}

impl CacheStats {
    /// The share of look-ups that hit, from 0 to 1. It is 0 before the first.
    pub fn hit_ratio(&self) -> f64 {
        self.hits as f64 / (self.hits + self.misses).max(1) as f64
    }
}
