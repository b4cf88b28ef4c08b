//! A seeded stand-in for a cache and its users.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::checker::{Call, Checker, Violation};
use crate::{BlockId, BlockInfo, Departure, Evictor};

fn hash(value: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

#[derive(Clone, Copy)]
struct Cached {
    key: u64,
    weight: u64,
}

struct Workload<'a, E> {
    checker: &'a mut Checker<E>,
    seed: u64,
    draws: u64,
    /// By block index.
    blocks: Vec<Option<Cached>>,
}

pub(super) fn run<E: Evictor>(
    checker: &mut Checker<E>,
    seed: u64,
    steps: u64,
) -> Result<(), Violation> {
    let mut workload = Workload { checker, seed, draws: 0, blocks: Vec::new() };
    let keys = 2 + workload.below(steps / 4);
    let mut capacity = keys / 2;
    for step in 0..steps {
        // Half of the requests go round a loop.
        let key = if workload.below(2) == 0 { step % keys } else { workload.below(keys) };
        match workload.below(64) {
            0 => capacity = workload.below(keys),
            1..4 => workload.remove(key, Departure::Removed)?,
            4..7 => workload.reinsert(key, Departure::Replaced)?,
            7..9 => workload.remove(key, Departure::SetAside)?,
            9..13 => drop(workload.checker.make(Call::Propose(None))?),
            _ => workload.request(key)?,
        }
        workload.evict_down_to(capacity)?;
    }
    workload.checker.make(Call::Propose(None))?;
    workload.evict_down_to(0)?;
    workload.checker.make(Call::Propose(None)).map(drop)
}

impl<E: Evictor> Workload<'_, E> {
    fn below(&mut self, bound: u64) -> u64 {
        self.draws += 1;
        hash((self.seed, self.draws)) % bound
    }

    fn cached(&self) -> impl Iterator<Item = &Cached> {
        self.blocks.iter().flatten()
    }

    fn find(&self, key: u64) -> Option<BlockId> {
        let index = self.blocks.iter().position(|block| block.is_some_and(|it| it.key == key))?;
        Some(BlockId::new(index as u32))
    }

    fn weight(&mut self) -> u64 {
        let charge = u64::MAX - self.cached().map(|block| block.weight).sum::<u64>();
        match self.seed % 4 {
            0 => 1,
            1 => self.below(3),
            2 => 1 << self.below(32),
            _ => [0, 1, charge / 2, charge][self.below(4) as usize].min(charge),
        }
    }

    fn request(&mut self, key: u64) -> Result<(), Violation> {
        if let Some(block) = self.find(key) {
            return self.checker.make(Call::Touch(block)).map(drop);
        }
        // The search starts anywhere, so that a new block's id says nothing of its age.
        let start = self.below(self.blocks.len() as u64 + 1) as usize;
        let mut indices = (start..self.blocks.len()).chain(0..start);
        let index = indices.find(|&index| self.blocks[index].is_none()).unwrap_or_else(|| {
            self.blocks.push(None);
            self.blocks.len() - 1
        });
        let weight = self.weight();
        self.blocks[index] = Some(Cached { key, weight });
        let hash = if self.seed.is_multiple_of(3) { hash(key % 3) } else { hash(key) };
        let insert = Call::Insert(BlockId::new(index as u32), BlockInfo::new(weight, hash));
        self.checker.make(insert).map(drop)
    }

    fn reinsert(&mut self, key: u64, why: Departure) -> Result<(), Violation> {
        self.remove(key, why)?;
        self.request(key)
    }

    fn remove(&mut self, key: u64, why: Departure) -> Result<(), Violation> {
        self.find(key).map_or(Ok(()), |block| self.depart(block, why))
    }

    fn depart(&mut self, block: BlockId, why: Departure) -> Result<(), Violation> {
        self.blocks[block.index()] = None;
        self.checker.make(Call::Remove(block, why)).map(drop)
    }

    fn evict_down_to(&mut self, capacity: u64) -> Result<(), Violation> {
        let excess = self.cached().count().saturating_sub(capacity as usize);
        if excess == 0 {
            return Ok(());
        }
        // The first few victims may be pinned, or hit since the evictor last heard of them.
        let passed = self.below(8).saturating_sub(5) as usize;
        let offers = self.checker.make(Call::Propose(Some(passed + excess)))?;
        let (passed, taken) = offers.split_at(offers.len() - excess);
        for &block in passed {
            if self.below(2) == 0 {
                self.checker.make(Call::Touch(block))?;
            }
        }
        taken.iter().try_for_each(|&block| self.depart(block, Departure::Evicted))
    }
}
