//! What a request wants, and what the pool's figures mean for it.

use ebbpool_policy::{Claim, Offer, Terms};
use ebbpool_sync::atomic::Ordering::Relaxed;

use crate::accounting::{InHand, View};
use crate::arbiter::Outlook;
use crate::task::TaskState;

/// Which call a request came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Style {
    Try,
    Grow,
    TryAcquire,
    Acquire,
    Admit,
}

impl Style {
    pub(super) fn may_wait(self) -> bool {
        !matches!(self, Self::Try | Self::TryAcquire)
    }

    fn takes_part(self) -> bool {
        matches!(self, Self::Acquire | Self::TryAcquire)
    }
}

/// The part of a request that its outlook depends on. The queue keeps a copy for each sleeper,
/// so whoever wakes it applies the same rule as the request itself.
#[derive(Clone, Copy)]
pub(crate) struct Want {
    pub(crate) style: Style,
    pub(crate) claim: Claim,
    /// All that the caches could yield, once an eviction has failed.
    pub(crate) evictable: u64,
    /// Whether this is working memory for a spill, which may pass caps and use earmarks.
    scratch: bool,
}

impl Want {
    pub(crate) fn new(style: Style, claim: Claim) -> Self {
        Self { style, claim, evictable: u64::MAX, scratch: false }
    }

    pub(super) fn make_scratch(&mut self) {
        self.style = if self.style.takes_part() { Style::TryAcquire } else { Style::Try };
        (self.scratch, self.claim.spillable) = (true, false);
    }

    pub(super) fn start_afresh(&mut self) {
        (self.evictable, self.claim.last_resort) = (u64::MAX, false);
    }

    pub(crate) fn without_pins(self) -> Self {
        Self { evictable: u64::MAX, ..self }
    }

    pub(crate) fn eviction_failed(&self) -> bool {
        self.evictable < u64::MAX
    }

    fn terms(&self, task: &TaskState, view: &View) -> Terms {
        let mut claim = self.claim;
        // With no task running, no release will make room for an admission.
        claim.last_resort |= self.style == Style::Admit && view.load.execution == 0;
        let terms = task.pool.terms_for(task, view, &claim);
        if self.scratch { Terms { cap: task.limit, floor: 0, ..terms } } else { terms }
    }

    /// Sets the policy's terms against the pool's figures, with `others` earmarked for others.
    /// Also returns the terms, for the booking and the eviction to check again as they act.
    pub(crate) fn offer(
        &self,
        task: &TaskState,
        mut view: View,
        others: u64,
        in_hand: InHand,
    ) -> (Offer, Terms) {
        view.load.execution = view.load.execution.saturating_sub(in_hand);
        let View { load, free, held, .. } = view;
        let terms = self.terms(task, &view);

        let free = i128::from(free.bytes()) + i128::from(in_hand);
        let protected = if free < 0 { 0 } else { terms.protected };
        let leaving = task.pool.ledger.leaving().load(Relaxed);
        let others = if self.scratch { 0 } else { i128::from(others) };
        let below_limit = i128::from(terms.execution_limit) - i128::from(load.execution);
        // The unused part of a guarantee is paid for, so it needs nothing of the pool.
        let prepaid = task.charge(held) - held.bytes();
        let with_prepaid = |room: i128| {
            let room = if self.claim.bytes <= prepaid { room.max(0) } else { room };
            room + i128::from(prepaid)
        };
        let offer = Offer {
            below_cap: i128::from(terms.cap) - i128::from(held.bytes()),
            below_floor: terms.floor.saturating_sub(held.bytes()),
            below_limit: with_prepaid(below_limit - others),
            free: with_prepaid(free - others),
            unprotected: if load.layout.shared {
                load.storage.saturating_sub(protected).saturating_sub(leaving)
            } else {
                0
            },
        };
        (offer, Terms { protected, ..terms })
    }

    pub(crate) fn outlook(&self, offer: &Offer) -> Outlook {
        let bytes = self.claim.bytes;
        if self.style.takes_part() {
            let ready = self.eviction(offer) > 0 || offer.partial_grant(bytes).is_some();
            return if ready { Outlook::Ready } else { Outlook::Short(bytes) };
        }
        match (offer.excess(bytes), offer.shortfall(bytes, self.evictable)) {
            (0, 0) => Outlook::Ready,
            (0, short) => Outlook::Short(short),
            (excess, _) => Outlook::OverCap(excess),
        }
    }

    /// The bytes to evict first. Eviction is all or nothing, so none if it is known to fail.
    pub(super) fn eviction(&self, offer: &Offer) -> u64 {
        Some(offer.eviction(self.claim.bytes)).filter(|&bytes| bytes <= self.evictable).unwrap_or(0)
    }

    /// The bytes to grant when the outlook is `Ready` and there is nothing to evict.
    pub(super) fn grant(&self, offer: &Offer) -> u64 {
        let bytes = self.claim.bytes;
        if self.style.takes_part() { offer.partial_grant(bytes).unwrap_or(0) } else { bytes }
    }

    /// The most that is worth earmarking.
    pub(crate) fn target(&self, task: &TaskState, offer: &Offer) -> u64 {
        let held = task.holding.load();
        let bytes = match self.style {
            Style::Admit => 0,
            Style::Acquire | Style::TryAcquire => offer.within_cap(self.claim.bytes),
            Style::Grow | Style::Try => self.claim.bytes,
        };
        bytes.saturating_sub(task.charge(held) - held.bytes())
    }
}
