use std::collections::VecDeque;
use std::fmt::Debug;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use ebbpool_policy::{Policy, Unified};
use ebbpool_pool::{
    Account, BoxError, Demand, Error, ErrorKind, Pool, Purpose, Reclaim, Reservation, Spill,
    Spillable, Task,
};

/// A pool that checks, when the test ends, that everything has come back.
pub(crate) struct Checked(pub(crate) Pool);

/// Nothing is protected.
pub(crate) fn pool() -> Checked {
    pool_with(1000, unified(0.0))
}

/// No request ever runs out of patience, so no test depends on how long it takes.
pub(crate) fn pool_with(budget: u64, policy: impl Policy) -> Checked {
    Checked(Pool::builder(budget).policy(policy).patience(Duration::MAX).build().unwrap())
}

/// Every request acts as one that has waited for long.
pub(crate) fn impatient(policy: impl Policy) -> Checked {
    Checked(Pool::builder(1000).policy(policy).patience(Duration::ZERO).build().unwrap())
}

pub(crate) fn unified(protected: f64) -> Unified {
    Unified::new(protected).unwrap()
}

impl Checked {
    /// A reservation that holds `bytes`, in a new task of the same name.
    pub(crate) fn holder(&self, name: &str, bytes: u64) -> Reservation {
        holding(&self.task(name), name, bytes)
    }

    pub(crate) fn held(&self) -> (u64, u64) {
        let usage = self.usage();
        (usage.execution, usage.storage)
    }

    pub(crate) fn waiters(&self) -> u32 {
        self.snapshot().tasks.iter().map(|task| task.waiting).sum()
    }

    /// Returns once other threads have put this many requests in the queue.
    pub(crate) fn await_waiters(&self, count: u32) {
        while self.waiters() != count {
            thread::yield_now();
        }
    }
}

impl Deref for Checked {
    type Target = Pool;

    fn deref(&self) -> &Pool {
        &self.0
    }
}

impl Drop for Checked {
    fn drop(&mut self) {
        if !thread::panicking() {
            let usage = self.usage();
            assert_eq!((usage.execution, usage.storage, usage.unroll, usage.debt), (0, 0, 0, 0));
            drop(self.holder("everything", self.layout().execution));
            assert_eq!(self.snapshot().tasks, []);
        }
    }
}

pub(crate) fn holding(task: &Task, name: &str, bytes: u64) -> Reservation {
    let mut memory = task.reservation(name);
    memory.try_grow(bytes).unwrap();
    memory
}

#[track_caller]
pub(crate) fn kind<T: Debug>(result: Result<T, Error>) -> ErrorKind {
    result.unwrap_err().kind()
}

/// A future that is polled only when it has been woken, so a lost wake-up fails the test.
pub(crate) struct Call<'a, T> {
    future: Pin<Box<dyn Future<Output = T> + 'a>>,
    woken: Arc<Woken>,
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

impl<'a, T: Debug> Call<'a, T> {
    pub(crate) fn started(future: impl Future<Output = T> + 'a) -> Self {
        Self { future: Box::pin(future), woken: Arc::new(Woken(true.into())) }
    }

    /// Starts a call that has to wait.
    #[track_caller]
    pub(crate) fn waiting(future: impl Future<Output = T> + 'a) -> Self {
        let mut call = Self::started(future);
        call.still_waits();
        call
    }

    pub(crate) fn is_woken(&self) -> bool {
        self.woken.0.load(SeqCst)
    }

    #[track_caller]
    pub(crate) fn still_waits(&mut self) {
        if let Some(result) = self.run() {
            panic!("the call ended with {result:?}");
        }
    }

    #[track_caller]
    pub(crate) fn ends(mut self) -> T {
        self.run().expect("the call still waits")
    }

    /// Polls for as long as it is woken, and fails the test if that is for ever.
    pub(crate) fn run(&mut self) -> Option<T> {
        let waker = Waker::from(self.woken.clone());
        let mut polls = 0;
        while self.woken.0.swap(false, SeqCst) {
            polls += 1;
            assert!(polls < 1000, "the call keeps waking itself");
            if let Poll::Ready(result) = self.future.as_mut().poll(&mut Context::from_waker(&waker))
            {
                return Some(result);
            }
        }
        None
    }
}

type Behaviour = Box<dyn FnMut(&mut Reservation, u64) -> Result<(), BoxError> + Send>;

/// An operator whose spill is a closure.
pub(crate) struct Operator {
    behaviour: Behaviour,
    pub(crate) spills: usize,
}

impl Spill for Operator {
    fn spill(&mut self, memory: &mut Reservation, wanted: u64) -> Result<(), BoxError> {
        self.spills += 1;
        (self.behaviour)(memory, wanted)
    }
}

pub(crate) fn operator(
    task: &Task,
    name: &str,
    bytes: u64,
    spill: impl FnMut(&mut Reservation, u64) -> Result<(), BoxError> + Send + 'static,
) -> Spillable<Operator> {
    let mut operator = task.spillable(name, Operator { behaviour: Box::new(spill), spills: 0 });
    operator.lock().unwrap().try_grow(bytes).unwrap();
    operator
}

/// An operator that frees all that it holds.
pub(crate) fn sorter(task: &Task, name: &str, bytes: u64) -> Spillable<Operator> {
    operator(task, name, bytes, |memory, _| {
        memory.free();
        Ok(())
    })
}

/// A cache of a user's own: sizes, evicted oldest first, which can be pinned all at once.
pub(crate) struct Shelf {
    pub(crate) account: Account,
    blocks: Mutex<VecDeque<u64>>,
    pinned: AtomicBool,
    /// How many demands have allowed I/O.
    pub(crate) writes: AtomicUsize,
}

impl Shelf {
    pub(crate) fn new(pool: &Pool, name: &str, blocks: &[u64]) -> Arc<Self> {
        Self::with_blocking_eviction(pool, name, blocks, true)
    }

    pub(crate) fn with_blocking_eviction(
        pool: &Pool,
        name: &str,
        blocks: &[u64],
        may_block: bool,
    ) -> Arc<Self> {
        let shelf = Arc::new_cyclic(|shelf: &Weak<Self>| Self {
            account: pool.account(name, shelf.clone()).with_blocking_eviction(may_block),
            blocks: Mutex::default(),
            pinned: AtomicBool::new(false),
            writes: AtomicUsize::new(0),
        });
        blocks.iter().for_each(|&bytes| shelf.put(bytes).unwrap());
        shelf
    }

    pub(crate) fn put(&self, bytes: u64) -> Result<(), Error> {
        self.store(bytes, Purpose::Block)
    }

    pub(crate) fn load(&self, bytes: u64) -> Result<(), Error> {
        self.store(bytes, Purpose::Load)
    }

    fn store(&self, bytes: u64, purpose: Purpose) -> Result<(), Error> {
        self.account.charge(bytes, purpose, self)?;
        self.blocks.lock().unwrap().push_back(bytes);
        self.account.notify_evictable();
        Ok(())
    }

    pub(crate) fn remove_oldest(&self) {
        let bytes = self.blocks.lock().unwrap().pop_front().unwrap();
        self.account.release(bytes);
    }

    pub(crate) fn pin(&self) {
        self.pinned.store(true, SeqCst);
    }

    pub(crate) fn unpin(&self) {
        self.pinned.store(false, SeqCst);
        self.account.notify_evictable();
    }

    fn unpinned(&self, blocks: &VecDeque<u64>) -> u64 {
        if self.pinned.load(SeqCst) { 0 } else { blocks.iter().sum() }
    }
}

impl Reclaim for Shelf {
    fn evictable(&self, _: &Demand<'_>) -> u64 {
        self.unpinned(&self.blocks.lock().unwrap())
    }

    fn evict(&self, demand: &mut Demand<'_>) -> Result<(), u64> {
        self.writes.fetch_add(demand.may_write().into(), SeqCst);
        let mut blocks = self.blocks.lock().unwrap();
        if self.unpinned(&blocks) < demand.bytes() {
            return Err(self.unpinned(&blocks));
        }
        let (mut victims, mut bytes) = (0, 0);
        while bytes < demand.bytes() {
            bytes += blocks[victims];
            victims += 1;
        }
        if demand.confirm(bytes) {
            blocks.drain(..victims);
            demand.repay(bytes, victims as u64);
        }
        Ok(())
    }
}
