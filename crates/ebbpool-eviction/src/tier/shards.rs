//! A hash table that grows and shrinks a small piece at a time.

use hashbrown::HashTable;

use crate::table::KeyHash;

/// A shard is split rather than pass this size, which is 7/8 of a power of two and so fills it.
const SHARD_LEN: usize = 896;

/// An item that remembers its key's hash.
pub(super) trait Hashed {
    fn key_hash(&self) -> KeyHash;
}

/// The items whose hashes are from `first` up to the next shard's.
struct Shard<T> {
    first: u32,
    items: HashTable<T>,
}

/// Small tables, each for a range of hashes. No call rehashes more than one of them.
pub(super) struct Shards<T> {
    /// In order. The first, if there is one, starts at 0.
    shards: Vec<Shard<T>>,
    len: usize,
}

impl<T> Default for Shards<T> {
    fn default() -> Self {
        Self { shards: Vec::new(), len: 0 }
    }
}

fn spread<T: Hashed>(item: &T) -> u64 {
    item.key_hash().spread()
}

impl<T: Hashed> Shards<T> {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The first item that has this hash and passes the test.
    #[inline]
    pub(super) fn find(&self, hash: KeyHash, mut test: impl FnMut(&T) -> bool) -> Option<&T> {
        let items = &self.shards[self.position(hash.into())?].items;
        items.find(hash.spread(), |item| item.key_hash() == hash && test(item))
    }

    /// Some items whose hashes are `first` or more, and the least hash of those that are left. An
    /// item that stays in the table is on exactly one page, whatever changes between the calls.
    pub(super) fn page(&self, first: u32) -> (impl Iterator<Item = &T>, Option<u32>) {
        let shard = self.position(first);
        let items = shard.into_iter().flat_map(|shard| &self.shards[shard].items);
        let next = shard.and_then(|shard| self.shards.get(shard + 1)).map(|next| next.first);
        (items.filter(move |item| u32::from(item.key_hash()) >= first), next)
    }

    pub(super) fn insert(&mut self, item: T) {
        let hash = item.key_hash().into();
        match self.position(hash) {
            None => self.shards.push(Shard { first: 0, items: HashTable::new() }),
            Some(shard) if self.shards[shard].items.len() >= SHARD_LEN => self.split(shard),
            Some(_) => {}
        }
        let shard = self.position(hash).expect("there is a shard");
        self.shards[shard].items.insert_unique(spread(&item), item, spread);
        self.len += 1;
    }

    pub(super) fn remove(&mut self, hash: KeyHash, is_it: impl Fn(&T) -> bool) -> Option<T> {
        let shard = self.position(hash.into())?;
        let items = &mut self.shards[shard].items;
        let is_it = |item: &T| item.key_hash() == hash && is_it(item);
        let (item, _) = items.find_entry(hash.spread(), is_it).ok()?.remove();
        self.len -= 1;
        if items.is_empty() && shard > 0 {
            self.shards.remove(shard);
        } else if items.len() < items.capacity() / 4 {
            items.shrink_to_fit(spread);
        }
        Some(item)
    }

    #[inline]
    fn position(&self, hash: u32) -> Option<usize> {
        self.shards.partition_point(|shard| shard.first <= hash).checked_sub(1)
    }

    /// Moves the upper half of a shard's range to a new shard, unless the range is a single hash.
    fn split(&mut self, shard: usize) {
        let last = self.shards.get(shard + 1).map_or(u32::MAX, |next| next.first - 1);
        let Shard { first, items } = &mut self.shards[shard];
        if *first < last {
            let mut upper = Shard { first: first.midpoint(last) + 1, items: HashTable::new() };
            for item in std::mem::take(items) {
                let is_upper = u32::from(item.key_hash()) >= upper.first;
                let half = if is_upper { &mut upper.items } else { &mut *items };
                half.insert_unique(spread(&item), item, spread);
            }
            self.shards.insert(shard + 1, upper);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Hashed for u32 {
        fn key_hash(&self) -> KeyHash {
            (*self).into()
        }
    }

    #[test]
    fn tables_stay_small_and_pages_miss_nothing_while_others_come_and_go() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut shards = Shards::default();
        let mut lasting: Vec<_> = (0..5000).map(|_| random.u32(..) & !1).collect();
        lasting.iter().for_each(|&item| shards.insert(item));

        let (mut seen, mut passing, mut next) = (Vec::new(), Vec::new(), Some(0));
        while let Some(first) = next {
            let page;
            (page, next) = shards.page(first);
            seen.extend(page.copied().filter(|item| item % 2 == 0));
            passing.extend((0..1000).map(|_| random.u32(..) | 1).inspect(|&it| shards.insert(it)));
            for item in passing.split_off(passing.len() * 9 / 10) {
                assert_eq!(shards.remove(item.into(), |_| true), Some(item));
            }
            assert!(shards.shards.iter().all(|shard| shard.items.capacity() <= 2 * SHARD_LEN));
        }
        seen.sort_unstable();
        lasting.sort_unstable();
        assert_eq!(seen, lasting);

        for item in lasting.into_iter().chain(passing) {
            assert_eq!(shards.remove(item.into(), |_| true), Some(item));
        }
        assert_eq!((shards.len(), shards.shards.len()), (0, 1));
    }

    #[test]
    fn any_number_of_items_may_share_a_hash() {
        let mut shards = Shards::default();
        (0..2000).for_each(|_| shards.insert(7));
        assert_eq!(std::iter::from_fn(|| shards.remove(7.into(), |_| true)).count(), 2000);
    }
}
