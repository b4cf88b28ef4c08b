//! Blocking and async calls share their code: each is one `async fn`, told who is calling.

use std::task::{Context, Poll, Waker};

use crate::Signal;

/// Tells the running threads apart. Unlike std's, it also tells loom's threads apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ThreadId(pub usize);

impl ThreadId {
    /// The thread that calls this. It is never 0.
    #[inline]
    pub fn current() -> Self {
        crate::thread_local! {
            static MARKER: u8 = const { 0 };
        }
        MARKER.with(|marker| Self(std::ptr::from_ref(marker).addr()))
    }
}

/// How a caller waits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// It blocks its thread, so its future never suspends: run that with [`finish_blocking`].
    Blocking,
    /// It yields to an executor.
    Async,
}

impl Caller {
    /// Waits for `signal`, and takes the notification.
    pub async fn wait(self, signal: &Signal) {
        match self {
            Self::Blocking => signal.wait(),
            Self::Async => signal.notified().await,
        }
    }

    /// The thread that is held up while this caller waits.
    #[inline]
    pub fn thread(self) -> Option<ThreadId> {
        (self == Self::Blocking).then(ThreadId::current)
    }
}

/// Runs the future of a [`Caller::Blocking`] to its end.
#[inline]
pub fn finish_blocking<F: Future>(future: F) -> F::Output {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => unreachable!("a blocking call never suspends"),
    }
}
