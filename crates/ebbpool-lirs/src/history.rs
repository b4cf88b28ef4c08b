//! When the blocks that have left were last used.

/// A table in which a newer key overwrites an older one.
#[derive(Debug, Default)]
pub(crate) struct History {
    slots: Vec<(u32, u32)>,
}

impl History {
    pub(crate) fn record(&mut self, tag: u32, used_at: u32, blocks: usize) {
        if self.slots.len() < 2 * blocks {
            self.slots = vec![(0, 0); 4 * blocks];
        }
        let slot = tag as usize % self.slots.len();
        self.slots[slot] = (tag, used_at);
    }

    pub(crate) fn recall(&self, tag: u32) -> Option<u32> {
        let (found, used_at) = self.slots[(tag as usize).checked_rem(self.slots.len())?];
        (found == tag).then_some(used_at)
    }
}
