//! One thread or async task, and what it holds between calls.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};

use fastrand::Rng;
use futures::FutureExt;
use futures::future::{Either, poll_fn, select};

use crate::blocks::Pin;
use crate::census::BUDGET;
use crate::task_calls::Query;
use crate::world::World;
use crate::{CALLS, mischief};

const CALLS_A_ROUND: u64 = 150;
const TURNS_A_ROUND: u64 = 8;

pub(crate) struct Worker {
    pub(crate) world: Arc<World>,
    pub(crate) rng: Rng,
    /// Whether it has a thread to itself.
    pub(crate) may_block: bool,
    pub(crate) query: Option<Query>,
    pub(crate) pins: Vec<Pin>,
}

struct ShakyWaker(Waker);

impl Wake for ShakyWaker {
    fn wake(self: Arc<Self>) {
        self.0.wake_by_ref();
        mischief::WAKER.may_panic();
    }
}

impl Worker {
    pub(crate) fn new(world: Arc<World>, rng: Rng, may_block: bool) -> Self {
        Self { world, rng, may_block, query: None, pins: Vec::new() }
    }

    /// Makes calls of every kind, and ends with whatever it then holds.
    pub(crate) async fn do_anything(mut self) -> Self {
        for _ in 0..CALLS_A_ROUND {
            match self.rng.u32(..100) {
                0..4 => survive(async { self.let_go() }).await,
                4..8 => tokio::task::yield_now().await,
                8..52 => survive(self.call_task()).await,
                _ => survive(self.call_storage()).await,
            }
        }
        self
    }

    /// Waits with no deadline, and only while it holds nothing, so that a lost wake-up is a hang.
    pub(crate) async fn take_turns(mut self) -> Self {
        survive(async { self.let_go() }).await;
        for _ in 0..TURNS_A_ROUND {
            survive(self.take_turn()).await;
        }
        self
    }

    fn let_go(&mut self) {
        drop((self.query.take(), std::mem::take(&mut self.pins)));
    }

    /// Mostly a small part of a worker's share of the budget, and sometimes several shares.
    pub(crate) fn bytes(&mut self) -> u64 {
        let most = BUDGET >> self.rng.u32(5..14);
        self.rng.u64(..most)
    }

    /// Whether to use the blocking form of a call.
    pub(crate) fn blocks(&mut self) -> bool {
        self.may_block && self.rng.u32(..4) > 0
    }
}

/// The panic hook has seen any panic that is not mischief.
async fn survive(call: impl Future<Output = ()>) {
    let _ = AssertUnwindSafe(call).catch_unwind().await;
    CALLS.fetch_add(1, Relaxed);
}

/// Runs `call` to its end, or drops it at some point. Its waker may panic.
pub(crate) async fn may_cancel<T>(rng: &mut Rng, call: impl Future<Output = T>) -> Option<T> {
    let mut call = pin!(call);
    match rng.u32(..16) {
        turns @ 0..4 => {
            let patience = pin!(async {
                for _ in 0..turns * turns {
                    tokio::task::yield_now().await;
                }
            });
            match select(call, patience).await {
                Either::Left((output, _)) => Some(output),
                Either::Right(_) => None,
            }
        }
        4 => {
            let poll = |context: &mut Context<'_>| -> Poll<T> {
                let waker = Arc::new(ShakyWaker(context.waker().clone())).into();
                call.as_mut().poll(&mut Context::from_waker(&waker))
            };
            Some(poll_fn(poll).await)
        }
        _ => Some(call.await),
    }
}
