//! Doubly linked lists in one dense array.
//!
//! Every read of a cached block moves it to the back of a list. With a `BTreeMap` that added a fifth
//! to the time of a 4 KiB read, and a slab would keep the memory of the most blocks that it ever had.

use std::ops::{Index, IndexMut};

/// The array is in chunks of this many nodes, so that it grows and shrinks without a long copy.
///
/// A chunk is over 64 KiB. Freeing that much makes glibc merge the small pieces freed since the
/// last time, which it would otherwise do for millions of blocks in one call, and for a second.
const CHUNK: usize = 4096;
/// Moves are made this many at a time, so that the processor fetches their nodes in parallel.
const MOVE_BATCH: usize = 32;

/// Where an item is. Only [`Lists::remove`] changes that.
pub(crate) type Position = u32;
const NONE: Position = Position::MAX;

#[derive(Debug)]
struct Node<T> {
    item: T,
    list: usize,
    previous: Position,
    next: Position,
}

/// All chunks but the last are full, and that is not empty.
#[derive(Debug)]
struct Nodes<T>(Vec<Vec<Node<T>>>);

impl<T> Nodes<T> {
    fn len(&self) -> usize {
        self.0.last().map_or(0, |last| (self.0.len() - 1) * CHUNK + last.len())
    }

    fn push(&mut self, node: Node<T>) {
        match self.0.last_mut().filter(|last| last.len() < CHUNK) {
            Some(last) => last.push(node),
            None => self.0.push(vec![node]),
        }
    }

    fn pop(&mut self) -> Option<Node<T>> {
        let last = self.0.last_mut()?;
        let node = last.pop();
        if last.is_empty() {
            self.0.pop();
        } else if last.len() < last.capacity() / 4 {
            last.shrink_to_fit();
        }
        node
    }
}

impl<T> Index<Position> for Nodes<T> {
    type Output = Node<T>;

    fn index(&self, at: Position) -> &Node<T> {
        &self.0[at as usize / CHUNK][at as usize % CHUNK]
    }
}

impl<T> IndexMut<Position> for Nodes<T> {
    fn index_mut(&mut self, at: Position) -> &mut Node<T> {
        &mut self.0[at as usize / CHUNK][at as usize % CHUNK]
    }
}

/// `N` lists. Each item is in one of them.
#[derive(Debug)]
pub(crate) struct Lists<T, const N: usize> {
    nodes: Nodes<T>,
    fronts: [Position; N],
    backs: [Position; N],
    /// The moves that have yet to be made, each with its list. Every other call makes them first.
    moves: Vec<(Position, usize)>,
}

impl<T, const N: usize> Lists<T, N> {
    pub(crate) fn new() -> Self {
        Self { nodes: Nodes(Vec::new()), fronts: [NONE; N], backs: [NONE; N], moves: Vec::new() }
    }

    pub(crate) fn front(&mut self, list: usize) -> Option<&T> {
        self.catch_up();
        (self.fronts[list] != NONE).then(|| &self.nodes[self.fronts[list]].item)
    }

    pub(crate) fn push_back(&mut self, list: usize, item: T) -> Position {
        self.catch_up();
        let at = Position::try_from(self.nodes.len()).ok().filter(|&at| at != NONE);
        let at = at.expect("a cache has fewer than 2^32 blocks on disk");
        self.nodes.push(Node { item, list, previous: NONE, next: NONE });
        self.link_at_back(at, list);
        at
    }

    pub(crate) fn move_to_back(&mut self, at: Position, list: usize) {
        self.moves.push((at, list));
        if self.moves.len() == MOVE_BATCH {
            self.catch_up();
        }
    }

    /// Drops the item at `at`, and returns the one that has been moved there, if any.
    pub(crate) fn remove(&mut self, at: Position) -> Option<&T> {
        self.catch_up();
        self.unlink(at);
        let last = self.nodes.pop().filter(|_| at as usize != self.nodes.len())?;
        self.connect(last.list, last.previous, at);
        self.connect(last.list, at, last.next);
        self.nodes[at] = last;
        Some(&self.nodes[at].item)
    }

    fn catch_up(&mut self) {
        for index in 0..self.moves.len() {
            let (at, list) = self.moves[index];
            self.unlink(at);
            self.link_at_back(at, list);
        }
        self.moves.clear();
    }

    fn link_at_back(&mut self, at: Position, list: usize) {
        self.nodes[at].list = list;
        self.connect(list, self.backs[list], at);
        self.connect(list, at, NONE);
    }

    fn unlink(&mut self, at: Position) {
        let Node { list, previous, next, .. } = self.nodes[at];
        self.connect(list, previous, next);
    }

    /// Makes two nodes neighbours. `NONE` stands for either end of the list.
    fn connect(&mut self, list: usize, first: Position, second: Position) {
        *if first == NONE { &mut self.fronts[list] } else { &mut self.nodes[first].next } = second;
        *if second == NONE { &mut self.backs[list] } else { &mut self.nodes[second].previous } =
            first;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn lists_keep_their_order_as_the_array_grows_and_shrinks() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut lists, mut positions) = (Lists::<u32, 2>::new(), HashMap::new());
        let mut expected: Vec<(u32, usize)> = Vec::new();
        for step in 0..30_000 {
            let (list, removals) = (random.usize(..2), if step < 12_000 { 1 } else { 6 });
            let action = random.u8(..10);
            if action >= 7 || (action > 2 && step < 12_000) || expected.is_empty() {
                positions.insert(step, lists.push_back(list, step));
                expected.push((step, list));
            } else {
                let (item, _) = expected.remove(random.usize(..expected.len()));
                let at = positions[&item];
                if action < removals {
                    positions.extend(lists.remove(at).map(|&moved| (moved, at)));
                } else {
                    lists.move_to_back(at, list);
                    expected.push((item, list));
                }
            }
            assert_eq!(lists.nodes.len(), expected.len());
            if step % 5 == 0 {
                let front = expected.iter().find(|it| it.1 == list).map(|it| &it.0);
                assert_eq!(lists.front(list), front);
            }
        }
        for (item, list) in expected {
            assert_eq!(lists.front(list), Some(&item));
            let at = positions[&item];
            positions.extend(lists.remove(at).map(|&moved| (moved, at)));
        }
        assert!(lists.nodes.0.is_empty());
    }
}
