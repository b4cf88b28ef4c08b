//! The pool through its public API. Sizes are bytes, and the budget is 1000 unless a test says.

mod admission;
mod asynchronous;
mod crowds;
mod deadlock;
mod debt;
mod earmarks;
mod elastic;
mod floor;
mod hook;
mod leases;
mod liveness;
mod lock_free;
mod own_thread;
mod reports;
mod reservations;
mod scratch;
mod sharing;
mod spilling;
mod storage;
mod support;
mod telemetry;
mod waiting;
