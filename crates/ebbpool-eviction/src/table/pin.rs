use std::ptr::NonNull;

use super::Header;
use super::hazards::HazardPointer;
use super::slots::SlotRef;
use crate::BlockId;

/// Keeps a block in its slot. The table must not be dropped while it has a filled slot.
#[must_use = "a pin has to be handed back to the table"]
pub(crate) struct Pin<K, V> {
    slot: SlotRef<(K, V)>,
    /// A whole word. Copying padding along with a narrower field, just after it is written, stalls.
    id: usize,
    /// `None` if the pin is counted in the block's word.
    hazard: Option<NonNull<HazardPointer>>,
}

// SAFETY: a pin shares the key and the value, and the last one takes them, as an `Arc` would.
unsafe impl<K: Send + Sync, V: Send + Sync> Send for Pin<K, V> {}
// SAFETY: as above.
unsafe impl<K: Send + Sync, V: Send + Sync> Sync for Pin<K, V> {}

impl<K, V> Pin<K, V> {
    /// # Safety
    ///
    /// The slot's word counts a pin that no other `Pin` stands for.
    #[inline]
    pub(super) unsafe fn counted(id: BlockId, slot: SlotRef<(K, V)>) -> Self {
        Self { slot, id: id.index(), hazard: None }
    }

    /// # Safety
    ///
    /// The caller set `hazard`, in the slot's table, and then saw that the block was shared.
    #[inline]
    pub(super) unsafe fn protected(
        id: BlockId,
        slot: SlotRef<(K, V)>,
        hazard: &HazardPointer,
    ) -> Self {
        Self { slot, id: id.index(), hazard: Some(hazard.into()) }
    }

    #[inline]
    pub(crate) fn id(&self) -> BlockId {
        BlockId::new(self.id as u32)
    }

    #[inline]
    pub(crate) fn header(&self) -> &Header {
        // SAFETY: a pinned slot is filled, so its chunk is allocated.
        unsafe { self.slot.header() }
    }

    #[inline]
    pub(crate) fn content(&self) -> &(K, V) {
        // SAFETY: a pinned slot cannot be frozen, and so is not emptied.
        unsafe { self.slot.content() }
    }

    #[inline]
    pub(crate) fn again(&self) -> Self {
        self.header().pin_again();
        Self { hazard: None, ..*self }
    }

    /// Unpins without a lock, or hands back a counted pin for [`Table::unpin`](super::Table::unpin).
    #[inline]
    pub(crate) fn release(self) -> Result<(), Self> {
        // SAFETY: the table is alive for as long as the hazard pointer is set.
        let counted = self.hazard.is_none_or(|hazard| unsafe { hazard.as_ref() }.clear());
        if !counted || self.header().unpin_unwatched() {
            Ok(())
        } else {
            Err(Self { hazard: None, ..self })
        }
    }
}
