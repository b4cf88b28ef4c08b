//! Reading the input through the block cache.

use anyhow::{Result, bail};
use ebbpool::{Cache, KIB, LoadError, MIB};
use indicatif::ProgressBar;

use super::census::Census;
use super::input::Input;
use super::pages::Pages;

/// Blocks of the input, by their number.
pub(super) type BlockCache = Cache<u64, Pages<u8>>;

/// The input, cut into blocks of equal size that are cached as they are scanned.
pub(super) struct Blocks {
    input: Input,
    cache: BlockCache,
    block_bytes: u64,
    progress: ProgressBar,
}

impl Blocks {
    pub(super) fn new(input: Input, cache: BlockCache, budget: u64, progress: ProgressBar) -> Self {
        let block_bytes = 1 << (budget / 64).clamp(KIB, MIB).ilog2();
        Self { input, cache, block_bytes, progress }
    }

    pub(super) fn input(&self) -> &Input {
        &self.input
    }

    /// Reads every block in order, loading those that are not cached.
    pub(super) fn scan(&self) -> Result<Census> {
        let mut census = Census::new();
        for number in 0..self.input.len().div_ceil(self.block_bytes) {
            let start = number * self.block_bytes;
            let len = self.block_bytes.min(self.input.len() - start) as usize;
            // Given the weight, the cache evicts before the loader allocates.
            let loaded = self.cache.get_or_load_weighted(number, Pages::<u8>::cost(len), || {
                let mut block = Pages::new(len)?;
                self.input.read_at(start, &mut block).map(|()| block)
            });
            match loaded {
                Ok(block) => census.add(&block),
                Err(LoadError::Loader(error)) => return Err(error),
                Err(refusal) => bail!("cannot scan: {refusal}"),
            }
            self.progress.inc(len as u64);
        }
        Ok(census)
    }

    /// Fills `bytes` from `offset`, for a reader that keeps its own copy: it uses the blocks that
    /// are cached, and caches no others.
    pub(super) fn read_at(&self, mut offset: u64, mut bytes: &mut [u8]) -> Result<()> {
        while !bytes.is_empty() {
            let within = (offset % self.block_bytes) as usize;
            let len = bytes.len().min(self.block_bytes as usize - within);
            let (part, rest) = bytes.split_at_mut(len);
            match self.cache.get(&(offset / self.block_bytes)) {
                Some(block) => part.copy_from_slice(&block[within..][..len]),
                None => self.input.read_at(offset, part)?,
            }
            self.progress.inc(len as u64);
            (offset, bytes) = (offset + len as u64, rest);
        }
        Ok(())
    }
}
