use std::task::{Context, Poll, Waker};

use crate::atomic::Ordering::{AcqRel, Acquire};
use crate::platform::Futex;
use crate::{Mutex, contain};

/// No notification is pending and nobody waits.
const IDLE: u32 = 0;
/// A notification is pending. Set by `notify`, cleared by the waiter.
const NOTIFIED: u32 = 1;
/// The waiter sleeps on the futex, or is about to.
const SLEEPING: u32 = 2;
/// The waiter has left a `Waker`.
const PENDING: u32 = 3;

/// Wakes one waiter, which may be a blocked thread or a future.
///
/// A notification is kept until the waiter takes it, so the protocol is: check the condition,
/// wait, check again. Notifications that arrive together count as one. Whatever happened before
/// [`notify`](Self::notify) is visible after the wait that it ends.
#[derive(Debug, Default)]
pub struct Signal {
    state: Futex,
    waker: Mutex<Option<Waker>>,
}

impl Signal {
    /// Ends the current wait, or else the next one.
    ///
    /// This may run a `Waker`, which is foreign code: call it with no lock held. A panic in the
    /// waker goes no further, since the caller may be a `Drop`, or have others to wake.
    pub fn notify(&self) {
        match self.state.word().swap(NOTIFIED, AcqRel) {
            SLEEPING => self.state.wake(),
            PENDING => {
                let waker = self.waker.lock().take();
                contain(|| waker.map(Waker::wake));
            }
            _ => {}
        }
    }

    /// Blocks the thread until a notification arrives, and takes it.
    pub fn wait(&self) {
        while self.state.word().swap(SLEEPING, AcqRel) != NOTIFIED {
            self.state.sleep_if(SLEEPING);
        }
        self.take();
    }

    /// Takes a notification, or arranges for the task to be woken by the next.
    pub fn poll_wait(&self, context: &mut Context<'_>) -> Poll<()> {
        let replaced = self.waker.lock().replace(context.waker().clone());
        drop(replaced);
        if self.state.word().swap(PENDING, AcqRel) != NOTIFIED {
            return Poll::Pending;
        }
        self.take();
        Poll::Ready(())
    }

    /// Completes when a notification arrives, and takes it.
    pub async fn notified(&self) {
        std::future::poll_fn(|context| self.poll_wait(context)).await;
    }

    /// Spares the next `notify` a wake-up call. A swap, not a store, so that it also acquires a
    /// notification that has slipped in since the one that ended the wait.
    fn take(&self) {
        self.state.word().swap(IDLE, Acquire);
    }
}
