//! A buffer's memory is always charged, in both modes.

use std::io::{ErrorKind, Write};

use ebbpool::{Buffer, BufferError, KIB, MIB, MemoryManager, Pool};
use futures::FutureExt;

fn in_both_modes(budget: u64, test: impl Fn(&Pool, Buffer)) {
    let manager = MemoryManager::builder().budget(budget).off_heap(budget).build().unwrap();
    for pool in [manager.heap(), manager.off_heap()] {
        test(pool, Buffer::new(pool.task("task").reservation("buffer")));
        assert_eq!(pool.usage().execution, 0);
    }
}

#[test]
fn it_behaves_as_a_vec_and_is_charged_for_its_capacity() {
    in_both_modes(64 * MIB, |pool, mut buffer| {
        let mut random = fastrand::Rng::with_seed(1);
        let mut model = Vec::new();
        for _ in 0..2000 {
            let (len, value) = (random.usize(..100_000) >> random.u8(..12), random.u8(..));
            match random.u8(..20) {
                0 => (buffer.truncate(len), model.truncate(len)),
                1 => (buffer.resize(len, value).unwrap(), model.resize(len, value)),
                2 if value < 50 => (buffer.free(), model.clear()),
                3 if value < 50 => (buffer.clear(), model.clear()),
                4 => (buffer.reverse(), model.reverse()),
                _ => {
                    let bytes = vec![value; len / 16];
                    (buffer.extend_from_slice(&bytes).unwrap(), model.extend(bytes))
                }
            };
            assert!(buffer[..] == model[..]);
            assert_eq!(pool.usage().execution, buffer.capacity() as u64);
        }
    });
}

#[test]
fn a_refusal_changes_nothing() {
    in_both_modes(MIB, |pool, mut buffer| {
        buffer.extend_from_slice(b"kept").unwrap();
        let charged = pool.usage().execution;
        for additional in [1 << 20, usize::MAX / 2, usize::MAX] {
            assert!(matches!(buffer.try_reserve(additional), Err(BufferError::Refused(_))));
            assert!(matches!(buffer.reserve(additional), Err(BufferError::Refused(_))));
            assert!(buffer.reserve_async(additional).now_or_never().unwrap().is_err());
        }
        assert_eq!(buffer.write(&vec![0; 1 << 20]).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!((&buffer[..], pool.usage().execution), (&b"kept"[..], charged));
    });
}

#[test]
fn one_step_can_take_the_whole_budget() {
    in_both_modes(MIB, |pool, mut buffer| {
        buffer.resize(1 << 20, 7).unwrap();
        assert_eq!(pool.usage().free, 0);
    });
}

#[test]
fn both_copies_are_charged_while_it_moves() {
    in_both_modes(MIB, |_, mut buffer| {
        buffer.resize(512 << 10, 7).unwrap();
        assert!(buffer.try_reserve(1).is_err());
    });
}

#[test]
fn it_grows_by_less_when_it_cannot_double() {
    in_both_modes(MIB, |_, mut buffer| {
        buffer.resize(384 << 10, 7).unwrap();
        buffer.try_reserve(1).unwrap();
        assert_eq!(buffer.capacity(), (384 + 48) << 10);
    });
}

#[test]
fn bytes_reserved_beforehand_are_spent_first() {
    in_both_modes(MIB, |pool, _| {
        let mut reservation = pool.task("task").reservation("prepaid");
        reservation.grow(MIB).unwrap();
        let mut buffer = Buffer::new(reservation);
        (0..100).for_each(|_| buffer.extend_from_slice(&[1; 1024]).unwrap());
        assert_eq!(pool.usage().execution, MIB);
    });
}

#[test]
fn an_async_reserve_waits_for_memory_and_can_be_abandoned() {
    in_both_modes(MIB, |pool, mut buffer| {
        let mut other = pool.task("other").reservation("all");
        other.grow(MIB).unwrap();
        assert!(buffer.reserve_async(64 << 10).now_or_never().is_none());

        let mut waiting = Box::pin(buffer.reserve_async(64 << 10));
        assert!((&mut waiting).now_or_never().is_none());
        drop(other);
        futures::executor::block_on(waiting).unwrap();
        assert_eq!(pool.usage().execution, 64 * KIB);
    });
}

#[cfg(target_pointer_width = "64")]
#[test]
fn memory_that_the_system_lacks_goes_back_to_the_pool() {
    in_both_modes(ebbpool::MAX_BUDGET, |pool, mut buffer| {
        assert!(matches!(buffer.reserve(1 << 59), Err(BufferError::Allocation { .. })));
        assert_eq!(pool.usage().execution, 0);
    });
}
