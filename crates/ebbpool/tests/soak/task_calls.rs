//! Calls on tasks, reservations and the pool.

use std::io::{Read, Write};
use std::time::Duration;

use ebbpool::*;

use crate::census::{Allocation, BUDGET};
use crate::mischief::{self, Trap};
use crate::worker::{Worker, may_cancel};
use crate::world::World;

/// A reservation and what it stands for.
struct Rows {
    // Declared first, so that it is freed first.
    allocation: Allocation,
    memory: Reservation,
}

impl Rows {
    fn new(world: &World, memory: Reservation) -> Self {
        Self { allocation: Allocation::new(&world.census, memory.size()), memory }
    }

    /// Allocates what a call has granted, after checking that it is what the call said.
    fn allocate(&mut self, size_before: u64, granted: Option<Result<u64, Error>>) {
        if let Some(Err(error)) = &granted {
            assert!(!error.to_string().is_empty());
        }
        let size = size_before + granted.and_then(Result::ok).unwrap_or(0);
        assert_eq!(self.memory.size(), size);
        self.allocation.set(size);
    }

    fn shrink(&mut self, bytes: u64) {
        let bytes = bytes.min(self.memory.size());
        self.allocation.set(self.memory.size() - bytes);
        self.memory.shrink(bytes);
    }
}

/// An operator that any thread can spill.
struct Sorter {
    allocation: Allocation,
    disk: Disk,
}

impl Spill for Sorter {
    fn spill(&mut self, memory: &mut Reservation, wanted: u64) -> Result<(), BoxError> {
        static FREES_NOTHING: Trap = Trap::every(7);
        mischief::SPILL.may_panic();
        if FREES_NOTHING.springs() {
            return Ok(());
        }
        if memory.grow(100).is_ok() {
            self.allocation.set(memory.size());
        }
        let mut run = self.disk.spill();
        run.write_all(&wanted.to_le_bytes())?;
        let mut written = [0; 8];
        run.finish()?.into_reader().read_exact(&mut written)?;
        assert_eq!(written, wanted.to_le_bytes());

        let freed = wanted.max(memory.size() / 2).min(memory.size());
        self.allocation.set(memory.size() - freed);
        memory.shrink(freed);
        Ok(())
    }
}

impl Drop for Sorter {
    fn drop(&mut self) {
        mischief::OPERATOR_DROP.may_panic();
    }
}

/// One worker's operators, in a task that may be shared with other workers.
pub(crate) struct Query {
    task: Task,
    fixed: Rows,
    sort: Spillable<Sorter>,
    /// It spills on its own thread.
    join: Rows,
    requests: SpillRequests,
}

impl Worker {
    fn start_query(&mut self) -> Query {
        let World { manager, census, tasks, .. } = &*self.world;
        let task = match self.rng.u32(..4) {
            0 => manager.task("own"),
            1 => manager.task_builder("own").weight(4).limit(BUDGET / 16).build(),
            _ => self.rng.choice(&*tasks.lock().unwrap()).unwrap().clone(),
        };
        let (allocation, disk) = (Allocation::new(census, 0), manager.disk().unwrap().clone());
        let mut join = Rows::new(&self.world, task.reservation("join"));
        Query {
            fixed: Rows::new(&self.world, task.reservation("fixed")),
            sort: task.spillable("sort", Sorter { allocation, disk }),
            requests: join.memory.spill_requests(),
            join,
            task,
        }
    }

    pub(crate) async fn call_task(&mut self) {
        if self.query.is_none() {
            self.query = Some(self.start_query());
        }
        let Query { requests, join, .. } = self.query.as_mut().unwrap();
        if let Some(request) = requests.poll() {
            join.shrink(request.bytes() * self.rng.u64(..3));
        }
        match self.rng.u32(..20) {
            0..9 => self.call_reservation().await,
            9..17 => self.call_spillable().await,
            _ => self.call_pool().await,
        }
    }

    async fn call_reservation(&mut self) {
        let (bytes, blocks) = (self.bytes(), self.blocks());
        let Self { rng, query, world, .. } = self;
        let Query { fixed, join, requests, .. } = query.as_mut().unwrap();
        let rows = if rng.bool() { fixed } else { join };
        let (size, memory) = (rows.memory.size(), &mut rows.memory);
        let all = |outcome: Result<(), Error>| outcome.map(|()| bytes);
        let granted = match rng.u32(..16) {
            0..2 => Some(all(memory.try_grow(bytes))),
            2..5 if blocks => Some(all(memory.grow(bytes))),
            2..5 => may_cancel(rng, memory.grow_async(bytes)).await.map(all),
            5..7 if blocks => Some(memory.acquire(bytes)),
            5..7 => may_cancel(rng, memory.acquire_async(bytes)).await,
            7 => Some(memory.try_acquire(bytes)),
            8..11 => return rows.shrink(2 * bytes),
            11 => return rows.shrink(u64::MAX),
            12 => {
                let part = memory.split(bytes.min(size));
                return memory.merge(part);
            }
            13 => return drop(futures::poll!(std::pin::pin!(requests.next()))),
            // A fresh reservation soon has a lease, which others take back while it is in use.
            _ => {
                let mut rows = Rows::new(world, memory.task().reservation("batch"));
                for _ in 0..32 {
                    let (size, bytes) = (rows.memory.size(), rng.u64(..512));
                    let granted = rows.memory.try_grow(bytes).map(|()| bytes);
                    rows.allocate(size, Some(granted));
                    rows.shrink(rng.u64(..512));
                }
                return;
            }
        };
        rows.allocate(size, granted);
    }

    async fn call_spillable(&mut self) {
        let (bytes, blocks) = (self.bytes(), self.blocks());
        let Self { rng, query, world, .. } = self;
        if blocks && rng.u32(..32) == 0 {
            let Query { sort, .. } = query.take().unwrap();
            // A tuple drops the state before its reservation.
            return drop(sort.into_inner());
        }
        let sort = &mut query.as_mut().unwrap().sort;
        let locked = match (rng.u32(..4), blocks) {
            (0, true) => Some(sort.lock()),
            (0, false) => may_cancel(rng, sort.lock_async()).await,
            (_, true) => Some(sort.grow(bytes)),
            (_, false) => may_cancel(rng, sort.grow_async(bytes)).await,
        };
        let Some(Ok(mut guard)) = locked else { return };
        let (sorter, memory) = guard.parts();
        sorter.allocation.set(memory.size());
        // Others find the operator busy, and leave their requests.
        match rng.u32(..8) {
            0 => tokio::task::yield_now().await,
            1 if blocks => {
                let mut rows = Rows::new(world, memory.task().reservation("under a guard"));
                let granted = rows.memory.grow(bytes).map(|()| bytes);
                rows.allocate(0, Some(granted));
            }
            _ => {}
        }
    }

    async fn call_pool(&mut self) {
        let (bytes, blocks) = (self.bytes(), self.blocks());
        let Self { rng, query, world, .. } = self;
        let (manager, task) = (&world.manager, &query.as_ref().unwrap().task);
        match rng.u32(..32) {
            0 => {
                let new = manager.task("shared");
                std::mem::replace(&mut world.tasks.lock().unwrap()[rng.usize(..8)], new).cancel();
            }
            1 => {
                manager.resize(rng.u64(BUDGET / 2..BUDGET)).unwrap();
                tokio::task::yield_now().await;
                manager.resize(BUDGET).unwrap();
            }
            // The census leaves this out, since it is the one thing that may pass the budget.
            2..4 => {
                let mut memory = task.reservation("forced");
                memory.force_grow(4 * bytes).unwrap();
                tokio::task::yield_now().await;
            }
            4..8 => {
                let admitted = may_cancel(rng, manager.task_builder("admitted").admit(bytes)).await;
                let Some(Ok(task)) = admitted else { return };
                let mut rows = Rows::new(world, task.reservation("guaranteed"));
                rows.memory.try_grow(bytes).expect("a guarantee never fails");
                rows.allocate(0, Some(Ok(bytes)));
            }
            8..14 => {
                let mut buffer = Buffer::new(task.reservation("buffer"));
                for _ in 0..2 {
                    let more = buffer.capacity() + bytes as usize / 2;
                    if blocks {
                        drop(buffer.reserve(more));
                    } else {
                        drop(may_cancel(rng, buffer.reserve_async(more)).await);
                    }
                    drop(Allocation::new(&world.census, buffer.capacity() as u64));
                }
            }
            14 => assert!(manager.snapshot().to_string().contains("stack")),
            15..20 => drop(task.held()),
            _ => {
                let usage @ Usage { budget, execution, storage, debt, .. } = manager.usage();
                assert!(execution + storage <= budget + debt, "{usage:?}");
            }
        }
    }

    /// Takes so much that others have to wait, and keeps it for a moment.
    pub(crate) async fn take_turn(&mut self) {
        let bytes = self.rng.u64(1..BUDGET);
        let mut rows =
            Rows::new(&self.world, self.world.manager.task("patient").reservation("wait"));
        rows.memory.set_deadline(Duration::MAX);
        let granted = match (self.rng.bool(), self.blocks()) {
            (true, true) => rows.memory.grow(bytes).map(|()| bytes),
            (true, false) => rows.memory.grow_async(bytes).await.map(|()| bytes),
            (false, true) => rows.memory.acquire(bytes),
            (false, false) => rows.memory.acquire_async(bytes).await,
        };
        rows.allocate(0, Some(granted));
        tokio::task::yield_now().await;
    }
}
